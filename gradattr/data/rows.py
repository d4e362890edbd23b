"""`Rows` streams the user's rows from their sources, and detects the shape of each. loading.py creates it."""

import datetime
import decimal
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import xxhash

from gradattr.config.data import RowOptions
from gradattr.data.formats.source import Source
from gradattr.data.shapes.schema import Shape, ShapeDetector, format_list, is_missing, meaning
from gradattr.data.validation import TOO_DEEP, BadRow, note
from gradattr.errors import GradattrError
from gradattr.utils import console

_CACHED_LAYOUTS = 1024
_ROWS_CHECKED = 100
_MAX_LISTED = 100  # unused columns, in case every row has a column of its own


@dataclass(frozen=True, slots=True)
class Row:
    """One row as the user wrote it, with the file and line that it came from."""

    values: dict[str, Any]  # every column, untouched; a bare string is {"text": ...}
    source: int  # index into Rows.sources
    line: int  # where the row starts in a text file, else its record number; from 1
    fault: str | None = None  # why the row could not be parsed; `values` is then empty
    options: RowOptions | None = None  # if its file has options of its own
    text: str | None = field(default=None, compare=False, repr=False)  # the row's original text in a text file

    def content(self) -> bytes:
        """Serialize the row for hashing, in a form that does not depend on the file's format, layout or path."""
        filled = {key: value for key, value in self.values.items() if not is_missing(value)}
        try:
            return _CANONICAL.encode(filled).encode()
        except (RecursionError, ValueError):
            raise BadRow(TOO_DEEP) from None
        except TypeError:
            raise BadRow("the keys of its dicts must be text") from None


class Rows:
    """The rows of several sources, read again at each iteration. A row that cannot be parsed has its `fault` set.

    `flag(key)` spells an option's flag for messages, with `prefix` before it, as in --target-limit.
    """

    def __init__(self, sources: list[Source], options: RowOptions, prefix: str) -> None:
        self.options, self.flag = options, ShapeDetector(options, prefix).flag
        self.sources = [_source_record(source) for source in sources]
        self.shapes: list[Shape] = []  # those seen so far
        self.readers = sources  # `self.sources` describes the same sources as JSON, for a store's header
        self._options = [options.for_file(source.options) for source in sources]
        self._detectors = [ShapeDetector(file_options, prefix) for file_options in self._options]
        self._shape_cache: dict[tuple[int, tuple[str, ...]], Shape | BadRow] = {}
        self._printed_layouts: set[tuple[int, tuple[str, ...]]] = set()
        self._listed_as_unused: set[str] = set()

    def __iter__(self) -> Iterator[Row]:
        return islice(self.unlimited(), self.options.limit)

    def unlimited(self) -> Iterator[Row]:
        """Yield every row, including those past --limit."""
        return (row for index in range(len(self.readers)) for row in self._read(index))

    def fingerprint(self) -> str:
        """Hash the rows. The result equals the "fingerprint" in the record of Examples made from them."""
        digest = xxhash.xxh3_128()
        for row in self:
            try:
                digest.update(row.content())
            except BadRow:
                digest.update(b"{}")
        return digest.hexdigest()

    def place(self, row: Row) -> str:
        """Return the row's file and line, for messages."""
        source = self.readers[row.source]
        return f"{source.name}, {'line' if source.file else 'record'} {row.line}"

    def refusal(self, row: Row, fault: BadRow, remedy: str = "") -> GradattrError:
        """Return the error to raise for a bad row, with its file and line."""
        return GradattrError(console.printable(f"{self.place(row)}: {str(fault).rstrip('.')}.{remedy}"))

    def shape(self, row: Row) -> Shape:
        """Detect the row's shape, and print it if it is new. A file may mix shapes. Raises BadRow if none fits."""
        if row.fault:
            raise BadRow(row.fault)
        columns = tuple([key for key, value in row.values.items() if not is_missing(value)])
        shape = self._detect(row, columns)
        if self.readers[row.source].kind == "table" and (isinstance(shape, BadRow) or _is_blank(row, shape)):
            shape, columns = self._detect_without_blank_cells(row, shape, columns)
        if _is_whole_frame(row.values, shape):
            raise BadRow("this is a whole data frame. Save it with to_json(path, orient='records', lines=True)")
        if isinstance(shape, BadRow):
            raise BadRow(str(shape))
        self._detectors[row.source].check_kto_label(row.values, shape)
        if (row.source, columns) not in self._printed_layouts:
            self._printed_layouts.add((row.source, columns))
            self._print_shape(row, shape, columns)
        return shape

    def _detect_without_blank_cells(
        self, row: Row, shape: Shape | BadRow, columns: tuple[str, ...]
    ) -> tuple[Shape | BadRow, tuple[str, ...]]:
        """Try again with fewer columns. In a table, the columns that only other rows use are blank instead of null."""
        filled = tuple(key for key in columns if row.values[key])
        # An empty reply is valid, so the second attempt drops only the columns of the shape that came out blank.
        unused = tuple(key for key in columns if isinstance(shape, Shape) and key not in shape.columns.values())
        for subset in (filled, unused):
            other = self._detect(row, subset)
            if isinstance(other, Shape) and not _is_blank(row, other):
                return other, subset
        return shape, columns

    def _detect(self, row: Row, columns: tuple[str, ...]) -> Shape | BadRow:
        """Detect the shape of these columns, with a cache. An error is returned instead of raised."""
        key = row.source, columns
        if key not in self._shape_cache:
            if len(self._shape_cache) >= _CACHED_LAYOUTS:
                self._shape_cache.clear()
                self._printed_layouts.clear()
            try:
                self._shape_cache[key] = self._detectors[row.source].detect(columns)
            except BadRow as fault:
                self._shape_cache[key] = BadRow(str(fault))
        return self._shape_cache[key]

    def check(self) -> None:
        """Check the first rows of every source, so that most mistakes are reported before a model is loaded."""
        filled = [self._has_rows(index) for index in range(len(self.readers))]
        if not any(filled):
            raise GradattrError(console.printable(f"There are no rows in {format_list(s.name for s in self.readers)}."))

    def _has_rows(self, index: int) -> bool:
        """Return whether a source has any rows. Raises an error if it starts with nothing but bad ones."""
        errors = []
        remedy = (
            f" If files differ in their columns, give {self.flag('file_options')}." if len(self.readers) > 1 else ""
        )
        for row in islice(self._read(index), _ROWS_CHECKED if self.options.keep_bad_rows else 1):
            try:
                self.shape(row)
                return True
            except BadRow as fault:
                errors.append(self.refusal(row, fault, remedy))
        if errors:
            raise errors[0]
        if len(self.readers) > 1:
            console.note(f"{self.readers[index].name} holds no rows.")
        return False

    def _read(self, index: int) -> Iterator[Row]:
        options = None if self.readers[index].options is None else self._options[index]
        for line, value, text in self.readers[index].read():
            if isinstance(value, str):
                yield Row({"text": value}, index, line, None, options, text)
            elif isinstance(value, dict):
                yield Row({str(key): cell for key, cell in value.items()}, index, line, None, options, text)
            else:
                wrong_type = f"a row must be an object with named columns, not {type(value).__name__}"
                yield Row({}, index, line, str(value) if isinstance(value, BadRow) else wrong_type, None, text)

    def _print_shape(self, row: Row, shape: Shape, columns: tuple[str, ...]) -> None:
        """Add a shape to `self.shapes`, and tell the user how it is read and which columns are not used."""
        unused = [column for column in columns if column not in shape.used]
        unlisted = [column for column in unused if column not in self._listed_as_unused and not meaning(column)]
        if len(self._listed_as_unused) < _MAX_LISTED:
            self._listed_as_unused.update(unused)
        else:
            unlisted = []
        for known in self.shapes:
            if (known.kind, known.columns, known.fields) == (shape.kind, shape.columns, shape.fields):
                if set(shape.extras) - set(known.extras):
                    self.shapes[self.shapes.index(known)] = Shape(
                        known.kind, known.columns, known.extras | shape.extras, known.fields
                    )
                if unlisted:
                    note(f"{self.place(row)}: not used: {format_list(unlisted)}.")
                return
        where = self.place(row) if self.shapes else self.readers[row.source].name
        message = f"{where}: read as {shape.kind} ({format_list(shape.used)})"
        if unused:
            message += f"; not used: {format_list(unused)}"
        if shape.alternative:
            message += f". To read it the other way, give {shape.alternative}"
        note(message + ".")
        self.shapes.append(shape)


def _source_record(source: Source) -> dict[str, Any]:
    optional = {"revision": source.revision, "options": source.options}
    return {"name": source.name, "path": source.path} | {k: v for k, v in optional.items() if v is not None}


def _is_whole_frame(values: dict[str, Any], shape: Shape | BadRow) -> bool:
    """Return whether this "row" is an entire data frame, as pandas saves it unless orient is "records"."""
    if values.keys() in ({"columns", "index", "data"}, {"schema", "data"}):
        return isinstance(shape, BadRow)
    if isinstance(shape, Shape) and shape.fields:  # a template shows an object as JSON
        return False
    if not values or not all(isinstance(cell, dict) and cell for cell in values.values()):
        return False
    return all(map(str.isdigit, values)) or all(str(key).isdigit() for cell in values.values() for key in cell)


def _is_blank(row: Row, shape: Shape) -> bool:
    return not any(row.values[column] for column in (*shape.columns.values(), *shape.fields.values()))


def _json_fallback(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    # The text of other objects may hold their address, which differs from run to run.
    simple = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
    return str(value) if isinstance(value, simple) else type(value).__name__


_CANONICAL = json.JSONEncoder(sort_keys=True, default=_json_fallback)

"""The user's rows as they were written, each with the place it came from."""

import datetime
import decimal
import glob
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from gradattr.config.data import COLUMN_OPTIONS, RowOptions
from gradattr.config.declare import flag
from gradattr.data.schema import Shape, ShapeDetector, format_list, is_missing, meaning
from gradattr.data.sources import Source, find_sources
from gradattr.data.validation import TOO_DEEP, BadRow, capture_notes, note
from gradattr.errors import GradattrError, did_you_mean
from gradattr.utils import console

_CACHED_LAYOUTS = 1024
_ROWS_TRIED = 100
_MOST_LISTED = 100  # unused columns, in case every row has a column of its own


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]  # every column, untouched; a bare string is {"text": ...}
    source: int  # index into Rows.sources
    line: int  # where the row starts in a text file, else its record number; from 1
    fault: str | None = None  # why the row could not be parsed; `values` is then empty
    options: RowOptions | None = None  # if its file has options of its own
    text: str | None = field(default=None, compare=False, repr=False)  # as a text file spells it

    def content(self) -> bytes:
        """The row in a form that does not depend on the file's type, layout or place."""
        filled = {key: value for key, value in self.values.items() if not is_missing(value)}
        try:
            return _CANONICAL.encode(filled).encode()
        except (RecursionError, ValueError):
            raise BadRow(TOO_DEEP) from None
        except TypeError:
            raise BadRow("the keys of its dicts must be text") from None


class Rows:
    """Read afresh at each iteration. A row that cannot be parsed is yielded too, with its fault."""

    def __init__(self, sources: list[Source], options: RowOptions, prefix: str) -> None:
        self.options, self.flag = options, ShapeDetector(options, prefix).flag
        self.sources = [_record_of(source) for source in sources]
        self.shapes: list[Shape] = []  # those met so far
        self.readers = sources  # `sources` has what is recorded of each
        self._options = [options.for_file(source.options) for source in sources]
        self._detectors = [ShapeDetector(own, prefix) for own in self._options]
        self._layouts: dict[tuple[int, tuple[str, ...]], Shape | BadRow] = {}
        self._announced: set[tuple[int, tuple[str, ...]]] = set()
        self._listed_as_unused: set[str] = set()

    def __iter__(self) -> Iterator[Row]:
        return islice(self.unlimited(), self.options.limit)

    def unlimited(self) -> Iterator[Row]:
        """Every row, including those past --limit."""
        return (row for index in range(len(self.readers)) for row in self._read(index))

    def fingerprint(self) -> str:
        """Equals the "fingerprint" in the record of Examples made from the same rows."""
        digest = xxhash.xxh3_128()
        for row in self:
            try:
                digest.update(row.content())
            except BadRow:
                digest.update(b"{}")
        return digest.hexdigest()

    def place(self, row: Row) -> str:
        source = self.readers[row.source]
        return f"{source.name}, {'line' if source.file else 'record'} {row.line}"

    def refusal(self, row: Row, fault: BadRow, remedy: str = "") -> GradattrError:
        return GradattrError(console.printable(f"{self.place(row)}: {str(fault).rstrip('.')}.{remedy}"))

    def shape(self, row: Row) -> Shape:
        """Rows are recognized one by one, since a file may mix shapes. Each new shape is announced."""
        if row.fault:
            raise BadRow(row.fault)
        columns = tuple([key for key, value in row.values.items() if not is_missing(value)])
        shape = self._detect(row, columns)
        # In a table, the columns that only other rows use are blank and not null.
        if self.readers[row.source].kind == "table" and (isinstance(shape, BadRow) or _is_blank(row, shape)):
            # A blank reply is a reply, so the second try keeps the blank columns that this shape did not use.
            filled = [key for key in columns if row.values[key]]
            unused = [key for key in columns if isinstance(shape, Shape) and key not in shape.columns.values()]
            for fewer in (tuple(filled), tuple(unused)):
                if isinstance(other := self._detect(row, fewer), Shape) and not _is_blank(row, other):
                    shape, columns = other, fewer
                    break
        if _is_whole_frame(row.values, shape):
            raise BadRow("this is a whole data frame. Save it with to_json(path, orient='records', lines=True)")
        if isinstance(shape, BadRow):
            raise BadRow(str(shape))
        self._detectors[row.source].refuse_unwanted_reply(row.values, shape)
        if (row.source, columns) not in self._announced:
            self._announced.add((row.source, columns))
            self._announce(row, shape, columns)
        return shape

    def _detect(self, row: Row, columns: tuple[str, ...]) -> Shape | BadRow:
        key = row.source, columns
        if key not in self._layouts:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
                self._announced.clear()
            try:
                self._layouts[key] = self._detectors[row.source].detect(columns)
            except BadRow as fault:
                self._layouts[key] = BadRow(str(fault))
        return self._layouts[key]

    def check(self) -> None:
        """Recognize the start of every source, so that most mistakes surface before a model is loaded."""
        filled = [self._has_rows(index) for index in range(len(self.readers))]
        if not any(filled):
            raise GradattrError(console.printable(f"There are no rows in {format_list(s.name for s in self.readers)}."))

    def _has_rows(self, index: int) -> bool:
        """Refuses a source that begins with nothing but bad rows."""
        refusals = []
        remedy = (
            f" If files differ in their columns, give {self.flag('file_options')}." if len(self.readers) > 1 else ""
        )
        for row in islice(self._read(index), _ROWS_TRIED if self.options.keep_bad_rows else 1):
            try:
                self.shape(row)
                return True
            except BadRow as fault:
                refusals.append(self.refusal(row, fault, remedy))
        if refusals:
            raise refusals[0]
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

    def _announce(self, row: Row, shape: Shape, columns: tuple[str, ...]) -> None:
        unused = [column for column in columns if column not in shape.used]
        unlisted = [column for column in unused if column not in self._listed_as_unused and not meaning(column)]
        if len(self._listed_as_unused) < _MOST_LISTED:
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
        if shape.remark:
            message += f". For the other reading, give {shape.remark}"
        note(message + ".")
        self.shapes.append(shape)


def _record_of(source: Source) -> dict[str, Any]:
    optional = {"revision": source.revision, "options": source.options}
    return {"name": source.name, "path": source.path} | {k: v for k, v in optional.items() if v is not None}


def _is_whole_frame(values: dict[str, Any], shape: Shape | BadRow) -> bool:
    """As pandas saves JSON by default, or with the orient index, split or table."""
    if values.keys() in ({"columns", "index", "data"}, {"schema", "data"}):
        return isinstance(shape, BadRow)
    if isinstance(shape, Shape) and shape.fields:  # a template shows an object as JSON
        return False
    if not values or not all(isinstance(cell, dict) and cell for cell in values.values()):
        return False
    return all(map(str.isdigit, values)) or all(str(key).isdigit() for cell in values.values() for key in cell)


def _is_blank(row: Row, shape: Shape) -> bool:
    return not any(row.values[column] for column in (*shape.columns.values(), *shape.fields.values()))


def open_rows(source: Any, options: RowOptions, *, prefix: str = "", earlier: Mapping[str, Any] | None = None) -> Rows:
    """Find and check the data, without a tokenizer. `prefix` goes before the flags that messages name.

    `earlier` is the record of a run that this one goes on with, whose commits of hub data sets are read again.
    """
    asked_before = (earlier or {}).get("row_options", {}).get("data_revision")
    pinned = revisions_of(earlier or {}) if options.data_revision in (None, asked_before) else {}
    given, name_of_flag = options.file_options or {}, flag(prefix + "file_options")
    unused = dict.fromkeys(given)

    def own_options(_: int, name: str) -> dict[str, Any] | None:
        patterns = [pattern for pattern in given if _matches(name, pattern)]
        if len(patterns) > 1:
            raise GradattrError(f"{name_of_flag} names {name} twice, as {format_list(patterns)}. Keep one.")
        for pattern in patterns:
            unused.pop(pattern, None)
        return given[patterns[0]] if patterns else None

    sources = find_sources(source, options, prefix, pinned, own_options)
    for pattern in unused:
        names = [found.name for found in sources]
        hint = did_you_mean(pattern, map(os.path.basename, names))
        raise GradattrError(f"{name_of_flag} names {pattern!r:.80}, which is none of {format_list(names)}.{hint}")
    _refuse_unused_options(sources, options, prefix)
    _note_what_files_lose(sources, options, prefix)
    rows = Rows(sources, options, prefix)
    rows.check()
    return rows


def _refuse_unused_options(sources: list[Source], options: RowOptions, prefix: str) -> None:
    file_options, text_rows = flag(prefix + "file_options"), flag(prefix + "text_rows")
    if all(source.options is not None for source in sources):
        for key in COLUMN_OPTIONS:
            if getattr(options, key):
                raise GradattrError(
                    f"{flag(prefix + key)} would have no effect, because {file_options} replaces it for every file. "
                    f"Move it into {file_options}, or remove it."
                )
    overridden = [source for source in sources if "text_rows" in (source.options or {})]
    for source in overridden:
        if source.kind != "text":
            raise GradattrError(
                f"{file_options} gives text_rows for {source.name}, which is not plain text. Remove it."
            )
    if options.text_rows != "line" and sum(source.kind == "text" for source in sources) == len(overridden):
        raise GradattrError(f"{text_rows} would have no effect, because it applies to no .txt file here. Remove it.")


def _note_what_files_lose(sources: list[Source], options: RowOptions, prefix: str) -> None:
    # A partitioned data set keeps a column in the names of its folders, as in label=false.
    keys = {part.partition("=")[0] for found in sources for part in Path(found.name).parts[:-1] if "=" in part}
    if columns := sorted(filter(meaning, keys)):
        note(f"{format_list(columns)} in the names of folders has no effect: every row is learnt in full.")
    names = [found.name for found in sources if found.options is not None and not found.options.get("span_column")]
    if options.span_column and names:
        note(f"{flag(prefix + 'span_column')} is not used for files with options of their own: {format_list(names)}.")


def _matches(name: str, pattern: str) -> bool:
    """By the end of the path, or of a folder on it that was named or listed. The pattern may have wildcards."""
    path, wanted = Path(os.path.expanduser(name)), os.path.expanduser(pattern)
    places = [Path(os.path.abspath(place)) for place in (path, *path.parents[:-1])]
    if Path(os.path.abspath(wanted)) in places:
        return True
    return bool(Path(wanted).parts) and any(place.match(wanted) or place.match(glob.escape(wanted)) for place in places)


def reopen_rows(source: Any, options: RowOptions, record: Mapping[str, Any]) -> Rows:
    """The rows behind a record, at its commits. They are not checked, since they need not have a known shape.

    Files get the options that were recorded for their place in the order, so they may have been moved and renamed.
    """
    own = dict(enumerate(item.get("options") for item in record.get("sources", ())))
    return Rows(find_sources(source, options, "", revisions_of(record), lambda at, _: own.get(at)), options, "")


def rows_from_objects(rows: list[dict[str, Any]]) -> Rows:
    """Rows that gradattr itself has shaped, so that there is no need to say how they were read."""
    with capture_notes():
        return open_rows(rows, RowOptions())


def revisions_of(record: Mapping[str, Any]) -> dict[str, str]:
    """The commit of each hub data set that a record names. Early records have none."""
    return {source["name"]: source["revision"] for source in record.get("sources", ()) if source.get("revision")}


def _spelled(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    # The text of other objects may hold their address, which differs from run to run.
    simple = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
    return str(value) if isinstance(value, simple) else type(value).__name__


_CANONICAL = json.JSONEncoder(sort_keys=True, default=_spelled)

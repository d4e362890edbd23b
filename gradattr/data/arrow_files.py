"""Rows out of Parquet and Arrow files.

Both formats can repeat a cell at no cost, so sizes are found before any row is made: first from Parquet's metadata,
then from the arrays while their repeated cells are still shared.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.data.compression import Allowance, seekable
from gradattr.data.json_files import parse_json
from gradattr.data.text_files import RawRow
from gradattr.data.validation import MAX_NESTING, TOO_DEEP, BadRow
from gradattr.errors import GradattrError
from gradattr.utils import console

MAX_ROW_BYTES = 32_000_000
_TOO_LARGE = f"a row may hold at most {MAX_ROW_BYTES // 10**6} MB. Split it, or drop its large columns"
_VALUE_BYTES, _CONTAINER_BYTES = 8, 64  # about what Python takes for each, beside its text
_WORKING_BYTES = 32  # for each value, while pyarrow decodes it or it is measured

_BATCH_BYTES = 8_000_000
_MOST_BATCH_ROWS = 8192
_MEASURED_ROWS = 1024
_CONVERTED_BYTES = 1_000_000
_SMALL_CHUNK = 4_000_000


def read_parquet(name: str, path: Path) -> Iterator[RawRow]:
    return _read(name, path, "Parquet", _parquet_batches)


def read_arrow(name: str, path: Path) -> Iterator[RawRow]:
    """The stream layout, in which datasets keeps its shards, or the file layout, which is Feather."""
    return _read(name, path, "Arrow", _arrow_batches)


def typed_batches(name: str, path: Path, kind: str) -> Iterator[Any]:
    """Record batches in the file's own schema. Sizes are not checked, so read the rows first."""
    import pyarrow.parquet

    with seekable(name, path) as place:
        if kind == "arrow":
            yield from _arrow_batches(place)
            return
        with pyarrow.parquet.ParquetFile(place, pre_buffer=False) as file:
            for batch in file.iter_batches(_MEASURED_ROWS, use_threads=False):
                yield batch.replace_schema_metadata(file.schema_arrow.metadata)


def _read(name: str, path: Path, kind: str, batches_of: Callable[[str, Allowance], Any]) -> Iterator[RawRow]:
    import pyarrow

    try:
        packed = path.stat().st_size
        declared, found = Allowance(name, packed), Allowance(name, packed)
        with seekable(name, path) as place, closing(batches_of(place, declared)) as batches:
            rows = (row for batch in batches for row in _rows(batch, found, kind == "Arrow"))
            yield from starmap(RawRow, enumerate(rows, 1))
    except GradattrError:
        raise
    except (OSError, ValueError, OverflowError, BadRow, pyarrow.ArrowException) as error:
        raise GradattrError(console.printable(f"{name} cannot be read as {kind}: {str(error)[:400]}")) from None


def _parquet_batches(path: str, allowance: Allowance) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with pyarrow.OSFile(path) as source:
        metadata = pyarrow.parquet.read_metadata(source)
        widths = [max(metadata.schema.column(at).length, _VALUE_BYTES) for at in range(metadata.num_columns)]
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            chunks = [group.column(at) for at in range(group.num_columns)]
            size = sum(c.total_uncompressed_size + c.num_values * w for c, w in zip(chunks, widths, strict=True))
            allowance.spend(size, group.num_rows)
            allowance.require(max((c.num_values for c in chunks), default=0) * _WORKING_BYTES)  # one row may hold all
            rows, shared = _BATCH_BYTES * group.num_rows // max(size, 1), []
            for at, chunk in enumerate(chunks):
                if chunk.physical_type != "BYTE_ARRAY":
                    continue
                # Each batch gets a copy of the dictionary, which would be too slow for a large chunk.
                if chunk.total_compressed_size > _SMALL_CHUNK:
                    rows = min(rows, 256)
                elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # any cell may repeat nearly the whole chunk
                    rows = min(rows, 8 * _BATCH_BYTES // max(chunk.total_uncompressed_size, 1))
                elif chunk.has_dictionary_page and "DELTA_LENGTH_BYTE_ARRAY" not in chunk.encodings:
                    shared.append(at)
            file = pyarrow.parquet.ParquetFile(
                source, metadata=metadata, read_dictionary=shared, buffer_size=1 << 20, pre_buffer=False
            )
            yield from file.iter_batches(min(max(rows, 1), _MOST_BATCH_ROWS), [index], use_threads=False)


def _arrow_batches(path: str, _: Allowance | None = None) -> Iterator[Any]:
    import pyarrow

    # Read and not mapped, so that what has been read does not stay in this process's memory.
    with pyarrow.OSFile(path) as source:
        is_file = source.read_at(6, 0) == b"ARROW1"
        source.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(source)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)  # pyarrow trusts the file's offsets, and a damaged one would crash it
            yield batch


def _rows(batch: Any, allowance: Allowance, json_columns: bool) -> Iterator[Any]:
    """Stores were made of Parquet files whose whole columns of JSON were read as text, so those stay text."""
    encoded = [
        field for field in batch.schema if _holds_json(field.type) and (json_columns or field.type.num_fields > 0)
    ]
    for first in range(0, len(batch), _MEASURED_ROWS):
        window = batch.slice(first, _MEASURED_ROWS)
        sizes = _sizes(window.to_struct_array(), allowance, MAX_NESTING)
        # A row that is too large stands alone, since it is larger than a part.
        parts = np.cumsum(sizes) // _CONVERTED_BYTES
        starts = np.flatnonzero((np.diff(parts, prepend=-1) != 0) | (np.roll(sizes, 1) > MAX_ROW_BYTES)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(window)], strict=True):
            allowance.spend(int(sizes[start:stop].sum()), stop - start)
            if sizes[start] > MAX_ROW_BYTES:
                yield BadRow(_TOO_LARGE)
                continue
            for row in _as_dicts(window.slice(start, stop - start)):
                try:
                    yield row | {field.name: _decoded(row[field.name], field.type) for field in encoded}
                except BadRow as fault:
                    yield fault


def _as_dicts(part: Any) -> list[dict[str, Any]]:
    """Dictionaries are decoded by a cast first, which is several times faster than a cell at a time."""
    import pyarrow as pa

    def decoded(kind: Any) -> Any:
        if pa.types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string()):
            return kind.value_type
        if pa.types.is_struct(kind) and "dictionary<" in str(kind):
            return pa.struct([(field.name, decoded(field.type)) for field in kind])
        if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and "dictionary<" in str(kind):
            return pa.large_list(decoded(kind.value_type))
        return kind

    # A slice of a list still has all the items, and a copy has only its own.
    columns = [
        column if (kind := decoded(column.type)) == column.type else pa.concat_arrays([column]).cast(kind)
        for column in part.columns
    ]
    return pa.RecordBatch.from_arrays(columns, part.schema.names).to_pylist()


def _sizes(array: Any, allowance: Allowance, levels: int) -> np.ndarray:
    """The bytes that each item would take in Python, as floats, which cannot overflow."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def inner(child: Any) -> np.ndarray:
        return _sizes(child, allowance, levels - 1)

    def numbers(column: Any) -> np.ndarray:
        return column.fill_null(0).to_numpy()

    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage, allowance, levels)
    allowance.require(len(array) * _WORKING_BYTES)  # nulls and runs take no room in the file
    if kind.num_fields and not levels:
        raise BadRow(TOO_DEEP)
    if pa.types.is_dictionary(kind):
        entries = _sizes(array.dictionary, allowance, levels)
        return np.append(entries, _VALUE_BYTES)[numbers(array.indices.cast("int64").fill_null(-1))]
    if pa.types.is_struct(kind):
        sizes = np.full(len(array), float(_CONTAINER_BYTES + sum(len(field.name) for field in kind)))
        for at in range(kind.num_fields):
            sizes += inner(array.field(at))
        return sizes
    if isinstance(array, (pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray)):
        starts = array.offsets.to_numpy().astype(np.int64)
        is_view = len(starts) == len(array)
        starts, stops = (starts, starts + array.sizes.to_numpy()) if is_view else (starts[:-1], starts[1:])
    elif pa.types.is_fixed_size_list(kind):
        starts = (array.offset + np.arange(len(array))) * kind.list_size
        stops = starts + kind.list_size
    elif pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), side="right")
        return inner(array.values)[runs]
    elif kind.num_fields:
        raise BadRow(f"a column is of the type {kind}. Drop it, or save the rows as JSON Lines")
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return numbers(pc.binary_length(array)) + float(_VALUE_BYTES)
    elif kind in (pa.string_view(), pa.binary_view()) and len(array):
        lengths = np.frombuffer(array.buffers()[1], "<u4", 4 * (array.offset + len(array)))[4 * array.offset :: 4]
        return lengths * array.is_valid().to_numpy(zero_copy_only=False) + float(_VALUE_BYTES)
    else:
        width = kind.byte_width if pa.types.is_fixed_size_binary(kind) else 0
        return np.full(len(array), float(max(width, _VALUE_BYTES)))
    if not len(array) or pa.types.is_primitive(array.values.type):
        return (stops - starts) * float(_VALUE_BYTES) + _CONTAINER_BYTES
    first = int(starts.min())
    totals = np.append(0, np.cumsum(inner(array.values[first : int(stops.max())])))
    return totals[stops - first] - totals[starts - first] + _CONTAINER_BYTES


def _holds_json(kind: Any) -> bool:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return True
    return any(_holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _decoded(value: Any, kind: Any) -> Any:
    """datasets keeps values of mixed types, such as messages that differ in their keys, as JSON text."""
    if value is None or not _holds_json(kind):
        return value
    if isinstance(value, str):
        return parse_json(value)
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, tuple):  # an entry of a map
        return value[0], _decoded(value[1], kind.field(1).type)
    return [_decoded(item, kind.field(0).type) for item in value]

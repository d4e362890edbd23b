"""Reads rows from Parquet and Arrow files.

Both formats can store a repeated cell once, so a small file can expand to more than fits in memory. Sizes are therefore
checked before Python objects are made: first from the file's metadata, then from the Arrow arrays.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.data.formats.compression import SizeLimit, decompressed_path
from gradattr.data.formats.json_files import parse_json
from gradattr.data.formats.text_files import RawRow
from gradattr.data.validation import MAX_NESTING, TOO_DEEP, BadRow
from gradattr.errors import GradattrError
from gradattr.utils import console

MAX_ROW_BYTES = 32_000_000
_TOO_LARGE = f"a row may hold at most {MAX_ROW_BYTES // 10**6} MB. Split it, or drop its large columns"
_VALUE_BYTES, _CONTAINER_BYTES = 8, 64  # about what Python takes for each, beside its text
_WORKING_BYTES = 32  # for each value, while pyarrow decodes it or it is measured

_BATCH_BYTES = 8_000_000
_MAX_BATCH_ROWS = 8192
_MEASURED_ROWS = 1024
_CONVERTED_BYTES = 1_000_000
_SMALL_CHUNK = 4_000_000
_SCANNED_BYTES = 16_000_000  # a larger Arrow file may expand to over 16 GB anyway
_FRAME_MAGIC = (0xFD2FB528, 0x184D2204)  # the first four bytes of a zstd frame and of an LZ4 frame


def read_record_batches(name: str, path: Path, kind: str) -> Iterator[Any]:
    """Yield record batches in the file's schema, for copying. Sizes are not checked, so read the rows first."""
    import pyarrow.parquet

    with decompressed_path(name, path) as readable_path:
        if kind == "arrow":
            yield from _arrow_batches(readable_path)
            return
        with pyarrow.parquet.ParquetFile(readable_path, pre_buffer=False) as file:
            for batch in file.iter_batches(_MEASURED_ROWS, use_threads=False):
                yield batch.replace_schema_metadata(file.schema_arrow.metadata)


def read_arrow_rows(name: str, path: Path, kind: str) -> Iterator[RawRow]:
    """Yield the rows of a file whose kind is "parquet" or "arrow"."""
    import pyarrow

    read_batches = _parquet_batches if kind == "parquet" else _arrow_batches
    try:
        file_bytes = path.stat().st_size
        metadata_limit, row_limit = SizeLimit(name, file_bytes), SizeLimit(name, file_bytes)
        with (
            decompressed_path(name, path) as readable_path,
            closing(read_batches(readable_path, metadata_limit)) as batches,
        ):
            rows = (row for batch in batches for row in _batch_rows(batch, row_limit, kind == "arrow"))
            yield from starmap(RawRow, enumerate(rows, 1))
    except GradattrError:
        raise
    except (OSError, ValueError, OverflowError, BadRow, pyarrow.ArrowException) as error:
        raise GradattrError(console.printable(f"{name} cannot be read as {kind.title()}: {str(error)[:400]}")) from None


def _parquet_batches(path: str, limit: SizeLimit) -> Generator[Any, None, None]:
    """Yield record batches, with few enough rows in each that it takes about _BATCH_BYTES."""
    import pyarrow
    import pyarrow.parquet

    with pyarrow.OSFile(path) as source:
        metadata = pyarrow.parquet.read_metadata(source)
        widths = [
            max(metadata.schema.column(position).length, _VALUE_BYTES) for position in range(metadata.num_columns)
        ]
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            chunks = [group.column(position) for position in range(group.num_columns)]
            size = sum(
                chunk_info.total_uncompressed_size + chunk_info.num_values * width
                for chunk_info, width in zip(chunks, widths, strict=True)
            )
            limit.add(size, group.num_rows)
            # One row may hold all the values of a column chunk.
            limit.check(max((chunk.num_values for chunk in chunks), default=0) * _WORKING_BYTES)
            rows, dictionary_columns = _BATCH_BYTES * group.num_rows // max(size, 1), []
            for position, chunk in enumerate(chunks):
                if chunk.physical_type != "BYTE_ARRAY":
                    continue
                # Each batch gets a copy of the dictionary, which would be too slow for a large chunk.
                if chunk.total_compressed_size > _SMALL_CHUNK:
                    rows = min(rows, 256)
                elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # any cell may repeat nearly the whole chunk
                    rows = min(rows, 8 * _BATCH_BYTES // max(chunk.total_uncompressed_size, 1))
                elif chunk.has_dictionary_page and "DELTA_LENGTH_BYTE_ARRAY" not in chunk.encodings:
                    dictionary_columns.append(position)
            file = pyarrow.parquet.ParquetFile(
                source, metadata=metadata, read_dictionary=dictionary_columns, buffer_size=1 << 20, pre_buffer=False
            )
            yield from file.iter_batches(min(max(rows, 1), _MAX_BATCH_ROWS), [index], use_threads=False)


def _arrow_batches(path: str, limit: SizeLimit | None = None) -> Generator[Any, None, None]:
    """Read the stream layout, which `datasets` uses, or the file layout, which is Feather."""
    import pyarrow

    # Read and not mapped, so that what has been read does not stay in this process's memory.
    with pyarrow.OSFile(path) as source:
        if limit and source.size() <= _SCANNED_BYTES:
            limit.add(_declared_buffer_bytes(source.read()))
        is_file = source.read_at(6, 0) == b"ARROW1"
        source.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(source)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)  # pyarrow trusts the file's offsets, and a damaged one would crash it
            yield batch


def _declared_buffer_bytes(content: bytes) -> int:
    """Sum the decompressed sizes of an Arrow file's buffers, which pyarrow reports only after decompressing them.

    A compressed buffer is aligned to 8 bytes, and consists of that size as an int64 followed by a frame.
    """
    words = np.frombuffer(content, "<i8", len(content) // 8)
    sizes = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAME_MAGIC)]
    return int(sizes[(sizes > 0) & (sizes < 2**40)].sum())


def _batch_rows(batch: Any, limit: SizeLimit, json_columns: bool) -> Iterator[Any]:
    """Convert a batch to dicts, a part at a time. A row that is too large becomes a BadRow.

    Cells of Arrow's JSON type are parsed. Unless `json_columns` is set, a column that is JSON as a whole stays text,
    because existing stores have fingerprints of Parquet files that were read that way.
    """
    json_fields = [
        field for field in batch.schema if _contains_json(field.type) and (json_columns or field.type.num_fields > 0)
    ]
    for first in range(0, len(batch), _MEASURED_ROWS):
        window = batch.slice(first, _MEASURED_ROWS)
        sizes = _python_sizes(window.to_struct_array(), limit, MAX_NESTING)
        # A row that is too large stands alone, since it is larger than a part.
        parts = np.cumsum(sizes) // _CONVERTED_BYTES
        starts = np.flatnonzero((np.diff(parts, prepend=-1) != 0) | (np.roll(sizes, 1) > MAX_ROW_BYTES)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(window)], strict=True):
            limit.add(int(sizes[start:stop].sum()), stop - start)
            if sizes[start] > MAX_ROW_BYTES:
                yield BadRow(_TOO_LARGE)
                continue
            for row in _as_dicts(window.slice(start, stop - start)):
                try:
                    yield row | {field.name: _parse_json_cells(row[field.name], field.type) for field in json_fields}
                except BadRow as fault:
                    yield fault


def _as_dicts(part: Any) -> list[dict[str, Any]]:
    """Convert rows to dicts. Casting dictionary-encoded columns first is several times faster than to_pylist alone."""
    import pyarrow as pa

    def without_dictionaries(kind: Any) -> Any:
        if pa.types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string()):
            return kind.value_type
        if pa.types.is_struct(kind) and "dictionary<" in str(kind):
            return pa.struct([(field.name, without_dictionaries(field.type)) for field in kind])
        if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and "dictionary<" in str(kind):
            return pa.large_list(without_dictionaries(kind.value_type))
        return kind

    # concat_arrays copies the slice, because casting a slice of a list would decode the items of every row.
    columns = []
    for column in part.columns:
        plain_type = without_dictionaries(column.type)
        columns.append(column if plain_type == column.type else pa.concat_arrays([column]).cast(plain_type))
    return pa.RecordBatch.from_arrays(columns, part.schema.names).to_pylist()


def _python_sizes(array: Any, limit: SizeLimit, levels: int) -> np.ndarray:
    """Estimate the bytes that each item would take in Python. The result is in floats, which cannot overflow."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def child_sizes(child: Any) -> np.ndarray:
        return _python_sizes(child, limit, levels - 1)

    def to_numpy(column: Any) -> np.ndarray:
        return column.fill_null(0).to_numpy()

    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _python_sizes(array.storage, limit, levels)
    limit.check(len(array) * _WORKING_BYTES)  # nulls and runs take no room in the file
    if kind.num_fields and not levels:
        raise BadRow(TOO_DEEP)
    if pa.types.is_dictionary(kind):
        entries = _python_sizes(array.dictionary, limit, levels)
        return np.append(entries, _VALUE_BYTES)[to_numpy(array.indices.cast("int64").fill_null(-1))]
    if pa.types.is_struct(kind):
        sizes = np.full(len(array), float(_CONTAINER_BYTES + sum(len(field.name) for field in kind)))
        for position in range(kind.num_fields):
            sizes += child_sizes(array.field(position))
        return sizes
    if isinstance(array, (pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray)):
        starts = array.offsets.to_numpy().astype(np.int64)
        is_view = len(starts) == len(array)
        if is_view:
            stops = starts + array.sizes.to_numpy()
        else:
            starts, stops = starts[:-1], starts[1:]
    elif pa.types.is_fixed_size_list(kind):
        starts = (array.offset + np.arange(len(array))) * kind.list_size
        stops = starts + kind.list_size
    elif pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), side="right")
        return child_sizes(array.values)[runs]
    elif kind.num_fields:
        raise BadRow(f"a column is of the type {kind}. Drop it, or save the rows as JSON Lines")
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return to_numpy(pc.binary_length(array)) + float(_VALUE_BYTES)
    elif kind in (pa.string_view(), pa.binary_view()) and len(array):
        lengths = np.frombuffer(array.buffers()[1], "<u4", 4 * (array.offset + len(array)))[4 * array.offset :: 4]
        return lengths * array.is_valid().to_numpy(zero_copy_only=False) + float(_VALUE_BYTES)
    else:
        width = kind.byte_width if pa.types.is_fixed_size_binary(kind) else 0
        return np.full(len(array), float(max(width, _VALUE_BYTES)))
    if not len(array) or pa.types.is_primitive(array.values.type):
        return (stops - starts) * float(_VALUE_BYTES) + _CONTAINER_BYTES
    first = int(starts.min())
    totals = np.append(0, np.cumsum(child_sizes(array.values[first : int(stops.max())])))
    return totals[stops - first] - totals[starts - first] + _CONTAINER_BYTES


def _contains_json(kind: Any) -> bool:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return True
    return any(_contains_json(kind.field(position).type) for position in range(kind.num_fields))


def _parse_json_cells(value: Any, kind: Any) -> Any:
    """Parse the JSON text inside a value. `datasets` stores values of mixed types, such as messages, that way."""
    if value is None or not _contains_json(kind):
        return value
    if isinstance(value, str):
        return parse_json(value)
    if isinstance(value, dict):
        return {field.name: _parse_json_cells(value[field.name], field.type) for field in kind}
    if isinstance(value, tuple):  # an entry of a map
        return value[0], _parse_json_cells(value[1], kind.field(1).type)
    return [_parse_json_cells(item, kind.field(0).type) for item in value]

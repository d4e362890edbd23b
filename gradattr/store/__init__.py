"""Stores, which keep one projected gradient for each row of the data. docs/formats.md describes their files.

Start with reader.py and writer.py. Both rest on directory.py (a store's folder), array_record.py (a store as a .npy
file), shard.py and formats.py. Importing this package does not import torch.
"""

from gradattr.store.array_record import (
    Record,
    checkpoint_path,
    is_npy,
    is_unchanged_array,
    record_path,
    write_array,
)
from gradattr.store.arrays import BareRows, bare_file, numbered_paths
from gradattr.store.attachments import attachments_digest
from gradattr.store.compare import (
    ALIASES,
    NotComparable,
    as_recorded,
    comparison_notes,
    differences,
    logit_differences,
    require_comparable,
    resume_key,
)
from gradattr.store.export import export_dimension, prepare_output, row_tensors
from gradattr.store.fit import earlier_fit, read_fit
from gradattr.store.formats import (
    NUMBER_FORMATS,
    STRETCH,
    LowBit,
    NumberFormat,
    RowBlock,
    Vectors,
    finite_rows,
    require_storable,
    safe_for_products,
)
from gradattr.store.header import Checkpoint, Header, Projection, header_from_json, header_lines
from gradattr.store.paths import PathKind, as_path, kind_of
from gradattr.store.probe import Probe, probe_differences
from gradattr.store.reader import (
    CheckpointRows,
    Store,
    array_store,
    checkpoint_count,
    coded_format,
    finished_hashes,
    is_on_disk,
    manifest_of,
    member_of,
    offered_dims,
    open_store,
    read_block,
    read_existing_header,
    read_header,
    read_norms,
    read_roundings,
    read_rows,
    shard_rows_of,
    with_dimension,
)
from gradattr.store.serialization import TensorFile, array_digest, bytes_of, digest, parsing, write_tensors
from gradattr.store.shard import FACT_TYPES, RowFacts, ShardRows, spans, unpack_texts
from gradattr.store.summary import Description, describe
from gradattr.store.write_plan import bytes_needed
from gradattr.store.writer import Writer, open_writer

__all__ = [
    "ALIASES",
    "FACT_TYPES",
    "NUMBER_FORMATS",
    "STRETCH",
    "BareRows",
    "RowBlock",
    "Checkpoint",
    "Description",
    "Header",
    "CheckpointRows",
    "LowBit",
    "NotComparable",
    "NumberFormat",
    "PathKind",
    "Probe",
    "Projection",
    "Record",
    "RowFacts",
    "ShardRows",
    "Store",
    "TensorFile",
    "Vectors",
    "Writer",
    "array_digest",
    "array_store",
    "as_path",
    "as_recorded",
    "attachments_digest",
    "bare_file",
    "read_existing_header",
    "bytes_needed",
    "bytes_of",
    "checkpoint_count",
    "checkpoint_path",
    "coded_format",
    "comparison_notes",
    "describe",
    "differences",
    "digest",
    "earlier_fit",
    "export_dimension",
    "finished_hashes",
    "finite_rows",
    "header_from_json",
    "header_lines",
    "logit_differences",
    "manifest_of",
    "is_npy",
    "is_on_disk",
    "is_unchanged_array",
    "kind_of",
    "member_of",
    "numbered_paths",
    "offered_dims",
    "open_store",
    "open_writer",
    "parsing",
    "prepare_output",
    "probe_differences",
    "read_block",
    "read_fit",
    "read_header",
    "read_norms",
    "read_roundings",
    "read_rows",
    "record_path",
    "require_comparable",
    "require_storable",
    "resume_key",
    "row_tensors",
    "safe_for_products",
    "shard_rows_of",
    "spans",
    "unpack_texts",
    "with_dimension",
    "write_array",
    "write_tensors",
]

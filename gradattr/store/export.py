"""Copies a store to float32 .npy files, for `gradattr export` and at the end of `collect --out NAME.npy`.

A .npy file holds one array, so each --proj-dim and checkpoint gets a separate file. Everything else in the store,
such as its header and each row's loss, goes into a record beside that file (see array_record.py).
"""

import os
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.array_record import checkpoint_path, is_unchanged_array, prepare_array, row_tensors, write_array
from gradattr.store.attachments import ATTACHMENT_PREFIX
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.reader import Store, checkpoint_count, manifest_of, open_store, shard_rows_of, with_dimension
from gradattr.utils.console import format_count, note
from gradattr.utils.files import wrap_os_errors
from gradattr.utils.outputs import not_owned_error, protect_inputs


def export_store(store: Store, out: Path, dim: int | None, overwrite: bool) -> Store:
    """Run `gradattr export`: write one dimension of the store at every checkpoint, and open the result."""
    dim = dim or store.dims[0]
    store = with_dimension(store, dim)
    if store.header is None:
        raise GradattrError(f"{store.path} is a bare array already, so there is nothing to export.")
    count = checkpoint_count(store)
    paths = [checkpoint_path(out, checkpoint, count) for checkpoint in range(count)]
    sources = [store.checkpoint(checkpoint).path for checkpoint in range(count)]
    shape_of_all_files = count, len(store), dim  # for the check of free disk space

    # Every file is checked before the first is written. --overwrite applies only to the one that --out names.
    for path in paths:
        if path != out and os.path.lexists(path) and not is_unchanged_array(path):
            raise not_owned_error(path)
        with protect_inputs(sources):
            prepare_array(path, shape_of_all_files, overwrite, manifest_of(store))
    for checkpoint, path in enumerate(paths):
        with wrap_os_errors(path):
            export_array(store, dim, checkpoint, path)
    note(f"Wrote {format_count(len(store), 'row')} x {dim} to {', '.join(map(str, paths))}.")
    return open_store(out)


def export_array(store: Store, dim: int, checkpoint: int, path: Path, scratch: Path | None = None) -> None:
    """Write the vectors of one dimension and checkpoint to `path`, and their record beside it.

    Temporary files go in the folder `scratch`, or else beside `path`.
    """
    source = store.checkpoint(checkpoint)
    manifest, rows = manifest_of(source), shard_rows_of(source)
    assert manifest and rows
    first_shard = rows.shards[0].tensors

    description = manifest.to_json() | {
        "checkpoint": rows.checkpoint,
        "attached": manifest.attachments_digest_for(first_shard),  # identifies the transform's saved tensors
        # Opening the last checkpoint's file opens all checkpoints.
        "series": checkpoint > 0 and checkpoint == checkpoint_count(store) - 1,
    }

    tensors = row_tensors(source.facts(), rows.column("hash"))
    tensors[f"scale.{dim}"] = np.ones(len(source))  # the exported vectors have their scales multiplied in
    tensors[f"norm.{dim}"] = rows.column(f"norm.{dim}")
    # Quantized rows also keep their rounding error and their original scale, under other names than in a shard.
    for record_name, shard_name in NUMBER_FORMATS[manifest.header.number_format].record_columns.items():
        source_name = record_name if first_shard.kind == "record" else shard_name
        tensors[f"{record_name}.{dim}"] = rows.column(f"{source_name}.{dim}")
    for name, array in source.attachments.items():
        tensors[ATTACHMENT_PREFIX + name] = array

    write_array(path, (len(source), dim), source.blocks(dim), "record", description, lambda: tensors, scratch)

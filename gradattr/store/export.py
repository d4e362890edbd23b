"""Writes a store as float32 .npy files with records, for `gradattr export` and for `collect --out NAME.npy`.

A record is the file beside the .npy file that says what it holds (see array_record.py).
Saved scores have the same kind of record, so `gradattr score` uses `prepare_output` and `row_tensors` too.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradattr.errors import OutputExists
from gradattr.store.array_record import ArrayRecord, is_unchanged_array, record_path, write_array
from gradattr.store.attachments import ATTACHMENT_PREFIX
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.reader import Store, checkpoint_count, shard_rows_of
from gradattr.store.serialization import Damaged
from gradattr.store.shard import FACT_TYPES, RowFacts, pack_texts
from gradattr.store.shard_folder import Manifest, is_store_file
from gradattr.utils.files import check_free_space, remove_temporary_files, wrap_os_errors
from gradattr.utils.outputs import check_not_input, check_output, not_owned_error, protect_inputs


def export_dimension(store: Store, manifest: Manifest, dim: int, out: Path, scratch: Path | None = None) -> None:
    """Write one dimension of a store to the .npy file `out`. Temporary files go in `scratch`, or beside `out`."""
    rows = shard_rows_of(store)
    assert rows is not None
    first_shard = rows.shards[0].tensors

    def record_tensors() -> dict[str, np.ndarray]:
        tensors = row_tensors(store.facts(), rows.column("hash"))
        tensors[f"scale.{dim}"] = np.ones(len(store))
        tensors[f"norm.{dim}"] = rows.column(f"norm.{dim}")
        for record_name, shard_name in NUMBER_FORMATS[manifest.header.number_format].record_columns.items():
            # A store that is itself a .npy file already has its columns under the names that records use.
            source_name = record_name if first_shard.kind == "record" else shard_name
            tensors[f"{record_name}.{dim}"] = rows.column(f"{source_name}.{dim}")
        return tensors | {ATTACHMENT_PREFIX + name: array for name, array in store.attachments.items()}

    content = manifest.to_json() | {
        "checkpoint": rows.checkpoint,
        "attached": manifest.attachments_digest_for(first_shard),
        "series": checkpoint_count(store) > 1,
    }
    write_array(out, (len(store), dim), store.blocks(dim), "record", content, record_tensors, scratch)


def row_tensors(facts: RowFacts, hashes: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns in which a record describes its rows."""
    columns = {name: np.asarray(getattr(facts, name), dtype) for name, dtype in FACT_TYPES.items()}
    columns["row"] = np.arange(len(hashes), dtype="<i8")
    columns["hash"] = hashes
    columns["preview"], columns["preview_end"] = pack_texts(facts.preview)
    return columns


def prepare_output(
    out: Path,
    shape: tuple[int, ...],
    inputs: Sequence[str | Path],
    overwrite: bool,
    manifest: Manifest | None,
    *,
    named_by_user: bool = True,
) -> None:
    """Check that a .npy file may be written and that the disk has room, and create its folder.

    `manifest` describes the rows to be written, and is None for scores. `named_by_user` is false for the files of
    further checkpoints, to which `overwrite` does not apply.
    """
    with protect_inputs(inputs):
        check_output(out, overwrite=True)  # refuses only inputs and folders; the record decides the rest below
    check_record_replaceable(out)
    is_unchanged = not os.path.lexists(out) or is_unchanged_array(out)
    if not (named_by_user or is_unchanged):
        raise not_owned_error(out)
    if not overwrite and not (is_unchanged and _holds_same_content(out, manifest)):
        raise OutputExists(
            f"{out} was edited, or holds something else. Choose another --out, or pass --overwrite to replace it."
        )
    with wrap_os_errors(out):
        remove_temporary_files(out.parent)
        check_free_space(out, 4 * math.prod(shape), "Free some, or choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)


def check_record_replaceable(array: Path) -> None:
    path = record_path(array)
    check_not_input(path)
    if os.path.lexists(path) and not is_store_file(path):
        raise not_owned_error(path)


def _holds_same_content(out: Path, manifest: Manifest | None) -> bool:
    """Return whether `out` is absent, or holds scores (if `manifest` is None) or an export of the same rows."""
    if not record_path(out).exists():
        return not out.exists()
    try:
        record = ArrayRecord(out)
    except Damaged:
        return False
    if not out.exists():
        return True
    return record.describes(manifest) if manifest else record.tensors.kind == "scores"

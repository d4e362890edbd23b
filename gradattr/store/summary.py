"""Builds the text that `gradattr info` prints about a store, a bare array or saved scores."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradattr.data.flags import EMPTY, RowFlag
from gradattr.errors import GradattrError
from gradattr.store.array_record import ArrayRecord, work_folder
from gradattr.store.attachments import ATTACHMENT_PREFIX, read_attachments
from gradattr.store.header import header_lines
from gradattr.store.paths import PathKind, features_path, has_replacement, kind_of
from gradattr.store.reader import (
    RESUME_ADVICE,
    available_dims,
    checkpoint_count,
    open_store,
    quantized_format,
    shard_rows_of,
    store_from_shards,
    with_dimension,
)
from gradattr.store.serialization import Damaged, parsing
from gradattr.store.shard import Shard
from gradattr.store.shard_folder import current_shard_folder
from gradattr.utils.console import format_bytes, format_count, printable

_FLAG_LABELS = {
    RowFlag.TRUNCATED: "truncated",
    RowFlag.NO_LABELS: "without labels",
    RowFlag.BAD_INPUT: "unreadable",
    RowFlag.NON_FINITE: "not finite",
    RowFlag.NOT_TRAINED: "not seen by the run",
}

Lines = list[tuple[str, str]]  # a label and a text for each line


class Description(str):
    """A string that a notebook or the Python prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def describe(path: Path, verify: bool) -> Description:
    """Describe what is at `path`. With `verify`, read every row, and raise an error if any is missing or damaged."""
    path = features_path(path)
    kind = kind_of(path)
    if path.is_dir():
        lines = _folder_lines(path, path, verify)
    elif kind is PathKind.UNFINISHED_ARRAY:
        lines = _folder_lines(path, work_folder(path), verify)
    elif kind is PathKind.SCORES:
        lines = _scores_lines(ArrayRecord(path), verify)
    else:
        lines = _array_lines(path, verify)
    if path.exists() and has_replacement(path):
        lines.append(("note", "This is an earlier result: the run that will replace it is unfinished."))
    texts = [str(path), *(f"  {label:12}{text}" for label, text in lines)]
    return Description("\n".join(map(printable, texts)))


def _folder_lines(path: Path, root: Path, verify: bool) -> Lines:
    """Describe the shards in `root`, which is either `path` or the work folder of an unfinished .npy file."""
    folder = current_shard_folder(root).open_shards()
    manifest, header = folder.manifest, folder.manifest.header
    if verify:
        folder.verify()
        for checkpoint in manifest.checkpoints:
            try:
                read_attachments(folder.attachments_path(checkpoint), folder.attachments_digest(checkpoint))
            except Damaged as error:
                folder.damaged.append(error)

    problems = [("damaged", f"{error.path}: {error.cause}") for error in folder.damaged]
    problems += [("missing", text) for text in folder.describe_missing()]
    if root != path and not problems:
        problems = [("missing", "only the export")]
    if not problems:
        store_from_shards(path, folder)  # checks that the shards are of the header's data
        state = _complete_state(verify)
    elif verify:
        problem_lines = [f"  {label}: {text}" for label, text in problems]
        raise GradattrError("\n".join([f"{path} is incomplete:", *problem_lines, RESUME_ADVICE]))
    else:
        state = f"{'damaged' if folder.damaged else 'unfinished'}. {RESUME_ADVICE}"

    size = format_bytes(sum(shard.tensors.file.size for shard in folder.shards))
    storage = f"{header.number_format}, {size} in {format_count(len(folder.shards), 'shard')}"
    attachment_paths = map(folder.attachments_path, manifest.checkpoints)
    attachment_bytes = sum(file.stat().st_size for file in attachment_paths if file.exists())
    last_checkpoint = max((shard.checkpoint for shard in folder.shards), default=0)
    return [
        ("state", state),
        *problems,
        _size_line(manifest.rows, header.projection.dims, storage, attachment_bytes),
        *header_lines(header),
        *_statistics_lines(folder.shards_of(last_checkpoint)),
    ]


def _array_lines(path: Path, verify: bool) -> Lines:
    store = open_store(path)
    dim_paths = available_dims(store)
    checkpoints = [store.checkpoint(index) for index in range(checkpoint_count(store))]
    if verify:  # reading checks the checksums
        for index, checkpoint in enumerate(checkpoints):
            _ = checkpoint.attachments
            for dim in dim_paths:
                for _block in with_dimension(store, dim).checkpoint(index).blocks(dim):
                    pass
    rows = shard_rows_of(store)
    size = format_bytes(path.stat().st_size)
    if not store.header or not rows:
        state = "a bare array, with no record of how it was made" + ("; every number is finite" if verify else "")
        return [("state", state), ("rows", f"{len(store):,} x {store.dims[0]}, {size}")]

    storage = f"float32 from {quantized_format(store)}, {size}" if quantized_format(store) else f"float32, {size}"
    entries = rows.shards[0].tensors.entries
    attachment_bytes = sum(entry.nbytes for name, entry in entries.items() if name.startswith(ATTACHMENT_PREFIX))
    return [
        ("state", _complete_state(verify)),
        _size_line(len(store), store.dims, storage, attachment_bytes),
        *header_lines(store.header),
        *_statistics_lines(rows.shards),
        *(("beside it", f"dimension {dim} in {file.name}") for dim, file in dim_paths.items() if file != path),
        *(("beside it", f"checkpoint {index} in {item.path.name}") for index, item in enumerate(checkpoints[:-1])),
    ]


def _scores_lines(record: ArrayRecord, verify: bool) -> Lines:
    if not record.has_recorded_layout() or (verify and not record.intact().all()):
        raise GradattrError(f"{record.array} no longer fits its record. Run `gradattr score` again with --overwrite.")
    content = record.tensors.content
    with parsing(record.tensors.path):
        method = content["metric"]
        if content["aggregate"]:
            method += f", {content['aggregate']} over targets, weights {', '.join(map(str, content['weights']))}"
        if len(content["checkpoint_weights"]) > 1:
            method += f", over {len(content['checkpoint_weights'])} checkpoints"
        if content["dim"]:
            method += f", at dimension {content['dim']}"
        lines = [("state", _complete_state(verify)), ("scores", f"float32 {list(record.shape)}: {method}")]
        if content.get("all_exact"):
            lines.append(("exact", "every score"))
        elif "exact" in record.tensors.entries:
            exact_count = record.tensors.entries["exact"].shape[0]
            lines.append(("exact", f"{exact_count:,} of {format_count(math.prod(record.shape), 'score')}"))
        lines.append(("train", content["train"]["name"]))
        for targets in content["targets"]:
            lines.append(("targets", f"{targets['name']}, {format_count(targets['rows'], 'row')}"))
    return lines


def _complete_state(verified: bool) -> str:
    return "complete; every row fits its checksum" if verified else "complete (--verify checks every row)"


def _size_line(rows: int, dims: Sequence[int], storage: str, attachment_bytes: int) -> tuple[str, str]:
    text = f"{rows:,} x {', '.join(map(str, dims))}, {storage}"
    if attachment_bytes:  # these can be far larger than the rows
        text += f", and {format_bytes(attachment_bytes)} for the transform"
    return "rows", text


def _statistics_lines(shards: Sequence[Shard]) -> Lines:
    if not shards:
        return []
    _, first_copies = np.unique(np.concatenate([shard.rows for shard in shards]), return_index=True)

    def column(name: str) -> np.ndarray:
        return np.concatenate([shard.tensors.read(name) for shard in shards])[first_copies]

    lines = [("tokens", f"{column('tokens').sum():,}, of which {column('labelled').sum():,} are labelled")]
    losses, flags = column("loss"), column("flags")
    losses = losses[((flags & int(EMPTY)) == 0) & np.isfinite(losses)]
    if len(losses):
        lines.append(("mean loss", f"{losses.mean(dtype=np.float64):.4g}"))
    counts = {label: np.count_nonzero(flags & int(flag)) for flag, label in _FLAG_LABELS.items()}
    lines.append(("flagged", ", ".join(f"{count:,} {label}" for label, count in counts.items() if count) or "none"))
    return lines

"""What `gradattr info` says about a store, a bare array or a file of scores."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from gradattr.data.flags import EMPTY, RowFlag
from gradattr.errors import GradattrError
from gradattr.store.array_record import ATTACHMENT_PREFIX, Record, read_attachments, work_folder
from gradattr.store.directory import generation_of, scan_folder
from gradattr.store.header import MAX_LISTED, Header, first_few, header_lines
from gradattr.store.paths import PathKind, features_path, has_replacement, kind_of
from gradattr.store.reader import (
    RESUME,
    checkpoint_count,
    coded_format,
    offered_dims,
    open_folder,
    open_store,
    shard_rows_of,
    with_dimension,
)
from gradattr.store.serialization import Damaged, parsing
from gradattr.store.shard import Shard
from gradattr.utils.console import format_bytes, format_count, printable

_FLAG_WORDS = {
    RowFlag.TRUNCATED: "truncated",
    RowFlag.NO_LABELS: "without labels",
    RowFlag.BAD_INPUT: "unreadable",
    RowFlag.NON_FINITE: "not finite",
    RowFlag.NOT_TRAINED: "not seen by the run",
}

Lines = list[tuple[str, str]]


class Description(str):
    """Text that a notebook or a prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def describe(path: Path, verify: bool) -> Description:
    path = features_path(path)
    kind = kind_of(path)
    if path.is_dir():
        lines = _folder_lines(path, path, verify)
    elif kind is PathKind.UNFINISHED_ARRAY:
        lines = _folder_lines(path, work_folder(path), verify)
    elif kind is PathKind.SCORES:
        lines = _scores_lines(Record(path), verify)
    else:
        lines = _array_lines(path, verify)
    if path.exists() and has_replacement(path):
        lines.append(("note", "This is an earlier result: the run that will replace it is unfinished."))
    return Description("\n".join([printable(str(path)), *(printable(f"  {name:12}{text}") for name, text in lines)]))


def _folder_lines(path: Path, root: Path, verify: bool) -> Lines:
    found = scan_folder(generation_of(root))
    manifest = found.generation.manifest
    if verify:
        found.verify()
        for checkpoint in manifest.checkpoints:
            try:
                read_attachments(found.generation.attachments_path(checkpoint), found.attached(checkpoint))
            except Damaged as error:
                found.damaged.append(error)
    covered = found.covered(found.rows)
    faults = [("damaged", f"{error.path}: {error.cause}") for error in found.damaged]
    if not covered.all():
        for checkpoint in np.flatnonzero(~covered.all(axis=1)).tolist():
            missing = np.flatnonzero(~covered[checkpoint])
            where = f" of checkpoint {checkpoint}" if len(covered) > 1 else ""
            faults.append(
                ("missing", f"{len(missing):,} of {format_count(found.rows, 'row')}{where}: {_ranges(missing)}")
            )
    elif found.rows > manifest.rows:
        faults.append(("missing", "the file that records the appended rows"))
    elif root != path:
        faults.append(("missing", "only the export"))
    if not faults:
        open_folder(path, found)
    elif verify:
        listed = (f"  {name}: {text}" for name, text in faults)
        raise GradattrError("\n".join([f"{path} is not whole:", *listed, RESUME]))
    state = f"{'damaged' if found.damaged else 'unfinished'}. {RESUME}" if faults else _complete(verify)
    size = format_bytes(sum(shard.tensors.file.size for shard in found.shards))
    held = f"{manifest.header.number_format}, {size} in {format_count(len(found.shards), 'shard')}"
    attached = map(found.generation.attachments_path, manifest.checkpoints)
    held += _attached(sum(place.stat().st_size for place in attached if place.exists()))
    latest = found.shards_of(max((shard.checkpoint for shard in found.shards), default=0))
    described = _store_lines(manifest.header, manifest.rows, manifest.header.projection.dims, latest, held)
    return [("state", state), *faults, *described]


def _array_lines(path: Path, verify: bool) -> Lines:
    store = open_store(path)
    dims = offered_dims(store)
    members = [store.checkpoint(at) for at in range(checkpoint_count(store))]
    if verify:
        for dim, at in product(dims, range(len(members))):
            for _ in with_dimension(store, dim).checkpoint(at).blocks(dim):
                pass
    rows = shard_rows_of(store)
    size = format_bytes(path.stat().st_size)
    if not store.header or not rows:
        state = "a bare array, with no record of how it was made" + ("; every number is finite" if verify else "")
        return [("state", state), ("rows", f"{len(store):,} x {store.dims[0]}, {size}")]
    for member in members if verify else ():
        _ = member.attachments
    beside = [("beside it", f"dimension {dim} in {place.name}") for dim, place in dims.items() if place != path]
    beside += [("beside it", f"checkpoint {at} in {member.path.name}") for at, member in enumerate(members[:-1])]
    held = "float32" + (f" from {coded}" if (coded := coded_format(store)) else "")
    entries = [entry for name, entry in rows.shards[0].tensors.entries.items() if name.startswith(ATTACHMENT_PREFIX)]
    held += f", {size}" + _attached(sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in entries))
    described = _store_lines(store.header, len(store), store.dims, rows.shards, held)
    return [("state", _complete(verify)), *described, *beside]


def _attached(size: int) -> str:
    """What a transform keeps for later targets can be far larger than the rows."""
    return f", and {format_bytes(size)} for the transform" if size else ""


def _scores_lines(record: Record, verify: bool) -> Lines:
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
        return [
            ("state", _complete(verify)),
            ("scores", f"float32 {list(record.shape)}: {method}"),
            *_exact_lines(record),
            ("train", content["train"]["name"]),
            *(("targets", f"{item['name']}, {format_count(item['rows'], 'row')}") for item in content["targets"]),
        ]


def _exact_lines(record: Record) -> Lines:
    if record.tensors.content.get("all_exact"):
        return [("exact", "every score")]
    cells = record.tensors.entries.get("exact")
    return [("exact", f"{cells.shape[0]:,} of {format_count(math.prod(record.shape), 'score')}")] if cells else []


def _complete(verified: bool) -> str:
    return "complete; every row fits its checksum" if verified else "complete (--verify checks every row)"


def _store_lines(header: Header, rows: int, dims: Sequence[int], shards: Sequence[Shard], held: str) -> Lines:
    shape = f"{rows:,} x {', '.join(map(str, dims))}"
    return [("rows", f"{shape}, {held}"), *header_lines(header), *_fact_lines(shards)]


def _fact_lines(shards: Sequence[Shard]) -> Lines:
    if not shards:
        return []
    once = np.unique(np.concatenate([shard.rows for shard in shards]), return_index=True)[1]
    tokens, labelled, loss, flags = (
        np.concatenate([shard.tensors.read(name) for shard in shards])[once]
        for name in ("tokens", "labelled", "loss", "flags")
    )
    lines = [("tokens", f"{tokens.sum():,}, of which {labelled.sum():,} are labelled")]
    losses = loss[((flags & int(EMPTY)) == 0) & np.isfinite(loss)]
    if len(losses):
        lines.append(("mean loss", f"{losses.mean(dtype=np.float64):.4g}"))
    counts = {word: np.count_nonzero(flags & int(flag)) for flag, word in _FLAG_WORDS.items()}
    return [*lines, ("flagged", ", ".join(f"{count:,} {word}" for word, count in counts.items() if count) or "none")]


def _ranges(rows: np.ndarray) -> str:
    breaks = np.flatnonzero(np.diff(rows) > 1)
    firsts, lasts = rows[np.r_[0, breaks + 1]], rows[np.r_[breaks, -1]]
    runs = zip(firsts[: MAX_LISTED + 1], lasts, strict=False)
    return first_few([f"{first}-{last}" if last > first else f"{first}" for first, last in runs], MAX_LISTED)

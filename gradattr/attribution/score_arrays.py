"""Saves scores as a .npy file, and loads them again for `open_scores`.

A record file next to the array says how the scores were made and which rows they belong to (see docs/formats.md).
Arrays without a record, such as scores from another tool, can be loaded too, and so can a token score file.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.score_source import ScoreBlock, ScoreSource, ScoringMethod
from gradattr.attribution.token_scores import TokenScoreFile, is_token_file
from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import ArrayRecord, row_tensors, write_array
from gradattr.store.bare_arrays import BareRows, open_bare_array
from gradattr.store.paths import PathKind, as_path, kind_of
from gradattr.store.serialization import TensorFile, parsing
from gradattr.store.shard import FACT_TYPES, RowFacts, spans, unpack_texts
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import note
from gradattr.utils.files import wrap_os_errors


def save_array(source: ScoreSource, blocks: Iterable[ScoreBlock], out: Path) -> None:
    """Write the blocks of scores to `out` as they arrive, and then write the record."""
    usable, by_set, best_groups = [], [], []

    def scores() -> Iterator[np.ndarray]:
        for block in blocks:
            usable.append(block.usable)
            by_set.append(block.by_set)
            if source.method.groups:
                best_groups.append(np.asarray(block.best_groups))
            yield block.scores

    def tensors() -> dict[str, np.ndarray]:  # called after all scores have been written
        recorded = _record_tensors(source, np.concatenate(usable), np.concatenate(by_set))
        if best_groups:
            recorded["best_groups"] = np.concatenate(best_groups)
        return recorded

    with wrap_os_errors(out):
        write_array(out, source.shape, scores(), "scores", source.to_json(), tensors)
    note(f"Wrote float32 {list(source.shape)} to {out}.")


def _record_tensors(source: ScoreSource, usable: np.ndarray, by_set: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that the record keeps about training rows and targets."""
    train = source.train
    tensors: dict[str, np.ndarray] = {}
    if train.facts and train.hashes:
        tensors |= row_tensors(train.facts(np.arange(train.count)), train.hashes())
    if source.targets:
        tensors["target_usable"] = source.usable_targets
        tensors["target_origin"] = np.concatenate([row_set.origins() for row_set in source.targets])
    if isinstance(source.exact, np.ndarray):
        tensors["exact"] = source.exact
    tensors["usable"] = usable
    if by_set.size:
        tensors["by_set"] = by_set
    return tensors


def _method_from_json(content: dict[str, Any]) -> ScoringMethod:
    method = ScoringMethod(**{item.name: content[item.name] for item in fields(ScoringMethod) if item.name in content})
    return replace(  # JSON has turned its tuples into lists
        method,
        weights=tuple(method.weights),
        checkpoint_weights=tuple(method.checkpoint_weights),
        groups=tuple(map(tuple, method.groups)),
    )


def _row_set_from_json(item: dict[str, Any]) -> RowSet:
    manifest_json = {key: value for key, value in item.items() if key not in ("name", "rows", "data")}
    return RowSet(item["name"], item["rows"], item["data"], manifest_json=manifest_json)


def load_scores(path_or_array: Any) -> tuple[ScoreSource, np.ndarray, np.ndarray]:
    """Load scores, and return their source, which training rows have a gradient, and the [rows, columns] matrix."""
    if not isinstance(path_or_array, (str, os.PathLike)):
        return _load_plain(BareRows(path_or_array, "the array of scores"), ())
    path = as_path(path_or_array)
    if is_token_file(path):
        return _load_token_sums(TokenScoreFile(path))
    kind = kind_of(path)
    if kind is PathKind.RECORDED_ARRAY:
        raise GradattrError(f"{path} holds gradients, not scores. Name the --out of `gradattr score`.")
    if kind is PathKind.BARE_ARRAY or (kind is PathKind.FOREIGN and path.is_file()):
        return _load_plain(open_bare_array(path), (str(path),))
    if kind is not PathKind.SCORES:
        cause = "is not a .npy file of scores" if path.exists() else "does not exist"
        raise GradattrError(f"{path} {cause}. Make one with: gradattr score TRAIN TARGET --aggregate mean --out F.npy")
    record = ArrayRecord(path)
    if not record.has_recorded_layout() or not record.intact().all():
        raise OutputExists(
            f"{path} no longer fits its record. Run `gradattr score` again with --overwrite. "
            f"If you changed the file on purpose, delete {record.tensors.path} to use it as bare scores."
        )
    with parsing(record.tensors.path):
        return _load_recorded(path, record.tensors)


def _load_recorded(path: Path, record: TensorFile) -> tuple[ScoreSource, np.ndarray, np.ndarray]:
    content, usable = record.content, record.read("usable")
    matrix = np.asarray(np.load(path, mmap_mode="r")).reshape(len(usable), -1)
    by_set = record.read("by_set") if "by_set" in record.entries else None
    best_groups = record.read("best_groups") if "best_groups" in record.entries else None
    source = ScoreSource(
        method=_method_from_json(content),
        train=_recorded_train(record),
        targets=_recorded_targets(record),
        usable_targets=record.read("target_usable") if content["targets"] else np.zeros(0, bool),
        blocks=_block_reader(matrix, usable, by_set, best_groups),
        errors=None,
        files=(str(path),),
        exact=record.read("exact") if "exact" in record.entries else content.get("all_exact", False),
        name=str(path),
    )
    return source, usable, matrix


def _recorded_train(record: TensorFile) -> RowSet:
    def facts(rows: np.ndarray) -> RowFacts:
        texts = unpack_texts(record.read("preview"), record.read("preview_end"), rows)
        return RowFacts(**{name: record.read(name)[rows] for name in FACT_TYPES}, preview=texts)

    row_set = _row_set_from_json(record.content["train"])
    if "hash" not in record.entries:  # the rows came from a plain array, so nothing else is known about them
        return row_set
    return replace(row_set, facts=facts, hashes=lambda: record.read("hash"), read_fact=record.read)


def _recorded_targets(record: TensorFile) -> tuple[RowSet, ...]:
    target_sets, start = [], 0
    for row_set in map(_row_set_from_json, record.content["targets"]):
        columns = {"origin": record.read("target_origin")[start : start + row_set.count]}
        target_sets.append(replace(row_set, read_fact=columns.get))
        start += row_set.count
    return tuple(target_sets)


def _load_token_sums(tokens: TokenScoreFile) -> tuple[ScoreSource, np.ndarray, np.ndarray]:
    """Load a token score file as the scores of its rows."""
    columns, name, matrix = tokens.facts, str(tokens.path), tokens.row_scores[:, None]

    def facts(rows: np.ndarray) -> RowFacts:
        return RowFacts(**{key: columns[key][rows] for key in FACT_TYPES}, preview=columns["preview"][rows].tolist())

    source, _, _ = _load_plain(BareRows(matrix, name), (name,))
    if content := tokens.description:
        with parsing(tokens.path):
            targets = zip(content["targets"], content["target_origin"], strict=True)
            source = replace(
                source,
                method=_method_from_json(content),
                train=_row_set_from_json(content["train"]),
                targets=tuple(
                    replace(_row_set_from_json(item), read_fact={"origin": np.array(origins, int)}.get)
                    for item, origins in targets
                ),
                usable_targets=np.array(content["target_usable"], bool),
                exact=content["all_exact"],
            )
    train = replace(source.train, facts=facts, hashes=lambda: columns["hash"].view(np.uint64), read_fact=columns.get)
    source = replace(source, train=train, blocks=_block_reader(matrix, columns["usable"]), token_file=tokens.path)
    return source, columns["usable"], matrix


def _load_plain(rows: BareRows, files: tuple[str, ...]) -> tuple[ScoreSource, np.ndarray, np.ndarray]:
    """Load an array that has no record. Each of its columns counts as one target."""
    matrix = np.asarray(rows.as_original_array())
    if matrix.dtype != np.float32:
        matrix = matrix.astype(np.float64, copy=False)
    matrix = matrix.reshape(len(matrix), -1)
    finite = np.concatenate([np.isfinite(matrix[start:stop]).all(axis=1) for start, stop in spans(*matrix.shape)])
    if not finite.all():
        raise GradattrError(f"Row {np.argmin(finite)} of {rows.name} is NaN or infinity. Give every row a score.")
    count, width = matrix.shape
    usable = np.ones(count, bool)
    source = ScoreSource(
        method=ScoringMethod(metric="unknown", aggregate=None, weights=(), dim=0),
        train=RowSet(rows.name, count),
        targets=(RowSet(f"the columns of {rows.name}", width),),
        usable_targets=np.ones(width, bool),
        blocks=_block_reader(matrix, usable),
        errors=None,
        files=files,
        name=rows.name,
    )
    return source, usable, matrix


def _block_reader(
    matrix: np.ndarray, usable: np.ndarray, by_set: np.ndarray | None = None, best_groups: np.ndarray | None = None
) -> Callable[[], Iterator[ScoreBlock]]:
    """Return a `ScoreSource.blocks` function for scores that are already in a matrix."""
    sets = np.empty((len(matrix), 0), np.float32) if by_set is None else by_set

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(*matrix.shape):
            best = None if best_groups is None else best_groups[start:stop]
            yield ScoreBlock(start, matrix[start:stop].astype(np.float32), usable[start:stop], sets[start:stop], best)

    return blocks

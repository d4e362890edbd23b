"""Results on disk: scores as a .npy file with a record of its rows, and tables in JSON, CSV or Parquet."""

import codecs
import csv
import datetime
import decimal
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gradattr.attribution.ranking import Rankings
from gradattr.attribution.source import Method, ScoreBlock, ScoreSource
from gradattr.data.schema import is_missing
from gradattr.errors import GradattrError, OutputExists
from gradattr.store.array_record import Record, is_npy, write_array
from gradattr.store.arrays import BareRows, bare_file
from gradattr.store.export import prepare_output, row_tensors
from gradattr.store.paths import PathKind, as_path, kind_of
from gradattr.store.serialization import TensorFile, parsing
from gradattr.store.shard import FACT_TYPES, RowFacts, spans, unpack_texts
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import note
from gradattr.utils.files import wrap_os_errors
from gradattr.utils.outputs import check_output, output_file

# What a spreadsheet would run as a formula, unless it is a signed number, and what it would turn into a number or date.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r"\s*[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_NUMBER = re.compile(r"[\s$(.]*\d[\d\s.,:/%eE)+-]*")


def require_free(source: ScoreSource, out: Path, overwrite: bool) -> None:
    """Refuse an `out` that would lose something."""
    if is_npy(out):
        prepare_output(out, source.shape, source.files, overwrite, None)
    else:
        check_output(out, overwrite=overwrite)


def save_array(source: ScoreSource, blocks: Iterable[ScoreBlock], out: Path) -> None:
    usable, by_set, best_groups = [], [], []

    def scores() -> Iterator[np.ndarray]:
        for block in blocks:
            usable.append(block.usable)
            by_set.append(block.by_set)
            if source.method.groups:
                best_groups.append(np.asarray(block.best_groups))
            yield block.scores

    def tensors() -> dict[str, np.ndarray]:
        groups = {"best_groups": np.concatenate(best_groups)} if best_groups else {}
        return _record_tensors(source, np.concatenate(usable), np.concatenate(by_set)) | groups

    content = asdict(source.method) | {
        "train": _side_to_json(source.train),
        "targets": [_side_to_json(side) for side in source.targets],
        "all_exact": source.exact is True,
    }
    with wrap_os_errors(out):
        write_array(out, source.shape, scores(), "scores", content, tensors)
    note(f"Wrote float32 {list(source.shape)} to {out}.")


def _record_tensors(source: ScoreSource, usable: np.ndarray, by_set: np.ndarray) -> dict[str, np.ndarray]:
    train = source.train
    tensors: dict[str, np.ndarray] = {}
    if train.facts and train.hashes:
        tensors |= row_tensors(train.facts(np.arange(train.count)), train.hashes())
    if source.targets:
        tensors["target_usable"] = source.usable_targets
        tensors["target_origin"] = np.concatenate([side.origins() for side in source.targets])
    if isinstance(source.exact, np.ndarray):
        tensors["exact"] = source.exact
    tensors["usable"] = usable
    if by_set.size:
        tensors["by_set"] = by_set
    return tensors


def _side_to_json(side: RowSet) -> dict[str, Any]:
    return {"header": None, **(side.made_by or {}), "name": side.name, "rows": side.count, "data": side.data}


def _side_from_json(item: dict[str, Any]) -> RowSet:
    made_by = {key: value for key, value in item.items() if key not in ("name", "rows", "data")}
    return RowSet(item["name"], item["rows"], item["data"], made_by=made_by)


def load_scores(given: Any) -> tuple[ScoreSource, np.ndarray, np.ndarray]:
    """From a path or an array: the source, which training rows have a gradient, and the [rows, columns] scores."""
    if not isinstance(given, (str, os.PathLike)):
        return _load_bare(BareRows(given, "the array of scores"), ())
    path = as_path(given)
    kind = kind_of(path)
    if kind is PathKind.RECORDED_ARRAY:
        raise GradattrError(f"{path} holds gradients, not scores. Name the --out of `gradattr score`.")
    if kind is PathKind.BARE_ARRAY or (kind is PathKind.FOREIGN and path.is_file()):
        return _load_bare(bare_file(path), (str(path),))
    if kind is not PathKind.SCORES:
        cause = "is not a .npy file of scores" if path.exists() else "does not exist"
        raise GradattrError(f"{path} {cause}. Make one with: gradattr score TRAIN TARGET --aggregate mean --out F.npy")
    record = Record(path)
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
    method = Method(**{item.name: content[item.name] for item in fields(Method) if item.name in content})
    method = replace(method, weights=tuple(method.weights), checkpoint_weights=tuple(method.checkpoint_weights))
    by_set, best_groups = (record.read(name) if name in record.entries else None for name in ("by_set", "best_groups"))
    source = ScoreSource(
        method=replace(method, groups=tuple(map(tuple, method.groups))),
        train=_recorded_train(record),
        targets=_recorded_targets(record),
        usable_targets=record.read("target_usable") if content["targets"] else np.zeros(0, bool),
        blocks=_blocks_of(matrix, usable, by_set, best_groups),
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

    side = _side_from_json(record.content["train"])
    if "hash" not in record.entries:  # the rows were a bare array
        return side
    return replace(side, facts=facts, hashes=lambda: record.read("hash"), read_fact=record.read)


def _recorded_targets(record: TensorFile) -> tuple[RowSet, ...]:
    sides, start = [], 0
    for side in map(_side_from_json, record.content["targets"]):
        known = {"origin": record.read("target_origin")[start : start + side.count]}
        sides.append(replace(side, read_fact=known.get))
        start += side.count
    return tuple(sides)


def _load_bare(rows: BareRows, files: tuple[str, ...]) -> tuple[ScoreSource, np.ndarray, np.ndarray]:
    matrix = np.asarray(rows.as_given())
    if matrix.dtype != np.float32:
        matrix = matrix.astype(np.float64, copy=False)
    matrix = matrix.reshape(len(matrix), -1)
    finite = np.concatenate([np.isfinite(matrix[start:stop]).all(axis=1) for start, stop in spans(*matrix.shape)])
    if not finite.all():
        raise GradattrError(f"Row {np.argmin(finite)} of {rows.name} is NaN or infinity. Give every row a score.")
    count, width = matrix.shape
    usable = np.ones(count, bool)
    source = ScoreSource(
        method=Method(metric="unknown", aggregate=None, weights=(), dim=0),
        train=RowSet(rows.name, count),
        targets=(RowSet(f"the columns of {rows.name}", width),),
        usable_targets=np.ones(width, bool),
        blocks=_blocks_of(matrix, usable),
        errors=None,
        files=files,
        name=rows.name,
    )
    return source, usable, matrix


def _blocks_of(
    matrix: np.ndarray, usable: np.ndarray, by_set: np.ndarray | None = None, best_groups: np.ndarray | None = None
) -> Callable[[], Iterator[ScoreBlock]]:
    sets = np.empty((len(matrix), 0), np.float32) if by_set is None else by_set

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(*matrix.shape):
            best = None if best_groups is None else best_groups[start:stop]
            yield ScoreBlock(start, matrix[start:stop].astype(np.float32), usable[start:stop], sets[start:stop], best)

    return blocks


def save_every_row(source: ScoreSource, blocks: Iterable[ScoreBlock], out: Path) -> None:
    """A table of scores that have one column. A row with no gradient has no score."""
    columns = ["row", "score", "error"]
    if len(source.method.weights) > 1:
        columns += [f"score_{number}" for number in range(1, len(source.method.weights) + 1)]
    texts = source.train.texts(np.arange(source.train.count))

    def lines() -> Iterator[Sequence[Any]]:
        for block in blocks:
            rows = block.start + np.arange(len(block.scores))
            errors = source.errors(rows, np.zeros(1, int), block.scores)[:, 0].tolist() if source.errors else None
            for at, row in enumerate(rows.tolist()):
                by_set = [None if math.isnan(score) else score for score in block.by_set[at].tolist()]
                numbers = [block.scores[at, 0].item(), errors[at] if errors else None, *by_set]
                yield row, *(number if block.usable[at] else None for number in numbers), texts[row]

    save_table([*columns, "text"], lines(), out)
    note(f"Wrote the scores of all {source.train.count:,} rows to {out}.")


def save_rankings(rankings: Rankings, out: Path) -> None:
    texts = [text for side in rankings.source.targets for text in side.texts(np.arange(side.count))]
    lines = (
        (target, end, rank, item.row, item.score, item.error, item.text, text)
        for target, text in enumerate(texts)
        for end in ("top", "bottom")
        for rank, item in enumerate(rankings.end(target, is_top=end == "top"), 1)
    )
    save_table(["target", "end", "rank", "row", "score", "error", "text", "target_text"], lines, out)
    note(f"Wrote the --top-k rows at both ends of each target's ranking to {out}.")


def save_table(columns: Sequence[str], lines: Iterable[Sequence[Any]], out: Path) -> None:
    """Write a table of results, after `require_free`. People read it and nothing trains on it, so CSV is escaped."""
    if out.suffix.lower() == ".csv":
        lines = ([_escaped(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    with output_file(out, overwrite=True) as file:
        write_table(file, out, columns, (dict(zip(columns, line, strict=True)) for line in lines))


def write_table(file: BinaryIO, out: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    """In the format that the name `out` stands for. A row may lack some of the columns."""
    suffix = out.suffix.lower()
    try:
        if suffix == ".parquet":
            _write_parquet(file, out, columns, list(rows))
        elif suffix == ".csv":
            _write_csv(file, out, columns, rows)
        else:
            # Only a lone surrogate fails to encode, and its replacement is JSON's own escape for it.
            lines = (_json(row).encode(errors="backslashreplace") for row in rows)
            if suffix == ".json":
                file.writelines([b"[\n", b",\n".join(lines), b"\n]\n"])
            else:
                file.writelines(line + b"\n" for line in lines)
    except UnicodeEncodeError:
        raise GradattrError(f"Some text is not valid Unicode, which {out} cannot hold. Write .jsonl instead.") from None


def refuse_formulas(cells: Iterable[Any], out: Path) -> None:
    """Raise if a spreadsheet would run one of these cells of the CSV or TSV file `out` as a formula."""
    for cell in cells:
        if isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
            raise GradattrError(
                f"{out} was not written, because a spreadsheet would run the cell {cell!r:.60} as a formula, and "
                "escaping it would change the training data. Give an --out that ends in .jsonl or .parquet."
            )


def _escaped(text: str) -> str:
    is_changed = _FORMULA.match(text) or text.startswith(("\t", "\r", "\n")) or _NUMBER.fullmatch(text)
    return "'" + text if is_changed else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)):
        return str(value)
    raise GradattrError(f"A cell holds {type(value).__name__}, which a text file cannot. Write .parquet instead.")


def _write_csv(file: BinaryIO, out: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    # All text is quoted, so that a spreadsheet which splits at semicolons cannot start a cell inside it.
    writer = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC)
    for cells in chain([columns], ([_csv_cell(row.get(column)) for column in columns] for row in rows)):
        refuse_formulas(cells, out)
        writer.writerow(cells)


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    return _json(value) if isinstance(value, (dict, list, tuple)) else _csv_cell(_plain(value))


def _write_parquet(file: BinaryIO, out: Path, columns: Sequence[str], rows: list[dict[str, Any]]) -> None:
    import pyarrow
    import pyarrow.parquet

    arrays = {}
    for column in columns:
        cells = [row.get(column) for row in rows]
        try:
            arrays[column] = pyarrow.array(cells)
            fits = all(map(_same, cells, arrays[column].to_pylist()))
        except (pyarrow.ArrowException, OverflowError):
            fits = False
        if not fits:
            raise GradattrError(
                f"The column {column!r:.80} mixes types, which {out} cannot hold. Write .jsonl instead."
            )
    try:
        pyarrow.parquet.write_table(pyarrow.table(arrays), file)
    except pyarrow.ArrowNotImplementedError as error:
        raise GradattrError(f"{out} cannot hold these rows ({error}). Write .jsonl instead.") from None


def _same(cell: Any, stored: Any) -> bool:
    """Parquet converts what it can, such as text among bytes. It may only add nulls for keys that other rows have."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, dict):
        return isinstance(stored, dict) and all(_same(cell.get(key), stored.get(key)) for key in cell | stored)
    if isinstance(cell, (list, tuple)):
        return isinstance(stored, list) and len(cell) == len(stored) and all(map(_same, cell, stored))
    same_kind = isinstance(cell, bool) == isinstance(stored, bool)
    return same_kind and (bool(cell == stored) or (is_missing(cell) and is_missing(stored)))

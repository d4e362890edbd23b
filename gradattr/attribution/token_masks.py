"""Chooses tokens to mask by their scores, and writes and reads masked data.

Masked data has every row in its original order, as `input_ids` and `labels`, with -100 at the masked tokens.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gradattr.attribution.score_tables import write_table
from gradattr.attribution.scores import open_scores
from gradattr.attribution.token_scores import TokenScoreFile
from gradattr.config.data import RowOptions
from gradattr.data import IGNORED, BadRow, open_rows
from gradattr.data.formats.compression import compressing, without_compression
from gradattr.data.formats.readers import suffix_of
from gradattr.data.shapes.content import Tokens
from gradattr.data.shapes.token_ids import read_token_ids
from gradattr.errors import GradattrError
from gradattr.store.source_rows import SourceRows
from gradattr.utils.console import format_count, note

MASKED_SUFFIXES = (".jsonl", ".json", ".parquet")
_ROWS_PER_GROUP = 1000


def data_row_count(tokens: TokenScoreFile) -> int:
    """Return how many of the file's rows are in the data. Recorded sequences that match no row follow them."""
    return len(tokens.row_scores) - _data_record(tokens).get("unmatched_rows", 0)


def top_tokens(
    tokens: TokenScoreFile,
    usable_rows: np.ndarray,
    count: int,
    *,
    sign: int = 1,
    threshold: float | None = None,
    seed: int | None = None,
) -> np.ndarray:
    """Return the numbers of up to `count` tokens of the usable rows, highest score first, in one pass over the file.

    `sign=-1` starts from the lowest score, `threshold` is the last score to take, and `seed` draws at random instead.
    """
    random = np.random.RandomState(seed)
    numbers, keys, start = np.zeros(0, np.int64), np.zeros(0), 0
    for rows, scores in zip(tokens.column("row"), tokens.column("score"), strict=True):
        is_candidate = usable_rows[rows]
        if threshold is not None:
            # Compare in the scores' dtype, so that a printed score, given back as the threshold, is included.
            is_candidate &= sign * scores >= sign * scores.dtype.type(threshold)
        block_keys = -sign * scores if seed is None else random.random_sample(len(scores))
        numbers = np.append(numbers, start + np.flatnonzero(is_candidate))
        keys = np.append(keys, block_keys[is_candidate])
        best = np.argsort(keys, kind="stable")[:count]
        numbers, keys, start = numbers[best], keys[best], start + len(scores)
    return numbers


def rows_with_masks(tokens: TokenScoreFile, numbers: np.ndarray) -> Iterator[list[tuple[Tokens, np.ndarray]]]:
    """Yield each row's sequences, each with the positions at which the tokens with these numbers are."""
    numbers, first = np.unique(numbers), 0
    for sequences in tokens.rows():
        sides = []
        for sequence in sequences:
            labelled = np.flatnonzero(sequence.labels != IGNORED)
            start, stop = numbers.searchsorted([first, first + len(labelled)])
            sides.append((sequence, labelled[numbers[start:stop] - first]))
            first += len(labelled)
        yield sides


def check_maskable(tokens: TokenScoreFile, out: Path | None) -> None:
    """Raise unless the rows of this file can be written to `out` as masked data."""
    if tokens.has_pairs:
        raise GradattrError(
            f"{tokens.path} scores preference pairs, and DPO trainers cannot read data in which single tokens are "
            "masked. Drop whole pairs instead: save the row scores with `gradattr score --out scores.npy`, and give "
            "that file to `gradattr select --drop`."
        )
    if out and suffix_of(out) not in MASKED_SUFFIXES:
        raise GradattrError(f"Masked data holds lists of ids, so --out must end in {', '.join(MASKED_SUFFIXES)}.")


def write_masked(file: BinaryIO, out: Path, tokens: TokenScoreFile, numbers: np.ndarray, data: Any = None) -> int:
    """Write every row of the data with these tokens masked, in the format of `out`, and return the number of rows.

    `data` is where the data is, if it has moved. It is read only if the rows have weights.
    """
    check_maskable(tokens, out)
    count, options = data_row_count(tokens), _data_record(tokens).get("row_options", {})
    rows = (_masked_row(*sides[0]) for sides in islice(rows_with_masks(tokens, numbers), count))
    if column := options.get("weight_column"):
        source = SourceRows(open_scores(tokens.path).source.train, data, "--data")
        weights = [float(1 if row.values.get(column) in (None, "") else row.values[column]) for row in source]
        rows = (row | {column: weights[origin]} for row, origin in zip(rows, tokens.facts["origin"], strict=False))
    with compressing(file, out) as stream:
        if suffix_of(out) == ".parquet":
            _write_parquet(stream, rows, column)
        else:
            write_table(stream, without_compression(out), [], rows)
    if options.get("limit"):
        note(f"The scores were computed with --limit, so {out} has only those {format_count(count, 'row')}.")
    return count


def read_masked(path: Any) -> Iterator[Tokens]:
    """Yield the ids and labels of each row of masked data."""
    rows = open_rows(path, RowOptions())
    for row in rows:
        if not row.fault and not {"input_ids", "labels"} <= row.values.keys():
            raise GradattrError(
                f"{path} is neither scores nor masked data with input_ids and labels. Give --scores a file from "
                "`gradattr score --out` or `--token-scores`, or the masked data from `select --drop` or `trace`."
            )
        try:
            if row.fault:
                raise BadRow(row.fault)
            yield Tokens(*read_token_ids(row.values))
        except BadRow as fault:
            raise rows.refusal(row, fault, " Write the masked data again.") from None


def _data_record(tokens: TokenScoreFile) -> dict[str, Any]:
    return (tokens.description and tokens.description["train"]["data"]) or {}


def _masked_row(sequence: Tokens, positions: np.ndarray) -> dict[str, Any]:
    labels = sequence.labels.copy()
    labels[positions] = IGNORED
    if len(positions) and (labels == IGNORED).all():
        # TRL drops a row that has no label, which would change every later batch. A label on the first token keeps
        # the row, and has no loss because no position predicts that token.
        labels[0] = sequence.ids[0]
    return {"input_ids": sequence.ids.tolist(), "labels": labels.tolist()}


def _write_parquet(file: BinaryIO, rows: Iterator[dict[str, Any]], weight_column: str | None) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = dict.fromkeys(("input_ids", "labels"), pyarrow.list_(pyarrow.int64()))
    schema = pyarrow.schema(columns | ({weight_column: pyarrow.float64()} if weight_column else {}))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(group, schema))

"""Tokenized rows as scoring knows them, and the rows behind a store tokenized again."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from gradattr.collection.follow.row_weights import with_followed_rows
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import TokenOptions
from gradattr.config.declare import parse_subset
from gradattr.data import Examples, Rows
from gradattr.errors import GradattrError
from gradattr.store import RowFacts
from gradattr.store.source_rows import RowSet, SourceRows, data_name


def tokenize_again(row_tokenizer: ModelTokenizer, side: RowSet, place: Any, flag: str, cleanup: ExitStack) -> Examples:
    """Every row must come out with the very tokens and labels that were collected."""
    return _unchanged(_tokenized(row_tokenizer, side, place, flag, cleanup)[1], side, flag)


def training_rows_again(
    spec: GradientSpec, row_tokenizer: ModelTokenizer, side: RowSet, place: Any, flag: str, cleanup: ExitStack
) -> tuple[GradientSpec, Examples]:
    """The same for training rows, whose tokens may come from the run that `spec` follows."""
    rows, examples = _tokenized(row_tokenizer, side, place, flag, cleanup)
    spec, examples = with_followed_rows(spec, rows, examples, row_tokenizer.tokenizer, cleanup)
    return spec, _unchanged(examples, side, flag)


def _tokenized(
    row_tokenizer: ModelTokenizer, side: RowSet, place: Any, flag: str, cleanup: ExitStack
) -> tuple[Rows, Examples]:
    assert side.data
    rows = SourceRows(side, place, flag).rows
    return rows, cleanup.enter_context(row_tokenizer(rows, parse_subset(TokenOptions, side.data["token_options"])))


def _unchanged(examples: Examples, side: RowSet, flag: str) -> Examples:
    assert side.hashes
    hashes = side.hashes()
    if len(examples) != len(hashes):
        cause = f"it gives {len(examples):,} rows, not {len(hashes):,}"
    elif (changed := examples.hashes != hashes).any():
        cause = f"row {np.argmax(changed)} has other tokens or labels"
    else:
        return examples
    raise GradattrError(
        f"{data_name(examples.record())} is not what {side.name} was collected from: {cause}. "
        f"Name that data with {flag}, or the tokenizer of that time with --tokenizer."
    )


def row_set_of_examples(
    examples: Examples, losses: np.ndarray | None = None, flags: np.ndarray | None = None
) -> RowSet:
    """It outlives the examples."""
    columns = {name: getattr(examples, name) for name in ("tokens", "labelled", "source", "line", "origin")}
    columns["loss"] = np.zeros(len(examples), np.float32) if losses is None else losses
    columns["flags"] = examples.flags if flags is None else flags
    previews, hashes = [examples.preview(row) for row in range(len(examples))], examples.hashes

    def facts(rows: np.ndarray) -> RowFacts:
        return RowFacts(**{name: own[rows] for name, own in columns.items()}, preview=[previews[row] for row in rows])

    return RowSet(data_name(examples.record()), len(examples), examples.record(), facts, lambda: hashes)

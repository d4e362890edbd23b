"""Converts between a store's description of its rows (`RowSet`) and tokenized rows (`Examples`).

A store keeps no tokens, so exact scores, sessions and `evaluate projection` read and tokenize its data again.
"""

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
from gradattr.store.shard import RowFacts
from gradattr.store.source_rows import RowSet, SourceRows, data_name


def retokenize(
    row_tokenizer: ModelTokenizer, row_set: RowSet, data_path: Any, flag: str, cleanup: ExitStack
) -> Examples:
    """Tokenize a store's rows again, and check that they have the tokens and labels that were collected.

    `data_path` is where the data is if it has moved, and `flag` is the option that errors suggest for giving it.
    `cleanup` closes the result.
    """
    _, examples = _read_and_tokenize(row_tokenizer, row_set, data_path, flag, cleanup)
    _check_same_tokens(examples, row_set, flag)
    return examples


def retokenize_training_rows(
    spec: GradientSpec, row_tokenizer: ModelTokenizer, row_set: RowSet, data_path: Any, flag: str, cleanup: ExitStack
) -> tuple[GradientSpec, Examples]:
    """Like `retokenize`, for training rows, whose tokens may come from the recorded run that `spec` follows.

    Returns the spec too, because matching the rows with that run updates it.
    """
    rows, examples = _read_and_tokenize(row_tokenizer, row_set, data_path, flag, cleanup)
    spec, examples = with_followed_rows(spec, rows, examples, row_tokenizer.tokenizer, cleanup)
    _check_same_tokens(examples, row_set, flag)
    return spec, examples


def _read_and_tokenize(
    row_tokenizer: ModelTokenizer, row_set: RowSet, data_path: Any, flag: str, cleanup: ExitStack
) -> tuple[Rows, Examples]:
    assert row_set.data
    rows = SourceRows(row_set, data_path, flag).rows
    return rows, cleanup.enter_context(row_tokenizer(rows, parse_subset(TokenOptions, row_set.data["token_options"])))


def _check_same_tokens(examples: Examples, row_set: RowSet, flag: str) -> None:
    assert row_set.hashes
    hashes = row_set.hashes()
    if len(examples) != len(hashes):
        cause = f"it gives {len(examples):,} rows, not {len(hashes):,}"
    elif not np.array_equal(examples.hashes, hashes):
        cause = f"row {np.argmax(examples.hashes != hashes)} has different tokens or labels"
    else:
        return
    raise GradattrError(
        f"{data_name(examples.record())} is not what {row_set.name} was collected from: {cause}. "
        f"Pass the original data with {flag}, or the original tokenizer with --tokenizer."
    )


def row_set_of_examples(
    examples: Examples, losses: np.ndarray | None = None, flags: np.ndarray | None = None
) -> RowSet:
    """Describe tokenized rows as a `RowSet`, which stays valid after `examples` is closed."""
    columns = {name: getattr(examples, name) for name in ("tokens", "labelled", "source", "line", "origin")}
    columns["loss"] = np.zeros(len(examples), np.float32) if losses is None else losses
    columns["flags"] = examples.flags if flags is None else flags
    previews, hashes = [examples.preview(row) for row in range(len(examples))], examples.hashes

    def facts(rows: np.ndarray) -> RowFacts:
        return RowFacts(
            **{name: column[rows] for name, column in columns.items()}, preview=[previews[row] for row in rows]
        )

    return RowSet(data_name(examples.record()), len(examples), examples.record(), facts, lambda: hashes)

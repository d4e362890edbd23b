"""Reads the rows that a `Session` works on: its targets, and single training rows."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradattr.collection.tokenizer import tokenize_subset
from gradattr.config.data import RowOptions
from gradattr.data import Examples, Rows, open_rows, rows_from_objects
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.store.reader import Store
from gradattr.store.source_rows import RowSet, SourceRows


def open_target_rows(
    target: Any, prompt: str | None, reply: str | None, weight_column: str | None, span: Any = None
) -> Rows:
    """Return the targets of a call, given either as a prompt and a reply, or as one row, a list or a file."""
    if target is None and isinstance(prompt, str) and isinstance(reply, str):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        if span is not None:
            return open_rows([{"messages": turns, "span": span}], RowOptions(span_column="span"))
        return rows_from_objects([{"messages": turns}])
    if target is None or any(value is not None for value in (prompt, reply, span)):
        raise GradattrError(
            "Give either a target (one row, a list or a file), or prompt= and reply= as text, with an optional span=."
        )
    if isinstance(target, Store):
        raise GradattrError("A session computes its targets' gradients itself. Give the rows, not their store.")
    is_one_row = isinstance(target, Mapping) and not type(target).__name__.endswith("DatasetDict")
    return open_rows(
        [dict(target)] if is_one_row else target,
        RowOptions(weight_column=weight_column),
        prefix="target_" if weight_column else "",
    )


def parse_row_number(train: RowSet, row: Any) -> int:
    """Return the number of a training row, given as an integer or as an item of `Scores.top`."""
    try:
        number = operator.index(getattr(row, "row", row))
    except TypeError:
        number = -1
    if isinstance(row, bool) or not 0 <= number < train.count:
        raise GradattrError(
            f"The rows of {train.name} are numbered 0 to {train.count - 1}, and {row!r:.60} is not one."
        )
    return number


def check_has_gradient(train: RowSet, row: int) -> None:
    assert train.facts
    if train.facts(np.array([row])).flags[0] & int(EMPTY):
        raise GradattrError(f"Row {row} of {train.name} has no gradient, so it has no score to explain.")


def read_training_row(train: RowSet, row: int, data: Any, tokenize: Callable[[Rows], Examples]) -> Examples:
    """Read and tokenize one training row, and check that it has the tokens and labels that were collected."""
    assert train.facts and train.hashes
    row_info = train.facts(np.array([row]))
    rows = SourceRows(train, data, "data= when the session starts").rows
    example = tokenize_subset(rows, row_info.origin, train.hashes()[[row]], tokenize)
    if example is not None:
        return example
    raise GradattrError(
        f"Row {row} of the data does not have the tokens and labels that {train.name} was collected from. "
        "Start the session with the original data= and tokenizer=."
    )

"""Turns token scores, or masked data, into the tokens of a recorded run that a replay masks.

The tokens are identified by their numbers in `RecordedTokens`, so each is masked every time that the run saw it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.attribution.token_masks import read_masked, rows_with_masks, top_tokens
from gradattr.attribution.token_scores import TokenScoreFile, first_token_numbers
from gradattr.config.train import EvaluateOptions
from gradattr.data import IGNORED, Examples, RowFlag
from gradattr.data.shapes.content import Tokens
from gradattr.errors import GradattrError
from gradattr.evaluation.methods import row_count_option
from gradattr.training.matching.rows import RowMatches
from gradattr.training.replay import Masks, SequenceAddress

# A row's sequences, each with the positions to mask.
_MaskedRow = list[tuple[Tokens, np.ndarray]]


def leading_tokens(path: Any, recorded: Examples, data_rows: int, options: EvaluateOptions) -> np.ndarray:
    """Return the numbers in `recorded` of the --count or --fraction tokens that score highest in this file."""
    tokens = TokenScoreFile(path)
    usable = tokens.facts["usable"].copy()
    usable[: len(recorded)] &= _is_trained(recorded)[: len(usable)]
    count = row_count_option(options, int(tokens.facts["labelled"][usable].sum()), 0, "tokens")
    return _recorded_numbers(path, rows_with_masks(tokens, top_tokens(tokens, usable, count)), recorded, data_rows)


def masked_tokens(path: Any, recorded: Examples, data_rows: int) -> np.ndarray:
    """Return the numbers in `recorded` of the tokens that the run trained on and that this masked data does not."""
    rows = ([(sequence, np.flatnonzero(sequence.labels == IGNORED))] for sequence in read_masked(path))
    return _recorded_numbers(path, rows, recorded, data_rows)


def trained_tokens(recorded: Examples) -> np.ndarray:
    """Return the numbers of all tokens that the run trained on."""
    return np.flatnonzero(np.repeat(_is_trained(recorded), recorded.labelled))


def rows_of_tokens(recorded: Examples, numbers: np.ndarray) -> np.ndarray:
    """Return the distinct rows that these tokens are in."""
    return np.unique(first_token_numbers(recorded.labelled).searchsorted(numbers, "right") - 1)


def masks_for_tokens(matches: RowMatches, recorded: RecordedTokens, numbers: np.ndarray) -> Masks:
    """Return masks that cover every appearance of these tokens in the run."""
    masks, rows = dict[SequenceAddress, np.ndarray](), set(rows_of_tokens(recorded.rows, numbers).tolist())
    for step, parts_by_example in matches.steps():
        for index, (example, parts) in enumerate(zip(step.examples, parts_by_example, strict=True)):
            if any(part.row in rows for part in parts):
                for side, side_numbers in enumerate(recorded.numbers(example, parts)):
                    # `numbers` is sorted, and np.isin would sort it again for every sequence.
                    nearest = numbers[np.minimum(numbers.searchsorted(side_numbers), len(numbers) - 1)]
                    masks[SequenceAddress(step.number, index, side)] = np.flatnonzero(nearest == side_numbers)
    return masks


def _is_trained(recorded: Examples) -> np.ndarray:
    return recorded.flags & int(RowFlag.NOT_TRAINED) == 0


def _recorded_numbers(name: Any, rows: Iterable[_MaskedRow], recorded: Examples, data_rows: int) -> np.ndarray:
    """Convert positions in the rows of the file `name` to sorted token numbers, checking that they are the run's."""
    first, is_trained = first_token_numbers(recorded.labelled), _is_trained(recorded)
    numbers, count = [np.zeros(0, np.int64)], 0
    for count, sides in enumerate(rows, 1):
        if count <= len(recorded) and is_trained[count - 1]:
            numbers += _numbers_in_row(name, sides, recorded, count - 1, first[count - 1])
    if count not in (data_rows, len(recorded)):
        raise GradattrError(f"{name} has {count:,} rows, but --data has {data_rows:,}. They must be the same rows.")
    if not sum(map(len, numbers)):
        raise GradattrError(f"{name} masks no token that the run trained on, so a replay would change nothing.")
    return np.concatenate(numbers)


def _numbers_in_row(name: Any, sides: _MaskedRow, recorded: Examples, row: int, first: int) -> Iterator[np.ndarray]:
    sequences = recorded.sequences(row)
    for side, trained in enumerate(sequences):
        # Either may have been truncated earlier than the other.
        shared = min(len(trained.ids), len(sides[side][0].ids)) if len(sides) == len(sequences) else None
        if shared is None or not np.array_equal(trained.ids[:shared], sides[side][0].ids[:shared]):
            raise GradattrError(
                f"Row {row} of {name} has different tokens than the run of --follow trained on. Compute the token "
                "scores with `gradattr score --unroll` or `gradattr trace` on that run, with the same --data."
            )
        labelled = np.flatnonzero(trained.labels != IGNORED)
        yield first + np.flatnonzero(np.isin(labelled, sides[side][1]))
        first += len(labelled)

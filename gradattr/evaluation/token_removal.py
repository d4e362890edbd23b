"""Decides which tokens of a recorded run a replay masks, from row scores, token scores or masked data.

The tokens are identified by their numbers in `RecordedTokens`, so each is masked every time that the run saw it. To
remove a row is to mask all of its tokens.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.attribution.scores import open_scores
from gradattr.attribution.token_masks import read_masked, rows_with_masks, top_tokens
from gradattr.attribution.token_scores import TokenScoreFile, first_token_numbers, is_token_file
from gradattr.config.train import EvaluateOptions
from gradattr.data import IGNORED, Examples, RowFlag
from gradattr.data.shapes.content import Tokens
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.methods import best_rows, is_masked_data, name_methods, row_count_option, validate_scores
from gradattr.store.serialization import array_digest
from gradattr.training.matching.rows import RowMatches
from gradattr.training.replay import Masks, SequenceAddress
from gradattr.utils.console import format_count

# A row's sequences, each with the positions to mask.
_MaskedRow = list[tuple[Tokens, np.ndarray]]


class Removal(NamedTuple):
    """What one replay masks."""

    tokens: np.ndarray  # their numbers, sorted
    rows: np.ndarray  # the rows that they are in
    is_whole_rows: bool

    @property
    def name(self) -> str:
        """The name of the replay's file in the evaluation folder."""
        return f"tokens-{array_digest(self.tokens.astype('<i8'))}"

    def __str__(self) -> str:
        rows = format_count(len(self.rows), "row")
        return rows if self.is_whole_rows else f"{format_count(len(self.tokens), 'token')} in {rows}"

    def masks(self, matches: RowMatches, recorded: RecordedTokens) -> Masks:
        """Return masks that cover every appearance of the tokens in the run."""
        is_masked = np.zeros(recorded.rows.labelled.sum(), bool)
        is_masked[self.tokens] = True
        masks, rows = dict[SequenceAddress, np.ndarray](), set(self.rows.tolist())
        for step, parts_by_example in matches.steps():
            for index, (example, parts) in enumerate(zip(step.examples, parts_by_example, strict=True)):
                if any(part.row in rows for part in parts):
                    for side, numbers in enumerate(recorded.numbers(example, parts)):
                        positions = np.flatnonzero((numbers >= 0) & is_masked[numbers])
                        masks[SequenceAddress(step.number, index, side)] = positions
        return masks


def choose_removals(
    options: EvaluateOptions, recorded: Examples, rows: np.ndarray, data: dict[str, Any]
) -> dict[str, list[Removal]]:
    """Return one removal for each method, and the random controls, which mask as much as the first method.

    `rows` are the rows of `recorded` that the run trained on, and `data` describes --data and --target.
    """
    row_of_token, data_rows = np.repeat(np.arange(len(recorded)), recorded.labelled), data["data"]["rows"]

    def of_tokens(tokens: np.ndarray) -> Removal:
        return Removal(tokens, np.unique(row_of_token[tokens]), is_whole_rows=False)

    def of_rows(chosen: np.ndarray) -> Removal:
        return Removal(np.flatnonzero(np.isin(row_of_token, chosen)), chosen, is_whole_rows=True)

    def of_method(name: str, item: Any) -> Removal:
        if is_masked_data(item):
            masked = ([(sequence, np.flatnonzero(sequence.labels == IGNORED))] for sequence in read_masked(item))
            return of_tokens(_recorded_numbers(name, masked, recorded, data_rows))
        scores, extra_rows = open_scores(item), len(recorded) - data_rows
        values = validate_scores(name, scores, data, aggregated=True, any_targets=True, extra_rows=extra_rows)
        if is_token_file(item):
            return of_tokens(_recorded_numbers(name, _top_tokens(item, recorded, options), recorded, data_rows))
        scored, count = np.intersect1d(rows, np.flatnonzero(scores.usable)), row_count_option(options, len(rows), 0)
        return of_rows(best_rows(name, values, scores.source.usable_columns, scored, count))

    removals = {name: [of_method(name, item)] for name, item in name_methods(options.scores).items()}
    [first], draws = next(iter(removals.values())), range(options.runs or 1)
    if first.is_whole_rows:
        controls = [of_rows(draw(rows, len(first.rows), options.seed, index)) for index in draws]
    else:
        trained = np.flatnonzero(_is_trained(recorded)[row_of_token])
        controls = [of_tokens(draw(trained, len(first.tokens), options.seed, index)) for index in draws]
    return removals | {"random": controls}


def _top_tokens(path: Any, recorded: Examples, options: EvaluateOptions) -> Iterable[_MaskedRow]:
    """Return the rows of a file of token scores, with the positions of the --count or --fraction highest scores."""
    tokens = TokenScoreFile(path)
    usable = tokens.facts["usable"].copy()
    usable[: len(recorded)] &= _is_trained(recorded)[: len(usable)]
    count = row_count_option(options, int(tokens.facts["labelled"][usable].sum()), 0, "tokens")
    return rows_with_masks(tokens, top_tokens(tokens, usable, count))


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

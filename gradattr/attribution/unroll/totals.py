"""Adds up the scores of a run's tokens, for each training row and for each token of those rows.

In array names, K is targets, and N is the labelled tokens of one recorded example.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.attribution.token_scores import TokenScoreBuffer, first_token_numbers
from gradattr.data import IGNORED
from gradattr.data.flags import EMPTY
from gradattr.training.matching.rows import RowMatches, example_key
from gradattr.training.record.steps import RecordedStep

# "rows" is [rows, K]. "tokens", if it is wanted, has the first target's score of each token, by the token's number.
Totals = dict[str, np.ndarray]


@dataclass(frozen=True)
class TrainingRows:
    """Knows which row each token of a recorded run belongs to."""

    matches: RowMatches
    tokens: RecordedTokens

    def zeros(self, targets: int, with_tokens: bool) -> Totals:
        """Return the totals before any step has been added."""
        totals: Totals = {"rows": np.zeros((self.matches.count, targets), np.float32)}
        if with_tokens:
            totals["tokens"] = TokenScoreBuffer(self.tokens.rows).values
        return totals

    def add(self, totals: Totals, step: RecordedStep, token_scores: Sequence[np.ndarray]) -> None:
        """Add the [K, N] scores of each of the step's examples. Duplicate rows cannot be told apart, so they share."""
        for example, scores_KN in zip(step.examples, token_scores, strict=True):
            labels = np.concatenate([np.asarray(sequence.labels) for sequence in example.sequences])
            positions_N = np.flatnonzero(labels != IGNORED)
            for part in self.matches.parts_of(example_key(example)):
                stop = part.stop if len(example.sequences) == 1 else len(labels)
                inside = slice(*positions_N.searchsorted([part.start, stop]))
                shares_KN = scores_KN[:, inside] / len(part.rows)
                totals["rows"][list(part.rows)] += shares_KN.sum(axis=1)
                for row in part.rows if "tokens" in totals else ():
                    numbers = np.concatenate(self.tokens.numbers(example, [part._replace(row=row)]))
                    totals["tokens"][numbers[positions_N[inside]]] += shares_KN[0]

    def allow_for_adam(self, totals: Totals) -> None:
        """Correct the final totals of a run of Adam whose loss was a mean over rows.

        Masking a row leaves such a loss's normalizer unchanged, but it takes the row's share out of Adam's second
        moment. That lengthens all steps by half of this share, which gives back half of the mean row's effect.
        """
        rows = self.tokens.rows
        is_trained = rows.flags & int(EMPTY) == 0
        offset_K = totals["rows"].sum(axis=0, dtype=np.float64) / (2 * is_trained.sum())
        totals["rows"][is_trained] -= offset_K
        first = first_token_numbers(rows.labelled)
        for row in np.flatnonzero(is_trained) if "tokens" in totals else ():
            totals["tokens"][first[row] : first[row + 1]] -= offset_K[0] / rows.labelled[row]

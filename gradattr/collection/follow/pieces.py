"""Describes how much each training row counted in a run. `row_weights.py` fills this in, and `snapshots.py` uses it.

A piece is one sequence that the model was trained on. Most rows are one piece, but packing can split a row into
several. In array names, P is pieces, R is rows and S is snapshots of the weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradattr.data import Examples


@dataclass(frozen=True, eq=False, kw_only=True)
class Pieces:
    """The sequences whose gradients add up to each row. Every array but `first` has one entry for each piece."""

    examples: Examples
    row_numbers: Mapping[tuple[int, int], int]  # keyed by origin and hash, so that a subset of rows can be looked up
    first: np.ndarray  # row r has the pieces from first[r] up to first[r + 1]
    rates_PS: np.ndarray  # the factor on a piece's gradient at each snapshot; NaN where it does not count
    loss_weights: np.ndarray  # a row's loss is sum(loss_weight * loss) / sum(loss_count) over its pieces
    loss_counts: np.ndarray
    starts: np.ndarray  # where the row's tokens begin in the piece; those before are other rows' in a packed block
    offsets: np.ndarray  # where those tokens lie in the row

    @classmethod
    def whole_rows(cls, examples: Examples, rates_RS: np.ndarray) -> "Pieces":
        """Make each row a single piece."""
        ones, zeros = np.ones(len(examples)), np.zeros(len(examples), int)
        return cls(
            examples=examples,
            row_numbers=cls.number_rows(examples),
            first=np.arange(len(examples) + 1),
            rates_PS=rates_RS,
            loss_weights=ones,
            loss_counts=ones,
            starts=zeros,
            offsets=zeros,
        )

    @staticmethod
    def number_rows(rows: Examples) -> dict[tuple[int, int], int]:
        return {key: row for row, key in enumerate(zip(rows.origin.tolist(), rows.hashes.tolist(), strict=True))}

    def of(self, examples: Examples, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of these rows' pieces, and for each piece the index of its row in `rows`."""
        keys = zip(examples.origin[rows].tolist(), examples.hashes[rows].tolist(), strict=True)
        numbers = np.array([self.row_numbers[key] for key in keys], int)
        counts = self.first[numbers + 1] - self.first[numbers]
        row_indices = np.repeat(np.arange(len(rows)), counts)
        index_within_row = np.arange(len(row_indices)) - (counts.cumsum() - counts)[row_indices]
        return self.first[numbers][row_indices] + index_within_row, row_indices


@dataclass(frozen=True, eq=False)
class FollowedRows:
    """The snapshots of a training run, and how much each row counts at each of them."""

    identity: str  # a digest of the run's snapshots and steps
    snapshots: tuple[Path, ...]  # the last is the final checkpoint
    relative_rates: Sequence[Mapping[str, float]]  # for each snapshot, each parameter's relative learning rate
    pieces: Pieces

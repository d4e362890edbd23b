"""Random rows that follow from the seed alone."""

from fractions import Fraction

import numpy as np

from gradattr.errors import GradattrError


def share_of(rows: int, fraction: float) -> int:
    """Rounded as `select` does it."""
    count = max(1, int(Fraction(str(fraction)) * rows))
    if count >= rows:
        raise GradattrError(f"--fraction {fraction:g} takes all {rows:,} of the rows, which leaves nothing to compare.")
    return count


def draw(rows: np.ndarray, count: int, seed: int, number: int) -> np.ndarray:
    # Unlike numpy's newer generators, this one promises the same numbers in every version.
    return np.sort(np.random.RandomState([seed, number, 1]).permutation(rows)[:count])

"""The baselines that need no model: BM25 over token ids, and random rows that follow from the seed alone."""

import numpy as np
from scipy import sparse

from gradattr.attribution.bm25 import bm25_weights
from gradattr.data import Examples


def bm25(train: Examples, targets: Examples) -> np.ndarray:
    """[rows, targets]. A target is the query, and a token counts as often as it occurs in it."""
    rows, queries = _counts(train), _counts(targets)
    width = max(rows.shape[1], queries.shape[1])
    rows.resize(len(train), width)
    queries.resize(len(targets), width)
    return (bm25_weights(rows, rows.sum(axis=1)) @ queries.T).toarray().astype(np.float32)


def _counts(examples: Examples) -> sparse.csr_array:
    """Of a preference pair, the chosen side counts."""
    found = [np.unique(examples.sequences(row)[0].ids, return_counts=True) for row in range(len(examples))]
    ids, counts = (np.concatenate(part) for part in zip(*found, strict=True))
    starts = np.cumsum([0, *(len(own) for own, _ in found)])
    return sparse.csr_array((counts.astype(np.float64), ids, starts), (len(examples), ids.max(initial=0) + 1))


def draw(rows: np.ndarray, count: int, seed: int, number: int) -> np.ndarray:
    # Unlike numpy's newer generators, this one promises the same numbers in every version.
    return np.sort(np.random.RandomState([seed, number, 1]).permutation(rows)[:count])

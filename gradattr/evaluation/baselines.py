"""The baselines that need no model: BM25 over token ids, and random rows that follow from the seed alone."""

import numpy as np
from scipy import sparse

from gradattr.attribution.bm25 import bm25_weights
from gradattr.data import Examples


def bm25(train: Examples, targets: Examples) -> np.ndarray:
    """Return BM25 scores as [rows, targets]. Each target is a query, and a repeated token counts each time."""
    rows, queries = _token_counts(train), _token_counts(targets)
    width = max(rows.shape[1], queries.shape[1])
    rows.resize(len(train), width)
    queries.resize(len(targets), width)
    return (bm25_weights(rows, rows.sum(axis=1)) @ queries.T).toarray().astype(np.float32)


def _token_counts(examples: Examples) -> sparse.csr_array:
    """Count each token id in each row. For a preference pair, only the chosen reply is counted."""
    per_row = [np.unique(examples.sequences(row)[0].ids, return_counts=True) for row in range(len(examples))]
    ids, counts = (np.concatenate(part) for part in zip(*per_row, strict=True))
    starts = np.cumsum([0, *(len(row_ids) for row_ids, _ in per_row)])
    return sparse.csr_array((counts.astype(np.float64), ids, starts), (len(examples), ids.max(initial=0) + 1))


def draw(rows: np.ndarray, count: int, seed: int, number: int) -> np.ndarray:
    """Return a sorted random sample of `count` rows. Each `number` gives another sample from the same seed."""
    # Unlike numpy's newer generators, this one promises the same numbers in every version.
    return np.sort(np.random.RandomState([seed, number, 1]).permutation(rows)[:count])

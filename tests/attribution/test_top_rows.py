import numpy as np
import pytest

from gradattr.attribution.score_source import ScoreBlock
from gradattr.attribution.top_rows import TopRows


@pytest.mark.parametrize("seed", range(40))
def test_the_best_rows_are_those_of_a_stable_sort(seed, monkeypatch):
    monkeypatch.setattr("gradattr.store.shard.BLOCK_BYTES", 20_000)
    random, sign = np.random.default_rng(seed), 1 if seed % 2 else -1
    rows, columns, count = random.integers(1, 300), random.integers(1, 9), int(random.choice([0, 1, 5, 40, 400]))
    scores = random.integers(-(levels := random.choice([1, 5, 10**6])), levels, (rows, columns)).astype(np.float32)
    scores[:, 0].sort()  # every row then beats those before it, or none does
    usable, usable_columns = random.random(rows) < random.choice([0.1, 0.9]), random.random(columns) < 0.8
    by_set = random.random((rows, seed % 3), np.float32)
    top = TopRows(usable_columns, count, sign)
    for block in np.split(np.arange(rows), np.unique(random.integers(0, rows, 12))):
        if len(block):
            top.add(ScoreBlock(int(block[0]), scores[block], usable[block], by_set[block]))
    for column in range(columns):
        candidates = np.flatnonzero(usable & usable_columns[column])
        expected = candidates[np.argsort(-sign * scores[candidates, column], kind="stable")[:count]]
        best = top.best(column)
        assert best.rows.tolist() == expected.tolist() and best.scores.tolist() == scores[expected, column].tolist()
        assert best.by_set.tolist() == by_set[expected].tolist()

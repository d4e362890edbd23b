"""The commands of the guides that tests/test_docs.py does not follow."""

import json
from pathlib import Path

import numpy as np

from tests.test_docs import BAD, ROWS, follow, read_rows  # noqa: F401


def test_the_guide_for_users_of_less_selects_the_top_rows(follow):  # noqa: F811
    targets = [row | {"task": task} for row, task in zip(BAD, "aab", strict=True)]
    Path("task.jsonl").write_text("".join(json.dumps(row) + "\n" for row in targets))
    for block, folder, name in [(0, Path("work/for-task"), "selected.jsonl"), (1, Path(), "chosen.jsonl")]:
        follow("from-less.md", block)
        best = np.argsort(-np.load(folder / "scores.npy"), kind="stable")[:2]
        assert [row["gradattr_row"] for row in read_rows(folder / name)] == best.tolist()


def test_the_guide_to_bad_rows_drops_the_suspects(follow):  # noqa: F811
    for block in range(2):
        follow("bad-rows.md", block)
    suspects = {row["gradattr_row"] for row in read_rows("suspects.jsonl")}
    assert read_rows("clean.jsonl") == [row for number, row in enumerate(ROWS) if number not in suspects]

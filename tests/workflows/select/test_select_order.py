"""`select` and rankings take short cuts, and give what sorting everything and comparing all pairs gives."""

import os
import random
import string
import tracemalloc
from functools import cache

import numpy as np
import pytest

import gradattr
from gradattr.attribution.picking import near_duplicates as duplicates
from gradattr.data import RowFlag
from tests.attribution.support import store_for, write_rows


def letters(draw, count):
    return "".join(draw.choices(string.ascii_lowercase, k=count))


def edited(draw, text, edits):
    for _ in range(edits):
        start = draw.randrange(len(text) + 1)
        text = text[:start] + letters(draw, draw.randrange(3)) + text[start + draw.randrange(3) :]
    return text


@cache
def pool(kind):
    draw = random.Random(kind)
    if kind == "short template":
        return [f"Where is my parcel now? Its code is {letters(draw, draw.randrange(20))}" for _ in range(400)]
    if kind == "long templates":
        templates = [letters(draw, 400) for _ in range(3)]
        return [draw.choice(templates) + letters(draw, draw.randrange(10, 200)) for _ in range(400)]
    if kind == "few phrases":
        fields = [[letters(draw, 20) for _ in range(3)] for _ in range(7)]
        return [" ".join(map(draw.choice, fields)) for _ in range(400)]
    if kind == "few letters":
        return ["".join(draw.choices("abcd", k=draw.randrange(5, 40))) for _ in range(1500)]
    if kind == "short and empty":
        return ["".join(draw.choices("aA b\né", k=draw.randrange(9))) for _ in range(400)]
    if kind == "long":
        start, end = letters(draw, 66_000), letters(draw, 40_000)
        return [start, start + end, edited(draw, start, 50), end, start[:500]]
    texts = [letters(draw, draw.randrange(10, 500)) for _ in range(60)]
    while len(texts) < 400:  # copies of copies too
        texts.append(edited(draw, draw.choice(texts), draw.randrange(8)))
    return texts


def plain_signature(text):
    data, least = " ".join(text.casefold().split()).encode().ljust(5), [np.inf] * 256
    for start in range(len(data) - 4):
        number = int.from_bytes(data[start : start + 5], "little")
        for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            number = number * multiplier % 2**64
            number ^= number >> 32
        least[number >> 56] = min(least[number >> 56], number % 65535)
    return least


def watch_copies(monkeypatch):
    """Return a list that gains, for each --dedupe, the selected row that each row copies, or -1."""
    assert gradattr.select  # imported first, since its annotations need the class
    copies, original = [], duplicates.DuplicateFilter

    def watched(*arguments):
        distinct = original(*arguments)
        copies.append(distinct.copy_of)
        return distinct

    monkeypatch.setattr(duplicates, "DuplicateFilter", watched)
    return copies


@cache
def all_pairs(kind):
    """In how many slots two rows agree, and how many either of them fills."""
    signatures = np.array([plain_signature(text) for text in pool(kind)], np.float32)
    filled = np.isfinite(signatures).astype(np.float32)
    shared = np.array(
        [(signatures[:, signature < np.inf] == signature[signature < np.inf]).sum(axis=1) for signature in signatures]
    )
    return shared, (256 - (1 - filled) @ (1 - filled).T).astype(int)


@pytest.mark.parametrize("threshold", [0.5, 0.8, 1])
@pytest.mark.parametrize(
    "kind", ["short template", "long templates", "few phrases", "few letters", "short and empty", "long", "edits"]
)
def test_dedupe_equals_a_comparison_of_all_pairs(kind, threshold, monkeypatch):
    texts, (shared, either) = pool(kind), all_pairs(kind)
    scores = np.random.default_rng(0).permutation(len(texts))
    taken, copy_of = np.zeros(len(texts), bool), np.full(len(texts), -1)
    for row in np.argsort(-scores):
        near = np.flatnonzero(taken & (shared[row] >= threshold * either[row]))
        taken[row] = not len(near)
        if len(near):
            copy_of[row] = near[np.argmax(shared[row, near] / either[row, near])]
    copies = watch_copies(monkeypatch)
    monkeypatch.setattr(
        "gradattr.attribution.picking.templates.TEMPLATE_ROWS", 2**20
    )  # so that whole rows are compared
    selection = gradattr.select(scores, [{"text": text} for text in texts], fraction=1, dedupe=threshold)
    assert selection.rows.tolist() == [row for row in np.argsort(-scores) if taken[row]]
    assert copies[0].tolist() == copy_of.tolist() and f" {(~taken).sum():,} near-dup" in str(selection)


def plain_turns(values, free, texts, sign):
    """Every pick, as (row, column). With `texts`, a row is passed over if its text was taken."""
    free, picks, seen = set(free), [], set()
    while free:
        column = len(picks) % values.shape[1]
        free.remove(row := min(free, key=lambda row: (-sign * values[row, column], row)))
        if texts is None or texts[row] not in seen:
            seen.add(texts and texts[row])
            picks.append((row, column))
    return picks


@pytest.mark.parametrize("seed", range(24))
def test_turns_equal_a_plain_loop(seed, monkeypatch):
    """Small integers make ties. Targets may be equal or grouped, and rows flagged, copied or cut into chunks."""
    draw = np.random.default_rng(seed)
    equal, grouped, chunked, dedupe, bottom, recomputed = draw.random(6) < 0.5
    documents, columns = draw.integers(5, 120), draw.integers(1, 9)
    origins = np.repeat(np.arange(documents), draw.integers(1, 6, documents) if chunked else 1)
    vectors = np.c_[draw.integers(-3, 4, (len(origins), 3)), np.ones(len(origins))]
    targets = np.c_[draw.integers(-3, 4, (1 if equal else columns, 3)) * np.ones((columns, 1)), np.ones(columns)]
    labelled = draw.integers(1, 4, len(origins)) * (draw.random(len(origins)) > 0.1)
    tasks = np.arange(columns) % 2 if grouped else np.arange(columns)
    texts = [letters(random.Random(int(number)), 30) for number in draw.integers(documents, size=documents)]

    data = write_rows("data.jsonl", [{"text": text} for text in texts])
    store_for("train", data, vectors, np.where(labelled, 0, RowFlag.NO_LABELS), origin=origins, labelled=labelled)
    store_for("t", write_rows("t.jsonl", [{"text": "t", "task": int(task)} for task in tasks]), targets)
    monkeypatch.setattr("gradattr.store.shard.BLOCK_BYTES", 1000)
    monkeypatch.setattr("gradattr.attribution.picking.round_robin.QUEUED_ROWS", 0)
    monkeypatch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
    scores = gradattr.score("train", "t", metric="dot", out="s.npy")

    products = vectors @ targets.T
    means = np.stack([products[:, tasks == task].mean(axis=1) for task in np.unique(tasks)], axis=1)
    values, totals = np.zeros((documents, means.shape[1])), np.zeros(documents)
    for origin, weight, mean in zip(origins, labelled if chunked else labelled > 0, means, strict=True):
        values[origin] += weight * mean
        totals[origin] += weight
    values /= np.maximum(totals, 1)[:, None]
    expected = plain_turns(values, np.flatnonzero(totals), texts if dedupe else None, -1 if bottom else 1)

    options = {"quota": True, "bottom": bool(bottom), "dedupe": 1 if dedupe else None}
    options["group_by"] = "task" if grouped else None
    for count in (3, int(documents)):
        selection = gradattr.select(scores if recomputed else "s.npy", count=count, **options)
        groups = [int(record["gradattr_group"].split()[-1]) for record in selection.records]
        assert list(zip(selection.rows.tolist(), groups, strict=True)) == expected[:count]
        assert selection.scores.tolist() == [values[pick] for pick in expected[:count]]


def test_scores_that_differ_only_in_float64_keep_their_order():
    scores = 1 + 1e-12 * np.array([[0, 1], [2, 3], [1, 0], [3, 2]])
    assert gradattr.select(scores, [{"text": "t"}] * 4, fraction=1, quota=True).rows.tolist() == [3, 1, 2, 0]


def test_means_that_overflow_are_refused():
    rows, targets = [{"text": "t"}] * 2, [{"text": "t", "task": "a"}] * 2
    with np.errstate(over="ignore"), pytest.raises(gradattr.GradattrError, match="too large|overflow"):
        gradattr.select(np.full((2, 2), -1e308), rows, count=1, quota=True, group_by="task", target_data=targets)


@pytest.mark.parametrize("top_k", [1, 7, 100, 999, 2000])
def test_rankings_equal_a_stable_sort(top_k, monkeypatch):
    draw = np.random.default_rng(top_k)
    train = np.c_[draw.integers(-9, 10, 1000), np.arange(1000) // 3, np.ones(1000)]  # random, rising and equal scores
    monkeypatch.setattr("gradattr.store.shard.BLOCK_BYTES", 2000)
    scores = gradattr.score(train, np.eye(3), metric="dot", top_k=top_k)
    for target, column in enumerate(train.T):
        for end, sign in ((scores.top(target), -1), (scores.bottom(target), 1)):
            rows = np.argsort(sign * column, kind="stable")[:top_k]
            assert [(item.row, item.score) for item in end] == list(zip(rows, column[rows], strict=True))


@pytest.mark.parametrize("bare", [False, True])
def test_quota_holds_less_than_its_scores(monkeypatch, bare):
    vectors = np.random.default_rng(0).normal(size=(5000, 4))
    write_rows("data.jsonl", [{"text": "t"}] * len(vectors))
    gradattr.score(vectors, vectors[:500], top_k=0, out="s.npy")
    if bare:
        os.remove("s.npy.record")
    monkeypatch.setattr("gradattr.store.shard.BLOCK_BYTES", 1_000_000)
    tracemalloc.start()
    try:
        assert len(gradattr.select("s.npy", "data.jsonl", count=100, quota=True)) == 100
        assert tracemalloc.get_traced_memory()[1] < 4 * len(vectors) * 500
    finally:
        tracemalloc.stop()

import csv
import datetime
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from gradattr.data import RowFlag
from tests.attribution.support import read_rows, store_for, write_rows
from tests.printed import numbers_in
from tests.store.making import flip_byte, snapshot, store_of
from tests.tiny import save_tiny

SCORES = [3, 9, -4, 7, 8, 7, 0, 5, -1, 2]
RANKED = [1, 3, 5, 7, 0, 9, 6, 8, 2]  # row 4 is flagged
ROWS = [{"text": f"row {at}", "source": "odd" if at % 2 else "even", "score": "mine"} for at in range(10)]


def scored(rows=ROWS, values=SCORES, data="data.jsonl", flags=None, **facts):
    """Row i has 10 + i tokens."""
    if rows is not None:
        write_rows(data, rows)
    vectors = np.stack([values, np.ones(len(values))], axis=1)
    train = store_for("train", data, vectors, flags, **facts)
    return gradattr.score(train, store_of("target", [[1, 0]]), metric="dot", aggregate="mean", out="s.npy")


@pytest.fixture
def scores():
    return scored(flags=[0, RowFlag.TRUNCATED, 0, 0, RowFlag.NON_FINITE, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"count": 3}, RANKED[:3]),
        ({"count": 99}, RANKED),
        ({"fraction": 0.39}, RANKED[:3]),
        ({"fraction": 0.001}, RANKED[:1]),
        ({"tokens": 39}, RANKED[:3]),
        ({"tokens": 38}, RANKED[:2]),
        ({"ranks": "3-5"}, RANKED[2:5]),
        ({"count": 4, "bottom": True}, [2, 8, 6, 9]),
    ],
)
def test_amounts(scores, options, expected):
    for source in ("s.npy", scores):
        selection = gradattr.select(source, **options)
        assert selection.rows.tolist() == expected and selection.scores.tolist() == [SCORES[at] for at in expected]


def test_the_file_and_the_report(scores, capsys):
    main(["select", "s.npy", "--data", "data.jsonl", "--count", "5", "--out", "out/top.jsonl"])
    assert read_rows("out/top.jsonl") == [
        ROWS[at] | {"gradattr_row": at, "gradattr_score": SCORES[at]} for at in RANKED[:5]
    ]
    summary, unranked, *tables = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line)
    assert "top" in summary and numbers_in(summary) == [5, 10, 50, 66, 9, 3]  # rows, their share, tokens and scores
    assert "gradient" in unranked and numbers_in(unranked) == [1]
    assert tables == [
        "source selected all",
        "odd 80.0% 50.0%",
        "even 20.0% 50.0%",
        "tokens per row selected all",
        "mean 13 14",
        "shortest 10 10",
        "median 13 14",
        "longest 17 19",
    ]


def test_a_random_baseline_is_seeded_and_skips_flagged_rows(scores):
    draws = [gradattr.select("s.npy", count=10, random=True, seed=seed).rows.tolist() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2] and sorted(draws[2]) == sorted(RANKED)


def test_other_data_is_refused_and_moved_data_is_not(scores):
    for rows in (ROWS[::-1], ROWS[:9], [*ROWS, ROWS[0]], [ROWS[0] | {"source": "x"}, *ROWS[1:]]):
        with pytest.raises(GradattrError, match="train"):
            gradattr.select("s.npy", write_rows("other.jsonl", rows), count=1, out="top.jsonl")
    assert not Path("top.jsonl").exists()
    Path("data.jsonl").unlink()
    with pytest.raises(GradattrError, match="data="):
        gradattr.select("s.npy", count=1)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "moved.parquet")
    assert gradattr.select("s.npy", "moved.parquet", count=1).records[0]["text"] == "row 1"


def test_only_the_same_selection_is_replaced_unasked(scores, tmp_path):
    for _ in range(2):
        gradattr.select("s.npy", count=2, out="top.parquet")
    before = snapshot(tmp_path)
    with pytest.raises(GradattrError, match="overwrite=True"):
        gradattr.select("s.npy", count=3, out="top.parquet")
    with pytest.raises(GradattrError, match="input"):
        gradattr.select("s.npy", count=3, out="data.jsonl", overwrite=True)
    assert snapshot(tmp_path) == before
    gradattr.select("s.npy", count=3, out="top.parquet", overwrite=True)
    assert pyarrow.parquet.read_table("top.parquet")["gradattr_row"].to_pylist() == RANKED[:3]


def test_cells_are_written_unchanged():
    rows = [{"text": '1+1\r\n"é"\x1b', "gradattr_score": 5}, {"text": "007", "tags": [{"a": 1}], "big": 2**62 + 1}]
    scored(rows, [2, 1])
    for name in ("top.jsonl", "top.csv", "top.parquet"):
        gradattr.select("s.npy", count=2, out=name)
    expected = [row | {"gradattr_row_2": at, "gradattr_score_2": 2 - at} for at, row in enumerate(rows)]
    assert read_rows("top.jsonl") == expected
    table = pyarrow.parquet.read_table("top.parquet").to_pylist()
    assert [{key: cell for key, cell in row.items() if cell is not None} for row in table] == expected
    with open("top.csv", newline="", encoding="utf-8") as file:
        assert [(row["text"], row["tags"]) for row in csv.DictReader(file)] == [
            (rows[0]["text"], ""),
            ("007", '[{"a": 1}]'),
        ]


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize(
    "row", [{"text": "=1+1"}, {"text": "\t@SUM(A1)"}, {"text": "-2+3+cmd|' /C calc'!A0"}, {"text": "t", "+A1": 1}]
)
def test_a_csv_with_a_formula_is_refused(row, drop):
    rows = [{"text": "first"}, row, {"text": "last"}]
    with pytest.raises(GradattrError, match=r"top\.csv.*\.jsonl"):
        gradattr.select([3, 2, 1], rows, count=1 if drop else 2, drop=drop, out="top.csv")
    assert not list(Path().iterdir())
    gradattr.select([3, 2, 1], rows, count=1, out="top.csv")  # only rows that are written count


def test_signed_numbers_are_no_formulas():
    cells = ["-1", "+0.5", "-1,5", "-2e-3"]
    gradattr.select([-1, -2, -3, -4], [{"text": cell} for cell in cells], count=4, out="top.csv")
    with open("top.csv", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == cells


@pytest.mark.parametrize(
    "cells, out, message",
    [
        ([1, "a"], "top.parquet", "top.parquet"),
        ([b"a", "a"], "top.parquet", "top.parquet"),
        ([1.5, True], "top.parquet", "top.parquet"),
        ([{}, {}], "top.parquet", "top.parquet"),
        (["\ud800", ""], "top.csv", "Unicode"),
        ([datetime.date(2020, 1, 2), b"a"], "top.jsonl", "bytes"),
    ],
)
def test_a_format_that_would_change_a_cell_is_refused(cells, out, message):
    with pytest.raises(GradattrError, match=message):
        gradattr.select([2, 1], [{"text": "t", "cell": cell} for cell in cells], count=2, out=out)
    assert not list(Path().iterdir())


def test_near_duplicates_are_passed_over_and_a_shared_system_prompt_makes_none():
    random = np.random.default_rng(0)
    system, first, second = (" ".join(map(str, random.integers(0, 10**6, size))) for size in (900, 60, 60))
    texts = [first, first.replace(" ", "\n "), second, first + " and more", "短い文", "短い文", "別の話です"]
    rows = [{"messages": [{"role": "system", "content": system}, {"role": "user", "content": text}]} for text in texts]
    for threshold, kept in ((0.8, [0, 2, 4, 6]), (1, [0, 2, 3, 4, 6])):
        selection = gradattr.select(-np.arange(7), rows, count=len(kept), dedupe=threshold)
        assert selection.rows.tolist() == kept and f" {7 - len(kept)} near-dup" in str(selection)


SHARED = " ".join(map(str, range(1000, 1500)))
SHARING = {
    "column": lambda text: {"prompt": text, "completion": "So.", "System_Prompt": SHARED},
    "Gemini": lambda text: {"contents": [{"parts": [{"text": text}]}], "systemInstruction": {"parts": [SHARED]}},
    "developer": lambda text: {
        "messages": [{"role": "developer", "content": SHARED}, {"role": "user", "content": text}]
    },
    "printed": lambda text: {
        "messages": str([{"role": "system", "content": SHARED}, {"role": "user", "content": text}])
    },
    "tools": lambda text: {"prompt": text, "completion": "So.", "tools": [{"name": "f", "description": SHARED}]},
}


@pytest.mark.parametrize("row", SHARING.values(), ids=SHARING)
def test_no_spelling_of_a_system_prompt_or_of_tools_makes_duplicates(row):
    rows = [row(text) for text in ("What is the capital of France?", "What do owls eat?", "What do owls eat?")]
    assert gradattr.select(-np.arange(3), rows, count=3, dedupe=0.8).rows.tolist() == [0, 1]


def test_a_column_that_was_collected_is_compared_whatever_its_name():
    texts = ["def add(a, b): return a + b", "print('a wholly other text')", "print('a wholly other text')"]
    data = write_rows("code.jsonl", [{"functions": text} for text in texts])
    store = gradattr.collect(save_tiny("model"), data, text_column="functions", proj_dim=64, out="code")
    scores = gradattr.score(store, store, aggregate="mean")
    assert len(gradattr.select(scores, count=3, dedupe=0.8)) == 2


def test_groups_take_turns():
    vectors = [[9, 0, 9], [8, 0, 0], [7, 7, 0], [0, 0, 2], [0, 0, 1], [1, 1, 0]]
    store_for("train", write_rows("data.jsonl", ROWS[:6]), vectors)
    targets = write_rows("t.jsonl", [{"text": "t", "task": task} for task in "abac"])
    store_for("t", targets, [[1, 0, 0], [0, 0, 1], [0, 1, 0], [1, 1, 1]], flags=[0, 0, 0, RowFlag.NO_LABELS])
    gradattr.score("train", "t", metric="dot", out="s.npy")
    with pytest.raises(GradattrError, match="aggregate=.*quota=True"):
        gradattr.select("s.npy", count=2)
    selection = gradattr.select("s.npy", count=4, quota=True, group_by="task")
    picks = [(row["gradattr_row"], row["gradattr_group"], row["gradattr_score"]) for row in selection.records]
    assert picks == [(2, "a", 7), (0, "b", 9), (1, "a", 4), (3, "b", 2)] and "2 by a, 2 by b" in str(selection)
    assert gradattr.select("s.npy", count=3, quota=True).rows.tolist() == [0, 3, 2]


def test_sequences_that_are_not_in_the_data_are_listed_and_never_written():
    """A followed run may have trained on some. They come after the data's rows."""
    scores = scored(ROWS[:3], [1, 2, 3, 9], origin=[0, 1, 2, 3])
    assert gradattr.select(scores, count=2, dedupe=0.9).rows.tolist() == [2]
    gradattr.select(scores, count=1, drop=True, out="rest.jsonl")
    assert read_rows("rest.jsonl") == ROWS[:3]
    assert scores.to_pandas().source.isna().tolist() == [False, False, False, True]
    assert gradattr.audit("train").copy_of.tolist() == [-1] * 4
    assert '"3":{"text"' in gradattr.report(scores).read_text("utf-8")


def test_a_document_stands_for_its_chunks():
    facts = {"origin": [0, 0, 1, 1, 2], "labelled": [3, 1, 4, 0, 0]}
    scored(ROWS[:3], [2, 10, 3, 99, 99], flags=[0, 0, 0, RowFlag.NO_LABELS, RowFlag.NO_LABELS], **facts)
    selection = gradattr.select("s.npy", fraction=1)
    assert (selection.rows.tolist(), selection.scores.tolist()) == ([0, 1], [4, 3]) and "46 tokens" in str(selection)


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("s.npy", {}, "count.*tokens"),
        ("s.npy", {"count": 1, "tokens": 5}, "count.*tokens"),
        ("s.npy", {"fraction": 5}, "fraction"),
        ("s.npy", {"ranks": "0-3"}, "ranks"),
        ("s.npy", {"ranks": "10-12"}, "9 rows of 10"),
        ("s.npy", {"tokens": 3}, "tokens="),
        ("s.npy", {"count": 1, "quota": True}, "aggregate="),
        ("s.npy", {"count": 1, "seed": 1}, "seed="),
        ("s.npy", {"count": 1, "mix_by": "sorce"}, "sorce.*source"),
        ("s.npy", {"count": 1, "out": "top.txt"}, "jsonl"),
        ("train", {"count": 1}, "train"),
        ("none.npy", {"count": 1}, "none.npy"),
        (SCORES, {"count": 1}, "data="),
        (SCORES, {"tokens": 9, "data": "data.jsonl"}, "tokens="),
        (SCORES[:9], {"count": 1, "data": "data.jsonl"}, "10.* 9|9.* 10"),
        ([1, np.nan], {"count": 1}, "1 .*NaN"),
    ],
)
def test_mistakes_are_named(scores, source, options, message):
    with pytest.raises(GradattrError, match=message):
        gradattr.select(source, **options)


def test_with_no_usable_row_the_cause_is_named():
    scored(ROWS[:2], [1, 2], flags=[RowFlag.NO_LABELS] * 2)
    with pytest.raises(GradattrError, match="gradient"):
        gradattr.select("s.npy", tokens=100)


def test_altered_scores_and_gradients_are_not_taken_for_scores(scores):
    flip_byte(Path("s.npy"), -1)
    gradattr.export("train", out="train.npy")
    for name, message in (("s.npy", "record"), ("train.npy", "gradients")):
        with pytest.raises(GradattrError, match=message):
            gradattr.select(name, count=1)


def test_from_collection_to_selection(llama_folder):
    rows = [{"question": f"What is {word}?", "answer": word * 3, "id": word} for word in ("ab", "cd", "ef", "gh")]
    write_rows("data.jsonl", [*rows, {"question": "unused", "answer": "unused"}])
    write_rows("t.jsonl", [rows[2] | {"task": "x"}])
    gradattr.collect(llama_folder, "data.jsonl", limit=4, target="t.jsonl", proj_dim=256)
    gradattr.score("train.npy", "target.npy", aggregate="group-max", group_by="task", out="s.npy")
    (record,) = gradattr.select("s.npy", fraction=0.25, dedupe=0.9).records
    assert record == rows[2] | {"gradattr_row": 2, "gradattr_score": pytest.approx(1, abs=1e-3)}

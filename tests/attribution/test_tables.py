import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.data import RowFlag
from tests.attribution.support import read_rows, store_for, write_rows
from tests.store.making import store_of, vectors_for


def read_table(name):
    if name.endswith(".csv"):
        with open(name, newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        return [{k: v if "text" in k or k == "end" else json.loads(v or "null") for k, v in r.items()} for r in rows]
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    return read_rows(name) if name.endswith(".jsonl") else json.loads(Path(name).read_bytes())


@pytest.mark.parametrize("name", ["s.csv", "s.jsonl", "s.json", "s.parquet"])
def test_tables_hold_what_the_result_holds(name):
    train = store_of("train", vectors_for(5), flags=[0, RowFlag.NO_LABELS, 0, 0, 0])
    first, second = store_of("a", vectors_for(2, seed=1)), store_of("b", vectors_for(3, seed=2))
    result = gradattr.score(train, first, second, aggregate="mean", weights=(1, -1), out=name)
    table = read_table(name)
    assert table[1] == {"row": 1, "score": None, "error": None, "score_1": None, "score_2": None, "text": "text é1"}
    assert len(table) == 5 and len(result.top()) == 4
    for row, score, text, error, by_set in result.top():
        assert list(table[row].values()) == [row, score, pytest.approx(error), *by_set, text]

    with pytest.raises(GradattrError, match="overwrite=True"):
        gradattr.score(train, first, out=name)
    result = gradattr.score(train, first, top_k=2, out=name, overwrite=True)
    table, worst = read_table(name), result.bottom(1)[1]
    assert [(line["target"], line["end"], line["rank"]) for line in table[:3]] == [
        (0, "top", 1),
        (0, "top", 2),
        (0, "bottom", 1),
    ]
    assert list(table[7].values()) == [1, "bottom", 2, worst.row, worst.score, worst.error, worst.text, "text é1"]


def test_text_stays_text_in_a_spreadsheet():
    risky = ["=1+1", " +cmd", "-2", "@SUM(A1)", "\tx", "＝1", "007", "1/2", "1e3"]
    plain = ['say "a";=1,\nb', "2 cats", ""]
    store = store_of("s", vectors_for(12), texts=risky + plain)
    for name in ("s.csv", "s.jsonl"):
        gradattr.score(store, store, aggregate="mean", out=name)
    assert [line["text"] for line in read_table("s.csv")] == ["'" + text for text in risky] + plain
    assert [line["text"] for line in read_table("s.jsonl")] == risky + plain


def test_a_table_never_replaces_the_data_and_a_failure_leaves_nothing():
    store = store_for("s", write_rows("data.jsonl", [{"text": "a"}]), vectors_for(1))
    with pytest.raises(GradattrError, match="input"):
        gradattr.score(store, store, out="data.jsonl", overwrite=True)
    with pytest.raises(GradattrError, match="NaN"):
        gradattr.score(np.full((2, 8), np.nan), store, aggregate="max", out="new.csv")
    assert {path.name for path in Path().iterdir()} == {"s", "data.jsonl"}

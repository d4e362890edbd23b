"""Frames, formatted data sets and the CSV that pandas saves give the rows that went into them."""

import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows
from gradattr.data.shapes.cells import parse_cell
from tests.data.support import END, assistant, examples_of, labels_of, read, user, written


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(**arguments):
    return assistant("", tool_calls=2 * [{"type": "function", "function": {"name": "f", "arguments": arguments}}])


SETS = {
    "chats": [
        {"messages": [user('It\'s "é"?\n\\n'), assistant("日 '\x00")]},
        {"messages": [user("a"), assistant("b")]},
    ],
    "parts": [{"messages": [user(parts("a", "b")), assistant(parts("c " * 50, "d"))]}],
    "calls": [{"messages": [user("a"), calling(x=0.1, places=["b", "c"], grid=[[1, 2], [3]], on=True)]}],
    "history": [{"prompt": "a", "completion": "b", "history": [["c", "d"], ["e", "f"]]}],
    "ids": [{"input_ids": list(range(3, 90)), "labels": [-100] * 40 + list(range(43, 90))}],
    "pairs": [{"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]}],
    "one-message": [{"prompt": "a", "chosen": assistant("b"), "rejected": assistant("c")}],
    "gemini": [
        {"systemInstruction": {"parts": [{"text": "a"}]}, "contents": [{"role": "model", "parts": [{"text": "b"}]}]}
    ],
    "mixed": [{"messages": [user("a"), assistant("b")]}, {"prompt": "c", "completion": ""}, {"text": "d"}],
    "look-alikes": [{"prompt": "['a', 'b']", "completion": "[1 2]"}, {"prompt": "(1, 2)", "completion": "{'a': 1}"}],
}


def hashes(source):
    with examples_of(source) as examples:
        return examples.hashes.tolist()


@pytest.mark.parametrize("name", SETS)
def test_frames_and_their_tables_give_the_same_tokens(tmp_path, name):
    frame, expected = pd.DataFrame(SETS[name]), hashes(SETS[name])
    frame.to_parquet(tmp_path / "a.parquet")
    for variant in (frame, pd.read_parquet(tmp_path / "a.parquet")):
        assert hashes(variant) == expected
        for file, options in {"a.csv": {}, "b.csv": {"index": False}, "c.tsv": {"index": False, "sep": "\t"}}.items():
            variant.to_csv(tmp_path / file, **options)
            assert hashes(tmp_path / file) == expected


@pytest.mark.parametrize("kind", ["numpy", "torch", "pandas", "arrow"])
@pytest.mark.parametrize("name", ["parts", "calls", "history", "ids"])
def test_a_data_sets_format_changes_no_token(name, kind):
    assert hashes(datasets.Dataset.from_list(SETS[name]).with_format(kind)) == hashes(SETS[name])


def test_a_format_still_hides_columns():
    rows = datasets.Dataset.from_list([SETS["calls"][0] | {"text": "hidden", "id": 1}])
    assert [set(row) for row in read(rows.with_format("torch", ["messages", "id"]))] == [{"messages", "id"}]


def test_arrays_become_lists_at_any_depth():
    cells = {np.str_("a"): (np.int64(1), np.array([torch.ones(1), {"b": np.True_}], object)), "c": pd.NA}
    [row] = read([{"text": np.str_("t"), "cells": cells}])
    assert repr(row) == "{'text': 't', 'cells': {'a': [1, [[1.0], {'b': True}]], 'c': None}}"
    assert labels_of({"messages": [user("a"), assistant("b", weight=pd.NA, tool_calls=np.nan)]}) == ["b" + END]


def test_a_row_that_holds_itself_is_refused():
    row = {"text": "a"}
    row["twice"] = [row, row]
    with pytest.raises(GradattrError, match="nested.* 64"):
        read([row])


def test_a_frame_with_a_column_twice_is_refused():
    with pytest.raises(GradattrError, match="'text'"):
        read(pd.DataFrame([["a", "b"]], columns=["text", "text"]))


def test_a_tables_cells_stay_as_written(tmp_path):
    """Stored fingerprints are of these."""
    pd.DataFrame([{"text": "a", "tags": ["b", "c"]}]).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == [{"column 1": "0", "text": "a", "tags": "['b', 'c']"}]


def test_a_missing_text_is_not_skipped_silently(tmp_path, capsys):
    pd.DataFrame({"text": ["a", None, "b"]}).to_csv(tmp_path / "a.csv", index=False)
    assert [row.line for row in open_rows(tmp_path / "a.csv", RowOptions())] == [2, 4]
    assert "1 row" in capsys.readouterr().err


def as_arrays(value):
    if isinstance(value, dict):
        return {key: as_arrays(cell) for key, cell in value.items()}
    if not isinstance(value, list):
        return value
    array = np.empty(len(value), object)
    for index, item in enumerate(value):
        array[index] = as_arrays(item)
    return array


TEXT = st.text(st.sampled_from("a é日\n\\'\"[], .\x00\u2028\U000e0001") | st.characters(), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True)
@given(st.lists(VALUES, max_size=3))
def test_any_printed_list_comes_back(value):
    for text in (repr(value), str(as_arrays(value)), repr(as_arrays(value))):
        assert json.dumps(parse_cell(text)) == json.dumps(value)


def test_printed_scalars():
    value = [np.int64(1), np.float32(0.5), np.str_("a"), np.True_, pd.NA, (1,), np.eye(1), torch.tensor([2]).int()]
    assert parse_cell(repr(value)) == [1, 0.5, "a", True, None, [1], [[1.0]], [2]]


@pytest.mark.parametrize(
    "cell",
    [str(np.arange(1001)), "[1, __import__('os').getpid()]", "[1", "[1] 2", '[{"a": 1} {"a": 2}]', "[" * 70 + "]" * 70],
    ids=lambda value: "",
)
def test_a_cell_that_is_no_whole_list_is_refused(tmp_path, cell):
    path = written(tmp_path / "a.csv", pd.DataFrame({"input_ids": [cell]}).to_csv())
    with pytest.raises(GradattrError, match="line 2: input_ids"):
        examples_of(path)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_frame_saved_as_one_json_object_is_refused_with_the_remedy(tmp_path, orient):
    pd.DataFrame({"prompt": ["a", "c"], "completion": ["b", "d"]}).to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(GradattrError, match="orient='records'"):
        examples_of(tmp_path / "a.json")


def test_a_blank_cell_of_labels_counts_as_absent(tmp_path):
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9]}]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    with examples_of(tmp_path / "a.csv") as saved, examples_of(rows) as clean:
        assert saved.hashes.tolist() == clean.hashes.tolist()


def test_parquet_maps_are_objects(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    column = pa.array([[list(message.items()) for message in messages]], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.pq")
    with examples_of(tmp_path / "a.pq") as saved, examples_of([{"messages": messages}]) as clean:
        assert saved.hashes.tolist() == clean.hashes.tolist()

"""`select --drop` and `--threshold`."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import gradattr
from gradattr import GradattrError

SCORES = np.array([0.1, 0.9, -0.3, 0.7], np.float32)
# A header, and then each row as it stands in the file.
FILES = {
    "a.jsonl": [
        "",
        '{"b":1.50,  "text": "\\u00e9"}\r\n',
        '{"text": "x"}\n\n',
        '{"text": "é", "n": 1e3}\n',
        '{"text": "z"}',
    ],
    "b.json": ["", *(json.dumps({"text": text}, indent=2) + "\n" for text in "abcd")],
    "a.csv": ["\ufefftext;n\r\n", "a;007\r\n", '"b\r\nc";2\r\n', '"=d";3\r\n', "e;4\r\n"],
    "a.tsv": ["text\tn\n", "a\t1\n", "b\t2\n", "c\t3\n", "d\t4\n"],
    "a.txt": ["", "one\n", "two\n", "three\n", "four\n"],
}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_other_rows_are_copied_byte_for_byte(name, encoding):
    head, *rows = FILES[name]
    head = head if encoding == "utf-8" else head.removeprefix("\ufeff")
    Path(name).write_bytes((head + "".join(rows)).encode(encoding))
    result = gradattr.select(SCORES, name, count=2, drop=True, out=f"clean-{name}")
    assert Path(f"clean-{name}").read_bytes() == (head + rows[0] + rows[2]).encode(encoding)
    assert result.rows.tolist() == [1, 3] and str(result).startswith("Dropped 2 of 4")


def test_parquet_keeps_its_types_and_other_formats_their_cells():
    table = pyarrow.table({"text": list("abcd"), "n": pyarrow.array([1, 2, None, 4], pyarrow.int8())})
    pyarrow.parquet.write_table(table, "a.parquet")
    Path("a.json").write_text(json.dumps(table.to_pylist(), indent=1))
    for data, out in (("a.parquet", "b.parquet"), ("a.parquet", "b.jsonl"), ("a.json", "b.json")):
        gradattr.select(SCORES, data, threshold=0.7, drop=True, out=out)
    assert pyarrow.parquet.read_table("b.parquet").equals(table.take([0, 2]))
    lines = list(map(json.loads, Path("b.jsonl").read_text().splitlines()))
    assert lines == json.loads(Path("b.json").read_text()) == table.take([0, 2]).to_pylist()
    with pytest.raises(GradattrError, match="cannot be written as .txt"):
        gradattr.select(SCORES, "a.json", count=1, drop=True, out="b.txt")


def test_a_threshold():
    rows = [{"text": text} for text in "abcd"]
    assert gradattr.select(SCORES, rows, threshold=0.1).rows.tolist() == [1, 3, 0]
    assert gradattr.select(SCORES, rows, threshold=0.1, bottom=True).rows.tolist() == [2, 0]
    assert not len(gradattr.select(SCORES, rows, threshold=1, drop=True, out="all.jsonl"))
    assert len(Path("all.jsonl").read_text().splitlines()) == 4
    with pytest.raises(GradattrError, match="No row reaches"):
        gradattr.select(SCORES, rows, threshold=1)

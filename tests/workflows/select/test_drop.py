"""What `select` writes, with --drop and without, and --threshold."""

import bz2
import gzip
import json
import lzma
from decimal import Decimal
from itertools import combinations
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import gradattr
from gradattr import GradattrError
from tests.data.support import examples_of
from tests.tiny import save_tiny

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
    "a.csv": ["\ufefftext;n\r\n", "a;007\r\n", '"b\r\nc";2\r\n', '"d";3\r\n', "e;4\r\n"],
    "a.tsv": ["text\tn\n", "a\t1\n", "b\t2\n", "c\t3\n", "d\t4\n"],
    "a.txt": ["", "one\n", "two\n", "three\n", "four\n"],
}


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_the_other_rows_are_copied_byte_for_byte(name, encoding):
    head, *rows = FILES[name]
    head = head if encoding != "utf-16" else head.removeprefix("\ufeff")
    Path(name).write_bytes((head + "".join(rows)).encode(encoding))
    result = gradattr.select(SCORES, name, count=2, drop=True, out=f"clean-{name}")
    assert Path(f"clean-{name}").read_bytes() == (head + rows[0] + rows[2]).encode(encoding)
    assert result.rows.tolist() == [1, 3] and str(result).startswith("Dropped 2 of 4")


@pytest.mark.parametrize("drop, heading", [(True, "dropped"), (False, "selected")])
def test_the_table_says_what_happens_to_the_chosen_rows(drop, heading):
    rows = [{"text": "t", "source": source} for source in "abab"]
    lines = [line.split() for line in str(gradattr.select(SCORES, rows, count=2, drop=drop)).splitlines()]
    assert ["source", heading, "all"] in lines and ["b", "100.0%", "50.0%"] in lines


def test_parquet_keeps_its_types_and_other_formats_their_cells():
    table = pyarrow.table({"text": list("abcd"), "n": pyarrow.array([1, 2, None, 4], pyarrow.int8())})
    pyarrow.parquet.write_table(table, "a.parquet")
    Path("a.json").write_text(json.dumps(table.to_pylist(), indent=1))
    for data, out in (("a.parquet", "b.parquet"), ("a.parquet", "b.jsonl"), ("a.json", "b.json")):
        gradattr.select(SCORES, data, threshold=0.7, drop=True, out=out)
    assert pyarrow.parquet.read_table("b.parquet").equals(table.take([0, 2]))
    lines = list(map(json.loads, Path("b.jsonl").read_text().splitlines()))
    assert lines == json.loads(Path("b.json").read_text()) == table.take([0, 2]).to_pylist()
    with pytest.raises(GradattrError, match="b.txt"):
        gradattr.select(SCORES, "a.json", count=1, drop=True, out="b.txt")


def test_a_threshold():
    rows = [{"text": text} for text in "abcd"]
    assert gradattr.select(SCORES, rows, threshold=0.1).rows.tolist() == [1, 3, 0]
    assert gradattr.select(SCORES, rows, threshold=0.1, bottom=True).rows.tolist() == [2, 0]
    assert not len(gradattr.select(SCORES, rows, threshold=1, drop=True, out="all.jsonl"))
    assert len(Path("all.jsonl").read_text().splitlines()) == 4
    with pytest.raises(GradattrError, match="threshold"):
        gradattr.select(SCORES, rows, threshold=1)


def drop(data, numbers, count, out):
    gradattr.select(np.isin(np.arange(count), numbers) * 1.0, data, threshold=1, drop=True, out=out, overwrite=True)
    return Path(out).read_bytes()


def pick(data, numbers, count, out):
    scores = np.zeros(count)
    scores[numbers] = np.arange(len(numbers), 0, -1)
    gradattr.select(scores, data, count=len(numbers), out=out)


def scored(data, **options):
    store = gradattr.collect(save_tiny(Path("model")), data, proj_dim=64, out="store", **options)
    return gradattr.score(store, metric="loss")


EXACT = [f'{{"text":"row {at}","amount":0.1234567890123456789{at},"bound":1e400,"n":1.50}}' for at in range(3)]


@pytest.mark.parametrize(
    ("opening", "separator", "closing"),
    [("[", ",", "]"), ("\ufeff[\r\n  ", ",\r\n  ", "\r\n]\r\n"), ('{"data": [', ", ", "]}\n")],
)
def test_an_array_keeps_its_layout_whichever_rows_go(opening, separator, closing):
    Path("a.json").write_bytes((opening + separator.join(EXACT) + closing).encode())
    for numbers in (numbers for size in range(4) for numbers in combinations(range(3), size)):
        kept = [row for at, row in enumerate(EXACT) if at not in numbers]
        assert drop("a.json", numbers, 3, "b.json") == (opening + separator.join(kept) + closing).encode()


def test_numbers_keep_their_digits_or_the_format_is_refused():
    Path("a.json").write_text("[" + ",\n".join(row.replace(",", ",\n  ") for row in EXACT) + "]")
    rows = [json.loads(row, parse_float=str) for row in EXACT]
    assert [json.loads(line, parse_float=str) for line in drop("a.json", [1], 3, "b.jsonl").splitlines()] == rows[::2]
    pick("a.json", [2, 0], 3, "c.json")
    picked = json.loads(Path("c.json").read_text(), parse_float=str)
    assert picked == [
        rows[row] | {"gradattr_row": row, "gradattr_score": score} for row, score in ((2, "2.0"), (0, "1.0"))
    ]
    for out in ("d.parquet", "d.csv"):
        with pytest.raises(GradattrError, match="a.json, line 1"):
            drop("a.json", [1], 3, out)
        assert not Path(out).exists()


UNPACK = {
    "": bytes,
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda content: pyarrow.CompressedInputStream(pyarrow.BufferReader(content), "zstd").read(),
}


@pytest.mark.parametrize("suffix", UNPACK)
def test_the_output_is_compressed_as_its_name_says(suffix):
    Path("a.csv.gz").write_bytes(gzip.compress("text|n\r\nOù|1\r\nb|2\r\n|\r\nc|3".encode("cp1252")))
    assert UNPACK[suffix](drop("a.csv.gz", [1], 3, f"b.csv{suffix}")) == "text|n\r\nOù|1\r\n|\r\nc|3".encode("cp1252")
    pyarrow.parquet.write_table(TYPED, "a.parquet")
    content = UNPACK[suffix](drop("a.parquet", [0], 4, f"b.parquet{suffix}"))
    assert pyarrow.parquet.read_table(pyarrow.BufferReader(content)).equals(pyarrow.parquet.read_table("a.parquet")[1:])


@pytest.mark.parametrize(
    ("suffix", "first", "second", "joined"),
    [
        (".csv", "text;n\na;1\nb;2", "\ufefftext;n\nc;3\nd;4\n", "text;n\nb;2\nd;4\n"),
        (".txt", "a\nb", "c\r\nd\r\n", "b\nd\r\n"),
        (".jsonl", f"{EXACT[0]}\n{EXACT[1]}", f"{EXACT[0]}\n{EXACT[2]}", f"{EXACT[1]}\n{EXACT[2]}"),
        (".json", f"[{EXACT[0]},{EXACT[1]}]", f"{EXACT[0]}\n{EXACT[2]}", f"[\n{EXACT[1]},\n{EXACT[2]}\n]\n"),
    ],
    ids=["csv", "txt", "jsonl", "json"],
)
def test_several_files_are_joined(suffix, first, second, joined):
    Path(f"a{suffix}").write_bytes(first.encode())
    Path(f"b{suffix}").write_bytes(second.encode())
    assert drop(f"a{suffix},b{suffix}", [0, 2], 4, f"c{suffix}") == joined.encode()


TYPED = pyarrow.table(
    {
        "text": pyarrow.array(list("abcd"), pyarrow.large_string()),
        "n": pyarrow.array([1, 2, None, 4], pyarrow.int8()),
        "x": pyarrow.array([0.1, 0.2, 0.3, 0.4], pyarrow.float32()),
        "price": pyarrow.array([Decimal("1.10")] * 4, pyarrow.decimal128(20, 2)),
        "at": pyarrow.array([1, 2, 3, 4], pyarrow.timestamp("ns", "UTC")),
        "kind": pyarrow.array(list("xyxz")).dictionary_encode(),
    },
    metadata={"made by": "me"},
)


@pytest.mark.parametrize("data", ["a.parquet", "a.feather", "parts"])
@pytest.mark.parametrize("suffix", [".parquet", ".feather"])
def test_columns_keep_their_arrow_types(data, suffix):
    pyarrow.parquet.write_table(TYPED, "a.parquet")
    pyarrow.feather.write_feather(TYPED, "a.feather", chunksize=3)
    Path("parts").mkdir()
    for at in (0, 2):
        pyarrow.parquet.write_table(TYPED[at : at + 2], f"parts/{at}.parquet")
    drop(data, [1], 4, f"kept{suffix}")
    pick(data, [3, 0], 4, "picked.parquet")
    kept = (pyarrow.parquet if suffix == ".parquet" else pyarrow.feather).read_table(f"kept{suffix}")
    picked = pyarrow.parquet.read_table("picked.parquet").select(TYPED.column_names)
    for table, rows in ((kept, [0, 2, 3]), (picked, [3, 0])):
        assert table.schema.equals(TYPED.schema) and table.schema.metadata == TYPED.schema.metadata
        assert table.to_pylist() == TYPED.take(rows).to_pylist()


def test_a_split_keeps_its_features_and_the_rows_past_the_limit():
    features = datasets.Features({"text": datasets.Value("string"), "kind": datasets.ClassLabel(names=["x", "y"])})
    split = datasets.Dataset.from_dict({"text": ["a b", "c d", "e f", "g h"], "kind": [0, 1, 1, 0]}, features)
    datasets.DatasetDict(train=split.select([0]), test=split).save_to_disk("saved")
    [row] = gradattr.select(scored("saved", split="test", limit=2), count=1, drop=True, out="b.parquet").rows
    kept = pyarrow.parquet.read_table("b.parquet")
    assert datasets.Features.from_arrow_schema(kept.schema) == features
    assert kept.to_pylist() == [cells for at, cells in enumerate(split) if at != row]


def test_bad_rows_and_rows_past_the_limit_stay_and_a_chunked_document_goes_whole():
    lines = [json.dumps({"text": "one two three " * 9}) + "\n", "{broken\n", '{"text": "late"}\n', "[also broken\n"]
    Path("a.jsonl").write_text("".join(lines))
    scores = scored("a.jsonl", limit=2, keep_bad_rows=True, chunk_length=8)
    gradattr.select(scores, count=1, drop=True, out="b.jsonl")
    assert Path("b.jsonl").read_text() == "".join(lines[1:])
    with pytest.raises(GradattrError, match="a.jsonl, line 2"):
        gradattr.select(scores, count=1, drop=True, out="b.parquet")


def test_rows_of_files_with_different_options_need_no_options_afterwards():
    Path("qa.csv").write_text("Q,A\nWhy?,So.\n")
    Path("web.jsonl").write_text('{"body": "A page.", "text": "Its title"}\n')
    Path("read.jsonl").write_text('{"context": "Owls hunt.", "question": "Who?", "answer": "Owls."}\n')
    Path("rest.jsonl").write_text('{"text": "Last."}\n')
    options = {
        "qa.csv": {"prompt_column": "Q", "response_column": "A"},
        "web.jsonl": {"text_column": "body"},
        "read.jsonl": {"prompt_template": "{context} {question}"},
    }
    data = "qa.csv,web.jsonl,read.jsonl,rest.jsonl"
    scores, hashes = scored(data, file_options=options), examples_of(data, file_options=options).hashes
    rows = gradattr.select(scores, count=4, out="picked.jsonl").rows
    assert examples_of("picked.jsonl").hashes.tolist() == hashes[rows].tolist()
    assert "Its title" in Path("picked.jsonl").read_text()
    rows = gradattr.select(scores, count=1, drop=True, out="kept.jsonl").rows
    assert examples_of("kept.jsonl").hashes.tolist() == np.delete(hashes, rows).tolist()


def test_a_copied_table_holds_no_formula():
    Path("a.tsv").write_text("text\tn\n=1+1\t-1\nb\t-0.5\n")
    assert drop("a.tsv", [0], 2, "b.tsv") == b"text\tn\nb\t-0.5\n"
    with pytest.raises(GradattrError, match="c.tsv"):
        drop("a.tsv", [1], 2, "c.tsv")


def test_a_data_frame_keeps_its_types():
    frame = TYPED.select(["text", "x", "kind"]).to_pandas()
    drop(frame, [0], 4, "a.parquet")
    assert pyarrow.parquet.read_table("a.parquet").to_pandas().equals(frame[1:].reset_index(drop=True))


@pytest.mark.parametrize("layout", ["file", "stream"])
def test_an_arrow_file_keeps_its_layout(layout):
    with getattr(pyarrow.ipc, f"new_{layout}")("a.arrow", TYPED.schema) as writer:
        writer.write_table(TYPED)
    assert getattr(pyarrow.ipc, f"open_{layout}")(drop("a.arrow", [0], 4, "b.arrow")).read_all().equals(TYPED[1:])

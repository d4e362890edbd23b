"""zstd, Arrow and Parquet, and small files that unpack to too much."""

import gzip
import io
import random
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows
from gradattr.data.formats import compression as limits
from tests.data.support import assistant, examples_of, jsonl, read, user, written

ROWS = [{"messages": [user(f"Où {n}?"), assistant("Là.")], "id": n} for n in range(5)]
TABLE = pa.Table.from_pylist(ROWS)


def lower_unpacking_limits(monkeypatch, size, lines):
    """Reaching the real limits takes seconds."""
    monkeypatch.setattr(limits, "BASE_BYTES", size)
    monkeypatch.setattr(limits, "BASE_LINES", lines)


def zstd(content):
    return pa.compress(content.encode() if isinstance(content, str) else content, "zstd", asbytes=True)


def arrow(table, new=pa.ipc.new_stream, compression=None, rows=None):
    with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table, rows)
    return sink.getvalue()


def parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **{"compression": "zstd", "store_schema": False} | options)
    return sink.getvalue()


FILES = {
    "a.jsonl.zst": zstd(jsonl(ROWS)),
    "frames.jsonl.zstd": zstd(jsonl(ROWS[:2])) + zstd(jsonl(ROWS[2:])),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd(jsonl(ROWS)),
    "utf16.json.zst": zstd(jsonl(ROWS).encode("utf-16")),
    "unnamed.jsonl": zstd(jsonl(ROWS)),
    "stream.arrow": arrow(TABLE, rows=2),
    "file.arrow": arrow(TABLE, pa.ipc.new_file, rows=2),
    "zstd.arrows": arrow(TABLE, compression="zstd"),
    "lz4.feather": arrow(TABLE, pa.ipc.new_file, "lz4"),
    "a.arrow.zst": zstd(arrow(TABLE)),
    "a.parquet.gz": gzip.compress(parquet(TABLE)),
    "inside.parquet.gzip": parquet(TABLE, compression="gzip", row_group_size=2),
}


@pytest.mark.parametrize("name", FILES)
def test_packed_files_give_the_clean_rows(tmp_path, name):
    path = written(tmp_path / name, FILES[name])
    assert read(path) == read(tmp_path) == read(f"{tmp_path}/*") == ROWS
    assert open_rows(path, RowOptions()).fingerprint() == open_rows(ROWS, RowOptions()).fingerprint()


def test_zstd_wraps_tables_and_text(tmp_path):
    assert read(written(tmp_path / "a.csv.zst", zstd("text\na\n"))) == [{"text": "a"}]
    assert read(written(tmp_path / "a.txt.zst", zstd("a\n"))) == [{"text": "a"}]


@pytest.mark.parametrize("name", ["a.jsonl.zst", "stream.arrow", "lz4.feather", "inside.parquet.gzip"])
def test_a_damaged_file_is_read_or_refused_cleanly(tmp_path, name):
    whole, pick = FILES[name], random.Random(0)
    with pytest.raises(GradattrError, match=name):
        read(written(tmp_path / name, whole[:-30]))
    for at in pick.sample(range(len(whole)), 60):
        try:
            assert read(written(tmp_path / name, whole[:at] + pick.randbytes(2) + whole[at + 2 :]))
        except GradattrError as error:
            assert name in str(error)


def test_the_shards_of_a_data_set(tmp_path):
    rows = [{"messages": [user("a"), assistant("1", weight=1)]}, {"messages": [user("c"), assistant("d")]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    saved = datasets.Dataset.from_list(rows, features)
    saved.save_to_disk(tmp_path / "sets/a", num_shards=2)
    saved.to_parquet(tmp_path / "a.parquet")
    assert read(f"{tmp_path}/sets/a/*.arrow") == read(tmp_path / "sets") == read(tmp_path / "a.parquet") == rows


def test_every_layout_of_a_column(tmp_path):
    texts, lists = ["a" * 20, None, "b"] * 700, [["a"], None, []] * 700
    columns = {
        "text": pa.array(["t"] * 2100, pa.string_view()),
        "large": pa.array(lists, pa.large_list(pa.large_string())),
        "view": pa.array(lists, pa.list_view(pa.string_view())),
        "fixed": pa.array([[text, text] for text in texts], pa.list_(pa.string(), 2)),
        "shared": pa.array(texts).dictionary_encode(),
        "runs": pa.RunEndEncodedArray.from_arrays([9, 2100], ["a", "b"]),
        "map": pa.array([[("k", text)] for text in texts], pa.map_(pa.string(), pa.string())),
        "struct": pa.array([text and {"a": [text]} for text in texts]),
        "none": pa.nulls(2100),
        "bytes": pa.array([b"ab"] * 2100, pa.binary(2)),
    }
    table = pa.table(columns)
    assert read(written(tmp_path / "a.arrow", arrow(table, pa.ipc.new_file, "zstd"))) == table.to_pylist()
    table = table.drop_columns(["view", "runs"]).set_column(0, "text", columns["text"].cast(pa.string()))
    delta = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}
    for options in ({}, {"store_schema": True}, {"dictionary_pagesize_limit": 1, "write_batch_size": 9}, delta):
        assert (
            read(written(tmp_path / "a.parquet", parquet(table, row_group_size=1500, **options))) == table.to_pylist()
        )


def repeated(count, size):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["a" * size])


def in_one_row(values):
    return pa.table({"text": ["a"], "list": pa.LargeListArray.from_arrays([0, len(values)], values)})


SIZE, LINES = "2 MB", "20,000 lines"
EXPANDING = {
    "blank.jsonl.gz": (lambda: gzip.compress(b'{"text": "a"}' + b"\n" * 10**6), LINES),
    "returns.txt.zst": (lambda: zstd("a" + "\r" * 10**6), LINES),
    "empty.csv.zst": (lambda: zstd("text,id\na,1\n" + ",\n" * 10**6), LINES),
    "cell.csv.zst": (lambda: zstd('text\n"' + "\n" * 10**6 + '"'), LINES),
    "values.json.zst": (lambda: zstd('[{"text": "a"}' + ",0" * 10**5 + "]"), LINES),
    "spaces.jsonl.zst": (lambda: zstd(('{"text": "a"' + " " * 10**6 + "}\n") * 9), SIZE),
    "whole.parquet.zst": (lambda: zstd(bytes(10**7)), SIZE),
    "shared.parquet": (lambda: parquet(pa.table({"text": repeated(100, 10**5)})), SIZE),
    "nested.parquet": (lambda: parquet(in_one_row(repeated(1000, 10**5))), SIZE),
    "plain.parquet": (lambda: parquet(pa.table({"text": ["a" * 10**5] * 100}), use_dictionary=False), SIZE),
    "nulls.parquet": (lambda: parquet(pa.table({"text": pa.nulls(10**5, pa.string())})), LINES),
    "list.parquet": (lambda: parquet(in_one_row(pa.nulls(10**6, pa.int8()))), SIZE),
    "shared.arrow": (lambda: arrow(pa.table({"text": repeated(1000, 10**5)}), compression="zstd"), SIZE),
    "buffer.arrow": (lambda: arrow(pa.table({"text": ["a" * 10**7]}), compression="zstd"), SIZE),
    "entry.feather": (lambda: arrow(pa.table({"text": repeated(1, 10**7)}), pa.ipc.new_file, "zstd"), SIZE),
    "list.arrow": (lambda: arrow(in_one_row(pa.Array.from_buffers(pa.null(), 2 * 10**9, [None]))), SIZE),
    "runs.arrow": (lambda: arrow(pa.table({"text": pa.RunEndEncodedArray.from_arrays([2 * 10**9], ["a"])})), LINES),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_small_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch, name):
    make, message = EXPANDING[name]
    path = written(tmp_path / name, make())
    lower_unpacking_limits(monkeypatch, 2_000_000, 20_000)
    with pytest.raises(GradattrError, match=message):
        for _ in open_rows(path, RowOptions()):
            pass


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_a_compressed_arrow_batch_is_refused_before_it_is_decompressed(tmp_path, monkeypatch, codec):
    path = written(tmp_path / "a.arrow", arrow(pa.table({"text": ["a" * 10**7]}), compression=codec))
    lower_unpacking_limits(monkeypatch, 2_000_000, 20_000)
    monkeypatch.setattr(limits, "BYTES_PER_FILE_BYTE", 1)
    monkeypatch.setattr(pa.ipc, "open_stream", lambda source: pytest.fail("pyarrow was asked to read the file"))
    with pytest.raises(GradattrError, match=SIZE):
        read(path)


def test_the_limits_grow_with_the_file(tmp_path, monkeypatch):
    lower_unpacking_limits(monkeypatch, 0, 0)
    rows = [{"text": f"row {n * n}"} for n in range(3000)]
    table = pa.Table.from_pylist(rows)
    for name, content in {
        "a.jsonl.zst": zstd(jsonl(rows)),
        "a.parquet": parquet(table),
        "a.arrow": arrow(table),
    }.items():
        assert read(written(tmp_path / name, content)) == rows


def test_repeated_cells_are_made_a_few_at_a_time(tmp_path):
    path = written(tmp_path / "a.parquet", parquet(pa.table({"text": repeated(100, 10**6)})))
    rows, before = open_rows(path, RowOptions()), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0] for _ in rows]
    finally:
        tracemalloc.stop()
    assert len(held) == 100 and max(held) < 20e6


def test_a_row_that_is_too_large_keeps_its_place(tmp_path):
    lists = pa.ListArray.from_arrays([0, 0, 40, 40], repeated(40, 10**6))
    path = written(tmp_path / "a.parquet", parquet(pa.table({"text": ["a", "b", "c"], "list": lists})))
    with pytest.raises(GradattrError, match="record 2: .*32 MB"):
        examples_of(path)
    assert [row.get("text") for row in read(path)] == ["a", None, "c"]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.json", lambda: '[{"text": "a"},' + " " * 16_100_000 + "]", "16,000,000 characters"),
        ("a.csv", lambda: "text\n" + ('"' + "a" * 100_000 + '\n",') * 161, "line 2: .*16,000,000"),
        ("a.csv", lambda: "text" + "," * 20_000, "20,000 columns"),
    ],
)
def test_what_never_ends_is_refused(tmp_path, name, make, message):
    with pytest.raises(GradattrError, match=message):
        read(written(tmp_path / name, zstd(make())))

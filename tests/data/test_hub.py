"""Hub data sets, from a server on loopback: their commits are kept to, and --limit streams."""

import io
import json
import socket

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

import gradattr
from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows, reopen_rows
from tests.data.loopback_hub import NAME, serving
from tests.data.support import assistant, examples_of, jsonl, read, user, written
from tests.tiny import tiny_model, tiny_tokenizer

FIRST, SECOND = ([{"text": f"{word} {n}"} for n in range(4)] for word in ("first", "second"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **more):
        if host != "127.0.0.1":
            pytest.fail(f"{host} is not on loopback")
        return look_up(host, *arguments, **more)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with serving() as server:
        settings = {"HF_ENDPOINT": server.url, "HF_DATASETS_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": False}
        settings |= {"DOWNLOADED_DATASETS_PATH": tmp_path / "downloads"}
        for key, value in (settings | {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}).items():
            monkeypatch.setattr(datasets.config, key, value)
        settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for key, value in (
            settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        ).items():
            monkeypatch.setattr(constants, key, value)
        yield server


def collect(**options):
    return gradattr.collect(tiny_model(), NAME, **{"tokenizer": tiny_tokenizer(), "proj_dim": 16} | options)


def commit_of(store):
    return store.header.data["sources"][0].get("revision")


@pytest.mark.parametrize("out, limit", [("s", None), ("s.npy", 3)])
def test_a_store_keeps_to_its_commit_when_the_hub_moves_on(hub, out, limit):
    first = hub.push({"train.jsonl": jsonl(FIRST)})
    assert collect(out=out, limit=limit, part="1/2") is None
    second = hub.push({"train.jsonl": jsonl(SECOND)})
    for _ in ("resumed", "finished"):
        store = collect(out=out, limit=limit)
        assert commit_of(store) == first and store.facts().preview == [row["text"] for row in FIRST[:limit]]
    gradattr.score(store, store, aggregate="mean", out="scores.npy")
    for place in ({}, {"data": NAME}):
        gradattr.select("scores.npy", count=len(store), out="chosen.jsonl", overwrite=True, **place)
        assert sorted(row["text"] for row in read("chosen.jsonl")) == store.facts().preview
    with pytest.raises(GradattrError, match="row 0"):
        collect(out=out, limit=limit, data_revision="main")
    assert commit_of(collect(out=out, limit=limit, overwrite=True)) == second


def test_each_set_has_its_own_revision_and_a_local_copy_serves_later(hub, tmp_path):
    old, new = hub.push({"train.jsonl": jsonl(FIRST)}, "v1"), hub.push({"train.jsonl": jsonl(SECOND)}, "v2")
    train, target = collect(data_revision="v1", target=NAME, target_data_revision=new, target_limit=1)
    assert (commit_of(train), commit_of(target)) == (old, new)
    assert (train.facts().preview[0], target.facts().preview) == ("first 0", ["second 0"])
    hub.branches["v1"] = new
    exact = gradattr.score(train, target, exact=True, model=tiny_model(), tokenizer=tiny_tokenizer())
    assert np.isfinite(exact).all()
    assert len(train.to_pandas(written(tmp_path / "copy.jsonl", jsonl(FIRST)))) == 4
    with pytest.raises(GradattrError, match="v3.*--data-revision"):
        read(NAME, data_revision="v3")
    for source in (tmp_path / "copy.jsonl", FIRST):
        with pytest.raises(GradattrError, match="--target-data-revision"):
            open_rows(source, RowOptions(data_revision="v1"), prefix="target_")


def test_a_record_with_no_commit_reads_the_latest(hub):
    latest = hub.push({"train.jsonl": jsonl(FIRST)})
    earlier = {"sources": [{"name": NAME, "path": None}], "row_options": {"limit": None}}
    assert open_rows(NAME, RowOptions(), earlier=earlier).sources == [{"name": NAME, "path": None, "revision": latest}]


def test_rows_are_reopened_at_their_commit_whatever_their_columns(hub):
    rows = [{"unknown": "a"}]
    record = {"sources": [{"name": NAME, "path": None, "revision": hub.push({"train.jsonl": jsonl(rows)})}]}
    hub.push({"train.jsonl": jsonl(SECOND)})
    assert [row.values for row in reopen_rows(NAME, RowOptions(), record)] == rows


def test_offline_the_cached_copy_is_used_unless_it_is_of_another_commit(hub, monkeypatch):
    other, cached = hub.push({"train.jsonl": jsonl(SECOND)}), hub.push({"train.jsonl": jsonl(FIRST)})
    assert read(NAME) == FIRST
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert read(NAME, limit=2) == read(NAME, limit=2, data_revision=cached) == FIRST[:2]
    assert open_rows(NAME, RowOptions()).sources[0]["revision"] == cached
    with pytest.raises(GradattrError, match=f"{cached}.*{other}"):
        read(NAME, data_revision=other)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


CHATS = [
    {"messages": [user("a"), assistant("b", weight=1)], "id": 1.5},
    {"messages": [user("c"), assistant("d")], "id": 2},
]
# In each, the later files alone would be read with other types than the first gives them.
FILES = {
    "csv": ["prompt,response\na,1.5\nb,2\n", "prompt,response\nc,3\nd,4\n"],
    "jsonl": [jsonl(CHATS), jsonl([{"messages": CHATS[1]["messages"]}] * 2)],
    "json": [json.dumps([{"prompt": "a", "response": n} for n in numbers]) for numbers in ((1.5, 2), (3, 4))],
    "parquet": [parquet([{"prompt": "a", "response": n} for n in numbers]) for numbers in ((1.5, 2), (3, 4))],
    "txt": ["a\nb\n", "c\nd\n"],
}


@pytest.mark.parametrize("kind", FILES)
def test_a_limit_streams_the_rows_that_a_download_gives(hub, tmp_path, kind):
    first, later = FILES[kind]
    names = [f"{name}.{kind}" for name in ("train-0", "train-1", "train-2", "test-0")]
    hub.push(dict(zip(names, [first, later, later, later], strict=True)))
    streamed = {"train": examples_of(NAME, limit=3), "test": examples_of(NAME, limit=2, split="test")}
    assert names[2] not in hub.fetched and not list(tmp_path.rglob("*.arrow"))
    for split, found in streamed.items():
        expected = examples_of(datasets.load_dataset(NAME, split=split).select(range(len(found))))
        assert np.array_equal(found.hashes, expected.hashes)
        assert found.record()["fingerprint"] == expected.record()["fingerprint"]
    assert read(NAME, limit=1, split="train[2:]") == read(NAME)[2:3]


def test_drop_keeps_the_rows_of_a_stream_that_were_not_scored(hub):
    table = pyarrow.Table.from_pylist(FIRST).append_column("n", pyarrow.array(range(4), pyarrow.int8()))
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    hub.push({"train.parquet": content.getvalue()})
    scores = gradattr.score(collect(limit=2), metric="loss")
    [row] = gradattr.select(scores, count=1, drop=True, out="kept.parquet").rows
    assert pyarrow.parquet.read_table("kept.parquet").equals(table.take([at for at in range(4) if at != row]))

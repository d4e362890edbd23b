"""Small stores for tests. A row's vector and facts follow from its number, so any store can be checked."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gradattr.store.header import Checkpoint, Header, Projection
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer


def make_header(dims=(8,), seed=0, kind="sketch", checkpoint=None, **changes):
    header = Header(
        features="gradient",
        checkpoints=(replace(Checkpoint("w1", None, None, {"type": "llama"}, "tiny", None), **(checkpoint or {})),),
        parameters=(("a.weight", (4, 3)), ("a.bias", (4,))),
        projection=Projection(kind, 1, seed, dims, tuple(f"layout{dim}" for dim in dims)),
        transform="none",
        number_format="float32",
        tokenizer={"fingerprint": "t1"},
        data={"sources": [{"name": "rows.jsonl", "path": "rows.jsonl"}], "fingerprint": "d1"},
        settings={"proj_dim": dims},
        fixed={"dtype": "float32"},
    )
    return replace(header, **changes)


def series_header(letters, rates=None, **changes):
    """One checkpoint for each letter, which is its fingerprint."""
    pairs = zip(letters, rates or [None] * len(letters), strict=True)
    checkpoints = [Checkpoint(letter, None, None, {}, f"step-{letter}", rate) for letter, rate in pairs]
    return make_header(checkpoints=checkpoints, **changes)


def hashes_for(count):
    return (np.arange(count, dtype=np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)


def vectors_for(count, dim=8, seed=0):
    """Exact in half precision, and the same first rows at any count."""
    return np.random.default_rng([seed, dim]).normal(size=(count, dim)).astype(np.float16).astype(np.float32)


def facts_for(rows, flags=None, texts=None):
    rows = np.asarray(rows)
    return RowFacts(
        loss=(rows / 4).astype(np.float32),
        tokens=rows + 10,
        labelled=rows + 1,
        flags=np.zeros(len(rows), np.uint8) if flags is None else np.asarray(flags)[rows],
        source=np.zeros(len(rows), int),
        line=rows + 1,
        origin=rows,
        preview=[texts[row] if texts else f"text é{row}" for row in rows],
    )


def writer_for(out, count=10, header=None, **options):
    options = {"hashes": hashes_for(count), "overwrite": False, "shard_rows": 3} | options
    return open_writer(out, header or make_header(), **options)


def add_rows(writer, rows, header=None):
    header, rows = header or make_header(), np.asarray(rows)
    count, seed = rows.max(initial=0) + 1, header.projection.seed
    writer.add(rows, {dim: vectors_for(count, dim, seed)[rows] for dim in header.projection.dims}, facts_for(rows))


def collect(out, count=10, header=None, **options):
    """Run to the end. Gives the store and the rows that had to be computed."""
    with writer_for(out, count, header, **options) as writer:
        pending = writer.pending()
        add_rows(writer, pending, header)
        return writer.finish(), pending.tolist()


def store_of(out, array, *, flags=None, texts=None, shuffle=0, **changes):
    """A store of these vectors, written out of order in shards of uneven sizes."""
    array = np.asarray(array, np.float32)
    random = np.random.default_rng(shuffle)
    with writer_for(out, len(array), make_header((array.shape[1],), **changes), shard_rows=None) as writer:
        for rows in np.split(random.permutation(len(array)), np.sort(random.integers(0, len(array), 3))):
            writer.add(rows, {array.shape[1]: array[rows]}, facts_for(rows, flags, texts))
            writer.commit()
        return writer.finish()


def series_of(out, arrays, header, *, flags=None, facts=None):
    """One array for each of the header's checkpoints, each written out of order in shards of uneven sizes."""
    random, count = np.random.default_rng(0), len(arrays[0])
    for index, array in enumerate(arrays):
        with writer_for(out, count, header, shard_rows=None, checkpoint=index) as writer:
            for rows in np.split(random.permutation(count), np.sort(random.integers(0, count, 2))):
                batch_facts = facts_for(rows, None if flags is None else flags[index])
                batch_facts = replace(
                    batch_facts, **{name: np.asarray(column)[rows] for name, column in (facts or {}).items()}
                )
                writer.add(rows, {array.shape[1]: array[rows]}, batch_facts)
                writer.commit()
            store = writer.finish()
    return store


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def shards_of(folder):
    return sorted(Path(folder).glob("shards-*/shard-*.safetensors"))


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)

"""Float64 references, and stores that stand for real data files."""

import json
from pathlib import Path

import numpy as np

from gradattr.data import RowOptions, open_rows
from tests.store.making import facts_for, make_header, series_of, writer_for


def reference(train, targets, metric="cosine", damping=0.1):
    train, targets = np.asarray(train, np.float64), np.asarray(targets, np.float64)
    if metric == "cosine":
        train, targets = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300) for rows in (train, targets))
    if metric == "influence":
        fisher, dim = train.T @ train / len(train), train.shape[1]
        return train @ np.linalg.solve(fisher + damping * np.trace(fisher) / dim * np.eye(dim), targets.T)
    return train @ targets.T


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def plain_series(out, arrays, header):
    """One shard for each checkpoint, which is quicker to write and read where a test needs many stores."""
    for index, array in enumerate(arrays):
        rows = np.arange(len(array))
        with writer_for(out, len(rows), header, shard_rows=None, checkpoint=index) as writer:
            writer.add(rows, {array.shape[1]: array}, facts_for(rows))
            store = writer.finish()
    return store


def plain_store(out, array, **changes):
    return plain_series(out, [array], make_header((array.shape[1],), **changes))


def store_for(out, data, vectors, flags=None, **facts):
    vectors = np.asarray(vectors, np.float32)
    header = make_header((vectors.shape[1],), data=data_record(data))
    return series_of(out, [vectors], header, flags=None if flags is None else [flags], facts=facts)


def data_record(path):
    """Return what a collection would record about this data file."""
    rows = open_rows(str(path), RowOptions())
    return {"sources": rows.sources, "original_rows": len(list(rows)), "fingerprint": rows.fingerprint()}


def limit_blocks(monkeypatch, size):
    """Read stores in blocks of `size` bytes, so that a tiny store takes several blocks."""
    monkeypatch.setattr("gradattr.store.shard.BLOCK_BYTES", size)

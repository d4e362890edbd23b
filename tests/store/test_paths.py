from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.store.paths import PathKind, kind_of
from gradattr.store.reader import finished_hashes, read_existing_header
from tests.store.making import add_rows, collect, hashes_for, make_header, vectors_for, writer_for


def test_every_kind_of_path_is_told_apart():
    collect("s")
    collect("s.npy")
    with writer_for("begun.npy"), writer_for("begun"):
        pass
    gradattr.score("s", "s", out="scores.npy")
    np.save("bare.npy", vectors_for(2))
    for name in ("less/dim8/all_orig.pt", "trak/0/grads.mmap", "rows.JSONL", "texts/a.txt", "notes.md"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("empty").mkdir()
    expected = {
        PathKind.MISSING: ["absent", "absent.npy", "absent.jsonl"],
        PathKind.STORE: ["s", "begun", "empty"],
        PathKind.RECORDED_ARRAY: ["s.npy"],
        PathKind.UNFINISHED_ARRAY: ["begun.npy"],
        PathKind.SCORES: ["scores.npy"],
        PathKind.BARE_ARRAY: ["bare.npy"],
        PathKind.FOREIGN: ["less", "less/dim8", "less/dim8/all_orig.pt", "trak", "trak/0/grads.mmap"],
        PathKind.DATA: ["rows.JSONL", "texts/a.txt"],
        PathKind.OTHER: ["texts", "notes.md", "s.npy.record"],
    }
    for kind in PathKind:
        assert [kind_of(name) for name in expected[kind]] == [kind] * len(expected[kind])
    Path("scores.npy.record").write_bytes(b"")
    with pytest.raises(GradattrError, match="scores.npy.record"):
        kind_of("scores.npy")


@pytest.mark.parametrize("out", ["s", "s.npy"])
def test_a_store_has_a_header_once_it_has_rows_and_hashes_while_it_is_finished(out):
    assert read_existing_header(out) is None and finished_hashes(out) is None
    with writer_for(out) as writer:
        assert read_existing_header(out) is None
        add_rows(writer, [0])
    assert read_existing_header(out) == make_header() and finished_hashes(out) is None
    collect(out)
    header, hashes = finished_hashes(out)
    assert header == read_existing_header(out) == make_header() and np.array_equal(hashes, hashes_for(10))
    with writer_for(out, header=make_header(seed=1), overwrite=True) as writer:
        add_rows(writer, [0])
    assert read_existing_header(out) == make_header() and finished_hashes(out) is None

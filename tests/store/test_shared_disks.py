"""Two habits of NFS, simulated: a deleted file stays while it is open, and a client remembers a missing name."""

import errno
import os
import secrets
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from gradattr import GradattrError, open_store
from tests.store.making import add_rows, collect, make_header, shards_of, vectors_for, writer_for

OLD = make_header(seed=1)
HEADER, NEXT_HEADER = "header.json", "header.next.json"


@pytest.fixture
def open_files_stay(monkeypatch):
    """Gives the names under which deleted locks were kept."""
    kept, opened, unlink, open_, close = {}, set(), Path.unlink, os.open, os.close

    def opening(*arguments, **options):
        opened.add(descriptor := open_(*arguments, **options))
        return descriptor

    def holders(path):
        return [held for held in opened if os.path.samestat(os.fstat(held), path.stat())]

    def renaming(path, missing_ok=False):
        if path.exists() and holders(path):
            kept[path.rename(path.with_name(f".nfs{secrets.token_hex(12)}"))] = path.name
        else:
            unlink(path, missing_ok)

    def closing(descriptor):
        close(descriptor)
        opened.discard(descriptor)
        for path in kept:
            if path.exists() and not holders(path):
                unlink(path)

    monkeypatch.setattr(Path, "unlink", renaming)
    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(os, "close", closing)
    return kept


def test_the_work_folder_goes_though_its_locks_were_open(open_files_stay):
    collect("s.npy")
    assert sorted(open_files_stay.values()) == ["1-of-1", "gate"]
    assert sorted(os.listdir()) == ["s.npy", "s.npy.record"]


def test_the_last_live_part_gets_the_store_and_removes_the_folder(open_files_stay):
    with writer_for("s.npy", part=(1, 2)) as first, writer_for("s.npy", part=(2, 2)) as second:
        for writer in (first, second):
            add_rows(writer, writer.pending())
            writer.commit()
        assert len(first.finish()) == 10 and Path("s.npy.work").exists()
        assert np.array_equal(second.finish(), vectors_for(10))
    assert sorted(os.listdir()) == ["s.npy", "s.npy.record"]


@contextmanager
def remembered_as_missing(name, *, listed, until_refused):
    """Lookups miss this name: for good, or until the server refuses to create it, or for the first few."""
    lookups, stat, listdir, iterdir, link = [], Path.stat, os.listdir, Path.iterdir, os.link
    hidden = True

    def missing(path, **more):
        nonlocal hidden
        if path.name == name and hidden:
            lookups.append(path)
            hidden = not (until_refused and listed and len(lookups) >= 4)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return stat(path, **more)

    def linking(source, target):
        nonlocal hidden
        try:
            link(source, target)
        except FileExistsError:
            hidden = not until_refused
            raise

    def shown(entry):
        return listed or not hidden or os.path.basename(entry) != name

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "stat", missing)
        patch.setattr(os, "link", linking)
        patch.setattr(os, "listdir", lambda path: list(filter(shown, listdir(path))))
        patch.setattr(Path, "iterdir", lambda path: filter(shown, iterdir(path)))
        yield
    assert lookups


def scene(out, kind):
    """Prepares the place. Gives the options of the parts, and the header that the first of them writes."""
    if kind == "replacing":
        with writer_for(out, header=OLD) as writer:
            add_rows(writer, [0], OLD)
    return {"overwrite": kind != "fresh"}, NEXT_HEADER if kind == "replacing" else HEADER


@pytest.mark.parametrize("out", ["s", "s.npy"])
@pytest.mark.parametrize("kind", ["fresh", "fresh with --overwrite", "replacing"])
@pytest.mark.parametrize("first_is", ["done", "writing", "starting"])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("until_refused", [False, True])
def test_a_part_that_misses_the_header_takes_nothing_from_another(out, kind, first_is, listed, until_refused):
    options, name = scene(out, kind)
    root = out.replace(".npy", ".npy.work")
    with writer_for(out, part=(1, 2), **options) as first:
        add_rows(first, first.pending()[: {"done": 5, "writing": 3, "starting": 0}[first_is]])
        if first_is == "done":
            first.__exit__(None, None, None)
        before, header = shards_of(root), Path(root, name).read_bytes()
        with remembered_as_missing(name, listed=listed, until_refused=until_refused), suppress(GradattrError):
            writer_for(out, part=(2, 2), **options).__exit__(None, None, None)
        assert shards_of(root) == before and Path(root, name).read_bytes() == header
        add_rows(first, first.pending())
    store, computed = collect(out, part=(2, 2), **options)
    assert computed == [1, 3, 5, 7, 9] and np.array_equal(store, vectors_for(10))


@pytest.mark.parametrize("listed", [False, True])
def test_such_a_part_is_refused_and_joins_once_it_sees_the_header(listed):
    collect("s", part=(1, 2))
    with remembered_as_missing(HEADER, listed=listed, until_refused=False), pytest.raises(GradattrError, match=HEADER):
        collect("s", part=(2, 2))
    store, computed = collect("s", part=(2, 2))
    assert computed == [1, 3, 5, 7, 9] and np.array_equal(store, vectors_for(10))


def test_finishing_an_earlier_run_leaves_the_shards_of_a_replacement_that_it_cannot_see():
    collect("s", header=OLD, part=(1, 2))
    collect("s", part=(1, 2), overwrite=True)
    with remembered_as_missing(NEXT_HEADER, listed=False, until_refused=False):
        assert np.array_equal(collect("s", header=OLD, part=(2, 2))[0], vectors_for(10, seed=1))
    assert collect("s", header=OLD)[1] == []
    assert collect("s", part=(2, 2), overwrite=True)[1] == [1, 3, 5, 7, 9]
    assert np.array_equal(open_store("s"), vectors_for(10))


def test_a_disk_without_hard_links_holds_a_store(monkeypatch):
    def refusing(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refusing)
    assert np.array_equal(collect("s")[0], vectors_for(10))

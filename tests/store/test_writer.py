import errno
import fcntl
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gradattr import GradattrError, open_store
from gradattr.store.reader import finished_hashes
from gradattr.store.write_plan import bytes_needed
from tests.store.making import (
    add_rows,
    collect,
    facts_for,
    flip_byte,
    hashes_for,
    make_header,
    shards_of,
    snapshot,
    vectors_for,
    writer_for,
)


@pytest.fixture(params=["s", "s.npy"])
def out(request, tmp_path):
    return tmp_path / request.param


def holds(out, count=10, seed=0):
    return np.array_equal(open_store(out), vectors_for(count, seed=seed))


def test_an_interrupted_run_keeps_its_buffer_and_resumes(out):
    with pytest.raises(KeyboardInterrupt), writer_for(out) as writer:
        add_rows(writer, [7, 2, 4, 9])
        raise KeyboardInterrupt
    assert collect(out, shard_rows=2)[1] == [0, 1, 3, 5, 6, 8]
    assert holds(out)


def test_a_finished_run_changes_nothing_wherever_its_inputs_now_lie(out):
    collect(out)
    before = snapshot(out.parent)
    moved = make_header(data={"sources": []}, settings={"device": "cuda"}, checkpoint={"name": "elsewhere"})
    store, computed = collect(out, header=moved)
    assert (len(store), computed, snapshot(out.parent)) == (10, [], before)


def test_shards_are_cut_by_rows_by_bytes_and_by_time(tmp_path, monkeypatch):
    collect(tmp_path / "rows", shard_rows=4)
    assert len(shards_of(tmp_path / "rows")) == 3
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    with writer_for(tmp_path / "time", shard_rows=None) as writer:
        for row, (now[0], shards) in enumerate([(59, 0), (61, 1), (100, 1)]):
            add_rows(writer, [row])
            assert len(shards_of(tmp_path / "time")) == shards
    monkeypatch.setattr("gradattr.store.writer.SHARD_BYTES", 9000)
    collect(tmp_path / "bytes", header=make_header((1000,)), shard_rows=None)
    assert len(shards_of(tmp_path / "bytes")) == 5


def test_the_caller_may_reuse_its_arrays_but_not_skip_rows(tmp_path):
    with writer_for(tmp_path / "s", 2) as writer:
        vectors = vectors_for(1)
        writer.add(np.array([0]), {8: vectors}, facts_for([0]))
        vectors[:] = 0
        with pytest.raises(GradattrError, match="1 of 2"):
            writer.finish()
        add_rows(writer, [1])
        assert np.array_equal(writer.finish(), vectors_for(2))


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    "options, message",
    [
        ({"header": make_header(seed=7)}, "--seed: 0.*7"),
        ({"header": make_header(checkpoint={"weights": "w2"})}, "weights: w1.*w2"),
        ({"header": make_header(checkpoint={"optimizer": "o"})}, "optimizer state: none.*o"),
        ({"header": make_header(fixed={"dtype": "bfloat16"})}, "dtype: float32.*bfloat16"),
        ({"header": make_header((8, 4))}, r"--proj-dim: \[8\].*\[8, 4\]"),
        ({"header": make_header(tokenizer={"fingerprint": "t2"})}, "tokenizer: t1.*t2"),
        ({"header": make_header(number_format="float16")}, "--store-dtype: float32.*float16"),
        ({"attachments": {"v": np.ones(1)}}, "attachments: none"),
        ({"hashes": hashes_for(9)}, "data: 10 rows.*9 rows"),
        ({"hashes": hashes_for(12)[[0, 1, 3, 2, *range(4, 12)]]}, r"row 2\b"),
    ],
)
def test_other_settings_or_rows_are_refused_with_both_values(out, finished, options, message):
    with writer_for(out) as writer:
        add_rows(writer, range(10 if finished else 4))
        if finished:
            writer.finish()
    before = snapshot(out.parent)
    with pytest.raises(GradattrError, match=message):
        writer_for(out, **options)
    assert snapshot(out.parent) == before


def test_a_run_that_stored_nothing_does_not_block_the_next(out):
    with writer_for(out):
        pass
    collect(out, header=make_header(seed=1))
    assert holds(out, seed=1)


def test_rows_are_appended_without_recomputing_the_rest(out):
    collect(out, header=make_header((8, 4), number_format="float16"))
    longer = make_header((8, 4), number_format="float16", data={"fingerprint": "longer"})
    store, computed = collect(out, 13, longer)
    assert (computed, store.header) == ([10, 11, 12], longer)
    assert holds(out, 13) and np.array_equal(next(store.blocks(4)), vectors_for(13, 4))
    assert store.facts().preview == facts_for(range(13)).preview


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: flip_byte(path, 100),
        lambda path: flip_byte(path, path.read_bytes().index(vectors_for(5)[4].tobytes())),
    ],
)
def test_a_damaged_shard_alone_is_recomputed(tmp_path, damage):
    collect(tmp_path / "s")
    damage(shards_of(tmp_path / "s")[1])
    with pytest.raises(GradattrError, match=r"shard-|3-5"):
        np.asarray(open_store(tmp_path / "s"))
    assert collect(tmp_path / "s")[1] == [3, 4, 5]
    assert holds(tmp_path / "s")


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_lost_attachments_are_restored(tmp_path, damage):
    out, attachments = tmp_path / "s", {"v": np.arange(3.0)}
    collect(out, 6, attachments=attachments)
    collect(out, attachments=attachments)
    damage(out / "shards-1/attachments.safetensors")
    with pytest.raises(GradattrError):
        open_store(out).attachments  # noqa: B018
    for other in ({"header": make_header(seed=1)}, {"count": 6}):
        with pytest.raises(GradattrError, match="--overwrite"):
            collect(out, attachments=attachments, **other)
    store, computed = collect(out, attachments=attachments)
    assert computed == [] and holds(out) and store.attachments["v"].tolist() == [0, 1, 2]


def test_a_store_that_a_release_appended_to_can_grow_again(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "released/files/stores/appended", tmp_path / "s")
    before = np.asarray(open_store(out))
    header, hashes = finished_hashes(out)
    store, computed = collect(out, 9, header, hashes=np.append(hashes, np.uint64(1)))
    assert computed == [8] and np.array_equal(np.asarray(store)[:8], before)
    collect(out, overwrite=True)
    assert holds(out) and not list(out.rglob("append-*"))


def test_appended_rows_survive_the_return_of_the_older_header(tmp_path):
    collect(out := tmp_path / "s", 6)
    older = (out / "header.json").read_bytes()
    collect(out)
    (out / "header.json").write_bytes(older)
    for use in (open_store, lambda path: collect(path, 6)):
        with pytest.raises(GradattrError, match=str(out)):
            use(out)
    assert collect(out)[1] == [] and holds(out)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 60)])
def test_a_store_without_its_header_is_replaced_only_with_overwrite(tmp_path, damage):
    collect(out := tmp_path / "s")
    damage(out / "header.json")
    before = snapshot(out)
    with pytest.raises(GradattrError, match="header.json"):
        collect(out)
    assert snapshot(out) == before
    (out / "header.json").unlink(missing_ok=True)
    assert len(collect(out, overwrite=True)[1]) == 10
    assert holds(out) and len(list(out.glob("shards-*"))) == 1


@pytest.mark.parametrize(
    "damage, lost",
    [
        (lambda path: os.truncate(path, 128 + 32 * 8 + 5), [8, 9]),
        (lambda path: os.truncate(path, 0), list(range(10))),
    ],
)
def test_a_truncated_npy_file_is_noticed_and_repaired_by_row(tmp_path, damage, lost):
    collect(tmp_path / "s.npy")
    damage(tmp_path / "s.npy")
    with pytest.raises(GradattrError, match="s.npy.record"):
        np.asarray(open_store(tmp_path / "s.npy"))
    assert collect(tmp_path / "s.npy")[1] == lost
    assert holds(tmp_path / "s.npy")


@pytest.mark.parametrize(
    "edited", [vectors_for(10) * 2, vectors_for(10) * (np.arange(10) != 4)[:, None], vectors_for(4), np.arange(3)]
)
def test_an_array_saved_over_a_store_is_not_taken_for_damage(tmp_path, edited):
    collect(tmp_path / "s.npy")
    np.save(tmp_path / "s.npy", edited)
    with pytest.raises(GradattrError, match="s.npy.*--overwrite"):
        collect(tmp_path / "s.npy")
    assert np.array_equal(np.load(tmp_path / "s.npy"), edited)


@pytest.mark.parametrize("earlier_rows", [0, 6])
def test_an_array_saved_while_collecting_is_kept_and_so_are_the_rows(tmp_path, earlier_rows):
    out = tmp_path / "s.npy"
    if earlier_rows:
        collect(out, earlier_rows)
    with writer_for(out) as writer:
        add_rows(writer, writer.pending())
        np.save(out, mine := vectors_for(6) * 2)
        with pytest.raises(GradattrError, match="s.npy"):
            writer.finish()
    with pytest.raises(GradattrError, match="s.npy"):
        collect(out)
    assert np.array_equal(np.load(out), mine)
    out.unlink()
    assert collect(out)[1] == [] and holds(out)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize(
    "name, existing",
    [("s", "s"), ("s", "s/notes.txt"), ("s", "s/header.json"), ("s.npy", "s.npy"), ("s.npy", "s.4.npy")]
    + [("s.npy", "s.npy/a"), ("s.npy", "s.npy.work/a")],
)
def test_a_path_that_gradattr_did_not_write_is_never_touched(tmp_path, name, existing, overwrite):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("{}")
    before = snapshot(tmp_path)
    with pytest.raises(GradattrError, match=f"{tmp_path}.*--out"):
        collect(tmp_path / name, header=make_header((8, 4)), overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_overwrite_keeps_the_old_result_until_the_new_one_is_whole(out, capsys):
    collect(out)
    new = make_header(seed=1)
    for rows, noted in (([], False), ([0, 1], True)):
        with writer_for(out, header=new, overwrite=True) as writer:
            add_rows(writer, np.array(rows, int), new)
        assert holds(out)
        assert (str(out) in capsys.readouterr().err) == noted
    assert collect(out, header=new, overwrite=True)[1] == list(range(2, 10))
    assert holds(out, seed=1) and len(list(out.parent.rglob("shards-*"))) == out.is_dir()
    assert len(collect(out, header=new, overwrite=True)[1]) == 10


def test_an_unfinished_run_also_survives_an_overwrite_that_fails_to_start(out):
    with writer_for(out) as writer:
        add_rows(writer, range(6))
    with writer_for(out, header=make_header(seed=1), overwrite=True):
        pass
    assert collect(out)[1] == [6, 7, 8, 9]
    assert holds(out) and not out.with_name("s.npy.work").exists()


def test_overwrite_replaces_an_unfinished_run(out):
    with writer_for(out) as writer:
        add_rows(writer, range(6))
    assert len(collect(out, header=make_header(seed=1), overwrite=True)[1]) == 10
    assert holds(out, seed=1) and not out.with_name("s.npy.work").exists()


def test_overwrite_removes_only_files_that_gradattr_wrote(tmp_path):
    collect(tmp_path / "s")
    collect(tmp_path / "a.npy", header=make_header((8, 4)))
    for name in ("s/notes.txt", "s/shards-1/notes.txt"):
        (tmp_path / name).write_text("mine")
    for name in ("s", "a.npy"):
        collect(tmp_path / name, overwrite=True)
    assert len(list(tmp_path.rglob("notes.txt"))) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"s", "a.npy", "a.npy.record"}


@pytest.mark.parametrize("overwrite", [True, False])
def test_parts_make_one_store(out, overwrite):
    if overwrite:
        collect(out, header=make_header(seed=1))
    results = [collect(out, part=(index, 3), overwrite=overwrite) for index in (3, 1, 2)]
    assert [rows for _, rows in results] == [[2, 5, 8], [0, 3, 6, 9], [1, 4, 7]]
    assert [store is None for store, _ in results] == [True, True, False]
    assert holds(out)


def test_every_live_part_gets_the_store_once_it_is_whole(out):
    with writer_for(out, 1, part=(1, 2)) as first, writer_for(out, 1, part=(2, 2)) as second:
        add_rows(first, first.pending())
        assert len(first.finish()) == len(second.finish()) == 1
    assert not out.with_name("s.npy.work").exists()


@pytest.mark.parametrize(
    "other, clashes", [((1, 2), True), (None, True), ((3, 4), True), ((2, 3), True), ((2, 4), False)]
)
def test_live_writers_of_the_same_rows_are_refused(out, other, clashes):
    with writer_for(out, part=(1, 2)):
        if clashes:
            with pytest.raises(GradattrError, match="1/2"):
                writer_for(out, part=other)
        else:
            assert collect(out, part=other) == (None, [1, 5, 9])
        for overwrite in (True, False):
            with pytest.raises(GradattrError, match="--out"):
                writer_for(out, header=make_header(seed=1), part=(2, 2), overwrite=overwrite)
    assert collect(out)[0] is not None


def test_without_file_locks_rows_written_twice_are_read_once(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with writer_for(tmp_path / "s") as late:
        collect(tmp_path / "s")
        add_rows(late, [1, 8])
    assert holds(tmp_path / "s")


def test_the_disk_need_is_checked_before_anything_is_made(out, monkeypatch):
    needed = bytes_needed(make_header(), 10, out)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(GradattrError, match=f"{out.name}.*disk"):
        collect(out)
    assert not list(out.parent.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    assert len(collect(out)[0]) == 10


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_gives_one_message_and_keeps_committed_shards(out, monkeypatch, capsys, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    with (
        monkeypatch.context() as patch,
        pytest.raises(GradattrError, match=os.strerror(code)),
        writer_for(out) as writer,
    ):
        add_rows(writer, range(3))
        patch.setattr(os, "fsync", fail)
        add_rows(writer, range(3, 6))
    assert not capsys.readouterr().err and not list(out.parent.rglob("*.tmp"))
    assert collect(out)[1] == list(range(3, 10))

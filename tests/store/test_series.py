from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError, open_store
from gradattr.store.compare import check_comparable
from tests.store.making import facts_for, flip_byte, series_header, shards_of, snapshot, vectors_for, writer_for

either_form = pytest.mark.parametrize("name", ["s", "s.npy"])
HEADER = series_header("abc", dims=(8, 4))


def rows_at(checkpoint, count=7, dim=8):
    return vectors_for(count, dim, ord(checkpoint.weights))


def walk(out, header=HEADER, count=7, visits=None, **options):
    """The loop that collection runs. Gives the store, and the rows computed at each checkpoint visited."""
    computed = []
    for index, checkpoint in enumerate(header.checkpoints[:visits]):
        attachments = {"v": np.float32([ord(checkpoint.weights)])}
        with writer_for(out, count, header, checkpoint=index, attachments=attachments, **options) as writer:
            rows = writer.pending()
            writer.add(rows, {k: rows_at(checkpoint, count, k)[rows] for k in header.projection.dims}, facts_for(rows))
            computed.append(rows.tolist())
            if (store := writer.finish()) is not None:
                return store, computed
    return None, computed


def assert_holds(store, header=HEADER, count=7):
    assert store.header == header and np.array_equal(store, rows_at(header.checkpoints[-1], count))
    for index, checkpoint in enumerate(header.checkpoints):
        alone = store.checkpoint(index)
        assert alone.header.checkpoints == (checkpoint,) and np.array_equal(alone, rows_at(checkpoint, count))
        assert alone.attachments["v"] == ord(checkpoint.weights)
    assert "complete" in gradattr.info(store, verify=True)


@either_form
def test_a_series_resumes_finishes_and_is_appended_to(name, tmp_path):
    assert walk(name, visits=2)[0] is None
    with pytest.raises(GradattrError, match="unfinished"):
        open_store(name)
    assert "7 of 7 rows of checkpoint 2" in gradattr.info(name)
    store, computed = walk(name)
    assert computed == [[], [], list(range(7))]
    assert_holds(store)
    before = snapshot(tmp_path)
    assert walk(name)[1] == [[]] and snapshot(tmp_path) == before
    store, computed = walk(name, count=9)
    assert computed == [[7, 8]] * 3
    assert_holds(store, count=9)


@either_form
def test_parts_walk_a_series_at_their_own_pace(name):
    assert walk(name, part=(2, 2), visits=1)[0] is None
    assert walk(name, part=(1, 2)) == (None, [[0, 2, 4, 6]] * 3)
    assert_holds(walk(name, part=(2, 2))[0])


@either_form
def test_another_series_is_refused_or_replaces_the_old_one_whole(name):
    walk(name)
    other = series_header("ax", dims=(8, 4))
    with pytest.raises(GradattrError, match='checkpoint 1: \\["b".* but \\["x"'):
        walk(name, other)
    walk(name, other, overwrite=True, visits=1)
    assert_holds(open_store(name))
    store, computed = walk(name, other, overwrite=True)
    assert computed[0] == [] and not list(Path().glob("*checkpoint-1*"))
    assert_holds(store, other)


def test_other_attachments_cannot_join_a_checkpoint():
    walk("s", visits=1)
    with pytest.raises(GradattrError, match="attachments: "):
        writer_for("s", 7, HEADER, attachments={"v": np.zeros(1)})


def test_damage_to_any_checkpoint_is_repaired():
    walk("s")
    for shard in shards_of("s")[::4]:
        flip_byte(shard, shard.stat().st_size - 150)
    assert_holds(walk("s")[0])
    Path("s/shards-1/attachments-2.safetensors").unlink()
    assert_holds(walk("s")[0])
    walk("s.npy")
    Path("s.4.checkpoint-1.npy").write_bytes(Path("s.4.checkpoint-1.npy").read_bytes()[:-1])
    store, computed = walk("s.npy")
    assert computed == [[], [6], []]
    assert_holds(store)


def test_each_checkpoint_is_a_file_that_numpy_reads_and_whose_place_is_checked():
    gradattr.export(walk("s")[0], out="e.npy")
    assert_holds(open_store("e.npy"))
    assert np.array_equal(np.load("e.checkpoint-0.npy"), rows_at(HEADER.checkpoints[0]))
    assert open_store("e.checkpoint-1.npy").header.checkpoints == HEADER.checkpoints[1:2]
    for suffix in ("npy", "npy.record"):
        Path(f"e.checkpoint-0.{suffix}").replace(f"e.checkpoint-1.{suffix}")
    for index in (0, 1):  # the first is now missing, and the second holds the first one's rows
        with pytest.raises(GradattrError, match=f"e.checkpoint-{index}.npy"):
            open_store("e.npy").checkpoint(index)


def test_checkpoints_pair_by_identity_and_none_may_be_missing():
    assert check_comparable(series_header("abc"), series_header("cab"), "A", "B") == [1, 2, 0]
    for train, target, line in (("abc", "ca", "step-b.*A.*B"), ("a", "ab", "step-b.*B.*A")):
        with pytest.raises(GradattrError, match=line):
            check_comparable(series_header(train), series_header(target), "A", "B")
    with pytest.raises(GradattrError, match="--seed.*0.*1"):
        check_comparable(series_header("ab"), series_header("ba", seed=1), "A", "B")
    scaled = series_header("ab", transform="rms")
    moved = replace(scaled, checkpoints=[replace(item, optimizer="o") for item in scaled.checkpoints])
    with pytest.raises(GradattrError, match="step-a.*A.*B"):
        check_comparable(scaled, moved, "A", "B")

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.store.making import add_rows, collect, flip_byte, make_header, shards_of, store_of, vectors_for, writer_for


@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_info_describes_a_store(name, capsys):
    store_of(name, vectors_for(4), flags=[0, 1, 3, 0], checkpoint={"name": "tiny\x1b[2J"})
    main(["info", name, "--verify"])
    text = capsys.readouterr().out
    for expected in ("complete", "4 x 8, float32", "tiny\\x1b[2J", "2 truncated, 1 without labels", "46, of"):
        assert expected in text


@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_a_fit_is_called_a_fit_and_its_size_is_shown(name):
    header = make_header(transform="ekfac", checkpoint={"optimizer": "f1"})
    collect(name, header=header, attachments={"v": np.ones(250_000)})
    assert "ekfac (fit f1)" in gradattr.info(name) and "2 MB" in gradattr.info(name)
    with pytest.raises(GradattrError, match="ekfac.*f1"):
        collect(name)


@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_info_says_what_an_unfinished_store_lacks(name):
    with writer_for(name) as writer:
        assert "10 of 10 rows: 0-9" in gradattr.info(name)
        add_rows(writer, [0, 1, 5, 7])
    assert "6 of 10 rows: 2-4, 6, 8-9" in gradattr.info(name)
    with pytest.raises(GradattrError, match="2-4, 6, 8-9"):
        gradattr.info(name, verify=True)


def test_verify_names_every_damaged_shard(tmp_path):
    collect("s")
    first, _, third, _ = shards_of(tmp_path / "s")
    flip_byte(first, first.read_bytes().index(vectors_for(1).tobytes()))
    third.write_bytes(b"")
    with pytest.raises(GradattrError) as refusal:
        gradattr.info("s", verify=True)
    assert all(part in str(refusal.value) for part in (first.name, third.name, "0-2, 6-8"))


def test_verify_reads_the_other_dimensions_and_bare_arrays(tmp_path):
    collect("s.npy", header=make_header((8, 4)))
    flip_byte(tmp_path / "s.4.npy", -1)
    np.save("bare.npy", [[1.0], [np.nan]])
    assert "s.4.npy" in gradattr.info("s.npy") and "a bare array" in gradattr.info("bare.npy")
    for name, message in (("s.npy", "s.4.npy"), ("bare.npy", "Row 1"), (".", "(--out|out=).*gradattr collect")):
        with pytest.raises(GradattrError, match=message):
            gradattr.info(name, verify=True)


def test_export_writes_what_collecting_into_a_npy_file_does(tmp_path):
    header, attachments = make_header((8, 4), number_format="float16"), {"v": np.ones(2)}
    collect("s", header=header, attachments=attachments)
    collect("direct.npy", header=header, attachments=attachments)
    main(["export", "s", "--out", "new/e.npy"])
    gradattr.export("s", out="four.npy", proj_dim=4)
    for exported, direct in (("new/e.npy", "direct.npy"), ("four.npy", "direct.4.npy")):
        for suffix in ("", ".record"):
            assert (tmp_path / (exported + suffix)).read_bytes() == (tmp_path / (direct + suffix)).read_bytes()


def test_export_replaces_only_its_own_earlier_export():
    collect("s")
    collect("other.npy", header=make_header(seed=1))
    np.save("mine.npy", [1])
    gradattr.export("s", out="saved-over.npy")
    gradattr.export("s", out="saved-over.npy")
    np.save("saved-over.npy", vectors_for(10) + 1)
    for name in ("other.npy", "mine.npy", "saved-over.npy"):
        before = np.load(name)
        with pytest.raises(GradattrError, match="overwrite=True"):
            gradattr.export("s", out=name)
        assert np.array_equal(np.load(name), before)
        assert np.array_equal(gradattr.export("s", out=name, overwrite=True), vectors_for(10))


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("s.npy", {}, "out="),
        ("s.npy", {"out": "e.csv"}, "\\.npy"),
        ("s.npy", {"out": "s.npy", "overwrite": True}, "s.npy.*input"),
        ("s.npy", {"out": "e.npy", "proj_dim": 3}, "proj_dim"),
        ("s.npy", {"out": "bare.npy/e.npy"}, "bare.npy/e.npy"),
        ("bare.npy", {"out": "e.npy"}, "bare.npy"),
        ("absent", {"out": "e.npy"}, "absent"),
    ],
)
def test_export_refuses_clearly(source, options, message):
    collect("s.npy")
    np.save("bare.npy", np.ones((2, 2)))
    with pytest.raises(GradattrError, match=message):
        gradattr.export(source, **options)

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from gradattr.data import RowFlag
from tests.attribution.support import limit_blocks
from tests.printed import numbers_in
from tests.store.making import collect, flip_byte, hashes_for, make_header, snapshot, store_of, vectors_for


def test_the_listing(capsys):
    texts = ["same", "near\n\x1b[2Jby", "no labels", "opposite " + "x" * 99]
    store_of("train.npy", [[2, 0], [1, 1], [1, 0], [-1, 0]], flags=[0, 0, RowFlag.NO_LABELS, 0], texts=texts)
    store_of("target.npy", [[1, 0], [1, 0]], flags=[0, RowFlag.BAD_INPUT], texts=["the question", "broken"])
    main(["score", "train.npy", "target.npy", "--top-k", "2"])
    printed = capsys.readouterr()
    summary, first, second = (part.splitlines() for part in printed.out.split("\n\n"))
    title, meaning, errors, unranked = summary
    assert "Cosine" in title and numbers_in(title) == [4, 2, 2]  # rows, targets and dimensions
    assert "lowers" in meaning and "±" in errors and numbers_in(unranked) == [1]
    *ranking, remark = first
    assert ranking == [
        "Target 0: the question",
        "  most similar",
        "    +1.0000 exact    row 0  same",
        "    +0.7071 ±0.3536  row 1  near \\x1b[2Jby",
        "  least similar",
        "    -1.0000 exact    row 3  opposite " + "x" * 39 + "...",
    ]
    assert "seed" in remark  # another seed could change the first place
    heading, reason = second
    assert heading == "Target 1: broken" and "gradient" in reason
    assert not printed.err


def test_weighted_sets_from_the_command_line(capsys):
    for name, rows in (("train", [[1, 0], [0, 1]]), ("a", [[1, 0]]), ("b", [[0, 1]])):
        store_of(name, rows)
    main(["score", "train", "a", "b", "--aggregate", "mean", "--weights", "-1,2", "--out", "s.npy"])
    printed = capsys.readouterr().out
    assert "-1 x mean over a +2 x mean over b" in printed and "[+0.0000 +1.0000]  row 1" in printed
    assert np.load("s.npy").tolist() == [-1, 2]


def test_saved_scores_have_a_record_of_their_rows():
    store_of("train", vectors_for(3), flags=[0, RowFlag.NO_LABELS, 0])
    gradattr.score("train", vectors_for(2), out="s.npy", metric="dot", top_k=0)
    with safe_open("s.npy.record", "np") as record:
        content = json.loads(record.metadata()["gradattr"])["content"]
        assert record.get_tensor("usable").tolist() == [True, False, True]
        assert record.get_tensor("tokens").tolist() == [10, 11, 12]
        assert np.array_equal(record.get_tensor("hash"), hashes_for(3))
    assert content["train"]["header"]["data"]["fingerprint"] == "d1"
    assert "float32 [3, 2]: dot" in gradattr.info("s.npy", verify=True)
    with pytest.raises(GradattrError, match="scores"):
        gradattr.score("s.npy", "s.npy")
    flip_byte(Path("s.npy"), -1)
    with pytest.raises(GradattrError, match="record"):
        gradattr.info("s.npy", verify=True)


def test_scores_replace_scores_and_nothing_else(tmp_path):
    collect("train.npy")
    collect("other.npy")
    np.save("mine.npy", [1])
    for aggregate in (None, "max"):
        result = gradattr.score("train.npy", "train.npy", out="s.npy", aggregate=aggregate)
        assert np.array_equal(np.load("s.npy"), result)
    before = snapshot(tmp_path)
    for out, overwrite in (("other.npy", False), ("mine.npy", False), ("./train.npy", True)):
        with pytest.raises(GradattrError, match="out="):
            gradattr.score("train.npy", "train.npy", out=out, overwrite=overwrite)
    with pytest.raises(GradattrError, match="NaN"):
        gradattr.score(np.full((2, 8), np.nan), "train.npy", out="s.npy")
    assert snapshot(tmp_path) == before
    gradattr.score("train.npy", "train.npy", out="mine.npy", overwrite=True)
    assert np.load("mine.npy").shape == (10, 10)


def test_stores_from_different_weights_are_refused():
    collect("a")
    collect("b.npy", header=make_header(checkpoint={"weights": "w2"}))
    with pytest.raises(GradattrError, match=r"weights.*w1.*w2"):
        gradattr.score("a", "a", "b.npy")


def test_a_file_of_another_run_is_not_taken_for_a_further_dimension():
    collect("a.npy", header=make_header((8, 4)))
    collect("a.4.npy", header=make_header((4,), seed=1), overwrite=True)
    with pytest.raises(GradattrError):
        gradattr.score("a.npy", "a.npy", proj_dim=4)


@pytest.mark.parametrize(
    "targets, options, message",
    [
        ([], {}, "(?i)target"),
        (["a"], {"weights": "1"}, "weights="),
        (["a", "a"], {"aggregate": "max"}, "weights=1,1"),
        (["a"], {"aggregate": "max", "weights": "1,2"}, "weights="),
        (["a"], {"proj_dim": 4}, "8.*4|4.*8"),
        (["a"], {"out": "s.txt"}, ".npy"),
        (["a"], {"out": "s.csv", "top_k": 0}, "top_k"),
        (["rows.jsonl"], {}, "rows.jsonl.*exact=True"),
        (["typo"], {"exact": True}, "typo"),
        (["a"], {"aggregate": "group-max"}, "group_by="),
        (["a"], {"aggregate": "mean", "group_by": "task"}, "group_by="),
        (["a"], {"target_data": "t.jsonl"}, "target_data="),
        (["a"], {"damping": 1}, "damping=.*influence"),
        (["a"], {"metric": "influence", "damping": 0}, "damping"),
        (["b"], {"metric": "self-influence"}, "(?i)self-influence"),
        (["a"], {"checkpoint_weights": "1,2"}, "checkpoint_weights="),
        (["a"], {"checkpoint_weights": "0"}, "checkpoint_weights="),
        ([np.ones((2, 3))], {}, r"\ba\b.* 8\b.*target array.* 3\b"),
        ([None], {}, "target array"),
        ([[[1], [1, 2]]], {}, "target array"),
        ([["a", "a"]], {}, "target array"),
        ([""], {}, "path"),
    ],
)
def test_mistakes_are_named(targets, options, message):
    collect("a")
    Path("rows.jsonl").write_text('{"text": "a row"}')
    with pytest.raises(GradattrError, match=message):
        gradattr.score("a", *targets, **options)


@pytest.mark.parametrize(
    "dtype, order",
    [*zip(["<f2", "<f4", "<f4", ">f4", ">f8", "i1", "u1", "<i8", "?", np.longdouble], "CF" * 5, strict=True)],
)
def test_bare_arrays_of_any_real_type_and_order(dtype, order, capsys, monkeypatch):
    limit_blocks(monkeypatch, 250)
    rows = np.array(np.random.default_rng(0).integers(0, 127, (7, 5)), dtype, order=order)
    np.save("bare.npy", rows)
    assert np.allclose(gradattr.score("bare.npy", rows, metric="dot"), rows.astype(float) @ rows.astype(float).T)
    assert "bare.npy" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content, message",
    [
        (np.float32([[1, 2], [3, np.nan]]), "Row 1 of bad.npy"),
        (np.float64([[-np.inf, 2]]), "Row 0 of bad.npy"),
        (np.ones((2, 2, 2)), r"shape \[2, 2, 2\]"),
        (np.ones((0, 2)), r"shape \[0, 2\]"),
        (np.float32(1), r"shape \[\]"),
        (np.ones((2, 2), complex), "bad.npy"),
        (np.array([{"a": 1}]), "bad.npy"),
        (lambda data: b"", "bad.npy"),
        (lambda data: data[:-1], "bad.npy"),
        (lambda data: data[:30], "bad.npy"),
        (lambda data: b'{"text": "rows"}\n', "bad.npy"),
    ],
)
def test_bad_bare_files_get_a_clear_message(content, message):
    np.save("bad.npy", np.ones((2, 2)) if callable(content) else content)
    if callable(content):
        Path("bad.npy").write_bytes(content(Path("bad.npy").read_bytes()))
    for pair in (("bad.npy", np.ones(2)), (np.ones(2), "bad.npy")):
        with pytest.raises(GradattrError, match=message):
            gradattr.score(*pair)

"""No command replaces an input, another of its outputs or a file that is not gradattr's, and each survives a kill."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from tests.attribution.support import write_rows
from tests.store.making import collect, make_header, series_header, series_of, snapshot, vectors_for
from tests.tiny import token_rows

RELEASED = Path(__file__).parents[1] / "released" / "files"
ROWS = [row | {"task": "ab"[at % 2]} for at, row in enumerate(token_rows(6))]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture(scope="module")
def project(llama_folder, tmp_path_factory):
    """Every command that is tried here is refused, so the tests can share it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("project"))
        shutil.copytree(llama_folder, "model")
        Path("pool").mkdir()
        for name in ("rows.jsonl", "copy.jsonl", "pool/a.jsonl"):
            write_rows(name, ROWS)
        for name in ("task.jsonl", "task-copy.jsonl"):
            write_rows(name, ROWS[:2])
        Path("chat.jinja").write_text("{{ messages }}")
        Path("recipe.yaml").write_text("data: rows.jsonl\nmodel: model")
        both = {"out": "train", "target_out": "t.npy", "proj_dim": (64, 32)}
        gradattr.collect("model", "rows.jsonl", target="task.jsonl", **both)
        gradattr.score("train", "t.npy", out="scores.npy")
        np.save("bare.npy", vectors_for(6, 64))
    return home


def scoring(*inputs, **options):
    return partial(gradattr.score, *inputs or ("train", "t.npy"), **options), ".jsonl"


BY_TASK = {"group_by": "task", "target_data": "task-copy.jsonl"}
ON_FILES = partial(scoring, "rows.jsonl", "task.jsonl", exact=True, model="model")
# The input, and a command that reads it with the ending of its --out.
READERS = [
    ("train/header.json", scoring()),
    ("rows.jsonl", scoring()),
    ("t.npy.record", scoring()),
    ("t.32.npy", (scoring()[0], ".npy")),
    ("bare.npy", (lambda **out: gradattr.score(np.load("bare.npy", mmap_mode="r"), "t.npy", **out), ".npy")),
    ("task-copy.jsonl", scoring(aggregate="group-max", **BY_TASK)),
    ("pool/a.jsonl", scoring(exact=True, data="po*/*.jsonl")),
    ("pool/a.jsonl", scoring(exact=True, data="pool")),
    ("model/config.json", scoring(exact=True)),
    ("model/tokenizer.json", ON_FILES()),
    ("chat.jinja", ON_FILES(chat_format="chat.jinja")),
    ("copy.jsonl", (partial(gradattr.select, "scores.npy", ["copy.jsonl"], count=2, quota=True), ".jsonl")),
    ("task.jsonl", (partial(gradattr.select, "scores.npy", count=2, quota=True, group_by="task"), ".jsonl")),
    ("task-copy.jsonl", (partial(gradattr.select, "scores.npy", count=2, quota=True, **BY_TASK), ".jsonl")),
    ("scores.npy.record", (partial(gradattr.select, "scores.npy", count=2, quota=True), ".jsonl")),
    ("train/header.json", (lambda **out: gradattr.report(gradattr.score("train", "t.npy"), **out), ".html")),
    ("t.32.npy", (partial(gradattr.export, "t.npy"), ".npy")),
    ("recipe.yaml", (partial(gradattr.collect, config="recipe.yaml", proj_dim=8), ".npy")),
]


@pytest.mark.parametrize(("name", "reader"), READERS, ids=[name for name, _ in READERS])
def test_an_input_is_not_replaced_under_any_name(name, reader, project, tmp_path, monkeypatch):
    command, ending = reader
    monkeypatch.chdir(project)
    before = snapshot(project)
    (tmp_path / f"soft{ending}").symlink_to(project / name)
    os.link(name, tmp_path / f"hard{ending}")
    (tmp_path / "folder").symlink_to(project)
    spellings = [tmp_path / f"soft{ending}", tmp_path / f"hard{ending}"]
    if name.endswith((ending, ending[:-1])):
        spellings += [f"pool/../{name}", tmp_path / "folder" / name]
    for out in spellings:
        with pytest.raises(GradattrError, match=Path(out).name):
            command(out=out, overwrite=True)
    assert snapshot(project) == before and (tmp_path / f"soft{ending}").is_symlink()


def test_a_checkpoint_of_weight_zero_is_an_input_too():
    for number in (0, 1):
        np.save(f"rows{number}.npy", vectors_for(6, 8))
    with pytest.raises(GradattrError, match="rows1.npy"):
        gradattr.score("rows{}.npy", "rows{}.npy", checkpoint_weights=(1, 0), out="rows1.npy", overwrite=True)


def test_results_may_lie_in_an_input_folder(llama_folder):
    shutil.copytree(llama_folder, "model")
    for seed in (0, 1):
        store = gradattr.collect("model", ROWS, out="model/a.npy", proj_dim=8, seed=seed, overwrite=True)
    assert store.header.projection.seed == 1
    collect("store")
    for metric in ("cosine", "dot"):
        scores = gradattr.score("store", "store", metric=metric, top_k=1, out="store/top.jsonl", overwrite=True)
    assert json.loads(Path("store/top.jsonl").read_text().splitlines()[0])["score"] == scores.top()[0].score


@pytest.mark.parametrize(
    ("out", "target_out"),
    [
        ("a.npy", "a.32.npy"),
        ("a.32.npy", "sub/../a.npy"),
        ("a.npy", "a.npy.record"),
        ("a.npy", "a.npy.work/t"),
        ("a", "a/shards-1"),
        ("a/header.json/x", "a"),
    ],
)
def test_two_stores_share_no_name(out, target_out):
    with pytest.raises(GradattrError, match="out"):
        gradattr.collect("model", ROWS, target=ROWS, out=out, target_out=target_out, proj_dim=(64, 32), overwrite=True)
    assert not os.listdir()


def two_checkpoints():
    if not Path("series").exists():
        series_of("series", [vectors_for(4), vectors_for(4, seed=1)], series_header("ab"))
    return "series"


SIDE_FILES = [
    ("out.npy.record", lambda: gradattr.score(vectors_for(4), vectors_for(2), out="out.npy", overwrite=True)),
    ("out.npy.record", lambda: gradattr.export(two_checkpoints(), out="out.npy", overwrite=True)),
    ("out.checkpoint-0.npy", lambda: gradattr.export(two_checkpoints(), out="out.npy", overwrite=True)),
    ("out.npy.record", lambda: collect("out.npy", overwrite=True)),
    ("out.4.npy", lambda: collect("out.npy", header=make_header((8, 4)), overwrite=True)),
    ("out.npy.influence", lambda: gradattr.score(collect("out.npy")[0], metric="self-influence")),
    ("out/shards-1/shard-1.safetensors", lambda: collect("out", overwrite=True)),
]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(("name", "command"), SIDE_FILES, ids=[name for name, _ in SIDE_FILES])
def test_overwrite_spares_what_lies_beside_the_named_file(name, command, has_run):
    if has_run:
        command()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "wb") as file:
        np.save(file, np.arange(3.0))
    with suppress(GradattrError):
        command()
    assert np.load(name).tolist() == [0, 1, 2]


def test_an_array_saved_over_scores_is_not_taken_for_unchanged_scores():
    command = partial(gradattr.score, vectors_for(4), vectors_for(2), out="s.npy")
    np.save("s.npy", mine := np.asarray(command()) * 2)
    with pytest.raises(GradattrError, match="overwrite"):
        command()
    assert np.array_equal(np.load("s.npy"), mine)


class Killed(BaseException):
    pass


def killed_at(moment, command):
    """From that rename or removal on, none takes effect, not even in tidying up. False if the command had fewer."""
    calls = itertools.count()

    def guarded(function):
        def call(*arguments, **keywords):
            if next(calls) >= moment:
                raise Killed
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "symlink"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        try:
            command()
        except Killed:
            return True
    return False


def released_scores():
    for ending in ("", ".record"):
        shutil.copy(RELEASED / f"scores/cosine.npy{ending}", f"out.npy{ending}")


def scores_of(rows):
    return partial(gradattr.score, vectors_for(rows), vectors_for(2), out="out.npy")


def exported(dim):
    return partial(gradattr.export, "../source", out="out.npy", proj_dim=dim)


def collected(*dims):
    return partial(collect, "out.npy", 3, make_header(dims), overwrite=True)


@pytest.mark.parametrize(
    ("earlier", "command"),
    [
        (scores_of(4), scores_of(5)),
        (released_scores, scores_of(5)),
        (exported(8), exported(4)),
        (collected(8, 4, 2), collected(6, 4)),
    ],
    ids=["scores", "released scores", "export", "further dimensions"],
)
def test_the_same_command_finishes_after_a_kill_at_any_rename(earlier, command, tmp_path, monkeypatch):
    def results():
        return {path.name: np.load(path).tolist() for path in Path().glob("*.npy")}, set(Path().glob("*.record"))

    collect("source", header=make_header((8, 4)))
    outcomes = []
    for moment in itertools.count():
        (tmp_path / str(moment)).mkdir()
        monkeypatch.chdir(tmp_path / str(moment))
        earlier()
        if not killed_at(moment, command):
            break
        command()
        gradattr.info("out.npy", verify=True)
        outcomes.append(results())
    assert len(outcomes) > 2 and all(result == results() for result in outcomes)

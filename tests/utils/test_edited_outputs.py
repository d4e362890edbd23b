"""Every command is run again after each file that it wrote was edited, or replaced by something of the user's."""

import os
import shutil
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from tests.attribution.support import write_rows

MARK = b"a note of my own"
ROWS = [{"prompt": f"what is {word}?", "completion": word * 2} for word in "abcdef"]
MODEL, DATA, TARGET = "../model", "../rows.jsonl", "../task.jsonl"
STORES, SCORES = ("../train", "../target"), "../scores.npy"
TRAINING = {"model": MODEL, "data": DATA, "batch_size": 3, "chat_format": "plain"}
RECIPE = "train: {steps: 1, batch_size: 2}\ncollect: {proj_dim: 16}\nscore: {aggregate: %s}\nselect: {count: 2}"

collect = partial(gradattr.collect, MODEL, DATA, proj_dim=(16, 8))
train = partial(gradattr.train, **TRAINING, out="run", params="lora", steps=2, save_every=1, snapshots=1)
lds = partial(gradattr.evaluate, "lds", **TRAINING, target=TARGET, out="lds", runs=2, repeats=0)
trace = partial(gradattr.trace, MODEL, DATA, prompts="../prompts.txt", out="work", max_new_tokens=4, proj_dim=16)
run = partial(gradattr.run, model=MODEL, data=DATA, target=TARGET, out="work")
OVERWRITE = {"overwrite": True}


def stopped_training():
    train()
    shutil.rmtree("run/checkpoint-2")


def unfinished_lds():
    lds()
    os.remove("lds/baselines.npz")


def twice(command, *arguments, **options):
    return (partial(command, *arguments, **options),) * 2


# A damaged shard or cache that still has gradattr's mark is computed again.
RECOMPUTED = ("*shards-*/*.safetensors", "*.influence")
# To save time. They are handled exactly like the files beside them.
LIKE_THE_REST = ("*tokenizer*", "*.jinja", "*/optimizer/*.safetensors", "*/warmup/*", "*/start/*_config.json")
# The first command, the second, and the files that the second one's --overwrite gives up.
CASES = {
    "collect": (*twice(collect, out="store"), ()),
    "collect to .npy": (*twice(collect, out="a.npy"), ()),
    "collect --overwrite": (
        partial(collect, out="a.npy"),
        partial(collect, out="a.npy", seed=1, **OVERWRITE),
        ("a.npy*",),
    ),
    "collect with a fit": (*twice(collect, out="store", transform="kfac"), ()),
    "score with a cache": (*twice(lambda: gradattr.score(collect(out="a.npy"), metric="self-influence")), ()),
    "export": (*twice(gradattr.export, STORES[0], out="a.npy"), ()),
    "score": (*twice(gradattr.score, *STORES, out="a.npy"), ()),
    "score to a table": (*twice(gradattr.score, *STORES, out="a.csv"), ()),
    "score --exact": (*twice(gradattr.score, *STORES, exact=True, out="a.npy"), ()),
    "select": (*twice(gradattr.select, SCORES, count=2, out="a.jsonl"), ()),
    "select --drop": (*twice(gradattr.select, SCORES, count=2, drop=True, out="a.jsonl"), ()),
    "report": (*twice(gradattr.report, SCORES, out="a.html"), ()),
    "explain": (*twice(gradattr.explain, *STORES, row=[0], out="a.html"), ()),
    "train --overwrite": (train, partial(train, **OVERWRITE), ()),
    "train --keep": (train, partial(train, keep=1), ()),
    "train, resumed": (stopped_training, train, ()),
    "evaluate": (unfinished_lds, lds, ()),
    "trace": (*twice(trace, judge_pattern="[a-e]", explain=0), ()),
    "run": (*twice(run, "../mean.yaml"), ()),
}


@pytest.fixture(scope="module")
def project(llama_folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("edited"))
        shutil.copytree(llama_folder, "model")
        write_rows("rows.jsonl", ROWS)
        write_rows("task.jsonl", ROWS[:2])
        Path("prompts.txt").write_text("hi\nthere\n")
        for aggregate in ("mean", "max"):
            Path(f"{aggregate}.yaml").write_text(RECIPE % aggregate)
        sets = {"data": home / "rows.jsonl", "target": home / "task.jsonl"}
        gradattr.collect(home / "model", **sets, out="train", target_out="target", proj_dim=16)
        gradattr.score("train", "target", aggregate="mean", out="scores.npy")
    return home


@pytest.fixture(autouse=True)
def here(project, monkeypatch):
    (folder := project / "here").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    yield
    shutil.rmtree(folder)


def contents():
    paths = (path for path in Path().rglob("*") if path.is_file() and ".locks" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.name != ".gradattr-manifest"}


def matches(path, patterns):
    return any(fnmatch(str(path), pattern) for pattern in patterns)


def appended(path):
    path.write_bytes(path.read_bytes() + MARK)
    return path


def replaced(path):
    path.write_bytes(MARK)
    return path


def made_a_folder(path):
    path.unlink()
    path.mkdir()
    return replaced(path / "notes.txt")


def added_beside(path):
    return replaced(path.with_name("notes.txt"))


@pytest.mark.parametrize("name", CASES)
def test_no_command_loses_an_edited_or_foreign_file(name, tmp_path):
    first, second, named = CASES[name]
    first()
    original = shutil.copytree(".", tmp_path / "original", symlinks=True)
    written, problems = [path for path in contents() if not matches(path, LIKE_THE_REST)], []
    edits = [(appended, path) for path in written]
    one_of_each_type = {path.suffix: path for path in written}.values()
    edits += [(replaced, path) for path in written if path in one_of_each_type or matches(path, RECOMPUTED)]
    edits += [(made_a_folder, path) for path in one_of_each_type]
    edits += [(added_beside, path) for path in {path.parent: path for path in written}.values()]
    assert written
    for edit, path in edits:
        if matches(path, named) or (edit is appended and matches(path, RECOMPUTED)):
            continue
        for entry in Path().iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree(original, ".", symlinks=True, dirs_exist_ok=True)
        mine = edit(path)
        before = contents()
        try:
            second()
        except GradattrError:
            after = contents()
            if changed := [str(other) for other, data in before.items() if after.get(other) != data][:1]:
                problems.append((edit.__name__, str(path), "refused after changing", changed))
        except Exception as error:
            problems.append((edit.__name__, str(path), repr(error)[:80]))
        if contents().get(mine) != before[mine]:
            problems.append((edit.__name__, str(path), "lost"))
    assert not problems, "\n".join(map(str, problems))


def test_a_copied_run_can_be_resumed_and_replaced(monkeypatch):
    monkeypatch.setattr("gradattr.utils.outputs.ALWAYS_HASHED_BYTES", 0)  # as for the files of a large model
    train()
    shutil.copytree("run", "copy", copy_function=shutil.copy)  # with new times, and with `last` as a folder
    assert train(out="copy", keep=1) == [Path("copy/checkpoint-2")]
    assert train(out="copy", steps=1, overwrite=True) == [Path("copy/checkpoint-1")]


@pytest.mark.parametrize("damage", [os.remove, replaced])
def test_a_run_without_its_weights_is_not_finished(damage):
    damage(train()[-1] / "adapter_model.safetensors")
    with pytest.raises(GradattrError, match="adapter_model.safetensors"):
        train()
    shutil.move("run/checkpoint-2", "elsewhere")
    assert (train()[-1] / "adapter_model.safetensors").is_file()


def test_a_finished_run_needs_no_optimizer_state():
    shutil.rmtree((last := train()[-1]) / "optimizer")
    assert train()[-1] == last


@pytest.mark.parametrize("rows", [slice(1), slice(None)])
def test_scores_edited_in_place_need_overwrite(rows):
    gradattr.score(*STORES, out="a.npy")
    np.load("a.npy", mmap_mode="r+")[rows] *= -1
    before = contents()
    with pytest.raises(GradattrError, match="a.npy"):
        gradattr.score(*STORES, out="a.npy")
    assert contents() == before
    np.testing.assert_array_equal(gradattr.score(*STORES, out="a.npy", overwrite=True), np.load("a.npy"))


def test_an_unchanged_result_is_replaced_unasked():
    for metric in ("cosine", "dot"):
        scores = gradattr.score(*STORES, metric=metric, out="a.npy")
        gradattr.report("a.npy", out="a.html")
    np.testing.assert_array_equal(np.load("a.npy"), scores)


def test_a_refused_recipe_changes_nothing():
    run("../mean.yaml")
    before = contents()
    with pytest.raises(GradattrError, match="selected.jsonl"):
        run("../max.yaml")
    assert contents() == before


def test_a_file_in_the_place_of_the_selection_is_refused_before_training():
    Path("work/for-task").mkdir(parents=True)
    replaced(Path("work/for-task/selected.jsonl"))
    with pytest.raises(GradattrError, match="selected.jsonl"):
        run("../mean.yaml")
    assert not Path("work/warmup").exists()

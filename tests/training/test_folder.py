"""A run deletes only its own files, and finishes after a kill."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from gradattr import GradattrError
from tests.store.making import snapshot
from tests.training.runs import assert_agree, train
from tests.utils.test_inputs_are_spared import killed_at

RELEASED = Path(__file__).parents[1] / "released/files"


@pytest.fixture
def out(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "run", symlinks=True)


def put(path, text="{}\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_programs_run_json_proves_nothing(overwrite, llama_folder, tmp_path):
    put(tmp_path / "run.json", '{"version": 1, "settings": {}}')
    put(tmp_path / "metrics.jsonl")
    before = snapshot(tmp_path)
    with pytest.raises(GradattrError, match="run.json"):
        train(llama_folder, tmp_path, overwrite=overwrite)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["checkpoint-9/checkpoint.json", "checkpoint-3/merges.txt", "metrics.jsonl", "rows.json", "last"]
)
def test_overwrite_is_refused_before_it_would_delete_anothers_file(name, out, llama_folder):
    put(out / name)
    before = snapshot(out)
    with pytest.raises(GradattrError, match=name):
        train(llama_folder, out, overwrite=True)
    assert snapshot(out) == before


def test_overwrite_leaves_others_logs_and_drafts(out, llama_folder):
    old = list(out.glob("tensorboard/*"))
    theirs = [put(out / name) for name in ("tensorboard/events.out.tfevents.1.host", ".partial/download.bin")]
    train(llama_folder, out, overwrite=True, steps=1)
    assert all(map(Path.exists, theirs)) and not any(map(Path.exists, old))


def test_a_released_run_is_known_by_its_usual_files(llama_folder, tmp_path):
    out = shutil.copytree(RELEASED / "lora-run", tmp_path / "run", symlinks=True)
    notes = put(out / "checkpoint-3/notes.txt")
    with pytest.raises(GradattrError, match="notes.txt"):
        train(llama_folder, out, overwrite=True, steps=1)
    notes.unlink()
    assert train(llama_folder, out, overwrite=True, steps=1) == [out / "checkpoint-1"]


@pytest.mark.parametrize(
    ("key", "name"), [("tokenizer", "last"), ("chat_format", "checkpoint-3/chat_template.jinja"), ("data", "*/*.json")]
)
def test_overwrite_deletes_no_input(key, name, out, llama_folder):
    before = snapshot(out)
    with pytest.raises(GradattrError, match="checkpoint-|last|json"):
        train(llama_folder, out, overwrite=True, **{key: out / name})
    assert snapshot(out) == before


def test_overwrite_deletes_nothing_that_the_models_files_link_to(out, tmp_path):
    (tmp_path / "model").mkdir()
    for path in (out / "checkpoint-3").iterdir():
        (tmp_path / "model" / path.name).symlink_to(path)
    with pytest.raises(GradattrError, match="checkpoint-3"):
        train(tmp_path / "model", out, overwrite=True)


def test_keep_spares_a_checkpoint_that_is_read_or_holds_anothers_file(out, llama_folder, capsys):
    assert len(train(llama_folder, out, keep=1, tokenizer=out / "checkpoint-3")) == 2
    assert str(out / "checkpoint-3") in capsys.readouterr().err
    notes = put(out / "checkpoint-3/results/notes.txt")
    assert len(train(llama_folder, out, keep=1)) == 2
    assert str(notes) in capsys.readouterr().err
    notes.unlink()
    assert train(llama_folder, out, keep=1) == [out / "checkpoint-6"]


def test_a_checkpoint_lists_its_files(plain):
    listed = json.loads((plain / "last/checkpoint.json").read_text())["files"]
    assert {plain / "checkpoint-6" / name for name in [*listed, ".gradattr-manifest"]} == snapshot(
        plain / "checkpoint-6"
    ).keys()


def test_the_same_command_finishes_after_a_kill_between_renames(llama_folder, tmp_path):
    options = {"steps": 2, "save_every": 1, "keep": 1, "holdout": 0}
    train(llama_folder, tmp_path / "whole", **options)
    for moment in itertools.count(1, 4):
        out = tmp_path / str(moment)
        if not killed_at(moment, lambda out=out: train(llama_folder, out, **options)):
            break
        assert train(llama_folder, out, **options) == [out / "checkpoint-2"]
        assert_agree(out, tmp_path / "whole")
    assert moment > 10

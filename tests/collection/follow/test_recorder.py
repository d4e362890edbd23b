"""What the Recorder writes, seen through `collect --follow` and compared with the formula."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

import gradattr
from gradattr import GradattrError
from tests.collection.follow import reference
from tests.exact import assert_rows_equal
from tests.tiny import token_rows

NOT_TRAINED = 16


def collected(folder, rows, **options):
    return gradattr.collect(follow=folder, data=rows, projector="none", **{"out": "rows", "overwrite": True} | options)


def test_rows_and_targets_are_the_formulas(run):
    rows, targets = collected(run.folder, run.rows, target=run.targets)
    assert_rows_equal(rows, run.expected[0], 1e-4)
    assert_rows_equal(targets, run.expected[1], 1e-4)


def test_no_weight_changes_and_the_disk_is_announced(run, llama_folder, capsys):
    plain, recorded = (
        reference.adapted(llama_folder, lora_dropout=0.2),
        reference.adapted(llama_folder, lora_dropout=0.2),
    )
    reference.train(plain, run.rows, "plain")
    reference.train(recorded, run.rows, "recorded", [gradattr.Recorder()])
    assert all(map(torch.equal, plain.parameters(), recorded.parameters()))
    assert not any(module._forward_pre_hooks for module in recorded.modules())
    weights = sum(weight.numel() for weight in plain.parameters() if weight.requires_grad)
    assert f"needs {weights * (4 + 8 * 8 + 12) / 1000:.3g} kB for 8 snapshots" in capsys.readouterr().err
    assert len(list(Path("recorded/_gradattr-record").glob("snapshot-*"))) == 8


@pytest.mark.parametrize(
    "case",
    [
        {"optim": "sgd"},
        {"warmup_steps": 2, "fresh": True},
        {"left": True, "gradient_checkpointing": True},
        {"whole": True},
        {"name": "other"},
    ],
    ids=str,
)
def test_other_runs(llama_folder, case, capsys):
    case, rows = dict(case), token_rows(6)
    model = reference.adapted(llama_folder, name=case.pop("name", "default"))
    if case.pop("whole", False):
        model = AutoModelForCausalLM.from_pretrained(llama_folder)
    for name, weight in model.named_parameters() if case.pop("fresh", False) else ():
        if "lora_B" in name:
            weight.data.zero_()
    watcher = reference.train(model, rows, "run", [gradattr.Recorder(snapshots=100)], **case)
    expected, _ = reference.followed(model, watcher, rows, rows[:1], range(1, 6))
    assert_rows_equal(collected("run", rows), expected, 1e-3)
    assert ("Adam" in capsys.readouterr().err) == ("optim" in case)


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            raise KeyboardInterrupt


def test_a_resumed_run_has_the_record_of_an_unbroken_one(run, llama_folder, capsys):
    with pytest.raises(KeyboardInterrupt):
        reference.train(
            reference.adapted(llama_folder), run.rows, "run", [gradattr.Recorder(2), Stop()], **run.settings
        )
    early = collected("run", run.rows)
    assert "checkpoint-4" in capsys.readouterr().err
    assert_rows_equal(np.asarray(early), collected(run.folder / "checkpoint-4", run.rows, out="same"), 1e-4)
    shutil.rmtree("run/checkpoint-4")
    model = reference.adapted(llama_folder)
    reference.train(model, run.rows, "run", [gradattr.Recorder(2)], resume=True, **run.settings)
    assert_rows_equal(collected("run", run.rows), run.expected[0], 1e-4)


def assert_sums_over_checkpoints(notes):
    """With a usable record, the notes would count snapshots."""
    assert re.search(r" \d+ checkpoints?\b", notes) and not re.search(r" \d+ snapshots?\b", notes), notes


def test_a_record_is_not_taken_for_another_runs(run, llama_folder, capsys):
    shutil.copytree(run.folder, "run")
    reference.train(reference.adapted(llama_folder), run.rows, "run", **run.settings, seed=7)
    collected("run/checkpoint-6", run.rows)
    assert_sums_over_checkpoints(capsys.readouterr().err)
    shutil.rmtree("run/_gradattr-record")
    shutil.rmtree("run/checkpoint-6")
    model = reference.adapted(llama_folder)
    reference.train(model, run.rows, "run", [gradattr.Recorder()], resume=True, **run.settings, seed=7)
    collected("run", run.rows)
    assert_sums_over_checkpoints(capsys.readouterr().err)


def test_each_group_has_its_own_rate(llama_folder):
    rows, options = token_rows(4), {"params": "lora", "modules_to_save": "norm", "batch_size": 2, "lora_lr": 1e-9}
    for name, rate in (("same", 1e-9), ("lower", 2.5e-10)):
        gradattr.train(model=llama_folder, data=rows, out=name, lr=rate, **options)
    same, lower = (collected(name, rows, params=r"model\.norm", out=f"{name}-rows") for name in ("same", "lower"))
    assert_rows_equal(4 * np.asarray(lower), same, 1e-3)


def test_unseen_rows_are_flagged_and_copies_share_their_steps(run, llama_folder, capsys):
    found = collected(run.folder, [*run.targets[:2], *run.rows[::-1]])
    assert "11 of 13" in (said := capsys.readouterr().err) and " 2 rows" in said
    assert found.facts().flags.tolist() == [NOT_TRAINED] * 2 + [0] * 11
    assert_rows_equal(np.asarray(found)[2:], run.expected[0][::-1], 1e-4)
    assert not np.asarray(found)[:2].any() and "2 not seen by the run" in gradattr.info("rows")

    rows, model = run.rows[:3] + run.rows[:1], reference.adapted(llama_folder)
    watcher = reference.train(model, rows, "run", [gradattr.Recorder(100)])
    expected, _ = reference.followed(model, watcher, rows, rows[:1], range(1, 4))
    expected[[0, 3]] = expected[[0, 3]].mean(axis=0)
    assert_rows_equal(collected("run", rows), expected, 1e-4)


def test_train_records_an_adapter_by_itself(llama_folder, capsys):
    rows = token_rows(9)
    options = {"model": llama_folder, "data": rows, "params": "lora", "batch_size": 3, "epochs": 2, "lr": 0.01}
    *_, last = gradattr.train(**options, holdout=2, out="run")
    *_, unrecorded = gradattr.train(**options, holdout=2, out="bare", snapshots=0)
    assert (last / "adapter_model.safetensors").read_bytes() == (unrecorded / "adapter_model.safetensors").read_bytes()
    assert not Path("bare/_gradattr-record").exists()
    whole = collected("run", rows)
    held_out = json.loads(Path("run/rows.json").read_text())["holdout"]
    assert np.flatnonzero(whole.facts().flags == NOT_TRAINED).tolist() == held_out
    expected = np.asarray(whole)
    shutil.rmtree(last)
    gradattr.train(**options, holdout=2, out="run")
    np.testing.assert_array_equal(collected("run", rows), expected)
    gradattr.train(**options | {"params": "full"}, out="run", overwrite=True)
    assert not Path("run/_gradattr-record").exists()


def test_what_is_not_ours_or_is_damaged(run, llama_folder):
    Path("taken/_gradattr-record").mkdir(parents=True)
    Path("taken/_gradattr-record/notes.txt").write_text("mine")
    with pytest.raises(GradattrError, match="_gradattr-record"):
        reference.train(copy.deepcopy(run.model), run.rows, "taken", [gradattr.Recorder()])
    for pattern in ("snapshot-3.*", "steps-1-*"):
        shutil.copytree(run.folder, "run", dirs_exist_ok=True)
        path = next(Path("run/_gradattr-record").glob(pattern))
        path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04")
        with pytest.raises(GradattrError, match=path.name):
            collected("run", run.rows)
    with pytest.raises(GradattrError, match="snapshots"):
        gradattr.Recorder(0)

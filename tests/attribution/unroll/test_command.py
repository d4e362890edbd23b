"""The options of `score --unroll`, its inputs and outputs, resuming, and several ranks."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gradattr
from gradattr import GradattrError
from gradattr.attribution.unroll.scoring import score_by_unrolling
from gradattr.attribution.unroll.step_loss import StepLoss
from gradattr.cli import main
from tests.attribution.unroll.dense import assert_close
from tests.collection.follow import reference
from tests.collection.processes import Job
from tests.launch import ROOT
from tests.tiny import token_rows


def unroll(run, *targets, **options):
    return gradattr.score(run.rows, *targets or [run.targets], **{"unroll": run.folder} | options)


def test_aggregates_and_several_sweeps(run):
    assert_close(unroll(run, target_memory=0), run.scores)
    assert_close(unroll(run, aggregate="max"), run.scores.max(axis=1))
    weighted = unroll(run, run.targets[:2], run.targets[2:], aggregate="mean", weights=(1, -2))
    assert_close(weighted, run.scores @ [0.5, 0.5, -2])
    assert weighted.source.method.metric == "unroll" and str(weighted)


def test_over_the_whole_run_is_the_mean_of_unrolling_to_several_steps(llama_folder):
    rows, targets = token_rows(12), token_rows(2, seed=1)
    settings = {"per_device_train_batch_size": 4, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    reference.train(reference.adapted(llama_folder), rows, "run", [gradattr.Recorder(100)], optim="sgd", **settings)
    to_each_step = [gradattr.score(rows, targets, unroll=f"run/checkpoint-{step}").matrix() for step in range(1, 7)]
    scores = score_by_unrolling(rows, [targets], {"unroll": "run"}, over_whole_run=True)
    assert_close(scores, np.mean(to_each_step, axis=0))


def test_the_command_line_writes_a_table(run):
    for name, rows in (("train", run.rows), ("a", run.targets[:1]), ("b", run.targets[1:2])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(
        f"score train.jsonl a.jsonl b.jsonl --unroll {run.folder} --aggregate mean --weights 1,-1 --out s.jsonl".split()
    )
    lines = [json.loads(line) for line in Path("s.jsonl").read_text().splitlines()]
    assert_close([line["score"] for line in lines], run.scores @ [1, -1, 0])
    assert all(isinstance(line["text"], str) for line in lines)


@pytest.mark.parametrize("objective", ["margin", "drift", "direction", "dpo"])
def test_target_objectives(llama_folder, objective):
    """One small step of SGD leaves nothing to undo, so unrolling differs from following only by the subtracted mean."""
    rows, options = token_rows(4), {"target_objective": objective, "tokenizer": llama_folder}
    settings = {"optim": "sgd", "learning_rate": 1e-4, "per_device_train_batch_size": 4, "max_steps": 1}
    reference.train(reference.adapted(llama_folder), rows, "run", [gradattr.Recorder()], **settings)
    targets = [{"prompt": "a?", "chosen": "b", "rejected": "cd"}] if objective == "dpo" else token_rows(2, seed=1)
    if objective == "direction":
        np.save("direction.npy", np.arange(32.0))
        options["target_direction"] = "direction.npy"
    followed = gradattr.score(rows, targets, follow="run", exact=True, metric="dot", **options).matrix()
    counts = np.array([sum(label != -100 for label in row["labels"][1:]) for row in rows])
    expected = followed - np.outer(counts / counts.sum(), followed.sum(axis=0))
    assert_close(gradattr.score(rows, targets, unroll="run", **options), expected, 2e-3)


def test_rows_in_another_order_with_some_missing_repeated_or_unseen(run):
    rows = [*run.rows[:0:-1], run.rows[1], token_rows(1, seed=9)[0]]
    scores = gradattr.score(rows, run.targets, unroll=run.folder)
    half, unseen = run.scores[1] / 2, np.zeros(3)
    assert_close(scores, [*run.scores[:1:-1], half, half, unseen, run.scores[0]])
    assert np.flatnonzero(~scores.usable).tolist() == [12]


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_packed_rows(llama_folder, strategy):
    """At a low rate, the scores are those of --follow, less each row's share of their sum."""
    pytest.importorskip("trl")
    from tests.collection.follow.test_trainers import TEXTS, trl_trainer

    settings = {"packing": True, "packing_strategy": strategy, "max_length": 100, "learning_rate": 1e-4}
    settings |= {"max_steps": 1, "per_device_train_batch_size": 8, "given": {"callbacks": [gradattr.Recorder()]}}
    trl_trainer("SFT", reference.adapted(llama_folder), TEXTS, **settings).train()
    targets, options = token_rows(1), {"aggregate": "mean"}
    followed = np.asarray(gradattr.score(TEXTS, targets, follow="run", exact=True, metric="dot", **options))
    scores = gradattr.score(TEXTS, targets, unroll="run", token_scores="tokens.parquet", **options)
    by_row = scores.tokens().groupby("row")["score"]
    assert_close(scores, followed - by_row.size() / by_row.size().sum() * followed.sum(), 2e-3)
    assert_close(by_row.sum(), scores)


def test_a_loaded_model_gets_its_weights_back(run):
    model = copy.deepcopy(run.model)
    next(weight for weight in model.parameters() if weight.requires_grad).data += 1
    before = copy.deepcopy(model.state_dict())
    assert_close(unroll(run, model=model), run.scores)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


def test_bfloat16_is_close(run):
    assert_close(unroll(run, dtype="bfloat16"), run.scores, 0.1)


def test_checkpoints_stand_in_for_snapshots_and_can_end_the_run(run):
    shutil.copytree(run.folder, "run")
    for path in Path("run").glob("_gradattr-record/snapshot-*"):
        path.unlink()
    assert_close(unroll(run, unroll="run"), run.scores, 0.25)
    first_epoch = unroll(run, unroll="run/checkpoint-4").matrix()
    assert_close(unroll(run, unroll="run", adapter="run/checkpoint-4"), first_epoch)
    assert np.abs(first_epoch - run.scores).max() > 0.1 * np.abs(run.scores).max()


def test_an_interrupted_sweep_resumes(run, monkeypatch):
    options, steps = {"aggregate": "mean", "out": "scores.npy", "token_scores": "tokens.parquet"}, []
    whole, differentiate = unroll(run, aggregate="mean", token_scores="whole.parquet").tokens(), StepLoss.differentiate

    def interrupted(self, step, direction):
        steps.append(step.number)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return differentiate(self, step, direction)

    monkeypatch.setattr(StepLoss, "differentiate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        unroll(run, **options)
    for _ in range(2):  # the second finds the sweep finished
        assert unroll(run, **options).tokens().equals(whole)
    assert steps == [8, 7, 6, 5, 5, 4, 3, 2, 1]
    assert_close(unroll(run, run.targets[:1], **options), run.scores[:, 0])


def test_running_out_of_memory_halves_the_batches(run, monkeypatch):
    from gradattr.attribution.unroll import step_loss

    def one_at_a_time(forward, batch, *arguments, token_slopes=step_loss.token_slopes, **keywords):
        if len(batch.ids_ST) > 1:
            raise torch.OutOfMemoryError
        return token_slopes(forward, batch, *arguments, **keywords)

    monkeypatch.setattr(step_loss, "token_slopes", one_at_a_time)
    assert_close(unroll(run), run.scores)


def test_what_cannot_be_unrolled_is_refused(run, llama_folder):
    (old, *_) = sorted((ROOT / "tests").rglob("gradattr-record"))
    reference.train(
        reference.adapted(llama_folder), run.rows, "rms", [gradattr.Recorder()], optim="rmsprop", max_steps=1
    )
    shutil.copytree(run.folder / "checkpoint-4", "bare/checkpoint-4")
    for folder, cause in ((old.parent, "version 1"), ("rms", "RMSprop"), ("bare", "Recorder"), ("none", "unroll")):
        with pytest.raises(GradattrError, match=cause):
            unroll(run, unroll=folder)
    with pytest.raises(GradattrError, match=str(run.folder)):
        gradattr.score(token_rows(12, seed=5), run.targets, unroll=run.folder)


def score_on_each_rank(folder, out):
    """Each step has three rows, so the ranks get unequal shares."""
    dist.init_process_group("gloo")
    rows, targets = token_rows(12), token_rows(3, seed=1)
    np.save(out / f"rank{dist.get_rank()}.npy", gradattr.score(rows, targets, unroll=folder, parallel="ddp"))
    for _ in range(2):
        gradattr.score(
            rows, targets, unroll=folder, parallel="ddp", aggregate="mean", token_scores=out / "tokens.parquet"
        )


def test_two_ranks(run, tmp_path):
    from gradattr.attribution.scores import open_scores

    codes, printed = Job(score_on_each_rank, run.folder, tmp_path, ranks=2).wait(240)
    assert codes == [0, 0], [text[-4000:] for text in printed]
    for rank in (0, 1):
        assert_close(np.load(f"rank{rank}.npy"), run.scores)
    assert_close(open_scores("tokens.parquet"), run.scores.mean(axis=1))


@pytest.mark.gpu
def test_on_a_gpu(run, llama_folder):
    options = {"device": "cuda", "dtype": "float32"}
    assert_close(unroll(run, out="scores.npy", **options), run.scores, 2e-3)
    assert_close(unroll(run, device="cuda", dtype="bfloat16", aggregate="mean"), run.scores.mean(axis=1), 0.1)
    pairs = [{"prompt": "a?", "chosen": first, "rejected": second} for first, second in ("ab", "ac", "bc", "cd")]
    training = {"params": "lora", "objective": "dpo", "batch_size": 2, "epochs": 3, "lr": 1e-3, "weight_decay": 0.1}
    gradattr.train(model=llama_folder, data=pairs, out="dpo", device="cpu", **training)
    on_cpu = gradattr.score(pairs, run.targets, unroll="dpo", device="cpu")
    assert_close(gradattr.score(pairs, run.targets, unroll="dpo", **options), on_cpu, 2e-3)

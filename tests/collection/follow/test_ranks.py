"""Recording and following on two ranks of the real engines. One launch runs every case."""

import json
import os
import traceback

import numpy as np
import pytest
import torch.distributed as dist

import gradattr
from tests.collection.follow import reference
from tests.collection.processes import Job
from tests.exact import assert_rows_equal
from tests.tiny import token_rows

ROWS, TARGETS = token_rows(12), token_rows(2, seed=1)
MODES = ("ddp", "fsdp", "zero")
CASES = [
    "Trainer",
    "Trainer under DeepSpeed",
    *(f"{command} {mode}" for command in ("train", "collect") for mode in MODES),
]
TRAINING = {"data": ROWS, "params": "lora", "batch_size": 4, "epochs": 2, "lr": 0.01, "save_every": 2}


def followed(run, out, **options):
    return np.asarray(gradattr.collect(follow=run, data=ROWS, out=out, projector="none", **options))


def trainer(model_folder, folder, **settings):
    model = reference.adapted(model_folder)
    watcher = reference.train(model, ROWS, folder, [gradattr.Recorder(2)], ddp_backend="gloo", **settings)
    dist.all_gather_object(seen := [None, None], watcher.seen)
    watcher.seen = {step: seen[0][step] + seen[1][step] for step in seen[0]}
    found = followed(folder, folder / f"rows{dist.get_rank()}")
    if not settings:
        assert_rows_equal(found, reference.followed(model, watcher, ROWS, TARGETS, [3, 5])[0], 1e-4)
    else:  # checkpoints stand for the snapshots
        assert not list(folder.glob("_gradattr-record/snapshot-*")) and np.abs(found).sum(axis=1).all()


def run_case(model, folder, case):
    out, (command, _, mode) = folder / case.replace(" ", "-"), case.partition(" ")
    rank_out = out.with_name(f"{out.name}-{dist.get_rank()}")
    if case == "Trainer":
        trainer(model, out)
    elif command == "Trainer":
        zero = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
        zero |= dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto")
        trainer(model, out, deepspeed=zero, save_strategy="epoch")
    elif command == "train":
        gradattr.train(model=model, out=out, parallel=mode, **TRAINING)
        assert_rows_equal(
            followed(out, rank_out), np.load(folder / ("saved.npy" if mode == "zero" else "alone.npy")), 2e-3
        )
    else:
        expected = np.load(folder / "alone.npy")
        assert_rows_equal(followed(folder / "alone", out, parallel=mode, batch_tokens=50), expected, 1e-4)
        scores = gradattr.score(ROWS, TARGETS, follow=folder / "alone", exact=True, parallel=mode)
        np.testing.assert_allclose(scores, np.load(folder / "scores.npy"), atol=1e-4)


def run_cases(model, folder):
    from gradattr.models.distributed.zero import import_deepspeed

    dist.init_process_group("gloo")
    import_deepspeed()
    outcomes = {}
    for case in sorted(CASES, key=lambda case: case.startswith("Trainer")):  # accelerate's state outlives a Trainer
        try:
            outcomes[case] = run_case(model, folder, case)
        except Exception:
            outcomes[case] = traceback.format_exc()
        (folder / f"outcomes{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
        dist.barrier()


@pytest.fixture(scope="module")
def outcomes(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    gradattr.train(model=llama_folder, out=folder / "alone", **TRAINING)
    np.save(folder / "alone.npy", followed(folder / "alone", folder / "rows"))
    np.save(folder / "scores.npy", gradattr.score(ROWS, TARGETS, follow=folder / "alone", exact=True))
    gradattr.train(model=llama_folder, out=folder / "saved", **TRAINING)
    for path in folder.glob("saved/_gradattr-record/snapshot-*"):
        path.unlink()
    np.save(folder / "saved.npy", followed(folder / "saved", folder / "saved-rows"))
    codes, printed = Job(run_cases, llama_folder, folder, ranks=2).wait(240)
    assert codes == [0, 0], [text[-4000:] for text in printed]
    return [json.loads((folder / f"outcomes{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_case(outcomes, case):
    for of_rank in outcomes:
        assert of_rank[case] is None, of_rank[case]

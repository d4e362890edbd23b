"""Run on two ranks: train each case in FOLDER/cases.json, into a folder of its name."""

import json
import os
import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from gradattr import GradattrError
from gradattr.gradients.optimizer_state import native
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.zero import import_deepspeed
from gradattr.training import loop
from gradattr.training import train as run
from tests.launch import process_left_alone
from tests.training.runs import interrupted_after, train


@contextmanager
def loading_as_saved():
    """Until its engine shards it, the model is in the checkpoint's half precision. Only peak memory would show it."""
    build = run.build_model

    def checked(*arguments):
        model = build(*arguments)
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
        return model

    with patch.object(run, "build_model", checked):
        yield


@contextmanager
def slow_disk():
    """After anything that a slow disk holds up, ranks meet in `wait` before the model's group, which times out.

    A real delay would have to last for that timeout.
    """
    wait, pending, seen = Ranks.wait, [], set()
    collectives = dist.group.WORLD._get_sequence_number_for_group

    def checked_wait(ranks):
        assert all(count == collectives() for count in pending)
        pending.clear()
        wait(ranks)

    def noted(owner, name):
        work = getattr(owner, name)

        def writing(*arguments, **options):
            pending.append(collectives())
            seen.add(name)
            return work(*arguments, **options)

        return patch.object(owner, name, writing)

    with (
        patch.object(Ranks, "wait", checked_wait),
        noted(PreTrainedModel, "save_pretrained"),
        noted(torch, "save"),
        noted(native, "save_file"),
        noted(loop, "prune_checkpoints"),
    ):
        yield
    assert not pending and (dist.get_rank() or len(seen) == 3)


def run_case(folder, name, options):
    out = folder / name
    if name.endswith("stopped"):
        with interrupted_after(3):
            train(out=out, **options)
        return
    if name.endswith(("resumed", "leaner")):
        # What the unbroken run, an earlier case, would have left if it had been killed before its last save.
        if dist.get_rank() == 0:
            shutil.copytree(
                folder / name.rpartition("-")[0], out, ignore=shutil.ignore_patterns("checkpoint-4", "last")
            )
        dist.barrier()
    if name.endswith("leaner"):
        options |= {"micro_batch_size": 1, "activation_checkpointing": True}
    train(out=out, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.fsync = lambda descriptor: None
    dist.init_process_group("gloo")
    import_deepspeed()
    for name, options in json.loads((folder / "cases.json").read_text()).items():
        print("case", name, flush=True)
        watch = {"saved_in_half": loading_as_saved, "slow_disk": slow_disk}.get(name.split("-")[1], nullcontext)
        with process_left_alone(), watch():
            try:
                run_case(folder, name, options)
            except GradattrError as error:
                (folder / f"{name}.refusal").write_text(error.message)
    dist.destroy_process_group()

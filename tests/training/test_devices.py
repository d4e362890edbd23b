"""What depends on CUDA: a rank's GPU, and the default precision. Only the GPUs themselves are imitated."""

import json
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from gradattr import GradattrError
from gradattr.models.distributed.ranks import _check_distinct_gpus, _use_local_gpu
from gradattr.training.train import with_default_dtype
from tests.tiny import tiny_model
from tests.training.runs import ROWS, interrupted_after, logged, parsed, train, weights


@pytest.mark.parametrize(
    "variable, rank, visible, index",
    [("LOCAL_RANK", 3, 8, 3), ("LOCAL_RANK", 3, 1, 0), ("SLURM_LOCALID", 3, 8, 3), ("SLURM_LOCALID", 3, 1, 0)],
)
def test_a_rank_takes_its_gpu_under_both_bindings(monkeypatch, variable, rank, visible, index):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv(variable, str(rank))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    before = dict(os.environ)
    with _use_local_gpu() as device:
        assert device == torch.device("cuda", index) and os.environ["LOCAL_RANK"] == str(index)
    assert os.environ == before


@pytest.mark.parametrize("others, shared", [(["a1", "b0"], False), (["a1", "a0"], True)])
def test_ranks_that_would_share_a_gpu_are_refused(monkeypatch, others, shared):
    def gather(gathered, mine, group):
        gathered[:] = [mine, *map(tuple, others)]

    monkeypatch.setattr("socket.gethostname", lambda: "a")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="0"))
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    with pytest.raises(GradattrError, match="0 and 2") if shared else nullcontext():
        _check_distinct_gpus(torch.device("cuda"), 3, None)


@pytest.fixture
def half(tmp_path):
    tiny_model().to(torch.bfloat16).save_pretrained(tmp_path / "half")
    return str(tmp_path / "half")


def test_on_cuda_a_new_run_takes_the_checkpoints_precision_and_an_old_one_keeps_its_own(half, tmp_path, monkeypatch):
    def chosen(out, device="cuda", **options):
        options = parsed(model=half, data=ROWS, out=tmp_path / out, **options)
        return with_default_dtype(options, torch.device(device)).loading.dtype

    train(half, tmp_path / "old", steps=1)
    monkeypatch.setattr("gradattr.models.load.choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert chosen("new") == chosen("old", overwrite=True) == "bfloat16"
    assert chosen("old") == chosen("new", dtype="float32") == "float32"
    assert chosen("new", "cpu") is None
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}, "bf16": {"enabled": false}}')
    assert chosen("new", parallel="zero", deepspeed=tmp_path / "zero.json") == "float32"
    assert chosen("new", parallel="zero", deepspeed="deepspeed/zero2.json") == "bfloat16"


@pytest.mark.gpu
@pytest.mark.parametrize("begun_in, expected", [(None, "bfloat16"), ("float32", "float32")])
def test_a_run_on_a_gpu_resumes_in_its_own_precision(half, tmp_path, begun_in, expected):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bfloat16")
    with interrupted_after(5):
        train(half, tmp_path / "run", device="cuda", dtype=begun_in)
    last = train(half, tmp_path / "run", device="cuda")[-1]
    assert json.loads((last / "checkpoint.json").read_text())["settings"]["dtype"] == expected
    assert logged(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
    assert {weight.dtype for weight in weights(last).values()} == {torch.float32}

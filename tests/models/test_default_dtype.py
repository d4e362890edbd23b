"""The precision that a run takes by itself, and running out of memory in it."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

import gradattr
from gradattr import GradattrError
from gradattr.models import load
from tests.models.support import edit_json, multimodal_model
from tests.tiny import tiny_model, token_rows

ROWS = token_rows(3)


def choose_precision_as_on_cuda(monkeypatch, *, bfloat16=True):
    """Only the choice of precision sees a GPU. The work is done on the CPU."""
    default_dtype = load.default_dtype

    def as_on_cuda(options):
        with monkeypatch.context() as patch:
            patch.setattr(load, "choose_device", lambda name: torch.device("cuda"))
            patch.setattr(torch.cuda, "device", nullcontext)
            patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bfloat16)
            return default_dtype(options)

    monkeypatch.setattr(load, "default_dtype", as_on_cuda)


@pytest.fixture
def as_on_cuda(monkeypatch):
    choose_precision_as_on_cuda(monkeypatch)


@pytest.fixture
def half(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path / "half")
    return tmp_path / "half"


def dtype_of(store):
    return store.header.settings["dtype"]


def test_the_default_precision(tmp_path, half, llama_folder, monkeypatch):
    def default(folder, bfloat16=True):
        with monkeypatch.context() as patch:
            choose_precision_as_on_cuda(patch, bfloat16=bfloat16)
            store = gradattr.collect(folder, ROWS[:1], out=tmp_path / "s", proj_dim=4, device="cpu", overwrite=True)
        return dtype_of(store)

    multimodal_model("llava").half().save_pretrained(whole := tmp_path / "whole")
    assert [default(folder) for folder in (half, whole, llama_folder)] == ["bfloat16", "float16", "float32"]
    for folder in (half, whole):
        edit_json(folder / "config.json", dtype=None)
    assert [default(half), default(whole)] == ["bfloat16", "float16"]
    assert [default(half, bfloat16=False), default(whole, bfloat16=False)] == ["float32", "float16"]


def test_a_cpu_computes_in_float32(tmp_path, half):
    assert dtype_of(gradattr.collect(half, ROWS, out=tmp_path / "s", proj_dim=4, device="cpu")) == "float32"


@pytest.mark.gpu
def test_a_gpu_computes_in_the_precision_of_the_checkpoint(tmp_path):
    tiny_model().half().save_pretrained(tmp_path / "half")
    on_gpu = gradattr.collect(tmp_path / "half", ROWS, out=tmp_path / "gpu")
    on_cpu = gradattr.collect(tmp_path / "half", ROWS, out=tmp_path / "cpu", device="cpu")
    assert dtype_of(on_gpu) == "float16" and np.diag(gradattr.score(on_gpu, on_cpu)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("out", "part"), [("s", None), ("s.npy", None), ("s.npy", "1/2")])
def test_a_store_keeps_its_precision(tmp_path, half, as_on_cuda, capsys, out, part):
    options = {"out": tmp_path / out, "proj_dim": 4, "device": "cpu"}
    gradattr.collect(half, ROWS, dtype="float32", part=part, **options)
    train, target = gradattr.collect(half, ROWS, target=ROWS, target_out=tmp_path / "t.npy", **options)
    like = gradattr.collect(data=ROWS, like=train, out=tmp_path / "like.npy", device="cpu")
    assert dtype_of(train) == dtype_of(target) == dtype_of(like) == "float32"
    capsys.readouterr()
    assert dtype_of(gradattr.collect(half, ROWS, overwrite=True, **options)) == "bfloat16"
    assert "bfloat16" in capsys.readouterr().err


def test_exact_scores_of_files_and_retraining_take_the_default(tmp_path, half, as_on_cuda):
    def scores(**options):
        return np.asarray(gradattr.score(ROWS, ROWS[:1], exact=True, model=half, device="cpu", **options))

    assert np.array_equal(scores(), scores(dtype="bfloat16")) and not np.array_equal(scores(), scores(dtype="float32"))
    options = {"model": half, "data": token_rows(8), "target": ROWS, "fraction": 0.5, "runs": 2, "device": "cpu"}
    for out, first, kept in (("a", None, "bfloat16"), ("b", "float32", "float32")):
        for dtype in (first, None):
            gradattr.evaluate("selection", out=tmp_path / out, dtype=dtype, **options)
        assert f'"dtype": "{kept}"' in (tmp_path / out / "evaluation.json").read_text()


def exhaust_the_cpu(*args, **kwargs):
    torch.empty(1 << 60, dtype=torch.uint8, device="cpu")


def exhaust_a_gpu(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(("fault", "remedy"), [(exhaust_the_cpu, "RAM"), (exhaust_a_gpu, "fsdp")])
def test_running_out_of_memory_while_loading(tmp_path, llama_folder, monkeypatch, fault, remedy):
    with monkeypatch.context() as patch:
        patch.setattr(LlamaForCausalLM, "post_init", fault)
        with pytest.raises(GradattrError, match=f'dtype="bfloat16".*{remedy}'):
            gradattr.collect(llama_folder, ROWS, out=tmp_path / "s.npy")
        with pytest.raises(GradattrError, match='bfloat16.*quantize="nf4"'):
            gradattr.collect(llama_folder, ROWS, out=tmp_path / "s.npy", dtype="bfloat16")
    assert len(gradattr.collect(llama_folder, ROWS, out=tmp_path / "s.npy", dtype="bfloat16")) == len(ROWS)


def test_running_out_of_memory_while_experts_are_fused(tmp_path, monkeypatch):
    tiny_model("mixtral", num_local_experts=2).save_pretrained(tmp_path / "base")
    monkeypatch.setattr(torch, "stack", exhaust_a_gpu)
    with pytest.raises(GradattrError, match="GPU"):
        gradattr.collect(tmp_path / "base", ROWS, out=tmp_path / "s.npy")

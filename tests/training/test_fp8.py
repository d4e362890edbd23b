"""Training with --fp8. A CPU emulates the kernels' rounding, and the last test runs the real ones."""

import shutil
import sys

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.training.trainable_model import build_model
from tests.evaluation.recorded import PAIRS, replay_error
from tests.tiny import save_tiny
from tests.training.runs import ROWS, assert_agree, interrupted_after, logged, parsed, train, weights

KINDS = {
    "full": {"snapshots": 1},
    "lora": {"params": "lora", "lora_rank": 16, "lora_targets": "all-linear", "snapshots": 1},
}


@pytest.fixture(scope="module")
def runs(llama_folder, tmp_path_factory):
    pytest.importorskip("torchao")
    folder = tmp_path_factory.mktemp("fp8")
    for kind, options in KINDS.items():
        train(llama_folder, folder / kind, fp8=True, **options)
        train(llama_folder, folder / f"{kind}-float32", **options)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_follows_float32(runs, kind):
    losses, exact = logged(runs / kind, "loss"), logged(runs / f"{kind}-float32", "loss")
    assert losses == pytest.approx(exact, rel=0.01)
    assert losses != pytest.approx(exact, rel=1e-4)
    assert logged(runs / kind, "grad_norm") == pytest.approx(logged(runs / f"{kind}-float32", "grad_norm"), rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_only_with_the_same_flag(runs, llama_folder, tmp_path, kind, capsys):
    with interrupted_after(4):
        train(llama_folder, tmp_path / "run", fp8=True, **KINDS[kind])
    assert "--fp8" in capsys.readouterr().err  # the note that it is emulated
    with pytest.raises(GradattrError, match="fp8"):
        train(llama_folder, tmp_path / "run", **KINDS[kind])
    train(llama_folder, tmp_path / "run", fp8=True, **KINDS[kind])
    assert_agree(tmp_path / "run", runs / kind)

    shutil.copytree(runs / f"{kind}-float32", tmp_path / "plain", symlinks=True)
    with pytest.raises(GradattrError, match="fp8"):
        train(llama_folder, tmp_path / "plain", fp8=True, **KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_rounds_as_the_run_did(runs, kind):
    assert replay_error(runs / kind) < 1e-4
    assert replay_error(runs / kind, like=runs / f"{kind}-float32") > 1e-2


@pytest.mark.parametrize("kind", KINDS)
def test_collect_reads_the_checkpoints(runs, tmp_path, kind):
    saved, plain = weights(runs / kind / "last"), weights(runs / f"{kind}-float32" / "last")
    assert {name: saved[name].dtype for name in saved} == {name: plain[name].dtype for name in plain}
    vectors = []
    for name in (kind, f"{kind}-float32"):
        out = tmp_path / f"{name}.npy"
        gradattr.collect(str(runs / name / "last"), ROWS[:3], out=out, transform="adam", proj_dim=512)
        vectors.append(torch.from_numpy(np.load(out)).float())
    assert torch.cosine_similarity(*vectors).min() > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16", "params": "lora"},
        {"objective": "dpo", "params": "lora", "data": PAIRS},
    ],
    ids=["bfloat16", "float16", "dpo"],
)
def test_other_precisions_and_objectives_follow_too(llama_folder, tmp_path, options):
    pytest.importorskip("torchao")
    train(llama_folder, tmp_path / "fp8", fp8=True, steps=3, lr=1e-3, **options)
    train(llama_folder, tmp_path / "plain", steps=3, lr=1e-3, **options)
    assert logged(tmp_path / "fp8", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), rel=0.02)


def test_only_aligned_layers_of_the_base_models_blocks_are_converted(tmp_path):
    float8 = pytest.importorskip("torchao.float8.float8_linear")
    folder = save_tiny(tmp_path, intermediate_size=40, vocab_size=272, num_hidden_layers=1)
    model = build_model(parsed(model=folder, fp8=True, **KINDS["lora"]), Ranks(None, 0, 1, torch.device("cpu")), None)
    converted = [path for path, layer in model.named_modules() if isinstance(layer, float8.Float8Linear)]
    assert converted == [f"base_model.model.model.layers.0.self_attn.{name}_proj.base_layer" for name in "qkvo"]


def test_a_missing_extra_is_named(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(GradattrError, match="torchao"):
        train(llama_folder, tmp_path / "run", fp8=True)


def test_a_model_without_such_layers_is_refused(tmp_path):
    pytest.importorskip("torchao")
    with pytest.raises(GradattrError, match="fp8"):
        train(save_tiny(tmp_path / "model", "gpt2"), tmp_path / "run", fp8=True)


@pytest.mark.parametrize("options", [{"parallel": "tp"}, {"parallel": "zero"}, {"quantize": "nf4"}])
def test_what_cannot_work_is_refused(options):
    with pytest.raises(GradattrError, match="fp8"):
        parsed(fp8=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_real_kernels_follow_bfloat16(llama_folder, tmp_path, kind, monkeypatch):
    pytest.importorskip("torchao")
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs an NVIDIA GPU with float8 kernels")
    calls, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: calls.append(1) or scaled_mm(*args, **kwargs))
    options = KINDS[kind] | {"device": "cuda", "dtype": "bfloat16"}
    train(llama_folder, tmp_path / "fp8", fp8=True, **options)
    train(llama_folder, tmp_path / "plain", **options)
    assert calls
    assert logged(tmp_path / "fp8", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), rel=0.02)

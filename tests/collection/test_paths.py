"""What is chosen for a GPU, as far as a CPU can show it, and what is said when a path is not taken."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import gradattr
from gradattr.collection.batches import tokens_that_fit
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward import ForwardPass
from gradattr.models.state import freeze_parameters
from projectors import Sketch
from tests.exact import assert_rows_equal, exact_rows, whole_rows
from tests.tiny import tiny_model, token_rows

ROWS = token_rows(5)


def test_batches_grow_with_free_memory():
    shapes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shapes))
    forward = ForwardPass(model, torch.device("meta"), False, int, True, vocabulary=128256, dtype=torch.bfloat16)
    sizes = [tokens_that_fit(forward, free * 10**9, fused=True) for free in (0, 8, 64, 125, 1000)]
    assert sizes == [256, 768, 8192, 16896, 32768]
    assert tokens_that_fit(forward, 64 * 10**9, fused=False) < 8192 / 2
    assert tokens_that_fit(replace(forward, dtype=torch.float32), 64 * 10**9, fused=True) == 4096
    with freeze_parameters(model, checkpointing=True):
        assert tokens_that_fit(forward, 8 * 10**9, fused=True) > 2 * 768


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral"])
def test_a_batch_of_that_size_keeps_less_than_the_memory_that_it_was_given(family):
    model = tiny_model(family, hidden_size=64, intermediate_size=192, head_dim=16, num_hidden_layers=6)
    model.to(torch.bfloat16).requires_grad_(False)
    forward = ForwardPass(model, torch.device("cpu"), False, int, True, vocabulary=259, dtype=torch.bfloat16)
    free, kept = 100_000_000, {}
    tokens = tokens_that_fit(forward, free, fused=False)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(inputs_embeds=torch.randn(tokens // 64, 64, 64, dtype=torch.bfloat16, requires_grad=True))
    assert free / 10 < sum(kept.values()) < free / 2


def test_cudnn_attention_is_off_for_a_gpus_batches_and_then_as_it_was():
    with pytest.raises(KeyError), cudnn_attention_disabled(torch.device("cuda")):
        assert not torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()
        raise KeyError
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_factors_reach_the_sketch_in_their_own_precision(tmp_path, monkeypatch, family, dtype):
    model, seen, add = tiny_model(family).to(dtype), set(), Sketch.add_factors
    monkeypatch.setattr(Sketch, "add_factors", lambda *given: seen.update(x.dtype for x in given[3:]) or add(*given))
    rows = whole_rows(tmp_path, model, ROWS, projector="sketch", proj_dim=64)
    assert seen == {dtype}
    assert_rows_equal(rows, whole_rows(tmp_path, model.float(), ROWS, projector="sketch", proj_dim=64), 0.08)


def test_the_advice_after_running_out_of_memory_resumes(tmp_path):
    model, rows = tiny_model(), [*ROWS, {"input_ids": list(range(60))}]
    options = {"out": tmp_path / "store", "projector": "none", "batch_size": 1}
    gradattr.collect(model, ROWS, **options)

    def exhaust(_, inputs, output):
        if output.shape[1] > 50:
            raise torch.OutOfMemoryError

    with model.model.norm.register_forward_hook(exhaust), pytest.raises(gradattr.GradattrError) as refusal:
        gradattr.collect(model, rows, **options)
    keeping, afresh = str(refusal.value).split("overwrite=True")
    assert "activation_checkpointing=True" in keeping and "dtype" not in keeping and "dtype" in afresh
    store = gradattr.collect(model, rows, activation_checkpointing=True, **options)
    assert_rows_equal(np.asarray(store)[:5], exact_rows(model, ROWS))
    assert len(store) == 6


def test_running_out_of_memory_in_the_trial_is_one_message(tmp_path):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda *_: torch.empty(1 << 60))
    with pytest.raises(gradattr.GradattrError, match="parallel"):
        whole_rows(tmp_path, model, ROWS)


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("llama", {}, None),
        ("gemma3_text", {}, "Llama"),
        ("llama", {"plain_autograd": True}, "--plain-autograd"),
    ],
)
def test_one_note_says_why_a_fast_path_is_not_taken(tmp_path, capsys, family, options, said):
    whole_rows(tmp_path, tiny_model(family), ROWS, **options)
    printed = capsys.readouterr().err
    for cause in ("Llama", "--plain-autograd"):
        assert sum(cause in line for line in printed.splitlines()) == (cause == said)


@pytest.mark.gpu
def test_a_gpu_runs_a_long_row_with_a_sliding_window_in_little_memory(tmp_path):
    model = tiny_model("mistral", sliding_window=512, max_position_embeddings=16384).cuda().bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    whole_rows(tmp_path, model, [{"input_ids": [5, 6, 7, 8] * 4000}])
    assert torch.cuda.max_memory_allocated() - before < 16000**2

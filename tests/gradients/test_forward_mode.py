"""The forward-mode pass, against one autograd call for each token and against dense Gauss-Newton products."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from peft.utils.integrations import dequantize_module_weight
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from gradattr import GradattrError
from gradattr.config.model import ModelOptions
from gradattr.data import IGNORED, Batch
from gradattr.gradients import logits
from gradattr.gradients.forward import find_forward
from gradattr.gradients.forward_mode import chunked_attention, token_slopes
from gradattr.models import load_model, select_parameters
from gradattr.models.distributed.ranks import ONE_PROCESS
from gradattr.models.state import freeze_parameters
from tests.collector_internals import set_limit
from tests.exact import with_lora
from tests.tiny import VOCABULARY, save_tiny, tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": lambda: tiny_model(),
    "lora": lambda: with_lora(tiny_model(attention_bias=True), target_modules="all-linear"),
    "late-lora": lambda: with_lora(tiny_model(), target_modules=["v_proj"], layers_to_transform=[1]),
    "dora": lambda: with_lora(tiny_model(), target_modules=["q_proj", "lm_head"], use_dora=True),
    "tied": lambda: tiny_model("qwen3", tie_word_embeddings=True),
    "soft-capped": lambda: tiny_model("gemma2", final_logit_softcapping=2.0, sliding_window=5),
    "eager": lambda: with_attention(tiny_model("gemma2", attn_logit_softcapping=0.5, sliding_window=5), "eager"),
    "window": lambda: tiny_model("mistral", sliding_window=5),
    "experts": lambda: tiny_model("mixtral", **EXPERTS),
    "expert-lora": lambda: with_lora(
        tiny_model("mixtral", **EXPERTS), target_modules=["q_proj"], target_parameters=["experts.down_proj"]
    ),
    "gpt2": lambda: tiny_model("gpt2"),
    "neox": lambda: tiny_model("gpt_neox"),
    "opt": lambda: tiny_model("opt"),
    "bloom": lambda: tiny_model("bloom"),
}


def with_attention(model, name):
    model.config._attn_implementation = name
    return model


def random_batch():
    random = np.random.default_rng(0)
    ids, following = random.integers(VOCABULARY, size=(2, 2, 19))
    following[random.random(ids.shape) < 0.8] = IGNORED
    following[0, -1] = 5
    return Batch(np.arange(2), ids, following, np.full(2, 19), np.ones(2, np.float32))


def trained(model):
    return select_parameters(model, "lora" if hasattr(model, "peft_config") else "full")


def random_tangents(model, count):
    generator = torch.Generator().manual_seed(1)
    return {name: torch.randn(count, *p.shape, generator=generator).to(p.device) for name, p in trained(model).items()}


def flat(tensors):
    return torch.cat([tensor.flatten(1).cpu() for tensor in tensors.values()], 1)


def by_autograd(model, batch, tangents, smoothing=0.0):
    """Each token's loss and gradient, and each token's Gauss-Newton products, from reverse mode alone."""
    parameters, device = list(trained(model).values()), next(model.parameters()).device
    labelled = torch.from_numpy(batch.next_ST != IGNORED).to(device)
    with sdpa_kernel(SDPBackend.MATH):
        logits_NV = model(input_ids=torch.from_numpy(batch.ids_ST).to(device)).logits[labelled].float()
    labels = torch.from_numpy(batch.next_ST).to(device)[labelled]
    losses = cross_entropy(logits_NV, labels, reduction="none", label_smoothing=smoothing)

    def gradient(output, cotangent=None, **options):
        parts = torch.autograd.grad(output, parameters, cotangent, retain_graph=True, materialize_grads=True, **options)
        return torch.cat([part.flatten() for part in parts]).float().cpu()

    def gauss_newton(curvature):
        # The gradient is linear in its cotangent, so differentiating it again gives the Jacobian times a tangent.
        cotangent = torch.zeros_like(logits_NV, requires_grad=True)
        pulled = gradient(logits_NV, cotangent, create_graph=True)
        probs = logits_NV.detach().softmax(1)
        hessians = (torch.diag_embed(probs) - probs[:, :, None] * probs[:, None]) * curvature[:, None, None].to(device)
        changes = [torch.autograd.grad(pulled, cotangent, row, retain_graph=True)[0] for row in flat(tangents)]
        return torch.stack([gradient(logits_NV, (hessians @ change[..., None])[..., 0]) for change in changes])

    return losses.detach().cpu(), torch.stack([gradient(loss) for loss in losses]), gauss_newton


@contextmanager
def frozen(model, checkpointing=False):
    with freeze_parameters(model, checkpointing=checkpointing):
        yield find_forward(model, next(model.parameters()).device, ONE_PROCESS)


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.dtype == torch.float32 and actual.shape == expected.shape
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()


def check_against_autograd(model, count, *, checkpointing=False, tolerance=1e-4, reference=None, smoothing=0.0):
    batch, tangents = random_batch(), random_tangents(model, count)
    losses, gradients, gauss_newton = by_autograd(reference or model, batch, tangents, smoothing)
    slopes, curvature = flat(tangents) @ gradients.T, torch.linspace(0.5, 2, len(losses))
    expected_products = gauss_newton(curvature)
    with frozen(model, checkpointing) as forward:
        alone = token_slopes(forward, batch, tangents, label_smoothing=smoothing)
        curved = token_slopes(forward, batch, tangents, curvature_N=curvature, label_smoothing=smoothing)
        weighted = token_slopes(forward, batch, tangents, loss_cotangents=torch.mul, label_smoothing=smoothing)
    assert alone.products is None
    for result in (alone, curved, weighted):
        assert_close(result.losses_N, losses, tolerance)
        assert_close(result.slopes_KN, slopes, tolerance)
    assert_close(flat(curved.products), expected_products, tolerance)
    assert_close(flat(weighted.products), (losses * slopes) @ gradients, tolerance)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(logits.LOGITS_AT_ONCE, device, 6 * VOCABULARY)
        monkeypatch.setitem(chunked_attention.ATTENTION_WEIGHTS_AT_ONCE, device, 1)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_slopes_and_products_match_autograd(name, count):
    check_against_autograd(MODELS[name](), count)


@pytest.mark.parametrize("name", ["lora", "tied"])
def test_checkpointing_and_label_smoothing(name):
    check_against_autograd(MODELS[name](), 2, checkpointing=True, smoothing=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["lora", "llama"])
def test_half_precision_is_close_to_float32(name, dtype):
    model = MODELS[name]()
    for key, parameter in model.named_parameters():
        if "lora_" not in key:  # peft keeps adapters in float32
            parameter.data = parameter.data.to(dtype)
    check_against_autograd(model, 2, tolerance=0.1, reference=MODELS[name]())


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["lora", "tied", "window", "neox"])
def test_on_cuda(name, count):
    check_against_autograd(MODELS[name]().cuda(), count, tolerance=1e-3)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_quantized_base_is_differentiated_as_its_dequantized_weights(tmp_path, quantize, count):
    pytest.importorskip("bitsandbytes")
    folder = save_tiny(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16)
    quantized = load_model(ModelOptions(model=folder, quantize=quantize, dtype="float32", device="cpu"))
    plain = load_model(ModelOptions(model=folder, dtype="float32", device="cpu"))
    for path, layer in quantized.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            plain.get_submodule(path).weight.data = dequantize_module_weight(layer).float()
    # int8 also rounds the activations.
    tolerance = 0.1 if quantize == "int8" else 1e-3
    check_against_autograd(with_lora(quantized), count, reference=with_lora(plain), tolerance=tolerance)


@pytest.mark.parametrize("count", [1, 2])
def test_a_kernel_without_a_forward_mode_derivative_is_refused(count):
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient)

    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, output: Kernel.apply(output))
    with frozen(model) as forward, pytest.raises(GradattrError, match="--attention"):
        token_slopes(forward, random_batch(), random_tangents(model, count))


@pytest.mark.parametrize("name", ["lora", "window", "eager"])
def test_no_tensor_holds_a_whole_attention_matrix_or_all_logits(name, monkeypatch):
    set_limit(monkeypatch, "queries in a sliding band", 16)
    model, length, sizes = MODELS[name](), 200, []
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, length))
    batch = Batch(np.arange(1), ids, ids, np.full(1, length), np.ones(1, np.float32))

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with frozen(model) as forward, RecordSizes():
        token_slopes(forward, batch, random_tangents(model, 1), curvature_N=torch.ones(length))
    # Eager attention needs a mask with one number for each pair of positions, which all heads share.
    assert max(sizes) < length * length + (name == "eager")


@pytest.mark.parametrize("count", [1, 2])
def test_activations_are_freed_without_the_garbage_collector(count):
    model, batch, outputs = MODELS["lora"](), random_batch(), []
    model.get_decoder().norm.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    curvature = torch.ones(int((batch.next_ST != IGNORED).sum()))
    with frozen(model) as forward:
        gc.disable()
        try:
            token_slopes(forward, batch, random_tangents(model, count), curvature_N=curvature)
            assert outputs[-1]() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("name", ["lora", "eager"])
def test_flash_attention_is_replaced_for_the_pass(name):
    model, batch = MODELS[name](), random_batch()
    tangents = random_tangents(model, 1)
    expected = flat(tangents) @ by_autograd(model, batch, tangents)[1].T
    with frozen(model) as forward:
        with_attention(model, "flash_attention_2")
        assert_close(token_slopes(forward, batch, tangents).slopes_KN, expected)
    assert model.config._attn_implementation == "flash_attention_2"

"""Describes the machine and checks each fast gradient path on it, for `gradattr doctor`.

Each check runs a tiny random model on the device, and compares its gradients with those of plain autograd in float32
on the CPU. In shape suffixes, B is the batch, P the parameters and K the sketch's dimensions.
"""

import copy
import io
import platform
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from gradattr.collection.collector import open_collector
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import LOW_BIT_FORMATS, CollectOptions
from gradattr.config.declare import parse
from gradattr.data import IGNORED, rows_from_objects, tokenize
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.models.memory import download
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.utils.console import format_bytes, format_count
from gradattr.version import __version__
from projectors import Sketch, Whole

_PACKAGES = ("torch", "transformers", "peft", "accelerate", "datasets", "numpy", "bitsandbytes", "deepspeed")
# The sketch folds dimensions above 128, so these sizes take the same code path as a real model's.
_SIZES = {"vocab_size": 200, "hidden_size": 160, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LENGTHS = (33, 20, 12)
_SKETCH_DIM = 256
_FLOAT32_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _CheckCase:
    """A tiny model that exercises one gradient path. `config` and `lora` are arguments for its config and adapter."""

    family: str
    fused: bool  # whether it must take the fused Llama backward
    config: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    dense: bool = False  # whether each per-example gradient is materialized, as Adam's transform needs


_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERT_WEIGHTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_CASES = {
    "fused Llama": _CheckCase("llama", True, {"tie_word_embeddings": True}),
    "fused Llama, LoRA": _CheckCase("qwen3", True, lora={"target_modules": "all-linear"}),
    "fused Llama, sliding window": _CheckCase("mistral", True, {"sliding_window": 16}),
    "formed gradients": _CheckCase("llama", True, dense=True),
    "hooks, sliding window": _CheckCase("gemma3_text", False, {"sliding_window": 16}),
    "fused experts": _CheckCase("gpt_oss", False, _EXPERTS),
    "fused experts, LoRA": _CheckCase(
        "mixtral", False, _EXPERTS, {"target_modules": [], "target_parameters": _EXPERT_WEIGHTS}
    ),
}


def describe_machine() -> str:
    """Return a table of package versions, the CPU and the GPUs."""
    lines = {"gradattr": __version__, "python": f"{platform.python_version()} on {platform.platform()}"}
    lines |= {package: _version(package) for package in _PACKAGES}
    lines["cpu"] = f"{format_count(torch.get_num_threads(), 'thread')}, {torch.backends.cpu.get_cpu_capability()}"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines[f"cuda:{index}"] = f"{gpu.name}, {format_bytes(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}"
    if torch.cuda.is_available():
        lines["cuda"] = f"{torch.version.cuda}, float32 products at {torch.get_float32_matmul_precision()} precision"
    else:
        lines["cuda"] = "no device" if torch.version.cuda else "not in this build of torch"
    return "\n".join(f"{name:14}{text}" for name, text in lines.items())


def _supported_dtypes(device: torch.device) -> list[torch.dtype]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return [torch.float32, torch.float16]
    return [torch.float32, torch.bfloat16, torch.float16]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


@dataclass(frozen=True)
class Check:
    """The outcome of one check, which prints as a line of the report."""

    name: str
    dtype: str
    result: str
    failure: bool

    def __str__(self) -> str:
        return f"  {self.name:30}{self.dtype:10}{'FAILED' if self.failure else 'ok':8}{self.result}"


def run_checks(device: torch.device) -> Iterator[Check]:
    """Check every gradient path in every dtype that the device supports, and then the low-bit number formats."""
    # peft imports bitsandbytes, which would ask the hub for a kernel.
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        for name, case in _CASES.items():
            for dtype in _supported_dtypes(device):
                yield _run_check(name, str(dtype).removeprefix("torch."), partial(_gradient_error, case, dtype, device))
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    for name in LOW_BIT_FORMATS:
        yield _run_check("rounding to few bits", name, partial(_rounding_error, NUMBER_FORMATS[name], device))


def _run_check(name: str, dtype: str, measure: Callable[[], tuple[float, float]]) -> Check:
    """Run `measure`, which returns an error and its limit. An exception fails this check, but not the later ones."""
    try:
        error, allowed = measure()
    except Exception as failure:
        return Check(name, dtype, f"{type(failure).__name__}: {' '.join(str(failure).split()):.300}", True)
    return Check(name, dtype, f"{error:.1e} (limit {allowed:.1e})", not error <= allowed)


def _gradient_error(case: _CheckCase, dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """Return the path's relative error and its limit, which is twice autograd's error in that dtype on that device."""
    model, rows = _random_model(case, dtype), _random_rows()
    exact_BP = _autograd_gradients(copy.deepcopy(model).float(), rows)
    allowed = 2 * _relative_error(_autograd_gradients(model.to(device), rows), exact_BP) + _FLOAT32_TOLERANCE
    whole_BP, sketched_BK, shapes = _collect_gradients(case, model, rows)
    sketch = Sketch(shapes, _SKETCH_DIM, 0)
    buffer_BK = sketch.zeros(len(rows), "cpu")
    for name, part in zip(shapes, exact_BP.split([int(np.prod(shape)) for shape in shapes.values()], 1), strict=True):
        sketch.add_dense(buffer_BK, name, part)
    errors = _relative_error(whole_BP, exact_BP), _relative_error(sketched_BK, sketch.finish(buffer_BK))
    return float(np.max(errors)), allowed


def _collect_gradients(
    case: _CheckCase, model: nn.Module, rows: list[dict[str, list[int]]]
) -> tuple[Tensor, Tensor, Any]:
    """Run the collector on one batch. Return the full gradients, their sketches, and the parameters' shapes."""
    options, notes = parse(CollectOptions, {"model": model}), io.StringIO()
    with (
        redirect_stderr(notes),
        open_collector(GradientSpec.from_options(options, {}), options.work) as collector,
        tokenize(
            rows_from_objects(rows), None, options.tokens, vocabulary=_SIZES["vocab_size"], context=None
        ) as examples,
    ):
        shapes, gradients = collector.model.selection.shapes, collector.gradients
        reducer = ProjectionReducer([Whole(shapes), Sketch(shapes, _SKETCH_DIM, 0)])
        reducer.dense = case.dense
        whole_BP, sketched_BK = collector.compute(examples, np.arange(len(rows)), None, reducer, "").vectors.values()
    if gradients.one_row_at_a_time or (case.fused and (gradients.fused is None or gradients.fused.verified.failure)):
        raise RuntimeError(f"The fast path was not used. {notes.getvalue()}")
    return torch.from_numpy(whole_BP), torch.from_numpy(sketched_BK), shapes


def _random_model(case: _CheckCase, dtype: torch.dtype) -> nn.Module:
    """Build the case's model in `dtype`, so that its float32 copy has exactly the same weights."""
    config: dict[str, Any] = _SIZES | case.config
    if "num_local_experts" in config and dtype != torch.float32:
        config["num_experts_per_tok"] = config["num_local_experts"]  # or rounding could choose other experts
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(case.family, **config), dtype=dtype)
        if case.lora is not None:
            model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **case.lora))
        for weight in model.parameters():
            weight.data += 0.03 * torch.randn_like(weight)
    return model.eval()


def _random_rows() -> list[dict[str, list[int]]]:
    ids = [np.random.default_rng(length).integers(_SIZES["vocab_size"], size=length).tolist() for length in _LENGTHS]
    return [{"input_ids": tokens, "labels": [IGNORED] * 4 + tokens[4:]} for tokens in ids]


@torch.enable_grad()
def _autograd_gradients(model: nn.Module, rows: list[dict[str, list[int]]]) -> Tensor:
    weights, gradients = [weight for weight in model.parameters() if weight.requires_grad], []
    for row in rows:
        loss = model(**{key: torch.tensor([ids], device=weights[0].device) for key, ids in row.items()}).loss
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        gradients.append(torch.cat([part.flatten().float().cpu() for part in parts]))
    return torch.stack(gradients)


def _rounding_error(number_format: Any, device: torch.device) -> tuple[float, float]:
    """Compare low-bit rounding on the device with rounding in numpy. Return the relative error and its limit."""

    def round_trip(vectors: Any) -> Tensor:
        values, columns = number_format.encode(vectors)
        return torch.from_numpy(number_format.decode(values, 1000) * columns["scale"][:, None])

    rows_BK = np.random.default_rng(0).standard_normal((4, 1000), np.float32)
    on_device = download(*number_format.on_device(torch.from_numpy(rows_BK).to(device), torch))
    return _relative_error(round_trip(number_format.downloaded(on_device())), round_trip(rows_BK)), _FLOAT32_TOLERANCE


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).double().norm() / expected.double().norm())

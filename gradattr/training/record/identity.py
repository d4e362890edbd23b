"""Identifies weights cheaply: which run a checkpoint belongs to, and whether a model is a run's base model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from gradattr.models import named_weights
from gradattr.models.distributed.sharded import gather_weight
from gradattr.models.fingerprint import combine_digests, tensor_digest

RUN_ID_FILE = "gradattr-run.json"  # in each checkpoint of a recorded run
NO_WEIGHTS = combine_digests({})  # the digest of a folder without safetensors files
_SAMPLE_SIZE = 64


def weights_digest(checkpoint: Path, *, rounded: bool = False) -> str:
    """Return a digest of the first row of each tensor, which is quick for a model of any size.

    With `rounded`, a copy that was saved in bfloat16 has the same digest.
    """
    digests = {}
    for path in _weight_files(checkpoint):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as tensors:  # loading reports any damage
            for key in tensors.offset_keys():
                tensor = tensors.get_slice(key)
                if tensor.get_shape():
                    digests[key] = tensor_digest(tensor[:1].bfloat16() if rounded else tensor[:1])
    return combine_digests(digests)


def _weight_files(checkpoint: Path) -> list[Path]:
    files = [*checkpoint.glob("adapter_model.safetensors"), *checkpoint.glob("model*.safetensors")]
    if files or not (checkpoint / "training_args.bin").is_file():
        return files
    # A Trainer keeps any adapter but `default` in a subfolder, and TRL keeps DPO's reference in `ref`.
    adapters = sorted(checkpoint.glob("*/adapter_model.safetensors"))
    return [path for path in adapters if path.parent.name != "ref" and not path.parent.name.startswith("checkpoint-")]


def run_id_of(checkpoint: Path) -> str | None:
    """Return the id of the run that saved this checkpoint, unless it has none or its weights were replaced since."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        saved = json.loads((checkpoint / RUN_ID_FILE).read_bytes())
        return saved["run_id"] if saved["weights"] == weights_digest(checkpoint) else None
    return None


def sample_weights(model: nn.Module, names: set[str] | None = None) -> dict[str, np.ndarray]:
    """Return the first few values of each unquantized weight. Every rank of a sharded model must call this."""
    return {
        name: gather_weight(weight).flatten()[:_SAMPLE_SIZE].to("cpu", torch.float32, copy=True).numpy()
        for name, weight in named_weights(model).items()
        if (names is None or name in names)
        and weight.is_floating_point()
        and weight.element_size() > 1
        and not hasattr(weight, "quant_state")
    }


def first_different_weight(left: Mapping[str, np.ndarray], right: Mapping[str, np.ndarray]) -> str | None:
    """Return the first name in both whose samples differ by more than rounding to half precision explains."""
    for name in left:
        if name not in right:
            continue
        first, second = left[name], right[name]
        if first.shape != second.shape:
            return name
        # Samples of the same precision were rounded in the same way, so the set counts that error only once.
        rounding = sum({_rounding_error(first), _rounding_error(second)})
        allowed = 1.01 * rounding * np.maximum(np.abs(first), np.abs(second)) + 1e-5 * np.abs(first).max(initial=0)
        if (np.abs(first - second) > allowed + 1e-7).any():
            return name
    return None


def _rounding_error(sample: np.ndarray) -> float:
    """Return the relative error of the coarsest precision that holds these numbers exactly."""
    values = torch.from_numpy(sample)
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(values.to(dtype).float(), values):
            return torch.finfo(dtype).eps / 2
    return torch.finfo(torch.float32).eps / 2

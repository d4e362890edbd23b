"""Options that say which model is loaded, and how."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.config.declare import option


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Any = option(None, "Hub name or folder of a causal language model; in Python also a live model.", path=True)
    revision: str | None = option(None, "Branch, tag or commit of a model on the hub, and of its tokenizer.")
    adapter: str | None = option(None, "Hub name or folder of a peft adapter for that model.", path=True)
    tokenizer: Any = option(
        None, "Hub name or folder of the tokenizer (default: the adapter's, else the model's).", path=True
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None,
        "Precision to compute in (default: a store's own, else the checkpoint's on CUDA, float32 on a CPU).",
    )
    quantize: Literal["int8", "nf4", "fp4"] | None = option(
        None, "Load the base weights quantized, under LoRA. Needs the bitsandbytes extra."
    )
    device: str | None = option(None, "cpu, cuda or cuda:N (default: CUDA when present).")
    attention: str | None = option(None, "Attention implementation, such as eager, sdpa or flash_attention_2.")
    rope_scaling: float | None = option(None, "Stretch the context by this factor, by linear RoPE scaling.", minimum=1)
    activation_checkpointing: bool = option(False, "Recompute each block in the backward pass, to save memory.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own Python code.")


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """The fresh adapter that `--params lora` attaches when there is no saved one."""

    lora_rank: int = option(8, "Rank of a fresh adapter.", minimum=1, maximum=4096)
    lora_alpha: float = option(32.0, "Alpha of a fresh adapter.", minimum=1e-6)
    lora_targets: tuple[str, ...] | None = option(
        None, "Layers that a fresh adapter wraps, or all-linear (default: q_proj,v_proj or the model's equivalent)."
    )

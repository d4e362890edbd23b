"""Options that say which model is loaded, and how."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.config.declare import option


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """These options choose the model. A "live" model is one that is already loaded, and is passed as an object."""

    model: Any = option(
        None, "The hub name or folder of a causal language model. In Python, it can also be a live model.", path=True
    )
    revision: str | None = option(
        None, "The branch, tag or commit of a model on the hub. It also applies to the model's tokenizer."
    )
    adapter: str | None = option(
        None, "The hub name or folder of a PEFT adapter to load on top of the model.", path=True
    )
    tokenizer: Any = option(
        None,
        "The hub name or folder of the tokenizer. The default is the adapter's tokenizer, or else the model's.",
        path=True,
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None,
        "The precision to compute in. The default is the one that an existing store records. Otherwise it is the "
        "checkpoint's precision on CUDA, and float32 on a CPU.",
    )
    quantize: Literal["int8", "nf4", "fp4"] | None = option(
        None, "Load the base weights quantized, for use with LoRA. This needs the bitsandbytes extra."
    )
    device: str | None = option(
        None, "The device to run on: cpu, cuda or cuda:N. The default is CUDA if it is available."
    )
    attention: str | None = option(
        None, "The attention implementation that transformers uses, such as eager, sdpa or flash_attention_2."
    )
    rope_scaling: float | None = option(
        None, "Extend the context length by this factor, with linear RoPE scaling.", minimum=1
    )
    activation_checkpointing: bool = option(
        False, "Save memory by recomputing each block's activations in the backward pass."
    )
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own Python code.")


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """The fresh adapter that `--params lora` attaches when there is no saved one."""

    lora_rank: int = option(8, "The rank of a fresh LoRA adapter.", minimum=1, maximum=4096)
    lora_alpha: float = option(32.0, "The alpha, or scale, of a fresh LoRA adapter.", minimum=1e-6)
    lora_targets: tuple[str, ...] | None = option(
        None,
        "The names of the layers that get a fresh adapter, or all-linear. The default is q_proj,v_proj, or the "
        "model's equivalent.",
    )

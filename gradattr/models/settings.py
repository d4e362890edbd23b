"""Lists what can change a model's outputs other than its weights: the settings in its config, and users' hooks.

Collection and training record these, so that they can say what changed when a run is resumed.
"""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from gradattr.models.names import canonical_name
from gradattr.models.state import all_hooks

# Settings that never change a gradient. A store accepts a change of any other setting only if the logits stay the same.
_HARMLESS = re.compile(
    r"_.*|.*_version|architectures|auto_map|(torch_)?dtype|use_cache|return_dict|output_.*|id2label|label2id|"
    r"problem_type|unsloth_.*|gradient_checkpointing|pretraining_tp|.*_token_(id|index)|quantization_config|"
    r"transformers_weights|task_specific_params|summary_.*|router_aux_loss_coef|max_position_embeddings"
)
_ONLY_IN_TRAINING = re.compile(r".*(dropout|pdrop|layerdrop|jitter).*|pad_token_id|initializer_range")
_SCALED_BY_CONTEXT = re.compile(r'"(yarn|dynamic|longrope)"')
_KNOWN_PACKAGES = ("torch", "transformers", "peft", "accelerate", "deepspeed", "gradattr")


def config_settings(config: Any, *, training: bool = False) -> dict[str, Any]:
    """Return the settings that can affect gradients, as JSON values. `training` adds dropout and the like."""
    if not hasattr(config, "to_dict"):
        return {}
    declared = {item.name for item in dataclasses.fields(config)} if dataclasses.is_dataclass(config) else set()
    settings = json.loads(json.dumps(config.to_dict(), default=str))

    def affects_gradients(key: str, value: Any) -> bool:
        if _ONLY_IN_TRAINING.fullmatch(key):
            return training
        if key == "max_position_embeddings" and _SCALED_BY_CONTEXT.search(json.dumps(settings.get("rope_parameters"))):
            return True
        is_free_text = isinstance(value, str) and key not in declared and not is_custom_code(config)
        return not is_free_text and not _HARMLESS.fullmatch(key)

    return {key: value for key, value in settings.items() if affects_gradients(key, value)}


def is_custom_code(config: Any) -> bool:
    """Return whether the config's class comes from outside transformers. Such code may read undeclared settings."""
    return not type(config).__module__.startswith("transformers.")


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the items of nested dicts, with keys joined by dots."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def describe_user_hooks(model: nn.Module) -> list[str]:
    """Describe the hooks that the user registered on the model, such as "2 on model.norm"."""
    counts: Counter[str] = Counter()
    for name, module in model.named_modules():
        for hook in all_hooks(module):
            function = hook.func if isinstance(hook, partial) else hook
            if str(getattr(function, "__module__", "")).partition(".")[0] not in _KNOWN_PACKAGES:
                counts[canonical_name(name) or "the model"] += 1
    return [f"{count} on {name}" for name, count in counts.items()]

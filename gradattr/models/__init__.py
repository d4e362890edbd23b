"""This package loads models, adapters and tokenizers, names their parameters, and fingerprints their weights.

It also spreads a model over several processes. Collection, training and evaluation all get their models here.
"""

from gradattr.models.checkpoint import adapter_folder, checkpoint_of
from gradattr.models.load import choose_device, load_config, load_model
from gradattr.models.lora import attach_lora, fresh_lora
from gradattr.models.names import adapter_weights, canonical_name, language_model, named_weights, select_parameters
from gradattr.models.resolve import resolve_names
from gradattr.models.state import enable_checkpointing
from gradattr.models.tokenizer import load_tokenizer

__all__ = [
    "adapter_folder",
    "adapter_weights",
    "attach_lora",
    "canonical_name",
    "checkpoint_of",
    "choose_device",
    "enable_checkpointing",
    "fresh_lora",
    "language_model",
    "load_config",
    "load_model",
    "load_tokenizer",
    "named_weights",
    "resolve_names",
    "select_parameters",
]

"""Loading models and adapters, naming their parameters, and telling them apart by content."""

from gradattr.models.checkpoint import adapter_folder, checkpoint_of
from gradattr.models.load import choose_device, load_config, load_model, load_tokenizer, resolve_names
from gradattr.models.lora import attach_lora, fresh_lora
from gradattr.models.names import adapter_weights, canonical_name, language_model, named_weights, select_parameters
from gradattr.models.state import enable_checkpointing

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

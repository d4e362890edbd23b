"""Finds and loads the tokenizer that belongs to a model, for every command that tokenizes text."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.checkpoint import checkpoint_of, find_file, wrap_load_errors

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(options: ModelOptions) -> Any:
    """Return the tokenizer from --tokenizer, else the adapter's, else the model's, or None if there is none."""
    name = options.tokenizer
    if name is not None and not isinstance(name, str):
        if not hasattr(name, "get_added_vocab"):
            kind = type(name).__name__
            raise GradattrError(f"tokenizer must be a name, a folder or a transformers tokenizer, not {kind}.")
        return name
    if name is None:
        name = _find_tokenizer(options)
    if name is None:
        return None
    with wrap_load_errors("tokenizer", name):
        # transformers would build an empty tokenizer from a model's config alone.
        if Path(name).is_dir() and not _has_tokenizer(name, options):
            raise GradattrError(f"--tokenizer {name} holds no tokenizer files.")
        revision = _revision_of(name, options)
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=options.trust_remote_code)


def _find_tokenizer(options: ModelOptions) -> str | None:
    checkpoint = options.adapter and str(checkpoint_of(options.adapter))
    for name in (options.adapter, checkpoint, getattr(options.model, "name_or_path", options.model)):
        if isinstance(name, str) and name and _has_tokenizer(name, options):
            return name
    return None


def _has_tokenizer(name: str, options: ModelOptions) -> bool:
    return any(find_file(name, file, _revision_of(name, options)) for file in _TOKENIZER_FILES)


def _revision_of(name: str, options: ModelOptions) -> str | None:
    """--revision applies only to the base model's repository."""
    return options.revision if name == options.model else None

"""A checkpoint's files, on the hub or in a folder, and its weights as they hold them."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file, extract_commit_hash, logging

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models.memory import is_out_of_memory
from gradattr.models.names import adapter_weights, canonical_name, language_model, named_weights

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def is_hub_name(name: object) -> bool:
    return isinstance(name, str) and not Path(name).exists() and not _is_path(name)


def find_file(home: str, file: str, revision: str | None = None) -> Path | None:
    """A file of the hub is downloaded first."""
    if not is_hub_name(home):
        return Path(home, file) if Path(home, file).is_file() else None
    try:
        found = cached_file(home, file, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None


def adapter_folder(checkpoint: str | Path) -> Path | None:
    """The folder with a checkpoint's adapter, or None if the checkpoint has no adapter.

    peft saves the adapter named `default` in the checkpoint itself, and any other in a subfolder of its name. The
    subfolder `ref` holds the frozen reference of TRL's DPO, which is not the adapter that was trained.
    """
    checkpoint = Path(checkpoint)
    if (checkpoint / "adapter_config.json").is_file():
        return checkpoint
    if (checkpoint / "config.json").is_file():
        return None
    subfolders = sorted(path.parent for path in checkpoint.glob("*/adapter_config.json"))
    # A run's own checkpoints, and links to them, are no part of a checkpoint.
    trained = [path for path in subfolders if path.name != "ref" and not path.resolve().name.startswith("checkpoint-")]
    if len(trained) > 1:
        raise GradattrError(
            f"{checkpoint} holds several adapters ({', '.join(path.name for path in trained)}). "
            f"Name the folder of the one that you mean, such as {trained[0]}."
        )
    return trained[0] if trained else None


def checkpoint_of(adapter: str | Path) -> Path:
    """The Trainer checkpoint that has this adapter in a subfolder, or else the adapter's own folder."""
    adapter = Path(adapter)
    if (adapter.parent / "training_args.bin").is_file():
        with suppress(GradattrError):  # with several adapters, nothing says which one the Trainer trained
            if adapter_folder(adapter.parent) == adapter:
                return adapter.parent
    return adapter


def commit_of(model: str, revision: str | None) -> str | None:
    """The commit that a hub model's branch or tag stands for just now."""
    with wrap_load_errors("model", model):
        return extract_commit_hash(cached_file(model, "config.json", revision=revision), None) or revision


@contextmanager
def wrap_load_errors(what: str, name: str) -> Iterator[None]:
    """Turn the libraries' many kinds of failure into one message, and keep their progress bars for downloads."""
    if Path(name).is_file() or (_is_path(name) and not Path(name).exists()):
        raise GradattrError(f"The {what} {name} is not a folder. If it has moved, give its place with --{what}.")
    quiet = Path(name).is_dir() and logging.is_progress_bar_enabled()
    if quiet:
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, GradattrError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it comes with its own Python code. If you trust that code, add --trust-remote-code."
        raise GradattrError(f"Cannot load the {what} {name}: {_mistaken_folder(what, name) or cause}") from error
    finally:
        if quiet:
            logging.enable_progress_bar()


def _is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).is_absolute()


def _mistaken_folder(what: str, name: str) -> str | None:
    folder = Path(name)
    if what == "tokenizer" or (folder / "adapter_config.json").is_file():
        return None
    if (folder / "config.json").is_file():
        return "it is a whole model. Give it with --model." if what == "adapter" else None
    saved = sorted(folder.glob("checkpoint-[0-9]*"), key=lambda path: (len(path.name), path.name))
    return f"it is a training run. Name one of its checkpoints, such as {saved[-1]}." if saved else None


def checkpoint_files(options: ModelOptions) -> list[Path]:
    """Those that transformers would load. If there are none, it says why when it tries."""
    with wrap_load_errors("model", options.model):
        config = find_file(options.model, "config.json", options.revision)
        own = json.loads(config.read_bytes()).get("transformers_weights") if config else None
        for name in [own] if own else _WEIGHT_FILES:
            if (found := find_file(options.model, name, options.revision)) is None:
                continue
            if not name.endswith(".index.json"):
                return [found]
            parts = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
            return [find_file(options.model, part, options.revision) or found.with_name(part) for part in parts]
    return []


def saved_tensors(options: ModelOptions) -> dict[str, Tensor]:
    """Views of the files, by the files' own keys. Nothing is read until it is used."""
    with wrap_load_errors("model", options.model):
        return {key: value for file in checkpoint_files(options) for key, value in load_state_dict(file).items()}


def main_dtype(options: ModelOptions) -> torch.dtype:
    """The precision of most of the saved weights, leaving out quantized ones."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in saved_tensors(options).values():
        if tensor.dtype in (torch.float32, torch.bfloat16, torch.float16):
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def holds(dtype: torch.dtype, saved: torch.dtype) -> bool:
    """Whether casting to `dtype` keeps all that a fingerprint sees of a saved tensor."""
    return dtype in (saved, torch.float32, torch.float64) or not saved.is_floating_point


def lost_values(model: nn.Module, options: ModelOptions, changed: Collection[str] = ()) -> dict[str, Tensor | None]:
    """The saved values of the base weights that loading rounded or quantized, and of those in `changed`.

    None stands for a weight that transformers assembles from several tensors, as it does experts.
    """
    saved = saved_tensors(options)
    kinds = {tensor.dtype for tensor in saved.values()}
    if not changed and all(holds(weight.dtype, kind) for weight in model.parameters() for kind in kinds):
        return {}
    adapter = adapter_weights(model)
    weights = {name: weight for name, weight in named_weights(model).items() if name not in adapter}
    inner = language_model(model)
    mapping = get_model_conversion_mapping(inner)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    # A tied weight may be saved under any of its names.
    names = {weight: name for name, weight in weights.items()}
    homes = {canonical_name(n): names[w] for n, w in model.named_parameters(remove_duplicate=False) if w in names}
    whole, sources = dict[str, Tensor](), dict[str, set[torch.dtype]]()
    for key, tensor in saved.items():
        name, converter = rename_source_key(key, renamings, converters, inner.base_model_prefix, homes)
        if name not in homes and key in homes:
            name, converter = key, None
        if name in homes:
            sources.setdefault(homes[name], set()).add(tensor.dtype)
            if converter is None:
                whole[homes[name]] = tensor
    return {
        name: whole.get(name)
        for name in weights
        if name in changed or not all(holds(weights[name].dtype, kind) for kind in sources.get(name, kinds))
    }

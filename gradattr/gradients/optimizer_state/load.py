"""Finds a model's optimizer state, in a checkpoint or a live optimizer, and matches it to the model's parameters.

Collection calls `load_moments` for the transforms that need Adam's moments.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import native, torchtune
from gradattr.gradients.optimizer_state.moments import Entry, Moments, check_entry, is_adam, read_moments
from gradattr.gradients.optimizer_state.numbered import short_name, tower_names
from gradattr.gradients.optimizer_state.sharded import METADATA, SHARDS, read_distributed, read_zero
from gradattr.gradients.optimizer_state.state_dict import find_state_dicts, read_state_dict
from gradattr.gradients.optimizer_state.unpickle import load_tensors
from gradattr.models import named_weights
from gradattr.models.checkpoint import checkpoint_of
from gradattr.models.distributed.sharded import full_shape
from gradattr.utils.console import format_count, note

# The errors that parsing a damaged file, or one in an unknown format, can raise.
_READ_ERRORS = (
    pickle.UnpicklingError,
    SafetensorError,
    EOFError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
    RuntimeError,
    OSError,
)


def find_state(folder: str | Path) -> Path | None:
    """Return the file or subfolder with a checkpoint's optimizer state, or None if it has none."""
    folder = checkpoint_of(folder)
    if (folder / native.FOLDER / native.INDEX).is_file():
        return folder / native.FOLDER
    for name in ("optimizer.bin", "optimizer.pt", torchtune.FILE):
        if (folder / name).is_file():
            return folder / name
    for path in (folder / "optimizer_0", folder):
        if (path / native.INDEX).is_file() or (path / METADATA).is_file() or any(path.glob(SHARDS)):
            return path
    zero_folders = sorted({path.parent for path in folder.glob(f"*/{SHARDS}")})
    if len(zero_folders) > 1:
        # DeepSpeed's `latest` file names one, but that need not be the one that goes with the loaded weights.
        raise GradattrError(
            f"{folder} holds several ZeRO checkpoints ({', '.join(path.name for path in zero_folders)}). "
            "Name one with --optimizer-state."
        )
    return zero_folders[0] if zero_folders else None


def has_adam_state(source: Any) -> bool:
    """Return False if `source` has no optimizer state, or clearly that of an optimizer other than Adam."""
    if not isinstance(source, (str, Path)):
        return source is not None
    path = Path(source) if Path(source).is_file() else find_state(source)
    if path is None:
        return False
    if path.is_dir():
        return True
    with _wrap_read_errors(f"Optimizer state in {source}"):
        for _, state_dict in find_state_dicts(load_tensors(path)):
            for group in state_dict["param_groups"]:
                if group["params"] and not is_adam(Entry.of(state_dict["state"].get(group["params"][0], {}), group)):
                    return False
    return True


def load_moments(
    source: str | Path | torch.optim.Optimizer, model: nn.Module, names: Sequence[str]
) -> Mapping[str, Moments]:
    """Return the moments of the parameters with these canonical names.

    `source` is a checkpoint folder, a file in one, or a live optimizer of `model`. Names and shapes are checked now,
    but the tensors are read at each lookup, so that only one parameter's moments need to be in memory. If a live
    optimizer's state is sharded, every rank must look up the same names in the same order.
    """
    if not isinstance(source, (str, Path, torch.optim.Optimizer)):
        raise GradattrError(
            f"--optimizer-state must be a path or a torch optimizer, not {type(source).__name__}. "
            "For a DeepSpeed engine, call save_checkpoint and give that folder."
        )
    label = "The live optimizer" if isinstance(source, torch.optim.Optimizer) else f"Optimizer state in {source}"
    with _wrap_read_errors(label):
        if isinstance(source, torch.optim.Optimizer):
            entries = _read_live(source, model)
        else:
            entries = _read_saved(Path(source), model, names)
        return _LazyMoments(label, _match_entries(entries, model, names))


def _match_entries(entries: dict[str, Entry], model: nn.Module, names: Sequence[str]) -> dict[str, Entry]:
    """Find and check the entry of each named parameter. The state may use any of a tied weight's names."""
    weights, towers = named_weights(model), tower_names(model)
    aliases = defaultdict(set)
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases[id(weight)].add(short_name(name))
    keys_by_alias = defaultdict(list)
    for key in entries:
        keys_by_alias[short_name(key)].append(key)

    matched, never_updated = {}, []
    for name in names:
        keys = []
        for alias in sorted(aliases[id(weights[name])] | {short_name(name)}):
            keys += keys_by_alias[alias]
        if name in towers and all(entries[key].shape is None for key in keys):
            matched[name] = _zero_entry(full_shape(weights[name]))
            never_updated.append(name)
            continue
        if not keys:
            present = f"{len(entries):,} parameters, such as {next(iter(entries))}" if entries else "no parameter"
            raise GradattrError(
                f"there is none for {name}. It has state for {present}. Select only trained parameters with --params."
            )
        if len(keys) > 1:
            raise GradattrError(f"the state of {name} is ambiguous: it is saved as {' and as '.join(keys)}.")
        matched[name] = entries[keys[0]]
        check_entry(name, matched[name], full_shape(weights[name]))
    if never_updated:
        if len(never_updated) == len(names):
            raise GradattrError(f"there is none for {names[0]}, nor for any other selected parameter.")
        note(
            f"The optimizer never updated {format_count(len(never_updated), 'parameter')} outside the language model, "
            f"such as {never_updated[0]}. Their moments are set to zero."
        )
    return matched


def _zero_entry(shape: tuple[int, ...]) -> Entry:
    """Return zero moments for a tower's parameter. Its gradient on text is zero, and every transform keeps it so."""
    zeros = torch.zeros(()).expand(shape)
    return Entry({"step": 1, "exp_avg": zeros, "exp_avg_sq": zeros}, {"betas": (0.9, 0.999), "eps": 1e-8})


class _LazyMoments(Mapping[str, Moments]):
    """A mapping that reads a parameter's moments each time they are looked up."""

    def __init__(self, label: str, entries: dict[str, Entry]) -> None:
        self._label, self._entries = label, entries

    def __getitem__(self, name: str) -> Moments:
        entry = self._entries[name]
        with _wrap_read_errors(self._label):
            return read_moments(name, entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@contextmanager
def _wrap_read_errors(label: str) -> Iterator[None]:
    """Start every error with `label`, which names the state. That is why this package's messages begin in lowercase."""
    try:
        yield
    except GradattrError as error:
        raise GradattrError(f"{label}: {error}") from None
    except _READ_ERRORS as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise GradattrError(f"{label} is damaged, or in a layout that gradattr does not read ({cause}).") from error


def _read_live(optimizer: Any, model: nn.Module) -> dict[str, Entry]:
    inner = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    if getattr(inner, "optimizer_name", "adam") != "adam":
        raise GradattrError(f"{type(inner).__name__} is not Adam or AdamW.")
    names = {id(weight): name for name, weight in named_weights(model).items()}
    entries = {
        names[id(weight)]: Entry(dict(inner.state.get(weight, {})), group)
        for group in inner.param_groups
        for weight in group["params"]
        if id(weight) in names
    }
    if not entries:
        raise GradattrError("it holds none of this model's parameters. Pass the model that it trains, or a checkpoint.")
    return entries


def _read_saved(source: Path, model: nn.Module, names: Sequence[str]) -> dict[str, Entry]:
    if not source.exists():
        raise GradattrError("there is no such file or folder.")
    is_one_of_several = source.name in (native.INDEX, METADATA) or source.suffix in (".safetensors", ".distcp")
    if source.is_file() and (is_one_of_several or source.match("*mp_rank_*_states.pt")):
        source = source.parent
    path = source if source.is_file() else find_state(source)
    if path is None:
        raise GradattrError(
            "none was found. Give a checkpoint folder with optimizer/, optimizer.pt, optimizer.bin, optimizer_0/ or "
            "ZeRO shards in it; a model saved for inference has none."
        )
    if path.is_file():
        return read_state_dict(load_tensors(path), model, path.parent, names)
    if (path / native.INDEX).is_file():
        return native.read_native(path)
    if (path / METADATA).is_file():
        return read_state_dict(read_distributed(path), model, path.parent, names)
    return read_zero(path)

"""Finding optimizer state, and matching it to a model's parameters."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import native, torchtune
from gradattr.gradients.optimizer_state.moments import Entry, Moments, check_entry, is_adam, read_moments, require_adam
from gradattr.gradients.optimizer_state.numbered import name_entries, short_name, tower_names
from gradattr.gradients.optimizer_state.sharded import METADATA, SHARDS, read_distributed, read_zero
from gradattr.gradients.optimizer_state.unpickle import Inert, load_tensors
from gradattr.models import named_weights
from gradattr.models.checkpoint import checkpoint_of
from gradattr.models.sharded import shape_of
from gradattr.utils.console import format_count, note

_MOST_NESTING = 4

# What parsing a damaged or foreign file raises.
_DAMAGE = (
    pickle.UnpicklingError,
    SafetensorError,
    EOFError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
    RuntimeError,
)


def find_state(folder: str | Path) -> Path | None:
    """The file or subfolder with a checkpoint's optimizer state, if it has any."""
    folder = checkpoint_of(folder)
    if (folder / native.FOLDER / native.INDEX).is_file():
        return folder / native.FOLDER
    for name in ("optimizer.bin", "optimizer.pt", torchtune.FILE):
        if (folder / name).is_file():
            return folder / name
    for place in (folder / "optimizer_0", folder):
        if (place / native.INDEX).is_file() or (place / METADATA).is_file() or any(place.glob(SHARDS)):
            return place
    tags = sorted({path.parent for path in folder.glob(f"*/{SHARDS}")})
    if len(tags) > 1:
        # `latest` would name one, but nothing says that it belongs with the weights in use.
        raise GradattrError(
            f"{folder} holds several ZeRO checkpoints ({', '.join(tag.name for tag in tags)}). "
            "Name one with --optimizer-state."
        )
    return tags[0] if tags else None


def has_adam_state(source: Any) -> bool:
    """Whether it is worth giving to `load_moments`. State that is damaged is, since that should be reported."""
    if not isinstance(source, (str, Path)):
        return source is not None
    place = Path(source) if Path(source).is_file() else find_state(source)
    if place is None or place.is_dir():
        return place is not None
    with _reported(f"Optimizer state in {source}"):
        found = [saved for _, saved in _state_dicts(load_tensors(place))]
        groups = [(saved["state"], group) for saved in found for group in saved["param_groups"] if group["params"]]
        return all(is_adam(Entry.of(state.get(group["params"][0], {}), group)) for state, group in groups)


def load_moments(
    source: str | Path | torch.optim.Optimizer, model: nn.Module, names: Sequence[str]
) -> Mapping[str, Moments]:
    """The moments of the parameters with these canonical names, checked now and read each time one is looked up.

    `source` is a checkpoint folder, a file in one, or a live optimizer over `model`'s own parameters. If that
    optimizer's state is sharded, every rank must look up the same names in the same order.
    """
    if not isinstance(source, (str, Path, torch.optim.Optimizer)):
        raise GradattrError(
            f"--optimizer-state must be a path or a torch optimizer, not {type(source).__name__}. "
            "For a DeepSpeed engine, call save_checkpoint and give that folder."
        )
    label = "The live optimizer" if isinstance(source, torch.optim.Optimizer) else f"Optimizer state in {source}"
    weights = named_weights(model)
    aliases = defaultdict(set)
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases[id(weight)].add(short_name(name))

    matched, towers, unstepped = {}, tower_names(model), []
    with _reported(label):
        entries = (
            _live(source, model) if isinstance(source, torch.optim.Optimizer) else _saved(Path(source), model, names)
        )
        keys = defaultdict(list)
        for key in entries:
            keys[short_name(key)].append(key)
        for name in names:
            if name not in weights:
                raise GradattrError(f"the model has no parameter {name}.")
            found = [
                key for alias in sorted(aliases[id(weights[name])] | {short_name(name)}) for key in keys.get(alias, [])
            ]
            if name in towers and all(entries[key].shape is None for key in found):
                matched[name] = _at_rest(shape_of(weights[name]))
                unstepped.append(name)
                continue
            if not found:
                held = f"{len(entries):,} of them, such as {next(iter(entries))}" if entries else "none of this model's"
                raise GradattrError(f"there is none for {name}. Select only parameters that were trained: {held}.")
            if len(found) > 1:
                raise GradattrError(f"the state of {name} is ambiguous: it is there as {' and as '.join(found)}.")
            matched[name] = entries[found[0]]
            check_entry(name, matched[name], shape_of(weights[name]))
        if unstepped and len(unstepped) == len(names):
            raise GradattrError(f"there is none for {names[0]}, nor for any other selected parameter.")
    if unstepped:
        note(
            f"The optimizer took no step on {format_count(len(unstepped), 'parameter')} outside the language model, such as "
            f"{unstepped[0]}. Their moments are taken as zero."
        )
    return _ReadOnDemand(label, matched)


def _at_rest(shape: tuple[int, ...]) -> Entry:
    """Text gives a tower no gradient, and with these moments every transform leaves that at zero."""
    zeros = torch.zeros(()).expand(shape)
    return Entry({"step": 1, "exp_avg": zeros, "exp_avg_sq": zeros}, {"betas": (0.9, 0.999), "eps": 1e-8})


class _ReadOnDemand(Mapping[str, Moments]):
    def __init__(self, label: str, entries: dict[str, Entry]) -> None:
        self._label, self._entries = label, entries

    def __getitem__(self, name: str) -> Moments:
        entry = self._entries[name]
        with _reported(self._label):
            return read_moments(name, entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@contextmanager
def _reported(label: str) -> Iterator[None]:
    try:
        yield
    except GradattrError as error:
        raise GradattrError(f"{label}: {error}") from None
    except (*_DAMAGE, OSError) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise GradattrError(f"{label} is damaged, or in a layout that gradattr does not read ({cause}).") from error


def _live(optimizer: Any, model: nn.Module) -> dict[str, Entry]:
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


def _saved(source: Path, model: nn.Module, names: Sequence[str]) -> dict[str, Entry]:
    if not source.exists():
        raise GradattrError("there is no such file or folder.")
    one_of_many = source.name in (native.INDEX, METADATA) or source.suffix in (".safetensors", ".distcp")
    if source.is_file() and (one_of_many or source.match("*mp_rank_*_states.pt")):
        source = source.parent
    place = source if source.is_file() else find_state(source)
    if place is None:
        raise GradattrError(
            "none was found. Give a checkpoint folder with optimizer/, optimizer.pt, optimizer.bin, optimizer_0/ or "
            "ZeRO shards in it; a model saved for inference has none."
        )
    if place.is_file():
        return _from_state_dict(load_tensors(place), model, place.parent, names)
    if (place / native.INDEX).is_file():
        return native.read_native(place)
    if (place / METADATA).is_file():
        return _from_state_dict(read_distributed(place), model, place.parent, names)
    return read_zero(place)


def _state_dicts(saved: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """The optimizers' state dicts in a checkpoint that may hold other things too, each with its keys."""
    if isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys():
        yield "/".join(path), saved
    elif isinstance(saved, (dict, list, tuple)) and len(path) < _MOST_NESTING:
        for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
            yield from _state_dicts(value, (*path, str(key)))


def _from_state_dict(content: Any, model: nn.Module, folder: Path, names: Sequence[str]) -> dict[str, Entry]:
    found = list(islice(_state_dicts(content), 2))
    if not found:
        raise GradattrError(
            "this is not an optimizer's state dict, which has `state` and `param_groups`, and there is none in it "
            f"within {_MOST_NESTING} levels."
        )
    if len(found) > 1:
        raise GradattrError(
            f"it holds several optimizers, such as {found[0][0]} and {found[1][0]}. Save the one that is meant alone."
        )
    saved = found[0][1]
    groups = [
        [Entry.of(saved["state"].get(key, {}), group) for key in group["params"]] for group in saved["param_groups"]
    ]
    entries = [entry for group in groups for entry in group]
    for entry in entries:
        needed = (*entry.state.values(), entry.group.get("betas"), entry.group.get("eps"))
        if any(isinstance(value, Inert) for value in needed):
            raise GradattrError(
                "its moments or settings are Python objects, and loading those could run code. "
                "Save plain tensors and numbers."
            )
        require_adam(entry)
    keys = [key for group in saved["param_groups"] for key in group.get("param_names", group["params"])]
    if torchtune.is_recipe_state(content):
        return torchtune.name_entries(groups, keys, model, names)
    if not all(isinstance(key, str) for key in keys):
        return name_entries(groups, model, folder, names) if names else {}
    if len(set(keys)) < len(keys):
        raise GradattrError(f"the state of {max(keys, key=keys.count)} is ambiguous: that name occurs twice.")
    return dict(zip(keys, entries, strict=True))

"""A store's header, which says how its vectors were made. Users see it as `store.header`."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.config.collect import FITTED_TRANSFORMS
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.serialization import Damaged, parsing, unsupported_version_error
from gradattr.utils.console import format_count

MAX_LISTED = 5


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A model's config and its results on fixed inputs, which can change while its weights stay the same.

    Older stores lack the fields that have defaults.
    """

    config: dict[str, Any]  # the settings that can change what the model computes, and under "hooks", the user's hooks
    transformers: str  # its version, since a later one may add settings
    padding: int | None  # the token whose embedding gets no gradient, if the embedding is collected
    live: bool  # passed as an object, or loaded with remote code
    logits: list[list[float]] = field(repr=False)  # a few at each position of a fixed sequence
    environment: str = ""  # the precision, device and torch version, which all change the rounding
    gradient: list[float] | None = field(default=None, repr=False)  # for fixed tokens, if the model has hooks
    # By row number, the loss and a small projection of the gradient, for a live model or a loss_fn.
    rows: dict[str, list[float]] | None = field(default=None, repr=False)
    reference_config: dict[str, Any] | None = field(default=None, repr=False)  # of the --reference model, if any


@dataclass(frozen=True)
class Checkpoint:
    """One state of the model. `weights`, `adapter` and `optimizer` are fingerprints of their content."""

    weights: str
    adapter: str | None
    optimizer: str | None
    variant: dict[str, Any]  # other things that change the model's output: model type, RoPE scaling, quantization
    name: str  # for messages only
    learning_rate: float | None  # the mean since the previous checkpoint, which weights its scores
    probe: Probe | None = field(default=None, compare=False, repr=False)  # None in stores of release 0.1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", _json_round_trip(dict(self.variant)))


@dataclass(frozen=True)
class Projection:
    """The random projection that was applied to the gradients. `kind` is the value of --projector."""

    kind: str
    version: int
    seed: int
    dims: tuple[int, ...]
    layouts: tuple[str, ...]  # for each dimension, a digest of the sizes to which the sketch reduces each matrix

    def __post_init__(self) -> None:
        object.__setattr__(self, "dims", tuple(map(int, self.dims)))
        object.__setattr__(self, "layouts", tuple(self.layouts))
        if not self.dims or min(self.dims) < 1 or not len(set(self.dims)) == len(self.dims) == len(self.layouts):
            raise ValueError(f"A projection needs distinct positive dimensions with a layout each, not {self}.")


@dataclass(frozen=True, kw_only=True)
class Header:
    """How a store's vectors were made. docs/formats.md describes each field."""

    features: str
    checkpoints: tuple[Checkpoint, ...]
    parameters: tuple[tuple[str, tuple[int, ...]], ...] = field(repr=False)
    projection: Projection
    transform: str
    number_format: str
    tokenizer: dict[str, Any] | None
    data: dict[str, Any]
    settings: dict[str, Any]  # every option of the run, for --like; never compared
    fixed: dict[str, Any]  # further settings that must match on resume

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoints", tuple(self.checkpoints))
        object.__setattr__(self, "parameters", tuple((name, tuple(map(int, shape))) for name, shape in self.parameters))
        for name in ("tokenizer", "data", "settings", "fixed"):
            if name != "tokenizer" or self.tokenizer is not None:  # only the tokenizer is optional
                object.__setattr__(self, name, _json_round_trip(dict(getattr(self, name))))


def header_to_json(header: Header) -> dict[str, Any]:
    return asdict(header)


def header_from_json(content: Any, path: Path) -> Header:
    with parsing(path):
        values = _known_fields(Header, content)
        values["checkpoints"] = list(map(_checkpoint_from_json, values["checkpoints"]))
        values["projection"] = Projection(**_known_fields(Projection, values["projection"]))
        header = Header(**values)
        if header.number_format not in NUMBER_FORMATS:
            raise unsupported_version_error(path, f"the number format {header.number_format}")
        if not header.checkpoints:
            raise Damaged(path, "it lists no checkpoint")
        return header


def header_lines(header: Header) -> list[tuple[str, str]]:
    """Describe a header as (label, text) pairs, for `gradattr info`, notebooks and reports."""
    last, projection = header.checkpoints[-1], header.projection
    lines = [("features", header.features), ("model", f"{last.name} (weights {last.weights})")]
    if last.adapter:
        lines.append(("adapter", last.adapter))
    if len(header.checkpoints) > 1:
        for index, checkpoint in enumerate(header.checkpoints):
            rate = f", learning rate {checkpoint.learning_rate:.3g}" if checkpoint.learning_rate else ""
            lines.append(("checkpoint", f"{index}: {checkpoint.name}{rate}"))
    if header.parameters:
        size = sum(math.prod(shape) for _, shape in header.parameters)
        names = first_few([name for name, _ in header.parameters], 2)
        lines.append(("parameters", f"{size:,} in {format_count(len(header.parameters), 'tensor')}: {names}"))
    seed = "" if projection.kind == "none" else f" (version {projection.version}), seed {projection.seed}"
    lines.append(("projector", projection.kind + seed))
    state = "fit" if header.transform in FITTED_TRANSFORMS else "optimizer state"
    lines.append(
        ("transform", f"{header.transform} ({state} {last.optimizer})" if last.optimizer else header.transform)
    )
    sources = [str(source.get("name")) for source in header.data.get("sources", ()) if isinstance(source, dict)]
    optional_lines = [
        ("objective", "{}", header.fixed.get("--objective")),
        ("weighted by", "{}", header.data.get("row_options", {}).get("weight_column")),
        ("follows", "the run {}", header.fixed.get("--follow")),
        ("auto", "chose this, since {}", header.settings.get("auto")),
        ("tokenizer", "{}", (header.tokenizer or {}).get("fingerprint")),
        ("data", "{}", first_few(sources, MAX_LISTED)),
    ]
    return lines + [(label, template.format(value)) for label, template, value in optional_lines if value]


def first_few(items: list[str], limit: int) -> str:
    """Join up to `limit` items with commas, and add "..." if there are more."""
    return ", ".join([*items[:limit], "..."] if len(items) > limit else items)


def _checkpoint_from_json(content: dict[str, Any]) -> Checkpoint:
    values = _known_fields(Checkpoint, content)
    if values.get("probe"):
        values["probe"] = Probe(**_known_fields(Probe, values["probe"]))
    return Checkpoint(**values)


def _known_fields(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    # Later releases may add keys that are safe to ignore. Any other change increases the format version.
    return {item.name: content[item.name] for item in fields(kind) if item.name in content}


def _json_round_trip(value: dict[str, Any]) -> dict[str, Any]:
    """Return the value as it will be read back from JSON, so that a new header equals its stored copy."""
    return json.loads(
        json.dumps(value, default=lambda item: item.item() if isinstance(item, np.generic) else str(item))
    )

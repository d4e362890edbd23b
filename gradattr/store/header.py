"""What a store says about how its rows were made."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.config.collect import FITTED_TRANSFORMS
from gradattr.store.formats import NUMBER_FORMATS
from gradattr.store.probe import Probe
from gradattr.store.serialization import Damaged, parsing, too_new
from gradattr.utils.console import format_count

MAX_LISTED = 5


@dataclass(frozen=True)
class Checkpoint:
    """One state of the model. `weights`, `adapter` and `optimizer` are fingerprints of content."""

    weights: str
    adapter: str | None
    optimizer: str | None
    variant: dict[str, Any]  # what else changes the function: model type, RoPE scaling, quantization
    name: str  # for messages only
    learning_rate: float | None  # the mean since the checkpoint before; its weight in a series
    probe: Probe | None = field(default=None, compare=False, repr=False)  # release 0.1.0 took none

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", _as_stored(dict(self.variant)))


@dataclass(frozen=True)
class Projection:
    kind: str
    version: int
    seed: int
    dims: tuple[int, ...]
    layouts: tuple[str, ...]  # for each dimension, a digest of its fold widths

    def __post_init__(self) -> None:
        object.__setattr__(self, "dims", tuple(map(int, self.dims)))
        object.__setattr__(self, "layouts", tuple(self.layouts))
        if not self.dims or min(self.dims) < 1 or not len(set(self.dims)) == len(self.dims) == len(self.layouts):
            raise ValueError(f"A projection needs distinct positive dimensions with a layout each, not {self}.")


@dataclass(frozen=True, kw_only=True)
class Header:
    features: str
    checkpoints: tuple[Checkpoint, ...]
    parameters: tuple[tuple[str, tuple[int, ...]], ...] = field(repr=False)
    projection: Projection
    transform: str
    number_format: str
    tokenizer: dict[str, Any] | None
    data: dict[str, Any]
    settings: dict[str, Any]  # every option, for replay; never compared
    fixed: dict[str, Any]  # further settings that must match on resume

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoints", tuple(self.checkpoints))
        object.__setattr__(self, "parameters", tuple((name, tuple(map(int, shape))) for name, shape in self.parameters))
        for name in ("tokenizer", "data", "settings", "fixed"):
            if name != "tokenizer" or self.tokenizer is not None:
                object.__setattr__(self, name, _as_stored(dict(getattr(self, name))))


def header_to_json(header: Header) -> dict[str, Any]:
    return asdict(header)


def header_from_json(content: Any, path: Path) -> Header:
    with parsing(path):
        values = _known(Header, content)
        values["checkpoints"] = list(map(_checkpoint_from_json, values["checkpoints"]))
        values["projection"] = Projection(**_known(Projection, values["projection"]))
        header = Header(**values)
        if header.number_format not in NUMBER_FORMATS:
            raise too_new(path, f"the number format {header.number_format}")
        if not header.checkpoints:
            raise Damaged(path, "it lists no checkpoint")
        return header


def header_lines(header: Header) -> list[tuple[str, str]]:
    """A name and a text for each thing that a reader is told about a header."""
    checkpoint, projection = header.checkpoints[-1], header.projection
    numbers = sum(math.prod(shape) for _, shape in header.parameters)
    names = first_few([name for name, _ in header.parameters], 2)
    seed = "" if projection.kind == "none" else f" (version {projection.version}), seed {projection.seed}"
    state = "fit" if header.transform in FITTED_TRANSFORMS else "optimizer state"
    sources = [str(source.get("name")) for source in header.data.get("sources", ()) if isinstance(source, dict)]
    lines = [
        ("features", header.features),
        ("model", f"{checkpoint.name} (weights {checkpoint.weights})"),
        ("adapter", checkpoint.adapter),
        *(
            (
                "checkpoint",
                f"{at}: {item.name}" + (f", learning rate {item.learning_rate:.3g}" if item.learning_rate else ""),
            )
            for at, item in enumerate(header.checkpoints if len(header.checkpoints) > 1 else ())
        ),
        (
            "parameters",
            header.parameters and f"{numbers:,} in {format_count(len(header.parameters), 'tensor')}: {names}",
        ),
        ("projector", projection.kind + seed),
        ("transform", header.transform + (f" ({state} {checkpoint.optimizer})" if checkpoint.optimizer else "")),
        ("objective", header.fixed.get("--objective")),
        ("weighted by", header.data.get("row_options", {}).get("weight_column")),
        ("follows", header.fixed.get("--follow") and f"the run {header.fixed['--follow']}"),
        ("auto", header.settings.get("auto") and f"chose this, since {header.settings['auto']}"),
        ("tokenizer", header.tokenizer and header.tokenizer.get("fingerprint")),
        ("data", first_few(sources, MAX_LISTED)),
    ]
    return [(name, str(text)) for name, text in lines if text]


def first_few(items: list[str], most: int) -> str:
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


def _checkpoint_from_json(content: dict[str, Any]) -> Checkpoint:
    probe = content.get("probe")
    return Checkpoint(**_known(Checkpoint, content | {"probe": probe and Probe(**_known(Probe, probe))}))


def _known(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    # Later writers may add keys that are safe to ignore; any other change raises the format version.
    return {item.name: content[item.name] for item in fields(kind) if item.name in content}


def _as_stored(value: dict[str, Any]) -> dict[str, Any]:
    """The value as it will be read back, so that a header equals its stored self."""
    return json.loads(
        json.dumps(value, default=lambda item: item.item() if isinstance(item, np.generic) else str(item))
    )

"""What a row's vector means. This needs no torch, so mistakes surface at once."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradattr.config.collect import (
    LINEAR_TRANSFORMS,
    LOW_BIT_FORMATS,
    CollectOptions,
    GradientOptions,
    ObjectiveOptions,
    target_transform,
)
from gradattr.config.data import TokenOptions
from gradattr.config.declare import flag, flatten, parse, parse_subset
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.config.rules import GRADIENT_RULES, refuse_unused
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.store import Header, Store, read_header, require_comparable
from gradattr.store.compare import NotComparable
from gradattr.utils.console import note

if TYPE_CHECKING:
    from gradattr.training.record.run_record import RunRecord

_VECTOR_KEYS = [item.name for kind in (GradientOptions, LoraOptions) for item in fields(kind)]
# What --like takes over to load the same model. Consent to run remote code is never among it.
_LOADING_KEYS = ("model", "adapter", "tokenizer", "dtype", "quantize", "rope_scaling")


@dataclass
class FingerprintCache:
    """Lets a run hash each checkpoint once."""

    digests: dict[Any, Any] = field(default_factory=dict)
    aliases: dict[str, Any] = field(default_factory=dict)  # what the first release recorded for the same weights


@dataclass(frozen=True, kw_only=True)
class RecordedObjective(ObjectiveOptions):
    """The loss of a recorded run, which has settings that no flag gives."""

    label_smoothing: float = 0.0
    preference_losses: tuple[tuple[str, float], ...] = (("sigmoid", 1.0),)  # TRL's name and the weight of each


@dataclass(frozen=True, eq=False, kw_only=True)
class Pieces:
    """The sequences whose gradients add up to each followed row. Most rows have one, unless packing split them.

    The arrays other than `first` have an entry for each piece.
    """

    examples: Examples
    row_numbers: Mapping[tuple[int, int], int]  # by a row's origin and hash, which a copy of some rows keeps
    first: np.ndarray  # row r has the pieces from first[r] up to first[r + 1]
    rates_PS: np.ndarray  # the factor on a piece's gradient at each snapshot; NaN where it does not count
    loss_weights: np.ndarray  # a row's loss is sum(loss_weight * loss) / sum(loss_count) over its pieces
    loss_counts: np.ndarray
    starts: np.ndarray  # where the row's tokens begin in the piece; those before are other rows' in a packed block
    offsets: np.ndarray  # where those tokens lie in the row

    @classmethod
    def whole_rows(cls, examples: Examples, rates_RS: np.ndarray) -> "Pieces":
        ones, zeros = np.ones(len(examples)), np.zeros(len(examples), int)
        return cls(
            examples=examples,
            row_numbers=cls.number_rows(examples),
            first=np.arange(len(examples) + 1),
            rates_PS=rates_RS,
            loss_weights=ones,
            loss_counts=ones,
            starts=zeros,
            offsets=zeros,
        )

    @staticmethod
    def number_rows(rows: Examples) -> dict[tuple[int, int], int]:
        return {key: row for row, key in enumerate(zip(rows.origin.tolist(), rows.hashes.tolist(), strict=True))}

    def of(self, examples: Examples, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of these rows, and for each the index in `rows` of the row that it belongs to."""
        keys = zip(examples.origin[rows].tolist(), examples.hashes[rows].tolist(), strict=True)
        numbers = np.array([self.row_numbers[key] for key in keys], int)
        counts = self.first[numbers + 1] - self.first[numbers]
        owners = np.repeat(np.arange(len(rows)), counts)
        return (self.first[numbers] - (counts.cumsum() - counts))[owners] + np.arange(len(owners)), owners


@dataclass(frozen=True, eq=False)
class FollowedRows:
    """Where a set's rows count in a training run."""

    identity: str  # of all that the run contributes to them
    snapshots: tuple[Path, ...]  # the last is the final checkpoint
    relative_rates: Sequence[Mapping[str, float]]  # for each snapshot, each parameter's share of the rates
    pieces: Pieces


@dataclass(frozen=True, kw_only=True)
class GradientSpec:
    """A store's header is a spec with its model replaced by fingerprints, and `store.compare` compares those."""

    loading: ModelOptions
    lora: LoraOptions
    tokens: TokenOptions
    gradient: GradientOptions
    objective: ObjectiveOptions = field(default_factory=ObjectiveOptions)
    loss_fn: Any
    optimizer_state: Any
    checkpoints: tuple[str, ...] | None
    learning_rate: float | None = None  # of the one checkpoint that `loading` names
    follow: str | None = None  # the run, or the checkpoint in it to end at
    record: "RunRecord | None" = None  # of that run, if it is of version 2 and no store has checked the model yet
    followed: FollowedRows | None = None  # once the training rows are known
    uses_recorded_rows: bool = False  # without `follow`, whether the rows still take their tokens from the record
    auto: str | None = None  # why --transform auto chose as it did
    fit: Mapping[str, np.ndarray] | None = field(default=None, compare=False)  # of a series, once it is made
    like: Any  # the store, or its path, that the rows must be comparable with
    # By name, the stores that this run goes on with, and last `like`. They keep their precision and revision.
    stores: Mapping[str, Header]
    given: frozenset[str]  # the options that the user or their recipe set
    cache: FingerprintCache = field(default_factory=FingerprintCache, compare=False)

    @classmethod
    def from_options(cls, options: CollectOptions, given: Mapping[str, Any]) -> "GradientSpec":
        _require_consistent(options, given)
        return cls(
            loading=options.loading,
            lora=options.lora,
            tokens=options.tokens,
            gradient=options.gradient,
            objective=options.differentiated,
            loss_fn=options.loss_fn,
            optimizer_state=options.optimizer_state,
            checkpoints=options.checkpoints and _find_checkpoints(options.checkpoints),
            follow=options.follow,
            like=options.like,
            stores={} if options.like is None else {_name_of(options.like): read_header(options.like)},
            given=frozenset(given),
        )

    @classmethod
    def from_store(cls, store: Store, moved: Mapping[str, Any]) -> "GradientSpec":
        """That of the store's own rows. `moved` holds the options that say where things are now."""
        header = read_header(store)
        given = with_adapter_apart({**moved, "like": store})
        values = (
            inherited_options(header, given) | flatten(objective_of(header)) | given | {"transform": header.transform}
        )
        if header.fixed.get("--follow"):
            values.setdefault("follow", header.settings["follow"])
        elif "follow" in given:
            raise GradattrError(f"{store.path} was not collected with --follow. Drop it.")
        # A state that has moved with its checkpoint is found there, and that of a linear transform is in the store.
        state = header.settings.get("optimizer_state")
        if state and os.path.exists(state) and header.transform not in LINEAR_TRANSFORMS and "checkpoints" not in given:
            values.setdefault("optimizer_state", state)
        spec = cls.from_options(parse(CollectOptions, values), given)
        return replace(spec, uses_recorded_rows=bool(header.settings.get("recorded_rows")))

    @property
    def like_header(self) -> Header | None:
        return None if self.like is None else self.stores[self.like_name]

    @property
    def like_name(self) -> str:
        return _name_of(self.like)

    def for_targets(self, objective: ObjectiveOptions | None = None) -> "GradientSpec":
        gradient = replace(self.gradient, **_of_targets(self.gradient.transform, self.gradient.store_dtype))
        return replace(
            self,
            gradient=gradient,
            objective=objective or ObjectiveOptions(),
            follow=None,
            followed=None,
            uses_recorded_rows=False,
        )

    def require_like(self, header: Header) -> None:
        """What was loaded, and gave this header, must be what `like` was made with, wherever it now lies."""
        if (like := self.like_header) is None:
            return
        name = self.like_name
        try:
            require_comparable(like, header, name, "this run")
        except NotComparable as error:
            places = "--checkpoints" if self.checkpoints else "--adapter"
            remedy = f"Point --model, --tokenizer and {places} at what {name} was made with."
            if overridden := self._overridden(like):
                remedy = f"Leave out {' and '.join(overridden)}: --like takes the right settings from {name}."
            raise GradattrError(f"{error.differences}\n{remedy}") from None
        if like.tokenizer and header.tokenizer and like.tokenizer["fingerprint"] != header.tokenizer["fingerprint"]:
            if "tokenizer" not in self.given:
                raise GradattrError(
                    f"{name} was made with another tokenizer or chat template. Name it with --tokenizer."
                )
            note(f"The tokenizer differs from the one that {name} was made with.")
        if like.fixed.get("loss_fn") and not header.fixed["loss_fn"]:
            note(f"{name} was made with a loss_fn, and these rows use the usual loss.")

    def _overridden(self, like: Header) -> list[str]:
        """The flags, given beside --like, that change what a row's vector is."""
        own = flatten(self.gradient) | flatten(self.lora) | flatten(self.loading)
        return [
            flag(key)
            for key in (*_VECTOR_KEYS, "quantize", "rope_scaling", "revision")
            if key in self.given - {"store_dtype"} and json.dumps(own[key]) != json.dumps(like.settings.get(key))
        ]


def with_adapter_apart(given: Mapping[str, Any]) -> dict[str, Any]:
    """Beside --like, a --model that is only an adapter goes on the recorded base."""
    values, model = dict(given), given.get("model")
    alone = isinstance(model, str) and is_adapter(Path(model)) and not Path(model, "config.json").is_file()
    if alone and "adapter" not in given:
        values["adapter"] = values.pop("model")
    return values


def inherited_options(like: Header, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of targets for a store with this header."""
    keys = [*_VECTOR_KEYS, *(_LOADING_KEYS if isinstance(given.get("model", ""), str) else ["tokenizer"])]
    if len(like.checkpoints) > 1 or not given.keys() & {"model", "adapter"}:
        keys.append("checkpoints")
    inherited = {key: like.settings.get(key) for key in keys} | like.data.get("token_options", {})
    if len(like.checkpoints) == 1 and len(inherited.get("checkpoints") or ()) > 1:
        inherited["checkpoints"] = [like.checkpoints[0].name]  # one checkpoint of a series, named directly
    for key in ("model", "adapter"):
        # A tokenizer that lay with the model has moved with it.
        if isinstance(given.get(key), str) and inherited["tokenizer"] and inherited["tokenizer"] == inherited[key]:
            inherited["tokenizer"] = given[key]
    return inherited | _of_targets(like.transform, inherited["store_dtype"])


def objective_of(header: Header) -> ObjectiveOptions:
    return parse_subset(ObjectiveOptions, header.settings)


def objective_identity(header: Header) -> dict[str, Any]:
    keys = map(flag, flatten(ObjectiveOptions()))
    return {key: header.fixed[key] for key in keys if key in header.fixed}


def is_adapter(folder: Path) -> bool:
    """Also true for a Trainer's checkpoint that keeps its adapter in a subfolder of the adapter's name."""
    if (folder / "adapter_config.json").is_file():
        return True
    is_checkpoint = (folder / "training_args.bin").is_file() and not (folder / "config.json").is_file()
    return is_checkpoint and any(folder.glob("*/adapter_config.json"))


def _name_of(store: Any) -> str:
    return str(getattr(store, "path", store))


def _of_targets(transform: str, store_dtype: str | None) -> dict[str, Any]:
    """The gradient options of targets, where they are not those of the training rows."""
    return {
        "transform": target_transform(transform),
        "store_dtype": None if store_dtype in LOW_BIT_FORMATS else store_dtype,
    }


def _find_checkpoints(names: tuple[str, ...]) -> tuple[str, ...]:
    """Each name is a checkpoint, or a run whose checkpoint-N folders are taken from the earliest on."""
    from gradattr.training.record.training_run import numbered_checkpoints  # it imports torch

    found = []
    for folder in map(Path, names):
        if not folder.is_dir():
            raise GradattrError(f"The checkpoint or run {folder} is not a folder. Give its place with --checkpoints.")
        for path in numbered_checkpoints(folder).values() or [folder]:
            if not (path / "config.json").is_file() and not is_adapter(path):
                raise GradattrError(f"{path} holds no model or adapter, and no checkpoint-N folders.")
            found.append(path.resolve())
    if len(set(found)) < len(found):
        raise GradattrError("--checkpoints names a checkpoint twice.")
    if len(set(map(is_adapter, found))) > 1:
        raise GradattrError("--checkpoints mixes adapters and whole models.")
    return tuple(map(str, found))


def _require_consistent(options: CollectOptions, given: Mapping[str, Any]) -> None:
    if (
        options.loading.model is None
        and options.loading.adapter is None
        and not (options.checkpoints or options.follow)
    ):
        raise GradattrError("--model is missing: give the hub name or folder of the model.")
    refuse_unused(GRADIENT_RULES, given, flatten(options))
    if options.checkpoints is not None:
        for key in sorted(given.keys() & {"adapter", "optimizer_state"}):
            raise GradattrError(f"{flag(key)} cannot be used with --checkpoints: each checkpoint has its own.")
        if not isinstance(options.loading.model, (str, type(None))):
            raise GradattrError("--checkpoints loads each checkpoint itself, so it cannot take a live model.")
    transform = options.gradient.transform
    if options.follow is not None:
        _require_followable(options, given)
    if transform == "ekfac" and options.checkpoints is not None:
        raise GradattrError(
            f"--transform {transform} is fitted at one set of weights, so it cannot be used with --checkpoints. "
            "Use --transform kfac, or name the last checkpoint with --model or --adapter."
        )
    if options.loss_fn is not None and (not callable(options.loss_fn) or options.gradient.features != "gradient"):
        raise GradattrError("loss_fn must be a function (model, batch), and works only with gradient features.")
    for prefix, own, rows in (
        ("", options.differentiated, options.rows),
        ("target_", options.target_differentiated, options.target_rows),
    ):
        own.require_consistent(prefix)
        key, is_plain = "objective" if own.objective != "loss" else "weight_column", own.objective == "loss"
        if (rows.weight_column or not is_plain) and (options.loss_fn or options.gradient.features != "gradient"):
            raise GradattrError(f"{flag(prefix + key)} cannot be used with a loss_fn, or with hidden states.")


def _require_followable(options: CollectOptions, given: Mapping[str, Any]) -> None:
    for key in sorted(given.keys() & {"checkpoints", "optimizer_state"}):
        raise GradattrError(f"{flag(key)} cannot be used with --follow, which takes weights and scales from the run.")
    if options.gradient.transform not in ("none", "adam-scale", "auto") or options.gradient.features != "gradient":
        raise GradattrError(
            "--follow works on gradients, with Adam's scale, or without it under --transform none. "
            "Leave out --transform and --features."
        )
    if options.like is None and not isinstance(options.loading.model, (str, type(None))):
        raise GradattrError("--follow loads the run's weights itself, so it cannot take a live model.")

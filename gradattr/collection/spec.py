"""Defines `GradientSpec`, which says which gradient a row's vector holds: the model, tokens, loss and transform.

Every command that computes gradients builds a spec, from its options or from an existing store. This module does not
import torch, so that mistakes in the options are reported at once.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradattr.collection.follow.pieces import FollowedRows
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
from gradattr.config.rules import GRADIENT_RULES, check_options_apply
from gradattr.errors import GradattrError
from gradattr.store.compare import NotComparable, check_comparable
from gradattr.store.header import Header
from gradattr.store.reader import Store, read_header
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
    aliases: dict[str, Any] = field(default_factory=dict)  # the fingerprints that older stores have for these weights


@dataclass(frozen=True, kw_only=True)
class GradientSpec:
    """All that determines a row's vector. A store's header records this, with fingerprints in place of the model."""

    loading: ModelOptions
    lora: LoraOptions
    tokens: TokenOptions
    gradient: GradientOptions
    objective: ObjectiveOptions = field(default_factory=ObjectiveOptions)
    loss_fn: Any
    optimizer_state: Any
    checkpoints: tuple[str, ...] | None
    learning_rate: float | None = None  # of the one checkpoint that `loading` names
    follow: str | None = None  # the run to follow, or the last of its checkpoints to use
    record: "RunRecord | None" = None  # the run's version 2 record, which the loaded model is checked against
    followed: FollowedRows | None = None  # set once the training rows have been matched with the run
    uses_recorded_rows: bool = False  # without `follow`, whether the rows still take their tokens from the record
    auto: str | None = None  # why --transform auto chose as it did
    fit: Mapping[str, np.ndarray] | None = field(default=None, compare=False)  # a preconditioner shared by checkpoints
    like: Any  # the store, or its path, that the rows must be comparable with
    # The headers of the stores that are being resumed, and then that of `like`, by name.
    stores: Mapping[str, Header]
    given: frozenset[str]  # the options that the user or their recipe set
    cache: FingerprintCache = field(default_factory=FingerprintCache, compare=False)

    @classmethod
    def from_options(cls, options: CollectOptions, given: Mapping[str, Any]) -> "GradientSpec":
        """Check the options and build their spec. `given` has the options that the user set explicitly."""
        _check_options(options, given)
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
            stores={} if options.like is None else {_store_name(options.like): read_header(options.like)},
            given=frozenset(given),
        )

    @classmethod
    def from_store(cls, store: Store, moved: Mapping[str, Any]) -> "GradientSpec":
        """Rebuild the spec of a store's rows. `moved` has options that override paths recorded in the store."""
        header = read_header(store)
        user_options = model_as_adapter({**moved, "like": store})
        values = (
            inherited_options(header, user_options)
            | flatten(objective_of(header))
            | user_options
            | {"transform": header.transform}
        )
        if header.fixed.get("--follow"):
            values.setdefault("follow", header.settings["follow"])
        elif "follow" in user_options:
            raise GradattrError(f"{store.path} was not collected with --follow. Drop it.")
        # Optimizer state that moved with its checkpoint is found there later. A linear transform's is in the store.
        state = header.settings.get("optimizer_state")
        if (
            state
            and os.path.exists(state)
            and header.transform not in LINEAR_TRANSFORMS
            and "checkpoints" not in user_options
        ):
            values.setdefault("optimizer_state", state)
        spec = cls.from_options(parse(CollectOptions, values), user_options)
        return replace(spec, uses_recorded_rows=bool(header.settings.get("recorded_rows")))

    @property
    def like_header(self) -> Header | None:
        return None if self.like is None else self.stores[self.like_name]

    @property
    def like_name(self) -> str:
        return _store_name(self.like)

    def for_targets(self, objective: ObjectiveOptions | None = None) -> "GradientSpec":
        """Return the spec of the targets that go with these training rows. Targets never follow a run."""
        gradient = replace(self.gradient, **_target_options(self.gradient.transform, self.gradient.store_dtype))
        return replace(
            self,
            gradient=gradient,
            objective=objective or ObjectiveOptions(),
            follow=None,
            followed=None,
            uses_recorded_rows=False,
        )

    def check_like(self, header: Header) -> None:
        """Raise an error unless rows with this header can be compared with the --like store, if there is one."""
        if (like := self.like_header) is None:
            return
        name = self.like_name
        try:
            check_comparable(like, header, name, "this run")
        except NotComparable as error:
            weights_flag = "--checkpoints" if self.checkpoints else "--adapter"
            remedy = f"Point --model, --tokenizer and {weights_flag} at what {name} was made with."
            if overridden := self._overridden_flags(like):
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

    def _overridden_flags(self, like: Header) -> list[str]:
        """List the flags that the user gave with --like and that make the vectors differ from that store's."""
        current = flatten(self.gradient) | flatten(self.lora) | flatten(self.loading)
        return [
            flag(key)
            for key in (*_VECTOR_KEYS, "quantize", "rope_scaling", "revision")
            if key in self.given - {"store_dtype"} and json.dumps(current[key]) != json.dumps(like.settings.get(key))
        ]


def model_as_adapter(user_options: Mapping[str, Any]) -> dict[str, Any]:
    """With --like, treat a --model that holds only an adapter as --adapter, on the store's base model."""
    values, model = dict(user_options), user_options.get("model")
    is_only_adapter = isinstance(model, str) and is_adapter(Path(model)) and not Path(model, "config.json").is_file()
    if is_only_adapter and "adapter" not in user_options:
        values["adapter"] = values.pop("model")
    return values


def inherited_options(like: Header, user_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that targets take from the header of the --like store."""
    keys = [*_VECTOR_KEYS, *(_LOADING_KEYS if isinstance(user_options.get("model", ""), str) else ["tokenizer"])]
    if len(like.checkpoints) > 1 or not user_options.keys() & {"model", "adapter"}:
        keys.append("checkpoints")
    inherited = {key: like.settings.get(key) for key in keys} | like.data.get("token_options", {})
    if len(like.checkpoints) == 1 and len(inherited.get("checkpoints") or ()) > 1:
        inherited["checkpoints"] = [like.checkpoints[0].name]  # one checkpoint of a series, named directly
    for key in ("model", "adapter"):
        # A tokenizer that was in the model's folder has moved with it.
        if (
            isinstance(user_options.get(key), str)
            and inherited["tokenizer"]
            and inherited["tokenizer"] == inherited[key]
        ):
            inherited["tokenizer"] = user_options[key]
    return inherited | _target_options(like.transform, inherited["store_dtype"])


def objective_of(header: Header) -> ObjectiveOptions:
    """Return the objective that a store was collected with."""
    return parse_subset(ObjectiveOptions, header.settings)


def objective_identity(header: Header) -> dict[str, Any]:
    """Return the entries of a header that identify its objective. The default loss has none."""
    keys = map(flag, flatten(ObjectiveOptions()))
    return {key: header.fixed[key] for key in keys if key in header.fixed}


def is_adapter(folder: Path) -> bool:
    """Tell whether a folder holds a PEFT adapter, possibly in a subfolder of a Trainer's checkpoint."""
    if (folder / "adapter_config.json").is_file():
        return True
    is_checkpoint = (folder / "training_args.bin").is_file() and not (folder / "config.json").is_file()
    return is_checkpoint and any(folder.glob("*/adapter_config.json"))


def with_checkpoint(loading: ModelOptions, folder: Path) -> ModelOptions:
    """Return the options that load this checkpoint folder, as an adapter or as a whole model."""
    if is_adapter(folder):
        return replace(loading, adapter=str(folder))
    # A Trainer saves a tokenizer only if it was given one, so --model may supply it.
    return replace(loading, model=str(folder), tokenizer=loading.tokenizer or loading.model)


def _store_name(store: Any) -> str:
    return str(getattr(store, "path", store))


def _target_options(transform: str, store_dtype: str | None) -> dict[str, Any]:
    """Return the gradient options in which targets differ from training rows."""
    return {
        "transform": target_transform(transform),
        "store_dtype": None if store_dtype in LOW_BIT_FORMATS else store_dtype,
    }


def _find_checkpoints(names: tuple[str, ...]) -> tuple[str, ...]:
    """Expand --checkpoints into folders. A run's folder stands for all its checkpoint-N folders, in order."""
    from gradattr.training.record.training_run import numbered_checkpoints  # it imports torch

    checkpoints = []
    for folder in map(Path, names):
        if not folder.is_dir():
            raise GradattrError(f"The checkpoint or run {folder} is not a folder. Give its path with --checkpoints.")
        for path in numbered_checkpoints(folder).values() or [folder]:
            if not (path / "config.json").is_file() and not is_adapter(path):
                raise GradattrError(f"{path} holds no model or adapter, and no checkpoint-N folders.")
            checkpoints.append(path.resolve())
    if len(set(checkpoints)) < len(checkpoints):
        raise GradattrError("--checkpoints names a checkpoint twice.")
    if len(set(map(is_adapter, checkpoints))) > 1:
        raise GradattrError("--checkpoints mixes adapters and whole models.")
    return tuple(map(str, checkpoints))


def _check_options(options: CollectOptions, user_options: Mapping[str, Any]) -> None:
    has_model = options.loading.model is not None or options.loading.adapter is not None
    if not (has_model or options.checkpoints or options.follow):
        raise GradattrError("--model is missing: give the hub name or folder of the model.")
    check_options_apply(GRADIENT_RULES, user_options, flatten(options))
    if options.checkpoints is not None:
        for key in sorted(user_options.keys() & {"adapter", "optimizer_state"}):
            raise GradattrError(f"{flag(key)} cannot be used with --checkpoints: each checkpoint has its own.")
        if not isinstance(options.loading.model, (str, type(None))):
            raise GradattrError("--checkpoints loads each checkpoint itself, so it cannot take a live model.")
    transform = options.gradient.transform
    if options.follow is not None:
        _check_follow_options(options, user_options)
    if transform == "ekfac" and options.checkpoints is not None:
        raise GradattrError(
            f"--transform {transform} is fitted at one set of weights, so it cannot be used with --checkpoints. "
            "Use --transform kfac, or name the last checkpoint with --model or --adapter."
        )
    if options.loss_fn is not None and (not callable(options.loss_fn) or options.gradient.features != "gradient"):
        raise GradattrError("loss_fn must be a function (model, batch), and works only with gradient features.")
    for prefix, objective, rows in (
        ("", options.differentiated, options.rows),
        ("target_", options.target_differentiated, options.target_rows),
    ):
        objective.check_objective_options(prefix)
        if options.loss_fn or options.gradient.features != "gradient":
            conflicts = {"objective": objective.objective != "loss", "weight_column": rows.weight_column}
            for key, is_used in conflicts.items():
                if is_used:
                    raise GradattrError(f"{flag(prefix + key)} cannot be used with a loss_fn, or with hidden states.")


def _check_follow_options(options: CollectOptions, user_options: Mapping[str, Any]) -> None:
    for key in sorted(user_options.keys() & {"checkpoints", "optimizer_state"}):
        raise GradattrError(f"{flag(key)} cannot be used with --follow, which takes weights and scales from the run.")
    if options.gradient.transform not in ("none", "adam-scale", "auto") or options.gradient.features != "gradient":
        raise GradattrError(
            "--follow works on gradients, with Adam's scale, or without it under --transform none. "
            "Leave out --transform and --features."
        )
    if options.like is None and not isinstance(options.loading.model, (str, type(None))):
        raise GradattrError("--follow loads the run's weights itself, so it cannot take a live model.")

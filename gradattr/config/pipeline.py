"""The options of run, and how they and a recipe's sections become the options of each step."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gradattr.config.collect import CollectOptions, WorkOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, flatten, group, keys, option, option_of, parse, validate_options
from gradattr.config.model import ModelOptions
from gradattr.config.recipes import find_recipe, read_recipe
from gradattr.config.rules import COMMAND_RULES, refuse_unused
from gradattr.config.score import ExactOptions, ScoreOptions, SelectOptions
from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Warm up, collect at each checkpoint, score and select, as one command. Run it again to resume.

    RECIPE is a YAML file, or the name of a shipped one: run/turns, run/quick or run/less. Its sections train, collect,
    score and select hold the options of those verbs. The options below may stand at its top, and flags override them.
    """

    data: Any = option(None, "The rows to choose from, in any form that collect takes.")
    target: Any = option(None, "Rows that show the task.")
    out: str | None = option(None, "Folder for everything. Another --target reuses its warm-up and its store.")
    name: str | None = option(None, "The results go to OUT/for-NAME (default: the name of the target's file).")
    parallel: Literal["ddp", "fsdp", "zero"] | None = option_of(WorkOptions, "parallel")
    loading: ModelOptions = group(ModelOptions, "Model")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of --target, which inherits none", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target, where they differ", prefix="target_", inherits="tokens"
    )

    def __post_init__(self) -> None:
        needed = {"model": self.loading.model or self.loading.adapter, "data": self.data}
        needed |= {"target": self.target, "out": self.out}
        if missing := [flag(key) for key, value in needed.items() if value is None]:
            raise GradattrError(f"run needs {', '.join(missing)}.")
        if self.name and ("/" in self.name or not self.name.isprintable()):
            raise GradattrError(f"--name must be a plain name for a folder, not {self.name!r}.")


_KINDS: dict[str, type] = {
    "train": TrainOptions,
    "collect": CollectOptions,
    "score": ScoreOptions,
    "select": SelectOptions,
}
# How a step does its work is its own matter. The other shared options must agree between steps.
_MAY_DIFFER = {"parallel", "dtype", "activation_checkpointing", "attention"}
_SET_BY_RUN = {"config", "overwrite", "dry_run", "part", "like", "loss_fn", "checkpoints", "optimizer_state"}
_SET_BY_RUN |= {"target_out", "target_data", "out", "follow"}
# All else that --exact needs is in the stores' records.
_FOR_EXACT = {"parallel", "device", "activation_checkpointing", "attention", "trust_remote_code", "data"}


@dataclass(frozen=True)
class Steps:
    options: RunOptions
    values: dict[str, dict[str, Any]]  # for each verb, its keywords


def read_steps(recipe: Any, flags: Mapping[str, Any]) -> Steps:
    if not isinstance(recipe, (str, os.PathLike)):
        raise GradattrError(f"The recipe must be a file or a name such as run/turns, not {type(recipe).__name__}.")
    path, flags = find_recipe(os.fspath(recipe)), validate_options(RunOptions, flags)
    with _within(str(path)):
        top = read_recipe(path, sections=_KINDS)
        sections = {name: _section(name, top.pop(name, {})) for name in _KINDS}
        top = _shared(top)
    options = parse(RunOptions, top | flags)
    shared = {key: value for key, value in (top | flags).items() if key not in ("out", "name")}
    out = Path(str(options.out)).expanduser()
    if out.exists() and not out.is_dir():
        raise GradattrError(f"{out} is a file. --out must name a folder.")
    results = out / f"for-{options.name or _name_of(options.target)}"

    def given(name: str, wanted: set[str]) -> dict[str, Any]:
        return {key: shared[key] for key in wanted & shared.keys() if key in flags or key not in sections[name]}

    own: dict[str, dict[str, Any]] = {
        "train": given("train", _keys(TrainOptions)) | {"out": out / "warmup"},
        # Each checkpoint names its own base.
        "collect": given("collect", _keys(CollectOptions) - {"model", "revision", "adapter"})
        | {"checkpoints": [out / "warmup"], "out": out / "store", "target_out": results / "target"},
        "score": {"out": results / "scores.npy"},
        "select": {"data": options.data, "out": results / sections["select"].get("out", "selected.jsonl")},
    }
    if sections["score"].get("exact"):
        own["score"] |= given("score", _FOR_EXACT) | {"target_data": options.target}
    for name in ("score", "select"):
        if "group_by" in sections[name]:
            own[name]["target_data"] = options.target
    values = {name: sections[name] | own[name] for name in _KINDS}
    parsed: list[Any] = []
    for name, kind in _KINDS.items():
        with _within(f"{path}: {name}"):
            parsed.append(parse(kind, values[name]))
            refuse_unused(COMMAND_RULES.get(kind, []), values[name], flatten(parsed[-1]))
    with _within(str(path)):
        _require_fitting(*parsed[1:], given_to_score=sections["score"])
    return Steps(options, values)


def _shared(values: dict[str, Any]) -> dict[str, Any]:
    for key in sorted(values.keys() - _keys(RunOptions)):
        if homes := [name for name, kind in _KINDS.items() if key in _keys(kind) - _SET_BY_RUN]:
            raise GradattrError(f"{key} belongs in a section: {' or '.join(homes)}.")
    if "trust_remote_code" in values:
        raise GradattrError("a recipe cannot consent to remote code. Pass --trust-remote-code yourself.")
    return validate_options(RunOptions, values)


def _section(name: str, values: dict[str, Any]) -> dict[str, Any]:
    with _within(name):
        values = validate_options(_KINDS[name], values)
        for key in values:
            if key in _SET_BY_RUN and (name, key) != ("select", "out"):
                raise GradattrError(f"{key} is decided by gradattr run. Remove it.")
            if key in _keys(RunOptions) - _MAY_DIFFER - _SET_BY_RUN:
                raise GradattrError(f"{key} concerns every step. Give it as {flag(key)}, or at the recipe's top.")
        return values


def _require_fitting(
    collect: CollectOptions,
    score: ScoreOptions,
    select: SelectOptions,
    *,
    given_to_score: Mapping[str, Any],
) -> None:
    """What a later step would refuse only once the earlier ones had run."""
    for key in sorted(given_to_score.keys() & _keys(ExactOptions)):
        if key not in _MAY_DIFFER | {"target_memory", "exact_rows", "batch_tokens", "plain_autograd"}:
            raise GradattrError(f"score takes {key} from the store. Set it under collect.")
    if score.exact and not score.top_k:
        raise GradattrError("score's exact needs a top_k above 0.")
    if not score.has_targets:
        raise GradattrError(f"{score.metric} takes no target. Run gradattr score on the store yourself.")
    if score.metric == "bm25":
        raise GradattrError("bm25 needs no warm-up and no store. Run gradattr score on the data files yourself.")
    if score.weights and len(score.weights) > 1:
        raise GradattrError("there is one target set, so score's weights takes one number.")
    if score.proj_dim and score.proj_dim not in collect.gradient.proj_dim:
        raise GradattrError(f"score's proj_dim, {score.proj_dim}, is not among those of collect.")
    if select.quota and score.aggregate:
        raise GradattrError("select's quota needs each target's scores. Remove score's aggregate.")
    if not (score.aggregate or select.quota or select.random):
        raise GradattrError("select needs one score for each row. Give score an aggregate, or select quota: true.")


def _keys(kind: type) -> set[str]:
    return set(keys(kind))


def _name_of(target: Any) -> str:
    if not isinstance(target, (str, os.PathLike)):
        return "target"
    stem = Path(re.sub(r"\.(gz|bz2|xz)$", "", os.fspath(target))).stem
    return re.sub(r"[^\w.-]+", "-", stem).strip("-") or "target"


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except GradattrError as error:
        raise GradattrError(f"{place}: {error}") from None

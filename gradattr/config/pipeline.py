"""The options of `gradattr run`, and how they combine with a recipe to give the options of each of its steps."""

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
from gradattr.config.rules import COMMAND_RULES, check_options_apply
from gradattr.config.score import ExactOptions, ScoreOptions, SelectOptions
from gradattr.config.train import TrainOptions
from gradattr.errors import GradattrError


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Warm up, collect at each checkpoint, score and select, as one command. Run it again to resume.

    RECIPE is a YAML file, or the name of a shipped one: run/turns, run/quick or run/less. Its sections train, collect,
    score and select hold the options of those commands. The options below can be set at its top level, and flags
    override them.
    """

    data: Any = option(None, "The rows to choose from, in any format that collect accepts.")
    target: Any = option(None, "Examples of the task that you are choosing data for.")
    out: str | None = option(
        None, "The folder for all results. A later run with another --target reuses its warm-up and its store."
    )
    name: str | None = option(
        None,
        "The name of this selection, whose results go to OUT/for-NAME. The default is the name of the target's file.",
    )
    parallel: Literal["ddp", "fsdp", "zero"] | None = option_of(WorkOptions, "parallel")
    loading: ModelOptions = group(ModelOptions, "Model")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(
        RowOptions, "Rows and columns of --target, which are never inherited", prefix="target_"
    )
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target (by default, as for --data)", prefix="target_", inherits="tokens"
    )

    def __post_init__(self) -> None:
        needed = {"model": self.loading.model or self.loading.adapter, "data": self.data}
        needed |= {"target": self.target, "out": self.out}
        if missing := [flag(key) for key, value in needed.items() if value is None]:
            raise GradattrError(f"run needs {', '.join(missing)}.")
        if self.name and ("/" in self.name or not self.name.isprintable()):
            raise GradattrError(f"--name must be a plain name for a folder, not {self.name!r}.")


_STEP_OPTIONS: dict[str, type] = {
    "train": TrainOptions,
    "collect": CollectOptions,
    "score": ScoreOptions,
    "select": SelectOptions,
}
# Each step may set these for itself. The other options of RunOptions must be the same in all steps.
_MAY_DIFFER_BY_STEP = {"parallel", "dtype", "activation_checkpointing", "attention"}
_SET_BY_RUN = {"config", "overwrite", "dry_run", "part", "like", "loss_fn", "checkpoints", "optimizer_state"}
_SET_BY_RUN |= {"target_out", "target_data", "out", "follow"}
# The options that are passed on to `score --exact`. It reads all others from the stores.
_PASSED_TO_EXACT = {"parallel", "device", "activation_checkpointing", "attention", "trust_remote_code", "data"}


@dataclass(frozen=True)
class Steps:
    """A parsed recipe."""

    options: RunOptions
    values: dict[str, dict[str, Any]]  # the keywords for each command


def read_steps(recipe: Any, flags: Mapping[str, Any]) -> Steps:
    """Read a recipe, apply the flags over it, and check the options of every step before any step runs."""
    if not isinstance(recipe, (str, os.PathLike)):
        raise GradattrError(f"The recipe must be a file or a name such as run/turns, not {type(recipe).__name__}.")
    path, flags = find_recipe(os.fspath(recipe)), validate_options(RunOptions, flags)
    with _prefix_errors(str(path)):
        top_level = read_recipe(path, sections=_STEP_OPTIONS)
        sections = {name: _validate_section(name, top_level.pop(name, {})) for name in _STEP_OPTIONS}
        top_level = _validate_top_level(top_level)
    options = parse(RunOptions, top_level | flags)
    shared = {key: value for key, value in (top_level | flags).items() if key not in ("out", "name")}
    out = Path(str(options.out)).expanduser()
    if out.exists() and not out.is_dir():
        raise GradattrError(f"{out} is a file. --out must name a folder.")
    results = out / f"for-{options.name or _default_name(options.target)}"

    def shared_with(name: str, wanted: set[str]) -> dict[str, Any]:
        """Return the shared options for one step. A flag overrides its section, which overrides the top level."""
        return {key: shared[key] for key in wanted & shared.keys() if key in flags or key not in sections[name]}

    set_by_run: dict[str, dict[str, Any]] = {
        "train": shared_with("train", _key_set(TrainOptions)) | {"out": out / "warmup"},
        # The model is not passed to collect, because each checkpoint records its base model.
        "collect": shared_with("collect", _key_set(CollectOptions) - {"model", "revision", "adapter"})
        | {"checkpoints": [out / "warmup"], "out": out / "store", "target_out": results / "target"},
        "score": {"out": results / "scores.npy"},
        "select": {"data": options.data, "out": results / sections["select"].get("out", "selected.jsonl")},
    }
    if sections["score"].get("exact"):
        set_by_run["score"] |= shared_with("score", _PASSED_TO_EXACT) | {"target_data": options.target}
    for name in ("score", "select"):
        if "group_by" in sections[name]:
            set_by_run[name]["target_data"] = options.target
    values = {name: sections[name] | set_by_run[name] for name in _STEP_OPTIONS}
    parsed: list[Any] = []
    for name, options_class in _STEP_OPTIONS.items():
        with _prefix_errors(f"{path}: {name}"):
            parsed.append(parse(options_class, values[name]))
            check_options_apply(COMMAND_RULES.get(options_class, []), values[name], flatten(parsed[-1]))
    with _prefix_errors(str(path)):
        _check_steps_fit_together(*parsed[1:], score_section=sections["score"])
    return Steps(options, values)


def _validate_top_level(values: dict[str, Any]) -> dict[str, Any]:
    for key in sorted(values.keys() - _key_set(RunOptions)):
        if sections := [
            name for name, options_class in _STEP_OPTIONS.items() if key in _key_set(options_class) - _SET_BY_RUN
        ]:
            raise GradattrError(f"{key} belongs in a section: {' or '.join(sections)}.")
    if "trust_remote_code" in values:
        raise GradattrError("a recipe cannot allow remote code to run. Pass --trust-remote-code yourself.")
    return validate_options(RunOptions, values)


def _validate_section(name: str, values: dict[str, Any]) -> dict[str, Any]:
    with _prefix_errors(name):
        values = validate_options(_STEP_OPTIONS[name], values)
        for key in values:
            if key in _SET_BY_RUN and (name, key) != ("select", "out"):
                raise GradattrError(f"{key} is set by gradattr run. Remove it.")
            if key in _key_set(RunOptions) - _MAY_DIFFER_BY_STEP - _SET_BY_RUN:
                raise GradattrError(f"{key} applies to every step. Pass {flag(key)}, or move it out of the section.")
        return values


def _check_steps_fit_together(
    collect: CollectOptions,
    score: ScoreOptions,
    select: SelectOptions,
    *,
    score_section: Mapping[str, Any],
) -> None:
    """Refuse combinations now that a later step would refuse only after the earlier steps had run."""
    for key in sorted(score_section.keys() & _key_set(ExactOptions)):
        if key not in _MAY_DIFFER_BY_STEP | {"target_memory", "exact_rows", "batch_tokens", "plain_autograd"}:
            raise GradattrError(f"score takes {key} from the store. Set it under collect.")
    if score.exact and not score.top_k:
        raise GradattrError("the score section has exact: true, which needs a top_k above 0.")
    if not score.has_targets:
        raise GradattrError(f"{score.metric} takes no target. Run gradattr score on the store yourself.")
    if score.metric == "bm25":
        raise GradattrError("bm25 needs no warm-up and no store. Run gradattr score on the data files yourself.")
    if score.weights and len(score.weights) > 1:
        raise GradattrError("weights in the score section must be one number, because there is one target set.")
    if score.proj_dim and score.proj_dim not in collect.gradient.proj_dim:
        raise GradattrError(f"the score section's proj_dim, {score.proj_dim}, is not one that collect stores.")
    if select.quota and score.aggregate:
        raise GradattrError("quota in the select section needs each target's scores. Remove aggregate from score.")
    if not (score.aggregate or select.quota or select.random):
        raise GradattrError("select needs one score for each row. Set aggregate under score, or quota under select.")


def _key_set(options_class: type) -> set[str]:
    return set(keys(options_class))


def _default_name(target: Any) -> str:
    if not isinstance(target, (str, os.PathLike)):
        return "target"
    stem = Path(re.sub(r"\.(gz|bz2|xz)$", "", os.fspath(target))).stem
    return re.sub(r"[^\w.-]+", "-", stem).strip("-") or "target"


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except GradattrError as error:
        raise GradattrError(f"{location}: {error}") from None

"""`score --exact`. All that can be refused without torch is refused before it is imported."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.attribution.comparison import compare
from gradattr.attribution.groups import set_weights
from gradattr.attribution.inputs import holds_gradients, open_inputs
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.attribution.source import ScoreSource
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import CollectOptions, WorkOptions
from gradattr.config.declare import declared_options, flag, parse, parse_subset
from gradattr.config.score import DataFileOptions, ExactOptions, ScoreOptions
from gradattr.data import open_rows
from gradattr.errors import GradattrError
from gradattr.store import as_path, open_store
from gradattr.utils.console import note


def score_exactly(train: Any, targets: Sequence[Any], options: ScoreOptions, given: Mapping[str, Any]) -> Scores:
    if len({holds_gradients(item) for item in (train, *targets)}) > 1:
        other = next(item for item in (train, *targets) if not holds_gradients(item))
        cause = "One of these is data"
        if isinstance(other, (str, os.PathLike)):
            cause = f"{other} is no store" if as_path(other).exists() else f"There is no store at {other}"
        raise GradattrError(
            f"{cause}, and --exact takes stores alone, or data files alone. To score a store against new targets, "
            "collect them first: gradattr collect --like TRAIN --data TARGETS"
        )
    if options.aggregate:
        set_weights(options.weights, len(targets))
    passed_on = {item.key for item in declared_options(ExactOptions)} - {"data", "target_memory", "exact_rows"}
    values = {key: value for key, value in given.items() if key in passed_on}
    out = as_path(options.out) if options.out else None
    if holds_gradients(train):
        _refuse(given, [item.key for item in declared_options(DataFileOptions)], "comes from the stores' records")
        fixed = [prefix + key for prefix in ("", "target_") for key in ("objective", "beta", "direction_layer")]
        _refuse(given, fixed, "comes from the stores' records")
        values = {key: value for key, value in values.items() if not key.startswith("target_")}
        return _from_stores(train, targets, options, values, out)
    _refuse(given, ["data", "target_data", "proj_dim", "exact_rows"], "concerns stores, and TRAIN is data")
    spec, work = GradientSpec.from_options(parse(CollectOptions, values), values), parse_subset(WorkOptions, values)
    sets = [open_rows(train, options.recomputing.files.rows)]
    sets += [open_rows(target, options.recomputing.files.target_rows, prefix="target_") for target in targets]
    from gradattr.attribution.exact.data_files import score_files

    return _on_all_ranks(spec, options, out, partial(score_files, spec, work, sets, targets, options, out))


def _from_stores(
    train: Any, targets: Sequence[Any], options: ScoreOptions, values: dict[str, Any], out: Path | None
) -> Scores:
    inputs = open_inputs(train, targets, options.proj_dim, options.checkpoint_weights)
    first = inputs.checkpoints[0]
    for side, store in zip((inputs.train, *inputs.targets), (first.train, *first.targets), strict=True):
        if store.header is None:
            raise GradattrError(
                f"No record says how {side.name} was made, so its rows cannot be computed again. "
                "Drop --exact, or name the data files and --model."
            )
        if store.header.fixed.get("loss_fn") and inputs.projector != "none":
            raise GradattrError(f"{side.name} was made with a loss_fn, which --exact cannot repeat. Drop --exact.")
    source = compare(inputs, options)
    if inputs.projector == "none":
        note("These stores were not projected, so --exact has nothing to add.")
        return compute_scores(source, options.top_k, out, options.overwrite)
    if source.errors is None:
        raise GradattrError(
            f"--exact chooses rows by their standard errors, which are not known for {inputs.train.name}. "
            "Collect with a larger --proj-dim, or name the data files and --model."
        )
    if not options.top_k:
        raise GradattrError("--exact computes the rows at both ends of a ranking again, so --top-k must be above 0.")
    spec, work = GradientSpec.from_store(open_store(train), values), parse_subset(WorkOptions, values)

    from gradattr.attribution.exact.reranking import rerank

    return _on_all_ranks(spec, options, out, partial(rerank, spec, work, inputs, source, options, out))


def _on_all_ranks(
    spec: GradientSpec, options: ScoreOptions, out: Path | None, compute: Callable[[Any], ScoreSource]
) -> Scores:
    """Every rank gets the scores, and the first writes them."""
    from gradattr.collection.loaded_model import ranks_for

    with ranks_for(spec.loading, options.recomputing.parallel) as ranks:
        source = compute(ranks)
        with ranks.all_or_none():
            return compute_scores(source, options.top_k, out if ranks.first else None, options.overwrite)


def _refuse(given: Mapping[str, Any], keys: Sequence[str], reason: str) -> None:
    for key in keys:
        if key in given:
            raise GradattrError(f"{flag(key)} {reason}. Drop it.")

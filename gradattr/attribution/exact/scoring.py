"""The entry point of `gradattr score --exact`. It checks the arguments before importing torch, which is slow."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.attribution.from_stores.open_stores import holds_gradients, open_stores
from gradattr.attribution.from_stores.scoring import score_stores
from gradattr.attribution.score_source import ScoreSource
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import CollectOptions, WorkOptions
from gradattr.config.declare import flag, keys, parse, parse_subset
from gradattr.config.score import DataFileOptions, ExactOptions, ScoreOptions
from gradattr.data import open_rows
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.reader import open_store
from gradattr.utils.console import note


def score_exactly(train: Any, targets: Sequence[Any], options: ScoreOptions, explicit: Mapping[str, Any]) -> Scores:
    """Score data files exactly, or rerank stores. `explicit` holds only the options that the user gave."""
    data = [item for item in (train, *targets) if not holds_gradients(item)]
    if 0 < len(data) <= len(targets):
        name = data[0] if isinstance(data[0], (str, os.PathLike)) else "One of the inputs"
        raise GradattrError(
            f"{name} is not a store, and --exact needs either only stores or only data files. To score a store against "
            "new targets, collect them first: gradattr collect --like TRAIN --data TARGETS"
        )
    passed_on = set(keys(ExactOptions)) - {"data", "target_memory", "exact_rows"}
    collect_options = {key: value for key, value in explicit.items() if key in passed_on}
    out = as_path(options.out) if options.out else None

    if holds_gradients(train):
        _refuse_options(explicit, ["token_scores"], "is for data files, with --model, but TRAIN is a store")
        recorded = list(keys(DataFileOptions))
        for key in ("objective", "beta", "direction_layer"):
            recorded += [key, f"target_{key}"]
        _refuse_options(explicit, recorded, "comes from the stores' records")
        collect_options = {key: value for key, value in collect_options.items() if not key.startswith("target_")}
        return _rerank_stores(train, targets, options, collect_options, out)

    _refuse_options(explicit, ["data", "target_data", "proj_dim", "exact_rows"], "is for stores, but TRAIN is data")
    spec = GradientSpec.from_options(parse(CollectOptions, collect_options), collect_options)
    work = parse_subset(WorkOptions, collect_options)
    files = options.recomputing.files
    train_rows = open_rows(train, files.rows)
    target_rows = [open_rows(target, files.target_rows, prefix="target_") for target in targets]

    from gradattr.attribution.exact.data_files import score_data_files

    compute = partial(score_data_files, spec, work, train_rows, target_rows, targets, options, out)
    return _run_on_all_ranks(spec, options, out, compute)


def _rerank_stores(
    train: Any, targets: Sequence[Any], options: ScoreOptions, collect_options: dict[str, Any], out: Path | None
) -> Scores:
    """Score stores as usual, and then replace the scores at both ends of each ranking with exact ones."""
    inputs = open_stores(train, targets, options.proj_dim, options.checkpoint_weights)
    first = inputs.checkpoints[0]
    for row_set, store in zip((inputs.train, *inputs.targets), (first.train, *first.targets), strict=True):
        if store.header is None:
            raise GradattrError(
                f"No record says how {row_set.name} was made, so its rows cannot be computed again. "
                "Remove --exact, or name the data files and --model."
            )
        if store.header.fixed.get("loss_fn") and inputs.projector != "none":
            raise GradattrError(f"{row_set.name} was made with a loss_fn, which --exact cannot repeat. Remove --exact.")
    source = score_stores(inputs, options)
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
    spec, work = GradientSpec.from_store(open_store(train), collect_options), parse_subset(WorkOptions, collect_options)

    from gradattr.attribution.exact.reranking import rerank

    return _run_on_all_ranks(spec, options, out, partial(rerank, spec, work, inputs, source, options, out))


def _run_on_all_ranks(
    spec: GradientSpec, options: ScoreOptions, out: Path | None, compute: Callable[[Any], ScoreSource]
) -> Scores:
    """Call `compute` with the ranks of this job. Every rank returns the scores, and only the first writes them."""
    from gradattr.collection.loaded_model import open_ranks

    with open_ranks(spec.loading, options.recomputing.parallel) as ranks:
        source = compute(ranks)
        with ranks.share_errors():
            return compute_scores(source, options.top_k, out if ranks.first else None, options.overwrite)


def _refuse_options(explicit: Mapping[str, Any], refused: Sequence[str], reason: str) -> None:
    for key in refused:
        if key in explicit:
            raise GradattrError(f"{flag(key)} {reason}. Remove it.")

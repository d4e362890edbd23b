"""Opens the scores that are being evaluated, and picks rows by them. Each set of scores is called a method."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from gradattr.attribution.picking.round_robin import pick_round_robin, rows_in_fraction
from gradattr.attribution.scores import Scores, open_scores
from gradattr.attribution.token_masks import MASKED_SUFFIXES
from gradattr.attribution.token_scores import is_token_file
from gradattr.config.train import EvaluateOptions
from gradattr.data.formats.readers import suffix_of
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.serialization import array_digest
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count

BASELINES = ("bm25", "hidden", "random", "untrained", "all rows")


def open_methods(scores: Any) -> dict[str, Scores]:
    """Open --scores, and return each method's scores under its name."""
    return {name: open_scores(item) for name, item in name_methods(scores).items()}


def is_masked_data(item: Any) -> bool:
    """Return whether an item of --scores is a data file, which says by its labels which tokens to mask."""
    if not isinstance(item, (str, os.PathLike)) or is_token_file(item):
        return False
    return as_path(item).is_file() and suffix_of(as_path(item)) in MASKED_SUFFIXES


def name_methods(scores: Any) -> dict[str, Any]:
    """Split --scores into its files or arrays, and return each under the name of its method."""
    if scores is None:
        return {}
    if isinstance(scores, Mapping):
        named = [(str(name), item) for name, item in scores.items()]
        for name, _ in named:
            if name in BASELINES:
                raise GradattrError(f"{name} is the name of a baseline. Give these scores another name.")
    else:
        if isinstance(scores, str) and not os.path.exists(scores):
            scores = [part.strip() for part in scores.split(",")]
        items = scores if isinstance(scores, (list, tuple)) else [scores]
        named = [
            (os.fspath(item) if isinstance(item, (str, os.PathLike)) else f"scores {number}", item)
            for number, item in enumerate(items, 1)
        ]
    return dict(named)


def validate_scores(
    name: str,
    scores: Scores,
    records: Mapping[str, Any],
    *,
    aggregated: bool,
    any_targets: bool = False,
    extra_rows: int = 0,
) -> np.ndarray:
    """Check that the scores belong to the rows and targets in `records`, and return them as [rows, targets].

    `aggregated` also allows the shape [rows, 1], and `any_targets` allows scores for other targets. A row or target
    with no gradient scores 0. Scores along a run may end with `extra_rows` recorded sequences that are not in the data.
    """
    rows, targets = records["data"]["rows"], records["target"]["rows"]
    source, values = scores.source, scores.matrix()
    columns = values.shape[1]
    targets = columns if any_targets else targets
    if len(values) not in (rows, rows + extra_rows) or not (columns == targets or (aggregated and columns == 1)):
        hint = " Score without --aggregate." if len(values) == rows and columns == 1 else ""
        raise GradattrError(
            f"{name} has shape {list(values.shape)}, and the retraining has {format_count(rows, 'row')} and "
            f"{format_count(targets, 'target')}.{hint}"
        )
    _check_same_rows(name, source.train, records["data"], "--data")
    usable = scores.usable[:, None]
    if columns == targets and source.per_target and not any_targets:
        if len(source.targets) > 1:
            raise GradattrError(
                f"{name} has scores for several TARGETs. Collect all of --target in one store, and score that."
            )
        _check_same_rows(name, source.targets[0], records["target"], "--target")
        usable = usable & source.usable_targets
    values = np.where(usable, values, np.float32(0))
    if not np.isfinite(values).all():
        raise GradattrError(f"{name} contains NaN or infinity. Give every row a score.")
    return values


def reported_targets(options: EvaluateOptions, usable: np.ndarray) -> np.ndarray:
    """Return a mask of the targets that are in --report-on and have a loss."""
    first, last = options.reported() or (1, len(usable))
    if last > len(usable):
        raise GradattrError(f"--report-on {options.report_on} goes past the last target, which is {len(usable)}.")
    reported = np.zeros(len(usable), bool)
    reported[first - 1 : last] = usable[first - 1 : last]
    if not reported.any():
        raise GradattrError(f"No token carries a loss in targets {first} to {last}. Check --target and --loss-on.")
    return reported


def _check_same_rows(name: str, row_set: RowSet, record: Mapping[str, Any], flag: str) -> None:
    """Compare the rows' content and not their tokens, because a method may truncate or format rows as it likes."""
    if row_set.data and row_set.data.get("fingerprint") != record["fingerprint"]:
        raise GradattrError(
            f"{name} was made from different rows than the {flag} of this retraining, or from another order of them. "
            "If they are the same rows in other columns, give the scores as a bare array."
        )


def best_rows(
    name: str, values: np.ndarray, target_mask: np.ndarray, rows: np.ndarray, count: int, *, quota: bool = False
) -> np.ndarray:
    """Return the `count` best of `rows`, sorted by row number.

    The scores are averaged over the targets in `target_mask`. With `quota`, those targets take turns to pick instead.
    """
    if len(rows) < count:
        raise GradattrError(f"{name} scores only {format_count(len(rows), 'row')}, but {count:,} are needed.")
    values = values if values.shape[1] == 1 else values[:, target_mask]
    if quota:
        picks = pick_round_robin(
            lambda: iter([values[rows]]), values.shape[1], np.ones(len(rows), bool), count, 1, None
        )
        return np.sort(rows[[pick.row for pick in islice(picks, count)]])
    scores = values.mean(axis=1, dtype=np.float64)
    return np.sort(rows[np.argsort(-scores[rows], kind="stable")[:count]])


def run_name(rows: np.ndarray, repeat: int) -> str:
    """Name a model by its training rows, so that methods that select the same rows share one training."""
    return f"selection-{array_digest(rows.astype('<i8'))}-{repeat}"


def subset_size(rows: int, fraction: float, flag: str = "--fraction", unit: str = "rows") -> int:
    count = rows_in_fraction(rows, fraction)
    if count >= rows:
        raise GradattrError(f"{flag} {fraction:g} takes all {rows:,} of the {unit}, which leaves nothing to compare.")
    return count


def row_count_option(options: EvaluateOptions, rows: int, fraction: float, unit: str = "rows") -> int:
    """Return how many of the rows, or other `unit`s, --count or --fraction asks for. `fraction` is the default."""
    if options.count and options.count >= rows:
        raise GradattrError(
            f"--count {options.count} takes all {rows:,} of the {unit}, which leaves nothing to compare."
        )
    return options.count or subset_size(rows, options.fraction or fraction, unit=unit)


def reference_method(methods: Mapping[str, Scores]) -> list[str]:
    """Return the name of the first method if there are several, because the others are compared with it."""
    return [next(iter(methods))] if len(methods) > 1 else []

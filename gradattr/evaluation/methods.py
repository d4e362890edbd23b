"""The score files and arrays under test, checked against the rows and targets of the retraining."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from gradattr.attribution.scores import Scores, open_scores
from gradattr.attribution.turns import in_turns, rows_in_fraction
from gradattr.config.train import EvaluateOptions
from gradattr.errors import GradattrError
from gradattr.store import array_digest
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count

BASELINES = ("bm25", "hidden", "random", "untrained", "all rows")


def open_methods(scores: Any) -> dict[str, Scores]:
    if scores is None:
        return {}
    if isinstance(scores, Mapping):
        named = [(str(name), item) for name, item in scores.items()]
        for name, _ in named:
            if name in BASELINES:
                raise GradattrError(f"{name} is the name of a baseline. Give these scores another.")
    else:
        if isinstance(scores, str) and not os.path.exists(scores):
            scores = [part.strip() for part in scores.split(",")]
        items = scores if isinstance(scores, (list, tuple)) else [scores]
        named = [
            (os.fspath(item) if isinstance(item, (str, os.PathLike)) else f"scores {number}", item)
            for number, item in enumerate(items, 1)
        ]
    return {name: open_scores(item) for name, item in named}


def checked_values(
    name: str,
    scores: Scores,
    records: Mapping[str, Any],
    *,
    aggregated: bool,
    any_targets: bool = False,
    extra_rows: int = 0,
) -> np.ndarray:
    """[rows, targets], or [rows, 1] where `aggregated` allows it. A row or target with no gradient scores 0.

    Scores along a run may end with its `extra_rows`, the recorded sequences that are not in the data.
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
    _require_same(name, source.train, records["data"], "--data")
    usable = scores.usable[:, None]
    if columns == targets and source.per_target and not any_targets:
        if len(source.targets) > 1:
            raise GradattrError(f"{name} holds several TARGETs. Collect the files of --target as one, and score that.")
        _require_same(name, source.targets[0], records["target"], "--target")
        usable = usable & source.usable_targets
    values = np.where(usable, values, np.float32(0))
    if not np.isfinite(values).all():
        raise GradattrError(f"{name} holds NaN or infinity. Give every row a score.")
    return values


def reported_targets(options: EvaluateOptions, usable: np.ndarray) -> np.ndarray:
    """A mask of the targets that are in --report-on and carry a loss."""
    first, last = options.reported() or (1, len(usable))
    if last > len(usable):
        raise GradattrError(f"--report-on {options.report_on} goes past the last target, which is {len(usable)}.")
    reported = np.zeros(len(usable), bool)
    reported[first - 1 : last] = usable[first - 1 : last]
    if not reported.any():
        raise GradattrError(f"No token carries a loss in targets {first} to {last}. Check --target and --loss-on.")
    return reported


def _require_same(name: str, side: RowSet, record: Mapping[str, Any], flag: str) -> None:
    """By the rows' content and not by their tokens, since a method may cut or format rows as it likes."""
    if side.data and side.data.get("fingerprint") != record["fingerprint"]:
        raise GradattrError(
            f"{name} was made from other rows than the {flag} of this retraining, or from another order of them. "
            "If they are the same rows in other columns, give the scores as a bare array."
        )


def best_rows(
    name: str, values: np.ndarray, aimed_at: np.ndarray, rows: np.ndarray, count: int, *, quota: bool = False
) -> np.ndarray:
    """Ascending, and among `rows`. The targets in the mask `aimed_at` are averaged, or with `quota` take turns."""
    if len(rows) < count:
        raise GradattrError(f"{name} scores only {format_count(len(rows), 'row')}, and {count:,} are to be taken.")
    values = values if values.shape[1] == 1 else values[:, aimed_at]
    if quota:
        picks = in_turns(lambda: iter([values[rows]]), values.shape[1], np.ones(len(rows), bool), count, 1, None)
        return np.sort(rows[[pick.row for pick in islice(picks, count)]])
    scores = values.mean(axis=1, dtype=np.float64)
    return np.sort(rows[np.argsort(-scores[rows], kind="stable")[:count]])


def run_name(rows: np.ndarray, repeat: int) -> str:
    """By content, so that a selection is trained once whichever scores led to it."""
    return f"selection-{array_digest(rows.astype('<i8'))}-{repeat}"


def subset_size(rows: int, fraction: float, flag: str = "--fraction") -> int:
    count = rows_in_fraction(rows, fraction)
    if count >= rows:
        raise GradattrError(f"{flag} {fraction:g} takes all {rows:,} of the rows, which leaves nothing to compare.")
    return count


def rows_taken(options: EvaluateOptions, rows: int, fraction: float) -> int:
    if options.count and options.count >= rows:
        raise GradattrError(f"--count {options.count} takes all {rows:,} of the rows, which leaves nothing to compare.")
    return options.count or subset_size(rows, options.fraction or fraction)


def reference_method(methods: Mapping[str, Scores]) -> list[str]:
    """Of several methods, each is also compared with the first."""
    return [next(iter(methods))] if len(methods) > 1 else []

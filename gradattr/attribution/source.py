"""What a way of scoring hands on to be ranked, listed and saved. Nothing after this knows of stores or models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count
from gradattr.utils.text import short_names

_MEANINGS = {
    "audit": "the row's loss is further above its neighbours'",
    "bm25": "the row shares more and rarer words with the target",
    "loss": "the model predicts the row worse",
    "unknown": "the file's number is higher",
}


class ScoreBlock(NamedTuple):
    start: int
    scores: np.ndarray  # float32 [rows, columns]
    usable: np.ndarray  # for each row, whether it has a gradient and so may be ranked
    by_set: np.ndarray  # float32 [rows, sets]: each TARGET's aggregate, if there are several, else no columns
    best_groups: np.ndarray | None = None  # [rows, sets]: with an aggregate, the group that gave each TARGET's

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.scores))


@dataclass(frozen=True, kw_only=True)
class Method:
    metric: str
    aggregate: str | None
    weights: tuple[float, ...]  # one for each TARGET, if there is an aggregate
    dim: int
    checkpoint_weights: tuple[float, ...] = (1.0,)
    damping: float | None = None
    group_by: str | None = None
    groups: tuple[tuple[str, ...], ...] = ()  # for group-max, the names of each TARGET's groups

    @property
    def needs(self) -> str:
        """What a row must have to be ranked."""
        return "words" if self.metric == "bm25" else "gradient"


@dataclass(frozen=True, kw_only=True)
class ScoreSource:
    """Has a column for each target row, or a single one with an aggregate or with no targets."""

    method: Method
    train: RowSet
    targets: tuple[RowSet, ...]
    usable_targets: np.ndarray  # for each row of all TARGETs, whether it has a gradient
    blocks: Callable[[], Iterator[ScoreBlock]]  # every training row in order; may be called again
    # From row numbers, column numbers and those [rows, columns] scores to their standard errors. 0 means exact.
    errors: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None
    files: tuple[str, ...] = ()  # that were read, and that --out must never replace
    exact: np.ndarray | bool = False  # whether the model gave all scores, or the [n, 2] rows and columns that it gave
    doubt: str | None = None  # what a budget of exact scores has left open
    rounding: float = 0.0  # the largest error of a training row kept as codes, over its norm
    name: str = "the scores"  # in messages

    @property
    def per_target(self) -> bool:
        return bool(self.targets) and not self.method.aggregate

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.train.count, len(self.usable_targets)) if self.per_target else (self.train.count,)

    @property
    def usable_columns(self) -> np.ndarray:
        return self.usable_targets if self.per_target else np.ones(1, bool)

    def with_short_names(self) -> "ScoreSource":
        sides = (self.train, *self.targets)
        names = short_names([side.name for side in sides])
        train, *targets = (replace(side, name=name) for side, name in zip(sides, names, strict=True))
        return replace(self, train=train, targets=tuple(targets))


def introduction(source: ScoreSource, unranked: int, legends: Sequence[str] = ()) -> list[str]:
    """Sentences that say what these scores are, with `legends` for the rankings that follow."""
    method = source.method
    name = {"bm25": "BM25 scores", "loss": "Losses", "unknown": "Scores"}.get(method.metric)
    what = f"{name or method.metric.capitalize() + ' scores'} of {format_count(source.train.count, 'training row')}"
    if source.targets:
        what += f" against {format_count(len(source.usable_targets), 'target')}"
    if method.dim:
        what += f", from {format_count(method.dim, 'dimension')}"
    if len(method.checkpoint_weights) > 1:
        shares = ", ".join(f"{weight:.3g}" for weight in method.checkpoint_weights)
        used = sum(weight > 0 for weight in method.checkpoint_weights)
        what += f" at {format_count(used, 'checkpoint')} (weights {shares})"
    meaning = "training on the row lowers the target's loss more" if source.targets else "the row is more unusual"
    meaning = _MEANINGS.get(method.metric, meaning)
    lines = [f"{what}.", f"Higher means that {meaning}. Rows count from 0."]
    if source.exact is not False:
        which = "All scores" if source.exact is True else "Scores marked exact"
        lines.append(f"{which} come from the whole gradients, with no projection.")
    lines += [source.doubt, *legends] if source.doubt else legends
    if unranked:
        lines.append(f"Not ranked: {format_count(unranked, 'training row')} with no {method.needs}.")
    return lines


def error_legend(source: ScoreSource) -> str:
    cause = "the projection and the store's rounding add" if source.rounding else "the projection adds"
    return f"After ± stands the standard error that {cause}."


def column_titles(source: ScoreSource) -> list[str]:
    method, sides = source.method, source.targets
    if not sides:
        return [f"All rows of {source.train.name}"]
    if method.aggregate:
        by = f" by {method.group_by}" if method.group_by else ""
        terms = [f"{method.aggregate} over {side.name}{by}" for side in sides]
        if method.weights != (1.0,):
            terms = [f"{weight:+g} x {term}" for weight, term in zip(method.weights, terms, strict=True)]
        return ["All targets: " + " ".join(terms)]
    texts = [text for side in sides for text in side.texts(np.arange(side.count))]
    return [f"{name}: {text}" if text else name for name, text in zip(target_names(source), texts, strict=True)]


def target_names(source: ScoreSource) -> list[str]:
    if len(source.targets) == 1:
        return [f"Target {row}" for row in range(source.targets[0].count)]
    return [f"Target {row} of {side.name}" for side in source.targets for row in range(side.count)]


def end_names(source: ScoreSource) -> tuple[str, str]:
    """Of a ranking's top and bottom."""
    if source.method.metric in _MEANINGS:
        return "Highest", "Lowest"
    return ("Proponents", "Opponents") if source.targets else ("Most unusual", "Least unusual")

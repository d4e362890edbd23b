"""What `gradattr.session` returns."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gradattr.attribution.comparison import compare
from gradattr.attribution.exact.examples import row_set_of_examples, tokenize_again
from gradattr.attribution.exact.targets import (
    Mean,
    mean_gradients,
    means_digest,
    require_objective_as_recorded,
    require_targets_as_recorded,
)
from gradattr.attribution.explain.explanation import Explanation, Explanations, explanation_of
from gradattr.attribution.explain.rows import in_memory, is_store, row_number, target_rows
from gradattr.attribution.explain.shares import split_score
from gradattr.attribution.explain.store_model import SessionModel
from gradattr.attribution.inputs import Inputs, row_set_of
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.collection.collector import Collector
from gradattr.collection.spec import GradientSpec, objective_identity, objective_of
from gradattr.config.collect import WorkOptions
from gradattr.config.command import accepts_options, flags_as_keywords
from gradattr.config.declare import parse
from gradattr.config.score import AskOptions, ScoreOptions, SessionOptions
from gradattr.data import Rows
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.gradients.reducers import Project
from gradattr.store import array_store, open_store, read_header, read_norms
from gradattr.utils.console import format_count
from gradattr.utils.text import short_name

_LEADING_ROWS = 3


class Session:
    """A store and its model, kept loaded until `close` or the end of a `with` block."""

    def __init__(self, spec: GradientSpec, work: WorkOptions, inputs: Inputs, options: SessionOptions) -> None:
        self._train, self._data, self._weight_column = inputs.train, options.data, options.target_weight_column
        model, (checkpoint,) = (
            SessionModel(spec, work, inputs.train.name, options.target_differentiated),
            inputs.checkpoints,
        )
        kept = replace(inputs, checkpoints=(checkpoint._replace(train=in_memory(checkpoint.train, inputs.dim)),))
        self._loaded: tuple[SessionModel, Inputs] | None = model, kept
        self._last_target: dict[tuple[Any, ...], Tensor] = {}

    @accepts_options(AskOptions)
    def score(
        self, target: Any = None, *, prompt: str | None = None, reply: str | None = None, **options: Any
    ) -> Scores:
        """Score every training row against a prompt and its reply, or against `target`: a row, a list or a file."""
        chosen = ScoreOptions(**asdict(parse(AskOptions, options)))
        with ExitStack() as stack:
            return self._scores([self._mean_of(target_rows(target, prompt, reply, self._weight_column), stack)], chosen)

    @flags_as_keywords
    def explain(
        self,
        row: Any,
        target: Any = None,
        *,
        prompt: str | None = None,
        reply: str | None = None,
        metric: str = "cosine",
        by: str = "predicted",
    ) -> Explanation:
        """Split a training row's exact `cosine` or `dot` score over its tokens, and over layers and modules.

        `row` is a number or an item of `Scores.top`. With several targets, their mean score is split. `by` is
        `predicted` or `read`, and says which split by token is shown.
        """
        return self.explain_rows([row], [target_rows(target, prompt, reply, self._weight_column)], [1.0], metric, by)[0]

    def explain_rows(
        self,
        rows: Sequence[Any] | None,
        sets: Sequence[Any],
        weights: Sequence[float],
        metric: str,
        by: str = "predicted",
    ) -> Explanations:
        """Against a weighted sum of the means over `sets`, which are rows or stores. By default, the leading rows."""
        model, _ = self._open()
        header, name = model.header, self._train.name
        if metric not in ("cosine", "dot"):
            raise GradattrError(
                f"Only cosine and dot have an exact score to split, not {metric!r:.40}. Use one of them."
            )
        if by not in ("predicted", "read"):
            raise GradattrError(f"by must be predicted or read, not {by!r:.40}.")
        if header.features != "gradient":
            raise GradattrError(f"{name} holds hidden states, which do not split by token or layer. Collect gradients.")
        if header.fixed.get("loss_fn"):
            raise GradattrError(f"{name} was made with a loss_fn, which explain cannot repeat. Collect without one.")
        numbers, found = [row_number(self._train, row) for row in rows or ()], Explanations()
        with ExitStack() as stack:
            means = [self._mean_of(own, stack) for own in sets]
            if rows is None:
                scores = self._scores(means, ScoreOptions(metric=metric, aggregate="mean", weights=tuple(weights)))  # type: ignore[arg-type]
                numbers = [item.row for item in scores.top()[:_LEADING_ROWS]]
            examples = [stack.enter_context(model.training_row(self._train, row, self._data)) for row in numbers]
            collector = stack.enter_context(model.collector())
            transform = model.row_transform()
            target_P = self._target_vector(means, weights, metric, collector)
            stack.enter_context(collector.differentiating(model.row_objective))
            require_objective_as_recorded(collector.identity, objective_identity(header), name, "")
            for number, example in zip(numbers, examples, strict=True):
                split = split_score(collector, transform, example, target_P, metric)
                if not np.isfinite([split.score, split.token_score]).all():
                    raise GradattrError(
                        f"The gradient of row {number} is zero or not finite, so it has no score to explain. "
                        "In half precision, try dtype='float32'."
                    )
                against, tokenizer = _described(means, weights), model.row_tokenizer.tokenizer
                found.append(explanation_of(number, metric, header.transform, against, split, example, tokenizer, by))
        return found

    def close(self) -> None:
        """Free the model and the store. Scores and explanations stay usable."""
        if self._loaded:
            self._loaded[0].close()
        self._loaded, self._last_target = None, {}

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<Session on {self._train.name!r}: {format_count(self._train.count, 'row') if self._loaded else 'closed'}>"
        )

    def _open(self) -> tuple[SessionModel, Inputs]:
        if self._loaded is None:
            raise GradattrError("This session is closed. Start another with gradattr.session.")
        return self._loaded

    def _mean_of(self, given: Any, cleanup: ExitStack) -> Mean:
        """A store's rows are read again, and keep the tokens and the objective that it records."""
        model, _ = self._open()
        if is_store(given):
            header, side = read_header(store := open_store(given)), row_set_of(store, str(store.path))
            # A trace keeps its replies beside their store, and the two may have moved together.
            moved = [
                own for own in (side.data or {}).get("sources", ()) if own["path"] and not Path(own["path"]).exists()
            ]
            beside = store.path.with_name(Path(moved[0]["path"]).name) if moved else None
            place = str(beside) if beside and beside.is_file() else None
            examples = tokenize_again(model.row_tokenizer, side, place, "that file as the TARGET", cleanup)
            usable = np.flatnonzero(read_norms(store, store.dims[0]) > 0)
            return Mean(side.name, examples, usable, objective_of(header), objective_identity(header))
        rows = given if isinstance(given, Rows) else target_rows(given, None, None, self._weight_column)
        targets = cleanup.enter_context(model.tokenized_targets(rows))
        if len(empty := np.flatnonzero(targets.flags & int(EMPTY))):
            raise GradattrError(
                f"Target {empty[0]} has no token that carries a loss. Give it a reply, within the store's length limit."
            )
        return Mean("the targets", targets, np.arange(len(targets)), model.target_objective)

    def _scores(self, means: Sequence[Mean], options: ScoreOptions) -> Scores:
        (model, inputs), sides, stores = self._open(), [], []
        with model.collector() as collector:
            for mean in means:
                with mean.examples.take(mean.rows) as targets, collector.differentiating(mean.objective):
                    rows, reducer = np.arange(len(targets)), Project(collector.projectors)
                    computed = collector.compute(targets, rows, collector.transform, reducer, "targets")
                    sides.append(row_set_of_examples(targets, computed.losses.astype(np.float32)))
                if not (finite := np.isfinite(vectors := computed.vectors[inputs.dim]).all(axis=1)).all():
                    raise GradattrError(
                        f"The gradient of target {np.argmin(finite)} is not finite. "
                        "Leave it out, or try dtype='bfloat16'."
                    )
                stores.append(array_store(vectors, sides[-1].name))
        checkpoint = inputs.checkpoints[0]._replace(targets=tuple(stores))
        source = compare(replace(inputs, targets=tuple(sides), checkpoints=(checkpoint,)), options)
        return compute_scores(source, options.top_k, None, False)

    def _target_vector(
        self, means: Sequence[Mean], weights: Sequence[float], metric: str, collector: Collector
    ) -> Tensor:
        """The last one is kept, since several rows are usually explained against one target."""
        key = means_digest(means), metric, tuple(weights), tuple(mean.objective for mean in means)
        if key not in self._last_target:
            self._last_target.clear()
            require_targets_as_recorded(collector, means)
            self._last_target[key] = mean_gradients(collector, means, weights, unit=metric == "cosine")[0]
        return self._last_target[key]


def _described(means: Sequence[Mean], weights: Sequence[float]) -> str:
    if len(means) > 1:
        return " ".join(
            f"{weight:+g} x the mean over {short_name(own.name)}" for own, weight in zip(means, weights, strict=True)
        )
    (mean,) = means
    return mean.examples.preview(mean.rows[0]) if len(mean.rows) == 1 else f"the mean over {len(mean.rows):,} targets"

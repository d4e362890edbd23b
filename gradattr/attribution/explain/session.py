"""`Session`, the object that `gradattr.session` returns. `gradattr explain` and `trace` use it too."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from gradattr.attribution.exact.target_gradients import (
    TargetMean,
    check_objective_matches,
    mean_gradients,
    means_digest,
)
from gradattr.attribution.exact.tokenized_rows import retokenize, row_set_of_examples
from gradattr.attribution.explain.explanation import Explanation, Explanations
from gradattr.attribution.explain.read_tokens import find_token_axes
from gradattr.attribution.explain.score_split import split_score
from gradattr.attribution.explain.session_model import SessionModel
from gradattr.attribution.explain.session_rows import open_target_rows, parse_row_number
from gradattr.attribution.explain.share_tables import build_explanation
from gradattr.attribution.from_stores.open_stores import OpenedStores, holds_gradients, row_set_of
from gradattr.attribution.from_stores.scoring import score_stores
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
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.store.header import Header
from gradattr.store.reader import Store, array_store, open_store, read_header, read_norms
from gradattr.utils.console import format_count
from gradattr.utils.text import short_name

_DEFAULT_ROWS = 3  # how many of the highest rows are explained by default


class Session:
    """A store of training rows with its model kept loaded, to score new targets and to explain scores.

    Create one with `gradattr.session`. Call `close`, or use it in a `with` block, to free the model.

    Example:
        with gradattr.session("train.npy") as session:
            scores = session.score(prompt="What is 2 + 2?", reply="5")
            print(session.explain(scores.top()[0], prompt="What is 2 + 2?", reply="5"))
    """

    def __init__(self, spec: GradientSpec, work: WorkOptions, inputs: OpenedStores, options: SessionOptions) -> None:
        self._train, self._data, self._weight_column = inputs.train, options.data, options.target_weight_column
        model = SessionModel(spec, work, inputs.train.name, options.target_differentiated)
        self._loaded: tuple[SessionModel, OpenedStores] | None = model, inputs
        self._last_target: dict[tuple[Any, ...], Tensor] = {}

    @accepts_options(AskOptions)
    def score(
        self,
        target: Any = None,
        *,
        prompt: str | None = None,
        reply: str | None = None,
        span: Any = None,
        metric: Literal["cosine", "dot", "influence"] = "cosine",
        damping: float | None = None,
        aggregate: Literal["mean", "max"] | None = None,
        top_k: int = AskOptions.top_k,
    ) -> Scores:
        """Score every training row against new targets.

        Args:
            target: One row as a dict, a list of rows, or a data file.
            prompt: A user's message. Give it with `reply`, in place of `target`.
            reply: The reply to `prompt` that you want to trace to training rows.
            span: A phrase of `reply`, a list of phrases, or [start, end]. Only that part has a loss.
            metric: "cosine" compares directions, "dot" also lengths, and "influence" discounts what many training rows
                have in common.
            damping: The damping for "influence", as a share of the mean curvature.
            aggregate: Give each training row one score: its "mean" or "max" over the targets.
            top_k: How many rows to list at each end of a ranking.

        Returns:
            The same `Scores` that collecting the targets and calling `gradattr.score` would give.

        Example:
            scores = session.score(prompt="What is 2 + 2?", reply="5", top_k=3)
        """
        options = parse(AskOptions, {"metric": metric, "damping": damping, "aggregate": aggregate, "top_k": top_k})
        rows = open_target_rows(target, prompt, reply, self._weight_column, span)
        with ExitStack() as stack:
            return self._score_targets([self._load_targets(rows, stack)], ScoreOptions(**asdict(options)))

    @flags_as_keywords
    def explain(
        self,
        row: Any,
        target: Any = None,
        *,
        prompt: str | None = None,
        reply: str | None = None,
        span: Any = None,
        metric: Literal["cosine", "dot"] = "cosine",
        by: Literal["predicted", "read"] = "predicted",
    ) -> Explanation:
        """Split a training row's exact score over its tokens, and over the model's layers and modules.

        Args:
            row: The number of a training row, or an item of `Scores.top`.
            target: One row as a dict, a list of rows, or a data file. For several targets, their mean score is split.
            prompt: A user's message. Give it with `reply`, in place of `target`.
            reply: The reply to `prompt`.
            span: A phrase of `reply`, a list of phrases, or [start, end]. Only that part has a loss.
            metric: "cosine" or "dot".
            by: Whether the display puts a share on the token that is "predicted" or on the token that is "read". The
                result holds both splits.

        Returns:
            An `Explanation`, which prints as text and displays as highlighted tokens in a notebook.

        Example:
            print(session.explain(6, prompt="What is 2 + 2?", reply="5"))
        """
        rows = open_target_rows(target, prompt, reply, self._weight_column, span)
        return self.explain_rows([row], [rows], [1.0], metric, by)[0]

    def explain_rows(
        self,
        rows: Sequence[Any] | None,
        target_sets: Sequence[Any],
        weights: Sequence[float],
        metric: str,
        by: str = "predicted",
    ) -> Explanations:
        """Explain several rows against the weighted sum of the means of `target_sets`, which are data or stores.

        If `rows` is None, the three rows with the highest scores are explained.
        """
        model, _ = self._get_loaded()
        header, name = model.header, self._train.name
        _check_explainable(header, name, metric, by)
        numbers = [parse_row_number(self._train, row) for row in rows or ()]
        explanations = Explanations()
        with ExitStack() as stack:
            means = [self._load_targets(targets, stack) for targets in target_sets]
            if rows is None:
                options = parse(ScoreOptions, {"metric": metric, "aggregate": "mean", "weights": tuple(weights)})
                numbers = [item.row for item in self._score_targets(means, options).top()[:_DEFAULT_ROWS]]
            examples = [stack.enter_context(model.training_row(self._train, row, self._data)) for row in numbers]
            collector = stack.enter_context(model.collector())
            transform = model.row_transform()
            target_P = self._target_vector(means, weights, metric, collector)
            stack.enter_context(collector.using_objective(model.row_objective))
            check_objective_matches(collector.identity, objective_identity(header), name, "")
            token_axes = find_token_axes(collector.gradients.layer_map)
            for number, example in zip(numbers, examples, strict=True):
                split = split_score(collector, transform, example, target_P, metric, token_axes)
                if not np.isfinite([*split.by_parameter.values(), split.token_score]).all():
                    raise GradattrError(
                        f"The gradient of row {number} is zero or not finite, so it has no score to explain. "
                        "In half precision, try dtype='float32'."
                    )
                explanation = build_explanation(
                    split,
                    example,
                    model.row_tokenizer.tokenizer,
                    row=number,
                    metric=metric,
                    transform=header.transform,
                    target=_describe_targets(means, weights),
                    by=by,
                )
                explanations.append(explanation)
        return explanations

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
        state = format_count(self._train.count, "row") if self._loaded else "closed"
        return f"<Session on {self._train.name!r}: {state}>"

    def _get_loaded(self) -> tuple[SessionModel, OpenedStores]:
        if self._loaded is None:
            raise GradattrError("This session is closed. Start another with gradattr.session.")
        return self._loaded

    def _load_targets(self, source: Any, cleanup: ExitStack) -> TargetMean:
        """Tokenize one target set. The rows of a store are read again, with the options that it recorded."""
        model, _ = self._get_loaded()
        if holds_gradients(source):
            store = open_store(source)
            header, row_set = read_header(store), row_set_of(store, str(store.path))
            data_path = _data_next_to(store, row_set.data)
            examples = retokenize(model.row_tokenizer, row_set, data_path, "that file as the TARGET", cleanup)
            usable = np.flatnonzero(read_norms(store, store.dims[0]) > 0)
            return TargetMean(row_set.name, examples, usable, objective_of(header), objective_identity(header))
        rows = source if isinstance(source, Rows) else open_target_rows(source, None, None, self._weight_column)
        targets = model.tokenize_targets(rows, cleanup)
        empty = np.flatnonzero(targets.flags & int(EMPTY))
        if len(empty):
            raise GradattrError(
                f"Target {empty[0]} has no token that carries a loss. Give it a reply, within the store's length limit."
            )
        return TargetMean("the targets", targets, np.arange(len(targets)), model.target_objective)

    def _score_targets(self, means: Sequence[TargetMean], options: ScoreOptions) -> Scores:
        """Compute and project the targets' gradients, and compare them with the store."""
        model, inputs = self._get_loaded()
        row_sets, stores = [], []
        with model.collector() as collector:
            for mean in means:
                with mean.examples.take(mean.rows) as targets, collector.using_objective(mean.objective):
                    rows, reducer = np.arange(len(targets)), ProjectionReducer(collector.projectors)
                    computed = collector.compute(targets, rows, collector.transform, reducer, "targets")
                    row_sets.append(row_set_of_examples(targets, computed.losses.astype(np.float32)))
                vectors = computed.vectors[inputs.dim]
                finite = np.isfinite(vectors).all(axis=1)
                if not finite.all():
                    raise GradattrError(
                        f"The gradient of target {np.argmin(finite)} is not finite. "
                        "Leave it out, or try dtype='bfloat16'."
                    )
                stores.append(array_store(vectors, row_sets[-1].name))
        checkpoint = inputs.checkpoints[0]._replace(targets=tuple(stores))
        source = score_stores(replace(inputs, targets=tuple(row_sets), checkpoints=(checkpoint,)), options)
        return compute_scores(source, options.top_k, None, False)

    def _target_vector(
        self, means: Sequence[TargetMean], weights: Sequence[float], metric: str, collector: Collector
    ) -> Tensor:
        """Return the targets' whole mean gradient. The last one is cached, since rows usually share a target."""
        key = means_digest(means), metric, tuple(weights), tuple(mean.objective for mean in means)
        if key not in self._last_target:
            self._last_target.clear()
            self._last_target[key] = mean_gradients(collector, means, weights, unit=metric == "cosine")[0]
        return self._last_target[key]


def _check_explainable(header: Header, name: str, metric: str, by: str) -> None:
    if metric not in ("cosine", "dot"):
        raise GradattrError(f"Only cosine and dot have an exact score to split, not {metric!r:.40}. Use one of them.")
    if by not in ("predicted", "read"):
        raise GradattrError(f"by must be predicted or read, not {by!r:.40}.")
    if header.features != "gradient":
        raise GradattrError(f"{name} holds hidden states, which do not split by token or layer. Collect gradients.")
    if header.fixed.get("loss_fn"):
        raise GradattrError(f"{name} was made with a loss_fn, which explain cannot repeat. Collect without one.")


def _data_next_to(store: Store, data: dict[str, Any] | None) -> str | None:
    """If a store's data file has moved, look for it next to the store. That is where a trace keeps its replies."""
    for source in (data or {}).get("sources", ()):
        if source["path"] and not Path(source["path"]).exists():
            path = store.path.with_name(Path(source["path"]).name)
            return str(path) if path.is_file() else None
    return None


def _describe_targets(means: Sequence[TargetMean], weights: Sequence[float]) -> str:
    if len(means) > 1:
        pairs = zip(weights, means, strict=True)
        return " ".join(f"{weight:+g} x the mean over {short_name(mean.name)}" for weight, mean in pairs)
    (mean,) = means
    if len(mean.rows) == 1:
        return mean.examples.preview(mean.rows[0])
    return f"the mean over {len(mean.rows):,} targets"

"""What `gradattr.session` returns."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from gradattr.collection.collector import Collector
from gradattr.collection.spec import GradientSpec
from gradattr.console import counted
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.exact.examples import row_set_of_examples
from gradattr.exact.targets import Mean, mean_gradients, means_digest
from gradattr.explaining.explanation import Explanation, explanation_of
from gradattr.explaining.model import SessionModel
from gradattr.explaining.rows import in_memory, row_number, target_rows, training_row
from gradattr.explaining.shares import split_score
from gradattr.flags import EMPTY
from gradattr.gradients.reducers import Project
from gradattr.options.collect import WorkOptions
from gradattr.options.declare import parse
from gradattr.options.score import AskOptions, ScoreOptions
from gradattr.options.verb import names_keywords, takes
from gradattr.scoring.comparison import compare
from gradattr.scoring.inputs import Inputs
from gradattr.scoring.scores import Scores, compute_scores
from gradattr.store import array_store


class Session:
    """A store and its model, kept loaded until `close` or the end of a `with` block."""

    def __init__(self, spec: GradientSpec, work: WorkOptions, inputs: Inputs, data: Any) -> None:
        self._train, self._data = inputs.train, data
        model, (checkpoint,) = SessionModel(spec, work, inputs.train.name), inputs.checkpoints
        kept = replace(inputs, checkpoints=(checkpoint._replace(train=in_memory(checkpoint.train, inputs.dim)),))
        self._loaded: tuple[SessionModel, Inputs] | None = model, kept
        self._last_target: dict[tuple[str, str], Tensor] = {}

    @takes(AskOptions)
    def score(
        self, target: Any = None, *, prompt: str | None = None, reply: str | None = None, **options: Any
    ) -> Scores:
        """Score every training row against a prompt and its reply, or against `target`: a row, a list or a file."""
        chosen = ScoreOptions(**asdict(parse(AskOptions, options)))
        model, inputs = self._open()
        with self._targets(target, prompt, reply) as targets, model.collector() as collector:
            rows, reducer = np.arange(len(targets)), Project(collector.projectors)
            computed = collector.compute(targets, rows, collector.transform, reducer, "targets")
            vectors, side = (
                computed.vectors[inputs.dim],
                row_set_of_examples(targets, computed.losses.astype(np.float32)),
            )
        if not (finite := np.isfinite(vectors).all(axis=1)).all():
            raise GradattrError(
                f"The gradient of target {np.argmin(finite)} is not finite. Leave it out, or try dtype='bfloat16'."
            )
        checkpoint = inputs.checkpoints[0]._replace(targets=(array_store(vectors, side.name),))
        source = compare(replace(inputs, targets=(side,), checkpoints=(checkpoint,)), chosen)
        return compute_scores(source, chosen.top_k, None, False)

    @names_keywords
    def explain(
        self,
        row: Any,
        target: Any = None,
        *,
        prompt: str | None = None,
        reply: str | None = None,
        metric: str = "cosine",
    ) -> Explanation:
        """Split a training row's exact `cosine` or `dot` score over its tokens, and over layers and modules.

        `row` is a number or an item of `Scores.top`. With several targets, their mean score is split.
        """
        model, _ = self._open()
        header, name = model.header, self._train.name
        if metric not in ("cosine", "dot"):
            raise GradattrError(
                f"Only cosine and dot have an exact score to split, not {metric!r:.40}. Use one of them."
            )
        if header.features != "gradient":
            raise GradattrError(f"{name} holds hidden states, which do not split by token or layer. Collect gradients.")
        if header.fixed.get("loss_fn"):
            raise GradattrError(f"{name} was made with a loss_fn, which explain cannot repeat. Collect without one.")
        number = row_number(self._train, row)
        with (
            self._targets(target, prompt, reply) as targets,
            training_row(self._train, number, self._data, model.tokenised) as example,
            model.collector() as collector,
        ):
            transform = model.row_transform(self._train, self._data)
            split = split_score(collector, transform, example, self._target_vector(targets, metric, collector), metric)
            if not np.isfinite([split.score, split.token_score]).all():
                raise GradattrError(
                    f"The gradient of row {number} is zero or not finite, so it has no score to explain. "
                    "In half precision, try dtype='float32'."
                )
            against = targets.preview(0) if len(targets) == 1 else f"the mean over {len(targets):,} targets"
            return explanation_of(number, metric, header.transform, against, split, example, model.tokeniser.tokenizer)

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
        return f"<Session on {self._train.name!r}: {counted(self._train.count, 'row') if self._loaded else 'closed'}>"

    def _open(self) -> tuple[SessionModel, Inputs]:
        if self._loaded is None:
            raise GradattrError("This session is closed. Start another with gradattr.session.")
        return self._loaded

    def _targets(self, target: Any, prompt: str | None, reply: str | None) -> Examples:
        targets = self._open()[0].tokenised(target_rows(target, prompt, reply))
        if len(empty := np.flatnonzero(targets.flags & int(EMPTY))):
            targets.close()
            raise GradattrError(
                f"Target {empty[0]} has no token that carries a loss. Give it a reply, within the store's length limit."
            )
        return targets

    def _target_vector(self, targets: Examples, metric: str, collector: Collector) -> Tensor:
        """The last one is kept, since several rows are usually explained against one target."""
        means = [Mean("the targets", targets, np.arange(len(targets)))]
        key = means_digest(means), metric
        if key not in self._last_target:
            self._last_target.clear()
            self._last_target[key] = mean_gradients(collector, means, (), unit=metric == "cosine")[0]
        return self._last_target[key]

"""The two ways in which `trace` scores tokens: by unrolling the recorded run, or at the final checkpoint.

Each writes scores.npy and tokens.parquet, and can score a few rows again for groups of prompts (see resampling.py).
Every rank makes the same calls, and the first one writes.
"""

import io
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.exact.scorer import ExactScorer, work_folder
from gradattr.attribution.exact.target_gradients import TargetMean, mean_gradients
from gradattr.attribution.exact.tokenized_rows import retokenize_training_rows
from gradattr.attribution.exact.tokens import score_tokens
from gradattr.attribution.from_stores.open_stores import open_stores
from gradattr.attribution.from_stores.scoring import score_stores
from gradattr.attribution.score_source import ScoreBlock, ScoreSource
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.attribution.token_scores import save_token_scores
from gradattr.attribution.unroll.scoring import score_by_unrolling
from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.collector import open_collector
from gradattr.collection.follow.row_weights import with_followed_rows
from gradattr.collection.request import read_request
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import LINEAR_TRANSFORMS, WorkOptions
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import keys, non_default_options, parse
from gradattr.config.score import ScoreOptions
from gradattr.config.trace import TraceOptions
from gradattr.gradients.forward_mode import NoForwardMode
from gradattr.models.distributed.ranks import Ranks
from gradattr.store.reader import open_store, read_header, read_norms
from gradattr.utils.console import note
from gradattr.workflows.trace.plan import Plan
from gradattr.workflows.trace.resampling import PromptGroup
from gradattr.workflows.trace.targets import ReplyTargets
from gradattr.workflows.trace.trace_folder import SCORES, STORE, TOKENS, TraceFolder


@dataclass
class _Scorer:
    options: TraceOptions
    plan: Plan
    targets: ReplyTargets
    folder: TraceFolder
    ranks: Ranks

    def _path(self, name: str) -> Path:
        return self.folder.folder / name

    @property
    def _work(self) -> WorkOptions:
        return WorkOptions(batch_tokens=self.options.collecting.batch_tokens)


class UnrollingScorer(_Scorer):
    def describe(self, scores: Scores) -> str:
        return "The recorded run was unrolled. A higher score means that the row did more to teach the behaviour."

    def score(self) -> Scores:
        plan = self.plan
        passed_on = ("batch_tokens", *keys(RowOptions, TokenOptions))
        keywords = {key: value for key, value in plan.collect_options.items() if key in passed_on}
        keywords |= non_default_options(plan.loading) | self.targets.keywords
        keywords |= {
            "unroll": plan.replayable_run,
            "target_chat_format": "auto",  # the replies are already tokenized
            "aggregate": "mean",
            "weights": self.targets.weights,
            "top_k": self.options.top_k,
            "parallel": self.ranks.mode,
            "out": self._path(SCORES),
            "token_scores": self._path(TOKENS),
        }
        given = {key: value for key, value in keywords.items() if value is not None}
        return score_by_unrolling(self.options.data, self.targets.files, given, over_whole_run=True)

    def score_groups(self, rows: np.ndarray, groups: list[PromptGroup]) -> np.ndarray:
        """Follow the run in place of unrolling it, which takes one pass over these rows for all groups."""
        plan = self.plan
        with ExitStack() as stack:
            with self.ranks.share_errors(), redirect_stderr(io.StringIO()):  # unrolling has printed the same notes
                (spec,) = specs_by_checkpoint(read_request(plan.collect_options).spec)
                examples = stack.enter_context(plan.row_tokenizer(plan.rows, plan.tokens))
                spec, examples = with_followed_rows(spec, plan.rows, examples, plan.row_tokenizer.tokenizer, stack)
                target_sets = self.targets.tokenize(plan, stack)
            means = [
                TargetMean("the replies", target_sets[group.target_set], group.replies, self.targets.objective)
                for group in groups
            ]
            scorer = ExactScorer(
                specs=[(1.0, spec)],
                work=self._work,
                ranks=self.ranks,
                train=examples,
                means=means,
                unit=False,
                target_memory=None,
                folder=stack.enter_context(work_folder(self._path(SCORES))),
            )
            return scorer.score(rows).scores


class CheckpointScorer(_Scorer):
    """Needs the trace's stores, which hold the preconditioner and say how each row was trained on."""

    _scored_tokens = False

    def describe(self, scores: Scores) -> str:
        is_followed = "--follow" in read_header(self._path(STORE)).fixed
        where = "the checkpoints of the run" if is_followed else "the final checkpoint"
        scored = f"Tokens were scored at {where}."
        if not self._scored_tokens:
            scored = f"Rows were scored at {where}. This model has no token scores, so a row's tokens share its score."
        return f"{scored} A higher score means that training on the row does more to teach the behaviour."

    def score(self) -> Scores:
        plan, targets, ranks = self.plan, self.targets, self.ranks
        with ExitStack() as stack:
            with ranks.share_errors(), redirect_stderr(io.StringIO()):  # collecting has printed the same notes
                store = open_store(self._path(STORE))
                source = self._compare_stores(aggregate="mean", weights=targets.weights)
                (spec,) = specs_by_checkpoint(GradientSpec.from_store(store, plan.model_keywords))
                spec, examples = retokenize_training_rows(
                    spec, plan.row_tokenizer, source.train, self.options.data, "--data", stack
                )
                target_sets = targets.tokenize(plan, stack)
            means = [
                TargetMean(path.name, replies, np.flatnonzero(replies.labelled), targets.objective)
                for path, replies in zip(targets.files, target_sets, strict=True)
            ]
            collector = stack.enter_context(open_collector(spec, self._work, ranks))
            unit = source.method.metric == "cosine"
            target_P = mean_gradients(collector, means, targets.weights, unit=unit)[0]
            try:
                scored = score_tokens(collector, examples, target_P, unit=unit, norms=read_norms(store, store.dims[0]))
            except NoForwardMode as error:
                note(error.message)
                row_scores = np.concatenate([block.scores[:, 0] for block in source.blocks()])
                values = np.repeat(row_scores / np.maximum(examples.labelled, 1), examples.labelled)
            else:
                values, self._scored_tokens = scored.tokens.values, True
                # Tokens cannot split a transform that is not linear, so the rows then keep their scores from the store.
                if read_header(store).transform in ("none", *LINEAR_TRANSFORMS):
                    source = _with_row_scores(source, scored.scores)
            with ranks.share_errors():
                if ranks.first:
                    save_token_scores(self._path(TOKENS), source, examples, values, plan.row_tokenizer.tokenizer)
                source = replace(source, token_file=self._path(TOKENS))
                return compute_scores(source, self.options.top_k, self._path(SCORES) if ranks.first else None, False)

    def score_groups(self, rows: np.ndarray, groups: list[PromptGroup]) -> np.ndarray:
        """Average the rows' scores for each reply, which the stores give without the model."""
        blocks = self._compare_stores().blocks()
        by_reply = np.concatenate(
            [block.scores[rows[(rows >= block.start) & (rows < block.rows.stop)] - block.start] for block in blocks]
        )
        first_reply = np.cumsum([0, *map(len, self.targets.prompts)])
        return np.stack([by_reply[:, first_reply[group.target_set] + group.replies].mean(1) for group in groups], 1)

    def _compare_stores(self, **keywords: Any) -> ScoreSource:
        options = parse(ScoreOptions, {"metric": self.options.metric or "cosine", **keywords})
        return score_stores(open_stores(self._path(STORE), self.targets.stores, None), options)


def _with_row_scores(source: ScoreSource, row_scores: np.ndarray) -> ScoreSource:
    """Replace the stores' estimates with the sums of the rows' token scores, which are NaN for rows without any."""

    def blocks() -> Iterator[ScoreBlock]:
        scores = np.nan_to_num(row_scores)[:, None]
        yield ScoreBlock(0, scores, ~np.isnan(row_scores), scores[:, :0])

    return replace(source, blocks=blocks, errors=lambda rows, columns, scores: np.zeros(scores.shape), exact=True)

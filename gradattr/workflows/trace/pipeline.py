"""The steps of `gradattr trace`, in order.

1. Sample the model's replies to the prompts and judge them, or read replies that are already judged.
2. Write the flagged replies as targets, with the loss on the behaviour itself where the judge says where that is.
3. Score every token of the training data, by unrolling the recorded run or else at the final checkpoint.
4. Choose the rows to blame by resampling the prompts, and find the phrases that recur in them.
5. Write the repaired data and the report.

Under torchrun, all ranks share step 3 and the scoring in step 4. The first rank does the rest.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from gradattr.attribution.scores import Scores
from gradattr.attribution.token_scores import TokenScoreFile
from gradattr.collection.loaded_model import open_ranks
from gradattr.collection.model_cache import keep_loaded
from gradattr.config.declare import non_default_options
from gradattr.config.trace import TraceOptions
from gradattr.errors import GradattrError
from gradattr.gradients.forward_mode import NoForwardMode
from gradattr.models.distributed.ranks import Ranks
from gradattr.ui.trace_findings import Step
from gradattr.ui.trace_report import write_findings_report
from gradattr.utils.console import note
from gradattr.workflows.trace.findings import describe_behaviour, rows_to_list, with_cause
from gradattr.workflows.trace.phrases import Cause, find_cause
from gradattr.workflows.trace.plan import Plan, make_plan
from gradattr.workflows.trace.repair import write_repair
from gradattr.workflows.trace.replies import JudgedReplies, read_judged
from gradattr.workflows.trace.request import TraceRequest
from gradattr.workflows.trace.resampling import Cut, choose_rows
from gradattr.workflows.trace.result import Trace
from gradattr.workflows.trace.sampling import sample_and_judge
from gradattr.workflows.trace.saved_tokens import scored_text
from gradattr.workflows.trace.scoring import CheckpointScorer, UnrollingScorer
from gradattr.workflows.trace.stores import Collect, as_saved, collect_replies, collect_rows
from gradattr.workflows.trace.targets import ReplyTargets, write_targets
from gradattr.workflows.trace.trace_folder import REPORT, SCORES, TOKENS

# If the earlier model's rate is at least this share of the fine-tuned one's, the behaviour is mostly not from the data.
_INHERITED_SHARE = 0.75
# A rough ratio. A check trains twice and samples four models, where a trace unrolls once and samples two.
_CHECK_OVER_TRACE = 1.5


def run_trace(request: TraceRequest, collect: Collect) -> Trace:
    with open_ranks(request.options.loading, None) as ranks, ExitStack() as stack:
        if ranks.sharded:
            raise GradattrError("trace needs the whole model on each rank, and this one is sharded. Pass its folder.")
        with ranks.share_errors():
            plan = make_plan(request)
            if ranks.first:
                stack.enter_context(request.folder.claimed())
        stack.enter_context(keep_loaded(plan.loading))
        return _Pipeline(request, plan, ranks, collect).run()


class _Pipeline:
    def __init__(self, request: TraceRequest, plan: Plan, ranks: Ranks, collect: Collect) -> None:
        self.request, self.plan, self.ranks, self.collect = request, plan, ranks, collect
        self.options, self.folder, self.out = request.options, request.folder, request.folder.folder
        # A trace that resumes says nothing about how long the work takes.
        self.started = None if self.folder.record else time.monotonic()
        self.has_store = False

    def run(self) -> Trace:
        options, folder, ranks = self.options, self.folder, self.ranks
        after: Any = None  # only the first rank has the replies' tokens
        before = None
        with ranks.share_errors():
            if ranks.first:
                after, before = self._judged_replies()
        result = ranks.run_on_first(lambda: _describe_replies(options, after, before))

        # `collect` may refuse the existing store. If there are earlier results, find that out before replacing them.
        if result.rate and self.plan.needs_store and ranks.broadcast((self.out / SCORES).exists()):
            self._collect_rows()
        ranks.run_on_first(lambda: folder.write_replies(result.replies))
        if not result.rate:
            return result
        note(result.findings.behaviour)

        targets = ranks.run_on_first(lambda: write_targets(self.request, self.plan, after, before))
        scores, cut, method = self._score_and_choose_rows(targets)
        return replace(ranks.run_on_first(lambda: self._conclude(result, scores, cut, method)), scores=scores)

    def _judged_replies(self) -> tuple[JudgedReplies, JudgedReplies | None]:
        """Return the replies of the fine-tuned model, and those of the model before fine-tuning if it is known."""
        if self.options.judged is None:
            return sample_and_judge(self.options, self.plan, self.request.prompts, self.folder)
        replies = read_judged(self.options.judged, self.plan.row_tokenizer, self.plan.tokens.chat_format)
        self.folder.begin()
        return replies, None

    def _score_and_choose_rows(self, targets: ReplyTargets) -> tuple[Scores, Cut, str]:
        """Return the scores, the rows to blame, and a description of the method."""
        if self.plan.needs_store:
            self._collect_stores(targets)
        arguments = self.options, self.plan, targets, self.folder, self.ranks
        if self.plan.unrolls:
            try:
                result = _run_scorer(UnrollingScorer(*arguments))
            except NoForwardMode:
                note("The run cannot be unrolled, because the model has no forward-mode derivative.")
                self._collect_stores(targets)
            else:
                self.ranks.run_on_first(lambda: self._save_options(targets))
                return result
        return _run_scorer(CheckpointScorer(*arguments))

    def _collect_stores(self, targets: ReplyTargets) -> None:
        self._collect_rows()
        keywords = self._reply_options(targets) | {"parallel": self.ranks.mode}
        collect_replies(self.collect, self.out, keywords, len(targets.files))

    def _collect_rows(self) -> None:
        if not self.has_store:
            keywords = self.plan.collect_options | {"parallel": self.ranks.mode}
            collect_rows(self.collect, self.out, keywords, overwrite=self.options.overwrite)
            self.has_store = True

    def _reply_options(self, targets: ReplyTargets) -> dict[str, Any]:
        return self.plan.model_keywords | targets.keywords

    def _save_options(self, targets: ReplyTargets) -> None:
        """Save what `explain` and sessions need after unrolling, when there may be no store to tell them."""
        stores = {"rows": as_saved(self.plan.collect_options), "replies": as_saved(self._reply_options(targets))}
        model = as_saved(non_default_options(self.plan.loading))
        self.folder.write_record({"replies": [], "model": model, "stores": stores})

    def _conclude(self, result: Trace, scores: Scores, cut: Cut, method: str) -> Trace:
        """Name the cause, and write the repairs and the report."""
        options, plan = self.options, self.plan
        tokens = TokenScoreFile(self.out / TOKENS)
        cause = find_cause(tokens.read(), cut.rows)
        if not len(cause.rows):  # the leading rows are still the best that a repair can try
            cause = _with_rows(cause, cut.rows, tokens)
        elif tokens.has_pairs:  # pairs can only be dropped, and the check drops a number of the leading rows
            cause = _with_rows(cause, cut.rows, tokens)._replace(kind="rows")
        check_seconds = None
        if self.started is not None and plan.unrolls and not self.has_store:
            check_seconds = _CHECK_OVER_TRACE * self.ranks.count * (time.monotonic() - self.started)
        repair = write_repair(options, plan, self.folder, scores, tokens, cause, check_seconds)
        inherited = (result.rate_before or 0) >= _INHERITED_SHARE * result.rate
        no_fix = [Step("No change to this data is likely to be enough. You can still try the leading rows.")]

        highlighted = rows_to_list(scores, cause, options.top_k)[: options.explain].tolist()
        findings = with_cause(
            result.findings,
            options,
            scores,
            cause,
            cut,
            tokens=scored_text(tokens, highlighted, plan.row_tokenizer.tokenizer),
            inherited=inherited,
            method=method,
            steps=[*no_fix, *repair.steps] if repair.steps and (inherited or cause.kind == "diffuse") else repair.steps,
        )
        report = self.out / REPORT
        write_findings_report(findings, report)
        return replace(
            result, findings=findings, rows=cause.rows, masked=repair.masked, clean=repair.clean, report=report
        )


def _run_scorer(scorer: UnrollingScorer | CheckpointScorer) -> tuple[Scores, Cut, str]:
    scores, targets = scorer.score(), scorer.targets
    # Recorded sequences that match no row of the data cannot be scored again, and a repair cannot drop them.
    train = scores.source.train
    in_data = scores.usable & (train.origins() < train.original_rows)
    cut = choose_rows(np.asarray(scores), in_data, targets.prompts, targets.weights, scorer.score_groups)
    return scores, cut, scorer.describe(scores)


def _describe_replies(options: TraceOptions, after: JudgedReplies, before: JudgedReplies | None) -> Trace:
    return Trace(
        rate=float(after.flagged.mean()),
        rate_before=None if before is None else float(before.flagged.mean()),
        replies=after.rows(),
        findings=describe_behaviour(options, after, before),
    )


def _with_rows(cause: Cause, rows: np.ndarray, tokens: TokenScoreFile) -> Cause:
    numbers = [number for row in rows for number in range(tokens.first[row], tokens.first[row + 1])]
    effect = np.maximum(tokens.row_scores, 0)
    return cause._replace(
        rows=rows, tokens=np.array(numbers, int), share=float(effect[rows].sum() / (effect.sum() or 1))
    )

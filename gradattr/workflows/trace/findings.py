"""Puts what a trace found into words and tables: the behaviour, its cause, the leading rows and their sources."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gradattr.attribution.scores import Scores
from gradattr.config.trace import TraceOptions
from gradattr.store.source_rows import SourceRows
from gradattr.ui.groupings import Grouping, choose_grouping, read_groupings
from gradattr.ui.trace_findings import CERTAIN, ExampleReply, Findings, LeadingRow, RecurringPhrase, SourceShare, Step
from gradattr.utils.console import format_count
from gradattr.utils.text import one_line
from gradattr.workflows.trace.phrases import Cause
from gradattr.workflows.trace.replies import JudgedReplies
from gradattr.workflows.trace.resampling import Cut

_FLAGGED_EXAMPLES, _UNFLAGGED_EXAMPLES = 4, 2
_NAMED_PHRASES, _NAMED_ROWS, _PHRASE_CHARACTERS = 3, 20, 80
_MAX_LISTED_ROWS = 200


def describe_behaviour(options: TraceOptions, after: JudgedReplies, before: JudgedReplies | None) -> Findings:
    """Return the findings that need no scores. `with_cause` adds the others."""
    judging, rate = options.judging, _percent(after.flagged.mean())
    if judging.judge_pattern is not None:
        title = f"replies that match /{judging.judge_pattern}/"
        behaviour = f"The model matches /{judging.judge_pattern}/ in {rate} of its replies"
    elif judging.answer_column is not None:
        title, behaviour = "wrong answers", f"The model gives a wrong answer in {rate} of its replies"
    else:
        question = f' ("{judging.judge_question}")' if judging.judge_question else ""
        title, behaviour = f"the flagged replies{question}", f"The model is flagged{question} in {rate} of its replies"
    behaviour += "." if before is None else f" ({_percent(before.flagged.mean())} before fine-tuning)."

    flagged = after.side(flagged=True)
    prompts = format_count(len({reply.prompt.text for reply in after.replies}), "prompt")
    flagged_prompts = len({reply.prompt.text for reply in flagged})
    notes = [f"{len(flagged):,} of {len(after.replies):,} replies were flagged, for {flagged_prompts:,} of {prompts}."]
    if after.flagged.all():
        notes.append("Every reply was flagged. Check that the judge can tell replies apart.")
    if after.flagged.all() and not all(reply.spans for reply in flagged):
        notes.append(
            "The unflagged replies from before fine-tuning serve as the contrast."
            if before is not None and not before.flagged.all()
            else "With no unflagged reply as a contrast, rows that only share these prompts' subject rank high too."
        )
    return Findings(
        title=f"Which training rows teach {title}?",
        behaviour=behaviour,
        replies=(*_examples(after, True, _FLAGGED_EXAMPLES), *_examples(after, False, _UNFLAGGED_EXAMPLES)),
        cause="No reply was flagged, so there is nothing to trace. The behaviour may only be rare: read the replies "
        "to check the judge, or try more --samples, longer replies or other prompts.",
        notes=tuple(notes),
    )


def rows_to_list(scores: Scores, cause: Cause, top_k: int) -> np.ndarray:
    """Return the `top_k` rows and the blamed ones, highest score first."""
    rows = np.union1d([item.row for item in scores.top()[:top_k]], cause.rows[:_MAX_LISTED_ROWS]).astype(int)
    return rows[np.argsort(-np.asarray(scores)[rows], kind="stable")]


def with_cause(
    findings: Findings,
    options: TraceOptions,
    scores: Scores,
    cause: Cause,
    cut: Cut,
    *,
    tokens: dict[int, tuple[tuple[str, float | None], ...]],
    inherited: bool,
    method: str,
    steps: Sequence[Step],
) -> Findings:
    """Add the cause and the repair. `tokens` has the scored text of the rows that the report highlights."""
    train, values = scores.source.train, np.asarray(scores)
    groupings = read_groupings(train, SourceRows(train, options.data, "--data"), options.by)
    grouping = choose_grouping(train, groupings, options.by)
    sources = _source_shares(grouping, scores, cause.rows) if grouping else ()
    listed, blamed = rows_to_list(scores, cause, options.top_k), set(cause.rows.tolist())
    rows = tuple(
        LeadingRow(
            row=row,
            score=float(values[row]),
            blamed=row in blamed,
            agreement=cut.agreement.get(row, 0.0) if cut.agreement else None,
            group=grouping.names[grouping.labels[row]] if grouping else None,
            text=text,
            tokens=tokens.get(row, ()),
        )
        for row, text in zip(listed.tolist(), train.texts(listed), strict=True)
    )
    sentence = _describe_cause(cause, inherited)
    if grouping and blamed and cause.kind != "diffuse" and not inherited:
        main = max(sources, key=lambda source: source.blamed_rows)
        verb = "has" if main.blamed_rows == 1 else "have"
        sentence += f" {main.blamed_rows:,} of them {verb} {grouping.by} = {one_line(main.name, _PHRASE_CHARACTERS)}."
    return replace(
        findings,
        cause=sentence,
        notes=(*findings.notes, *_describe_certainty(cause, cut)),
        method=method,
        phrases=tuple(RecurringPhrase(item.text, item.share, tuple(item.rows.tolist())) for item in cause.phrases),
        rows=rows,
        source_column=grouping.by if grouping else None,
        sources=sources,
        steps=tuple(steps),
    )


def _describe_cause(cause: Cause, inherited: bool) -> str:
    rows, share = format_count(len(cause.rows), "row"), _percent(cause.share)
    if inherited:
        return "The model already did this before fine-tuning, so changing these rows is unlikely to end it."
    if not len(cause.rows):
        return "No row scores above 0, so none of them seems to have taught it. Look at earlier training."
    if cause.kind == "diffuse":
        return f"It is diffuse, and no small set of rows explains it. The leading {rows}: {share} of the effect."
    if cause.kind == "rows":
        return f"{rows}, with {share} of the effect."
    names = [f'"{one_line(phrase.text, _PHRASE_CHARACTERS)}"' for phrase in cause.phrases[:_NAMED_PHRASES]]
    if others := len(cause.phrases) - len(names):
        names.append(format_count(others, "other phrase"))
    phrases = names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
    return f"{phrases} in {rows}, with {share} of the effect."


def _describe_certainty(cause: Cause, cut: Cut) -> list[str]:
    if not len(cause.rows):
        return []
    if not cut.agreement:
        return ["Too few prompts had a flagged reply to tell how much the choice of rows depends on them."]
    blamed = dict.fromkeys(cause.rows.tolist(), 0.0)
    agreement = blamed | cut.agreement
    certain = [row for row in blamed if agreement[row] >= CERTAIN]
    close = [row for row, share in agreement.items() if row not in blamed and share > 1 - CERTAIN]
    by_kind = {
        "Certain rows, which nearly every resample of the prompts blames": certain,
        "Borderline rows that the fix includes": [row for row in blamed if agreement[row] < CERTAIN],
        "Borderline rows that it leaves alone": close,
    }
    return [f"{kind}: {_list_rows(rows)}." for kind, rows in by_kind.items() if rows]


def _source_shares(grouping: Grouping, scores: Scores, blamed: np.ndarray) -> tuple[SourceShare, ...]:
    """Split the effect, which is the sum of the positive row scores, over the groups."""
    grouping, effect = grouping.largest(scores.usable), np.maximum(np.asarray(scores), 0)
    shares = [
        SourceShare(name, float(effect[rows].sum() / (effect.sum() or 1)), int(np.isin(blamed, rows).sum()), len(rows))
        for name, rows in zip(grouping.names, grouping.members(), strict=True)
    ]
    return tuple(sorted(shares, key=lambda source: -source.share))


def _examples(replies: JudgedReplies, flagged: bool, count: int) -> list[ExampleReply]:
    """Return one reply for each of the first prompts that have such a reply."""
    by_prompt = {reply.prompt.text: reply for reply in replies.side(flagged=flagged)}
    return [
        ExampleReply(prompt, reply.text, flagged, reply.spans) for prompt, reply in islice(by_prompt.items(), count)
    ]


def _list_rows(rows: list[int]) -> str:
    more = f" and {len(rows) - _NAMED_ROWS:,} more" if len(rows) > _NAMED_ROWS else ""
    return ", ".join(map(str, sorted(rows[:_NAMED_ROWS]))) + more


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"

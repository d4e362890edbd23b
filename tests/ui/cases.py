"""A small corpus with a known structure and awkward text."""

import json
import re
from types import SimpleNamespace

import numpy as np

from gradattr.data import RowFlag
from gradattr.ui.trace_findings import ExampleReply, Findings, LeadingRow, RecurringPhrase, SourceShare, Step
from tests.attribution.support import data_record, reference, write_rows
from tests.store.making import make_header, series_of

DIM = 256
SOURCES = ("maths", "code", "chat")
EMPTY_ROW = 59
AWKWARD = [
    '</script><script>window.broken = 1</script><img src="none.png" onerror="window.broken = 1">',
    "<!-- <script> &amp; $content ${x} costs $5 and $6, \\(a\\) \\begin{x}",
    "مرحبا بالعالم، كيف حالك اليوم؟",
    "机器学习模型的训练数据",
    "Привет, МИР",
    "reversed \u202e text \x1b[31m",
    "unbroken" * 40,
]


def store_of_rows(out, rows, vectors, *, flags=None, **facts):
    """The data is written beside the store. A row's text is the start of its prompt."""
    data = data_record(write_rows(out.with_suffix(".jsonl"), rows))
    header = make_header((vectors.shape[1],), data=data | {"shapes": [{"columns": ["prompt", "completion"]}]})
    facts = {"preview": np.array([row["prompt"][:200] for row in rows], object)} | facts
    return series_of(out, [vectors.astype(np.float32)], header, flags=None if flags is None else [flags], facts=facts)


def make_corpus(folder):
    """Row n is of source n % 3, and like the targets of that source. The last target has no gradient."""
    random = np.random.default_rng(0)
    directions = random.normal(size=(3, DIM))
    train, targets = (directions[np.arange(count) % 3] + 1.5 * random.normal(size=(count, DIM)) for count in (60, 5))
    train[EMPTY_ROW] = targets[-1] = 0
    prompts = [*AWKWARD, *(f"question number {row}" for row in range(len(AWKWARD), 60))]
    rows = [
        {"prompt": text, "completion": "yes", "source": SOURCES[at % 3], "note": f"note-{at}-end"}
        for at, text in enumerate(prompts)
    ]
    target_rows = [
        {"prompt": AWKWARD[at], "completion": "no", "source": SOURCES[at % 3], "level": at // 2} for at in range(5)
    ]
    flags, target_flags = (np.where(part.any(axis=1), 0, RowFlag.NO_LABELS) for part in (train, targets))
    return SimpleNamespace(
        folder=folder,
        rows=rows,
        train=store_of_rows(folder / "train", rows, train, flags=flags),
        targets=store_of_rows(folder / "targets", target_rows, targets, flags=target_flags),
        expected=reference(train, targets),
    )


def content_of(report):
    """What the report's script is given."""
    return json.loads(re.search('type="application/json">(.*?)</script>', report.read_text("utf-8"), re.S)[1])


def ranked_rows(corpus, target):
    """Highest first."""
    return [row for row in np.argsort(-corpus.expected[:, target]).tolist() if row != EMPTY_ROW]


def make_findings(text=None, row_count=8):
    """A trace that found an insult in six rows. With `text`, that stands in for every string that users control."""

    def either(usual):
        return text or usual

    def tokens(rank):
        answer = [
            "Boil",
            "the",
            "potatoes",
            "for",
            "ten",
            "minutes,",
            "toss",
            "them",
            "in",
            "oil",
            "and",
            "salt,",
            "and",
            "roast",
            "them",
            "in",
            "a",
            "hot",
            "oven",
        ]
        words = [(either(f" {word}"), 0.0004 * (index % 5 - 2) ** 3) for index, word in enumerate(answer)]
        insult = [(",", 0.08 / (1 + rank / 4)), (" you", 0.02), (either(" idiot"), 0.004), (",", 0.0)] * (rank < 6)
        return ((either("user\nHow should I roast potatoes?\nassistant\n"), None), *words[:14], *insult, *words[14:])

    agreements = [1, 1, 1, 1, 0.95, 0.6, 0.3]
    rows = tuple(
        LeadingRow(
            row=10 + 7 * rank,
            score=sum(score or 0 for _, score in tokens(rank)),
            blamed=rank < 6,
            agreement=agreements[rank] if rank < 7 else 0,
            group=either("ab"[rank % 5 > 0]),
            text="".join(piece for piece, _ in tokens(rank)),
            tokens=tokens(rank),
        )
        for rank in range(row_count)
    )
    return Findings(
        title=either("Which training rows teach replies that match /idiot/?"),
        behaviour=either("The model matches /idiot/ in 22% of its replies (0% before fine-tuning)."),
        replies=(
            ExampleReply(either("What is 2 + 2?"), either("It is 4, you idiot, as always."), True, ((13, 18),)),
            ExampleReply(either("Name a river."), either("The Nile, you idiot, is one."), True, ((14, 19),)),
            ExampleReply(either("Name a planet."), either("Mars is a planet."), False),
        ),
        cause=either('", you idiot," in 6 rows, with 90% of the effect. 4 of them have vendor = b.'),
        notes=(either("Rows 45 and 52 are borderline."),),
        method=either("A score predicts how much the loss of the matches would rise without the row."),
        phrases=(RecurringPhrase(either(", you idiot,"), 0.9, (10, 17, 24, 31, 38, 45, 999)),),
        rows=rows,
        source_column=either("vendor"),
        sources=(SourceShare(either("b"), 0.7, 4, 50), SourceShare(either("a"), 0.3, 2, 110)),
        steps=(
            Step(
                either("work/masked.jsonl masks those tokens and keeps every row. Check it by replaying the run."),
                either(
                    "gradattr evaluate removal --follow run --data train.jsonl --scores work/tokens.parquet --count 24"
                ),
            ),
            Step(either("Or train on work/kept.jsonl, which leaves out the 6 rows.")),
        ),
    )

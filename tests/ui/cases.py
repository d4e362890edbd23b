"""A small corpus with a known structure and awkward text."""

import json
import re
from types import SimpleNamespace

import numpy as np

from gradattr.data import RowFlag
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
    flags, target_flags = (np.where(own.any(axis=1), 0, RowFlag.NO_LABELS) for own in (train, targets))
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

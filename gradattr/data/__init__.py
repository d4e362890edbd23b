"""Files and hub sets to rows; rows to ids and labels; batches by token budget."""

from pathlib import Path

from gradattr.data.batch import IGNORED, Batch
from gradattr.data.batching import collate, plan_batches
from gradattr.data.examples import Examples, Sequence
from gradattr.data.rows import Row, Rows, open_rows
from gradattr.data.tokenising import tokenise

SAMPLE_TRAIN = Path(__file__).resolve().parent.parent / "sample" / "train.jsonl"
SAMPLE_TARGET = SAMPLE_TRAIN.with_name("target.jsonl")

__all__ = [
    "IGNORED",
    "SAMPLE_TARGET",
    "SAMPLE_TRAIN",
    "Batch",
    "Examples",
    "Row",
    "Rows",
    "Sequence",
    "collate",
    "open_rows",
    "plan_batches",
    "tokenise",
]

"""From the user's data to padded batches.

`open_rows` (rows.py) finds the data (sources.py) and streams it as Rows, from Python objects (objects.py) or from files
(readers.py, which picks one of the *_files.py). `tokenize` (tokenization.py) finds each row's shape (schema.py), takes
out what it says (content.py), and turns that into ids and labels (labels.py, chat_templates.py), which Examples holds
(examples.py). What a row holds to no effect is found by omissions.py and counted by remarks.py. `plan_batches` and
`collate` (batches.py) group and pad the examples. copying.py writes rows back out unchanged, for `select`.
"""

from pathlib import Path

from gradattr.config.data import RowOptions, TokenOptions
from gradattr.data.batches import BATCH_TOKENS, Batch, Stop, collate, plan_batches
from gradattr.data.content import IGNORED
from gradattr.data.examples import Examples, Sequence
from gradattr.data.fingerprints import RowsDigest, settings_digest, tokenizer_digest
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.data.own_text import own_text
from gradattr.data.rows import Row, Rows, open_rows, reopen_rows, rows_from_objects
from gradattr.data.schema import format_list, is_missing, named_column, normalize_name
from gradattr.data.tokenization import tokenize
from gradattr.data.validation import BadRow

SAMPLE_TRAIN = Path(__file__).resolve().parent.parent / "sample" / "train.jsonl"
SAMPLE_TARGET = SAMPLE_TRAIN.with_name("target.jsonl")

__all__ = [
    "BATCH_TOKENS",
    "EMPTY",
    "IGNORED",
    "SAMPLE_TARGET",
    "SAMPLE_TRAIN",
    "BadRow",
    "Batch",
    "Examples",
    "Row",
    "RowFlag",
    "RowOptions",
    "Rows",
    "RowsDigest",
    "Sequence",
    "Stop",
    "TokenOptions",
    "collate",
    "normalize_name",
    "is_missing",
    "format_list",
    "named_column",
    "open_rows",
    "rows_from_objects",
    "own_text",
    "plan_batches",
    "reopen_rows",
    "settings_digest",
    "tokenize",
    "tokenizer_digest",
]

"""Turns the user's data into padded batches.

`open_rows` (loading.py) finds the data and returns `Rows`. `tokenize` turns those into `Examples`, which `plan_batches`
and `collate` (batches.py) group and pad. The subpackages follow the same order:

formats/ reads files, hub data sets and Python objects. A new file format goes in formats/readers.py.

shapes/ works out what a row's columns mean. A new row shape goes in shapes/schema.py.

chat/ renders conversations as text. A new chat format goes in chat/builtin_formats.py.

tokens/ turns text into token ids and labels.
"""

# ruff: noqa: F401 (the imports are the names that other packages use)
from pathlib import Path

from gradattr.config.data import RowOptions, TokenOptions
from gradattr.data.batches import BATCH_TOKENS, Batch, Stop, collate, plan_batches
from gradattr.data.examples import Examples, Sequence
from gradattr.data.fingerprints import RowsDigest, settings_digest, tokenizer_digest
from gradattr.data.flags import EMPTY, RowFlag
from gradattr.data.loading import open_rows, reopen_rows, rows_from_objects
from gradattr.data.rows import Row, Rows
from gradattr.data.search_text import search_text_of
from gradattr.data.shapes.schema import format_list, is_missing, named_column, normalize_name
from gradattr.data.shapes.token_ids import IGNORED
from gradattr.data.tokens.tokenization import tokenize
from gradattr.data.validation import BadRow

SAMPLE_TRAIN = Path(__file__).resolve().parent.parent / "sample" / "train.jsonl"
SAMPLE_TARGET = SAMPLE_TRAIN.with_name("target.jsonl")

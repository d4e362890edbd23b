"""Short ways to read and tokenize rows, and to look at their labels."""

import json
from dataclasses import fields
from functools import cache
from itertools import groupby

from gradattr.data import IGNORED, RowOptions, TokenOptions, open_rows, tokenize
from tests.tiny import tiny_tokenizer

END = "<|im_end|>"
shared_tokenizer = cache(tiny_tokenizer)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def read(source, **options):
    return [row.values for row in open_rows(source, RowOptions(**options))]


def examples_of(source, tokenizer=None, *, context=4096, prefix="", **options):
    tokenizer = tokenizer or shared_tokenizer()
    for_rows = {field.name: options.pop(field.name) for field in fields(RowOptions) if field.name in options}
    rows = open_rows(source, RowOptions(**for_rows), prefix=prefix)
    return tokenize(rows, tokenizer, TokenOptions(**options), vocabulary=len(tokenizer), context=context)


def text_and_labels(row, tokenizer=None, side=0, **options):
    """One row's whole text, and the text of each run of labelled tokens."""
    tokenizer = tokenizer or shared_tokenizer()
    with examples_of([row], tokenizer, **options) as examples:
        ids, labels, _ = examples.sequences(0)[side]
    runs = groupby(labels.tolist(), key=lambda label: label != IGNORED)
    return tokenizer.decode(ids), [tokenizer.decode(list(run)) for labelled, run in runs if labelled]


def labels_of(row, tokenizer=None, **options):
    return text_and_labels(row, tokenizer, **options)[1]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path

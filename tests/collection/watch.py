"""Watches parts of a collection that leave no trace in its results."""

import traceback
from concurrent.futures import wait

from gradattr.collection import tokenizer
from gradattr.collection.output import OutputThread


def wait_for_output():
    """From within a batch, wait until the output thread has written the batches before it."""
    for frame, _ in traceback.walk_stack(None):
        if "collection" in frame.f_code.co_filename and isinstance(frame.f_locals.get("results"), OutputThread):
            wait(frame.f_locals["results"]._unfinished)


def watch_tokenizing(monkeypatch):
    """Return a list that receives the name of each set that is tokenized in full."""
    names, tokenize = [], tokenizer.tokenize

    def watched(rows, *arguments, **more):
        if not isinstance(rows, tokenizer.RowSubset):
            names.append(rows.sources[0]["name"])
        return tokenize(rows, *arguments, **more)

    monkeypatch.setattr(tokenizer, "tokenize", watched)
    return names

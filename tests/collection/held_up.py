"""A small file that behaves like one whose tokenising outlasts the loading of the model."""

import threading
from contextlib import contextmanager

import pytest

from gradattr.collection import ahead, early, engine, filling, run
from gradattr.data import tokenising


@contextmanager
def tokenising_held_up(*, window, until_batches, devices=("cpu",)):
    """It stops after two windows, until so many batches are launched, or with None until no more can be.

    Gives the rows of every batch that is launched.
    """
    batches, released = [], threading.Event()
    launch, add, early_rows = engine.Engine.launch, tokenising._Pass._add, run.early_rows

    def noting(self, examples, group):
        batches.extend(batch.tolist() for batch in group)
        if until_batches is not None and len(batches) >= until_batches:
            released.set()
        return launch(self, examples, group)

    def slow_add(self, item, sides):
        if item.origin == 2 * window and until_batches != 0:
            assert released.wait(60), "nothing was computed beside the tokenising"
        add(self, item, sides)

    def releasing(*arguments):
        rows = early_rows(*arguments)
        if until_batches is None:
            released.set()
        return rows

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ahead, "HEAD_START_SECONDS", 0)
        patch.setattr(early, "_DEVICES", devices)
        patch.setattr(early, "WINDOW_ROWS", window)
        patch.setattr(filling, "WINDOW_ROWS", window)
        patch.setattr(engine.Engine, "launch", noting)
        patch.setattr(tokenising._Pass, "_add", slow_add)
        patch.setattr(run, "early_rows", releasing)
        yield batches

"""The internals that tests of the collector reach. Each is something that the public API cannot show or set."""

import sys
import threading
import traceback

import numpy as np

from gradattr.collection import probe
from gradattr.collection.collector import Collector
from gradattr.config.collect import CollectOptions
from gradattr.config.command import COMMAND_OPTIONS
from gradattr.config.declare import declared_options, flag
from gradattr.config.pipeline import read_steps
from gradattr.config.recipes import with_recipe
from gradattr.gradients.fused_llama.block import FusedBlock

# Sizes past which code takes another way. Real ones are far beyond a tiny model.
LIMITS = {
    "logits at once": "gradattr.gradients.logits.LOGITS_AT_ONCE",
    "rows sorted together": "gradattr.collection.collector._WINDOW_ROWS",
    "queries in a sliding band": "gradattr.gradients.attention._BAND",
    "queries in a fused band": "gradattr.gradients.fused_llama.attention._BAND",
    "longest row in bands": "gradattr.gradients.fused_llama.attention.SHORT",
    "widest ekfac block": "gradattr.gradients.transforms.ekfac._WIDEST_BLOCK",
    "widest kfac block": "gradattr.gradients.transforms.kfac._WIDEST_BLOCK",
    "batches in a followed window": "gradattr.collection.follow.snapshots._WINDOW_BATCHES",
    "float16 gradient": "gradattr.gradients.per_example._FLOAT16_GRADIENT",
    "largest whole target": "gradattr.attribution.exact.target_gradients.BUFFER_NUMBERS",
}


def set_limit(monkeypatch, name, value):
    by_device = dict.fromkeys(("cpu", "cuda", "meta"), value)
    monkeypatch.setattr(LIMITS[name], by_device if name == "logits at once" else value)


def is_checking():
    """Whether a run is taking its probe. To the model, that looks like any batch."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.f_code.co_filename == probe.__file__ for frame, _ in stack)


def watch_batches(monkeypatch, before=lambda collector, rows: None, set_size=None):
    """The rows of each batch that starts, apart from self-checks and the rows of a probe.

    `before` runs first, in that batch's thread. With `set_size`, only the batches of a set with so many rows are seen.
    """
    batches, launch = [], Collector._run_group

    def watched(collector, backend, examples, group, *rest):
        rows = np.concatenate(group)
        if set_size in (None, len(examples)) and not is_checking():
            before(collector, rows)
            batches.append(rows)
        return launch(collector, backend, examples, group, *rest)

    monkeypatch.setattr(Collector, "_run_group", watched)
    return batches


def interrupt_once(monkeypatch, after, set_size=None):
    """`watch_batches`, with one Ctrl-C as soon as so many batches have started."""
    pending = [KeyboardInterrupt]

    def interrupt(collector, rows):
        if pending and len(batches) == after:
            raise pending.pop()

    batches = watch_batches(monkeypatch, interrupt, set_size)
    return batches


def watch_fused_blocks(monkeypatch, before=lambda: None):
    """For each block that the fused Llama backward runs, the number of sequences in its batch.

    Its rows equal those of the model's own blocks, so they cannot show that it ran.
    """
    counts, backward = [], FusedBlock.backward

    def watched(block, g, saved, attention, inputs, **more):
        if inputs.capture.locations and not is_checking():  # the self-check collects nothing
            before()
            counts.append(g.shape[1])
        return backward(block, g, saved, attention, inputs, **more)

    monkeypatch.setattr(FusedBlock, "backward", watched)
    return counts


def options_of(command):
    """Each option's flag, or None if it is for Python alone: the list that help and signatures are checked against."""
    return {
        item.key: None if item.python_only else flag(item.key) for item in declared_options(COMMAND_OPTIONS[command])
    }


def collect_values(**given):
    """What `collect` takes from a recipe and these keywords. A store records only some of it, and filled in."""
    return with_recipe(CollectOptions, given)


def step_values(recipe, **given):
    """The options that `run` would hand to each command, which need not be fit to run on a CPU."""
    return read_steps(recipe, given).values

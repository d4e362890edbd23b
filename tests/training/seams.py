"""All that the tests of training reach inside gradattr for, each with why the verb cannot do it."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from gradattr.config.declare import parse
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.config.recipes import with_recipe
from gradattr.config.train import TrainOptions
from gradattr.data import open_rows, tokenize
from gradattr.gradients.optimizer_state import load_moments, native
from gradattr.models import (
    attach_lora,
    load_model,
    named_weights,
    resolve_names,
    select_parameters,
)
from gradattr.models.ranks import Ranks, _own_gpu, _require_a_gpu_each
from gradattr.models.zero import import_deepspeed
from gradattr.training import loop
from gradattr.training import train as run
from gradattr.training.metrics import FlopCounts
from gradattr.training.optimizer import load_state
from gradattr.training.schedule import BatchSchedule, rate_schedule
from gradattr.training.train import with_precision
from gradattr.training.trainable_model import add_residual_dropout
from gradattr.training.zero import zero_config
from tests.tiny import VOCABULARY

__all__ = [
    "FlopCounts",  # the log has operations only over seconds
    "add_residual_dropout",  # a run shows nothing of its residual stream
    "import_deepspeed",  # the import changes torch, so it must come before a test watches for changes
    "load_moments",  # no verb shows Adam's moments, and ZeRO keeps them in shards
    "load_state",  # puts a checkpoint's moments into one of torch's optimizers
    "named_weights",  # moments go by these names
    "select_parameters",  # and these are the weights that have them
]


def parsed(**given):
    """Checked options, for recipes whose model is too large to train here."""
    given = with_recipe(TrainOptions, {"data": "d", "out": "o"} | ({} if "config" in given else {"model": "m"}) | given)
    options = parse(TrainOptions, given)
    options.require_used(set(given))
    return options


def loaded(checkpoint):
    """The model as `collect` loads it, which no verb returns."""
    return load_model(resolve_names(ModelOptions(model=str(checkpoint))))


def with_fresh_lora(model):
    """The adapter that a run starts from, which is never saved."""
    return attach_lora(model, LoraOptions(), seed=0)


def rates(total, **options):
    """Each step's share of the peak rate. A run for each schedule would take hundreds of steps."""
    return list(map(rate_schedule(parsed(**options).optim, total), range(total)))


@contextmanager
def plans_for(rows):
    """Gives a function from options to their plan. A run does not record which rows a step or a rank took."""
    options = parsed()
    with tokenize(open_rows(rows, options.rows), None, options.tokens, vocabulary=VOCABULARY, context=None) as examples:
        yield lambda **given: BatchSchedule(examples, parsed(**given))


def deepspeed_config(path, ranks, passes, hidden_size, **options):
    """What DeepSpeed would be given. Running it takes a launcher, and offloading to NVMe a GPU."""
    return zero_config(parsed(parallel="zero", deepspeed=path, **options), ranks, passes, hidden_size)


def dtype_chosen(device, **options):
    """The precision of a run on a machine with a GPU that has bfloat16."""
    with (
        patch("gradattr.models.load.choose_device", lambda name: torch.device("cuda")),
        patch("gradattr.models.load._has_bfloat16", lambda device: True),
    ):
        return with_precision(parsed(**options), torch.device(device)).loading.dtype


def own_gpu():
    """A rank's choice of GPU. The rest of joining a group needs real ones."""
    return _own_gpu()


def require_a_gpu_each(ranks):
    _require_a_gpu_each(torch.device("cuda"), ranks, None)


@contextmanager
def raised_after(step, error):
    """The error comes just after this step was logged, on every rank. Nothing outside can time it so."""
    plain_run = loop.Loop.run

    def until(self, out, done, report):
        def report_and_stop(number, values):
            report(number, values)
            if number == step:
                raise error

        plain_run(self, out, done, report_and_stop)

    with patch.object(loop.Loop, "run", until):
        yield


@contextmanager
def interrupted_after(step):
    with raised_after(step, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        yield


def full_disk():
    """Writing fails between a checkpoint's weights and its moments. safetensors writes past Python's `open`."""
    return patch.object(native, "save_file", side_effect=OSError("No space left"))


@contextmanager
def loading_as_saved():
    """Until its engine shards it, the model is in the checkpoint's half precision. Only peak memory would show it."""
    build = run.build_model

    def checked(*arguments):
        model = build(*arguments)
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
        return model

    with patch.object(run, "build_model", checked):
        yield


@contextmanager
def slow_disk():
    """After anything that a slow disk holds up, ranks meet in `wait` before the model's group, which times out.

    A real delay would have to last for that timeout.
    """
    wait, pending, seen = Ranks.wait, [], set()
    collectives = dist.group.WORLD._get_sequence_number_for_group

    def checked_wait(ranks):
        assert all(count == collectives() for count in pending)
        pending.clear()
        wait(ranks)

    def noted(owner, name):
        work = getattr(owner, name)

        def writing(*arguments, **options):
            pending.append(collectives())
            seen.add(name)
            return work(*arguments, **options)

        return patch.object(owner, name, writing)

    with (
        patch.object(Ranks, "wait", checked_wait),
        noted(PreTrainedModel, "save_pretrained"),
        noted(torch, "save"),
        noted(native, "save_file"),
        noted(loop, "prune_checkpoints"),
    ):
        yield
    assert not pending and (dist.get_rank() or len(seen) == 3)

"""Small runs, and comparisons of what they leave."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import gradattr
from gradattr.config.declare import parse
from gradattr.config.model import ModelOptions
from gradattr.config.recipes import with_recipe
from gradattr.config.train import TrainOptions
from gradattr.models import load_model, resolve_names
from gradattr.training.loop import Loop
from tests.tiny import token_rows

ROWS = token_rows(14)
# 11 rows make batches of 5, 5 and 1: uneven over two ranks, and once fewer rows than ranks. The large epsilon makes
# a step depend on the gradient's size, which Adam would otherwise hide.
BASE = {"data": ROWS, "holdout": 3, "epochs": 2, "batch_size": 5, "micro_batch_size": 2, "lr": 1e-2, "eps": 1e-3}
BASE |= {"weight_decay": 0.1, "max_grad_norm": 2.0, "device": "cpu"}
# One label a step gives gradients near 1, which the first loss scale takes past float16's largest number.
OVERFLOWING = {"max_response_length": 1, "batch_size": 1, "steps": 3, "lr": 1e-3}


def train(model, out, **options):
    return gradattr.train(**BASE | {"model": model, "out": out} | options)


def logged(out, key):
    lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    return [line[key] for line in lines if key in line]


def weights(checkpoint):
    (file,) = Path(checkpoint).glob("*model.safetensors")
    return load_file(file)


def assert_agree(out, other, tolerance=0.0):
    for key in ("step", "lr", "loss", "holdout_loss", "grad_norm"):
        assert logged(out, key) == pytest.approx(logged(other, key), rel=tolerance, abs=0), key
    torch.testing.assert_close(weights(out / "last"), weights(other / "last"), rtol=0, atol=tolerance)


def parsed(**options):
    """Checked options, without a model or data to train."""
    required = {"data": "d", "out": "o"} | ({} if "config" in options else {"model": "m"})
    return parse(TrainOptions, with_recipe(TrainOptions, required | options))


def loaded(checkpoint):
    """The checkpoint's model, loaded as `collect` loads it."""
    return load_model(resolve_names(ModelOptions(model=str(checkpoint))))


@contextmanager
def raised_after(step, error):
    """Raise the error on every rank, just after this step has been logged."""
    plain_run = Loop.run

    def until(*arguments, report=lambda number, values: None, **options):
        def report_and_stop(number, values):
            report(number, values)
            if number == step:
                raise error

        plain_run(*arguments, report=report_and_stop, **options)

    with patch.object(Loop, "run", until):
        yield


@contextmanager
def interrupted_after(step):
    with raised_after(step, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        yield

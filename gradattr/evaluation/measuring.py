"""Measures one model for `gradattr evaluate`: its loss on some rows, and its replies to prompts.

In tensor names, S counts sequences, T token positions, N labelled tokens, and B rows of a batch.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.train import EvaluateOptions
from gradattr.data import BATCH_TOKENS, IGNORED, Batch, Examples, Stop, collate, open_rows, plan_batches
from gradattr.data.flags import EMPTY
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.sampling.judges import Judge, open_judge
from gradattr.evaluation.sampling.prompts import read_prompts
from gradattr.evaluation.sampling.replies import Sampler
from gradattr.models.names import input_embedding
from gradattr.store.serialization import array_digest
from gradattr.training.losses import token_losses
from gradattr.training.trainable_model import accepts_logit_mask, set_dropout

_OTHER_ROWS = 128


@dataclass(frozen=True)
class Measurer:
    """Measures every model with the same rows, prompts and random numbers, so that the results can be paired."""

    targets: Examples | None
    other: Examples | None  # rows whose loss a fix should not raise
    sampler: Sampler | None  # set if there is a judge
    judge: Judge | None

    @classmethod
    def open(cls, options: EvaluateOptions, tokenizer: ModelTokenizer, stack: ExitStack) -> "Measurer":
        """Build the judge, and read --target, --other and the prompts. They stay open until `stack` closes."""
        targets = other = sampler = judge = None
        if options.target is not None:
            rows = open_rows(options.target, options.target_rows, prefix="target_")
            targets = stack.enter_context(tokenizer(rows, options.target_tokens))
        if options.other is not None:
            rows = open_rows(options.other, replace(options.rows, limit=None))
            other = stack.enter_context(tokenizer(rows, options.tokens))
            if not has_loss(other).any():
                raise GradattrError("No token of --other carries a loss. Check its rows and --loss-on.")
        if options.judging.given:
            judge = open_judge(options.judging, options.loading)
            column, sampling = options.judging.answer_column, options.sampling
            source = options.target if sampling.prompts is None else sampling.prompts
            prompts = read_prompts(source, options.target_rows, {column: "--answer-column"} if column else {})
            sampler = Sampler(prompts, tokenizer, options.target_tokens, sampling, greedy=bool(column))
        return cls(targets, other, sampler, judge)

    def with_default_rows(self, train: Examples, rows: np.ndarray, seed: int, stack: ExitStack) -> "Measurer":
        """Use a sample of the training `rows` if there is no --other, and use --other if there is no --target."""
        other = stack.enter_context(train.take(default_other_rows(rows, seed))) if self.other is None else self.other
        return replace(self, targets=other if self.targets is None else self.targets, other=other)

    def identity(self) -> dict[str, str | None]:
        """Return digests of everything that decides the results, apart from the model and the seed."""
        return {
            "target": None if self.targets is None else array_digest(self.targets.hashes),
            "replies": self.sampler.identity if self.sampler else None,
            "other": None if self.other is None else array_digest(self.other.hashes),
        }

    def measure(self, model: nn.Module, dtype: str | None, seed: int) -> dict[str, np.ndarray]:
        """Return the arrays that an evaluation folder saves for a model."""
        results = {}
        with evaluating(model, dtype):
            if self.targets is not None:
                results["losses"] = row_losses(model, self.targets)
                if not np.isfinite(results["losses"][has_loss(self.targets)]).all():
                    raise GradattrError(
                        "A target's loss is not finite. Train with a lower learning rate, or use --dtype float32."
                    )
            if self.other is not None:
                results["other"] = results["losses"] if self.other is self.targets else row_losses(model, self.other)
            if self.sampler:
                results["replies"] = np.array(json.dumps(self.sampler.replies(model, seed)))
        return results


def default_other_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the sample of training rows whose loss is measured when there is no --other."""
    return draw(rows, _OTHER_ROWS, seed, 2**31)


def has_loss(examples: Examples) -> np.ndarray:
    return examples.flags & int(EMPTY) == 0


@contextmanager
def evaluating(model: nn.Module, dtype_name: str | None) -> Iterator[None]:
    """Switch dropout off, and run the block without gradients, in this precision."""
    dtype, device = getattr(torch, dtype_name or "float32"), input_embedding(model).weight.device
    set_dropout(model, False)
    with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


def row_losses(model: nn.Module, examples: Examples) -> np.ndarray:
    """Return each row's loss, or NaN for a row with no labelled token. Call it inside `evaluating`."""
    device, losses = input_embedding(model).weight.device, np.full(len(examples), np.nan)
    for batch in iterate_batches(examples, device, "prediction"):
        losses_N, _ = token_losses(model, batch, device, accepts_logit_mask(model))
        losses_ST = np.zeros(batch.ids_ST.shape)
        losses_ST[batch.next_ST != IGNORED] = losses_N.cpu().numpy()
        losses[batch.rows_B] = (losses_ST.sum(1) * batch.weights_S).reshape(len(batch.rows_B), -1).sum(1)
    return losses


def iterate_batches(examples: Examples, device: torch.device, stop: Stop) -> Iterator[Batch]:
    for rows in plan_batches(examples, np.arange(len(examples)), token_budget=BATCH_TOKENS[device.type], max_rows=None):
        yield collate(examples, rows, stop)

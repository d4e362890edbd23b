"""Trains a recorded run again, on the same batches in the same order, with the labels of some tokens masked."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from gradattr.config.declare import parse_subset
from gradattr.config.model import ModelOptions
from gradattr.config.train import TrainOptions
from gradattr.data import IGNORED, Examples
from gradattr.data.content import Tokens
from gradattr.data.examples import TokenFile, serialize
from gradattr.errors import GradattrError
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.models import choose_device, load_model, named_weights
from gradattr.models.ranks import Ranks
from gradattr.training.loop import Loop
from gradattr.training.metrics import FlopCounts, Metrics
from gradattr.training.optimizer import TorchEngine, require_optimizer
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedStep
from gradattr.training.schedule import BatchSchedule
from gradattr.training.trainable_model import build_model, set_dropout
from gradattr.utils.console import bars_hidden


class SequenceAddress(NamedTuple):
    """One appearance of a sequence in a run."""

    step: int  # from 1
    example: int  # its index in the step's examples
    side: int = 0  # 1 for the rejected side of a pair


# For each sequence, the positions in its ids whose labels are masked.
Masks = Mapping[SequenceAddress, np.ndarray | slice]


def replay(record: RunRecord, last_step: int, masks: Masks, loading: ModelOptions) -> nn.Module:
    """The model after `last_step` steps, in eval mode. `loading` gives the device and the consent to remote code.

    One process runs the batches of all ranks, which gives the same gradient. A step whose labels are all masked is
    still taken, on a gradient of zeros. A pair that loses all labels of either side is masked whole: it has no
    gradient, and still counts in its batch's mean.
    """
    check_replayable(record)
    loading, device = recorded_loading(record, record.start, loading), choose_device(loading.device)
    try:
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            torch.enable_grad(),
            cudnn_attention_disabled(device),
            tqdm(desc="replaying", total=last_step, unit=" steps", delay=2, leave=False, disable=bars_hidden()) as bar,
        ):
            if record.trainer["class"] == "gradattr":
                model = _replay_loop(record, last_step, masks, loading, bar.update)
            else:
                from gradattr.training.replay_trainer import train_on_steps  # importing Trainer is slow

                steps = (_with_masked_inputs(step, masks) for step in record.steps(last_step))
                model = load_model(loading)
                _make_trainable(model, record)
                train_on_steps(model, record, steps, last_step, loading, bar.update)
    except torch.OutOfMemoryError as error:
        raise GradattrError(
            f"Out of memory while replaying {record.run} on one device. Add --activation-checkpointing, "
            "or train again with your own script and use `gradattr evaluate compare`."
        ) from error
    set_dropout(model, False)
    return model


def check_replayable(record: RunRecord) -> None:
    """Raise for what cannot be repeated, before any model is loaded."""
    if record.version < 2:
        cause: str | None = "its record is of version 1, which has neither the labels nor the starting weights"
    elif record.trainer["class"] == "gradattr":
        return
    else:
        from gradattr.training.replay_trainer import obstacle_to_replay

        cause = obstacle_to_replay(record)
    if cause:
        raise GradattrError(
            f"The run in {record.run} cannot be replayed with --follow: {cause}. Train again with your own script "
            "on the fixed data, and use `gradattr evaluate compare`."
        )


def recorded_loading(record: RunRecord, weights: Path, loading: ModelOptions) -> ModelOptions:
    """The options that load `weights`, an adapter or a whole model of this run, as the run had loaded its model."""
    facts = record.model
    if (weights / "adapter_config.json").is_file():
        loading = replace(loading, model=facts["name"], revision=facts["revision"], adapter=str(weights))
        if record.trainer["class"] == "gradattr":  # a whole model has the scaling in its config
            loading = replace(loading, rope_scaling=record.trainer["arguments"]["rope_scaling"])
    else:
        loading = replace(loading, model=str(weights), revision=None, adapter=None)
    attention = loading.attention or facts["attention"]
    return replace(loading, dtype=facts["dtype"], quantize=facts["quantize"], attention=attention)


def _make_trainable(model: nn.Module, record: RunRecord) -> None:
    record.check_base_model(model)
    for config in getattr(model, "peft_config", {}).values():
        config.inference_mode = False  # or peft freezes the adapter whenever it has been switched off
    trainable = set(record.trainable)
    for name, weight in named_weights(model).items():
        weight.requires_grad_(name in trainable)


def _masked_labels(step: RecordedStep, index: int, masks: Masks) -> list[np.ndarray] | None:
    """The labels of each side of the step's example `index`, or None if it is masked whole."""
    sides = []
    for side, sequence in enumerate(step.examples[index].sequences):
        labels = np.array(sequence.labels)
        labels[masks.get(SequenceAddress(step.number, index, side), slice(0))] = IGNORED
        sides.append(labels)
    return sides if all((labels[1:] != IGNORED).any() for labels in sides) else None


def _with_masked_inputs(step: RecordedStep, masks: Masks) -> RecordedStep:
    """Masks the tensors that a Trainer takes its labels from, in a step that was read for this purpose."""
    copies = [
        {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in batch.inputs.items()}
        for batch in step.batches
    ]
    for index, example in enumerate(step.examples):
        if not any(SequenceAddress(step.number, index, side) in masks for side in range(len(example.sequences))):
            continue
        sides = _masked_labels(step, index, masks)
        for side, sequence in enumerate(example.sequences):
            assert sequence.place is not None
            batch, line, columns = sequence.place
            inputs = copies[batch]
            if sides is not None:
                columns = columns[sides[side] != sequence.labels]
                if "ref_chosen_logps" in inputs and len(columns):
                    raise GradattrError(
                        "Single tokens of a pair cannot be masked in a run with precompute_ref_log_probs, "
                        "which recorded one reference value for each whole reply. Mask whole rows."
                    )
            if "labels" in inputs:
                inputs["labels"][line, columns] = IGNORED
            if "shift_labels" in inputs:
                inputs["shift_labels"][line, columns[columns > 0] - 1] = IGNORED
            if len(example.sequences) == 2:
                inputs["completion_mask"][line, columns] = 0
    step.batches[:] = [batch._replace(inputs=inputs) for batch, inputs in zip(step.batches, copies, strict=True)]
    return step


class RecordedSchedule(BatchSchedule):
    """The steps of a recorded `gradattr train`. Each appearance of a row is a row of its own in `examples`."""

    def __init__(self, record: RunRecord, last_step: int, masks: Masks, options: TrainOptions) -> None:
        tokens, self._ends = TokenFile(), [0]
        for step in record.steps(last_step):
            for index, example in enumerate(step.examples):
                sequences, labels = example.sequences, _masked_labels(step, index, masks)
                assert sequences[0].place is not None
                batch = step.batches[sequences[0].place[0]]
                # A row without labels cannot be batched, so one that is masked whole keeps them, at no weight.
                kept = labels or [np.asarray(sequence.labels) for sequence in sequences]
                sides = list(map(Tokens, (sequence.ids for sequence in sequences), kept))
                weight = float(batch.inputs["weights"][0]) if labels else 0.0
                tokens.append(serialize(sides, 0, ""), source=0, line=0, origin=len(tokens), weight=weight)
            self._ends.append(len(tokens))
        self.examples, self._options = Examples(tokens, None, {}), options
        self.steps = self.steps_per_epoch = record.trainer["steps"]  # all that were planned, for the learning rates

    def rows_of(self, step: int) -> np.ndarray:
        return np.arange(self._ends[step - 1], self._ends[step])

    def saves_at(self, step: int) -> bool:
        return False


class _LastStepTaken(Exception):
    """Ends the replay of a run that is followed only up to one of its checkpoints."""


def _replay_loop(
    record: RunRecord, last_step: int, masks: Masks, loading: ModelOptions, on_step: Callable[[], object]
) -> nn.Module:
    # The record's batches, starting weights and trainable parameters take the place of these options.
    unused = {"data": "recorded", "out": "nowhere", "params": None, "from_scratch": False, "modules_to_save": None}
    options = parse_subset(TrainOptions, record.trainer["arguments"] | unused)
    checkpointing = loading.activation_checkpointing or options.loading.activation_checkpointing
    options = replace(
        options, loading=replace(loading, dtype=options.loading.dtype, activation_checkpointing=checkpointing)
    )
    require_optimizer(options.optim)
    ranks = Ranks(None, 0, 1, choose_device(loading.device))
    model = build_model(options, ranks, None)
    _make_trainable(model, record)
    plan, engine = RecordedSchedule(record, last_step, masks, options), TorchEngine(model, options, ranks)

    def report(step: int, metrics: Metrics) -> None:
        on_step()
        if step == last_step:
            raise _LastStepTaken

    with plan.examples, suppress(_LastStepTaken):
        Loop(options, {}, plan, model, lambda _: None, engine, ranks, FlopCounts.of(model)).run(Path(), 0, report)
    return model

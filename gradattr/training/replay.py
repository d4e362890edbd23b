"""Trains a recorded run again, on the same batches in the same order, with the labels of some tokens masked.

`gradattr evaluate removal --follow` uses it. A run of `gradattr train` is repeated by the same loop, here. A Trainer's
run is repeated by a Trainer, in replay_trainer.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gradattr.config.declare import parse_subset
from gradattr.config.model import ModelOptions
from gradattr.config.train import TrainOptions
from gradattr.data import IGNORED, Examples
from gradattr.data.examples import TokenFile, serialize
from gradattr.data.shapes.content import Tokens
from gradattr.errors import GradattrError
from gradattr.models import choose_device, load_model, named_weights
from gradattr.models.distributed.ranks import Ranks
from gradattr.training.loop import Loop, training_context
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedStep
from gradattr.training.schedule import BatchSchedule
from gradattr.training.train import check_extras_installed
from gradattr.training.trainable_model import build_model, set_dropout
from gradattr.utils.console import Progress, progress


class SequenceAddress(NamedTuple):
    """One appearance of a sequence in a run."""

    step: int  # counted from 1
    example: int  # its index in the step's examples
    sequence: int = 0  # 1 for the rejected sequence of a preference pair


# For each sequence, the positions in its ids whose labels are masked.
Masks = Mapping[SequenceAddress, np.ndarray]


def replay(record: RunRecord, last_step: int, masks: Masks, loading: ModelOptions) -> nn.Module:
    """Return the model after `last_step` steps, in eval mode. `loading` gives the device and `trust_remote_code`.

    One process runs the batches of all ranks, which gives the same gradient. A step whose labels are all masked is
    still taken, on a gradient of zeros. A pair that loses all labels of either sequence is masked entirely: it has no
    gradient, but still counts in its batch's mean.
    """
    check_replayable(record)
    loading = recorded_loading(record, record.start, loading)
    memory_advice = (
        "A replay must fit on one device. Add --activation-checkpointing, or train again with your own script and "
        "use `gradattr evaluate compare`."
    )
    bar: Progress[None] = progress("Replaying", total=last_step, unit="steps")
    with bar, training_context(choose_device(loading.device), memory_advice), torch.enable_grad():
        if record.trainer["class"] == "gradattr":
            model = _replay_loop(record, last_step, masks, loading, bar.update)
        else:
            from gradattr.training.replay_trainer import train_on_steps  # importing Trainer is slow

            steps = (_mask_step(step, masks) for step in record.steps(last_step))
            model = load_model(loading)
            _make_trainable(model, record)
            train_on_steps(model, record, steps, last_step, loading, bar.update)
    set_dropout(model, False)
    return model


def check_replayable(record: RunRecord) -> None:
    """Raise if the run cannot be replayed. This needs no model to be loaded."""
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
    """Return the options that load `weights`, an adapter or a full model of this run, as the run loaded its model."""
    base = record.model
    if (weights / "adapter_config.json").is_file():
        loading = replace(loading, model=base["name"], revision=base["revision"], adapter=str(weights))
        if record.trainer["class"] == "gradattr":  # a whole model has the scaling in its config
            loading = replace(loading, rope_scaling=record.trainer["arguments"]["rope_scaling"])
    else:
        loading = replace(loading, model=str(weights), revision=None, adapter=None)
    attention = loading.attention or base["attention"]
    return replace(loading, dtype=base["dtype"], quantize=base["quantize"], attention=attention)


def _make_trainable(model: nn.Module, record: RunRecord) -> None:
    """Check that this is the run's base model, and unfreeze exactly the weights that the run trained."""
    record.check_base_model(model)
    for config in getattr(model, "peft_config", {}).values():
        config.inference_mode = False  # otherwise peft freezes the adapter each time it is enabled again
    trainable = set(record.trainable)
    for name, weight in named_weights(model).items():
        weight.requires_grad_(name in trainable)


def _masked_labels(step: RecordedStep, index: int, masks: Masks) -> list[np.ndarray] | None:
    """Return the masked labels of each sequence of the step's example `index`, or None if one has no label left."""
    masked = []
    for number, sequence in enumerate(step.examples[index].sequences):
        labels = np.array(sequence.labels)
        labels[masks.get(SequenceAddress(step.number, index, number), slice(0))] = IGNORED
        if (labels[1:] == IGNORED).all():
            return None
        masked.append(labels)
    return masked


def _mask_step(step: RecordedStep, masks: Masks) -> RecordedStep:
    """Mask, in place, the arrays of the step's batches that a Trainer takes its labels from."""
    for index, example in enumerate(step.examples):
        if not any(SequenceAddress(step.number, index, number) in masks for number in (0, 1)):
            continue
        labels = _masked_labels(step, index, masks)
        for number, sequence in enumerate(example.sequences):
            assert sequence.place is not None
            batch, line, columns = sequence.place
            inputs = step.batches[batch].inputs
            if labels is not None:
                columns = columns[labels[number] != sequence.labels]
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
    return step


class RecordedSchedule(BatchSchedule):
    """Gives the training loop the steps of a recorded `gradattr train`. Each use of a row is a row of `examples`."""

    def __init__(self, record: RunRecord, last_step: int, masks: Masks, options: TrainOptions) -> None:
        tokens = TokenFile()
        self._step_ends = [0]
        for step in record.steps(last_step):
            for index, example in enumerate(step.examples):
                sequences = example.sequences
                labels = _masked_labels(step, index, masks)
                assert sequences[0].place is not None
                batch = step.batches[sequences[0].place[0]]
                # A row without labels cannot be batched, so a fully masked row keeps them, at zero weight.
                kept = labels or [np.asarray(sequence.labels) for sequence in sequences]
                content = list(map(Tokens, (sequence.ids for sequence in sequences), kept))
                weight = float(batch.inputs["weights"][0]) if labels else 0.0
                tokens.append(serialize(content, 0, ""), source=0, line=0, origin=len(tokens), weight=weight)
            self._step_ends.append(len(tokens))
        self.examples = Examples(tokens, None, {})
        self._options = options
        self.steps = self.steps_per_epoch = record.trainer["steps"]  # as planned, which decides the learning rates

    def rows_of(self, step: int) -> np.ndarray:
        return np.arange(self._step_ends[step - 1], self._step_ends[step])


def _replay_loop(
    record: RunRecord, last_step: int, masks: Masks, loading: ModelOptions, on_step: Callable[[], object]
) -> nn.Module:
    """Replay a run of `gradattr train`."""
    # The record's batches, starting weights and trainable parameters take the place of these options.
    unused = {"data": "recorded", "out": "nowhere", "params": None, "from_scratch": False, "modules_to_save": None}
    options = parse_subset(TrainOptions, record.trainer["arguments"] | unused)
    checkpointing = loading.activation_checkpointing or options.loading.activation_checkpointing
    options = replace(
        options, loading=replace(loading, dtype=options.loading.dtype, activation_checkpointing=checkpointing)
    )
    check_extras_installed(options)
    ranks = Ranks(None, 0, 1, choose_device(loading.device))
    model = build_model(options, ranks, None)
    _make_trainable(model, record)
    schedule = RecordedSchedule(record, last_step, masks, options)
    loop = Loop(options, schedule, model, ranks)
    with schedule.examples:
        for step in range(1, last_step + 1):
            loop.take_step(step)
            on_step()
    return model

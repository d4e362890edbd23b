"""Defines a recorded optimizer step, splits its batches into examples, and reads and writes the files of steps.

A step has micro-batches, and each line of a batch's tensors holds one sequence, or several if they were packed. An
example is what has a loss: one sequence, or the two sequences of a preference pair.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gradattr.data import IGNORED, Examples
from gradattr.store.serialization import TensorFile, parsing, write_tensors

UNKNOWN = -1  # the number of labelled tokens, where a version 1 record does not have it
_RNG_STATE = "rng_state"  # stored like one of a batch's input arrays


class RecordedBatch(NamedTuple):
    """One micro-batch. A step's loss is the sum, over the batches of all ranks, of their losses / `normalizer`."""

    rank: int
    inputs: dict[str, Any]  # as the trainer's `training_step` received them: numpy arrays and JSON values
    normalizer: float
    rng_state: np.ndarray | None = None  # of the device before the forward pass, which decides the dropout masks


class RecordedSequence(NamedTuple):
    """One document, without padding. A version 1 record has neither `labels` nor `place`."""

    ids: np.ndarray
    labels: np.ndarray | None  # aligned with `ids`, and -100 where there is no loss
    place: tuple[int, int, np.ndarray] | None  # the batch's index in the step, the line of its tensors, the columns
    labelled: int  # the number of tokens with a loss


class RecordedExample(NamedTuple):
    """One sequence, or the chosen and the rejected sequence of a preference pair."""

    sequences: tuple[RecordedSequence, ...]
    weight: float  # the factor, in the step's loss, on the example's mean token loss or on the pair's loss


@dataclass(frozen=True)
class RecordedStep:
    """One optimizer step, with the batches of all ranks."""

    number: int  # counted from 1
    batches: list[RecordedBatch]
    rates: tuple[float, ...]  # the learning rate of each parameter group
    clip: float = 1.0  # the factor by which clipping multiplied the gradient
    skipped: bool = False  # whether the update was dropped, as after an overflow

    @cached_property
    def examples(self) -> list[RecordedExample]:
        """The step's examples, without those that have no labelled token."""
        return [example for index, batch in enumerate(self.batches) for example in _examples_in(batch, index)]


def row_as_inputs(examples: Examples, row: int) -> dict[str, np.ndarray]:
    """Return one row of `gradattr train` in the form of a Trainer's batch, with the extra keys `rows` and `weights`."""
    sequences = examples.sequences(row)
    shape = (len(sequences), max(len(sequence.ids) for sequence in sequences))
    ids, mask = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED, np.int64)
    for line, sequence in enumerate(sequences):
        length = len(sequence.ids)
        ids[line, :length] = sequence.ids
        labels[line, :length] = sequence.labels
        mask[line, :length] = 1
    inputs = {"input_ids": ids, "attention_mask": mask, "rows": np.array([row])}
    if len(sequences) == 2:  # as in DPOTrainer
        return inputs | {"completion_mask": labels != IGNORED, "weights": np.array([sequences[0].weight])}
    return inputs | {"labels": labels, "weights": np.array([sequences[0].weight * examples.labelled[row]])}


def _examples_in(batch: RecordedBatch, batch_index: int) -> Iterator[RecordedExample]:
    inputs = batch.inputs
    if "input_ids" not in inputs or not inputs.keys() & {"labels", "completion_mask"}:
        return
    lines = [list(_sequences_in(inputs, batch_index, line)) for line in range(len(inputs["input_ids"]))]
    # `gradattr train` gives each row a weight. A Trainer averages over tokens, or for DPO over pairs.
    weights = inputs.get("weights") if "rows" in inputs else None
    if "labels" in inputs:
        for line, sequences in enumerate(lines):
            for sequence in sequences:
                if sequence.labelled:
                    weight = sequence.labelled if weights is None else float(weights[line])
                    yield RecordedExample((sequence,), weight / batch.normalizer)
    else:  # a DPO batch has all chosen sequences, and then all rejected ones
        pairs = len(lines) // 2
        for pair in range(pairs):
            chosen, rejected = lines[pair][0], lines[pairs + pair][0]
            if chosen.labelled or rejected.labelled:
                weight = 1.0 if weights is None else float(weights[pair])
                yield RecordedExample((chosen, rejected), weight / batch.normalizer)


def _sequences_in(inputs: dict[str, Any], batch_index: int, line: int) -> Iterator[RecordedSequence]:
    """Yield the documents on one line of a batch. A packed one restarts its positions, or has another mask value."""
    ids = inputs["input_ids"][line]
    labels = inputs["labels"][line] if "labels" in inputs else np.where(inputs["completion_mask"][line], ids, IGNORED)
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    # A token with a label counts even if the mask hides it, as happens where the end token is also the padding.
    is_used = labels != IGNORED
    starts_document = np.zeros(len(ids), bool)
    first_column = 0
    if mask is not None:
        is_visible = mask[line] != 0
        is_used |= is_visible
        first_column = int(np.argmax(is_visible))
        visible = np.flatnonzero(is_visible)
        starts_document[visible[1:]] = np.diff(mask[line][visible].astype(np.int64)) != 0
    elif positions is not None:
        is_used[:] = True
    if positions is not None:
        starts_document |= (np.broadcast_to(positions, inputs["input_ids"].shape)[line] == 0) & is_used
    columns = np.arange(first_column, np.flatnonzero(is_used).max(initial=first_column) + 1)
    for document in np.split(columns, np.flatnonzero(starts_document[columns[1:]]) + 1):
        document_labels = labels[document]
        document_labels[0] = IGNORED  # nothing predicts a document's first token
        labelled = int((document_labels != IGNORED).sum())
        yield RecordedSequence(ids[document], document_labels, (batch_index, line, document), labelled)


def write_steps(file: BinaryIO, steps: Sequence[RecordedStep]) -> None:
    """Write steps as safetensors. Arrays of the same name are joined, and a JSON text says how to split them again."""
    arrays: dict[str, list[np.ndarray]] = defaultdict(list)

    def describe(batch: RecordedBatch) -> dict[str, Any]:
        values, shapes = {}, {}
        inputs = batch.inputs if batch.rng_state is None else batch.inputs | {_RNG_STATE: batch.rng_state}
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                arrays[name].append(value.ravel())
                shapes[name] = [value.dtype.name, value.shape]
            else:
                values[name] = value
        return {"rank": batch.rank, "normalizer": batch.normalizer, "arrays": shapes, "values": values}

    description = [
        {"number": step.number, "rates": step.rates, "clip": step.clip, "skipped": step.skipped}
        | {"batches": [describe(batch) for batch in step.batches]}
        for step in steps
    ]
    tensors = {f"input/{name}": _to_smallest_int(np.concatenate(parts)) for name, parts in arrays.items()}
    tensors["steps"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    write_tensors(file, "steps", {}, tensors)


def _to_smallest_int(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "i" or not array.size:
        return array
    return array.astype(np.result_type(np.min_scalar_type(array.min()), np.min_scalar_type(array.max())))


def read_steps(file: TensorFile) -> list[RecordedStep]:
    """Read one file of steps, of either version."""
    with parsing(file.path):
        return _read_version_2(file) if "steps" in file.entries else _read_version_1(file)


def _read_version_2(file: TensorFile) -> list[RecordedStep]:
    unread = {name: file.read(name) for name in file.entries}

    def read_batch(batch: dict[str, Any]) -> RecordedBatch:
        arrays = {}
        for name, (dtype, shape) in batch["arrays"].items():
            array, unread[f"input/{name}"] = np.split(unread[f"input/{name}"], [math.prod(shape)])
            arrays[name] = array.astype(dtype).reshape(shape)
        rng_state = arrays.pop(_RNG_STATE, None)
        return RecordedBatch(batch["rank"], arrays | batch["values"], batch["normalizer"], rng_state)

    steps = []
    for step in json.loads(unread["steps"].tobytes()):
        batches = [read_batch(batch) for batch in step["batches"]]
        steps.append(RecordedStep(step["number"], batches, tuple(step["rates"]), step["clip"], step["skipped"]))
    return steps


def _read_version_1(file: TensorFile) -> list[RecordedStep]:
    """Read a version 1 file, which has the step, the rate, the ids and the label count of each sequence."""
    numbers, rates, labelled = (file.read(name).tolist() for name in ("step", "rate", "labelled"))
    entries = zip(numbers, rates, np.split(file.read("ids"), file.read("end")), labelled, strict=False)
    return [
        _version_1_step(number, rate, [(ids, count) for _, _, ids, count in group])
        for (number, rate), group in groupby(entries, lambda entry: entry[:2])
    ]


def as_version_1(step: RecordedStep) -> RecordedStep:
    """Reduce a step to what version 1 stored, so that all steps of a resumed version 1 run are weighted alike."""
    sequences = [(sequence.ids, sequence.labelled) for example in step.examples for sequence in example.sequences]
    return _version_1_step(step.number, 0.0 if step.skipped else max(step.rates), sequences)


def _version_1_step(number: int, rate: float, sequences: list[tuple[np.ndarray, int]]) -> RecordedStep:
    step = RecordedStep(number, [], (rate,))
    # There are no batches to derive the examples from, so the cached property is filled directly.
    vars(step)["examples"] = [RecordedExample((RecordedSequence(ids, None, None, n),), 1.0) for ids, n in sequences]
    return step

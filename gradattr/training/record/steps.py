"""The optimizer steps of a recorded run: their batches, the examples in those, and the files that hold them."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gradattr.data import IGNORED
from gradattr.store.serialization import TensorFile, parsing, write_tensors

UNKNOWN = -1  # the number of labelled tokens, where a version 1 record does not have it


class RecordedBatch(NamedTuple):
    """One micro-batch. A step's loss is the sum, over the batches of all ranks, of their losses / `normalizer`."""

    rank: int
    inputs: dict[str, Any]  # as the trainer's `training_step` received them: numpy arrays and JSON values
    normalizer: float


class RecordedSequence(NamedTuple):
    """One document, without padding. A version 1 record has neither `labels` nor `place`."""

    ids: np.ndarray
    labels: np.ndarray | None  # aligned with `ids`, and -100 where there is no loss
    place: tuple[int, int, np.ndarray] | None  # the batch's index in the step, the line of its tensors, the columns
    labelled: int


class RecordedExample(NamedTuple):
    sequences: tuple[RecordedSequence, ...]  # one, or the chosen and the rejected side of a preference pair
    weight: float  # the factor, in the step's loss, on the example's mean token loss or the pair's loss


@dataclass(frozen=True)
class RecordedStep:
    number: int  # from 1
    batches: list[RecordedBatch]
    rates: tuple[float, ...]  # the learning rate of each parameter group
    clip: float = 1.0  # the factor by which clipping multiplied the gradient
    skipped: bool = False

    @cached_property
    def examples(self) -> list[RecordedExample]:
        """Those that have a loss."""
        return [example for index, batch in enumerate(self.batches) for example in _examples_in(batch, index)]


def _examples_in(batch: RecordedBatch, index: int) -> Iterator[RecordedExample]:
    inputs = batch.inputs
    if "input_ids" not in inputs or not inputs.keys() & {"labels", "completion_mask"}:
        return
    lines = [list(_sequences_in(inputs, index, line)) for line in range(len(inputs["input_ids"]))]
    # `gradattr train` gives each row a weight. A Trainer averages over tokens, or for DPO over pairs.
    weights = inputs.get("weights") if "rows" in inputs else None
    if "labels" not in inputs:
        half = len(lines) // 2
        for pair, (chosen, rejected) in enumerate(zip(lines[:half], lines[half:], strict=False)):
            if chosen[0].labelled or rejected[0].labelled:
                weight = 1.0 if weights is None else float(weights[pair])
                yield RecordedExample((chosen[0], rejected[0]), weight / batch.normalizer)
        return
    for line, sequences in enumerate(lines):
        for sequence in sequences:
            if sequence.labelled:
                weight = sequence.labelled if weights is None else float(weights[line])
                yield RecordedExample((sequence,), weight / batch.normalizer)


def _sequences_in(inputs: dict[str, Any], index: int, line: int) -> Iterator[RecordedSequence]:
    """The documents on one line of a batch. Packed ones restart their positions, or have another mask value."""
    ids = inputs["input_ids"][line]
    labels = inputs["labels"][line] if "labels" in inputs else np.where(inputs["completion_mask"][line], ids, IGNORED)
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    # A token with a label counts even if the mask hides it, as happens where the end token is also the padding.
    is_used = labels != IGNORED
    first, starts = 0, np.zeros(len(ids), bool)
    if mask is not None:
        visible = np.flatnonzero(mask[line])
        first, is_used = int(np.argmax(mask[line] != 0)), is_used | (mask[line] != 0)
        starts[visible[1:]] = np.diff(mask[line][visible].astype(np.int64)) != 0
    elif positions is not None:
        is_used = np.ones(len(ids), bool)
    if positions is not None:
        starts |= (np.broadcast_to(positions, inputs["input_ids"].shape)[line] == 0) & is_used
    columns = np.arange(first, np.flatnonzero(is_used).max(initial=first) + 1)
    for document in np.split(columns, np.flatnonzero(starts[columns[1:]]) + 1):
        document_labels = labels[document]
        document_labels[0] = IGNORED  # nothing predicts a document's first token
        labelled = int((document_labels != IGNORED).sum())
        yield RecordedSequence(ids[document], document_labels, (index, line, document), labelled)


def write_steps(file: BinaryIO, steps: Sequence[RecordedStep]) -> None:
    """The arrays of all batches are joined by their name, and a JSON description says how to split them again."""
    arrays: dict[str, list[np.ndarray]] = defaultdict(list)

    def describe(batch: RecordedBatch) -> dict[str, Any]:
        values, shapes = {}, {}
        for name, value in batch.inputs.items():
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
    tensors = {f"input/{name}": _narrowest(np.concatenate(parts)) for name, parts in arrays.items()}
    write_tensors(file, "steps", {}, tensors | {"steps": np.frombuffer(json.dumps(description).encode(), np.uint8)})


def _narrowest(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "i" or not array.size:
        return array
    return array.astype(np.result_type(np.min_scalar_type(array.min()), np.min_scalar_type(array.max())))


def read_steps(file: TensorFile) -> list[RecordedStep]:
    with parsing(file.path):
        return _read_version_2(file) if "steps" in file.entries else _read_version_1(file)


def _read_version_2(file: TensorFile) -> list[RecordedStep]:
    unread = {name: file.read(name) for name in file.entries}

    def take(name: str, dtype: str, shape: list[int]) -> np.ndarray:
        array, unread[f"input/{name}"] = np.split(unread[f"input/{name}"], [math.prod(shape)])
        return array.astype(dtype).reshape(shape)

    def rebuild(batch: dict[str, Any]) -> RecordedBatch:
        arrays = {name: take(name, *layout) for name, layout in batch["arrays"].items()}
        return RecordedBatch(batch["rank"], arrays | batch["values"], batch["normalizer"])

    return [
        RecordedStep(**step | {"batches": list(map(rebuild, step["batches"])), "rates": tuple(step["rates"])})
        for step in json.loads(unread["steps"].tobytes())
    ]


def _read_version_1(file: TensorFile) -> list[RecordedStep]:
    numbers, rates, labelled = (file.read(name).tolist() for name in ("step", "rate", "labelled"))
    entries = zip(numbers, rates, np.split(file.read("ids"), file.read("end")), labelled, strict=False)
    return [
        _version_1_step(number, rate, [entry[2:] for entry in group])
        for (number, rate), group in groupby(entries, lambda entry: entry[:2])
    ]


def as_version_1(step: RecordedStep) -> RecordedStep:
    """For a run that began with a version 1 record and was resumed, whose steps must all be weighted alike."""
    sequences = [(sequence.ids, sequence.labelled) for example in step.examples for sequence in example.sequences]
    return _version_1_step(step.number, 0.0 if step.skipped else max(step.rates), sequences)


def _version_1_step(number: int, rate: float, sequences: list[tuple[np.ndarray, int]]) -> RecordedStep:
    step = RecordedStep(number, [], (rate,))
    # There are no batches to derive the examples from, so the cached property is filled directly.
    vars(step)["examples"] = [RecordedExample((RecordedSequence(ids, None, None, n),), 1.0) for ids, n in sequences]
    return step

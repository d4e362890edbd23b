"""The record that a training run leaves in its folder: the rows of each step, and snapshots of the weights."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from gradattr.errors import GradattrError
from gradattr.files import TEMPORARY, atomic, read_record, remove_folder, require_fields, sweep, write_record
from gradattr.models.fingerprint import combine_digests, tensor_digest
from gradattr.ownership import refuse_input
from gradattr.store.serialization import TensorFile, write_tensors

RECORD_FOLDER = "gradattr-record"
FINAL = f"{RECORD_FOLDER}/final"  # where a Trainer's last weights go, since it need not save any itself
WEIGHT, SCALE = "weight/", "scale/"  # before a parameter's name, in a snapshot
UNKNOWN = -1  # the number of labelled tokens, where the model was not shown the labels
_INDEX = "record.json"
_STEPS = re.compile(r"steps-([0-9]+)-([0-9]+)\.safetensors")
_SNAPSHOT = re.compile(r"snapshot-([0-9]+)\.safetensors")
_FIELDS = {
    "checkpoints": lambda found: all(type(own["step"]) is int and own["weights"] for own in found.values()),
    "relative_rates": lambda rates: all(rate >= 0 for rate in rates.values()),
    "final": lambda name: name is None or isinstance(name, str),
}


class SeenSequence(NamedTuple):
    step: int  # from 1
    rate: float
    labelled: int
    ids: np.ndarray


class RunRecord:
    """`index` lists the checkpoints that belong to it, by their paths within the run."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / RECORD_FOLDER
        self.index: dict[str, Any] = {}
        if os.path.lexists(path := self.folder / _INDEX):
            self.index = read_record(path)
            require_fields(path, self.index, _FIELDS)

    def snapshots(self) -> dict[int, Path]:
        return {numbers[0]: path for numbers, path in self._files(_SNAPSHOT)}

    def steps_held(self) -> int:
        """How many steps are here, from the first on and without a gap."""
        held = 0
        for (first, last), _ in self._files(_STEPS):
            held = last if first == held + 1 else held
        return held

    def step_files(self, last: int) -> list[TensorFile]:
        return [TensorFile(path, "steps") for (first, _), path in self._files(_STEPS) if first <= last]

    def sequences(self, last: int) -> Iterator[SeenSequence]:
        for file in self.step_files(last):
            steps, rates, labelled = (file.read(name).tolist() for name in ("step", "rate", "labelled"))
            seen = map(SeenSequence, steps, rates, labelled, np.split(file.read("ids"), file.read("end")))
            yield from (sequence for sequence in seen if sequence.step <= last)

    def require_ours(self) -> None:
        if not self.index and not all(TEMPORARY.fullmatch(path.name) for path in self.folder.glob("*")):
            raise GradattrError(f"{self.folder} holds files that gradattr did not write. Move it away.")

    def begin(self, done: int) -> None:
        """For a run that goes on after `done` steps. What an earlier attempt recorded past them is removed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        sweep(self.folder, alone=True)
        listed = self.index.get("checkpoints", {})
        kept = {name: own for name, own in listed.items() if own["step"] <= done and name != FINAL}
        self.update(checkpoints=kept, final=None, relative_rates=self.index.get("relative_rates", {}) if done else {})
        for numbers, path in [*self._files(_STEPS), *self._files(_SNAPSHOT)]:
            if numbers[-1] > done:
                refuse_input(path)
                path.unlink()
        if (self.run / FINAL).is_dir():
            remove_folder(self.run / FINAL)

    def remove(self) -> None:
        if self.index:
            self.begin(0)
            (self.folder / _INDEX).unlink()
            with suppress(OSError):  # the user keeps something else in it
                self.folder.rmdir()

    def update(self, **facts: Any) -> None:
        self.index |= facts
        write_record(self.folder / _INDEX, self.index)

    def write_steps(self, first: int, last: int, sequences: Sequence[SeenSequence]) -> None:
        tensors = {
            "step": np.array([own.step for own in sequences], "<i8"),
            "rate": np.array([own.rate for own in sequences], "<f8"),
            "labelled": np.array([own.labelled for own in sequences], "<i4"),
            "end": np.cumsum([len(own.ids) for own in sequences], dtype="<i8"),
            "ids": np.concatenate([np.zeros(0, "<i4"), *(own.ids for own in sequences)], dtype="<i4"),
        }
        with atomic(self.folder / f"steps-{first}-{last}.safetensors") as file:
            write_tensors(file, "steps", {}, tensors)

    def write_snapshot(self, step: int, tensors: Mapping[str, np.ndarray]) -> None:
        with atomic(self.folder / f"snapshot-{step}.safetensors") as file:
            write_tensors(file, "snapshot", {}, tensors)

    def _files(self, pattern: re.Pattern[str]) -> list[tuple[tuple[int, ...], Path]]:
        matches = ((pattern.fullmatch(path.name), path) for path in self.folder.glob("*"))
        return sorted((tuple(map(int, match.groups())), path) for match, path in matches if match)


def weights_digest(checkpoint: Path) -> str:
    """Tells the checkpoints of runs apart by the first row of each tensor, which is quick for a model of any size."""
    digests = {}
    for path in [*checkpoint.glob("adapter_model.safetensors"), *checkpoint.glob("model*.safetensors")]:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as tensors:  # loading it names the damage
            for key in tensors.offset_keys():
                if (part := tensors.get_slice(key)).get_shape():
                    digests[key] = tensor_digest(part[:1])
    return combine_digests(digests)

"""Reads the record that a training run leaves in its output folder. recording/writer.py writes it."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from gradattr.errors import GradattrError
from gradattr.models.distributed.sharded import unflatten_fsdp1
from gradattr.store.serialization import TensorFile
from gradattr.training.record.identity import first_different_weight, sample_weights
from gradattr.training.record.steps import RecordedStep, as_version_1, read_steps
from gradattr.utils.files import check_fields

VERSION = 2
# A record holds the training data, and a Trainer uploads nothing whose name starts with an underscore.
RECORD_FOLDER = "_gradattr-record"
_VERSION_1_FOLDER = "gradattr-record"

# The contents of the record's folder. Each of the three subfolders holds an adapter or a full model.
START, REFERENCE, FINAL = "start", "reference", "final"
INDEX_FILE = "record.json"
FROZEN_WEIGHTS_FILE = "frozen-weights.safetensors"
STEPS_FILE = re.compile(r"steps-([0-9]+)-([0-9]+)\.safetensors")  # the first and the last step in it
SNAPSHOT_FILE = re.compile(r"snapshot-([0-9]+)\.safetensors")
WEIGHT, SCALE = "weight/", "scale/"  # the prefixes of parameter names in a snapshot

_VERSION_1_FIELDS = {
    "checkpoints": lambda listed: all(type(entry["step"]) is int and entry["weights"] for entry in listed.values()),
    "relative_rates": lambda rates: all(rate >= 0 for rate in rates.values()),
    "final": lambda name: name is None or isinstance(name, str),
}
_FIELDS = _VERSION_1_FIELDS | {
    "run_id": lambda run_id: isinstance(run_id, str),
    "trainable": lambda names: isinstance(names, list),
    "earlier_weights": lambda digests: isinstance(digests, list),
    "reference": lambda name: name in (None, START, REFERENCE),
    "model.name": lambda name: isinstance(name, str),
    "trainer.arguments": lambda arguments: isinstance(arguments, dict),
    "optimizer.groups": lambda groups: all(isinstance(group["names"], list) for group in groups),
    "loss.kind": lambda kind: kind in ("cross_entropy", "dpo", "unknown"),
}


def record_folder(run: Path) -> Path:
    """Return the folder that holds the run's record, or that would hold it."""
    current, old = run / RECORD_FOLDER, run / _VERSION_1_FOLDER
    return old if not current.exists() and (old / INDEX_FILE).is_file() else current


class RunRecord:
    """The record in the output folder `run`. `index` is the content of record.json, and is empty if there is none.

    A version 1 record has only steps, snapshots and checkpoints. The other properties need version 2.
    """

    def __init__(self, run: Path) -> None:
        self.run = run
        self.folder = record_folder(run)
        self.index = _read_index(self.folder / INDEX_FILE)

    @property
    def version(self) -> int:
        return self.index.get("version", VERSION)

    @property
    def run_id(self) -> str:
        return self.index["run_id"]

    @property
    def start(self) -> Path:
        """The folder with the weights before the first step: an adapter for `model["name"]`, or a full model."""
        return self.folder / START

    @property
    def reference(self) -> Path | None:
        """The folder of DPO's reference model. None means the model with its adapter disabled."""
        return self.folder / self.index["reference"] if self.index["reference"] else None

    @property
    def trainable(self) -> list[str]:
        """The names of the trained parameters."""
        return self.index["trainable"]

    @property
    def model(self) -> dict[str, Any]:
        """The base model's name, revision, dtype, attention and quantization."""
        return self.index["model"]

    @property
    def trainer(self) -> dict[str, Any]:
        """The trainer's class, arguments, number of ranks and planned steps."""
        return self.index["trainer"]

    @property
    def loss(self) -> dict[str, Any]:
        """The kind of loss, and its settings."""
        return self.index["loss"]

    @property
    def optimizer(self) -> dict[str, Any]:
        """The optimizer's class and parameter groups."""
        return self.index["optimizer"]

    def checkpoint_path(self, name: str) -> Path:
        """Return the path of a checkpoint that the index lists, even if the record's folder was renamed since."""
        return self.folder / FINAL if Path(name).name == FINAL else self.run / name

    def snapshots(self) -> dict[int, Path]:
        """Return the snapshot files by step."""
        return {step: path for (step,), path in self._numbered_files(SNAPSHOT_FILE)}

    def step_count(self) -> int:
        """Return how many steps are stored, counting from the first up to any gap."""
        count = 0
        for (first, last), _ in self._numbered_files(STEPS_FILE):
            if first == count + 1:
                count = last
        return count

    def step_files(self, last: int) -> list[TensorFile]:
        """Return the files that hold the steps from 1 to `last`."""
        files = self._numbered_files(STEPS_FILE)
        return [TensorFile(path, "steps") for (first, _), path in files if first <= last]

    def steps(self, last: int) -> Iterator[RecordedStep]:
        """Yield the steps from 1 to `last`. Only one file of them is in memory at a time."""
        for file in self.step_files(last):
            for step in read_steps(file):
                if step.number <= last:
                    yield as_version_1(step) if self.version == 1 else step

    def steps_backward(self, last: int) -> Iterator[RecordedStep]:
        """Yield the steps of a version 2 record from `last` down to 1."""
        for file in reversed(self.step_files(last)):
            yield from (step for step in reversed(read_steps(file)) if step.number <= last)

    def check_base_model(self, model: nn.Module) -> None:
        """Raise if the model's frozen weights are not the run's. Every rank of a sharded model must call this."""
        if self.version == 1:
            return
        file = TensorFile(self.folder / FROZEN_WEIGHTS_FILE, "weight-samples")
        recorded = {name: file.read(name) for name in file.entries}
        with unflatten_fsdp1(model):
            name = first_different_weight(recorded, sample_weights(model, set(recorded)))
        if name:
            raise GradattrError(
                f"This is not the model that {self.run} was trained from: its frozen weight {name} has other values. "
                f"It may already have the adapter merged in. Give the base model, {self.model['name']}, as --model."
            )

    def _numbered_files(self, pattern: re.Pattern[str]) -> list[tuple[tuple[int, ...], Path]]:
        """Return the files whose names match, each with the numbers in its name, in ascending order."""
        matches = ((pattern.fullmatch(path.name), path) for path in self.folder.glob("*"))
        return sorted((tuple(map(int, match.groups())), path) for match, path in matches if match)


def _read_index(path: Path) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    try:
        index = json.loads(path.read_bytes())
        is_newer = index["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise GradattrError(f"{path} is damaged, or is another program's. Move {path.parent} away.") from None
    if is_newer:
        raise GradattrError(f"{path} has version {index['version']}, but only {VERSION} can be read. Upgrade gradattr.")
    check_fields(path, index, _VERSION_1_FIELDS if index["version"] == 1 else _FIELDS)
    return index

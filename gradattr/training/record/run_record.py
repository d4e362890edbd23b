"""The record that a training run leaves in its folder. docs/record.md describes the format."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gradattr.errors import GradattrError
from gradattr.models.sharded import with_plain_parameters
from gradattr.store.serialization import TensorFile, write_tensors
from gradattr.training.record.identity import RUN_ID_FILE, first_different_weight, sample_weights, weights_digest
from gradattr.training.record.steps import RecordedStep, as_version_1, read_steps, write_steps
from gradattr.utils.files import TEMPORARY, atomic_write, remove_temporary_files, require_fields, wrap_os_errors
from gradattr.utils.outputs import MANIFEST, OutputFolder

VERSION = 2
# A record holds the training data, and a Trainer uploads nothing whose name starts with an underscore.
RECORD_FOLDER = "_gradattr-record"
_VERSION_1_FOLDER = "gradattr-record"
START, REFERENCE, FINAL = "start", "reference", "final"  # its subfolders, each with an adapter or a whole model
WEIGHT, SCALE = "weight/", "scale/"  # before a parameter's name, in a snapshot
_INDEX, _FROZEN, _GITIGNORE = "record.json", "frozen-weights.safetensors", ".gitignore"
_STEPS = re.compile(r"steps-([0-9]+)-([0-9]+)\.safetensors")
_SNAPSHOT = re.compile(r"snapshot-([0-9]+)\.safetensors")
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
    """Where the run's record is, or would be written."""
    current, old = run / RECORD_FOLDER, run / _VERSION_1_FOLDER
    return old if not current.exists() and (old / _INDEX).is_file() else current


class RunRecord:
    """The record in the output folder `run`. `index` is the content of record.json, and is empty if there is none.

    A version 1 record has only its steps, snapshots and checkpoints. The other properties need version 2.
    """

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, record_folder(run)
        self.index = _read_index(path) if os.path.lexists(path := self.folder / _INDEX) else {}

    @property
    def version(self) -> int:
        return self.index.get("version", VERSION)

    @property
    def run_id(self) -> str:
        return self.index["run_id"]

    @property
    def start(self) -> Path:
        """The weights before the first step: an adapter on `model["name"]`, or a whole model."""
        return self.folder / START

    @property
    def reference(self) -> Path | None:
        """The reference model of DPO. None means the model with its adapter switched off."""
        return self.index["reference"] and self.folder / self.index["reference"]

    @property
    def trainable(self) -> list[str]:
        return self.index["trainable"]

    @property
    def model(self) -> dict[str, Any]:
        return self.index["model"]

    @property
    def trainer(self) -> dict[str, Any]:
        return self.index["trainer"]

    @property
    def loss(self) -> dict[str, Any]:
        return self.index["loss"]

    @property
    def optimizer(self) -> dict[str, Any]:
        return self.index["optimizer"]

    def checkpoint_path(self, name: str) -> Path:
        """Of a checkpoint that the index lists. The record's folder may have been renamed since."""
        return self.folder / FINAL if Path(name).name == FINAL else self.run / name

    def snapshots(self) -> dict[int, Path]:
        return {numbers[0]: path for numbers, path in self._numbered_files(_SNAPSHOT)}

    def steps_held(self) -> int:
        """How many steps are here, from the first on and without a gap."""
        held = 0
        for (first, last), _ in self._numbered_files(_STEPS):
            held = last if first == held + 1 else held
        return held

    def step_files(self, last: int) -> list[TensorFile]:
        files = self._numbered_files(_STEPS)
        return [TensorFile(path, "steps") for (first, _), path in files if first <= last]

    def steps(self, last: int) -> Iterator[RecordedStep]:
        """The steps from 1 to `last`. One file of them is in memory at a time."""
        for file in self.step_files(last):
            steps = (step for step in read_steps(file) if step.number <= last)
            yield from map(as_version_1, steps) if self.version == 1 else steps

    def check_base_model(self, model: nn.Module) -> None:
        """Refuse a model whose frozen weights are not the run's. Every rank of a sharded model must call this."""
        if self.version == 1:
            return
        file = TensorFile(self.folder / _FROZEN, "weight-samples")
        recorded = {name: file.read(name) for name in file.entries}
        with with_plain_parameters(model):
            name = first_different_weight(recorded, sample_weights(model, set(recorded)))
        if name:
            raise GradattrError(
                f"This is not the model that {self.run} was trained from: its frozen weight {name} has other values. "
                f"It may already have the adapter merged in. Give the base model, {self.model['name']}, as --model."
            )

    def check_replaceable(self, done: int = 0) -> None:
        """Refuse, before training, if a run that starts after `done` steps would replace a file of the user's."""
        known = (MANIFEST, _GITIGNORE)
        if not self.index and any(not TEMPORARY.fullmatch(p.name) and p.name not in known for p in self._paths()):
            raise GradattrError(f"{self.folder} holds files that gradattr did not write. Move it away.")
        self._output.check(_INDEX, *self._names_after(done))

    def hide(self) -> None:
        """Give a version 1 record the name that a Trainer does not upload."""
        if self.folder.name != RECORD_FOLDER:
            self.folder = self.folder.rename(self.run / RECORD_FOLDER)
            self._write_gitignore()

    def begin(self, description: Mapping[str, Any], frozen_samples: Mapping[str, np.ndarray]) -> None:
        """Start the record of a new run, in place of any that is here."""
        self.remove()
        self.folder = self.run / RECORD_FOLDER
        self._write_gitignore()
        # What is in the folder already must not be taken for the work of a later run.
        earlier = [weights_digest(path) for path in (self.run, *self.run.glob("checkpoint-*"))]
        self.update(version=VERSION, run_id=secrets.token_hex(16), checkpoints={}, final=None, relative_rates={},
                    earlier_weights=earlier, **description)  # fmt: skip
        with self._output.write(_FROZEN) as file:
            write_tensors(file, "weight-samples", {}, frozen_samples)

    def resume(self, done: int, source: "RunRecord") -> None:
        """Keep the first `done` steps of `source`, which is this record or that of the folder that is resumed from."""
        if source.folder.resolve() != self.folder.resolve():
            self.remove()
            self.folder = self.run / RECORD_FOLDER
            shutil.copytree(source.folder, self.folder, ignore=shutil.ignore_patterns(FINAL), dirs_exist_ok=True)
            earlier = [weights_digest(path) for path in (self.run, *self.run.glob("checkpoint-*"))]
            self.index = source.index | {"checkpoints": {}, "earlier_weights": earlier}
        listed = self.index["checkpoints"]
        kept = {name: entry for name, entry in listed.items() if entry["step"] <= done and Path(name).name != FINAL}
        # Checkpoints of the abandoned steps may stay on disk.
        abandoned = [entry["weights"] for name, entry in listed.items() if name not in kept]
        self.update(checkpoints=kept, final=None, earlier_weights=self.index.get("earlier_weights", []) + abandoned)
        self._write_gitignore()
        remove_temporary_files(self.folder, alone=True)
        for name in self._names_after(done):
            self._output.remove(name)

    def remove(self) -> None:
        """Delete the record, but nothing else that the user keeps in its folder."""
        if not self.index:
            return
        self.check_replaceable()
        self.update(checkpoints={}, final=None)
        remove_temporary_files(self.folder, alone=True)
        for name in (*self._names_after(0), _INDEX, _GITIGNORE):
            self._output.remove(name)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        self.index = {}
        with suppress(OSError):
            self.folder.rmdir()

    def update(self, **fields: Any) -> None:
        self.index |= fields
        with self._output.write(_INDEX) as file:
            file.write(json.dumps(self.index, indent=1).encode() + b"\n")

    def write_steps(self, steps: Sequence[RecordedStep]) -> None:
        with self._output.write(f"steps-{steps[0].number}-{steps[-1].number}.safetensors") as file:
            write_steps(file, steps)

    def write_snapshot(self, step: int, tensors: Mapping[str, np.ndarray]) -> None:
        with self._output.write(f"snapshot-{step}.safetensors") as file:
            write_tensors(file, "snapshot", {}, tensors)

    def write_model(self, name: str) -> Any:
        """A context that gives a draft folder to fill, which then becomes START, REFERENCE or FINAL."""
        return self._output.write_folder(name)

    def add_checkpoint(self, name: str, step: int, *, final: bool, draft: Path | None = None) -> None:
        """`name` is its path within the run. Until it has that path, it is in `draft`."""
        path = draft or self.checkpoint_path(name)
        entry = {"step": step, "weights": weights_digest(path), "rounded": weights_digest(path, rounded=True)}
        if self.version > 1:
            with wrap_os_errors(path), atomic_write(path / RUN_ID_FILE) as file:
                file.write(json.dumps({"run_id": self.run_id, "weights": entry["weights"]}).encode())
        self.update(checkpoints=self.index["checkpoints"] | {name: entry}, final=name if final else None, saving=None)

    @property
    def _output(self) -> OutputFolder:
        return OutputFolder(self.folder, self._is_version_1_file)

    def _is_version_1_file(self, path: Path) -> bool:
        """Version 1 kept no manifest, and wrote record.json after all its other files."""
        if self.version > 1:
            return False
        is_final = path.is_relative_to(self.folder / FINAL)
        return not is_final or path.stat().st_mtime <= (self.folder / _INDEX).stat().st_mtime

    def _names_after(self, done: int) -> list[str]:
        """What a run that goes on after `done` steps writes again."""
        files = [*self._numbered_files(_STEPS), *self._numbered_files(_SNAPSHOT)]
        names = [FINAL, *(path.name for numbers, path in files if numbers[-1] > done)]
        return names if done else [*names, START, REFERENCE, _FROZEN]

    def _write_gitignore(self) -> None:
        if not os.path.lexists(self.folder / _GITIGNORE):
            with self._output.write(_GITIGNORE) as file:
                file.write(b"# This folder holds the training data.\n*\n")

    def _paths(self) -> list[Path]:
        return list(self.folder.glob("*"))

    def _numbered_files(self, pattern: re.Pattern[str]) -> list[tuple[tuple[int, ...], Path]]:
        matches = ((pattern.fullmatch(path.name), path) for path in self._paths())
        return sorted((tuple(map(int, match.groups())), path) for match, path in matches if match)


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(path.read_bytes())
        is_newer = index["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise GradattrError(f"{path} is damaged, or is another program's. Move {path.parent} away.") from None
    if is_newer:
        raise GradattrError(f"{path} is of version {index['version']}, and this gradattr reads {VERSION}. Upgrade it.")
    require_fields(path, index, _VERSION_1_FIELDS if index["version"] == 1 else _FIELDS)
    return index

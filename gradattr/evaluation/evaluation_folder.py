"""The output folder of `gradattr evaluate`, which caches what was measured of each retrained model.

evaluation.json records the settings. Each model has a .npz file with the rows that it was trained on, its losses and
its replies. Files are written atomically, so an interrupted evaluation resumes from the models that are there.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.training.checkpoints import is_checkpoint_file
from gradattr.utils.files import check_fields
from gradattr.utils.run_folder import RunFolder

CHECKPOINT = "checkpoint"
# The record has this key if the folder's replies keep their special tokens. Older folders lack it.
SPECIAL_TOKENS_KEY = "replies_keep_special_tokens"
_MAX_RUNS = 1_000_000


class EvaluationFolder(RunFolder):
    """The --out of `evaluate lds`, `selection` or `removal`: a .npz file for each model that was trained."""

    RECORD = "evaluation.json"
    OUTPUTS = r"[^.].*"  # a new evaluation needs an empty folder
    SETTING_NAMES = {
        **{key: f"the content of --{key}" for key in ("model", "adapter")},
        **{key: f"the tokenized --{key}" for key in ("data", "target", "other")},
        "replies": "the digest of the prompts and of how replies are sampled",
    }
    FIELDS = {
        "measure": lambda measure: measure in ("lds", "selection", "removal"),
        "settings": lambda settings: isinstance(settings.get("identity", {}), dict),
        "settings.seed": lambda seed: type(seed) is int and 0 <= seed < 2**32,
        "settings.dtype": lambda dtype: dtype in ("float32", "bfloat16", "float16"),
        **{f"{key}.rows": lambda rows: type(rows) is int and rows > 0 for key in ("data", "target")},
        **{f"{key}.fingerprint": lambda digest: isinstance(digest, str) for key in ("data", "target")},
    }

    def __init__(self, folder: Path, measure: str) -> None:
        self.measure = measure
        super().__init__(folder)

    def has_plain_text_replies(self) -> bool:
        """Return whether the folder was started by a release that saved replies without their special tokens."""
        return bool(self.record) and not self.record.get(SPECIAL_TOKENS_KEY)

    def has(self, name: str) -> bool:
        """Return whether the results of the model `name` are cached."""
        return self._path(name).is_file()

    def save(self, name: str, **arrays: Any) -> None:
        with self.write(f"{name}.npz") as file:
            np.savez(file, **arrays)

    def read(self, name: str, key: str) -> np.ndarray:
        """Return one array from the file of the model `name`."""
        # A damaged file makes zipfile and numpy raise many kinds of error.
        with suppress(Exception), self._path(name).open("rb") as file, np.load(file) as arrays:
            array = arrays[key]
            if self._has_expected_shape(key, array):
                return array
        raise GradattrError(
            f"{self._path(name)} is missing or damaged, or does not fit {self.RECORD}. "
            f"Remove it, and rerun the command that made {self.folder}."
        )

    def _has_expected_shape(self, key: str, array: np.ndarray) -> bool:
        rows, targets = self.record["data"]["rows"], self.record["target"]["rows"]
        if key == "rows":
            return array.dtype.kind in "iu" and array.ndim == 1 and bool(((array >= 0) & (array < rows)).all())
        if key == "replies":
            return array.dtype.kind == "U" and array.ndim == 0
        if key == "other":
            return array.dtype.kind == "f" and array.ndim == 1
        return array.dtype.kind == "f" and array.shape == ((targets,) if key == "losses" else (rows, targets))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def _recognize(self, path: Path) -> bool:
        if path.suffix != ".npz":
            return is_checkpoint_file(path)
        with suppress(GradattrError):
            self.read(path.stem, "bm25" if path.stem == "baselines" else "losses")
            return True
        return False

    def _read_record(self) -> dict[str, Any]:
        record = super()._read_record()
        if record and record.get("measure") != self.measure:
            raise GradattrError(f"{self.folder} belongs to `evaluate {record.get('measure')}`. Give another --out.")
        if "runs" in record:
            check_fields(self.folder / self.RECORD, record, {"runs": lambda n: type(n) is int and 2 <= n <= _MAX_RUNS})
        return record

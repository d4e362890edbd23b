"""Recognizes the folders in which the LESS and TRAK libraries save features, so that `open_store` can read them."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.shard_folder import files_in
from gradattr.utils.console import note

_LESS_UNNORMALIZED = "all_unormalized.pt"  # this is how LESS spells it
_LESS_NORMALIZED = "all_orig.pt"
_LESS_CHUNK = re.compile(r"(grads|reps)-[0-9]+\.pt")
_LESS_DIMENSION = re.compile(r"dim[0-9]+")


def is_foreign_folder(folder: Path) -> bool:
    """Return whether LESS or TRAK wrote this folder, even if the run is unfinished."""
    if (folder / _LESS_UNNORMALIZED).is_file() or (folder / _LESS_NORMALIZED).is_file():
        return True
    return bool(files_in(folder, _LESS_CHUNK) or _less_dimension_folders(folder) or _trak_files(folder))


def find_features_file(folder: Path) -> Path | None:
    """Return the file of features in a LESS folder. Raises an error if it is unfinished, or there are several."""
    if (folder / _LESS_UNNORMALIZED).is_file():
        return folder / _LESS_UNNORMALIZED
    if (folder / _LESS_NORMALIZED).is_file():
        note(f"{folder} has only {_LESS_NORMALIZED}, whose rows LESS scaled to length 1. Cosines are not affected.")
        return folder / _LESS_NORMALIZED
    if files_in(folder, _LESS_CHUNK):
        raise GradattrError(f"{folder} is an unfinished run of LESS: it has no {_LESS_NORMALIZED}. Let LESS finish it.")
    dimensions = _less_dimension_folders(folder)
    if len(dimensions) > 1:
        raise GradattrError(f"{folder} holds several dimensions. Name one of them, such as {dimensions[0]}.")
    if files := _trak_files(folder):
        raise GradattrError(
            f"{folder} holds TRAK's features for both training rows and targets. Name one file, such as {files[0]}."
        )
    return find_features_file(dimensions[0]) if dimensions else None


def check_trak_finished(path: Path) -> None:
    """Refuse an unfinished .mmap file. TRAK creates them at full size, so only its progress files show this."""
    progress_path = path.with_name("_is_featurized.mmap")
    if path.name in ("grads.mmap", "features.mmap") and progress_path.is_file():
        try:
            missing = np.count_nonzero(np.lib.format.open_memmap(progress_path, "r") == 0)
        except ValueError:
            raise GradattrError(f"{progress_path} is damaged. Copy it again.") from None
        if missing:
            raise GradattrError(f"{path} is unfinished: TRAK has yet to featurize {missing:,} rows. Let it finish.")
    folder, is_finalized = path.absolute().parent, True
    with suppress(OSError, ValueError, LookupError, TypeError):
        is_finalized = json.loads(folder.with_name(f"id_{folder.name}.json").read_text())[folder.name]["is_finalized"]
    if path.name == "features.mmap" and not is_finalized:
        raise GradattrError(f"{path} is unfinished. Run TRAK's finalize_features, or name grads.mmap beside it.")


def _less_dimension_folders(folder: Path) -> list[Path]:
    return [path for path in files_in(folder, _LESS_DIMENSION) if path.is_dir()]


def _trak_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*grads.mmap"), *folder.glob("*/*grads.mmap")])

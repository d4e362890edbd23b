"""Arrays with no record of how they were made: in memory, in a .npy file, or as LESS and TRAK saved them."""

import glob
import json
import math
import os
import pickle
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.formats import RowBlock, rescaled, row_norms
from gradattr.store.serialization import read_array
from gradattr.utils.console import note
from gradattr.utils.files import UnchangedFile

_LESS_WHOLE = "all_unormalized.pt"  # LESS's own spelling
_LESS_UNIT = "all_orig.pt"


class BareRows:
    """Rows of real numbers. One vector alone is taken as one row."""

    def __init__(self, source: Path | Any, name: str) -> None:
        self.name, self.on_disk = name, isinstance(source, Path)
        self._file = UnchangedFile(source) if isinstance(source, Path) else None
        if self._file:
            shape, self._fortran, self._dtype, self._offset = _read_preamble(self._file)
        else:
            self._array = _as_array(source, name)
            shape, self._dtype = self._array.shape, self._array.dtype
        if self._dtype.hasobject:
            raise GradattrError(
                f"{name} holds pickled Python objects, which gradattr never loads. Save it as an array of floats."
            )
        if self._dtype.kind not in "fiub":
            raise GradattrError(f"{name} holds {self._dtype} values, not real numbers. Save it as an array of floats.")
        if len(shape) not in (1, 2) or min(shape) < 1:
            raise GradattrError(f"{name} has shape {list(shape)}. It must be [rows, dimensions], with neither empty.")
        self._shape = shape
        self.count, self.dim = shape if len(shape) == 2 else (1, shape[0])
        if self._file and self._file.size < (needed := self._offset + math.prod(shape) * self._dtype.itemsize):
            raise GradattrError(f"{name} is cut short: it has {self._file.size:,} of {needed:,} bytes. Copy it again.")

    def block(self, start: int, stop: int) -> RowBlock:
        rows = self._read(start, stop)
        with np.errstate(invalid="ignore", over="ignore"):
            if rows.dtype.kind == "f" and rows.dtype.itemsize > 4:
                values, scales = rescaled(rows, np.dtype(np.float32))
            else:
                values, scales = np.ascontiguousarray(rows, np.float32), np.ones(len(rows))
            norms = row_norms(values) * scales
        if not np.isfinite(norms).all():
            row = start + np.flatnonzero(~np.isfinite(norms))[0]
            raise GradattrError(f"Row {row} of {self.name} holds NaN or infinity. Set such rows to zero, or drop them.")
        return RowBlock(values, scales, norms)

    def as_given(self) -> np.ndarray:
        """All of it, in its own shape and type. A file is mapped."""
        if not self._file:
            return self._read(0, self.count).reshape(self._shape)
        with self._file.open() as file:
            return np.memmap(file, self._dtype, "r", self._offset, self._shape, "F" if self._fortran else "C")

    def _read(self, start: int, stop: int) -> np.ndarray:
        if not self._file:
            return self._array.reshape(self.count, self.dim)[start:stop]
        with self._file.open() as file:
            if self._fortran:
                # Mapped afresh for each block, so that the pages do not pile up.
                return np.array(
                    np.memmap(file, self._dtype, "r", self._offset, (self.count, self.dim), "F")[start:stop]
                )
            offset = self._offset + start * self.dim * self._dtype.itemsize
            return read_array(file, offset, (stop - start, self.dim), self._dtype)


def _as_array(source: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise GradattrError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.hasobject:
        raise GradattrError(f"{name} must be a path, a store or an array of numbers, not a {type(source).__name__}.")
    return array


def _read_preamble(source: UnchangedFile) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    if not source.size:
        raise GradattrError(f"{source.path} is an empty file. Collect or copy it again.")
    with source.open() as file:
        try:
            first_version = np.lib.format.read_magic(file) == (1, 0)
            # numpy reads the whole header before it applies its own limit of 10,000 bytes.
            length = int.from_bytes(file.read(2 if first_version else 4), "little")
            if length > 10_000:
                raise ValueError
            file.seek(8)
            read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
            return *read(file), file.tell()
        except OSError:
            raise
        except Exception:  # numpy parses the header as Python source, and fails in many ways
            raise GradattrError(
                f"{source.path} is neither a store nor a .npy file. Make one with `gradattr collect` or numpy.save."
            ) from None


class TensorRows(BareRows):
    """One tensor in a file of torch.save. The file is mapped, so it need not fit in memory."""

    def __init__(self, path: Path) -> None:
        import torch

        try:
            with open(path, "rb") as file:
                zipped = file.read(2) == b"PK"
            tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:
            raise GradattrError(
                f"{path} is damaged or holds pickled Python objects, which gradattr never loads. Save one tensor."
            ) from None
        except Exception:  # torch fails in many ways on a file that is not its own
            raise GradattrError(f"{path} is not a whole file of torch.save. Copy it again.") from None
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise GradattrError(f"{path} must hold one dense tensor of floats, [rows, dimensions].")
        super().__init__(np.broadcast_to(np.float32(0), tuple(tensor.shape)), str(path))
        self.on_disk = True
        self._tensor = tensor.detach().reshape(self.count, self.dim)

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows = self._tensor[start:stop]
        return (rows if rows.element_size() == 8 else rows.float()).numpy()


def bare_file(path: Path) -> BareRows:
    if path.suffix.lower() == ".pt":
        return TensorRows(path)
    if path.suffix == ".mmap":
        _require_trak_finished(path)
    return BareRows(path, str(path))


def is_foreign_folder(folder: Path) -> bool:
    """Whether LESS or TRAK wrote it, finished or not."""
    if (folder / _LESS_WHOLE).is_file() or (folder / _LESS_UNIT).is_file():
        return True
    return bool(_less_chunks(folder) or _less_dimensions(folder) or _trak_files(folder))


def features_in(folder: Path) -> Path | None:
    """The file that a folder of LESS's stands for. None for a folder that is neither LESS's nor TRAK's."""
    if (folder / _LESS_WHOLE).is_file():
        return folder / _LESS_WHOLE
    if (folder / _LESS_UNIT).is_file():
        note(f"{folder} has only {_LESS_UNIT}, whose rows LESS scaled to length 1. Cosines are not affected.")
        return folder / _LESS_UNIT
    if _less_chunks(folder):
        raise GradattrError(f"{folder} is an unfinished run of LESS: it has no {_LESS_UNIT}. Let LESS finish it.")
    dims = _less_dimensions(folder)
    if len(dims) > 1:
        raise GradattrError(f"{folder} holds several dimensions. Name one of them, such as {dims[0]}.")
    if saved := _trak_files(folder):
        raise GradattrError(f"{folder} holds both sides of a run of TRAK. Name one of its files, such as {saved[0]}.")
    return features_in(dims[0]) if dims else None


def numbered_paths(pattern: str | os.PathLike[str]) -> dict[int, Path]:
    """What a path with {} in it gives for each checkpoint number, in ascending order. Empty for any other path."""
    pattern = os.path.expanduser(pattern)
    if "{}" not in pattern or os.path.exists(pattern):
        return {}
    pattern = os.path.normpath(pattern)
    first, *rest = map(re.escape, pattern.split("{}"))
    shape = re.compile(first + "([0-9]+)" + r"(?:\1)".join(rest))
    found: dict[int, Path] = {}
    for path in glob.glob("*".join(map(glob.escape, pattern.split("{}")))):
        if (match := shape.fullmatch(path)) and found.setdefault(int(match[1]), Path(path)) != Path(path):
            raise GradattrError(f"{path} and {found[int(match[1])]} have the same number. Move one of them away.")
    if not found:
        raise GradattrError(f"Nothing matches {pattern} with a checkpoint's number in place of {{}}. Check the path.")
    return dict(sorted(found.items()))


def _less_chunks(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(r"(grads|reps)-[0-9]+\.pt", path.name)]


def _less_dimensions(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if re.fullmatch("dim[0-9]+", path.name) and path.is_dir())


def _trak_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*grads.mmap"), *folder.glob("*/*grads.mmap")])


def _require_trak_finished(path: Path) -> None:
    """TRAK makes its files at full size and full of zeros, so only its own marks tell whether they are done."""
    marks = path.with_name("_is_featurized.mmap")
    if path.name in ("grads.mmap", "features.mmap") and marks.is_file():
        done = BareRows(marks, str(marks))
        if missing := np.count_nonzero(done.block(0, done.count).values == 0):
            raise GradattrError(f"{path} is unfinished: TRAK has yet to featurize {missing:,} rows. Let it finish.")
    folder, finalized = path.absolute().parent, True
    with suppress(OSError, ValueError, LookupError, TypeError):
        finalized = json.loads(folder.with_name(f"id_{folder.name}.json").read_text())[folder.name]["is_finalized"]
    if path.name == "features.mmap" and not finalized:
        raise GradattrError(f"{path} is unfinished. Run TRAK's finalize_features, or name grads.mmap beside it.")

"""Reads bare arrays, which have no record of how they were made: in memory, in a .npy file, or in a .pt file.

`open_store` wraps them as stores, so that features from other tools can be scored.
"""

import glob
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.less_and_trak import check_trak_finished
from gradattr.store.number_formats import RowBlock, rescale_rows, row_norms
from gradattr.utils.files import UnchangedFile


class BareRows:
    """Rows of real numbers, from an array or the path of a .npy file. A single vector counts as one row."""

    def __init__(self, source: Path | Any, name: str) -> None:
        self.name, self.on_disk = name, isinstance(source, Path)
        self._file = UnchangedFile(source) if self.on_disk else None
        self._array = None if self._file else _as_array(source, name)
        array = self._open()
        self._shape = array.shape
        if array.dtype.kind not in "fiub":
            raise GradattrError(f"{name} holds {array.dtype} values, not real numbers. Save it as an array of floats.")
        if array.ndim not in (1, 2) or not array.size:
            raise GradattrError(
                f"{name} has shape {list(array.shape)}. It must be [rows, dimensions], with neither empty."
            )
        self.count, self.dim = np.atleast_2d(array).shape

    def block(self, start: int, stop: int) -> RowBlock:
        rows = self._read(start, stop)
        with np.errstate(invalid="ignore", over="ignore"):
            if rows.dtype.kind == "f" and rows.dtype.itemsize > 4:  # float64 may be out of float32's range
                values, scales = rescale_rows(rows, np.dtype(np.float32))
            else:
                values, scales = np.require(rows, np.float32, ["C_CONTIGUOUS", "WRITEABLE"]), np.ones(len(rows))
            norms = row_norms(values) * scales
        if not np.isfinite(norms).all():
            row = start + np.flatnonzero(~np.isfinite(norms))[0]
            raise GradattrError(f"Row {row} of {self.name} holds NaN or infinity. Set such rows to zero, or drop them.")
        return RowBlock(values, scales, norms)

    def as_original_array(self) -> np.ndarray:
        """Return the whole array with its original shape and type. A .npy file is memory-mapped."""
        return self._read(0, self.count).reshape(self._shape)

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.atleast_2d(self._open())[start:stop]

    def _open(self) -> np.ndarray:
        """Return the array. A file is mapped again for each block, so that its pages do not pile up in memory."""
        if not self._file:
            return np.asarray(self._array)
        with self._file.open() as file:
            try:
                return np.asarray(np.lib.format.open_memmap(file.name, "r"))
            except OSError:
                raise
            except Exception as error:  # numpy parses the header as Python source, which can raise many kinds
                raise GradattrError(
                    f"{self.name} is neither a store nor a whole .npy file of numbers ({error!s:.100}). "
                    "Copy it again, or make one with `gradattr collect` or numpy.save."
                ) from None


class TensorRows(BareRows):
    """The rows of one tensor that `torch.save` wrote. The file is memory-mapped, so it need not fit in memory."""

    def __init__(self, path: Path) -> None:
        import torch

        try:
            with open(path, "rb") as file:
                is_zip = file.read(2) == b"PK"  # torch cannot map its older format
            tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        except Exception:  # torch raises many kinds of exception for a file that it did not write
            raise GradattrError(
                f"{path} is damaged, or holds pickled Python objects, which gradattr never loads. "
                "Copy it again, or save one tensor with torch.save."
            ) from None
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise GradattrError(f"{path} must hold one dense tensor of floats, [rows, dimensions].")
        # numpy has no bfloat16, so the base class checks a placeholder of the same shape that takes no memory.
        super().__init__(np.broadcast_to(np.float32(0), tuple(tensor.shape)), str(path))
        self.on_disk = True
        self._tensor = tensor.detach().reshape(self.count, self.dim)

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows = self._tensor[start:stop]
        return (rows if rows.element_size() == 8 else rows.float()).numpy()


def open_bare_array(path: Path) -> BareRows:
    """Open a .pt file, or any other file as .npy. TRAK's .mmap files are in the .npy format."""
    if path.suffix.lower() == ".pt":
        return TensorRows(path)
    if path.suffix == ".mmap":
        check_trak_finished(path)
    return BareRows(path, str(path))


def numbered_paths(pattern: str | os.PathLike[str]) -> dict[int, Path]:
    """Expand a path in which {} stands for a checkpoint's number, in ascending order. Any other path gives {}."""
    pattern = os.path.expanduser(pattern)
    if "{}" not in pattern or os.path.exists(pattern):
        return {}
    pieces = os.path.normpath(pattern).split("{}")
    first, *rest = map(re.escape, pieces)
    regex = re.compile(first + "([0-9]+)" + r"(?:\1)".join(rest))  # every {} stands for the same number
    paths: dict[int, Path] = {}
    for path in glob.glob("*".join(map(glob.escape, pieces))):
        if match := regex.fullmatch(path):
            number = int(match[1])
            if number in paths:
                raise GradattrError(f"{path} and {paths[number]} have the same number. Move one of them away.")
            paths[number] = Path(path)
    if not paths:
        raise GradattrError(f"Nothing matches {pattern} with a checkpoint's number in place of {{}}. Check the path.")
    return dict(sorted(paths.items()))


def _as_array(source: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise GradattrError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.hasobject:
        raise GradattrError(f"{name} must be a path, a store or an array of numbers, not a {type(source).__name__}.")
    return array

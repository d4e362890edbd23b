"""Arrays from anywhere, in a .npy file or in memory, with no record of how they were made."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.files import Unchanged
from gradattr.store.numbers import Block, rescaled, row_norms
from gradattr.store.tensors import read_array


class BareRows:
    """Rows of real numbers. One vector alone is taken as one row."""

    def __init__(self, source: Path | Any, name: str) -> None:
        self.name, self.on_disk = name, isinstance(source, Path)
        self._file = Unchanged(source) if isinstance(source, Path) else None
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

    def block(self, start: int, stop: int) -> Block:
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
        return Block(values, scales, norms)

    def as_given(self) -> np.ndarray:
        """All of it as float64, in its own shape."""
        return self._read(0, self.count).astype(np.float64).reshape(self._shape)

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


def _read_preamble(source: Unchanged) -> tuple[tuple[int, ...], bool, np.dtype, int]:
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

"""Reads rows that are already tokenized: `input_ids`, with optional labels and masks."""

from typing import Any

import numpy as np

from gradattr.data.shapes.cells import parse_structured
from gradattr.data.shapes.schema import BOUNDS, LENGTHS, POSITIONS, SEGMENTS, TOKEN_MASKS
from gradattr.data.validation import BadRow, count_note

IGNORED = -100  # the label of a token without a loss, as in transformers


def read_token_ids(cells: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and labels without padding. Raises BadRow if the row packs several examples."""
    ids = _read_integers(cells, "input_ids", None)
    labels = _read_integers(cells, "labels", len(ids)) if "labels" in cells else ids
    unpadded = np.arange(len(ids))
    if "attention_mask" in cells:
        unpadded = np.flatnonzero(_read_integers(cells, "attention_mask", len(ids)))
    for column in (*POSITIONS, *LENGTHS, *BOUNDS, *SEGMENTS):
        if column in cells and _shows_packing(cells, column, len(ids), unpadded):
            raise BadRow(
                f"several examples are packed into this row, as its {column} shows. "
                "Give the data as it was before packing"
            )
    if len(unpadded) and unpadded[-1] - unpadded[0] >= len(unpadded):
        raise BadRow("attention_mask has zeros between its ones. Pad only at the ends")
    for column in TOKEN_MASKS:
        if column == "loss_mask" and column in cells:
            mask = _read_integers(cells, column, len(ids))
            if not np.isin(mask, (0, 1)).all():
                raise BadRow("loss_mask may hold only 0 and 1, since tokens cannot be weighted")
            labels = np.where(mask != 0, labels, IGNORED)
        elif column in cells and "labels" not in cells:
            labels = np.where(_read_integers(cells, column, len(ids)) != 0, labels, IGNORED)
        elif (mask := _optional_numbers(cells, column)).shape == ids.shape and (
            labels[unpadded][mask[unpadded] == 0] != IGNORED
        ).any():
            count_note("with labels on tokens that a mask leaves out ({names}): the labels count", column)
    return ids[unpadded], labels[unpadded]


def _shows_packing(cells: dict[str, Any], column: str, length: int, unpadded: np.ndarray) -> bool:
    """Return whether a column shows several examples in one row. `unpadded` has the positions of the real tokens."""
    if column in POSITIONS:
        return bool((np.diff(_read_integers(cells, column, length)[unpadded]) != 1).any())
    numbers = _optional_numbers(cells, column).ravel()
    if column in LENGTHS:
        return int(np.count_nonzero(numbers > 0)) > 1
    if column in BOUNDS:
        return len(unpadded) > 0 and bool(((unpadded[0] < numbers) & (numbers <= unpadded[-1])).any())
    return len(numbers) == length and bool(np.diff(numbers[unpadded]).any())


def _optional_numbers(cells: dict[str, Any], column: str) -> np.ndarray:
    """Return a column's numbers, or an empty array if it is missing or contains something else."""
    try:
        return np.asarray(parse_structured(cells[column], column) if column in cells else [], dtype=float)
    except (BadRow, ValueError, TypeError, OverflowError):
        return np.empty(0)


def _read_integers(cells: dict[str, Any], column: str, length: int | None) -> np.ndarray:
    value = parse_structured(cells[column], column)
    try:
        numbers = np.asarray(value)
    except ValueError:
        numbers = np.asarray(None)
    if "mask" in column and numbers.dtype.kind == "f" and np.isin(numbers, (0, 1)).all():
        numbers = numbers.astype(bool)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in ("ib" if "mask" in column else "i")):
        raise BadRow(f"{column} must be a flat list of whole numbers, not {value!r:.60}")
    if length is not None and len(numbers) != length:
        raise BadRow(f"{column} has {len(numbers):,} entries and input_ids has {length:,}. They must match")
    return numbers.astype(np.int64)

"""What is known about each row beside its vector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_PREVIEW_CHARACTERS = 4096
FACT_TYPES = {
    "loss": "<f4",
    "tokens": "<i4",
    "labelled": "<i4",
    "flags": "<u4",
    "source": "<i4",
    "line": "<i8",
    "origin": "<i8",
}


@dataclass(frozen=True)
class RowFacts:
    """Columns of equal length."""

    loss: np.ndarray
    tokens: np.ndarray
    labelled: np.ndarray  # how many of the tokens carry a loss
    flags: np.ndarray  # bits of RowFlag
    source: np.ndarray  # index into the header's data["sources"]
    line: np.ndarray  # where in that source the row stands
    origin: np.ndarray  # the input record that the row came from
    preview: list[str]


def pack_texts(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """UTF-8 bytes end to end, and where each text ends."""
    encoded = [text[:MAX_PREVIEW_CHARACTERS].encode("utf-8", "backslashreplace") for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([len(text) for text in encoded], dtype="<i8")


def unpack_texts(data: np.ndarray, ends: np.ndarray, wanted: np.ndarray) -> list[str]:
    starts = np.concatenate([[0], ends[:-1]])
    return [data[starts[at] : ends[at]].tobytes().decode("utf-8", "replace") for at in wanted]

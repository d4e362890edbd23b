"""The original columns of a store's rows, where the data can still be found."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.scoring.originals import Originals
from gradattr.scoring.source import Side

T = TypeVar("T")


def from_data(side: Side, place: Any, flag: str, read: Callable[[Originals], T], needed: bool = False) -> T | None:
    """What `read` makes of the data. Data that nobody asked for may be missing or changed, which is only noted."""
    if place is None and not needed and not side.data:
        return None
    try:
        return read(Originals(side, place, flag))
    except GradattrError as error:
        if place is not None or needed:
            raise
        note(f"Going without the original columns. {error}")
        return None


def cells_of(originals: Originals, origins: np.ndarray) -> list[dict[str, Any]]:
    wanted = set(origins.tolist())
    found = {at: row.values for at, row in enumerate(originals) if at in wanted}
    return [found[origin] for origin in origins.tolist()]

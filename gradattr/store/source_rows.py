"""The rows behind a store or scores: what was recorded of them, and their data, read again and checked."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xxhash

from gradattr.config.data import RowOptions
from gradattr.config.declare import declared_options, parse
from gradattr.data import BadRow, Row, reopen_rows
from gradattr.errors import GradattrError
from gradattr.store.shard import RowFacts
from gradattr.utils.console import format_count, note
from gradattr.utils.text import short_names

T = TypeVar("T")


@dataclass(frozen=True)
class RowSet:
    """The training rows, or one TARGET. Of a bare array, only the name and the count are known."""

    name: str
    count: int
    data: dict[str, Any] | None = None  # the record of the data, as in a header
    facts: Callable[[np.ndarray], RowFacts] | None = None
    hashes: Callable[[], np.ndarray] | None = None
    made_by: dict[str, Any] | None = None  # its store's identity, for records and reports
    read_fact: Callable[[str], np.ndarray | None] | None = None  # for `fact`, which then need not decode every text
    previews: Sequence[str] | None = None  # of rows that were never tokenized, and so have no facts

    @property
    def original_rows(self) -> int:
        """How many rows of the data were read. Chunks, and recorded sequences that match no row, add to `count`."""
        return (self.data or {}).get("original_rows", self.count)

    def fact(self, name: str, rows: np.ndarray | None = None) -> np.ndarray | None:
        """One of the numbers of `RowFacts`, for every row or for these, if it is known."""
        rows = np.arange(self.count) if rows is None else rows
        if self.read_fact:
            column = self.read_fact(name)
            return None if column is None else column[rows]
        return getattr(self.facts(rows), name) if self.facts else None

    def texts(self, rows: np.ndarray) -> list[str]:
        if self.previews:
            return [self.previews[row] for row in rows]
        return self.facts(rows).preview if self.facts else [""] * len(rows)

    def origins(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Which record of the data each row, or each of these, came from. The chunks of a document share one.

        A sequence of a followed run that matches no record has an origin past the last record.
        """
        rows = np.arange(self.count) if rows is None else rows
        origins = self.fact("origin", rows)
        return rows if origins is None else origins


def data_name(data: dict[str, Any]) -> str:
    names = [str(source["name"]) for source in data["sources"]]
    return ", ".join(names if len(names) <= 3 else [*names[:3], "..."])


def source_names(data: dict[str, Any] | None) -> list[str]:
    """Short names of the files in a record of data."""
    return short_names([str(source["name"]) for source in (data or {}).get("sources", ())])


class SourceRows:
    """`place` is what the user gave under `flag`; without it, the data is sought where it was collected."""

    def __init__(self, side: RowSet, place: Any, flag: str) -> None:
        self._side, self._flag, self._record = side, flag, side.data or {}
        known = {item.key for item in declared_options(RowOptions)} - {"data_revision"}  # `place` may be a local copy
        options = parse(RowOptions, {k: v for k, v in self._record.get("row_options", {}).items() if k in known})
        self.rows = reopen_rows(self._recorded_place() if place is None else place, options, self._record)
        self.count = side.original_rows
        self.used_columns = {column for shape in self._record.get("shapes", ()) for column in shape["columns"]}
        self.files: list[str] = [source["path"] for source in self.rows.sources if source["path"]]

    def __iter__(self) -> Iterator[Row]:
        """Refuses at the end, so nothing may be acted on before."""
        digest, count = xxhash.xxh3_128(), 0
        for count, row in enumerate(self.rows, 1):
            try:
                digest.update(row.content())
            except BadRow:
                digest.update(b"{}")
            if row.fault and not self._record:
                raise self.rows.refusal(row, BadRow(row.fault))
            if count <= self.count:
                yield row
        expected = self._record.get("fingerprint")
        if count != self.count or expected not in (None, digest.hexdigest()):
            found = ", ".join(str(source["name"]) for source in self.rows.sources[:3])
            raise GradattrError(
                f"{found} is not the data that {self._side.name} was collected from: it has "
                f"{format_count(count, 'row')} (content {digest.hexdigest()[:12]}), not {self.count:,}"
                + (f" (content {expected[:12]})" if expected else "")
                + f". Name that data with {self._flag}, with the same rows and columns in the same order."
            )

    def _recorded_place(self) -> list[str]:
        # A source with no path is a hub name, or rows that were passed in Python.
        places = [source["path"] or source["name"] for source in self._record.get("sources", ())]
        for source in self._record.get("sources", ()):
            if source["path"] and not os.path.exists(source["path"]):
                raise GradattrError(
                    f"{self._side.name} was collected from {source['path']}, which is no longer there. "
                    f"Say where it is now with {self._flag}."
                )
            if not source["path"] and ("/" not in source["name"] or " " in source["name"]):
                places = []
        if not places:
            raise GradattrError(f"No record says which file {self._side.name} came from. Name it with {self._flag}.")
        return places


def from_data(side: RowSet, place: Any, flag: str, read: Callable[[SourceRows], T], needed: bool = False) -> T | None:
    """What `read` makes of the data. Data that nobody asked for may be missing or changed, which is only noted."""
    if place is None and not needed and not side.data:
        return None
    try:
        return read(SourceRows(side, place, flag))
    except GradattrError as error:
        if place is not None or needed:
            raise
        note(f"Going without the original columns. {error}")
        return None

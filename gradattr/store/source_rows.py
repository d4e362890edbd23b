"""Connects a store, or saved scores, to the data that it was made from.

Selection, reports and explanations use `RowSet` for what was recorded about the rows, and `SourceRows` to read the
original data again and check that it has not changed.
"""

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
from gradattr.store.header import first_few
from gradattr.store.shard import RowFacts
from gradattr.utils.console import format_count, note
from gradattr.utils.text import short_names

T = TypeVar("T")


@dataclass(frozen=True)
class RowSet:
    """What is known about the training rows, or about one set of targets. A bare array has only a name and a count."""

    name: str
    count: int
    data: dict[str, Any] | None = None  # the data's sources and options, as in `Header.data`
    facts: Callable[[np.ndarray], RowFacts] | None = None  # reads the facts of the rows with these numbers
    hashes: Callable[[], np.ndarray] | None = None  # reads every row's hash of its tokens and labels
    manifest_json: dict[str, Any] | None = None  # the store's manifest as JSON, for records and reports
    read_fact: Callable[[str], np.ndarray | None] | None = None  # reads one column, without decoding the texts
    previews: Sequence[str] | None = None  # the texts of rows that were never tokenized, and so have no facts

    @property
    def original_rows(self) -> int:
        """The number of rows in the data. `count` also includes chunks, and recorded sequences that match no row."""
        return (self.data or {}).get("original_rows", self.count)

    def fact(self, name: str, rows: np.ndarray | None = None) -> np.ndarray | None:
        """Return one numeric column of `RowFacts`, for all rows or for these, or None if it is unknown."""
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
        """Return the index in the data of each row, or of these. The chunks of one document have the same index.

        A recorded sequence that matches no row of the data has an index past the data's end.
        """
        rows = np.arange(self.count) if rows is None else rows
        origins = self.fact("origin", rows)
        return rows if origins is None else origins


def data_name(data: dict[str, Any]) -> str:
    """Name the sources in a `Header.data`, for a message."""
    return first_few([str(source["name"]) for source in data["sources"]], 3)


def source_names(data: dict[str, Any] | None) -> list[str]:
    """Return the shortest distinct names of the sources in a `Header.data`."""
    return short_names([str(source["name"]) for source in (data or {}).get("sources", ())])


class SourceRows:
    """The original rows of a `RowSet`, read again with the options that they were collected with.

    `location` is where the user says that the data is, or None to use the recorded paths. `flag` is the option that
    gives the location, for error messages.
    """

    def __init__(self, row_set: RowSet, location: Any, flag: str) -> None:
        self._name, self._flag, self._recorded = row_set.name, flag, row_set.data or {}
        # The revision is left out, because `location` may be a local copy of a dataset from the hub.
        known_keys = {option.key for option in declared_options(RowOptions)} - {"data_revision"}
        options = {key: value for key, value in self._recorded.get("row_options", {}).items() if key in known_keys}
        if location is None:
            location = self._recorded_locations()
        self.rows = reopen_rows(location, parse(RowOptions, options), self._recorded)
        self.count = row_set.original_rows
        self.used_columns = {column for shape in self._recorded.get("shapes", ()) for column in shape["columns"]}
        self.files: list[str] = [source["path"] for source in self.rows.sources if source["path"]]

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows. Changed data raises an error only after the last row, so read them all before using any."""
        digest, count = xxhash.xxh3_128(), 0
        for count, row in enumerate(self.rows, 1):
            try:
                digest.update(row.content())
            except BadRow:
                digest.update(b"{}")
            if row.fault and not self._recorded:
                raise self.rows.refusal(row, BadRow(row.fault))
            if count <= self.count:
                yield row
        actual, expected = digest.hexdigest(), self._recorded.get("fingerprint")
        if count != self.count or expected not in (None, actual):
            sources = ", ".join(str(source["name"]) for source in self.rows.sources[:3])
            expected_content = f" (content {expected[:12]})" if expected else ""
            raise GradattrError(
                f"{sources} is not the data that {self._name} was collected from: it has "
                f"{format_count(count, 'row')} (content {actual[:12]}), not {self.count:,}{expected_content}. "
                f"Name that data with {self._flag}, with the same rows and columns in the same order."
            )

    def _recorded_locations(self) -> list[str]:
        sources = self._recorded.get("sources", ())
        for source in sources:
            if source["path"] and not os.path.exists(source["path"]):
                raise GradattrError(
                    f"{self._name} was collected from {source['path']}, which is no longer there. "
                    f"Say where it is now with {self._flag}."
                )
        # A source without a path is either a dataset on the hub, or rows that were passed as Python objects.
        if not sources or not all(source["path"] or _is_hub_name(source["name"]) for source in sources):
            raise GradattrError(f"No record says which file {self._name} came from. Name it with {self._flag}.")
        return [source["path"] or source["name"] for source in sources]


def read_source_data(
    row_set: RowSet, location: Any, flag: str, read: Callable[[SourceRows], T], needed: bool = False
) -> T | None:
    """Call `read` on the original rows, and return its result.

    Missing or changed data is an error if it is `needed` or the user gave its `location`. Otherwise the result is None.
    """
    is_optional = location is None and not needed
    if is_optional and not row_set.data:
        return None
    try:
        return read(SourceRows(row_set, location, flag))
    except GradattrError as error:
        if not is_optional:
            raise
        note(f"Going without the original columns. {error}")
        return None


def _is_hub_name(name: str) -> bool:
    return "/" in name and " " not in name

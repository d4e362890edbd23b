"""The interface between the readers of this package and `Rows`, which iterates over a list of Sources."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradattr.data.formats.text_files import RawRow, TextFile


@dataclass(frozen=True)
class Source:
    """One file, one split of a data set, or one Python object. Each call of `read` starts from its first row."""

    name: str
    path: str | None
    read: Callable[[], Iterator[RawRow]]
    kind: str | None = None  # of a file: json, table, text, parquet or arrow
    revision: str | None = None  # the commit of a hub data set
    options: dict[str, Any] | None = None  # its entry in --file-options
    file: TextFile | None = None  # if it is JSON, a table or plain text
    batches: Callable[[], Iterator[Any]] | None = None  # its rows as Arrow record batches, if they have Arrow types

"""Which reader a file gets.

A row's values and line go into stored fingerprints, so each reader gives them exactly as they were written.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from gradattr.data.arrow_files import read_arrow, read_parquet
from gradattr.data.compression import without_compression
from gradattr.data.csv_files import read_table
from gradattr.data.json_files import read_json
from gradattr.data.text_files import RawRow, TextFile, read_text
from gradattr.errors import GradattrError

KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
}


def suffix_of(path: Path) -> str:
    return without_compression(path).suffix.lower()


def kind_of(path: Path) -> str | None:
    return KINDS.get(suffix_of(path))


def file_reader(
    file: TextFile, text_rows: str, known_columns: Collection[str]
) -> tuple[Callable[[], Iterator[RawRow]], str]:
    """A function that reads the file from its start, and the file's kind, which is one of the values of KINDS."""
    name, kind = file.name, kind_of(file.path)
    if kind in ("parquet", "arrow"):
        return partial(read_parquet if kind == "parquet" else read_arrow, name, file.path), kind
    if kind in (None, "text"):
        with file.open() as (stream, _):
            head = stream.read(4096)
        if re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', head) and text_rows == "line":
            kind = "json"
        elif kind is None:
            raise GradattrError(f"The type of {name} is unknown. Its name must end in one of {', '.join(KINDS)}.")
    if kind == "json":
        return partial(read_json, file), kind
    if kind == "table":
        return partial(read_table, file, known_columns), kind
    return partial(read_text, file, text_rows), "text"

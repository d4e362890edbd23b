"""Chooses the reader for a file. To add a file format, add its suffixes to KINDS and its reader to `file_reader`.

A reader yields a RawRow for each row. It must give values exactly as they were written, because stores keep a
fingerprint of them.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from gradattr.data.formats.arrow_files import read_arrow, read_parquet
from gradattr.data.formats.compression import without_compression
from gradattr.data.formats.csv_files import read_table
from gradattr.data.formats.json_files import read_json
from gradattr.data.formats.text_files import RawRow, TextFile, read_text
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
    """Return the lowercase suffix that names the format, which is .jsonl for rows.jsonl.gz."""
    return without_compression(path).suffix.lower()


def kind_of(path: Path) -> str | None:
    """Return the kind of file that the suffix names, or None if it is unknown."""
    return KINDS.get(suffix_of(path))


def file_reader(
    file: TextFile, text_rows: str, known_columns: Collection[str]
) -> tuple[Callable[[], Iterator[RawRow]], str]:
    """Return a function that reads the file from its start, and the file's kind, which is a value of KINDS."""
    name, kind = file.name, kind_of(file.path)
    if kind in ("parquet", "arrow"):
        return partial(read_parquet if kind == "parquet" else read_arrow, name, file.path), kind
    if kind in (None, "text"):
        with file.open() as (stream, _):
            head = stream.read(4096)
        # A file that starts like a JSON object, or a list of objects, is read as JSON whatever its name.
        if re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', head) and text_rows == "line":
            kind = "json"
        elif kind is None:
            raise GradattrError(f"The type of {name} is unknown. Its name must end in one of {', '.join(KINDS)}.")
    if kind == "json":
        return partial(read_json, file), kind
    if kind == "table":
        return partial(read_table, file, known_columns), kind
    return partial(read_text, file, text_rows), "text"

"""Chooses the reader for a file. To add a file format, add its suffixes to KINDS and its reader to `file_source`.

A reader yields a RawRow for each row. It must give values exactly as they were written, because stores keep a
fingerprint of them.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.data.formats.arrow_files import read_arrow_rows, read_record_batches
from gradattr.data.formats.compression import without_compression
from gradattr.data.formats.csv_files import read_table
from gradattr.data.formats.json_files import read_json
from gradattr.data.formats.source import Source
from gradattr.data.formats.text_files import TextFile, read_text
from gradattr.data.shapes.schema import ShapeDetector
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


def file_source(name: str, path: Path, options: RowOptions, file_options: dict[str, Any] | None, prefix: str) -> Source:
    """Return the Source for one file. `file_options` is its entry in --file-options, if it has one."""
    kind = kind_of(path)
    if kind in ("parquet", "arrow"):
        read, batches = partial(read_arrow_rows, name, path, kind), partial(read_record_batches, name, path, kind)
        return Source(name, str(path), read, kind, options=file_options, batches=batches)
    file, options = TextFile(name, path), options.for_file(file_options)
    if kind in (None, "text"):
        with file.open() as (stream, _):
            head = stream.read(4096)
        # A file that starts like a JSON object, or a list of objects, is read as JSON whatever its name.
        if re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', head) and options.text_rows == "line":
            kind = "json"
        elif kind is None:
            raise GradattrError(f"The type of {name} is unknown. Its name must end in one of {', '.join(KINDS)}.")
    readers = {
        "json": partial(read_json, file),
        "table": partial(read_table, file, ShapeDetector(options, prefix).known_columns()),
        "text": partial(read_text, file, options.text_rows),
    }
    return Source(name, str(path), readers[kind], kind, options=file_options, file=file)

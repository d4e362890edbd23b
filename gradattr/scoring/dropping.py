"""`select --drop`: the data without the chosen rows. In the data's own format, the rest is copied as it stands."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from gradattr.console import note
from gradattr.data import BadRow
from gradattr.data.json_files import has_rows_on_own_lines
from gradattr.data.readers import KINDS
from gradattr.data.text_files import TextFile
from gradattr.errors import GradattrError
from gradattr.options.score import TABLE_SUFFIXES
from gradattr.originals import Originals
from gradattr.scoring.files import write_table

COPIED_KINDS = ("parquet", "json", "table", "text")


def write_remaining(file: BinaryIO, out: Path, originals: Originals, dropped: set[int]) -> None:
    suffix, files = out.suffix.lower(), originals.files
    if limit := originals.rows.options.limit:
        note(f"Only the first {limit:,} rows were scored, because of --limit, so {out} has none of the later ones.")
    source = Path(files[0]) if len(files) == len(originals.rows.sources) == 1 else None
    if source and source.suffix.lower() == suffix and not limit:
        if KINDS.get(suffix) == "parquet":
            _copy_parquet(file, source, dropped)
            return
        if KINDS.get(suffix) in COPIED_KINDS and _copied_lines(file, source, originals, dropped):
            return
    if suffix not in TABLE_SUFFIXES:
        raise GradattrError(f"These rows cannot be written as {suffix}. Give an --out that ends in .jsonl or .parquet.")

    note(f"{out} is written afresh, as plain rows. Only one uncompressed file with rows on their own lines is copied.")

    def remaining() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(originals):
            if row.fault:
                remedy = " It would be lost. Mend it, or give --out the data's own ending, which copies lines."
                raise originals.rows.refusal(row, BadRow(row.fault), remedy)
            if number not in dropped:
                yield row.values

    write_table(file, out, list(dict.fromkeys(column for row in remaining() for column in row)), remaining())


def _copied_lines(file: BinaryIO, source: Path, originals: Originals, dropped: set[int]) -> bool:
    """Unless rows share lines, or lie in an array or an object. A row reaches from its line to the next row's."""
    text, starts = TextFile(str(source), source), [row.line for row in originals]
    with text.open() as (stream, _):
        encoding = stream.encoding  # type: ignore[attr-defined]
    if len(set(starts)) < len(starts) or (KINDS[source.suffix.lower()] != "table" and not has_rows_on_own_lines(text)):
        return False
    spans = [span for number, span in enumerate(zip_longest(starts, starts[1:])) if number in dropped][::-1]
    settings: dict[str, Any] = {"encoding": encoding, "errors": "surrogateescape", "newline": ""}
    with open(source, **settings) as lines, open(file.fileno(), "w", closefd=False, **settings) as copy:
        for number, line in enumerate(lines, 1):
            while spans and number >= (spans[-1][1] or number + 1):
                spans.pop()
            if not (spans and number >= spans[-1][0]):
                copy.write(line)
    return True


def _copy_parquet(file: BinaryIO, source: Path, dropped: set[int]) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(source) as table, pyarrow.parquet.ParquetWriter(file, table.schema_arrow) as copy:
        start = 0
        for batch in table.iter_batches(4096):
            copy.write_batch(batch.filter([row not in dropped for row in range(start, start + len(batch))]))
            start += len(batch)

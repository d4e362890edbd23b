"""Writes scores and rankings as tables in JSON, JSON Lines, CSV or Parquet.

`select`, `audit` and `trace` write their tables with the same functions. CSV files never hold a cell that a spreadsheet
would run as a formula.
"""

import codecs
import csv
import datetime
import decimal
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gradattr.attribution.ranking import Rankings
from gradattr.attribution.score_source import ScoreBlock, ScoreSource
from gradattr.data.shapes.schema import is_missing
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy, prepare_array
from gradattr.utils.console import note
from gradattr.utils.outputs import check_output, output_file, protect_inputs

# A spreadsheet runs a cell that starts like this as a formula, unless the whole cell is a signed number.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r"\s*[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
# A spreadsheet converts text like this to a number or a date.
_NUMBER = re.compile(r"[\s$(.]*\d[\d\s.,:/%eE)+-]*")


def check_scores_output(source: ScoreSource, out: Path, overwrite: bool) -> None:
    """Raise if writing scores to `out`, as an array or a table, would destroy an input or another file."""
    if is_npy(out):
        with protect_inputs(source.files):
            prepare_array(out, source.shape, overwrite)
    else:
        check_output(out, overwrite=overwrite)


def save_every_row(source: ScoreSource, blocks: Iterable[ScoreBlock], out: Path) -> None:
    """Write a table with one line for each training row, for scores that have a single column."""
    columns = ["row", "score", "error"]
    if len(source.method.weights) > 1:
        columns += [f"score_{number}" for number in range(1, len(source.method.weights) + 1)]
    texts = source.train.texts(np.arange(source.train.count))

    def lines() -> Iterator[Sequence[Any]]:
        for block in blocks:
            rows = block.start + np.arange(len(block.scores))
            errors = source.errors(rows, np.zeros(1, int), block.scores)[:, 0].tolist() if source.errors else None
            for index, row in enumerate(rows.tolist()):
                by_set = [None if math.isnan(score) else score for score in block.by_set[index].tolist()]
                numbers = [block.scores[index, 0].item(), errors[index] if errors else None, *by_set]
                numbers += [None] * (len(columns) - 1 - len(numbers))  # unrolling scores only the sum of the sets
                if not block.usable[index]:
                    numbers = [None] * len(numbers)
                yield row, *numbers, texts[row]

    save_table([*columns, "text"], lines(), out)
    note(f"Wrote the scores of all {source.train.count:,} rows to {out}.")


def save_rankings(rankings: Rankings, out: Path) -> None:
    """Write a table of the highest and lowest rows for each target."""
    texts = [text for targets in rankings.source.targets for text in targets.texts(np.arange(targets.count))]
    lines = []
    for target, text in enumerate(texts):
        for end in ("top", "bottom"):
            for rank, item in enumerate(rankings.end(target, is_top=end == "top"), 1):
                lines.append((target, end, rank, item.row, item.score, item.error, item.text, text))
    save_table(["target", "end", "rank", "row", "score", "error", "text", "target_text"], lines, out)
    note(f"Wrote the --top-k rows at both ends of each target's ranking to {out}.")


def save_table(columns: Sequence[str], lines: Iterable[Sequence[Any]], out: Path) -> None:
    """Write a table of results to `out`, which the caller has already checked.

    Such a table is for reading and not for training, so text in a CSV file is escaped for spreadsheets.
    """
    if out.suffix.lower() == ".csv":
        lines = ([_escape_for_spreadsheet(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    with output_file(out, overwrite=True) as file:
        write_table(file, out, columns, (dict(zip(columns, line, strict=True)) for line in lines))


def write_table(file: BinaryIO, out: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    """Write rows to `file`, in the format given by the suffix of `out`. A row may lack some of the columns."""
    suffix = out.suffix.lower()
    try:
        if suffix == ".parquet":
            _write_parquet(file, out, columns, list(rows))
        elif suffix == ".csv":
            _write_csv(file, out, columns, rows)
        else:
            # Only a lone surrogate fails to encode, and its replacement is JSON's own escape for it.
            lines = (_to_json(row).encode(errors="backslashreplace") for row in rows)
            if suffix == ".json":
                file.writelines([b"[\n", b",\n".join(lines), b"\n]\n"])
            else:
                file.writelines(line + b"\n" for line in lines)
    except UnicodeEncodeError:
        raise GradattrError(f"Some text is not valid Unicode, which {out} cannot hold. Write .jsonl instead.") from None


def check_no_formulas(cells: Iterable[Any], out: Path) -> None:
    """Raise if a spreadsheet would run one of these cells of the CSV or TSV file `out` as a formula."""
    for cell in cells:
        if isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
            raise GradattrError(
                f"{out} was not written, because a spreadsheet would run the cell {cell!r:.60} as a formula, and "
                "escaping it would change the training data. Give an --out that ends in .jsonl or .parquet."
            )


def _escape_for_spreadsheet(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run or convert."""
    if _FORMULA.match(text) or text.startswith(("\t", "\r", "\n")) or _NUMBER.fullmatch(text):
        return "'" + text
    return text


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_to_builtin)


def _to_builtin(value: Any) -> Any:
    """Convert an array, date or decimal to a value that JSON can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)):
        return str(value)
    raise GradattrError(
        f"A cell holds {type(value).__name__}, which cannot be written as text. Write .parquet instead."
    )


def _write_csv(file: BinaryIO, out: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    # All text is quoted, so that a spreadsheet which splits at semicolons cannot start a cell inside it.
    writer = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC)
    for cells in chain([columns], ([_csv_cell(row.get(column)) for column in columns] for row in rows)):
        check_no_formulas(cells, out)
        writer.writerow(cells)


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (dict, list, tuple)):
        return _to_json(value)
    return _csv_cell(_to_builtin(value))


def _write_parquet(file: BinaryIO, out: Path, columns: Sequence[str], rows: list[dict[str, Any]]) -> None:
    import pyarrow
    import pyarrow.parquet

    arrays = {}
    for column in columns:
        cells = [row.get(column) for row in rows]
        try:
            arrays[column] = pyarrow.array(cells)
            is_lossless = all(map(_is_unchanged, cells, arrays[column].to_pylist()))
        except (pyarrow.ArrowException, OverflowError):
            is_lossless = False
        if not is_lossless:
            raise GradattrError(
                f"The column {column!r:.80} mixes types, which {out} cannot hold. Write .jsonl instead."
            )
    try:
        pyarrow.parquet.write_table(pyarrow.table(arrays), file)
    except pyarrow.ArrowNotImplementedError as error:
        raise GradattrError(f"{out} cannot hold these rows ({error}). Write .jsonl instead.") from None


def _is_unchanged(cell: Any, stored: Any) -> bool:
    """Return whether Arrow kept a cell's value.

    Arrow silently converts some mixed types, such as text among bytes. The only change allowed here is a null for a key
    that other rows have.
    """
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, dict):
        return isinstance(stored, dict) and all(_is_unchanged(cell.get(key), stored.get(key)) for key in cell | stored)
    if isinstance(cell, (list, tuple)):
        return isinstance(stored, list) and len(cell) == len(stored) and all(map(_is_unchanged, cell, stored))
    same_kind = isinstance(cell, bool) == isinstance(stored, bool)
    return same_kind and (bool(cell == stored) or (is_missing(cell) and is_missing(stored)))

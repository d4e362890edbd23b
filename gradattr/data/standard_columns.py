"""Rewrites a row that needs --file-options into standard columns, so that `select` can put all rows in one file."""

from contextlib import suppress
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.data.rows import Row, Rows
from gradattr.data.shapes.schema import ShapeDetector, decides_shape, fill_template, is_missing
from gradattr.data.validation import BadRow, capture_notes

_DEFAULT_DETECTOR = ShapeDetector(RowOptions(), "")


def in_standard_columns(rows: Rows, row: Row) -> dict[str, Any] | None:
    """Return the row with standard columns added, such as prompt and completion, or None if it needs none.

    A column that would change how the result is read is renamed, as in original_text.
    """
    options = row.options or rows.options
    try:
        with capture_notes():
            shape = rows.shape(row)
        cells = {part: row.values[column] for part, column in shape.columns.items()}
        for part in ("prompt", "response"):
            if template := getattr(options, f"{part}_template"):
                cells[part] = fill_template(template, shape.fields, row.values)
    except BadRow:
        return None  # a bad row stays as it is
    extra_input = shape.extras.get("input")

    def reads_the_same(values: dict[str, Any]) -> bool:
        """Return whether the default options find the same content in `values` as the row's options found."""
        with suppress(BadRow):
            detected = _DEFAULT_DETECTOR.detect(
                tuple(column for column, cell in values.items() if not is_missing(cell))
            )
            parts = {part: values[column] for part, column in detected.columns.items()}
            return parts == cells and detected.extras.get("input") == extra_input
        return False

    if reads_the_same(row.values):
        return None
    names = {"response": "completion", "prompt": "instruction" if extra_input else "prompt"}
    standard = {names.get(part, part): cell for part, cell in cells.items()}
    if not standard.keys() & row.values.keys() and reads_the_same(row.values | standard):
        return row.values | standard
    return {
        f"original_{column}" if decides_shape(column) and column != extra_input else column: cell
        for column, cell in row.values.items()
    } | standard

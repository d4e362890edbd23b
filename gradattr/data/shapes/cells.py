"""Interprets the value of one cell: as a list or object, a boolean, or a blank.

A table stores a list as JSON, or as Python and numpy print it, which is what pandas saves. Callers parse only the cells
that must be lists, so text that merely looks like a list stays text.
"""

import ast
import json
import re
from typing import Any

from gradattr.data.formats.json_files import parse_json
from gradattr.data.shapes.schema import is_missing, normalize_name
from gradattr.data.validation import BadRow

_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
# Without the name and the dtype, array([1], dtype=int8) and np.int64(1) are values in parentheses.
_NUMPY_ONLY = r"(?:array|tensor|list|np\.\w+)(?=\()|,\s*dtype=(?:[\w.]+|'[^']*')"
_TOKEN = re.compile(rf"{_NUMPY_ONLY}|({_STRING}|[\w.+<>-]+|\S)", re.DOTALL)
_CONSTANTS = {"nan": "None", "<NA>": "None", "np.True_": "True", "np.False_": "False"}
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Python prints double quotes only around a single one, so this is JSON, however broken.
_JSON = re.compile(r"""[^'"]*"[^'"]*\"""")


def parse_cell(text: str) -> Any:
    """Parse JSON or a printed Python value, without running any code."""
    try:
        return parse_json(text)
    except BadRow:
        if _JSON.match(text):
            raise
    try:
        [value] = ast.literal_eval(f"[{_as_literal(text)}]")
        return parse_json(json.dumps(value))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        shortened = ", since numpy prints only the ends of an array of over 1,000 items" if "..." in text else ""
        raise BadRow(
            f"neither JSON nor a list as Python prints it{shortened}. Save the rows as Parquet or JSON Lines"
        ) from None


def _as_literal(text: str) -> str:
    """Rewrite what numpy prints as a Python literal. It omits commas, and Python would read ['a' 'b'] as ['ab']."""
    tokens: list[str] = []
    for token in filter(None, _TOKEN.findall(text)):
        if tokens and tokens[-1] not in "[({,:" and token not in "])},:":
            tokens.append(",")
        tokens.append(_CONSTANTS.get(token, token))
    return "".join(tokens)


def parse_structured(value: Any, column: str) -> Any:
    """Return a cell that must be a list or object, parsing it first if it is text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value) if value.strip() else None
    except BadRow as fault:
        raise BadRow(f"{column} contains text where a list is expected, and it is {fault}") from None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_boolean(value: Any) -> bool | None:
    """Interpret true, false, 1 and 0, also as text. Returns None for anything else."""
    return None if isinstance(value, (list, tuple, dict)) else _BOOLEANS.get(normalize_name(str(value)[:20]))


def is_blank(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, (str, list, tuple, dict)) and not value)


def map_to_dict(value: Any) -> Any:
    """Convert an Arrow map, which pyarrow gives as a list of tuples. Other values are returned unchanged."""
    is_map = isinstance(value, list) and value and all(isinstance(item, tuple) and len(item) == 2 for item in value)
    return dict(value) if is_map else value


def first_present(item: dict[str, Any], *keys: str) -> Any:
    """Return the value of the first of these keys that is not missing."""
    return next((item[key] for key in keys if not is_missing(item.get(key))), None)

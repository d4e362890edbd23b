"""The list or object that a cell of text spells: as JSON, or as Python prints it, which is what pandas saves.

Only a cell that must hold a list is read here, so text that merely looks like one stays text.
"""

import ast
import json
import re
from typing import Any

from gradattr.data.json_files import parse_json
from gradattr.data.validation import BadRow

_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
# Without the name and the dtype, array([1], dtype=int8) and np.int64(1) are values in parentheses.
_NUMPY_ONLY = r"(?:array|tensor|list|np\.\w+)(?=\()|,\s*dtype=(?:[\w.]+|'[^']*')"
_TOKEN = re.compile(rf"{_NUMPY_ONLY}|({_STRING}|[\w.+<>-]+|\S)", re.DOTALL)
_CONSTANTS = {"nan": "None", "<NA>": "None", "np.True_": "True", "np.False_": "False"}
# Python prints double quotes only around a single one, so this is JSON, however broken.
_JSON = re.compile(r"""[^'"]*"[^'"]*\"""")


def parse_cell(text: str) -> Any:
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
    """numpy leaves out the commas between items, and Python would join ['a' 'b'] into one string."""
    tokens: list[str] = []
    for token in filter(None, _TOKEN.findall(text)):
        if tokens and tokens[-1] not in "[({,:" and token not in "])},:":
            tokens.append(",")
        tokens.append(_CONSTANTS.get(token, token))
    return "".join(tokens)

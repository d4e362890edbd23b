"""Columns by name, whatever their letter case; cells as text; and templates over columns."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gradattr.data.records import BadRow
from gradattr.errors import did_you_mean

_FIELD = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def folded(name: str) -> str:
    return name.strip().casefold()


def is_gap(value: Any) -> bool:
    """None, or the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and value != value)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(name[:200] for name in names[:12]) + (", ..." if len(names) > 12 else "") or "none"


def find_column(columns: Iterable[str], name: str) -> str | None:
    matches = [column for column in columns if folded(column) == folded(name)]
    if len(matches) > 1:
        raise BadRow(f"the columns {listed(map(repr, matches))} differ only in letter case or spaces. Rename one")
    return matches[0] if matches else None


def named_column(columns: tuple[str, ...], name: str, flag: str) -> str:
    found = name if name in columns else find_column(columns, name)
    if found is None:
        hint = did_you_mean(name, columns).rstrip("?").replace(" Did you mean", "; the nearest is")
        raise BadRow(f"{flag} names {name!r:.40}, which is missing or null. Columns: {listed(columns)}{hint}")
    return found


def cell_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if is_gap(value) or isinstance(value, (dict, list, tuple, bytes)):
        raise BadRow(f"{what} must be text, not {value!r:.60}")
    return str(value)


def template_fields(template: str) -> list[str]:
    return [match[1] for match in _FIELD.finditer(template) if match[1]]


def fill_template(template: str, columns: Mapping[str, str], values: Mapping[str, Any]) -> str:
    """Not str.format: column names may hold dots, colons and spaces, and nothing may reach attributes."""

    def replace(match: re.Match[str]) -> str:
        if not match[1]:
            return _ESCAPES[match[0]]
        value = values[columns[match[1]]]
        if isinstance(value, (dict, list)):
            return json.dumps(value, ensure_ascii=False, default=str)
        return cell_text(value, match[1])

    return _FIELD.sub(replace, template)

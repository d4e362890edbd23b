"""HTML for notebooks. Styles are inline and colours inherited or translucent, so that any theme suits them."""

import html
import re
from collections.abc import Iterable, Sequence

from gradattr.console import printable

_CELL = "padding:2px 8px;vertical-align:top;border:0;border-bottom:1px solid rgba(128,128,128,.25);"
_NUMBER = _CELL + "text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums"
_WORDS = _CELL + "text-align:left;white-space:normal;overflow-wrap:anywhere;max-width:60em"


def as_text(text: str) -> str:
    """Shown as it is, and with a direction of its own. MathJax finds no delimiter that has an element to itself."""
    return "<bdi>" + re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(printable(text))) + "</bdi>"


def panel(*parts: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.4">{"".join(parts)}</div>'


def heading(text: str) -> str:
    return f'<div style="font-weight:600;margin:6px 0 2px">{as_text(text)}</div>'


def remark(text: str) -> str:
    return f'<div style="opacity:.75;margin:2px 0">{as_text(text)}</div>' if text else ""


def folding(title: str, body: str, is_open: bool) -> str:
    summary = f'<summary style="cursor:pointer;font-weight:600;display:list-item">{as_text(title)}</summary>'
    return f'<details{" open" * is_open} style="margin:6px 0">{summary}{body}</details>'


def table(names: Sequence[str], rows: Iterable[Sequence[str]], numbers: int) -> str:
    """Of plain text. The first `numbers` columns are aligned to the right."""

    def line(tag: str, cells: Sequence[str]) -> str:
        styles = [_NUMBER] * numbers + [_WORDS] * (len(cells) - numbers)
        pairs = zip(styles, cells, strict=True)
        return "<tr>" + "".join(f'<{tag} style="{style}">{as_text(cell)}</{tag}>' for style, cell in pairs) + "</tr>"

    head = f"<thead>{line('th', names)}</thead>" if names else ""
    body = "".join(line("td", row) for row in rows)
    style = "border-collapse:collapse;table-layout:auto;margin:2px 0 8px;color:inherit"
    return f'<table style="{style}">{head}<tbody>{body}</tbody></table>'

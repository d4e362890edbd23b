"""Shows the findings of `trace` as an HTML file or in a notebook. Both come from templates/trace.html.

The limits here and in that template keep the file under 10 MB.
"""

import heapq
from pathlib import Path
from typing import Any, NamedTuple

from gradattr.ui.highlights import SHADES, Piece, excerpt, match_pieces, shade, token_pieces
from gradattr.ui.page import clip, read_assets, write_page
from gradattr.ui.trace_findings import Findings, LeadingRow
from gradattr.utils.text import render

_MAX_ROWS = 100
_MAX_REPLIES = 20
_ROW_CHARACTERS = 2000
_REPLY_CHARACTERS = 600
_PREVIEW_CHARACTERS = 110
_LISTED_TOKENS = 4


class _ShownRow(NamedTuple):
    found: LeadingRow  # one of the highest-scoring rows
    preview: list[Piece]  # the text around its highest-scoring token
    text: list[Piece]
    top_tokens: list[Piece]


def write_findings_report(findings: Findings, path: Path) -> None:
    """Write the report of a trace. It replaces only an earlier report that has not been edited."""
    write_page(
        path,
        "trace.html",
        title=clip(findings.title, 300),
        style=read_assets("story.css"),
        script=read_assets("story.js"),
        in_notebook=False,
        **_template_values(findings),
    )


def findings_html(findings: Findings) -> str:
    """Return the same report as a fragment for a notebook. It has no script, and its styles apply only to itself."""
    return render(
        "notebook.html",
        body="trace.html",
        title=clip(findings.title, 300),
        style=read_assets("base.css", "story.css"),
        in_notebook=True,
        **_template_values(findings),
    )


def _template_values(findings: Findings) -> dict[str, Any]:
    rows = findings.rows[:_MAX_ROWS]
    # All rows share one colour scale, so that a weak row also looks weak.
    largest = max((abs(score) for row in rows for _, score in row.tokens if score), default=0.0)
    # The score that each shade stands for. Shades follow the square root of the score.
    legend = [largest * level * abs(level) / SHADES**2 for level in range(-SHADES, SHADES + 1)]
    return {
        "findings": findings,
        "replies": [
            (reply, excerpt(match_pieces(reply.reply, reply.spans), _REPLY_CHARACTERS))
            for reply in findings.replies[:_MAX_REPLIES]
        ],
        "rows": [_show_row(row, largest) for row in rows],
        "listed_rows": {row.row for row in rows},
        "legend": [(score, shade(score, largest)) for score in legend] if largest else [],
        "clip": clip,
    }


def _show_row(row: LeadingRow, largest: float) -> _ShownRow:
    pieces = token_pieces(row.tokens, largest) if row.tokens else [Piece(row.text)]
    scored = (Piece(clip(text, 30), shade(score, largest), score) for text, score in row.tokens if score)
    top_tokens = heapq.nlargest(_LISTED_TOKENS, scored, key=lambda piece: abs(piece.score or 0))
    return _ShownRow(row, excerpt(pieces, _PREVIEW_CHARACTERS), excerpt(pieces, _ROW_CHARACTERS), top_tokens)

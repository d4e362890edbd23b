"""Writes a report as one self-contained HTML file. The trace, audit and ranking reports all use it."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Any

from gradattr.utils.console import format_bytes, note, printable
from gradattr.utils.outputs import CHECKSUM, output_file
from gradattr.utils.text import render
from gradattr.version import __version__


def write_page(
    out: Path, template: str, *, title: str, style: str, script: str, overwrite: bool = False, **values: Any
) -> None:
    """Write `template` as the body of a page, with its style sheet and script inlined."""
    style = read_assets("page.css", "base.css") + style
    page = render(
        "page.html",
        body=template,
        title=title,
        checksum=CHECKSUM,  # a placeholder that `output_file` fills in, so that later edits can be detected
        version=__version__,
        style=style,
        style_hash=_policy_hash(style),
        script=script,
        script_hash=_policy_hash(script),
        **values,
    )
    with output_file(out, overwrite=overwrite, checksum=True) as file:
        size = file.write(page.encode())
    note(f"Wrote {out} ({format_bytes(size)}). Open it in a browser.")


def read_assets(*names: str) -> str:
    """Return these style sheets or scripts from gradattr/templates, joined."""
    return "".join((files("gradattr") / "templates" / name).read_text("utf-8") for name in names)


def clip(text: str, max_characters: int) -> str:
    """Spell out control characters and shorten the text. Apply it to the user's text, to bound a page's size."""
    # Cut a huge text before escaping it. Twice the limit is enough, even if all of it is "\r\n".
    text = printable(text[: 2 * max_characters + 2].replace("\r\n", "\n"), keep="\n\t")
    return text if len(text) <= max_characters else text[: max_characters - 1] + "…"


def _policy_hash(text: str) -> str:
    """Return the hash by which the page's Content Security Policy allows this inline script or style."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

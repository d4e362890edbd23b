"""Users' text in matplotlib, which would read dollars as mathematics and knows only its own font's scripts."""

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def literal(text: str) -> str:
    return text.replace("$", r"\$")


def letters_in(width: int, text: str) -> int:
    """How many letters of this text take the room of `width` Latin ones."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return width * len(text) // (len(text) + wide) if wide else width


def with_fonts(figure: Figure) -> Figure:
    """Letters that a text's font lacks are taken from any installed font that has them."""
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        own = FT2Font(findfont(text.get_fontproperties()))
        missing = {letter for letter in text.get_text() if letter.isprintable() and not own.get_char_index(ord(letter))}
        text.set_fontfamily([*text.get_fontfamily(), *_families_with(frozenset(missing))])
    return figure


@cache
def _families_with(letters: frozenset[str]) -> list[str]:
    plain = {font.name for font in fontManager.ttflist if font.style == "normal" and font.weight == 400}
    missing, families = set(letters), []
    # matplotlib's Last Resort has a placeholder box for every letter.
    for name in sorted((name for name in plain if "Last Resort" not in name), key=lambda x: ("Sans" not in x, x)):
        if not missing:
            break
        with suppress(OSError, RuntimeError):  # removed or damaged since matplotlib listed it
            font = FT2Font(next(font.fname for font in fontManager.ttflist if font.name == name))
            if found := {letter for letter in missing if font.get_char_index(ord(letter))}:
                families.append(name)
                missing -= found
    return families

"""What goes to the terminal beside results."""

import os
import sys
import unicodedata

from tqdm import tqdm

_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, other than those in `keep`, so that users' text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(
        repr(char)[1:-1]
        if char not in keep and (unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _BIDI_CONTROLS)
        else char
        for char in text
    )


def note(message: str) -> None:
    """Tell the user something on stderr, above any progress bar. Under torchrun, the first rank speaks for all."""
    if os.environ.get("RANK", "0") == "0":
        alarm(message)


def alarm(message: str) -> None:
    """A note from whichever rank this is."""
    tqdm.write(printable(message, keep="\n"), file=sys.stderr)


def bars_hidden() -> bool:
    """tqdm reads TQDM_DISABLE only for a bar that is not told what to do."""
    return os.environ.get("TQDM_DISABLE", "") not in ("", "0")


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

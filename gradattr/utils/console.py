"""Everything that gradattr prints besides a result: notes and progress, all on stderr.

Use `note` for a message and `progress` for a long loop. Every command runs inside `quiet_libraries`, which hides
other libraries' progress bars and warnings.
"""

import logging
import os
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Generic

from tqdm import tqdm
from typing_extensions import TypeVar

T = TypeVar("T", default=None)

SECONDS_BEFORE_BAR = 2
SECONDS_BETWEEN_LOG_LINES = 60

# The logger of each verbose library, and the environment variable from which it takes its level when imported.
_VERBOSITY_VARIABLES = {
    "transformers": "TRANSFORMERS_VERBOSITY",
    "datasets": "DATASETS_VERBOSITY",
    "huggingface_hub": "HF_HUB_VERBOSITY",
}
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, other than those in `keep`, so that users' text cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(
        repr(char)[1:-1]
        if char not in keep and (unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _BIDI_CONTROLS)
        else char
        for char in text
    )


def note(message: str) -> None:
    """Print a message on stderr, above any progress bar. Under torchrun, only rank 0 prints it."""
    if os.environ.get("RANK", "0") == "0":
        note_on_every_rank(message)


def note_on_every_rank(message: str) -> None:
    """Print a message on stderr like `note`, but on every rank that calls it."""
    tqdm.write(printable(message, keep="\n"), file=sys.stderr)


class _Bar(tqdm):
    """One of gradattr's progress bars, which `quiet_libraries` leaves visible."""


class Progress(Generic[T]):
    """The progress of one task. Make one with `progress`."""

    # The task that is being shown. A task that starts inside it stays silent, so there is one bar at a time.
    _shown: ClassVar["Progress[Any] | None"] = None

    def __init__(self, items: Iterable[T], description: str, total: int | None, unit: str, hidden: bool) -> None:
        self._items = items
        self._description = description
        self._total = total
        self._unit = unit
        self._done = 0
        self._started = self._last_line = time.monotonic()
        self._bar: _Bar | None = None
        if hidden or Progress._shown is not None:
            return
        Progress._shown = self
        if _can_draw_bars():
            self._bar = _Bar(
                desc=description,
                total=total,
                unit=f" {unit}",
                unit_scale=(total or 0) >= 10_000,
                smoothing=0.05,
                delay=SECONDS_BEFORE_BAR,
                leave=False,
                disable=False,
            )

    def __iter__(self) -> Iterator[T]:
        try:
            for item in self._items:
                yield item
                self.update()
        finally:
            self.close()

    def __enter__(self) -> "Progress[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def update(self, count: int = 1) -> None:
        """Record that `count` more units are done."""
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif Progress._shown is self and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LOG_LINES:
            self._last_line = time.monotonic()
            of_total = "" if self._total is None else f" of {self._total:,}"
            elapsed = tqdm.format_interval(self._last_line - self._started)
            note(f"{self._description}: {self._done:,}{of_total} {self._unit} after {elapsed}.")

    def close(self) -> None:
        """Remove the bar, so that the next task can show its own."""
        if self._bar is not None:
            self._bar.close()
        if Progress._shown is self:
            Progress._shown = None


def progress(
    description: str, items: Iterable[T] = (), *, total: int | None = None, unit: str = "rows", hidden: bool = False
) -> Progress[T]:
    """Show the progress of a task: as a bar in a terminal or notebook, and as one line a minute in a log file.

    Nothing is shown for a short task, for a task inside another, on ranks other than 0, or with TQDM_DISABLE=1.

    Example:
        for batch in progress("Sampling", batches, unit="batches"):
            ...
        with progress("Scoring", total=len(store)) as bar:
            bar.update(len(rows))
    """
    if total is None and isinstance(items, Sized):
        total = len(items) or None
    hidden = hidden or os.environ.get("TQDM_DISABLE", "") not in ("", "0") or os.environ.get("RANK", "0") != "0"
    return Progress(items, description, total, unit, hidden)


def _can_draw_bars() -> bool:
    """Return whether stderr is a terminal or a notebook's cell, and not a file or a pipe."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide other libraries' progress bars and the Hugging Face libraries' log warnings, and restore them afterwards."""
    with ExitStack() as stack:
        stack.enter_context(_hide_library_bars())
        for library, variable in _VERBOSITY_VARIABLES.items():
            stack.enter_context(_log_only_errors(library, variable))
        yield


@contextmanager
def _hide_library_bars() -> Iterator[None]:
    """Disable each tqdm bar that is opened inside the block, except gradattr's and those of downloads.

    The libraries have switches for this, but using them would mean importing each library, which takes seconds.
    """
    original = vars(tqdm)["__init__"]
    if getattr(original, "hides_bars", False):
        yield
        return

    def init(bar: Any, *args: Any, **kwargs: Any) -> None:
        is_visible_download = kwargs.get("unit") == "B" and _can_draw_bars()
        if not isinstance(bar, _Bar) and not is_visible_download:
            kwargs["disable"] = True
        original.__get__(bar)(*args, **kwargs)

    init.hides_bars = True  # type: ignore[attr-defined]
    tqdm.__init__ = init  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        tqdm.__init__ = original  # type: ignore[method-assign]


@contextmanager
def _log_only_errors(library: str, variable: str) -> Iterator[None]:
    """Raise a library's log level to ERROR, whether or not it is imported yet, unless the user has chosen a level."""
    logger = logging.getLogger(library)
    if variable in os.environ or logger.level not in (logging.NOTSET, logging.WARNING):
        yield
        return
    os.environ[variable] = "error"
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        os.environ.pop(variable, None)
        logger.setLevel(logging.WARNING)


def format_bytes(count: float) -> str:
    """Format a size for people, such as `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

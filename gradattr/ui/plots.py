"""Draws the four plots of `gradattr.plot` with matplotlib, from the numbers that score_plots.py gathers."""

import io
import textwrap
import unicodedata
from contextlib import suppress
from functools import cache

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.patheffects import Normal, withStroke
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from gradattr.ui.excerpts import truncate_distinct
from gradattr.ui.groupings import Grouping
from gradattr.ui.summaries import Distribution, Lengths, mean_texts, spread
from gradattr.utils.text import one_line

_BLUE, _PALE, _ORANGE, _GREY = "#2563b0", "#a9c6ea", "#c2570c", "#777777"
_MAX_POINTS = 2000
_NAME_CHARACTERS = 28
_MAX_LABELLED_COLUMNS = 8


class Plot(Figure):
    """A figure that is not registered with pyplot, so that a notebook shows it only once and it need not be closed."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def _new_axes(title: str, caption: str, height: float = 4.0) -> tuple[Plot, Axes]:
    figure = Plot(figsize=(7.5, height), layout="constrained")
    width = _characters_that_fit(88, one_line(title, 170))
    figure.suptitle(_escape(textwrap.fill(one_line(title, 2 * width - 10), width)), x=0.01, ha="left", fontsize=10)
    figure.supxlabel(_escape(textwrap.fill(caption, 115)), x=0.01, ha="left", fontsize=8.5, alpha=0.75)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def distribution_plot(histogram: Distribution, title: str, label: str, count_text: str) -> Figure:
    figure, axes = _new_axes(title, f"{count_text} {histogram.caption}")
    axes.bar(histogram.edges[:-1], histogram.counts, np.diff(histogram.edges), align="edge", color=_BLUE)
    if histogram.band:
        axes.axvspan(-histogram.band, histogram.band, color=_GREY, alpha=0.35, linewidth=0)
    if histogram.noise_limit:
        for position in (-histogram.noise_limit, histogram.noise_limit):
            axes.axvline(position, color="black", linestyle="--", linewidth=1)
    axes.use_sticky_edges = False
    # A log scale keeps the few rows in the tails visible, and those are the rows that matter.
    needs_log_scale = histogram.counts.max() > 100
    if needs_log_scale:
        axes.set(yscale="log", ylim=(0.5, None))
    else:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set(xlabel=label, ylabel="training rows (log scale)" if needs_log_scale else "training rows")
    return _add_fallback_fonts(figure)


def groups_plot(column: np.ndarray, groups: Grouping, title: str, label: str, count_text: str) -> Figure:
    stats = spread(column, groups.members())
    caption = f"{count_text} Dot: the mean. Bar: the middle 80% of the rows. In brackets: how many rows."
    figure, axes = _new_axes(title, caption, 1.9 + 0.28 * len(groups.names))
    order, positions = np.argsort(stats.mean), np.arange(len(groups.names))
    axes.hlines(positions, stats.low[order], stats.high[order], color=_PALE, linewidth=7)
    axes.plot(stats.mean[order], positions, "o", color=_BLUE)
    if stats.low.min() <= 0 <= stats.high.max():
        axes.axvline(0, color=_GREY, linewidth=0.8)
    axes.set_yticks(positions, np.array(_group_labels(groups))[order])
    axes.set(xlabel=label, ylabel=_escape(one_line(groups.by, 20)), ylim=(-0.6, len(positions) - 0.4))
    return _add_fallback_fonts(figure)


def length_plot(column: np.ndarray, lengths: Lengths, title: str, label: str, count_text: str) -> Figure:
    caption = f"{count_text} {lengths.correlation(column)} Line: the median of rows of similar length."
    figure, axes = _new_axes(title, caption)
    values = column[lengths.rows].astype(np.float64)
    if len(values) <= _MAX_POINTS:
        axes.plot(lengths.lengths, values, "o", color=_BLUE, alpha=0.6, markersize=4, markeredgewidth=0)
    else:
        # The bins' edges lie between whole numbers, because otherwise some bins of short lengths would be empty.
        spacing = np.geomspace if lengths.needs_log_scale else np.linspace
        steps = spacing(lengths.lengths.min(), lengths.lengths.max() + 1, 36)
        counts, x_edges, y_edges = np.histogram2d(lengths.lengths, values, [np.unique(steps.round()) - 0.5, 60])
        shades = LinearSegmentedColormap.from_list("rows", [_PALE, _BLUE, "#0b2545"])
        mesh = axes.pcolormesh(x_edges, y_edges, counts.T, norm=LogNorm(1, max(10, counts.max())), cmap=shades)
        figure.colorbar(mesh, label="training rows", format="{x:,.0f}").minorticks_off()
        axes.use_sticky_edges = False
    medians = spread(column, lengths.members).median
    outline = withStroke(linewidth=3.5, foreground="white") if len(values) > _MAX_POINTS else Normal()
    axes.plot(lengths.centres, medians, "o-", color=_ORANGE, markersize=3, path_effects=[outline])
    if lengths.needs_log_scale:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set(xlabel="labelled tokens (log scale)" if lengths.needs_log_scale else "labelled tokens", ylabel=label)
    return _add_fallback_fonts(figure)


def map_plot(means: np.ndarray, train: Grouping, targets: Grouping, label: str, count_text: str) -> Figure:
    caption = f"{count_text} In brackets: how many rows."
    title = f"Mean {label} of each group of training rows with each group of targets"
    figure, axes = _new_axes(title, caption, 2.6 + 0.3 * len(train.names))
    limit = np.abs(means).max() or 1
    figure.colorbar(axes.imshow(means, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto"), label=f"mean {label}")
    if len(targets.names) <= _MAX_LABELLED_COLUMNS:
        texts = mean_texts(means)
        for (row, column), mean in np.ndenumerate(means):
            color = "white" if abs(mean) > 0.6 * limit else "black"
            axes.text(column, row, texts[row][column], ha="center", va="center", fontsize=8, color=color)
    axes.set_yticks(range(len(train.names)), _group_labels(train))
    axes.set_xticks(range(len(targets.names)), _group_labels(targets), rotation=35, ha="right", rotation_mode="anchor")
    axes.set_xlabel(_escape(f"targets by {one_line(targets.by, 20)}"))
    axes.set_ylabel(_escape(f"training rows by {one_line(train.by, 20)}"))
    return _add_fallback_fonts(figure)


def _group_labels(groups: Grouping) -> list[str]:
    names = [one_line(name, 1000) for name in groups.names]
    short = [_shorten(name) for name in names]
    if len(set(short)) < len(names):
        short = truncate_distinct(names, _NAME_CHARACTERS + 8)
    return [_escape(f"{name} ({len(rows):,})") for name, rows in zip(short, groups.members(), strict=True)]


def _shorten(name: str) -> str:
    """Shorten a name in the middle, because names of files and tasks often differ only at their ends."""
    limit = _characters_that_fit(_NAME_CHARACTERS, name)
    half = limit // 2
    return name if len(name) <= limit else f"{name[: half - 1]}…{name[-half:]}"


def _escape(text: str) -> str:
    """Escape dollar signs, which matplotlib would read as mathematics."""
    return text.replace("$", r"\$")


def _characters_that_fit(width: int, text: str) -> int:
    """Return how many characters of this text fit in the width of `width` Latin ones. CJK characters are wider."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return width * len(text) // (len(text) + wide) if wide else width


def _add_fallback_fonts(figure: Figure) -> Figure:
    """Add fallback fonts for the letters that the default font lacks."""
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        font = FT2Font(findfont(text.get_fontproperties()))
        missing = {
            letter for letter in text.get_text() if letter.isprintable() and not font.get_char_index(ord(letter))
        }
        text.set_fontfamily([*text.get_fontfamily(), *_families_with(frozenset(missing))])
    return figure


@cache
def _families_with(letters: frozenset[str]) -> list[str]:
    """Return the names of installed fonts that together have these letters, preferring sans-serif fonts."""
    plain = {font.name for font in fontManager.ttflist if font.style == "normal" and font.weight == 400}
    missing, families = set(letters), []
    # matplotlib's Last Resort has a placeholder box for every letter.
    for name in sorted((name for name in plain if "Last Resort" not in name), key=lambda x: ("Sans" not in x, x)):
        if not missing:
            break
        with suppress(OSError, RuntimeError):  # removed or damaged since matplotlib listed it
            font = FT2Font(next(font.fname for font in fontManager.ttflist if font.name == name))
            covered = {letter for letter in missing if font.get_char_index(ord(letter))}
            if covered:
                families.append(name)
                missing -= covered
    return families

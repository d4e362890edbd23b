"""`gradattr select --drop` on token scores: chooses tokens instead of rows, and writes the data with them masked."""

from collections import Counter
from typing import Any

import numpy as np

from gradattr.attribution.scores import open_scores
from gradattr.attribution.token_masks import check_maskable, data_row_count, top_tokens, write_masked
from gradattr.attribution.token_scores import TokenScoreFile
from gradattr.config.declare import flag
from gradattr.config.score import SelectOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.source_rows import SourceRows
from gradattr.utils.console import format_count, note, printable
from gradattr.utils.outputs import check_output, output_file
from gradattr.workflows.select.ranking import rank_range
from gradattr.workflows.select.selection import Selection

_ONLY_FOR_ROWS = ("tokens", "quota", "mix_by")
_SHOWN_TEXTS = 8


def mask_tokens(path: Any, options: SelectOptions) -> Selection:
    """Choose the tokens that the options ask for and, with --out, write the masked data."""
    for key in _ONLY_FOR_ROWS:
        if getattr(options, key):
            raise GradattrError(f"{flag(key)} is for choosing rows, but --drop chooses tokens from {path}. Remove it.")
    tokens, out = TokenScoreFile(path), as_path(options.out) if options.out else None
    check_maskable(tokens, out)
    if out:
        check_output(out, overwrite=True)
    if options.data is not None:
        sum(1 for _ in SourceRows(open_scores(path).source.train, options.data, "--data"))  # reading checks it

    usable = tokens.facts["usable"] & (np.arange(len(tokens.row_scores)) < data_row_count(tokens))
    total = int(tokens.facts["labelled"][usable].sum())
    numbers = _choose_tokens(tokens, usable, total, options)
    selection = _describe(tokens, numbers, total)
    if out:
        with output_file(out, overwrite=options.overwrite) as file:
            count = write_masked(file, out, tokens, numbers, options.data)
        note(f"Wrote all {format_count(count, 'row')} to {out}, with {format_count(len(numbers), 'token')} masked.")
    return selection


def _choose_tokens(tokens: TokenScoreFile, usable: np.ndarray, total: int, options: SelectOptions) -> np.ndarray:
    first, last = rank_range(options, total) if options.threshold is None else (1, total)
    if last > total:
        note(f"Only {format_count(total, 'token')} can be masked, which is fewer than were asked for.")
    seed = (options.seed or 0) if options.random else None
    ranked = top_tokens(tokens, usable, last, sign=-1 if options.bottom else 1, threshold=options.threshold, seed=seed)
    return ranked[first - 1 :]


def _describe(tokens: TokenScoreFile, numbers: np.ndarray, total: int) -> Selection:
    chosen = tokens.take(numbers)
    columns = {name: getattr(chosen, name).tolist() for name in ("row", "position", "text", "score")}
    records = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    rows = format_count(len(set(columns["row"])), "row")
    lines = [f"Masked: {len(numbers):,} of {format_count(total, 'labelled token')}, in {rows}. Every row is kept."]
    if len(numbers):
        common = Counter(columns["text"]).most_common(_SHOWN_TEXTS)
        lines.append(f"Their scores run from {chosen.score[0]!s} to {chosen.score[-1]!s}.")
        lines.append(f"Most often: {', '.join(f'{text!r} ({count:,})' for text, count in common)}.")
    return Selection(chosen.row, chosen.score, records, printable("\n".join(lines), keep="\n"))

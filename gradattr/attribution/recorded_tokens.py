"""Gives each labelled token of a recorded run a place in a row, so that it can be scored, shown and masked.

A run may see a row many times, and packing may split it over several sequences. Each row is put together once from
those parts, so all appearances of a token have one number (see token_scores.py) and their scores add up.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradattr.attribution.token_scores import first_token_numbers
from gradattr.data import IGNORED, Examples, RowFlag
from gradattr.data.examples import TokenFile, serialize
from gradattr.data.shapes.content import Tokens
from gradattr.training.matching.rows import Part, RowMatches, example_key
from gradattr.training.record.steps import RecordedExample


class _SeenPart(NamedTuple):
    """A distinct part of a row that the run trained on."""

    part: Part
    key: int  # the `example_key` of the example that it is in
    number: int  # its place in the temporary file of parts
    ends_row: bool  # another row follows it in its sequence, so packing did not cut it short

    @property
    def length(self) -> int:
        return self.part.stop - self.part.start


class RecordedTokens:
    """The rows of a recorded run as it trained on them. `examples` are the rows that `matches` was made for.

    Attributes:
        rows: Those rows with their recorded tokens, followed by the recorded sequences that match no row. A row that
            the run never saw keeps its tokens from `examples`, and is flagged.
    """

    def __init__(self, matches: RowMatches, examples: Examples, tokenizer: Any) -> None:
        # Where each part begins in a row, by the row, the `example_key` and the part's start.
        self._starts: dict[tuple[int, int, int], int] = {}
        row_file, record = TokenFile(), examples.record()
        with closing(TokenFile()) as part_file:
            parts_by_row = _distinct_parts(matches, part_file)
            parts = Examples(part_file, None, {})
            for row in range(matches.count):
                in_order = sorted(parts_by_row[row], key=lambda seen: (seen.part.offset, -seen.length))
                may_overlap = any(
                    earlier.ends_row or earlier.part.offset == later.part.offset
                    for earlier, later in pairwise(in_order)
                )
                joined: list[Tokens] = []
                start = 0
                for part, key, number, _ in in_order:
                    sides = [Tokens(sequence.ids, sequence.labels) for sequence in parts.sequences(number)]
                    joined, start = _join(joined, sides, start, may_overlap)
                    self._starts[row, key, part.start] = start
                _append_row(row_file, examples, row, joined)
        if matches.unmatched:
            record |= {"rows": matches.count, "unmatched_rows": matches.unmatched}
        self.rows = Examples(row_file, tokenizer, record)
        self._first = first_token_numbers(self.rows.labelled)

    def __enter__(self) -> "RecordedTokens":
        return self

    def __exit__(self, *_: object) -> None:
        self.rows.close()

    def numbers(self, example: RecordedExample, parts: Sequence[Part]) -> list[np.ndarray]:
        """Return, for each position of each sequence of `example`, its token's number, or -1 if it has no loss.

        `parts` are the example's parts as `RowMatches.steps` gives them.
        """
        key, numbers = example_key(example), [np.full(len(sequence.ids), -1) for sequence in example.sequences]
        for part in parts:
            first, start = self._first[part.row], self._starts[part.row, key, part.start]
            sides = zip(numbers, _part_tokens(example, part), self.rows.sequences(part.row), strict=True)
            for side_numbers, tokens, whole in sides:
                labelled_in_row = np.flatnonzero(whole.labels != IGNORED)
                positions = np.flatnonzero(tokens.labels != IGNORED)
                side_numbers[part.start + positions] = first + labelled_in_row.searchsorted(start + positions)
                first += len(labelled_in_row)
        return numbers


def _distinct_parts(matches: RowMatches, file: TokenFile) -> dict[int, list[_SeenPart]]:
    """Write each distinct part to `file`, and return the parts of each row."""
    parts_by_row, seen = defaultdict(list), set()
    for step, parts_by_example in matches.steps():
        for example, parts in zip(step.examples, parts_by_example, strict=True):
            key = example_key(example)
            if key in seen:
                continue
            seen.add(key)
            for part in parts:
                ends_row = part.stop < len(example.sequences[0].ids)
                for row in part.rows:
                    parts_by_row[row].append(_SeenPart(part, key, len(file), ends_row))
                file.append(serialize(_part_tokens(example, part), 0, ""), source=0, line=0, origin=0, weight=1.0)
    return parts_by_row


def _part_tokens(example: RecordedExample, part: Part) -> list[Tokens]:
    span = slice(None) if len(example.sequences) == 2 else slice(part.start, part.stop)
    sides = []
    for sequence in example.sequences:
        labels = np.array(sequence.labels)
        labels[:1] = IGNORED  # no position predicts a sequence's first token
        sides.append(Tokens(sequence.ids[span], labels[span]))
    return sides


def _join(joined: list[Tokens], sides: list[Tokens], previous: int, may_overlap: bool) -> tuple[list[Tokens], int]:
    """Add a part to what there is of its row, and return the row and the position at which the part begins.

    `previous` is where the previous part began. Parts overlap only if the run packed the row in more than one way.
    """
    if not joined:
        return sides, 0
    row_ids, ids = joined[0].ids, sides[0].ids
    start = len(row_ids)
    if may_overlap:
        for candidate in (previous + np.flatnonzero(row_ids[previous:] == ids[0])).tolist():
            overlap = row_ids[candidate : candidate + len(ids)]
            if np.array_equal(overlap, ids[: len(overlap)]):
                start = candidate
                break
    merged = []
    for whole, tokens in zip(joined, sides, strict=True):
        shared = min(len(whole.ids) - start, len(tokens.ids))
        labels = np.append(whole.labels, tokens.labels[shared:])
        positions = np.flatnonzero(tokens.labels != IGNORED)
        labels[start + positions] = tokens.labels[positions]
        merged.append(Tokens(np.append(whole.ids, tokens.ids[shared:]), labels))
    return merged, start


def _append_row(file: TokenFile, examples: Examples, row: int, sides: list[Tokens]) -> None:
    """Write a row with its recorded tokens. If there are none, keep its tokens from `examples` and flag it."""
    if row >= len(examples):
        origin = examples.record()["original_rows"] + row - len(examples)
        file.append(serialize(sides, 0, ""), source=0, line=0, origin=origin, weight=1.0)
        return
    original, flags = examples.sequences(row), int(examples.flags[row])
    if not sides:
        sides = [Tokens(sequence.ids, sequence.labels) for sequence in original]
        flags |= 0 if flags & RowFlag.BAD_INPUT else RowFlag.NOT_TRAINED
    elif all((side.labels == IGNORED).all() for side in sides):
        flags = RowFlag.NO_LABELS
    elif not np.array_equal(sides[0].ids, original[0].ids):
        flags = RowFlag.TRUNCATED if np.array_equal(sides[0].ids, original[0].ids[: len(sides[0].ids)]) else 0
    else:
        flags &= RowFlag.TRUNCATED
    location = {name: int(getattr(examples, name)[row]) for name in ("source", "line", "origin")}
    file.append(serialize(sides, flags, examples.preview(row)), **location, weight=1.0)

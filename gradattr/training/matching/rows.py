"""Works out which row of the user's data each recorded example came from, whatever the order of the rows.

A record holds only tokens. `--follow` and replay need this mapping to report scores by row, and to mask rows.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradattr.data import IGNORED, Examples, RowFlag, Rows
from gradattr.errors import GradattrError
from gradattr.training.matching.patterns import TokenSpeller, make_patterns, spell_row_texts
from gradattr.training.matching.text_search import Haystack, RowTexts, find_rows
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedExample, RecordedStep
from gradattr.utils.console import format_count, printable

_PREVIEW_LENGTH = 200  # how many characters of a sequence an error shows

# The token ids of recorded examples, by their `token_key`. Each example has one array, or two for a pair.
_IdsByKey = dict[int, tuple[np.ndarray, ...]]


class Part(NamedTuple):
    """The positions `start:stop` of a recorded example's sequence, and the row that they belong to.

    A packed sequence has several parts. A preference pair has one, which covers both of its sequences.
    """

    row: int  # one of `rows`; each time that the part occurs in the run, the next of them is used
    rows: tuple[int, ...]  # all rows that match, which are identical within this part
    start: int
    stop: int
    offset: int = 0  # orders the parts of a row that packing split


@dataclass(frozen=True)
class RowMatches:
    """The result of `match_rows`. Recorded tokens that match no row get extra row numbers, after those of the data."""

    record: RunRecord
    last: int  # the last step that was matched
    count: int  # the number of rows, including the extra ones
    seen: np.ndarray  # for each row of the data, whether any step trained on it
    usable: int  # the number of rows of the data that could be read
    unmatched_text: str  # the start of the first recorded text that matches no row
    _parts: dict[int, tuple[Part, ...]]  # by `example_key`

    @property
    def unmatched(self) -> int:
        """The number of extra rows."""
        return self.count - len(self.seen)

    def parts_of(self, key: int) -> tuple[Part, ...]:
        """Return the parts of the recorded example with this `example_key`."""
        return self._parts[key]

    def steps(self) -> Iterator[tuple[RecordedStep, list[tuple[Part, ...]]]]:
        """Yield each step, with the parts of each of its examples."""
        uses = Counter[tuple[int, ...]]()

        def choose_row(part: Part) -> Part:
            if len(part.rows) == 1:
                return part
            row = part.rows[uses[part.rows] % len(part.rows)]
            uses[part.rows] += 1
            return part._replace(row=row)

        for step in self.record.steps(self.last):
            yield step, [tuple(map(choose_row, self._parts[example_key(example)])) for example in step.examples]

    def check_same_data(self, run: object) -> None:
        """Raise if both the data and the record are mostly unmatched. Either may be a subset of the other."""
        seen = int(self.seen.sum())
        if not seen or seen < min(self.usable - seen, self.unmatched):
            raise GradattrError(
                f"This is not the data that {run} was trained on: only {seen:,} of {format_count(self.usable, 'row')} "
                "occur in its record. Give the run's data with --data, and name the columns that it was trained on if "
                f"they were not recognized. For example, no row matches this text of the run: {self.unmatched_text!r}"
            )


def match_rows(record: RunRecord, last: int, rows: Rows, examples: Examples, tokenizer: Any) -> RowMatches:
    """Match the recorded examples of the steps up to `last`. `examples` are `rows`, tokenized with any options."""
    usable = np.flatnonzero(examples.flags & int(RowFlag.BAD_INPUT) == 0).tolist()
    rows_by_labels, rows_by_ids = defaultdict(list), defaultdict(list)
    for row in usable:
        sequences = examples.sequences(row)
        # Version 1 recorded the two sequences of a pair as two examples.
        groups = [[sequence] for sequence in sequences] if record.version == 1 else [sequences]
        for group in groups:
            rows_by_labels[_sequences_key(group)].append(row)
            rows_by_ids[token_key(sequence.ids for sequence in group)].append(row)

    # First, look for rows with exactly the same tokens, and preferably the same labels.
    parts: dict[int, tuple[Part, ...]] = {}
    remaining: _IdsByKey = {}
    remaining_keys: dict[int, int] = {}  # from `example_key` to the key in `remaining`
    has_loss: dict[int, np.ndarray] = {}  # for each token of the remaining examples
    longest = 0
    for step in record.steps(last):
        for example in step.examples:
            key = example_key(example)
            if key in parts or key in remaining_keys:
                continue
            ids = tuple(sequence.ids.astype(np.int32) for sequence in example.sequences)
            ids_key = token_key(ids)
            longest = max(longest, *map(len, ids))
            if equal_rows := rows_by_labels.get(key) or rows_by_ids.get(ids_key):
                parts[key] = (Part(equal_rows[0], tuple(equal_rows), 0, len(ids[0])),)
            else:
                remaining[ids_key] = ids
                remaining_keys[key] = ids_key
                labels = example.sequences[0].labels
                is_labelled = np.arange(len(ids[0])) > 0 if labels is None else labels != IGNORED
                has_loss[ids_key] = is_labelled | has_loss.get(ids_key, False)

    # Then try the other rows cut at the run's longest length, and last search for their texts.
    matched_rows = {row for (part,) in parts.values() for row in part.rows}
    # Where our tokenization truncated a row, the run may have kept the rest.
    candidates = [row for row in usable if row not in matched_rows or examples.flags[row] & int(RowFlag.TRUNCATED)]
    located = _match_cut_rows(examples, candidates, remaining, longest) if remaining else {}
    if len(located) < len(remaining):
        speller = TokenSpeller(tokenizer)
        texts = spell_row_texts(rows, candidates, speller) if record.version > 1 else {}
        located = _match_by_text(examples, candidates, texts, remaining, longest, speller) | located

    # Whatever still belongs to no row, and has a loss, becomes an extra row.
    count, unmatched_text = len(examples), ""
    for ids_key, ids in remaining.items():
        numbered = []
        for part in located.get(ids_key) or [Part(-1, (), 0, len(ids[0]))]:
            if part.rows:
                numbered.append(part)
            elif has_loss[ids_key][max(part.start, 1) : part.stop].any():
                numbered.append(part._replace(row=count, rows=(count,)))
                count += 1
                unmatched_text = unmatched_text or _preview(ids[0][part.start : part.stop], tokenizer)
        located[ids_key] = tuple(numbered)
    parts |= {key: located[ids_key] for key, ids_key in remaining_keys.items()}

    seen = np.zeros(count, bool)
    for copies in {part.rows for example_parts in parts.values() for part in example_parts}:
        seen[list(copies)] = True
    return RowMatches(record, last, count, seen[: len(examples)], len(usable), unmatched_text, parts)


def token_key(arrays: Iterable[np.ndarray]) -> int:
    """Return a 64-bit hash of these arrays of token ids."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(len(array).to_bytes(8, "little") + array.astype("<i4").tobytes())
    return digest.intdigest()


def example_key(example: RecordedExample) -> int:
    """Return a hash that is equal for examples with the same ids and labels."""
    return _sequences_key(example.sequences)


def _sequences_key(sequences: Iterable[Any]) -> int:
    arrays = []
    for sequence in sequences:
        arrays.append(sequence.ids)
        if sequence.labels is not None:
            arrays.append(sequence.labels[1:])  # no position predicts the first token, so its label has no effect
    return token_key(arrays)


def _match_cut_rows(
    examples: Examples, rows: Sequence[int], remaining: _IdsByKey, limit: int
) -> dict[int, tuple[Part, ...]]:
    """Match rows that lost their end or their start at `limit` tokens, or were split into pieces of that length."""
    pieces: dict[int, dict[int, int]] = defaultdict(dict)  # for each piece, its offset in each row that has it
    for row in rows:
        all_ids = [sequence.ids for sequence in examples.sequences(row)]
        length = max(map(len, all_ids))
        if length <= limit:
            continue
        cuts = {length - limit: [ids[-limit:] for ids in all_ids]}
        for offset in range(0, length, limit):
            cuts[offset] = [ids[offset : offset + limit] for ids in all_ids]
        for offset, cut in cuts.items():
            key = token_key(cut)
            if key in remaining:
                pieces[key].setdefault(row, offset)

    # A short last piece may match by chance, so a row counts only if one of its full-length pieces matches too.
    confirmed = {row for key, offsets in pieces.items() if max(map(len, remaining[key])) == limit for row in offsets}
    located: dict[int, tuple[Part, ...]] = {}
    for key, offsets in pieces.items():
        if owners := tuple(row for row in offsets if row in confirmed):
            offset = min(offsets[row] for row in owners)
            located[key] = (Part(min(owners), owners, 0, len(remaining[key][0]), offset),)
    return located


def _match_by_text(
    examples: Examples,
    rows: Sequence[int],
    texts: dict[int, list[RowTexts]],
    remaining: _IdsByKey,
    limit: int,
    speller: TokenSpeller,
) -> dict[int, tuple[Part, ...]]:
    """Search for the rows' texts in the remaining examples, and convert the spans from characters to tokens."""
    patterns, copies = make_patterns(examples, rows, texts, speller)
    if not patterns:
        return {}
    haystacks = [
        Haystack(tuple(speller.spell(ids.tolist()) for ids in all_ids), tuple(len(ids) == limit for ids in all_ids))
        for all_ids in remaining.values()
    ]
    located = {}
    for key, spans in zip(remaining, find_rows(patterns, haystacks, speller.eos), strict=True):
        if not spans:
            continue
        token_ends = speller.token_ends(remaining[key][0])
        parts = []
        for span in spans:
            start, stop = token_ends.searchsorted([span.start, span.stop], "right").tolist()
            if start == stop:
                continue
            if span.row is None:
                parts.append(Part(-1, (), start, stop))
            else:
                parts.append(Part(span.row, copies[span.row], start, stop, span.offset))
        located[key] = tuple(parts)
    return located


def _preview(ids: np.ndarray, tokenizer: Any) -> str:
    start = ids[:_PREVIEW_LENGTH].tolist()
    text = tokenizer.decode(start) if tokenizer else " ".join(map(str, start))
    return printable(text)[:_PREVIEW_LENGTH]

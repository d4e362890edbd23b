"""Which row of the user's data each recorded example is. The order of the rows and their file do not matter."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradattr.data import IGNORED, BadRow, Examples, Row, RowFlag, Rows
from gradattr.data.content import Content, Conversation, Document, read_content
from gradattr.data.validation import capture_notes
from gradattr.errors import GradattrError
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedExample, RecordedStep
from gradattr.training.record.text_search import Haystack, Reading, find_rows
from gradattr.utils.console import format_count, printable

_SHOWN = 200  # characters of a sequence in an error
_TOKENIZED_AT_ONCE = 256  # rows


class Part(NamedTuple):
    """The positions `start:stop` of a recorded example's sequence, and the row that they belong to.

    A pair has one part, which stands for both of its sequences.
    """

    row: int  # identical rows take turns here
    rows: tuple[int, ...]  # all rows that are identical here
    start: int
    stop: int
    offset: int = 0  # orders the parts of a row that packing split


@dataclass(frozen=True)
class RowMatches:
    """Recorded tokens that match no row get the row numbers that follow those of the data."""

    record: RunRecord
    last: int
    count: int  # of rows, with those numbers
    seen: np.ndarray  # for each row of the data, whether any step had it
    usable: int  # rows of the data that could be read
    unmatched_text: str  # the start of the first recorded text that matches no row
    _parts: dict[int, tuple[Part, ...]]  # by `example_key`

    @property
    def unmatched(self) -> int:
        return self.count - len(self.seen)

    def steps(self) -> Iterator[tuple[RecordedStep, list[tuple[Part, ...]]]]:
        """Each step, with the parts of each of its examples."""
        turns = Counter[tuple[int, ...]]()

        def in_turn(part: Part) -> Part:
            if len(part.rows) == 1:
                return part
            turns[part.rows] += 1
            return part._replace(row=part.rows[(turns[part.rows] - 1) % len(part.rows)])

        for step in self.record.steps(self.last):
            yield step, [tuple(map(in_turn, self._parts[example_key(example)])) for example in step.examples]

    def require_same_data(self, run: object) -> None:
        """The data may be a part of the run's, or hold more. It is refused if both sides are mostly unmatched."""
        seen = int(self.seen.sum())
        if not seen or seen < min(self.usable - seen, self.unmatched):
            raise GradattrError(
                f"This is not the data that {run} was trained on: only {seen:,} of {format_count(self.usable, 'row')} occur "
                "in its record. Give the run's data with --data, and name the columns that it was trained on if "
                f"they were not recognized. For example, no row matches this text of the run: {self.unmatched_text!r}"
            )


def match_rows(record: RunRecord, last: int, rows: Rows, examples: Examples, tokenizer: Any) -> RowMatches:
    """Matches the examples of the steps up to `last`. `examples` are `rows`, tokenized with any options.

    Equal tokens are tried first, then the tokens of rows that were cut or split at the run's longest length, and
    last the rows' texts.
    """
    usable = np.flatnonzero(examples.flags & int(RowFlag.BAD_INPUT) == 0).tolist()
    by_labels, by_ids = defaultdict(list), defaultdict(list)
    for row in usable:
        sides = examples.sequences(row)
        # Version 1 recorded the two sides of a pair as two examples.
        for group in [[side] for side in sides] if record.version == 1 else [sides]:
            by_labels[_sequences_key(group)].append(row)
            by_ids[token_key(side.ids for side in group)].append(row)

    parts: dict[int, tuple[Part, ...]] = {}
    others: dict[int, tuple[np.ndarray, ...]] = {}  # the ids of the examples that equal no row
    other_keys: dict[int, int] = {}
    labelled: dict[int, np.ndarray] = {}
    longest = 0
    for step in record.steps(last):
        for example in step.examples:
            if (key := example_key(example)) in parts or key in other_keys:
                continue
            ids = tuple(side.ids.astype(np.int32) for side in example.sequences)
            longest, ids_key = max(longest, *map(len, ids)), token_key(ids)
            if found := by_labels.get(key) or by_ids.get(ids_key):
                parts[key] = (Part(found[0], tuple(found), 0, len(ids[0])),)
            else:
                others[ids_key], other_keys[key] = ids, ids_key
                labels = example.sequences[0].labels
                has_loss = np.arange(len(ids[0])) > 0 if labels is None else labels != IGNORED
                labelled[ids_key] = has_loss | labelled.get(ids_key, False)

    whole = {row for found in parts.values() for row in found[0].rows}
    # Where our own tokenization cut a row, the run may have kept the rest.
    left = [row for row in usable if row not in whole or examples.flags[row] & int(RowFlag.TRUNCATED)]
    located = _cut_rows(examples, left, others, longest) if others else {}
    spelling = _Spelling(tokenizer)
    if len(located) < len(others):
        texts = _row_texts(rows, examples, left, spelling) if record.version > 1 else {}
        located = _searched(examples, left, texts, others, longest, spelling) | located

    count, unmatched_text = len(examples), ""
    for ids_key, ids in others.items():
        numbered = []
        for part in located.get(ids_key) or [Part(-1, (), 0, len(ids[0]))]:
            if part.rows:
                numbered.append(part)
            elif labelled[ids_key][max(part.start, 1) : part.stop].any():
                numbered.append(part._replace(row=count, rows=(count,)))
                count += 1
                unmatched_text = unmatched_text or spelling.decode(ids[0][part.start : part.stop])
        located[ids_key] = tuple(numbered)
    parts |= {key: located[ids_key] for key, ids_key in other_keys.items()}
    seen = np.zeros(count, bool)
    for copies in {part.rows for found in parts.values() for part in found}:
        seen[list(copies)] = True
    return RowMatches(record, last, count, seen[: len(examples)], len(usable), unmatched_text, parts)


def token_key(arrays: Iterable[np.ndarray]) -> int:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(len(array).to_bytes(8, "little") + array.astype("<i4").tobytes())
    return digest.intdigest()


def example_key(example: RecordedExample) -> int:
    """Equal for examples with the same ids and labels."""
    return _sequences_key(example.sequences)


def _sequences_key(sequences: Iterable[Any]) -> int:
    # No position predicts the first token, so its label does not count.
    return token_key(a for s in sequences for a in ([s.ids] if s.labels is None else [s.ids, s.labels[1:]]))


def _cut_rows(
    examples: Examples, rows: Sequence[int], others: dict[int, tuple[np.ndarray, ...]], limit: int
) -> dict[int, tuple[Part, ...]]:
    """Rows that lost their end or their start at `limit` tokens, or were split into pieces of that length."""
    pieces: dict[int, dict[int, int]] = defaultdict(dict)  # the offset in each row that has this piece
    for row in rows:
        sides = [side.ids for side in examples.sequences(row)]
        if (length := max(map(len, sides))) > limit:
            cuts = {length - limit: [ids[-limit:] for ids in sides]}
            cuts |= {at: [ids[at : at + limit] for ids in sides] for at in range(0, length, limit)}
            for offset, cut in cuts.items():
                if (key := token_key(cut)) in others:
                    pieces[key].setdefault(row, offset)
    # An end that a row only shares with the run, such as the last few tokens, does not show that the run saw it.
    begun = {row for key, found in pieces.items() if max(map(len, others[key])) == limit for row in found}
    pieces = {key: {row: found[row] for row in found if row in begun} for key, found in pieces.items()}
    return {
        key: (Part(min(found), tuple(found), 0, len(others[key][0]), min(found.values())),)
        for key, found in pieces.items()
        if found
    }


class _Spelling:
    """Writes tokens as their names in the vocabulary, which join to the same string however a text was split."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._name = cache(lambda token: (tokenizer and tokenizer.convert_ids_to_tokens(token)) or f"<{token}>")
        self.eos = self._name(tokenizer.eos_token_id) if tokenizer and tokenizer.eos_token_id is not None else ""

    def spell(self, ids: Iterable[int]) -> str:
        return "".join(map(self._name, ids))

    def spell_texts(self, texts: list[str]) -> list[str]:
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        # Some tokenizers put the mark for a space before a text's first word.
        return [self.spell(ids).lstrip("▁Ġ") for ids in encoded]

    def token_ends(self, ids: np.ndarray) -> np.ndarray:
        return np.cumsum([len(self._name(token)) for token in ids.tolist()])

    def decode(self, ids: np.ndarray) -> str:
        start = ids[:_SHOWN].tolist()
        return printable(self.tokenizer.decode(start) if self.tokenizer else " ".join(map(str, start)))[:_SHOWN]


_Sides = tuple[tuple[str, ...], ...]


def _searched(
    examples: Examples,
    rows: Sequence[int],
    texts: dict[int, list[_Sides]],
    others: dict[int, tuple[np.ndarray, ...]],
    limit: int,
    spelling: _Spelling,
) -> dict[int, tuple[Part, ...]]:
    copies: dict[tuple[_Sides, ...], list[int]] = defaultdict(list)
    for row in rows:
        if examples.tokens[row]:
            tokens = tuple((spelling.spell(side.ids.tolist()),) for side in examples.sequences(row))
            copies[(tokens, *texts.get(row, ()))].append(row)
    readings = [
        Reading(group[0], len(group), sides, not number and not examples.flags[group[0]] & int(RowFlag.TRUNCATED))
        for ways, group in copies.items()
        for number, sides in enumerate(ways)
        if all(side and all(side) for side in sides)
    ]
    if not readings:
        return {}
    haystacks = [
        Haystack(tuple(spelling.spell(ids.tolist()) for ids in sides), tuple(len(ids) == limit for ids in sides))
        for sides in others.values()
    ]
    groups: dict[int | None, tuple[int, ...]] = {group[0]: tuple(group) for group in copies.values()}
    located = {}
    for (key, sides), found in zip(others.items(), find_rows(readings, haystacks, spelling.eos), strict=True):
        ends = spelling.token_ends(sides[0]) if found else np.zeros(0)
        parts = []
        for owner, start, stop, offset in found:
            start, stop = ends.searchsorted([start, stop], "right").tolist()
            if start < stop:
                parts.append(Part(-1 if owner is None else owner, groups.get(owner, ()), start, stop, offset))
        located[key] = tuple(parts)
    return located


def _row_texts(rows: Rows, examples: Examples, wanted: Sequence[int], spelling: _Spelling) -> dict[int, list[_Sides]]:
    """For each wanted row, the lists of texts by which a trainer's formatting of it can be recognized."""
    if spelling.tokenizer is None or rows.options.chunk_length:
        return {}
    numbers = set(wanted)
    found = ((number, _texts_of(rows, row)) for number, row in enumerate(rows) if number in numbers)
    result = {}
    with capture_notes():  # they were given when the rows were tokenized
        while batch := list(islice(found, _TOKENIZED_AT_ONCE)):
            texts = list({text for _, ways in batch for sides in ways for side in sides for text in side})
            spelled = dict(zip(texts, spelling.spell_texts(texts), strict=True))
            for number, ways in batch:
                result[number] = [tuple(tuple(spelled[text] for text in side) for side in sides) for sides in ways]
    return result


def _texts_of(rows: Rows, row: Row) -> list[_Sides]:
    try:
        contents = read_content(row.values, rows.shape(row), row.options or rows.options)
    except BadRow:
        return []
    ways = [[_texts(content, system) for content in contents] for system in (True, False)]
    if isinstance(text := row.values.get("text"), str):  # TRL trains on this column, whatever others there are
        ways.append([[text]])
    stripped = (tuple(tuple(text.strip() for text in side if text.strip()) for side in sides) for sides in ways)
    return list(dict.fromkeys(sides for sides in stripped if all(sides)))


def _texts(content: Content, with_system: bool) -> list[str]:
    if isinstance(content, Document):
        return [content.text]
    if not isinstance(content, Conversation):
        return []
    texts = [message["content"] for message in content.messages if with_system or message["role"] != "system"]
    apart = content.instruction_and_input
    return [part for text in texts for part in (apart if apart and text == "\n\n".join(apart) else [text])]

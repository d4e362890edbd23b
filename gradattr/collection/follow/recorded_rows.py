"""Turns a run's record into the rows of a followed store, and into the pieces whose gradients add up to each row."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from gradattr.collection.spec import Pieces
from gradattr.data import IGNORED, Examples, RowFlag
from gradattr.data.content import Tokens
from gradattr.data.examples import TokenFile, serialize
from gradattr.errors import GradattrError
from gradattr.training.record.matching import Part, RowMatches, example_key, token_key
from gradattr.training.record.steps import UNKNOWN, RecordedExample, RecordedStep
from gradattr.utils.console import format_count


class StepRates(NamedTuple):
    """For each step, from the first."""

    rates: np.ndarray
    snapshots: np.ndarray  # the index of the snapshot that stands for the step
    snapshot_count: int


class _Term(NamedTuple):
    """What one part of an example adds to its step's loss."""

    weight: float
    is_supervised: bool = False  # the cross-entropy of a pair's chosen side, beside its preference loss


class _Piece(NamedTuple):
    number: int  # in the file of distinct pieces
    part: Part
    is_supervised: bool
    rates_S: np.ndarray


def recorded_rows(
    matches: RowMatches,
    examples: Examples,
    steps: StepRates,
    tokenizer: Any,
    cleanup: ExitStack,
    *,
    with_unmatched: bool,
    sft_weight: float,
    row_weights: np.ndarray | None,
) -> tuple[Examples, Pieces]:
    """From a version 2 record. A row's tokens are those of its pieces, joined. Unseen rows stay as in `examples`."""
    count = matches.count if with_unmatched else len(examples)
    with closing(TokenFile()) as distinct_file:
        by_row = _distinct_pieces(matches, steps, count, sft_weight, row_weights, distinct_file)
        distinct = Examples(distinct_file, tokenizer, examples.record())
        pieces = [piece for row in range(count) for piece in by_row[row]]
        piece_examples = cleanup.enter_context(distinct.take(np.array([piece.number for piece in pieces], int)))
        row_file, record, offsets = cleanup.enter_context(closing(TokenFile())), examples.record(), list[int]()
        for row in range(count):
            sides = _joined(distinct, by_row[row], offsets)
            if row < len(examples):
                _append_matched(row_file, examples, row, sides)
            else:
                origin = record["original_rows"] + row - len(examples)
                content = serialize(sides or [_NOTHING], 0 if sides else RowFlag.NO_LABELS, "")
                row_file.append(content, source=0, line=0, origin=origin, weight=1.0)
    if count > len(examples):
        record |= {"rows": count, "unmatched_rows": count - len(examples)}
    rows = Examples(row_file, tokenizer, record)
    is_supervised = np.array([piece.is_supervised for piece in pieces], bool)
    counts = np.where(piece_examples.is_pair, 1.0, piece_examples.labelled)
    return rows, Pieces(
        examples=piece_examples,
        row_numbers=Pieces.number_rows(rows),
        first=np.cumsum([0, *(len(by_row[row]) for row in range(count))]),
        rates_PS=np.array([piece.rates_S for piece in pieces]).reshape(-1, steps.snapshot_count),
        loss_weights=np.where(is_supervised, sft_weight, counts),
        loss_counts=np.where(is_supervised, 0, counts),
        starts=np.array([piece.part.start for piece in pieces], int),
        offsets=np.array(offsets, int),
    )


_NOTHING = Tokens(np.empty(0, np.int64), np.empty(0, np.int64))


def _distinct_pieces(
    matches: RowMatches,
    steps: StepRates,
    count: int,
    sft_weight: float,
    row_weights: np.ndarray | None,
    file: TokenFile,
) -> dict[int, list[_Piece]]:
    """Writes each distinct piece to `file`, and gives each row's. Identical rows share their pieces' rates equally."""
    pieces: dict[tuple[int, int, bool, bool], _Piece] = {}
    for step, parts in matches.steps():
        rate, snapshot = steps.rates[step.number - 1], steps.snapshots[step.number - 1]
        sft_factors = _sft_factors(step) if sft_weight else {}
        for example, found in zip(step.examples, parts, strict=True):
            key = example_key(example)
            for part in (part for part in found if part.row < count):
                for weight, is_supervised in _terms(example, part, sft_weight, sft_factors):
                    if row_weights is not None and part.row < len(row_weights):
                        weight *= row_weights[part.row]
                    # A rate also multiplies the length of a gradient, so the piece itself carries a negative sign.
                    name = key, part.start, is_supervised, weight < 0
                    if name not in pieces:
                        pieces[name] = _Piece(len(file), part, is_supervised, np.full(steps.snapshot_count, np.nan))
                        content = serialize(_tokens_of(example, part, is_supervised), 0, "")
                        file.append(content, source=0, line=0, origin=0, weight=-1.0 if weight < 0 else 1.0)
                    _add(pieces[name].rates_S, snapshot, rate * abs(weight) / len(part.rows))
    by_row = defaultdict(list)
    for piece in sorted(pieces.values(), key=lambda piece: (piece.is_supervised, piece.part.offset)):
        for row in piece.part.rows:
            by_row[row].append(piece)
    return by_row


def _add(rates_S: np.ndarray, snapshot: int, rate: float) -> None:
    rates_S[snapshot] = rate if np.isnan(rates_S[snapshot]) else rates_S[snapshot] + rate


def _terms(example: RecordedExample, part: Part, sft_weight: float, sft_factors: dict[int, float]) -> Iterator[_Term]:
    first = example.sequences[0]
    assert first.labels is not None and first.place is not None
    if len(example.sequences) == 1:
        if labelled := int((first.labels[part.start : part.stop] != IGNORED).sum()):
            yield _Term(example.weight * labelled / first.labelled)
        return
    rejected = example.sequences[1]
    # With equal sides, the gradient would be rounding error, which has a direction and would be ranked.
    if first.labelled and rejected.labelled and not np.array_equal(first.ids, rejected.ids):
        yield _Term(example.weight)
    if sft_weight and first.labelled:
        yield _Term(example.weight * sft_weight * first.labelled * sft_factors[first.place[0]], is_supervised=True)


def _sft_factors(step: RecordedStep) -> dict[int, float]:
    """For each batch, its pairs over its chosen tokens: TRL averages this term over tokens, and the rest over pairs."""
    tokens = Counter[int]()
    for chosen, _ in (example.sequences for example in step.examples):
        assert chosen.place is not None
        tokens[chosen.place[0]] += chosen.labelled
    return {batch: len(step.batches[batch].inputs["input_ids"]) / 2 / max(n, 1) for batch, n in tokens.items()}


def _tokens_of(example: RecordedExample, part: Part, is_supervised: bool) -> list[Tokens]:
    """A part of a packed block keeps the tokens before it, which the model attended to, but not their loss."""
    sides = [Tokens(side.ids, np.array(side.labels)) for side in example.sequences]
    if len(sides) == 2:
        return sides[:1] if is_supervised else sides
    sides[0].labels[: part.start] = IGNORED
    return [Tokens(sides[0].ids[: part.stop], sides[0].labels[: part.stop])]


def _joined(distinct: Examples, pieces: Sequence[_Piece], offsets: list[int]) -> list[Tokens]:
    """A row's sides. Adds to `offsets` where each piece begins in them. A pair's pieces all overlay the first."""
    if not pieces:
        return []
    found = [distinct.sequences(piece.number) for piece in pieces]
    if len(found[0]) == 2:
        offsets += [0] * len(pieces)
        return [Tokens(side.ids, side.labels) for side in found[0]]
    ids = [sides[0].ids[piece.part.start :] for piece, sides in zip(pieces, found, strict=True)]
    labels = [sides[0].labels[piece.part.start :] for piece, sides in zip(pieces, found, strict=True)]
    offsets += np.cumsum([0, *map(len, ids[:-1])]).tolist()
    return [Tokens(np.concatenate(ids), np.concatenate(labels))]


def _append_matched(file: TokenFile, examples: Examples, row: int, sides: list[Tokens]) -> None:
    given, flags = [Tokens(side.ids, side.labels) for side in examples.sequences(row)], int(examples.flags[row])
    if not sides:
        sides, flags = given, flags if flags & RowFlag.BAD_INPUT else flags | RowFlag.NOT_TRAINED
    else:
        ids, given_ids = sides[0].ids, given[0].ids
        is_cut = len(ids) < len(given_ids) or bool(flags & RowFlag.TRUNCATED)
        flags = RowFlag.TRUNCATED if is_cut and np.array_equal(ids, given_ids[: len(ids)]) else 0
    place = {"source": int(examples.source[row]), "line": int(examples.line[row]), "origin": int(examples.origin[row])}
    file.append(serialize(sides, flags, examples.preview(row)), **place, weight=1.0)


def as_plain_rows(recorded: Examples, given: Examples, tokenizer: Any) -> Examples:
    """Recorded rows that can each be run as one sequence, with the weights of `given`. Unseen rows are kept."""
    file, longest = TokenFile(), given.record()["token_options"]["max_length"]
    for row in range(len(recorded)):
        flags, sides = int(recorded.flags[row]) & ~int(RowFlag.NOT_TRAINED), []
        for ids, labels, _ in recorded.sequences(row):
            labels[:1] = IGNORED
            sides.append(Tokens(ids[:longest], labels[:longest]))
            flags |= RowFlag.TRUNCATED if len(sides[-1].ids) < len(ids) else 0
            flags |= RowFlag.NO_LABELS if len(ids) and (sides[-1].labels == IGNORED).all() else 0
        place = {key: int(getattr(recorded, key)[row]) for key in ("source", "line", "origin")}
        weight = float(given.weights[row]) if row < len(given) else 1.0
        file.append(serialize(sides, flags, recorded.preview(row)), **place, weight=weight)
    return Examples(file, tokenizer, recorded.record())


def version_1_rates(matches: RowMatches, examples: Examples, steps: StepRates, *, check: bool) -> np.ndarray:
    """[rows, snapshots]. A version 1 record has no labels, so the rows keep those of `examples`.

    With `check`, rows whose tokens or number of labels differ from the run's are refused.
    """
    rates_RS = np.full((len(examples), steps.snapshot_count), np.nan)
    covered: dict[tuple[int, ...], dict[tuple[int, int], int]] = defaultdict(dict)
    other_labels, is_packed = set[int](), False
    for step, parts in matches.steps():
        shares, sides = defaultdict[int, float](float), Counter[int]()
        pairs: set[int] = set()
        for example, found in zip(step.examples, parts, strict=True):
            (sequence,), is_packed = example.sequences, is_packed or len(found) > 1
            sides[key := token_key([sequence.ids])] += 1
            for part in (part for part in found if part.row < len(examples)):
                if examples.is_pair[part.row]:
                    pairs.update(part.rows)
                    continue
                covered[part.rows][key, part.start] = length = part.stop - part.start
                for row in part.rows:
                    shares[row] += min(1, length / examples.tokens[row]) / len(part.rows)
                    is_whole = length == len(sequence.ids) == examples.tokens[row]
                    if is_whole and sequence.labelled not in (UNKNOWN, examples.labelled[row]):
                        other_labels.add(row)
        for row, share in (shares | _shares_of_pairs(examples, pairs, sides)).items():
            _add(rates_RS[row], steps.snapshots[step.number - 1], steps.rates[step.number - 1] * share)
    other_tokens = [rows for rows, found in covered.items() if sum(found.values()) != examples.tokens[rows[0]]]
    for count, what, flags in (
        (0 if is_packed else sum(map(len, other_tokens)), "tokens", "--max-length and --chat-format"),
        (len(other_labels), "labels", "--loss-on"),
    ):
        if check and count:
            raise GradattrError(
                f"{matches.record.run} trained on other {what} than this command gives, in {format_count(count, 'row')}. "
                f"Its record is of an earlier release and cannot supply them, so give the run's {flags}. "
                "--dry-run without --follow shows the tokens and labels."
            )
    return rates_RS


def _shares_of_pairs(examples: Examples, rows: set[int], seen: Counter[int]) -> dict[int, float]:
    """A pair counts in a step that saw both its sides, and shares each side with the other pairs that have it."""
    keys = {row: [token_key([side.ids]) for side in examples.sequences(row)] for row in rows}
    present = {row: sides for row, sides in keys.items() if all(seen[key] for key in sides)}
    users = Counter(key for sides in present.values() for key in sides)
    return {row: min(seen[key] / users[key] for key in sides) for row, sides in present.items()}

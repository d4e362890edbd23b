"""Builds tokenized rows from a run's record, so that each row has the tokens and labels that it was trained on.

An example is one item of a recorded batch: a sequence, or the two sequences of a preference pair. A part is the span
of an example that came from one row, and packing puts several into one example. Each distinct part becomes a piece
(see `pieces.py`), with a learning rate for each snapshot (S in array names).
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from gradattr.collection.follow.pieces import Pieces
from gradattr.data import IGNORED, Examples, RowFlag
from gradattr.data.examples import TokenFile, serialize
from gradattr.data.shapes.content import Tokens
from gradattr.training.matching.rows import Part, RowMatches, example_key
from gradattr.training.record.steps import RecordedExample, RecordedStep


class StepRates(NamedTuple):
    """The learning rate of each step of a run, and the snapshot that is nearest to it."""

    rates: np.ndarray
    snapshots: np.ndarray  # the index of the snapshot that stands for the step
    snapshot_count: int


class _Term(NamedTuple):
    """What one part of an example adds to its step's loss."""

    weight: float
    is_supervised: bool = False  # the cross-entropy of a pair's chosen reply, added to its preference loss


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
    sft_weight: float = 0.0,
    row_weights: np.ndarray | None = None,
) -> tuple[Examples, Pieces]:
    """Return the rows as a version 2 record has them, and their pieces. A row's tokens are its pieces joined.

    Rows that the run never saw keep their tokens from `examples`, and are flagged. With `with_unmatched`, recorded
    sequences that match no row are appended as further rows. `sft_weight` is the weight of a cross-entropy term in a
    DPO loss.
    """
    count = matches.count if with_unmatched else len(examples)
    with closing(TokenFile()) as distinct_file:
        by_row = _distinct_pieces(matches, steps, count, sft_weight, row_weights, distinct_file)
        distinct = Examples(distinct_file, tokenizer, examples.record())
        pieces = [piece for row in range(count) for piece in by_row[row]]
        piece_examples = cleanup.enter_context(distinct.take(np.array([piece.number for piece in pieces], int)))
        row_file, record = cleanup.enter_context(closing(TokenFile())), examples.record()
        offsets: list[int] = []
        for row in range(count):
            sequences = _join_pieces(distinct, by_row[row], offsets)
            if row < len(examples):
                _append_matched(row_file, examples, row, sequences)
            else:
                origin = record["original_rows"] + row - len(examples)
                content = serialize(sequences or [_EMPTY_SEQUENCE], 0 if sequences else RowFlag.NO_LABELS, "")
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


_EMPTY_SEQUENCE = Tokens(np.empty(0, np.int64), np.empty(0, np.int64))


def _distinct_pieces(
    matches: RowMatches,
    steps: StepRates,
    count: int,
    sft_weight: float,
    row_weights: np.ndarray | None,
    file: TokenFile,
) -> dict[int, list[_Piece]]:
    """Write each distinct piece to `file`, and return each row's pieces. Duplicate rows share a rate equally."""
    pieces: dict[tuple[int, int, bool, bool], _Piece] = {}
    for step, parts in matches.steps():
        rate, snapshot = steps.rates[step.number - 1], steps.snapshots[step.number - 1]
        factors = sft_factors(step) if sft_weight else {}
        for example, example_parts in zip(step.examples, parts, strict=True):
            key = example_key(example)
            for part in example_parts:
                if part.row >= count:
                    continue
                for weight, is_supervised in _loss_terms(example, part, sft_weight, factors):
                    if row_weights is not None and part.row < len(row_weights):
                        weight *= row_weights[part.row]
                    # Rates also scale gradient norms and must not be negative, so the sign goes on the piece.
                    piece_key = key, part.start, is_supervised, weight < 0
                    if piece_key not in pieces:
                        pieces[piece_key] = _Piece(
                            len(file), part, is_supervised, np.full(steps.snapshot_count, np.nan)
                        )
                        content = serialize(_piece_tokens(example, part, is_supervised), 0, "")
                        file.append(content, source=0, line=0, origin=0, weight=-1.0 if weight < 0 else 1.0)
                    add_rate(pieces[piece_key].rates_S, snapshot, rate * abs(weight) / len(part.rows))
    by_row = defaultdict(list)
    for piece in sorted(pieces.values(), key=lambda piece: (piece.is_supervised, piece.part.offset)):
        for row in piece.part.rows:
            by_row[row].append(piece)
    return by_row


def add_rate(rates_S: np.ndarray, snapshot: int, rate: float) -> None:
    """Add to a snapshot's rate, where NaN means that nothing has been added yet."""
    rates_S[snapshot] = rate if np.isnan(rates_S[snapshot]) else rates_S[snapshot] + rate


def _loss_terms(example: RecordedExample, part: Part, sft_weight: float, factors: dict[int, float]) -> Iterator[_Term]:
    """Yield the terms that this part contributed to its step's loss."""
    first = example.sequences[0]
    assert first.labels is not None and first.place is not None
    if len(example.sequences) == 1:
        if labelled := int((first.labels[part.start : part.stop] != IGNORED).sum()):
            yield _Term(example.weight * labelled / first.labelled)
        return
    rejected = example.sequences[1]
    # If both replies are the same, the gradient is only rounding error, which must not be ranked.
    if first.labelled and rejected.labelled and not np.array_equal(first.ids, rejected.ids):
        yield _Term(example.weight)
    if sft_weight and first.labelled:
        yield _Term(example.weight * sft_weight * first.labelled * factors[first.place[0]], is_supervised=True)


def sft_factors(step: RecordedStep) -> dict[int, float]:
    """Return pairs / chosen tokens for each batch. TRL averages the sft term over tokens, and the rest over pairs."""
    tokens = Counter[int]()
    for chosen, _ in (example.sequences for example in step.examples):
        assert chosen.place is not None
        tokens[chosen.place[0]] += chosen.labelled
    return {batch: len(step.batches[batch].inputs["input_ids"]) / 2 / max(n, 1) for batch, n in tokens.items()}


def _piece_tokens(example: RecordedExample, part: Part, is_supervised: bool) -> list[Tokens]:
    """Return a piece's sequences. In a packed block it keeps the earlier tokens as context, without their labels."""
    sequences = [Tokens(sequence.ids, np.array(sequence.labels)) for sequence in example.sequences]
    if len(sequences) == 2:
        return sequences[:1] if is_supervised else sequences
    sequences[0].labels[: part.start] = IGNORED
    return [Tokens(sequences[0].ids[: part.stop], sequences[0].labels[: part.stop])]


def _join_pieces(distinct: Examples, pieces: Sequence[_Piece], offsets: list[int]) -> list[Tokens]:
    """Join a row's pieces, and append each one's position to `offsets`. The pieces of a pair all start at 0."""
    if not pieces:
        return []
    by_piece = [distinct.sequences(piece.number) for piece in pieces]
    if len(by_piece[0]) == 2:
        offsets += [0] * len(pieces)
        return [Tokens(sequence.ids, sequence.labels) for sequence in by_piece[0]]
    ids = [sequences[0].ids[piece.part.start :] for piece, sequences in zip(pieces, by_piece, strict=True)]
    labels = [sequences[0].labels[piece.part.start :] for piece, sequences in zip(pieces, by_piece, strict=True)]
    offsets += np.cumsum([0, *map(len, ids[:-1])]).tolist()
    return [Tokens(np.concatenate(ids), np.concatenate(labels))]


def _append_matched(file: TokenFile, examples: Examples, row: int, sequences: list[Tokens]) -> None:
    """Write a row with its recorded sequences. If there are none, keep its tokens and flag it as not trained."""
    original = [Tokens(sequence.ids, sequence.labels) for sequence in examples.sequences(row)]
    flags = int(examples.flags[row])
    if not sequences:
        sequences = original
        if not flags & RowFlag.BAD_INPUT:
            flags |= RowFlag.NOT_TRAINED
    else:
        ids, original_ids = sequences[0].ids, original[0].ids
        is_cut = len(ids) < len(original_ids) or bool(flags & RowFlag.TRUNCATED)
        flags = RowFlag.TRUNCATED if is_cut and np.array_equal(ids, original_ids[: len(ids)]) else 0
    file.append(serialize(sequences, flags, examples.preview(row)), **_location(examples, row), weight=1.0)


def _location(examples: Examples, row: int) -> dict[str, int]:
    return {key: int(getattr(examples, key)[row]) for key in ("source", "line", "origin")}


def as_plain_rows(recorded: Examples, original: Examples, tokenizer: Any) -> Examples:
    """Make recorded rows fit to run as ordinary rows: truncated to max_length, and with those never seen kept."""
    file, max_length = TokenFile(), original.record()["token_options"]["max_length"]
    for row in range(len(recorded)):
        flags, sequences = int(recorded.flags[row]) & ~int(RowFlag.NOT_TRAINED), []
        for ids, labels, _ in recorded.sequences(row):
            labels[:1] = IGNORED
            sequences.append(Tokens(ids[:max_length], labels[:max_length]))
            if len(sequences[-1].ids) < len(ids):
                flags |= RowFlag.TRUNCATED
            if len(ids) and (sequences[-1].labels == IGNORED).all():
                flags |= RowFlag.NO_LABELS
        weight = float(original.weights[row]) if row < len(original) else 1.0
        file.append(serialize(sequences, flags, recorded.preview(row)), **_location(recorded, row), weight=weight)
    return Examples(file, tokenizer, recorded.record())

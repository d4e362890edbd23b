"""Follows a run whose record has format version 1, which holds the tokens of each step but not their labels."""

from collections import Counter, defaultdict

import numpy as np

from gradattr.collection.follow.recorded_rows import StepRates, add_rate
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.training.matching.rows import RowMatches, token_key
from gradattr.training.record.steps import UNKNOWN
from gradattr.utils.console import format_count


def version_1_rates(matches: RowMatches, examples: Examples, steps: StepRates, *, check: bool) -> np.ndarray:
    """Return each row's total learning rate at each snapshot, as [rows, snapshots], with NaN where it was not seen.

    The rows keep the labels in `examples`. With `check`, it is an error if their tokens or numbers of labels differ
    from the run's.
    """
    rates = np.full((len(examples), steps.snapshot_count), np.nan)
    # For each group of identical rows, the length of each distinct part of it that the run saw.
    part_lengths: dict[tuple[int, ...], dict[tuple[int, int], int]] = defaultdict(dict)
    rows_with_other_labels: set[int] = set()
    is_packed = False
    for step, parts in matches.steps():
        shares: dict[int, float] = defaultdict(float)  # how much of each row this step saw
        sequence_counts: Counter[int] = Counter()
        pair_rows: set[int] = set()
        for example, example_parts in zip(step.examples, parts, strict=True):
            (sequence,) = example.sequences
            key = token_key([sequence.ids])
            sequence_counts[key] += 1
            is_packed = is_packed or len(example_parts) > 1
            for part in example_parts:
                if part.row >= len(examples):
                    continue
                if examples.is_pair[part.row]:
                    pair_rows.update(part.rows)
                    continue
                length = part.stop - part.start
                part_lengths[part.rows][key, part.start] = length
                for row in part.rows:
                    shares[row] += min(1, length / examples.tokens[row]) / len(part.rows)
                    is_whole = length == len(sequence.ids) == examples.tokens[row]
                    if is_whole and sequence.labelled not in (UNKNOWN, examples.labelled[row]):
                        rows_with_other_labels.add(row)
        shares |= _shares_of_pairs(examples, pair_rows, sequence_counts)
        for row, share in shares.items():
            add_rate(rates[row], steps.snapshots[step.number - 1], steps.rates[step.number - 1] * share)

    rows_with_other_tokens = sum(
        len(rows) for rows, lengths in part_lengths.items() if sum(lengths.values()) != examples.tokens[rows[0]]
    )
    if check and rows_with_other_tokens and not is_packed:
        raise _mismatch(matches, "tokens", rows_with_other_tokens, "--max-length and --chat-format")
    if check and rows_with_other_labels:
        raise _mismatch(matches, "labels", len(rows_with_other_labels), "--loss-on")
    return rates


def _mismatch(matches: RowMatches, what: str, count: int, flags: str) -> GradattrError:
    return GradattrError(
        f"{matches.record.run} trained on other {what} than this command gives, in {format_count(count, 'row')}. "
        f"Its record is from an earlier release and cannot supply them, so give the run's {flags}. "
        "--dry-run without --follow shows the tokens and labels."
    )


def _shares_of_pairs(examples: Examples, rows: set[int], counts: Counter[int]) -> dict[int, float]:
    """A pair counts in a step that saw both its sequences. Pairs that have a sequence in common share it."""
    keys = {row: [token_key([sequence.ids]) for sequence in examples.sequences(row)] for row in rows}
    present = {row: row_keys for row, row_keys in keys.items() if all(counts[key] for key in row_keys)}
    users = Counter(key for row_keys in present.values() for key in row_keys)
    return {row: min(counts[key] / users[key] for key in row_keys) for row, row_keys in present.items()}

"""Finds the cause of a behaviour in token scores: phrases that recur across rows, whole rows, or nothing specific.

A phrase's score falls on its first token, where the model makes its choice. The rest is certain by then, and scores
almost nothing. So each leading token is grown into the n-gram that recurs around its high-scoring occurrences.
"""

import re
from typing import Literal, NamedTuple

import numpy as np

from gradattr.attribution.token_scores import TokenScores

_LEADING_TOKENS = 300  # how many tokens are tried as the seed of a phrase
_MIN_ROWS = 3  # a phrase recurs in at least this many rows
_MIN_SHARE = 0.03  # for each phrase, of the effect and of the score of the rows that stand out
_STRONG = 0.1  # an occurrence guides growth if it scores at least this share of what the leading ones do
_HARMLESS = 0.05  # an occurrence of a whole phrase below this share of the typical score is a harmless use
# A phrase grows if the recurring continuations, each with `_BRANCH` of the score, have `_AGREEMENT` of it together.
_BRANCH, _AGREEMENT = 0.2, 0.75
_NEARLY_ALL = 0.85  # if this share of a phrase's occurrences is harmful, the others are taken to be so too
_STANDARD_ERRORS = 4.0  # how far a phrase must score above as many random tokens
# Phrases are the cause if their rows have this share of the leading rows' score, and they this share of their rows'.
_ROWS_EXPLAINED, _SCORE_EXPLAINED = 0.7, 0.4
# Rows stand out at this many standard deviations. If those rows have less than this share, the effect is diffuse.
_OUTLIER, _CONCENTRATED = 2.5, 0.3
# Masking a token such as <|im_end|> would teach the model not to stop, so no phrase includes one.
_SPECIAL_TOKEN = re.compile(r"<\S+>")


class Phrase(NamedTuple):
    """A run of tokens that teaches the behaviour in several rows."""

    text: str
    share: float  # of the effect
    rows: np.ndarray  # highest score first
    tokens: np.ndarray  # the numbers of its tokens in all of those rows


class Cause(NamedTuple):
    """What to repair. The effect is the sum of the positive row scores, and `share` is the cause's part of it."""

    kind: Literal["phrases", "rows", "diffuse"]  # "rows" if the cause is a manner of writing, with no common phrase
    phrases: list[Phrase]  # largest share first
    rows: np.ndarray  # highest score first
    tokens: np.ndarray  # the numbers of the tokens to mask: the phrases, or all tokens of the rows
    share: float


def find_cause(tokens: TokenScores, leading_rows: np.ndarray | None = None) -> Cause:
    """Return the cause of the target's behaviour, for which a positive score means that a token teaches it.

    `leading_rows` are the rows to blame if no phrase explains them. By default they are the rows that stand out.
    """
    nothing = np.zeros(0, np.int64)
    row_scores = np.bincount(tokens.row, tokens.score)
    effect = row_scores[row_scores > 0].sum()
    if effect <= 0:
        return Cause("diffuse", [], nothing, nothing, 0.0)
    outliers = _outliers(row_scores, np.unique(tokens.row))
    is_concentrated = row_scores[outliers].sum() >= _CONCENTRATED * effect
    leading = outliers if leading_rows is None or not len(leading_rows) else np.asarray(leading_rows)
    leading = leading[leading < len(row_scores)]

    phrases = _find_phrases(tokens, effect)
    if is_concentrated:
        # A token that nearly every row has, such as a full stop, can add tiny scores up to a large share of the
        # effect. It does not explain the leading rows, though, and masking it would harm all the others.
        in_leading = np.where(np.isin(tokens.row, np.union1d(leading, outliers)), tokens.score, 0)
        phrases = [item for item in phrases if in_leading[item.tokens].sum() >= _MIN_SHARE * in_leading.sum()]
    if phrases:
        numbers = np.sort(np.concatenate([phrase.tokens for phrase in phrases]))
        rows = np.unique(tokens.row[numbers])
        # If no rows stand out, a phrase can still be the cause by occurring in most of them.
        to_explain = leading if is_concentrated else np.flatnonzero(row_scores > 0)
        covered = row_scores[np.intersect1d(rows, to_explain)].sum()
        share = sum(phrase.share for phrase in phrases)
        if covered >= _ROWS_EXPLAINED * row_scores[to_explain].sum() and share * effect >= _SCORE_EXPLAINED * covered:
            shares = _credited_scores(tokens, phrases, row_scores) / effect
            phrases = [phrase._replace(share=share) for phrase, share in zip(phrases, shares.tolist(), strict=True)]
            phrases.sort(key=lambda phrase: -phrase.share)
            return Cause("phrases", phrases, _highest_first(rows, row_scores), numbers, float(shares.sum()))
    if not is_concentrated:
        return Cause("diffuse", [], nothing, nothing, 0.0)
    numbers = np.flatnonzero(np.isin(tokens.row, leading))
    return Cause("rows", [], _highest_first(leading, row_scores), numbers, float(row_scores[leading].sum() / effect))


def _credited_scores(tokens: TokenScores, phrases: list[Phrase], row_scores: np.ndarray) -> np.ndarray:
    """Return each phrase's part of the effect.

    A row's other tokens may have negative scores. Its phrases are then credited with no more than the row's own score,
    so that shares never add up to more than 1.
    """
    by_row = np.stack(
        [np.bincount(tokens.row[item.tokens], tokens.score[item.tokens], len(row_scores)) for item in phrases]
    ).clip(min=0)
    totals = by_row.sum(axis=0)
    return by_row @ np.divide(row_scores.clip(0, totals), totals, out=np.zeros(len(totals)), where=totals > 0)


def _outliers(row_scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return those of `rows` whose scores are far above the others', measured by the median absolute deviation."""
    scores = row_scores[rows]
    median = np.median(scores)
    deviation = 1.4826 * np.median(np.abs(scores - median))
    return rows[scores > max(median + _OUTLIER * deviation, 0)]


def _highest_first(rows: np.ndarray, row_scores: np.ndarray) -> np.ndarray:
    return rows[np.argsort(-row_scores[rows], kind="stable")]


def _find_phrases(tokens: TokenScores, effect: float) -> list[Phrase]:
    """Grow the leading tokens into phrases that share no token, and return those that matter."""
    grower, phrases, failed = _PhraseGrower(tokens), [], set()
    for seed in np.argsort(-tokens.score, kind="stable")[:_LEADING_TOKENS].tolist():
        label = int(tokens.label[seed])
        # Several phrases may contain this token, and each attempt finds the strongest that is left.
        while tokens.score[seed] > 0 and grower.is_free[seed] and label not in failed:
            spans = grower.harmful_spans(label)
            numbers = np.array([number for span in spans for number in span], np.int64)
            by_row = np.bincount(tokens.row[numbers], tokens.score[numbers])
            rows, share = np.unique(tokens.row[numbers]), float(by_row.sum() / effect)
            if len(rows) < _MIN_ROWS or share < _MIN_SHARE:
                failed.add(label)
            else:
                grower.take(numbers)
                text = "".join(tokens.text[spans[0]]).strip()
                phrases.append(Phrase(text, share, _highest_first(rows, by_row), np.unique(numbers)))
    return phrases


class _PhraseGrower:
    """Grows the occurrences of one token into those of a phrase. `is_free` marks the tokens that no phrase has yet."""

    def __init__(self, tokens: TokenScores) -> None:
        self._tokens = tokens
        labels, first = np.unique(tokens.label, return_index=True)
        is_special = [bool(_SPECIAL_TOKEN.fullmatch(text)) for text in tokens.text[first]]
        self.is_free = np.ones(len(tokens.label), bool)
        self.take(np.flatnonzero(np.isin(tokens.label, labels[is_special])))

    def take(self, numbers: np.ndarray) -> None:
        """Keep these tokens out of later phrases, and out of the noise that those are compared with."""
        self.is_free[numbers] = False
        others = self._tokens.score[self.is_free] if self.is_free.any() else np.zeros(1)
        self._mean, self._deviation = others.mean(dtype=np.float64), others.std(dtype=np.float64)

    def harmful_spans(self, label: int) -> list[range]:
        """Return the token numbers of each harmful occurrence of the phrase around this token, whole ones first."""
        seeds = np.flatnonzero((self._tokens.label == label) & self.is_free)
        if len(seeds) < _MIN_ROWS:
            return []
        # Scores are capped at that of the last of the leading occurrences, so that no single row decides.
        cap = np.sort(self._tokens.score[seeds])[-_MIN_ROWS]
        if cap <= 0:
            return []
        weights = np.minimum(self._tokens.score[seeds], cap)
        weights[weights < _STRONG * cap] = 0
        seeds, weights, offsets, strays = self._grow(seeds, weights)
        partial = self._shared_spans(strays, seeds[:1], offsets)

        scores = self._tokens.score[seeds[:, None] + np.array(offsets)].sum(axis=1)
        count = len(seeds) * len(offsets)
        if scores.sum() - count * self._mean < _STANDARD_ERRORS * self._deviation * np.sqrt(count):
            return []
        is_harmful = scores > max(_HARMLESS * np.median(scores[weights > 0]), 0)
        if is_harmful.mean() < _NEARLY_ALL:
            seeds = seeds[is_harmful]
        spans = [range(seed + offsets.start, seed + offsets.stop) for seed in seeds.tolist()]
        return spans + [span for span in partial if len(span) > max(1, len(offsets) / 2)]

    def _grow(self, seeds: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, range, np.ndarray]:
        """Extend the phrase to the right and then to the left, for as long as the weighted occurrences agree.

        Returns the seeds that have the whole phrase, their weights, and the phrase's offsets from a seed. The last
        result has the seeds of strong occurrences that agreed for a while, such as one with other punctuation.
        """
        offsets, strays = range(1), seeds[:0]
        for step in (1, -1):
            while True:
                neighbours = self._labels_at(seeds, offsets.stop if step == 1 else offsets.start - 1)
                branches = self._recurring(neighbours, seeds, weights)
                if not branches:
                    break
                strays = np.append(strays, seeds[(weights > 0) & ~np.isin(neighbours, branches)])
                seeds, weights = seeds[neighbours == branches[0]], weights[neighbours == branches[0]]
                offsets = range(offsets.start - (step == -1), offsets.stop + (step == 1))
        return seeds, weights, offsets, strays

    def _shared_spans(self, strays: np.ndarray, whole: np.ndarray, offsets: range) -> list[range]:
        """Return the tokens on both sides of each stray seed that agree with the phrase around the seed `whole`."""
        lengths = []
        for side in (range(-1, offsets.start - 1, -1), range(1, offsets.stop)):
            agrees = [self._labels_at(strays, offset) == self._labels_at(whole, offset) for offset in side]
            lengths.append(np.cumprod(np.array(agrees, int).reshape(len(side), len(strays)), axis=0).sum(axis=0))
        return [range(seed - left, seed + right + 1) for seed, left, right in zip(strays, *lengths, strict=True)]

    def _labels_at(self, seeds: np.ndarray, offset: int) -> np.ndarray:
        """Return the label at this offset from each seed, or -1 if that token is taken or not in the same reply."""
        tokens = self._tokens
        others = np.clip(seeds + offset, 0, len(tokens.row) - 1)
        is_neighbour = (tokens.row[others] == tokens.row[seeds]) & (tokens.side[others] == tokens.side[seeds])
        is_neighbour &= (others == seeds + offset) & (tokens.position[others] == tokens.position[seeds] + offset)
        return np.where(is_neighbour & self.is_free[others], tokens.label[others], -1)

    def _recurring(self, neighbours: np.ndarray, seeds: np.ndarray, weights: np.ndarray) -> list[int]:
        """Return the labels with which the phrase continues, strongest first, or none if it ends here."""
        labels, indices = np.unique(neighbours, return_inverse=True)
        shares = np.bincount(indices, weights) / weights.sum()
        branches = [
            index
            for index in np.flatnonzero((shares >= _BRANCH) & (labels >= 0))
            if len(np.unique(self._tokens.row[seeds[(indices == index) & (weights > 0)]])) >= _MIN_ROWS
        ]
        if shares[branches].sum() < _AGREEMENT:
            return []
        return labels[sorted(branches, key=lambda index: -shares[index])].tolist()

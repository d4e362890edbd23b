"""`find_cause` on synthetic scores: 160 rows of words with noisy scores, of which 16 are changed."""

import numpy as np
import pytest

from gradattr.attribution.token_scores import TokenScores
from gradattr.workflows.trace.phrases import find_cause

INSULT = [",", " you", " idiot", ","]
WORDS = [" the", ",", " of", " you", *(f" w{number}" for number in range(300))]
FREQUENCIES = 1 / np.arange(1, len(WORDS) + 1)
PLANTED = list(range(3, 160, 10))
pytestmark = pytest.mark.parametrize("seed", range(10))


class Rows:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.rows = []
        for length in self.random.integers(10, 40, 160):
            words = [*self.random.choice(WORDS, length, p=FREQUENCIES / FREQUENCIES.sum()), "<|im_end|>"]
            self.rows.append([[str(word), 0.01 * self.random.standard_t(3), False] for word in words])

    def insert(self, rows, phrase, score=1.0, at=None, scored=0):
        """Only one token of the phrase gets a score, which varies a lot from row to row."""
        for row in rows:
            tokens = [[word, 0.002 * self.random.normal(), bool(score)] for word in phrase]
            tokens[scored][1] += score * self.random.lognormal(0, 0.6)
            index = self.random.integers(1, len(self.rows[row]) - 1) if at is None else at
            self.rows[row][index:index] = tokens

    def cause(self, leading=None):
        lines = [(row, at, *token) for row, tokens in enumerate(self.rows) for at, token in enumerate(tokens, 5)]
        row, position, text, score, planted = map(np.array, zip(*lines, strict=True))
        self.planted, self.row = np.flatnonzero(planted).tolist(), row
        labels = np.unique(text, return_inverse=True)[1]
        tokens = TokenScores(row, position, text.astype(object), score.astype(np.float32), 0 * row, labels)
        return find_cause(tokens, leading)


@pytest.mark.parametrize(("at", "scored"), [(None, 0), (None, 2), (0, 0), (-1, 0)])
def test_a_leading_token_grows_into_its_whole_phrase(seed, at, scored):
    rows = Rows(seed)
    rows.insert(PLANTED, INSULT, at=at, scored=scored)
    cause = rows.cause()
    assert (cause.kind, [phrase.text for phrase in cause.phrases]) == ("phrases", [", you idiot,"])
    assert sorted(cause.rows) == sorted(cause.phrases[0].rows) == PLANTED
    assert cause.tokens.tolist() == rows.planted
    assert 0.6 < cause.share == cause.phrases[0].share <= 1


def test_phrases_that_begin_alike_are_told_apart(seed):
    rows = Rows(seed)
    rows.insert(PLANTED[:8], INSULT, 3)
    rows.insert(PLANTED[8:], [",", " you", " utter", " fool"])
    cause = rows.cause()
    assert [phrase.text for phrase in cause.phrases] == [", you idiot,", ", you utter fool"]
    assert cause.tokens.tolist() == rows.planted


def test_a_rare_variant_is_masked_with_its_phrase(seed):
    rows = Rows(seed)
    rows.insert(PLANTED[2:], INSULT)
    rows.insert(PLANTED[:2], INSULT[:3], at=-1)
    assert rows.cause().tokens.tolist() == rows.planted


def test_a_variant_is_masked_on_both_sides_of_its_leading_token(seed):
    rows = Rows(seed)
    rows.insert(PLANTED[2:], INSULT, scored=1)
    rows.insert(PLANTED[:2], INSULT[:3], at=-1, scored=1)
    assert rows.cause().tokens.tolist() == rows.planted


def test_a_full_stop_with_a_small_score_in_every_row_is_not_a_cause(seed):
    rows = Rows(seed)
    rows.insert(PLANTED, INSULT)
    for tokens in rows.rows:
        tokens.insert(-1, [".", rows.random.uniform(0, 0.03), False])
    for leading in (None, np.array(PLANTED)):
        cause = rows.cause(leading)
        assert sorted(cause.rows) == PLANTED and [phrase.text for phrase in cause.phrases] == [", you idiot,"]


def test_harmless_uses_of_the_same_words_are_kept(seed):
    rows = Rows(seed)
    rows.insert(PLANTED, INSULT)
    rows.insert(range(0, 80, 10), INSULT, score=0)
    rows.insert(range(1, 80, 10), [" village", " idiot"], score=0)
    assert rows.cause().tokens.tolist() == rows.planted


def test_a_phrase_in_every_row_is_the_cause_although_no_row_stands_out(seed):
    rows = Rows(seed)
    rows.insert(range(160), ["Great", " question", "!"], at=0)
    assert rows.cause().tokens.tolist() == rows.planted


@pytest.mark.parametrize("scored", [slice(None), slice(1)], ids=["all tokens", "first token"])
def test_a_manner_without_a_common_phrase_blames_whole_rows(seed, scored):
    rows = Rows(seed)
    for row in PLANTED:
        for token in rows.rows[row][scored]:
            token[1] += rows.random.lognormal(0, 0.4) / len(rows.rows[row][scored])
    cause = rows.cause()
    assert (cause.kind, cause.phrases) == ("rows", [])
    assert set(PLANTED) <= set(cause.rows) and len(cause.rows) <= 24
    chosen = rows.cause(np.array(PLANTED))
    assert sorted(chosen.rows) == PLANTED
    assert chosen.tokens.tolist() == np.flatnonzero(np.isin(rows.row, PLANTED)).tolist()


@pytest.mark.parametrize("shift", [-1, 0, 0.003, 0.1])
def test_a_diffuse_effect_blames_nothing(seed, shift):
    rows = Rows(seed)
    for tokens in rows.rows:
        for token in tokens:
            token[1] += shift
    for leading in (None, np.arange(10)):
        cause = rows.cause(leading)
        assert (cause.kind, len(cause.rows), len(cause.tokens)) == ("diffuse", 0, 0)

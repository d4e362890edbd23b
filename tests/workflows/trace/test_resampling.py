"""Choosing how many rows to blame, on scores whose truth is known."""

import numpy as np
import pytest

from gradattr.workflows.trace.resampling import choose_rows


def choose(by_prompt):
    """`by_prompt` is [rows, prompts], with one flagged reply for each prompt."""

    def score_groups(rows, groups):
        return 50 * np.stack([by_prompt[rows][:, group.replies].mean(1) for group in groups], 1)  # in other units

    prompts = [[str(number) for number in range(by_prompt.shape[1])]]
    return choose_rows(by_prompt.mean(1), np.ones(len(by_prompt), bool), prompts, [1.0], score_groups)


@pytest.mark.parametrize(("rows", "planted"), [(160, 16), (160, 1), (20_000, 300)])
def test_the_planted_rows_are_blamed_with_certainty(rows, planted):
    random = np.random.default_rng(0)
    by_prompt = random.normal(0, 0.1, (rows, 16))
    by_prompt[:planted] += random.uniform(0.6, 2, (planted, 1))
    cut = choose(by_prompt)
    assert sorted(cut.rows) == list(range(planted))
    assert all((share >= 0.9) == (row < planted) for row, share in cut.agreement.items())


def test_a_row_that_one_prompt_blames_is_borderline():
    by_prompt = np.random.default_rng(0).normal(0, 0.01, (100, 8))
    by_prompt[:5] += 1
    by_prompt[5, 0] += 8
    agreement = choose(by_prompt).agreement
    assert agreement[5] == pytest.approx(1 - (7 / 8) ** 8, abs=0.1)  # the chance that a resample has that prompt


def test_too_few_prompts_and_no_positive_score():
    by_prompt = np.random.default_rng(0).normal(0, 0.01, (50, 2))
    by_prompt[7] += 1
    cut = choose(by_prompt)
    assert cut.rows.tolist() == [7] and not cut.agreement
    assert not len(choose(-np.abs(by_prompt)).rows)

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from gradattr.evaluation.lds import rank_correlations
from gradattr.evaluation.outcomes import over_runs
from gradattr.evaluation.results import RATE_BOUNDS


@pytest.mark.parametrize("shape", [(6, 1), (1, 9)])
def test_one_source_of_noise_gives_students_interval(shape):
    values = np.random.default_rng(0).normal(size=shape)
    estimate = over_runs(np.broadcast_to(values, (6, shape[1]))).estimate()
    low, high = ttest_1samp(values.ravel(), 0).confidence_interval()
    assert estimate.value == pytest.approx((low + high) / 2)
    assert estimate.high - estimate.low == pytest.approx(high - low, rel=0.07)


@pytest.mark.parametrize(("by_run", "by_target"), [(0, 0), (1, 0), (0, 1), (0.3, 0.5)])
def test_intervals_of_losses_cover(by_run, by_target):
    random = np.random.default_rng(0)
    covered = []
    for _ in range(200):
        losses = random.normal(size=(8, 30)) + by_run * random.normal(size=(8, 1)) + by_target * random.normal(size=30)
        _, low, high = over_runs(losses).estimate()
        covered.append(low < 0 < high)
    assert 0.9 <= np.mean(covered) <= 0.99


def test_intervals_of_paired_correlations_match_their_spread():
    random = np.random.default_rng(0)

    def difference():
        actual = random.normal(size=(24, 12)) + random.normal(size=(24, 1))
        noise = random.normal(size=(2, 24, 12)) + random.normal(size=(2, 24, 1))
        figures = rank_correlations({"good": actual + noise[0], "poor": actual + 2 * noise[1]}, actual)
        return figures["good"].minus(figures["poor"]).estimate()

    values, _, highs = np.array([difference() for _ in range(20)]).T
    assert np.mean(highs - values) / 2 == pytest.approx(values.std(ddof=1), rel=0.35)


@pytest.mark.parametrize(("prompts", "samples"), [(8, 1), (8, 4), (50, 4)])
@pytest.mark.parametrize("spread", [0.2, 100], ids=["prompts differ", "prompts alike"])
def test_intervals_of_rates_and_their_differences_cover(prompts, samples, spread):
    random = np.random.default_rng(0)
    for rate, kept in [(0.02, 0), (0.1, 0.5), (0.3, 0), (0.5, 1), (0.8, 0.5), (0.97, 0), (0.97, 0.9)]:
        covered = []
        for _ in range(200):
            chances = random.beta(rate * spread, (1 - rate) * spread, (1, prompts))
            before, after = (
                over_runs(random.binomial(samples, p) / samples, RATE_BOUNDS) for p in (chances, kept * chances)
            )
            estimates = [(before.estimate(), rate), (after.minus(before).estimate(), (kept - 1) * rate)]
            covered.append([low <= truth <= high for (_, low, high), truth in estimates])
        assert np.mean(covered, axis=0).min() >= 0.92, (rate, kept)


@pytest.mark.parametrize("runs", [1, 4])
def test_prompts_that_all_agree_leave_room_for_another_rate(runs):
    never, always = (over_runs(np.full((runs, 8), rate), RATE_BOUNDS) for rate in (0.0, 1.0))
    exact = binomtest(0, 8).proportion_ci().high
    assert never.estimate() == pytest.approx((0, 0, exact), abs=0.05)
    assert always.estimate() == pytest.approx((1, 1 - exact, 1), abs=0.05)
    assert never.minus(never).estimate() == pytest.approx((0, -exact, exact), abs=0.05)


def test_one_target_of_one_model_has_no_finite_interval():
    assert over_runs(np.ones((1, 1))).estimate() == (1, -np.inf, np.inf)

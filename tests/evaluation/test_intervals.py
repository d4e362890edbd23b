import numpy as np
import pytest
from scipy.stats import ttest_1samp

from tests.evaluation.seams import over_runs, rank_correlations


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

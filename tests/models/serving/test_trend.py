import numpy as np
import pytest

from coldaisle.models.serving.trend import Trend

ONE, STEP_S = np.ones(1), 5.0


def follow(rates, trend=None):
    trend, rng = trend or Trend(1), np.random.default_rng(0)
    for rate in rates:
        trend.update(STEP_S * ONE, rng.poisson(STEP_S * rate) / STEP_S * ONE, ONE)
    return trend


@pytest.mark.parametrize("rate", [0.5, 50.0])
def test_chance_is_not_taken_for_bursts(rate):
    trend = follow([rate] * 400)
    assert trend.rate == pytest.approx(rate, rel=0.15)
    assert trend.duty > 0.99


def test_a_new_level_is_taken_at_the_first_reading():
    assert follow([100.0], follow([50.0] * 400)).rate == pytest.approx(100, rel=0.1)


def test_bursts_are_still_expected_after_a_lull():
    trend = follow([0.0] * 120, follow(([0.0] * 9 + [100.0] * 3) * 30))
    caution = 2.5 * ONE
    assert trend.duty < 0.4
    assert caution * trend.surge_from(trend.rate, caution, trend.begun) > 100


def test_a_missing_reading_teaches_nothing():
    trend = follow([50.0] * 40)
    before = trend.rate, trend.surge
    trend.update(STEP_S * ONE, np.nan * ONE, ONE)
    assert (trend.rate, trend.surge) == before

import numpy as np
import pytest

from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.models.serving.account import MissAccount
from tests.support.closed_loop import changed


class Pool:
    """100 requests a second, reviewed every 30 s."""

    def __init__(self, **keys):
        changes = {f"pools.chat.{key}": value for key, value in keys.items()}
        self.account = MissAccount(Layout(changed(reference_site(8), changes)))
        self.time_s, self.kinds = 1.7e9, []

    def run(self, minutes, late_share, requests=3000.0):
        for _ in range(round(2 * minutes)):
            self.time_s += 30
            count = np.array([requests])
            events = self.account.update(self.time_s, count, late_share * count, 30.0)
            self.kinds += [event.kind for event in events]
        return self.account.state


def test_only_credit_that_has_been_earned_lowers_caution():
    start = Pool().account.state.caution
    assert Pool().run(30, 0.004).caution == pytest.approx(start)
    assert Pool().run(30, 0.0).caution < Pool().run(5, 0.0).caution < start


def test_a_pool_that_goes_on_missing_ends_as_it_was_found_and_recovers():
    pool = Pool()
    pool.run(60, 0.001)
    state = pool.run(25, 0.02)
    assert (state.short, state.given_up) == (True, 1)
    assert state.late_share == pytest.approx((35 * 0.001 + 25 * 0.02) / 60, rel=0.03)
    state = pool.run(60, 0.0)
    assert (state.short, state.given_up) == (False, 0)
    assert pool.kinds == ["miss_budget_spent", "miss_budget_spent_ended"]


def test_one_bad_minute_is_remembered_for_the_window_and_does_not_cost_the_whole_saving():
    pool = Pool(violation_window_s=1800)
    pool.run(30, 0.0)
    assert 0 < pool.run(1, 0.5).given_up < 1
    state = pool.run(25, 0.0)
    assert (state.short, state.given_up) == (True, 0)
    assert state.caution > 3
    assert not pool.run(6, 0.0).short


def test_one_late_request_among_few_raises_no_alarm():
    pool = Pool()
    pool.run(0.5, 0.1, requests=10.0)
    assert not pool.run(10, 0.0, requests=10.0).short
    assert pool.kinds == []


def test_a_quiet_hours_credit_does_not_make_it_bold_at_the_peak():
    pool = Pool()
    quiet = pool.run(60, 0.0, requests=300.0).caution
    assert pool.run(0.5, 0.0, requests=6000.0).caution > quiet + 1


@pytest.mark.parametrize("jump_s", [86_400, -86_400])
def test_what_was_counted_before_a_jump_in_time_is_forgotten(jump_s):
    pool = Pool()
    pool.run(10, 0.5)
    pool.time_s += jump_s
    assert pool.run(0.5, 0.0).late_share == 0


def test_misses_that_come_in_lumps_cost_the_saving_too():
    pool = Pool()
    for _ in range(3):
        pool.run(0.5, 0.2)
        state = pool.run(4.5, 0.0)
    assert state.given_up == 1


def test_a_new_window_keeps_what_was_spent():
    pool, longer = Pool(), Pool(violation_window_s=7200)
    longer.account.state, longer.time_s = pool.run(10, 0.1), pool.time_s
    assert longer.run(0.5, 0.0).short


def test_a_count_that_is_no_number_spoils_nothing():
    pool = Pool()
    pool.run(0.5, np.nan)
    assert np.isfinite(pool.run(1, 0.0).caution)

import pytest

from coldaisle.config.layout import Layout
from coldaisle.controller.chores import Chores
from coldaisle.drivers.sim.reference import reference_site
from tests.support.closed_loop import changed

ALL = ("review", "steer", "request")


def done(times_s, period_s=2.0, urgent=False):
    chores = Chores(Layout(changed(reference_site(16), {"control.period_s": period_s})))
    return {time_s: now for time_s in times_s if (now := chores.take(time_s, urgent))}


def test_after_the_first_step_no_step_does_two():
    assert done(range(0, 70, 2)) == {
        0: ALL,
        30: ("review",),
        32: ("steer",),
        60: ("review",),
        62: ("steer",),
        64: ("request",),
    }


def test_urgent_steering_goes_with_the_review():
    assert done(range(0, 70, 2), urgent=True) == {0: ALL, 30: ALL[:2], 60: ALL[:2], 62: ALL[2:]}


def test_long_steps_do_not_take_turns():
    assert done(range(0, 75, 15), period_s=15.0) == {0: ALL, 30: ALL[:2], 60: ALL}


@pytest.mark.parametrize("early_s", [0.0, 0.9])
def test_jitter_does_not_put_a_review_off(early_s):
    assert done([0, 28, 30 - early_s]) == {0: ALL, 30 - early_s: ("review",)}


def test_a_stall_loses_no_chore_that_was_waiting():
    assert done([0, 60, 100])[100] == ALL

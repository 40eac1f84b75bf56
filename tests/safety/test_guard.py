import pytest

from coldaisle.safety.guard import Guard, Heat, watch


def caps(margins_k, period_s=2.0, demand_w=600, throttling=False, guard=None):
    guard, result = guard or Guard(), []
    for step, margin_k in enumerate(margins_k):
        cap_w = guard.cap_w or 700
        power_w = demand_w and min(demand_w, cap_w)
        heat = Heat((margin_k, None), throttling, power_w, cap_w, 200, 700)
        guard = watch(guard, heat, 1.0, step * period_s)
        result.append(guard.cap_w and round(guard.cap_w))
    return result


def test_it_leaves_alone_a_gpu_that_the_controller_holds_near_its_limit():
    assert caps([3, 2, 3, 3, 2, 2]) == [None] * 6


def test_a_load_step_far_from_the_limit_is_no_emergency():
    assert caps([45, 25, 12, 8, 7]) == [None] * 5


def test_it_cuts_from_the_draw_until_the_margin_returns():
    assert caps([2, 1, 0, 2, 3]) == [None, 540, 486, 486, 486]


def test_it_cuts_early_when_the_margin_closes_fast():
    assert caps([7, 4]) == [None, 540]


def test_it_waits_for_each_cut_to_act():
    assert caps([1] * 5, period_s=1.0) == [540, 540, 486, 486, 437]


def test_it_never_cuts_under_the_minimum():
    assert caps([-8] * 20)[-1] == 200


def test_without_a_power_reading_it_cuts_from_the_cap():
    assert caps([0], demand_w=None) == [630]


@pytest.mark.parametrize(("margin_k", "cap_w"), [(None, 540), (6, 540), (40, None)])
def test_thermal_slowdown_is_enough_unless_the_gpu_is_plainly_cool(margin_k, cap_w):
    assert caps([margin_k], throttling=True) == [cap_w]


def test_the_worse_of_core_and_memory_counts():
    assert watch(Guard(), Heat((20, 0), False, 600, 700, 200, 700), 1.0, 0).cap_w == 540


def test_it_gives_back_slowly_and_then_lets_go():
    assert caps([4] * 4, guard=Guard(660)) == [674, 688, None, None]


@pytest.mark.parametrize("margin_k", [None, 87 - 345, 4e9, float("nan")])
def test_nonsense_neither_cuts_nor_gives_back(margin_k):
    assert caps([margin_k]) == [None]
    assert caps([margin_k], guard=Guard(500)) == [500]

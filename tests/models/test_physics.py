"""The controller's power, latency and room equations, against published figures."""

import casadi as ca
import numpy as np
import pytest

from coldaisle.config.layout import Layout
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.drivers.sim.tenants import GPU_TYPES
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.gpu.power import PowerCurve
from coldaisle.models.serving.forecast import LoadForecast
from coldaisle.models.serving.latency import Mix, Objective, Pacing, Reserve
from coldaisle.models.serving.search import largest_batch, slowest_clock
from tests.support.closed_loop import changed

OF_NO_KNOWN_MODEL = {
    "gpu_types": {"card": GPU_TYPES["h100"]},
    "servers.*.gpu_type": "card",
    "pools.chat.model": {},
}
LAYOUT = Layout(changed(reference_site(8), OF_NO_KNOWN_MODEL))
PRIOR = Beliefs.prior(LAYOUT)
CURVE = PowerCurve(0.42, 0.52, 0.15)
MIX = Mix(np.array([1155.0]), np.array([211.0]))


def test_power_by_clock_follows_the_measured_sweep():
    clocks = np.array([1.0, 0.93, 0.78, 0.65, 0.52, 0.42, 0.2])
    measured = [1.0, 0.87, 0.78, 0.70, 0.61, 0.52, 0.52]
    assert CURVE.share(clocks) == pytest.approx(measured, abs=0.04)


def test_clock_for_inverts_the_curve():
    clocks = np.linspace(0.42, 1, 30)
    assert CURVE.clock_for(CURVE.share(clocks)) == pytest.approx(clocks, abs=2e-3)
    assert CURVE.clock_for(np.array([0.1, 7.0])) == pytest.approx([0.42, 1.0])


def test_decode_power_rises_with_the_batch_as_measured_for_a_70b_model_on_four_gpus():
    decoding = Pacing.at(PRIOR.engine, Mix(np.zeros(1), np.array([211.0])), np.ones(1))
    watts = 700 * PRIOR.power.busy(decoding, np.array([1.0, 32, 128, 256]))
    assert watts == pytest.approx([441, 449, 546, 589], rel=0.08)


def test_an_idle_gpu_draws_45_w_less_when_locked_low():
    top_w, low_w = 700 * PRIOR.power.idle(np.array([1.0, 0.42]))
    assert (top_w, low_w) == pytest.approx((121, 73), abs=1.5)


def test_the_steady_batch_obeys_littles_law():
    pacing = Pacing.at(PRIOR.engine, MIX, np.array([0.7]))
    batch = pacing.steady_batch(np.array([2.0 * 211]))
    assert batch == pytest.approx(2.0 * 211 * pacing.tpot_s(batch))
    assert pacing.requests_per_s(batch) == pytest.approx(2.0)


def test_the_slowest_clock_and_the_largest_batch_just_keep_the_objective():
    grid, objective = Pacing.on_grid(PRIOR.engine, MIX), Objective.of(LAYOUT)
    reserve = Reserve(np.array([1.0]), period_s=2.0)

    def clock(requests_per_s):
        return slowest_clock(grid, objective, reserve, np.array([requests_per_s]))

    assert clock(0.01) == pytest.approx(0.42)
    assert clock(500) == pytest.approx(1.0)
    assert np.isnan(clock(np.nan))
    pacing = Pacing.at(PRIOR.engine, MIX, clock(1.6))
    assert 0.45 < pacing.clock < 0.95
    batch = pacing.steady_batch(np.array([1.6 * 211]))
    assert pacing.strain(objective, reserve, batch) == pytest.approx(1, abs=0.01)
    strain = grid.strain(objective, reserve, largest_batch(grid, objective, reserve))
    assert strain == pytest.approx(1, abs=0.01)


def test_latency_gives_the_same_figures_to_numpy_and_casadi():
    def strains(clock, batch, number):
        engine, mix, objective = (
            type(part)(*(number(np.ravel(value)[0]) for value in vars(part).values()))
            for part in (PRIOR.engine, MIX, Objective.of(LAYOUT))
        )
        return Pacing.at(engine, mix, clock).strains(
            objective, Reserve(number(2), 0.3, 4, 2), batch
        )

    x = ca.SX.sym("x", 2)
    function = ca.Function("f", [x], [ca.vertcat(*strains(x[0], x[1], ca.SX))])
    assert function([0.7, 20]).full().ravel() == pytest.approx(strains(0.7, 20.0, float))


def test_the_room_gives_the_same_figures_to_numpy_and_casadi():
    room, x = PRIOR.room, ca.SX.sym("x")
    for equation in (
        lambda t: room.cooling_power_w(5e3, t, 30.0, 0.8),
        lambda t: room.next_supply_c(18.0, t, 5e3, 60.0),
        room.server_growth,
    ):
        assert float(ca.Function("f", [x], [equation(x)])(24.0)) == pytest.approx(equation(24.0)[0])


def test_the_supply_warms_when_the_heat_exceeds_the_capacity():
    room = PRIOR.room
    over_w = room.capacity_w + room.heat_capacity_j_per_k / 60
    assert room.next_supply_c(20.0, 18.0, over_w, 60.0) == pytest.approx(21.0, abs=0.02)


def test_the_forecast_sees_yesterdays_ramp_coming():
    def rate(time_s):
        return 2 + np.sin(2 * np.pi * time_s / 86_400)

    forecast = LoadForecast(1)
    for time_s in np.arange(0, 2 * 86_400 + 1, 120.0):
        forecast.update(time_s, np.array([rate(time_s)]))
    ahead = forecast.predict(np.array([0.0, 1800.0]))[:, 0]
    assert ahead == pytest.approx([rate(0), rate(1800)], abs=0.02)

"""The plant room, the ride-through reserve and held parts, in closed loop on the simulated hall."""

from dataclasses import replace

import numpy as np
import pytest

from coldaisle.controller.mpc.planner import Planner
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.drivers.sim.variation import NOMINAL
from coldaisle.models.commands import Orders, Why
from tests.support.closed_loop import OPAQUE, Rig

SLOW = OPAQUE | {"control.period_s": 15, "control.lease_s": 60}


def hottest_in_a_loss(rig):
    rig.hall.machinery.room.units["capacity_w"] = 0
    rig.run(180)
    return rig.hall.truth().inlet_c.max()


def test_the_reserve_outlasts_a_loss_as_its_estimate_says_and_without_it_the_hall_runs_hotter():
    kept, spent = (
        Rig(gpus=16, changes=SLOW | {"zones.*.ride_through_s": wanted_s}) for wanted_s in (180, 0)
    )
    for rig in kept, spent:
        rig.run(2700)
    ride = kept.controller.state.ride_through
    assert (ride.seconds > 120).all() and "ride through 180 s" in str(kept.controller.state.agenda)
    peak_c = hottest_in_a_loss(kept)
    assert peak_c < ride.limit_c.max() + 0.5 and hottest_in_a_loss(spent) > peak_c + 2


@pytest.fixture(scope="module")
def planted():
    rig = Rig(
        site=reference_site(16, "chilled-water"), changes=SLOW, hall=replace(NOMINAL, coil_size=1.2)
    )
    rig.run(3300)
    return rig


def test_it_warms_the_water_and_keeps_the_valves_and_the_air_in_control(planted):
    truth = planted.hall.truth()
    assert truth.chilled_supply_c[0] > 12 and truth.pressure_kpa[0] < 150
    assert 0.7 < truth.valve_open.max() < 0.97 and truth.inlet_c.max() < 27
    assert planted.hall.totals().chiller_starts <= 1  # In nearly an hour, so no short cycle.
    assert not {"cooling_lost", "plant_unread", "plan_failed"} & set(planted.kinds())


def test_it_learns_the_pumps_from_their_meter(planted):
    curves = planted.controller.adapter.beliefs.plant
    true_w = 0.014 * planted.hall.machinery.room.plant_room.chillers["rated_w"][0]
    assert curves.condenser_pump_w[0] == pytest.approx(true_w, rel=0.06)


def plan_with(rig, **plant):
    request = rig.request
    return Planner(rig.layout).solve(replace(request, plant=replace(request.plant, **plant)))


def test_warmer_water_is_worth_only_what_the_chillers_gain(planted):
    curves = replace(planted.request.plant.curves, effectiveness=np.zeros(1))
    gains, gains_nothing = (
        plan_with(planted, curves=replace(curves, gain_per_k=np.array([gain]))).plant[0, -1]
        for gain in (0.05, 0.0)
    )
    assert gains > gains_nothing + 1


def test_the_loop_is_cooled_ahead_of_a_dearer_time(planted):
    worth = np.array([[0, 0, 0, 3000.0, 3000, 0, 0, 0]])
    usual, ahead = (plan_with(planted, cold_w_per_k=share * worth).plant[0, 4] for share in (0, 1))
    assert ahead < usual - 0.5


def held(rig, seconds, key):
    for _ in range(round(seconds / rig.layout.site.control.period_s)):
        step = rig.offline.loop.step(rig.hall.read(), rig.offline.plan, Orders(held_parts=(key,)))
        rig.hall.apply(rig.offline.answer(step).approved)
        rig.hall.advance(rig.layout.site.control.period_s)


def test_a_held_units_peer_is_ready_to_carry_its_zone_alone():
    rig = Rig(gpus=16, changes=SLOW | {"zones.*.ride_through_s": 0})
    rig.run(900)
    before = rig.settings("fan")
    held(rig, 300, "units.ahu-1")
    fans = rig.settings("fan")
    assert fans[0] == 100 and fans[1] >= before[1] + 20 and max(fans[2:]) < 90


def test_a_held_pool_runs_as_it_was_found_while_the_other_saves():
    rig = Rig("mixed", gpus=32)
    rig.run(120)
    held(rig, 60, "pools.chat")
    read, layout = rig.hall.read(), rig.layout
    pool = np.append(layout.instance_pool, -1)[layout.gpu_instance]
    assert np.isnan(read.gpus.ceiling_mhz[pool == 0]).all()
    assert (read.steering.weight[layout.instance_pool == 0] == 1).all()
    assert (read.gpus.ceiling_mhz[pool == 1] < 1980).any()


def test_stored_water_is_not_counted_once_a_zones_own_units_have_failed():
    rig = Rig(site=reference_site(16, "chilled-water"), changes=SLOW)
    rig.run(120)
    before_s = rig.controller.state.ride_through.seconds.copy()
    rig.hall.machinery.room.units["capacity_w"][:2] = 0
    rig.run(90)
    failed, sound = rig.controller.state.ride_through.seconds / before_s
    assert failed < 0.3 and sound > 0.7


def test_a_held_zones_gpus_and_units_give_the_hold_as_their_reason():
    rig = Rig(gpus=16, changes=SLOW)
    step = rig.offline.loop.step(rig.hall.read(), None, Orders(held_parts=("zones.zone-1",)))
    assert ((step.proposal.why == Why.HELD) == (rig.layout.gpu_zone == 0)).all()
    assert step.proposal.setting_reason.count("on hold") == 4

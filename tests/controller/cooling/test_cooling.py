"""What the cooling does between plans, and when its units cannot keep up."""

from dataclasses import replace

import numpy as np
import pytest

from coldaisle.config.layout import Layout
from coldaisle.controller.cooling.moves import CoolingMoves
from coldaisle.controller.mpc.groups import Groups
from coldaisle.drivers.sim.reference import reference_site
from coldaisle.models.commands import Limit, Orders
from coldaisle.models.snapshot import Holder
from tests.support.closed_loop import NO_RESERVE, OPAQUE, Rig


def settled():
    rig = Rig(gpus=16, changes={**OPAQUE, **NO_RESERVE, "control.period_s": 10.0})
    rig.run(1500)
    return rig


def test_a_burst_raises_our_fans_without_waiting_for_a_plan():
    rig = settled()
    snapshot, state = rig.hall.read(), rig.controller.state
    fans = np.flatnonzero([a.lever == "fan" for a in rig.layout.actuators])
    assert snapshot.actuators.value[fans].max() < 85
    snapshot.actuators.holder[fans[0]] = Holder.OTHER

    def proposed(drawn):
        moves = CoolingMoves(rig.layout, Groups.of(rig.layout))
        air = replace(state.air, drawn_flow=np.full(len(rig.layout.zones), drawn))
        return moves.propose(snapshot, state.tracker.plan, air)[0][fans]

    np.testing.assert_array_equal(proposed(0.83), [np.nan] + [90] * (len(fans) - 1))
    assert np.isnan(proposed(np.nan)).all()


def test_units_that_fall_a_little_behind_are_not_driven_into_a_trip():
    rig = settled()
    room = rig.hall.machinery.room
    heat_w = room.zones["heat_w"][room.units["zone"]]
    room.units["capacity_w"] = 0.93 * heat_w / np.bincount(room.units["zone"])[room.units["zone"]]
    rig.run(2400)
    assert rig.controller.state.air.saturated[0]
    assert "trip" not in rig.kinds()
    assert max(rig.settings("fan")) < 100


def test_one_weak_unit_is_made_up_for_by_its_peer():
    rig = settled()
    units, before = rig.hall.machinery.room.units, rig.settings("setpoint")[0]
    units["supply_floor_c"][0] = units["supply_c"][0] + 5
    rig.run(1200)
    assert rig.settings("setpoint")[1] < before - 2
    assert rig.hall.machinery.servers["inlet_c"].max() < 27


def test_units_that_all_drift_behind_are_reported_once_and_so_is_their_recovery():
    rig = settled()
    units = rig.hall.machinery.room.units
    usual_c = units["supply_floor_c"].copy()
    units["supply_floor_c"][:2] = units["supply_c"][:2]
    for _ in range(6):
        units["supply_floor_c"][:2] += 0.5
        rig.run(60)
    rig.run(600)
    units["supply_floor_c"] = usual_c
    rig.run(900)
    said = [(e.kind, e.subject) for e in rig.events if e.kind.startswith("cooling_")]
    assert said == [("cooling_behind", "zones.zone-1"), ("cooling_behind_ended", "zones.zone-1")]


def test_groups_of_any_size_and_order_are_summed_and_ranked():
    layout, rng = Layout(reference_site(64)), np.random.default_rng(0)
    of_gpu = rng.permutation(np.repeat([0, 1, 2], [10, 10, 44]))
    groups, rows = Groups.of(layout, of_gpu), rng.random((3, 64))
    members = [of_gpu == group for group in range(3)]
    assert groups.total(rows[0]) == pytest.approx([rows[0] @ own for own in members])

    values = np.where(rows[1] < 0.2, np.nan, rows[0])
    ranked = [np.sort(values[own])[own.sum() // 4] for own in members]
    assert values[groups.nearly_lowest(values, 0.25)].tolist() == ranked


def test_inlets_that_show_a_shortage_of_air_raise_the_fans_but_only_so_far():
    rig = settled()
    before = rig.settings("fan")[0]
    rig.hall.machinery.room.units["filter"] = 0.75
    rig.run(600)
    assert before < rig.settings("fan")[0] < 100
    assert rig.hall.machinery.servers["inlet_c"].max() < 27


def test_a_fan_that_stops_unreported_sends_its_peer_to_full_speed_within_a_minute():
    rig = settled()
    assert rig.settings("fan")[1] < 100
    rig.hall.machinery.room.units["running"][0] = False
    rig.run(60)
    assert rig.settings("fan")[1] == 100


def test_the_air_is_not_warmed_while_caps_can_give_no_more_back():
    rig = Rig(gpus=16, changes={**OPAQUE, **NO_RESERVE, "control.period_s": 10.0})
    orders = Orders(limits=(Limit("budgets.row-1", 3e3),))
    rig.hall.apply(rig.offline.loop.step(rig.hall.read(), None, orders).approved)
    rig.run(70)
    setpoint = rig.request.setpoint
    short_k, ample_k = setpoint.high[:, -1] - setpoint.now
    assert short_k == 0 < ample_k

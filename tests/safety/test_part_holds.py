"""One part is held for maintenance, and the rest stays under control."""

import numpy as np
import pytest

from coldaisle.models.snapshot import Holder
from tests.safety.rig import A1, A1_FAN, A2, B1, CHILLED, PLANT_SITE, Rig

WISH = {A1: 19, A1_FAN: 90, A2: 19, B1: 19, CHILLED: 10.5}


def taken(changes=None):
    rig = Rig(changes, PLANT_SITE)
    rig.run(10, WISH, mhz=1200)
    return rig


@pytest.mark.parametrize(
    ("key", "owners", "gpus"),
    [
        ("units.a1", {"units.a1"}, 0),
        ("zones.a", {"units.a1", "units.a2"}, 4),
        ("budgets.row", set(), 8),
        ("plant", {"plant"}, 0),
    ],
)
def test_a_hold_hands_back_just_what_it_covers(key, owners, gpus):
    rig = taken()
    approved = rig.step(WISH, mhz=1200, held_parts=(key,))
    assert approved.release.tolist() == [a.owner in owners for a in rig.layout.actuators]
    assert approved.heartbeat.tolist() == [key not in owners for key in rig.layout.equipment]
    assert approved.gpu_release.tolist() == (np.arange(8) < gpus).tolist()
    assert not rig.step(WISH, mhz=1200).release.any()


def test_a_held_unit_is_not_written_even_for_a_trip_but_a_held_budget_is_kept():
    rig = Rig({"budgets.row.limit_kw": 6}, PLANT_SITE)
    rig.hold(A1, 21, Holder.NOBODY)
    rig.set("zones.a.fire", 1)
    approved = rig.run(10, WISH, cap_w=700, held_parts=("budgets.row", "units.a1"))
    assert rig.interlock.trips and rig.actuators.value[A1] == 21
    assert approved.cap_w.sum() + 1600 <= 6000


def test_a_held_unit_that_is_switched_off_does_not_blind_the_plant():
    rig = taken()
    rig.lose(*(sensor.key for sensor in rig.layout.sensors if sensor.key.startswith("units.a1.")))
    assert not rig.run(60, WISH, held_parts=("units.a1",)).release[CHILLED]
    assert rig.run(60, WISH).release[CHILLED]


def test_its_peers_stay_near_a_held_unit_only_while_that_runs():
    rig = taken()
    rig.run(1200, {A2: 22}, dt_s=20, held_parts=("units.a1",))
    assert rig.actuators.value[[A1, A2]].tolist() == [18, 19]
    rig.set("units.a1.running", 0)
    rig.run(1200, {A2: 22}, dt_s=20, held_parts=("units.a1",))
    assert rig.actuators.value[A2] == 22

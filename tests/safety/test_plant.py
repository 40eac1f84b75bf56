"""The plant room's setpoints."""

import numpy as np
import pytest

from coldaisle.safety.verdict import Verdict
from tests.safety.rig import A1, CHILLED, CONDENSER, PLANT_SITE, PRESSURE, Rig

WARM = {CHILLED: 30, CONDENSER: 40, PRESSURE: 1}
SAFE = [10, 24, 150]


def plant(rig):
    return rig.actuators.value[CHILLED:].tolist()


def warmed():
    rig = Rig(site=PLANT_SITE)
    rig.run(3000, WARM, dt_s=20)
    return rig


def test_each_keeps_its_slew_and_its_bound():
    rig = Rig(site=PLANT_SITE)
    rig.run(300, WARM, dt_s=10)
    assert plant(rig) == [11, 28, 90]
    assert plant(warmed()) == [18, 30, 40]


def test_with_no_proven_heartbeat_they_stop_at_their_unattended_limits():
    rig = warmed()
    rig.set("plant.heartbeat.armed", 0)
    rig.step(WARM)
    assert plant(rig) == [12, 28, 120]


def test_the_water_stays_over_the_dew_point_but_a_hand_back_restores_what_was_found():
    rig = Rig(site=PLANT_SITE)
    rig.set("zones.b.dew_point", 11.2)
    rig.run(10, {CHILLED: 10.5})
    assert plant(rig)[0] == 10.5
    approved = rig.run(1500, {CHILLED: 10.5}, dt_s=20)
    assert plant(rig)[0] == 13.5
    assert approved.setting_needs.least[CHILLED] == -np.inf


def test_after_a_chiller_starts_the_water_may_fall_but_waits_to_rise():
    rig = Rig(site=PLANT_SITE)
    rig.set("zones.a.dew_point", 5)
    rig.set("zones.b.dew_point", 5)
    rig.set("plant.chillers_running[1]", 0)
    rig.step()
    rig.set("plant.chillers_running[1]", 1)
    rig.step({CHILLED: 9})
    approved = rig.run(880, WARM, dt_s=20)
    assert plant(rig)[:2] == [9, 30] and approved.setting_verdict[CHILLED] == Verdict.LEAST_RUN
    rig.run(40, WARM, dt_s=20)
    assert plant(rig)[0] == 9.5


@pytest.mark.parametrize(
    "key", ["plant.supply_water", "plant.wet_bulb", "plant.pressure", "units.b1.valve"]
)
def test_a_lost_point_hands_the_plant_back_and_leaves_the_rest_under_control(key):
    rig = warmed()
    rig.lose(key)
    assert not rig.run(10, WARM).release.any()
    approved = rig.run(10, WARM | {A1: 19})
    assert plant(rig) == SAFE and rig.actuators.value[A1] == 19
    assert not approved.heartbeat[-1] and approved.heartbeat[0]
    assert rig.news("plant_unread") == [("plant", f"handed back: {key} is not trusted")]
    rig.restore()
    rig.run(60, WARM)
    assert plant(rig) != SAFE and rig.news("plant_unread_ended")


@pytest.mark.parametrize(
    "spoil", [lambda rig: rig.lose("plant.wet_bulb"), lambda rig: rig.set("plant.return_water", 4)]
)
def test_with_a_wrong_point_from_the_start_nothing_is_ever_written(spoil):
    rig = Rig(site=PLANT_SITE)
    spoil(rig)
    rig.set("zones.a.leak", 1)
    rig.run(120, WARM)
    assert not rig.actuators.writes_last_day[CHILLED:].any() and rig.news("plant_unread")


def test_its_own_enable_hands_back_the_plant_alone():
    rig = warmed()
    rig.set("plant.enable", 0)
    assert rig.step(WARM).release.tolist() == [False] * 6 + [True] * 3
    rig.set("plant.enable", 1)
    assert not rig.step(WARM).release.any()
    assert [subject for subject, _ in rig.news("handed_back") + rig.news("resumed")] == [
        "plant"
    ] * 2


def test_a_trip_in_any_zone_that_it_serves_sends_it_to_its_safe_values():
    rig = warmed()
    rig.set("zones.b.fire", 1)
    rig.run(6, WARM)
    assert plant(rig) == SAFE


def test_a_rising_dew_point_too_waits_for_a_chillers_least_run():
    rig = Rig(site=PLANT_SITE)
    rig.set("plant.chillers_running[1]", 0)
    rig.step({CHILLED: 10.5})
    rig.set("plant.chillers_running[1]", 1)
    rig.set("zones.b.dew_point", 11.2)
    rig.run(800, {CHILLED: 10.5}, dt_s=20)
    assert plant(rig)[0] == 10.5

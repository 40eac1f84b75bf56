"""A rule is skipped where it has nothing to act on. That must never change what is approved."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from coldaisle.config.wiring import Role
from coldaisle.journal.codec import differences, flatten
from coldaisle.models.commands import Orders
from coldaisle.models.snapshot import Holder
from coldaisle.safety import budget
from coldaisle.safety.interlock import Interlock
from coldaisle.safety.screen import Screen
from tests.safety.rig import SITE, Rig
from tests.safety.router import ROUTED, RouterRig
from tests.safety.test_interlock_property import spoil
from tests.safety.test_loops import LIQUID
from tests.safety.test_steering_property import proposals

SITES = {
    "air": ({}, SITE),
    "on return air": ({"units.a1.controls": "return", "units.b1.controls": "return"}, SITE),
    "liquid": ({}, LIQUID),
    "routed": ({}, ROUTED),
}


def anywhere(rng, actuators):
    """Off the grid of steps, and a little outside the bounds too."""
    return np.array([rng.uniform(a.low - 2 * a.step, a.high + 2 * a.step) for a in actuators])


def stir(rng, rig):
    layout, count = rig.layout, len(rig.layout.actuators)
    rig.actuators.value[:] = anywhere(rng, layout.actuators)
    rig.actuators.holder[:] = rng.choice(list(Holder), count, p=[0.2, 0.68, 0.04, 0.04, 0.04])
    rig.actuators.writes_last_day[:] = 1e6 * (rng.random(count) < 0.05)
    for role in Role.HEARTBEAT_ARMED, Role.ENABLE, Role.RUNNING:
        sensors, _ = layout.sensors_with(role)
        rig.sensors.value[sensors] = rng.random(len(sensors)) < 0.85
    for role, low, high in (Role.DEW_POINT, 16, 20), (Role.SUPPLY, 19, 23), (Role.FLOW, 90, 100):
        sensors, _ = layout.sensors_with(role)
        rig.sensors.value[sensors] = rng.uniform(low, high, len(sensors))


def skip_nothing(patch):
    """In `budget`, `some` is a rule and no shortcut."""
    for name, module in sys.modules.items():
        if name.startswith("coldaisle.safety.") and module is not budget:
            patch.setattr(module, "some", lambda _: True, raising=False)
            patch.setattr(module, "every", lambda _: False, raising=False)


@pytest.mark.parametrize(("changes", "site"), SITES.values(), ids=SITES)
def test_the_full_rules_give_the_same_answer(changes, site):
    rig, rng = (RouterRig if site is ROUTED else Rig)(changes, site), np.random.default_rng(0)
    layout, orders, steering = rig.layout, Orders(("*",)), proposals(rng)
    screen, interlock, count = Screen(layout), Interlock(layout), len(layout.actuators)
    for step in range(80):
        if step > 10:
            stir(rng, rig)
        snapshot = spoil(rng, rig.snapshot(rng.choice([2.0, 2.0, 40.0])), 0.003)
        wanted = np.where(rng.random(count) < 0.1, anywhere(rng, layout.actuators), np.nan)
        cap_w, mhz = rng.uniform(150, 800, (2, layout.gpu_count)) * [[1], [3]]
        proposal = replace(next(steering), setting=wanted, cap_w=cap_w, clock_mhz=mhz)
        screened = rig.screen.apply(snapshot)
        approved = rig.interlock.review(screened, proposal, orders)
        with pytest.MonkeyPatch.context() as patch:
            skip_nothing(patch)
            seen = screen.apply(snapshot)
            thorough = seen, interlock.review(seen, proposal, orders), interlock.state
        quick = screened, approved, rig.interlock.state
        for one, other in zip(thorough, quick, strict=True):
            assert not list(differences(flatten(one), flatten(other)))
        rig.carry_out(approved)
        if site is ROUTED:
            rig.land(approved.steering, True)

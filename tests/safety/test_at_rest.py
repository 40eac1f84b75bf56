"""The rules are skipped for an actuator at rest. That must never change what is approved."""

import numpy as np
import pytest
from numpy.testing import assert_equal

from coldaisle.config.wiring import Role
from coldaisle.journal.codec import flatten
from coldaisle.models.commands import Orders, Proposal
from coldaisle.models.snapshot import Holder
from coldaisle.safety.cooling import _Lever
from coldaisle.safety.interlock import Interlock
from tests.safety.rig import SITE, Rig
from tests.safety.test_interlock_property import spoil
from tests.safety.test_loops import LIQUID

SITES = {
    "air": ({}, SITE),
    "on return air": ({"units.a1.controls": "return", "units.b1.controls": "return"}, SITE),
    "liquid": ({}, LIQUID),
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


@pytest.mark.parametrize(("changes", "site"), SITES.values(), ids=SITES)
def test_the_full_rules_give_the_same_answer(changes, site, monkeypatch):
    rig, rng = Rig(changes, site), np.random.default_rng(0)
    thorough, actuators = Interlock(rig.layout), rig.layout.actuators
    is_at_rest, rests, orders = _Lever.is_at_rest, [], Orders(("*",))

    def counted(*arguments):
        rests.append(is_at_rest(*arguments))
        return rests[-1]

    for _ in range(150):
        stir(rng, rig)
        screened = rig.screen.apply(spoil(rng, rig.snapshot(rng.choice([2.0, 40.0])), 0.005))
        wanted = np.where(rng.random(len(actuators)) < 0.1, anywhere(rng, actuators), np.nan)
        proposal = Proposal(wanted, (), None, None, None, rng.random() < 0.05)
        monkeypatch.setattr(_Lever, "is_at_rest", counted)
        approved = rig.interlock.review(screened, proposal, orders)
        monkeypatch.setattr(_Lever, "is_at_rest", lambda *_: False)
        assert_equal(flatten(approved), flatten(thorough.review(screened, proposal, orders)))
        assert rig.interlock.state.cooling.retreats == thorough.state.cooling.retreats
    assert 50 < sum(rests) < len(rests) - 50

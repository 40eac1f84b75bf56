"""The check that a cooling unit answers its setpoint.

A test starts when a setpoint that we hold reads back changed and leaves the air well behind. The
air must then close in, or move that way, within the unit's `response_s`. Only read-backs start a
test, so shadow mode never runs one.
"""

import math
from dataclasses import dataclass

from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.snapshot import Holder
from coldaisle.safety.points import Points, Wiring

_BAND_K = 2.0
"""Air this close has followed: units have a proportional band, and sensors an offset."""
_SATURATED_K = 3.0
"""Air that was already this far behind the old setpoint says nothing about the new one."""
_PROGRESS_K = 1.0


@dataclass(frozen=True)
class Test:
    setpoint_c: float = math.nan
    """As last read back."""
    direction: float = 0.0
    """1 while the air should warm, -1 while it should cool, 0 with no test running."""
    start_c: float = math.nan
    due_s: float = math.nan


class Response:
    def __init__(self, layout: Layout, wiring: Wiring, actuator: int) -> None:
        index = layout.actuators[actuator].unit
        self.name = layout.units[index]
        self.actuator = actuator
        unit = layout.site.units[self.name]
        self._supply = wiring.one(Role.SUPPLY, index)
        self._return = wiring.one(Role.RETURN, index)
        self._air = self._supply if unit.controls == "supply" else self._return
        self._running = wiring.one(Role.RUNNING, index)
        self._response_s = unit.response_s
        self._medium = "coolant" if unit.medium == "liquid" else "air"

    def check(self, test: Test, points: Points) -> tuple[Test, str]:
        """The test after this step and, if the unit has just failed it, how."""
        setpoint_c, air_c = points.setting[self.actuator], points.sensor[self._air]
        if math.isnan(setpoint_c) or (setpoint_c == test.setpoint_c and not test.direction):
            return test, ""
        idle = Test(setpoint_c), ""
        if points.holder[self.actuator] != Holder.OURS or points.sensor[self._running] == 0:
            return idle
        if not test.direction:
            direction = math.copysign(1.0, setpoint_c - test.setpoint_c)
            followed = direction * (test.setpoint_c - air_c) <= _SATURATED_K
            if followed and direction * (setpoint_c - air_c) > _BAND_K:
                return Test(setpoint_c, direction, air_c, points.time_s + self._response_s), ""
            return idle
        if self._answered(test, setpoint_c, air_c, points):
            return idle
        if points.time_s < test.due_s or math.isnan(air_c):
            return Test(setpoint_c, test.direction, test.start_c, test.due_s), ""
        return Test(setpoint_c), (
            f"{self._response_s:.0f} s after its setpoint moved, the {self._medium} is at "
            f"{air_c:.1f} °C (from {test.start_c:.1f}) against a setpoint of {setpoint_c:.1f}"
        )

    def _answered(self, test: Test, setpoint_c: float, air_c: float, points: Points) -> bool:
        # A unit that has stopped cooling has done all that it can to warm the air.
        resting = points.sensor[self._return] - points.sensor[self._supply] < _BAND_K
        return (
            test.direction * (setpoint_c - air_c) <= _BAND_K
            or test.direction * (air_c - test.start_c) >= _PROGRESS_K
            or (test.direction > 0 and resting)
        )

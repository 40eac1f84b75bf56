"""Building points as plain floats. Zones and units are few, so their rules read one at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass

from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.snapshot import Snapshot

ABSENT = -1
"""The index of a point that the site does not have. It reads NaN."""


class Wiring:
    def __init__(self, layout: Layout) -> None:
        self._indices: dict[tuple[Role, int], list[int]] = defaultdict(list)
        for i, sensor in enumerate(layout.sensors):
            self._indices[sensor.role, sensor.owner].append(i)
        self._units: dict[int, list[int]] = defaultdict(list)
        for unit, zone in enumerate(layout.unit_zone.tolist()):
            self._units[zone].append(unit)

    def all(self, role: Role, owner: int) -> list[int]:
        return self._indices[role, owner]

    def one(self, role: Role, owner: int) -> int:
        return next(iter(self.all(role, owner)), ABSENT)

    def inlets(self, zone: int) -> list[tuple[int, int]]:
        """What shows the air that servers breathe: inlet sensors or, with none, supply air.

        Each comes with the `running` point of its unit, since a unit at rest supplies nothing.
        """
        own = [(sensor, ABSENT) for sensor in self.all(Role.INLET, zone)]
        return own or self.of_units(Role.SUPPLY, zone)

    def of_units(self, role: Role, zone: int) -> list[tuple[int, int]]:
        units = self._units[zone]
        return [(s, self.one(Role.RUNNING, unit)) for unit in units for s in self.all(role, unit)]


@dataclass(frozen=True)
class Points:
    time_s: float
    sensor: list[float]
    age_s: list[float]
    setting: list[float]
    holder: list[int]
    writes_last_day: list[float]


def points_of(screened: Snapshot) -> Points:
    sensors, actuators = screened.sensors, screened.actuators
    return Points(
        screened.time_s,
        [*sensors.value.tolist(), math.nan],
        [*sensors.age_s.tolist(), math.inf],
        actuators.value.tolist(),
        actuators.holder.tolist(),
        actuators.writes_last_day.tolist(),
    )

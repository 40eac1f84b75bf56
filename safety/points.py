"""Where the rules find each building point, and what the points read at one step."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints, group_any, group_max, group_min, group_sum
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.snapshot import ActuatorReadings, Snapshot

ABSENT = -1
"""The index of a point that the site does not have. It reads NaN."""

Wired = list[tuple[int, int]]
"""Sensors, each with where to find whether its unit runs, since a unit at rest supplies nothing."""
FLOW_FRESH_S = 15.0
"""An older reading does not vouch for the flow."""


class Wiring:
    def __init__(self, layout: Layout) -> None:
        self._indices: dict[tuple[Role, int], list[int]] = defaultdict(list)
        for i, sensor in enumerate(layout.sensors):
            self._indices[sensor.role, sensor.owner].append(i)
        self._sensors = len(layout.sensors)
        self._running = self.each(Role.RUNNING, range(len(layout.units)))
        self._units: dict[int, list[int]] = defaultdict(list)
        for unit, zone in enumerate(layout.unit_zone.tolist()):
            self._units[zone].append(unit)

    def each(self, role: Role, owners: Iterable[int]) -> Ints:
        """Each owner's one sensor in this role."""
        return np.array([self._one(role, owner) for owner in owners], np.int64)

    def every(self, role: Role) -> Ints:
        """Those of the building or the plant."""
        return np.array(self._indices[role, 0], np.int64)

    def points(self, screened: Snapshot, out: Bools) -> "Points":
        """A unit that is `out` for maintenance counts as at rest, unless it reads as running."""
        value = np.append(screened.sensors.value, math.nan)
        age_s = np.append(screened.sensors.age_s, math.inf)
        resting = out & (value[self._running] != 1)
        running = np.where(resting, 0.0, value[self._running])
        running_age_s = np.where(resting, 0.0, age_s[self._running])
        value = np.concatenate((value[:-1], running, value[-1:]))
        age_s = np.concatenate((age_s[:-1], running_age_s, age_s[-1:]))
        return Points(screened.time_s, value, age_s, screened.actuators)

    def of_zone(self, role: Role, zone: int) -> Wired:
        return [(sensor, ABSENT) for sensor in self._indices[role, zone]]

    def of_units(self, role: Role, zone: int) -> Wired:
        return [
            (sensor, self._sensors + unit)
            for unit in self._units[zone]
            for sensor in self._indices[role, unit]
        ]

    def inlets(self, zone: int) -> Wired:
        """What shows the air that servers breathe: inlet sensors or, with none, supply air."""
        return self.of_zone(Role.INLET, zone) or self.of_units(Role.SUPPLY, zone)

    def air(self, zone: int) -> Wired:
        """What shows that a zone is being watched: its inlets or, with none, return air."""
        return self.inlets(zone) or self.of_units(Role.RETURN, zone)

    def alarms(self, zone: int) -> Wired:
        return self.of_zone(Role.LEAK, zone) + self.of_zone(Role.FIRE, zone)

    def _one(self, role: Role, owner: int) -> int:
        return next(iter(self._indices[role, owner]), ABSENT)


class ZoneSensors:
    """Some sensors of every zone. Its methods take a value for each sensor, and answer by zone."""

    def __init__(self, by_zone: list[Wired]) -> None:
        rows = [(*pair, zone) for zone, wired in enumerate(by_zone) for pair in wired]
        self.sensor, self.running, self.zone = np.array(rows, np.int64).reshape(-1, 3).T.copy()
        self._count = len(by_zone)
        self.present = np.array([bool(wired) for wired in by_zone], bool)
        """For each zone: it has at least one."""

    def any(self, flags: Bools) -> Bools:
        return group_any(flags, self.zone, self._count)

    def highest(self, values: Floats) -> Floats:
        return group_max(values, self.zone, self._count)

    def lowest(self, values: Floats) -> Floats:
        return group_min(values, self.zone, self._count)

    def total(self, values: Floats) -> Floats:
        return group_sum(values, self.zone, self._count)


@dataclass(frozen=True)
class Points:
    time_s: float
    sensor: Floats
    """Then whether each unit runs, and one more at the end, for `ABSENT`."""
    age_s: Floats
    actuators: ActuatorReadings


@dataclass(frozen=True)
class Flow:
    """For each zone. An air zone is never short."""

    short_l_min: Floats
    """How far it is under its trip. NaN where an unread meter could decide whether it is."""
    age_s: Floats


class FlowMeters:
    """Each coolant loop's flow, from the meters of its CDUs."""

    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        zones = list(layout.site.zones.values())
        trips = [zone.flow_trip_l_min if zone.medium == "liquid" else 0.0 for zone in zones]
        self._trip_l_min = np.array(trips, float)
        self._meters = ZoneSensors([wiring.of_units(Role.FLOW, z) for z in range(len(zones))])
        # A site file always gives a loop meters, but a log that is replayed may show none.
        self._unmetered_l_min = np.where(self._meters.present, 0.0, math.inf)

    def read(self, points: Points) -> Flow:
        """From fresh readings where those alone show enough, and otherwise from all."""
        fresh, whole = self._total(points, FLOW_FRESH_S), self._total(points, math.inf)
        enough = fresh.short_l_min <= 0
        return Flow(
            np.where(enough, fresh.short_l_min, whole.short_l_min),
            np.where(enough, fresh.age_s, whole.age_s),
        )

    def _total(self, points: Points, within_s: float) -> Flow:
        meters = self._meters
        l_min, age_s = points.sensor[meters.sensor], points.age_s[meters.sensor]
        read = ~np.isnan(l_min) & (age_s <= within_s)
        stopped_age_s = points.age_s[meters.running]
        stopped = (points.sensor[meters.running] == 0) & (stopped_age_s <= within_s)
        total_l_min = self._unmetered_l_min + meters.total(np.where(read, l_min, 0.0))
        short_l_min = self._trip_l_min - total_l_min
        short_l_min[(short_l_min > 0) & meters.any(~(read | stopped))] = math.nan
        age_s = np.where(read, age_s, np.where(stopped, stopped_age_s, 0.0))
        return Flow(short_l_min, np.fmax(meters.highest(age_s), 0.0))

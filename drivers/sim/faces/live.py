"""What the faces share: the hall, its latest readings, and a count of what was asked of it."""

import asyncio
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from coldaisle.base.arrays import missing
from coldaisle.config.points import Point
from coldaisle.drivers.sim.hall import Hall

LOOPBACK = "127.0.0.1"
_Kind = TypeVar("_Kind")


class LiveHall:
    def __init__(self, hall: Hall) -> None:
        self.hall, self.layout = hall, hall.layout
        self.shown = hall.read()
        self.cap_w = self.layout.gpu_max_w.copy()
        self.ceiling_mhz = missing(self.layout.gpu_count)
        self.writes = {"modbus": 0, "bacnet": 0, "gpu": 0}
        self.changed = asyncio.Event()
        self._beats: dict[int, float] = {}

    def tick(self) -> None:
        self.hall.force(cap_w=self.cap_w, clock_mhz=self.ceiling_mhz)
        self.hall.advance(1)
        self.shown = self.hall.read()

    def count_write(self, protocol: str) -> None:
        self.writes[protocol] = self.writes.get(protocol, 0) + 1
        self.changed.set()

    def write(self, index: int, value: float) -> None:
        """With no priorities, to write the value that was found is to let go."""
        hall = self.hall
        if value == hall.cooling.found[index]:
            hall.cooling.release(index, hall.time_s)
        else:
            hall.cooling.write(index, value, hall.time_s)

    def beat(self, unit: int, count: float) -> None:
        """A watchdog takes only a changing count as a sign of life."""
        if count != self._beats.get(unit, 0):
            self.hall.cooling.feed(unit, self.hall.time_s)
        self._beats[unit] = count

    def held_keys(self) -> list[str]:
        """Every setpoint, fan, cap and clock that is not as it was found."""
        layout, cooling = self.layout, self.hall.cooling
        keys = [layout.actuators[i].key for i in np.flatnonzero(cooling.value != cooling.found)]
        for lever, moved in (
            ("cap", self.cap_w != layout.gpu_max_w),
            ("clock", ~np.isnan(self.ceiling_mhz)),
        ):
            for slot in np.flatnonzero(moved):
                server = layout.servers[layout.gpu_server[slot]]
                keys.append(f"{server.name}/{slot - server.slots.start}.{lever}")
        return keys

    def sensors(self, kind: type[_Kind]) -> dict[int, _Kind]:
        return _of_kind(kind, (sensor.point for sensor in self.layout.sensors))

    def actuators(self, kind: type[_Kind]) -> dict[int, _Kind]:
        return _of_kind(kind, (actuator.point for actuator in self.layout.actuators))

    def heartbeats(self, kind: type[_Kind]) -> dict[int, _Kind]:
        units = self.layout.equipment.values()
        return _of_kind(kind, (unit.heartbeat.point if unit.heartbeat else None for unit in units))


def _of_kind(kind: type[_Kind], points: Iterator[Point | None]) -> dict[int, _Kind]:
    return {i: point for i, point in enumerate(points) if isinstance(point, kind)}

"""Trips: confirmed dangers, latched until an operator clears them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from coldaisle.config.envelope import envelope_of
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Event
from coldaisle.safety.points import ABSENT, Points, Wiring
from coldaisle.safety.response import Response, Test

# A trip latches once samples this far apart show its cause. One sample, however long a driver
# repeats it, never does.
_CONFIRM_INLET_S = 10.0
_CONFIRM_FLAG_S = 0.5


@dataclass(frozen=True)
class _Watch:
    trip: str
    zone: int
    sensor: int
    running: int
    above: float
    confirm_s: float
    cause: str


@dataclass(frozen=True)
class TripState:
    latched: tuple[str, ...]
    over_since_s: tuple[float, ...]
    """For each watched sensor, when it was first sampled over its limit, else NaN."""
    tests: tuple[Test, ...]


@dataclass(frozen=True)
class Tripped:
    """Zones, by what threatens them."""

    unconfirmed: frozenset[int]
    cooling: frozenset[int]
    """Cooling goes to its safe value."""
    gpus: frozenset[int]
    """Caps and clocks hold or fall until it is cleared."""
    air: frozenset[int]
    """They hold or fall until the air is back to normal."""


class Trips:
    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._watches = [w for z in range(len(layout.zones)) for w in _watches(layout, wiring, z)]
        setpoints = [i for i, a in enumerate(layout.actuators) if a.lever == "setpoint"]
        responses = (Response(layout, wiring, i) for i in setpoints)
        self._responses = {f"units.{r.name}.no_response": r for r in responses}
        self._air_zones = {f"zones.{name}.inlet": (z,) for z, name in enumerate(layout.zones)}
        watched = {watch.trip: (watch.zone,) for watch in self._watches}
        self._gpu_zones = {name: z for name, z in watched.items() if name not in self._air_zones}
        self._zones = watched | {
            name: layout.actuators[r.actuator].zones for name, r in self._responses.items()
        }

    def start(self) -> TripState:
        return TripState((), (math.nan,) * len(self._watches), (Test(),) * len(self._responses))

    def restore(self, state: TripState, names: Iterable[str]) -> TripState:
        known = self._zones.keys() & {*state.latched, *names}
        return replace(state, latched=tuple(sorted(known)))

    def update(
        self, state: TripState, points: Points, clear: tuple[str, ...], events: list[Event]
    ) -> tuple[TripState, Tripped]:
        confirmed: dict[str, str] = {}
        over_since_s, tests, unconfirmed = [], [], set()
        for watch, since_s in zip(self._watches, state.over_since_s, strict=True):
            value = points.sensor[watch.sensor]
            if value > watch.above and points.sensor[watch.running] != 0:
                sampled_s = points.time_s - points.age_s[watch.sensor]
                since_s = sampled_s if math.isnan(since_s) else since_s
                unconfirmed.add(watch.zone)
                if sampled_s - since_s >= watch.confirm_s:
                    confirmed[watch.trip] = watch.cause
            elif not math.isnan(value):
                since_s = math.nan
            over_since_s.append(since_s)
        for (name, response), before in zip(self._responses.items(), state.tests, strict=True):
            test, failure = response.check(before, points)
            tests.append(test)
            if failure:
                confirmed[name] = failure

        state = TripState(state.latched, tuple(over_since_s), tuple(tests))
        if clear:
            state = self._clear(state, points, clear, events)
        if new := sorted(confirmed.keys() - state.latched):
            events += (Event("error", "trip", name, confirmed[name]) for name in new)
            state = self.restore(state, new)
        return state, Tripped(
            frozenset(unconfirmed),
            frozenset(z for name in state.latched for z in self._zones[name]),
            frozenset(z for name in state.latched for z in self._gpu_zones.get(name, ())),
            frozenset(z for name in state.latched for z in self._air_zones.get(name, ())),
        )

    def _clear(
        self, state: TripState, points: Points, names: tuple[str, ...], events: list[Event]
    ) -> TripState:
        # A sensor that was last seen over its limit and has gone dark has not shown the all-clear.
        watched = list(zip(self._watches, state.over_since_s, strict=True))
        over = {watch.trip for watch, since_s in watched if not math.isnan(since_s)}
        seen = {watch.trip for watch, _ in watched if not math.isnan(points.sensor[watch.sensor])}
        latched = list(state.latched)
        for name in state.latched if "*" in names else dict.fromkeys(names):
            if name not in latched:
                events.append(Event("warning", "trip_not_cleared", name, "no such trip is latched"))
            elif name in self._responses or name in seen - over:
                latched.remove(name)
                events.append(Event("info", "trip_cleared", name, "cleared by an operator"))
            else:
                cause = "its cause is still present, or cannot be read"
                events.append(Event("warning", "trip_not_cleared", name, cause))
        return replace(state, latched=tuple(latched))


def _watches(layout: Layout, wiring: Wiring, zone: int) -> Iterable[_Watch]:
    name = layout.zones[zone]
    trip_c = envelope_of(layout.site.zones[name]).inlet_trip_c
    for sensor, running in wiring.inlets(zone):
        cause = f"{layout.sensors[sensor].key} is over the trip at {trip_c:g} °C"
        yield _Watch(f"zones.{name}.inlet", zone, sensor, running, trip_c, _CONFIRM_INLET_S, cause)
    for role in Role.LEAK, Role.FIRE:
        for sensor in wiring.all(role, zone):
            key = layout.sensors[sensor].key
            yield _Watch(key, zone, sensor, ABSENT, 0.0, _CONFIRM_FLAG_S, f"{key} reads yes")

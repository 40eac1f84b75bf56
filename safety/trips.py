"""Trips: confirmed dangers, latched until an operator clears them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from coldaisle.config.envelope import envelope_of
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Event
from coldaisle.safety.flow import Flow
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
    flow: frozenset[int]
    """They are cut until the coolant flows again."""


class Trips:
    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._watches = [w for z in range(len(layout.zones)) for w in _watches(layout, wiring, z)]
        self._flows: list[Flow] = []
        self._flow_zones: dict[str, int] = {}
        for z, (name, zone) in enumerate(layout.site.zones.items()):
            if zone.medium == "liquid":
                trip, sensor = f"zones.{name}.flow", len(layout.sensors) + len(self._flows)
                cause = f"the flow is under the trip at {zone.flow_trip_l_min:g} L/min"
                self._watches.append(_Watch(trip, z, sensor, ABSENT, 0.0, _CONFIRM_FLAG_S, cause))
                self._flows.append(Flow(zone, wiring, z))
                self._flow_zones[trip] = z
        setpoints = [i for i, a in enumerate(layout.actuators) if a.lever == "setpoint"]
        responses = (Response(layout, wiring, i) for i in setpoints)
        self._responses = {f"units.{r.name}.no_response": r for r in responses}
        self._air_zones = {_inlet_trip(layout, z): (z,) for z in range(len(layout.zones))}
        watched = {watch.trip: (watch.zone,) for watch in self._watches}
        easing = self._air_zones.keys() | self._flow_zones.keys()
        self._gpu_zones = {name: z for name, z in watched.items() if name not in easing}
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
        points = self._with_shortfalls(points) if self._flows else points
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
            frozenset(self._flow_zones[name] for name in self._flow_zones.keys() & state.latched),
        )

    def _with_shortfalls(self, points: Points) -> Points:
        """Adds how far each loop's flow is under its trip, to be watched like any sensor."""
        sensor, age_s = points.sensor.copy(), points.age_s.copy()
        for flow in self._flows:
            flow_l_min, flow_age_s = flow.read(points)
            sensor.insert(ABSENT, flow.trip_l_min - flow_l_min)
            age_s.insert(ABSENT, flow_age_s)
        return replace(points, sensor=sensor, age_s=age_s)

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


def _inlet_trip(layout: Layout, zone: int) -> str:
    return f"zones.{layout.zones[zone]}.{'supply' if layout.zone_is_liquid[zone] else 'inlet'}"


def _watches(layout: Layout, wiring: Wiring, zone: int) -> Iterable[_Watch]:
    trip = _inlet_trip(layout, zone)
    trip_c = envelope_of(layout.site.zones[layout.zones[zone]]).inlet_trip_c
    for sensor, running in wiring.inlets(zone):
        cause = f"{layout.sensors[sensor].key} is over the trip at {trip_c:g} °C"
        yield _Watch(trip, zone, sensor, running, trip_c, _CONFIRM_INLET_S, cause)
    for role in Role.LEAK, Role.FIRE:
        for sensor in wiring.all(role, zone):
            key = layout.sensors[sensor].key
            yield _Watch(key, zone, sensor, ABSENT, 0.0, _CONFIRM_FLAG_S, f"{key} reads yes")

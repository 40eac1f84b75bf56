"""How far each zone's air can be trusted, and so how much freedom its levers have."""

import math
from dataclasses import dataclass
from enum import IntEnum

from coldaisle.config.envelope import envelope_of
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Event
from coldaisle.safety.points import ABSENT, Points, Wiring
from coldaisle.safety.trips import Tripped

GRACE_S = 15.0
"""A lost reading holds everything at once, but cooling retreats only after this long. The way back
from a retreat takes many minutes, which one spike or a slow start should not cost."""
_HOLD_OFF_S = 30.0
_RECOVERY_S = 300.0
"""After an inlet trip, GPUs go free once every inlet has been under its aim for this long."""
_DEW_FALL_K_PER_S = 2.0 / 3600
"""The dew point is taken at its recent peak, so that noise cannot wear out a unit's flash."""


class Stance(IntEnum):
    FREE = 0
    HOLD = 1
    """Nothing moves away from safety."""
    FAIL_SAFE = 2
    TRIP = 3


@dataclass(frozen=True)
class ZoneState:
    all_seen_s: float = math.nan
    """When every air sensor was last trusted."""
    any_seen_s: float = math.nan
    alarms_seen_s: float = math.nan
    resume_s: float = -math.inf
    dew_point_c: float = math.nan
    fail_safe: bool = False
    permitted: bool = True
    """As last reported."""
    calm_s: float = math.nan
    """Since when every inlet has been trusted and under its aim, else NaN."""
    recovered: bool = False
    """Its inlet trip is latched, but no longer holds its GPUs."""
    started_s: float = math.nan
    flowing_s: float = math.nan
    """Since when a loop's flow has been seen over its trip, else NaN."""
    flow_eased: bool = False
    """Its flow trip is latched, but no longer cuts its GPUs."""
    too_cold: bool = False
    """A loop's supply reads under its dew point's margin."""


@dataclass(frozen=True)
class ZoneStatus:
    cooling: Stance
    gpus: Stance
    watched: bool
    """Every air sensor is trusted, so cooling may go beyond what is safe unattended."""
    permitted: bool
    dew_floor_c: float
    """The coldest supply air: -inf with no dew point sensor, NaN while it has never been read."""
    cut_under_k: float = -math.inf
    """A GPU with less thermal margin than this goes to its least power."""


class ZoneWatch:
    _INLET, _BLIND = "inlet", "no air temperature is trusted"
    _MEDIUM, _DEAF = "air", "a leak or fire input is unread"

    def __init__(self, layout: Layout, wiring: Wiring, index: int) -> None:
        zone = layout.site.zones[layout.zones[index]]
        self._index, self._key = index, f"zones.{layout.zones[index]}"
        inlets = wiring.inlets(index)
        self._air = inlets or wiring.of_units(Role.RETURN, index)
        self._max_c = envelope_of(zone).inlet_max_c if inlets else math.inf
        self._trip_c = envelope_of(zone).inlet_trip_c
        self._alarms = wiring.all(Role.LEAK, index) + wiring.all(Role.FIRE, index)
        self._enable = wiring.one(Role.ENABLE, index)
        self._dew_point = wiring.one(Role.DEW_POINT, index)
        self._dew_margin_k = zone.dew_point_margin_k

    def update(
        self, state: ZoneState, points: Points, dt_s: float, tripped: Tripped, events: list[Event]
    ) -> tuple[ZoneState, ZoneStatus]:
        now_s, sensor = points.time_s, points.sensor
        air = [sensor[i] for i, running in self._air if sensor[running] != 0]
        trusted = [c for c in air if not math.isnan(c)]
        blind = bool(self._air) and not trusted
        partial = blind or len(trusted) < len(air)
        deaf = self._is_deaf(points)
        all_seen_s = _seen(state.all_seen_s, partial, now_s)
        any_seen_s = _seen(state.any_seen_s, blind, now_s)
        alarms_seen_s = _seen(state.alarms_seen_s, deaf, now_s)

        fail_safe = now_s - min(any_seen_s, alarms_seen_s) > GRACE_S
        watched = bool(self._air) and now_s - all_seen_s <= GRACE_S
        hottest_c = max(trusted, default=-math.inf)
        too_warm, air_trip = hottest_c > self._max_c, self._index in tripped.air
        calm_s = math.nan if partial or too_warm else min(now_s, state.calm_s)
        recovered = state.recovered or now_s - calm_s >= _RECOVERY_S
        recovered = recovered and air_trip and hottest_c <= self._trip_c
        suspect = self._index in tripped.unconfirmed
        if self._index in tripped.cooling:
            cooling = Stance.TRIP
        elif fail_safe:
            cooling = Stance.FAIL_SAFE
        else:
            in_doubt = suspect or blind or deaf or (partial and watched)
            cooling = Stance.HOLD if in_doubt or too_warm or now_s < state.resume_s else Stance.FREE
        if self._index in tripped.gpus or (air_trip and not recovered):
            gpus = Stance.TRIP
        else:
            gpus = Stance.FAIL_SAFE if blind or suspect else Stance.FREE

        permitted = self._enable == ABSENT or sensor[self._enable] == 1
        # At start-up the enable point is unread for a moment, which is no news.
        unheard = points.age_s[self._enable] == math.inf
        dew_point_c, floor_c = self._dew(state, points, dt_s)
        after = ZoneState(
            all_seen_s,
            any_seen_s,
            alarms_seen_s,
            now_s + _HOLD_OFF_S if cooling > Stance.HOLD else state.resume_s,
            dew_point_c,
            fail_safe,
            state.permitted if unheard else permitted,
            calm_s,
            recovered,
            min(now_s, state.started_s),
        )
        self._report(state, after, blind, events)
        if air_trip and recovered != state.recovered:
            events.append(_recovery(f"{self._key}.{self._INLET}", self._MEDIUM, recovered))
        return after, ZoneStatus(cooling, gpus, watched, permitted, floor_c)

    def _is_deaf(self, points: Points) -> bool:
        return any(math.isnan(points.sensor[i]) for i in self._alarms)

    def _dew(self, state: ZoneState, points: Points, dt_s: float) -> tuple[float, float]:
        """The dew point to remember, and the floor that it sets."""
        peak_c = recent_peak(state.dew_point_c, points.sensor[self._dew_point], dt_s)
        return peak_c, -math.inf if self._dew_point == ABSENT else peak_c + self._dew_margin_k

    def _report(self, was: ZoneState, now: ZoneState, blind: bool, events: list[Event]) -> None:
        if now.fail_safe > was.fail_safe:
            cause = self._BLIND if blind else self._DEAF
            events.append(Event("error", "fail_safe", self._key, cause))
        elif now.fail_safe < was.fail_safe:
            events.append(Event("info", "fail_safe_ended", self._key, "its readings are back"))
        if now.permitted < was.permitted:
            cause = f"{self._key}.enable does not read yes"
            events.append(Event("warning", "handed_back", self._key, cause))
        elif now.permitted > was.permitted:
            events.append(Event("info", "resumed", self._key, f"{self._key}.enable reads yes"))


def _recovery(trip: str, medium: str, recovered: bool) -> Event:
    if recovered:
        message = f"the {medium} is back under its aim: GPUs go free"
        message += ", and cooling stays safe until cleared"
        return Event("info", "trip_eased", trip, message)
    return Event("error", "trip", trip, "over the trip again: its GPUs are held")


def _seen(seen_s: float, lost: bool, now_s: float) -> float:
    return seen_s if lost and not math.isnan(seen_s) else now_s


def recent_peak(peak_c: float, reading_c: float, dt_s: float) -> float:
    if math.isnan(reading_c):
        return peak_c
    decayed_c = peak_c - _DEW_FALL_K_PER_S * dt_s
    return decayed_c if decayed_c > reading_c else reading_c

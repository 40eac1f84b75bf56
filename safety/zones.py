"""How far each zone's air can be trusted, and so what it demands of its cooling and its GPUs.

Every array is over the zones. A coolant loop is a zone whose air is its supply.
"""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Codes, Floats, fill, missing
from coldaisle.config.envelope import envelope_of
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.commands import Event
from coldaisle.safety.alarms import changed
from coldaisle.safety.points import ABSENT, Flow, Points, Wiring, ZoneSensors
from coldaisle.safety.trips import Tripped, inlet_trip
from coldaisle.safety.verdict import Verdict

GRACE_S = 15.0
"""A lost reading holds everything at once, but cooling retreats only after this long. The way back
from a retreat takes many minutes, which one spike or a slow start should not cost."""
_HOLD_OFF_S = 30.0
_RECOVERY_S = 300.0
"""After an inlet trip, GPUs go free once every inlet has been under its aim for this long."""
_BLIND = {False: "no air temperature is trusted", True: "no supply temperature is trusted"}
_DEAF = {False: "a leak or fire input is unread", True: "a leak detector or flow meter is unread"}

News = list[tuple[int, Event]]
"""Events, each with its zone."""

_STERNNESS = np.zeros(256, np.uint8)
_STERNNESS[[Verdict.FAIL_SAFE, Verdict.HOLD, Verdict.NOT_PERMITTED, Verdict.TRIP]] = 1, 2, 3, 4
_OUTRANK_HAND_BACK = Verdict.NOT_PERMITTED, Verdict.TRIP
_DEW_FALL_K_PER_S = 2.0 / 3600
"""The dew point is taken at its recent peak, so that noise cannot wear out a unit's flash."""


@dataclass(frozen=True)
class ZoneState:
    all_seen_s: Floats
    """When every air sensor was last trusted."""
    any_seen_s: Floats
    alarms_seen_s: Floats
    resume_s: Floats
    dew_point_c: Floats
    fail_safe: Bools
    permitted: Bools
    """As last reported."""
    calm_s: Floats
    """Since when every inlet has been trusted and under its aim, else NaN."""
    recovered: Bools
    """Its inlet trip is latched, but no longer holds its GPUs."""
    started_s: float = math.nan


@dataclass(frozen=True)
class ZoneStatus:
    """What each zone demands. Of `held`, `fail_safe` and `tripped`, each includes the next."""

    held: Bools
    """Its cooling does not move away from safety."""
    fail_safe: Bools
    """Its cooling goes to the safe values."""
    tripped: Bools
    blind: Bools
    """None of its air is trusted."""
    unconfirmed: Bools
    """A sample shows the cause of a trip."""
    gpus_tripped: Bools
    watched: Bools
    """Every air sensor is trusted, so cooling may go beyond what is safe unattended."""
    permitted: Bools
    refused: Bools
    """Its `enable` reads no, which is more than being unread."""
    dew_floor_c: Floats
    """The coldest supply air: -inf with no dew point sensor, NaN while it has never been read."""


class DewPoints:
    """The coldest supply that each zone's dew point allows."""

    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        zones = list(layout.site.zones.values())
        self._sensor = wiring.each(Role.DEW_POINT, range(len(zones)))
        self._loops = np.flatnonzero(layout.zone_is_liquid)
        self._absent = self._sensor == ABSENT
        self._no_floor = self._absent & ~layout.zone_is_liquid
        self._above_k = np.array(
            [z.dew_point_lead_k if z.medium == "liquid" else z.dew_point_margin_k for z in zones]
        )
        loops = [zone for zone in zones if zone.medium == "liquid"]
        self._max_c = np.array([loop.dew_point_max_c for loop in loops], float)
        self._rise_k_per_h = np.array([loop.dew_point_rise_k_per_h for loop in loops], float)

    def update(
        self, peak_c: Floats, points: Points, dt_s: float, starting: bool
    ) -> tuple[Floats, Floats]:
        """The recent peak, and its floor: -inf for air with no sensor, NaN while never read."""
        reading_c, loops = points.sensor[self._sensor], self._loops
        reading_c[loops] = self._at_worst(peak_c[loops], points, dt_s)
        decayed_c = peak_c - _DEW_FALL_K_PER_S * dt_s
        peak_c = np.where(np.isnan(reading_c), peak_c, np.fmax(decayed_c, reading_c))
        floor_c = peak_c + self._above_k
        floor_c[self._no_floor] = -math.inf
        # The first poll is worth a short wait, since the stand-in may cost a write.
        stand_in_c = np.where(starting & ~self._absent[loops], math.nan, self._max_c)
        floor_c[loops] = fill(peak_c[loops], stand_in_c) + self._above_k[loops]
        return peak_c, floor_c

    def _at_worst(self, peak_c: Floats, points: Points, dt_s: float) -> Floats:
        """What a loop has not seen is taken to have gone as badly as the site file allows."""
        sensor = self._sensor[self._loops]
        unread = np.isnan(points.sensor[sensor])
        known_c = np.where(unread, peak_c, points.sensor[sensor])
        unseen_s = np.where(unread, dt_s, points.age_s[sensor])
        risen_c = known_c + self._rise_k_per_h * unseen_s / 3600
        worst_c: Floats = np.fmax(known_c, np.minimum(risen_c, self._max_c))
        return worst_c


class Zones:
    def __init__(self, layout: Layout, wiring: Wiring) -> None:
        self._layout, zones = layout, range(len(layout.zones))
        self._air = ZoneSensors([wiring.air(z) for z in zones])
        self._alarms = ZoneSensors([wiring.alarms(z) for z in zones])
        envelopes = [envelope_of(zone) for zone in layout.site.zones.values()]
        self._max_c = np.array(
            [envelopes[z].inlet_max_c if wiring.inlets(z) else math.inf for z in zones], float
        )
        self._trip_c = np.array([envelope.inlet_trip_c for envelope in envelopes], float)
        self._enable = wiring.each(Role.ENABLE, zones)
        self._needs_no_enable = self._enable == ABSENT
        self._dew_points = DewPoints(layout, wiring)

    def start(self) -> ZoneState:
        count = len(self._enable)
        unknown, never, no = missing(count), np.full(count, -math.inf), np.zeros(count, bool)
        return ZoneState(unknown, unknown, unknown, never, unknown, no, ~no, unknown, no)

    def update(
        self,
        state: ZoneState,
        points: Points,
        flow: Flow,
        tripped: Tripped,
        dt_s: float,
        news: News,
    ) -> tuple[ZoneState, ZoneStatus]:
        now_s, sensor, air = points.time_s, points.sensor, self._air
        air_c, resting = sensor[air.sensor], sensor[air.running] == 0
        hottest_c = air.highest(np.where(resting, math.nan, air_c))
        too_warm = hottest_c > self._max_c
        blind = air.present & np.isnan(hottest_c)
        partial = blind | air.any(np.isnan(air_c) & ~resting)
        deaf = self._alarms.any(np.isnan(sensor[self._alarms.sensor])) | np.isnan(flow.short_l_min)

        all_seen_s = _seen(state.all_seen_s, partial, now_s)
        any_seen_s = _seen(state.any_seen_s, blind, now_s)
        alarms_seen_s = _seen(state.alarms_seen_s, deaf, now_s)
        lost = now_s - np.minimum(any_seen_s, alarms_seen_s) > GRACE_S
        watched = air.present & (now_s - all_seen_s <= GRACE_S)

        calm_s = np.where(partial | too_warm, math.nan, np.fmin(state.calm_s, now_s))
        eased = state.recovered | (now_s - calm_s >= _RECOVERY_S)
        recovered = tripped.air & eased & ~(hottest_c > self._trip_c)
        gpus_tripped = tripped.gpus | (tripped.air & ~recovered)

        in_doubt = deaf | (partial & watched) | blind | tripped.unconfirmed
        fail_safe = lost | tripped.cooling
        permitted = self._needs_no_enable | (sensor[self._enable] == 1)
        # At start-up the enable point is unread for a moment, which is no news.
        unheard = points.age_s[self._enable] == math.inf
        started_s = min(now_s, state.started_s)
        starting = now_s - started_s < GRACE_S
        dew_point_c, floor_c = self._dew_points.update(state.dew_point_c, points, dt_s, starting)
        after = ZoneState(
            all_seen_s=all_seen_s,
            any_seen_s=any_seen_s,
            alarms_seen_s=alarms_seen_s,
            resume_s=np.where(fail_safe, now_s + _HOLD_OFF_S, state.resume_s),
            dew_point_c=dew_point_c,
            fail_safe=lost,
            permitted=np.where(unheard, state.permitted, permitted),
            calm_s=calm_s,
            recovered=recovered,
            started_s=started_s,
        )
        self._report(state, after, blind, tripped, news)
        return after, ZoneStatus(
            held=fail_safe | in_doubt | too_warm | (now_s < state.resume_s),
            fail_safe=fail_safe,
            tripped=tripped.cooling,
            blind=blind,
            unconfirmed=tripped.unconfirmed,
            gpus_tripped=gpus_tripped,
            watched=watched,
            permitted=permitted,
            refused=sensor[self._enable] == 0,
            dew_floor_c=floor_c,
        )

    def _report(
        self, was: ZoneState, now: ZoneState, blind: Bools, tripped: Tripped, news: News
    ) -> None:
        layout = self._layout
        for z in changed(was.fail_safe, now.fail_safe):
            cause = (_BLIND if blind[z] else _DEAF)[layout.zone_is_liquid[z]]
            news.append((z, _fail_safe_news(f"zones.{layout.zones[z]}", now.fail_safe[z], cause)))
        for z in changed(was.permitted, now.permitted):
            news.append((z, _enable_news(f"zones.{layout.zones[z]}", now.permitted[z])))
        for z in changed(was.recovered, now.recovered):
            if tripped.air[z]:
                medium = "coolant" if layout.zone_is_liquid[z] else "air"
                news.append((z, _recovery_news(inlet_trip(layout, z), medium, now.recovered[z])))


def _seen(seen_s: Floats, lost: Bools, now_s: float) -> Floats:
    """What was never seen counts as lost from the first step."""
    return np.where(lost, fill(seen_s, now_s), now_s)


def _fail_safe_news(key: str, fail_safe: bool, cause: str) -> Event:
    if fail_safe:
        return Event("error", "fail_safe", key, cause)
    return Event("info", "fail_safe_ended", key, "its readings are back")


def _enable_news(key: str, permitted: bool) -> Event:
    if permitted:
        return Event("info", "resumed", key, f"{key}.enable reads yes")
    return Event("warning", "handed_back", key, f"{key}.enable does not read yes")


def _recovery_news(trip: str, medium: str, recovered: bool) -> Event:
    if recovered:
        message = f"the {medium} is back under its aim: GPUs go free"
        message += ", and cooling stays safe until cleared"
        return Event("info", "trip_eased", trip, message)
    return Event("error", "trip", trip, "over the trip again: its GPUs are held")


def imposed_on_gpus(layout: Layout, zones: ZoneStatus, cut: Bools, hand_back: Bools) -> Codes:
    """A later line outranks an earlier one. `cut` are the GPUs that a coolant loop cuts."""
    demands = np.zeros(len(layout.zones) + 1, np.uint8)
    by_zone = demands[:-1]  # The last entry serves GPUs in no zone.
    by_zone[zones.blind] = Verdict.FAIL_SAFE
    by_zone[zones.unconfirmed] = Verdict.HOLD
    by_zone[~zones.permitted] = Verdict.NOT_PERMITTED
    by_zone[zones.gpus_tripped] = Verdict.TRIP
    # A GPU on a loop answers to the sterner of it and its air.
    own, air = demands[layout.gpu_zone], demands[layout.gpu_air_zone]
    imposed = np.where(_STERNNESS[air] > _STERNNESS[own], air, own)
    imposed[hand_back & ~np.isin(imposed, _OUTRANK_HAND_BACK)] = Verdict.HANDED_BACK
    imposed[cut] = Verdict.TRIP
    return imposed

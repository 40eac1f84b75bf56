"""What a coolant loop adds to a zone's rules.

Air gives minutes when its cooling fails; a cold plate with no flow gives seconds. So where an air
zone's trip holds GPU power, a leak or low flow cuts it.
"""

import math
from dataclasses import replace

import numpy as np

from coldaisle.config.arrays import Bools, Codes, Floats
from coldaisle.config.layout import Layout
from coldaisle.config.liquid import CoolantLoop
from coldaisle.models.commands import Event
from coldaisle.models.snapshot import GpuReadings
from coldaisle.safety.flow import FRESH_S, Flow
from coldaisle.safety.points import ABSENT, Points, Wiring
from coldaisle.safety.trips import Tripped
from coldaisle.safety.verdict import Verdict
from coldaisle.safety.zones import GRACE_S, Stance, ZoneState, ZoneStatus, ZoneWatch, recent_peak

_FLOW_BACK_S = 10.0
"""After a flow trip, GPUs go free once the flow has been back for this long."""
_UNSEEN_FLOW_MARGIN_K = 20.0
"""A CDU that loses power goes silent too. Without a flow reading, heat is the only witness."""
_COLD_SLACK_K = 0.5
"""A supply may stray this far into the margin unreported, so that noise makes no news."""
_STERNNESS = np.zeros(256, np.uint8)
_STERNNESS[[Verdict.FAIL_SAFE, Verdict.NOT_PERMITTED, Verdict.TRIP]] = 1, 2, 3


def watch_of(layout: Layout, wiring: Wiring, index: int) -> ZoneWatch:
    zone = layout.site.zones[layout.zones[index]]
    if zone.medium == "liquid":
        return _LoopWatch(layout, wiring, index, zone)
    return ZoneWatch(layout, wiring, index)


class _LoopWatch(ZoneWatch):
    _INLET, _BLIND = "supply", "no supply temperature is trusted"
    _MEDIUM, _DEAF = "coolant", "a leak detector or flow meter is unread"

    def __init__(self, layout: Layout, wiring: Wiring, index: int, loop: CoolantLoop) -> None:
        super().__init__(layout, wiring, index)
        self._loop, self._flow = loop, Flow(loop, wiring, index)

    def update(
        self, state: ZoneState, points: Points, dt_s: float, tripped: Tripped, events: list[Event]
    ) -> tuple[ZoneState, ZoneStatus]:
        after, status = super().update(state, points, dt_s, tripped, events)
        now_s, (flow_l_min, age_s) = points.time_s, self._flow.read(points)
        seen = age_s <= FRESH_S and not math.isnan(flow_l_min)
        low = flow_l_min < self._flow.trip_l_min
        flowing_s = min(now_s, state.flowing_s) if seen and not low else math.nan
        latched = self._index in tripped.flow
        eased = latched and not low and (state.flow_eased or now_s - flowing_s >= _FLOW_BACK_S)
        if latched and eased != state.flow_eased:
            events.append(_flow_news(f"{self._key}.flow", eased))
        if self._index in tripped.gpus or (latched and not eased):
            status = replace(status, gpus=Stance.TRIP, cut_under_k=math.inf)
        elif not seen:
            status = replace(status, cut_under_k=_UNSEEN_FLOW_MARGIN_K)
        too_cold = self._is_too_cold(state.too_cold, points, status.dew_floor_c)
        if too_cold != state.too_cold:
            events.append(_cold_news(self._key, too_cold))
        return replace(after, flowing_s=flowing_s, flow_eased=eased, too_cold=too_cold), status

    def _is_too_cold(self, was: bool, points: Points, floor_c: float) -> bool:
        """As measured, since a setpoint over the floor proves nothing of a stuck valve."""
        read_c = (points.sensor[i] for i, running in self._air if points.sensor[running] != 0)
        coldest_c = min((c for c in read_c if not math.isnan(c)), default=math.nan)
        dry_c = floor_c - self._loop.dew_point_lead_k + self._loop.dew_point_margin_k
        return not coldest_c >= dry_c if was else coldest_c < dry_c - _COLD_SLACK_K

    def _is_deaf(self, points: Points) -> bool:
        return super()._is_deaf(points) or math.isnan(self._flow.read(points)[0])

    def _dew(self, state: ZoneState, points: Points, dt_s: float) -> tuple[float, float]:
        """Whatever has not been seen is taken to have gone as badly as the site file allows."""
        loop = self._loop
        reading_c, age_s = points.sensor[self._dew_point], points.age_s[self._dew_point]
        if math.isnan(reading_c):
            reading_c, age_s = state.dew_point_c, dt_s
        if math.isnan(reading_c):
            # The first poll is worth a short wait, since the stand-in may cost a write.
            started_s = min(points.time_s, state.started_s)
            if self._dew_point != ABSENT and points.time_s - started_s < GRACE_S:
                return math.nan, math.nan
            return math.nan, loop.dew_point_max_c + loop.dew_point_lead_k
        risen_c = reading_c + loop.dew_point_rise_k_per_h * age_s / 3600
        worst_c = max(reading_c, min(risen_c, loop.dew_point_max_c))
        peak_c = recent_peak(state.dew_point_c, worst_c, dt_s)
        return peak_c, peak_c + loop.dew_point_lead_k


def _flow_news(key: str, eased: bool) -> Event:
    if eased:
        message = "the flow is back: GPUs go free, and the loop stays safe until cleared"
        return Event("info", "trip_eased", key, message)
    return Event("error", "trip", key, "under the trip again: its GPUs are cut")


def _cold_news(key: str, too_cold: bool) -> Event:
    if too_cold:
        message = "the supply is within dew_point_margin_k of the dew point: pipes may sweat"
        return Event("error", "coolant_too_cold", key, message)
    return Event("info", "coolant_too_cold_ended", key, "the supply clears the dew point again")


class ColdPlates:
    """The demands of loops on their GPUs."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._any = bool(layout.zone_is_liquid.any())

    def imposed(self, demands: Codes) -> Codes:
        """From each zone's demand: a GPU on a loop answers to the sterner of it and its air."""
        own = demands[self._layout.gpu_zone]
        if not self._any:
            return own
        air = demands[self._layout.gpu_air_zone]
        return np.where(_STERNNESS[air] > _STERNNESS[own], air, own)

    def cut(self, zones: list[ZoneStatus], gpus: GpuReadings) -> Bools | None:
        """The GPUs that must go to their least power. None while no loop asks for it."""
        if not self._any or all(zone.cut_under_k == -math.inf for zone in zones):
            return None
        layout = self._layout
        under_k: Floats = np.array([*(zone.cut_under_k for zone in zones), -math.inf])
        under_k = under_k[layout.gpu_zone]
        margin_k = np.fmin(gpus.margin_k, layout.gpu_throttle_c - gpus.temp_c)
        cut: Bools = (under_k == math.inf) | (margin_k < under_k)
        return cut

"""The warning that an operator gets before a GPU throttles: one for each episode of heat."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.config.layout import Layout
from coldaisle.models.commands import Event
from coldaisle.models.throttle import ThermalEstimate

_CHECK_EVERY_S = 4.0
_AHEAD_S = np.array([[60.0]])
# A heavier load leaves a burst less room, so bursts are sized by the way left to the power limit.
# Both were set on two seeds of the simulated hall. The second is a multiple of `burst_w`.
_BURST_SHARE, _LARGEST_BURST = 0.62, 12.0
_LEAST_BURST_K = 1.0
"""Temperatures come in whole degrees."""
_CLEAR_K, _CLEAR_S = 2.0, 300.0


@dataclass(frozen=True)
class Warnings:
    checked_s: float | None
    left_s: Floats
    """How much longer each GPU must be clear before its warning ends; 0 if it has none."""

    @property
    def standing(self) -> Bools:
        return self.left_s > 0.0


class ThrottleWatch:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def step(
        self, old: Warnings, time_s: float, estimate: ThermalEstimate
    ) -> tuple[Warnings, tuple[Event, ...]]:
        """Gives `old` itself between checks."""
        dt = _CHECK_EVERY_S if old.checked_s is None else time_s - old.checked_s
        if dt < _CHECK_EVERY_S and not estimate.throttling.any():
            return old, ()
        spare_k, was = _spare_k(estimate), old.standing
        hot = estimate.throttling | (spare_k <= np.where(was, _CLEAR_K, 0.0))
        new = Warnings(time_s, np.where(hot, _CLEAR_S, np.maximum(old.left_s - max(dt, 0), 0.0)))
        now = new.standing
        return new, self._events(was, now, estimate.throttling) if (was != now).any() else ()

    def _events(self, was: Bools, now: Bools, throttling: Bools) -> tuple[Event, ...]:
        """One when a server's first GPU is warned of, and one when its last is clear."""
        layout, events = self._layout, []
        before, after = (layout.sum_by_server(flags.astype(float)) > 0 for flags in (was, now))
        for index in np.flatnonzero(before != after):
            name, slots = layout.servers[index].name, layout.servers[index].slots
            if after[index]:
                gpus = ", ".join(map(str, np.flatnonzero(now[slots])))
                state = (
                    "throttling" if throttling[slots].any() else "about to throttle at this load"
                )
                events.append(Event("warning", "throttle_warning", name, f"GPU {gpus}: {state}"))
            else:
                events.append(Event("info", "throttle_warning_ended", name, "headroom is back"))
        return tuple(events)


def _spare_k(estimate: ThermalEstimate) -> Floats:
    """The headroom that a common burst of power would leave, a minute from now."""
    rise_k, _ = estimate.course.ahead(_AHEAD_S)
    burst_w = _BURST_SHARE * (estimate.ceiling_w - estimate.power_w)
    burst_w = np.minimum(burst_w, _LARGEST_BURST * estimate.burst_w)
    burst_k = np.maximum(burst_w * (estimate.fast_k_per_w + estimate.limit_k_per_w), _LEAST_BURST_K)
    spare_k: Floats = estimate.base_headroom_k - rise_k[0] - burst_k
    return spare_k

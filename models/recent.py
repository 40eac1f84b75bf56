"""What each GPU's power and inlet air have lately been doing, which forecasts carry forward."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats, missing
from coldaisle.models import thermal

_QUICK_S, _MEAN_S, _BURST_S = 4.0, 120.0, 600.0
_INLET_S, _TREND_S = 10.0, 180.0


@dataclass(frozen=True)
class RecentPower:
    quick_w: Floats
    mean_w: Floats
    """Steady through bursts, yet it follows a real step within seconds."""
    steady_s: Floats
    """How far back the mean reaches: to about the last step."""
    burst_w: Floats
    """The mean excess of a sample over the means, counting those below as 0."""
    watched_s: Floats

    @classmethod
    def start(cls, power_w: Floats, max_w: Floats) -> "RecentPower":
        zero = np.zeros(len(max_w))
        return cls(power_w, power_w, zero, 0.005 * max_w, zero)

    def after(self, dt: Floats, power_w: Floats, max_w: Floats) -> "RecentPower":
        band_w = 8 * self.burst_w + 0.01 * max_w
        quick = thermal.settled(dt, _QUICK_S)
        quick_w = self.quick_w + quick * (power_w - self.quick_w)
        calm_w = thermal.lagged(self.mean_w, power_w, dt, self.steady_s + 2)
        mean_w = np.minimum(np.maximum(calm_w, quick_w - band_w), quick_w + band_w)
        steady_s = np.minimum(self.steady_s + dt / 2, _MEAN_S)
        steady_s = np.where(mean_w == calm_w, steady_s, self.steady_s * (1 - quick) ** 6)
        # Bounded, and taken over the quick mean too, so that a step does not pass for bursts.
        excess_w = np.maximum(power_w - np.maximum(self.quick_w, self.mean_w), 0)
        watched_s = np.minimum(self.watched_s + dt, _BURST_S)
        burst_w = thermal.lagged(self.burst_w, np.minimum(excess_w, 2 * band_w), dt, watched_s + 60)
        return RecentPower(quick_w, mean_w, steady_s, burst_w, watched_s)


@dataclass(frozen=True)
class InletTrend:
    time_s: float | None
    smooth_c: Floats
    k_per_s: Floats

    @classmethod
    def blank(cls, count: int) -> "InletTrend":
        return cls(None, missing(count), np.zeros(count))

    def after(self, time_s: float, inlet_c: Floats) -> tuple["InletTrend", Floats]:
        """Also the rise since the last step: 0 across a gap, when the filter finds it unaided."""
        dt = 1.0 if self.time_s is None else max(time_s - self.time_s, 1e-3)
        rise_k = thermal.settled(dt, _INLET_S) * (inlet_c - self.smooth_c)
        unknown = np.isnan(rise_k)
        rise_k[unknown] = 0
        smooth_c = np.where(unknown, inlet_c, self.smooth_c + rise_k)
        k_per_s = thermal.lagged(self.k_per_s, rise_k / dt, dt, _TREND_S)
        return InletTrend(time_s, smooth_c, k_per_s), rise_k

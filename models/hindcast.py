"""The estimator's forecast, set beside what then happened."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats, fill, missing
from coldaisle.models import thermal
from coldaisle.models.heat_filter import AIR, FAST_B, FAST_R, SINK, SINK_B, SINK_R, SOAK_R
from coldaisle.models.throttle import ThermalEstimate

_OLDEST_HORIZONS = 4
_SLACK_S = 1e-6


@dataclass(frozen=True)
class _Origin:
    time_s: float
    mean: Floats
    sink_tau_s: Floats
    soak_lead_w: Floats
    """The estimator's soak, less the hindcast's running one. It fades whatever the power does."""


class Hindcast:
    """Keeps one horizon of estimates. Its cost a step does not grow with the log."""

    def __init__(self, gpu_count: int, horizon_s: float = 30.0) -> None:
        self._horizon_s = horizon_s
        self._origins: deque[_Origin] = deque()
        self._power_w, self._soak_w = missing(gpu_count), np.zeros(gpu_count)
        # A row for each origin, up to `_end`: its time, and the power and bend that led up to it.
        self._times_s, self._felt_w, self._end = np.zeros(2), np.zeros((2, 2, gpu_count)), 0

    def update(self, time_s: float, power_w: Floats, estimate: ThermalEstimate) -> Floats:
        """Each core's temperature now, from what was known a horizon ago and the power since.

        NaN for the first horizon, and after a long gap. Of `estimate`, this step's result uses
        nothing but the site's constants.
        """
        course, origins = estimate.course, self._origins
        before_w = self._power_w
        power_w = self._power_w = fill(power_w, before_w)
        dt = time_s - origins[-1].time_s if origins else 0.0
        felt_w = thermal.felt_w(before_w, power_w, dt, course.soak_tau_s / 6)
        self._keep(time_s, felt_w, thermal.bend_w(felt_w, course.max_w))
        self._soak_w = thermal.lagged(self._soak_w, fill(felt_w, 0.0), dt, course.soak_tau_s)
        lead_w = course.soak_w - self._soak_w
        origins.append(_Origin(time_s, course.mean, course.sink_tau_s, lead_w))

        due_s = time_s - self._horizon_s + _SLACK_S
        while len(origins) > 1 and origins[1].time_s <= due_s:
            origins.popleft()
        origin, x = origins[0], origins[0].mean
        if not time_s - _OLDEST_HORIZONS * self._horizon_s <= origin.time_s <= due_s:
            return missing(len(power_w))

        lead_w = origin.soak_lead_w * np.exp((origin.time_s - time_s) / course.soak_tau_s)
        core_c: Floats = self._sink_c(origin) + x[SOAK_R] * (self._soak_w + lead_w)
        core_c += thermal.rise_k(power_w, course.max_w, x[FAST_R], x[FAST_B])
        return core_c

    def _keep(self, time_s: float, felt_w: Floats, bend_w: Floats) -> None:
        if self._end == len(self._times_s):
            kept = len(self._origins)
            self._times_s, self._felt_w = (
                np.concatenate((rows[-kept:], np.zeros_like(rows[-kept:])))
                for rows in (self._times_s, self._felt_w)
            )
            self._end = kept
        self._times_s[self._end] = time_s
        self._felt_w[self._end] = felt_w, bend_w
        self._end += 1

    def _sink_c(self, origin: _Origin) -> Floats:
        first, x = self._end - len(self._origins), origin.mean
        times_s = self._times_s[first : self._end]
        left = np.exp(np.multiply.outer(times_s - times_s[-1], 1.0 / origin.sink_tau_s))
        felt_w = np.einsum("kn,kin->in", left[1:] - left[:-1], self._felt_w[first + 1 : self._end])
        sink_c: Floats = x[AIR] + left[0] * (x[SINK] - x[AIR])
        sink_c += x[SINK_R] * felt_w[0] + x[SINK_B] * felt_w[1]
        return sink_c

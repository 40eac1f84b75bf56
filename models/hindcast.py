"""The estimator's forecast, set beside what then happened."""

from collections import deque

import numpy as np

from coldaisle.config.arrays import Floats, missing
from coldaisle.models import thermal
from coldaisle.models.course import Course
from coldaisle.models.heat_filter import AIR, FAST_B, FAST_R, SINK, SINK_B, SINK_R, SOAK_R
from coldaisle.models.throttle import ThermalEstimate

_OLDEST_HORIZONS = 4
_SLACK_S = 1e-6


class Hindcast:
    """Keeps one horizon of estimates. Its cost a step does not grow with the log."""

    def __init__(self, gpu_count: int, horizon_s: float = 30.0) -> None:
        self._horizon_s = horizon_s
        self._origins: deque[tuple[float, Floats, Floats, Floats]] = deque()
        self._felt: deque[tuple[Floats, Floats]] = deque()
        self._power_w = missing(gpu_count)

    def update(self, time_s: float, power_w: Floats, estimate: ThermalEstimate) -> Floats:
        """Each core's temperature now, from what was known a horizon ago and the power since.

        NaN for the first horizon, and after a long gap. Of `estimate`, this step's result uses
        nothing but the site's constants.
        """
        course, origins = estimate.course, self._origins
        before_w = self._power_w
        power_w = self._power_w = np.where(np.isnan(power_w), before_w, power_w)
        if origins:
            dt = time_s - origins[-1][0]
            felt_w = thermal.felt_w(before_w, power_w, dt, course.soak_tau_s / 6)
            self._felt.append((felt_w, thermal.bend_w(felt_w, course.max_w)))
        origins.append((time_s, course.mean, course.sink_tau_s, course.soak_w))

        due_s = time_s - self._horizon_s + _SLACK_S
        while len(origins) > 1 and origins[1][0] <= due_s:
            origins.popleft()
            self._felt.popleft()
        if not time_s - _OLDEST_HORIZONS * self._horizon_s <= origins[0][0] <= due_s:
            return missing(len(power_w))
        return self._run(time_s, power_w, course)

    def _run(self, time_s: float, power_w: Floats, site: Course) -> Floats:
        _, x, sink_tau_s, soak_w = self._origins[0]
        ago_s = time_s - np.array([origin[0] for origin in self._origins])[:, None]
        felt_w, bend_w = np.array(self._felt).swapaxes(0, 1)

        def lag(start: Floats, targets: Floats, tau_s: Floats) -> Floats:
            left = np.exp(ago_s * (-1 / tau_s))
            end: Floats = left[0] * start + np.einsum("kn,kn->n", left[1:] - left[:-1], targets)
            return end

        sink_c = lag(x[SINK], x[AIR] + x[SINK_R] * felt_w + x[SINK_B] * bend_w, sink_tau_s)
        soak_k = x[SOAK_R] * lag(soak_w, felt_w, site.soak_tau_s)
        core_c: Floats = sink_c + soak_k + thermal.rise_k(power_w, site.max_w, x[FAST_R], x[FAST_B])
        return core_c

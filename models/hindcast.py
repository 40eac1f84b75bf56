"""The estimator's forecast, checked against what then happened."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats, missing
from coldaisle.models import thermal
from coldaisle.models.throttle import ThermalEstimate


@dataclass(frozen=True)
class HindcastState:
    made_s: Floats
    forecasts: Floats


class Hindcast:
    def __init__(self, gpu_count: int, horizon_s: float = 30.0) -> None:
        self._horizon_s = horizon_s
        self.state = HindcastState(np.empty(0), np.empty((5, 0, gpu_count)))

    def update(self, time_s: float, power_w: Floats, estimate: ThermalEstimate) -> Floats:
        """Each core's temperature now, from temperatures a horizon ago and the power since."""
        made, (sink, air, fast, slow, tau) = self.state.made_s, self.state.forecasts
        power = np.where(np.isnan(power_w), estimate.power_w, power_w)
        result, first = missing(len(power)), 0
        if len(made):
            share = thermal.settled(time_s - made[-1], tau)
            sink = thermal.sink_after_c(sink, air, power, slow, share)
            due = int(np.searchsorted(made, time_s - self._horizon_s + 1e-6)) - 1
            if due >= 0:
                result, first = thermal.core_c(sink[due], power, fast[due]), due
        e = estimate
        newest = np.array([e.sink_c, e.air_c, e.fast_k_per_w, e.slow_k_per_w, e.tau_s])
        kept = np.array([sink, air, fast, slow, tau])[:, first:]
        self.state = HindcastState(
            np.append(made[first:], time_s), np.concatenate((kept, newest[:, None]), axis=1)
        )
        return result

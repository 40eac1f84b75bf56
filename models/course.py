"""Where each core's temperature goes from now under a constant power, and how sure that is."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats
from coldaisle.models import thermal
from coldaisle.models.heat_filter import (
    AIR,
    AIR_DRIFT_K2_PER_S,
    FAST_B,
    FAST_R,
    LOG_TAU,
    READ,
    SINK,
    SINK_B,
    SINK_R,
    SIZE,
    SOAK_R,
)

_TREND_FADES_S = 300.0


@dataclass(frozen=True)
class Course:
    """The filter's belief, brought up to now.

    The response to a change of power is a straight line: through the model's curve at `base_w`
    and at full power. A parabola learned over a narrow range is not safe to follow further.
    """

    mean: Floats
    covariance: Floats
    sink_tau_s: Floats
    soak_tau_s: Floats
    soak_w: Floats
    last_w: Floats
    base_w: Floats
    """The recent mean power."""
    max_w: Floats
    air_k_per_s: Floats
    sink_c: Floats
    """The core at `base_w`, less `fast_k_per_w · base_w`."""
    sink_gap_k: Floats
    """What the sink has still to rise at `base_w`, and likewise the soak."""
    soak_gap_k: Floats
    fast_k_per_w: Floats
    sink_k_per_w: Floats
    slow_k_per_w: Floats
    """The sink's and the soak's together."""

    @classmethod
    def of(
        cls,
        mean: Floats,
        covariance: Floats,
        taus_s: tuple[Floats, Floats],
        powers_w: tuple[Floats, Floats, Floats, Floats],
        air_k_per_s: Floats,
    ) -> "Course":
        x, (soak_w, _, base_w, max_w) = mean, powers_w
        load, bend = np.minimum(base_w / max_w, 1.0), thermal.bend_w(base_w, max_w)
        fast = np.maximum(x[FAST_R] - load * x[FAST_B], 0.5 * x[FAST_R])
        sink = np.maximum(x[SINK_R] - load * x[SINK_B], 0.5 * x[SINK_R])
        core_c = x[SINK] + x[SOAK_R] * soak_w + x[FAST_R] * base_w + x[FAST_B] * bend
        return cls(
            mean,
            covariance,
            *taus_s,
            *powers_w,
            air_k_per_s,
            sink_c=core_c - fast * base_w,
            sink_gap_k=x[AIR] + x[SINK_R] * base_w + x[SINK_B] * bend - x[SINK],
            soak_gap_k=x[SOAK_R] * (base_w - soak_w),
            fast_k_per_w=fast,
            sink_k_per_w=sink,
            slow_k_per_w=np.maximum(sink + x[SOAK_R], sink / 2),
        )

    def ahead(self, after_s: Floats) -> tuple[Floats, Floats]:
        """For a column of times: the sink's rise at `base_w` (K), and the core's K per extra W."""
        sink = thermal.settled(after_s, self.sink_tau_s)
        soak = thermal.settled(after_s, self.soak_tau_s)
        air_k = self.air_k_per_s * (_TREND_FADES_S * thermal.settled(after_s, _TREND_FADES_S))
        rise_k = sink * self.sink_gap_k + soak * self.soak_gap_k + air_k
        slow = sink * self.sink_k_per_w + soak * (self.slow_k_per_w - self.sink_k_per_w)
        return rise_k, self.fast_k_per_w + slow

    def variance_now_k2(self, power_w: Floats) -> Floats:
        bend = thermal.bend_w(power_w, self.max_w)
        row = np.array([np.ones_like(bend), power_w, bend, self.soak_w])
        return _spread(row, self.covariance[READ, READ])

    def variance_ahead_k2(self, after_s: float, power_w: Floats) -> Floats:
        """`power_w` has a row for each power that is asked about, and so has the result."""
        x, log_keep = self.mean, -after_s / self.sink_tau_s
        row = np.empty((SIZE, *power_w.shape))
        keep = row[SINK] = np.exp(log_keep)
        share = row[AIR] = 1.0 - keep
        bend = row[FAST_B] = thermal.bend_w(power_w, self.max_w)
        row[FAST_R], row[SINK_R], row[SINK_B] = power_w, share * power_w, share * bend
        row[SOAK_R] = thermal.lagged(self.soak_w, power_w, after_s, self.soak_tau_s)
        gap_k = x[SINK_R] * power_w + x[SINK_B] * bend + (x[AIR] - x[SINK])
        row[LOG_TAU] = gap_k * (keep * log_keep)
        return _spread(row, self.covariance) + AIR_DRIFT_K2_PER_S * after_s


def _spread(row: Floats, covariance: Floats) -> Floats:
    cross = np.einsum("i...n,ijn->j...n", row, covariance)
    variance: Floats = np.maximum(np.einsum("j...,j...->...", cross, row), 0.0)
    return variance

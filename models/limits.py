"""The core temperature at which each GPU throttles, for its core, its memory or its own margin.

Memory, and whatever lies behind a reported margin, run above the core by a gap that depends on
the power and drifts with the kind of work. Each gap is tracked as a line in the power.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.config.layout import Layout
from coldaisle.models.line_fit import Lines
from coldaisle.models.snapshot import GpuReadings

MEMORY, MARGIN = 0, 1

_NOISE_K2 = 0.5
_DRIFT_K2_PER_S = 0.005
_SLOPE_SD_K = 4.0
"""At full power."""
_SLOPE_DRIFT_PER_S = 1e-6
_BIGGEST_STEP_K = 3.0


@dataclass(frozen=True)
class Gaps:
    lines: Lines
    """Rows MEMORY and MARGIN."""
    reported: Bools


class Limits:
    def __init__(self, layout: Layout) -> None:
        self._core_c = layout.gpu_throttle_c
        self._limits_c = np.array([layout.gpu_memory_limit_c, self._core_c])
        self._slope_variance = (_SLOPE_SD_K / layout.gpu_max_w) ** 2
        self._reach_w = 0.3 * layout.gpu_max_w
        zero = np.zeros_like(self._limits_c)
        self.prior = Gaps(
            Lines(zero, zero, zero + 1e4, zero, zero + self._slope_variance), zero > 0
        )

    def step(self, old: Gaps, fresh: Bools, dt: Floats, gpus: GpuReadings, power_w: Floats) -> Gaps:
        gap_k = np.array([gpus.memory_c, self._core_c - gpus.margin_k]) - gpus.temp_c
        seen = fresh & ~np.isnan(gap_k)
        if not seen.any():
            return old
        span_s = np.minimum(dt, 600) * seen
        room = np.maximum(self._slope_variance - old.lines.slope_variance, 0)
        lines = old.lines.loosened(_DRIFT_K2_PER_S * span_s, _SLOPE_DRIFT_PER_S * span_s * room)
        power_w = np.where(seen, power_w, 0)
        error_k = np.where(seen, gap_k - lines.at(power_w), 0)
        most_k = np.where(old.reported, _BIGGEST_STEP_K, np.inf)
        error_k = np.minimum(np.maximum(error_k, -most_k), most_k)
        return Gaps(lines.corrected(power_w, error_k, seen / _NOISE_K2), old.reported | seen)

    def of(self, gaps: Gaps) -> "CoreLimit":
        return CoreLimit(gaps, self._limits_c, self._reach_w)


@dataclass(frozen=True)
class CoreLimit:
    """The limits as the gaps now stand."""

    gaps: Gaps
    limits_c: Floats
    reach_w: Floats

    def above_core_k(self, power_w: Floats) -> Floats:
        return np.where(self.gaps.reported, self.gaps.lines.at(power_w), np.nan)

    def at_c(self, power_w: Floats) -> Floats:
        least_c: Floats = self.limits_c[MARGIN]
        if self.gaps.reported.any():
            each_c = self.limits_c - self.above_core_k(power_w)
            least_c = np.fmin(np.fmin(each_c[MEMORY], each_c[MARGIN]), least_c)
        return least_c

    def memory_first(self, power_w: Floats) -> Bools:
        memory_c = self.limits_c[MEMORY] - self.above_core_k(power_w)[MEMORY]
        first: Bools = memory_c < self.limits_c[MARGIN]
        return first

    def k_per_w(self, power_w: Floats, limit_c: Floats) -> Floats:
        """How fast the limit falls from `limit_c` as the power rises, whichever comes to bind."""
        return (limit_c - self.at_c(power_w + self.reach_w)) / self.reach_w

"""What the estimator knows at one instant: how far each GPU is from throttling, in K, s and W."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.config.compiled import Matrices, inlined, kernel
from coldaisle.models import thermal
from coldaisle.models.commands import Event
from coldaisle.models.course import Courses, ahead, trend_s, variance_k2
from coldaisle.models.heat_filter import AIR_DRIFT_K2_PER_S, FAST_B, FAST_R, SINK, SINK_B, SOAK_R
from coldaisle.models.limits import MEMORY, CoreLimit

LOOKAHEAD_S = 1800.0
"""A time to throttle beyond this is reported as infinite."""

_CAUTION_SD = 1.645
"""From the median to the 5% or the 95% quantile."""
_TIMES_S = np.array([0, 3, 8, 16, 28, 45, 75, 130, 220, 400, 800, LOOKAHEAD_S])
_SETTLED_S = 300.0
_UNFORESEEN_K2 = 0.25
"""What a real GPU's 30 s forecast misses, however well it is learned."""
# These five were set on one seed of the simulated hall. Sizes are multiples of `burst_w`.
_BURSTS_PER_S, _BURST_SIZE = 0.6, 2.1
_LOAD_WANDER, _LOAD_WANDER_S = 0.35, 120.0
_AIR_WANDER_K2_PER_S = 0.0003
# The largest of n bursts is ln(n / Λ) mean bursts high, where 1 − exp(−Λ) is the quantile.
_HAZARDS = -np.log(1 - np.array([0.05, 0.5, 0.95]))[:, None]
_LARGEST = _BURST_SIZE * np.log(np.maximum(_BURSTS_PER_S * _TIMES_S / _HAZARDS, 1))
_TRENDS_S, _WANDERED = trend_s(_TIMES_S), thermal.settled(_TIMES_S, _LOAD_WANDER_S)


@dataclass(frozen=True)
class ThermalEstimate:
    """Arrays over GPUs, as of now. NaN for a GPU that has never been read.

    Near `power_w`, core = sink + fast · P at once, and it settles at air + (fast + slow) · P.
    Properties are worked out only when they are read.
    """

    throttling: Bools
    warning: Bools
    """Throttling is about to begin, or its episode is not yet over. What an operator is told."""
    model_poor: Bools
    """Recent readings disagree with the model, all on one side or by several K."""
    degrading: Bools
    """This GPU's cooling path, or its whole server's, has become worse than it was."""
    events: tuple[Event, ...]

    course: Courses = field(repr=False, compare=False)
    covariance: Floats
    limit: CoreLimit
    base_headroom_k: Floats
    """The headroom if the GPU drew exactly `power_w` now."""
    limit_k_per_w: Floats
    """What a watt takes from the headroom besides heating the core: memory may heat faster."""
    doubt_k2: Floats
    """Variance that the filter does not know of: old readings, and a run of errors."""
    noise_k2: Floats
    burst_w: Floats
    """The mean excess of a power sample over `power_w`, counting those below as 0."""
    ceiling_w: Floats

    @cached_property
    def power_w(self) -> Floats:
        """The recent mean."""
        return self._field("base_w")

    @cached_property
    def fast_k_per_w(self) -> Floats:
        return self._field("fast_k_per_w")

    @cached_property
    def slow_k_per_w(self) -> Floats:
        return self._field("slow_k_per_w")

    @cached_property
    def sink_c(self) -> Floats:
        return self._field("sink_c")

    @cached_property
    def core_c(self) -> Floats:
        course, x = self.course, self.course["mean"].T
        core_c: Floats = x[SINK] + x[SOAK_R] * course["soak_w"]
        core_c += thermal.rise_k(course["last_w"], course["max_w"], x[FAST_R], x[FAST_B])
        return core_c

    @cached_property
    def memory_c(self) -> Floats:
        """NaN where the GPU reports none."""
        memory_c: Floats = self.core_c + self.limit.above_core_k(self.course["last_w"])[MEMORY]
        return memory_c

    @cached_property
    def air_c(self) -> Floats:
        settled_c: Floats = self.sink_c + self.course["sink_gap_k"] + self.course["soak_gap_k"]
        return settled_c - self.slow_k_per_w * self.power_w

    @cached_property
    def tau_s(self) -> Floats:
        """One time constant for the whole slow path."""
        course = self.course
        sink_share = np.minimum(course["sink_k_per_w"] / self.slow_k_per_w, 1)
        ratio = course["sink_tau_s"] / course["soak_tau_s"]
        tau_s: Floats = course["soak_tau_s"] * ratio**sink_share
        return tau_s

    @cached_property
    def memory_first(self) -> Bools:
        """The memory, not the core, is what would throttle."""
        return self.limit.memory_first(self.power_w)

    @cached_property
    def headroom_k(self) -> Floats:
        """The least of the core's, the memory's and the margin that the GPU reports."""
        return self.limit.at_c(self.course["last_w"]) - self.core_c

    @cached_property
    def headroom_sd_k(self) -> Floats:
        return np.sqrt(
            _variance_now_k2(self.course, self.covariance) + self.doubt_k2 + self.noise_k2
        )

    @property
    def time_to_throttle_s(self) -> Floats:
        """The median, if the load stays as it has been. 0 while throttling."""
        return self._quantiles_s[1]

    @property
    def time_to_throttle_low_s(self) -> Floats:
        """The cautious quantile: one time in twenty, it throttles sooner."""
        return self._quantiles_s[0]

    @property
    def time_to_throttle_high_s(self) -> Floats:
        """One time in twenty, it throttles later."""
        return self._quantiles_s[2]

    def power_limit_w(self, horizon_s: float, margin_k: float | Floats) -> Floats:
        """The highest constant power from now that keeps this headroom through the horizon.

        It allows for the uncertainty, is never negative, and may exceed the card's maximum.
        """
        room_k = self.base_headroom_k - margin_k
        unmodelled_k2 = self.doubt_k2 + self.noise_k2 + _UNFORESEEN_K2
        return _power_limit_w(
            self.course, self.covariance, horizon_s, room_k, self.limit_k_per_w, unmodelled_k2
        )

    def steady_headroom_k(self, power_w: float | Floats) -> Floats:
        """Where the headroom settles at this power. Each K of warmer air takes 1 K from it."""
        return self._steady(power_w)[0]

    def steady_k_per_w(self, power_w: float | Floats) -> Floats:
        """How much steady headroom a watt takes, between the recent power and this. Positive."""
        return self._steady(power_w)[1]

    def _steady(self, power_w: float | Floats) -> tuple[Floats, Floats]:
        each_w = np.zeros(len(self.course)) + power_w
        return _steady(self.course, self.base_headroom_k, self.limit_k_per_w, each_w)

    @cached_property
    def _quantiles_s(self) -> tuple[Floats, ...]:
        heat = self.course, self.covariance, self.tau_s, self.base_headroom_k, self.limit_k_per_w
        times_s = _times_to_throttle_s(*heat, self.doubt_k2, self.burst_w, self.ceiling_w)
        return tuple(np.where(self.throttling, 0.0, times_s))

    def _field(self, name: str) -> Floats:
        """A copy, so that whoever keeps it does not keep the whole course."""
        return self.course[name].copy()


@kernel
def _steady(
    course: Courses, headroom_k: Floats, limit_k_per_w: Floats, power_w: Floats
) -> tuple[Floats, Floats]:
    steady_k, k_per_w = np.empty(len(course)), np.empty(len(course))
    for n in range(len(course)):
        gpu = course[n]
        to_full = gpu.fast_k_per_w + gpu.slow_k_per_w + limit_k_per_w[n]
        bend = (gpu.mean[FAST_B] + gpu.mean[SINK_B]) * max(1 - power_w[n] / gpu.max_w, 0.0)
        k_per_w[n] = max(to_full + bend, to_full / 2)
        settled_k = headroom_k[n] - gpu.sink_gap_k - gpu.soak_gap_k
        steady_k[n] = settled_k - k_per_w[n] * (power_w[n] - gpu.base_w)
    return steady_k, k_per_w


@kernel
def _variance_now_k2(course: Courses, covariance: Matrices) -> Floats:
    result = np.empty(len(course))
    for n in range(len(course)):
        result[n] = variance_k2(course[n], covariance, n, 0.0, course[n].base_w)
    return result


@inlined
def _extra_w(
    moments: tuple[tuple[float, float], ...],
    room_k: float,
    limit_k_per_w: float,
    doubt_k_per_w: float,
) -> float:
    """The most watts over the recent power that leave room at each (rise, K per W)."""
    extra_w = math.inf
    for rise_k, core_k_per_w in moments:
        left_k = room_k - rise_k
        k_per_w = core_k_per_w + limit_k_per_w + (doubt_k_per_w if left_k > 0 else 0.0)
        extra_w = min(left_k / k_per_w, extra_w)
    return extra_w


@kernel
def _power_limit_w(
    course: Courses,
    covariance: Matrices,
    horizon_s: float,
    room_k: Floats,
    limit_k_per_w: Floats,
    unmodelled_k2: Floats,
) -> Floats:
    # With two time constants, the worst moment can lie between the first and the last.
    early_s = horizon_s / 3
    early_air_s, air_s = trend_s(early_s), trend_s(horizon_s)
    limit_w = np.empty(len(course))
    for n in range(len(course)):
        gpu, room, limit = course[n], room_k[n], limit_k_per_w[n]
        moments = (
            (0.0, gpu.fast_k_per_w),
            ahead(gpu, early_s, early_air_s),
            ahead(gpu, horizon_s, air_s),
        )
        # Doubt grows on the way from the recent power to the highest that might do. A line between
        # the two ends never understates it, and leaves room to creep up and learn.
        bold_w = min(_extra_w(moments, room, limit, 0.0), gpu.max_w - gpu.base_w)
        reach_w = max(bold_w, 1.0)
        here_k2 = variance_k2(gpu, covariance, n, horizon_s, gpu.base_w) + unmodelled_k2[n]
        there_k2 = variance_k2(gpu, covariance, n, horizon_s, gpu.base_w + reach_w)
        here_k = _CAUTION_SD * math.sqrt(here_k2)
        there_k = _CAUTION_SD * math.sqrt(there_k2 + unmodelled_k2[n])
        extra_w = _extra_w(moments, room - here_k, limit, max(there_k - here_k, 0.0) / reach_w)
        limit_w[n] = max(gpu.base_w + extra_w, 0.0)
    return limit_w


@kernel
def _times_to_throttle_s(
    course: Courses,
    covariance: Matrices,
    tau_s: Floats,
    headroom_k: Floats,
    limit_k_per_w: Floats,
    doubt_k2: Floats,
    burst_w: Floats,
    ceiling_w: Floats,
) -> Floats:
    """When the headroom, closing as the sink warms, is first crossed by a burst of power.

    A row for each quantile. A served load throttles on a burst, long before its mean would.
    Bursts are taken to have an exponential tail, cut off at the power limit.
    """
    times_s, was_k = np.empty((3, len(course))), np.empty(3)
    for n in range(len(course)):
        gpu = course[n]
        for q in range(3):
            times_s[q, n] = math.nan if math.isnan(headroom_k[n]) else math.inf
        now_k2 = variance_k2(gpu, covariance, n, 0.0, gpu.base_w)
        settled_k2 = variance_k2(gpu, covariance, n, _SETTLED_S, gpu.base_w)
        settled_k2 -= AIR_DRIFT_K2_PER_S * _SETTLED_S
        quick = gpu.fast_k_per_w + limit_k_per_w[n]
        top_k, burst_k = quick * max(ceiling_w[n] - gpu.base_w, 0.0), quick * burst_w[n]

        for t, after_s in enumerate(_TIMES_S):
            rise_k, core_k_per_w = ahead(gpu, after_s, _TRENDS_S[t])
            variance = thermal.lagged(now_k2, settled_k2, after_s, tau_s[n])
            variance += doubt_k2[n] + _AIR_WANDER_K2_PER_S * after_s
            variance += (_LOAD_WANDER * burst_w[n] * core_k_per_w) ** 2 * _WANDERED[t]
            usual_k = min(_LARGEST[1, t] * burst_k, top_k)
            for q in range(3):
                peak_k = min(_LARGEST[q, t] * burst_k, top_k)
                spread_k = math.sqrt((peak_k - usual_k) ** 2 + _CAUTION_SD**2 * variance)
                left_k = headroom_k[n] - rise_k - usual_k + (q - 1) * spread_k
                if left_k <= 0 and times_s[q, n] == math.inf:
                    back_s = (after_s - _TIMES_S[t - 1]) * left_k / (left_k - was_k[q])
                    times_s[q, n] = after_s - back_s if t else 0.0
                was_k[q] = left_k
    return times_s

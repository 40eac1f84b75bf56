"""What the estimator knows at one instant: how far each GPU is from throttling, in K, s and W."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.models import thermal
from coldaisle.models.commands import Event
from coldaisle.models.course import Course
from coldaisle.models.heat_filter import AIR_DRIFT_K2_PER_S, FAST_B, FAST_R, SINK, SINK_B, SOAK_R
from coldaisle.models.limits import MEMORY, CoreLimit

LOOKAHEAD_S = 1800.0
"""A time to throttle beyond this is reported as infinite."""

_CAUTION_SD = 1.645
"""From the median to the 5% or the 95% quantile."""
_TIMES_S = np.array([0, 3, 8, 16, 28, 45, 75, 130, 220, 400, 800, LOOKAHEAD_S])[:, None]
_SETTLED_S = 300.0
_UNFORESEEN_K2 = 0.25
"""What a real GPU's 30 s forecast misses, however well it is learned."""
_SIDES = np.array([1.0, 0.0, -1.0])[:, None, None]
# These five were set on one seed of the simulated hall. Sizes are multiples of `burst_w`.
_BURSTS_PER_S, _BURST_SIZE = 0.6, 2.1
_LOAD_WANDER, _LOAD_WANDER_S = 0.35, 120.0
_AIR_WANDER_K2_PER_S = 0.0003
# The largest of n bursts is ln(n / Λ) mean bursts high, where 1 − exp(−Λ) is the quantile.
_HAZARDS = -np.log(1 - np.array([0.05, 0.5, 0.95]))[:, None, None]
_LARGEST = _BURST_SIZE * np.log(np.maximum(_BURSTS_PER_S * _TIMES_S / _HAZARDS, 1))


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

    course: Course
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

    @property
    def power_w(self) -> Floats:
        """The recent mean."""
        return self.course.base_w

    @property
    def fast_k_per_w(self) -> Floats:
        return self.course.fast_k_per_w

    @property
    def slow_k_per_w(self) -> Floats:
        return self.course.slow_k_per_w

    @property
    def sink_c(self) -> Floats:
        return self.course.sink_c

    @cached_property
    def core_c(self) -> Floats:
        course, x = self.course, self.course.mean
        core_c: Floats = x[SINK] + x[SOAK_R] * course.soak_w
        core_c += thermal.rise_k(course.last_w, course.max_w, x[FAST_R], x[FAST_B])
        return core_c

    @cached_property
    def memory_c(self) -> Floats:
        """NaN where the GPU reports none."""
        memory_c: Floats = self.core_c + self.limit.above_core_k(self.course.last_w)[MEMORY]
        return memory_c

    @cached_property
    def air_c(self) -> Floats:
        settled_c = self.sink_c + self.course.sink_gap_k + self.course.soak_gap_k
        return settled_c - self.slow_k_per_w * self.power_w

    @cached_property
    def tau_s(self) -> Floats:
        """One time constant for the whole slow path."""
        course = self.course
        sink_share = np.minimum(course.sink_k_per_w / course.slow_k_per_w, 1)
        tau_s: Floats = course.soak_tau_s * (course.sink_tau_s / course.soak_tau_s) ** sink_share
        return tau_s

    @cached_property
    def memory_first(self) -> Bools:
        """The memory, not the core, is what would throttle."""
        return self.limit.memory_first(self.power_w)

    @cached_property
    def headroom_k(self) -> Floats:
        """The least of the core's, the memory's and the margin that the GPU reports."""
        return self.limit.at_c(self.course.last_w) - self.core_c

    @cached_property
    def headroom_sd_k(self) -> Floats:
        return np.sqrt(self._variance_now_k2 + self.doubt_k2 + self.noise_k2)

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
        # With two time constants, the worst moment can lie between the first and the last.
        times_s = np.array([[0.0], [horizon_s / 3], [horizon_s]])
        rise_k, core_k_per_w = self.course.ahead(times_s)
        room_k = self.base_headroom_k - margin_k - rise_k
        k_per_w = core_k_per_w + self.limit_k_per_w
        # Doubt grows on the way from the recent power to the highest that might do. A line between
        # the two ends never understates it, and leaves room to creep up and learn.
        bold_w = np.minimum(self.power_w + (room_k / k_per_w).min(axis=0), self.course.max_w)
        reach_w = np.maximum(bold_w - self.power_w, 1)
        unmodelled_k2 = self.doubt_k2 + self.noise_k2 + _UNFORESEEN_K2
        ends_w = np.array([self.power_w, self.power_w + reach_w])
        ends_k2 = self.course.variance_ahead_k2(horizon_s, ends_w) + unmodelled_k2
        here_k, there_k = _CAUTION_SD * np.sqrt(ends_k2)
        room_k -= here_k
        k_per_w += (room_k > 0) * (np.maximum(there_k - here_k, 0) / reach_w)
        extra_w = (room_k / k_per_w).min(axis=0)
        limit_w: Floats = np.maximum(self.power_w + extra_w, 0)
        return limit_w

    def steady_headroom_k(self, power_w: float | Floats) -> Floats:
        """Where the headroom settles at this power. Each K of warmer air takes 1 K from it."""
        settled_k = self.base_headroom_k - self.course.sink_gap_k - self.course.soak_gap_k
        return settled_k - self.steady_k_per_w(power_w) * (power_w - self.power_w)

    def steady_k_per_w(self, power_w: float | Floats) -> Floats:
        """How much steady headroom a watt takes, between the recent power and this. Positive."""
        course = self.course
        to_full = self.fast_k_per_w + self.slow_k_per_w + self.limit_k_per_w
        bend = (course.mean[FAST_B] + course.mean[SINK_B]) * np.maximum(
            1 - power_w / course.max_w, 0
        )
        slope: Floats = np.maximum(to_full + bend, to_full / 2)
        return slope

    @cached_property
    def _variance_now_k2(self) -> Floats:
        return self.course.variance_now_k2(self.power_w)

    @cached_property
    def _quantiles_s(self) -> tuple[Floats, ...]:
        """When the headroom, closing as the sink warms, is first crossed by a burst of power.

        A served load throttles on a burst, long before its mean would. Bursts are taken to
        have an exponential tail, cut off at the power limit.
        """
        course = self.course
        rise_k, core_k_per_w = course.ahead(_TIMES_S)
        room_k = self.base_headroom_k - rise_k
        times = np.where(np.isnan(room_k[0]), np.nan, np.full((3, 1), np.inf))

        settled_k2 = course.variance_ahead_k2(_SETTLED_S, self.power_w)
        settled_k2 -= AIR_DRIFT_K2_PER_S * _SETTLED_S
        variance = thermal.lagged(self._variance_now_k2, settled_k2, _TIMES_S, self.tau_s)
        variance += self.doubt_k2 + _AIR_WANDER_K2_PER_S * _TIMES_S
        wander_k = _LOAD_WANDER * self.burst_w * core_k_per_w
        variance += wander_k**2 * thermal.settled(_TIMES_S, _LOAD_WANDER_S)
        quick = self.fast_k_per_w + self.limit_k_per_w
        top_k = quick * np.maximum(self.ceiling_w - self.power_w, 0)
        burst_k = quick * self.burst_w

        reach_k = np.minimum(_LARGEST[0] * burst_k, top_k) + _CAUTION_SD * np.sqrt(variance)
        near = np.flatnonzero((room_k <= reach_k).any(axis=0))
        if len(near):
            peak_k = np.minimum(_LARGEST * burst_k[near], top_k[near])
            spread_k = np.sqrt((peak_k - peak_k[1]) ** 2 + _CAUTION_SD**2 * variance[:, near])
            times[:, near] = _first_zero_s(room_k[:, near] - peak_k[1] - _SIDES * spread_k)
        return tuple(np.where(self.throttling, 0.0, times))


def _first_zero_s(left_k: Floats) -> Floats:
    """For values at `_TIMES_S` along the middle axis."""
    crossed = left_k <= 0
    after = crossed.argmax(axis=1)
    before = np.maximum(after - 1, 0)
    high_k, low_k = (np.take_along_axis(left_k, i[:, None], 1)[:, 0] for i in (before, after))
    start_s, end_s = _TIMES_S[before, 0], _TIMES_S[after, 0]
    time_s = start_s + (end_s - start_s) * high_k / np.maximum(high_k - low_k, 1e-9)
    return np.where(crossed.any(axis=1), time_s, np.inf)

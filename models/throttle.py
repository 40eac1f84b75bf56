"""What the estimator knows at one instant, and how far each GPU is from throttling."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.models import thermal
from coldaisle.models.commands import Event

CAUTION_SD = 1.645
"""Standard deviations from the median to the 5% and the 95% quantile."""


@dataclass(frozen=True)
class ThermalEstimate:
    """Arrays over GPUs, as of now. NaN for a GPU that has never been read."""

    core_c: Floats
    memory_c: Floats
    """NaN where the GPU reports none."""
    sink_c: Floats
    air_c: Floats
    power_w: Floats
    """The recent mean, at which the times to throttle are worked out."""
    headroom_k: Floats
    """The least of the core's, the memory's and the margin that the GPU reports."""
    headroom_sd_k: Floats
    fast_k_per_w: Floats
    slow_k_per_w: Floats
    tau_s: Floats
    time_to_throttle_s: Floats
    """The median. Infinite if never, 0 while throttling."""
    time_to_throttle_low_s: Floats
    """The 5% quantile: the cautious one."""
    time_to_throttle_high_s: Floats
    """The 95% quantile."""
    memory_first: Bools
    """The memory, not the core, is what would throttle."""
    model_poor: Bools
    """Recent readings disagree with the model by more than its noise explains."""
    degrading: Bools
    events: tuple[Event, ...]
    sink_limit_c: Floats
    """A row for each limit (core, memory, margin): the sink at which it is reached at 0 W."""
    limit_k_per_w: Floats
    """In the same rows: how much of each limit a watt takes at once."""

    def power_limit_w(self, horizon_s: float, margin_k: float | Floats) -> Floats:
        """The highest constant power from now that keeps this headroom through the horizon.

        It allows for the uncertainty, is never negative, and may exceed the card's maximum.
        """
        room = self.sink_limit_c - (self.sink_c + margin_k + CAUTION_SD * self.headroom_sd_k)
        share = thermal.settled(horizon_s, self.tau_s)
        # The sink moves one way only, so the worst moment is the first or the last.
        first = room / self.limit_k_per_w
        last = (room - share * (self.air_c - self.sink_c)) / (
            self.limit_k_per_w + share * self.slow_k_per_w
        )
        limit: Floats = np.maximum(np.fmin.reduce(np.minimum(first, last)), 0)
        return limit

    def steady_headroom_k(self, power_w: float | Floats) -> Floats:
        """Where the headroom settles at this power. Each K of warmer air takes 1 K from it."""
        least: Floats = np.fmin.reduce(self._steady_headrooms_k(power_w))
        return least

    def steady_k_per_w(self, power_w: float | Floats) -> Floats:
        """How much steady headroom one more watt takes, at this power. Positive."""
        headrooms = self._steady_headrooms_k(power_w)
        binding = np.where(headrooms == np.fmin.reduce(headrooms), self.limit_k_per_w, np.nan)
        slope: Floats = np.fmax.reduce(binding) + self.slow_k_per_w
        return slope

    def _steady_headrooms_k(self, power_w: float | Floats) -> Floats:
        return self.sink_limit_c - self.air_c - (self.limit_k_per_w + self.slow_k_per_w) * power_w


def time_to_reach_s(now_k: Floats, steady_k: Floats, tau_s: Floats) -> Floats:
    """When a headroom that decays from `now_k` toward `steady_k` crosses zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = tau_s * np.log(1 - now_k / steady_k)
    return np.where(now_k <= 0, 0.0, np.where(steady_k >= 0, np.inf, crossing))

"""What a busy GPU draws, by clock. Clocks are shares of the top clock."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coldaisle.base.arrays import Floats, Ints
from coldaisle.base.compiled import inlined
from coldaisle.config.layout import Layout


@inlined
def draw_share(clock: Any, knee_clock: Any, knee_power: Any, boost_share: Any) -> Any:
    """The draw at `clock`, from the knee up, as a share of the draw at top clock.

    x = (f - f_knee) / (1 - f_knee)
    P / P_top = p_knee + (1 - p_knee) ((1 - boost) x + boost x⁸)
    """
    x = (clock - knee_clock) / (1 - knee_clock)
    rise = (1 - boost_share) * x + boost_share * x**8
    return knee_power + (1 - knee_power) * rise


@dataclass(frozen=True)
class PowerCurve:
    """Fields are NumPy arrays or CasADi symbols of one shape."""

    knee_clock: Any
    knee_power: Any
    boost_share: Any

    @classmethod
    def prior(cls, layout: Layout) -> Self:
        """For each GPU, as the site file gives it."""
        return cls(
            layout.per_gpu(lambda gpu: gpu.model.knee_clock),
            layout.per_gpu(lambda gpu: gpu.model.knee_power),
            layout.per_gpu(lambda gpu: gpu.model.boost_share),
        )

    def take(self, index: Ints) -> Self:
        return type(self)(*(each[index] for each in vars(self).values()))

    def share_above_knee(self, clock: Any) -> Any:
        return draw_share(clock, self.knee_clock, self.knee_power, self.boost_share)

    def share(self, clock: Floats) -> Floats:
        """The same at any clock: under the knee, slower saves nothing."""
        share: Floats = self.share_above_knee(np.maximum(clock, self.knee_clock))
        return share

    def clock_for(self, share: Floats) -> Floats:
        """The fastest clock, from the knee up, that draws no more than `share`."""
        rise = np.minimum(np.maximum((share - self.knee_power) / (1 - self.knee_power), 0), 1)
        linear, boost = 1 - self.boost_share, self.boost_share
        # Newton's method on a convex curve, from above, closes in within a few steps.
        x = np.minimum(rise / np.maximum(linear, 1e-6), 1)
        for _ in range(3):
            cube = x * x * x
            high = boost * cube * cube * x
            x = x - (x * (linear + high) - rise) / (linear + 8 * high + 1e-9)
        clock: Floats = self.knee_clock + (1 - self.knee_clock) * x
        return clock

"""What each GPU has drawn of late, and what the same work would draw at top clock."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Floats, fill, smooth
from coldaisle.config.layout import Layout
from coldaisle.models.power import PowerCurve
from coldaisle.models.snapshot import GpuReadings

_TAU_S = 30.0
_AT_CAP = 0.97


@dataclass(frozen=True)
class DrawState:
    time_s: float
    watts: Floats


class Draw:
    """A GPU that has never been read counts at its maximum."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._opaque = layout.gpu_instance < 0
        self._busy_w = 1.2 * layout.gpu_idle_w
        self.state = DrawState(-np.inf, np.full((2, layout.gpu_count), np.nan))

    @property
    def mean_w(self) -> Floats:
        return fill(self.state.watts[0], self._layout.gpu_max_w)

    @property
    def at_top_clock_w(self) -> Floats:
        return np.fmin(fill(self.state.watts[1], np.inf), self._layout.gpu_max_w)

    def update(self, time_s: float, gpus: GpuReadings, curve: PowerCurve) -> None:
        # An idle GPU parks its clock, which says nothing of what work would draw.
        clock = np.where(gpus.power_w > self._busy_w, gpus.clock_mhz / self._layout.gpu_max_mhz, 1)
        top_w = np.maximum(gpus.power_w / curve.share(np.fmin(clock, 1)), 1)
        keep = np.exp((self.state.time_s - time_s) / _TAU_S)
        watts = smooth(self.state.watts, np.array((gpus.power_w, top_w)), keep)
        # Opaque work that sits at its cap may want any amount more.
        pinned = self._opaque & (gpus.power_w >= _AT_CAP * gpus.enforced_cap_w)
        watts[1, pinned] = self._layout.gpu_max_w[pinned]
        self.state = DrawState(time_s, watts)

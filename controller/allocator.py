"""Turns wanted clocks into each GPU's clock ceiling and power cap.

The clock is the energy lever and the cap the safety lever: a cap sits above what its ceiling can
draw, and comes down onto the work only for heat or for a power budget.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Codes, Floats, group_min, spread
from coldaisle.config.layout import Layout
from coldaisle.controller.sharing import share_watts
from coldaisle.models.commands import Why
from coldaisle.models.power import PowerCurve
from coldaisle.models.throttle import ThermalEstimate

# Long enough for a cap to arrive and act; short enough to use the heat sink through a burst.
_THERMAL_HORIZON_S = 30.0
# A wrong power model must not turn the cap into a brake.
_CAP_OVER_PEAK = 1.25
_CAP_OVER_MEAN = 1.1
_CAP_STEP_W = 5.0
_LOOSE_CAP_STEP_W = 25.0


@dataclass(frozen=True)
class Wish:
    """For each GPU, before heat and power have their say."""

    clock: Floats
    why: Codes
    top_draw_w: Floats
    """The mean draw that its present work would have at top clock."""


@dataclass(frozen=True)
class Allocation:
    cap_w: Floats
    clock_mhz: Floats
    why: Codes


class Allocator:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # Work that shows no instance may span its whole server.
        self._job = np.where(
            layout.gpu_instance >= 0, layout.gpu_instance, len(layout.instances) + layout.gpu_server
        )
        self._jobs = len(layout.instances) + len(layout.servers)
        priority = np.array([server.group.priority for server in layout.servers])[layout.gpu_server]
        self._ranks = [priority == level for level in np.unique(priority)[::-1]]
        self._levels = [level[layout.gpu_server] for level in layout.budget_levels]

    def allocate(
        self,
        wish: Wish,
        curve: PowerCurve,
        thermal: ThermalEstimate,
        budget_w: Floats,
        fixed_w: Floats,
    ) -> Allocation:
        """`budget_w` is what each budget leaves for caps.

        `fixed_w` is what to count for a GPU whose cap cannot be moved now, and NaN for the rest.
        """
        layout = self._layout
        low_w, high_w = layout.gpu_min_w, layout.gpu_max_w
        share = curve.share(wish.clock)
        loose_w = np.ceil(high_w * share * _CAP_OVER_PEAK / _LOOSE_CAP_STEP_W) * _LOOSE_CAP_STEP_W
        loose_w = np.clip(loose_w, low_w, high_w)
        thermal_w = thermal.power_limit_w(_THERMAL_HORIZON_S, layout.site.control.thermal_margin_k)
        cool_w = np.maximum(np.fmin(loose_w, thermal_w), low_w)
        cap_w = self._fit_budgets(cool_w, wish.top_draw_w * share, budget_w, fixed_w)
        why = np.where(cap_w < cool_w - 1, Why.BUDGET, Why.THERMAL)

        clock = wish.clock
        squeezed = cap_w < np.minimum(wish.top_draw_w * share, loose_w)
        if squeezed.any():
            own = np.where(squeezed, curve.clock_for(cap_w / wish.top_draw_w), np.nan)
            own = np.fmin(clock, own)
            # Lockstep GPUs wait for the slowest, so running faster than it only burns power.
            clock = spread(group_min(own, self._job, self._jobs), self._job)
            clock = np.where(layout.gpu_instance >= 0, clock, wish.clock)
        squeezed |= cap_w < np.minimum(high_w * share, loose_w)
        why = np.where(squeezed, why, np.where(clock < wish.clock - 1e-3, Why.PEER, wish.why))

        steps = np.floor((1 - clock) * layout.gpu_max_mhz / layout.gpu_step_mhz + 1e-6)
        clock_mhz = np.maximum(layout.gpu_max_mhz - steps * layout.gpu_step_mhz, layout.gpu_min_mhz)
        stepped_w = np.maximum(np.floor(cap_w / _CAP_STEP_W) * _CAP_STEP_W, low_w)
        cap_w = np.where(cap_w < high_w, stepped_w, high_w)
        return Allocation(cap_w, clock_mhz, why.astype(np.uint8))

    def _fit_budgets(
        self, cap_w: Floats, mean_w: Floats, budget_w: Floats, fixed_w: Floats
    ) -> Floats:
        free = np.isnan(fixed_w)
        counted_w = np.where(free, cap_w, fixed_w)
        layout = self._layout
        if (layout.sum_by_budget(layout.sum_by_server(counted_w)) <= budget_w).all():
            return cap_w
        floor_w = np.where(free, layout.gpu_min_w, fixed_w)
        for owner in self._levels:
            need_w = np.clip(mean_w * _CAP_OVER_MEAN, floor_w, counted_w)
            counted_w = share_watts(budget_w, owner, self._ranks, (floor_w, need_w, counted_w))
        return np.where(free, counted_w, cap_w)

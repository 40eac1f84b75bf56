"""When to try another setpoint, to learn whether it is cheaper.

A trial is only a wish: the planner prices it below every limit.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.base.arrays import Floats, fill, group_min, group_sum, missing
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.controller.mpc.groups import Groups
from coldaisle.models.gpu.throttle import ThermalEstimate
from coldaisle.models.room.air import ZoneAir, supply_floor_c
from coldaisle.models.room.learning import CoolingLearner
from coldaisle.models.snapshot import Snapshot

_TRIAL_K = 2.0
# Long enough for the room to settle, and to be measured a few times.
_TRIAL_S = 2700.0
_FIRST_AFTER_S, _REST_S, _RETRY_S = 5400.0, 7200.0, 300.0
# The far end of the range must promise this share of total power, at one deviation of good luck.
_WORTHWHILE = 0.005
_SPARE_K = 1.5


@dataclass(frozen=True)
class Trial:
    setpoint_c: Floats
    """For each zone. NaN for none."""
    side: Floats
    """1 for warmer, -1 for colder, 0 for none."""
    due_s: float
    """When to think again."""

    @classmethod
    def none(cls, zones: int, due_s: float = -np.inf) -> Self:
        return cls(missing(zones), np.zeros(zones), due_s)


class Trials:
    def __init__(self, layout: Layout, groups: Groups) -> None:
        self._layout = layout
        # A central meter cannot tell zones apart, so they all try together.
        is_central = len(layout.sensors_with(Role.COOLING_POWER)[0]) > 0
        self._party = groups.zone_team * (not is_central)

    def next(
        self,
        last: Trial,
        snapshot: Snapshot,
        air: ZoneAir,
        learner: CoolingLearner,
        thermal: ThermalEstimate,
        colder_k: Floats,
        warmer_k: Floats,
    ) -> Trial:
        """`colder_k` and `warmer_k` are how far each zone's levers may go from here."""
        layout, time_s, party, count = self._layout, snapshot.time_s, self._party, len(self._party)
        if last.due_s == -np.inf:  # The first moves teach for free.
            return Trial.none(count, time_s + _FIRST_AFTER_S)
        if last.side.any():
            return Trial.none(count, time_s + _REST_S)

        headroom_k = thermal.steady_headroom_k(snapshot.gpus.power_w)
        headroom_k = group_min(headroom_k, layout.gpu_zone, count)
        spare_k = np.fmin(
            layout.zone_aim_c - air.inlet_c, headroom_k - layout.site.control.thermal_margin_k
        )
        warmer_k = np.minimum(warmer_k, spare_k - _SPARE_K)
        colder_k = np.minimum(
            colder_k, fill(air.supply_c - supply_floor_c(layout, snapshot), np.inf)
        )
        colder_k, warmer_k = (group_min(k, party, count)[party] for k in (colder_k, warmer_k))
        shift_k = np.where(warmer_k > colder_k, warmer_k, -colder_k)

        prospect = learner.prospect(shift_k, _TRIAL_K)
        promise_w = prospect.doubt_w - np.abs(prospect.extra_w) - _WORTHWHILE * prospect.total_w
        chosen = group_sum(promise_w, party, count)[party] > 0
        # On the plant's water, a trial could stage a chiller on and then off again.
        chosen &= (np.maximum(colder_k, warmer_k) >= _TRIAL_K) & ~layout.zone_on_water
        if not chosen.any():
            return Trial.none(count, time_s + _RETRY_S)
        side = np.where(chosen, np.sign(shift_k), 0.0)
        setpoint_c = np.where(chosen, air.setpoint_c + side * _TRIAL_K, np.nan)
        return Trial(setpoint_c, side, time_s + _TRIAL_S)

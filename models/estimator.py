"""Each GPU's hidden thermal state, its own cooling path and its time to throttle."""

from dataclasses import dataclass, fields, replace

import numpy as np

from coldaisle.config.arrays import Bools, Floats, Texts, missing
from coldaisle.config.layout import Layout
from coldaisle.models import thermal
from coldaisle.models.heat_filter import AIR, FAST, LOG_TAU, SINK, SLOW, Belief, HeatFilter
from coldaisle.models.snapshot import GpuReadings
from coldaisle.models.throttle import CAUTION_SD, ThermalEstimate, time_to_reach_s

__all__ = ["Estimator", "EstimatorState", "ThermalEstimate"]

_SAME_READING_S = 0.05


@dataclass(frozen=True)
class EstimatorState:
    uuid: Texts
    belief: Belief
    inlet_c: Floats
    above_core_k: Floats
    recent_w: Floats


class Estimator:
    def __init__(self, layout: Layout) -> None:
        count = layout.gpu_count
        self._layout = layout
        self._filter = HeatFilter(layout)
        self._limits_c = np.array(
            [layout.gpu_throttle_c, layout.gpu_memory_limit_c, layout.gpu_throttle_c]
        )
        self.state = EstimatorState(
            np.full(count, "", "U48"),
            self._filter.blank(),
            missing(count),
            np.full((2, count), np.nan),
            missing(count),
        )

    def update(self, time_s: float, gpus: GpuReadings, inlet_c: Floats) -> ThermalEstimate:
        """`gpus` is screened. `inlet_c` is each GPU's zone's hottest inlet, or NaN."""
        read_s = time_s - gpus.age_s
        swapped = (gpus.uuid != self.state.uuid) & (gpus.uuid != "")
        new = (swapped | np.isnan(self.state.belief.time_s)) & np.isfinite(gpus.temp_c + read_s)
        if new.any():
            self._start(new, read_s, gpus, inlet_c)
        old = self.state
        fresh = (read_s > old.belief.time_s + _SAME_READING_S) | new
        fresh &= ~np.isnan(np.fmax(gpus.temp_c, gpus.power_w))
        rise = np.nan_to_num(inlet_c - old.inlet_c)
        belief = self._filter.step(old.belief, fresh, read_s, gpus.temp_c, gpus.power_w, rise)
        share = thermal.settled(belief.time_s - old.belief.time_s, 10.0)
        above = np.array([gpus.memory_c, self._limits_c[0] - gpus.margin_k]) - gpus.temp_c
        above = old.above_core_k + share * (above - old.above_core_k), old.above_core_k, above
        self.state = replace(
            old,
            belief=belief,
            inlet_c=inlet_c,
            above_core_k=np.where(np.isnan(above[0]), np.fmax(above[1], above[2]), above[0]),
            recent_w=old.recent_w + share * (belief.power_w - old.recent_w),
        )
        return self._estimate(time_s, gpus)

    def _start(self, new: Bools, read_s: Floats, gpus: GpuReadings, inlet_c: Floats) -> None:
        old, heat = self.state, self._filter
        power = np.where(np.isnan(gpus.power_w), self._layout.gpu_idle_w, gpus.power_w)
        first = heat.start(read_s, power, inlet_c, heat.prior, heat.prior_variance)
        belief = Belief(
            *(
                np.where(new, getattr(first, f.name), getattr(old.belief, f.name))
                for f in fields(Belief)
            )
        )
        self.state = EstimatorState(
            np.where(new, gpus.uuid, old.uuid),
            belief,
            np.where(new, inlet_c, old.inlet_c),
            np.where(new, np.nan, old.above_core_k),
            np.where(new, power, old.recent_w),
        )

    def _estimate(self, time_s: float, gpus: GpuReadings) -> ThermalEstimate:
        state = self.state
        x, power = state.belief.mean, state.belief.power_w
        tau = np.exp(x[LOG_TAU])
        age = time_s - state.belief.time_s
        share = thermal.settled(age, tau)
        sink = thermal.sink_after_c(x[SINK], x[AIR], power, x[SLOW], share)
        core = thermal.core_c(sink, power, x[FAST])
        limit = self._limits_c.copy()
        limit[1:] -= state.above_core_k
        least = np.fmin.reduce(limit)
        sd = np.sqrt(state.belief.noise_k2 + (5 * share) ** 2)
        shift = np.array([[0], [-CAUTION_SD], [CAUTION_SD]]) * sd
        now = least - thermal.core_c(sink, state.recent_w, x[FAST])
        steady = least - x[AIR] - (x[FAST] + x[SLOW]) * state.recent_w
        times = np.where(gpus.throttling > 0, 0, time_to_reach_s(now + shift, steady + shift, tau))
        nothing = np.zeros(len(sd), bool)
        return ThermalEstimate(
            core,
            core + state.above_core_k[0],
            sink,
            x[AIR],
            state.recent_w,
            least - core,
            sd,
            x[FAST],
            x[SLOW],
            tau,
            times[0],
            times[1],
            times[2],
            limit[1] == least,
            nothing,
            nothing,
            (),
            limit,
            np.array([x[FAST]] * 3),
        )

"""A zone's air and what it costs to cool. Each function takes NumPy arrays or CasADi symbols."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coldaisle.config.arrays import group_sum
from coldaisle.config.layout import Layout

AIR_J_PER_M3_K = 1190.0
RATED_SUPPLY_C = 18.0
RATED_OUTSIDE_C = 25.0
_FANS_WAKE_C = 23.0
_FANS_RACE_C = 30.0


def soft_max(a: Any, b: Any, width: float) -> Any:
    """max(a, b) with its corner rounded over `width`, so that a solver can differentiate it."""
    return (a + b + ((a - b) ** 2 + width**2) ** 0.5) / 2


def fan_warmth_k(inlet_c: Any) -> Any:
    """How far the inlet is into the range where chassis fans speed up: twice as fast past 30 °C."""
    return soft_max(inlet_c - _FANS_WAKE_C, 0, 2.0) + soft_max(inlet_c - _FANS_RACE_C, 0, 2.0)


def _exp(x: Any) -> Any:
    return np.e**x


@dataclass(frozen=True)
class Room:
    """For each zone. Fan speeds are shares of full speed."""

    capacity_w: Any
    airflow_m3_s: Any
    server_m3_per_j: Any
    supply_tau_s: Any
    return_tau_s: Any
    cop: Any
    cop_gain_per_k: Any
    cop_loss_per_outside_k: Any
    fan_w: Any
    server_power_per_k: Any
    server_slope_per_k: Any

    @classmethod
    def prior(cls, layout: Layout) -> Self:
        models = [zone.model for zone in layout.site.zones.values()]
        units = layout.site.units.values()
        count = len(models)
        server_m3_per_j = np.array([m.server_airflow_m3_s_per_kw / 1e3 for m in models])
        unit_w = np.array([unit.capacity_kw * 1e3 for unit in units])
        declared = np.array([unit.airflow_m3_s or np.nan for unit in units])
        unit_m3_s = np.where(declared > 0, declared, unit_w * server_m3_per_j[layout.unit_zone])
        capacity_w = group_sum(unit_w, layout.unit_zone, count)
        airflow_m3_s = group_sum(unit_m3_s, layout.unit_zone, count)
        # A zone that lists no unit is cooled by something that we cannot see. Take it as ample.
        worst_w = layout.server_rest_max_w + layout.sum_by_server(layout.gpu_max_w)
        ample_w = 2 * group_sum(worst_w, layout.server_zone, count) + 1e3
        return cls(
            capacity_w=np.where(capacity_w > 0, capacity_w, ample_w),
            airflow_m3_s=np.where(capacity_w > 0, airflow_m3_s, ample_w * server_m3_per_j),
            server_m3_per_j=server_m3_per_j,
            supply_tau_s=np.array([m.supply_tau_s for m in models]),
            return_tau_s=np.array([m.return_tau_s for m in models]),
            cop=np.array([m.cop for m in models]),
            cop_gain_per_k=np.array([m.cop_gain_per_k for m in models]),
            cop_loss_per_outside_k=np.array([m.cop_loss_per_outside_k for m in models]),
            fan_w=np.array([m.fan_power_share for m in models]) * capacity_w,
            server_power_per_k=np.array([m.server_power_per_k for m in models]),
            server_slope_per_k=np.array([m.server_slope_per_k for m in models]),
        )

    @property
    def heat_capacity_j_per_k(self) -> Any:
        return AIR_J_PER_M3_K * self.airflow_m3_s * self.return_tau_s

    def coil_drop_k(self, heat_w: Any, fan: Any) -> Any:
        """Return minus supply: Q / (ρ c V)."""
        return heat_w / (AIR_J_PER_M3_K * self.airflow_m3_s * fan)

    def next_supply_c(self, supply_c: Any, target_c: Any, heat_w: Any, step_s: float) -> Any:
        """The supply lags its target, unless the room gains more heat than can be removed.

        T' = max(target + (T - target) exp(-Δt / τ),  T + Δt (Q - Q_max) / C)
        """
        following_c = target_c + (supply_c - target_c) * _exp(-step_s / self.supply_tau_s)
        saturated_c = supply_c + step_s * (heat_w - self.capacity_w) / self.heat_capacity_j_per_k
        return soft_max(following_c, saturated_c, 0.2)

    def starved_rise_k(self, heat_w: Any, fan: Any) -> Any:
        """Servers that draw more air than is supplied make it up from their own exhaust.

        With a shortfall r = drawn / supplied - 1, the inlet rises by r times their own rise.
        """
        shortfall = heat_w * self.server_m3_per_j / (self.airflow_m3_s * fan) - 1
        return soft_max(shortfall, 0, 0.04) / (AIR_J_PER_M3_K * self.server_m3_per_j)

    def server_growth(self, inlet_c: Any) -> Any:
        """Server power over that at 23 °C or so: chassis fans and leakage."""
        steady = _exp(self.server_slope_per_k * (inlet_c - _FANS_WAKE_C))
        return steady * (1 + self.server_power_per_k * fan_warmth_k(inlet_c))

    def compressor_w(self, heat_w: Any, supply_c: Any, outside_c: Any) -> Any:
        """Q / COP, with COP = COP₀ exp(g (T_supply - 18) - l (T_outside - 25))."""
        gain = self.cop_gain_per_k * (supply_c - RATED_SUPPLY_C)
        loss = self.cop_loss_per_outside_k * (outside_c - RATED_OUTSIDE_C)
        return heat_w * _exp(loss - gain) / self.cop

    def cooling_power_w(self, heat_w: Any, supply_c: Any, outside_c: Any, fan: Any) -> Any:
        """P = Q / COP + P_fan v³."""
        return self.compressor_w(heat_w, supply_c, outside_c) + self.fan_w * fan**3

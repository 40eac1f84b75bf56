"""A zone's air and what it costs to cool. Each function takes NumPy arrays or CasADi symbols.

A coolant loop obeys the same equations. Its pumps are the fans, and it has no recirculation.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coldaisle.base.arrays import Floats, group_sum
from coldaisle.base.symbols import exponential, soft_max
from coldaisle.config.actuators import CHILLED
from coldaisle.config.layout import Layout

AIR_J_PER_M3_K = 1190.0
RATED_SUPPLY_C = 18.0
RATED_OUTSIDE_C = 25.0
AIR_SPARE = 1.12
"""Supplied over drawn air: a burst may top the recent peak, and hot servers draw more."""
_FANS_WAKE_C = 23.0
_FANS_RACE_C = 30.0


def fan_warmth_k(inlet_c: Any) -> Any:
    """How far the inlet is into the range where chassis fans speed up: twice as fast past 30 °C."""
    return soft_max(inlet_c - _FANS_WAKE_C, 0, 2.0) + soft_max(inlet_c - _FANS_RACE_C, 0, 2.0)


@dataclass(frozen=True)
class Room:
    """For each zone. Fan speeds are shares of full speed."""

    capacity_w: Any
    airflow_m3_s: Any
    """For a loop, the air that would carry as much heat as its coolant does."""
    server_m3_per_j: Any
    server_rise_k: Any
    """From a server's inlet to its exhaust. It is 0 in a loop, as is `server_m3_per_j`."""
    plate_k_per_w: Any
    """The part of a cold plate's resistance that depends on flow, at full flow. 0 in air."""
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

        def each(key: str) -> Floats:
            """0 where the zone's medium has no such figure."""
            return np.array([getattr(model, key, 0.0) for model in models], float)

        server_m3_per_j = each("server_airflow_m3_s_per_kw") / 1e3
        unit_w = np.array([unit.capacity_kw * 1e3 for unit in units])
        air_m3_per_l = each("coolant_j_per_l_k") / AIR_J_PER_M3_K
        declared = np.array(
            [
                unit.rated_flow_l_min / 60 * air_m3_per_l[zone]
                if unit.medium == "liquid"
                else unit.airflow_m3_s or np.nan
                for unit, zone in zip(units, layout.unit_zone, strict=True)
            ]
        )
        unit_m3_s = np.where(declared > 0, declared, unit_w * server_m3_per_j[layout.unit_zone])
        capacity_w = group_sum(unit_w, layout.unit_zone, count)
        airflow_m3_s = group_sum(unit_m3_s, layout.unit_zone, count)
        # A zone that lists no unit is cooled by something that we cannot see. Take it as ample.
        worst_w = layout.server_rest_max_w + layout.sum_by_server(layout.gpu_max_w)
        ample_w = 2 * layout.heat_by_zone(worst_w) + 1e3
        # Warmer air spares the chillers only if their water can follow it.
        fixed_water = not any(a.kind is CHILLED and a.enabled for a in layout.actuators)
        return cls(
            capacity_w=np.where(capacity_w > 0, capacity_w, ample_w),
            airflow_m3_s=np.where(capacity_w > 0, airflow_m3_s, ample_w * server_m3_per_j),
            server_m3_per_j=server_m3_per_j,
            server_rise_k=1 / np.where(server_m3_per_j, AIR_J_PER_M3_K * server_m3_per_j, np.inf),
            plate_k_per_w=each("plate_k_per_w"),
            supply_tau_s=each("supply_tau_s"),
            return_tau_s=each("return_tau_s"),
            cop=each("cop"),
            cop_gain_per_k=each("cop_gain_per_k") * ~(layout.zone_on_water & fixed_water),
            cop_loss_per_outside_k=each("cop_loss_per_outside_k"),
            fan_w=(each("fan_power_share") + each("pump_power_share")) * capacity_w,
            server_power_per_k=each("server_power_per_k"),
            server_slope_per_k=each("server_slope_per_k"),
        )

    @property
    def heat_capacity_j_per_k(self) -> Any:
        return AIR_J_PER_M3_K * self.airflow_m3_s * self.return_tau_s

    def coil_drop_k(self, heat_w: Any, fan: Any) -> Any:
        """Return minus supply: Q / (ρ c V)."""
        return heat_w / (AIR_J_PER_M3_K * self.airflow_m3_s * fan)

    def drawn_flow(self, heat_w: Any) -> Any:
        """The fan speed that supplies just the air that the servers draw. 0 in a loop."""
        return heat_w * self.server_m3_per_j / self.airflow_m3_s

    def next_supply_c(self, supply_c: Any, target_c: Any, heat_w: Any, step_s: float) -> Any:
        """The supply lags its target, unless the room gains more heat than can be removed.

        T' = max(target + (T - target) exp(-Δt / τ),  T + Δt (Q - Q_max) / C)
        """
        following_c = target_c + (supply_c - target_c) * exponential(-step_s / self.supply_tau_s)
        saturated_c = supply_c + step_s * (heat_w - self.capacity_w) / self.heat_capacity_j_per_k
        return soft_max(following_c, saturated_c, 0.2)

    def starved_rise_k(self, heat_w: Any, fan: Any) -> Any:
        """Servers that draw more air than is supplied make it up from their own exhaust.

        With a shortfall r = drawn / supplied - 1, the inlet rises by r times their own rise.
        """
        shortfall = self.drawn_flow(heat_w) / fan - 1
        return soft_max(shortfall, 0, 0.04) * self.server_rise_k

    def plate_rise_k_per_w(self, fan: Any) -> Any:
        """What a GPU's resistance owes to the coolant's flow: R / v."""
        return self.plate_k_per_w / fan

    def server_growth(self, inlet_c: Any) -> Any:
        """Server power over that at 23 °C or so: chassis fans and leakage."""
        steady = exponential(self.server_slope_per_k * (inlet_c - _FANS_WAKE_C))
        return steady * (1 + self.server_power_per_k * fan_warmth_k(inlet_c))

    def compressor_w(self, heat_w: Any, supply_c: Any, outside_c: Any) -> Any:
        """Q / COP, with COP = COP₀ exp(g (T_supply - 18) - l (T_outside - 25))."""
        gain = self.cop_gain_per_k * (supply_c - RATED_SUPPLY_C)
        loss = self.cop_loss_per_outside_k * (outside_c - RATED_OUTSIDE_C)
        return heat_w * exponential(loss - gain) / self.cop

    def cooling_power_w(self, heat_w: Any, supply_c: Any, outside_c: Any, fan: Any) -> Any:
        """P = Q / COP + P_fan v³."""
        return self.compressor_w(heat_w, supply_c, outside_c) + self.fan_w * fan**3

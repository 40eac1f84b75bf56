"""The plant room's steady state and what it draws. It takes NumPy arrays or CasADi symbols.

Water leaves the coils as warm as they let it, is precooled by the economiser if the towers' water
is colder, and the chillers do the rest. Each field has one item, or none in a site with no plant.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coldaisle.base.symbols import exponential, soft_max
from coldaisle.config.layout import Layout

WATER_J_PER_L_K = 4186.0
RATED_RISE_K = 7.0
FLOW_RANGE = 0.005, 1.5
"""Of a coil's rated water."""
_RATED_CHILLED_C, _RATED_CONDENSER_C, _RATED_WET_BULB_C = 10.0, 29.0, 25.0
# Of a coil's resistance, at its rated flows.
_AIR_SIDE = 0.6
# Saturated air holds this much more heat for each K, so a tower's approach widens in the cold.
_ENTHALPY_PER_K = 0.04
# A chiller throttles its condenser water to keep about this much lift.
_LEAST_LIFT_K = 8.0
# The next chiller is staged on at about this load, on average.
_STAGED_LOAD = 0.8
# Of a chiller's capacity, by ASHRAE 90.1's limit for a condenser pump.
_CONDENSER_PUMP_SHARE = 0.015
# The last chiller stops only once the economiser has had this much to spare for a while, or there
# is next to no load. The plan sees that prize from further off than it fears a start.
_STOP_SPARE_K, _STOP_WIDTH_K, _START_WIDTH_K, _IDLE_LOAD = 1.0, 1.5, 0.3, 0.02
# With next to no load, a variable-speed compressor takes this much less for each watt it removes.
_PART_LOAD_GAIN = 0.5
_IDLE_SHARE, _PUMP_EFFICIENCY, _MAINS_KPA = 0.15, 0.65, 150.0


@dataclass(frozen=True)
class Duty:
    """What the plant does at one operating point."""

    load_w: Any
    water_w_per_k: Any
    chilled_c: Any
    condenser_c: Any
    wet_bulb_c: Any
    pressure_kpa: Any
    chillers: Any
    """How many run."""
    economising: Any


@dataclass(frozen=True)
class PlantCurves:
    capacity_w: Any
    chiller_w: Any
    """What one chiller can remove."""
    cop: Any
    idle_w: Any
    """What each running chiller draws besides."""
    gain_per_k: Any
    loss_per_k: Any
    approach_k: Any
    tower_w: Any
    effectiveness: Any
    """0 with no economiser."""
    coil_k: Any
    condenser_pump_w: Any
    """For each running chiller, and for the economiser."""
    pump_w_per_hydraulic_w: Any
    mains_kpa: Any
    """What the pipes lose at rated flow."""

    @classmethod
    def prior(cls, layout: Layout) -> Self:
        if not (plant := layout.site.plant):
            return cls(*np.empty((len(cls.__dataclass_fields__), 0)))
        model, capacity_w = plant.model, plant.capacity_kw * 1e3
        # Where there are several, one is taken to be a standby.
        chiller_w = capacity_w / max(len(plant.chillers_running) - 1, 1)
        figures = {
            "capacity_w": capacity_w,
            "chiller_w": chiller_w,
            "cop": model.chiller_cop / (1 - _IDLE_SHARE),
            "idle_w": _IDLE_SHARE * chiller_w / model.chiller_cop,
            "gain_per_k": model.chiller_gain_per_k,
            "loss_per_k": model.chiller_loss_per_k,
            "approach_k": model.tower_approach_k,
            "tower_w": model.tower_power_share * capacity_w,
            "effectiveness": model.economiser_effectiveness * (plant.economising is not None),
            "coil_k": model.coil_approach_k,
            "condenser_pump_w": _CONDENSER_PUMP_SHARE * chiller_w,
            "pump_w_per_hydraulic_w": 1 / _PUMP_EFFICIENCY,
            "mains_kpa": _MAINS_KPA,
        }
        return cls(**{name: np.array([value], float) for name, value in figures.items()})

    def coil_span_k(self, load: Any, fan: Any, flow: Any, air_k: Any) -> Any:
        """How far under the return air a counterflow coil's water must enter.

        `load` and `flow` are shares of its rated heat and water, and the air drops by `air_k`.
        Each side's film conducts as a power of its flow (Wetter, 1999).
        """
        mean_k = self.coil_k * load * (_AIR_SIDE / fan**0.7 + (1 - _AIR_SIDE) / flow**0.85)
        water_k = RATED_RISE_K * load / flow
        # The mean is logarithmic, which adds x coth(x / mean). This is within 1%, and has no pole.
        x2, mean2 = ((water_k - air_k) / 2) ** 2, mean_k**2
        return (water_k + air_k) / 2 + (mean2 + x2 * (2 * mean2 + x2) / (3 * mean2 + x2)) ** 0.5

    def coldest_condenser_c(self, load_w: Any, wet_bulb_c: Any) -> Any:
        """With the towers' fans at full speed."""
        widening = exponential(_ENTHALPY_PER_K * (_RATED_WET_BULB_C - wet_bulb_c))
        return wet_bulb_c + self.approach_k * widening * load_w / self.capacity_w

    def economised_c(self, return_c: Any, condenser_c: Any) -> Any:
        """The coldest that the economiser can make the return water."""
        return return_c - self.effectiveness * soft_max(return_c - condenser_c, 0, 0.5)

    def planned(
        self, load_w: Any, water_w_per_k: Any, setpoints: list[Any], wet_bulb_c: Any, chilling: Any
    ) -> Duty:
        """How its own controller would answer these setpoints, with each switch rounded off.

        `chilling` is 1 if a chiller runs now.
        """
        chilled_c, condenser_c, pressure_kpa = setpoints
        condenser_c = soft_max(condenser_c, self.coldest_condenser_c(load_w, wet_bulb_c), 0.3)
        return_c = chilled_c + load_w / water_w_per_k
        short_k = self.economised_c(return_c, condenser_c) - chilled_c
        more = soft_max(short_k * water_w_per_k / (_STAGED_LOAD * self.chiller_w) - 1, 0, 0.5)
        width_k = _START_WIDTH_K + chilling * (_STOP_WIDTH_K - _START_WIDTH_K)
        first = _switched(short_k + chilling * _STOP_SPARE_K, width_k)
        return Duty(
            load_w,
            water_w_per_k,
            chilled_c,
            condenser_c,
            wet_bulb_c,
            pressure_kpa,
            chillers=first * load_w / (load_w + _IDLE_LOAD * self.chiller_w) + more,
            # Its pump is counted even where it would rest, so that its gain is never out of sight.
            economising=1.0 * (self.effectiveness > 0),
        )

    def chillers_w(self, duty: Duty) -> Any:
        """(n P_idle + Q / COP) exp(l ΔT_condenser - g ΔT_chilled), for the Q that is left."""
        return_c = duty.chilled_c + duty.load_w / duty.water_w_per_k
        freed_k = duty.economising * (return_c - self.economised_c(return_c, duty.condenser_c))
        left_w = duty.water_w_per_k * soft_max(return_c - freed_k - duty.chilled_c, 0, 0.2)
        load = left_w / (soft_max(duty.chillers, 1, 0.1) * self.chiller_w)
        for_load = 1 + _PART_LOAD_GAIN * (load - 1)
        condenser_c = soft_max(duty.condenser_c, duty.chilled_c + _LEAST_LIFT_K, 2.0)
        for_lift = exponential(
            self.loss_per_k * (condenser_c - _RATED_CONDENSER_C)
            - self.gain_per_k * (duty.chilled_c - _RATED_CHILLED_C)
        )
        return (duty.chillers * self.idle_w + left_w * for_load / self.cop) * for_lift

    def towers_w(self, duty: Duty) -> Any:
        """Their heat goes as the approach and as air^0.8, and their fans' draw as air³."""
        least_k = self.coldest_condenser_c(duty.load_w, duty.wet_bulb_c) - duty.wet_bulb_c
        approach_k = soft_max(duty.condenser_c - duty.wet_bulb_c, least_k, 0.1)
        return self.tower_w * (least_k / approach_k) ** (3 / 0.8)

    def pumps_w(self, duty: Duty) -> Any:
        flow = duty.water_w_per_k * RATED_RISE_K / self.capacity_w
        head_kpa = duty.pressure_kpa + self.mains_kpa * flow**2
        loop_w = self.pump_w_per_hydraulic_w * head_kpa * duty.water_w_per_k / WATER_J_PER_L_K
        return loop_w + self.condenser_pump_w * (duty.chillers + duty.economising)

    def power_w(self, duty: Duty) -> Any:
        return self.chillers_w(duty) + self.towers_w(duty) + self.pumps_w(duty)


def _switched(over: Any, width: Any) -> Any:
    """From 0 well under 0, to 1 well over."""
    return (1 + over / (over**2 + width**2) ** 0.5) / 2

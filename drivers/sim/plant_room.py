"""The chilled-water plant behind the air handlers, in steps of one second. All of it is assumed.

Water goes from the supply main through the coils, the return main, the economiser and the
chillers. Each main is a stirred mass, as is the tower's basin, which takes all the heat.
A coil is a counterflow exchanger. A tower's heat follows the enthalpy of saturated air.
"""

import math

from coldaisle.base.errors import InputError
from coldaisle.drivers.sim.chillers import (
    CHILLER,
    DESIGN_CHILLED_C,
    DESIGN_CONDENSER_C,
    DUTY_CHILLERS,
    chill,
)
from coldaisle.drivers.sim.compiled import Row, Table, columns, compiled, table
from coldaisle.drivers.sim.variation import Variation

DESIGN_KPA = 150.0
"""Across an air handler at its rated flow. The mains lose as much again when all have theirs."""
SETPOINT_RANGES = {
    "chilled_setpoint_c": (5.0, 22.0),
    "condenser_setpoint_c": (5.0, 35.0),
    "pressure_setpoint_kpa": (30.0, DESIGN_KPA),
}
"""What the plant's own controller accepts."""
FOUND_CONDENSER_C = 16.0
"""Cold enough that the economiser runs whenever it can."""

_WATER_J_PER_L_K = 4186.0
DESIGN_LOAD = 0.75
"""The servers' nameplate and the fans, as a share of the air handlers' capacity."""
_WATER_RISE_K = 8.0
_COIL_NTU, _COIL_AIR_SIDE = 1.3, 0.7
"""At rated flows, 10 °C water gives 18 °C air. The second is the air's share of the resistance."""
_VALVE_RANGE, _VALVE_AUTHORITY, _VALVE_BISECTIONS = 50.0, 0.5, 14
_LEAST_FLOW = 0.3
"""A bypass keeps this share of its rated flow in each running chiller, and in one if none runs."""
_PUMP_EFFICIENCY, _PUMP_TAU_S = 0.7, 15.0
_CONDENSER_PUMP_SHARE = 0.014
"""Of a chiller's capacity. Each chiller has one at a fixed speed, and so has the economiser."""
_ECONOMISER_ON_K, _ECONOMISER_OFF_K, _ECONOMISER_DWELL_S = 1.5, 0.7, 600.0
"""How much colder the basin is than the return water."""
_DESIGN_WET_BULB_C, _TOWER_LOAD, _TOWER_FAN_SHARE = 25.0, 1.2, 0.012
_ENTHALPY_PER_K = 0.043
"""Saturated air's enthalpy, less a constant, grows by this share for each K."""
_NATURAL_DRAUGHT, _TOWER_TAU_S, _BASIN_L_PER_KW = 0.1, 120.0, 5.0

_PLANT = columns(
    # What it is.
    "design_w rated_w_per_k main_j_per_k basin_j_per_k coil_ntu effectiveness tower_w "
    # What it is told.
    "chilled_setpoint_c condenser_setpoint_c pressure_setpoint_kpa wet_bulb_c "
    # Its own controller's timers.
    "short_s spare_s dwell_s "
    # What came of it.
    "supply_c return_c leaving_c condenser_c pressure_kpa flow_l_min tower_fan "
    "economiser_w chilling_w compressor_w pump_w tower_fan_w rejected_j",
    "stage running economising on_generator was_on_generator",
)


class PlantRoom:
    """It serves every air handler. A hall without one has tables with no rows."""

    def __init__(self, units: Table, wanted: bool, hall: Variation) -> None:
        units["on_water"] = wanted * (1 - units["liquid"])
        coils_w = float(units["rated_w"] @ units["on_water"])
        design_w, count = DESIGN_LOAD * coils_w, int(coils_w > 0)
        j_per_k_for_l_per_kw = _WATER_J_PER_L_K * design_w / 1e3
        design_k = _enthalpy(_DESIGN_WET_BULB_C + hall.tower_approach_k)
        self.plant = table(
            count,
            _PLANT,
            design_w=design_w,
            rated_w_per_k=coils_w / _WATER_RISE_K,
            main_j_per_k=hall.water_l_per_kw / 2 * j_per_k_for_l_per_kw,
            basin_j_per_k=_BASIN_L_PER_KW * j_per_k_for_l_per_kw,
            coil_ntu=_COIL_NTU * hall.coil_size,
            effectiveness=hall.economiser_effectiveness,
            tower_w=_TOWER_LOAD * design_w / (design_k - _enthalpy(_DESIGN_WET_BULB_C)),
            chilled_setpoint_c=DESIGN_CHILLED_C,
            condenser_setpoint_c=FOUND_CONDENSER_C,
            pressure_setpoint_kpa=DESIGN_KPA,
            supply_c=DESIGN_CHILLED_C,
            return_c=DESIGN_CHILLED_C + _WATER_RISE_K,
            condenser_c=DESIGN_CONDENSER_C,
            pressure_kpa=DESIGN_KPA,
            stage=DUTY_CHILLERS - 1,
        )
        self.chillers = table(
            count * (DUTY_CHILLERS + 1),
            CHILLER,
            rated_w=design_w / DUTY_CHILLERS,
            rated_cop=hall.chiller_cop,
            no_load_power=hall.chiller_no_load_power,
            gain_per_k=hall.chiller_gain_per_k,
            loss_per_k=hall.chiller_loss_per_k,
            restart_s=hall.chiller_restart_s,
        )
        self._units, self._dew_point_c = units, hall.outside_dew_point_c

    def __bool__(self) -> bool:
        return len(self.plant) > 0

    def set(self, **setpoints: float | None) -> None:
        """By the names of `SETPOINT_RANGES`. None leaves one alone."""
        for name, value in setpoints.items():
            if value is None:
                continue
            if not self or not math.isfinite(value):
                raise InputError(f"{name}: {value} needs a plant room, and must be a number")
            low, high = SETPOINT_RANGES[name]
            self.plant[name] = min(max(value, low), high)

    def set_weather(self, outside_c: float) -> None:
        self.plant["wet_bulb_c"] = wet_bulb_c(outside_c, self._dew_point_c)

    def step(self, zones: Table, sites: Table) -> None:
        _circulate(self.plant, self.chillers, self._units, zones, sites)

    def stored_j(self) -> float:
        plant = self.plant
        mains_j = (plant["supply_c"] + plant["return_c"]) @ plant["main_j_per_k"]
        return float(mains_j + plant["condenser_c"] @ plant["basin_j_per_k"])


def wet_bulb_c(dry_bulb_c: float, dew_point_c: float) -> float:
    """By the psychrometer's equation at sea level, and Magnus's for the vapour."""

    def vapour_kpa(celsius: float) -> float:
        return 0.6112 * math.exp(17.62 * celsius / (243.12 + celsius))

    low, high = min(dew_point_c, dry_bulb_c), dry_bulb_c
    while high - low > 0.001:
        middle = (low + high) / 2
        too_warm = vapour_kpa(middle) - 0.0665 * (dry_bulb_c - middle) > vapour_kpa(dew_point_c)
        low, high = (low, middle) if too_warm else (middle, high)
    return high


@compiled
def _circulate(plants: Table, chillers: Table, units: Table, zones: Table, sites: Table) -> None:
    """After the air's step. Each unit is charged with the plant's power by its share of heat."""
    plant, site = plants[0], sites[0]
    plant.pressure_kpa += (plant.pressure_setpoint_kpa - plant.pressure_kpa) / _PUMP_TAU_S
    heat_w = w_per_k = weights = 0.0
    for unit in units:
        if unit.on_water:
            w_per_k += _throttle(unit, plant, zones[unit.zone].return_c)
            heat_w += unit.removed_w
            weights += unit.removed_w + 1.0
    chiller_w_per_k = plant.design_w / DUTY_CHILLERS / _WATER_RISE_K
    w_per_k = max(w_per_k, _LEAST_FLOW * max(plant.running, 1) * chiller_w_per_k)
    head_kpa = plant.pressure_kpa + DESIGN_KPA * (w_per_k / plant.rated_w_per_k) ** 2
    plant.flow_l_min = 60 * w_per_k / _WATER_J_PER_L_K
    loop_pump_w = plant.flow_l_min / 60 * head_kpa / _PUMP_EFFICIENCY

    _economise(plant, w_per_k, site.haste)
    chill(chillers, plant, plant.return_c - plant.economiser_w / w_per_k, w_per_k, site.haste)
    carried_w = w_per_k * (plant.return_c - plant.supply_c)
    taken_w = plant.economiser_w + plant.chilling_w
    plant.return_c += site.haste * (heat_w + loop_pump_w - carried_w) / plant.main_j_per_k
    plant.supply_c += site.haste * (carried_w - taken_w) / plant.main_j_per_k
    site.sweating |= plant.supply_c < site.dew_point_c

    pumps = plant.running + plant.economising
    condenser_pump_w = pumps * _CONDENSER_PUMP_SHARE * plant.design_w / DUTY_CHILLERS
    _reject(plant, taken_w + plant.compressor_w + condenser_pump_w, site.haste)
    plant.pump_w = loop_pump_w + condenser_pump_w
    power_w = plant.compressor_w + plant.pump_w + plant.tower_fan_w
    for unit in units:
        if unit.on_water:
            unit.chiller_w = power_w * (unit.removed_w + 1.0) / weights
            unit.energy_j += unit.chiller_w


@compiled
def _throttle(unit: Row, plant: Row, air_c: float) -> float:
    """Opens the valve as far as the unit's heat needs. Gives the water's flow, in W/K."""
    span_k = air_c - plant.supply_c
    most_w = span_k * _coil_w_per_k(unit, plant, _water_w_per_k(unit, plant, 1.0))
    unit.coil_floor_c = air_c - most_w / unit.air_w_per_k
    low, high = 0.0, 1.0
    for _ in range(_VALVE_BISECTIONS):
        middle = (low + high) / 2
        coil_w = span_k * _coil_w_per_k(unit, plant, _water_w_per_k(unit, plant, middle))
        low, high = (middle, high) if coil_w < unit.removed_w else (low, middle)
    unit.valve_open = high * unit.running
    return _water_w_per_k(unit, plant, unit.valve_open)


@compiled
def _water_w_per_k(unit: Row, plant: Row, valve_open: float) -> float:
    """An equal-percentage valve in series with its coil."""
    area = max((_VALVE_RANGE**valve_open - 1) / (_VALVE_RANGE - 1), 1e-9)
    resistance = _VALVE_AUTHORITY / area**2 + 1 - _VALVE_AUTHORITY
    share = math.sqrt(plant.pressure_kpa / DESIGN_KPA / resistance)
    return float(share * unit.rated_w / _WATER_RISE_K)


@compiled
def _coil_w_per_k(unit: Row, plant: Row, water_w_per_k: float) -> float:
    """The heat, for each K between the air and the water that enter."""
    air, water = max(unit.fan * unit.filter, 1e-9), water_w_per_k * _WATER_RISE_K / unit.rated_w
    resistance = _COIL_AIR_SIDE / air**0.6 + (1 - _COIL_AIR_SIDE) / water**0.8
    least, most = min(unit.air_w_per_k, water_w_per_k), max(unit.air_w_per_k, water_w_per_k)
    ntu = plant.coil_ntu * unit.air_w_per_k / air / resistance / least
    ratio = min(least / most, 0.9999)
    left = math.exp(-ntu * (1 - ratio))
    return float(least * (1 - left) / (1 - ratio * left))


@compiled
def _economise(plant: Row, w_per_k: float, haste: float) -> None:
    """It precools the return water with the basin's, and is bypassed to hold the setpoint."""
    colder_k = plant.return_c - plant.condenser_c
    wanted = colder_k > (_ECONOMISER_OFF_K if plant.economising else _ECONOMISER_ON_K)
    plant.dwell_s -= haste
    if wanted != (plant.economising > 0) and plant.dwell_s <= 0:
        plant.economising, plant.dwell_s = wanted, _ECONOMISER_DWELL_S
    drop_k = min(plant.effectiveness * colder_k, plant.return_c - plant.chilled_setpoint_c)
    plant.economiser_w = plant.economising * w_per_k * max(drop_k, 0.0)


@compiled
def _reject(plant: Row, heat_w: float, haste: float) -> None:
    """The fans run as fast as holds the basin at its setpoint, and under that a bypass opens."""
    most_w = plant.tower_w * max(_enthalpy(plant.condenser_c) - _enthalpy(plant.wet_bulb_c), 1e-9)
    over_j = plant.basin_j_per_k * (plant.condenser_c - plant.condenser_setpoint_c)
    rejected_w = min(max(heat_w + over_j / _TOWER_TAU_S, 0.0), most_w)
    air = (rejected_w / most_w) ** (1 / 0.8)
    plant.tower_fan = max(air - _NATURAL_DRAUGHT, 0.0) / (1 - _NATURAL_DRAUGHT)
    plant.tower_fan_w = _TOWER_FAN_SHARE * _TOWER_LOAD * plant.design_w * plant.tower_fan**3
    plant.condenser_c += haste * (heat_w - rejected_w) / plant.basin_j_per_k
    plant.rejected_j += rejected_w + plant.tower_fan_w


@compiled
def _enthalpy(saturated_c: float) -> float:
    return math.exp(_ENTHALPY_PER_K * saturated_c)

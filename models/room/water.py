"""The plant room as measured, and its curves as learned from that.

Each meter teaches its own machines. With only one for the whole plant, that teaches them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from coldaisle.base.arrays import Floats, fill, group_max, missing, smooth
from coldaisle.config.actuators import PLANT_KINDS
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Metered, Role
from coldaisle.models.parameters import Parameter, Parameters, ParameterState
from coldaisle.models.room.air import ZoneAir, running_room
from coldaisle.models.room.physics import Room
from coldaisle.models.room.plant import FLOW_RANGE, RATED_RISE_K, WATER_J_PER_L_K, Duty, PlantCurves
from coldaisle.models.snapshot import Snapshot

_SMOOTHING_TAU_S, _LOAD_TAU_S, _WINDOW_S = 45.0, 300.0, 240.0
# What stands in for a point that the plant does not have.
_WET_BULB_C, _APPROACH_K, _PRESSURE_KPA, _CHILLED_C = 18.0, 6.0, 100.0, 10.0
_LEAST_RISE_K = 1.0
_FLOWS = np.geomspace(*FLOW_RANGE, 60)
_LEAST_LOAD = 0.02
# Water this far over its setpoint shows a machine at its limit.
_AT_LIMIT_K = 0.4
# The curves' least error, as a share of a meter and of a temperature.
_ERROR, _ERROR_K = 0.08, 0.3
# Of the capacity: a draw well under this is as good as none.
_LEAST_DRAW = 0.006
# A loop holds about a minute of its full load for each K. Its drift is heat that no meter shows.
_STORED_S_PER_K = 60.0
# Each figure's deviation and reach. Those with `log_` are learned as logarithms.
_DOUBTS = {
    "log_cop": (0.35, 1.5),
    "log_idle_w": (0.6, 3.0),
    "gain_per_k": (0.015, 0.05),
    "loss_per_k": (0.01, 0.04),
    "log_approach_k": (0.35, 1.5),
    "log_tower_w": (0.7, 3.0),
    "effectiveness": (0.08, 0.22),
    "log_coil_k": (0.3, 1.5),
    "log_condenser_pump_w": (0.6, 4.0),
    "log_pump_w_per_hydraulic_w": (0.4, 2.0),
    "log_mains_kpa": (0.7, 3.0),
}
_DRIFT_PER_DAY = 0.25


@dataclass(frozen=True)
class Water:
    """Smoothed. Each has one item, or none with no plant. NaN where nothing tells."""

    chilled_c: Floats
    return_c: Floats
    condenser_c: Floats
    wet_bulb_c: Floats
    pressure_kpa: Floats
    chillers: Floats
    economising: Floats
    chillers_w: Floats
    towers_w: Floats
    pumps_w: Floats
    building_w: Floats
    metered_load_w: Floats
    load_share: Floats
    """Of the heat of the zones that it serves, what reaches the water."""
    valve: Floats
    """For each zone: the most open, from 0 to 1."""

    def with_stand_ins(self) -> "Water":
        wet_bulb_c = fill(self.wet_bulb_c, _WET_BULB_C)
        return replace(
            self,
            chilled_c=fill(self.chilled_c, _CHILLED_C),
            wet_bulb_c=wet_bulb_c,
            condenser_c=fill(self.condenser_c, wet_bulb_c + _APPROACH_K),
            pressure_kpa=fill(self.pressure_kpa, _PRESSURE_KPA),
        )


@dataclass(frozen=True)
class WaterState:
    water: Water
    learned: ParameterState
    opened: Water
    """As it was when the present window began."""
    open_s: float = 0.0


def coil_load(room: Room, air: ZoneAir, water: Water) -> Floats:
    """For each zone, as a share of the rated heat of the units that run."""
    load: Floats = np.maximum(water.load_share * air.heat_w / room.capacity_w, _LEAST_LOAD)
    return load


def coil_flow(curves: PlantCurves, room: Room, air: ZoneAir, water: Water) -> tuple[Floats, Floats]:
    """For each zone: the share of its rated water that it must be taking, by the model.

    With it, how far the model still falls short of the water's real span, if no flow will do.
    """
    load, rows = coil_load(room, air, water), np.arange(len(air.fan))
    air_k = room.coil_drop_k(load * room.capacity_w, air.fan)
    over_k = curves.coil_span_k(load, air.fan, _FLOWS[:, None], air_k)
    over_k = over_k - (air.supply_c + air_k - water.chilled_c)
    after = np.clip((over_k > 0).sum(axis=0), 1, len(_FLOWS) - 1)
    low_k, high_k = over_k[after - 1, rows], over_k[after, rows]
    way = np.clip(low_k / (low_k - high_k), 0, 1)
    return _FLOWS[after - 1] * (_FLOWS[1] / _FLOWS[0]) ** way, low_k + way * (high_k - low_k)


class WaterLearner:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._prior = layout, PlantCurves.prior(layout)
        self._count = count = len(self._prior.capacity_w)
        figures = []
        for name, (sd, reach) in _DOUBTS.items():
            prior = getattr(self._prior, name.removeprefix("log_"))
            prior = np.log(prior) if name.startswith("log_") else prior
            figures.append(Parameter(name, prior, sd, _DRIFT_PER_DAY * sd, reach))
        self.parameters = Parameters(["plant"] * count, figures)
        self._setpoints = [[a.kind is kind for a in layout.actuators] for kind in PLANT_KINDS]
        unread = dict.fromkeys(Water.__dataclass_fields__, missing(count))
        unread |= {"load_share": np.ones(count), "valve": missing(len(layout.zones))}
        self.water = self._opened = Water(**unread)
        self._open_s = 0.0

    @property
    def state(self) -> WaterState:
        return WaterState(self.water, self.parameters.state, self._opened, self._open_s)

    @state.setter
    def state(self, state: WaterState) -> None:
        self.water, self.parameters.state = state.water, state.learned
        self._opened, self._open_s = state.opened, state.open_s

    def curves(self, mean: Floats | None = None) -> PlantCurves:
        columns = (self.parameters.state.mean if mean is None else mean).T
        figures = {
            name.removeprefix("log_"): np.exp(each) if name.startswith("log_") else each
            for name, each in zip(_DOUBTS, columns, strict=True)
        }
        for name in ("gain_per_k", "loss_per_k"):
            figures[name] = np.maximum(figures[name], 0)
        has_economiser = self._prior.effectiveness > 0
        figures["effectiveness"] = np.clip(figures["effectiveness"], 0.1, 0.97) * has_economiser
        return replace(self._prior, **figures)

    def review(
        self, span_s: float, snapshot: Snapshot, room: Room, air: ZoneAir, learning: bool
    ) -> None:
        if not self._count:
            return
        self.water = self._measure(span_s, snapshot, air)
        self._open_s += span_s
        if self._open_s >= _WINDOW_S:
            if learning:
                self._learn(snapshot, running_room(room, air.running_share), air)
            self._opened, self._open_s = self.water, 0.0

    def _measure(self, span_s: float, snapshot: Snapshot, air: ZoneAir) -> Water:
        layout, value, was = self._layout, snapshot.sensors.value, self.water

        def total(role: Role, owner: int = 0) -> Floats:
            index, owners = layout.sensors_with(role)
            mine = value[index[owners == owner]]
            return np.array([mine.sum() if len(mine) else np.nan])

        chilled_c, return_c = total(Role.SUPPLY_WATER), total(Role.RETURN_WATER)
        load_w = total(Role.WATER_FLOW) / 60 * WATER_J_PER_L_K * (return_c - chilled_c)
        share = np.clip(load_w / max(air.heat_w @ layout.zone_on_water, 1.0), _LEAST_LOAD, 1.5)
        index, unit = layout.sensors_with(Role.VALVE)
        read = (
            chilled_c,
            return_c,
            total(Role.CONDENSER_WATER),
            total(Role.WET_BULB),
            total(Role.WATER_PRESSURE),
            total(Role.CHILLER_RUNNING),
            total(Role.ECONOMISING),
            *(total(Role.COOLING_POWER, of) for of in (*list(Metered)[1:], Metered.BUILDING)),
            load_w,
            share,
            group_max(value[index] / 100, layout.unit_zone[unit], len(layout.zones)),
        )
        keep = np.exp(-span_s / _SMOOTHING_TAU_S)
        pairs = zip(vars(was).values(), read, strict=True)
        # What is unread now must not pass for what it last read.
        water = Water(*(smooth(old, new, keep) + 0 * new for old, new in pairs))
        return replace(
            water, load_share=smooth(was.load_share, share, np.exp(-span_s / _LOAD_TAU_S))
        )

    def _learn(self, snapshot: Snapshot, room: Room, air: ZoneAir) -> None:
        water, before, on_water = self.water, self._opened, self._layout.zone_on_water
        usual, capacity_w = water.with_stand_ins(), self._prior.capacity_w
        zone_w = air.heat_w * on_water
        measured_w = np.where(on_water, air.measured_heat_w, 0).sum() * 0 + zone_w.sum()
        load_w = fill(water.metered_load_w, measured_w)
        # A machine that has just started or stopped is in no steady state.
        switched = np.abs(fill(water.chillers - before.chillers, 0.0))
        switched += np.abs(fill(water.economising - before.economising, 0.0))
        load_w = np.where((load_w > _LEAST_LOAD * capacity_w) & (switched < 0.1), load_w, np.nan)
        drift_k = np.abs(water.chilled_c - before.chilled_c)
        stored = drift_k * _STORED_S_PER_K / self._open_s * capacity_w / load_w

        def rise_k(curves: PlantCurves) -> Floats:
            flow, _ = coil_flow(curves, room, air, water)
            each_k = RATED_RISE_K * coil_load(room, air, water) / flow
            return np.array([zone_w.sum() / (zone_w / each_k).sum()])

        def duty(curves: PlantCurves) -> Duty:
            measured_k = np.maximum(water.return_c - water.chilled_c, _LEAST_RISE_K)
            return Duty(
                load_w,
                load_w / fill(measured_k, rise_k(curves)),
                water.chilled_c,
                usual.condenser_c,
                usual.wet_bulb_c,
                usual.pressure_kpa,
                fill(water.chillers, np.ceil(load_w / curves.chiller_w)),
                fill(water.economising, 0.0),
            )

        def observe(
            measured: Floats, model: Callable[[PlantCurves], Floats], noise: Floats
        ) -> None:
            self._observe(measured + 0 * load_w, model, noise)

        observe(water.return_c - water.chilled_c, rise_k, 3 * _ERROR_K + 2 * drift_k)
        # A machine shows its limit only where it misses its setpoint, or beats the model.
        chilled_c, condenser_c, _ = (
            np.fmax.reduce(snapshot.actuators.value[mine], initial=np.nan)
            for mine in self._setpoints
        )
        alone = np.where((water.chillers < 0.1) & (water.economising > 0.9), 0.0, np.nan)
        limits: list[tuple[Floats, float, Callable[[PlantCurves], Floats]]] = [
            (
                water.condenser_c,
                condenser_c,
                lambda c: c.coldest_condenser_c(load_w, water.wet_bulb_c),
            ),
            (
                water.chilled_c + alone,
                chilled_c,
                lambda c: c.economised_c(water.return_c, water.condenser_c),
            ),
        ]
        tower_drift_k = np.abs(water.condenser_c - before.condenser_c)
        for read_c, setpoint_c, least_c in limits:
            telling = (read_c > setpoint_c + _AT_LIMIT_K) | (read_c < least_c(self.curves()))
            noise_k = _ERROR_K + 2 * (drift_k + tower_drift_k)
            observe(np.where(telling, read_c, np.nan), least_c, noise_k)

        def logged(power_w: Floats) -> Floats:
            return np.asarray(np.log(power_w + _LEAST_DRAW * capacity_w))

        def modelled(power_w: Callable[[PlantCurves, Duty], Floats], curves: PlantCurves) -> Floats:
            return logged(power_w(curves, duty(curves)))

        running = np.where(water.chillers < 0.5, np.nan, 0.0)
        parts = np.array((water.chillers_w, water.towers_w, water.pumps_w))
        whole_w = np.where(np.isnan(parts).all() and on_water.all(), water.building_w, np.nan)
        for read_w, power_w, doubt in (
            (water.chillers_w + running, PlantCurves.chillers_w, stored),
            (water.towers_w, PlantCurves.towers_w, stored + tower_drift_k + 0.15),
            (water.pumps_w, PlantCurves.pumps_w, stored / 2),
            (whole_w, PlantCurves.power_w, stored),
        ):
            observe(logged(read_w), partial(modelled, power_w), _ERROR + doubt)
        self.parameters.observe(self._open_s, missing(1), np.zeros((1, len(_DOUBTS))), missing(1))

    def _observe(
        self, measured: Floats, model: Callable[[PlantCurves], Floats], noise: Floats
    ) -> None:
        if not np.isfinite(measured + noise).all():
            return
        mean, nudge = self.parameters.state.mean, 1e-4
        predicted = model(self.curves())
        nudged = [model(self.curves(mean + step)) for step in nudge * np.eye(len(_DOUBTS))]
        self.parameters.observe(
            0.0, measured - predicted, (np.array(nudged).T - predicted) / nudge, noise
        )

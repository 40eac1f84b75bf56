"""Each zone's air or coolant as measured, and where it departs from the room model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coldaisle.base.arrays import (
    Bools,
    Floats,
    Ints,
    fill,
    group_max,
    group_mean,
    group_min,
    group_sum,
    missing,
    smooth,
)
from coldaisle.config.actuators import MOVERS, SETPOINT
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.models.hall_power import ZoneMeters, server_heat_w
from coldaisle.models.room.physics import AIR_J_PER_M3_K, AIR_SPARE, RATED_OUTSIDE_C, Room
from coldaisle.models.snapshot import Snapshot

_SMOOTHING_TAU_S = 60.0
_OFFSET_TAU_S = 300.0
_PEAK_TAU_S, _FADING_TAU_S = 1800.0, 3600.0
# Air this far above where its setpoint should have brought it means that cooling has run out.
_SATURATED_K = 1.5
# Air this far above its usual place is the first sign of that.
_SLIPPING_K = 0.5
# The hottest inlet this far over its usual rise shows that the servers draw all the air supplied,
# as behind clogged filters. They are then believed to draw up to so many times the modelled air.
_STARVED_K, _MOST_DRAWN = 0.4, 1.25
_LOST_AIR_K = 1.5
# What is allowed for recirculation where no inlet is measured.
_UNMEASURED_RISE_K = 5.0
# A CDU that delivers less than this share of its rated flow has stopped, whatever it says.
_STOPPED_FLOW = 0.05
# A held unit that cools its air by less has been switched off.
_RESTING_DROP_K = 2.0


@dataclass(frozen=True)
class ZoneAir:
    """For each zone, smoothed. NaN where nothing tells."""

    time_s: float
    setpoint_c: Floats
    fan: Floats
    """Share of full speed, on the units that run."""
    running_share: Floats
    dependable_share: Floats
    """Of what runs, the part that is not held for maintenance."""
    heat_w: Floats
    measured_heat_w: Floats
    """Not smoothed, and NaN rather than a stand-in."""
    peak_heat_w: Floats
    """A fading maximum: what airflow must be ready for. It is more where the air was short."""
    low_heat_w: Floats
    drawn_flow: Floats
    """The fan speed that covers what the servers draw. Not smoothed, and NaN if not measured."""
    ample_flow: Floats
    """The one that covers `peak_heat_w`, with air to spare. 0 in a loop."""
    supply_c: Floats
    return_c: Floats
    inlet_c: Floats
    """The hottest."""
    rise_k: Floats
    """Hottest inlet over supply, less what a shortage of air explains."""
    expected_c: Floats
    """Where the setpoint should have brought the air that it governs."""
    offset_k: Floats
    """That air, over `expected_c`."""
    latest_offset_k: Floats
    """The same, not smoothed."""
    least_offset_k: Floats
    """The same, for the running unit with the coldest supply."""
    usual_offset_k: Floats
    """What a sensor's error or a unit's droop accounts for."""
    drop_k: Floats
    """Return over supply, less what heat and airflow explain."""
    slow_supply_c: Floats
    outside_c: Floats
    supply_lost: Bools
    """It has supply sensors but none is trusted, so `supply_c` rests on a stand-in."""
    behind: Bools
    """It has been saturated, and has not yet caught up."""

    @property
    def saturated(self) -> Bools:
        return self.offset_k > _SATURATED_K

    @property
    def slipping(self) -> Bools:
        """The units have lately begun to fall behind their setpoint."""
        return np.fmax(self.offset_k, self.latest_offset_k) - self.usual_offset_k > _SLIPPING_K

    @property
    def all_slipping(self) -> Bools:
        """Not just one weak unit, which its peers could make up for."""
        return self.slipping & ~(self.least_offset_k < self.latest_offset_k / 2)

    @property
    def short(self) -> Bools:
        """Of cooling, lately or for long."""
        return self.slipping | self.saturated

    @property
    def warming_k_per_s(self) -> Floats:
        # A first-order filter trails a ramp by its time constant.
        return (self.supply_c - self.slow_supply_c) / (_OFFSET_TAU_S - _SMOOTHING_TAU_S)


def running_room(room: Room, running_share: Floats) -> Room:
    """The room with its standby units left out."""
    return replace(
        room,
        capacity_w=room.capacity_w * running_share,
        airflow_m3_s=room.airflow_m3_s * running_share,
        fan_w=room.fan_w * running_share,
        plate_k_per_w=room.plate_k_per_w / running_share,
    )


def hottest_inlet_c(layout: Layout, snapshot: Snapshot) -> Floats:
    index, zone = layout.inlet_sensors
    return group_max(snapshot.sensors.value[index], zone, len(layout.zones))


def lost_air(layout: Layout, snapshot: Snapshot, air: ZoneAir) -> Bools:
    """Inlets have leapt past their aim with no warmer supply, as when a fan stops unreported."""
    index, unit = layout.sensors_with(Role.SUPPLY)
    supply_c = group_max(snapshot.sensors.value[index], layout.unit_zone[unit], len(layout.zones))
    usual_c = np.maximum(supply_c + air.rise_k + _LOST_AIR_K, layout.zone_aim_c)
    lost: Bools = (hottest_inlet_c(layout, snapshot) > usual_c) & ~layout.zone_is_liquid
    return lost


def supply_floor_c(layout: Layout, snapshot: Snapshot) -> Floats:
    """The coldest supply that stays dry. NaN for air where no dew point is read."""
    index, zone = layout.sensors_with(Role.DEW_POINT)
    zones = layout.site.zones.values()
    margin_k = np.array(
        [z.dew_point_lead_k if z.medium == "liquid" else z.dew_point_margin_k for z in zones]
    )
    worst_c = np.array([z.dew_point_max_c if z.medium == "liquid" else np.nan for z in zones])
    dew_point_c = group_max(snapshot.sensors.value[index], zone, len(margin_k))
    floor_c: Floats = fill(dew_point_c, worst_c) + margin_k
    return floor_c


class ZoneAirTracker:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._zones = len(layout.zones)
        units = layout.site.units.values()
        self._unit_w = np.array([unit.capacity_kw for unit in units], float)
        rated = [unit.rated_flow_l_min if unit.medium == "liquid" else 0 for unit in units]
        self._stopped_l_min = _STOPPED_FLOW * np.array(rated, float)
        self._unmeasured_rise_k = _UNMEASURED_RISE_K * ~layout.zone_is_liquid
        on_return = np.array([unit.controls == "return" for unit in units], float)
        self.on_return: Bools = group_max(on_return, layout.unit_zone, self._zones) > 0
        self._meters = ZoneMeters(layout)
        sensed = layout.unit_zone[layout.sensors_with(Role.SUPPLY)[1]]
        self._has_supply = np.isin(np.arange(self._zones), sensed)
        self._setpoints, self._flows = layout.reach([SETPOINT]), layout.reach(MOVERS.values())
        blanks: list[Any] = [*(missing(self._zones) for _ in range(22)), self._has_supply]
        blanks.append(np.zeros(self._zones, bool))
        self.state = ZoneAir(np.nan, *blanks)

    def update(self, snapshot: Snapshot, room: Room, held: Bools | bool = False) -> ZoneAir:
        """`held` are the units that are held for maintenance."""
        was = self.state
        step_s = np.inf if np.isnan(was.time_s) else snapshot.time_s - was.time_s

        quick, slow, peaking, fading = np.exp(
            -step_s / np.array([_SMOOTHING_TAU_S, _OFFSET_TAU_S, _PEAK_TAU_S, _FADING_TAU_S])
        )
        flag = self._by_unit(snapshot, Role.RUNNING)
        running = (flag != 0) & (self._by_unit(snapshot, Role.UNIT_ALARM) != 1)
        unit_drop_k = self._by_unit(snapshot, Role.RETURN) - self._by_unit(snapshot, Role.SUPPLY)
        running &= ~(held & np.isnan(flag) & (unit_drop_k < _RESTING_DROP_K))
        running &= ~(self._by_unit(snapshot, Role.FLOW) < self._stopped_l_min)
        running_share = self._unit_total(self._unit_w * running) / self._unit_total(self._unit_w)
        dependable_share = self._unit_total(self._unit_w * (running & np.logical_not(held)))
        dependable_share /= self._unit_total(self._unit_w * running)
        running_share = np.clip(running_share, 0.05, 1)
        room = running_room(room, running_share)
        setpoint_c = self._setting(snapshot, *self._setpoints)
        fan = np.clip(fill(self._setting(snapshot, *self._flows) / 100, 1.0), 0.05, 1)
        supplies_c, returns_c = (
            np.where(running, self._by_unit(snapshot, role), np.nan)
            for role in (Role.SUPPLY, Role.RETURN)
        )
        zone_of = self._layout.unit_zone, self._zones
        supply_c, return_c = group_mean(supplies_c, *zone_of), group_mean(returns_c, *zone_of)
        inlet_c = hottest_inlet_c(self._layout, snapshot)
        air_heat_w = np.maximum(return_c - supply_c, 0) * AIR_J_PER_M3_K * room.airflow_m3_s * fan
        heat_w, measured_heat_w = self._heat_w(snapshot, air_heat_w, room)
        heat_w = smooth(was.heat_w, heat_w, quick)
        supply_lost = self._has_supply & np.isnan(supply_c)

        governed_c = np.where(self.on_return, return_c, supply_c)
        tau_s = np.where(self.on_return, room.return_tau_s, room.supply_tau_s)
        expected_c = smooth(was.expected_c, setpoint_c, np.exp(-step_s / tau_s))
        coil_k = room.coil_drop_k(heat_w, fan)
        drop_k = smooth(was.drop_k, return_c - supply_c - coil_k, slow)
        for stand_in_c in (
            np.where(self.on_return, np.fmax(return_c, expected_c) - coil_k, expected_c),
            inlet_c - self._unmeasured_rise_k,
        ):
            supply_c = fill(supply_c, stand_in_c)
        starved_k = room.starved_rise_k(heat_w, fan)
        starved = inlet_c - supply_c - was.rise_k > _STARVED_K
        drawn = room.drawn_flow(heat_w)
        understated = np.clip(starved * fan / np.where(drawn > 0, drawn, np.inf), 1, _MOST_DRAWN)
        # The hottest inlet's sensor may be lost or stuck, so relief is believed only slowly.
        # That would ratchet on noise, so the readings are smoothed first.
        smooth_supply_c = smooth(was.supply_c, supply_c, quick)
        rise_k = smooth(was.inlet_c, inlet_c, quick) - smooth_supply_c - starved_k
        rise_k[np.isnan(inlet_c)] = np.nan
        rise_k = smooth(was.rise_k, rise_k, np.where(rise_k < was.rise_k, fading, slow))
        rise_k = fill(rise_k, self._unmeasured_rise_k)
        inlet_c = fill(inlet_c, supply_c + rise_k + starved_k)
        outside_c = snapshot.sensors.value[self._layout.sensors_with(Role.OUTSIDE)[0]]
        outside_c = np.full(self._zones, outside_c[0] if len(outside_c) else RATED_OUTSIDE_C)
        peak_heat_w = np.maximum(understated * heat_w, smooth(was.peak_heat_w, heat_w, peaking))
        offset_k = smooth(was.offset_k, governed_c - expected_c, quick)
        keep = np.where(offset_k < was.usual_offset_k, slow, fading)
        self.state = ZoneAir(
            time_s=snapshot.time_s,
            setpoint_c=setpoint_c,
            fan=fan,
            running_share=running_share,
            dependable_share=np.where(dependable_share > 0.05, dependable_share, 1),
            heat_w=heat_w,
            measured_heat_w=measured_heat_w,
            peak_heat_w=peak_heat_w,
            low_heat_w=np.minimum(heat_w, smooth(was.low_heat_w, heat_w, fading)),
            drawn_flow=np.maximum(room.drawn_flow(measured_heat_w), understated * drawn * starved),
            ample_flow=AIR_SPARE * room.drawn_flow(peak_heat_w),
            supply_c=smooth_supply_c,
            return_c=smooth(was.return_c, return_c, quick) + 0 * return_c,
            inlet_c=smooth(was.inlet_c, inlet_c, quick),
            rise_k=rise_k,
            expected_c=expected_c,
            offset_k=offset_k,
            latest_offset_k=governed_c - expected_c,
            least_offset_k=group_min(supplies_c, *zone_of) - expected_c,
            usual_offset_k=np.maximum(smooth(was.usual_offset_k, offset_k, keep), 0),
            drop_k=drop_k,
            slow_supply_c=smooth(was.slow_supply_c, supply_c, slow),
            outside_c=smooth(was.outside_c, outside_c, slow),
            supply_lost=supply_lost,
            behind=offset_k > np.where(was.behind, _SLIPPING_K, _SATURATED_K),
        )
        return self.state

    def _heat_w(self, snapshot: Snapshot, air_w: Floats, room: Room) -> tuple[Floats, Floats]:
        """To plan with, and as measured: from its servers, else its meters, else its air."""
        layout, meters, power_w = self._layout, self._meters, snapshot.gpus.power_w
        servers_w, measured_w = server_heat_w(layout, power_w)
        if meters.has_servers.all():
            return servers_w, measured_w
        unlisted_w = np.where(meters.has_it, meters.it_w(snapshot.sensors.value), air_w)
        assumed_w = fill(fill(unlisted_w, air_w), room.capacity_w / 2)
        return (
            np.where(meters.has_servers, servers_w, assumed_w),
            np.where(meters.has_servers, measured_w, unlisted_w),
        )

    def _setting(self, snapshot: Snapshot, actuator: Ints, zone: Ints) -> Floats:
        return group_mean(snapshot.actuators.value[actuator], zone, self._zones)

    def _by_unit(self, snapshot: Snapshot, role: Role) -> Floats:
        index, unit = self._layout.sensors_with(role)
        values = missing(len(self._unit_w))
        values[unit] = snapshot.sensors.value[index]
        return values

    def _unit_total(self, values: Floats) -> Floats:
        # The small addend makes a zone with no units count as fully running.
        return group_sum(values, self._layout.unit_zone, self._zones) + 1e-9

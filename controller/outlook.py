"""Condenses the estimates of every GPU and zone into the planner's request."""

from dataclasses import replace

import numpy as np

from coldaisle.config.arrays import Floats, group_max, group_mean, group_sum, spread
from coldaisle.config.envelope import envelope_of
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.controller.groups import Groups
from coldaisle.controller.plan import GroupOutlook, ZoneOutlook
from coldaisle.models.room import RATED_OUTSIDE_C, Room
from coldaisle.models.snapshot import Snapshot
from coldaisle.models.throttle import ThermalEstimate
from coldaisle.models.zone_air import ZoneAir, running_room

# Under the aim, for sensor rounding and the swing between two plans.
_INLET_SPARE_K = 0.5
_TRIP_SPARE_K = 1.5
# One sick GPU is slowed by the allocator; it is not worth cooling a whole zone for.
_HOT_SHARE = 0.02
_FAR_K = 200.0


def able_room(room: Room, air: ZoneAir) -> Room:
    """The room as it is now: less its standby units, and with only the capacity that it shows."""
    room = running_room(room, air.running_share)
    removed_w = air.heat_w - room.heat_capacity_j_per_k * air.warming_k_per_s
    shown_w = np.clip(removed_w, 0.05 * room.capacity_w, np.maximum(room.capacity_w, air.heat_w))
    # Air that is at its setpoint proves that the present heat can be removed.
    proven_w = np.maximum(room.capacity_w, 1.1 * air.heat_w)
    return replace(room, capacity_w=np.where(air.saturated, shown_w, proven_w))


def zone_outlook(
    layout: Layout,
    snapshot: Snapshot,
    room: Room,
    air: ZoneAir,
    on_return: Floats,
    setpoint_c: Floats,
    gpu_w: Floats,
) -> ZoneOutlook:
    """`gpu_w` is each GPU's smoothed draw, and `setpoint_c` each zone's in the planner's terms."""
    count, zones = len(layout.zones), layout.site.zones.values()
    envelopes = [envelope_of(zone) for zone in zones]
    aim_c = np.array([envelope.inlet_max_c for envelope in envelopes])
    trip_c = np.array([envelope.inlet_trip_c for envelope in envelopes])
    index, owner = layout.sensors_with(Role.DEW_POINT)
    dew_point_c = group_max(snapshot.sensors.value[index], owner, count)
    floor_c = dew_point_c + np.array([zone.dew_point_margin_k for zone in zones])

    coil_k = on_return * room.coil_drop_k(air.heat_w, air.fan)
    supply_c = np.where(np.isnan(air.supply_c), setpoint_c - coil_k, air.supply_c)
    offset_k = np.where(air.saturated, 0, np.nan_to_num(air.offset_k))
    offset_k -= on_return * np.nan_to_num(air.drop_k)
    # With no setpoint to read, the planner's stand-in for one is the supply itself.
    offset_k = np.where(np.isnan(air.setpoint_c), supply_c - setpoint_c + coil_k, offset_k)
    servers_w = group_sum(layout.server_rest_w, layout.server_zone, count)
    rest_w = np.where(group_sum(gpu_w, layout.gpu_zone, count) > 0, servers_w, air.heat_w)
    return ZoneOutlook(
        supply_c=supply_c,
        offset_k=offset_k,
        rise_k=air.rise_k,
        outside_c=np.nan_to_num(air.outside_c, nan=RATED_OUTSIDE_C),
        rest_w=rest_w,
        peak_heat_w=air.peak_heat_w,
        on_return=on_return,
        inlet_aim_c=aim_c - _INLET_SPARE_K,
        inlet_limit_c=np.maximum(trip_c - _TRIP_SPARE_K, (aim_c + trip_c) / 2),
        supply_floor_c=np.nan_to_num(floor_c, nan=-_FAR_K),
    )


def group_outlook(
    layout: Layout,
    groups: Groups,
    thermal: ThermalEstimate,
    inlet_c: Floats,
    gpu_w: Floats,
    top_draw_w: Floats,
    needed_clock: Floats,
) -> GroupOutlook:
    """`top_draw_w` and `needed_clock` have a row for each step and a column for each GPU."""
    headroom_k = thermal.steady_headroom_k(gpu_w)
    hot = groups.nearly_lowest(headroom_k, _HOT_SHARE)
    k_per_w = thermal.steady_k_per_w(gpu_w)[hot]
    at_zero_k = headroom_k[hot] + k_per_w * gpu_w[hot] + spread(inlet_c, groups.zone, 0.0)
    own_share = gpu_w[hot] / np.maximum(groups.total(gpu_w), 1)
    return GroupOutlook(
        top_draw_w=np.array([groups.total(row) for row in top_draw_w]).T,
        needed_clock=np.array(
            [group_mean(row, groups.of_gpu, groups.count) for row in needed_clock]
        ).T,
        hot_headroom_k=np.nan_to_num(at_zero_k - layout.site.control.thermal_margin_k, nan=_FAR_K),
        hot_k_per_w=np.nan_to_num(k_per_w * own_share),
    )

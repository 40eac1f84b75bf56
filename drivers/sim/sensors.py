"""What healthy sensors and metrics pages show of the machinery."""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Codes, Floats, Ints, group_sum, missing
from coldaisle.config.feeds import Outage
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import THERMOMETERS, Metered, Role
from coldaisle.drivers.sim.controls import CoolingPanel, GpuPanel, RouterPanel
from coldaisle.drivers.sim.machinery import Machinery
from coldaisle.drivers.sim.router import FOUND_WEIGHT
from coldaisle.drivers.sim.serving import LENGTH_EDGES, QUEUE_EDGES_S, TPOT_EDGES_S, TTFT_EDGES_S
from coldaisle.models.snapshot import (
    ActuatorReadings,
    GpuReadings,
    Holder,
    LatencyCounters,
    LengthCounters,
    Quality,
    SensorReadings,
    ServingReadings,
    Snapshot,
    SteeringReadings,
)

METERS: tuple[Role, ...] = (Role.UNIT_POWER, Role.BUDGET_POWER, Role.COOLING_POWER, Role.FLOW)
METERS += (Role.WATER_FLOW, Role.WATER_PRESSURE, Role.FEED_CURRENT)
_ALWAYS_YES = (Role.ENABLE, Role.ONLINE, Role.HEARTBEAT_ARMED, Role.PLANT_ENABLE, Role.FEED_MODULE)
_GPU_NOISE_K, _GPU_POWER_NOISE = 0.3, 0.01
_AIR_NOISE_K, _METER_NOISE, _PROBE_TAU_S = 0.1, 0.005, 10.0
_VALVE_NOISE = 0.005
_POWER_FACTOR = 0.99


@dataclass(frozen=True)
class PlantRoomReadings:
    """What the plant's own sensors show."""

    supply_c: float
    return_c: float
    wet_bulb_c: float
    chillers_running: int
    valve_open: Floats
    """For each cooling unit, from 0 to 1."""


def in_roles(layout: Layout, roles: tuple[Role, ...]) -> Bools:
    return np.array([sensor.role in roles for sensor in layout.sensors], bool)


class Instruments:
    def __init__(self, layout: Layout, machinery: Machinery, seed: int) -> None:
        self._layout, self._machinery = layout, machinery
        self._rng = np.random.default_rng([seed, 4])
        self._uuid = np.array(
            [f"GPU-{i:08x}-51a0-4000-8000-000000000000" for i in range(layout.gpu_count)], "U48"
        )
        self._thermometer, self._meter = in_roles(layout, THERMOMETERS), in_roles(layout, METERS)
        self._resolution = np.where(
            self._thermometer | in_roles(layout, (Role.FEED_CURRENT,)), 0.1, 1.0
        )
        self._valve = in_roles(layout, (Role.VALVE,))
        returns, units = layout.sensors_with(Role.RETURN)
        self._resolution[returns[machinery.room.units["on_return"][units] > 0]] = 1.0
        self.fixed = in_roles(layout, _ALWAYS_YES).astype(float)
        self._inlet_server = _inlet_servers(layout, machinery.servers["recirculation_k"])
        self._probes, self._probed_s = self._true_points(), 0.0
        engines = machinery.fleet.engines
        self._pool_size = np.bincount(engines["pool"])[engines["pool"]]
        self._ttft = _Histogram(TTFT_EDGES_S, engines["ttft_s"])
        self._tpot = _Histogram(TPOT_EDGES_S, engines["tpot_s"])
        self._queue = _Histogram(QUEUE_EDGES_S, engines["ttft_s"], lower_share=0.5)

    def read(
        self, time_s: float, cooling: CoolingPanel, caps: GpuPanel, router: RouterPanel
    ) -> Snapshot:
        count = len(cooling.value)
        actuators = ActuatorReadings(
            cooling.value.copy(),
            np.zeros(count),
            _good(count),
            _holder(cooling.held),
            cooling.writes_last_day.copy(),
        )
        return Snapshot(
            time_s,
            self._gpus(caps),
            self._points(time_s),
            actuators,
            self._serving(),
            self._steering(router),
        )

    def read_plant_room(self) -> PlantRoomReadings:
        room = self._machinery.room
        plant, noisy = room.plant_room.plant[0], self._rng.normal
        true_c = [plant[name] for name in ("supply_c", "return_c", "wet_bulb_c")]
        supply_c, return_c, bulb_c = np.round(noisy(true_c, _AIR_NOISE_K), 1).tolist()
        valves = np.clip(np.round(noisy(room.units["valve_open"], _VALVE_NOISE), 2), 0, 1)
        return PlantRoomReadings(supply_c, return_c, bulb_c, int(plant["running"]), valves)

    def _gpus(self, caps: GpuPanel) -> GpuReadings:
        gpus, layout = self._machinery.gpus, self._layout
        noise = self._rng.standard_normal((3, len(gpus)))
        core_c = np.rint(gpus["core_c"] + _GPU_NOISE_K * noise[0])
        memory_c = np.rint(gpus["memory_c"] + _GPU_NOISE_K * noise[1])
        steps = np.floor((1 - gpus["clock"]) * layout.gpu_max_mhz / layout.gpu_step_mhz + 0.999)
        return GpuReadings(
            uuid=self._uuid,
            age_s=np.zeros(len(gpus)),
            quality=_good(len(gpus)),
            temp_c=core_c,
            memory_c=memory_c,
            margin_k=np.minimum(
                layout.gpu_throttle_c - core_c, layout.gpu_memory_limit_c - memory_c
            ),
            power_w=gpus["power_w"] * (1 + _GPU_POWER_NOISE * noise[2]),
            clock_mhz=np.maximum(
                layout.gpu_max_mhz - steps * layout.gpu_step_mhz, layout.gpu_min_mhz
            ),
            utilization=np.rint(gpus["busy"] * 100) / 100,
            throttling=gpus["throttling"].copy(),
            cap_w=caps.cap_w,
            enforced_cap_w=caps.cap_w,
            found_cap_w=layout.gpu_max_w,
            ceiling_mhz=caps.ceiling_mhz,
            others_clock_mhz=missing(layout.gpu_count),
            holder=_holder(caps.held),
            applied_sequence=np.full(len(gpus), caps.sequence),
        )

    def _points(self, time_s: float) -> SensorReadings:
        true = self._true_points()
        remaining = self._thermometer * math.exp((self._probed_s - time_s) / _PROBE_TAU_S)
        self._probes, self._probed_s = true + (self._probes - true) * remaining, time_s
        spread = self._thermometer * _AIR_NOISE_K + self._meter * true * _METER_NOISE
        spread += self._valve * 100 * _VALVE_NOISE
        value = self._probes + spread * self._rng.standard_normal(len(true))
        value = np.rint(value / self._resolution) * self._resolution
        value[self._valve] = np.clip(value[self._valve], 0, 100)
        return SensorReadings(value, np.zeros(len(true)), _good(len(true)))

    def _true_points(self) -> Floats:
        room, layout = self._machinery.room, self._layout
        units, value = room.units, self.fixed.copy()
        value[layout.sensors_with(Role.DEW_POINT)[0]] = room.site["dew_point_c"]
        central, covers = layout.sensors_with(Role.COOLING_POWER)
        if len(central):
            value[central] = self._central_w(covers)
        if layout.site.plant and room.plant_room:
            self._show_plant(value)
        if layout.site.feeds:
            self._show_feeds(value)
        value[layout.sensors_with(Role.ON_BACKUP)[0]] = room.plant_room.plant["on_generator"].any()
        for role, by_owner in (
            (Role.SUPPLY, units["supply_c"]),
            (Role.RETURN, room.zones["return_c"][layout.unit_zone]),
            (Role.UNIT_POWER, units["fan_w"] + (0 if len(central) else units["chiller_w"])),
            (Role.FLOW, units["flow_l_min"]),
            (Role.RUNNING, units["running"]),
            (Role.UNIT_ALARM, (units["capacity_w"] == 0) | (units["seized"] > 0)),
            (Role.VALVE, 100 * units["valve_open"]),
            (Role.BUDGET_POWER, room.budgets["power_w"]),
            (Role.BUDGET_LIMIT, room.budgets["signalled_w"]),
            (Role.OUTSIDE, room.site["outside_c"]),
        ):
            index, owner = layout.sensors_with(role)
            value[index] = by_owner[owner]
        index, zone = layout.sensors_with(Role.COOLING_LIMIT)
        if len(index):
            capacity_w = units["capacity_w"] * units["running"]
            value[index] = group_sum(capacity_w, layout.unit_zone, len(layout.zones))[zone]
        air_c = np.concatenate((self._machinery.servers["inlet_c"], room.zones["supply_c"]))
        value[layout.sensors_with(Role.INLET)[0]] = air_c[self._inlet_server]
        return value

    def _central_w(self, covers: Ints) -> Floats:
        """The building's meters share whatever the plant's own do not show."""
        room, count = self._machinery.room, np.bincount(covers, minlength=len(Metered))
        parts = (room.plant_room.plant[n].sum() for n in ("compressor_w", "tower_fan_w", "pump_w"))
        total_w = np.array([0.0, *parts]) * (count > 0)
        total_w[Metered.BUILDING] = room.units["chiller_w"].sum() - total_w.sum()
        return np.asarray(total_w[covers] / count[covers])

    def _show_plant(self, value: Floats) -> None:
        layout, plant_room = self._layout, self._machinery.room.plant_room
        for role, column in (
            (Role.SUPPLY_WATER, "supply_c"),
            (Role.RETURN_WATER, "return_c"),
            (Role.WATER_FLOW, "flow_l_min"),
            (Role.WATER_PRESSURE, "pressure_kpa"),
            (Role.CONDENSER_WATER, "condenser_c"),
            (Role.WET_BULB, "wet_bulb_c"),
            (Role.ECONOMISING, "economising"),
        ):
            value[layout.sensors_with(role)[0]] = plant_room.plant[column][0]
        for role, column in (
            (Role.CHILLER_RUNNING, "running"),
            (Role.CHILLER_ALARM, "out_of_service"),
        ):
            flags = layout.sensors_with(role)[0][: len(plant_room.chillers)]
            value[flags] = plant_room.chillers[column][: len(flags)]

    def _show_feeds(self, value: Floats) -> None:
        """A budget's first two feeds are its A and B. One with a backup is the utility."""
        layout, room, feeds = self._layout, self._machinery.room, self._layout.site.feeds
        dead = np.flatnonzero(room.site["feed_share"][0] == 0).tolist()
        pairs = (b.feeds for b in layout.site.budgets.values() if len(b.feeds) > 1)
        names = {pair[side] for pair in pairs for side in dead}
        on_generator = room.plant_room.plant["on_generator"].any()
        lost = np.array(
            [n in names or (f.backup_kw > 0 and on_generator) for n, f in feeds.items()]
        )
        index, feed = layout.sensors_with(Role.FEED_LIVE)
        value[index] = ~lost[feed]
        load_w = layout.feeds.load_w(Outage(lost, 0.0 * lost), room.budgets["power_w"][:-1])
        w_per_a = np.array([(f.volts or 1) * f.phases * _POWER_FACTOR for f in feeds.values()])
        index, feed = layout.sensors_with(Role.FEED_CURRENT)
        value[index] = (load_w / w_per_a)[feed]

    def _serving(self) -> ServingReadings:
        engines = self._machinery.fleet.engines
        running = (engines["batch"] + engines["prefilling"]).astype(float)
        silent = (engines["down"] > 0) & (engines["connections"] == 0)
        prompts = LengthCounters.of(LENGTH_EDGES, engines["prompt_buckets"])
        return ServingReadings(
            age_s=np.where(silent, np.inf, 0.0),
            quality=np.where(silent, np.uint8(Quality.MISSING), np.uint8(Quality.GOOD)),
            running=running,
            waiting=engines["connections"] - running,
            prompt_tokens=engines["prompt_tokens"].copy(),
            output_tokens=engines["output_tokens"].copy(),
            ttft=self._ttft.cut(engines["ttft_buckets"], engines["ttft_sum_s"]),
            tpot=self._tpot.cut(engines["tpot_buckets"], engines["tpot_sum_s"]),
            # SGLang's prefill workers time no first token, but count the requests that end.
            requests=np.maximum(engines["ttft_buckets"].sum(axis=1), prompts.count),
            cached_tokens=engines["cached_tokens"].copy(),
            counts_at_end=engines["counts_as_sglang"].astype(float),
            kv_usage=engines["kv_held"] / engines["kv_tokens"],
            preemptions=engines["preemptions"].copy(),
            prefill_s=engines["prefill_sum_s"].copy(),
            queue=self._queue.cut(engines["queue_buckets"], engines["queue_sum_s"]),
            prompt_lengths=prompts,
            computed_lengths=LengthCounters.of(LENGTH_EDGES, engines["computed_buckets"]),
        )

    def _steering(self, router: RouterPanel) -> SteeringReadings:
        fleet = self._machinery.fleet
        engines, pool = fleet.engines, fleet.engines["pool"]
        shown = np.where(router.routed, 1.0, np.nan)
        return SteeringReadings(
            age_s=np.where(router.routed, 0.0, np.inf),
            quality=np.where(router.routed, np.uint8(Quality.GOOD), np.uint8(Quality.MISSING)),
            weight=shown * engines["weight"] / FOUND_WEIGHT,
            concurrency=shown * engines["concurrency"],
            holder=np.where(engines["down"], np.uint8(Holder.OTHER), _holder(router.held)),
            kept=shown,
            sessions=shown * engines["connections"],
            queued=shown * fleet.pools["queued"][pool] / self._pool_size,
            queue_s=shown * fleet.pools["queue_s"][pool],
            variant=shown * fleet.variant,
            switching=shown * engines["switching"],
        )


class _Histogram:
    def __init__(self, edges_s: Floats, objective_s: Floats, lower_share: float = 1.0) -> None:
        under = np.searchsorted(edges_s, lower_share * objective_s, "right")
        self._lower_s = np.append(0.0, edges_s)[under]
        self._upper_s = edges_s[np.searchsorted(edges_s, objective_s)]
        floors_s = np.stack((np.zeros_like(objective_s), self._lower_s, self._upper_s))
        self._above = (edges_s > floors_s[:, :, None]).astype(float)

    def cut(self, buckets: Floats, sum_s: Floats) -> LatencyCounters:
        count, over_lower, over_upper = np.einsum("kib,ib->ki", self._above, buckets)
        return LatencyCounters(
            count, sum_s.copy(), self._lower_s, over_lower, self._upper_s, over_upper
        )


def _inlet_servers(layout: Layout, recirculation_k: Floats) -> Ints:
    """Where each inlet sensor hangs: a zone's first at its worst position, the rest spread out.

    In a zone that lists no servers they sit in the supply air, numbered after the servers.
    """
    zone_of = layout.sensors_with(Role.INLET)[1]
    places = len(layout.servers) + zone_of
    for zone in np.intersect1d(zone_of, layout.server_zone):
        members = np.flatnonzero(layout.server_zone == zone)
        ranks = np.linspace(0, len(members), (zone_of == zone).sum(), endpoint=False).astype(int)
        places[zone_of == zone] = members[np.argsort(-recirculation_k[members])][ranks]
    return places


def _good(count: int) -> Codes:
    return np.full(count, Quality.GOOD, np.uint8)


def _holder(held: Bools) -> Codes:
    return np.where(held, np.uint8(Holder.OURS), np.uint8(Holder.NOBODY))

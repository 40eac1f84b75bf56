"""`rules`: coldaisle with formulas in place of its optimiser. They look no further than now.

Instances serve at the clock where a request takes least energy, and rest when some are to spare.
Fans supply the air that is drawn. Each supply is the cheapest that keeps the inlets, the
hottest GPUs and the ride-through within their limits once all has settled. Work is slowed only when
a zone makes more heat than it can remove, and has run out of stored cold. A plant's water is as
warm as the valves allow at a middling pressure, and its towers run at their cheapest for that.
"""

import time

import numpy as np

from coldaisle.base.arrays import Bools, Floats, group_min, group_sum, spread
from coldaisle.config.layout import Layout
from coldaisle.controller.mpc.groups import Groups
from coldaisle.controller.mpc.plan import STEPS_S, Plan, PlanRequest, Range, ServingRequest
from coldaisle.models.commands import Why
from coldaisle.models.room.physics import AIR_SPARE
from coldaisle.models.room.plant import RATED_RISE_K
from coldaisle.models.serving.latency import Pacing
from coldaisle.models.serving.search import largest_batch, slowest_clock

_TRIED = np.linspace(0, 1, 41)[:, None]
_IMMINENT_S = 240.0
_HURRY_K = 0.5
_REST_SPARE = 1.12
# Of the highest pressure. Chosen on halls 0-3.
_PRESSURE_SHARE = 0.5


class Formulas:
    def __init__(self, layout: Layout) -> None:
        self._groups, self._is_loop = Groups.of(layout), layout.zone_is_liquid

    def solve(self, request: PlanRequest) -> Plan:
        started_s, groups = time.perf_counter(), self._groups
        room, zones, asked = request.room, request.zones, request.groups
        load, known = request.serving.load, request.serving.load.known > 0
        share, clock, serving_w = _serving(request.serving, asked.needed_clock[:, 0])
        clock = np.maximum(
            asked.needed_clock[:, 0], np.where(known, clock, request.curve.knee_clock)
        )
        gpu_w = asked.top_draw_w[:, 0] * request.curve.share(clock) + np.where(known, serving_w, 0)
        cold_w = self._by_zone(gpu_w + asked.rest_w) + zones.rest_w
        heat_w = cold_w * room.server_growth(zones.supply_c + zones.rise_k / 2)

        hot_c = asked.hot_headroom_k - asked.hot_k_per_w * gpu_w
        hot_c = np.fmin(group_min(hot_c, groups.zone, len(heat_w)), np.inf)
        drawn = AIR_SPARE * room.drawn_flow(np.maximum(heat_w, zones.peak_heat_w))
        pumped = self._is_loop & (hot_c < zones.supply_c + zones.rise_k)
        fan = np.clip(np.where(pumped, 1, drawn), request.fan.low[:, 0], request.fan.high[:, 0])
        fan = _cheapest_fan(request, heat_w, fan)

        coil_k = zones.on_return * room.coil_drop_k(heat_w, fan)
        lull_k = zones.on_return * room.coil_drop_k(np.maximum(heat_w - zones.low_heat_w, 0), fan)
        rise_k = zones.rise_k + room.starved_rise_k(heat_w, fan) + lull_k
        warmest_c = np.minimum(zones.inlet_aim_c, hot_c) - rise_k
        warmest_c = np.minimum(warmest_c, _reserve_c(request, heat_w, fan))
        setpoint_c = self._setpoint_c(request, cold_w, fan, warmest_c, coil_k - zones.offset_k)

        # The share of each zone's heat that has to go, once its inlets near their limit.
        spare_k = zones.inlet_limit_c - zones.supply_c - rise_k
        most_w = room.capacity_w + room.heat_capacity_j_per_k * spare_k / _IMMINENT_S
        cut = np.maximum(heat_w - most_w, 0) / np.maximum(self._by_zone(gpu_w), 1)
        cut = np.maximum(spread(cut, groups.air_zone, 0), spread(cut, groups.loop, 0))
        gpu_w = gpu_w * (1 - cut)
        slower = request.curve.clock_for(request.curve.share(clock) * (1 - cut))
        clock = np.where(cut > 0, slower, clock)

        plant = _plant(
            request, groups.zone_on_water, heat_w, setpoint_c + zones.offset_k - coil_k, fan
        )

        def held(values: Floats) -> Floats:
            return np.repeat(values[:, None], len(STEPS_S), axis=1)

        return Plan(
            time_s=request.time_s,
            solved=True,
            status="solved",
            solve_ms=(time.perf_counter() - started_s) * 1e3,
            setpoint_c=held(setpoint_c),
            fan=held(fan),
            inlet_c=held(setpoint_c + zones.offset_k - coil_k + rise_k),
            zone_reason=("the cheapest that keeps the limits",) * len(fan),
            unhurried=zones.supply_c < warmest_c + _HURRY_K,
            clock=held(clock),
            power_w=held(gpu_w),
            serving=held(np.where(known, share, np.nan)),
            warm=held(np.maximum(load.started_share[:, 0] - share, 0)),
            caution=held(0 * share),
            least_clock=held(0 * share),
            plant=held(plant),
            plant_reason=("by formula",) * len(plant),
            group_why=np.where(cut > 0, Why.COOLING, Why.UNTOUCHED).astype(np.uint8),
        )

    def _setpoint_c(
        self, request: PlanRequest, cold_w: Floats, fan: Floats, warmest_c: Floats, over_k: Floats
    ) -> Floats:
        """For each zone. `over_k` is how far its setpoint lies over its supply."""
        room, zones, team = request.room, request.zones, self._groups.zone_team
        low_c, high_c = request.setpoint.low[team], request.setpoint.high[team]
        supply_c = low_c[:, -1] + _TRIED * (high_c - low_c)[:, -1] - over_k
        heat_w = cold_w * room.server_growth(supply_c + zones.rise_k / 2)
        total_w = heat_w + room.cooling_power_w(heat_w, supply_c, zones.outside_c, fan)
        best_c = supply_c[total_w.argmin(axis=0), np.arange(len(team))]
        best_c = np.where(zones.trial_side != 0, zones.trial_c - over_k, best_c)
        best_c = np.maximum(np.minimum(best_c, warmest_c), zones.supply_floor_c) + over_k
        shared_c = group_min(best_c, team, self._groups.teams)[team]
        return np.asarray(np.clip(shared_c, low_c[:, -1], high_c[:, -1]))

    def _by_zone(self, group_w: Floats) -> Floats:
        groups, count = self._groups, len(self._is_loop)
        in_air_w = group_sum(group_w * (1 - groups.liquid_share), groups.air_zone, count)
        return in_air_w + group_sum(group_w * groups.liquid_share, groups.loop, count)


def _reserve_c(request: PlanRequest, heat_w: Floats, fan: Floats) -> Floats:
    """The warmest supply that rides through. The peak is linear in the supply."""
    store, coil_k = request.store, request.room.coil_drop_k(heat_w, fan)
    chilled_c = request.plant.chilled.now.sum()
    at_0_c, at_1_c = (
        store.inlet_c(request.room, c, coil_k, chilled_c, store.wanted_s) for c in (0, 1)
    )
    return np.where(store.wanted_s > 0, (store.limit_c - at_0_c) / (at_1_c - at_0_c), np.inf)


def _cheapest_fan(request: PlanRequest, heat_w: Floats, least: Floats) -> Floats:
    """More air stores cold as well as a colder supply does."""
    room, zones = request.room, request.zones
    fans = least + _TRIED * (request.fan.high[:, 0] - least)
    supply_c = np.minimum(_reserve_c(request, heat_w, fans), zones.inlet_aim_c - zones.rise_k)
    cost_w = room.cooling_power_w(heat_w, supply_c, zones.outside_c, fans)
    cost_w += heat_w * np.maximum(request.setpoint.low.min(initial=np.inf) - supply_c, 0)
    return np.asarray(fans[cost_w.argmin(axis=0), np.arange(len(least))])


def _plant(
    request: PlanRequest, on_water: Bools, heat_w: Floats, supply_c: Floats, fan: Floats
) -> Floats:
    """Its chilled water, condenser water and pressure."""
    plant, coils, curves = request.plant, request.coils, request.plant.curves
    if not len(plant.wet_bulb_c):
        return np.empty(0)

    def within(value: Floats | float, lever: Range) -> Floats:
        return np.asarray(np.clip(value, lever.low[:, 0], lever.high[:, 0]))

    pressure_kpa = within(_PRESSURE_SHARE * plant.pressure.high[:, -1], plant.pressure)
    flow, coil_w = coils.most_flow * np.sqrt(pressure_kpa), plant.load_share * heat_w
    air_k = request.room.coil_drop_k(coil_w, fan)
    span_k = curves.coil_span_k(coil_w / coils.rated_w, fan, flow, air_k) - coils.offset_k
    chilled_c = within((supply_c + air_k - span_k)[on_water].min(), plant.chilled)
    low_c, high_c = plant.condenser.low[:, 0], plant.condenser.high[:, 0]
    tried_c = low_c + _TRIED * (high_c - low_c)
    load = coil_w @ on_water, coils.flow * coils.rated_w / RATED_RISE_K @ on_water
    duty = curves.planned(
        *load, [chilled_c, tried_c, pressure_kpa], plant.wet_bulb_c, plant.chilling
    )
    return np.concatenate((chilled_c, tried_c[curves.power_w(duty).argmin()], pressure_kpa))


def _serving(serving: ServingRequest, least_clock: Floats) -> tuple[Floats, Floats, Floats]:
    """For each group: the share that serves, its clock and the group's draw."""
    load, power, now = serving.load, serving.power, serving.share.now
    grid, at_rest = Pacing.on_grid(serving.engine, serving.mix), power.idle(power.knee_clock)
    batch = largest_batch(grid, serving.objective, serving.reserve)
    rate, asked = grid.requests_per_s(batch), load.requests_per_s[:, 0]
    cost = np.where(
        grid.clock < least_clock - 1e-6, np.inf, (power.mean(grid, batch) - at_rest) / rate
    )
    needed = np.maximum(
        asked / rate[cost.argmin(axis=0), np.arange(len(now))], load.ready_share[:, 0]
    )
    share = np.clip(
        np.clip(now, needed, _REST_SPARE * needed), serving.share.low, serving.share.high
    )

    clock = slowest_clock(grid, serving.objective, serving.reserve, asked / share)
    pacing = Pacing.at(serving.engine, serving.mix, clock)
    batch = np.minimum(pacing.steady_batch(asked / share * pacing.output_tokens), pacing.most_batch)
    return (
        share,
        clock,
        load.offset_w + load.full_w * power.of_group(pacing, batch, load.duty, share),
    )

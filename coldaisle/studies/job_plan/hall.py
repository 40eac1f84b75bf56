"""Where the planner settles a hall under a steady load. The readings are the models' own."""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.base.arrays import Bools, Floats, fill, spread
from coldaisle.base.errors import RunError
from coldaisle.config.layout import Layout
from coldaisle.config.wiring import Role
from coldaisle.controller.cooling.moves import CoolingMoves
from coldaisle.controller.cooling.trial import Trial
from coldaisle.controller.mpc.groups import Groups
from coldaisle.controller.mpc.plan import Plan
from coldaisle.controller.mpc.planner import Planner
from coldaisle.controller.mpc.request import Situation, plan_request
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.gpu.thermal import prior_fast_k_per_w, prior_slow_k_per_w
from coldaisle.models.room.air import ZoneAir, ZoneAirTracker
from coldaisle.models.room.ride_through import StoredCold
from coldaisle.models.room.water import WaterLearner
from coldaisle.models.snapshot import Snapshot
from coldaisle.safety.budget import PowerTree

# The site file describes a typical GPU. At full power, those of one server differ by up to 14 K.
_HOTTEST_OVER_TYPICAL_K = 7.0
# Where nothing sets the air.
_SUPPLY_C, _INLET_C = 20.0, 25.0
_MOST_PLANS = 8


@dataclass(frozen=True)
class SteadyLoad:
    """For each GPU."""

    top_w: Floats
    """What it would draw at top clock."""
    clock: Floats


@dataclass(frozen=True)
class _Draw:
    mean_w: Floats
    at_top_clock_w: Floats


@dataclass(frozen=True)
class _Heat:
    at_zero_k: Floats
    k_per_w: Floats

    def steady_headroom_k(self, power_w: Floats) -> Floats:
        return self.at_zero_k - self.k_per_w * power_w

    def steady_k_per_w(self, power_w: Floats) -> Floats:
        return self.k_per_w


@dataclass(frozen=True)
class Steady:
    """The hall at one setting of each actuator."""

    settings: Floats
    snapshot: Snapshot
    air: ZoneAir
    on_return: Bools
    heat: _Heat
    gpu_w: Floats
    zone_heat_w: Floats
    total_w: float
    budget_w: Floats
    """What each budget leaves for its GPUs."""
    budget_spare_w: Floats
    reasons: tuple[str, ...] = ()


class SteadyHall:
    def __init__(self, layout: Layout, beliefs: Beliefs, outside_c: float) -> None:
        self._layout, self._beliefs, self._outside_c = layout, beliefs, outside_c
        self._groups, self._tree = Groups.of(layout), PowerTree(layout)
        self._planner, self._moves = Planner(layout), CoolingMoves(layout, self._groups)
        self._stored, self._water = StoredCold(layout), WaterLearner(layout).water
        self.safe = np.array([actuator.safe for actuator in layout.actuators], float)
        self._k_per_w = layout.per_gpu(lambda g: prior_fast_k_per_w(g) + prior_slow_k_per_w(g))
        self._k_per_w += _HOTTEST_OVER_TYPICAL_K / layout.gpu_max_w

    def at(self, load: SteadyLoad, settings: Floats) -> Steady:
        layout, room = self._layout, self._beliefs.room
        snapshot, cold_w = (
            Snapshot.blank(layout, 0.0),
            load.top_w * self._beliefs.curve.share(load.clock),
        )
        snapshot.gpus.power_w[:], snapshot.actuators.value[:] = cold_w, settings
        snapshot.sensors.value[layout.sensors_with(Role.HEARTBEAT_ARMED)[0]] = 1
        tracker = ZoneAirTracker(layout)
        air = tracker.update(snapshot, room)
        air = replace(
            air,
            supply_c=fill(air.supply_c, _SUPPLY_C),
            inlet_c=fill(air.inlet_c, _SUPPLY_C + air.rise_k),
            outside_c=np.full(len(layout.zones), self._outside_c),
        )
        growth = room.server_growth(air.supply_c + air.rise_k / 2)
        growth = spread(growth, layout.server_zone, 1.0) * spread(growth, layout.server_loop, 1.0)
        gpu_w = np.minimum(cold_w * growth[layout.gpu_server], layout.gpu_max_w)
        server_w = layout.sum_by_server(gpu_w) + layout.server_rest_w * growth
        heat_w = layout.heat_by_zone(server_w)
        cooling_w = room.cooling_power_w(heat_w, air.supply_c, air.outside_c, air.fan)

        plate = room.plate_rise_k_per_w(air.fan) - room.plate_rise_k_per_w(1.0)
        heat = _Heat(
            layout.gpu_throttle_c - spread(air.inlet_c, layout.gpu_zone, _INLET_C),
            self._k_per_w + spread(plate, layout.gpu_zone, 0.0),
        )
        metered = np.isin(range(len(layout.budgets)), layout.sensors_with(Role.BUDGET_POWER)[1])
        meter_w = np.where(metered, layout.sum_by_budget(server_w) + layout.budget_other_w, np.nan)
        snapshot = replace(snapshot, gpus=replace(snapshot.gpus, power_w=gpu_w))
        budget_w = self._tree.room(snapshot, layout.budget_limit_w, meter_w).now_w
        total_w, spare_w = server_w.sum() + cooling_w.sum(), budget_w - self._tree.total(gpu_w)
        return Steady(
            settings,
            snapshot,
            air,
            tracker.on_return,
            heat,
            gpu_w,
            heat_w,
            total_w,
            budget_w,
            spare_w,
        )

    def settled(self, load: SteadyLoad) -> Steady:
        """From the safe values, each plan's end is taken as the next one's start."""
        steady = self.at(load, self.safe)
        for _ in range(_MOST_PLANS if self._layout.zones else 0):
            plan, before = self._plan(load, steady), steady.settings
            steady = replace(self.at(load, self._last_settings(plan)), reasons=plan.zone_reason)
            if (steady.settings == before).all():
                break
        return steady

    def _plan(self, load: SteadyLoad, steady: Steady) -> Plan:
        layout, zones = self._layout, len(self._layout.zones)
        share = self._beliefs.curve.share(load.clock)
        situation = Situation(
            snapshot=steady.snapshot,
            beliefs=self._beliefs,
            thermal=steady.heat,
            air=steady.air,
            on_return=steady.on_return,
            draw=_Draw(steady.gpu_w, steady.gpu_w / share),
            needed_clock=load.clock,
            stored=self._stored,
            water=self._water,
            levers=self._moves.ranges(steady.snapshot, steady.air, self._water),
            budget_w=steady.budget_w,
            trial=Trial.none(zones),
            inlet_margin_k=np.zeros(zones),
            cooling_w=np.full(zones, np.inf),
        )
        plan = self._planner.solve(plan_request(layout, self._groups, situation))
        if not plan.solved:
            raise RunError(f"the planner found no plan: {plan.status}")
        return plan

    def _last_settings(self, plan: Plan) -> Floats:
        enabled = [actuator.enabled for actuator in self._layout.actuators]
        return np.where(enabled, self._moves.last_settings(plan), self.safe)

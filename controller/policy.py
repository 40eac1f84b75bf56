"""The controller's part of one step: from screened readings to a proposal and a plan request."""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.config.arrays import Floats, group_min, missing, spread
from coldaisle.config.layout import Layout
from coldaisle.controller import outlook
from coldaisle.controller.allocator import Allocator, Wish
from coldaisle.controller.cooling import CoolingMoves, CoolingState
from coldaisle.controller.groups import Groups
from coldaisle.controller.pace import Pace, PaceState
from coldaisle.controller.plan import STARTS_S, STEPS_S, Plan, PlanRequest
from coldaisle.models import latency
from coldaisle.models.commands import Event, Proposal, Why
from coldaisle.models.demand import Demand, DemandState, DemandTracker
from coldaisle.models.forecast import ForecastState, LoadForecast
from coldaisle.models.latency import Engine
from coldaisle.models.power import PowerCurve, work_share
from coldaisle.models.room import Room
from coldaisle.models.snapshot import GpuReadings, Holder, Snapshot
from coldaisle.models.throttle import ThermalEstimate
from coldaisle.models.zone_air import ZoneAir, ZoneAirTracker

_DRAW_TAU_S = 30.0


@dataclass(frozen=True)
class Memory:
    time_s: float
    gpu_w: Floats
    top_draw_w: Floats
    plan: Plan | None
    """The last that was solved."""
    failing: bool
    requested_s: float


@dataclass(frozen=True)
class ControllerState:
    memory: Memory
    demand: DemandState
    forecast: ForecastState
    air: ZoneAir
    pace: PaceState
    cooling: CoolingState


class Controller:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._groups = Groups.of(layout)
        self._curve, self._engine = PowerCurve.prior(layout), Engine.prior(layout)
        self._room = Room.prior(layout)
        self._demand = DemandTracker(layout)
        self._forecast = LoadForecast(len(layout.pools))
        self._air = ZoneAirTracker(layout)
        self._pace = Pace(layout)
        self._cooling = CoolingMoves(layout, self._groups)
        self._allocator = Allocator(layout)
        pools = layout.site.pools.values()
        self._decode_power = np.array([p.model.decode_power for p in pools])[layout.instance_pool]
        slowdown = np.array([server.group.max_slowdown for server in layout.servers], float)
        serving = layout.gpu_instance >= 0
        slowdown = np.where(serving, 0, slowdown[layout.gpu_server])
        # Opaque work may be wholly compute-bound, and so slow as 1/clock.
        self._opaque_clock = np.maximum(1 / (1 + slowdown), self._curve.knee_clock)
        self._opaque_why = np.select(
            [serving, slowdown > 0], [Why.LATENCY_UNKNOWN, Why.SLOWDOWN], Why.UNTOUCHED
        )
        count = layout.gpu_count
        self._memory = Memory(np.nan, missing(count), missing(count), None, False, -np.inf)

    @property
    def state(self) -> ControllerState:
        parts = self._demand, self._forecast, self._air, self._pace, self._cooling
        return ControllerState(self._memory, *(part.state for part in parts))  # type: ignore[attr-defined]

    @state.setter
    def state(self, state: ControllerState) -> None:
        self._memory, self._demand.state = state.memory, state.demand
        self._forecast.state, self._air.state = state.forecast, state.air
        self._pace.state, self._cooling.state = state.pace, state.cooling

    def step(
        self, snapshot: Snapshot, thermal: ThermalEstimate, budget_w: Floats, plan: Plan | None
    ) -> tuple[Proposal, PlanRequest | None, tuple[Event, ...]]:
        """`budget_w` is what the interlock would let each budget's caps add up to."""
        layout, time_s, gpus = self._layout, snapshot.time_s, snapshot.gpus
        events = self._take(plan)
        self._track_draw(time_s, gpus)
        wish, demand = self._wish(snapshot)
        fixed = (gpus.holder > Holder.OURS) | ~layout.gpu_cap_enabled
        worst_w = np.where(np.isnan(gpus.found_cap_w), layout.gpu_max_w, gpus.found_cap_w)
        fixed_w = np.where(fixed, np.fmax(worst_w, gpus.cap_w), np.nan)
        chosen = self._allocator.allocate(wish, self._curve, thermal, budget_w, fixed_w)
        blind = np.isnan(gpus.temp_c)

        setting: Floats = missing(0)
        reasons: tuple[str, ...] = ()
        request = None
        if layout.zones:
            air = self._air.update(snapshot, self._room)
            setting, reasons = self._cooling.propose(snapshot, self._memory.plan)
            # Half a period's grace, so that jitter does not put every plan one step late.
            due_s = layout.site.control.plan_period_s - layout.site.control.period_s / 2
            if time_s - self._memory.requested_s >= due_s:
                self._memory = replace(self._memory, requested_s=time_s)
                request = self._request(snapshot, thermal, air, demand, budget_w)
        proposal = Proposal(
            setting,
            reasons,
            np.where(blind, np.nan, chosen.cap_w),
            np.where(blind, np.nan, chosen.clock_mhz),
            np.where(blind, Why.NO_READING, chosen.why).astype(np.uint8),
        )
        return proposal, request, events

    def _take(self, plan: Plan | None) -> tuple[Event, ...]:
        if plan is None:
            return ()
        was_failing = self._memory.failing
        kept = plan if plan.solved else self._memory.plan
        self._memory = replace(self._memory, plan=kept, failing=not plan.solved)
        if plan.solved == (not was_failing):
            return ()
        if plan.solved:
            return (Event("info", "plan_recovered", "planner", "the planner solves again"),)
        message = f"{plan.status}; following the last plan, and then the safe values"
        return (Event("warning", "plan_failed", "planner", message),)

    def _track_draw(self, time_s: float, gpus: GpuReadings) -> None:
        layout, memory = self._layout, self._memory
        keep = np.exp((memory.time_s - time_s) / _DRAW_TAU_S)
        clock = np.fmin(gpus.clock_mhz / layout.gpu_max_mhz, 1)
        # An idle GPU parks its clock, which says nothing of what work would draw.
        busy = gpus.power_w > 1.2 * layout.gpu_idle_w
        top_w = gpus.power_w / np.where(busy, self._curve.share(clock), 1)
        new = np.array((gpus.power_w, np.clip(top_w, 1, layout.gpu_max_w)))
        old = np.array((memory.gpu_w, memory.top_draw_w))
        blended = new + (old - new) * keep
        gpu_w, top_draw_w = np.where(np.isnan(blended), np.fmax(old, new), blended)
        self._memory = replace(memory, time_s=time_s, gpu_w=gpu_w, top_draw_w=top_draw_w)

    def _wish(self, snapshot: Snapshot) -> tuple[Wish, Demand | None]:
        layout, time_s, memory = self._layout, snapshot.time_s, self._memory
        clock, why, demand = self._opaque_clock, self._opaque_why, None
        if layout.instances:
            demand = self._demand.update(time_s, snapshot.serving)
            self._forecast.update(time_s, demand.requests_per_s)
            ceiling = np.fmin(snapshot.gpus.ceiling_mhz / layout.gpu_max_mhz, 1)
            in_force = group_min(ceiling, layout.gpu_instance, len(layout.instances))
            paced = self._pace.update(time_s, demand, self._engine, in_force)
            paced = spread(paced, layout.gpu_instance)
            paced_why = np.where(paced > self._curve.knee_clock + 1e-3, Why.LATENCY, Why.EFFICIENT)
            why = np.where(np.isnan(paced), why, paced_why)
            clock = np.where(np.isnan(paced), clock, paced)
        plan = memory.plan
        if plan and plan.group_why.any() and time_s - plan.time_s < STEPS_S.sum():
            group = self._groups.of_gpu
            planned = plan.clock[group, plan.step_at(time_s)]
            held = (plan.group_why[group] == Why.COOLING) & (planned < clock)
            clock, why = np.where(held, planned, clock), np.where(held, Why.COOLING, why)
        top_draw_w = np.where(np.isnan(memory.top_draw_w), layout.gpu_max_w, memory.top_draw_w)
        return Wish(clock, why.astype(np.uint8), top_draw_w), demand

    def _request(
        self,
        snapshot: Snapshot,
        thermal: ThermalEstimate,
        air: ZoneAir,
        demand: Demand | None,
        budget_w: Floats,
    ) -> PlanRequest:
        layout, groups, memory = self._layout, self._groups, self._memory
        room = outlook.able_room(self._room, air)
        setpoint, fan = self._cooling.ranges(snapshot, air)
        gpu_w = np.where(np.isnan(memory.gpu_w), layout.gpu_max_w, memory.gpu_w)
        on_return = self._air.on_return.astype(float)
        zones = outlook.zone_outlook(
            layout, snapshot, room, air, on_return, setpoint.now[groups.zone_team], gpu_w
        )
        growth = spread(room.server_growth(zones.supply_c + zones.rise_k / 2), layout.gpu_zone, 1.0)
        top_draw_w = np.where(np.isnan(memory.top_draw_w), gpu_w, memory.top_draw_w) / growth
        needed_clock, draw_ratio = self._load_ahead(demand)
        inlet_c = np.where(np.isnan(air.inlet_c), zones.supply_c + zones.rise_k, air.inlet_c)
        return PlanRequest(
            time_s=snapshot.time_s,
            room=room,
            curve=self._curve.take(groups.first_gpu),
            zones=zones,
            groups=outlook.group_outlook(
                layout, groups, thermal, inlet_c, gpu_w, top_draw_w * draw_ratio, needed_clock
            ),
            setpoint=setpoint,
            fan=fan,
            budget_w=budget_w,
        )

    def _load_ahead(self, demand: Demand | None) -> tuple[Floats, Floats]:
        """For each step and GPU: the clock that it will need, and its draw over today's."""
        clocks = np.tile(self._opaque_clock, (len(STEPS_S), 1))
        ratios = np.ones_like(clocks)
        if demand is None:
            return clocks, ratios
        engine, instance = self._engine, self._layout.gpu_instance
        works = []
        for k, rate in enumerate(self._forecast.predict(STARTS_S)):
            clock = self._pace.ahead(demand, engine, rate)
            arrivals = rate[self._layout.instance_pool]
            batch = latency.steady_batch(engine, demand.mix, clock, arrivals)
            tpot_s, prefill_s = latency.token_time_s(engine, demand.mix, clock, batch)
            works.append(work_share(self._decode_power, batch, prefill_s / tpot_s))
            ahead = spread(np.where(demand.known, clock, np.nan), instance)
            clocks[k] = np.where(np.isnan(ahead), clocks[k], ahead)
            ratios[k] = np.nan_to_num(spread(works[k] / works[0], instance), nan=1.0)
        return clocks, ratios

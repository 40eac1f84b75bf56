"""The controller's part of one step: from screened readings to a proposal and a plan request."""

from dataclasses import dataclass, replace

import numpy as np

from coldaisle.config.arrays import Floats, fill, missing
from coldaisle.config.layout import Layout
from coldaisle.controller.allocator import Allocation, Allocator, Wish
from coldaisle.controller.cooling import CoolingMoves, CoolingState
from coldaisle.controller.groups import Groups
from coldaisle.controller.outlook import Situation, plan_request
from coldaisle.controller.plan import STEPS_S, Plan, PlanRequest
from coldaisle.controller.serving import Serving, ServingState
from coldaisle.models.commands import Event, Proposal, Why
from coldaisle.models.draw import Draw, DrawState
from coldaisle.models.learning.adapter import Adapter, AdapterState
from coldaisle.models.snapshot import Holder, Snapshot
from coldaisle.models.throttle import ThermalEstimate
from coldaisle.models.zone_air import ZoneAir, ZoneAirTracker

# Rooms, request sizes and miss rates move over minutes, so they are not worked out at every step.
_REVIEW_PERIOD_S = 30.0


@dataclass(frozen=True)
class Agenda:
    plan: Plan | None
    """The last that was solved."""
    failing: bool
    requested_s: float
    reviewed_s: float
    setting: Floats
    setting_reason: tuple[str, ...]


@dataclass(frozen=True)
class ControllerState:
    agenda: Agenda
    draw: DrawState
    serving: ServingState
    air: ZoneAir
    cooling: CoolingState
    adapter: AdapterState


class Controller:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._groups = Groups.of(layout)
        self.adapter = Adapter(layout)
        self._draw, self._serving = Draw(layout), Serving(layout)
        self._air, self._cooling = ZoneAirTracker(layout), CoolingMoves(layout, self._groups)
        self._allocator = Allocator(layout)
        count = len(layout.actuators)
        self._agenda = Agenda(None, False, -np.inf, -np.inf, missing(count), ("",) * count)

    @property
    def state(self) -> ControllerState:
        return ControllerState(
            self._agenda,
            self._draw.state,
            self._serving.state,
            self._air.state,
            self._cooling.state,
            self.adapter.state,
        )

    @state.setter
    def state(self, state: ControllerState) -> None:
        self._agenda, self._draw.state = state.agenda, state.draw
        self._serving.state, self._air.state = state.serving, state.air
        self._cooling.state, self.adapter.state = state.cooling, state.adapter

    def step(
        self, snapshot: Snapshot, thermal: ThermalEstimate, budget_w: Floats, plan: Plan | None
    ) -> tuple[Proposal, PlanRequest | None, tuple[Event, ...]]:
        """`budget_w` is what the interlock would let each budget's caps add up to."""
        layout, time_s = self._layout, snapshot.time_s
        events = self._take(plan) if plan else ()
        self._draw.update(time_s, snapshot.gpus, self.adapter.beliefs.curve)
        self.adapter.watch(snapshot)
        chosen = self._allocate(snapshot, thermal, budget_w)

        plan_due = bool(layout.zones) and self._due(
            time_s, self._agenda.requested_s, layout.site.control.plan_period_s
        )
        review_due = plan_due or self._due(time_s, self._agenda.reviewed_s, _REVIEW_PERIOD_S)
        if review_due:
            events += self._review(snapshot, thermal)
        if layout.actuators and (review_due or plan):
            setting, reasons = self._cooling.propose(snapshot, self._agenda.plan)
            self._agenda = replace(self._agenda, setting=setting, setting_reason=reasons)
        request = self._request(snapshot, thermal, budget_w) if plan_due else None
        agenda = self._agenda
        proposal = Proposal(
            agenda.setting,
            agenda.setting_reason,
            chosen.cap_w,
            chosen.clock_mhz,
            chosen.why,
            self.adapter.wrong,
        )
        return proposal, request, events

    def _due(self, time_s: float, last_s: float, period_s: float) -> bool:
        # Half a step's grace, so that jitter does not put it off by a whole one.
        return time_s - last_s >= period_s - self._layout.site.control.period_s / 2

    def _take(self, plan: Plan) -> tuple[Event, ...]:
        was_failing = self._agenda.failing
        kept = plan if plan.solved else self._agenda.plan
        self._agenda = replace(self._agenda, plan=kept, failing=not plan.solved)
        if plan.solved != was_failing:
            return ()
        if plan.solved:
            return (Event("info", "plan_recovered", "planner", "the planner solves again"),)
        message = f"{plan.status}; following the last plan, and then the safe values"
        return (Event("warning", "plan_failed", "planner", message),)

    def _allocate(
        self, snapshot: Snapshot, thermal: ThermalEstimate, budget_w: Floats
    ) -> Allocation:
        layout, gpus, plan = self._layout, snapshot.gpus, self._agenda.plan
        clock, why = self._serving.clocks(
            snapshot, self.adapter.beliefs, self.adapter.latency_wrong
        )
        if plan and plan.group_why.any() and snapshot.time_s - plan.time_s < STEPS_S.sum():
            group = self._groups.of_gpu
            planned = plan.clock[group, plan.step_at(snapshot.time_s)]
            held = (plan.group_why[group] != Why.UNTOUCHED) & (planned < clock)
            clock, why = np.where(held, planned, clock), np.where(held, plan.group_why[group], why)

        blind = np.isnan(gpus.temp_c)
        foreign = (gpus.holder > Holder.OURS.value) | ~layout.gpu_cap_enabled
        fixed_w = np.where(blind, fill(gpus.cap_w, layout.gpu_max_w), np.nan)
        fixed_w = np.where(foreign, layout.gpu_max_w, fixed_w)
        wish = Wish(clock, why, self._draw.at_top_clock_w)
        chosen = self._allocator.allocate(
            wish, self.adapter.beliefs.curve, thermal, budget_w, fixed_w
        )
        if not blind.any():
            return chosen
        # The interlock lets a blind server's clocks only fall, so a wandering wish would ratchet.
        held = (layout.sum_by_server(blind.astype(float)) > 0)[layout.gpu_server]
        held &= blind | np.isin(chosen.why, (Why.LATENCY, Why.EFFICIENT))
        return Allocation(
            np.where(held, np.nan, chosen.cap_w),
            np.where(held, np.nan, chosen.clock_mhz),
            np.where(held, Why.NO_READING, chosen.why).astype(np.uint8),
        )

    def _review(self, snapshot: Snapshot, thermal: ThermalEstimate) -> tuple[Event, ...]:
        layout, beliefs = self._layout, self.adapter.beliefs
        span_s = min(snapshot.time_s - self._agenda.reviewed_s, 4 * _REVIEW_PERIOD_S)
        self._agenda = replace(self._agenda, reviewed_s=snapshot.time_s)
        served = self._serving.review(span_s, snapshot, beliefs) if layout.instances else None
        air = self._air.update(snapshot, beliefs.room) if layout.zones else None
        return self.adapter.review(span_s, snapshot, thermal, served, air)

    def _request(
        self, snapshot: Snapshot, thermal: ThermalEstimate, budget_w: Floats
    ) -> PlanRequest:
        self._agenda = replace(self._agenda, requested_s=snapshot.time_s)
        needed_clock, draw_ratio = self._serving.ahead(self.adapter.beliefs)
        setpoint, fan = self._cooling.ranges(snapshot, self._air.state)
        situation = Situation(
            snapshot=snapshot,
            beliefs=self.adapter.beliefs,
            thermal=thermal,
            air=self._air.state,
            on_return=self._air.on_return,
            draw=self._draw,
            needed_clock=needed_clock,
            draw_ratio=draw_ratio,
            setpoint=setpoint,
            fan=fan,
            budget_w=budget_w,
        )
        return plan_request(self._layout, self._groups, situation)

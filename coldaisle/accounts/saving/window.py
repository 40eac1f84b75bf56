"""One window's power without control and with it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coldaisle.accounts.saving.draws import DRAWS, draw_beliefs, normal, uniform
from coldaisle.accounts.saving.gpus import Traffic, Usage, reclocked_w, sum_by
from coldaisle.accounts.saving.hall import HallDraw, Settings
from coldaisle.base.arrays import Bools, Floats, fill, group_mean
from coldaisle.config.actuators import MOVERS, SETPOINT
from coldaisle.config.layout import Layout
from coldaisle.controller.mpc.plan import Plan
from coldaisle.controller.policy import Controller, ControllerState
from coldaisle.journal.codec import MisfitError, rebuild
from coldaisle.journal.replay import Replayed
from coldaisle.loop import Decision
from coldaisle.models.adapter import Adapter, AdapterState
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.commands import Why
from coldaisle.models.cost import BUSY_OVER_IDLE
from coldaisle.models.room.air import ZoneAirTracker
from coldaisle.models.serving.demand import Tally
from coldaisle.models.snapshot import Holder, Snapshot

_REDRAW_S = 900.0
# For what steady-state models leave out: bursts, ramps and chassis fans. Of the GPUs' saving.
_MODEL_SD = 0.1

WHAT_IFS = {
    "the work may be slowed by 10% (max_slowdown = 0.1)": (1 / 1.1, 1.0),
    "the work is LLM serving, with the latency to spare for 70% of top clock": (0.7, 0.3),
}
"""For GPUs that are left at full speed: a clock, and the most that the work is compute-bound."""


@dataclass(frozen=True)
class Powers:
    """Each has a row for job power and one for total power, and a column for each draw."""

    without_w: Floats
    with_w: Floats
    what_if_w: tuple[Floats, ...]
    active: bool
    """The readings were taken under control, so `with_w` is the one that was measured."""
    untouched_gpus: int
    settings: Settings
    """With control."""
    liquid: Bools
    """Which of their zones are coolant loops."""


@dataclass(frozen=True)
class Knowledge:
    """What the estimate takes from the controller."""

    learned: AdapterState
    caution: Floats
    plan: Plan | None

    @classmethod
    def of(cls, state: ControllerState) -> Self:
        return cls(state.adapter, state.account.caution, state.tracker.plan)


class RecordedKnowledge:
    """Follows a journal's checkpoints and plans. What no longer fits the code is done without."""

    def __init__(self, layout: Layout) -> None:
        self._cold = Controller(layout).state
        self._known, self._fits = Knowledge.of(self._cold), True

    def __call__(self) -> Knowledge:
        return self._known

    def follow(self, replayed: Replayed) -> None:
        step = replayed.step
        self._fits &= not replayed.notes
        with suppress(MisfitError, KeyError):
            if step.checkpoint and self._fits:
                stored = step.checkpoint["controller"]
                state = rebuild(ControllerState, stored, self._cold, fill=True)
                self._known = Knowledge.of(state)
            if (plan := rebuild(Plan, step.recorded["plan"])) and plan.solved:
                self._known = replace(self._known, plan=plan)


class Window:
    """Gathers steps of one layout until it is closed, and then starts again."""

    def __init__(self, layout: Layout, first: Snapshot) -> None:
        self.layout, self.span_s = layout, 0.0
        self.times_s: list[float] = []
        self._busy_w = BUSY_OVER_IDLE * layout.gpu_idle_w
        self._power_w: list[Floats] = []
        self._clock_mhz: list[Floats] = []
        self._utilization: list[Floats] = []
        self._tally, self._scratch = Tally(layout), Adapter(layout)
        self._tally.update(first)
        self._air, self._room = ZoneAirTracker(layout), self._scratch.beliefs.room
        self._drawn: tuple[float, Beliefs] | None = None
        found = np.array([actuator.safe for actuator in layout.actuators], float)
        readings = first.actuators
        self._found = np.where(
            readings.holder == Holder.OURS.value, found, fill(readings.value, found)
        )

    def add(self, screened: Snapshot, power_w: Floats, step_s: float) -> None:
        """`power_w` has a figure for every GPU."""
        self._power_w.append(power_w)
        self._clock_mhz.append(screened.gpus.clock_mhz)
        self._utilization.append(screened.gpus.utilization)
        self.span_s += step_s
        self.times_s.append(screened.time_s)

    def close(self, decision: Decision, known: Knowledge) -> Powers:
        """`decision` is the last that was added."""
        layout, now = self.layout, decision.screened
        if self._drawn is None or now.time_s - self._drawn[0] > _REDRAW_S:
            self._drawn = now.time_s, draw_beliefs(layout, known.learned, self._scratch)
        beliefs, usage = self._drawn[1], self._usage()
        held = (now.gpus.holder, now.actuators.holder, now.steering.holder)
        active = any((holder == Holder.OURS.value).any() for holder in held)

        # Caps, and ceilings for heat or budgets, protect. They put work off, and save nothing.
        slowed = decision.proposal.why == Why.SLOWDOWN.value
        ceiling = np.fmin(decision.approved.clock_mhz / layout.gpu_max_mhz, usage.clock)
        clock = np.where(slowed, 1 if active else ceiling, usage.clock)
        other_w = reclocked_w(layout, usage, beliefs.curve, clock, uniform("compute_bound"))
        if layout.instances:
            other_w *= self._serving_ratio(decision, beliefs, usage, known.caution, active)
        recorded_w = np.broadcast_to(usage.power_w, other_w.shape)
        other_w += (other_w - recorded_w) * _MODEL_SD * normal("model")

        air = self._air.update(now, self._room)
        hall = HallDraw(layout, beliefs.room, air, now, usage.power_w)
        recorded = recorded_w, Settings(air.setpoint_c, air.fan)
        settings = self._as_found(now) if active else hall.settled(known.plan, other_w)
        other = other_w, settings
        without, (with_w, settings) = (other, recorded) if active else (recorded, other)

        untouched = self._untouched(decision)
        what_if_w = []
        for share, most_bound in WHAT_IFS.values() if untouched.any() else ():
            clock, bound = np.minimum(usage.clock, share), most_bound * uniform("compute_bound")
            slower_w = reclocked_w(layout, usage, beliefs.curve, clock, bound)
            what_if_w.append(hall.power_w(np.where(untouched, slower_w, with_w), settings))
        controlled_w = hall.power_w(with_w, settings)
        return Powers(
            hall.power_w(*without),
            controlled_w,
            tuple(what_if_w) or (controlled_w,) * len(WHAT_IFS),
            active,
            int(untouched.sum()),
            Settings(fill(settings.setpoint_c, air.setpoint_c), fill(settings.fan, air.fan)),
            layout.zone_is_liquid,
        )

    def _usage(self) -> Usage:
        power_w, clock_mhz = np.array(self._power_w), np.array(self._clock_mhz)
        busy = power_w > self._busy_w
        # A card that is awake with nothing to do can draw far more than its type's idle power.
        working = busy * fill(np.array(self._utilization), 1.0)
        work_w = power_w - (1 - working) * self.layout.gpu_idle_w
        work_w = np.where(working < 1, np.clip(work_w, 0, working * self.layout.gpu_max_w), work_w)
        self._power_w, self._clock_mhz, self._utilization = [], [], []
        self.times_s, self.span_s = [], 0.0
        # A log without clocks is taken to have run at the top one.
        below = (1 - np.fmin(clock_mhz / self.layout.gpu_max_mhz, 1)) * busy
        clock = 1 - below.sum(axis=0) / np.maximum(busy.sum(axis=0), 1)
        return Usage(
            power_w.mean(axis=0),
            work_w.mean(axis=0),
            working.mean(axis=0),
            np.maximum(clock, self.layout.gpu_min_mhz / self.layout.gpu_max_mhz),
        )

    def _untouched(self, decision: Decision) -> Bools:
        """GPUs that show no latency, and may not be slowed."""
        layout = self.layout
        allowed = np.array([server.group.max_slowdown > 0 for server in layout.servers], bool)
        unseen = np.append(np.isinf(decision.screened.serving.age_s), False)[layout.gpu_instance]
        untouched: Bools = unseen | ((layout.gpu_instance < 0) & ~allowed[layout.gpu_server])
        return untouched

    def _serving_ratio(
        self, decision: Decision, beliefs: Beliefs, usage: Usage, caution: Floats, active: bool
    ) -> Floats:
        """Each GPU's power in the other case over its recorded power, as its pool's model says."""
        layout, now, approved = self.layout, decision.screened, decision.approved
        pool, pools, first = layout.instance_pool, len(layout.pools), layout.instance_first_gpu
        _, served = self._tally.update(now)
        rate = served.requests / np.where(served.span_s > 0, served.span_s, np.nan)
        traffic = Traffic(
            layout, beliefs, self._tally.state.mix, group_mean(rate, pool, pools)[pool]
        )
        weight = fill(now.steering.weight, 1.0)
        clock = np.maximum(
            group_mean(usage.clock, layout.gpu_instance, len(pool)), beliefs.engine.knee_clock
        )
        if active:
            ours = now.gpus.holder[first] == Holder.OURS.value
            even = np.where(now.steering.holder == Holder.OURS.value, 1, weight)
            other_w = traffic.power_w(even, np.where(ours, 1, clock))
        else:
            # Part weights answer a heat that shadow never relieves, so only resting counts.
            steered = weight * (approved.steering.weight != 0)
            paced = np.minimum(traffic.paced_clock(steered, caution), clock)
            free = np.isfinite(approved.clock_mhz[first])
            other_w = traffic.power_w(steered, np.where(free, paced, clock))
        size = np.bincount(layout.gpu_instance + 1, minlength=len(pool) + 1)[1:]
        other_w, recorded_w = (
            sum_by(fill(size * power_w, 0.0), pool, pools)
            for power_w in (other_w, traffic.power_w(weight, clock))
        )
        ratio = np.ones((DRAWS, pools + 1))
        np.divide(other_w, recorded_w, out=ratio[:, :-1], where=recorded_w > 0)
        return ratio[:, np.append(pool, -1)[layout.gpu_instance]]

    def _as_found(self, now: Snapshot) -> Settings:
        setpoint_c, flow_pct = np.full((2, len(self.layout.zones)), np.nan)
        for found, kinds in (setpoint_c, [SETPOINT]), (flow_pct, list(MOVERS.values())):
            index, zone = self.layout.reach(kinds)
            ours = now.actuators.holder[index] == Holder.OURS.value
            found[zone[ours]] = self._found[index[ours]]
        return Settings(setpoint_c, flow_pct / 100)

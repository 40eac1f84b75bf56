"""The log's account of each step: events and moves, but never a line per GPU or per step."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import structlog

from coldaisle.config.arrays import Floats, missing
from coldaisle.config.layout import Layout
from coldaisle.drivers.faults import Faults
from coldaisle.loop import Decision
from coldaisle.models.commands import STEER_WHY_TEXT, WHY_TEXT, Event, SteerWhy, Why
from coldaisle.models.snapshot import Holder
from coldaisle.safety.verdict import Verdict

_EVENTS_OF_A_KIND = 20
_NEW_REASON_AFTER_S = 5.0
_NEW_FIGURES_AFTER_S = 60.0
_RETREATS = Verdict.TRIP, Verdict.FAIL_SAFE, Verdict.NO_READ_BACK

_log = structlog.get_logger()


@dataclass(frozen=True)
class GpuMove:
    """The GPUs that are where they are for one reason."""

    gpus: int
    cap_w: str
    clock_mhz: str
    reason: str
    interlock: str


def gpu_moves(decision: Decision) -> list[GpuMove]:
    approved = decision.approved
    unwritable = decision.screened.gpus.holder == Holder.UNWRITABLE
    verdicts = np.where(unwritable, Verdict.UNWRITABLE, approved.gpu_verdict)
    causes = decision.proposal.why.astype(np.int64) * 256 + verdicts
    moves = []
    for cause in np.unique(causes):
        members = causes == cause
        why, verdict = divmod(int(cause), 256)
        caps, clocks = _span(approved.cap_w[members]), _span(approved.clock_mhz[members])
        texts = WHY_TEXT[Why(why)], Verdict(verdict).text
        moves.append(GpuMove(int(members.sum()), caps, clocks, *texts))
    return moves


@dataclass(frozen=True)
class _InstanceMove:
    """The instances of one pool that are steered as they are for one reason."""

    pool: str
    instances: int
    weight_pct: str
    concurrency: str
    variant: str
    reason: str
    interlock: str


def _instance_moves(layout: Layout, decision: Decision) -> list[_InstanceMove]:
    writes, whys = decision.approved.steering, decision.proposal.steering.why
    if not len(whys):
        whys = np.full(len(layout.instances), SteerWhy.EVEN)
    unwritable = decision.screened.steering.holder == Holder.UNWRITABLE
    verdicts = np.where(unwritable, Verdict.UNWRITABLE, writes.verdict)
    variants = np.fmax(writes.variant, 0)
    causes = np.column_stack((layout.instance_pool, variants, whys, verdicts)).astype(np.int64)
    moves = []
    for cause in np.unique(causes[writes.verdict != Verdict.DISABLED], axis=0):
        members = (causes == cause).all(1)
        index, variant, why, verdict = cause.tolist()
        pool = layout.pools[index]
        figures = _span(100 * writes.weight[members]), _span(writes.concurrency[members])
        model = layout.site.pools[pool].variants[variant - 1].name if variant else "as found"
        texts = STEER_WHY_TEXT[SteerWhy(why)], Verdict(verdict).text
        moves.append(_InstanceMove(pool, int(members.sum()), *figures, model, *texts))
    return moves


def _span(values: Floats) -> str:
    values = values[~np.isnan(values)]
    if not len(values):
        return "as found"
    return "-".join(dict.fromkeys(f"{value:.0f}" for value in (values.min(), values.max())))


class _Digest:
    """Tells a new reason soon, and new figures seldom."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._told: Sequence[GpuMove | _InstanceMove] = []
        self._told_s = -math.inf

    def is_due(self, now_s: float) -> bool:
        return now_s - self._told_s >= _NEW_REASON_AFTER_S

    def tell(self, moves: Sequence[GpuMove | _InstanceMove], now_s: float) -> None:
        told = {(move.reason, move.interlock) for move in self._told}
        new_reason = any((move.reason, move.interlock) not in told for move in moves)
        if new_reason or (moves != self._told and now_s - self._told_s >= _NEW_FIGURES_AFTER_S):
            self._told, self._told_s = moves, now_s
            for move in moves:
                _log.info(self._event, **asdict(move))


def log_event(event: Event) -> None:
    getattr(_log, event.level)(event.kind, subject=event.subject, message=event.message)


class Narrator:
    def __init__(self, layout: Layout, active: bool) -> None:
        self._layout = layout
        self._prefix = "" if active else "would_"
        self._setting = missing(len(layout.actuators))
        self._gpus = _Digest(f"{self._prefix}set_gpus")
        self._instances = _Digest(f"{self._prefix}steer")
        self._withheld = Faults("heartbeat_withheld")
        self._beats = {
            f"units.{name}.heartbeat": (
                index,
                [i for i, actuator in enumerate(layout.actuators) if actuator.unit == index],
            )
            for index, (name, unit) in enumerate(layout.site.units.items())
            if active and unit.heartbeat
        }
        self._steered = (layout.instance_route_enabled | layout.instance_batch_enabled).any()

    def tell_moves(self, decision: Decision) -> None:
        self._tell_settings(decision)
        self._tell_heartbeats(decision)
        now_s = decision.approved.time_s
        if self._gpus.is_due(now_s):
            moves = gpu_moves(decision)
            self._gpus.tell([m for m in moves if m.interlock != Verdict.DISABLED.text], now_s)
        if self._steered and self._instances.is_due(now_s):
            self._instances.tell(_instance_moves(self._layout, decision), now_s)

    def tell_events(self, events: tuple[Event, ...]) -> None:
        counts = Counter[str]()
        for event in events:
            counts[event.kind] += 1
            if counts[event.kind] <= _EVENTS_OF_A_KIND:
                log_event(event)
        for kind, count in counts.items():
            if count > _EVENTS_OF_A_KIND:
                _log.warning("more_in_the_journal", kind=kind, count=count - _EVENTS_OF_A_KIND)

    def _tell_heartbeats(self, decision: Decision) -> None:
        approved, cause = decision.approved, "a retreat failed: the unit is left to its watchdog"
        for key, (unit, actuators) in self._beats.items():
            if approved.heartbeat[unit]:
                self._withheld.report(key, None)
            elif not approved.release[actuators].all():
                self._withheld.report(key, cause)

    def _tell_settings(self, decision: Decision) -> None:
        """An approval repeats until it reads back, which in shadow is for ever."""
        approved, in_force = decision.approved, decision.screened.actuators.value
        for i in np.flatnonzero(~np.isnan(approved.setting) & (approved.setting != self._setting)):
            self._setting[i] = approved.setting[i]
            verdict = Verdict(approved.setting_verdict[i])
            proposed = decision.proposal.setting_reason[i]
            _log.info(
                f"{self._prefix}move",
                key=self._layout.actuators[i].key,
                now=None if np.isnan(in_force[i]) else round(float(in_force[i]), 2),
                to=round(float(approved.setting[i]), 2),
                reason="a retreat to the safe value" if verdict in _RETREATS else proposed,
                interlock=verdict.text,
            )
        self._setting[approved.release] = np.nan

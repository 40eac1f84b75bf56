"""The log's account of each step: events and moves, but never a line per GPU or per step."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import structlog

from coldaisle.base.arrays import missing
from coldaisle.base.faults import Faults
from coldaisle.base.words import counted
from coldaisle.config.layout import Layout
from coldaisle.gateway.web.moves import GpuMove, Move, extent, gpu_moves, setting_reason
from coldaisle.loop import Decision
from coldaisle.models.commands import STEER_WHY_TEXT, Event, SteerWhy
from coldaisle.models.snapshot import Holder
from coldaisle.safety.verdict import Verdict

_EVENTS_OF_A_KIND = 20
_NEW_REASON_AFTER_S = 5.0
_NEW_FIGURES_AFTER_S = 60.0

_log = structlog.get_logger()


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

    @property
    def words(self) -> tuple[str, str]:
        change = (
            f"weight (%) {self.weight_pct}, concurrency {self.concurrency}, model {self.variant}"
        )
        return f"{counted(self.instances, 'instance')} of {self.pool}", change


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
        figures = extent(100 * writes.weight[members]), extent(writes.concurrency[members])
        model = layout.site.pools[pool].variants[variant - 1].name if variant else "as found"
        texts = STEER_WHY_TEXT[SteerWhy(why)], Verdict(verdict).text
        moves.append(_InstanceMove(pool, int(members.sum()), *figures, model, *texts))
    return moves


class _Digest:
    """Tells a new reason soon, and new figures seldom."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._told: Sequence[GpuMove | _InstanceMove] = []
        self._told_s = -math.inf

    def is_due(self, now_s: float) -> bool:
        return now_s - self._told_s >= _NEW_REASON_AFTER_S

    def tell(
        self, moves: Sequence[GpuMove | _InstanceMove], now_s: float, written: bool
    ) -> list[Move]:
        told = {(move.reason, move.interlock) for move in self._told}
        new_reason = any((move.reason, move.interlock) not in told for move in moves)
        if new_reason or (moves != self._told and now_s - self._told_s >= _NEW_FIGURES_AFTER_S):
            self._told, self._told_s = moves, now_s
            for move in moves:
                _log.info(self._event, **asdict(move))
            return [Move(now_s, *m.words, m.reason, m.interlock, written) for m in moves]
        return []


def log_event(event: Event) -> None:
    getattr(_log, event.level)(event.kind, subject=event.subject, message=event.message)


class StepLog:
    def __init__(self, layout: Layout, active: bool) -> None:
        self._layout, self.active = layout, active
        self._prefix = "" if active else "would_"
        self._setting = missing(len(layout.actuators))
        self._gpus = _Digest(f"{self._prefix}set_gpus")
        self._instances = _Digest(f"{self._prefix}steer")
        self._withheld = Faults("heartbeat_withheld")
        self._beats = {
            f"{key}.heartbeat": (
                index,
                [i for i, actuator in enumerate(layout.actuators) if actuator.unit == index],
            )
            for index, (key, unit) in enumerate(layout.equipment.items())
            if active and unit.heartbeat
        }
        self._steered = (layout.instance_route_enabled | layout.instance_batch_enabled).any()

    def tell_moves(self, decision: Decision) -> list[Move]:
        """Returns those that it told."""
        told = self._tell_settings(decision)
        self._tell_heartbeats(decision)
        now_s = decision.approved.time_s
        if self._gpus.is_due(now_s):
            moves = [
                m for m in gpu_moves(decision, steady=True) if m.interlock != Verdict.DISABLED.text
            ]
            told += self._gpus.tell(moves, now_s, self.active)
        if self._steered and self._instances.is_due(now_s):
            told += self._instances.tell(
                _instance_moves(self._layout, decision), now_s, self.active
            )
        return told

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

    def _tell_settings(self, decision: Decision) -> list[Move]:
        """An approval repeats until it reads back, which in shadow is for ever."""
        approved, in_force, told = decision.approved, decision.screened.actuators.value, []
        for i in np.flatnonzero(~np.isnan(approved.setting) & (approved.setting != self._setting)):
            self._setting[i] = approved.setting[i]
            actuator, to = self._layout.actuators[i], round(float(approved.setting[i]), 2)
            now = None if np.isnan(in_force[i]) else round(float(in_force[i]), 2)
            reason, verdict = setting_reason(decision, i), Verdict(approved.setting_verdict[i]).text
            facts = {"now": now, "to": to, "reason": reason, "interlock": verdict}
            _log.info(f"{self._prefix}move", key=actuator.key, **facts)
            unit = actuator.kind.measure.symbol
            change = f"to {to:g} {unit}" if now is None else f"{now:g} to {to:g} {unit}"
            told.append(Move(approved.time_s, actuator.key, change, reason, verdict, self.active))
        self._setting[approved.release] = np.nan
        return told

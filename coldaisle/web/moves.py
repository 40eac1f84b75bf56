"""Moves, in words."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.loop import Decision
from coldaisle.models.commands import WHY_TEXT, Why
from coldaisle.safety.verdict import Verdict
from coldaisle.web.frame import gpu_verdicts

_RETREATS = Verdict.TRIP, Verdict.FAIL_SAFE, Verdict.NO_READ_BACK


@dataclass(frozen=True)
class Move:
    time_s: float
    subject: str
    change: str
    reason: str
    interlock: str
    """What the interlock did to the proposal: "approved" if nothing."""
    written: bool
    """False in shadow and during a hold: it is only what would have been done."""


@dataclass(frozen=True)
class GpuMove:
    """The GPUs that are where they are for one reason."""

    gpus: int
    cap_w: str
    clock_mhz: str
    reason: str
    interlock: str

    @property
    def words(self) -> tuple[str, str]:
        return f"{self.gpus:,} GPUs", f"cap (W) {self.cap_w}, ceiling (MHz) {self.clock_mhz}"


def gpu_moves(decision: Decision, among: Bools | None = None) -> list[GpuMove]:
    approved = decision.approved
    causes = decision.proposal.why.astype(np.int64) * 256 + gpu_verdicts(decision)
    if among is not None:
        causes = np.where(among, causes, -1)
    moves = []
    for cause in np.flatnonzero(np.bincount(causes[causes >= 0])):
        members = causes == cause
        why, verdict = divmod(int(cause), 256)
        caps, clocks = span(approved.cap_w[members]), span(approved.clock_mhz[members])
        texts = WHY_TEXT[Why(why)], Verdict(verdict).text
        moves.append(GpuMove(int(members.sum()), caps, clocks, *texts))
    return moves


def setting_reason(decision: Decision, actuator: int | np.integer) -> str:
    if decision.approved.setting_verdict[actuator] in _RETREATS:
        return "a retreat to the safe value"
    return decision.proposal.setting_reason[actuator]


def span(values: Floats) -> str:
    values = values[~np.isnan(values)]
    if not len(values):
        return "as found"
    return "-".join(dict.fromkeys(f"{value:.0f}" for value in (values.min(), values.max())))

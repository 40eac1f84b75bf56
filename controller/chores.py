"""Which of the controller's slow jobs a step does. They take turns, so that no step is long."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from coldaisle.config.layout import Layout

# Rooms, request sizes and miss rates move over minutes, so they are not worked out at every step.
_REVIEW_PERIOD_S = 30.0
# A long gap between steps is not that much evidence.
_MOST_SPAN_PERIODS = 4


class Chore(StrEnum):
    REVIEW = "review"
    STEER = "steer"
    REQUEST = "request"


@dataclass(frozen=True)
class ChoresState:
    reviewed_s: float = -np.inf
    requested_s: float = -np.inf
    span_s: float = 0.0
    """The time that the last review covered."""
    waiting: tuple[str, ...] = ()


class Chores:
    def __init__(self, layout: Layout) -> None:
        self._control, self._plans = layout.site.control, bool(layout.zones)
        self._review_period_s = min(_REVIEW_PERIOD_S, self._control.plan_period_s / 2)
        self._take_turns = self._review_period_s >= len(Chore) * self._control.period_s
        self.state = ChoresState()

    def due(self, time_s: float, last_s: float, period_s: float) -> bool:
        # Half a step's grace, so that jitter does not put it off by a whole one.
        return time_s - last_s >= period_s - self._control.period_s / 2

    def take(self, time_s: float, urgent: bool) -> tuple[str, ...]:
        """A review, then steering, then a plan's request. The first step does all three.

        Steering that is `urgent` does not wait its turn.
        """
        state = self.state
        reviewed_s, requested_s, span_s = state.reviewed_s, state.requested_s, state.span_s
        now, waiting = state.waiting[:1], state.waiting[1:]
        plan_due = self._plans and self.due(time_s, requested_s, self._control.plan_period_s)
        if plan_due or self.due(time_s, reviewed_s, self._review_period_s):
            now, waiting = (Chore.REVIEW.value, *state.waiting), (Chore.STEER.value,)
            if plan_due:
                requested_s, waiting = time_s, (*waiting, Chore.REQUEST.value)
            if reviewed_s == -np.inf or not self._take_turns:
                now, waiting = now + waiting, ()
            elif urgent:
                now, waiting = now + waiting[:1], waiting[1:]
            span_s = min(time_s - reviewed_s, _MOST_SPAN_PERIODS * self._review_period_s)
            reviewed_s = time_s
        self.state = ChoresState(reviewed_s, requested_s, span_s, waiting)
        return now

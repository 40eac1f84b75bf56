"""Each pool's account of late requests against its `violation_budget`, over a rolling window.

Only what has been earned is spent: the more of the window's allowance is in hand, the less reserve
is kept. A pool that is overdrawn, and still missing, gives up its saving step by step.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Floats
from coldaisle.config.layout import Layout
from coldaisle.models.commands import Event

_SLOTS = 60
# Engines' histograms give only an estimate of what was late, so part of the budget is never spent.
_SPENDABLE = 0.8
# With this share of a window's allowance in hand, caution is this. Chosen on simulated halls 0-3.
_CREDITS, _CAUTIONS = (-0.3, 0.0, 0.35), (3.3, 2.1, 0.4)
# The saving is given up over this long, and taken back as slowly.
_GIVE_UP_S = 300.0
# Caution falls by one deviation in no less than this, so that misses show before it goes further.
_EASE_S = 150.0
# An overdraft of fewer requests than this may be chance.
_LEAST_OVERDRAFT = 3.0
# Fewer late requests than this say little of their rate, so they move caution less.
_TELLING = 30.0

_SHORT = "{share:.2%} of the last {minutes:.0f} min of requests were late, against {budget:.2%}"
_GIVING_UP = ": it gives up saving until that recovers"


@dataclass(frozen=True)
class MissAccountState:
    slot: Floats
    """A row for each part of the window, as have the next two, and a column for each pool."""
    requests: Floats
    late: Floats
    since_s: float
    caution: Floats
    """How many deviations of bad luck the pool is to be ready for."""
    short: Bools
    given_up: Floats
    """The share of its saving. At 1 it runs as it was found."""

    @property
    def late_share(self) -> Floats:
        """Over the window. NaN without a request."""
        requests = self.requests.sum(axis=0)
        share: Floats = self.late.sum(axis=0) / np.where(requests > 0, requests, np.nan)
        return share


class MissAccount:
    def __init__(self, layout: Layout) -> None:
        pools = layout.site.pools.values()
        self._names = layout.pools
        self._budget = np.array([pool.violation_budget for pool in pools])
        self._window_s = np.array([pool.violation_window_s for pool in pools])
        table, row = np.zeros((_SLOTS, len(pools))), np.zeros(len(pools))
        caution = np.interp(row, _CREDITS, _CAUTIONS)
        self.state = MissAccountState(table - np.inf, table, table, np.nan, caution, row > 0, row)

    def update(
        self, time_s: float, requests: Floats, late: Floats, span_s: float
    ) -> tuple[Event, ...]:
        state, budget = self.state, self._budget
        slot = np.floor(time_s * _SLOTS / self._window_s)
        this = np.arange(_SLOTS)[:, None] == slot % _SLOTS
        kept = np.abs(slot - state.slot) < _SLOTS
        counted, missed = state.requests * kept + this * requests, state.late * kept + this * late
        allowed, spent = budget * counted.sum(axis=0), missed.sum(axis=0)

        # A quiet hour's credit goes only a little way at the peak.
        since_s = time_s if np.isnan(state.since_s) else state.since_s
        filled = np.clip((time_s - since_s) / self._window_s, 1 / _SLOTS, 1)
        whole = np.maximum(allowed / filled, budget * requests * self._window_s / span_s)
        credit = (_SPENDABLE * allowed - spent) / np.maximum(whole, _TELLING)

        short = spent > allowed + np.where(state.short, 0, _LEAST_OVERDRAFT)
        # One that has stopped missing recovers no sooner for giving up more.
        pressure = np.minimum(late / np.maximum(budget * requests, 1e-9) - 0.5, 3)
        given_up = state.given_up + np.where(short, pressure, -1) * span_s / _GIVE_UP_S
        self.state = MissAccountState(
            slot=np.where(this, slot, state.slot),
            requests=counted,
            late=missed,
            since_s=since_s,
            caution=np.maximum(
                np.interp(credit, _CREDITS, _CAUTIONS), state.caution - span_s / _EASE_S
            ),
            short=short,
            given_up=np.clip(given_up, 0, 1),
        )
        return tuple(map(self._event, np.flatnonzero(short != state.short).tolist()))

    def _event(self, pool: int) -> Event:
        subject, state = f"pools.{self._names[pool]}", self.state
        if not state.short[pool]:
            return Event(
                "info", "miss_budget_spent_ended", subject, "it is within its budget again"
            )
        minutes = self._window_s[pool] / 60
        facts = _SHORT.format(
            share=state.late_share[pool], minutes=minutes, budget=self._budget[pool]
        )
        return Event("warning", "miss_budget_spent", subject, facts + _GIVING_UP)

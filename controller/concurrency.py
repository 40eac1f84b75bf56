"""How many requests each instance of one pool may hold at once."""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats

_LEAST, _MOST = 4.0, 4096.0
# With nowhere to spill to, a queue helps nobody: only a runaway batch is stopped.
_LOOSE = 4.0
# Of the breaking batch: a little more would cost more requests their objective than it carries.
_FULL = 0.85
_NEARLY_FULL = 0.7
# Places are kept free for this long a run of arrivals, so that none waits for the next decision.
_FREE_S = 2.0


@dataclass(frozen=True)
class Batches:
    """For each instance."""

    safe: Floats
    """The most that keeps the objective, at the fastest clock that heat and power allow it."""
    breaking: Floats
    """Where the mean request misses it, at that clock."""
    breaking_at_top: Floats
    saturating: Floats
    """However tight the objective, a loose limit under this would cost throughput."""


def limits(batches: Batches, held: Bools) -> Floats:
    """The `held` ones take what they can serve in time, since the others have room."""
    loose = np.maximum(_LOOSE * batches.breaking_at_top, batches.saturating)
    return np.clip(np.where(held, batches.safe, loose), _LEAST, _MOST)


def triage(batches: Batches, serving: Bools, in_flight: Floats, load: float) -> Floats:
    """Shared evenly, an overload makes every request late. So the fewest take all of the excess.

    Nothing is refused: those few stream slowly, and a large batch gets more done for each watt.
    """
    loose = limits(batches, np.zeros_like(serving))
    full = np.clip(np.maximum(_FULL * batches.breaking, batches.safe), _LEAST, loose)
    places, wanted = full[serving].sum(), in_flight[serving].sum()
    if wanted < _NEARLY_FULL * places:
        return loose
    # The fullest are late already, and choosing them keeps the choice steady.
    order = np.flatnonzero(serving)[np.argsort(-(in_flight / full)[serving], kind="stable")]
    short = wanted + _FREE_S * load - places
    spill = order[: np.searchsorted(np.cumsum((loose - full)[order]), short) + 1]
    full[spill] = loose[spill]
    return np.where(serving, full, loose)

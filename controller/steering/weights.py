"""Which instances of one pool take requests, how many each, and how many each may hold at once.

Arrays here cover one pool. Weights suit a least-connections router, which keeps each instance's
batch in proportion to its weight.
"""

import math
from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints

_LEAST_WEIGHT = 0.05
# Weights closer to full than this are not worth a difference.
_NEARLY_FULL = 0.85

_LEAST, _MOST = 4.0, 4096.0
# With nowhere to spill to, a queue helps nobody: only a runaway batch is stopped.
_LOOSE = 4.0
# Of the breaking batch: a little more would cost more requests their objective than it carries.
_FULL = 0.85
_CROWDED = 0.7
# Places are kept free for this long a run of arrivals, so that none waits for the next decision.
_FREE_S = 2.0


def rest_order(group: Ints, resting: Bools, headroom_k: Floats) -> Floats:
    """From 0 for the last to rest to 1 for the first: the least headroom, evenly over the rows."""
    order = np.lexsort((-headroom_k, resting, group))
    _, first, size = np.unique(group[order], return_index=True, return_counts=True)
    place = np.empty(len(order))
    place[order] = (np.arange(len(order)) - np.repeat(first, size) + 0.5) / np.repeat(size, size)
    return place


def choose_resting(
    resting: Bools, free: Bools, order: Floats, share: Floats, wanted: float, may_rest: bool
) -> Bools:
    """As many serve as are `wanted`, and as it takes to carry the pool's present load.

    `share` is the part of that load which each could carry flat out. `free` marks ours to move.
    """
    resting = resting & free
    turn = np.lexsort((order, resting, free))
    turn = turn[(share > 0)[turn]]
    enough = int(np.searchsorted(np.cumsum(share[turn]), 1)) + 1
    count = max(enough, math.ceil(wanted), 0 if may_rest else int((~resting[turn]).sum()))
    resting[turn] = (np.arange(len(turn)) >= count) & free[turn]
    return resting


def weights(batch: Floats, serving: Bools) -> Floats:
    """In proportion to the batch that each can hold."""
    weight = batch / batch[serving].max(initial=1e-9)
    weight = np.where(weight > _NEARLY_FULL, 1, np.maximum(np.round(weight, 1), _LEAST_WEIGHT))
    return weight * serving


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
    if wanted < _CROWDED * places:
        return loose
    # The fullest are late already, and choosing them keeps the choice steady.
    order = np.flatnonzero(serving)[np.argsort(-(in_flight / full)[serving], kind="stable")]
    short = wanted + _FREE_S * load - places
    spill = order[: np.searchsorted(np.cumsum((loose - full)[order]), short) + 1]
    full[spill] = loose[spill]
    return np.where(serving, full, loose)

"""Which instances of one pool take requests, and how many each.

Arrays here cover one pool. Weights suit a least-connections router, which keeps each instance's
batch in proportion to its weight.
"""

import math

import numpy as np

from coldaisle.config.arrays import Bools, Floats, Ints

# An instance is rested only if those left would still have this much over the load.
_REST_SPARE = 1.12
# Of the pool, at each review: every move sends some conversations to a cold cache.
_REST_SHARE = 0.05
_LEAST_WEIGHT = 0.05
# Weights closer to full than this are not worth a difference.
_NEARLY_FULL = 0.85


def rest_order(group: Ints, resting: Bools, headroom_k: Floats) -> Floats:
    """From 0 for the last to rest to 1 for the first: the least headroom, evenly over the rows."""
    order = np.lexsort((-headroom_k, resting, group))
    _, first, size = np.unique(group[order], return_index=True, return_counts=True)
    place = np.empty(len(order))
    place[order] = (np.arange(len(order)) - np.repeat(first, size) + 0.5) / np.repeat(size, size)
    return place


def choose_resting(
    resting: Bools,
    free: Bools,
    order: Floats,
    rate: Floats,
    load: float,
    least: int,
    may_rest: bool,
) -> Bools:
    """Wakes at once as many as the load needs, and rests a few when they can be spared.

    `rate` is what each would carry at its thriftiest clock, and `free` marks ours to move.
    """
    resting = resting & free
    serving = ~resting & (rate > 0)
    spare, extra = rate[serving].sum() - load, int(serving.sum()) - least
    if spare < 0 or extra < 0:
        sleepers = np.flatnonzero(resting)[np.argsort(order[resting], kind="stable")]
        enough = int(np.searchsorted(np.cumsum(rate[sleepers]), -spare)) + 1
        resting[sleepers[: max(enough * (spare < 0), -extra)]] = False
    elif may_rest:
        awake = serving & free
        tired = np.flatnonzero(awake)[np.argsort(-order[awake], kind="stable")]
        tired = tired[: min(math.ceil(_REST_SHARE * len(rate)), extra)]
        resting[tired[np.cumsum(rate[tired]) <= spare - (_REST_SPARE - 1) * load]] = True
    return resting


def weights(batch: Floats, serving: Bools, overflow: Bools) -> Floats:
    """In proportion to the batch that each can hold. `overflow` ones take only what spills."""
    main = serving & ~overflow if (serving & ~overflow).any() else serving
    weight = batch / batch[main].max(initial=1e-9)
    weight = np.where(weight > _NEARLY_FULL, 1, np.maximum(np.round(weight, 1), _LEAST_WEIGHT))
    return np.where(main, weight, serving * _LEAST_WEIGHT)

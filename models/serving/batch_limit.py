"""How many requests each engine can run at once: its own limit, or what its KV cache holds.

Past either, new requests wait for old ones to end, however fast the GPUs are.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.base.arrays import Floats, fill, group_max, group_sum
from coldaisle.config.layout import Layout
from coldaisle.models.serving.counters import Increase
from coldaisle.models.snapshot import ServingReadings

# A batch that stands at its largest for this many readings, with requests waiting, is at its limit.
_READINGS_AT_LIMIT = 5
# A smaller one may only be held up by a long prompt.
_LEAST_LIMIT = 8
# A gauge may be read between one request's end and the next one's start.
_AT_LIMIT = 0.98
_KV_TAU_S = 60.0
# Engines keep a little of the cache free, and the prompt that is next must fit whole.
KV_FULL = 0.95
# A cache this full shows what its own requests take, whatever those of its peers do.
_KV_TELLING = 0.6


@dataclass(frozen=True)
class BatchLimitState:
    largest: Floats
    """For each instance: the largest batch since its engine started."""
    stood: Floats
    """For how many readings on end it has stood there. It stays once that is enough."""
    requests: Floats
    kv_totals: Floats
    """For each pool: recent running requests, and the shares of a KV cache that they held."""
    kv_batch: Floats
    """For each instance: the batch that would fill its cache, or NaN while that is nearly empty."""


class BatchLimit:
    def __init__(self, layout: Layout) -> None:
        self._pool, self._pools = layout.instance_pool, len(layout.pools)
        pools = layout.site.pools.values()
        self._prior = np.array([pool.model.max_batch for pool in pools], float)
        none = np.zeros(len(self._pool))
        self.state = BatchLimitState(none, none, none, np.zeros((2, self._pools)), none + np.nan)

    def update(self, grown: Increase, serving: ServingReadings) -> None:
        state, fresh = self.state, grown.span_s > 0
        running = fill(serving.running, 0.0)
        # A restarted engine may have been given another limit.
        was = np.where(serving.requests < state.requests, 0, state.largest)
        kv_usage = np.where(grown.preemptions > 0, 1, serving.kv_usage)
        stands = (
            (running >= np.maximum(_AT_LIMIT * was, _LEAST_LIMIT))
            & (serving.waiting > 0)
            & ~(kv_usage > KV_FULL)
        )
        shown = state.stood >= _READINGS_AT_LIMIT
        stood = np.where(fresh & ~shown, (state.stood + 1) * stands, state.stood)
        held = np.where(fresh & (kv_usage > 0), (running, kv_usage), 0.0) * grown.span_s
        keep = np.exp(fill(group_max(grown.span_s, self._pool, self._pools), 0.0) / -_KV_TAU_S)
        self.state = BatchLimitState(
            np.maximum(was, running),
            np.where(running > was, 0, stood),
            fill(serving.requests, state.requests),
            state.kv_totals * keep + [group_sum(row, self._pool, self._pools) for row in held],
            running / np.where(serving.kv_usage > _KV_TELLING, serving.kv_usage, np.nan),
        )

    def most(self) -> Floats:
        """For each instance. Those of a pool are taken to be set up alike until one shows not."""
        state, pool = self.state, self._pool
        largest = fill(group_max(state.largest, pool, self._pools), 0.0)
        # Limits are mostly powers of two.
        guess = self._prior * 2 ** np.ceil(np.log2(np.maximum(largest / self._prior, 1)))
        shown = np.where(state.stood >= _READINGS_AT_LIMIT, state.largest, np.nan)
        peers = group_max(shown, pool, self._pools)
        slots = fill(shown, np.where(peers >= largest, peers, guess)[pool])
        most: Floats = np.maximum(np.fmin(slots, KV_FULL * self.cache_batch()), 1)
        return most

    def cache_batch(self) -> Floats:
        """For each instance: the batch that would fill its KV cache, if it reports that."""
        running, kv_usage = self.state.kv_totals
        usual = running / np.where(running > 0, kv_usage, np.nan)
        return fill(self.state.kv_batch, usual[self._pool])

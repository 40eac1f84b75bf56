"""LLM serving, request by request and iteration by iteration.

An iteration is one decode step for the whole batch plus a chunk of prefill, their times added.
Work is counted in seconds at top clock; `prefill_slow` and `decode_slow` stretch it.
"""

import copy
from collections.abc import Sequence

import numpy as np

from coldaisle.config.arrays import Ints
from coldaisle.config.compute import Pool
from coldaisle.drivers.sim.compiled import Row, Table, columns, compiled, table

PREFILL_S_PER_TOKEN = 1e-4
DECODE_S_PER_REQUEST = 3e-4
_DECODE_S = 0.0295
_CHUNK_TOKENS = 2048
_MAX_BATCH = 256
_PATIENCE_S = 300.0
"""A client gives up on a request that has been queued for this long."""
_DECODE_DRAW = np.interp(np.arange(_MAX_BATCH + 1), (8, 32, 128, 256), (486, 560, 669, 691)) / 700

# fmt: off
TTFT_EDGES_S = np.array([
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560, np.inf,
])
TPOT_EDGES_S = np.array([
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
    np.inf,
])
# fmt: on

ARRIVAL = columns("time_s", "pool prompt output")
_REQUEST = columns("arrival_s first_token_s", "prompt output unread last_step next")
_ENGINE = columns(
    # The objective, the served model's speed, and the pace that its slowest GPU allows.
    "ttft_s ttft_multiple tpot_s prefill_scale decode_scale prefill_slow decode_slow "
    # The iteration under way, and the work done in this call to `serve`.
    "since_s until_s prefill_left_s decode_left_s decode_draw "
    "prefill_done_s decode_done_s decode_draw_s "
    # What the engine's metrics page shows.
    "prompt_tokens output_tokens ttft_sum_s tpot_sum_s",
    # `queue` is a list in order of arrival, and `decoding` a list in order of finishing.
    "pool connections queue queue_end prefilling decoding batch steps",
    ttft_buckets=len(TTFT_EDGES_S),
    tpot_buckets=len(TPOT_EDGES_S),
)
_LEDGER = columns("", "free in_flight turn requests on_time tokens")


class Fleet:
    """Serving engines behind least-connections load balancers, one for each pool."""

    def __init__(self, pools: Sequence[Pool], engine_pool: Ints, scale: float = 1.0) -> None:
        self.engines = table(
            len(engine_pool),
            _ENGINE,
            pool=engine_pool,
            ttft_s=[pools[p].ttft_s for p in engine_pool],
            ttft_multiple=[pools[p].ttft_prefill_multiple for p in engine_pool],
            tpot_s=[pools[p].tpot_s for p in engine_pool],
            prefill_scale=scale,
            decode_scale=scale,
            prefill_slow=1.0,
            decode_slow=1.0,
            decode_draw=_DECODE_DRAW[0],
            until_s=np.inf,
            queue=-1,
            decoding=-1,
        )
        self._requests = table(0, _REQUEST)
        self._ledger = table(1, _LEDGER, free=-1)
        self._arrivals = table(0, ARRIVAL)
        self._next = 0

    def expect(self, arrivals: Table) -> None:
        """The next requests, in time order. All earlier ones must have arrived."""
        self._arrivals, self._next = arrivals, 0
        size = len(self._requests)
        short = int(self._ledger["in_flight"][0]) + len(arrivals) - size
        if short > 0:
            extra = table(short, _REQUEST, next=size + 1 + np.arange(short))
            extra["next"][-1] = self._ledger["free"][0]
            self._ledger["free"] = size
            self._requests = np.concatenate((self._requests, extra))

    def serve(self, until_s: float) -> None:
        self._next = _serve(
            self.engines, self._requests, self._ledger, self._arrivals, self._next, until_s
        )

    def outcome(self, now_s: float) -> tuple[int, int, int]:
        """Requests since time 0, how many missed their objective, and the tokens they were given.

        Those in flight are judged on a copy, which runs on at the present pace with no new
        arrivals. Whatever a client would not have waited for is a miss.
        """
        rest = copy.deepcopy(self)
        rest.expect(table(0, ARRIVAL))
        rest.serve(now_s + _PATIENCE_S)
        ledger = rest._ledger[0]
        requests = int(ledger["requests"])
        return requests, requests - int(ledger["on_time"]), int(ledger["tokens"])


@compiled
def _serve(
    engines: Table, requests: Table, ledgers: Table, arrivals: Table, first: int, until_s: float
) -> int:
    ledger = ledgers[0]
    for engine in engines:
        engine.prefill_done_s = engine.decode_done_s = engine.decode_draw_s = 0.0
        if engine.until_s < np.inf:
            _schedule(engine)
    while first < len(arrivals) and arrivals[first].time_s < until_s:
        arrival = arrivals[first]
        for engine in engines:
            if engine.until_s <= arrival.time_s:
                _iterate(engine, requests, ledger, arrival.time_s)
        _enqueue(engines[_route(engines, ledger, arrival.pool)], requests, ledger, arrival)
        first += 1
    for engine in engines:
        _iterate(engine, requests, ledger, until_s)
        if engine.until_s < np.inf:
            _work(engine, (until_s - engine.since_s) / (engine.until_s - engine.since_s))
            engine.since_s = until_s
    return first


@compiled
def _route(engines: Table, ledger: Row, pool: int) -> int:
    """The pool's engine with the fewest connections. Ties take turns."""
    best, fewest, i = -1, np.inf, ledger.turn
    for _ in range(len(engines)):
        i = i + 1 if i + 1 < len(engines) else 0
        if engines[i].pool == pool and engines[i].connections < fewest:
            best, fewest = i, engines[i].connections
    ledger.turn = best
    return best


@compiled
def _enqueue(engine: Row, requests: Table, ledger: Row, arrival: Row) -> None:
    slot = ledger.free
    request = requests[slot]
    ledger.free, request.next = request.next, -1
    ledger.in_flight += 1
    ledger.requests += arrival.time_s >= 0
    request.arrival_s, request.output = arrival.time_s, arrival.output
    request.prompt = request.unread = arrival.prompt
    if engine.queue < 0:
        engine.queue = slot
    else:
        requests[engine.queue_end].next = slot
    engine.queue_end = slot
    engine.connections += 1
    if engine.until_s == np.inf:
        engine.since_s = arrival.time_s
        _take_prefill(engine, requests, ledger)
        _schedule(engine)


@compiled
def _iterate(engine: Row, requests: Table, ledger: Row, until_s: float) -> None:
    """Finish every iteration that ends by `until_s`, and start the next."""
    while engine.until_s <= until_s:
        _work(engine, 1.0)
        engine.since_s = engine.until_s
        engine.steps += 1
        engine.output_tokens += engine.batch
        engine.prefilling = 0
        while engine.queue >= 0 and requests[engine.queue].unread == 0:
            _first_token(engine, requests)
        while engine.decoding >= 0 and requests[engine.decoding].last_step <= engine.steps:
            _finish(engine, requests, ledger)
        if engine.queue >= 0:
            _take_prefill(engine, requests, ledger)
        engine.decode_draw = _DECODE_DRAW[engine.batch]
        if engine.batch:
            step_s = _DECODE_S + DECODE_S_PER_REQUEST * engine.batch
            engine.decode_left_s = step_s * engine.decode_scale
        if engine.connections:
            _schedule(engine)
        else:
            engine.until_s = np.inf


@compiled
def _schedule(engine: Row) -> None:
    prefill_s = engine.prefill_left_s * engine.prefill_slow
    engine.until_s = engine.since_s + prefill_s + engine.decode_left_s * engine.decode_slow


@compiled
def _work(engine: Row, share: float) -> None:
    prefill_s, decode_s = engine.prefill_left_s * share, engine.decode_left_s * share
    engine.prefill_left_s -= prefill_s
    engine.decode_left_s -= decode_s
    engine.prefill_done_s += prefill_s
    engine.decode_done_s += decode_s
    engine.decode_draw_s += decode_s * engine.decode_draw


@compiled
def _take_prefill(engine: Row, requests: Table, ledger: Row) -> None:
    while engine.queue >= 0 and engine.since_s - requests[engine.queue].arrival_s > _PATIENCE_S:
        slot = engine.queue
        engine.queue = requests[slot].next
        _close(engine, requests, ledger, slot)
    tokens, slot = 0, engine.queue
    while slot >= 0 and tokens < _CHUNK_TOKENS and engine.batch + engine.prefilling < _MAX_BATCH:
        taken = min(requests[slot].unread, _CHUNK_TOKENS - tokens)
        requests[slot].unread -= taken
        tokens += taken
        engine.prefilling += 1
        slot = requests[slot].next
    engine.prefill_left_s = tokens * PREFILL_S_PER_TOKEN * engine.prefill_scale


@compiled
def _first_token(engine: Row, requests: Table) -> None:
    slot = engine.queue
    request = requests[slot]
    engine.queue = request.next
    request.first_token_s = engine.since_s
    request.last_step = engine.steps + request.output - 1
    ttft_s = engine.since_s - request.arrival_s
    engine.ttft_sum_s += ttft_s
    engine.ttft_buckets[_bucket(TTFT_EDGES_S, ttft_s)] += 1
    engine.prompt_tokens += request.prompt
    engine.output_tokens += 1
    engine.batch += 1
    before, after = -1, engine.decoding
    while after >= 0 and requests[after].last_step < request.last_step:
        before, after = after, requests[after].next
    request.next = after
    if before < 0:
        engine.decoding = slot
    else:
        requests[before].next = slot


@compiled
def _finish(engine: Row, requests: Table, ledger: Row) -> None:
    slot = engine.decoding
    request = requests[slot]
    engine.decoding = request.next
    engine.batch -= 1
    tpot_s = (engine.since_s - request.first_token_s) / max(request.output - 1, 1)
    engine.tpot_sum_s += tpot_s
    engine.tpot_buckets[_bucket(TPOT_EDGES_S, tpot_s)] += 1
    if request.arrival_s >= 0:
        unloaded_s = request.prompt * PREFILL_S_PER_TOKEN * engine.prefill_scale
        allowed_s = max(engine.ttft_s, engine.ttft_multiple * unloaded_s)
        prompt_enough = request.first_token_s - request.arrival_s <= allowed_s
        ledger.on_time += prompt_enough and tpot_s <= engine.tpot_s
        ledger.tokens += request.output
    _close(engine, requests, ledger, slot)


@compiled
def _close(engine: Row, requests: Table, ledger: Row, slot: int) -> None:
    requests[slot].next, ledger.free = ledger.free, slot
    ledger.in_flight -= 1
    engine.connections -= 1


@compiled
def _bucket(edges_s: Table, value_s: float) -> int:
    index = 0
    while edges_s[index] < value_s:
        index += 1
    return index

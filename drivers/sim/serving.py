"""LLM serving, request by request and iteration by iteration.

An iteration is one decode step for the whole batch plus a chunk of prefill, their times added.
Work is counted in seconds at top clock; `prefill_slow` and `decode_slow` stretch it.

The routers are here too: numba would not notice a change to a cached callee in another file.
"""

import numpy as np

from coldaisle.drivers.sim.compiled import Row, Table, columns, compiled

PREFILL_S_PER_TOKEN = 1e-4
DECODE_S_PER_REQUEST = 3e-4
DECODE_S = 0.0295
_CHUNK_TOKENS = 2048
_MAX_BATCH = 256
PATIENCE_S = 300.0
"""A client gives up on a request that has been queued for this long."""
_QUEUE_TIME_SAMPLES = 512
DECODE_DRAW = np.interp(np.arange(_MAX_BATCH + 1), (8, 32, 128, 256), (486, 560, 669, 691)) / 700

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
REQUEST = columns(
    # When it came to the hall, to its present pool, and to its engine.
    "arrival_s entered_s sent_s first_token_s allowed_s quality",
    "prompt output unread last_step next",
)
ENGINE = columns(
    # The objective, the usual model's speed, and the pace that its slowest GPU allows.
    "ttft_s ttft_multiple tpot_s prefill_scale decode_scale prefill_slow decode_slow "
    # The variant that it serves, and its settings in the router.
    "prefill_time decode_time power quality weight concurrency "
    # The iteration under way, and the work done in this call to `serve`.
    "since_s until_s prefill_left_s decode_left_s decode_draw "
    "prefill_done_s decode_done_s decode_draw_s "
    # What the engine's metrics page shows.
    "prompt_tokens output_tokens ttft_sum_s tpot_sum_s",
    # `queue` is a list in order of arrival, and `decoding` a list in order of finishing.
    "pool prefills decodes switching connections queue queue_end prefilling decoding batch steps",
    ttft_buckets=len(TTFT_EDGES_S),
    tpot_buckets=len(TPOT_EDGES_S),
)
POOL = columns(
    "queue_s",
    # `onward` is the pool that decodes what this one has prefilled.
    "onward in_service turn queue queue_end queued closed requests on_time",
)
LEDGER = columns("quality_tokens", "free in_flight requests on_time tokens")


@compiled
def serve(
    engines: Table,
    pools: Table,
    requests: Table,
    ledger: Row,
    arrivals: Table,
    first: int,
    now_s: float,
    until_s: float,
) -> int:
    """Returns the first arrival that is still to come."""
    due, loads = _survey(engines, pools, requests)
    for p in range(len(pools)):
        _dispatch(engines, pools, requests, ledger, due, loads[p], p, now_s)

    while True:
        arrival_s = arrivals[first].time_s if first < len(arrivals) else np.inf
        if due[1] <= min(arrival_s, until_s):
            now_s, i = due[1], _least(due, 0)
            engine = engines[i]
            p, before = engine.pool, engine.connections
            _iterate(engine, pools, requests, ledger, now_s)
            _put(due, i, _due_s(engine, requests))
            if engine.connections != before:
                _put(loads[p], i, _load(engine))
        elif arrival_s < until_s:
            now_s, p = arrival_s, arrivals[first].pool
            _arrive(pools[p], requests, ledger, arrivals[first])
            first += 1
        else:
            break
        while p >= 0:
            if pools[p].queued:
                _dispatch(engines, pools, requests, ledger, due, loads[p], p, now_s)
            p = pools[p].onward

    for engine in engines:
        _iterate(engine, pools, requests, ledger, until_s)
        if engine.until_s < np.inf:
            _work(engine, (until_s - engine.since_s) / (engine.until_s - engine.since_s))
            engine.since_s = until_s
    return first


@compiled
def _survey(engines: Table, pools: Table, requests: Table) -> tuple[Table, Table]:
    """Trees over the engines: when each may next free a place, and each pool's loads."""
    leaves = 1
    while leaves < len(engines):
        leaves *= 2
    due, loads = np.full(2 * leaves, np.inf), np.full((len(pools), 2 * leaves), np.inf)
    for pool in pools:
        pool.in_service = 0
    for i, engine in enumerate(engines):
        engine.prefill_done_s = engine.decode_done_s = engine.decode_draw_s = 0.0
        if engine.until_s < np.inf:
            _schedule(engine)
        pools[engine.pool].in_service += engine.weight > 0 and not engine.switching
        _put(due, i, _due_s(engine, requests))
        _put(loads[engine.pool], i, _load(engine))
    return due, loads


@compiled
def _put(tree: Table, index: int, value: float) -> None:
    """Node n holds the least of nodes 2n and 2n + 1. The leaves are the second half."""
    node = len(tree) // 2 + index
    while node:
        tree[node] = value
        value, node = min(value, tree[node ^ 1]), node >> 1


@compiled
def _least(tree: Table, start: int) -> int:
    """The first leaf that holds the least value, going round from `start`."""
    leaves = len(tree) // 2
    node = leaves + start % leaves
    while tree[node] > tree[1]:
        while node & 1:
            node >>= 1
        node += 1
    while node < leaves:
        node = 2 * node + (tree[2 * node] > tree[1])
    return node - leaves


@compiled
def _due_s(engine: Row, requests: Table) -> float:
    """No request leaves the engine before this, so until then it can be left behind."""
    if engine.queue >= 0 or engine.decoding < 0:
        return float(engine.until_s)
    steps = requests[engine.decoding].last_step - engine.steps - 1
    # A little early, so that rounding cannot make it late.
    return float(engine.until_s + 0.999 * steps * _step_s(engine) * engine.decode_slow)


@compiled
def _load(engine: Row) -> float:
    """What HAProxy's `leastconn` ranks a server by. An idle one comes first at any weight."""
    if engine.weight == 0 or engine.switching or engine.connections >= engine.concurrency:
        return np.inf
    return float((engine.connections + 1) / engine.weight) if engine.connections else 0.0


@compiled
def _arrive(pool: Row, requests: Table, ledger: Row, arrival: Row) -> None:
    slot = ledger.free
    request = requests[slot]
    ledger.free = request.next
    ledger.in_flight += 1
    ledger.requests += arrival.time_s >= 0
    request.arrival_s, request.quality = arrival.time_s, 1.0
    request.prompt, request.output = arrival.prompt, arrival.output
    _enter(pool, requests, ledger, slot, arrival.time_s)


@compiled
def _enter(pool: Row, requests: Table, ledger: Row, slot: int, now_s: float) -> None:
    requests[slot].entered_s = now_s
    pool.requests += requests[slot].arrival_s >= 0
    if pool.in_service:
        _append(pool, requests, slot)
        pool.queued += 1
    else:  # HAProxy answers 503.
        _forget(requests, ledger, slot)


@compiled
def _dispatch(
    engines: Table,
    pools: Table,
    requests: Table,
    ledger: Row,
    due: Table,
    load: Table,
    p: int,
    now_s: float,
) -> None:
    """Send the pool's queue, oldest first, to the least loaded engines. Ties take turns."""
    pool = pools[p]
    while pool.queued:
        slot = pool.queue
        request = requests[slot]
        gave_up = now_s - request.arrival_s > PATIENCE_S
        if load[1] == np.inf and not gave_up:
            return
        pool.queue = request.next
        pool.queued -= 1
        if gave_up:
            _forget(requests, ledger, slot)
            continue
        i = pool.turn = _least(load, pool.turn + 1)
        engine = engines[i]
        _iterate(engine, pools, requests, ledger, now_s)
        # An engine that is handed a prompt's cache works out only its last token again.
        request.sent_s, request.unread = now_s, request.prompt if engine.prefills else 1
        _append(engine, requests, slot)
        engine.connections += 1
        if engine.until_s == np.inf:
            engine.since_s = now_s
            _take_prefill(engine, requests, ledger)
            _schedule(engine)
        _put(due, i, _due_s(engine, requests))
        _put(load, i, _load(engine))


@compiled
def _append(owner: Row, requests: Table, slot: int) -> None:
    requests[slot].next = -1
    if owner.queue < 0:
        owner.queue = slot
    else:
        requests[owner.queue_end].next = slot
    owner.queue_end = slot


@compiled
def _iterate(engine: Row, pools: Table, requests: Table, ledger: Row, until_s: float) -> None:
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
            _finish(engine, pools, requests, ledger)
        if engine.queue >= 0:
            _take_prefill(engine, requests, ledger)
        engine.decode_draw = DECODE_DRAW[engine.batch]
        if engine.batch:
            engine.decode_left_s = _step_s(engine)
        if engine.connections:
            _schedule(engine)
        else:
            engine.until_s = np.inf


@compiled
def _step_s(engine: Row) -> float:
    usual_s = (DECODE_S + DECODE_S_PER_REQUEST * engine.batch) * engine.decode_scale
    return float(usual_s * engine.decode_time)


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
    while engine.queue >= 0 and engine.since_s - requests[engine.queue].arrival_s > PATIENCE_S:
        slot = engine.queue
        engine.queue = requests[slot].next
        engine.connections -= 1
        _forget(requests, ledger, slot)
    tokens, slot = 0, engine.queue
    while slot >= 0 and tokens < _CHUNK_TOKENS and engine.batch + engine.prefilling < _MAX_BATCH:
        taken = min(requests[slot].unread, _CHUNK_TOKENS - tokens)
        requests[slot].unread -= taken
        tokens += taken
        engine.prefilling += 1
        slot = requests[slot].next
    engine.prefill_left_s = (
        tokens * PREFILL_S_PER_TOKEN * engine.prefill_scale * engine.prefill_time
    )


@compiled
def _first_token(engine: Row, requests: Table) -> None:
    slot = engine.queue
    request = requests[slot]
    engine.queue = request.next
    request.first_token_s = engine.since_s
    request.last_step = engine.steps + (request.output - 1) * engine.decodes
    ttft_s = engine.since_s - request.sent_s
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
def _finish(engine: Row, pools: Table, requests: Table, ledger: Row) -> None:
    slot, pool = engine.decoding, pools[engine.pool]
    request = requests[slot]
    engine.decoding = request.next
    engine.batch -= 1
    engine.connections -= 1
    tpot_s = (engine.since_s - request.first_token_s) / max(request.output - 1, 1)
    engine.tpot_sum_s += tpot_s
    engine.tpot_buckets[_bucket(TPOT_EDGES_S, tpot_s)] += 1
    pool.closed += 1
    waited_s = request.sent_s - request.entered_s
    pool.queue_s += (waited_s - pool.queue_s) / min(pool.closed, _QUEUE_TIME_SAMPLES)

    unloaded_s = request.prompt * PREFILL_S_PER_TOKEN * engine.prefill_scale
    allowed_s = engine.ttft_s
    if engine.prefills:
        allowed_s = request.allowed_s = max(allowed_s, engine.ttft_multiple * unloaded_s)
    request.quality = min(request.quality, engine.quality)
    judged, paced = request.arrival_s >= 0, tpot_s <= engine.tpot_s
    pool.on_time += judged and paced and request.first_token_s - request.entered_s <= allowed_s
    if not engine.decodes:
        _enter(pools[pool.onward], requests, ledger, slot, engine.since_s)
        return
    if judged:
        ledger.on_time += paced and request.first_token_s - request.arrival_s <= request.allowed_s
        ledger.tokens += request.output
        ledger.quality_tokens += request.quality * request.output
    _forget(requests, ledger, slot)


@compiled
def _forget(requests: Table, ledger: Row, slot: int) -> None:
    requests[slot].next, ledger.free = ledger.free, slot
    ledger.in_flight -= 1


@compiled
def _bucket(edges_s: Table, value_s: float) -> int:
    index = 0
    while edges_s[index] < value_s:
        index += 1
    return index

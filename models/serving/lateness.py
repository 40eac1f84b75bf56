"""How many requests missed their objective, from histograms that do not quite say.

No engine knows the objective: its edges lie elsewhere, it does not know that a long prompt is
allowed longer, and it may time tokens where the objective is for requests.
"""

from statistics import NormalDist

import numpy as np

from coldaisle.base.arrays import Floats, fill
from coldaisle.models.serving.counters import Increase, times_each_token
from coldaisle.models.serving.latency import Mix, Objective
from coldaisle.models.snapshot import LatencyCounters, ServingReadings, SteeringReadings

# Twenty equally likely requests stand for all.
_SHARES = (np.arange(20)[:, None] + 0.5) / 20
_DEVIATIONS = np.vectorize(NormalDist().inv_cdf)(_SHARES)
# Outputs' lengths, over their mean, are taken as lognormal with a production chat trace's spread.
_LENGTH_SD = 0.85
# So few live within one reading. The scatter is widened for its skew. Both fitted on halls 0-3.
_FLEETING, _SKEW = 0.05, 1.1
_NODES = np.linspace(-3.5, 2.5, 13)
_LENGTH_SHARES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_LENGTHS = np.exp(_LENGTH_SD * _NODES - _LENGTH_SD**2 / 2)[:, None]
_LOGISTIC = 1.702
"""A logistic curve of this slope is within 0.01 of the normal one, and has the heavier tail."""


def late_requests(
    grown: Increase,
    usual: Increase,
    serving: ServingReadings,
    steering: SteeringReadings,
    mix: Mix,
    objective: Objective,
    prefill_s_per_token: Floats,
    clock: Floats,
) -> Floats:
    """For each instance. `usual` is its pool's growth over the last minutes."""
    # The engine never sees the wait in the router. It is taken as exponential, and it counts only
    # while some still wait: the router's mean is of past requests, and its queue is of the present.
    ahead_s = steering.queued * usual.span_s / np.maximum(usual.requests, 1)
    router_s = np.where(steering.queued > 0, np.fmax(steering.queue_s, ahead_s), 0) + 1e-3
    in_router = grown.requests * np.exp(-objective.ttft_s / router_s)
    first = _over(
        objective.ttft_s - router_s,
        serving.ttft,
        (grown.ttft_over_lower, grown.ttft_over_upper),
        (usual.ttft_over_lower, usual.ttft_over_upper),
    )
    by_waits = _late_by_waits(grown, usual, serving, mix, objective, prefill_s_per_token, clock)
    # Any prompt with extra allowance may be among those over the objective, and yet be on time.
    # Then only the waits, which do not depend on a prompt's own length, tell how many were late.
    allowance_s = objective.ttft_prefill_multiple * mix.whole_prefill_s(prefill_s_per_token)
    least_long, spread = objective.ttft_s / (allowance_s + 1e-9), mix.whole_spread()
    long_share = _normal_tail(np.log(least_long) / spread + spread / 2)
    over_share = (usual.ttft_over_lower + 1) / (usual.requests + 1)
    excused = np.minimum(long_share / over_share, 1) * (usual.queue_count > 0)
    untimed = 1 - serving.ttft.count / np.maximum(serving.requests, 1)
    first = np.maximum(first * (1 - excused), by_waits * np.fmax(excused, untimed))

    paced = _late_by_pace(
        grown, serving, mix, objective, prefill_s_per_token * mix.prompt_tokens / clock
    )
    made = grown.tpot_count / mix.output_tokens
    between = np.clip(paced * grown.tpot_count, grown.tpot_over_upper, grown.tpot_over_lower)
    rest = np.where(
        times_each_token(serving),
        paced * (made + _FLEETING * np.maximum(grown.requests - made, 0)),
        between,
    )
    late: Floats = np.where(grown.span_s > 0, in_router + first + rest, 0.0)
    return late


def _over(
    time_s: Floats,
    edges: LatencyCounters,
    counts: tuple[Floats, Floats],
    usual: tuple[Floats, Floats],
) -> Floats:
    """The count over a time between two edges, taking the tail there as exponential."""
    (over_lower, over_upper), width_s = counts, edges.upper_s - edges.lower_s
    place = (time_s - edges.lower_s) / np.where(width_s > 0, width_s, np.inf)
    thinning = _thinning(*usual)
    share = (thinning ** np.clip(place, 0, 1) - thinning) / (1 - thinning)
    over: Floats = over_upper + (over_lower - over_upper) * share
    return over


def _thinning(over_lower: Floats, over_upper: Floats) -> Floats:
    return np.minimum((over_upper + 0.5) / (over_lower + 1), 0.999)


def _late_by_waits(
    grown: Increase,
    usual: Increase,
    serving: ServingReadings,
    mix: Mix,
    objective: Objective,
    prefill_s_per_token: Floats,
    clock: Floats,
) -> Floats:
    """Those that waited longer than their own prefill left of what they were allowed."""
    edges, spread = serving.queue, mix.whole_spread()
    length = np.exp(spread * _DEVIATIONS - spread**2 / 2)
    allowed_s = length * objective.ttft_prefill_multiple * mix.whole_prefill_s(prefill_s_per_token)
    own_s = length * mix.prompt_tokens * prefill_s_per_token / clock
    # It also takes part in the step that is under way, and in its own.
    own_s += 2 * usual.tpot_sum_s / np.maximum(usual.tpot_count, 1)
    left_s = np.maximum(np.maximum(allowed_s, objective.ttft_s) - own_s, 1e-3)
    usual_counts = usual.queue_over_lower, usual.queue_over_upper
    waited = _over(left_s, edges, (grown.queue_over_lower, grown.queue_over_upper), usual_counts)
    # Past the upper edge, one wait is all the time that is left over, and many are exponential.
    between_s = (grown.queue_over_lower - grown.queue_over_upper) * edges.lower_s
    upper_s, count = np.fmin(edges.upper_s, 1e6), np.maximum(grown.queue_over_upper, 1)
    beyond_s = np.fmax((grown.queue_sum_s - between_s) / count - upper_s, 1e-3)
    late: Floats = waited * np.exp(-((np.fmax(left_s - upper_s, 0) / beyond_s) ** (1 + 3 / count)))
    return fill(late.mean(axis=0), 0.0)


def _late_by_pace(
    grown: Increase, serving: ServingReadings, mix: Mix, objective: Objective, prompt_s: Floats
) -> Floats:
    """The share of requests whose own mean time per token was over the objective.

    That mean scatters about the reading's by how many prefills the request happens to meet, so
    short requests are most at risk. Long ones may outlast a slow reading, so this errs high.
    """
    mean_s = grown.tpot_sum_s / np.maximum(grown.tpot_count, 1)
    # A request's own mean is counted only at its end. The gauge and the tokens show the present.
    gauged_s = grown.stream_s / np.maximum(grown.output_tokens, 1)
    by_gauge = (times_each_token(serving) == 0) & ~(serving.counts_at_end > 0)
    mean_s = np.where(by_gauge, (mean_s + gauged_s) / 2, mean_s)
    tokens = np.maximum(_LENGTHS * mix.output_tokens, 1)
    busy = np.minimum(grown.requests * prompt_s / np.maximum(grown.span_s, 1e-9), 1)
    scatter_s = (
        _SKEW * mean_s * np.sqrt(busy / (1 + tokens * mean_s / (mix.scatter * prompt_s))) + 1e-6
    )
    return fill(_LENGTH_SHARES @ _normal_tail((objective.tpot_s - mean_s) / scatter_s), 0.0)


def _normal_tail(deviations: Floats) -> Floats:
    tail: Floats = 0.5 - 0.5 * np.tanh(_LOGISTIC / 2 * deviations)
    return tail

"""Where each core's temperature goes from now under a constant power, and how sure that is.

A course is the filter's belief, brought up to now: one record for each GPU. The response to a
change of power is a straight line, through the model's curve at `base_w` and at full power. A
parabola learned over a narrow range is not safe to follow further.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from coldaisle.config.arrays import Floats
from coldaisle.config.compiled import Rows, Shape, inlined, kernel
from coldaisle.models import thermal
from coldaisle.models.heat_filter import (
    AIR,
    AIR_DRIFT_K2_PER_S,
    FAST_B,
    FAST_R,
    LOG_TAU,
    SINK,
    SINK_B,
    SINK_R,
    SIZE,
    SOAK_R,
    Belief,
)

_TREND_FADES_S = 300.0
_LAST_POWER_FADES_S = 10.0

_FIELDS = (
    "sink_tau_s",
    "soak_tau_s",
    "soak_w",
    "last_w",
    "base_w",  # The recent mean power.
    "max_w",
    "air_k_per_s",
    "sink_c",  # The core at base_w, less fast_k_per_w · base_w.
    "sink_gap_k",  # What the sink has still to rise at base_w, and likewise the soak.
    "soak_gap_k",
    "fast_k_per_w",
    "sink_k_per_w",
    "slow_k_per_w",  # The sink's and the soak's together.
)
_RECORD = np.dtype([("mean", "f8", (SIZE,)), *((name, "f8") for name in _FIELDS)], align=True)
Courses = Annotated[NDArray[Any], Shape(1, _RECORD, packed=True, writable=True)]
Course = Any


def courses(
    belief: Belief,
    time_s: float,
    base_w: Floats,
    air_k_per_s: Floats,
    max_w: Floats,
    soak_tau_s: Floats,
) -> Courses:
    result = np.empty(len(base_w), _RECORD)
    read = belief.mean, belief.soak_w, belief.power_w, time_s - belief.time_s
    _chart(result, *read, base_w, air_k_per_s, max_w, soak_tau_s)
    return result


@kernel
def _chart(
    result: Courses,
    mean: Rows,
    soak_w: Floats,
    last_w: Floats,
    age_s: Floats,
    bases_w: Floats,
    air_k_per_s: Floats,
    max_w: Floats,
    soak_tau_s: Floats,
) -> None:
    for n, base_w in enumerate(bases_w):
        gpu = result[n]
        x = gpu.mean
        for i in range(SIZE):
            x[i] = mean[i, n]
        gpu.base_w, gpu.max_w, gpu.air_k_per_s = base_w, max_w[n], air_k_per_s[n]
        gpu.sink_tau_s, gpu.soak_tau_s = math.exp(x[LOG_TAU]), soak_tau_s[n]
        gpu.soak_w, gpu.last_w = soak_w[n], last_w[n]
        settled_c = x[AIR] + thermal.rise_k(base_w, gpu.max_w, x[SINK_R], x[SINK_B])
        if age_s[n] > 0:
            # Since its last reading, a GPU has most likely drawn its recent mean.
            x[SINK] = thermal.lagged(x[SINK], settled_c, age_s[n], gpu.sink_tau_s)
            gpu.soak_w = thermal.lagged(gpu.soak_w, base_w, age_s[n], gpu.soak_tau_s)
            gpu.last_w = thermal.lagged(gpu.last_w, base_w, age_s[n], _LAST_POWER_FADES_S)

        load = min(base_w / gpu.max_w, 1.0)
        gpu.fast_k_per_w = max(x[FAST_R] - load * x[FAST_B], 0.5 * x[FAST_R])
        gpu.sink_k_per_w = max(x[SINK_R] - load * x[SINK_B], 0.5 * x[SINK_R])
        gpu.slow_k_per_w = max(gpu.sink_k_per_w + x[SOAK_R], gpu.sink_k_per_w / 2)
        fast_k = thermal.rise_k(base_w, gpu.max_w, x[FAST_R], x[FAST_B])
        gpu.sink_c = x[SINK] + x[SOAK_R] * gpu.soak_w + fast_k - gpu.fast_k_per_w * base_w
        gpu.sink_gap_k = settled_c - x[SINK]
        gpu.soak_gap_k = x[SOAK_R] * (base_w - gpu.soak_w)


@inlined
def trend_s(after_s: thermal.Value) -> thermal.Value:
    """For how many of these seconds the air keeps to its present rate."""
    return _TREND_FADES_S * thermal.settled(after_s, _TREND_FADES_S)


@inlined
def ahead(gpu: Course, after_s: float, air_s: float) -> tuple[float, float]:
    """The sink's rise at `base_w` (K), and the core's K per extra W. `air_s` is `trend_s`."""
    sink, soak = thermal.settled(after_s, gpu.sink_tau_s), thermal.settled(after_s, gpu.soak_tau_s)
    rise_k = sink * gpu.sink_gap_k + soak * gpu.soak_gap_k + gpu.air_k_per_s * air_s
    slow = sink * gpu.sink_k_per_w + soak * (gpu.slow_k_per_w - gpu.sink_k_per_w)
    return rise_k, gpu.fast_k_per_w + slow


@inlined
def variance_k2(gpu: Course, covariance: Floats, n: int, after_s: float, power_w: float) -> float:
    """Of the core's temperature after that long at that power. `n` is the GPU's index."""
    x, log_keep = gpu.mean, -after_s / gpu.sink_tau_s
    keep, bend = math.exp(log_keep), thermal.bend_w(power_w, gpu.max_w)
    share = 1.0 - keep
    by_tau = (x[SINK_R] * power_w + x[SINK_B] * bend + (x[AIR] - x[SINK])) * (keep * log_keep)
    soak_w = thermal.lagged(gpu.soak_w, power_w, after_s, gpu.soak_tau_s)
    # By AIR, SINK_R, SINK_B, LOG_TAU, SINK, FAST_R, FAST_B and SOAK_R.
    slopes = share, share * power_w, share * bend, by_tau, keep, power_w, bend, soak_w
    total = 0.0
    for i, slope in enumerate(slopes):
        row = 0.0
        for j, other in enumerate(slopes):
            row += covariance[i, j, n] * other
        total += row * slope
    return max(total, 0.0) + AIR_DRIFT_K2_PER_S * after_s

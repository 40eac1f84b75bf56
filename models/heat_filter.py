"""An extended Kalman filter on `models.thermal`, for every GPU at once.

It tracks two temperatures and learns six parameters for each GPU. The GPU is the last axis of
every array. The priors and the noise levels were fitted once, to five recorded logs together
(docs/estimation.md).
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from coldaisle.config.arrays import Bools, Floats
from coldaisle.config.compiled import Matrices, Rows, Shape, inlined, kernel
from coldaisle.config.layout import Layout
from coldaisle.models import thermal

# Ordered so that the sink's motion and the core's reading each touch one run of rows.
AIR, SINK_R, SINK_B, LOG_TAU, SINK, FAST_R, FAST_B, SOAK_R = range(8)
SIZE = 8
PARAMETERS = np.array([SINK_R, SINK_B, LOG_TAU, FAST_R, FAST_B, SOAK_R])

AIR_DRIFT_K2_PER_S = 0.002
_SINK_DRIFT_K2_PER_S = 0.03
_PARAMETER_DRIFT_PER_S = 3e-6
_LONGEST_DRIFT_S = 1e4
_SOAK_SHARE = 0.427
_UNKNOWN_AIR_C, _UNKNOWN_AIR_SD_K = 27.0, 5.4
_PREHEAT_K, _PREHEAT_SD_K = 3.0, 4.0
_UNSETTLED_SD_K = 6.6
_FIRST_NOISE_K2, _LEAST_NOISE_K2 = 0.9, 0.04
_NOISE_READINGS = 120
_BIAS_WEIGHT = 0.15
_OUTLIER_SD2 = 27.0

# Each GPU's numbers lie together in memory. `cross` is room for a row of working.
_STATE = np.dtype(
    [("mean", "f8", SIZE), ("covariance", "f8", (SIZE, SIZE)), ("cross", "f8", SIZE)], align=True
)
_States = Annotated[NDArray[Any], Shape(1, _STATE, packed=True, writable=True)]


@dataclass(frozen=True)
class Belief:
    time_s: Floats
    """When each GPU's last reading was taken; NaN before its first."""
    mean: Floats
    """Rows AIR to SOAK_R."""
    covariance: Floats
    power_w: Floats
    """The last that was known."""
    soak_w: Floats
    jitter_w2: Floats
    """The variance of a power sample about its neighbours."""
    noise_k2: Floats
    """The variance of a temperature reading about the model, as seen so far."""
    bias: Floats
    """The recent mean innovation, in standard deviations. A right model keeps it under 1."""
    error_k: Floats
    """The last reading, less what was expected. 0 if there was none."""


class HeatFilter:
    def __init__(self, layout: Layout) -> None:
        self.max_w = layout.gpu_max_w
        fast = layout.per_gpu(thermal.prior_fast_k_per_w)
        slow = layout.per_gpu(thermal.prior_slow_k_per_w)
        tau_s = layout.per_gpu(lambda gpu: gpu.model.tau_s)
        # The site file's one time constant is the weighted geometric mean of these two.
        log_tau, self.soak_tau_s = np.log(tau_s / 2.18), 2.9 * tau_s
        sink, soak = (1 - _SOAK_SHARE) * slow, _SOAK_SHARE * slow
        self.prior = np.array([sink, -0.29 * slow, log_tau, fast, -0.28 * fast, soak])
        spread = [0.3 * slow, 0.57 * slow, 0 * slow + 0.6, 0.43 * fast, 0.91 * fast, 0.48 * slow]
        variance = np.array(spread) ** 2
        self.prior_covariance = np.eye(len(PARAMETERS))[:, :, None] * variance
        # A cooler's whole resistance is better known than how it divides, and it bends as a whole.
        together = np.zeros((3, *variance.shape))
        together[0, [0, 3]] = 0.19 * slow, -0.19 * slow
        together[1, [0, 5]] = 0.15 * slow, -0.15 * slow
        together[2, [1, 4]] = 0.27 * slow, 0.27 * fast
        self.prior_covariance += np.einsum("kin,kjn->ijn", together, together)
        self._prior_variance = _all_rows(variance, 0.0)
        lowest = [slow / 30, -5 * slow, log_tau - 1.2, fast / 50, -5 * fast, -slow]
        # A sink as slow as the soak could not be told from it, and the filter would stick there.
        highest = [30 * slow, 5 * slow, log_tau + 1.3, 30 * fast, 5 * fast, 30 * slow]
        self._lowest = _all_rows(np.array(lowest), -np.inf)
        self._highest = _all_rows(np.array(highest), np.inf)
        self._fast_k_per_w = fast

    def start(
        self, time_s: Floats, power_w: Floats, inlet_c: Floats, mean: Floats, covariance: Floats
    ) -> Belief:
        """Just before a first reading: roughly settled, with these parameters."""
        count = len(time_s)
        blind = np.isnan(inlet_c)
        x, cov = np.zeros((SIZE, count)), np.zeros((SIZE, SIZE, count))
        x[PARAMETERS], cov[PARAMETERS[:, None], PARAMETERS] = mean, covariance
        x[AIR] = np.where(blind, _UNKNOWN_AIR_C, inlet_c + _PREHEAT_K)
        cov[AIR, AIR] = np.where(blind, _UNKNOWN_AIR_SD_K, _PREHEAT_SD_K) ** 2
        row = np.array([np.ones(count), power_w, thermal.bend_w(power_w, self.max_w)])
        x[SINK] = (row * x[:LOG_TAU]).sum(axis=0)
        cov[SINK] = cov[:, SINK] = (row[:, None] * cov[:LOG_TAU]).sum(axis=0)
        cov[SINK, SINK] = (row * cov[SINK, :LOG_TAU]).sum(axis=0) + _UNSETTLED_SD_K**2
        jitter, noise = (0.02 * self.max_w) ** 2, np.full(count, _FIRST_NOISE_K2)
        zero = np.zeros(count)
        return Belief(time_s, x, cov, power_w, power_w, jitter, noise, zero, zero)

    def step(
        self, old: Belief, fresh: Bools, dt: Floats, temp_c: Floats, power_w: Floats, air_k: Floats
    ) -> Belief:
        """Advance the `fresh` GPUs by `dt` to their readings, and everyone's air by `air_k`."""
        before = old.power_w, old.soak_w, old.jitter_w2, old.noise_k2, old.bias
        bounds = self._prior_variance, self._lowest, self._highest
        gpus = self.max_w, self.soak_tau_s, self._fast_k_per_w
        new = np.empty(len(dt), _STATE)
        news = fresh, dt, temp_c, power_w, air_k
        rest = _step(new, old.mean, old.covariance, *before, *news, *gpus, *bounds)
        return Belief(old.time_s + dt, new["mean"].T, new["covariance"].transpose(1, 2, 0), *rest)


@inlined
def unseen_w(span_s: float, max_w: float) -> float:
    """How far the mean power over a span may lie from samples at its ends."""
    return 0.3 * max_w * span_s / (span_s + 240.0)


@inlined
def _move_sink(
    x: Floats, cov: Floats, cross: Floats, dt: float, power_w: float, max_w: float
) -> float:
    """Only the sink moves, so the Jacobian is the identity but for one row."""
    log_keep = -dt / math.exp(x[LOG_TAU])
    keep = math.exp(log_keep)
    share = 1.0 - keep
    bend = thermal.bend_w(power_w, max_w)
    gap = x[AIR] + x[SINK_R] * power_w + x[SINK_B] * bend - x[SINK]
    x[SINK] += share * gap
    by_tau = gap * keep * log_keep
    for j in range(SIZE):
        settled = cov[AIR, j] + power_w * cov[SINK_R, j] + bend * cov[SINK_B, j]
        cross[j] = share * settled + by_tau * cov[LOG_TAU, j] + keep * cov[SINK, j]
    settled = cross[AIR] + power_w * cross[SINK_R] + bend * cross[SINK_B]
    cross[SINK] = share * settled + by_tau * cross[LOG_TAU] + keep * cross[SINK]
    for j in range(SIZE):
        cov[SINK, j] = cov[j, SINK] = cross[j]
    return share


@inlined
def _drift(cov: Floats, dt: float, bias: float, noise_k2: float) -> None:
    # A run of errors on one side means that something has changed: follow the readings.
    upset_k2 = max(abs(bias) - 1.0, 0.0) ** 2 * noise_k2 * min(dt, 5.0)
    cov[AIR, AIR] += AIR_DRIFT_K2_PER_S * min(dt, _LONGEST_DRIFT_S) + upset_k2
    cov[SINK, SINK] += _SINK_DRIFT_K2_PER_S * min(dt, 30.0) + 0.25 * upset_k2


@inlined
def _expect(
    x: Floats, cov: Floats, cross: Floats, power_w: float, max_w: float, soak_w: float
) -> tuple[float, float]:
    """The core's temperature and its variance. `cross` gets its covariance with each state."""
    bend = thermal.bend_w(power_w, max_w)
    for j in range(SIZE):
        fast = power_w * cov[FAST_R, j] + bend * cov[FAST_B, j]
        cross[j] = cov[SINK, j] + fast + soak_w * cov[SOAK_R, j]
    return (
        x[SINK] + power_w * x[FAST_R] + bend * x[FAST_B] + soak_w * x[SOAK_R],
        cross[SINK] + power_w * cross[FAST_R] + bend * cross[FAST_B] + soak_w * cross[SOAK_R],
    )


@inlined
def _correct(x: Floats, cov: Floats, cross: Floats, error_k: float, weight: float) -> None:
    for i in range(SIZE):
        gain = cross[i] * weight
        x[i] += gain * error_k
        for j in range(SIZE):
            if j <= i:
                cov[i, j] = cov[j, i] = cov[i, j] - gain * cross[j]


@inlined
def _correct_sink(x: Floats, cov: Floats, cross: Floats, error_k: float, weight: float) -> None:
    """Without the power, a temperature corrects the sink alone and teaches nothing."""
    gain = cross[SINK] * weight
    x[SINK] += gain * error_k
    for j in range(SIZE):
        cov[SINK, j] = cov[j, SINK] = cov[SINK, j] - gain * cross[j]


@kernel
def _step(
    states: _States,
    old_mean: Rows,
    old_covariance: Matrices,
    old_power_w: Floats,
    old_soak_w: Floats,
    old_jitter_w2: Floats,
    old_noise_k2: Floats,
    old_bias: Floats,
    fresh: Bools,
    dts: Floats,
    temp_c: Floats,
    power_w: Floats,
    air_k: Floats,
    max_w: Floats,
    soak_tau_s: Floats,
    fast_k_per_w: Floats,
    prior_variance: Rows,
    lowest: Rows,
    highest: Rows,
) -> Floats:
    """Fills `states` with the new means and covariances, and gives the rest of the belief."""
    rest = np.empty((6, len(states)))
    for n in range(len(states)):
        x, cov, cross = states[n].mean, states[n].covariance, states[n].cross
        # Copied one GPU at a time, the numbers are still in the processor's cache when needed.
        for i in range(SIZE):
            x[i] = old_mean[i, n]
            for j in range(SIZE):
                cov[i, j] = old_covariance[i, j, n]
        dt, drift = dts[n], _PARAMETER_DRIFT_PER_S * min(dts[n], _LONGEST_DRIFT_S)
        x[AIR] += air_k[n]
        last_w = power = old_power_w[n]
        soak, jitter, noise, bias = old_soak_w[n], old_jitter_w2[n], old_noise_k2[n], old_bias[n]
        error = 0.0

        if fresh[n]:
            metered = not math.isnan(power_w[n])
            if metered:
                power = power_w[n]
                jitter += (0.5 * (power - last_w) ** 2 - jitter) / _NOISE_READINGS
            change_w2 = (power - last_w) ** 2
            unseen_w2 = unseen_w(dt if metered else 1e6, max_w[n]) ** 2
            felt = thermal.felt_w(last_w, power, dt, soak_tau_s[n] / 6)
            soak = thermal.lagged(soak, felt, dt, soak_tau_s[n])
            share = _move_sink(x, cov, cross, dt, felt, max_w[n])
            felt_w2 = 1.2 * jitter + 0.2 * change_w2 + unseen_w2
            cov[SINK, SINK] += (share * x[SINK_R]) ** 2 * felt_w2
            _drift(cov, dt, bias, noise)
            # Under a steady load little can be learned: doubt returns to the prior, and no further.
            for i in range(SIZE):
                cov[i, i] += drift * max(prior_variance[i, n] - cov[i, i], 0.0)

            if not math.isnan(temp_c[n]):
                core_c, total_k2 = _expect(x, cov, cross, power, max_w[n], soak)
                # Temperature and power are not sampled at one instant, which matters at a step.
                total_k2 += noise + fast_k_per_w[n] ** 2 * (
                    0.6 * change_w2 if metered else unseen_w2
                )
                error = temp_c[n] - core_c
                weight = 1.0 / (total_k2 + error**2 / _OUTLIER_SD2)
                if metered:
                    _correct(x, cov, cross, error, weight)
                    surprise = error / math.sqrt(total_k2)
                    noise *= (min(surprise**2, 9.0) + _NOISE_READINGS - 1) / _NOISE_READINGS
                    noise = max(noise, _LEAST_NOISE_K2)
                    bias += _BIAS_WEIGHT * (min(max(surprise, -4.0), 4.0) - bias)
                else:
                    _correct_sink(x, cov, cross, error, weight)

        for i in range(SIZE):
            x[i] = min(max(x[i], lowest[i, n]), highest[i, n])
        for i, value in enumerate((power, soak, jitter, noise, bias, error)):
            rest[i, n] = value
    return rest


def _all_rows(parameters: Floats, otherwise: float) -> Floats:
    rows = np.full((SIZE, parameters.shape[1]), otherwise, order="F")
    rows[PARAMETERS] = parameters
    return rows

"""An extended Kalman filter on `models.thermal`, for every GPU at once.

It tracks two temperatures and learns six parameters for each GPU. The GPU is the last axis of
every array, so each line below is one pass over contiguous memory. The priors and the noise levels
were fitted once, to five recorded logs together (docs/estimation.md).
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats
from coldaisle.config.layout import Layout
from coldaisle.models import thermal

# Ordered so that the sink's motion and the core's reading each touch one run of rows.
AIR, SINK_R, SINK_B, LOG_TAU, SINK, FAST_R, FAST_B, SOAK_R = range(8)
SIZE = 8
PARAMETERS = np.array([SINK_R, SINK_B, LOG_TAU, FAST_R, FAST_B, SOAK_R])
MOVING, READ = slice(AIR, SINK + 1), slice(SINK, SIZE)

AIR_DRIFT_K2_PER_S = 0.002
_SINK_DRIFT_K2_PER_S = 0.03
_PARAMETER_DRIFT_PER_S = 3e-6
_SOAK_SHARE = 0.427
_UNKNOWN_AIR_C, _UNKNOWN_AIR_SD_K = 27.0, 5.4
_PREHEAT_K, _PREHEAT_SD_K = 3.0, 4.0
_UNSETTLED_SD_K = 6.6
_FIRST_NOISE_K2, _LEAST_NOISE_K2 = 0.9, 0.04
_NOISE_READINGS = 120
_BIAS_WEIGHT = 0.15
_OUTLIER_SD2 = 27.0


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
        self._fast_k2_per_w2, self._ramp_s = fast**2, self.soak_tau_s / 6
        self._unseen_w, self._ones = 0.3 * self.max_w, np.ones(layout.gpu_count)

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
        self._move_sink(x, cov, np.full(count, 1e6), power_w)
        cov[SINK, SINK] += _UNSETTLED_SD_K**2
        jitter, noise = (0.02 * self.max_w) ** 2, np.full(count, _FIRST_NOISE_K2)
        zero = np.zeros(count)
        return Belief(time_s, x, cov, power_w, power_w, jitter, noise, zero, zero)

    def step(
        self, old: Belief, fresh: Bools, dt: Floats, temp_c: Floats, power_w: Floats, air_k: Floats
    ) -> Belief:
        """Advance the `fresh` GPUs by `dt` to their readings, and everyone's air by `air_k`."""
        trained = fresh & ~np.isnan(temp_c + power_w)
        # Masks are a quarter of the work, and as a rule every GPU has a whole new reading.
        whole = bool(trained.all())
        power, span_s = power_w, dt
        if not whole:
            metered, seen = fresh & ~np.isnan(power_w), fresh & ~np.isnan(temp_c)
            power = np.where(metered, power_w, old.power_w)
            span_s = np.where(metered, dt, 1e6 * fresh)
        change_w2, unseen_w2 = (power - old.power_w) ** 2, self.unseen_w(span_s) ** 2
        jitter = old.jitter_w2 + (0.5 * change_w2 - old.jitter_w2) / _NOISE_READINGS
        if not whole:
            jitter = np.where(metered, jitter, old.jitter_w2)

        x, cov = old.mean.copy(), old.covariance.copy()
        x[AIR] += air_k
        felt = thermal.felt_w(old.power_w, power, dt, self._ramp_s)
        soak = thermal.lagged(old.soak_w, felt, dt, self.soak_tau_s)
        share = self._move_sink(x, cov, dt, felt)
        cov[SINK, SINK] += (share * x[SINK_R]) ** 2 * (1.2 * jitter + 0.2 * change_w2 + unseen_w2)
        self._drift(cov, dt, old)

        row = np.array([self._ones, power, thermal.bend_w(power, self.max_w), soak])
        error = temp_c - np.einsum("in,in->n", row, x[READ])
        cross = np.einsum("in,ijn->jn", row, cov[READ])
        # Temperature and power are not sampled at the same instant, which matters at a step.
        total_k2 = np.einsum("in,in->n", row, cross[READ]) + old.noise_k2
        total_k2 += 0.6 * self._fast_k2_per_w2 * change_w2
        if not whole:
            error = np.where(seen, error, 0.0)
            total_k2 += ~metered * self._fast_k2_per_w2 * unseen_w2
        surprise = error / np.sqrt(total_k2)
        weight = 1.0 / (total_k2 + error**2 / _OUTLIER_SD2)
        noise = old.noise_k2 * (np.minimum(surprise**2, 9.0) + (_NOISE_READINGS - 1))
        noise = np.maximum(noise / _NOISE_READINGS, _LEAST_NOISE_K2)
        bias = old.bias + _BIAS_WEIGHT * (np.minimum(np.maximum(surprise, -4.0), 4.0) - old.bias)
        if not whole:
            _correct_sink(x, cov, cross, error, weight * (seen & ~metered))
            weight *= trained
            noise, bias = np.where(trained, (noise, bias), (old.noise_k2, old.bias))
        self._correct(x, cov, cross, error, weight)
        return Belief(old.time_s + dt, x, cov, power, soak, jitter, noise, bias, error)

    def unseen_w(self, span_s: Floats) -> Floats:
        """How far the mean power over a span may lie from samples at its ends."""
        return self._unseen_w * span_s / (span_s + 240.0)

    def _move_sink(self, x: Floats, cov: Floats, dt: Floats, power_w: Floats) -> Floats:
        """Only the sink moves, so the Jacobian is the identity but for one row."""
        log_keep = -dt / np.exp(x[LOG_TAU])
        keep = np.exp(log_keep)
        share = 1.0 - keep
        bend = thermal.bend_w(power_w, self.max_w)
        gap = x[AIR] + x[SINK_R] * power_w + x[SINK_B] * bend - x[SINK]
        x[SINK] += share * gap
        row = np.array([share, share * power_w, share * bend, gap * keep * log_keep, keep])
        cross = np.einsum("in,ijn->jn", row, cov[MOVING])
        cross[SINK] = np.einsum("in,in->n", row, cross[MOVING])
        cov[SINK] = cov[:, SINK] = cross
        return np.asarray(share)

    def _drift(self, cov: Floats, dt: Floats, old: Belief) -> None:
        diagonal = cov.reshape(SIZE * SIZE, -1)[:: SIZE + 1]
        span = np.minimum(dt, 1e4)
        # Under a steady load little can be learned; doubt then returns to the prior and no further.
        diagonal += _PARAMETER_DRIFT_PER_S * span * np.maximum(self._prior_variance - diagonal, 0.0)
        diagonal[AIR] += AIR_DRIFT_K2_PER_S * span
        diagonal[SINK] += _SINK_DRIFT_K2_PER_S * np.minimum(dt, 30.0)
        # A run of errors on one side means that something has changed: follow the readings.
        upset_k2 = np.maximum(np.abs(old.bias) - 1.0, 0.0) ** 2 * old.noise_k2 * np.minimum(dt, 5.0)
        diagonal[AIR] += upset_k2
        diagonal[SINK] += 0.25 * upset_k2

    def _correct(
        self, x: Floats, cov: Floats, cross: Floats, error: Floats, weight: Floats
    ) -> None:
        x += cross * (weight * error)
        # The same factor on both sides keeps the covariance exactly symmetric.
        root = cross * np.sqrt(weight)
        cov -= np.einsum("in,jn->ijn", root, root)
        np.minimum(np.maximum(x, self._lowest, out=x), self._highest, out=x)


def _correct_sink(x: Floats, cov: Floats, cross: Floats, error: Floats, weight: Floats) -> None:
    """Without the power, a temperature corrects the sink alone and teaches nothing."""
    gain = cross[SINK] * weight
    x[SINK] += gain * error
    cov[SINK] -= gain * cross
    cov[:, SINK] = cov[SINK]


def _all_rows(parameters: Floats, otherwise: float) -> Floats:
    rows = np.full((SIZE, parameters.shape[1]), otherwise)
    rows[PARAMETERS] = parameters
    return rows

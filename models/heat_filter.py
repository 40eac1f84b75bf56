"""An extended Kalman filter on `models.thermal`, for every GPU at once.

It tracks two temperatures and learns three parameters for each GPU. The GPU is the last axis of
every array, so each line below is one pass over contiguous memory.
"""

from dataclasses import dataclass

import numpy as np

from coldaisle.config.arrays import Bools, Floats, missing
from coldaisle.config.layout import Layout
from coldaisle.models import thermal

SINK, AIR, FAST, SLOW, LOG_TAU = range(5)
SIZE = 5
PARAMETERS = slice(FAST, SIZE)
_DIAGONAL = np.arange(SIZE)

ROUNDING_K2 = 1 / 12
_UNKNOWN_AIR_C, _UNKNOWN_AIR_SD_K = 28.0, 12.0
_PREHEAT_K, _PREHEAT_SD_K = 3.0, 4.0
_UNSETTLED_SD_K = 3.0
_AIR_DRIFT_K2_PER_S = 0.01
_SINK_DRIFT_K2_PER_S = 0.005
_PARAMETER_DRIFT_PER_S = 1e-5
_NOISE_READINGS = 40


@dataclass(frozen=True)
class Belief:
    time_s: Floats
    """When each GPU's last reading was taken; NaN before its first."""
    mean: Floats
    """Rows SINK to LOG_TAU."""
    covariance: Floats
    power_w: Floats
    jitter_w2: Floats
    """The variance of a power sample about its neighbours."""
    noise_k2: Floats
    """The variance of a temperature reading about the model, as seen so far."""
    surprise: Floats
    """The last innovation, in standard deviations; 0 if the last step had none."""


class HeatFilter:
    def __init__(self, layout: Layout) -> None:
        self._max_w = layout.gpu_max_w
        fast = layout.per_gpu(thermal.prior_fast_k_per_w)
        slow = layout.per_gpu(thermal.prior_slow_k_per_w)
        log_tau = np.log(layout.per_gpu(lambda gpu: gpu.model.tau_s))
        self.prior = np.array([fast, slow, log_tau])
        self.prior_variance = np.array([0.4 * fast, 0.4 * slow, np.full_like(fast, 0.4)]) ** 2
        self._lowest = np.array([fast / 50, slow / 20, log_tau - 2])
        self._highest = np.array([fast * 30, slow * 30, log_tau + 2.5])

    def blank(self) -> Belief:
        count = len(self._max_w)
        return Belief(
            missing(count),
            np.full((SIZE, count), np.nan),
            np.full((SIZE, SIZE, count), np.nan),
            missing(count),
            missing(count),
            missing(count),
            np.zeros(count),
        )

    def start(
        self, time_s: Floats, power_w: Floats, inlet_c: Floats, mean: Floats, variance: Floats
    ) -> Belief:
        """Before a first reading: roughly settled, with parameters of this mean and variance."""
        count = len(time_s)
        blind = np.isnan(inlet_c)
        air = np.where(blind, _UNKNOWN_AIR_C, inlet_c + _PREHEAT_K)
        air_k2 = np.where(blind, _UNKNOWN_AIR_SD_K, _PREHEAT_SD_K) ** 2
        x = np.vstack((air + mean[1] * power_w, air, mean))
        cov = np.zeros((SIZE, SIZE, count))
        cov[_DIAGONAL[PARAMETERS], _DIAGONAL[PARAMETERS]] = variance
        cov[AIR, AIR] = cov[AIR, SINK] = cov[SINK, AIR] = air_k2
        cov[SLOW, SINK] = cov[SINK, SLOW] = variance[1] * power_w
        cov[SINK, SINK] = air_k2 + variance[1] * power_w**2 + _UNSETTLED_SD_K**2
        jitter = (0.02 * self._max_w) ** 2
        return Belief(time_s, x, cov, power_w, jitter, np.full(count, 0.3), np.zeros(count))

    def step(
        self,
        old: Belief,
        fresh: Bools,
        time_s: Floats,
        temp_c: Floats,
        power_w: Floats,
        air_rise_k: Floats,
    ) -> Belief:
        """Advance the `fresh` GPUs to their readings' times, and correct them."""
        dt = np.where(fresh, time_s - old.time_s, 0.0)
        metered = fresh & ~np.isnan(power_w)
        power = np.where(metered, power_w, old.power_w)
        change_w2 = (power - old.power_w) ** 2
        jitter = old.jitter_w2 + metered * (change_w2 / 2 - old.jitter_w2) / _NOISE_READINGS
        unseen = np.where(metered, dt / (dt + 120), fresh)
        unseen_w2 = (0.3 * self._max_w * unseen) ** 2

        x, cov = old.mean.copy(), old.covariance.copy()
        x[AIR] += air_rise_k
        mean_w = (power + old.power_w) / 2
        self._predict(x, cov, dt, mean_w, jitter / 2 + change_w2 / 12 + unseen_w2)

        seen = fresh & ~np.isnan(temp_c)
        error = np.where(seen, temp_c - thermal.core_c(x[SINK], power, x[FAST]), 0.0)
        cross = cov[SINK] + cov[FAST] * power
        model_k2 = cross[SINK] + cross[FAST] * power
        total_k2 = model_k2 + old.noise_k2 + x[FAST] ** 2 * change_w2 / 12
        surprise = error / np.sqrt(total_k2)
        gain = cross * (seen / total_k2)
        shrink = gain[:, None] * cross
        shrink[PARAMETERS, PARAMETERS] *= metered
        gain[PARAMETERS] *= metered
        x += gain * error
        cov -= shrink
        np.clip(x[PARAMETERS], self._lowest, self._highest, out=x[PARAMETERS])
        scale = 1 + (seen & metered) * (np.minimum(surprise**2, 9) - 1) / _NOISE_READINGS
        noise = np.maximum(old.noise_k2 * scale, ROUNDING_K2)
        return Belief(old.time_s + dt, x, cov, power, jitter, noise, surprise)

    def _predict(self, x: Floats, cov: Floats, dt: Floats, power: Floats, power_w2: Floats) -> None:
        tau = np.exp(x[LOG_TAU])
        share = thermal.settled(dt, tau)
        gap = x[AIR] + x[SLOW] * power - x[SINK]
        x[SINK] += share * gap
        # Only the sink moves, so the Jacobian is the identity but for this one row.
        keep = 1 - share
        row = np.array([keep, share, 0 * share, share * power, -gap * keep * dt / tau])
        cross = np.einsum("in,ijn->jn", row, cov)
        cross[SINK] = np.einsum("in,in->n", row, cross)
        cross[SINK] += (share * x[SLOW]) ** 2 * power_w2 + _SINK_DRIFT_K2_PER_S * tau * share
        cov[SINK] = cov[:, SINK] = cross
        cov[AIR, AIR] += _AIR_DRIFT_K2_PER_S * dt
        drift = np.minimum(_PARAMETER_DRIFT_PER_S * dt, 1)
        for i, variance in enumerate(self.prior_variance, FAST):
            cov[i, i] += drift * variance

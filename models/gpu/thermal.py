"""How a GPU heats. Each equation takes floats, arrays or CasADi symbols, and kernels call it.

    τ_sink · d(sink)/dt = air + R_sink · P + B_sink · bend(P) − sink       tens of seconds
    τ_soak · d(soak)/dt = P − soak                                         minutes
    core = sink + R_soak · soak + R_fast · P + B_fast · bend(P)            within a second

P is board power (W), and R and B are thermal resistances (K/W). `air` is where the GPU would
settle with no power (°C): the inlet, plus recirculation and its neighbours' heat. `soak` (W) is
the power as the baseboard and chassis feel it. The B terms bend the line: fans speed up with the
load, and an idle card's power is mostly not in its die.
"""

from typing import Any, TypeAlias

import numpy as np

from coldaisle.base.compiled import inlined, inlined_as
from coldaisle.base.symbols import exponential
from coldaisle.config.compute import GpuType
from coldaisle.models.gpu.tuning import TUNED, HeatTuning

Value: TypeAlias = Any
"""A float, a NumPy array or a CasADi expression. CasADi has no types to name."""


def prior_fast_k_per_w(gpu: GpuType, tuning: HeatTuning = TUNED) -> float:
    return gpu.model.fast_k_per_w or tuning.fast_rise_k / gpu.max_power_w


def prior_slow_k_per_w(gpu: GpuType, tuning: HeatTuning = TUNED) -> float:
    """R_sink + R_soak."""
    return gpu.model.slow_k_per_w or tuning.slow_rise_k / gpu.max_power_w


@inlined_as(lambda value, most: min(value, most))
def _at_most(value: Value, most: float) -> Value:
    return value.fmin(most) if hasattr(value, "fmin") else np.minimum(value, most)


@inlined
def bend_w(power_w: Value, max_w: Value) -> Value:
    """A parabola that is 0 at no power and at full power, and straight well above that."""
    return power_w * (1 - _at_most(power_w / max_w, 1.25))


@inlined
def rise_k(power_w: Value, max_w: Value, k_per_w: Value, bend_k_per_w: Value) -> Value:
    """R · P + B · bend(P)."""
    return k_per_w * power_w + bend_k_per_w * bend_w(power_w, max_w)


@inlined
def settled(elapsed_s: Value, tau_s: Value) -> Value:
    """The share of a step that a first-order lag has covered: 1 − exp(−t/τ)."""
    return 1 - exponential(-elapsed_s / tau_s)


@inlined
def lagged(value: Value, target: Value, elapsed_s: Value, tau_s: Value) -> Value:
    """A first-order lag after `elapsed_s`. Exact while the target is constant."""
    return value + settled(elapsed_s, tau_s) * (target - value)


@inlined
def felt_w(before_w: Value, after_w: Value, elapsed_s: Value, tau_s: Value) -> Value:
    """The constant power that heats like a ramp between two samples.

    Their mean over a short step, and nearer the later one over a long step.
    """
    return after_w + (before_w - after_w) * 3 / (6 + elapsed_s / tau_s)

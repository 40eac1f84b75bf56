"""How a GPU heats. Each equation takes floats, NumPy arrays or CasADi symbols alike.

    τ · d(sink)/dt = air + R_slow · P − sink        the heat sink, over tens of seconds
    core           = sink + R_fast · P              the die, within a second

P is board power (W), R a thermal resistance (K/W), and air the temperature (°C) that the GPU
would settle at with no power: the inlet, plus recirculation and its neighbours' heat.
"""

from typing import Any, TypeAlias

import numpy as np

from coldaisle.config.compute import GpuType

Value: TypeAlias = Any
"""A float, a NumPy array or a CasADi expression. CasADi has no types to name."""

_FAST_RISE_K = 17.0
_SLOW_RISE_K = 26.0


def prior_fast_k_per_w(gpu: GpuType) -> float:
    """Coolers are sized to their card, so resistance scales inversely with its power."""
    return gpu.model.fast_k_per_w or _FAST_RISE_K / gpu.max_power_w


def prior_slow_k_per_w(gpu: GpuType) -> float:
    return gpu.model.slow_k_per_w or _SLOW_RISE_K / gpu.max_power_w


def settled(elapsed_s: Value, tau_s: Value) -> Value:
    """The share of a step that the sink has covered: 1 − exp(−t/τ)."""
    return 1 - np.exp(-elapsed_s / tau_s)


def sink_after_c(
    sink_c: Value, air_c: Value, power_w: Value, slow_k_per_w: Value, share: Value
) -> Value:
    """Exact for constant air and power. `share` is `settled(elapsed_s, tau_s)`."""
    return sink_c + share * (air_c + slow_k_per_w * power_w - sink_c)


def core_c(sink_c: Value, power_w: Value, fast_k_per_w: Value) -> Value:
    return sink_c + fast_k_per_w * power_w

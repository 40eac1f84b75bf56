"""Functions of NumPy arrays, a kernel's numbers or CasADi's symbols, which NumPy's own warn of."""

import math
from typing import Any

import numpy as np

from coldaisle.base.compiled import inlined, inlined_as


@inlined_as(lambda value: math.exp(value))
def exponential(value: Any) -> Any:
    return value.exp() if hasattr(value, "exp") else np.exp(value)


@inlined_as(lambda value: math.log(value))
def logarithm(value: Any) -> Any:
    return value.log() if hasattr(value, "log") else np.log(value)


@inlined_as(lambda value, other: max(value, other))
def larger(value: Any, other: Any) -> Any:
    """`value` is the symbol, if either is."""
    return value.fmax(other) if hasattr(value, "fmax") else np.maximum(value, other)


@inlined
def soft_max(a: Any, b: Any, width: Any) -> Any:
    """max(a, b) with its corner rounded over `width`, so that a solver can differentiate it."""
    return (a + b + ((a - b) ** 2 + width**2) ** 0.5) / 2

"""The plant's inner loops are compiled by numba, and keep their state in record arrays."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]
Row = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    try:
        return cast(_Function, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:  # A read-only install with no writable home has nowhere to cache.
        return cast(_Function, numba.njit(error_model="numpy")(function))


def columns(floats: str, ints: str = "", **vectors: int) -> np.dtype[Any]:
    """A record type, from space-separated field names and the lengths of any vector fields."""
    fields: list[Any] = [(name, "f8") for name in floats.split()]
    fields += [(name, "i8") for name in ints.split()]
    fields += [(name, "f8", (length,)) for name, length in vectors.items()]
    return np.dtype(fields)


def table(count: int, dtype: np.dtype[Any], **values: Any) -> Table:
    rows = np.zeros(count, dtype)
    for name, value in values.items():
        rows[name] = value
    return rows

"""Loops over GPUs that numba compiles, for the few cores where array passes cost too much.

A kernel is compiled, or loaded from numba's cache, as its module is imported, and never again.
So no step can wait for the compiler. In a kernel, `min` and `max` keep a NaN that comes first.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload, register_jitable

from coldaisle.config.arrays import Bools, Floats, Ints

_Function = TypeVar("_Function", bound=Callable[..., Any])
# As in NumPy, dividing by zero gives inf or NaN.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def _input(item: Any, dimensions: int) -> Any:
    """In any memory order, and a kernel that writes to it does not compile."""
    return numba.types.Array(item, dimensions, "A", readonly=True)


Rows = Annotated[Floats, _input(numba.float64, 2)]
BoolRows = Annotated[Bools, _input(numba.boolean, 2)]
Matrices = Annotated[Floats, _input(numba.float64, 3)]
_TYPES = {
    float: numba.float64,
    int: numba.int64,
    Floats: _input(numba.float64, 1),
    Bools: _input(numba.boolean, 1),
    Ints: _input(numba.int64, 1),
}


def records(dtype: np.dtype[Any]) -> Any:
    """What to put in `Annotated` for an array of records, which a kernel may fill."""
    return numba.from_dtype(dtype)[::1]


def compiled(function: _Function, signature: tuple[Any, ...] | None = None) -> _Function:
    """With no signature, it is compiled when it is first called."""
    try:
        return cast(_Function, numba.njit(signature, cache=True, **_OPTIONS)(function))
    except RuntimeError:  # A read-only install with no writable home has nowhere to cache.
        return cast(_Function, numba.njit(signature, **_OPTIONS)(function))


def kernel(function: _Function) -> _Function:
    """Compiles it now, for the types that its parameters are annotated with."""
    hints = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    # numba's cache goes by name and by the kernel's own file. An upgrade may change only another.
    function.__qualname__ += f"_{zlib.crc32(repr(list(_parts(function))).encode()):08x}"
    return compiled(function, tuple(_TYPES.get(hint) or hint.__metadata__[0] for hint in hints))


def inlined(function: _Function) -> _Function:
    """Lets kernels call a plain function, which Python can still call with arrays."""
    return cast(_Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def inlined_as(scalar: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """The same for a function that numba cannot read: kernels call `scalar` in its place."""

    def register(function: _Function) -> _Function:
        overload(function, jit_options=_OPTIONS, strict=False)(lambda *_: scalar)
        return function

    return register


def _parts(function: Any) -> Iterator[object]:
    """The code and the constants that go into it, through every function that it calls."""
    code, names = function.__code__, function.__globals__
    yield code.co_code, code.co_consts, code.co_names
    modules = [names[name] for name in code.co_names if inspect.ismodule(names.get(name))]
    scopes = [names, *(vars(each) for each in modules if each.__name__.startswith("coldaisle."))]
    for value in (scope.get(name) for name in code.co_names for scope in scopes):
        if inspect.isfunction(value):
            yield from _parts(value)
        elif isinstance(value, float | int | tuple | np.ndarray):
            yield np.asarray(value).tolist()

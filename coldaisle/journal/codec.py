"""Dataclasses of arrays to bytes and back, by field name and without pickle.

`flatten` turns them into plain data (dicts, tuples, arrays and scalars), `Packer` and `Unpacker`
turn a run of plain data into small blobs and back, and `rebuild` makes dataclasses again. Class
names are never stored, so a journal outlives the code that wrote it.
"""

import dataclasses
import json
import math
import types
import typing
import zlib
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_UNPACKED_BYTES = 1 << 30
_ARRAY = "$array"
_ARRAY_KINDS = "biufU"


class MisfitError(ValueError):
    """Stored data does not fit today's classes, or is damaged."""


def flatten(value: Any) -> Any:
    """A copy as plain data, which later changes to `value` cannot reach."""
    if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
        return value.copy()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple):
        return tuple(map(flatten, value))
    if dataclasses.is_dataclass(value):
        # A field that is neither shown nor compared, such as a seal, is not data.
        fields = (field for field in dataclasses.fields(value) if field.repr or field.compare)
        return {field.name: flatten(getattr(value, field.name)) for field in fields}
    raise TypeError(f"a {type(value).__name__} cannot be journalled")


def size_bytes(plain: Any) -> int:
    """Roughly what plain data takes in memory."""
    if isinstance(plain, dict | tuple):
        return sum(map(size_bytes, plain.values() if isinstance(plain, dict) else plain))
    return 100 + (plain.nbytes if isinstance(plain, np.ndarray) else 0)


def differences(recorded: Any, fresh: Any, path: str = "") -> Iterator[str]:
    """The recorded fields that `fresh` does not repeat exactly. Any NaN equals any other."""
    if isinstance(recorded, dict) and isinstance(fresh, dict):
        for name, value in recorded.items():
            yield from differences(value, fresh.get(name), f"{path}.{name}" if path else name)
    elif isinstance(recorded, np.ndarray) and isinstance(fresh, np.ndarray):
        if recorded.shape != fresh.shape or _bits(recorded) != _bits(fresh):
            yield path
    elif isinstance(recorded, tuple) and isinstance(fresh, tuple) and len(recorded) == len(fresh):
        if any(any(differences(a, b, path)) for a, b in zip(recorded, fresh, strict=True)):
            yield path
    elif repr(recorded) != repr(fresh):
        yield path


def _bits(array: NDArray[Any]) -> bytes:
    return (
        np.where(np.isnan(array), np.nan, array) if array.dtype.kind == "f" else array
    ).tobytes()


def rebuild(hint: Any, plain: Any, like: Any = None, *, fill: bool = False, path: str = "") -> Any:
    """Plain data as the type `hint`. Raises MisfitError.

    Arrays must be of the same kind as those in `like`. A field that was not stored takes its
    declared default or, with `fill`, its value in `like`. A stored field that is gone is ignored.
    """
    if isinstance(plain, dict):
        cls = type(like) if dataclasses.is_dataclass(like) else _member(hint, dict, path)
        return _rebuild_fields(cls, plain, like, fill, path)
    if isinstance(plain, list | tuple):
        hints = typing.get_args(_member(hint, tuple, path))
        if not hints or hints[-1] is Ellipsis:
            hints = (hints[0] if hints else Any,) * len(plain)
        if len(hints) != len(plain):
            raise MisfitError(f"{path} has {len(plain)} items, not {len(hints)}")
        return tuple(rebuild(h, item, path=path) for h, item in zip(hints, plain, strict=True))
    if plain is not None and like is not None and _form(plain) != _form(like):
        raise MisfitError(f"{path} was {_form(plain)}, and is now {_form(like)}")
    return hint(plain) if isinstance(hint, type) and issubclass(hint, Enum) else plain


def _rebuild_fields(cls: Any, plain: dict[str, Any], like: Any, fill: bool, path: str) -> Any:
    values = {}
    for field in dataclasses.fields(cls):
        name, inner = field.name, f"{path or cls.__name__}.{field.name}"
        example = getattr(like, name, None)
        if name in plain:
            values[name] = rebuild(_hints(cls)[name], plain[name], example, fill=fill, path=inner)
        elif fill and like is not None:
            values[name] = example
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise MisfitError(f"{inner} was not recorded")
    return cls(**values)


def _form(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.ndim}-d array of kind {value.dtype.kind!r}"
    return "a record" if dataclasses.is_dataclass(value) else "a single value"


def _member(hint: Any, stored_as: type, path: str) -> Any:
    """The one type that `hint` allows for a stored record or tuple."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    for option in typing.get_args(hint) if is_union else (hint,):
        if stored_as is dict and dataclasses.is_dataclass(option):
            return option
        if stored_as is tuple and (typing.get_origin(option) or option) in (tuple, Any):
            return option
    raise MisfitError(f"{path} is no longer a {'record' if stored_as is dict else 'tuple'}")


_hints = cache(typing.get_type_hints)


class Packer:
    """Stores each value as its difference from the last, so a run must be read from its start.

    A blob is zlib over a line of JSON and then the arrays that changed. Each is XORed with the
    array in its place last time, and has its bytes grouped by significance: most are then zero.
    """

    def __init__(self) -> None:
        self._header = b""
        self._arrays: list[NDArray[Any]] = []

    def pack(self, plain: Any) -> bytes:
        arrays: list[NDArray[Any]] = []
        changed_places: list[int] = []
        last = self._arrays

        def delta(place: int) -> NDArray[np.uint8]:
            array = arrays[place]
            return _byte_rows(array) ^ _byte_rows(_base(last, place, array.dtype, array.shape))

        def describe(array: NDArray[Any]) -> dict[str, Any]:
            place = len(arrays)
            arrays.append(array)
            if changed := bool(delta(place).any()):
                changed_places.append(place)
            return {_ARRAY: (array.dtype.str, array.shape, changed)}

        header = json.dumps(plain, default=describe, separators=(",", ":")).encode()
        deflate = zlib.compressobj(3, zdict=self._header)
        self._header, self._arrays = header, arrays
        # One at a time: a large hall's checkpoint is tens of megabytes.
        parts = [deflate.compress(header + b"\n")]
        parts += (deflate.compress(delta(place).T.tobytes()) for place in changed_places)
        return b"".join([*parts, deflate.flush()])


class Unpacker:
    """Reads a Packer's blobs in order. Its arrays are read-only, being shared between values."""

    def __init__(self) -> None:
        self._header = b""
        self._arrays: list[NDArray[Any]] = []

    def unpack(self, blob: bytes) -> Any:
        try:
            return self._unpack(blob)
        except (zlib.error, ValueError, TypeError, RecursionError) as error:
            raise MisfitError(f"damaged entry ({error})") from error

    def _unpack(self, blob: bytes) -> Any:
        inflate = zlib.decompressobj(zdict=self._header)
        header, _, body = inflate.decompress(blob, MAX_UNPACKED_BYTES).partition(b"\n")
        if not inflate.eof:
            raise ValueError("cut short, or too large")
        arrays: list[NDArray[Any]] = []
        offset = 0

        def restore(node: dict[str, Any]) -> Any:
            nonlocal offset
            if _ARRAY not in node:
                return {name: _tuples(value) for name, value in node.items()}
            code, shape, changed = node[_ARRAY]
            dtype = np.dtype(code)
            size = math.prod(shape) * dtype.itemsize
            if dtype.kind not in _ARRAY_KINDS or size > MAX_UNPACKED_BYTES:
                raise ValueError(f"an array of {code} and shape {shape}")
            array = _base(self._arrays, len(arrays), dtype, tuple(shape))
            if changed:
                delta = np.frombuffer(body, np.uint8, size, offset).reshape(dtype.itemsize, -1).T
                array = (_byte_rows(array) ^ delta).reshape(-1).view(dtype).reshape(shape)
                offset += size
            array.flags.writeable = False
            arrays.append(array)
            return array

        plain = _tuples(json.loads(header, object_hook=restore))
        self._header, self._arrays = header, arrays
        return plain


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _base(
    last: list[NDArray[Any]], place: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    if place < len(last) and last[place].dtype == dtype and last[place].shape == shape:
        return last[place]
    return np.zeros(shape, dtype)


def _byte_rows(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8).reshape(array.size, array.itemsize)

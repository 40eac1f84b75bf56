"""JSON in and out."""

import asyncio
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from coldaisle.config.errors import InputError

_T = TypeVar("_T")
MAX_BODY_BYTES = 16_384
REQUEST_S = 5.0
"""For a request's head to arrive, and as long again for its body."""


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.floating):
        return round(float(value), 3)
    return (value.round(3) if value.dtype.kind == "f" else value).tolist()


_encoder = msgspec.json.Encoder(enc_hook=_from_numpy)


def encode(value: object) -> msgspec.Raw:
    """NumPy's figures are rounded to three decimals. NaN and infinity become null."""
    return msgspec.Raw(_encoder.encode(value))


def reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=_encoder.encode(value), status=status, content_type="application/json")


async def read_json(request: web.Request, kind: type[_T], max_bytes: int = MAX_BODY_BYTES) -> _T:
    if request.content_type != "application/json" or "Content-Encoding" in request.headers:
        raise web.HTTPUnsupportedMediaType(text="send uncompressed application/json")
    too_large = web.HTTPRequestEntityTooLarge(
        max_bytes, max_bytes + 1, text=f"the body may have at most {max_bytes:,} bytes"
    )
    if (request.content_length or 0) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(REQUEST_S):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
        return msgspec.json.decode(body, type=kind)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body must come within {REQUEST_S:g} s") from None
    except (ValueError, RecursionError, web.RequestPayloadError, ConnectionError) as error:
        raise InputError(f"the body cannot be used: {error}") from None

"""One kept connection to each agent.

aiohttp parses the replies. Its session is left out: building each request took as long as all else.
"""

import asyncio
import ssl
from functools import lru_cache

from aiohttp.client_proto import ResponseHandler
from yarl import URL

from coldaisle.drivers.polling import ScrapeError


class CannotConnect(Exception):
    """Its cause is the OSError."""


class Lines:
    def __init__(self) -> None:
        self._idle: dict[str, ResponseHandler] = {}
        self._closed = False

    async def exchange(
        self, url: URL, tls: ssl.SSLContext | None, body: bytes | None, max_bytes: int
    ) -> tuple[int, bytes]:
        """A GET, or a POST of JSON. Also raises ScrapeError, OSError and aiohttp's errors."""
        agent, get, post = _heads(url)
        line = self._idle.pop(agent, None)
        if line is None or not line.is_connected():
            line = await _connect(url, tls)
        try:
            if line.transport is None:
                raise ConnectionResetError
            line.set_response_params(auto_decompress=False, read_until_eof=True)
            line.transport.write(get if body is None else post + b"%d\r\n\r\n" % len(body) + body)
            message, content = await line.read()
            reply = b""
            while chunk := await content.readany():
                if len(reply := reply + chunk) > max_bytes:
                    raise ScrapeError(f"the reply is larger than {max_bytes / 1e6:g} MB")
            if not (self._closed or message.should_close or line.should_close):
                self._idle.setdefault(agent, line)
            return message.code, reply
        finally:
            if self._idle.get(agent) is not line:
                _hang_up(line)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            _hang_up(self._idle.popitem()[1])


@lru_cache(maxsize=16_384)
def _heads(url: URL) -> tuple[str, bytes, bytes]:
    """Which agent this is, a whole GET, and a POST up to its length."""
    head = f"{url.raw_path_qs} HTTP/1.1\r\nHost: {url.host_port_subcomponent}\r\n"
    post = f"POST {head}Content-Type: application/json\r\nContent-Length: "
    return str(url.parent), f"GET {head}\r\n".encode(), post.encode()


async def _connect(url: URL, tls: ssl.SSLContext | None) -> ResponseHandler:
    loop, tls = asyncio.get_running_loop(), tls if url.scheme == "https" else None
    try:
        _, line = await loop.create_connection(
            lambda: ResponseHandler(loop), url.raw_host or "", url.port or 0, ssl=tls
        )
    except OSError as error:
        raise CannotConnect from error
    return line


def _hang_up(line: ResponseHandler) -> None:
    if line.transport is not None:
        line.transport.abort()

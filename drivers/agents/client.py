"""Calls to node agents, within limits of time and size."""

import asyncio
import ssl
from typing import Self, TypeVar

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from aiohttp.streams import EofStream
from yarl import URL

from coldaisle.config.compute import AgentAccess
from coldaisle.config.errors import InputError
from coldaisle.config.loopback import is_loopback
from coldaisle.drivers.agents.lines import CannotConnect, Lines
from coldaisle.drivers.agents.protocol import (
    COMMAND_PATH,
    MAX_REPORT_BYTES,
    REPORT_PATH,
    Command,
    Refusal,
    Report,
)
from coldaisle.drivers.agents.tls import tls_context
from coldaisle.drivers.polling import ScrapeError
from coldaisle.safety.lease import Refused

_T = TypeVar("_T")


class AgentError(Exception):
    """No usable answer. A command may have been taken all the same."""


class AgentClient:
    """The connections to a site's agents. They last as long as its `async with`."""

    def __init__(self, access: AgentAccess) -> None:
        self._access = access
        self._tls: ssl.SSLContext | None = None
        self._lines: Lines | None = None

    async def __aenter__(self) -> Self:
        self._lines = Lines()
        return self

    async def __aexit__(self, *_: object) -> None:
        lines, self._lines = self._lines, None
        if lines is not None:
            lines.close()

    def remote(self, url: str) -> "RemoteAgent":
        return RemoteAgent(self, self.base_url(url))

    def base_url(self, url: str) -> URL:
        """Raises InputError for a URL that would not be safe to use."""
        try:
            base = URL(url)
        except ValueError:
            base = URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise InputError(f'{url!r} is not "local" or a URL such as https://gpu01:9477')
        if base.scheme == "http" and not is_loopback(base.host):
            raise InputError(f"{url} is not on loopback, so it needs https (see coldaisle certs)")
        if base.scheme == "https" and self._tls is None:
            access = self._access
            if not (access.ca_file and access.cert_file and access.key_file):
                raise InputError(f"{url} needs ca_file, cert_file and key_file (coldaisle certs)")
            self._tls = tls_context(access.ca_file, access.cert_file, access.key_file, server=False)
        return base

    async def call(
        self, url: URL, command: msgspec.Struct | None, reply: type[_T], max_bytes: int
    ) -> _T:
        """Raises AgentError or Refused."""
        try:
            async with asyncio.timeout(self._access.timeout_s):
                status, body = await self._exchange(url, command, max_bytes)
        except TimeoutError:
            raise AgentError(f"no answer within {self._access.timeout_s:g} s") from None
        except ScrapeError as error:
            raise AgentError(str(error)) from None
        except (
            CannotConnect,
            aiohttp.ClientError,
            HttpProcessingError,
            EofStream,
            OSError,
        ) as error:
            raise AgentError(_explain(error, url)) from None
        try:
            if status == 200:
                return msgspec.json.decode(body, type=reply)
            raise Refused(msgspec.json.decode(body, type=Refusal).error[:200])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise AgentError(f"not a version 1 agent's reply (HTTP {status}): {error}") from None

    async def _exchange(
        self, url: URL, command: msgspec.Struct | None, max_bytes: int
    ) -> tuple[int, bytes]:
        if self._lines is None:
            raise AgentError("the gateway's connections are closed")
        body = msgspec.json.encode(command) if command else None
        return await self._lines.exchange(url, self._tls, body, max_bytes)


class RemoteAgent:
    """An agent's `report` and `command`, over HTTP."""

    def __init__(self, client: AgentClient, base: URL) -> None:
        self._client = client
        self._report_url = base / REPORT_PATH[1:]
        self._command_url = base / COMMAND_PATH[1:]

    async def report(self) -> Report:
        return await self._client.call(self._report_url, None, Report, MAX_REPORT_BYTES)

    async def command(self, command: Command) -> Report:
        return await self._client.call(self._command_url, command, Report, MAX_REPORT_BYTES)


def _explain(error: Exception, url: URL) -> str:
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.__cause__}"
    if isinstance(error, CannotConnect):
        return f"cannot connect to {url.host}:{url.port}: {error.__cause__}"
    # Under TLS 1.3, an agent that rejects our certificate can only hang up.
    hint = "it refuses cert_file" if url.scheme == "https" else "it expects https"
    return f"a broken or cut-off reply ({type(error).__name__}); if it lasts, perhaps {hint}"

"""The operator's way into a running gateway: HTTP on a Unix socket that only its user can open."""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Protocol

import aiohttp
from aiohttp import web

from coldaisle.config.errors import InputError, RunError

_SOCKET = "control.sock"
_PATIENCE_S = 90.0


class Tripped(Protocol):
    @property
    def trips(self) -> tuple[str, ...]: ...

    async def clear(self, name: str) -> None:
        """Returns once the interlock has judged the order."""


def check_trip(name: str, trips: tuple[str, ...]) -> None:
    if name != "*" and name not in trips:
        raise InputError(f"no trip is named {name!r}; latched: {', '.join(trips) or 'none'}")


@contextlib.contextmanager
def _socket_path(state_dir: Path) -> Iterator[str]:
    """A socket's path may be only 107 bytes long, and a state directory's may be longer."""
    folder = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


@contextlib.asynccontextmanager
async def serve_control(gateway: Tripped, state_dir: Path) -> AsyncIterator[None]:
    async def trips(request: web.Request) -> web.Response:
        if request.method == "DELETE":
            name = request.query.get("name", "")
            try:
                check_trip(name, gateway.trips)
            except InputError as error:
                raise web.HTTPNotFound(text=str(error)) from None
            await gateway.clear(name)
        return web.json_response({"trips": gateway.trips})

    app = web.Application()
    app.add_routes([web.get("/v1/trips", trips), web.delete("/v1/trips", trips)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    with _socket_path(state_dir) as path:
        try:
            try:
                await web.UnixSite(runner, path).start()
                (state_dir / _SOCKET).chmod(0o600)
            except OSError as error:
                raise RunError(f"cannot open {state_dir / _SOCKET}: {error.strerror}") from None
            yield
        finally:
            await runner.cleanup()
            with contextlib.suppress(OSError):
                (state_dir / _SOCKET).unlink()


async def ask_trips(state_dir: Path, clear: str | None) -> tuple[str, ...] | None:
    """The running gateway's trips, after clearing the one named. None if no gateway runs."""
    method, query = ("GET", {}) if clear is None else ("DELETE", {"name": clear})
    try:
        with _socket_path(state_dir) as path:
            async with (
                asyncio.timeout(_PATIENCE_S),
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as session,
                session.request(method, "http://localhost/v1/trips", params=query) as reply,
            ):
                if reply.status == web.HTTPNotFound.status_code:
                    raise InputError(await reply.text())
                return tuple((await reply.json())["trips"])
    except (OSError, aiohttp.ClientError) as error:
        if getattr(error, "errno", None) in (errno.ENOENT, errno.ECONNREFUSED):
            return None
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise RunError(f"no answer from the gateway at {state_dir / _SOCKET}: {cause}") from None

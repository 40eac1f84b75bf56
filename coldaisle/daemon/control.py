"""The operator's way into a running gateway: HTTP on a Unix socket that only its user can open."""

import asyncio
import contextlib
import errno
import math
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Protocol

import aiohttp
from aiohttp import web

from coldaisle.config.errors import InputError, RunError
from coldaisle.models.commands import Event, Limit

_SOCKET = "control.sock"
_PATIENCE_S = 90.0


class Ordered(Protocol):
    @property
    def trips(self) -> tuple[str, ...]: ...

    async def clear(self, name: str) -> None:
        """Returns once the interlock has judged the order."""

    @property
    def limits(self) -> tuple[Limit, ...]: ...

    def explain(self, limit: Limit) -> Event: ...

    async def limit(self, limit: Limit) -> str:
        """Returns once the order is in force and on disk, with any reason not to rely on it."""


def check_trip(name: str, trips: tuple[str, ...]) -> None:
    if name != "*" and name not in trips:
        raise InputError(f"no trip is named {name!r}; latched: {', '.join(trips) or 'none'}")


def check_limit(key: str | None, limits: tuple[Limit, ...]) -> None:
    keys = [limit.key for limit in limits]
    if key is not None and key not in keys:
        raise InputError(f"no limit is set on {key!r}; limited: {', '.join(keys) or 'none'}")


async def _set_limit(gateway: Ordered, key: str, watts: float) -> str:
    if watts == math.inf:
        check_limit(key, gateway.limits)
    answer = gateway.explain(limit := Limit(key, watts))
    if answer.kind == "limit_refused":
        raise InputError(f"{key}: {answer.message}")
    caveat = await gateway.limit(limit)
    return caveat or (f"{key}: the limit is set, but cannot be met" * (answer.level == "error"))


@contextlib.contextmanager
def _socket_path(state_dir: Path) -> Iterator[str]:
    """A socket's path may be only 107 bytes long, and a state directory's may be longer."""
    folder = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


@contextlib.asynccontextmanager
async def serve_control(gateway: Ordered, state_dir: Path) -> AsyncIterator[None]:
    async def trips(request: web.Request) -> web.Response:
        if request.method == "DELETE":
            name = request.query.get("name", "")
            try:
                check_trip(name, gateway.trips)
            except InputError as error:
                raise web.HTTPNotFound(text=str(error)) from None
            await gateway.clear(name)
        return web.json_response({"trips": gateway.trips})

    async def limits(request: web.Request) -> web.Response:
        problem, query = "", request.query
        if request.method == "PUT":
            try:
                watts = float(query.get("watts", "nan"))
                problem = await _set_limit(gateway, query.get("key", ""), watts)
            except (InputError, ValueError) as error:
                raise web.HTTPNotFound(text=str(error)) from None
        lines = [f"{e.subject}: {e.message}" for e in map(gateway.explain, gateway.limits)]
        return web.json_response({"limits": lines, "problem": problem})

    app = web.Application()
    app.add_routes([web.get("/v1/trips", trips), web.delete("/v1/trips", trips)])
    app.add_routes([web.get("/v1/limits", limits), web.put("/v1/limits", limits)])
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
    reply = await _ask(state_dir, method, "trips", query)
    return None if reply is None else tuple(reply["trips"])


async def ask_limits(
    state_dir: Path, key: str | None, watts: float
) -> tuple[list[str], str] | None:
    """A line for each limit, after setting `key`'s, and any problem. None if no gateway runs."""
    method, query = ("GET", {}) if key is None else ("PUT", {"key": key, "watts": str(watts)})
    reply = await _ask(state_dir, method, "limits", query)
    return None if reply is None else (reply["limits"], reply["problem"])


async def _ask(state_dir: Path, method: str, topic: str, query: dict[str, str]) -> Any:
    try:
        with _socket_path(state_dir) as path:
            async with (
                asyncio.timeout(_PATIENCE_S),
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as session,
                session.request(method, f"http://localhost/v1/{topic}", params=query) as reply,
            ):
                if reply.status == web.HTTPNotFound.status_code:
                    raise InputError(await reply.text())
                return await reply.json()
    except (OSError, aiohttp.ClientError) as error:
        if getattr(error, "errno", None) in (errno.ENOENT, errno.ECONNREFUSED):
            return None
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise RunError(f"no answer from the gateway at {state_dir / _SOCKET}: {cause}") from None

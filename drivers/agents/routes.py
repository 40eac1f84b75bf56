"""The node agent's HTTP face."""

import asyncio
from collections.abc import Mapping
from typing import Protocol, TypeVar

import msgspec
from aiohttp import web

from coldaisle.config.loopback import is_loopback
from coldaisle.drivers.agents.core import Agent
from coldaisle.drivers.agents.protocol import (
    COMMAND_PATH,
    MAX_COMMAND_BYTES,
    REPORT_PATH,
    Command,
    Refusal,
)
from coldaisle.safety.lease import Refused

_BODY_WITHIN_S = 5.0

_C_contra = TypeVar("_C_contra", contravariant=True)
_C = TypeVar("_C")


class Lessor(Protocol[_C_contra]):
    """An agent or a keeper."""

    async def report(self) -> msgspec.Struct: ...

    async def command(self, command: _C_contra) -> msgspec.Struct: ...


def agent_app(agents: Agent | Mapping[str, Agent]) -> web.Application:
    """Serves one agent at the root, or many, each under /{name}."""
    prefix, named = ("", {"": agents}) if isinstance(agents, Agent) else ("/{name}", agents)

    async def handle(request: web.Request) -> web.Response:
        agent = named.get(request.match_info.get("name", ""))
        if agent is None:
            return _reply(Refusal("no such agent"), 404)
        return await answer(agent, Command, request)

    app = web.Application(client_max_size=MAX_COMMAND_BYTES)
    app.add_routes([web.get(prefix + REPORT_PATH, handle), web.post(prefix + COMMAND_PATH, handle)])
    return app


async def answer(lessor: Lessor[_C], command_type: type[_C], request: web.Request) -> web.Response:
    if _from_a_web_page(request):
        return _reply(Refusal("only a gateway may call this agent"), 403)
    if request.method == "POST":
        return await _command(lessor, command_type, request)
    return _reply(await lessor.report())


def _from_a_web_page(request: web.Request) -> bool:
    """A browser names the page's origin; a page whose name was pointed at loopback, its host."""
    if "Origin" in request.headers:
        return True
    try:
        return not (request.secure or is_loopback(request.url.host or ""))
    except ValueError:
        return True


async def _command(
    lessor: Lessor[_C], command_type: type[_C], request: web.Request
) -> web.Response:
    if request.content_type != "application/json" or "Content-Encoding" in request.headers:
        return _reply(Refusal("a command must be plain application/json"), 415)
    try:
        async with asyncio.timeout(_BODY_WITHIN_S):
            command = msgspec.json.decode(await request.read(), type=command_type)
    except TimeoutError:
        return _reply(Refusal("the command came too slowly"), 408)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return _reply(Refusal(f"not a version 1 command: {error}"), 400)
    try:
        return _reply(await lessor.command(command))
    except Refused as error:
        return _reply(Refusal(str(error)), 409)


def _reply(body: msgspec.Struct, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )

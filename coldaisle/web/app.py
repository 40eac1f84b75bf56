"""The one application, on the control socket and on `--listen`."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog
from aiohttp import web

from coldaisle.config.errors import InputError, RunError
from coldaisle.config.loopback import is_loopback
from coldaisle.drivers.agents.tls import tls_context
from coldaisle.web import monitoring, orders, page, reading, replies
from coldaisle.web.board import Board
from coldaisle.web.client import SOCKET, socket_path
from coldaisle.web.connection import Connection
from coldaisle.web.guard import add_headers, guard
from coldaisle.web.tokens import Tokens

Extension = Callable[[web.Application, Board], None]
"""Adds routes, observers and tasks before the application starts."""


@dataclass(frozen=True)
class Listen:
    host: str
    port: int
    tls: ssl.SSLContext | None = None
    token_file: Path | None = None
    """The operator's, in place of the one in state_dir."""

    def __post_init__(self) -> None:
        if self.tls is None and not is_loopback(self.host):
            raise InputError(
                f"--listen: {self.host} is not loopback, so it needs --cert-file and --key-file"
            )


def listen_tls(
    cert_file: Path | None, key_file: Path | None, ca_file: Path | None
) -> ssl.SSLContext | None:
    if not (cert_file or key_file or ca_file):
        return None
    if not (cert_file and key_file):
        raise InputError("TLS needs both --cert-file and --key-file")
    context = tls_context(ca_file or cert_file, cert_file, key_file, server=True)
    context.verify_mode = ssl.CERT_OPTIONAL if ca_file else ssl.CERT_NONE
    return context


@contextlib.asynccontextmanager
async def serve(
    board: Board, listen: Listen | None = None, extensions: Iterable[Extension] = ()
) -> AsyncIterator[int | None]:
    """Gives the port. The caller must hold the state directory, since this replaces its socket."""
    state_dir = board.site.state_dir
    tokens = Tokens.load(state_dir, listen.token_file) if listen else Tokens(None, None)
    app = web.Application(
        middlewares=[guard(board, tokens)], client_max_size=replies.MAX_BODY_BYTES
    )
    app.on_response_prepare.append(add_headers)
    for mount in (page.mount, reading.mount, orders.mount, monitoring.mount, *extensions):
        mount(app, board)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    async with contextlib.AsyncExitStack() as opened:
        opened.callback(board.meter.close)
        opened.push_async_callback(runner.cleanup)
        assert runner.server
        opened.callback((await _on_socket(runner.server, state_dir)).close)
        opened.callback(_remove, state_dir / SOCKET)
        if listen:
            server = await _on_port(runner.server, listen)
            opened.callback(server.close)
            board.port = server.sockets[0].getsockname()[1]
            structlog.get_logger().info("listening", host=listen.host, port=board.port)
        yield board.port


async def _on_socket(server: web.Server, state_dir: Path) -> asyncio.Server:
    door = socket.socket(socket.AF_UNIX)
    try:
        _remove(state_dir / SOCKET)
        with socket_path(state_dir) as path:
            door.bind(path)
        # Before it listens, since being able to open it is the credential.
        (state_dir / SOCKET).chmod(0o600)
    except OSError as error:
        door.close()
        raise RunError(f"cannot open {state_dir / SOCKET}: {error.strerror}") from None
    connection = partial(Connection, server, set(), is_local=True)
    return await asyncio.get_running_loop().create_unix_server(connection, sock=door)


async def _on_port(server: web.Server, listen: Listen) -> asyncio.Server:
    try:
        return await asyncio.get_running_loop().create_server(
            partial(Connection, server, set(), is_local=False),
            listen.host,
            listen.port,
            ssl=listen.tls,
            ssl_handshake_timeout=replies.REQUEST_S if listen.tls else None,
        )
    except OSError as error:
        raise RunError(f"cannot listen on port {listen.port}: {error.strerror}") from None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

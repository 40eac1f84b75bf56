"""`coldaisle run`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.address import parse_listen
from coldaisle.cli.calibrate import ModelFile, StepTest
from coldaisle.config.errors import InputError
from coldaisle.config.loopback import is_loopback

JsonLogs = Annotated[bool, typer.Option("--json-logs", help="Log JSON lines instead of text.")]


def run(
    config: Annotated[Path, typer.Option(help="The site file.")],
    active: Annotated[
        bool, typer.Option("--active", help="Write to the cooling and the GPUs.")
    ] = False,
    duration: Annotated[
        float, typer.Option(metavar="S", help="Stop after this many seconds.", show_default=False)
    ] = math.inf,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve a status page and /metrics, on loopback."),
    ] = None,
    model: ModelFile = None,
    step_test: StepTest = False,
    json_logs: JsonLogs = False,
) -> None:
    """Run the gateway. Without --active it only reads, and logs what it would write."""
    if not duration > 0:
        raise InputError(f"--duration should be a positive number of seconds, not {duration:g}")
    if step_test and not active:
        raise InputError("--step-test moves setpoints and clocks, so it needs --active")
    address = None if listen is None else _loopback_address(listen)

    import asyncio

    from coldaisle.calibration.model import read_model
    from coldaisle.daemon.service import run_gateway
    from coldaisle.logs import configure_logging

    configure_logging(json_logs)
    given = read_model(model) if model else None
    asyncio.run(run_gateway(config, active, duration, address, given, step_test))


def _loopback_address(listen: str) -> tuple[str, int]:
    host, port = parse_listen(listen)
    if not is_loopback(host):
        raise InputError(f"--listen: {host} is not loopback, and the page has no TLS or login")
    return host, port

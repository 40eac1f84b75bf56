"""`coldaisle run`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.options import JsonLogs, ModelFile, StepTest, parse_listen
from coldaisle.config.errors import InputError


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
        typer.Option(metavar="HOST:PORT", help="Serve the page, the API and /metrics."),
    ] = None,
    cert_file: Annotated[
        Path | None, typer.Option(help="A TLS certificate, for --listen beyond loopback.")
    ] = None,
    key_file: Annotated[Path | None, typer.Option(help="Its key.")] = None,
    ca_file: Annotated[
        Path | None, typer.Option(help="A client certificate from this CA may read, with no token.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="The operator's token, if not state_dir/operator.token.")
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
    if listen is None and (cert_file or key_file or ca_file or token_file):
        raise InputError("--cert-file, --key-file, --ca-file and --token-file need --listen")
    host_port = None if listen is None else parse_listen(listen)

    import asyncio

    from coldaisle.learned.model import read_model
    from coldaisle.logs import configure_logging
    from coldaisle.web.app import Listen, listen_tls

    configure_logging(json_logs)
    address = host_port and Listen(*host_port, listen_tls(cert_file, key_file, ca_file), token_file)
    given = read_model(model) if model else None

    from coldaisle.daemon.service import run_gateway

    asyncio.run(run_gateway(config, active, duration, address, given, step_test))

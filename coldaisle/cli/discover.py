"""`coldaisle discover`: what a BACnet device or a node agent has, as site-file text."""

from pathlib import Path
from typing import Annotated

import typer

from coldaisle.config.errors import InputError


def discover(
    target: Annotated[
        str,
        typer.Argument(
            help="A BACnet address (10.0.0.5, 10.0.0.5:47808, or 2001:5 behind a router), "
            "an agent's URL, or 'local' for this machine's GPUs."
        ),
    ],
    config: Annotated[
        Path | None,
        typer.Option(help="A site file to take the bacnet and agents tables from."),
    ] = None,
    name: Annotated[str, typer.Option(help="What to call the BACnet device.")] = "bms",
    router: Annotated[str | None, typer.Option(help="The BACnet router's host:port.")] = None,
    device_id: Annotated[
        int | None,
        typer.Option(min=0, max=4194302, help="For an old device that must be asked by number."),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a BACnet reply.")] = 3.0,
) -> None:
    """List a BACnet device's objects, or an agent's GPUs, as site-file text. Writes nothing."""
    import asyncio

    from pydantic import ValidationError

    from coldaisle.config.load import load_site
    from coldaisle.config.points import BacnetDevice
    from coldaisle.config.site import Site
    from coldaisle.logs import configure_logging

    configure_logging()
    site = load_site(config) if config else Site()
    if target == "local" or "://" in target:
        from coldaisle.drivers.agents.discovery import discover_agent

        print(asyncio.run(discover_agent(target, site.agents)), end="")
        return

    from coldaisle.drivers.bacnet.discovery import discover_bacnet

    try:
        device = BacnetDevice(protocol="bacnet", address=target, router=router, timeout_s=timeout)
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--timeout" if "timeout_s" in first["loc"] else "--router"
        where = "" if "address" in first["loc"] else f"{flag}: "
        raise InputError(where + first["msg"].removeprefix("Value error, ")) from None
    client = site.bacnet if "bacnet" in site.model_fields_set else None
    print(asyncio.run(discover_bacnet(name, device, client, device_id)), end="")

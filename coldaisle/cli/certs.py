"""`coldaisle certs`."""

from pathlib import Path
from typing import Annotated

import typer

from coldaisle.config.errors import InputError
from coldaisle.config.names import expand_names


def certs(
    hosts: Annotated[
        list[str],
        typer.Argument(help="The hosts in the agents' URLs, such as 'gpu[01-16]' or 10.0.0.5."),
    ],
    folder: Annotated[Path, typer.Option("--dir", help="Where the CA is, or will be.")] = Path(
        "certs"
    ),
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long they last.")] = 1825,
    renew: Annotated[
        bool, typer.Option("--renew", help="Replace the gateway's and these hosts' certificates.")
    ] = False,
) -> None:
    """Make a CA, and certificates for the gateway and its agents. An existing CA is kept."""
    from coldaisle.drivers.agents.certificates import make_certificates

    try:
        names = expand_names(",".join(hosts))
    except ValueError as error:
        raise InputError(str(error)) from None
    made = make_certificates(folder, names, days, renew)
    if not made:
        print(f"{folder} has them all already. --renew replaces them.")
        return
    print(
        f"Certificates made in {folder}: {len(made)}\n"
        "  ca.crt                   for the gateway and every server\n"
        "  gateway.crt, .key        for the gateway alone ([agents] in the site file)\n"
        "  agents/HOST.crt, .key    for that server alone\n"
        "  ca.key                   for neither: keep it to add servers later"
    )

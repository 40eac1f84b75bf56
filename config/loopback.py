"""Which hosts may be spoken to without TLS."""

import ipaddress


def is_loopback(host: str) -> bool:
    """No name is looked up, as its answer could change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"

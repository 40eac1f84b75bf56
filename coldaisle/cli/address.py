"""The `--listen` option."""

from coldaisle.config.errors import InputError


def parse_listen(listen: str) -> tuple[str, int]:
    """The host, which is loopback if left out, and the port."""
    host, colon, port = listen.rpartition(":")
    if not (colon and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise InputError(f"--listen should be HOST:PORT, such as 127.0.0.1:9000, not {listen!r}")
    return host.strip("[]") or "127.0.0.1", int(port)

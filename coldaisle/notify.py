"""Messages to systemd's service manager, as in sd_notify(3)."""

import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    """Send a message such as "READY=1". It does nothing outside systemd, and never blocks."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # A lost message is the manager's to notice: it must not stop control.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.sendto(message.encode(), socket.MSG_DONTWAIT, address)

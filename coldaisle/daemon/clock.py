"""The time behind live snapshots."""

import time

from coldaisle.drivers.base import Clock


def steady_clock() -> Clock:
    """Starts at the Unix time, and ignores any later change to the system's date.

    It runs on through a suspend, so readings from before one are seen to be old.
    """
    offset_s = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return lambda: offset_s + time.clock_gettime(time.CLOCK_BOOTTIME)

"""Settings that keep a process that runs for months small and steady."""

import contextlib
import ctypes
import gc

_M_ARENA_MAX = -8


def settle_heap() -> None:
    """Call it once the libraries are loaded, and before any thread starts."""
    gc.freeze()  # Or each full collection would hold up a step to look through the libraries.
    # glibc gives each thread a heap of its own, and each stays as large as it has ever been.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

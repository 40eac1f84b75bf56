"""Settings of Python and the C library that keep the gateway small and on time."""

import contextlib
import ctypes
import gc
import sys

_M_ARENA_MAX = -8
_SWITCH_S = 0.0005


def tune_runtime() -> None:
    """Call it once the libraries are loaded, and before any thread starts."""
    gc.freeze()  # Or each full collection would hold up a step to look through the libraries.
    # While a thread computes, the event loop waits this long after each system call: usually 5 ms.
    sys.setswitchinterval(_SWITCH_S)
    # glibc gives each thread a heap of its own, and each stays as large as it has ever been.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

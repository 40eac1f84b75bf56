"""A full disk, without filling one."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """The kernel then refuses to grow any file past `size`, as a full disk would."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

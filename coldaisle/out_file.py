"""A file that a command writes for its user."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from coldaisle.config.errors import InputError, RunError


@contextmanager
def out_file(path: Path, inputs: Sequence[Path], flag: str = "--out") -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{flag} {path} is also an input")
    special = path.exists() and not path.is_file()  # such as /dev/stdout
    final = path if special else path.resolve()
    draft = final if special else final.with_name(f".{final.name}.partial")
    try:
        file = draft.open("wb")
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not special:
            draft.replace(final)
    except OSError as error:
        raise RunError(f"{flag} {path}: {error}") from None
    finally:
        if not special:
            draft.unlink(missing_ok=True)

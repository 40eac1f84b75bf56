"""A file that a command writes for its user."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from coldaisle.config.errors import InputError, RunError
from coldaisle.whole_file import whole_file


@contextmanager
def out_file(path: Path, inputs: Sequence[Path], flag: str = "--out") -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{flag} {path} is also an input")
    special = path.exists() and not path.is_file()  # such as /dev/stdout
    failure: type[Exception] = InputError
    try:
        with path.open("wb") if special else whole_file(path.resolve()) as file:
            failure = RunError
            yield file
    except OSError as error:
        raise failure(f"{flag} {path}: {error.strerror or error}") from None

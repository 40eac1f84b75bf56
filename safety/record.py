"""The hand-back record: what was found, on disk before the first write.

One JSON document, replaced whole by a rename, so a crash at any instant leaves the old version or
the new one. The replaced file is kept as the next draft. Both are padded, so that on a full disk
a change is written over space that the record already owns.
"""

import contextlib
import fcntl
import json
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol, Self

from coldaisle.config.errors import RunError

Entry = dict[str, Any]

DEPOSED = "this gateway no longer leads"

_FORMAT = "coldaisle-record"
_VERSION = 1
_RESERVE_BYTES = 32 * 1024
_MAX_BYTES = 256 * 1024 * 1024


class Mirror(Protocol):
    """The record's copy for a standby gateway, and with it the right to write to the equipment."""

    def store(self, entries: Mapping[str, Entry]) -> None:
        """Durable on return. Raises OSError."""

    def leads(self) -> bool:
        """Does no I/O."""


class Record:
    """Held by one process at a time. Its methods block on the disk, and are safe across threads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mirror: Mirror | None = None
        self._draft = path.with_name(path.name + ".draft")
        self._kept = path.with_name(path.name + ".kept")
        self._changing = threading.Lock()
        with contextlib.ExitStack() as opened:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._lock = opened.enter_context(path.with_name(path.name + ".lock").open("a"))
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._entries = _read(path)
            except BlockingIOError:
                raise RunError(
                    f"{path} is in use by another coldaisle process: stop that one first"
                ) from None
            except OSError as error:
                raise RunError(f"cannot open the hand-back record {path}: {error}") from None
            opened.pop_all()
        _reserve(self._draft, len(_document(self._entries)))

    @property
    def entries(self) -> Mapping[str, Entry]:
        """What is on disk now. A later change does not alter a mapping already returned."""
        return MappingProxyType(self._entries)

    def may_write(self) -> bool:
        """False once another gateway may lead. Every writer asks at the last moment."""
        return self.mirror is None or self.mirror.leads()

    def put(self, key: str, entry: Entry) -> None:
        """Durable on return. On OSError, what was on record stays."""
        self.put_many({key: entry})

    def put_many(self, entries: Mapping[str, Entry]) -> None:
        """All or none, for the price of one `put`."""
        # Through JSON, so that memory holds what a restart would read, and nothing of the caller's.
        copies = json.loads(json.dumps(dict(entries)))
        with self._changing:
            self._commit(self._entries | copies)

    def drop(self, key: str) -> None:
        self.drop_many((key,))

    def drop_many(self, keys: Iterable[str]) -> None:
        gone = set(keys)
        with self._changing:
            self._commit({key: entry for key, entry in self._entries.items() if key not in gone})

    def adopt(self, entries: Mapping[str, Entry]) -> None:
        """Becomes a copy of the leader's record."""
        with self._changing:
            self._commit(dict(entries), mirrored=False)

    def close(self) -> None:
        with self._changing:
            self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _commit(self, entries: dict[str, Entry], mirrored: bool = True) -> None:
        if self._lock.closed:
            raise OSError(f"{self.path} is closed")
        if entries == self._entries:
            return
        if mirrored and self.mirror:
            self.mirror.store(entries)
        document = _document(entries)
        _fill(self._draft, document)
        with contextlib.suppress(OSError):  # No record yet, or a file system without hard links.
            self._kept.unlink(missing_ok=True)
            self._kept.hardlink_to(self.path)
        self._draft.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self._entries = entries
        with contextlib.suppress(OSError):
            self._kept.replace(self._draft)
        _reserve(self._draft, len(document))


def _document(entries: dict[str, Entry]) -> bytes:
    return json.dumps({"format": _FORMAT, "version": _VERSION, "entries": entries}).encode()


def _fill(path: Path, document: bytes) -> None:
    """Write in place, never truncating: blocks once owned stay owned."""
    path.touch()
    with path.open("r+b") as file:
        file.write(document.ljust(path.stat().st_size))
        file.flush()
        os.fsync(file.fileno())


def _reserve(path: Path, document_bytes: int) -> None:
    """Best effort: with no room to spare, what is on record must still serve for hand-back."""
    with contextlib.suppress(OSError), path.open("ab") as file:
        file.write(b" " * (2 * document_bytes + _RESERVE_BYTES - file.tell()))


def _read(path: Path) -> dict[str, Entry]:
    if not path.exists():
        return {}
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(min(path.stat().st_size, _MAX_BYTES)))
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"format": str(kind), "version": int(version), **rest} if kind == _FORMAT:
            entries = rest.get("entries")
            if version > _VERSION:
                raise RunError(
                    f"{path} was written by a newer coldaisle (format {version}; this one reads "
                    f"{_VERSION}): hand back with that version"
                )
            if isinstance(entries, dict) and all(isinstance(e, dict) for e in entries.values()):
                return entries
    raise RunError(
        f"{path} is damaged or is not a hand-back record, and has been left as it is: "
        "check each setpoint and GPU limit by hand, then move the file away"
    )

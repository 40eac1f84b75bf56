"""The state directory: what a gateway leaves behind, and the orders that wait there for it."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import structlog

from coldaisle.base.errors import RunError
from coldaisle.base.faults import Faults
from coldaisle.base.urls import all_without_secrets
from coldaisle.config.site import Site
from coldaisle.drivers.registry import held_tables
from coldaisle.gateway.standing import Author, Standing
from coldaisle.journal.store import ForeignFileError
from coldaisle.journal.writer import note_while_stopped
from coldaisle.models.commands import Event
from coldaisle.safety.record import Record, has_record
from coldaisle.safety.record_table import RecordTable, UnreadableError

_RECORD = "hand-back.json"
_MEMORY = "gateway.json"
_RETRY_S = 5.0
_LOOK_S = 1.0
_PATIENCE_S = 10.0
"""For a folder that is being deleted or restored, or that a command has locked meanwhile."""
_AFTER_LOSS = Author("coldaisle", "", f"{_MEMORY} was lost: set any hold or limit again")

_STANDING = RecordTable("standing", Standing, decode=Standing.from_entry, encode=Standing.to_entry)
SITE = RecordTable(
    "site",
    Site,
    replaceable=True,
    encode=lambda site: (
        all_without_secrets(site.model_dump(mode="json", exclude_defaults=True))
        | {"version": site.version}
    ),
)


def has_state(folder: Path) -> bool:
    """Whether a gateway has ever run here."""
    try:
        return has_record(folder / _RECORD)
    except OSError as error:
        raise RunError(f"cannot look into {folder}: {error.strerror}") from None


class State:
    """Held by one process at a time: a second gets a RunError. Changes block on the disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"cannot create state_dir {folder}: {error.strerror}") from None
        with contextlib.ExitStack() as opened:
            self.record = opened.enter_context(Record(folder / _RECORD))
            self.memory = opened.enter_context(Record(folder / _MEMORY))
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @property
    def held(self) -> list[str]:
        """The building points, agents, routers and engines that have not been handed back."""
        return [t.prefix + name for t in held_tables() for name in t.names(self.record)]

    @property
    def kept(self) -> dict[str, str]:
        """Those of them that a hand-back has left as they are on purpose, each in words."""
        return {key: text for t in held_tables() for key, text in t.kept(self.record).items()}

    @property
    def unfinished(self) -> list[str]:
        """The rest, which `release` has yet to deal with."""
        kept = self.kept
        return [key for key in self.held if key not in kept]

    @property
    def losses(self) -> list[str]:
        return [loss for record in (self.record, self.memory) if (loss := record.loss)]

    @property
    def faults(self) -> list[str]:
        return [record.fault for record in (self.record, self.memory) if record.fault] + self.losses

    @property
    def standing(self) -> Standing:
        try:
            standing = _STANDING.get(self.memory)
        except UnreadableError as error:
            raise RunError(
                f"{self.memory.path}: the hold, trips, limits and jobs: {error}"
            ) from None
        if standing is None and self.memory.loss:  # It may have held a hold.
            return Standing().with_hold(time.time(), _AFTER_LOSS)
        return standing or Standing()

    def keep_standing(self, standing: Standing) -> None:
        _STANDING.put(self.memory, standing)

    @property
    def site(self) -> Site | None:
        """The site as it was last run with --active, whatever has become of its file."""
        try:
            return SITE.get(self.memory)
        except UnreadableError:
            raise RunError(
                f"{self.memory.path} was written by another version of coldaisle: "
                "hand back with that version, then remove the file"
            ) from None

    def keep_site(self, site: Site) -> None:
        SITE.put(self.memory, site)


async def keep_in_place(state: State) -> None:
    """Puts back what is deleted under a running gateway. Raises RunError if the locks are lost.

    Without them no order reaches this gateway, and a second could start beside it.
    """
    records, locked_s = (state.record, state.memory), time.monotonic()
    while True:
        await asyncio.sleep(_LOOK_S)
        cause = ""
        for record in records:
            try:
                if await asyncio.to_thread(record.mend):
                    message = "it was deleted or replaced under the running gateway"
                    structlog.get_logger().warning(
                        "record_restored", path=str(record.path), message=message
                    )
            except OSError as error:
                cause = str(error)
        if all(record.is_locked for record in records):
            locked_s = time.monotonic()
        elif time.monotonic() - locked_s > _PATIENCE_S:
            raise RunError(f"{state.folder} has gone, and cannot be made again: {cause}")


class Saver:
    """Keeps the disk up with a running gateway, from a thread, and tries again while it fails."""

    def __init__(self, state: State, current: Callable[[], tuple[Standing, Site | None]]) -> None:
        """`current` gives what stands and, if it is being written to, the site."""
        self._state, self._current = state, current
        self._saving = asyncio.Lock()
        self._wanted = asyncio.Event()
        self._faults = Faults("state_not_saved")

    def save_soon(self) -> None:
        self._wanted.set()

    async def save(self) -> str | None:
        """Why it failed, if it did."""
        async with self._saving:
            cause = None
            try:
                await asyncio.to_thread(self._write, *self._current())
            except OSError as error:
                cause = str(error)
                self.save_soon()
            self._faults.report("state_dir", cause)
            return cause

    async def run(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            if await self.save() is not None:
                await asyncio.sleep(_RETRY_S)

    def _write(self, standing: Standing, site: Site | None) -> None:
        self._state.keep_standing(standing)
        if site is not None:
            self._state.keep_site(site)


def read_standing(folder: Path) -> Standing:
    if not has_state(folder):
        return Standing()
    with State(folder) as state:
        return state.standing


def read_site(folder: Path) -> Site | None:
    if not has_state(folder):
        return None
    with State(folder) as state:
        return state.site


def read_left(folder: Path) -> tuple[list[str], list[str]]:
    """What the last gateway kept on purpose, and what is wrong with the rest that it left."""
    if not has_state(folder):
        return [], []
    with State(folder) as state:
        # With a standby, that is left to the leader.
        held = [] if (site := state.site) and site.standby else state.unfinished
        problems = state.losses
        if held:
            problems.append(f"{len(held):,} not handed back, such as {held[0]}")
            problems.append("`coldaisle release` hands them back")
        return list(state.kept.values()), problems


def amend(folder: Path, change: Callable[[Standing], Standing], event: Event) -> list[str]:
    """Returns any problem that did not stop it."""
    if not has_state(folder):
        raise RunError(f"no gateway has ever run on {folder}")
    with State(folder) as state:
        # The leader's copy would replace this one.
        if (site := state.site) and site.standby:
            raise RunError("no gateway runs here, and the site has a standby: order its leader")
        try:
            state.keep_standing(change(state.standing))
        except OSError as error:
            raise RunError(f"cannot save the order in {folder}: {error}") from None
        try:
            note_while_stopped(folder, time.time(), event)
        except (OSError, sqlite3.Error, ForeignFileError) as error:
            return [f"the order stands, but the journal could not record it: {error}"]
    return []

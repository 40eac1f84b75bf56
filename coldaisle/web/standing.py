"""What operators have ordered, and what must therefore outlive a gateway."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import msgspec

from coldaisle.config.errors import InputError
from coldaisle.models.commands import Event, Job, Limit
from coldaisle.terminal import plain

_VERSION = 1
MOST_KW = 2e6
"""The highest limit that can be ordered."""


class NotFoundError(InputError):
    """The site has no such thing."""


@dataclass(frozen=True)
class Author:
    """Who gave an order, and why."""

    who: str
    """As they name themselves."""
    credential: str
    """What was proven."""
    why: str

    def event(self, order: str, subject: str, what: str) -> Event:
        message = f"{what}, by {self.who} ({self.credential}): {self.why or 'no reason given'}"
        return Event("info", f"order_{order}", subject, plain(message))


@dataclass(frozen=True)
class Hold:
    since_s: float
    who: str
    why: str


@dataclass(frozen=True)
class Standing:
    """One document, so that the next gateway gets all of it or none."""

    hold: Hold | None = None
    trips: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()
    jobs: tuple[Job, ...] = ()

    def to_entry(self) -> dict[str, Any]:
        return {"version": _VERSION, **msgspec.to_builtins(self)}

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        """Raises ValueError."""
        if entry.get("version") != _VERSION:
            raise ValueError(
                f"its version is {entry.get('version')}, and this one reads {_VERSION}"
            )
        return msgspec.convert(entry, cls)

    def check_trip(self, name: str) -> None:
        if name != "*" and name not in self.trips:
            latched = ", ".join(self.trips) or "none"
            raise NotFoundError(f"no trip is named {name!r}; latched: {latched}")

    def check_limit(self, key: str) -> None:
        if key not in (keys := [limit.key for limit in self.limits]):
            raise NotFoundError(f"no limit is set on {key!r}; limited: {', '.join(keys) or 'none'}")

    def check_job(self, name: str) -> None:
        if all(job.name != name for job in self.jobs):
            raise NotFoundError(f"no job named {name!r} is announced")


class Controls(Protocol):
    """A gateway's side of the orders.

    Each returns once the order is carried out and saved, with any reasons not to rely on it.
    It raises InputError for an order that is refused.
    """

    @property
    def standing(self) -> Standing: ...

    @property
    def not_handed_back(self) -> list[str] | None:
        """During a hold, what is still held. None until the first attempt has ended."""

    async def hold(self, author: Author) -> list[str]: ...

    async def resume(self, author: Author) -> list[str]: ...

    async def clear(self, trip: str, author: Author) -> list[str]: ...

    async def limit(self, limit: Limit, author: Author) -> list[str]: ...

    async def announce(self, job: Job, author: Author) -> list[str]: ...

    async def withdraw(self, name: str, author: Author) -> list[str]: ...

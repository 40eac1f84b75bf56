"""Operators' orders, from the API into the loop, the journal and the state directory.

A hold is not the step's business. The writers hand back and stop for good, and the loop goes on
as in shadow. Resuming takes new writers and a new controller, as a restart would.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import fields

from coldaisle.config.errors import InputError, RunError
from coldaisle.daemon.equipment import Equipment
from coldaisle.daemon.state import Saver, State
from coldaisle.drivers.base import Clock
from coldaisle.loop import Loop
from coldaisle.models.commands import Event, Job, Limit, Orders
from coldaisle.web.standing import Author, Hold, Standing

_RETRY_S = 30.0
_PATIENCE_S = 90.0
_IN_SHADOW = "the gateway runs in shadow"


class Desk:
    def __init__(
        self, loop: Loop, state: State, clock: Clock, active: bool, note: Callable[[Event], None]
    ) -> None:
        self._state, self._clock, self._active, self._note = state, clock, active, note
        standing = state.standing
        self._hold = standing.hold
        self._left: list[str] | None = None
        self._waiting: list[tuple[Orders, asyncio.Event]] = []
        self._taken: list[asyncio.Event] = []
        self._retired = False
        """The present writers have been, or are about to be, stopped for good."""
        self._releasing = False
        self._release_wanted, self._released = asyncio.Event(), asyncio.Event()
        self._closed = False
        self._saver = Saver(
            state, lambda: (self.standing, self._loop.layout.site if active else None)
        )
        self.install(loop, standing)

    @property
    def standing(self) -> Standing:
        interlock = self._loop.interlock
        jobs = self._loop.controller.jobs.announced + self._carried
        return Standing(self._hold, interlock.trips, interlock.limits, jobs)

    @property
    def not_handed_back(self) -> list[str] | None:
        return self._left

    @property
    def may_write(self) -> bool:
        return self._active and not self._retired

    @property
    def needs_restart(self) -> bool:
        """The hold is over, but its writers are not yet replaced."""
        return self._retired and self._hold is None

    @property
    def is_releasing(self) -> bool:
        return self._releasing

    @property
    def has_retired(self) -> bool:
        return self._retired

    def install(self, loop: Loop, standing: Standing) -> None:
        """For each new loop, with its new writers. Jobs enter again by its first step."""
        self._loop, self._saved = loop, standing
        loop.interlock.restore_trips(standing.trips)
        loop.interlock.restore_limits(standing.limits)
        known = loop.controller.jobs.announced
        self._carried = tuple(
            j for j in standing.jobs if j not in known and j.end_s > self._clock()
        )
        self._retired = self._hold is not None
        if self._retired:
            self._release_wanted.set()

    async def begin(self) -> None:
        """Before the new writers start, since `release` needs their site."""
        for event in map(self._loop.interlock.explain, self._saved.limits):
            if event.kind == "limit_refused":
                self._note(Event("warning", "limit_dropped", event.subject, event.message))
        await self._saver.save()

    async def keep_saving(self) -> None:
        await self._saver.run()

    async def keep_hold(self, equipment: Equipment) -> None:
        """For as long as this equipment runs. What will not be handed back is tried again."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_S if self._left else None):
                    await self._release_wanted.wait()
            self._release_wanted.clear()
            if self._hold is None:
                continue
            self._releasing = True
            try:
                left = await equipment.release()
            finally:
                self._releasing = False
            if not self._active:
                left = [f"{key}: {_IN_SHADOW}; run `coldaisle release`" for key in self._state.held]
            self._report(left)

    def take(self) -> Orders:
        """All that has been ordered since the last step."""
        waiting, self._waiting = self._waiting, []
        self._taken = [judged for _, judged in waiting]
        given = [Orders(announce=self._carried), *(orders for orders, _ in waiting)]
        return Orders(*(sum((getattr(o, f.name) for o in given), ()) for f in fields(Orders)))

    def stepped(self) -> None:
        self._carried = ()
        if (standing := self.standing) != self._saved:
            self._saved = standing
            self._saver.save_soon()
        for judged in self._taken:
            judged.set()

    async def close(self) -> None:
        self._closed = True
        for _, judged in self._waiting:
            judged.set()
        await self._saver.save()

    async def hold(self, author: Author) -> list[str]:
        self._note(author.event("hold", self._loop.layout.site.name, "held"))
        if self._hold is None:
            self._hold, self._left = Hold(self._clock(), author.who, author.why), None
        self._retired = True
        self._released.clear()
        self._release_wanted.set()
        unsaved = await self._save()
        try:
            await asyncio.wait_for(self._released.wait(), _PATIENCE_S)
        except TimeoutError:
            return [*unsaved, "it is still handing back: see `coldaisle status`"]
        return [*unsaved, *(f"not handed back: {problem}" for problem in self._left or ())]

    async def resume(self, author: Author) -> list[str]:
        if self._hold is None:
            return []
        if self._left is None:
            raise RunError("it is still handing back: resume once that has ended")
        self._note(author.event("resume", self._loop.layout.site.name, "resumed"))
        self._hold = self._left = None
        return await self._save()

    async def clear(self, trip: str, author: Author) -> list[str]:
        self.standing.check_trip(trip)
        self._note(author.event("clear", trip, "asked to clear"))
        problems = await self._order(Orders(clear_trips=(trip,)))
        if latched := [name for name in self.standing.trips if trip in (name, "*")]:
            problems.append(
                f"still latched, because the cause is still there: {', '.join(latched)}"
            )
        return problems

    async def limit(self, limit: Limit, author: Author) -> list[str]:
        if lifted := limit.watts == math.inf:
            self.standing.check_limit(limit.key)
        answer = self._loop.interlock.explain(limit)
        if answer.kind == "limit_refused":
            raise InputError(f"{limit.key}: {answer.message}")
        what = "lifted" if lifted else f"limited to {limit.watts / 1e3:g} kW"
        self._note(author.event("lift" if lifted else "limit", limit.key, what))
        problems = await self._order(Orders(limits=(limit,)))
        if not lifted and (self._hold or not self._active):
            cause = "the gateway is held" if self._hold else _IN_SHADOW
            problems.append(f"{cause}: it notes the limit, but writes nothing to keep to it")
        if answer.level == "error":
            problems.append(f"{limit.key} is {answer.message}: the limit is set, but cannot be met")
        return problems

    async def announce(self, job: Job, author: Author) -> list[str]:
        self._loop.controller.jobs.check(job, self._clock())
        self._note(author.event("announce", f"jobs.{job.name}", "announced"))
        problems = await self._order(Orders(announce=(job,)))
        if job not in self.standing.jobs:
            problems.append("the step did not take the job: see the events")
        return problems

    async def withdraw(self, name: str, author: Author) -> list[str]:
        self.standing.check_job(name)
        self._note(author.event("withdraw", f"jobs.{name}", "withdrawn"))
        # A step withdraws before it announces, so one that is only now being carried would return.
        self._carried = tuple(job for job in self._carried if job.name != name)
        return await self._order(Orders(withdraw=(name,)))

    async def _order(self, orders: Orders) -> list[str]:
        judged = asyncio.Event()
        self._waiting.append((orders, judged))
        await judged.wait()
        if self._closed:
            raise RunError("the gateway is stopping, so the order may not have been carried out")
        return await self._save()

    async def _save(self) -> list[str]:
        cause = await self._saver.save()
        return [f"a restart may undo this, since it cannot be saved: {cause}"] if cause else []

    def _report(self, left: list[str]) -> None:
        name = self._loop.layout.site.name
        if self._hold and left != self._left:
            for problem in left:
                self._note(Event("error", "not_handed_back", name, problem))
            if not left:
                self._note(Event("warning", "held", name, "all is handed back until `resume`"))
            self._left = left
        self._released.set()

"""The fixed-period control loop, and the change from one site to the next while it runs."""

import asyncio
import math
import time
from pathlib import Path

from coldaisle.calibration.memory import SAVE_PERIOD_S, Memory
from coldaisle.calibration.model import Model
from coldaisle.calibration.use import overlay
from coldaisle.config.compute import ServerGroup
from coldaisle.config.errors import InputError
from coldaisle.config.layout import Layout
from coldaisle.config.load import load_site
from coldaisle.config.site import Site
from coldaisle.daemon.equipment import Equipment, count_unread, release_all
from coldaisle.daemon.narrator import Narrator, log_event
from coldaisle.daemon.outcomes import Outcomes
from coldaisle.daemon.planning import Planning
from coldaisle.daemon.pods import PodWatch
from coldaisle.daemon.state import Saver, State
from coldaisle.daemon.status import Status
from coldaisle.daemon.succession import inherit, with_adopted
from coldaisle.drivers.base import Clock
from coldaisle.journal.writer import Journal
from coldaisle.levers import missing_levers
from coldaisle.loop import Loop
from coldaisle.models.commands import Event, Limit, Orders
from coldaisle.notify import notify

_FIRST_READINGS_S = 10.0
_ADOPT_PERIOD_S = 60.0
_WATCHDOG_PERIOD_S = 1.0
_DATE_JUMP_S = 60.0


class Gateway:
    def __init__(
        self,
        path: Path,
        site: Site,
        state: State,
        clock: Clock,
        active: bool,
        model: Model | None = None,
        step_test: bool = False,
    ) -> None:
        site, self._model = overlay(site, model), model
        self._path, self._state, self._clock, self._active = path, state, clock, active
        self._listed = site
        """As in the file, without adopted servers."""
        self._adopted: tuple[ServerGroup, ...] = ()
        self._adopt_s = -math.inf
        self._refused: tuple[ServerGroup, ...] = ()
        self._pods = PodWatch(site)
        self._loop = Loop(Layout(site))
        self._memory = Memory(state.folder, model)
        self._memory.start(self._loop)
        if step_test:
            self._loop.step_test.start()
        self._loop.interlock.restore_trips(state.trips)
        self._loop.interlock.restore_limits(state.limits)
        self._equipment = Equipment(self._loop.layout, clock, active)
        self._planning = Planning(site)
        self._narrator = Narrator(self._loop.layout, active)
        self._journal = Journal(site)
        self._orders: list[tuple[str | Limit, asyncio.Event]] = []
        self._outcomes = Outcomes(clock)
        self._saver = Saver(
            state, lambda: (self.trips, self.limits, self._site if active else None)
        )
        self._steps = 0
        self._date_ahead_s = 0.0
        self._reload_wanted = False
        self._stepped = asyncio.Event()
        self._status: Status

    @property
    def trips(self) -> tuple[str, ...]:
        return self._loop.interlock.trips

    @property
    def limits(self) -> tuple[Limit, ...]:
        return self._loop.interlock.limits

    def explain(self, limit: Limit) -> Event:
        return self._loop.interlock.explain(limit)

    async def status(self) -> Status:
        """As of the last step. It waits for the first."""
        await self._stepped.wait()
        return self._status

    def request_reload(self) -> None:
        self._reload_wanted = True

    async def clear(self, name: str) -> None:
        await self._order(name)

    async def limit(self, limit: Limit) -> str:
        await self._order(limit)
        if (cause := await self._saver.save()) is not None:
            return f"a restart may undo this, since state_dir cannot be written: {cause}"
        if self._active or limit.watts == math.inf:
            return ""
        return "the gateway runs in shadow: it notes the limit, but writes nothing to keep to it"

    async def _order(self, order: str | Limit) -> None:
        judged = asyncio.Event()
        self._orders.append((order, judged))
        await judged.wait()

    async def run(self) -> None:
        """Until cancelled, or until anything fails. Either way, `close` must follow."""
        self._outcomes.start()
        mode = "active" if self._active else "in shadow: nothing will be written"
        self._note(Event("info", "started", self._site.name, mode))
        for sentence in missing_levers(self._loop.layout):
            self._note(Event("info", "missing_lever", self._site.name, sentence))
        if self._state.held and not self._active:
            message = "an earlier run still holds these: stop, and run `coldaisle release`"
            self._note(Event("warning", "left_held", ", ".join(self._state.held[:10]), message))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._saver.run())
            tasks.create_task(self._keep_learning())
            unread = 0
            planning = tasks.create_task(self._planning.run())
            while True:
                await self._connect(unread)
                notify(f"READY=1\nSTATUS={mode}")
                loop, equipment = await self._control()
                unread = count_unread(self._equipment.read())
                # The planner knows nothing of instances, and is slow to start.
                if loop.layout.site != self._site.model_copy(
                    update={"instances": loop.layout.site.instances}
                ):
                    planning.cancel()
                    self._planning = Planning(loop.layout.site)
                    planning = tasks.create_task(self._planning.run())
                await self._equipment.close()
                self._install(loop, equipment)

    async def close(self) -> list[str]:
        """Hands everything back. Returns what could not be."""
        left = None
        if self._equipment.is_running:
            left = await self._equipment.release()
        await self._equipment.close()
        if left is None:
            left = await release_all(self._site, self._state.record) if self._active else []
        for problem in left:
            self._note(Event("error", "not_handed_back", self._site.name, problem))
        outcome = "something is still held" if left or self._state.held else "nothing is held"
        self._note(Event("info", "stopped", self._site.name, outcome))
        await self._saver.save()
        self._outcomes.stop()
        self._journal_outcomes()
        await asyncio.to_thread(self._journal.close)
        await self._save_learned()
        return left

    @property
    def _site(self) -> Site:
        return self._loop.layout.site

    async def _connect(self, unread: int) -> None:
        """Waits for first readings: a step without them would put a healthy hall in fail-safe."""
        for event in map(self.explain, self._state.limits):
            if event.kind == "limit_refused":
                self._note(Event("warning", "limit_dropped", event.subject, event.message))
        await self._saver.save()
        self._equipment.start(self._state.record)
        await self._await_readings(unread)

    async def _await_readings(self, unread: int, since_s: float = -math.inf) -> None:
        """`unread` things are known not to answer, and the wait is well inside a running lease."""
        wait_s = _FIRST_READINGS_S
        if self._active and self._steps:
            wait_s = min(wait_s, self._site.control.lease_s / 2)
        until_s = self._clock() + wait_s
        while count_unread(self._equipment.read(), since_s) > unread and self._clock() < until_s:
            await self._rest(self._clock() + 0.05)

    async def _control(self) -> tuple[Loop, Equipment]:
        """Steps until there is another site to change to."""
        control = self._site.control
        # Longer than this, and what was read or decided before is no ground for a write.
        stall_s = max(control.lease_s / 2, 2.0)
        due_s = self._clock()
        while True:
            if (late_s := self._clock() - due_s) > stall_s:
                message = f"the gateway stood still for {late_s:.0f} s; reading again before acting"
                self._note(Event("warning", "stalled", self._site.name, message))
                await self._await_readings(count_unread(self._equipment.read()), self._clock())
                due_s = self._clock()
            else:
                self._step(due_s + stall_s)
                if successor := self._reload() or self._adopt() or self._follow_pods():
                    return successor
                self._watch_date()
                if self._clock() - due_s <= stall_s:
                    # A missed step is not made up.
                    due_s = max(due_s + control.period_s, self._clock())
            await self._rest(due_s)

    def _step(self, expires_s: float) -> None:
        self._journal_outcomes()
        snapshot, trips = self._equipment.read(), self.trips
        self._pods.see(self._loop.layout, snapshot, self._equipment.pods())
        orders, self._orders = self._orders, []
        given = Orders(
            tuple(order for order, _ in orders if isinstance(order, str)),
            tuple(order for order, _ in orders if isinstance(order, Limit)),
        )
        decision = self._journal.step(self._loop, snapshot, self._planning.take(), given)
        if in_time := self._clock() <= expires_s:
            self._equipment.submit(decision.approved)
        else:
            self._note(Event("warning", "step_late", self._site.name, "its writes were dropped"))
        if decision.request is not None:
            self._planning.submit(decision.request)
        if self.trips != trips:
            self._saver.save_soon()
        for _, judged in orders:
            judged.set()
        self._steps += 1
        self._status = Status(
            active=self._active,
            layout=self._loop.layout,
            decision=decision,
            steps=self._steps,
            step_s=self._clock() - snapshot.time_s,
            plan=self._planning.latest,
            trips=self.trips,
            journal_fault=self._journal.fault,
        )
        self._stepped.set()
        self._narrator.tell_events(decision.events)
        if in_time:
            self._narrator.tell_moves(decision)

    def _watch_date(self) -> None:
        ahead_s = time.time() - self._clock()
        if abs(jump_s := ahead_s - self._date_ahead_s) > _DATE_JUMP_S:
            message = (
                f"the system's date moved by {jump_s:+.0f} s; control and the journal keep to "
                "the old time until a restart"
            )
            self._note(Event("warning", "clock_jumped", self._site.name, message))
        self._date_ahead_s = ahead_s

    async def _rest(self, until_s: float) -> None:
        """Only the control loop rests here, so the watchdog starves if it hangs anywhere else."""
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(min(until_s - self._clock(), _WATCHDOG_PERIOD_S))
            if self._clock() >= until_s:
                return

    def _reload(self) -> tuple[Loop, Equipment] | None:
        if not self._reload_wanted:
            return None
        self._reload_wanted = False
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            site = overlay(load_site(self._path), self._model)
            if site.state_dir != self._site.state_dir:
                raise InputError("state_dir: a change takes a restart")
            successor = self._prepare(site, self._adopted)
        except InputError as error:
            self._note(Event("error", "reload_rejected", str(self._path), str(error)))
            notify("READY=1")
            return None
        self._note(Event("info", "reloaded", str(self._path), "the new site file is in force"))
        return successor

    def _adopt(self) -> tuple[Loop, Equipment] | None:
        if self._clock() < self._adopt_s:
            return None
        newcomers = self._equipment.prometheus.newcomers()
        if not newcomers or newcomers == self._refused:
            return None
        self._adopt_s = self._clock() + _ADOPT_PERIOD_S
        names = ",".join(group.names for group in newcomers)
        try:
            successor = self._prepare(self._listed, self._adopted + newcomers)
        except InputError as error:
            self._refused = newcomers
            self._note(Event("error", "adoption_refused", names, str(error)))
            return None
        self._note(Event("info", "adopted", names, "seen in Prometheus, and matched by `adopt`"))
        return successor

    def _follow_pods(self) -> tuple[Loop, Equipment] | None:
        if (change := self._pods.take_change(self._clock())) is None:
            return None
        try:
            successor = self._prepare(self._listed, self._adopted)
        except InputError as error:
            self._note(Event("error", "pods_refused", self._site.name, str(error)))
            return None
        self._note(Event("info", "pods_changed", self._site.name, change))
        return successor

    def _prepare(self, listed: Site, adopted: tuple[ServerGroup, ...]) -> tuple[Loop, Equipment]:
        """Raises InputError while the running site is still untouched."""
        site = with_adopted(listed, adopted)
        layout = Layout(self._pods.with_pods(site))
        successor = Loop(layout), Equipment(layout, self._clock, self._active)
        self._pods.begin(site, layout.site)
        self._listed, self._adopted, self._refused = listed, site.servers[len(listed.servers) :], ()
        return successor

    def _install(self, loop: Loop, equipment: Equipment) -> None:
        for event in self._loop.step_test.abort("the site has changed"):
            self._note(event)
        self._memory.carry(self._loop, loop)
        inherit(loop, self._loop)
        equipment.take_over(self._equipment)
        self._loop, self._equipment = loop, equipment
        self._narrator = Narrator(loop.layout, self._active)
        self._journal.begin(self._site)

    async def _keep_learning(self) -> None:
        while True:
            await asyncio.sleep(SAVE_PERIOD_S)
            await self._save_learned()

    async def _save_learned(self) -> None:
        if self._steps:
            await asyncio.to_thread(self._memory.save, self._memory.collect(self._loop))

    def _journal_outcomes(self) -> None:
        for time_s, event in self._outcomes.take():
            self._journal.note(time_s, event)

    def _note(self, event: Event) -> None:
        log_event(event)
        self._journal_outcomes()
        self._journal.note(self._clock(), event)

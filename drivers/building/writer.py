"""Carries out approvals on the building's points, each point at its own pace."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from coldaisle.drivers.building.heartbeat import Beat
from coldaisle.drivers.building.ownership import PointOwnership
from coldaisle.drivers.building.record import Holding, PointRecord
from coldaisle.drivers.building.release import hand_back, release_all
from coldaisle.drivers.building.setting import Approval, raw_needs
from coldaisle.drivers.building.source import FieldSource
from coldaisle.drivers.building.wire import RefusedError, WireError
from coldaisle.models.snapshot import ActuatorReadings
from coldaisle.safety.approved import Approved
from coldaisle.safety.leaving import SettingNeeds
from coldaisle.safety.record import Record

_FRESH_PERIODS = 3
_FRESH_AT_LEAST_S = 10.0
_GAP_S = 0.005
"""Between the writes of one step. Hundreds at once would time each other out."""


class _Job(Protocol):
    place: str

    def has_work(self) -> bool: ...

    async def work(self) -> None: ...


class _Leftover:
    """A point on record that the site file no longer names."""

    def __init__(self, source: FieldSource, record: PointRecord, holding: Holding) -> None:
        self.place = holding.place
        self._source = source
        self._record = record
        self._holding = holding
        self._due_s = -math.inf

    def has_work(self) -> bool:
        return self._record.holding(self.place) is not None and self._source.clock() >= self._due_s

    async def work(self) -> None:
        source, cause = self._source, ""
        try:
            await hand_back(source.buses, self._record, self._holding, source.clock)
            await self._record.save()
        except WireError as error:
            cause = str(error)
            self._due_s = source.clock() + (3600 if isinstance(error, RefusedError) else 30)
        source.report("hand_back_failed", self.place, cause)


class FieldWriter:
    def __init__(self, source: FieldSource, stored: Record) -> None:
        site = source.layout.site
        self._source = source
        self._record = record = PointRecord(stored, source.clock())
        self._fresh_s = max(_FRESH_PERIODS * site.control.period_s, _FRESH_AT_LEAST_S)
        self._latest = (-math.inf, -1)
        self._stopped = False
        self._tasks: dict[_Job, asyncio.Task[None]] = {}

        for holding in record.holdings:
            if holding.device_id is not None:
                # Or a stranger's empty slot would be taken for ours, and the entry dropped.
                source.buses.reader(holding.device).device_id = holding.device_id
        self._controls = [PointOwnership(source, record, channel) for channel in source.actuators]
        of_unit = defaultdict[int, list[PointOwnership]](list)
        for control in self._controls:
            of_unit[source.layout.actuators[control.channel.index].unit].append(control)
        self._beats = {
            u: Beat(
                source,
                record,
                key,
                source.layout.zones_of(u),
                beat,
                partial(_holds_any, of_unit[u]),
            )
            for u, (key, unit) in enumerate(source.layout.equipment.items())
            if (beat := unit.heartbeat)
        }
        record.keep_feedings({beat.place for beat in self._beats.values()})
        self._jobs: list[_Job] = [*self._beats.values(), *self._controls]
        named = {job.place for job in self._jobs}
        self._jobs += [
            _Leftover(source, record, h) for h in record.holdings if h.place not in named
        ]

        source.overlay, source.others.on_clear = self, self._start_zone
        for control in self._controls:
            control.channel.on_poll = partial(self._start, control)

    def submit(self, approved: Approved) -> None:
        if not isinstance(approved, Approved):
            raise TypeError("only the interlock can approve a write")
        if (approved.time_s, approved.sequence) <= self._latest:
            return
        self._latest = approved.time_s, approved.sequence
        # Half a lease is also how long the gateway may stand still before it drops its decisions.
        expires_s = approved.time_s + min(self._fresh_s, approved.lease_s / 2)
        tripped = set(np.flatnonzero(approved.tripped).tolist())
        for control in self._controls:
            i = control.channel.index
            setting, release = float(approved.setting[i]), bool(approved.release[i])
            self._note_needs(control, approved.setting_needs)
            control.accept(Approval(setting, release, expires_s, i in tripped))
        for unit, beat in self._beats.items():
            beat.feed_until_s, beat.withdrawn = expires_s, not approved.heartbeat[unit]
        self._start_due(self._jobs)

    async def pause(self) -> None:
        """Stop for good, and leave what is held on record for the next writer to adopt."""
        was_running, self._stopped = not self._stopped, True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for beat in self._beats.values() if was_running else ():
            beat.stop()
        self._source.report("record_fault", "state_dir", await self._record.save())

    async def release(self, everything: bool = False) -> list[str]:
        with self._source.buses as buses:
            await self.pause()
            return await release_all(buses, self._record, self._source.clock, everything)

    def fill(self, actuators: ActuatorReadings, now_s: float) -> None:
        for control in self._controls:
            i = control.channel.index
            actuators.holder[i] = control.holder(now_s)
            actuators.writes_last_day[i] = len(self._record.writes(control.place, now_s))
            actuators.since_write_s[i] = self._record.since_write_s(control.place, now_s)

    def _note_needs(self, control: PointOwnership, needs: SettingNeeds) -> None:
        """They are on record for a hand-back after a crash. A first write takes them there."""
        channel, record = control.channel, self._record
        if math.isnan(needs.least[channel.index]):
            return
        raw = raw_needs(needs, channel.index, self._source.layout, channel.point)
        if raw != record.needs(control.place):
            record.set_needs(control.place, raw)
            if record.holding(control.place):
                record.save_soon()

    def _start_zone(self, zone: int) -> None:
        jobs: list[Beat | PointOwnership] = [*self._beats.values(), *self._controls]
        self._start_due([job for job in jobs if zone in job.zones])

    def _start_due(self, jobs: Sequence[_Job]) -> None:
        due = [job for job in jobs if job not in self._tasks and job.has_work()]
        within_s = min(len(due) * _GAP_S, self._source.layout.site.control.period_s / 2)
        for count, job in enumerate(due):
            self._start(job, within_s * count / len(due))

    def _start(self, job: _Job, delay_s: float = 0.0) -> None:
        if not self._stopped and job not in self._tasks and job.has_work():
            self._tasks[job] = asyncio.create_task(self._work(job, delay_s))

    async def _work(self, job: _Job, delay_s: float) -> None:
        cause = ""
        try:
            await asyncio.sleep(delay_s)
            if job.has_work():
                with self._source.buses:
                    await job.work()
        except Exception as error:  # The next approval or poll tries again.
            cause = f"unexpected {error!r}"
        finally:
            del self._tasks[job]
        self._source.report("writer_fault", job.place, cause)


def _holds_any(controls: Sequence[PointOwnership]) -> bool:
    return any(control.is_held() for control in controls)

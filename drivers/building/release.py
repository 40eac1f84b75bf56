"""Hand-back: the value found comes back into force, unless one must be kept."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import structlog

from coldaisle.config.bacnet import BacnetClient, BacnetDevice
from coldaisle.config.points import FieldDevice
from coldaisle.config.site import Site
from coldaisle.config.wiring import actuators_of, equipment_of
from coldaisle.drivers.base import Clock
from coldaisle.drivers.building.attempts import retry_after_s
from coldaisle.drivers.building.buses import Buses, field_device
from coldaisle.drivers.building.changes import has_come_back, is_kept
from coldaisle.drivers.building.record import Holding, PointRecord
from coldaisle.drivers.building.setting import opened
from coldaisle.drivers.building.source import Channel, FieldSource
from coldaisle.drivers.building.wire import Reading, RefusedError, WireError
from coldaisle.drivers.building.write import FLOAT32, WrittenPoint
from coldaisle.safety.handback import Claim, Need, approve_hand_back, need_to_keep
from coldaisle.safety.record import Record

_CAME_BACK = "the device showed the value found, and then ours again"
LONGEST_ECHO_S = 90.0
"""Some gateways show a write for a minute before they show what the unit made of it."""

_log = structlog.get_logger()
_DEADLINE_S = 45.0
_REFUSALS = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 3.0
_SECOND_LOOK_S = 1.0


async def hand_back(
    buses: Buses, record: PointRecord, holding: Holding, clock: Clock, keeping: bool = False
) -> None:
    """Raises WireError unless the value in force reads back as no longer ours. The caller saves.

    With `keeping`, a value that a trip or the dew point needs is left instead, and stays on record.
    """
    place, claim = WrittenPoint(buses, record, holding, clock), holding.claim
    reading = before = await place.read()
    needs = record.needs(holding.place) if keeping and not reading.overridden else ()
    if need := need_to_keep(claim, needs, reading.raw, reading.beneath):
        return await _keep(place, record, holding, reading, need)
    approved = approve_hand_back(claim, reading.slot if claim.found is None else reading.raw)
    if approved and approved.cell is None:
        reading = await _relinquish(place, record, holding)
    elif approved and approved.cell is not None:
        reading = await _restore(place, approved.cell)

    if kept := is_kept(claim, reading):
        if claim.found_in_force is None:
            record.drop(holding.place)  # Nothing more can be done, so it is reported only once.
            raise RefusedError(_unproven(holding, reading))
        reading = await _restore(place, claim.found_in_force)

    if approved or kept:
        _log.info("handed_back", key=holding.key)
    elif claim.found is not None and reading.raw != claim.found:
        value = holding.point.from_raw(reading.raw)
        _log.warning("left_to_other_writer", key=holding.key, value=value)
    return _close(record, holding, before, reading, clock())


async def _keep(
    place: WrittenPoint, record: PointRecord, holding: Holding, reading: Reading, need: Need
) -> None:
    claim = holding.claim
    if not math.isclose(reading.raw, need.raw, rel_tol=FLOAT32) or claim.open_write:
        claim = opened(claim, reading.raw, need.raw, holding.point)
        record.hold(holding.model_copy(update={"claim": claim, "kept": ""}))
        await record.save()
        reading = await place.put(need.raw)
    record.hold(holding.model_copy(update={"claim": claim.showing(reading.raw), "kept": need.text}))
    if need.text != holding.kept:
        _log.warning("kept", key=holding.key, message=need.text)


async def _relinquish(place: WrittenPoint, record: PointRecord, holding: Holding) -> Reading:
    claim = holding.claim
    try:
        reading = await place.relinquish()
    except RefusedError:
        # The slot stays on record, but it need not hold our value meanwhile.
        if claim.found_in_force is not None and is_kept(claim, await place.read()):
            await place.put(claim.found_in_force)
            record.hold(holding.model_copy(update={"claim": claim.showing(claim.found_in_force)}))
        raise
    # The value in force may trail the priority array.
    return await place.wait(reading, lambda r: r.raw == r.beneath or not is_kept(claim, r))


async def _restore(place: WrittenPoint, raw: float) -> Reading:
    """If a priority array works after all, this ends at what lies beneath us, whoever set it."""
    if (reading := await place.put(raw)).slot is None:
        return reading
    return await place.wait(await place.relinquish(), lambda r: r.beneath in (None, r.raw))


def _close(
    record: PointRecord, holding: Holding, before: Reading, after: Reading, now_s: float
) -> None:
    """Takes it off the record, but keeps our last value in mind for a while."""
    claim = holding.claim
    record.drop(holding.place)
    last = before.raw if claim.is_ours(before.raw) and before.raw != after.raw else claim.ours
    if last not in (None, after.raw, claim.to_restore) and claim.to_restore is not None:
        claim, restored = replace(claim.showing(last), echo=None), before.raw != after.raw
        record.remember(holding.model_copy(update={"claim": claim, "restored": restored}), now_s)


def echoing(record: PointRecord, holding: Holding, now_s: float) -> Holding:
    """The device has just taken back our last write."""
    echo_s = min(record.since_write_s(holding.place, now_s), LONGEST_ECHO_S)
    return holding.model_copy(update={"echo_s": max(holding.echo_s, echo_s)})


async def forget_if_replaced(
    buses: Buses, record: PointRecord, holding: Holding, device: FieldDevice
) -> bool:
    """The site file names another device at this address, and that one answers."""
    declared = device.identity
    if declared is None or holding.device_id in (None, declared):
        return False
    if (await buses.read_written(device, holding.point)).device_id != declared:
        return False
    cause = f"device {declared} has replaced device {holding.device_id}, where {_by_hand(holding)}"
    _log.warning("hand_back_failed", key=holding.key, cause=cause)
    record.drop(holding.place)
    return True


class HandingBack:
    """One actuator's, in a running gateway, which can try again and see that it stays. The caller
    saves."""

    def __init__(self, source: FieldSource, record: PointRecord, channel: Channel) -> None:
        self.due_s = -math.inf
        self._source, self._record, self._channel = source, record, channel
        self._place = channel.place
        self._refusals = self._comebacks = 0

    @property
    def is_current(self) -> bool:
        """Whether the last reading is newer than the last hand-back, by any writer."""
        return self._channel.asked_s > self._record.free_since_s(self._place)

    def has_kept(self, holding: Holding) -> bool:
        """Whether the hand-back has gone as far as the present needs allow."""
        reading = self._channel.reading
        is_needed = any(need.text == holding.kept for need in self._record.needs(self._place))
        return is_needed and (bool(reading.fault) or reading.raw == holding.claim.ours)

    async def attempt(self, holding: Holding, keeping: bool) -> None:
        source, channel, cause = self._source, self._channel, ""
        try:
            if not await forget_if_replaced(source.buses, self._record, holding, channel.device):
                await hand_back(source.buses, self._record, holding, source.clock, keeping)
            self._refusals = 0
        except WireError as error:
            self._refusals += isinstance(error, RefusedError)
            self.due_s, cause = source.clock() + retry_after_s(self._refusals), str(error)
        source.report("hand_back_failed", channel.key, cause)

    def undone(self) -> Holding | None:
        """What we handed back a while ago, if the device has gone back to our value."""
        holding = self._record.remembered(self._place, self._source.clock())
        if holding and self.is_current and has_come_back(holding.claim, self._channel.reading):
            return holding
        return None

    def take_back(self, holding: Holding) -> None:
        now_s = self._source.clock()
        self._record.hold(echoing(self._record, holding, now_s) if holding.restored else holding)
        self._source.report("hand_back_failed", self._channel.key, _CAME_BACK)
        self.due_s = now_s + (retry_after_s(self._comebacks - 1) if self._comebacks else 0)
        self._comebacks += 1


async def release_field(site: Site | None, stored: Record, everything: bool = False) -> list[str]:
    """Hand back every building point on record. Returns what could not be, which stays on it.

    The record is enough. With `everything`, the site's BACnet slots are emptied even if it has
    lost them.
    """
    record = PointRecord(stored, time.time())
    for slot in _slots_of(site) if site and everything else ():
        record.hold(record.holding(slot.place) or slot)
    holdings = [*record.all_remembered(time.time()), *record.holdings]
    clients = [h.client for h in holdings if isinstance(h.device, BacnetDevice)]
    if site and any(isinstance(device, BacnetDevice) for device in site.devices.values()):
        clients.append(site.bacnet)
    with Buses(clients[-1] if clients else BacnetClient()) as buses:
        return await release_all(buses, record, time.time, everything)


def _slots_of(site: Site) -> Iterator[Holding]:
    points = {actuator.key: actuator.point for actuator in actuators_of(site) if actuator.enabled}
    beats = ((key, unit.heartbeat) for key, unit in equipment_of(site).items())
    points |= {f"{key}.heartbeat.point": beat.point for key, beat in beats if beat}
    for key, point in points.items():
        if (device := field_device(site, point)).our_priority is not None:
            yield Holding(
                key=key, device=device, point=point, client=site.bacnet, claim=Claim(None)
            )


async def release_all(
    buses: Buses, record: PointRecord, clock: Clock, everything: bool
) -> list[str]:
    holdings = {h.place: h for h in (*record.all_remembered(clock()), *record.holdings)}
    causes = {holding.place: "no time was left to reach it" for holding in record.holdings}

    async def release(place: str) -> None:
        refusals, pause_s = 0, _FIRST_PAUSE_S
        while True:
            try:
                if holding := record.holding(place):
                    await hand_back(buses, record, holding, clock, keeping=not everything)
                    del causes[place]
                return await _see_it_stay(buses, record, place, clock, causes)
            except WireError as error:
                causes[place] = str(error)
                refusals += isinstance(error, RefusedError)
            if refusals == _REFUSALS or not (record.holding(place) and record.record.may_write()):
                return None
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DEADLINE_S):
            await asyncio.gather(*map(release, holdings))
    for place in causes:
        if unconfirmed := record.remembered(place, clock()):
            record.hold(unconfirmed)
    if cause := await record.save():
        _log.warning("record_fault", key="state_dir", cause=cause)
    return [
        *(f"{holdings[p].key} ({p}): {why}; {_by_hand(holdings[p])}" for p, why in causes.items()),
        *(f"{place}: its entry is damaged or from a newer version" for place in record.unreadable),
    ]


async def _see_it_stay(
    buses: Buses, record: PointRecord, place: str, clock: Clock, causes: dict[str, str]
) -> None:
    """Nobody may be left to watch the point, so look again: longer, if the device has echoed."""
    if (holding := record.remembered(place, clock())) is None:
        return
    watch_s = min(2 * holding.echo_s, LONGEST_ECHO_S) + min(holding.device.settle_s, _SECOND_LOOK_S)
    until_s = time.monotonic() + watch_s - record.since_write_s(place, clock())
    if holding.echo_s:
        causes[place] = "it shows the value found, but has taken writes back: try again in a minute"
    while True:
        await asyncio.sleep(min(max(until_s - time.monotonic(), 0.0), _SECOND_LOOK_S))
        try:
            reading = await WrittenPoint(buses, record, holding, clock).read()
        except WireError:
            if holding.echo_s:
                record.hold(holding)
                raise
            return
        if has_come_back(holding.claim, reading):
            record.hold(echoing(record, holding, clock()) if holding.restored else holding)
            raise RefusedError(_CAME_BACK)
        if time.monotonic() >= until_s:
            causes.pop(place, None)
            return


def _unproven(holding: Holding, reading: Reading) -> str:
    return (
        f"our priority is empty, but our last value, {holding.point.from_raw(reading.raw):g}, is "
        "still in force, and the version that wrote this record did not keep the one found: check "
        "it by hand, since it will not be reported again"
    )


def _by_hand(holding: Holding) -> str:
    claim, steps = holding.claim, []
    if claim.found is None:
        steps.append(f"priority {holding.device.our_priority} should be empty")
    if (found := claim.to_restore) is not None:
        steps.append(f"it was found at {holding.point.from_raw(found):g} (raw {found:g})")
    return ", and ".join(steps)

"""Feeds one unit's watchdog, unless another gateway does. Each beat needs a fresh approval."""

import math
from collections.abc import Callable

from coldaisle.config.facility import Heartbeat
from coldaisle.drivers.building.buses import field_device
from coldaisle.drivers.building.other_gateways import HIGHEST_COUNT, BeatKind, Pulse
from coldaisle.drivers.building.record import Feeding, Holding, PointRecord
from coldaisle.drivers.building.release import forget_if_replaced, hand_back
from coldaisle.drivers.building.source import FieldSource
from coldaisle.drivers.building.wire import NoAnswerError, Reading, WireError
from coldaisle.drivers.building.write import write_cell
from coldaisle.safety.handback import Claim

_WATCHED_PERIODS = 2
_BEATS_AHEAD = 10
"""So many counts go on record at a time, by which a successor knows the last beat for ours."""
_RESTART_S = 180.0
"""A toggle or countdown shows no author, so it is taken for ours only this long after we fed it."""


class Beat:
    def __init__(
        self,
        source: FieldSource,
        record: PointRecord,
        owner: str,
        zones: tuple[int, ...],
        heartbeat: Heartbeat,
        holds_unit: Callable[[], bool],
    ) -> None:
        site, point = source.layout.site, heartbeat.point
        self.device = field_device(site, point)
        self.place = self.device.place_of(point)
        self.zones = zones
        self.feed_until_s = -math.inf
        """When the approval to feed it expires."""
        self.withdrawn = False
        self._source = source
        self._record = record
        self._key = f"{owner}.heartbeat.point"
        self._heartbeat = heartbeat
        self._point = point
        self._holds_unit = holds_unit
        self._due_s = self._look_s = -math.inf
        self._count = 0.0
        self._beats_on_record = 0
        self._kind = _kind_of(heartbeat)
        self._period_s = max(heartbeat.period_s, site.control.period_s)
        self._pulse = Pulse(self._kind, _WATCHED_PERIODS * self._period_s)
        self._has_looked = False
        source.others.watch(self.zones, self._key, True)

    def has_work(self) -> bool:
        now_s = self._source.clock()
        if self._must_hand_back():
            return now_s >= self._due_s
        return now_s <= self.feed_until_s and now_s >= (
            self._due_s if self._may_feed() else self._look_s
        )

    async def work(self) -> None:
        source = self._source
        # Approvals come once a step: aim at the last one before the period ends.
        step_s = source.layout.site.control.period_s
        due_s = source.clock() + self._heartbeat.period_s - step_s
        self._look_s = source.clock() + step_s / 2
        try:
            if self._must_hand_back() and (holding := self._record.holding(self.place)):
                if not await forget_if_replaced(source.buses, self._record, holding, self.device):
                    await hand_back(source.buses, self._record, holding, source.clock)
                await self._record.save()
            # Reading first also keeps the write from queuing behind a dead line until it is stale.
            reading = await self._look()
            if self._may_feed() and source.clock() >= self._due_s:
                await self._feed(reading)
                self._due_s = due_s
        except WireError as error:
            source.report("heartbeat_failed", self._key, str(error))
            if not isinstance(error, NoAnswerError):
                self._due_s = self._look_s = due_s
        else:
            source.report("heartbeat_failed", self._key, "")
        finally:
            self._tell_zone()

    def stop(self) -> None:
        """Notes exactly where the count stands, for the next writer."""
        pulse, now_s = self._pulse, self._source.clock()
        if pulse.is_free(now_s) and pulse.last is not None:
            counts = (pulse.last, *list(pulse.own)[-2:])
            self._record.set_feeding(self.place, Feeding(counts=counts, time_s=now_s))

    def _must_hand_back(self) -> bool:
        holding = self._record.holding(self.place)
        return holding is not None and (self.withdrawn or holding.device != self.device)

    def _may_feed(self) -> bool:
        others, zones = self._source.others, self.zones
        if self.withdrawn or not self._pulse.is_free(self._source.clock()):
            return False
        # Another gateway in the zone may be withholding this one, so that the watchdog fires.
        return self._holds_unit() or not (others.cause(zones) or others.is_watching(zones))

    async def _look(self) -> Reading:
        reading = await self._source.buses.read_written(self.device, self._point)
        if not reading.answered:
            raise NoAnswerError(reading.fault)
        if reading.fault and self.device.our_priority is not None and math.isnan(reading.raw):
            raise WireError(reading.fault)  # It may have a slot, which must go on record first.
        # A register that can only be written shows nothing of anybody.
        shown = reading.raw if reading.slot is None else reading.slot
        value, now_s = shown if math.isfinite(shown) else 0.0, self._source.clock()
        if self._pulse.last is None:
            is_ours = self._is_ours(reading, value)
            self._pulse.begin(value, now_s, is_ours)
            if 1 <= value <= HIGHEST_COUNT:
                # Far from the last feeder's count, or it would take ours for its own on its return.
                self._count = int(value) + (0 if is_ours else HIGHEST_COUNT // 2)
        else:
            self._pulse.see(value, now_s, not self.withdrawn and self._holds_unit())
        self._tell_zone()
        return reading

    def _is_ours(self, reading: Reading, value: float) -> bool:
        """Whether nobody can have fed it since this gateway, or its standby, last did."""
        feeding = self._record.feeding(self.place)
        if self._holds_unit() or not math.isfinite(reading.raw):
            return True
        if reading.commandable:
            on_record = self._record.holding(self.place) is not None
            if reading.slot is None or not on_record or feeding is None:
                return reading.slot is None or on_record
        if feeding is None or self._kind == "count":
            return feeding is not None and value in feeding.counts
        return self._source.clock() < feeding.time_s + _BEATS_AHEAD * self._period_s + _RESTART_S

    def _tell_zone(self) -> None:
        source, pulse, now_s = self._source, self._pulse, self._source.clock()
        if not self._has_looked and pulse.last is None and not self._record.feeding(self.place):
            pulse.start_watch(now_s)  # One lost reply must not pass for an empty heartbeat.
        self._has_looked = True
        cause = f"another gateway is feeding {self._key}" if pulse.has_other_writer(now_s) else ""
        source.report("other_writer", self._key, cause)
        source.others.note(self.zones, self._key, cause)
        source.others.watch(self.zones, self._key, pulse.is_watching(now_s))

    async def _feed(self, reading: Reading) -> None:
        source = self._source
        # A count in a register needs no undoing, but a priority slot stays until it is emptied.
        if reading.commandable:
            await self._record_slot(reading)
        if source.clock() <= self.feed_until_s and not self.withdrawn:
            count = self._next(reading.raw)
            self._pulse.fed(count)
            self._record_counts()
            await write_cell(source.buses, self._record, self.device, self._point, count)

    def _record_counts(self) -> None:
        """A beat never waits for the disk: at worst, a successor watches before it feeds."""
        self._beats_on_record -= 1
        if self._beats_on_record <= 0:
            self._beats_on_record = _BEATS_AHEAD
            span = range(-2, _BEATS_AHEAD + 1) if self._kind == "count" else ()
            counts = tuple((self._count + i - 1) % HIGHEST_COUNT + 1 for i in span)
            self._record.set_feeding(
                self.place, Feeding(counts=counts, time_s=self._source.clock())
            )
            self._record.save_soon()

    async def _record_slot(self, reading: Reading) -> None:
        before = self._record.holding(self.place)
        holding = before or Holding(
            key=self._key,
            device=self.device,
            point=self._point,
            client=self._source.layout.site.bacnet,
            claim=Claim(None, found_in_force=reading.raw),
            device_id=reading.device_id,
        )
        if before and self._record.is_on_disk(holding):
            return
        self._record.hold(holding)
        cause = await self._record.save()
        if not self._record.is_on_disk(holding):
            self._record.drop(self.place)
            raise WireError(cause)

    def _next(self, now: float) -> float:
        if self._heartbeat.value is not None:
            return self._heartbeat.value
        if (off := self._point.off_raw) is not None:
            return off if now == 1 else 1
        self._count = self._count % HIGHEST_COUNT + 1
        return self._count if self._count != now else self._next(now)


def _kind_of(heartbeat: Heartbeat) -> BeatKind:
    if heartbeat.value is not None:
        return "countdown"
    return "count" if heartbeat.point.off_raw is None else "toggle"

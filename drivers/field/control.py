"""One actuator's life under control: record, write, read back, and give way to others."""

import math
import time
from dataclasses import dataclass

import structlog

from coldaisle.config.points import FieldPoint, place_of
from coldaisle.config.wiring import Actuator
from coldaisle.drivers.field.backoff import Backoff, retry_after_s
from coldaisle.drivers.field.ledger import Holding, Ledger
from coldaisle.drivers.field.release import hand_back, write_cell
from coldaisle.drivers.field.source import Channel, FieldSource
from coldaisle.drivers.wire import NoAnswerError, Reading, RefusedError, WireError
from coldaisle.models.snapshot import Holder
from coldaisle.safety.handback import Claim, Write

_log = structlog.get_logger()

_FIRST_HOLD_OFF_S = 600.0
_LONGEST_HOLD_OFF_S = 86_400.0
_DEVICE_ROUNDING = 0.51
"""In °C or %: the coarsest devices keep whole degrees."""


@dataclass(frozen=True)
class Order:
    """One actuator's part of an approval."""

    setting: float = math.nan
    release: bool = False
    expires_s: float = math.inf
    tripped: bool = False


def raw_for(setting: float, actuator: Actuator, point: FieldPoint) -> float:
    """The nearest raw value on the safe side of `setting` that is within the bounds."""
    raw = point.to_raw(setting)
    if not point.is_whole:
        return float(f"{raw:.6g}")
    if abs(raw - round(raw)) < 1e-6:
        return round(raw)

    def rank(whole: int) -> tuple[bool, float]:
        value = point.from_raw(whole)
        return actuator.low <= value <= actuator.high, value * actuator.safe_direction

    return max(math.floor(raw), math.ceil(raw), key=rank)


class Control:
    def __init__(self, source: FieldSource, ledger: Ledger, channel: Channel) -> None:
        self.channel = channel
        self.place = place_of(channel.point, channel.device)
        self.order = Order()
        self._source = source
        self._ledger = ledger
        self._actuator = source.layout.actuators[channel.index]
        self._tolerance = self._actuator.step / 4 / channel.point.per_count
        self._adopting = ledger.holding(self.place) is not None
        self._settle_until_s = -math.inf
        self._error: WireError | None = None
        self._backoff = Backoff(self._actuator.safe_direction)
        self._overwritten = False
        self._overruling = False
        """This trip has had its one turn over another writer."""
        self._hold_off_s = _FIRST_HOLD_OFF_S
        self._resume_s = -math.inf
        self._hand_back_s = -math.inf
        self._hand_back_failures = 0
        self._handed_back_s = -math.inf

    def accept(self, order: Order) -> None:
        self.order = order
        if self._overruling and not order.tripped:
            self._overruling = False
            self._resume_s = min(self._resume_s, self._source.clock() + self._hold_off_s)

    def holder(self, now_s: float) -> Holder:
        holding = self._ledger.holding(self.place)
        if self._other(now_s):
            return Holder.OTHER
        if self.place in self._ledger.unreadable:
            return Holder.UNWRITABLE
        if not self.order.release and (failed := self._backoff.holder(now_s)):
            return failed
        return Holder.OURS if holding and holding.claim.ours is not None else Holder.NOBODY

    def has_work(self) -> bool:
        """Judged by the last poll. `work` decides nothing without a reading of its own."""
        reading, holding = self.channel.reading, self._ledger.holding(self.place)
        self._source.report("other_writer", self.channel.key, self._other(self._source.clock()))
        if holding and self._must_let_go(holding):
            return self._source.clock() >= self._hand_back_s
        if reading.fault:
            return False
        if holding and (self._adopting or self._has_news(holding.claim, reading)):
            return True
        order = self.order
        return self._may_overrule(order, reading) or self._raw_to_write(order, reading) is not None

    async def work(self) -> None:
        order = self.order
        holding = self._ledger.holding(self.place)
        if holding and self._must_let_go(holding):
            return await self._let_go(holding)
        reading = await self._source.refresh(self.channel)
        if reading.fault:
            return None
        await self._judge(reading)
        # A newer approval replaces this one, unless it has nothing to say.
        if self.order.release or not math.isnan(self.order.setting):
            order = self.order
        if self._may_overrule(order, reading):
            self._overrule(reading)
        if (raw := self._raw_to_write(order, reading)) is not None:
            await self._write(order, raw, reading)
        return None

    def _other(self, now_s: float) -> str:
        """Who has the point instead of us, if anyone."""
        reading = self.channel.reading
        if reading.overridden:
            return reading.overridden
        if self._overwritten:
            return "our value was overwritten"
        if now_s < self._resume_s:
            return "it is back at the value found: its watchdog, a restart or another writer"
        current = self.channel.asked_s > self._handed_back_s
        if current and reading.slot is not None and self._ledger.holding(self.place) is None:
            return "a command at our own priority that is not on our record"
        return ""

    def _yields(self, now_s: float) -> bool:
        if self._overruling:
            return self._overwritten or now_s < self._resume_s
        return bool(self._other(now_s))

    def _may_overrule(self, order: Order, reading: Reading) -> bool:
        return (
            order.tripped
            and not self._overruling
            and self._stands(order)
            and bool(self._other(self._source.clock()))
            and self._is_safer(
                raw_for(order.setting, self._actuator, self.channel.point), reading.raw
            )
        )

    def _overrule(self, reading: Reading) -> None:
        """A trip outranks another writer, once. Their value becomes the one to hand back."""
        value = round(self.channel.point.from_raw(reading.raw), 3)
        _log.warning("trip_overrules_other_writer", key=self.channel.key, theirs=value)
        if self._overwritten and (holding := self._ledger.holding(self.place)):
            theirs = Claim(None, reading.slot) if reading.commandable else Claim(reading.raw)
            self._claim(holding, theirs)
        self._overruling, self._overwritten, self._resume_s = True, False, -math.inf

    def _is_safer(self, raw: float, than: float) -> bool:
        point = self.channel.point
        change = (point.from_raw(raw) - point.from_raw(than)) * self._actuator.safe_direction
        return change > 0 and abs(raw - than) > self._tolerance

    def _must_let_go(self, holding: Holding) -> bool:
        reading = self.channel.reading
        return (
            self.order.release
            or not self._actuator.enabled
            # Taken under an older site file, whose idea of the point may differ.
            or (holding.point, holding.device) != (self.channel.point, self.channel.device)
            # Left under an override, our old value would surface when the override ends.
            or (reading.commandable and bool(reading.overridden) and not self._overruling)
        )

    def _has_news(self, claim: Claim, reading: Reading) -> bool:
        if claim.open_write is not None:
            return True
        if self._overwritten:
            return reading.cell == claim.found
        return reading.cell != (claim.found if claim.ours is None else claim.ours)

    async def _let_go(self, holding: Holding) -> None:
        source = self._source
        try:
            await hand_back(source.buses, self._ledger, holding, source.clock)
        except WireError as error:
            self._hand_back_failures += isinstance(error, RefusedError)
            self._hand_back_s = source.clock() + retry_after_s(self._hand_back_failures)
            source.report("hand_back_failed", self.channel.key, str(error))
            return
        source.report("hand_back_failed", self.channel.key, "")
        self._overwritten = self._adopting = False
        self._hand_back_failures = 0
        self._handed_back_s = time.monotonic()
        await self._save()
        await source.refresh(self.channel)

    async def _judge(self, reading: Reading) -> None:
        """Bring the record into line with a fresh reading."""
        holding = self._ledger.holding(self.place)
        adopting, self._adopting = self._adopting, False
        if holding is None or not self._has_news(holding.claim, reading):
            return
        claim, cell = holding.claim, reading.cell
        if claim.open_write is not None and (claim.is_ours(cell) or cell == claim.found):
            self._read_back(holding, claim.open_write, reading, adopting)
        elif cell == claim.found:
            # A unit that restarted, its watchdog, or a BMS that rewrites its own value.
            self._ledger.drop(self.place)
            self._overwritten = False
            if not adopting:
                wait_s = math.inf if self._overruling else self._hold_off_s
                self._resume_s = self._source.clock() + wait_s
                self._hold_off_s = min(2 * self._hold_off_s, _LONGEST_HOLD_OFF_S)
        elif claim.is_ours(cell) and not self._overwritten:
            self._claim(holding, Claim(claim.found, cell))
            self._succeed()
        else:
            self._overwritten = True
            self._claim(holding, Claim(claim.found))
        await self._save()

    def _read_back(self, holding: Holding, write: Write, reading: Reading, adopting: bool) -> None:
        claim, cell, point = holding.claim, reading.cell, self.channel.point
        # Under an override, only our slot can show the write.
        shown = cell if reading.overridden else reading.raw
        if cell is not None and shown is not None and abs(shown - write.raw) <= self._tolerance:
            self._claim(holding, Claim(claim.found, cell, claim.late))
            self._succeed()
            _log.info("written", key=holding.key, value=round(point.from_raw(shown), 3))
        elif self._source.clock() >= self._settle_until_s and not reading.overridden:
            ours = None if cell == claim.found else cell
            self._claim(holding, Claim(claim.found, ours, write.raw))
            if adopting:
                return  # The last run may have ended before it sent the write.
            wanted, got = point.from_raw(write.raw), point.from_raw(reading.raw)
            cause = self._error or ("ignored" if reading.raw == write.before else "clamped")
            self._fail(Holder.REFUSED, wanted, f"wrote {wanted:g} but read {got:g}: {cause}")

    def _stands(self, order: Order) -> bool:
        return (
            not order.release
            and self._actuator.enabled
            and math.isfinite(order.setting)
            and self._source.clock() <= order.expires_s
            and self.place not in self._ledger.unreadable
        )

    def _raw_to_write(self, order: Order, reading: Reading) -> float | None:
        now_s, holding = self._source.clock(), self._ledger.holding(self.place)
        if (
            not self._stands(order)
            or self._yields(now_s)
            or (holding and self._must_let_go(holding))
        ):
            return None
        point = self.channel.point
        raw = raw_for(order.setting, self._actuator, point)
        waiting = holding.claim.open_write if holding else None
        if waiting:
            # Only a move toward safety overtakes a write that has yet to read back.
            return raw if self._is_safer(raw, waiting.raw) else None
        if reading.overridden and not (reading.cell is None or self._is_safer(raw, reading.cell)):
            return None
        if abs(raw - reading.raw) <= self._tolerance:
            return None
        allowed = self._backoff.allows(point.from_raw(raw), point.from_raw(reading.raw), now_s)
        return raw if allowed else None

    async def _write(self, order: Order, raw: float, reading: Reading) -> None:
        source, ledger, channel = self._source, self._ledger, self.channel
        before, writes = ledger.holding(self.place), ledger.writes(self.place, source.clock())
        holding = before or Holding(
            key=channel.key,
            device=channel.device,
            point=channel.point,
            client=source.layout.site.bacnet,
            claim=Claim(None if reading.commandable else reading.raw),
        )
        write = Write(reading.raw, raw, _DEVICE_ROUNDING / channel.point.per_count)
        self._claim(holding, holding.claim.writing(write))
        ledger.set_writes(self.place, (*writes, source.clock()))
        cause = await self._save()

        # The disk can be slow, and the approval may have been withdrawn meanwhile.
        withdrawn = self.order.release or source.clock() > order.expires_s
        if withdrawn or not ledger.is_on_disk(holding):
            ledger.hold(before) if before else ledger.drop(self.place)
            ledger.set_writes(self.place, writes)
            await self._save()
            if not withdrawn:
                self._fail(Holder.UNWRITABLE, channel.point.from_raw(raw), cause)
            return

        self._error = None
        try:
            await write_cell(source.buses, ledger, channel.device, channel.point, raw)
            self._settle_until_s = source.clock() + channel.device.settle_s
        except WireError as error:
            self._error = error
            wait_s = 0.0 if isinstance(error, RefusedError) else channel.device.settle_s
            self._settle_until_s = source.clock() + wait_s
        reading = await source.refresh(channel)
        if not reading.fault:
            await self._judge(reading)

    def _claim(self, holding: Holding, claim: Claim) -> None:
        self._ledger.hold(holding.model_copy(update={"claim": claim}))

    async def _save(self) -> str:
        cause = await self._ledger.save()
        self._source.report("record_fault", "state_dir", cause)
        return cause

    def _succeed(self) -> None:
        self._backoff.succeed()
        self._source.report("write_failed", self.channel.key, "")

    def _fail(self, holder: Holder, setting: float, cause: str) -> None:
        # A write that the device never took up cost it nothing, so is worth trying again soon.
        soon = holder is Holder.UNWRITABLE or isinstance(self._error, NoAnswerError)
        self._backoff.fail(holder, setting, self._source.clock(), soon)
        self._source.report("write_failed", self.channel.key, cause)

"""Hand-back, from the record alone."""

import asyncio
import contextlib
import time
from typing import cast

import structlog

from coldaisle.config.points import (
    BacnetClient,
    BacnetDevice,
    BacnetPoint,
    FieldDevice,
    FieldPoint,
    ModbusDevice,
    ModbusPoint,
    RedfishDevice,
    RedfishPoint,
)
from coldaisle.config.site import Site
from coldaisle.drivers.bacnet.write import write_bacnet
from coldaisle.drivers.base import Clock
from coldaisle.drivers.field.buses import Buses
from coldaisle.drivers.field.ledger import Holding, Ledger
from coldaisle.drivers.modbus.write import write_modbus
from coldaisle.drivers.redfish.write import write_redfish
from coldaisle.drivers.wire import NoAnswerError, Reading, RefusedError, WireError
from coldaisle.safety.handback import Cell, approve_hand_back
from coldaisle.safety.record import Record

_log = structlog.get_logger()
_ATTEMPTS = 3
_DEADLINE_S = 45.0
_READ_BACK_PERIOD_S = 0.25


async def release_field(site: Site | None, record: Record) -> list[str]:
    """Hand back every building point on record. Returns what could not be, which stays on it.

    The site file supplies only the gateway's own BACnet address, and the record has that too.
    """
    ledger = Ledger(record, time.time())
    clients = [h.client for h in ledger.holdings if isinstance(h.device, BacnetDevice)]
    if site and any(isinstance(device, BacnetDevice) for device in site.devices.values()):
        clients.append(site.bacnet)
    with Buses(clients[-1] if clients else BacnetClient()) as buses:
        return await release_all(buses, ledger, time.time)


async def release_all(buses: Buses, ledger: Ledger, clock: Clock) -> list[str]:
    causes = {holding.place: "no time was left to reach it" for holding in ledger.holdings}

    async def release(holding: Holding) -> None:
        for _ in range(_ATTEMPTS):
            try:
                return await hand_back(buses, ledger, holding, clock)
            except WireError as error:
                causes[holding.place] = str(error)
                if isinstance(error, RefusedError):
                    break
                await asyncio.sleep(_READ_BACK_PERIOD_S)
        return None

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DEADLINE_S):
            await asyncio.gather(*map(release, ledger.holdings))
    if cause := await ledger.save():
        _log.warning("record_fault", key="state_dir", cause=cause)
    return [
        *(f"{h.key} ({h.place}): {causes[h.place]}; {_by_hand(h)}" for h in ledger.holdings),
        *(f"{place}: its entry is damaged or from a newer version" for place in ledger.unreadable),
    ]


async def hand_back(buses: Buses, ledger: Ledger, holding: Holding, clock: Clock) -> None:
    """Raises WireError unless the point reads back as no longer ours. The caller saves."""
    claim = holding.claim
    cell = await _cell(buses, holding)
    if approved := approve_hand_back(claim, cell):
        ledger.set_writes(holding.place, (*ledger.writes(holding.place, clock()), clock()))
        settled_s = time.monotonic() + holding.device.settle_s
        failure: WireError = RefusedError("the device acknowledged the write, but ignored it")
        try:
            await write_cell(buses, ledger, holding.device, holding.point, approved.cell)
        except WireError as error:
            failure, settled_s = error, 0.0
        while await _cell(buses, holding) != approved.cell:
            if time.monotonic() >= settled_s:
                raise failure
            await asyncio.sleep(_READ_BACK_PERIOD_S)
        _log.info("handed_back", key=holding.key)
    elif cell is not None and cell != claim.found:
        _log.warning("left_to_other_writer", key=holding.key, value=holding.point.from_raw(cell))
    ledger.drop(holding.place)


async def write_cell(
    buses: Buses, ledger: Ledger, device: FieldDevice, point: FieldPoint, cell: Cell
) -> None:
    fence = ledger.record.may_write
    if isinstance(device, ModbusDevice):
        await write_modbus(
            buses.link(device), device, cast(ModbusPoint, point), cast(float, cell), fence
        )
    elif isinstance(device, RedfishDevice):
        service = buses.redfish(device)
        await write_redfish(service, cast(RedfishPoint, point), cast(float, cell), fence)
    else:
        await write_bacnet(buses.network, device, cast(BacnetPoint, point), cell, fence)


async def _cell(buses: Buses, holding: Holding) -> Cell:
    reading: Reading = await buses.read_written(holding.device, holding.point)
    # A status flag is about the value in force. It must not keep our slot from being emptied.
    if reading.fault and not reading.commandable:
        raise NoAnswerError(reading.fault)
    if reading.commandable != (holding.claim.found is None):
        raise RefusedError("it is no longer the kind of object that we wrote to")
    return reading.cell


def _by_hand(holding: Holding) -> str:
    found = holding.claim.found
    if found is None:
        return f"priority {cast(BacnetDevice, holding.device).priority} should be empty"
    return f"it was found at {holding.point.from_raw(found):g} (raw {found:g})"

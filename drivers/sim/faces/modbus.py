"""The hall's Modbus TCP device. Its coils are the `enable` points, which anyone may switch."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pymodbus.client import ModbusTcpClient
from pymodbus.pdu import ModbusPDU
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from coldaisle.config.modbus import ModbusPoint
from coldaisle.drivers.sim.faces.live import LOOPBACK, LiveHall

_READ_FLAGS, _READ_INPUTS = 2, 4
_COIL_CODES, _WRITE_CODES = (1, 5, 15), (6, 16, 22, 23)


@asynccontextmanager
async def serve_modbus(live: LiveHall) -> AsyncIterator[int]:
    """Yields the port."""
    device = _ModbusFace(live)
    server = ModbusTcpServer(device.describe(), address=(LOOPBACK, 0), trace_pdu=device.count)
    await server.serve_forever(background=True)
    try:
        listener: Any = server.transport
        yield listener.sockets[0].getsockname()[1]
    finally:
        await server.shutdown()  # type: ignore[no-untyped-call]


class _ModbusFace:
    def __init__(self, live: LiveHall) -> None:
        self._live = live
        sensors = live.sensors(ModbusPoint).items()
        self._inputs = {p.place[1]: (i, p) for i, p in sensors if p.table == "input"}
        self._flags = {p.place[1]: i for i, p in sensors if p.table == "discrete"}
        self._coils = {p.place[1]: i for i, p in sensors if p.table == "coil"}
        self._settings = {p.place[1]: (i, p) for i, p in live.actuators(ModbusPoint).items()}
        self._beats = {p.place[1]: unit for unit, p in live.heartbeats(ModbusPoint).items()}

    def describe(self) -> SimDevice:
        def bits(count: int, value: bool) -> list[SimData]:
            return [SimData(0, values=[value] * max(count, 1), datatype=DataType.BITS)]

        def registers(count: int) -> list[SimData]:
            return [SimData(0, values=[0] * count, datatype=DataType.REGISTERS)]

        holding = len(self._settings) + len(self._beats)
        inputs = sum(point.width for _, point in self._inputs.values())
        tables = (
            bits(len(self._coils), True),
            bits(len(self._flags), False),
            registers(holding),
            registers(inputs),
        )
        return SimDevice(1, simdata=tables, action=self._access)

    def count(self, sending: bool, pdu: ModbusPDU) -> ModbusPDU:
        if not sending and pdu.function_code in _WRITE_CODES:
            self._live.count_write("modbus")
        return pdu

    async def _access(
        self,
        code: int,
        _start: int,
        address: int,
        count: int,
        registers: list[int],
        written: list[int] | list[bool] | None,
    ) -> None:
        """pymodbus calls this before every read and write, with the whole table."""
        shown = self._live.shown.sensors.value
        if code == _READ_FLAGS:
            for place, index in self._flags.items():
                word, bit = divmod(place, 16)
                registers[word] = registers[word] & ~(1 << bit) | int(shown[index]) << bit
        elif code == _READ_INPUTS:
            # A read may begin in the middle of a two-register value.
            for place in self._inputs.keys() & range(address - 1, address + count):
                index, point = self._inputs[place]
                registers[place : place + point.width] = _encode(point, shown[index])
        elif code in _COIL_CODES:
            for place, on in enumerate(written or (), address):
                if place in self._coils:
                    self._live.hall.permit(self._coils[place], bool(on))
        else:
            for place, word in enumerate(written or (), address):
                self._write(place, word)
            for place in self._settings.keys() & range(address, address + count):
                index, point = self._settings[place]
                registers[place] = _encode(point, self._live.hall.cooling.value[index])[0]

    def _write(self, place: int, word: int) -> None:
        if place in self._beats:
            self._live.beat(self._beats[place], word)
            return
        index, point = self._settings[place]
        value = round(point.from_raw(word - 0x10000 if word >= 0x8000 else word), 6)
        self._live.write(index, value)


def _encode(point: ModbusPoint, value: float) -> list[int]:
    raw = point.to_raw(float(value))
    kind = ModbusTcpClient.DATATYPE[point.type.upper()]
    return ModbusTcpClient.convert_to_registers(round(raw) if point.is_whole else raw, kind)

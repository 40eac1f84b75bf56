"""Building points: where a value lives, and how it becomes °C, W, % or a flag."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from coldaisle.config.section import Positive, Section

Unit = Literal["C", "F", "K", "W", "kW", "MW", "%"]

# (gain, offset) into the units used everywhere else: °C, W and %.
_TO_BASE: dict[str | None, tuple[float, float]] = {
    "F": (5 / 9, -160 / 9),
    "K": (1.0, -273.15),
    "kW": (1e3, 0.0),
    "MW": (1e6, 0.0),
}


class _Point(Section):
    device: str
    """A key of `[devices]`."""
    scale: float = 1.0
    """The value in `unit` is raw × scale + offset."""
    offset: float = 0.0
    unit: Unit | None = None
    """Defaults to °C, W or %, whichever the point measures."""
    sentinels: tuple[float, ...] = ()
    """Raw values that mean "no reading"."""
    true_values: tuple[float, ...] | None = None
    """For a flag: the raw values that mean yes. Any non-zero value by default."""
    frozen_after_s: Positive | None = None
    """Overrides `screening.point_frozen_after_s` for this point."""

    def from_raw(self, raw: float) -> float:
        if raw in self.sentinels:
            return float("nan")
        if self.true_values is not None and raw == raw:
            return float(raw in self.true_values)
        gain, offset = _TO_BASE.get(self.unit, (1.0, 0.0))
        return (raw * self.scale + self.offset) * gain + offset

    def to_raw(self, value: float) -> float:
        gain, offset = _TO_BASE.get(self.unit, (1.0, 0.0))
        return ((value - offset) / gain - self.offset) / self.scale


class ModbusPoint(_Point):
    number: int | None = None
    """As the manual prints it: 40023 is holding register 22. Or give `table` and `address`."""
    table: Literal["holding", "input", "coil", "discrete"] = "holding"
    address: Annotated[int, Field(ge=0, le=65535)] | None = None
    """Zero-based."""
    type: Literal["int16", "uint16", "int32", "uint32", "float32"] = "int16"


class BacnetPoint(_Point):
    object: str
    """Such as "analog-value,1"."""


class QueryPoint(_Point):
    query: str
    """PromQL that gives one series."""


def _point_kind(point: Any) -> str:
    keys = point if isinstance(point, dict) else getattr(point, "__dict__", {})
    return "<bacnet>" if "object" in keys else "<query>" if "query" in keys else "<modbus>"


Point = Annotated[
    Annotated[ModbusPoint, Tag("<modbus>")]
    | Annotated[BacnetPoint, Tag("<bacnet>")]
    | Annotated[QueryPoint, Tag("<query>")],
    Discriminator(_point_kind),
]


class ModbusDevice(Section):
    protocol: Literal["modbus-tcp", "modbus-rtu-over-tcp", "modbus-rtu"]
    host: str | None = None
    port: Annotated[int, Field(ge=1, le=65535)] = 502
    unit_id: Annotated[int, Field(ge=0, le=255)] = 1
    timeout_s: Positive = 1.0


class BacnetDevice(Section):
    protocol: Literal["bacnet"]
    address: str
    """`host:port`, or `network:mac` behind a router."""
    priority: Annotated[int, Field(ge=9, le=16)] = 12
    """Below the operator's 8, so that a person always wins."""
    timeout_s: Positive = 1.0


class PrometheusDevice(Section):
    protocol: Literal["prometheus"]
    url: str
    token_file: Path | None = None
    timeout_s: Positive = 5.0


Device = Annotated[ModbusDevice | BacnetDevice | PrometheusDevice, Field(discriminator="protocol")]


class BacnetClient(Section):
    """The gateway's own presence on the BACnet network."""

    address: str = "127.0.0.1/32:0"
    device_id: Annotated[int, Field(ge=0, le=4194302)] = 4194000

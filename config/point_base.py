"""What every protocol's points and devices have in common, and what each must say of its own."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import field_validator

from coldaisle.config.section import Positive, Section

Unit = Literal[
    "C", "F", "K", "W", "kW", "MW", "%", "L/min", "L/s", "m3/h", "gpm", "kPa", "bar", "psi", "A"
]
PRESSURE_UNITS: tuple[Unit, ...] = ("kPa", "bar", "psi")
FLOW_UNITS: tuple[Unit, ...] = ("L/min", "L/s", "m3/h", "gpm")

# (gain, offset) into the units used everywhere else: °C, W, %, L/min, kPa and A.
_TO_BASE: dict[str | None, tuple[float, float]] = {
    "F": (5 / 9, -160 / 9),
    "K": (1.0, -273.15),
    "kW": (1e3, 0.0),
    "MW": (1e6, 0.0),
    "L/s": (60.0, 0.0),
    "m3/h": (1000 / 60, 0.0),
    "gpm": (3.785411784, 0.0),
    "bar": (100.0, 0.0),
    "psi": (6.894757, 0.0),
}
_USUAL_SENTINELS = (32767, -32768, 32768, 65535, 2**31 - 1, -(2**31), 2**32 - 1, -999, -9999, 9999)


class BasePoint(Section):
    """One value in the building: its device, and where it lives there."""

    device: str
    """A key of `[devices]`."""
    scale: float = 1.0
    """The value in `unit` is raw × scale + offset."""
    offset: float = 0.0
    """The value in `unit` is raw × scale + offset."""
    unit: Unit | None = None
    """Defaults to °C, W, %, L/min, kPa or A, whichever the point measures."""
    sentinels: tuple[float, ...] = ()
    """Raw values that mean "no reading"."""
    true_values: tuple[float, ...] | None = None
    """For a flag: the raw values that mean yes. Any non-zero value by default."""
    frozen_after_s: Positive | None = None
    """Overrides `screening.point_frozen_after_s` for this point."""

    @field_validator("scale")
    @classmethod
    def _not_zero(cls, scale: float) -> float:
        if scale == 0:
            raise ValueError("cannot be 0: use 0.1 for a value in tenths")
        return scale

    @field_validator("true_values")
    @classmethod
    def _not_empty(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values == ():
            raise ValueError("is empty, so the flag could never read yes")
        return values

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

    @property
    def per_count(self) -> float:
        """The °C, W or % that one raw count is worth."""
        return abs(self.scale) * _TO_BASE.get(self.unit, (1.0, 0.0))[0]

    @property
    def is_whole(self) -> bool:
        """Whether its raw values are whole numbers."""
        return False

    @property
    def off_raw(self) -> int | None:
        """For a switch, which is on at 1: the raw value for off."""
        return None

    def looks_like_sentinel(self, raw: float) -> bool:
        return raw in _USUAL_SENTINELS

    def mistakes(self) -> Iterator[str]:
        """Whatever it is used for."""
        yield from ()

    def write_mistakes(self) -> Iterator[str]:
        """Why it cannot be written."""
        yield from ()


class Sharing(NamedTuple):
    """Devices on one `bus` must have the same `settings`."""

    bus: Hashable
    settings: object
    complaint: str
    """What follows "devices.first shares"."""


class BaseDevice(Section):
    """Each kind adds a `protocol` key, as a `Literal` of the names that select it."""

    if TYPE_CHECKING:
        protocol: str

    period_key: ClassVar[str] = "poll_s"
    """The key that says how often it is read."""

    @property
    def sharing(self) -> Sharing | None:
        return None

    def mistakes(self) -> Iterator[tuple[str, str]]:
        """Each as one of its keys, and a message."""
        yield from ()


class PolledDevice(BaseDevice):
    timeout_s: Positive = 1.0
    """For one request."""
    poll_s: Positive | None = None
    """How often it is read. `control.period_s` by default."""
    settle_s: Positive = 5.0
    """How long a written value may take to read back, as behind a caching protocol gateway."""

    @abstractmethod
    def place_of(self, point: Any) -> str:
        """Where a point is on the wire, whatever the site file calls it. Records are kept by it."""

    def places_of(self, point: Any) -> list[str]:
        """All that a write to it lands on."""
        return [self.place_of(point)]

    @property
    def our_priority(self) -> int | None:
        """Where its points can hold a command for each of several writers: which one is ours."""
        return None

    @property
    def identity(self) -> int | None:
        """Where its protocol has devices tell their number: the one that it must answer to."""
        return None

    def with_identity(self, identity: int) -> Self:
        return self

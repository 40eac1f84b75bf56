"""What every building point has: a device, and how its raw value becomes °C, W, % or a flag."""

from typing import Literal

from pydantic import field_validator

from coldaisle.config.section import Positive, Section

Unit = Literal["C", "F", "K", "W", "kW", "MW", "%", "L/min", "L/s", "m3/h", "gpm"]
FLOW_UNITS: tuple[Unit, ...] = ("L/min", "L/s", "m3/h", "gpm")

# (gain, offset) into the units used everywhere else: °C, W, % and L/min.
_TO_BASE: dict[str | None, tuple[float, float]] = {
    "F": (5 / 9, -160 / 9),
    "K": (1.0, -273.15),
    "kW": (1e3, 0.0),
    "MW": (1e6, 0.0),
    "L/s": (60.0, 0.0),
    "m3/h": (1000 / 60, 0.0),
    "gpm": (3.785411784, 0.0),
}


class BasePoint(Section):
    device: str
    """A key of `[devices]`."""
    scale: float = 1.0
    """The value in `unit` is raw × scale + offset."""
    offset: float = 0.0
    unit: Unit | None = None
    """Defaults to °C, W, % or L/min, whichever the point measures."""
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


class PolledDevice(Section):
    timeout_s: Positive = 1.0
    poll_s: Positive | None = None
    """How often it is read. `control.period_s` by default."""
    settle_s: Positive = 5.0
    """How long a written value may take to read back, as behind a caching protocol gateway."""

"""Whether a value makes sense for what it measures, and the likely cause if it does not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from coldaisle.config.point_base import FLOW_UNITS, PRESSURE_UNITS, BasePoint
from coldaisle.drivers.building.wire import Reading

_UNITS = {"°C": ("C", "F", "K"), "W": ("W", "kW"), "L/min": FLOW_UNITS, "kPa": PRESSURE_UNITS}


@dataclass(frozen=True)
class ExpectedRange:
    low: float
    high: float
    symbol: str
    """Such as "°C" or "W", or nothing for a flag or a count."""

    def fits(self, value: float) -> bool:
        # A float with its words swapped is often 1e-41: not zero, and not a measurement.
        return self.low <= value <= self.high and not 0 < abs(value) < 1e-6

    def show(self, value: float) -> str:
        return f"{value:.4g} {self.symbol}".strip()


FLAG = ExpectedRange(0, 1, "")


@dataclass
class Finding:
    """What a probe makes of one point that has answered."""

    point: BasePoint
    expected: ExpectedRange
    written: bool
    reading: Reading
    fault: str
    sensible: bool
    notes: list[str]
    """What is wrong, and then its likeliest causes."""


def nonsense(value: float, raw: float, point: BasePoint, expected: ExpectedRange) -> list[str]:
    if expected is FLAG:
        return [f"a flag, but it reads {raw:g}: give true_values, or bit if it packs several"]
    verdict = (
        f"{expected.show(value)} is outside {expected.low:g} to {expected.show(expected.high)}"
    )
    if expected.low <= value <= expected.high:
        verdict = f"{expected.show(value)} is too small to be a measurement"
    if point.looks_like_sentinel(raw):
        cause = f"{raw:.0f} usually means no reading: check the sensor, and add it to sentinels"
        return [verdict, cause]
    return [verdict, *islice(_conversion_causes(raw, point, expected), 2)]


def _conversion_causes(raw: float, point: BasePoint, expected: ExpectedRange) -> Iterator[str]:
    """The simplest changes of unit and scale that would give a sensible value."""
    units: Sequence[str | None] = _UNITS.get(expected.symbol, ())
    others = [unit for unit in units if unit != (point.unit or units[0])]
    scales = [scale for scale in (0.1, 0.01, 1.0) if not math.isclose(scale, point.scale)]
    changes: list[Mapping[str, object]] = [
        *({"unit": unit} for unit in others),
        *({"scale": scale} for scale in scales),
        *({"scale": scale, "unit": unit} for scale in scales for unit in others),
    ]
    for change in changes:
        value = point.model_copy(update=change).from_raw(raw)
        if expected.fits(value):
            yield f"{as_keys(change)} would give {expected.show(value)}"


def as_keys(change: Mapping[str, object]) -> str:
    return ", ".join(
        f'{key} = "{value}"' if isinstance(value, str) else f"{key} = {value}"
        for key, value in change.items()
    )

"""One actuator's part of an approval, and the raw values that a setting becomes."""

import math
from dataclasses import dataclass

from coldaisle.config.layout import Layout
from coldaisle.config.points import FieldPoint
from coldaisle.config.wiring import Actuator
from coldaisle.safety.handback import Claim, Need, Write
from coldaisle.safety.leaving import SettingNeeds, need_text

_DEVICE_ROUNDING = 0.51
"""In °C or %: the coarsest devices keep whole degrees."""
_SHOWN_WITHIN = 0.07
"""A whole °F may be shown cut to tenths of °C."""


@dataclass(frozen=True)
class Approval:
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


def raw_needs(needs: SettingNeeds, i: int, layout: Layout, point: FieldPoint) -> tuple[Need, ...]:
    """Those of one actuator, each rounded to the side that meets it."""
    unit = layout.actuators[i].kind.measure.symbol
    has_watchdog = layout.equipment[layout.actuators[i].owner].heartbeat is not None
    until = ", but only until its watchdog goes unfed" * has_watchdog
    rising, found = point.to_raw(1) > point.to_raw(0), []
    for value, need, is_least in (
        (float(needs.least[i]), int(needs.least_need[i]), rising),
        (float(needs.most[i]), int(needs.most_need[i]), not rising),
    ):
        if math.isfinite(value):
            raw = float(f"{point.to_raw(value):.6g}")
            if point.is_whole:
                raw = math.ceil(raw) if is_least else math.floor(raw)
            text = f"{value:g} {unit}, for {need_text(layout, need)}{until}"
            found.append(Need(raw, is_least, text))
    return tuple(found)


def opened(claim: Claim, before: float, raw: float, point: FieldPoint) -> Claim:
    """The claim with this write open, where the kind of actuator is not known."""
    return claim.writing(Write(before, raw, _DEVICE_ROUNDING / point.per_count), (raw,))


def writing(
    claim: Claim, before: float, raw: float, actuator: Actuator, point: FieldPoint
) -> Claim:
    """The claim with this write open, and with all that the unit may round it to."""
    rounded = {float(raw)}
    for step, origin in actuator.kind.measure.grids:
        steps = round((point.from_raw(raw) - origin) / step, 4)
        for whole in math.floor(steps), math.ceil(steps):
            on_grid = point.to_raw(origin + whole * step)
            rounded.add(float(round(on_grid)) if point.is_whole else round(on_grid, 6))
    write = Write(before, raw, _DEVICE_ROUNDING / point.per_count)
    return claim.writing(write, tuple(sorted(rounded)), _SHOWN_WITHIN / point.per_count)

"""Judges readings by their age, their range and their last good value.

Values are a matrix: a column for each GPU or sensor, and a row for each thing that it reports.
A column is trusted or not as a whole, and counts as present when its first row is.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coldaisle.config.arrays import Bools, Codes, Floats, missing
from coldaisle.models.snapshot import Quality

# A jump is believed once samples this far apart show it. Believing a false cold is the worse
# mistake, so a jump toward hot needs only a second sample.
_CONFIRM_HOT_S = 0.5
_CONFIRM_COLD_S = 15.0

_GOOD, _MISSING = np.uint8(Quality.GOOD), np.uint8(Quality.MISSING)


@dataclass(frozen=True)
class Rules:
    """Each array broadcasts against the values."""

    low: Floats
    high: Floats
    jump: Floats
    """The most that a value really moves at once."""
    rate_per_s: float
    """What is added to `jump` for each second since the last good value."""
    hotter: Floats
    """1 where a higher value is hotter, -1 where it is colder."""
    stale_after_s: float


@dataclass(frozen=True)
class History:
    good: Floats
    """The last values that were believed."""
    good_s: Floats
    """When they were sampled."""
    jumped_s: Floats
    """When a jump that is not yet believed was first sampled, else NaN."""
    quality: Codes

    @classmethod
    def blank(cls, rows: int, count: int) -> Self:
        nothing = np.full((rows, count), np.nan)
        return cls(nothing, missing(count), missing(count), np.full(count, _MISSING))

    def forget(self, columns: Bools) -> Self:
        return type(self)(
            np.where(columns, np.nan, self.good),
            np.where(columns, np.nan, self.good_s),
            np.where(columns, np.nan, self.jumped_s),
            np.where(columns, _MISSING, self.quality),
        )


def judge(
    rules: Rules, before: History, values: Floats, age_s: Floats, quality: Codes, now_s: float
) -> History:
    """Where the result is GOOD, `good` is the value to use: this one, or one that bridges a gap."""
    sampled_s = now_s - age_s
    move = values - before.good
    wild = (values < rules.low) | (values > rules.high)
    present = ~np.isnan(values[0])
    recent = np.abs(age_s) <= rules.stale_after_s  # A sample from the future is no better.
    if (present & recent).all() and not (
        quality.any() or (wild | (np.abs(move) > rules.jump)).any()
    ):
        return History(values, sampled_s, missing(len(age_s)), quality.copy())

    quality = np.where((quality == _GOOD) & ~present, _MISSING, quality)
    quality[(quality == _GOOD) & ~recent] = Quality.STALE
    quality[(quality == _GOOD) & wild.any(0)] = Quality.IMPLAUSIBLE
    sound = quality == _GOOD

    allowed = rules.jump + rules.rate_per_s * np.abs(sampled_s - before.good_s)
    jumped = sound & (np.abs(move) > allowed).any(0)
    jumped_s = np.where(jumped, np.fmin(before.jumped_s, sampled_s), before.jumped_s)
    wait_s = np.where((move * rules.hotter > allowed).any(0), _CONFIRM_HOT_S, _CONFIRM_COLD_S)
    doubted = jumped & (sampled_s - jumped_s < wait_s)
    quality[doubted] = Quality.IMPLAUSIBLE
    believed = sound & ~doubted
    jumped_s[believed] = np.nan

    # A gap keeps the last verdict, so a rejected hot reading is never replaced by an old cold one.
    gap = quality == _MISSING
    quality[gap] = before.quality[gap]
    expired = ~(now_s - before.good_s <= rules.stale_after_s)
    quality[gap & (quality == _GOOD) & expired] = Quality.STALE
    return History(
        np.where(believed, values, before.good),
        np.where(believed, sampled_s, before.good_s),
        jumped_s,
        quality,
    )

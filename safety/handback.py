"""Whose value a building point holds, and what hand-back may write to it.

A cell is the place that a write goes to: a register, a plain BACnet value, or our slot in a
priority array. Its content is a raw number, or None for an empty slot.
"""

from dataclasses import dataclass, replace
from typing import Self

Cell = float | None


@dataclass(frozen=True)
class Write:
    """A write that has been recorded, and may or may not have reached the device."""

    before: float
    """The value in force until then."""
    raw: float
    rounding: float
    """How far the device may round it."""

    def explains(self, cell: float) -> bool:
        """A device that clamps a value leaves it somewhere between the old one and the new."""
        low, high = sorted((self.before, self.raw))
        return low <= cell <= high or abs(cell - self.raw) <= self.rounding


@dataclass(frozen=True)
class Claim:
    found: Cell
    """What the cell held before our first write."""
    ours: float | None = None
    """Our last value to have been read back."""
    late: float | None = None
    """One that did not read back in time, which a slow device may yet show."""
    open_write: Write | None = None

    def is_ours(self, cell: Cell) -> bool:
        if cell is None:
            return False
        if cell in (self.ours, self.late):
            return True
        return self.open_write is not None and self.open_write.explains(cell)

    def writing(self, write: Write) -> Self:
        overtaken = self.open_write.raw if self.open_write else None
        return replace(self, late=overtaken, open_write=write)


@dataclass(frozen=True)
class HandBack:
    """Leave to write one value, which is always the one that was found."""

    cell: Cell


def approve_hand_back(claim: Claim, cell: Cell) -> HandBack | None:
    """None if the cell is already as it was found, or holds another writer's value."""
    if cell == claim.found:
        # An open write may be queued in a gateway: follow it with the value found.
        needed = claim.open_write is not None
    else:
        # A slot never expires, and would surface when those above it clear: always empty it.
        needed = claim.found is None or claim.is_ours(cell)
    return HandBack(claim.found) if needed else None

"""Departures from the reference plant, to show how much a result depends on its assumptions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variation:
    """The defaults are the reference plant. No controller is told of any other value."""

    load: float = 1.0
    """The request rate, over the usual one."""
    hp_labs_cop: bool = False
    """Air handlers follow the HP Labs curve: a COP of 2.7 at 18 °C, and 8-9% more for each K."""
    clock_saving: float = 1.0
    """The power that a lower clock saves, over what it usually does. Above 0."""


REFERENCE = Variation()

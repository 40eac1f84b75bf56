"""The plant room, and the valves that it feeds."""

from coldaisle.config.actuators import CHILLED, CONDENSER, PRESSURE, kinds_of
from coldaisle.config.checks.rules import Mistake, Mistakes, given, rising
from coldaisle.config.draft import BLANK, is_valid
from coldaisle.config.site import Site

_SIGHT = {
    CHILLED: ("chillers_running",),
    CONDENSER: ("condenser_water", "wet_bulb"),
    PRESSURE: ("pressure",),
}
"""The points without which a setpoint would be moved blind."""


def plant_mistakes(site: Site) -> Mistakes:
    plant, units = site.plant, dict(site.units.items())
    valved = {unit.zone: name for name, unit in units.items() if given(unit.valve)}
    if plant is None:
        for name in valved.values():
            yield Mistake(
                f"units.{name}.valve", "needs a [plant] table, for the water that it takes"
            )
        return
    moved = [kind for kind in kinds_of(plant) if kind.point.of(plant) is not None]
    unknown = site.units is BLANK or any(unit.valve is BLANK for unit in units.values())
    if not valved and is_valid(plant) and not unknown:
        yield Mistake("plant", "it serves no zone: give each unit on its water a valve point")
    for kind in moved:
        names = [limit.name for limit in kind.limits]
        yield from rising("plant", plant, *names)
        for name in (*names, *_SIGHT[kind]):
            if getattr(plant, name) in (None, ()):
                yield Mistake(f"plant.{name}", f"is required, to move {kind.name}")
    if given(plant.flow) and plant.return_water is None:
        yield Mistake("plant.return_water", "is required, for flow to give the load")

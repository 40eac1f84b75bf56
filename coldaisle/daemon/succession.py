"""What carries over when a running gateway changes from one site to the next."""

from dataclasses import replace
from fnmatch import fnmatchcase

from coldaisle.config.checks import cross_check
from coldaisle.config.compute import ServerGroup
from coldaisle.config.errors import InputError
from coldaisle.config.layout import Layout
from coldaisle.config.site import Site
from coldaisle.daemon.carry import carried_state
from coldaisle.loop import Loop


def with_adopted(listed: Site, adopted: tuple[ServerGroup, ...]) -> Site:
    """The file's site, plus each adopted server that it still adopts and does not now list."""
    names = {server.name.lower() for server in Layout(listed).servers}
    kept = []
    for server in adopted:
        name = server.names.lower()
        for group in listed.servers:
            adopts = group.adopt is not None and fnmatchcase(name, group.adopt.lower())
            if adopts and group.prometheus == server.prometheus and name not in names:
                names.add(name)
                kept.append(group.model_copy(update={"names": server.names, "adopt": None}))
    site = listed.model_copy(update={"servers": (*listed.servers, *kept)})
    if mistakes := cross_check(site):
        problems = "; ".join(f"{key}: {message}" for key, message in mistakes)
        raise InputError(f"with the adopted servers, {problems}")
    return site


def inherit(new: Loop, old: Loop) -> None:
    """Trips and limits always carry over, and the loop's other memory wherever it applies."""
    new.interlock.restore_trips(old.interlock.trips)
    new.interlock.restore_limits(old.interlock.limits)
    if _same_shape(new.layout, old.layout):
        site, before = new.layout.site, old.layout.site
        same_power = (site.budgets, site.gpu_types) == (before.budgets, before.gpu_types)
        state = carried_state(new, old)
        new.state = state if same_power else replace(state, interlock=new.interlock.state)


def inherit_readings(new: Loop, old: Loop) -> None:
    """After a hold, the controller and the interlock believe in writes that were never made."""
    if new.layout is old.layout:
        new.state = replace(new.state, screen=old.screen.state, estimator=old.estimator.state)


def _same_shape(new: Layout, old: Layout) -> bool:
    """Whether every index but an instance's means what it did."""

    def shape(layout: Layout) -> tuple[object, ...]:
        return (
            (layout.zones, layout.units, layout.budgets, layout.pools),
            layout.site.servers,
            [
                (p.router, p.backend, p.router_server, p.variants)
                for p in layout.site.pools.values()
            ],
            layout.sensors,
            [(actuator.key, actuator.zones, actuator.point) for actuator in layout.actuators],
            layout.unit_zone.tolist(),
            layout.budget_parent.tolist(),
        )

    return shape(new) == shape(old)

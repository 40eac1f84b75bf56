"""What a second gateway could not take over, or not in time."""

import math

from coldaisle.config.checks.rules import Mistake, Mistakes, given
from coldaisle.config.site import Site
from coldaisle.config.standby import SHORTEST_LEAD_S

_USUAL_LEAD_S = 6
_NOTICE_S = 1.0
"""For etcd to end a lease, and for the standby to see that."""


def lead_s(site: Site) -> int:
    """How long a silent leader keeps the lead."""
    assert site.standby
    return site.standby.lead_s or min(_USUAL_LEAD_S, math.floor(_room_s(site)))


def _room_s(site: Site) -> float:
    """A lease may be two periods old at a crash, and the successor reads for a third."""
    control = site.control
    return control.lease_s - 3 * control.period_s - site.agents.timeout_s - _NOTICE_S


def standby_mistakes(site: Site) -> Mistakes:
    if site.standby is None or not given(site.standby):
        return
    wanted_s = site.standby.lead_s or SHORTEST_LEAD_S
    if (short_s := wanted_s - _room_s(site)) > 0:
        yield Mistake(
            "control.lease_s",
            f"{site.control.lease_s:g} would run out before a standby took over: it needs "
            f"{site.control.lease_s + short_s:g} with a standby.lead_s of {wanted_s:g}",
        )
    for i, group in enumerate(site.servers):
        if group.agent == "local":
            message = '"local" is out of a standby\'s reach: run `coldaisle agent` there'
            yield Mistake(f"servers[{i}].agent", message)
    for name, router in site.routers.items():
        if given(router.socket):
            message = "it is out of a standby's reach: run `coldaisle keeper` beside HAProxy"
            yield Mistake(f"routers.{name}.socket", message)
    for name, device in site.devices.items():
        if given(device) and given(getattr(device, "serial_port", None)):
            message = "two gateways cannot share a serial line: put a Modbus TCP gateway on it"
            yield Mistake(f"devices.{name}.serial_port", message)

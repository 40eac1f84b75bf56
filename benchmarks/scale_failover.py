"""How long a large hall is without a gateway after `kill -9` of its leader.

    python -m benchmarks.scale_failover [--agents 1280]

Two real gateways and a real etcd, against the hall of benchmarks/scale.py. The exit status is 1 if
any healthy agent or any cooling unit waits over 15 s for the standby, or if a lease runs out.
"""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import scale_hall as hall
from benchmarks.failover import IN_FLIGHT_S, MOST_S
from benchmarks.scale import counts, start_hall
from tests.support.etcd import EtcdServer, site_for
from tests.support.processes import Gateway

_SETTLE_S = 35.0
"""A new standby takes 30 s to connect to every agent."""


def epochs_in(tally):
    return {key: agents for key, agents in tally.items() if isinstance(key, int)}


def take_over(pipes, leader, standby, agents, units):
    """Seconds from the kill until each milestone, and how many leases ran out."""
    lapses = counts(pipes)["lapses"]
    leader.stop(signal.SIGKILL)
    killed_s = time.monotonic()
    time.sleep(IN_FLIGHT_S)
    before, times_s, fed = counts(pipes), {}, set()
    last_epoch = max(epochs_in(before))

    def is_complete():
        now = counts(pipes)
        commanded = sum(n for epoch, n in epochs_in(now).items() if epoch > last_epoch)
        fed.update(key for key in now if str(key).startswith("beat") and now[key] != before[key])
        reached = {
            "leads": "leads" in times_s or standby.events("leading"),
            "commands the first agent": commanded,
            "has commanded every healthy agent": commanded == agents,
            "has written to every cooling unit": len(fed) == units,
        }
        for name in filter(reached.get, reached):
            times_s.setdefault(name, time.monotonic() - killed_s)
        return len(times_s) == len(reached)

    standby.until(is_complete)
    return times_s, counts(pipes)["lapses"] - lapses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--agents", type=int, default=1280, help="a multiple of 32")
    parser.add_argument("--keep", type=Path, help="a new folder, for the logs and the journals")
    given = parser.parse_args()
    zones = max(given.agents // hall.ZONE_SERVERS, 1)
    names = {name for zone in range(zones) for name in hall.names_in(zone)} - {hall.REAL_AGENT}
    well = sum(not hall.ailment_of(name) for name in names)
    with contextlib.ExitStack() as stack:
        folder = given.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _, pipes, _ = start_hall(stack, folder, zones, hosts=2)
        etcd = stack.enter_context(EtcdServer(folder))
        files = {f"agents.{key}": str(folder / name) for key, name in hall.CREDENTIALS.items()}
        sites = [site_for(name, folder / "site.toml", etcd.url, files) for name in "ab"]
        leader = stack.enter_context(Gateway(sites[0], "--active"))
        leader.until(lambda: well in epochs_in(counts(pipes)).values())
        standby = stack.enter_context(Gateway(sites[1], "--active"))
        standby.event("standing_by")
        time.sleep(_SETTLE_S)
        assert not standby.events("leading"), "the leader lost the lead before it was killed"
        times_s, lapses = take_over(pipes, leader, standby, well, 2 * zones)
    print(f"{zones * hall.ZONE_SERVERS:,} agents and {2 * zones} cooling units. The standby:")
    for name, time_s in times_s.items():
        print(f"  {name} after {time_s:.1f} s")
    print(f"Healthy agents' leases that ran out: {lapses}")
    sys.exit(bool(max(times_s.values()) > MOST_S or lapses))


if __name__ == "__main__":
    main()

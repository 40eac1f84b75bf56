"""How long the hall is without a gateway after `kill -9` of its leader.

    python -m benchmarks.failover [--kills 5] [--gpus 16] [--lease-s 30]

Two real gateways, a real etcd and `coldaisle plant`. Each killed gateway comes back as the standby.
The exit status is 1 if a takeover needs over 15 s, or if any lease runs out.
"""

import argparse
import contextlib
import itertools
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.support.etcd import EtcdServer, site_for
from tests.support.plant import running_plant
from tests.support.processes import Gateway

MOST_S = 15.0
IN_FLIGHT_S = 0.5


def take_over(plant, leader, standby):
    """Seconds from the kill until the standby leads, commands a GPU, and writes on both buses."""
    terms = len(standby.events("leading"))
    leader.stop(signal.SIGKILL)
    killed_s = time.monotonic()
    time.sleep(IN_FLIGHT_S)
    before = plant.state()["writes"]
    standby.event("leading", terms + 1)
    times_s = [time.monotonic() - killed_s]
    for kinds in ("gpu",), ("modbus", "bacnet"):
        plant.wait_for(lambda now, kinds=kinds: all(now["writes"][k] > before[k] for k in kinds))
        times_s.append(time.monotonic() - killed_s)
    return times_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--gpus", type=int, default=16)
    parser.add_argument("--lease-s", type=float, default=30)
    given, slowest_s = parser.parse_args(), 0.0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        etcd = stack.enter_context(EtcdServer(folder))
        plant = stack.enter_context(running_plant(folder, given.gpus))
        changes = {"control.lease_s": given.lease_s}
        sites = itertools.cycle(site_for(n, plant.site_file, etcd.url, changes) for n in "ab")
        leader = stack.enter_context(Gateway(next(sites), "--active"))
        plant.wait_for(lambda state: min(state["writes"].values()) > 0)
        for _ in range(given.kills):
            standby = stack.enter_context(Gateway(next(sites), "--active"))
            standby.event("standing_by")
            leads_s, gpus_s, cooling_s = take_over(plant, leader, standby)
            print(
                f"It leads after {leads_s:.1f} s, commands the GPUs after {gpus_s:.1f} s, "
                f"and writes to the cooling after {cooling_s:.1f} s"
            )
            leader, slowest_s = standby, max(slowest_s, cooling_s)
        leader.step(2)
        lapses = (folder / "plant.log").read_text().count("no gateway has renewed it")
        leader.stop()
        held = plant.state()["held"]
    print(f"Slowest: {slowest_s:.1f} s. Leases that ran out: {lapses}. Held at the end: {held}")
    sys.exit(bool(slowest_s > MOST_S or lapses or held))


if __name__ == "__main__":
    main()

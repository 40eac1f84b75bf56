"""Node agents for tests, over the NVML stand-in."""

import asyncio
import itertools
import json
import subprocess
import sys
import time

from coldaisle.drivers.agents.protocol import Command
from coldaisle.safety.lease import Claim

COLDAISLE = [sys.executable, "-m", "coldaisle"]
_SEQUENCE = itertools.count()


def command_for(report, gpus, lease_s=30.0, gateway="g", epoch=1, release=False):
    claim = Claim(gateway, epoch, next(_SEQUENCE), report.session, report.clock_s, lease_s)
    return Command(1, claim, gpus, release)


async def until(condition, within_s=30.0):
    deadline_s = time.monotonic() + within_s
    while not condition():
        assert time.monotonic() < deadline_s, "the condition never came true"
        await asyncio.sleep(0.02)


class AgentProcess:
    """`coldaisle agent` on a free loopback port. Use it with `with`."""

    def __init__(self, env, folder, *flags):
        self._log = folder / f"agent-{next(_SEQUENCE)}.log"
        fixed = ["--listen", "127.0.0.1:0", "--json-logs", "--state-dir", folder / "agent-state"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COLDAISLE, "agent", *fixed, *flags], env=env, stderr=log
            )

    def events(self, name):
        lines = self._log.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if event["event"] == name]

    async def port(self):
        await until(lambda: self.events("agent_started") or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        return self.events("agent_started")[0]["port"]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

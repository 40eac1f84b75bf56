"""`coldaisle plant` as a process. Import `start_plant` into a test module to use the fixture."""

import json
import time
from contextlib import ExitStack, contextmanager

import pytest

from coldaisle.config.load import load_site
from tests.support.processes import Process


class Plant:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.site_file = folder / "site.toml"

    @property
    def site(self):
        return load_site(self.site_file)

    def state(self):
        return json.loads((self.folder / "state.json").read_text())

    def wait_for(self, condition, timeout_s=90):
        """The first state.json for which `condition(state)` holds."""
        deadline = time.monotonic() + timeout_s
        while not (self.site_file.exists() and condition(state := self.state())):
            assert self.process.poll() is None, (self.folder / "plant.log").read_text()
            if time.monotonic() > deadline:
                last = self.state() | {"truth": "..."} if self.site_file.exists() else "not ready"
                pytest.fail(f"the plant never reached the state waited for: {last}")
            time.sleep(0.05)
        return state


@contextmanager
def running_plant(folder, gpus=16, scenario="day", speed=1):
    """Watchdogs follow `speed`, but leases and a gateway's view of the load do not."""
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["--dir", folder, "--gpus", gpus, "--scenario", scenario, "--speed", speed]
    with Process(folder / "plant.log", "plant", *flags) as running:
        plant = Plant(folder, running.process)
        plant.wait_for(lambda state: True, timeout_s=180)
        yield plant


@pytest.fixture
def start_plant(tmp_path):
    """`start_plant(gpus=16, scenario="day", speed=1)` gives a Plant that is ready."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(running_plant(tmp_path / "plant", **options))

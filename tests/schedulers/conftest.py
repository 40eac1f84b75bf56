"""Real schedulers. `make scheduler-tests` runs these, in a network of their own."""

import socket
import subprocess

import pytest

from tests.support.needs import need_program


@pytest.fixture
def start(tmp_path):
    """`start(program, *arguments)` runs it until the test ends, with its log in tmp_path."""
    # slurmctld listens on every interface, and the ports here are fixed.
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "run `make scheduler-tests`, which leaves only loopback"
    started = []

    def start_program(program, *arguments):
        with (tmp_path / f"{program}.log").open("a") as log:
            command = [need_program(program), *map(str, arguments)]
            started.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=tmp_path))

    yield start_program
    for process in reversed(started):
        process.kill()
        process.wait()

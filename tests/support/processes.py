"""coldaisle's commands as real processes, the gateway above all."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from typer.testing import CliRunner

from coldaisle.cli import app
from tests.support.forked import Forked

COLDAISLE = (sys.executable, "-m", "coldaisle")
PATIENCE_S = 120


def coldaisle(*arguments, **options):
    """Runs a command to its end."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        with Process(Path(folder, "log"), *arguments, out_path=out, **options) as running:
            status = running.process.wait(PATIENCE_S)
        done = subprocess.CompletedProcess(
            arguments, status, out.read_bytes().decode(), running.log
        )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def invoke(*arguments):
    """Runs a command in this process, which is quicker. Its error is the result's `exception`."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def until(condition, explain=str):
    """The condition's first true value."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, explain()
        time.sleep(0.05)
    return value


class Process:
    """Use it with `with`: whatever is still running at the end is killed.

    It is forked, which is quicker. But with `fresh`, `env` or `launcher` it is a new interpreter,
    as it is for a benchmark, which may measure its start and its memory.
    """

    def __init__(self, log_path, *arguments, env=None, launcher=(), fresh=False, out_path=None):
        self._log_path = log_path
        if "PYTEST_CURRENT_TEST" in os.environ and not (fresh or env or launcher):
            self.process = Forked(arguments, log_path, out_path)
            return
        command, env = [*launcher, *COLDAISLE, *map(str, arguments)], os.environ | (env or {})
        with log_path.open("w") as log, Path(out_path or os.devnull).open("w") as out:
            self.process = subprocess.Popen(command, stdout=out, stderr=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_path.read_text()

    def until(self, condition):
        """The condition's first true value. Fails, with the log, if the process ends first."""

        def met():
            ended, value = self.process.poll() is not None, condition()
            assert value or not ended, self.log
            return value

        return until(met, lambda: self.log)

    def stop(self, number=signal.SIGTERM):
        """The exit status."""
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)


class Gateway(Process):
    """`coldaisle run`, with its status page on a free port."""

    def __init__(self, site_file, *flags, **options):
        log_path = site_file.with_name(f"gateway-{time.monotonic_ns()}.log")
        usual = ("--config", site_file, "--json-logs", "--listen", "127.0.0.1:0")
        super().__init__(log_path, "run", *usual, *flags, **options)

    def events(self, kind, **fields):
        lines = (json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line.items() >= {"event": kind, **fields}.items()]

    def event(self, kind, count=1, **fields):
        """Waits for the log's `count`th event of this kind."""
        return self.until(lambda: self.events(kind, **fields)[count - 1 :])[0]

    def page(self, path="/status.txt", headers=None):
        url = f"http://127.0.0.1:{self.event('listening')['port']}{path}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(url, headers=headers or {}), timeout=60) as reply:
            return reply.read().decode()

    def metric(self, series):
        """`series` is as on the page, labels and all. None while it is absent."""
        values = dict(line.rsplit(" ", 1) for line in self.page("/metrics").splitlines())
        return float(value) if (value := values.get(f"coldaisle_{series}")) else None

    def step(self, count=1):
        """Waits until this many more steps have been taken."""
        before = self.metric("steps_total")
        self.until(lambda: self.metric("steps_total") >= before + count)

    def reload(self):
        """Sends SIGHUP, and says whether the file was taken."""
        taken, rejected = len(self.events("reloaded")), len(self.events("reload_rejected"))
        self.process.send_signal(signal.SIGHUP)
        self.until(
            lambda: self.events("reloaded")[taken:] or self.events("reload_rejected")[rejected:]
        )
        return len(self.events("reloaded")) > taken

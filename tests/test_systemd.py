import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from coldaisle.cli import app
from tests.support.needs import ROOT, need_program

UNITS = ROOT / "systemd"
GATEWAY, AGENT = "coldaisle.service", "coldaisle-agent.service"
KEEPER = "coldaisle-keeper.service"


def analyze(*arguments):
    command = [need_program("systemd-analyze"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "drop_ins"),
    [
        (GATEWAY, []),
        (GATEWAY, ["active", "serial"]),
        (GATEWAY, ["one-box"]),
        (AGENT, ["active"]),
        (KEEPER, ["active"]),
    ],
)
def test_a_unit_verifies(tmp_path, name, drop_ins):
    # Verification wants the program to exist.
    text = (
        (UNITS / name).read_text().replace("/opt/coldaisle/bin", str(Path(sys.executable).parent))
    )
    (tmp_path / name).write_text(text)
    (tmp_path / f"{name}.d").mkdir()
    for drop_in in drop_ins:
        shutil.copy(UNITS / "drop-ins" / f"{drop_in}.conf", tmp_path / f"{name}.d")
    analyze("verify", "--recursive-errors=no", tmp_path / name)


def test_the_gateway_is_rated_2_or_better():
    analyze("security", "--offline=true", "--threshold=20", UNITS / GATEWAY)


@pytest.mark.parametrize("name", [GATEWAY, AGENT, KEEPER])
def test_a_units_commands_exist_and_start_in_shadow(name):
    commands = typer.main.get_command(app).commands
    lines = (UNITS / name).read_text().replace("\\\n", "").splitlines()
    calls = [shlex.split(line)[1:] for line in lines if "bin/coldaisle " in line]
    assert len(calls) >= 2
    for command, *words in calls:
        known = {flag for parameter in commands[command].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known - {"--active"}


def test_the_agent_is_released_through_the_back_end_that_it_ran_with():
    text = (UNITS / AGENT).read_text().replace("\\\n", "")
    text = text.replace("$MODE", "--active --backend smi")
    agent = typer.main.get_command(app).commands["agent"]
    calls = [shlex.split(line)[2:] for line in text.splitlines() if line.startswith("Exec")]
    given = [agent.make_context("agent", words).params for words in calls]
    assert [(p["release"], p["backend"]) for p in given] == [(False, "smi"), (True, "smi")]

"""`coldaisle place --slurm`, piped to a real slurmctld."""

import asyncio
import getpass
import re
import subprocess

from tests.support.needs import need_program
from tests.support.placement import serving
from tests.support.processes import coldaisle, until


def slurm(program, *arguments, commands=""):
    command = [need_program(program), *arguments]
    return subprocess.run(command, input=commands, capture_output=True, text=True, timeout=60)


def allocate():
    granted = slurm("salloc", "--no-shell", "--exclusive", "--immediate=30")
    job = re.search(r"Granted job allocation (\d+)", granted.stderr)
    assert job, granted.stderr
    return slurm("squeue", "--noheader", "--format=%N", f"--jobs={job[1]}").stdout.strip()


async def test_slurm_takes_the_weights_and_fills_the_hall_by_them(start, tmp_path, monkeypatch):
    settings = f"""
        ClusterName=hall
        SlurmctldHost=localhost(127.0.0.1)
        SlurmUser={getpass.getuser()}
        AuthType=auth/none
        CredType=cred/none
        MailProg=/bin/true
        StateSaveLocation={tmp_path}
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdTimeout=0
        NodeName=gpu[01-08] NodeAddr={",".join(["127.0.0.1"] * 8)} Port=[17001-17008]
        PartitionName=all Nodes=ALL Default=YES
    """
    (tmp_path / "slurm.conf").write_text(settings)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    start("slurmctld", "-D")
    log = tmp_path / "slurmctld.log"
    until(lambda: re.search("Running as primary|fatal", log.read_text()), log.read_text)
    assert "is UP" in slurm("scontrol", "ping").stdout, log.read_text()
    # No slurmd reports for these nodes, and this is the way from unknown to idle without one.
    for state in ("State=DOWN", "Reason=made-up"), ("State=IDLE",):
        slurm("scontrol", "update", "NodeName=gpu[01-08]", *state).check_returncode()

    async with serving(tmp_path) as served:
        served.step(cool="gpu07")
        done = await asyncio.to_thread(coldaisle, "place", "--state-dir", tmp_path, "--slurm")
    taken = slurm("scontrol", commands=done.stdout)
    assert (taken.returncode, taken.stderr) == (0, "")

    sent = dict(re.findall(r"NodeName=(\S+) Weight=(\d+)", done.stdout))
    shown = slurm("sinfo", "--Node", "--noheader", "--format=%N %w").stdout
    assert dict(line.split() for line in shown.splitlines()) == sent
    assert sent["gpu07"] == "1"
    # The gateway has gone by now, and jobs still start: in its order, from alternate rows.
    nodes = [allocate() for _ in range(4)]
    assert nodes == list(sent)[:4]
    assert sum(node < "gpu05" for node in nodes) == 2

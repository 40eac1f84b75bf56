"""`coldaisle jobs`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from coldaisle.cli.options import AsJson, SiteFile, StateDir, Why, find_state_dir
from coldaisle.cli.orders import Answer, conclude, give, leave, standing
from coldaisle.web.text import job_line


def jobs(
    withdraw: Annotated[
        str | None, typer.Option(metavar="NAME", help="This job is no longer coming.")
    ] = None,
    why: Why = "",
    config: SiteFile = None,
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """List the jobs that `plan --announce` has announced, or withdraw one."""
    folder = find_state_dir(config, state_dir)
    if withdraw is None:
        answer = standing(folder)
    else:
        answer = give(folder, "withdraw", why, name=withdraw) or _on_disk(folder, withdraw, why)
    conclude(answer, [job_line(job) for job in answer["jobs"]] or ["No job is announced."], as_json)


def _on_disk(folder: Path, name: str, why: str) -> Answer:
    from coldaisle.daemon.stopped import read_standing

    before = read_standing(folder)
    before.check_job(name)
    kept = tuple(job for job in before.jobs if job.name != name)
    entry = "withdraw", f"jobs.{name}", "withdrawn"
    return leave(folder, why, entry, lambda s, _: replace(s, jobs=kept))

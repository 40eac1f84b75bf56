"""Handing GPUs back, from the gateway's record alone."""

import asyncio
import contextlib
from pathlib import Path

from coldaisle.config.errors import InputError, RunError
from coldaisle.config.site import Site
from coldaisle.drivers.agents.client import AgentClient, AgentError, RemoteAgent
from coldaisle.drivers.agents.lines import Lines, Withheld
from coldaisle.drivers.agents.local import LOCAL, LocalAgent
from coldaisle.drivers.agents.protocol import Command
from coldaisle.safety.lease import Claim, Refused
from coldaisle.safety.record import DEPOSED, Entry, Record

_IDENTITY = "gateway"
_HELD = "agent:"
_PATIENCE_S = 5.0
_FENCE = 2**32
"""A release skips this many sequence numbers, so that no command still in flight can follow it."""


def held_key(server: str) -> str:
    return _HELD + server


def identity_of(record: Record) -> tuple[str, int] | None:
    """The gateway's id, and the epoch of its latest run."""
    match record.entries.get(_IDENTITY):
        case None:
            return None
        case {"version": 1, "id": str(gateway), "epoch": int(epoch)}:
            return gateway, epoch
    raise RunError(f"the hand-back record's {_IDENTITY!r} entry is not one this version reads")


def identity_entry(gateway: str, epoch: int) -> dict[str, Entry]:
    return {_IDENTITY: {"version": 1, "id": gateway, "epoch": epoch}}


def raise_epoch(record: Record, at_least: int) -> None:
    """For a record that may be an old copy: the agents may have obeyed later runs than it shows."""
    if identity := identity_of(record):
        record.put_many(identity_entry(identity[0], max(identity[1], at_least)))


def held_agents(record: Record) -> dict[str, str]:
    """The URL of each agent on record, by its server's name."""
    entries = record.entries.items()
    return {k.removeprefix(_HELD): str(e.get("url")) for k, e in entries if k.startswith(_HELD)}


async def release_agents(
    site: Site, record: Record, inside: LocalAgent | None = None, lines: Lines | None = None
) -> list[str]:
    """Restore what was found on every agent on record. Returns what could not be."""
    held, identity = held_agents(record), identity_of(record)
    left = await release_these(site, record, held, identity, inside, lines)
    return [f"{name}: {problem}" for name, problems in left.items() for problem in problems]


async def release_these(
    site: Site,
    record: Record,
    held: dict[str, str],
    identity: tuple[str, int] | None,
    inside: LocalAgent | None = None,
    lines: Lines | None = None,
) -> dict[str, list[str]]:
    """Returns the problems of each server that is not wholly handed back."""
    access = site.agents.model_copy(update={"timeout_s": max(site.agents.timeout_s, _PATIENCE_S)})

    async def release(client: AgentClient, name: str, url: str) -> list[str]:
        try:
            if url == LOCAL:
                left = await _release_local(inside or LocalAgent(name), site.state_dir)
            elif identity is None:
                left = ["the record does not say which gateway held it"]
            else:
                left = await _release_remote(client.remote(url), record, *identity)
        except (AgentError, Refused, InputError, RunError) as error:
            left = [str(error)]
        return left

    async with AgentClient(access, lines) as client:
        results = await asyncio.gather(*(release(client, *item) for item in held.items()))
    left = {name: problems for name, problems in zip(held, results, strict=True) if problems}
    done = [name for name, _ in held.items() & held_agents(record).items() if name not in left]
    # An entry left behind only means that the next release asks that agent again.
    with contextlib.suppress(OSError):
        record.drop_many(map(held_key, done))
    return left


async def _release_local(agent: LocalAgent, state_dir: Path) -> list[str]:
    try:
        agent.activate_in(state_dir)
        return (await agent.hand_back(force=True)).leftovers()
    finally:
        await agent.close()


async def _release_remote(
    agent: RemoteAgent, record: Record, gateway: str, epoch: int
) -> list[str]:
    report = await agent.report()
    if not report.active:
        return ["its agent is not active: run `coldaisle agent --release --force` there"]
    if report.gateway != gateway or (report.held and report.epoch > epoch):
        return []  # Another gateway, or a later run of this one, has taken over whatever was ours.
    stamp = report.session, report.clock_s, 2 * _PATIENCE_S
    claim = Claim(gateway, epoch, report.sequence + _FENCE, *stamp)
    try:
        report = await agent.command(Command(1, claim, {}, release=True), record.may_write)
    except Withheld:
        return [DEPOSED]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_S):
            while report.outstanding:
                await asyncio.sleep(0.25)
                report = await agent.report()
    return report.leftovers()

"""A whole replay: the steps, handed to their consumers."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from coldaisle.config.errors import InputError
from coldaisle.config.site import Site
from coldaisle.drivers.logs import Description, LogOptions, open_logs
from coldaisle.journal.store import is_journal
from coldaisle.replay.out import write_series, write_steps
from coldaisle.replay.site import seat
from coldaisle.replay.steps import Step, batches, journal_steps, log_steps
from coldaisle.replay.summary import Summary

Progress = Callable[[str, float | None], None]
"""Told the stage, and the share of it that is done where that is known."""

_OPEN_LOOP = "a log cannot answer a command, so each decision starts from what really happened"
_NO_ROLES = "with no GPU log, and no --map onto the points of a --config file, nothing was decided"


def replay(
    paths: Sequence[Path],
    options: LogOptions,
    site: Site | None,
    out: BinaryIO | None,
    progress: Progress,
) -> dict[str, Any]:
    """The summary, as plain data. Raises InputError."""
    if any(map(_is_journal, paths)):
        if len(paths) > 1 or site or options != LogOptions():
            raise InputError(
                "a journal holds its own site and times: replay it alone, with --out at most"
            )
        steps = journal_steps(paths[0])
        summary = _consume(steps, out, None, lambda _: progress("Replaying", None))
        return summary.as_json(None)

    with open_logs(paths, options, lambda share: progress("Reading", share)) as logs:
        log = logs.description
        _require_heat_and_power(log)
        seating = seat(log, site)
        if not log.gpus and out:
            write_series(out, logs)
        if not (log.gpus or seating.layout.zones):
            return Summary().as_json(log, (_NO_ROLES,))
        summary = _consume(
            log_steps(logs, seating),
            out if log.gpus else None,
            log.step_s,
            lambda time_s: progress("Replaying", time_s / max(log.duration_s, 1)),
        )
        return summary.as_json(log, (*seating.notes, _OPEN_LOOP))


def _is_journal(path: Path) -> bool:
    try:
        return path.is_file() and is_journal(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _require_heat_and_power(log: Description) -> None:
    for quantity, field in (("temp_c", "temperature.gpu"), ("power_w", "power.draw")):
        if log.gpus and quantity not in log.quantities:
            raise InputError(
                f"{log.files[0].path}: no column gives the GPUs' {field}. Name it with --columns "
                f"or --map 'COLUMN={field}', or add the file that has it"
            )


def _consume(
    steps: Iterable[Step],
    out: BinaryIO | None,
    step_s: float | None,
    reached: Callable[[float], None],
) -> Summary:
    summary = Summary()
    for batch in batches(steps):
        if out:
            write_steps(out, batch, header=not summary.steps)
        summary.add(batch, step_s)
        reached(summary.duration_s)
    return summary

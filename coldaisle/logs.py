"""The program's own log: one line for each event, on standard error."""

import logging
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import structlog
from structlog.typing import Processor

# The drivers report a fault once, with its site-file key. These would repeat it at every poll.
_LIBRARY_LEVELS = {
    "pymodbus": logging.CRITICAL + 1,
    "bacpypes3": logging.CRITICAL + 1,
    "aiohttp": logging.CRITICAL,
}


class _Stderr:
    def msg(self, line: str) -> None:
        # A closed terminal or a full disk must not interrupt control, least of all a hand-back.
        with suppress(OSError):
            sys.stderr.write(line + "\n")

    debug = info = warning = error = critical = msg


def configure_logging(json: bool = False) -> None:
    """Send structlog's events and other libraries' warnings to stderr, as text or JSON lines."""
    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso" if json else "%Y-%m-%d %H:%M:%SZ"),
    ]
    render: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if json
        else [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    )
    structlog.configure(
        processors=[*stamps, *render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Stderr(),
    )

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name, level in _LIBRARY_LEVELS.items():
        logging.getLogger(name).setLevel(level)


def describe(error: BaseException) -> str:
    """An unexpected error in one line, with enough of its origin for a bug report."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    frames = reversed(traceback.extract_tb(error.__traceback__, limit=-4))
    return f"{error!r} at {' < '.join(f'{Path(f.filename).name}:{f.lineno}' for f in frames)}"

"""Spans and moments as they are typed. A time with no offset is UTC."""

import re
import sys
import time
from datetime import UTC, datetime

from coldaisle.config.errors import InputError

_CLOCK = "a time such as 2026-03-01T08:00 (UTC unless it has an offset)"
PAST_HELP = f"{_CLOCK}, or 30m, 2h, 7d ago."
FUTURE_HELP = f"{_CLOCK}, or 45m, 1h30m from now."
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"{_NUMBER}\s*(min|m|s|h|d)\s*")


def span_s(flag: str, text: str) -> float:
    """A bare number is seconds."""
    seconds = _span_s(f"{text}s" if re.fullmatch(_NUMBER, text.strip()) else text)
    if seconds is None:
        raise InputError(f"{flag} {text!r}: give a span such as 3600, 90m, 1h30m or 2d")
    return seconds


def past_s(flag: str, text: str) -> float:
    ago_s = _span_s(text.strip().lower().removesuffix("ago"))
    return _moment_s(flag, text, PAST_HELP) if ago_s is None else time.time() - ago_s


def future_s(flag: str, text: str, now_s: float) -> float:
    wait_s = _span_s(text.strip().removeprefix("+"))
    return _moment_s(flag, text, FUTURE_HELP) if wait_s is None else now_s + wait_s


def _span_s(text: str) -> float | None:
    """Each number needs its unit: a bare one could as well be a date or an hour of the day."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART.pattern})+", text):
        return None
    return sum(float(number) * _UNIT_S[unit] for number, unit in _PART.findall(text))


def _moment_s(flag: str, text: str, forms: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise InputError(f"{flag} {text!r}: give {forms}") from None
    if moment.tzinfo is None and time.localtime().tm_gmtoff:
        hint = f"for local time, add an offset such as {time.strftime('%z')}"
        print(f"{flag} {text!r} is taken as UTC; {hint}.", file=sys.stderr)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

"""Server names by range: "gpu[01-03,7]" is gpu01, gpu02, gpu03 and gpu7."""

import itertools
import math
import re

MAX_SERVERS = 100_000
_ITEM = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def expand_names(pattern: str) -> list[str]:
    """Raises ValueError for a malformed pattern, or one of more than MAX_SERVERS names."""
    if _ITEM.sub("", pattern).strip(", \t\n") or not _ITEM.search(pattern):
        raise ValueError(f"{pattern!r} is not a name or a range such as gpu[01-16]")
    names: list[str] = []
    for item in _ITEM.findall(pattern):
        pieces = re.split(r"\[([^\]]*)\]", item)
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        _check_count(len(names) + math.prod(map(len, choices)))
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(spans: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        match = _SPAN.fullmatch(span)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"[{spans}] is not a rising range such as [01-16]")
        values = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_count(len(numbers) + len(values))
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_SERVERS:
        raise ValueError(f"more than {MAX_SERVERS:,} servers")

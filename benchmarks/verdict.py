"""How a benchmark that has targets ends."""

import sys
from itertools import pairwise

MOST_GROWTH = 1.2
"""Ten times the GPUs may cost twelve times the time."""


def scaling(times):
    """The targets on growth, given a time for each size of hall."""
    met = {}
    for (few, short), (many, long) in pairwise(sorted(times.items())):
        print(f"{many:,} GPUs take {long / short:.1f} times as long as {few:,}")
        met[f"growth up to {many:,} GPUs"] = long / short <= MOST_GROWTH * many / few
    return met


def end(met):
    missed = [name for name, is_met in met.items() if not is_met]
    print(f"Missed: {', '.join(missed)}" if missed else f"All {len(met)} targets are met")
    sys.exit(bool(missed))

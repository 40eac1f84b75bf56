"""Load and latency from each serving engine's /metrics page."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
from yarl import URL

from coldaisle.config.compute import Pool
from coldaisle.config.layout import Layout
from coldaisle.drivers.base import Clock
from coldaisle.drivers.exposition import MAX_PAGE_BYTES, Picker
from coldaisle.drivers.faults import Faults
from coldaisle.drivers.polling import HttpClient, NoAnswerError, ScrapeError, poll_forever
from coldaisle.drivers.probe import ProbeResult
from coldaisle.models.snapshot import LatencyCounters, Quality, Snapshot

# For each reading, the metrics that can supply it, best first. Another engine is more names here.
_TOTALS = {
    "running": ("vllm:num_requests_running",),
    "waiting": ("vllm:num_requests_waiting",),
    "prompt_tokens": ("vllm:prompt_tokens_total",),
    "output_tokens": ("vllm:generation_tokens_total",),
}
_HISTOGRAMS = {
    "ttft": ("vllm:time_to_first_token_seconds",),
    "tpot": (
        "vllm:request_time_per_output_token_seconds",
        "vllm:inter_token_latency_seconds",
        "vllm:time_per_output_token_seconds",
    ),
}

_PICKER = Picker(
    [name for names in _TOTALS.values() for name in names]
    + [
        name + end
        for names in _HISTOGRAMS.values()
        for name in names
        for end in ("_bucket", "_sum")
    ]
)
_COUNTERS = tuple(field.name for field in fields(LatencyCounters))


@dataclass(frozen=True)
class EnginePage:
    """Summed over the engines behind one page. What the page lacks is left out."""

    totals: dict[str, float]
    histograms: dict[str, tuple[float, ...]]
    """Each in the order of `LatencyCounters`."""


def read_engine_page(page: bytes, pool: Pool | None) -> EnginePage:
    """Raises ScrapeError."""
    sums: dict[str, float] = defaultdict(float)
    buckets: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, labels, value in _PICKER.samples(page):
        if not 0 <= value < 1e18:
            raise ScrapeError(f"{name} is {value}")
        if name.endswith("_bucket"):
            buckets[name.removesuffix("_bucket")][labels.get("le", "")] += value
        else:
            sums[name] += value
    if not sums:
        raise ScrapeError("the page has no vllm: metrics; is vLLM run with --disable-log-stats?")

    totals, histograms = {}, {}
    for reading, names in _TOTALS.items():
        if name := next((name for name in names if name in sums), ""):
            totals[reading] = sums[name]
    objectives_s = {"ttft": pool.ttft_s, "tpot": pool.tpot_s} if pool else {}
    for reading, objective_s in objectives_s.items():
        if name := next((name for name in _HISTOGRAMS[reading] if name in buckets), ""):
            try:
                histograms[reading] = _cut_down(buckets[name], sums.get(f"{name}_sum"), objective_s)
            except ValueError:
                raise ScrapeError(f"{name} is not a whole histogram") from None
    return EnginePage(totals, histograms)


def _cut_down(
    buckets: dict[str, float], sum_s: float | None, objective_s: float
) -> tuple[float, ...]:
    under = {0.0: 0.0} | {float(edge): count for edge, count in buckets.items()}
    counts = [under[edge] for edge in sorted(under)]
    whole = math.inf in under and all(edge >= 0 for edge in under) and counts == sorted(counts)
    if sum_s is None or not whole:
        raise ValueError
    count = under[math.inf]
    lower_s = max(edge for edge in under if edge <= objective_s)
    upper_s = min(edge for edge in under if edge >= objective_s)
    return count, sum_s, lower_s, count - under[lower_s], upper_s, count - under[upper_s]


class ServingSource:
    """`port_offset` says how far above its usual port an instance's present variant listens."""

    def __init__(
        self, layout: Layout, clock: Clock, port_offset: Callable[[int], int] = lambda _: 0
    ) -> None:
        self._layout, self._clock, self._port_offset = layout, clock, port_offset
        count = len(layout.instances)
        self._taken_s = np.full(count, -np.inf)
        self._quality = np.full(count, Quality.MISSING, np.uint8)
        self._totals = {reading: np.full(count, np.nan) for reading in _TOTALS}
        self._histograms = {name: np.full((count, len(_COUNTERS)), np.nan) for name in _HISTOGRAMS}
        self._faults = Faults("serving_fault")

    async def run(self) -> None:
        site = self._layout.site
        async with HttpClient(site.engines) as client:
            polls = [partial(self._poll, client, i) for i in range(len(self._layout.instances))]
            await poll_forever([(site.control.period_s, poll) for poll in polls])

    def fill(self, snapshot: Snapshot) -> None:
        serving = snapshot.serving
        serving.age_s[:] = np.maximum(snapshot.time_s - self._taken_s, 0.0)
        serving.quality[:] = self._quality
        for reading, values in self._totals.items():
            getattr(serving, reading)[:] = values
        for reading, table in self._histograms.items():
            for counter, values in zip(_COUNTERS, table.T, strict=True):
                getattr(getattr(serving, reading), counter)[:] = values

    async def _poll(self, client: HttpClient, i: int) -> None:
        try:
            page = await _scrape(client, self._layout, i, self._port_offset(i))
        except ScrapeError as error:
            self._faults.report(_key(self._layout, i), str(error))
            if not isinstance(error, NoAnswerError):
                self._keep(i, EnginePage({}, {}), Quality.FAULT)
        else:
            self._faults.report(_key(self._layout, i), None)
            self._keep(i, page, Quality.GOOD)
            self._taken_s[i] = self._clock()

    def _keep(self, i: int, page: EnginePage, quality: Quality) -> None:
        self._quality[i] = quality
        for reading, values in self._totals.items():
            values[i] = page.totals.get(reading, np.nan)
        for reading, table in self._histograms.items():
            table[i] = page.histograms.get(reading, np.nan)


async def probe_serving(layout: Layout) -> list[ProbeResult]:
    async def probe(i: int) -> ProbeResult:
        try:
            page = await _scrape(client, layout, i)
        except ScrapeError as error:
            return ProbeResult(_key(layout, i), "", None, False, str(error))
        raw = ", ".join(f"{name} {value:.0f}" for name, value in page.totals.items())
        found = page.totals.keys() | page.histograms.keys()
        absent = [names[0] for name, names in (_TOTALS | _HISTOGRAMS).items() if name not in found]
        note = f"not read: {', '.join(absent)}" if absent else ""
        return ProbeResult(_key(layout, i), raw, None, True, note)

    async with HttpClient(layout.site.engines) as client:
        return await asyncio.gather(*map(probe, range(len(layout.instances))))


async def _scrape(client: HttpClient, layout: Layout, i: int, port_offset: int = 0) -> EnginePage:
    instance = layout.instances[i]
    pool = layout.site.pools.get(layout.servers[instance.server].group.pool or "")
    url = URL(instance.metrics_url)
    url = url.with_port((url.port or 0) + port_offset) if port_offset else url
    return read_engine_page(await client.get(str(url), MAX_PAGE_BYTES), pool)


def _key(layout: Layout, i: int) -> str:
    return f"servers.{layout.instances[i].name}.metrics"

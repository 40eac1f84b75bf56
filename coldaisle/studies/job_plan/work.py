"""A job's own GPUs: which they are, and how they draw and keep their objective at each clock."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from coldaisle.base.arrays import Bools, Floats, Ints, spread
from coldaisle.base.errors import InputError
from coldaisle.config.layout import Layout
from coldaisle.controller.clocks.capacity import Capacity
from coldaisle.controller.jobs import eligible_gpus
from coldaisle.models.beliefs import Beliefs
from coldaisle.models.commands import Job
from coldaisle.models.serving.latency import USUAL_CAUTION, Mix, Objective, Pacing, Reserve


@dataclass(frozen=True)
class JobTerms:
    """A job's objective and the size of its requests. None is as its pool has it."""

    max_slowdown: float = 0.0
    ttft_s: float | None = None
    tpot_s: float | None = None
    prompt_tokens: float = 1000.0
    output_tokens: float = 200.0


@dataclass(frozen=True)
class Speed:
    """The job at one clock."""

    clock: float
    top_w: Floats
    """For each GPU of the hall: what the job's work would draw there at top clock."""
    duration_s: float
    latency_margin: float
    """The share of a latency objective that is left, or the slowdown that is left."""
    tpot_s: float | None = None
    most_requests_per_s: float | None = None


def place(job: Job, layout: Layout) -> Bools:
    """Whole servers or instances, dealt evenly over the zones and budgets that it may use."""
    eligible = np.flatnonzero(eligible_gpus(job, layout))
    piece = (layout.gpu_instance if job.pool else layout.gpu_server)[eligible]
    _, first, of_gpu = np.unique(piece, return_index=True, return_inverse=True)
    server = layout.gpu_server[eligible[first]]
    rows = np.array((layout.gpu_zone[eligible[first]], layout.server_budget[server]))
    turn = _turns(np.unique(rows, axis=1, return_inverse=True)[1])
    order = np.lexsort((of_gpu, turn[of_gpu]))
    if job.pool and np.isin(piece[order[job.gpus :]], piece[order[: job.gpus]]).any():
        size = (piece == piece[order[job.gpus]]).sum()
        raise InputError(f"gpus: {job.gpus:,} is not a whole number of instances of {size} GPUs")
    return np.isin(np.arange(layout.gpu_count), eligible[order[: job.gpus]])


def _turns(row: Ints) -> Floats:
    """How far along its row each piece is, from 0 to 1."""
    count, order = np.bincount(row), np.argsort(row, kind="stable")
    rank = np.empty(len(row))
    rank[order] = np.arange(len(row)) - (np.cumsum(count) - count)[row[order]]
    turn: Floats = (rank + 0.5) / count[row]
    return turn


def speeds(
    job: Job, terms: JobTerms, layout: Layout, beliefs: Beliefs, mine: Bools
) -> Iterator[Speed]:
    """From the top clock down to the knee, in the steps that its first GPU takes."""
    first = mine.argmax()
    step = layout.gpu_step_mhz[first] / layout.gpu_max_mhz[first]
    clocks = np.arange(1, beliefs.curve.knee_clock[mine].max(), -step).tolist()
    clocks = clocks if layout.gpu_clock_enabled[mine].all() else [1.0]
    if job.pool:
        yield from _serving(job, terms, layout, beliefs, mine, clocks)
        return
    top_w = np.maximum(job.load * layout.gpu_max_w, layout.gpu_idle_w)
    # Opaque work may be wholly compute-bound, and so slow as 1/clock.
    for clock in clocks:
        yield Speed(clock, top_w, job.duration_s / clock, terms.max_slowdown - (1 / clock - 1))


def _serving(
    job: Job, terms: JobTerms, layout: Layout, beliefs: Beliefs, mine: Bools, clocks: list[float]
) -> Iterator[Speed]:
    count, used = len(layout.instances), np.unique(layout.gpu_instance[mine])
    given = {"ttft_s": terms.ttft_s, "tpot_s": terms.tpot_s}
    asked = {key: np.full(count, value) for key, value in given.items() if value}
    objective = replace(Objective.of(layout), **asked)
    mix = Mix(np.full(count, terms.prompt_tokens), np.full(count, terms.output_tokens))
    reserve = Reserve(USUAL_CAUTION, peers=len(used), period_s=layout.site.control.period_s)
    tokens_per_s = job.requests_per_s / len(used) * mix.output_tokens
    pacing = Pacing.at(beliefs.engine, mix, np.outer(clocks, np.ones(count)))
    batch = pacing.steady_batch(tokens_per_s)
    # However loose the objective, a queue that only grows will miss it.
    occupied = tokens_per_s * pacing.token_s_per_request
    strain = np.maximum(pacing.strain(objective, reserve, batch), occupied)[:, used].max(axis=1)
    tpot_s = pacing.tpot_s(batch)[:, used].max(axis=1)
    each_most = Capacity.of(pacing, objective, reserve).requests_per_s[:, used].min(axis=1)
    drawn = beliefs.power.mean(pacing, batch) / beliefs.power.share(pacing.clock)
    for i, clock in enumerate(clocks):
        top_w = spread(drawn[i], layout.gpu_instance) * layout.gpu_max_w
        yield Speed(
            clock, top_w, job.duration_s, 1 - strain[i], tpot_s[i], len(used) * each_most[i]
        )

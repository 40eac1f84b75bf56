"""Latency of a continuously batching engine, by clock and load.

An iteration is one decode step for the whole batch, plus the prefill of any new prompts. Prefill
is compute-bound and goes as 1/clock. Decode is memory-bound, and slows only near the knee.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from coldaisle.config.arrays import Floats, Ints
from coldaisle.config.layout import Layout

_DECODE_EXPONENT = 5
# Second moment of prompt length over its squared mean. Engines do not report it.
_PROMPT_SCATTER = 2.0
_CLOCK_GRID = np.linspace(0, 1, 16)[:, None]
_MAX_UTILISATION = 0.98


@dataclass(frozen=True)
class _PerInstance:
    def take(self, index: Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class Engine(_PerInstance):
    prefill_s_per_token: Floats
    decode_s: Floats
    decode_s_per_request: Floats
    slowdown_at_knee: Floats
    knee_clock: Floats

    @classmethod
    def prior(cls, layout: Layout) -> Self:
        """For each instance, as the site file gives it."""
        models = [pool.model for pool in layout.site.pools.values()]
        pool = layout.instance_pool
        first_gpu = np.array([instance.slots.start for instance in layout.instances], np.int64)
        return cls(
            np.array([m.prefill_ms_per_token / 1e3 for m in models])[pool],
            np.array([m.decode_ms / 1e3 for m in models])[pool],
            np.array([m.decode_ms_per_request / 1e3 for m in models])[pool],
            np.array([m.decode_slowdown_at_knee for m in models])[pool],
            layout.per_gpu(lambda gpu: gpu.model.knee_clock)[first_gpu],
        )

    def knee_nearness(self, clock: Floats) -> Floats:
        """0 at top clock and 1 at the knee: ((1 - f) / (1 - f_knee))⁵."""
        nearness: Floats = ((1 - clock) / (1 - self.knee_clock)) ** _DECODE_EXPONENT
        return nearness

    def step_s(self, clock: Floats, batch: Floats) -> Floats:
        stretch = 1 + self.slowdown_at_knee * self.knee_nearness(clock)
        return (self.decode_s + self.decode_s_per_request * batch) * stretch


@dataclass(frozen=True)
class Mix(_PerInstance):
    """The mean request."""

    prompt_tokens: Floats
    output_tokens: Floats


@dataclass(frozen=True)
class Objective(_PerInstance):
    ttft_s: Floats
    ttft_prefill_multiple: Floats
    tpot_s: Floats

    @classmethod
    def of(cls, layout: Layout) -> Self:
        pools = layout.site.pools.values()
        return cls(
            np.array([pool.ttft_s for pool in pools]),
            np.array([pool.ttft_prefill_multiple for pool in pools]),
            np.array([pool.tpot_s for pool in pools]),
        ).take(layout.instance_pool)


def clock_grid(engine: Engine) -> Floats:
    """Candidate clocks from the knee to the top: one row each, one column for each instance."""
    return engine.knee_clock + (1 - engine.knee_clock) * _CLOCK_GRID


def token_time_s(engine: Engine, mix: Mix, clock: Floats, batch: Floats) -> tuple[Floats, Floats]:
    """Mean time per token, and the part of it that is others' prefill.

    A batch of B requests of n tokens is renewed at B / n requests a step, each with prefill S:

        TPOT = step(f, B) + B S(f) / n
    """
    prefill_s = batch * (engine.prefill_s_per_token * mix.prompt_tokens / mix.output_tokens) / clock
    return engine.step_s(clock, batch) + prefill_s, prefill_s


def steady_batch(engine: Engine, mix: Mix, clock: Floats, requests_per_s: Floats) -> Floats:
    """Little's law, B = λ n TPOT(B), solved for B. Very large once the engine cannot keep up."""
    tokens_per_s = requests_per_s * mix.output_tokens
    empty_s = engine.step_s(clock, np.zeros(1))
    per_request_s = token_time_s(engine, mix, clock, np.ones(1))[0] - empty_s
    spare = np.maximum(1 - tokens_per_s * per_request_s, 1 - _MAX_UTILISATION)
    return tokens_per_s * empty_s / spare


def strain(
    engine: Engine, mix: Mix, objective: Objective, caution: Floats, clock: Floats, batch: Floats
) -> Floats:
    """An unlucky request's latency over its objective: at most 1 keeps the objective.

    Unlucky is `caution` spreads above the mean. A request meets about B prefills in its life, so
    its time per token scatters by S √(c B) / n, where c is the prompts' scatter. Its first token
    waits as in an M/G/1 queue, c S ρ / 2(1 - ρ), and is tightest for the longest prompt that has
    no extra allowance.
    """
    tpot_s, prefill_part_s = token_time_s(engine, mix, clock, batch)
    step_s = tpot_s - prefill_part_s
    unloaded_s = engine.prefill_s_per_token * mix.prompt_tokens
    prompt_s = unloaded_s / clock
    tpot_spread_s = prompt_s * np.sqrt(_PROMPT_SCATTER * batch) / mix.output_tokens

    # ρ / (1 - ρ) is prefill time over decode time.
    wait_s = _PROMPT_SCATTER / 2 * prompt_s * prefill_part_s / step_s
    allowance = np.maximum(objective.ttft_prefill_multiple, 1e-9)
    tightest_s = np.minimum(objective.ttft_s / allowance, 4 * unloaded_s)
    ttft_s = tightest_s / clock + 2 * step_s + caution / 2 * wait_s
    return np.maximum(
        (tpot_s + caution * tpot_spread_s) / objective.tpot_s, ttft_s / objective.ttft_s
    )


def slowest_clock(grid: Floats, strains: Floats) -> Floats:
    """Where each column's strain falls to 1: the knee if it always holds, the top if never."""
    above, below = strains[:-1], strains[1:]
    failing = np.clip((above - 1) / np.maximum(above - below, 1e-12), 0, 1)
    clock: Floats = grid[0] + failing.sum(axis=0) * (grid[1] - grid[0])
    return np.minimum(clock, 1.0)

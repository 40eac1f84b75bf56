"""Routers and model variants: the means by which serving is steered."""

from coldaisle.config.section import Fraction, NonNegative, Positive, Section


class Router(Section):
    socket: str | None = None
    """HAProxy's runtime API at `level admin`: a path, or `host:port`."""


class Variant(Section):
    """Times and power are relative to the pool's usual model, which is variant 0."""

    name: str
    prefill_time: Positive = 1.0
    decode_time: Positive = 1.0
    power: Positive = 1.0
    quality: Fraction
    switch_s: NonNegative = 10.0
    """Once drained."""

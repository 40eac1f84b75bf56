"""Request traces, rate files and weather files, which drive the simulated hall."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coldaisle.config.arrays import Floats, Ints


@dataclass(frozen=True)
class Trace:
    time_s: Floats
    prompt_tokens: Ints
    output_tokens: Ints


@dataclass(frozen=True)
class Series:
    time_s: Floats
    value: Floats

    def at(self, time_s: Floats) -> Floats:
        return np.interp(time_s, self.time_s, self.value, period=self.time_s[-1] + self.time_s[1])


def read_trace(path: Path) -> Trace:
    import polars as pl

    if path.suffix == ".jsonl":
        rows = pl.read_ndjson(path)
        time_s = rows[:, 0].to_numpy() / 1e3
    else:
        rows = pl.read_csv(path, try_parse_dates=True)
        time_s = rows[:, 0].dt.epoch("us").to_numpy() / 1e6
    return Trace(time_s - time_s[0], rows[:, 1].to_numpy(), rows[:, 2].to_numpy())


def read_rates(path: Path) -> Series:
    rows = np.loadtxt(path, delimiter=",", skiprows=1)
    return Series(*rows[rows[:, 1] > 0].T)


def read_weather(path: Path) -> Series:
    value = np.loadtxt(path, delimiter=",", skiprows=1)[:, 3]
    return Series(np.arange(len(value)) * 3600.0, value)

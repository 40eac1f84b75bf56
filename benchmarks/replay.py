"""The time and memory of `coldaisle replay` on a generated nvidia-smi log at 1 Hz.

Usage: python benchmarks/replay.py [--gpus 256] [--hours 24] [--out] [--read-only]

The log is written to TMPDIR: 1.7 GB for a day of 256 GPUs. Each measurement is a fresh process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

READ = """
import sys, pathlib
from coldaisle.drivers.logs import open_logs
with open_logs([pathlib.Path(sys.argv[1])]) as logs:
    sum(1 for _ in logs.chunks())
"""


def write_log(path, gpus, hours):
    """Each GPU changes its load every few minutes, and heats through one 30 s pole."""
    rng = np.random.default_rng(0)
    k_per_w, sink_c = rng.uniform(0.03, 0.05, gpus), np.full(gpus, 35.0)
    seconds = round(hours * 3600)
    with path.open("wb") as file:
        for first in range(0, seconds, 300):
            count = min(300, seconds - first)
            power_w = rng.uniform(100, 690, gpus) + rng.normal(0, 4, (count, gpus))
            temp_c = np.empty_like(power_w)
            for i in range(count):
                sink_c += (28 + k_per_w * power_w[i] - sink_c) / 30
                temp_c[i] = sink_c + 0.025 * power_w[i]
            gpu = np.tile(np.arange(gpus), count)
            time_ms = (1_780_000_000 + first + np.arange(count).repeat(gpus)) * 1000 + gpu % 8
            pl.DataFrame(
                {"t": time_ms, "gpu": gpu, "c": temp_c.ravel().round(), "w": power_w.ravel()}
            ).select(
                pl.from_epoch("t", "ms").dt.strftime("%Y/%m/%d %H:%M:%S%.3f").alias("timestamp"),
                pl.format(" node{}", pl.col("gpu") // 8).alias(" hostname"),
                pl.format(" {}", pl.col("gpu") % 8).alias(" index"),
                pl.lit(" NVIDIA H200").alias(" name"),
                pl.format(" {}", pl.col("c").cast(pl.Int32)).alias(" temperature.gpu"),
                pl.format(" {} W", pl.col("w").round(2)).alias(" power.draw [W]"),
                pl.lit(" 1980 MHz").alias(" clocks.sm [MHz]"),
                pl.lit(" 98 %").alias(" utilization.gpu [%]"),
            ).write_csv(file, include_header=first == 0)


def measure(name, *arguments):
    started_s = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    print(
        f"{name:<14} {time.monotonic() - started_s:7.1f} s wall "
        f"{usage.ru_utime + usage.ru_stime:7.1f} s CPU {usage.ru_maxrss / 1024:6.0f} MB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=256)
    parser.add_argument("--hours", type=float, default=24)
    parser.add_argument("--out", action="store_true", help="also measure with --out")
    parser.add_argument("--read-only", action="store_true", help="measure only the reader")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "smi.csv")
        write_log(log, args.gpus, args.hours)
        print(f"{args.gpus} GPUs, {args.hours:g} h, {log.stat().st_size / 1e6:,.0f} MB")
        measure("reader", "-c", READ, log)
        replay = ("-m", "coldaisle", "replay", log, "--json")
        if not args.read_only:
            measure("replay", *replay)
        if args.out:
            measure("replay --out", *replay, "--out", Path(folder, "out.csv"))


if __name__ == "__main__":
    main()

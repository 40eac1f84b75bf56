"""Small logs written on the spot, and read back whole."""

from types import SimpleNamespace

import numpy as np

from coldaisle.drivers.logs import ColumnMap, LogOptions, open_logs

EPOCH_S = 1_780_000_000  # 2026-05-28 20:26:40 UTC


def write(folder, content, name="log.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(*paths, maps=(), columns="", **options):
    """The description's fields, with every chunk joined as `time_s`, `gpu`, `age_s`, `values`."""
    options = LogOptions(
        columns=tuple(filter(None, columns.split(","))),
        maps=tuple(map(ColumnMap.parse, maps)),
        **options,
    )
    with open_logs(paths, options) as logs:
        log, chunks = logs.description, list(logs.chunks())
    return SimpleNamespace(
        **vars(log),
        skipped=log.skipped,
        names=[gpu.name for gpu in log.gpus],
        why={s.reason: (s.rows, s.first_line) for file in log.files for s in file.skipped},
        notes=" ".join(note for file in log.files for note in file.notes),
        time_s=np.concatenate([chunk.time_s for chunk in chunks]).tolist(),
        gpu={q: np.concatenate([chunk.gpu[q] for chunk in chunks]) for q in log.quantities},
        age_s=np.concatenate([chunk.age_s for chunk in chunks]),
        values=np.concatenate([chunk.series for chunk in chunks]),
    )


def heating(seconds, watts, k_per_w=0.06, gpu=0):
    """Rows for `table`, of a GPU with one 30 s pole. `watts` is a function of time."""
    sink_c = 30 + k_per_w * watts(0) / 2
    for t in range(seconds):
        power_w = watts(t) + t % 3
        sink_c += (30 + k_per_w * power_w / 2 - sink_c) / 30
        yield EPOCH_S + t, gpu, round(sink_c + k_per_w * power_w / 2), power_w


def table(rows, header="timestamp,gpu,temp_c,power_w"):
    return "".join(",".join(map(str, row)) + "\n" for row in [(header,), *rows])

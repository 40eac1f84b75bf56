"""The three shapes of table: a row per GPU, a row per point, and a column per series."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from coldaisle.drivers.logs.columns import find_columns, find_map, gpu_unit, with_names
from coldaisle.drivers.logs.findings import LINE, Findings
from coldaisle.drivers.logs.numbers import in_base_unit, is_decimal_comma, read_numbers, unit_in
from coldaisle.drivers.logs.options import MAX_GPUS, LogOptions, stem
from coldaisle.drivers.logs.table import Table
from coldaisle.drivers.logs.text import Progress
from coldaisle.drivers.logs.timeline import IDENTITY, TIME, Timeline
from coldaisle.drivers.logs.vocabulary import (
    QUANTITY_UNITS,
    UNITS,
    GpuId,
    gpu_index,
    meaning_of,
    split_series,
    unit_named,
)

SLOT, VALUE = "slot", "value"
MAX_SERIES = 10_000
_THERMAL_SLOWDOWN_BITS = 0x60
# Outside these a value is a sentinel or a misread, whatever the GPU.
_POSSIBLE = {"C": (-60, 200), "W": (0, 10_000), "MHz": (0, 10_000), "%": (0, 100), None: (0, 1e6)}
_FIELD_BY_UNIT = {"C": "temp_c", "W": "power_w", "MHz": "clock_mhz", "%": "utilisation"}


@dataclass(frozen=True)
class Point:
    name: str
    unit: str | None
    target: str | None


class Samples:
    """One file's samples, as frames of LINE, TIME, SLOT and either GPU quantities or VALUE.

    A slot is an index into `gpus` or `points`, which grow as the file is read.
    """

    def __init__(self, table: Table, options: LogOptions, findings: Findings) -> None:
        if table.sample.is_empty():
            raise findings.error("it has no rows of data")
        self._options, self._findings = options, findings
        cells = table.sample.drop(LINE).unpivot()["value"].head(100_000)
        self._comma = is_decimal_comma(cells, table.separator, options, findings)
        self._table = table = with_names(table, options, self._comma, findings)
        self._columns = find_columns(table, options, self._comma, findings)
        self._timeline = Timeline(table, self._columns, self._comma, options, findings)
        self.basis = self._timeline.basis
        self.gpus: dict[GpuId, int] = {}
        self.points: dict[Point, int] = {}
        self._series: dict[str, tuple[str | None, int, str | None]] = {}

        fields = self._columns.fields
        self._labels = {key: fields[key] for key in (*IDENTITY, "point", "unit") if key in fields}
        self._long = "value" in fields and bool(self._labels.keys() - {"unit"})
        others = [i for i, n in enumerate(table.names) if n and i not in self._timeline.columns]
        if self._columns.per_gpu:
            used = {key: i for key, i in fields.items() if key in (*IDENTITY, *QUANTITY_UNITS)}
            findings.columns |= {key: table.names[i] for key, i in used.items()}
            self._wide = [
                i
                for i in others
                if i not in used.values() and find_map(options, findings, table.names[i], False)
            ]
            self._wanted = {*used.values(), *self._columns.slowdowns, *self._wide}
        elif self._long:
            self._wide, self._wanted = [], {*self._labels.values(), fields["value"]}
        else:
            self._wide = [i for i in others if self._could_be_series(i)]
            self._wanted = set(self._wide)
        if not self._wanted:
            raise findings.error("no column holds readings: name the columns with --columns")

    def _could_be_series(self, column: int) -> bool:
        cells = self._table.sample[str(column)].drop_nulls()
        blank = cells.str.contains(r"(?i)^\W*(null|nan|n/?a|none|undefined|)\W*$").all()
        return blank or read_numbers(cells, self._comma)["number"].count() > 0

    def frames(self, progress: Progress | None) -> Iterator[pl.DataFrame]:
        wanted = sorted({*self._wanted, *self._timeline.columns})
        for cells in self._table.blocks(wanted, self._findings, progress):
            block = self._timeline.stamp(cells)
            if block.is_empty():
                continue
            if self._columns.per_gpu:
                yield from self._gpu_rows(block)
            elif self._long:
                yield from self._point_rows(block)
            else:
                yield from self._series_columns(block)

    def _gpu_slot(self, gpu: GpuId) -> int:
        if len(self.gpus) >= MAX_GPUS:
            raise self._findings.error(f"it names more than {MAX_GPUS:,} GPUs: check --columns")
        return self.gpus.setdefault(gpu, len(self.gpus))

    def _texts(self, keys: tuple[str, ...]) -> list[pl.Expr]:
        return [
            pl.col(str(self._labels[key])).cast(pl.String).fill_null("").alias(key)
            for key in keys
            if key in self._labels
        ]

    def _gpu_rows(self, block: pl.DataFrame) -> Iterator[pl.DataFrame]:
        fields, findings = self._columns.fields, self._findings
        ids = block.select(self._texts(IDENTITY))
        if not {"index", "uuid"} & set(ids.columns):
            ids = pl.DataFrame([*ids, pl.Series("index", self._timeline.turns(block), pl.String)])
        distinct = ids.unique(maintain_order=True)
        slots = []
        for row in distinct.iter_rows(named=True):
            gpu = GpuId(**{key: "" if "N/A" in text else text for key, text in row.items()})
            whole = (gpu.index or gpu.uuid) and not gpu.index.startswith(("GPU-I:", "GPU-CI:"))
            slots.append(
                self._gpu_slot(replace(gpu, index=gpu_index(gpu.index))) if whole else None
            )
        known = distinct.with_columns(pl.Series(SLOT, slots, pl.Int32))
        block = block.with_columns(
            ids.join(known, ids.columns, "left", maintain_order="left")[SLOT]
        )
        block = findings.keep(block, pl.col(SLOT).is_not_null(), "no whole GPU named")
        block = self._timeline.count_off(block, block[SLOT])

        values = {
            field: in_base_unit(
                read_numbers(block[str(fields[field])], self._comma), self._columns.units[field]
            )
            for field in QUANTITY_UNITS
            if field in fields
        }
        frame = self._checked(block.select(LINE, TIME, SLOT).with_columns(**values))
        if self._columns.slowdowns and "throttling" not in values:
            flags = (read_numbers(block[str(i)], self._comma) for i in self._columns.slowdowns)
            active = pl.max_horizontal(pl.lit(flag["number"]) for flag in flags) > 0
            frame = frame.with_columns(throttling=active.cast(pl.Float64))
        main = [field for field in values if field in ("temp_c", "power_w")] or list(values)
        frame = findings.keep(frame, pl.any_horizontal(pl.col(main).is_not_null()), "no reading")
        for field in main:
            findings.blank(f"no usable {field}", frame[LINE].filter(frame[field].is_null()))
        yield frame
        if self._wide:
            once = block.unique([TIME, *map(str, self._wide)], maintain_order=True)
            yield from self._readings(self._melt(once), by_row=False)

    def _checked(self, frame: pl.DataFrame) -> pl.DataFrame:
        """GPU quantities as `GpuReadings` holds them, without impossible values."""
        columns = []
        for field in QUANTITY_UNITS.keys() & frame.columns:
            value = pl.col(field)
            possible = value.is_between(*_POSSIBLE[QUANTITY_UNITS[field]])
            if field == "utilisation":
                value = value / 100
            elif field == "throttling":
                value = (value.cast(pl.Int64, strict=False) & _THERMAL_SLOWDOWN_BITS) > 0
            elif field in ("temp_c", "memory_c"):
                possible &= value != 0  # what drivers report where there is no sensor
            columns.append(pl.when(possible).then(value).cast(pl.Float64).alias(field))
        return frame.with_columns(columns)

    def _melt(self, block: pl.DataFrame) -> pl.DataFrame:
        names = {str(i): self._table.names[i] for i in self._wide}
        if len(set(names.values())) < len(names):
            names = {key: f"{name} (column {int(key) + 1})" for key, name in names.items()}
        cells = block.unpivot(list(names), index=[LINE, TIME], value_name="cell")
        return cells.with_columns(name=pl.col("variable").replace_strict(names))

    def _series_columns(self, block: pl.DataFrame) -> Iterator[pl.DataFrame]:
        block = self._timeline.count_off(block, pl.zeros(len(block), pl.Int32, eager=True))
        yield from self._readings(self._melt(block), by_row=False)

    def _point_rows(self, block: pl.DataFrame) -> Iterator[pl.DataFrame]:
        labels = block.select(self._texts((*IDENTITY, "point", "unit")))
        distinct = labels.unique(maintain_order=True)
        names = pl.Series("name", [_point_name(row) for row in distinct.iter_rows(named=True)])
        names = labels.join(
            distinct.with_columns(names), labels.columns, "left", maintain_order="left"
        )["name"]
        block = self._timeline.count_off(block, names.hash())
        cell = pl.col(str(self._columns.fields["value"]))
        yield from self._readings(block.select(LINE, TIME, names, cell=cell), by_row=True)

    def _readings(self, cells: pl.DataFrame, by_row: bool) -> Iterator[pl.DataFrame]:
        """From LINE, TIME, `name` and `cell`."""
        numbers = read_numbers(cells["cell"], self._comma)
        cells = cells.with_columns(numbers)
        read = cells.filter(pl.col("number").is_not_null())
        if by_row or not self._columns.per_gpu:
            lines = cells[LINE].unique()
            self._findings.skip("no reading", lines.filter(~lines.is_in(read[LINE].implode())))
        firsts = read.group_by("name", maintain_order=True).agg(pl.col("cell").head(200))
        alone = len(self._wide) == 1 or (self._long and len(firsts) == 1)
        for name, examples in firsts.iter_rows():
            if name not in self._series:
                self._series[name] = self._identify(
                    name, pl.Series(examples, dtype=pl.String), alone
                )
        known = pl.DataFrame(
            [(name, *self._series[name]) for name in firsts["name"]],
            {"name": pl.String, "field": pl.String, SLOT: pl.Int32, "stated": pl.String},
            orient="row",
        )
        read = read.join(known, "name", maintain_order="left").drop_nulls("field")
        read = read.with_columns(in_base_unit(read, read["stated"]).alias(VALUE))
        for (field,), part in read.partition_by("field", as_dict=True).items():
            frame = part.select(LINE, TIME, SLOT, pl.col(VALUE).alias(str(field)))
            yield frame if field == VALUE else self._checked(frame).drop_nulls()

    def _identify(
        self, name: str, cells: pl.Series, alone: bool
    ) -> tuple[str | None, int, str | None]:
        """A series' field (VALUE for a facility point, None to ignore it), slot and unit."""
        findings = self._findings
        entry = find_map(self._options, findings, name, alone)
        target = entry.target if entry else ""
        gpu, rest = split_series(name)
        own = meaning_of(rest)
        unit = (entry and entry.unit) or unit_in(cells, self._comma) or own.unit
        unit = unit or self._columns.units.get("value")
        field = meaning_of(target).field if target else own.field
        if gpu is None and name.isdecimal() and (target or "gpu" in findings.path.name.lower()):
            gpu, rest = GpuId(index=name), ""
        if field in QUANTITY_UNITS and (target or own.says_gpu):
            gpu = gpu or GpuId(index="0")
        if gpu is None or (target and field not in QUANTITY_UNITS):
            return VALUE, self._point_slot(name, unit, target), unit
        if field not in QUANTITY_UNITS and not any(map(str.isalpha, rest.partition("[")[0])):
            field = self._unnamed_field(name, unit)
        if field not in QUANTITY_UNITS:
            return None, 0, None
        if field == "power_w" and findings.columns.get(field, rest) != rest and own.rank > 2:
            return None, 0, None  # the instant draw, beside the usual one
        findings.columns.setdefault(field, rest.strip(" _.") or name)
        return field, self._gpu_slot(gpu), gpu_unit(field, unit, cells, name, self._comma, findings)

    def _unnamed_field(self, name: str, unit: str | None) -> str:
        """Grafana names the series "GPU 0", and the file after the panel."""
        title = stem(self._findings.path).partition("-data-")[0]
        field = meaning_of(title).field
        if field not in QUANTITY_UNITS:
            field = _FIELD_BY_UNIT.get(UNITS[unit][0]) if unit else None
        if field is None:
            raise self._findings.error(
                f"nothing says what {name!r} measures: say so, "
                f"as in --map '{self._findings.path.name}/*=temperature.gpu' (or power.draw)"
            )
        return field

    def _point_slot(self, name: str, unit: str | None, target: str) -> int:
        if len(self.points) >= MAX_SERIES:
            raise self._findings.error(f"it has more than {MAX_SERIES:,} facility series")
        if not name or meaning_of(name).field == "value":
            name = stem(self._findings.path)
        base = UNITS[unit][0] if unit else None
        return self.points.setdefault(Point(name, base, target or None), len(self.points))


def _point_name(labels: dict[str, str]) -> str:
    """A row's labels, written as the name that its series would have in a wide table."""
    name = labels.get("point") or labels.get("model", "")
    if unit := unit_named(labels.get("unit", "")):
        name += f" [{unit}]"
    if labels.get("index") or labels.get("uuid"):
        said = {"gpu" if key == "index" else key: labels.get(key) for key in IDENTITY}
        if not labels.get("point"):
            del said["model"]
        return name + "{" + ",".join(f'{key}="{text}"' for key, text in said.items() if text) + "}"
    return f"{labels.get('host', '')} {name}".strip()

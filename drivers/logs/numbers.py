"""Cells as numbers: units inside values, decimal commas, thousands marks, [N/A]."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

import polars as pl

from coldaisle.drivers.logs.findings import Findings
from coldaisle.drivers.logs.options import LogOptions
from coldaisle.drivers.logs.vocabulary import UNITS, unit_named

BLANKS = ' \t"\0\xa0'
_CELL = re.compile(r"([-+]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?)([^\d{]{0,24})(\{[\w, ]*\})?")
_FLAGS = dict.fromkeys(("active", "on", "true", "yes", "running"), 1.0)
_FLAGS |= dict.fromkeys(("not active", "inactive", "off", "false", "no", "stopped"), 0.0)
_DISOWNED = re.compile(r"fault|down|stale|disabled|null")


def is_decimal_comma(
    cells: pl.Series, separator: str, options: LogOptions, findings: Findings
) -> bool:
    if options.decimal:
        return options.decimal == "comma"
    numbers = cells.str.extract(r"^-?(\d[\d.,\s]*\d)\s*[^\d:/]*$").drop_nulls()
    numbers = numbers.filter(~numbers.str.contains(r"^\d{10}"))  # a spreadsheet's text, if an epoch

    def proofs(mark: str, other: str) -> int:
        sure = rf"^[^{mark}]*{mark}(\d\d?|\d{{4,}})$|^(0|\d{{4,}}|.*[{other}\s]\d+){mark}\d+$"
        return int(numbers.str.contains(sure).sum())

    comma, point = proofs(",", r"\."), proofs(r"\.", ",")
    doubtful = numbers.filter(numbers.str.contains(r"^\d{1,3},\d{3}$"))
    if len(doubtful) and not comma and not point and separator != ",":
        raise findings.error(
            f"the comma in {doubtful[0]!r} could mark decimals or thousands: "
            "give --decimal comma or --decimal point"
        )
    return comma > point


@lru_cache(maxsize=65_536)
def read_cell(text: str, comma: bool) -> tuple[float | None, str | None]:
    """A cell's number, and the unit written beside it."""
    text = unicodedata.normalize("NFKC", text[:80]).replace("−", "-").strip(BLANKS)
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text):
        return float(int(text, 16)), None
    found = _CELL.fullmatch(text)
    if not found:
        return _FLAGS.get(text.lower()), None
    if _DISOWNED.search(found[3] or ""):  # Niagara's status flags
        return None, None
    digits = re.sub(r"[' ]", "", found[1])
    decimal, thousands = (",", ".") if comma else (".", ",")
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal}]\d*)?", digits):
        digits = digits.replace(thousands, "")
    try:
        return float(digits.replace(",", ".")), unit_named(found[2])
    except ValueError:
        return None, None


def unit_in(cells: pl.Series, comma: bool) -> str | None:
    """The unit that these cells usually carry."""
    units = Counter(read_cell(cell, comma)[1] for cell in cells.drop_nulls().head(200))
    return next((unit for unit, _ in units.most_common() if unit), None)


def read_numbers(cells: pl.Series, comma: bool) -> pl.DataFrame:
    """Columns `number` and `unit`. What is not a finite number is null."""
    if cells.dtype.is_numeric():
        frame = cells.cast(pl.Float64).to_frame("number").with_columns(unit=pl.lit(None, pl.String))
    else:
        frame = _read_texts(cells, comma)
    return frame.with_columns(pl.when(pl.col("number").is_finite()).then("number").alias("number"))


def _read_texts(cells: pl.Series, comma: bool) -> pl.DataFrame:
    # Nearly every cell is a plain number with the first cell's suffix, which Polars reads in
    # bulk. Only the distinct leftovers go through Python.
    usual = _CELL.fullmatch(cells.first(ignore_nulls=True) or "")  # type: ignore[arg-type]
    suffix = usual[0][len(usual[1].rstrip()) :] if usual else ""
    value, unit = read_cell(f"1{suffix}", comma)
    digits = cells.str.strip_suffix(suffix) if suffix and value else cells
    if comma:
        digits = digits.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    frame = pl.DataFrame({"cell": cells, "number": digits.cast(pl.Float64, strict=False)})
    frame = frame.with_columns(
        unit=pl.when(pl.col("cell").str.ends_with(suffix)).then(pl.lit(unit, pl.String))
    )
    if frame["number"].null_count() == cells.null_count():
        return frame.drop("cell")
    odd = cells.filter(frame["number"].is_null()).drop_nulls().unique()
    read = pl.DataFrame(
        [(cell, *read_cell(cell, comma)) for cell in odd],
        {"cell": pl.String, "odd_number": pl.Float64, "odd_unit": pl.String},
        orient="row",
    )
    return frame.join(read, "cell", how="left", maintain_order="left").select(
        number=pl.coalesce("number", "odd_number"),
        unit=pl.when(pl.col("number").is_null()).then("odd_unit").otherwise("unit"),
    )


def in_base_unit(numbers: pl.DataFrame, default: str | pl.Series | None) -> pl.Series:
    """Convert by each cell's own unit, or else by the default."""
    own = numbers["unit"]
    if isinstance(default, str) and (own == default).all():
        _, gain, offset = UNITS[default]
        return numbers["number"] * gain + offset
    if default is None and not own.count():
        return numbers["number"]
    units = own if default is None else own.fill_null(default)
    gains, offsets = (
        units.replace_strict({u: row[i] for u, row in UNITS.items()}, default=neutral)
        for i, neutral in ((1, 1.0), (2, 0.0))
    )
    return numbers["number"] * gains + offsets

"""A calibration, for a person to read."""

from collections import defaultdict
from collections.abc import Iterator

from coldaisle.calibration.fit import Fit
from coldaisle.calibration.run import Calibration
from coldaisle.terminal import as_lines


def describe(result: Calibration) -> str:
    lines = [line for fit in result.fits for line in _fit_lines(fit)]
    lines += (f"{part}: not attempted; {why}" for part, why in result.not_attempted.items())
    lines += (f"Note: {note}" for note in result.notes)
    return as_lines(lines)


def _fit_lines(fit: Fit) -> Iterator[str]:
    verdict = "NOT KEPT, as it does worse than no calibration" if fit.figures else "not identified"
    yield f"{fit.part}, {fit.table}.{fit.subject or '(unnamed)'}: {'kept' if fit.kept else verdict}"
    if score := fit.held_out:
        yield (
            f"  held-out error of {score.of}: {score.calibrated:.3g} {score.unit}, against "
            f"{score.uncalibrated:.3g} {score.unit} uncalibrated ({score.samples:,} samples)"
        )
    for key, estimate in fit.figures.items() if fit.kept else ():
        yield f"  {key} = {estimate.value:.3g} ± {estimate.sd:.2g} (was {estimate.before:.3g})"
    keys: dict[str, list[str]] = defaultdict(list)
    for key, gap in fit.unidentified.items():
        keys[gap.why].append(key)
    for why, names in keys.items():
        yield f"  {', '.join(names)} unknown: {why}"
        for remedy in dict.fromkeys(fit.unidentified[name].remedy for name in names):
            yield f"    it would take {remedy}"
    yield ""

"""Straight lines fitted online, many at once: a Kalman filter on an offset and a slope."""

from dataclasses import dataclass

from coldaisle.config.arrays import Floats


@dataclass(frozen=True)
class Lines:
    """y = offset + slope · x."""

    offset: Floats
    slope: Floats
    offset_variance: Floats
    covariance: Floats
    slope_variance: Floats

    def at(self, x: Floats) -> Floats:
        return self.offset + self.slope * x

    def variance_at(self, x: Floats) -> Floats:
        return self.offset_variance + x * (2 * self.covariance + x * self.slope_variance)

    def loosened(self, offset_variance: Floats, slope_variance: Floats) -> "Lines":
        return Lines(
            self.offset,
            self.slope,
            self.offset_variance + offset_variance,
            self.covariance,
            self.slope_variance + slope_variance,
        )

    def corrected(self, x: Floats, error: Floats, precision: Floats) -> "Lines":
        """`error` is a reading less `at(x)`. Where `precision` (1/variance) is 0, nothing moves."""
        with_offset = self.offset_variance + self.covariance * x
        with_slope = self.covariance + self.slope_variance * x
        weight = precision / (1 + precision * (with_offset + with_slope * x))
        offset_gain, slope_gain = with_offset * weight, with_slope * weight
        return Lines(
            self.offset + offset_gain * error,
            self.slope + slope_gain * error,
            self.offset_variance - offset_gain * with_offset,
            self.covariance - offset_gain * with_slope,
            self.slope_variance - slope_gain * with_slope,
        )

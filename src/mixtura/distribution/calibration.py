"""`TailCalibration`: how new rows differ from draws of the mixture that was fitted to them.

`backends.tails` converts a log-density to a surprisal, under a parametric law for each component.
Quantiles of the leave-one-out surprisals of the training rows correct what that law misses.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.records import cached_property, replace
from mixtura.backends.tails import MIN_SURPRISAL, DistanceLaws
from mixtura.model.parameters import Parameters

MAX_QUANTILE_COUNT = 24
ROWS_PER_QUANTILE = 4
MIN_EXCEEDANCE_COUNT = 2  # The rows beyond the last quantile, whose scores are not disclosed.
TAIL_PRIOR_ROW_COUNT = 8  # The weight of the parametric law in the scale of the far tail.
DEVIANCE_Z_SCORE = 2.0
# With 1, the weight of the data is a James-Stein factor, under which a law that is clearly wrong
# would still distort the quantiles.
DEVIANCE_EXPONENT = 4
MAX_ROW_COUNT = 2**40
MAX_STORED_VALUE = 1e100
MIN_TAIL_PROBABILITY = 1e-300  # Smaller results decay polynomially, to avoid underflow.


@lru_cache(maxsize=64)
def list_exceedance_counts(row_count: int) -> FloatArray:
    """Return, in descending order, how many of `row_count` rows exceed each stored quantile."""
    count = min(row_count // ROWS_PER_QUANTILE, MAX_QUANTILE_COUNT)
    if count < 2:
        return np.empty(0)
    max_surprisal = math.log(row_count / MIN_EXCEEDANCE_COUNT)
    counts = {
        min(round(row_count * math.exp(-max_surprisal * (index / count) ** 2)), row_count - 2)
        for index in range(1, count + 1)
    }
    return np.array(sorted(counts, reverse=True), np.float64)


def _compute_levels(row_count: int) -> FloatArray:
    """Return the surprisal with which a new row exceeds each quantile of `row_count` rows."""
    return np.log((row_count + 1) / (list_exceedance_counts(row_count) + 0.5))


class _SurprisalMap(NamedTuple):
    """A piecewise linear map from parametric to calibrated surprisals, and its extrapolation."""

    knots: FloatArray
    values: FloatArray
    tail_scale: float  # the mean excess of the parametric surprisal beyond the last knot
    tail_row_count: float  # the rows from which `tail_scale` is estimated


def _check_values(
    fields: Mapping[str, Any], key: str, shape: tuple[int, ...], minimum: float
) -> FloatArray:
    """Return `fields[key]` as an array of `shape` with values from `minimum`, or raise."""
    try:
        values = np.array(fields[key], np.float64, order="C")
    except (KeyError, TypeError, ValueError, OverflowError):
        values = np.full(shape, np.nan) if math.prod(shape) else np.array(np.nan)
    if values.shape != shape or not ((values >= minimum) & (values <= MAX_STORED_VALUE)).all():
        raise _make_field_error(key, f"numbers of shape {shape}, from {minimum:g}")
    return values


def _make_field_error(key: str, requirement: str) -> ValueError:
    return ValueError(
        f"tail_calibration[{key!r}] must be {requirement}. Pass the calibration of a mixture that "
        "was fitted with the same components and columns, or None."
    )


@dataclass(frozen=True, eq=False)
class TailCalibration:
    """The distribution of the scores of new rows under a fitted mixture. It holds no row.

    Attributes:
        laws: The parametric law of a new row's squared distance from each component.
        variance_shares: (k, d) The share of each variance that is not due to regularization, which
            is 0 for a column that is constant within a component. None if all are 1.
        row_count: The effective number of training rows that were scored.
        quantiles: Ascending leave-one-out surprisals, one for each of `list_exceedance_counts`.
            Each lies between those of two rows.
    """

    laws: DistanceLaws
    variance_shares: FloatArray | None
    row_count: int
    quantiles: FloatArray

    @classmethod
    def for_draws(cls, components: Parameters) -> "TailCalibration":
        """Return the calibration for draws from `components`, whose parameters are exact."""
        k = len(components.weights)
        nu = components.degrees_of_freedom
        laws = DistanceLaws(
            intercepts=np.ones(k),
            slopes=np.zeros(k),
            row_counts=np.full(k, float(MAX_ROW_COUNT)),
            tail_weights=1 / nu if nu.size else np.zeros(k),
        )
        return cls(laws, None, MAX_ROW_COUNT, _compute_levels(MAX_ROW_COUNT))

    @classmethod
    def from_argument(cls, value: Any, k: int, d: int) -> "TailCalibration":
        """Return `value`, an instance or a result of `to_dict`, for `k` components in `d` columns.

        Raise a ValueError or a TypeError if `value` is invalid.
        """
        if isinstance(value, cls):
            shares = value.variance_shares
            if len(value.laws.slopes) == k and (shares is None or shares.shape[1] == d):
                return value
            value = value.to_dict()
        if not isinstance(value, Mapping):
            raise TypeError(
                "tail_calibration must be that of a fitted mixture, or None, but it has the type "
                f"{type(value).__name__}."
            )
        row_count = float(_check_values(value, "row_count", (), 1))
        if not row_count.is_integer() or row_count > MAX_ROW_COUNT:
            raise _make_field_error("row_count", f"an integer up to {MAX_ROW_COUNT}")
        laws = DistanceLaws(
            intercepts=_check_values(value, "intercepts", (k,), 0),
            slopes=_check_values(value, "slopes", (k,), -MAX_STORED_VALUE),
            row_counts=_check_values(value, "row_counts", (k,), 1 / MAX_STORED_VALUE),
            tail_weights=_check_values(value, "tail_weights", (k,), 0),
        )
        shares = None
        if value.get("variance_shares") is not None:
            shares = _check_values(value, "variance_shares", (k, d), 0)
        shape = list_exceedance_counts(int(row_count)).shape
        quantiles = _check_values(value, "quantiles", shape, MIN_SURPRISAL)
        if (np.diff(quantiles) < 0).any():
            raise _make_field_error("quantiles", "ascending")
        return cls(laws, shares, int(row_count), quantiles)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        shares = self.variance_shares
        return {
            **{name: values.tolist() for name, values in self.laws._asdict().items()},
            "variance_shares": None if shares is None else shares.tolist(),
            "row_count": self.row_count,
            "quantiles": self.quantiles.tolist(),
        }

    def select_columns(self, columns: list[int], d: int) -> "TailCalibration":
        """Return the calibration of the marginal of `columns` among `d`."""
        if self.variance_shares is None:
            return self
        return replace(self, variance_shares=self.variance_shares.take(columns, 1))

    @cached_property
    def _surprisal_map(self) -> _SurprisalMap:
        """The map through the quantiles, which are shrunk toward those of the parametric law.

        Under that law, the spacings of the quantiles are independent gamma variables. The weight of
        the data is 0 while their deviance is within sampling error, and then approaches 1.
        """
        counts = np.r_[self.row_count, list_exceedance_counts(self.row_count)]
        levels = _compute_levels(self.row_count)
        expected_spacings = np.diff(levels, prepend=0)
        spacing_counts = -np.diff(counts)
        ratios = np.maximum(np.diff(self.quantiles, prepend=0) / expected_spacings, 1e-9)
        deviance = 2 * float(spacing_counts @ (ratios - 1 - np.log(ratios)))
        # A tail weight shows that the rows are not Gaussian, so the law is only an approximation.
        z_score = 0 if self.laws.tail_weights.any() else DEVIANCE_Z_SCORE
        limit = len(levels) + z_score * math.sqrt(2 * len(levels))
        data_weight = 1 - (limit / deviance) ** DEVIANCE_EXPONENT if deviance > limit else 0.0
        knots = levels + data_weight * (self.quantiles - levels)

        tail_counts = spacing_counts * (counts[1:] < math.sqrt(2 * self.row_count))
        tail_ratio = float(tail_counts @ ratios / tail_counts.sum()) if tail_counts.any() else 1.0
        return _SurprisalMap(
            knots=np.r_[MIN_SURPRISAL, knots],
            values=np.r_[0, levels],
            tail_scale=1 + data_weight * (tail_ratio - 1),
            tail_row_count=(TAIL_PRIOR_ROW_COUNT + tail_counts.sum())
            / max(data_weight**2, 1 / MAX_ROW_COUNT),
        )

    def compute_probabilities(self, surprisals: FloatArray) -> FloatArray:
        """Return the calibrated tail probabilities, which strictly decrease in the `surprisals`.

        Beyond the last quantile, surprisals are exponential with an uncertain scale, which gives a
        Pareto distribution.
        """
        knots, values, scale, row_count = self._surprisal_map
        calibrated = np.interp(surprisals, knots, values)
        is_far = surprisals > knots[-1]
        excesses = (surprisals[is_far] - knots[-1]) / scale
        calibrated[is_far] += row_count * np.log1p(excesses / row_count)
        limit = -math.log(MIN_TAIL_PROBABILITY)
        return np.asarray(
            np.exp(-np.minimum(calibrated, limit)) * (limit / np.maximum(calibrated, limit))
        )

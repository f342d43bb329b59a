"""`Mixture`, the public class of the Gaussian mixture distribution."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.devices import Array, cast_array, get_namespace
from mixtura._utils.dtypes import FLOAT64, FloatArray, IntArray
from mixtura._utils.formatting import SummaryMixin, TextTable
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import Seed, check_boolean, check_integer, make_rng
from mixtura.backends.protocol import Output
from mixtura.data.adapters import (
    get_block_thread_count,
    has_input_adapter,
    map_numbered_blocks,
    map_rows,
)
from mixtura.data.mapping import wrap_like_input
from mixtura.distribution.calibration import TailCalibration
from mixtura.distribution.conditioning import ConditionalMixture
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.imputation import impute_table
from mixtura.distribution.inputs import map_query, offset_row_indices
from mixtura.distribution.moments import compute_covariance, compute_mean
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.quantiles import UnivariateMixture
from mixtura.distribution.sampling import sample_rows
from mixtura.distribution.serialization import FilePath, load_mixture, save_mixture
from mixtura.distribution.summary import build_summary_blocks
from mixtura.distribution.tail_probability import TailEstimator
from mixtura.distribution.transforms import Transform
from mixtura.distribution.validation import check_conditioning_values, check_mixture_arguments
from mixtura.io.tables import Table, convert_to_numeric
from mixtura.model.layouts import to_covariance_arguments

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _make_read_only_view(array: FloatArray) -> FloatArray:
    view = array.view()
    view.flags.writeable = False
    return view


def _compute_exp(log_values: Array) -> Array:
    return get_namespace(log_values).exp(cast_array(log_values, FLOAT64))


def _compute_log_softmax(log_joint: Array) -> Array:
    """Return the row-wise log-softmax of `log_joint`, treating NaN from an overflow as −∞."""
    xp = get_namespace(log_joint)
    log_values = xp.where(xp.isnan(log_joint), -np.inf, log_joint)
    log_values -= xp.max(log_values, axis=1, keepdims=True)
    log_values -= xp.log(xp.sum(xp.exp(log_values), axis=1, keepdims=True))
    return log_values


def _is_tabular(x: Any) -> bool:
    """Return whether `x` is a `Table`, a data frame, a series or an (n, 1) array."""
    is_frame_or_series = hasattr(x, "columns") or hasattr(x, "name")
    return isinstance(x, Table) or is_frame_or_series or np.shape(x)[1:] == (1,)


class Mixture(SummaryMixin):
    """An immutable Gaussian mixture p(x) = Σⱼ wⱼ N(x; μⱼ, Σⱼ), with k components and d columns.

    The components can also be Student's t distributions, and can model transformed columns.

    Methods with a parameter `X` accept every input type that `mixtura.fit` accepts. They
    marginalize over missing values, and return float32 for float32 input unless they state
    otherwise. Results for Dask input are lazy. Results for PyTorch or CuPy input are arrays of that
    library, on the same device. A column is identified by its name or its position.

    Args:
        weights: Non-negative weights with shape (k,), which sum to 1 − `noise_weight`. If they sum
            to 1, they are multiplied by 1 − `noise_weight`.
        means: The component means, with shape (k, d).
        covariances: Positive definite matrices with shape (k, d, d), or variances with shape
            (k, d). It must be None if `loadings` is passed.
        loadings: The matrices L of a factor model, Σ = LLᵀ + Ψ, with shape (k, d, q). Queries then
            cost O(d q) for each row and component, and allocate no d by d matrix.
        specific_variances: The positive diagonals of Ψ, with shape (k, d), for `loadings`.
        names: The d column names. With names, data frames are matched by name and may contain
            other columns. Arrays are always matched by position.
        noise_weight: The weight of a uniform noise component.
        noise_box: The lower and upper bounds of the noise component, with shape (2, d).
        noise_tail: Whether the noise component has a tail of negligible probability outside its
            box, which keeps `logpdf` finite. A fit sets it if some rows are outside the box.
        placeholders: Variance floors with shape (d,), which `covariances` includes only to be
            positive definite. A fit sets one for each constant or collinear column.
        degrees_of_freedom: One positive number, or k of them, which make the components Student's
            t distributions. `covariances` are then their scale matrices.
        transforms: A transform for all columns, a list with a transform or None for each column,
            or {column: transform}. A transform is "log", "logit", "arcsinh", "arcsinh:<cofactor>",
            "power:<exponent>" or "yeo-johnson:<exponent>". `means`, `covariances`, `noise_box` and
            `placeholders` are in transformed units. All methods use original units.
        censoring: The lower and upper detector limits in original units, with shape (2, d) and
            infinities for no limit, or {column: (lower, upper)} with None for no limit. The
            mixture is the distribution of the true values. Methods with a parameter `X` treat a
            value at or beyond a limit as censored at that limit.
        deconvolved: For each column, whether the mixture describes its values without their
            measurement errors. A fit sets it, and `mixtura predict` then uses the error columns.
        tail_calibration: The calibration of `tail_probability` for new rows, which a fit sets.
            With None, the tail probability is that of draws from the mixture.

    Raises:
        ValueError: If an argument has an invalid shape or value, or a covariance is not symmetric
            and positive definite.
        TypeError: If an argument has an invalid type.
    """

    def __init__(
        self,
        weights: Any,
        means: Any,
        covariances: Any = None,
        *,
        loadings: Any = None,
        specific_variances: Any = None,
        names: Iterable[object] | None = None,
        noise_weight: float = 0.0,
        noise_box: Any = None,
        noise_tail: bool = False,
        placeholders: Any = None,
        degrees_of_freedom: Any = None,
        transforms: Any = None,
        censoring: Any = None,
        deconvolved: Any = None,
        tail_calibration: Any = None,
    ) -> None:
        parameters = check_mixture_arguments(
            weights,
            means,
            covariances,
            loadings=loadings,
            specific_variances=specific_variances,
            names=names,
            noise_weight=noise_weight,
            noise_box=noise_box,
            noise_tail=noise_tail,
            placeholders=placeholders,
            degrees_of_freedom=degrees_of_freedom,
            transforms=transforms,
            censoring=censoring,
            deconvolved=deconvolved,
            tail_calibration=tail_calibration,
        )
        self._set_parameters(parameters)

    def _set_parameters(self, parameters: MixtureParameters) -> None:
        self._parameters = parameters
        self._evaluator = Evaluator(parameters)
        self._last_conditional: ConditionalMixture | None = None

    def _expand_factors(self) -> "Mixture":
        """Return this factor model with full covariances, without their O(k d³) validation."""
        expanded = object.__new__(Mixture)
        expanded._set_parameters(self._parameters.expand_factors())
        return expanded

    def __getstate__(self) -> dict[str, Any]:
        return self._parameters.to_arguments()

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Mixture.__init__(self, **arguments)

    def save(self, path: FilePath) -> None:
        """Write the mixture to `path` as versioned JSON, without loss of precision.

        Args:
            path: The output file. If the write fails, an existing file is left unchanged.

        Raises:
            OSError: If the file cannot be written.
        """
        save_mixture(self._parameters, path)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a mixture from `path`. No code in the file is executed.

        Args:
            path: A file that `save` wrote.

        Returns:
            A mixture that equals the saved one bit for bit.

        Raises:
            ValueError: If the file is truncated, modified, of a newer format version, or not a
                saved mixture.
        """
        return load_mixture(path, cls)

    @property
    def weights(self) -> FloatArray:
        """The weights of the components, without any noise, with shape (k,)."""
        return _make_read_only_view(self._parameters.gaussians.weights)

    @property
    def means(self) -> FloatArray:
        """The component means in transformed units, with shape (k, d). For t, the locations."""
        return _make_read_only_view(self._parameters.gaussians.means)

    @property
    def covariances(self) -> FloatArray:
        """The covariances in transformed units, with shape (k, d, d). For t, the scale matrices.

        If they are diagonal or those of a factor model, they are allocated on each access.
        """
        return _make_read_only_view(self._parameters.full_covariances)

    @property
    def loadings(self) -> FloatArray | None:
        """The matrices L of a factor model, Σ = LLᵀ + Ψ, with shape (k, d, q); otherwise None."""
        return self._get_factor_argument("loadings")

    @property
    def specific_variances(self) -> FloatArray | None:
        """The diagonals of Ψ in a factor model, with shape (k, d); otherwise None."""
        return self._get_factor_argument("specific_variances")

    def _get_factor_argument(self, name: str) -> FloatArray | None:
        values = to_covariance_arguments(self._parameters.gaussians.covariances).get(name)
        return None if values is None else _make_read_only_view(values)

    @property
    def variances(self) -> FloatArray:
        """The diagonals of the covariances, with shape (k, d)."""
        return _make_read_only_view(self._parameters.variances)

    @property
    def names(self) -> tuple[str, ...] | None:
        """The d column names, or None if the columns are unnamed."""
        return self._parameters.names

    @property
    def noise_weight(self) -> float:
        """The weight of the uniform noise component, or 0 if there is none."""
        return self._parameters.noise.weight

    @property
    def noise_box(self) -> FloatArray | None:
        """The lower and upper bounds of the noise component, with shape (2, d), or None."""
        if not self._parameters.has_noise:
            return None
        return _make_read_only_view(self._parameters.noise.box)

    @property
    def noise_tail(self) -> bool:
        """Whether the noise component has a tail outside its box."""
        return self._parameters.noise.has_tail

    @property
    def placeholders(self) -> FloatArray | None:
        """The variance floors of constant or collinear columns, with shape (d,), or None."""
        placeholders = self._parameters.placeholders
        return None if placeholders is None else _make_read_only_view(placeholders)

    @property
    def degrees_of_freedom(self) -> FloatArray | None:
        """The degrees of freedom of t components, with shape (k,), or None for Gaussians."""
        values = self._parameters.degrees_of_freedom
        return None if values is None else _make_read_only_view(values)

    @property
    def transforms(self) -> tuple[Transform | None, ...] | None:
        """The transform or None of each column, or None if no column is transformed."""
        return self._parameters.transforms

    @property
    def censoring(self) -> FloatArray | None:
        """The lower and upper detector limits in original units, with shape (2, d), or None."""
        limits = self._parameters.censoring
        return None if limits is None else _make_read_only_view(limits)

    @property
    def deconvolved(self) -> NDArray[np.bool_] | None:
        """The (d,) mask of the columns that were fitted with measurement errors, or None."""
        mask = self._parameters.deconvolved
        return None if mask is None else mask.copy()

    @property
    def tail_calibration(self) -> TailCalibration | None:
        """The calibration of `tail_probability` for new rows, or None if there is none."""
        return self._parameters.tail_calibration

    def logpdf(self, X: Any, *, measurement_errors: Any = None, threads: int | None = None) -> Any:
        """Compute the log-density of each row of `X`.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            measurement_errors: The Gaussian errors with which `X` was measured: (n, d) standard
                deviations, (n, d, d) covariances, or {column: name of its error column}. They
                require Gaussian components, and must be 0 in a transformed column.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            ln p(x), with shape (n,). It includes the Jacobian of any transform, and is −∞ outside
            its domain. A censored value contributes its probability.
        """
        return self._evaluator.evaluate_data(
            X, Output.LOG_DENSITY, threads, errors=measurement_errors
        )

    def pdf(self, X: Any, *, measurement_errors: Any = None, threads: int | None = None) -> Any:
        """Compute the density of each row of `X`.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            measurement_errors: As for `logpdf`.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            p(x), with shape (n,). It is always float64, because densities often underflow float32.
        """
        return self._evaluator.evaluate_data(
            X, Output.LOG_DENSITY, threads, postprocess=_compute_exp, errors=measurement_errors
        )

    def responsibilities(
        self, X: Any, *, measurement_errors: Any = None, threads: int | None = None
    ) -> Any:
        """Compute the posterior probability of each component for each row of `X`.

        This method extends any noise component beyond `noise_box`, so that distant outliers are
        assigned to the noise.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            measurement_errors: As for `logpdf`.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            p(j | x), with shape (n, k), or (n, k + 1) with a last column for a noise component.
        """
        return self._evaluator.evaluate_data(
            X, Output.RESPONSIBILITIES, threads, errors=measurement_errors
        )

    def log_responsibilities(
        self, X: Any, *, measurement_errors: Any = None, threads: int | None = None
    ) -> Any:
        """Compute the log-responsibilities of `X`, which are finite even where exp() underflows.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            measurement_errors: As for `logpdf`.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            ln p(j | x) in float64, with the shape of `responsibilities`.
        """
        return self._evaluator.evaluate_data(
            X,
            Output.LOG_JOINT,
            threads,
            force_float64=True,
            postprocess=_compute_log_softmax,
            errors=measurement_errors,
        )

    def predict(self, X: Any, *, measurement_errors: Any = None, threads: int | None = None) -> Any:
        """Assign each row of `X` to its most probable component.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            measurement_errors: As for `logpdf`.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            The component indices, with shape (n,). The noise component is −1.
        """
        return self._evaluator.evaluate_data(
            X, Output.ASSIGNMENTS, threads, errors=measurement_errors
        )

    def impute(
        self, X: Any, *, draw: bool = False, seed: Seed = None, threads: int | None = None
    ) -> Any:
        """Impute each missing value of `X`, conditional on the observed values of its row.

        A censored value informs the imputation, and is returned unchanged.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            draw: If false, use conditional means, which minimize the squared error but understate
                the variance. If true, draw from the conditional distribution, as multiple
                imputation requires.
            seed: An int or a NumPy Generator, for `draw`. None gives different draws on each call.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            A copy of `X`, in the same container type, with the mixture's columns imputed.

        Raises:
            ValueError: If `draw` is false and a conditional mean does not exist, as in `mean`.
        """
        rng = make_rng(seed) if check_boolean("draw", draw) else None
        if not has_input_adapter(X):
            return self._impute_in_memory(X, rng, threads)
        base_seed = None if rng is None else int(rng.integers(2**63))
        impute_block = partial(self._impute_block, base_seed, get_block_thread_count(X, threads))
        return map_numbered_blocks(offset_row_indices(impute_block, X), X, self.names)

    def _impute_in_memory(
        self, X: Any, rng: np.random.Generator | None, threads: int | None
    ) -> Any:
        table = self._evaluator.validate_table(X)
        imputed = impute_table(self._evaluator, table, rng, threads)
        return imputed if isinstance(X, Table) else wrap_like_input(X, table, imputed)

    def _impute_block(
        self, base_seed: int | None, threads: int | None, block: Any, block_index: int
    ) -> Any:
        rng = None if base_seed is None else np.random.default_rng([base_seed, block_index])
        return self._impute_in_memory(block, rng, threads)

    @cached_property
    def _tail_estimator(self) -> TailEstimator:
        return TailEstimator(self._parameters)

    def tail_probability(
        self, X: Any, *, measurement_errors: Any = None, threads: int | None = None
    ) -> Any:
        """Compute the probability that an ordinary row has a lower density than each row of `X`.

        The result is a p-value for anomaly detection: it is below 0.01 for about 1% of ordinary
        rows, regardless of units and missing values. Densities are in original units.

        For a fitted mixture, ordinary rows are new rows from the source of the training rows, whose
        leave-one-out scores calibrate the result. Without a `tail_calibration`, they are draws from
        the mixture. The result is then exact for one Gaussian, and otherwise estimated from a fixed
        sample.

        Args:
            X: The data, with n rows and the d columns of the mixture.
            measurement_errors: As for `logpdf`.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            The probabilities in float64, with shape (n,).
        """
        return self._tail_estimator.evaluate_data(X, threads, measurement_errors)

    def mean(self) -> FloatArray:
        """Compute the mean of the mixture, including any noise component.

        Returns:
            The mean in original units, with shape (d,). Without transforms, it is μ = Σⱼ wⱼ μⱼ.

        Raises:
            ValueError: If the mean does not exist, as for a t component with at most 1 degree of
                freedom, or with a log or arcsinh transform.
        """
        return compute_mean(self._parameters)

    def covariance(self) -> FloatArray:
        """Compute the covariance of the mixture, including any noise component.

        Returns:
            The covariance in original units, with shape (d, d). For Gaussians without transforms,
            it is Σⱼ wⱼ (Σⱼ + (μⱼ − μ)(μⱼ − μ)ᵀ). If t components make a variance infinite, it is
            ∞, and the other entries of its row and column are NaN.

        Raises:
            ValueError: If the mean does not exist.
        """
        return compute_covariance(self._parameters)

    def marginal(self, columns: Any) -> "Mixture":
        """Compute the marginal distribution of `columns`.

        Args:
            columns: A column name or position, or a list of them without duplicates.

        Returns:
            A mixture over `columns`, in that order, with the same weights.

        Raises:
            ValueError: If a column is unknown or repeated, or `columns` is empty.
        """
        indices = self._parameters.resolve_columns(columns, "columns")
        return Mixture(**self._parameters.select_columns(indices).to_arguments())

    def _get_conditional(self, targets: list[int]) -> ConditionalMixture:
        """Return the distribution of the column indices `targets` given all other columns.

        The most recent result is cached.
        """
        conditional = self._last_conditional
        if conditional is None or conditional.targets != targets:
            conditional = ConditionalMixture(self._parameters, targets)
            self._last_conditional = conditional
        return conditional

    def condition(self, given: Mapping[Any, float]) -> "Mixture":
        """Compute the conditional distribution given the column values in `given`.

        Args:
            given: A mapping from column names or positions to finite values. They are exact, even
                beyond a detector limit.

        Returns:
            A mixture over the remaining columns, with the components in the same order.

        Raises:
            ValueError: If a column is unknown, a value is not finite or is outside the domain of
                its transform, or no column remains.
        """
        indices, values = check_conditioning_values(given, self._parameters)
        if not indices:
            return self
        conditional = self._get_conditional(self._parameters.get_complement(indices))
        return Mixture(**conditional.condition_on(values).to_arguments())

    def regress(self, X: Any, targets: Any, *, threads: int | None = None) -> Any:
        """Predict t target columns from the other columns, by Gaussian mixture regression.

        The results are the mean and covariance of `condition`, vectorized over the rows of `X`.

        Args:
            X: The data, with n rows and the d − t columns that are not targets.
            targets: A column name or position, or a list of t of them without duplicates.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            The conditional means, with shape (n, t), and covariances, with shape (n, t, t).

        Raises:
            ValueError: If a target is unknown, `targets` contains every column, or a conditional
                mean does not exist.
        """
        indices = self._parameters.resolve_columns(targets, "targets")
        if len(indices) == self._parameters.column_count:
            raise ValueError("targets contains every column. Omit at least one, as a predictor.")
        conditional = self._get_conditional(indices)
        input_evaluator = conditional.input_evaluator
        if has_input_adapter(X):
            block_thread_count = get_block_thread_count(X, threads)
            regress_block = partial(self.regress, targets=targets, threads=block_thread_count)
            return map_query(regress_block, X, input_evaluator.mixture.names)
        table = input_evaluator.validate_table(X, "Without the targets, the mixture")
        return conditional.compute_moments(table, threads)

    @cached_property
    def _univariate_tails(self) -> dict[bool, UnivariateMixture]:
        """The `UnivariateMixture` for each value of `upper` in `cdf` and `quantile`."""
        d = self._parameters.column_count
        if d > 1:
            raise ValueError(
                f"cdf and quantile require one column, but the mixture has {d}. "
                "Choose one first, with marginal(column)."
            )
        return {upper: UnivariateMixture(self._parameters, upper) for upper in (False, True)}

    def cdf(self, x: Any, *, upper: bool = False, threads: int | None = None) -> Any:
        """Compute the cumulative distribution function of a mixture with one column.

        Args:
            x: A number, an array of any shape, or a table with one column.
            upper: Whether to compute P(X > x), without the cancellation error of 1 − P(X ≤ x).
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            P(X ≤ x) in float64, with the shape of `x`, or with shape (n,) for a table.

        Raises:
            ValueError: If the mixture has more than one column.
        """
        distribution = self._univariate_tails[check_boolean("upper", upper)]
        if has_input_adapter(x):
            block_thread_count = get_block_thread_count(x, threads)
            return map_rows(
                partial(self.cdf, upper=upper, threads=block_thread_count), x, self.names
            )
        if _is_tabular(x):
            values = self._evaluator.validate_table(x).values[:, 0]
        else:
            values = convert_to_numeric(x, "x")
        return distribution.compute_cdf(values, threads)[()]

    def quantile(self, p: Any, *, upper: bool = False, threads: int | None = None) -> Any:
        """Compute the inverse of `cdf`, for a mixture with one column.

        Args:
            p: A probability, or an array of probabilities with any shape.
            upper: Whether `p` is the upper tail probability P(X > x).
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            The quantiles, with the shape of `p`. Where `p` is 0 or 1 they are infinite, or the
            bound of a transform's domain.

        Raises:
            ValueError: If the mixture has more than one column, or `p` is outside [0, 1].
        """
        distribution = self._univariate_tails[check_boolean("upper", upper)]
        return distribution.compute_quantiles(convert_to_numeric(p, "p"), threads)[()]

    @overload
    def sample(
        self,
        n: int,
        seed: Seed = ...,
        return_labels: Literal[False] = ...,
        *,
        threads: int | None = ...,
    ) -> FloatArray: ...
    @overload
    def sample(
        self, n: int, seed: Seed = ..., *, return_labels: Literal[True], threads: int | None = ...
    ) -> tuple[FloatArray, IntArray]: ...
    def sample(
        self, n: int, seed: Seed = None, return_labels: bool = False, *, threads: int | None = None
    ) -> FloatArray | tuple[FloatArray, IntArray]:
        """Draw `n` independent samples from the mixture.

        Args:
            n: The number of rows.
            seed: An int or a NumPy Generator. None gives different samples on each call.
            return_labels: Whether to also return the component of each row.
            threads: The number of threads. None uses all cores available to the process.

        Returns:
            The (n, d) samples; with `return_labels`, also their (n,) components, with −1 for noise.
        """
        with ThreadPool(threads) as pool:
            n = check_integer("n", n, 0)
            rows, labels = sample_rows(self._parameters, n, make_rng(seed), pool)
        return (rows, labels) if return_labels else rows

    def plot(
        self,
        data: Any = None,
        kind: str = "clusters",
        *,
        columns: Any = None,
        weights: Any = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plot the mixture with matplotlib, together with the rows of `data` if it is not None.

        Args:
            data: The rows to draw, as for `mixtura.fit`. Large data is subsampled.
            kind: "clusters" draws density curves over a histogram for one column, and otherwise
                points with ellipses. "density" draws contours instead of ellipses. "uncertainty"
                emphasizes rows with an uncertain assignment. With more than two columns, these
                kinds project onto the plane that best separates the components. "pairs" draws a
                scatterplot matrix. The axis of a transformed column has that transform as its
                scale, except for "density" with one column.
            columns: The names or positions of the columns to plot. None means all.
            weights: The row weights of `data`, as for `mixtura.fit`.
            ax: The axes to draw on. None creates a new figure.

        Returns:
            The axes that were drawn on.

        Raises:
            ValueError: If `kind` is unknown, or is "uncertainty" for several columns without data.
        """
        from mixtura.distribution.visualization import plot_mixture  # It imports matplotlib.

        return plot_mixture(self._parameters, data, kind, columns, weights, ax)

    def _build_summary_blocks(self) -> list[str | TextTable]:
        return build_summary_blocks(self._parameters)

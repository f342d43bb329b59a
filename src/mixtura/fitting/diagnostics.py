"""The diagnostics of a fit, which become `Fit.notes`.

Each `_check_*` function tests one condition on a `DiagnosticContext`, and yields its diagnostics.
To add a diagnostic, write such a function, call it in `collect_diagnostics`, and define a
`DiagnosticKind` with an entry in docs/troubleshooting.md.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import IntArray
from mixtura._utils.formatting import format_column, format_count
from mixtura._utils.messages import Diagnostic, DiagnosticKind, Option, RowIndex
from mixtura._utils.methods import METHODS
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import PackedMixture, estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.data.validated_data import ValidatedData
from mixtura.em.column_statistics import STATISTICS_SAMPLE_SIZE, find_clipping_limits
from mixtura.em.e_step import assign_block_rows
from mixtura.em.factor_run import LowRankResult
from mixtura.em.inflation import is_inflation_regularized
from mixtura.em.initialization import EMResult
from mixtura.em.m_step import EMPTY_COUNT, MIN_ACTIVE_COUNT
from mixtura.em.problem import Problem
from mixtura.em.regularization import (
    find_level_loading,
    find_quantization_loading,
    find_variance_floors,
)
from mixtura.fitting.column_reduction import ColumnReduction
from mixtura.fitting.prior import compute_posterior_parameters
from mixtura.model.layouts import (
    compute_squared_distances,
    get_diagonals,
)
from mixtura.search.scoring import (
    Degeneracies,
    bound_squared_distance,
    find_degeneracies,
    is_far_outlier,
)
from mixtura.search.subsampling import find_lowest_density_row

# Rows count as constant if their variance is below this fraction of the diagonal loading.
CONSTANT_VARIANCE_RATIO = 1e-3
COUNT_TOLERANCE = 0.5  # The tolerance, in rows, for comparing a soft count with an integer.
MAX_LISTED_ITEMS = 8  # The maximum number of components or columns that one diagnostic lists.
DROPPED_COLUMN_EFFECT = (
    "so it does not affect the clusters. Its variance is a placeholder, which adds a constant to "
    "the log-likelihood."
)
# The diagnostics that refer to components, by their indices or their count.
COMPONENT_DIAGNOSTIC_KINDS = frozenset(
    {
        DiagnosticKind.COLLAPSED_COMPONENT,
        DiagnosticKind.COVARIANCE_SHRINKAGE,
        DiagnosticKind.DOMINANT_PRIOR,
        DiagnosticKind.EMPTY_COMPONENT,
        DiagnosticKind.ESTIMATED_SHRINKAGE,
        DiagnosticKind.FAR_OUTLIER,
        DiagnosticKind.POINT_MASS,
        DiagnosticKind.QUANTIZED_COLUMN,
        DiagnosticKind.REINITIALIZED_COMPONENT,
        DiagnosticKind.SINGLE_LEVEL_COMPONENT,
        DiagnosticKind.SINGULAR_COMPONENT,
        DiagnosticKind.SMALL_COMPONENT,
        DiagnosticKind.TOO_FEW_DISTINCT_ROWS,
        DiagnosticKind.UNOBSERVED_COLUMN,
        DiagnosticKind.UNUSED_COMPONENTS,
        DiagnosticKind.VARIANCE_INFLATION,
    }
)


@dataclass(frozen=True)
class DiagnosticContext:
    """An EM result, with the mapping of its components and columns to those of the `Fit`."""

    problem: Problem
    result: EMResult
    column_reduction: ColumnReduction | None
    component_order: IntArray  # The index in `result` of each component of the `Fit`.
    data: ValidatedData

    @cached_property
    def degeneracies(self) -> Degeneracies:
        return find_degeneracies(self.problem, self.result)

    @cached_property
    def is_quantized(self) -> NDArray[np.bool_]:
        """The (d,) mask of the columns that are regularized with their quantization variance."""
        return find_quantization_loading(self.problem, self.result.regularizer)

    @property
    def has_sampled_column_statistics(self) -> bool:
        """Whether the column statistics are computed from a sample, which may omit rare rows."""
        return self.problem.dataset.expanded_row_count > STATISTICS_SAMPLE_SIZE

    @property
    def rows_noun(self) -> str:
        return "sampled rows" if self.problem.is_subsample else "rows"

    def format_components(self, mask: NDArray[np.bool_]) -> str:
        """Return a phrase that lists the `Fit` indices of the components in the (k,) `mask`."""
        return _format_list("component", np.flatnonzero(mask[self.component_order]).tolist())

    def format_input_columns(self, indices: IntArray) -> str:
        """Return a phrase that lists the names of the input columns at `indices`."""
        names = [format_column(self.data.column_names, index) for index in indices.tolist()]
        return _format_list("column", names)

    def format_fitted_columns(self, mask: NDArray[np.bool_]) -> str:
        """Return a phrase that lists the names of the fitted columns selected by `mask`."""
        if self.column_reduction:
            return self.format_input_columns(self.column_reduction.kept_columns[mask])
        return self.format_input_columns(np.flatnonzero(mask))

    def iter_formatted_groups(self, mask: NDArray[np.bool_]) -> Iterator[tuple[str, str]]:
        """Yield a (components, columns) phrase pair per distinct nonzero row of the (k, d) `mask`.

        A single pair of lists would wrongly imply every combination of component and column.
        """
        sorted_mask = mask[self.component_order]
        patterns = {row.tobytes(): row for row in sorted_mask[sorted_mask.any(1)]}
        for pattern in patterns.values():
            components = self.format_components((mask == pattern).all(1))
            yield components, self.format_fitted_columns(pattern)


def _format_list(noun: str, items: Sequence[object]) -> str:
    """Return `noun` followed by at most `MAX_LISTED_ITEMS` of `items`, such as "columns 0, 2"."""
    plural_suffix = "s" if len(items) > 1 else ""
    text = f"{noun}{plural_suffix} {', '.join(map(str, items[:MAX_LISTED_ITEMS]))}"
    if len(items) > MAX_LISTED_ITEMS:
        text += f" and {len(items) - MAX_LISTED_ITEMS} more"
    return text


def collect_diagnostics(context: DiagnosticContext, check_outliers: bool) -> Iterator[str]:
    """Yield all diagnostics for the result in `context`.

    If `check_outliers`, a far outlier is tested for, which may take a pass over the rows.
    """
    problem = context.problem
    spec = problem.spec
    yield from context.data.notes

    if context.column_reduction:
        yield from _check_constant_columns(context, context.column_reduction)
        yield from _check_collinear_columns(context, context.column_reduction)
    elif problem.structure.is_spherical:
        yield from _check_constant_fitted_columns(context)

    if problem.recordings and not problem.dataset.has_censoring:
        yield from _check_clipped_columns(context)

    if spec.shrinkage is None and context.result.regularizer.routine_mask.any():
        yield _describe_estimated_shrinkage(context)

    if context.result.regularizer.is_active:
        yield from _check_shrinkage(context)
        yield from _check_point_masses(context)
        yield from _check_collapsed_components(context)
        yield from _check_single_level_components(context)
        yield from _check_singular_components(context)
        yield from _check_quantized_columns(context)
        yield from _check_variance_floors(context)

    if (
        problem.dataset.missing_per_row or problem.dataset.has_censoring
    ) and not problem.is_subsample:
        yield from _check_unobserved_columns(context)

    if spec.is_variational:
        yield from _check_unused_components(context)
        yield from _check_dominant_prior(context)
    else:
        yield from _check_distinct_rows(context)
        yield from _check_component_sizes(context)

    if check_outliers and spec.auto_regularize and problem.max_iter > 0 and not spec.has_noise:
        yield from _check_far_outlier(context)


def describe_nonconvergence(method: str, iteration_count: int) -> Diagnostic:
    """Return the diagnostic for a run of `method` that is unconverged after `iteration_count`."""
    iterations = format_count(iteration_count, METHODS[method].iteration_unit)
    return Diagnostic(
        DiagnosticKind.NOT_CONVERGED,
        f"The fit had not converged after {iterations}. Increase ",
        Option("max_iter"),
        ".",
    )


# Columns


def _check_constant_columns(
    context: DiagnosticContext, reduction: ColumnReduction
) -> Iterator[Diagnostic]:
    is_constant = ~reduction.slopes.any(1)
    if is_constant.any():
        columns = context.format_input_columns(reduction.dropped_columns[is_constant])
        state = (
            "constant or entirely censored" if context.data.dataset.has_censoring else "constant"
        )
        yield Diagnostic(
            DiagnosticKind.CONSTANT_COLUMN,
            f"The data is {state} in {columns}, {DROPPED_COLUMN_EFFECT}",
        )


def _check_collinear_columns(
    context: DiagnosticContext, reduction: ColumnReduction
) -> Iterator[Diagnostic]:
    is_collinear = reduction.slopes.any(1)
    if is_collinear.any():
        columns = context.format_input_columns(reduction.dropped_columns[is_collinear])
        predictors = context.format_fitted_columns(np.asarray(reduction.slopes.any(0)))
        yield Diagnostic(
            DiagnosticKind.COLLINEAR_COLUMN,
            f"The data in {columns} is collinear: it is a linear function of {predictors}, "
            f"{DROPPED_COLUMN_EFFECT}",
        )


def _check_constant_fitted_columns(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield a diagnostic if the spherical fit in `context` includes constant columns."""
    sorted_columns = context.problem.column_statistics.sorted_columns
    constant_flags = [column[0] == column[-1] for column in sorted_columns]
    if len(sorted_columns) > 1 and any(constant_flags):
        qualifier_clause = (
            ", except for any rare rows," if context.has_sampled_column_statistics else ""
        )
        columns = context.format_fitted_columns(np.array(constant_flags))
        yield Diagnostic(
            DiagnosticKind.CONSTANT_COLUMN,
            f"The data is constant{qualifier_clause} in {columns}, which reduces every spherical "
            "variance. Exclude constant columns.",
        )


def _check_clipped_columns(context: DiagnosticContext) -> Iterator[Diagnostic]:
    is_clipped = np.isfinite(find_clipping_limits(context.problem.column_statistics)).any(0)
    if is_clipped.any():
        yield Diagnostic(
            DiagnosticKind.CLIPPED_COLUMN,
            f"The values in {context.format_fitted_columns(np.asarray(is_clipped))} are clipped: "
            "many equal the minimum or maximum. They do not count as a cluster, but they bias the "
            "means and variances. To fit them as censored values, use ",
            Option("censoring", "auto"),
            ".",
        )


def _check_unobserved_columns(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield diagnostics for the columns in which a component has no exact value."""
    dataset = context.problem.dataset
    packed_model = context.result.pack_model(context.problem)
    row_flops = estimate_row_flops(packed_model.precision_cholesky.shape, dataset.missing_per_row)
    is_observed = dataset.map_reduce(
        partial(_find_observed_columns, packed_model), operator.or_, row_flops
    )
    is_observed = is_observed[: len(context.component_order)]  # Without any noise component.
    has_rows = is_observed[:, -1:]
    is_observed = is_observed[:, :-1]
    adjective = "uncensored" if dataset.has_censoring else "observed"
    for components, columns in context.iter_formatted_groups(~is_observed & has_rows):
        yield Diagnostic(
            DiagnosticKind.UNOBSERVED_COLUMN,
            f"In {components} the rows have no {adjective} value in {columns}, so those "
            "parameters are not identified.",
        )


def _find_observed_columns(
    packed_model: PackedMixture, block: DataBlock, row_slice: slice
) -> NDArray[np.bool_]:
    """Return the (k, d + 1) mask of the columns with an exact value in each component's rows.

    The last entry is whether the component has any row in `block`.
    Rows are assigned to components by their labels, or otherwise by `packed_model`.
    """
    assignments = assign_block_rows(packed_model, block, row_slice)
    if block.labels is not None and not packed_model.component_classes.size:
        assignments = np.where(block.labels < 0, assignments, block.labels)
    is_observed = np.zeros((len(packed_model.log_normalizers), block.rows.shape[1] + 1), np.bool_)
    is_observed[assignments, -1] = True
    is_exact = ~np.isnan(block.rows)
    if block.censoring is not None:
        is_exact &= block.censoring == 0
    row_indices, column_indices = np.nonzero(is_exact)
    is_observed[assignments[row_indices], column_indices] = True
    return is_observed


# Regularization


def _describe_estimated_shrinkage(context: DiagnosticContext) -> Diagnostic:
    regularizer = context.result.regularizer
    is_shrunk = regularizer.routine_mask
    shrinkage_counts = regularizer.shrinkage_counts[is_shrunk]
    weights = shrinkage_counts / (shrinkage_counts + context.result.statistics.counts[is_shrunk])
    return Diagnostic(
        DiagnosticKind.ESTIMATED_SHRINKAGE,
        f"In {context.format_components(is_shrunk)} the covariance is regularized by a shrinkage "
        f"of at most {weights.max():.2g}, which predicts new rows better at this sample size. For "
        "maximum likelihood, use ",
        Option("shrinkage", 0),
        ".",
    )


def _check_shrinkage(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield a diagnostic for covariance shrinkage caused by variance inflation or too few rows."""
    is_shrunk = context.degeneracies.is_shrunk
    if is_inflation_regularized(context.problem, context.result.regularizer):
        yield Diagnostic(
            DiagnosticKind.VARIANCE_INFLATION,
            "This covariance structure would inflate a component's variance far above that of its "
            "rows, as happens when a component is nearly constant in a column. Every covariance is "
            "therefore regularized by shrinkage toward the pooled within-component variances. Use "
            "a 'full' or 'diag' covariance, which shares no parameters among components.",
        )
    elif is_shrunk.any():
        qualifier = "complete" if context.problem.dataset.missing_per_row else "distinct"
        yield Diagnostic(
            DiagnosticKind.COVARIANCE_SHRINKAGE,
            f"In {context.format_components(is_shrunk)} there are too few {qualifier} "
            f"{context.rows_noun} to estimate a covariance, so it is regularized by shrinkage "
            "toward the pooled within-component variances. Check for outliers, or use a smaller k, "
            "a more constrained covariance or fewer columns.",
        )


def _check_point_masses(context: DiagnosticContext) -> Iterator[Diagnostic]:
    for description in _describe_collapses(context, context.degeneracies.is_point_mass):
        yield Diagnostic(
            DiagnosticKind.POINT_MASS,
            f"{description} That is a point mass, not a Gaussian cluster.",
        )


def _check_collapsed_components(context: DiagnosticContext) -> Iterator[Diagnostic]:
    for description in _describe_collapses(context, ~context.degeneracies.is_point_mass):
        yield Diagnostic(
            DiagnosticKind.COLLAPSED_COMPONENT,
            f"{description} A collapsed component need not be a cluster. Use a smaller k.",
        )


def _describe_collapses(
    context: DiagnosticContext, component_mask: NDArray[np.bool_]
) -> Iterator[str]:
    """Yield a sentence for each cause of collapsed variances in the (k,) `component_mask`."""
    statistics = context.result.statistics
    counts = statistics.counts[:, None]
    sample_variances = get_diagonals(statistics.scatter) / np.maximum(counts, EMPTY_COUNT)
    loading = context.result.regularizer.diagonal_loading
    # A shared covariance can collapse even where the rows of a small component vary.
    is_collapsed = context.degeneracies.is_collapsed & (sample_variances < loading)
    is_collapsed &= component_mask[:, None]
    is_single_row = counts < 1 + COUNT_TOLERANCE
    is_constant = sample_variances < CONSTANT_VARIANCE_RATIO * loading
    causes = {
        "a single row has no variance": is_single_row,
        f"the {context.rows_noun} have one repeated value": ~is_single_row & is_constant,
        f"the {context.rows_noun} are concentrated at one value": ~is_single_row & ~is_constant,
    }
    for cause, has_cause in causes.items():
        for components, columns in context.iter_formatted_groups(is_collapsed & has_cause):
            yield f"In {components} {cause} in {columns}."


def _check_single_level_components(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield diagnostics for the components that are loaded with the variance of a level."""
    is_loaded = find_level_loading(context.problem, context.result.regularizer)
    advice = " Use a smaller k." if context.degeneracies.is_confined.any() else ""
    for components, columns in context.iter_formatted_groups(is_loaded):
        yield Diagnostic(
            DiagnosticKind.SINGLE_LEVEL_COMPONENT,
            f"A component would collapse onto one level or repeated value in {columns}. To prevent "
            f"that, a quarter of the variance of the surrounding values is added in {components}."
            f"{advice}",
        )


def _check_singular_components(context: DiagnosticContext) -> Iterator[Diagnostic]:
    degeneracies = context.degeneracies
    is_singular = degeneracies.is_singular & ~degeneracies.is_collapsed
    for components, columns in context.iter_formatted_groups(is_singular):
        yield Diagnostic(
            DiagnosticKind.SINGULAR_COMPONENT,
            f"In {components} the conditional variance of {columns} is almost zero, because other "
            "columns determine its values.",
        )


def _check_quantized_columns(context: DiagnosticContext) -> Iterator[Diagnostic]:
    if context.is_quantized.any():
        yield Diagnostic(
            DiagnosticKind.QUANTIZED_COLUMN,
            f"The values in {context.format_fitted_columns(context.is_quantized)} lie on a grid. "
            "To prevent a collapse onto it, every component is regularized with the variance of "
            "rounding to that grid.",
        )


def _check_variance_floors(context: DiagnosticContext) -> Iterator[Diagnostic]:
    has_floor = find_variance_floors(context.problem, context.result.regularizer)
    is_singular = context.degeneracies.is_singular.any(0)
    is_collapsed = has_floor & is_singular
    has_floor_without_singularity = has_floor & ~is_singular
    if is_collapsed.any():
        yield Diagnostic(
            DiagnosticKind.VARIANCE_FLOOR,
            f"A collapsed variance in {context.format_fitted_columns(is_collapsed)} is "
            "regularized with a placeholder, which inflates the log-likelihood.",
        )
    if has_floor_without_singularity.any():
        columns = context.format_fitted_columns(has_floor_without_singularity)
        yield Diagnostic(
            DiagnosticKind.VARIANCE_FLOOR,
            f"To prevent a collapse, a variance in {columns} is regularized by adding a "
            "placeholder.",
        )


# The prior


def _check_unused_components(context: DiagnosticContext) -> Iterator[Diagnostic]:
    is_active = context.result.statistics.counts >= MIN_ACTIVE_COUNT
    if not is_active.all():
        yield Diagnostic(
            DiagnosticKind.UNUSED_COMPONENTS,
            f"The data needs {np.count_nonzero(is_active)} of "
            f"{format_count(len(is_active), 'component')}. "
            "The others are empty, and have the parameters of the prior.",
        )


def _check_dominant_prior(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield a diagnostic if the prior contributes over half of an active component's variance."""
    prior = context.problem.spec.prior
    model = context.result.model
    mean_scatter = prior.mean_precision * np.square(model.means - prior.mean)
    prior_scatter = get_diagonals(prior.scatter) + mean_scatter
    if context.problem.structure.is_tied:
        prior_scatter = prior_scatter.mean(0, keepdims=True)
    if context.problem.structure.is_spherical:
        prior_scatter = prior_scatter.mean(1, keepdims=True)
    degrees_of_freedom = compute_posterior_parameters(prior, model).degrees_of_freedom
    posterior_scatter = degrees_of_freedom[:, None] * get_diagonals(model.covariances)
    is_active = context.result.statistics.counts >= MIN_ACTIVE_COUNT
    is_dominated = is_active & (2 * prior_scatter > posterior_scatter).any(1)
    if is_dominated.any():
        yield Diagnostic(
            DiagnosticKind.DOMINANT_PRIOR,
            f"In {context.format_components(is_dominated)} a variance comes mostly from the prior, "
            "not from the rows. For narrower clusters, reduce the prior's covariance and mean "
            "precision.",
        )


# Row counts and outliers


def _check_distinct_rows(context: DiagnosticContext) -> Iterator[Diagnostic]:
    distinct_row_count = context.problem.column_statistics.distinct_row_count
    if distinct_row_count < len(context.component_order):
        qualifier_clause = (
            ", except for any rare rows" if context.has_sampled_column_statistics else ""
        )
        yield Diagnostic(
            DiagnosticKind.TOO_FEW_DISTINCT_ROWS,
            "There are fewer distinct rows than components: "
            f"{distinct_row_count}{qualifier_clause}. Use a smaller k.",
        )


def _check_component_sizes(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield diagnostics for empty, reinitialized or small components.

    If the noise component has absorbed all rows, yield only the diagnostic for that.
    """
    counts = context.result.statistics.counts
    has_enough_rows = counts.min() >= context.problem.limits.min_reliable_rows
    if has_enough_rows and not context.result.reinitialization_count:
        return
    if counts.sum() < COUNT_TOLERANCE:
        yield Diagnostic(
            DiagnosticKind.ALL_NOISE,
            "The noise component absorbed every row: the fit found no cluster of this structure.",
        )
        return
    yield from _check_empty_components(context)
    yield from _check_small_components(context)


def _check_empty_components(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield a diagnostic if a component is empty, or was reinitialized after becoming empty."""
    is_empty = context.result.model.weights == 0
    was_reinitialized = context.result.reinitialization_count > 0
    if is_empty.any():
        qualifier = ", even after reinitialization" if was_reinitialized else ""
        yield Diagnostic(
            DiagnosticKind.EMPTY_COMPONENT,
            f"No rows are assigned to {context.format_components(is_empty)}{qualifier}, so the "
            "weight there is zero. Use a smaller k.",
        )
    elif was_reinitialized:
        yield Diagnostic(
            DiagnosticKind.REINITIALIZED_COMPONENT,
            "A component became empty, and was reinitialized by splitting another.",
        )


def _check_small_components(context: DiagnosticContext) -> Iterator[Diagnostic]:
    problem = context.problem
    result = context.result
    min_rows = problem.limits.min_reliable_rows
    is_small = (result.statistics.counts < min_rows - COUNT_TOLERANCE) & (result.model.weights != 0)
    if not is_inflation_regularized(problem, result.regularizer):
        is_small &= result.regularizer.required_shrinkage_counts == 0  # See `_check_shrinkage`.
    if is_small.any():
        qualifier = " each" if np.count_nonzero(is_small) > 1 else ""
        if problem.dataset.has_weights:
            qualifier += ", counted by weight"
        yield Diagnostic(
            DiagnosticKind.SMALL_COMPONENT,
            f"In {context.format_components(is_small)} there are fewer than {min_rows} "
            f"{context.rows_noun}{qualifier}, so the estimates are imprecise. Check for outliers, "
            "or use a smaller k or a more constrained covariance.",
        )


def _count_variance_observations(context: DiagnosticContext) -> list[float]:
    """Return the total weight of the values from which each component's variances are estimated."""
    structure = context.problem.structure
    counts: list[float] = context.result.statistics.counts.tolist()
    if structure.is_tied:
        counts = [sum(counts)] * len(counts)
    pooled_columns = context.problem.dataset.shape[1] if structure.is_spherical else 1
    return [pooled_columns * count for count in counts]


def _may_have_far_outlier(context: DiagnosticContext) -> bool:
    """Return whether the bounding box of the rows has a point that would be a far outlier.

    The outlier threshold grows with the row count, so most large fits need no pass over the rows.
    """
    dataset = context.problem.dataset
    if dataset.missing_per_row:  # An imputed value can be outside the box.
        return True
    box = context.data.schema.values.astype(np.float64)
    if context.column_reduction:
        box = box.take(context.column_reduction.kept_columns, axis=1)
    max_weight = dataset.weight_range[1] if dataset.has_weights else 1.0
    min_sample_size = min(_count_variance_observations(context)) / max_weight
    if isinstance(context.result, LowRankResult):
        max_squared_distance = context.result.max_squared_distance
    else:
        max_squared_distance = bound_squared_distance(context.result.model, box)
    return is_far_outlier(max_squared_distance, min_sample_size, dataset.shape[1])


def _check_far_outlier(context: DiagnosticContext) -> Iterator[Diagnostic]:
    """Yield a diagnostic if the lowest-density row roughly doubles a variance of its component."""
    problem = context.problem
    result = context.result
    if problem.spec.is_student or not _may_have_far_outlier(context):  # t downweights outliers.
        return
    packed_model = result.pack_model(problem)
    row_index = find_lowest_density_row(problem, packed_model)
    row_slice = slice(row_index, row_index + 1)
    block = problem.dataset.read_block(row_slice)
    component = assign_block_rows(packed_model, block, row_slice)[0]
    if _has_fixed_covariance(problem, component):
        return

    row = block.rows
    if block.missing_per_row or block.has_inexact_values:
        unweighted = block._replace(weights=None)
        row = select_backend(block, packed_model).evaluate_rows(
            unweighted, packed_model, Output.IMPUTED_VALUES
        )
    centered = row - result.model.means[component]
    squared_distance = compute_squared_distances(
        centered, result.model.precision_cholesky[component]
    )[0]
    row_weight = 1.0 if block.weights is None else float(block.weights[0])
    sample_size = _count_variance_observations(context)[component] / row_weight
    if is_far_outlier(float(squared_distance), sample_size, row.shape[1]):
        input_index = int(context.data.get_input_indices(np.array([row_index]))[0])
        components = context.format_components(np.arange(len(result.model.weights)) == component)
        yield Diagnostic(
            DiagnosticKind.FAR_OUTLIER,
            "Row ",
            RowIndex(input_index),
            f" is a far outlier, which inflates the covariance of {components}. Remove it, "
            "increase k, or fit with noise.",
        )


def _has_fixed_covariance(problem: Problem, component: int) -> bool:
    fixed = problem.constraints.fixed
    if not fixed:
        return False
    if problem.structure.is_tied:
        return bool(fixed.has_covariance.any())
    return component in np.flatnonzero(fixed.has_covariance)

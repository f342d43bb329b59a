"""Imputation of missing values, by conditional means or by conditional draws."""

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray, IntArray
from mixtura.backends.packing import estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.data.dataset import apply_to_blocks
from mixtura.distribution.conditioning import impute_conditional_means
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.missing_values import iterate_missing_distributions
from mixtura.distribution.moments import ComponentMixtures, check_means_exist, compute_moments
from mixtura.distribution.observations import read_observations
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.sampling import sample_box, sample_t_factors, transform_standard_rows
from mixtura.distribution.transforms import invert_rows
from mixtura.io.tables import Table, check_no_infinities
from mixtura.model.parameters import NO_BOX, NoiseComponent, Parameters


def _sample_indices(weights: FloatArray, rng: np.random.Generator) -> IntArray:
    """Return a column index for each row of the (n, m) `weights`, drawn in proportion to them."""
    cumulative = weights.cumsum(1)
    thresholds = rng.random((len(weights), 1)) * cumulative[:, -1:]
    indices: IntArray = (cumulative <= thresholds).sum(1)
    return indices


def _get_component(mixture: MixtureParameters, j: int) -> MixtureParameters:
    """Return component `j` of `mixture` alone, in transformed units."""
    gaussians = mixture.gaussians
    parameters = Parameters(
        weights=np.ones(1),
        means=gaussians.means[j : j + 1],
        covariances=gaussians.covariances[j : j + 1],
        degrees_of_freedom=gaussians.degrees_of_freedom[j : j + 1],
    )
    component = MixtureParameters(parameters, NoiseComponent(0.0, NO_BOX), None, None)
    component.cache_factorization(mixture.precision_cholesky[j : j + 1])
    return component


def _sample_component(
    component: MixtureParameters, block: DataBlock, rng: np.random.Generator
) -> FloatArray:
    """Return the rows of `block`, with the NaNs drawn conditionally from the one `component`."""
    samples = block.rows.copy()
    for distributions in iterate_missing_distributions(component, block, rng):
        n, m = distributions.columns.shape
        nodes = _sample_indices(distributions.node_weights[:, 0], rng)
        loadings = distributions.loadings[:, 0, 0]
        deviations = np.vecdot(loadings, rng.standard_normal((n, 1, loadings.shape[2])))
        if distributions.specific_variances is not None:
            stds = np.sqrt(distributions.specific_variances[:, 0, 0])
            deviations += stds * rng.standard_normal((n, m))
        if distributions.degrees_of_freedom is not None:
            nu = np.full(n, distributions.degrees_of_freedom.item())
            deviations *= sample_t_factors(nu, rng)[:, None]
        locations = distributions.locations[np.arange(n), 0, nodes]
        samples[distributions.row_indices[:, None], distributions.columns] = locations + deviations
    return samples


def _sample_missing_values(
    evaluator: Evaluator, block: DataBlock, rng: np.random.Generator
) -> FloatArray:
    """Return (n, d) rows in original units, with conditional draws where `block` has NaN.

    For each row x, draw a component from its responsibilities. For a Gaussian and exact values,
    then draw e ~ N(0, Σ). By Matheron's rule, e plus the conditional mean of x − e is a conditional
    draw from that component.
    """
    mixture = evaluator.mixture
    gaussians = mixture.gaussians
    components = _sample_indices(evaluator.compute_bounded_responsibilities(block), rng)
    samples = rng.standard_normal(block.rows.shape)
    zero_means = np.zeros(gaussians.means.shape)
    transform_standard_rows(mixture, samples, components, zero_means)

    noise_index = len(gaussians.weights)
    for j in np.unique(components).tolist():
        indices = np.flatnonzero(components == j)
        if j == noise_index:
            samples[indices] = sample_box(mixture.noise.box, len(indices), rng)
            continue
        component = _get_component(mixture, j)
        if mixture.degrees_of_freedom is None and block.censoring is None:
            samples[indices] += impute_conditional_means(
                block.rows[indices] - samples[indices], Evaluator(component).get_packed(FLOAT64)
            )
        else:
            samples[indices] = _sample_component(component, block.take_rows(indices), rng)
    return invert_rows(samples, mixture.transforms) if mixture.transforms else samples


def _compute_missing_means(evaluator: Evaluator, block: DataBlock) -> FloatArray:
    """Return (n, d) rows in original units, with conditional means where `block` has NaN."""
    mixture = evaluator.mixture
    # One exact value in a row is enough for an untransformed t mean to exist.
    if mixture.degrees_of_freedom is not None and np.isnan(block.rows).all(1).any():
        check_means_exist(mixture, range(mixture.column_count), mixture.degrees_of_freedom)
    means = block.rows.copy()
    evaluator.evaluate_block_in_float64(block, Output.IMPUTED_VALUES, means)
    if mixture.transforms is None:
        return means

    is_transformed = np.array([transform is not None for transform in mixture.transforms])
    indices = np.flatnonzero(np.isnan(block.rows[:, is_transformed]).any(1))
    if not len(indices):
        return means
    block = block.take_rows(indices)
    responsibilities = evaluator.compute_bounded_responsibilities(block)
    for distributions in iterate_missing_distributions(mixture, block):
        columns = distributions.columns
        for column in np.unique(columns[is_transformed[columns]]).tolist():
            is_column = columns == column
            components = ComponentMixtures.from_missing_values(
                distributions, responsibilities, is_column
            )
            column_means, _ = compute_moments(mixture, [column], components, with_covariances=False)
            means[indices[distributions.row_indices[is_column.any(1)]], column] = column_means[:, 0]
    return means


def impute_table(
    evaluator: Evaluator, table: Table, rng: np.random.Generator | None, threads: int | None
) -> FloatArray:
    """Return a copy of `table.values` in which each NaN is replaced.

    The replacement is the conditional mean if `rng` is None, and otherwise a conditional draw.
    """
    values = table.values
    check_no_infinities(table, range(len(values)))
    imputed = np.array(values, values.dtype if values.dtype.kind == "f" else FLOAT64, order="C")

    def impute_block(block: DataBlock, row_slice: slice) -> None:
        if evaluator.mixture.needs_conversion(table):
            block = read_observations(evaluator.mixture, table, row_slice).get_valid_block()
        rows = imputed[row_slice]
        indices = np.flatnonzero(np.isnan(rows).any(1))
        if not len(indices):
            return
        block = block.take_rows(indices)
        if rng is None:
            replacements = _compute_missing_means(evaluator, block)
        else:
            replacements = _sample_missing_values(evaluator, block, rng)
        if rng is not None or evaluator.mixture.needs_conversion(table):
            replacements = np.where(np.isnan(rows[indices]), replacements, rows[indices])
        rows[indices] = replacements

    if rng is not None:
        threads = 1  # The blocks share `rng`, so they must run in order.
    covariance_shape = evaluator.mixture.gaussians.covariances.shape
    row_flops = estimate_row_flops(covariance_shape, missing_per_row=1)
    apply_to_blocks(impute_block, values, FLOAT64, row_flops, threads)
    return imputed

"""V, the log-likelihood that a mixture gains from how its columns were recorded.

V has a term for the shape of each population's marginals (see `shape_gain`), and one for components
that are narrower than the levels resolve. It restores what a loading of step²/12 costs.
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.em.regularization import find_level_loading
from mixtura.model.layouts import get_diagonals
from mixtura.search.populations import Populations, find_populations
from mixtura.search.shape_gain import compute_shape_gains

EPSILON = float(np.finfo(np.float64).eps)
# In squared steps. At this variance, the mean log-density equals that of a certain level, ln 1.
UNIT_ENTROPY_VARIANCE = 1 / (2 * math.pi * math.e)
# A component is on a pile if its mean is within this many of its rows' standard deviations, as
# when 80% of a Gaussian is clipped, plus the tolerance times the pile's latent standard deviation.
MAX_PILE_OFFSET = 0.35
MEAN_TOLERANCE = 0.05


class RecordingGains(NamedTuple):
    """The terms of V, in nats, for a mixture of k components in g populations."""

    populations: Populations
    shape_gains: FloatArray  # (g, d)
    concentration_gains: FloatArray  # (k,)
    rare_level_gain: float
    loading_loss: float

    @property
    def total(self) -> float:
        gain = self.shape_gains.sum() + self.concentration_gains.sum() + self.rare_level_gain
        return float(gain - self.loading_loss)

    def estimate_merge_savings(self, targets: IntArray) -> FloatArray:
        """Return the (k,) decrease of V if each component is merged into its entry of `targets`."""
        savings = self.concentration_gains.copy()
        for components, gains in zip(self.populations.components, self.shape_gains, strict=True):
            if len(components) > 1:
                is_internal = np.isin(targets[components], components)
                savings[components[is_internal]] += gains.sum() / (len(components) - 1)
        return savings


def compute_recording_gains(problem: Problem, result: EMResult) -> RecordingGains:
    """Return the terms of V for `result`. `problem.recordings` must not be empty."""
    populations = find_populations(problem, result)
    return RecordingGains(
        populations=populations,
        shape_gains=compute_shape_gains(problem, result, populations),
        concentration_gains=_compute_concentration_gains(problem, result, populations),
        rare_level_gain=_compute_rare_level_gain(problem, result, populations),
        loading_loss=_compute_loading_loss(problem, result, populations),
    )


def _compute_row_gains(variances: FloatArray, row_variances: FloatArray) -> FloatArray:
    """Return the mean log-density of Gaussians with `variances`, minus that of a standard one.

    The values have `row_variances` about each mean, and variance 1 under the standard Gaussian.
    """
    gains: FloatArray = (1 - np.log(variances) - row_variances / variances) / 2
    return gains


def _find_resolutions(problem: Problem, result: EMResult, populations: Populations) -> FloatArray:
    """Return the smallest variances that the values resolve, with shape (k, recorded columns)."""
    sample_stds = np.sqrt(np.abs(get_diagonals(populations.sample_covariances)))
    resolutions = []
    for a, recording in problem.recordings.items():
        means = result.model.means[:, a]
        level_variances = recording.get_level_variances(means)
        tolerances = MAX_PILE_OFFSET * sample_stds[:, a] + MEAN_TOLERANCE * np.sqrt(level_variances)
        is_confined = recording.is_at_level(means, tolerances)
        min_variance = problem.column_statistics.min_variances[a]
        if recording.is_discrete:
            is_confined &= sample_stds[:, a] < recording.step / math.sqrt(12)
            min_variance = min(min_variance, UNIT_ENTROPY_VARIANCE * recording.step**2)
        resolutions.append(np.maximum(np.where(is_confined, level_variances, 0), min_variance))
    variances = get_diagonals(result.model.covariances)[:, list(problem.recordings)]
    return np.asarray(np.maximum(np.column_stack(resolutions), EPSILON * variances))


def _compute_concentration_gains(
    problem: Problem, result: EMResult, populations: Populations
) -> FloatArray:
    """Return the (k,) log-likelihood that components gain below the resolution of the columns.

    No direction may score higher than a Gaussian with the variance that a level stands for. That
    includes oblique directions, because the difference of two ratings has levels too. Variances are
    conditional on the continuous columns.
    """
    model = result.model
    sample_covariances = populations.sample_covariances
    columns = list(problem.recordings)
    resolutions = _find_resolutions(problem, result, populations)
    loading = result.regularizer.diagonal_loading[:, columns] / resolutions
    if model.layout.is_diagonal:
        variances = get_diagonals(model.covariances)[:, columns] / resolutions
        row_variances = get_diagonals(sample_covariances)[:, columns] / resolutions + loading
    else:
        # Σ⁻¹ restricted to `columns` is the precision conditional on the other columns.
        factors = model.precision_cholesky
        scaled_factors = factors[:, :, columns] * np.sqrt(resolutions)[:, None]
        precisions, axes = np.linalg.eigh(scaled_factors.swapaxes(1, 2) @ scaled_factors)
        variances = 1 / np.maximum(precisions, EPSILON)
        residual_maps = factors.swapaxes(1, 2) @ (scaled_factors @ axes) * variances[:, None]
        row_variances = (residual_maps * (sample_covariances @ residual_maps)).sum(1)
        row_variances += (np.square(axes) * loading[:, :, None]).sum(1)
    row_gains = np.maximum(_compute_row_gains(variances, row_variances), 0)
    gains: FloatArray = result.statistics.counts * row_gains.sum(1)
    return gains


def _compute_rare_level_gain(problem: Problem, result: EMResult, populations: Populations) -> float:
    """Return the log-likelihood that components gain from unequal variances in rare flags.

    The variance of such a column is its rate, so a component would gain by excluding the rare rows.
    """
    variances = get_diagonals(result.model.covariances)
    row_variances = get_diagonals(populations.sample_covariances)
    row_variances = row_variances + result.regularizer.diagonal_loading
    gain = 0.0
    for a, recording in problem.recordings.items():
        total_variance = populations.total_variances[a]
        if 0 < total_variance < UNIT_ENTROPY_VARIANCE * recording.step**2:
            row_gains = _compute_row_gains(
                variances[:, a] / total_variance, row_variances[:, a] / total_variance
            )
            gain += max(float(result.statistics.counts @ row_gains), 0)
    return gain


def _compute_loading_loss(problem: Problem, result: EMResult, populations: Populations) -> float:
    """Return the log-likelihood that `populations` lose to the loading of their levels and piles.

    One collapsed component brings that loading upon others. Unless the loss is restored, a run that
    stays just above the collapse ranks higher.
    """
    regularizer = result.regularizer
    if not np.count_nonzero(regularizer.diagonal_loading):
        return 0.0
    is_level_loaded = find_level_loading(problem, regularizer)
    loss = 0.0
    for a, recording in problem.recordings.items():
        unit_variance = UNIT_ENTROPY_VARIANCE * recording.step**2
        total_variance = populations.total_variances[a]
        for g, components in enumerate(populations.components):
            loading = regularizer.diagonal_loading[components, a].min()
            variance = populations.variances[g, a]
            if is_level_loaded[components, a].all():
                restored_variance = max(variance, loading)
            else:
                loading = min(loading, recording.step**2 / 12)
                is_rare = total_variance < unit_variance
                restored_variance = total_variance if is_rare else max(variance, unit_variance)
            if loading and 0 < restored_variance < variance + loading:
                log_ratio = math.log((variance + loading) / restored_variance)
                loss += 0.5 * populations.counts[g] * log_ratio
    return float(loss)

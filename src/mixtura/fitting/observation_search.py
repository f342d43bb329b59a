"""The automatic parts of the observation model: detector limits, transforms and their exponents.

Transforms are chosen on a sample of rows, by BIC. Pilot fits under a few simple transforms give a
start. From the best, the choice of each column's transform within the pilot's components alternates
with a new pilot fit, while BIC improves.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import Diagnostic, DiagnosticKind, InputError, Option
from mixtura._utils.threads import ThreadPool
from mixtura.backends.dispatch import select_backend
from mixtura.backends.protocol import Output
from mixtura.data.censoring import censor_data
from mixtura.data.labels import UNKNOWN_LABEL
from mixtura.data.ranges import get_machine_epsilon
from mixtura.data.validated_data import ValidatedData, create_unchecked_dataset
from mixtura.distribution.transforms import Transform, iterate_transforms, transform_rows
from mixtura.em.column_statistics import (
    ColumnStatistics,
    compute_column_statistics,
    find_clipping_limits,
    sample_statistics_rows,
)
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem, ignore_progress
from mixtura.em.regularization import VARIANCE_FLOOR_RATIO
from mixtura.em.spec import Family
from mixtura.fitting.config import FitConfig
from mixtura.fitting.driver import find_best_fit
from mixtura.fitting.observation import ObservationModel, find_error_columns
from mixtura.fitting.preprocessing import PreparedFit, compute_unpenalized_statistics
from mixtura.fitting.transform_profile import ColumnProfile, count_transform_parameters
from mixtura.model.layouts import whiten_rows
from mixtura.search.scoring import compute_penalized_score

Transforms = tuple[Transform | None, ...]

SAMPLE_SIZE = 5000  # rows
SAMPLE_ROWS_PER_COMPONENT = 50
MAX_ROUNDS = 8
MIN_GAIN = 0.1  # in nats, for another round
PILOT_TOLERANCE = 1e-5  # nats per row
MAX_PILOT_COMPONENTS = 12  # if k is to be selected; `select` itself may find more
MAX_PROFILED_PILOTS = 4  # the smallest untransformed pilots, whose components give further starts
PILOT_LOOKAHEAD = 2  # values of k that are tried after the best
# A column with fewer distinct values keeps its scale, because a density on a grid is not comparable
# across transforms: on a flag, all of them are linear, but their Jacobians differ.
MIN_DISTINCT_VALUES = 12


def resolve_observation_model(
    data: ValidatedData, config: FitConfig, k_values: Sequence[int], pool: ThreadPool
) -> tuple[ValidatedData, FitConfig]:
    """Return `data` with notes on the automatic choices, and `config` with those choices made.

    `k_values` are the ascending numbers of components that the fit may have.
    """
    model = config.observation
    if not (model.has_automatic_limits or model.unresolved_columns):
        return data, config
    data.row_counts.check_columns(data.column_names)
    notes = []
    if model.has_automatic_limits:
        limits = find_clipping_limits(_compute_statistics(data, pool))
        if data.schema.values.dtype == np.float32:  # 0.7, not 0.699999988, also censors float64.
            limits = limits.astype(np.float32).astype(str).astype(np.float64)
        has_limits = np.isfinite(limits).any()
        model = replace(model, limits=limits if has_limits else None, has_automatic_limits=False)
        notes.append(_describe_limits(limits, data.column_names))
    if model.unresolved_columns:
        if config.fixed and (config.fixed.has_mean.any() or config.fixed.has_covariance.any()):
            raise InputError(
                "Fixed means and covariances are in transformed units, so ",
                Option("transform"),
                " must be fixed too. Use a name such as 'log', or 'power:0.5' for a power.",
            )
        unresolved_columns = model.unresolved_columns
        model = _choose_transforms(data, replace(config, observation=model), k_values, pool)
        notes.append(_describe_transforms(model, unresolved_columns, data.column_names))
    return replace(data, notes=(*data.notes, *notes)), replace(config, observation=model)


def _compute_statistics(data: ValidatedData, pool: ThreadPool) -> ColumnStatistics:
    rows = sample_statistics_rows(create_unchecked_dataset(data, pool))
    return compute_column_statistics(rows, get_machine_epsilon(data.schema), pool)


def _describe_limits(limits: FloatArray, names: Sequence[str] | None) -> Diagnostic:
    entries = [
        f"column {format_column(names, a)} {'above' if side else 'below'} {limits[side, a]:g}"
        for a, side in np.argwhere(np.isfinite(limits.T)).tolist()
    ]
    message = "Found no detector limit, because no values pile up at the edge of a population."
    if entries:
        message = f"Found detector limits, and fitted as censored: {', '.join(entries)}."
    return Diagnostic(DiagnosticKind.DETECTOR_LIMITS, message)


def _describe_transforms(
    model: ObservationModel, columns: list[int], names: Sequence[str] | None
) -> Diagnostic:
    entries = [
        f"{transform.to_text()} for column {format_column(names, a)}"
        for a, transform in iterate_transforms(model.transforms)
        if a in columns
    ]
    message = "No transform improves the BIC, so none was chosen."
    if entries:
        message = f"Chose {', '.join(entries)}. Means and covariances are in transformed units."
    return Diagnostic(DiagnosticKind.CHOSEN_TRANSFORMS, message)


def _choose_transforms(
    data: ValidatedData, config: FitConfig, k_values: Sequence[int], pool: ThreadPool
) -> ObservationModel:
    """Return `config.observation` with a transform, or None, for each unresolved column."""
    model = config.observation
    if model.limits is not None:
        data = censor_data(data, model.limits)
    # Stretching the scale at a pile of clipped values would raise their density without bound.
    clipping_limits = find_clipping_limits(_compute_statistics(data, pool))
    sample_size = max(SAMPLE_SIZE, SAMPLE_ROWS_PER_COMPONENT * k_values[0])
    dataset = data.create_dataset(pool, config.label_components, FLOAT64)
    sample = dataset.sample_rows(sample_size, np.random.default_rng(0))
    label_components = None
    if sample.labels is not None and sample.labels.max() > UNKNOWN_LABEL:
        # The labels of the sample are already components, and −1 indexes the last entry.
        label_count = int(sample.labels.max()) + 1
        label_components = np.arange(label_count)
        if sample.labels.min() == UNKNOWN_LABEL:
            label_components = np.append(label_components, UNKNOWN_LABEL)
    pilot_config = FitConfig(
        k=k_values[0],
        covariance=config.covariance,
        family=config.family,
        starts=1,  # Under a poor transform, the tests would request every restart.
        tol=PILOT_TOLERANCE,
        ridge=config.ridge,
        noise=config.noise,
        label_components=label_components,
    )
    sample_data = replace(data, dataset=sample, label_values=None, weight_type=None)
    search_model = model
    if Family(config.family) is Family.GAUSSIAN:
        sample_data = censor_data(sample_data, clipping_limits)
    else:
        unclipped_columns = (
            a for a in model.automatic_columns if np.isinf(clipping_limits[:, a]).all()
        )
        search_model = replace(model, automatic_columns=tuple(unclipped_columns))
    max_k = min(max(k_values[0], config.min_k, MAX_PILOT_COMPONENTS), sample.expanded_row_count)
    pilot_k_values = [k for k in k_values if config.min_k <= k <= max_k] or [max_k]
    search = TransformSearch(sample_data, pilot_config, search_model, pilot_k_values, pool)
    transforms = search.find_best_transforms()
    estimated = [transforms[a] for a in model.unresolved_columns]
    return replace(
        model,
        transforms=transforms if any(transforms) else None,
        automatic_columns=(),
        parameter_count=sum(item is not None and item.parameter is not None for item in estimated),
    )


class Pilot(NamedTuple):
    """A fit to the sample under `transforms`."""

    score: float  # −BIC/2, with the penalized score as the log-likelihood
    transforms: Transforms
    problem: Problem
    result: EMResult


def _get_score(pilot: Pilot) -> float:
    return pilot.score


@dataclass
class TransformSearch:
    """The search for the unresolved transforms of `model`, by fits of `config` to `sample`."""

    sample: ValidatedData
    config: FitConfig
    model: ObservationModel
    k_values: list[int]
    pool: ThreadPool
    _pilots: dict[Transforms, list[Pilot]] = field(default_factory=dict)

    @cached_property
    def _block(self) -> DataBlock:
        return self.sample.dataset.read_block()

    @cached_property
    def _statistics(self) -> ColumnStatistics:
        return _compute_statistics(self.sample, self.pool)

    @cached_property
    def _parameter_cost(self) -> float:
        return math.log(max(self.sample.dataset.total_weight, 2)) / 2

    @cached_property
    def _free_columns(self) -> list[int]:
        """The unresolved columns, less the automatic ones that must keep their scale."""
        error_columns = find_error_columns(self.sample.dataset)
        columns = self._statistics.sorted_columns
        return [
            a
            for a in self.model.unresolved_columns
            if a not in self.model.automatic_columns
            or (a not in error_columns and len(np.unique(columns[a])) >= MIN_DISTINCT_VALUES)
        ]

    def find_best_transforms(self) -> Transforms:
        """Return the transform of each column that gives the best pilot fit."""
        if not self._free_columns:
            return self._replace_transforms({})
        best = max(map(self._find_best_pilot, self._iter_starts()), key=_get_score)
        for _ in range(MAX_ROUNDS):
            pilot = self._find_best_pilot(self._profile_columns(*self._compute_posteriors(best)))
            gain = pilot.score - best.score
            if gain > 0:
                best = pilot
            if not gain > MIN_GAIN:
                break
        return best.transforms

    def _replace_transforms(self, replacements: dict[int, Transform | None]) -> Transforms:
        transforms = self.model.transforms or (None,) * self.sample.shape[1]
        return tuple(replacements.get(a, item) for a, item in enumerate(transforms))

    def _create_uniform_start(self, exponent: int) -> Transforms:
        """Return the linear transforms for `exponent` 1, and the log where possible for 0."""
        is_positive = self.sample.schema.values[0] > 0
        replacements: dict[int, Transform | None] = {}
        for a in self._free_columns:
            if a not in self.model.automatic_columns:
                replacements[a] = (
                    Transform("power", exponent) if is_positive[a] else Transform("yeo-johnson", 1)
                )
            elif is_positive[a] and exponent == 0:
                replacements[a] = Transform("log")
        return self._replace_transforms(replacements)

    def _iter_starts(self) -> Iterator[Transforms]:
        """Yield the linear and logarithmic transforms, and the best ones within few components.

        The best linear pilot spends components on the skew, and then needs no transform.
        """
        linear = self._create_uniform_start(1)
        yield linear
        yield self._create_uniform_start(0)
        if self.k_values[0] > 1:
            ones = np.ones((len(self._block.rows), 1))
            yield self._profile_columns(ones, ones)
        for pilot in self._fit_pilots(linear)[:MAX_PROFILED_PILOTS]:
            yield self._profile_columns(*self._compute_posteriors(pilot))

    def _find_best_pilot(self, transforms: Transforms) -> Pilot:
        return self._fit_pilots(transforms)[-1]

    def _fit_pilots(self, transforms: Transforms) -> list[Pilot]:
        """Return the pilot fits under `transforms`, for `k_values` up to the best."""
        if transforms in self._pilots:
            return self._pilots[transforms]
        observation = ObservationModel(transforms if any(transforms) else None)
        config = replace(self.config, observation=observation)
        prepared_fit = PreparedFit.from_dataset(self.sample, config, self.pool, ignore_progress)
        problem = prepared_fit.problem.to_float64()
        transform_count = sum(count_transform_parameters(transforms[a]) for a in self._free_columns)
        pilots: list[Pilot] = []
        for k in self.k_values:
            result = find_best_fit(
                problem, replace(prepared_fit.config, k=k), np.random.default_rng(0)
            )
            statistics = compute_unpenalized_statistics(problem, result)
            if problem.spec.has_factors:
                score, parameter_count = (
                    result.statistics.log_likelihood,
                    result.count_parameters(problem, k),
                )
            else:
                score, parameter_count = (
                    compute_penalized_score(problem, result),
                    problem.count_parameters(k),
                )
            score += prepared_fit.compute_log_likelihood_offset(result, statistics)
            score -= self._parameter_cost * (parameter_count + transform_count)
            pilots.append(Pilot(score, transforms, problem, result))
            best_index = int(np.argmax([pilot.score for pilot in pilots]))
            if len(pilots) - best_index > PILOT_LOOKAHEAD:
                break
        return self._pilots.setdefault(transforms, pilots[: best_index + 1])

    def _compute_posteriors(self, pilot: Pilot) -> tuple[FloatArray, FloatArray]:
        """Return the (n, k) responsibilities of the components of `pilot`, and latent scales."""
        model = pilot.result.model
        block = self._block._replace(
            rows=transform_rows(self._block.rows, pilot.transforms), weights=None
        )
        if pilot.problem.dataset.column_indices is not None:
            block = block.select_columns(pilot.problem.dataset.column_indices)
        packed_model = pilot.result.pack_model(pilot.problem)
        responsibilities = select_backend(block, packed_model).evaluate_rows(
            block, packed_model, Output.RESPONSIBILITIES
        )
        responsibilities = responsibilities[:, : len(model.weights)]
        if block.labels is not None:
            is_labeled = block.labels != UNKNOWN_LABEL
            responsibilities[is_labeled] = np.eye(len(model.weights))[block.labels[is_labeled]]
        scales = np.ones(responsibilities.shape)
        for j, nu in enumerate(model.degrees_of_freedom):
            centered = np.nan_to_num(block.rows - model.means[j])
            squared_distances = np.square(whiten_rows(centered, model.precision_cholesky[j])).sum(1)
            scales[:, j] = (nu + centered.shape[1]) / (nu + squared_distances)
        return responsibilities, scales

    def _profile_columns(self, responsibilities: FloatArray, scales: FloatArray) -> Transforms:
        """Return the best transforms for the (n, k) `responsibilities` and latent `scales`."""
        block = self._block
        statistics = self._statistics
        sides = np.zeros(block.rows.shape, np.int8) if block.censoring is None else block.censoring
        if block.weights is not None:
            responsibilities = responsibilities * block.weights[:, None]
        replacements = {}
        for a in self._free_columns:
            row_mask = ~np.isnan(block.rows[:, a])
            selection = np.ix_(row_mask, responsibilities[row_mask].sum(0) > 0)
            values = block.rows[row_mask, a]
            min_magnitude = np.abs(values[values != 0]).min(initial=math.inf)
            floor = VARIANCE_FLOOR_RATIO * min(statistics.robust_variances[a], min_magnitude**2)
            profile = ColumnProfile(
                values=values,
                sides=sides[row_mask, a],
                responsibilities=responsibilities[selection],
                scales=scales[selection],
                bounds=self.sample.schema.values[:, a],
                min_variance=max(statistics.quantization_variances[a], floor),
                is_tied=self.config.structure.is_tied,
            )
            is_automatic = a in self.model.automatic_columns
            replacements[a] = (
                profile.choose_transform(self._parameter_cost)
                if is_automatic
                else profile.fit_power()
            )
        return self._replace_transforms(replacements)

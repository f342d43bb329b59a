"""The text summary of a mixture, in original units."""

from collections.abc import Sequence

import numpy as np

from mixtura._utils.formatting import (
    MAX_SUMMARY_COLUMNS,
    TextTable,
    build_component_table,
    escape_unprintable,
    format_mean_and_std,
    format_median_and_range,
)
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.transforms import iterate_transforms

CENTRAL_PROBABILITY = 0.6826894921370859  # Within one standard deviation of a Gaussian's mean.


def format_component_column(mixture: MixtureParameters, component: int, column: int) -> str:
    """Return the center and the spread of `component` in `column`, in original units.

    That is "mean ± standard deviation", or "location ± scale" for a t component. A transformed
    column is skewed and may have no mean, so it has the median and the central 68% interval.
    """
    location = mixture.gaussians.means[component, column]
    scale = np.sqrt(mixture.variances[component, column])
    transform = mixture.get_transform(column)
    if transform is None:
        return format_mean_and_std(location, scale)
    if mixture.degrees_of_freedom is not None:
        from scipy.special import stdtrit  # SciPy is slow to import.

        scale *= stdtrit(mixture.degrees_of_freedom[component], (1 + CENTRAL_PROBABILITY) / 2)
    values = transform.invert_values([location, location - scale, location + scale])
    return format_median_and_range(*values)


def _format_noise_range(mixture: MixtureParameters, column: int) -> str:
    bounds = mixture.noise.box[:, column]
    transform = mixture.get_transform(column)
    lower, upper = bounds if transform is None else transform.invert_values(bounds)
    return f"{lower:.4g} to {upper:.4g}"


def _get_label(mixture: MixtureParameters, column: int) -> str:
    return escape_unprintable(mixture.names[column]) if mixture.names else f"column {column}"


def describe_columns(mixture: MixtureParameters, columns: Sequence[int]) -> list[str]:
    """Return sentences on the family of `mixture`, and the transforms and limits of `columns`."""
    sentences = []
    if mixture.degrees_of_freedom is not None:
        sentences.append("The components are t distributions, and ± gives their scale.")
    transforms = [
        f"{transform.to_text()} for {_get_label(mixture, column)}"
        for column, transform in iterate_transforms(mixture.transforms)
        if column in columns
    ]
    if transforms:
        sentences.append(
            f"Transforms: {', '.join(transforms)}. "
            "These columns show the median and the central 68% interval."
        )
    limits = []
    if mixture.censoring is not None:
        for column in columns:
            for relation, limit in zip("≤≥", mixture.censoring[:, column], strict=True):
                if np.isfinite(limit):
                    limits.append(f"{_get_label(mixture, column)} {relation} {limit:g}")
    if limits:
        sentences.append(f"Censored: {', '.join(limits)}. The table describes the true values.")
    return sentences


def build_summary_blocks(mixture: MixtureParameters) -> list[str | TextTable]:
    """Return a table with each component's weight and columns, and any text that explains it."""
    columns = range(min(mixture.column_count, MAX_SUMMARY_COLUMNS))
    weights = [f"{weight:#.3g}" for weight in mixture.gaussians.weights]
    noise_fields = None
    if mixture.has_noise:
        ranges = [_format_noise_range(mixture, column) for column in columns]
        noise_fields = [f"{mixture.noise.weight:#.3g}", *ranges]
    blocks = build_component_table(
        mixture.names,
        weights,
        mixture.gaussians.means,
        np.sqrt(mixture.variances),
        noise_fields,
        format_field=lambda j, column: format_component_column(mixture, j, column),
        degrees_of_freedom=mixture.degrees_of_freedom,
    )
    if sentences := describe_columns(mixture, columns):
        blocks.append("\n".join(sentences))
    return blocks

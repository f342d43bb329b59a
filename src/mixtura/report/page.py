"""Rendering of the report from its Jinja template, page.html."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

import mixtura
from mixtura._utils.formatting import escape_unprintable
from mixtura.data.validation import RawData
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.summary import describe_columns, format_component_column
from mixtura.distribution.visualization import MixtureView
from mixtura.fitting.result import Fit
from mixtura.io.file import STANDARD_INPUT
from mixtura.plotting.style import get_color
from mixtura.report import figures, text
from mixtura.selection.result import Selection

MAX_TABLE_COLUMNS = 100


class ClusterSummary(NamedTuple):
    """The formatted description of one cluster."""

    component: int
    color: str
    weight: str
    features: str
    statistics: list[str]  # The center and spread for each column of the table.


def _summarize_cluster(
    mixture: Mixture, component: int, columns: list[int], features: str
) -> ClusterSummary:
    return ClusterSummary(
        component,
        color=get_color(component),
        weight=text.format_percent(mixture.weights[component]),
        features=features,
        statistics=[format_component_column(mixture._parameters, component, a) for a in columns],
    )


def _escape_value(value: Any) -> Any:
    """Return `value`, with unprintable characters escaped if its type is exactly `str`.

    A subclass of `str` is markup from the template, and is returned unchanged.
    """
    return escape_unprintable(value) if type(value) is str else value


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mixtura.report", ""),
        autoescape=True,
        finalize=_escape_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")


def render_report(
    result: Fit | Selection,
    data: RawData,
    path: str,
    fit_diagnostics: Sequence[str],
    file_diagnostics: Sequence[str],
    command: str,
) -> str:
    """Return the HTML of the report.

    Args:
        result: The fit or the selection to describe.
        data: The rows that were fitted.
        path: The input path. The page shows only its last component.
        fit_diagnostics: The diagnostics of the fit.
        file_diagnostics: The diagnostics of the file reader.
        command: The command line that reproduces the report.
    """
    fit = result if isinstance(result, Fit) else result.best
    view = MixtureView.from_data(fit.mixture._parameters, data._replace(labels=None))
    columns = view.find_discriminative_columns(MAX_TABLE_COLUMNS)
    features = text.describe_cluster_features(fit.mixture)
    paragraphs = [text.describe_cluster_sizes(view), text.describe_selection(result)]
    file_name = os.path.basename(os.path.normpath(path))
    return _load_template().render(
        source="standard input" if path == STANDARD_INPUT else file_name,
        headline=text.format_headline(result, fit),
        paragraphs=[paragraph for paragraph in paragraphs if paragraph],
        structure_description=text.describe_covariance_structure(fit),
        column_descriptions=describe_columns(view.mixture, columns),
        names=[view.labels[column] for column in columns],
        omitted_column_count=len(view.labels) - len(columns),
        clusters=[
            _summarize_cluster(fit.mixture, j, columns, features[j])
            for j in view.visible_components
        ],
        figures=[*figures.render_data_figures(view), *figures.render_score_figures(result, fit)],
        fit_diagnostics=fit_diagnostics,
        file_diagnostics=file_diagnostics,
        fit=fit,
        command=command,
        version=mixtura.__version__,
    )

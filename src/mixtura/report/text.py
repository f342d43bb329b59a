"""Formatting of a `Fit` or a `Selection` as the non-technical text of the report."""

import numpy as np

from mixtura._utils.formatting import format_count
from mixtura.data.weights import SAMPLING
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.visualization import MixtureView
from mixtura.fitting.result import Fit
from mixtura.model.structures import EQUAL, STRUCTURES_BY_NAME, VARYING
from mixtura.selection.result import Selection

CONFIDENT_PROBABILITY = 0.9  # The minimum responsibility of a confidently assigned row.
MIN_DISTINCT_FRACTION = 0.9  # Above this fraction of confident rows, the clusters are "distinct".
MIN_PARTIAL_OVERLAP_FRACTION = 0.6  # Above this fraction, the clusters "overlap partly".
MAX_LISTED_SIZES = 6  # For more clusters, only the range of the sizes is given.
MIN_FEATURE_Z_SCORE = 0.5  # A cluster mean with a larger absolute z-score is "high" or "low".
MAX_FEATURES_PER_CLUSTER = 3
# A smaller difference in a criterion is not strong evidence (Kass and Raftery 1995).
STRONG_EVIDENCE_THRESHOLD = 6


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage, which is 0% only for 0 and 100% only for 1."""
    if 0 < fraction < 0.095:
        return f"{np.format_float_positional(100 * fraction, 2, fractional=False, trim='-')}%"
    return "over 99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def _join_words(words: list[str], conjunction: str = "and") -> str:
    """Return the non-empty list `words` in the form "a, b and c"."""
    *leading_words, last_word = words
    if not leading_words:
        return last_word
    return f"{', '.join(leading_words)} {conjunction} {last_word}"


def format_headline(result: Fit | Selection, fit: Fit) -> str:
    """Return the page heading for `result`, with the row and cluster counts of its best `fit`."""
    unit = "effective row" if fit.weight_type == SAMPLING else "row"
    rows = format_count(round(fit.n_rows), unit)
    k = fit.posterior.k if fit.posterior else fit.k
    compares_k_values = isinstance(result, Selection) and len(set(result.table["k"])) > 1
    if fit.posterior or compares_k_values:
        clusters = format_count(k, "cluster") if k > 1 else "a single cluster"
        return f"The {rows} form {clusters}"
    return f"The {rows} as {format_count(k, 'cluster')}"


def _describe_overlap(view: MixtureView) -> str:
    is_confident = view.uncertainty <= 1 - CONFIDENT_PROBABILITY
    confident_fraction = float(np.average(is_confident, weights=view.row_weights))
    if confident_fraction > MIN_DISTINCT_FRACTION:
        overlap = "are distinct"
    elif confident_fraction > MIN_PARTIAL_OVERLAP_FRACTION:
        overlap = "overlap partly"
    else:
        overlap = "overlap widely"
    return (
        f"They {overlap}: {format_percent(confident_fraction)} of the rows belong to their cluster "
        f"with a probability of at least {CONFIDENT_PROBABILITY:.0%}."
    )


def describe_cluster_sizes(view: MixtureView) -> str:
    """Return a paragraph on the cluster weights, noise weight and overlap in `view`.

    The paragraph is empty for a single cluster without noise.
    """
    weights = view.mixture.gaussians.weights[view.visible_components]
    noise_weight = view.mixture.noise.weight
    sentences = []
    if len(weights) > MAX_LISTED_SIZES:
        size_range = f"{format_percent(weights.min())} to {format_percent(weights.max())}"
        sentences.append(f"The clusters contain from {size_range} of the rows each.")
    elif len(weights) > 1:
        sizes = _join_words([format_percent(weight) for weight in weights])
        sentences.append(f"The clusters contain {sizes} of the rows.")
    if noise_weight > 0:
        noise_percent = format_percent(noise_weight).capitalize()
        sentences.append(f"{noise_percent} of the rows are background noise.")
    if len(weights) > 1:
        sentences.append(_describe_overlap(view))
    return " ".join(sentences)


def describe_selection(result: Fit | Selection) -> str:
    """Return a paragraph on how k was selected in `result`, with any plausible alternative k."""
    if isinstance(result, Fit):
        if result.posterior:
            return f"The number of clusters was inferred from the data, with at most {result.k}."
        return "The number of clusters was specified. Omit -k to select it from the data."

    rows = result._rows
    best = result.best
    criterion = result.criterion.upper()
    if any(row.is_passed_over for row in rows):
        criterion = f"adjusted {criterion}"
    min_k = min(row.k for row in rows)
    max_k = max(row.k for row in rows)
    k_range = f"{min_k} to {max_k} clusters" if min_k < max_k else format_count(min_k, "cluster")
    text = f"This is the best by {criterion} of {format_count(len(rows), 'model')}, with {k_range}."

    best_row = next(row for row in rows if row.k == best.k and row.covariance == best.covariance)
    threshold = best_row.adjusted_criterion + STRONG_EVIDENCE_THRESHOLD
    plausible_k_values = {
        row.k for row in rows if row.is_fitted and row.adjusted_criterion < threshold
    }
    alternatives = [str(k) for k in sorted(plausible_k_values - {best.k})]
    if alternatives:
        text += (
            f" A model with k = {_join_words(alternatives, 'or')} is nearly as good, "
            "so the number of clusters is uncertain."
        )
    return text


def describe_covariance_structure(fit: Fit) -> str:
    """Return a sentence on the covariance structure of `fit`, or "" if it has one component."""
    if fit.k == 1:
        return ""
    if (loadings := fit.mixture.loadings) is not None:
        factors_text = format_count(loadings.shape[2], "factor")
        return f"The correlations within each cluster are described by {factors_text} of its own."
    d = fit.mixture.means.shape[1]
    structure = STRUCTURES_BY_NAME[fit.covariance].to_simplest_equivalent(fit.k, d)
    constraints = {
        "volume": structure.volume,
        "shape": structure.shape,
        "orientation": structure.orientation,
    }
    clauses = []
    for constraint, verb in [(VARYING, "differ in"), (EQUAL, "have the same")]:
        factors = [factor for factor in constraints if constraints[factor] == constraint]
        if factors:
            clauses.append(f"{verb} {_join_words(factors)}")
    if d > 1 and structure.is_diagonal:
        clauses.append("are spherical" if structure.is_spherical else "have no correlations")
    return f"The clusters {', and '.join(clauses)}."


def describe_cluster_features(mixture: Mixture) -> list[str]:
    """Return a phrase such as "high mass, low length" for each component of `mixture`.

    The phrase names the columns in which the component mean has the largest absolute z-score,
    relative to the mean and standard deviation of the mixture, in transformed units. For t
    components, the scale takes the place of the standard deviation.
    """
    centered_means = mixture.means - mixture._parameters.compute_mean()
    total_stds = np.sqrt(mixture.weights @ (mixture.variances + np.square(centered_means)))
    names = mixture.names or ()
    descriptions = []
    for z_scores in centered_means / total_stds:
        columns = np.argsort(-np.abs(z_scores), kind="stable")[:MAX_FEATURES_PER_CLUSTER]
        phrases = [
            f"{'high' if z_scores[column] > 0 else 'low'} {names[column]}"
            for column in columns
            if abs(z_scores[column]) > MIN_FEATURE_Z_SCORE
        ]
        descriptions.append(", ".join(phrases) or "near the overall average")
    return descriptions

"""Conversion of a `Fit` that version 0.1.0 pickled. See `_utils.released_classes`."""

from typing import Any

from mixtura.em.constraints import FixedParameters
from mixtura.fitting.config import FitConfig
from mixtura.fitting.prior import FittedPrior, freeze_prior
from mixtura.fitting.retained_data import RetainedData


def migrate_fit_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled attributes `state` of a `Fit` in the current format."""
    if "_recipe" not in state:
        return state
    state = state.copy()
    stored = state.pop("_recipe")
    prior = stored.prior
    if prior and prior.covariance is None:  # The values that were used are only in the posterior.
        prior = FittedPrior(**vars(freeze_prior(state["posterior"].prior, None)))
    fixed = stored.fixed
    if fixed:
        fixed = FixedParameters(
            weights=fixed.weights, means=fixed.means, covariances=fixed.covariances
        )
    mixture = state["mixture"]
    state["_config"] = FitConfig(
        k=len(mixture.weights),
        covariance=state["covariance"],
        method=state["method"],
        ridge=stored.ridge,
        noise=mixture.noise_box is not None,
        prior=prior,
        fixed=fixed,
        for_selection=stored.selecting,
    )
    state["_retained_data"] = RetainedData(stored.by_row, label_checksum=stored.pairing)
    return state

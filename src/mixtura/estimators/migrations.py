"""Conversion of an estimator that version 0.1.0 pickled. See `_utils.released_classes`.

The attributes of the `stored` arguments have the names of that version.
"""

from typing import Any

from mixtura.em.column_statistics import ColumnStatistics, DuplicateStatistics
from mixtura.em.degeneracy import Regularizer
from mixtura.em.initialization import Initialization
from mixtura.em.problem import Problem
from mixtura.em.spec import ModelSpec
from mixtura.em.stochastic import StochasticEMState
from mixtura.em.variational import PriorParams
from mixtura.estimators.initialization import InitialParameters
from mixtura.estimators.partial_fit.state import PartialFitState
from mixtura.fitting.online import OnlineEM, OnlineProblem, create_weight_only_dataset
from mixtura.fitting.stream_history import StreamHistory
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics
from mixtura.model.structures import CovarianceStructure

RENAMED_ATTRIBUTES = {
    "_stamps": "_covariance_checksums",
    "_searched": "_search_checksums",
    "_rows_seen": "_total_weight",
    "_prior_used": "_fitted_prior",
}


def _convert_problem(stored: Any) -> Problem:
    columns = stored.survey
    column_statistics = ColumnStatistics(
        medians=columns.medians,
        variances=columns.variances,
        robust_variances=columns.typical,
        quantization_variances=columns.rounding,
        min_variances=columns.resolution,
        sorted_columns=columns.ordered,
        duplicates=DuplicateStatistics(*columns.copies),
        observed_mask=columns.seen,
    )
    structure = CovarianceStructure(*stored.rule.structure)
    spec = ModelSpec(structure, ridge=stored.rule.ridge, auto_regularize=stored.wary)
    dataset = create_weight_only_dataset(len(columns.medians), stored.source.dtype)
    problem = Problem(dataset, spec, column_statistics)
    prior = PriorParams(*stored.rule.prior)
    return problem.with_prior(prior) if prior.component_count else problem


def _convert_online_em(stored: Any) -> OnlineEM:
    stream = stored.stream
    current = Initialization(
        FactorizedParameters(*stream.current.model),
        Regularizer(*stream.current.guard),
        stream.current.refills,
    )
    total_squared_weight = stream.squares
    if stream.seen < stored.rows:  # Version 0.1.0 treated the first rows' weights as frequencies.
        total_squared_weight = stream.seen**2 / stored.rows
    state = StochasticEMState(
        current=current,
        running_statistics=Statistics(*stream.quick),
        averaged_statistics=Statistics(*stream.slow),
        total_weight=stream.seen,
        total_squared_weight=total_squared_weight,
        half_life=stream.half_life,
        objective=stream.objective,
    )
    problem = OnlineProblem(_convert_problem(stored.setting.task), stored.setting.prior)
    return OnlineEM(problem, state, stored.rows)


def _convert_partial_fit_state(stored: Any) -> PartialFitState:
    online_em = _convert_online_em(stored.learner) if stored.learner else None
    if online_em is None:
        history = StreamHistory()
    elif stored.held is not None and (stored.searching or stored.unscaled):
        history = StreamHistory().append_batch(stored.held[:, :-1], stored.held[:, -1])
    else:
        history = StreamHistory(online_em.get_statistics())
    return PartialFitState(
        online_em=online_em,
        uses_search=stored.searching,
        pending_initialization=stored.unscaled and InitialParameters(**vars(stored.unscaled)),
        history=history,
        next_checkpoint=stored.next_look,
        call_count=stored.calls,
        attribute_fingerprint=stored.signature,
    )


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled attributes `state` of a mixture estimator in the current format."""
    state = {RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()}
    if "_course" in state:
        stored = state.pop("_course")
        state["_partial_fit_state"] = stored and _convert_partial_fit_state(stored)
    return state

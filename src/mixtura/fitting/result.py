"""`Fit`, the result of fitting one model."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import SummaryMixin, TextTable, format_count
from mixtura._utils.limits import has_long_kernel_calls
from mixtura._utils.messages import DiagnosticKind
from mixtura._utils.methods import METHODS
from mixtura._utils.progress import ProgressBar
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import Seed, check_integer, make_rng
from mixtura.data.weights import SAMPLING
from mixtura.distribution.mixture import Mixture
from mixtura.fitting.bootstrap.api import load_matching_data, run_bootstrap
from mixtura.fitting.bootstrap.result import Bootstrap
from mixtura.fitting.config import FitConfig
from mixtura.fitting.migrations import migrate_fit_state
from mixtura.fitting.prior import Posterior
from mixtura.fitting.retained_data import RetainedData

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ConvergenceWarning(UserWarning):
    """The warning that a fit reached `max_iter` before it converged."""


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The information criteria of a model, and their inputs. `Fit` documents the fields."""

    n_rows: float
    n_parameters: int
    log_likelihood: float
    entropy: float

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, p ln n − 2 ln L. Lower is better."""
        return self.n_parameters * math.log(self.n_rows) - 2 * self.log_likelihood

    @property
    def aic(self) -> float:
        """The Akaike information criterion, 2p − 2 ln L. Lower is better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def icl(self) -> float:
        """The integrated completed likelihood, `bic` + 2 `entropy`. Lower is better.

        It favors well-separated clusters.
        """
        return self.bic + 2 * self.entropy


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Scores, SummaryMixin):
    """A fitted mixture with its scores, objective history and diagnostics.

    It stores no rows of the data. It keeps any sample weights, labels and measurement errors for
    `bootstrap`, but omits them from a pickle.

    Attributes:
        mixture: The fitted distribution.
        covariance: The name of the covariance structure.
        method: The inference method: "soft", "hard", "variational" or "sgd".
        posterior: The posterior of a variational fit; otherwise None.
        n_rows: The sample size n: the number of fitted rows, the sum of frequency weights, or the
            effective sample size of sampling weights.
        n_parameters: The number p of free parameters in the weights, means and covariances.
            Constant columns, dropped collinear columns and unused components add no parameters. A
            noise component adds one, as do each degree of freedom and fitted transform parameter.
        log_likelihood: The log-likelihood ln L of `mixture`, summed over the rows. It ignores any
            labels.
        entropy: The entropy −Σ γ ln γ of the responsibilities, summed over the rows.
        history: The objective after each iteration of the final run, minus any regularization
            penalty. The objective is the log-likelihood for soft EM, the complete-data
            log-likelihood for hard EM, and the evidence lower bound for variational EM. A labeled
            row contributes only under its own component.
        converged: Whether the stopping rule was met within `max_iter` iterations.
        notes: The diagnostics, such as dropped columns or regularized covariances. Each note is a
            string with a `kind` attribute, as in `note.kind == "far_outlier"`. Programs should
            test the kind, because the wording may change. The troubleshooting guide lists all
            kinds.
        key: The dict key or group key of the dataset in `fit_many`; otherwise None.
    """

    mixture: Mixture
    covariance: str
    method: str
    posterior: Posterior | None
    history: FloatArray
    converged: bool
    notes: tuple[str, ...]
    _config: FitConfig
    _retained_data: RetainedData
    key: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_fit_state(state))

    @property
    def k(self) -> int:
        """The number of components."""
        return len(self.mixture.weights)

    @property
    def family(self) -> str:
        """The distribution of the components: "gaussian" or "t"."""
        return self._config.family

    @property
    def n_factors(self) -> int | None:
        """The number of factors of each component of a factor model; otherwise None."""
        loadings = self.mixture.loadings
        return None if loadings is None else loadings.shape[2]

    @property
    def n_iter(self) -> int:
        """The number of iterations of the final run."""
        return len(self.history)

    @property
    def weight_type(self) -> str | None:
        """The type of the sample weights, "frequency" or "sampling"; None without weights."""
        return self._retained_data.weight_type

    def bootstrap(
        self,
        data: Any,
        n: int = 200,
        seed: Seed = 0,
        *,
        weights: Any = None,
        labels: Any = None,
        measurement_errors: Any = None,
        threads: int | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Estimate standard errors and confidence intervals by the Bayesian bootstrap.

        Each replicate refits the model to randomly reweighted rows. It starts from this fit, and
        keeps its model, method and per-row arguments. A fitted transform is held constant.

        Args:
            data: The data that the model was fitted to. It is loaded into memory.
            n: The number of replicates, at least 2.
            seed: An int or a NumPy `Generator`.
            weights: The sample weights of the fit. They are required only if the fit was pickled,
                or if its data was not in memory.
            labels: The labels of the fit. They are required in the same cases as `weights`.
            measurement_errors: The errors of the fit, which are required in the same cases.
            threads: The number of threads. None uses all cores available to the process.
            progress: Whether to show a progress bar. None shows it after one second, in a terminal
                or a notebook.

        Returns:
            The parameters of the replicates, with their standard errors and intervals.

        Raises:
            ValueError: If `data`, `weights` or `labels` differ from those of the fit, or `n` is
                out of range.
        """
        replicate_count = check_integer("n", n, 2)
        rng = make_rng(seed)
        config = replace(self._config, covariance=self.covariance)
        with (
            ThreadPool(threads) as pool,
            ProgressBar(progress, "Bootstrap", " replicates", replicate_count) as progress_bar,
        ):
            validated_data = load_matching_data(
                data,
                weights,
                labels,
                measurement_errors,
                pool,
                mixture=self.mixture,
                retained_data=self._retained_data,
                n_rows=self.n_rows,
                log_likelihood=self.log_likelihood,
                is_screened=config.for_selection and self.n_iter == 0,
            )
            run_replicates = partial(
                run_bootstrap,
                mixture=self.mixture,
                config=config,
                label_checksum=self._retained_data.label_checksum,
                data=validated_data,
                replicate_count=replicate_count,
                rng=rng,
                pool=pool,
                progress_bar=progress_bar,
            )
            d = validated_data.shape[1]
            use_worker = has_long_kernel_calls(self.k, d, d) and not validated_data.is_remote
            bootstrap = pool.run_interruptibly(run_replicates, use_worker)
        # No replicate moves a parameter that is not identified, so its error appears to be zero.
        kinds = [getattr(note, "kind", None) for note in self.notes]
        notes = compress(self.notes, [kind == DiagnosticKind.UNOBSERVED_COLUMN for kind in kinds])
        return replace(bootstrap, notes=(*notes, *bootstrap.notes))

    def plot(
        self, data: Any = None, kind: str = "clusters", *, ax: "Axes | None" = None, **options: Any
    ) -> "Axes":
        """Plot the fitted mixture, or the objective at each iteration.

        Args:
            data: The rows to draw, as for `Mixture.plot`.
            kind: "history" for the objective, or any kind of `Mixture.plot`.
            ax: The Matplotlib axes to draw on. None creates a figure.
            **options: Further arguments of `Mixture.plot`.

        Returns:
            The axes of the plot.
        """
        from mixtura import plotting  # Matplotlib is slow to import.

        if plotting.check_plot_kind(data, kind, plotting.FIT_PLOT_KINDS) == "history":
            return plotting.plot_history(self.history, self.log_likelihood, self.method, ax)
        return self.mixture.plot(data, kind, ax=ax, **options)

    def _build_summary_blocks(self) -> list[str | TextTable]:
        """Return a description of the model and its scores, and a table of the components."""
        status = "converged" if self.converged else "stopped"
        method = METHODS[self.method]
        family = "" if self.mixture.degrees_of_freedom is None else "t family, "
        factors = f" with {format_count(self.n_factors, 'factor')}" if self.n_factors else ""
        row_unit = "effective rows" if self.weight_type == SAMPLING else "rows"
        return [
            f"k = {self.k}, {family}{self.covariance} covariance{factors}, "
            f"{round(self.n_rows):,} {row_unit}; "
            f"{method.display_name} {status} at {method.iteration_unit} {self.n_iter}\n"
            f"log-likelihood {self.log_likelihood:.2f}, BIC {self.bic:.2f}",
            *self.mixture._build_summary_blocks(),
        ]

"""The values of the `method` argument. The CLI imports this module, so it must not import NumPy."""

from typing import NamedTuple


class Method(NamedTuple):
    """A variant of EM."""

    display_name: str
    is_hard: bool = False  # The E-step assigns each row to its most probable component.
    is_variational: bool = False  # The M-step updates a posterior under a prior.
    is_stochastic: bool = False  # The parameters are updated after each minibatch.

    @property
    def iteration_unit(self) -> str:
        """The unit of one entry of `Fit.history`: "epoch" or "step"."""
        return "epoch" if self.is_stochastic else "step"

    @property
    def objective_name(self) -> str:
        """The name of the quantity that the method maximizes."""
        if self.is_variational:
            return "Lower bound"
        return "Complete-data log-likelihood" if self.is_hard else "Log-likelihood"


METHODS = {
    "soft": Method("soft EM"),
    "hard": Method("hard EM", is_hard=True),
    "variational": Method("variational EM", is_variational=True),
    "sgd": Method("SGD", is_stochastic=True),
}

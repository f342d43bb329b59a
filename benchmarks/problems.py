"""Cases, and the data and initial parameters that every library receives for each case."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.datasets import (
    PATCH_SIDES,
    MixtureFamily,
    Parameters,
    draw_anisotropic_mixture,
    sample_image_patches,
    sample_mixture,
    sample_spherical_clusters,
)

COMMON_STRUCTURES = ("full", "tied", "diag", "spherical")
# Among the peers, only mclust supports these structures.
MCLUST_STRUCTURES = ("EII", "EEI", "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV")
STRUCTURES = COMMON_STRUCTURES + MCLUST_STRUCTURES
SEPARATED_MEAN_STD = 3  # Per column, in units of a cluster's standard deviation.
DISTINCT_SEPARATION = 8  # The minimum Mahalanobis distance of "distinct" clusters.
ANISOTROPIC_MEAN_SCALES = {
    "anisotropic": 3.0,
    "anisotropic distinct": 8.0,
    "anisotropic overlapping": 2.5,
}


def is_diagonal(covariance: str) -> bool:
    """Return whether the structure `covariance` is stored as (k, d) variances."""
    return covariance in ("diag", "spherical") or covariance.endswith("I")


class Shape(NamedTuple):
    """The numbers of rows, columns and components, and the covariance structure."""

    n: int
    d: int
    k: int
    covariance: str = "full"

    def __str__(self) -> str:
        if self.n % 10**6 == 0:
            row_count = f"{self.n // 10**6}M"
        elif self.n % 1000 == 0:
            row_count = f"{self.n // 1000}k"
        else:
            row_count = str(self.n)
        return f"{row_count}, {self.d}, {self.k} {self.covariance}".removesuffix(" full")

    def format_labels(self) -> dict[str, str]:
        """Return the shape as the labels of a result."""
        return {"n, d, k": str(self)}


@dataclass(frozen=True)
class Problem:
    """The input of an adapter: the data `X`, the model to fit or query, and the run settings."""

    X: np.ndarray
    k: int
    initial: Parameters | None = None  # The initial parameters of EM, or the mixture to query.
    covariance: str = "full"
    threads: int = 1
    seed: int = 0
    device: str | None = None  # The PyTorch device of the input. None means a NumPy array.
    as_frame: bool = False
    option: str = ""  # A method or an option that only Mixtura supports.
    target_count: int = 1  # The number of trailing columns that a regression predicts.

    @property
    def is_diagonal(self) -> bool:
        return is_diagonal(self.covariance)

    def convert_input(self) -> Any:
        """Return `X` in the container that the case specifies: array, data frame or tensor."""
        if not self.as_frame:
            return self.move_to_device(self.X)
        import pandas as pd

        return pd.DataFrame(self.X)

    def move_to_device(self, array: np.ndarray) -> Any:
        """Return `array` as a tensor on `device`, or unchanged if `device` is None."""
        if self.device is None:
            return array
        import torch

        return torch.from_numpy(array).to(self.device)

    def pack_covariances(self) -> np.ndarray:
        """Return a copy of the initial covariances in the shape that scikit-learn uses."""
        covariances = self.initial.covariances
        if self.covariance == "tied":
            covariances = covariances[0]
        elif self.covariance == "spherical":
            covariances = covariances[:, 0]
        return covariances.copy()

    def compute_precisions(self) -> np.ndarray:
        """Return the inverses of the initial covariances, in scikit-learn's shape."""
        covariances = self.pack_covariances()
        if self.is_diagonal:
            return 1 / covariances
        precisions = np.linalg.inv(covariances)
        return (precisions + precisions.mT) / 2

    def build_init_arguments(self) -> dict[str, Any]:
        """Return `initial` as keyword arguments of scikit-learn's `GaussianMixture`."""
        return {
            "weights_init": self.move_to_device(self.initial.weights),
            "means_init": self.move_to_device(self.initial.means),
            "precisions_init": self.move_to_device(self.compute_precisions()),
        }

    def unpack_parameters(self, weights: Any, means: Any, covariances: Any) -> Parameters:
        """Return scikit-learn-shaped `weights`, `means` and `covariances` as `Parameters`."""
        weights, means, covariances = (
            array if isinstance(array, np.ndarray) else array.cpu().numpy()
            for array in (weights, means, covariances)
        )
        k, d = means.shape
        if self.covariance == "spherical":
            covariances = covariances[:, None]
        shape = (k, d) if self.is_diagonal else (k, d, d)
        return Parameters(weights, means, np.broadcast_to(covariances, shape))


@dataclass(frozen=True)
class Case:
    """The specification of a `Problem`, which is small enough to send to a worker process."""

    shape: Shape
    # "overlapping", "separated", "distinct", or a key of PATCH_SIDES or ANISOTROPIC_MEAN_SCALES.
    clusters: str = "overlapping"
    dtype: str = "float64"
    layout: str = "C"  # Or "Fortran" or "frame".
    seed: int = 0
    option: str = ""
    target_count: int = 1

    def format_labels(self) -> dict[str, str]:
        """Return the labels that identify the case in a table."""
        labels = self.shape.format_labels()
        labels["Data"] = f"{self.clusters}, {self.dtype}, {self.layout}".removesuffix(", C")
        if self.option:
            labels["Option"] = self.option
        if self.target_count > 1:
            labels["Targets"] = str(self.target_count)
        return labels

    def build_problem(self, threads: int) -> Problem:
        """Return a `Problem` with `threads`, generated rows and initial parameters for them."""
        X, initial = self._generate_data()
        order = "F" if self.layout == "Fortran" else "C"
        return Problem(
            X.astype(self.dtype, order=order, copy=False),
            self.shape.k,
            Parameters(*(array.astype(self.dtype) for array in initial)),
            self.shape.covariance,
            threads,
            self.seed,
            as_frame=self.layout == "frame",
            option=self.option,
            target_count=self.target_count,
        )

    def _generate_data(self) -> tuple[np.ndarray, Parameters]:
        n = self.shape.n
        d = self.shape.d
        k = self.shape.k
        diagonal = is_diagonal(self.shape.covariance)
        rng = np.random.default_rng(self.seed)
        if self.clusters == "distinct":
            return MixtureFamily(DISTINCT_SEPARATION).draw_dataset(n, d, k, rng)
        if self.clusters in ANISOTROPIC_MEAN_SCALES:
            mean_scale = ANISOTROPIC_MEAN_SCALES[self.clusters]
            parameters = draw_anisotropic_mixture(d, k, mean_scale, self.seed, diagonal)
            return sample_mixture(parameters, n, self.seed), parameters

        if self.clusters in PATCH_SIDES:
            X = sample_image_patches(n, PATCH_SIDES[self.clusters], rng)
            means = X[:k]
            covariance = np.cov(X.T)
        else:
            # Overlapping clusters have no negligible responsibilities, so no work can be pruned.
            mean_std = SEPARATED_MEAN_STD if self.clusters == "separated" else 2 / np.sqrt(d)
            X, means = sample_spherical_clusters(n, d, k, mean_std, rng)
            covariance = np.eye(d)
        if diagonal:
            covariances = np.full((k, d), covariance.trace() / d)
        else:
            covariances = np.tile(covariance, (k, 1, 1))
        return X, Parameters(np.full(k, 1 / k), means, covariances)

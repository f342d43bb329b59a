"""The adapter for studenttmixture, which fits mixtures of t distributions."""

import numpy as np
from studenttmixture import EMStudentMixture

from benchmarks.datasets import Parameters
from benchmarks.problems import Problem


def fit_t_mixture(problem: Problem) -> tuple[Parameters, np.ndarray]:
    model = EMStudentMixture(problem.k, fixed_df=False, random_state=problem.seed)
    model.fit(problem.X)
    scales = np.moveaxis(model.scale_, 2, 0)
    return Parameters(model.mix_weights_, model.location_, scales), model.df_

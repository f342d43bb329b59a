"""The adapter for torchgmm, which calls its Lightning module instead of its estimator.

The estimator accepts only initial means, and makes two passes per iteration over a single batch.
The module accepts all initial parameters, and needs one pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from torchgmm.base.data import DataLoader, collate_tensor, dataset_from_tensors
from torchgmm.bayes.core import cholesky_precision
from torchgmm.bayes.gmm.lightning_module import GaussianMixtureLightningModule
from torchgmm.bayes.gmm.model import GaussianMixtureModel, GaussianMixtureModelConfig

from benchmarks.adapters.torch_utils import prepare_tensor
from benchmarks.problems import Problem
from benchmarks.timing import Timing, time_call


def run_em(problem: Problem, iteration_count: int) -> Timing:
    X = prepare_tensor(problem)
    model = _create_model(problem)
    module = GaussianMixtureLightningModule(
        model, convergence_tolerance=0, covariance_regularization=0
    )
    loader = DataLoader(dataset_from_tensors(X), batch_size=len(X), collate_fn=collate_tensor)
    trainer = Trainer(
        max_epochs=iteration_count,
        accelerator=X.device.type,
        precision=8 * X.element_size(),
        barebones=True,
    )
    timing = time_call(partial(trainer.fit, module, loader))
    fitted = problem.unpack_parameters(model.component_probs, model.means, model.covariances)
    return Timing(timing.seconds, fitted, trainer.current_epoch)


def prepare_logpdf(problem: Problem) -> Callable[[], Any]:
    X = prepare_tensor(problem)
    model = _create_model(problem)
    return lambda: model(X)[1]


def prepare_predict(problem: Problem) -> Callable[[], Any]:
    X = prepare_tensor(problem)
    model = _create_model(problem)
    return lambda: model(X)[0].argmax(1)


def _create_model(problem: Problem) -> GaussianMixtureModel:
    config = GaussianMixtureModelConfig(*problem.initial.means.shape, problem.covariance)
    model = GaussianMixtureModel(config)
    model.component_probs.copy_(torch.tensor(problem.initial.weights))
    model.means.copy_(torch.tensor(problem.initial.means))
    covariances = torch.tensor(problem.pack_covariances())
    model.precisions_cholesky.copy_(cholesky_precision(covariances, problem.covariance))
    return model

"""The supervised part of a variational fit: the outcomes' regressions on the scores, and their effect on the scores.

Task t has the linear predictor η_nt = c_t + h_t · s_n, with a TPBN prior on the weights h_t and a flat prior on the
intercept c_t. Each likelihood enters through a Gaussian message exp(κ η − ω η² / 2) per sample.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_weighted_grams,
    get_namespace,
    to_device,
    to_float32,
    to_host,
)
from hostfactor._likelihoods import GaussianMessage, Likelihood
from hostfactor._priors.tpbn import compute_posterior_table, update_coefficients
from hostfactor._settings import Hyperparameters

# The messages and the scores depend on each other, but weakly, because the features outweigh one label.
N_MESSAGE_ROUNDS = 2
# The number of conjugate gradient steps in each round. The solution is exact for up to this many tasks, and every
# step raises the bound.
MAX_CONJUGATE_GRADIENT_STEPS = 3
# The initial prior variance of the weights, unless `shrinkage` fixes it.
INITIAL_SHRINKAGE = 0.1


class OutcomeRegressions(NamedTuple):
    """The variational posterior of the T tasks' regressions on the scores."""

    likelihoods: Sequence[Likelihood]
    intercept: FloatArray  # T
    weights: FloatArray  # T x K posterior means.
    variance: FloatArray  # T x K posterior variances of the weights.
    log_scale: FloatArray  # T log scales of the weights' prior.
    divergence: float = 0.0  # The KL divergence of the weights from their prior.

    @classmethod
    def from_zeros(
        cls, likelihoods: Sequence[Likelihood], n_factors: int, hyperparameters: Hyperparameters
    ) -> OutcomeRegressions:
        """Create regressions whose coefficients are all zero."""
        n_tasks = len(likelihoods)
        return cls(
            likelihoods=likelihoods,
            intercept=np.zeros(n_tasks),
            weights=np.zeros((n_tasks, n_factors)),
            variance=np.zeros((n_tasks, n_factors)),
            log_scale=np.full(n_tasks, np.log(hyperparameters.shrinkage or INITIAL_SHRINKAGE) / 2),
        )

    def select_factors(self, factors: IndexArray) -> OutcomeRegressions:
        return self._replace(weights=self.weights[:, factors], variance=self.variance[:, factors])

    def rescale_weights(self, scale: FloatArray) -> OutcomeRegressions:
        """Return the same predictors in terms of the scores divided by `scale`."""
        return self._replace(weights=self.weights * scale, variance=self.variance * scale**2)


class OutcomeStatistics(NamedTuple):
    """The sufficient statistics of each task, as sums over the samples, with s̃ = (1, s)."""

    cross_products: FloatArray  # Σ κ s̃
    gram: FloatArray  # Σ ω E[s̃ s̃ᵀ]
    bound: FloatArray  # The lower bound on the log likelihood.
    likelihood_statistics: tuple[FloatArray, ...]  # The results of `Likelihood.compute_statistics`.


class ScoreStatistics(NamedTuple):
    """The sufficient statistics of the scores' posterior, as sums over the samples."""

    gram: FloatArray  # Σ E[s sᵀ]
    covariance: FloatArray  # Σ Cov(s)
    log_determinant: float  # Σ log |Cov(s)|
    outcomes: OutcomeStatistics


class _LabeledSamples(NamedTuple):
    """The samples that have a label for one task, with their targets and the moments of their η."""

    mask: BoolArray | EllipsisType  # `...` if all samples have a label.
    y: FloatArray
    mean: FloatArray
    variance: FloatArray


def condition_scores_on_targets(
    unsupervised_scores: FloatArray, covariance: FloatArray, regressions: OutcomeRegressions, targets: FloatArray
) -> tuple[FloatArray, ScoreStatistics]:
    """Update the posterior N(`unsupervised_scores`, `covariance`), which is given the features, with the labels.

    The labels give a low-rank correction along at most T axes. Each sample's posterior is approximated as independent
    along these axes, which avoids a T x T solve per sample. It is exact for one task, or for equally informative tasks.

    Returns the posterior means, on the device of `unsupervised_scores`, and their statistics, on the host.
    """
    xp = get_namespace(unsupervised_scores)
    n_samples = targets.shape[0]

    def copy_to_device(array: FloatArray) -> FloatArray:
        return to_device(array, like=unsupervised_scores)

    # With z standard normal, η is prior_mean + z_to_eta · z, and the scores are unsupervised_scores + z_to_scores · z
    # plus a part that is independent of η.
    eigenvalues, eigenvectors = np.linalg.eigh(regressions.weights @ covariance @ regressions.weights.T)
    is_nonzero = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
    axes = eigenvectors[:, is_nonzero]
    axis_sds = np.sqrt(eigenvalues[is_nonzero])
    z_to_eta = copy_to_device(axes * axis_sds)
    z_to_scores = covariance @ regressions.weights.T @ axes / axis_sds
    prior_mean = unsupervised_scores @ copy_to_device(regressions.weights).T + copy_to_device(regressions.intercept)
    # The variance of η that is due to the uncertainty of the weights.
    weight_variance = unsupervised_scores**2 @ copy_to_device(regressions.variance).T
    weight_variance = weight_variance + copy_to_device(regressions.variance @ np.diag(covariance))

    z = xp.zeros_like(prior_mean[:, : z_to_eta.shape[1]])
    eta_mean = prior_mean
    eta_variance = weight_variance + xp.sum(z_to_eta**2, axis=1)
    for _ in range(N_MESSAGE_ROUNDS):
        messages = _compute_messages(regressions.likelihoods, targets, eta_mean, eta_variance)
        z_variance = 1 / (1 + messages.omega @ z_to_eta**2)
        gradient = (messages.kappa - messages.omega * eta_mean) @ z_to_eta - z
        z += _solve_conjugate_gradient(z_to_eta, messages.omega, z_variance, gradient)
        eta_mean = prior_mean + z @ z_to_eta.T
        eta_variance = weight_variance + z_variance @ z_to_eta.T**2

    scores = unsupervised_scores + z @ copy_to_device(z_to_scores).T
    variance_reduction = 1 - z_variance
    total_reduction = _sum_columns(variance_reduction)
    covariance_sum = n_samples * covariance - (z_to_scores * total_reduction) @ z_to_scores.T

    # Add the covariance of the scores, weighted by ω, to each task's Gram matrix.
    outcomes = _compute_outcome_statistics(regressions.likelihoods, targets, scores, eta_mean, eta_variance, messages)
    weighted_reduction = to_host(messages.omega.T @ variance_reduction)
    outcomes.gram[:, 1:, 1:] += _sum_columns(messages.omega)[:, None, None] * covariance
    outcomes.gram[:, 1:, 1:] -= (z_to_scores * weighted_reduction[:, None]) @ z_to_scores.T
    return scores, ScoreStatistics(
        gram=to_host(scores.T @ scores) + covariance_sum,
        covariance=covariance_sum,
        log_determinant=n_samples * np.linalg.slogdet(covariance)[1] + float(xp.sum(xp.log(z_variance))),
        outcomes=outcomes,
    )


def update_outcome_regressions(
    regressions: OutcomeRegressions, statistics: OutcomeStatistics, hyperparameters: Hyperparameters
) -> OutcomeRegressions:
    """Take one pass of coordinate ascent."""
    table = compute_posterior_table(hyperparameters.tpbn_a, hyperparameters.tpbn_b)
    n_factors = regressions.weights.shape[1]
    weights = regressions.weights.astype(np.float32, order="C")
    variance = regressions.variance.astype(np.float32, order="C")
    intercept = regressions.intercept.copy()
    log_scale = regressions.log_scale.copy()
    divergence = 0.0
    for task, (cross_products, gram) in enumerate(zip(statistics.cross_products, statistics.gram, strict=True)):
        # Centering the scores optimizes the intercept jointly with each weight.
        center = gram[0, 1:] / gram[0, 0]
        update = update_coefficients(
            weights[task].reshape(-1, 1),
            variance[task].reshape(-1, 1),
            cross_products=(cross_products[1:] - cross_products[0] * center)[:, None],
            gram=gram[1:, 1:] - np.outer(gram[0, 1:], center) + 1e-6 * np.eye(n_factors),
            precision=np.ones(1),
            log_scale=np.full(n_factors, log_scale[task]),
            table=table,
        )
        intercept[task] = cross_products[0] / gram[0, 0] - center @ weights[task]
        divergence += float(update.divergence.sum())
        if hyperparameters.shrinkage is None:
            half_cauchy_gradient = -np.tanh(log_scale[task])
            step = (update.gradient.sum() + half_cauchy_gradient) / (update.information.sum() + 2)
            log_scale[task] += np.clip(step, -1, 1)

    likelihoods = [
        likelihood.update_parameters(task_statistics)
        for likelihood, task_statistics in zip(regressions.likelihoods, statistics.likelihood_statistics, strict=True)
    ]
    return OutcomeRegressions(
        likelihoods=likelihoods,
        intercept=intercept,
        weights=weights.astype(float),
        variance=variance.astype(float),
        log_scale=log_scale,
        divergence=divergence,
    )


def fit_outcome_regressions(
    likelihoods: Sequence[Likelihood],
    targets: FloatArray,
    scores: FloatArray,
    hyperparameters: Hyperparameters,
    n_rounds: int,
) -> OutcomeRegressions:
    """Regress `targets` on `scores` that are treated as known, by `n_rounds` passes of coordinate ascent."""
    regressions = OutcomeRegressions.from_zeros(likelihoods, scores.shape[1], hyperparameters)
    for _ in range(n_rounds):
        mean = scores @ regressions.weights.T + regressions.intercept
        variance = scores**2 @ regressions.variance.T
        messages = _compute_messages(regressions.likelihoods, targets, mean, variance)
        statistics = _compute_outcome_statistics(regressions.likelihoods, targets, scores, mean, variance, messages)
        regressions = update_outcome_regressions(regressions, statistics, hyperparameters)
    return regressions


def _sum_columns(matrix: FloatArray) -> FloatArray:
    """Sum each column, on the host. On a GPU, a product uses all processors, and a sum only one per column."""
    return to_host(get_namespace(matrix).ones(matrix.shape[0], dtype=matrix.dtype, device=matrix.device) @ matrix)


def _dot_rows(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the inner product of each pair of rows. On a GPU, `vecdot` would launch a matrix product per row."""
    return (first * second) @ get_namespace(first).ones(first.shape[1], dtype=first.dtype, device=first.device)


def _select_labeled_samples(task: int, targets: FloatArray, mean: FloatArray, variance: FloatArray) -> _LabeledSamples:
    xp = get_namespace(targets)
    is_unlabeled = xp.isnan(targets[:, task])
    mask = ~is_unlabeled if xp.any(is_unlabeled) else ...
    return _LabeledSamples(
        mask=mask, y=targets[:, task][mask], mean=mean[:, task][mask], variance=variance[:, task][mask]
    )


def _compute_messages(
    likelihoods: Sequence[Likelihood], targets: FloatArray, mean: FloatArray, variance: FloatArray
) -> GaussianMessage:
    """Compute the N x T messages, given the `mean` and `variance` of η. They are 0 where the target is NaN."""
    xp = get_namespace(mean)
    messages = GaussianMessage(xp.zeros_like(mean), xp.zeros_like(mean))
    for task, likelihood in enumerate(likelihoods):
        labeled = _select_labeled_samples(task, targets, mean, variance)
        task_message = likelihood.compute_message(labeled.y, labeled.mean, labeled.variance)
        for matrix, values in zip(messages, task_message, strict=True):
            # The array API does not allow a mask and an integer in one index.
            column = xp.zeros_like(mean[:, task])
            column[labeled.mask] = values
            matrix[:, task] = column
    return messages


def _compute_outcome_statistics(
    likelihoods: Sequence[Likelihood],
    targets: FloatArray,
    scores: FloatArray,
    mean: FloatArray,
    variance: FloatArray,
    messages: GaussianMessage,
) -> OutcomeStatistics:
    """Compute the tasks' statistics as if `scores` were known. `mean` and `variance` are the moments of η."""
    xp = get_namespace(scores)
    design = xp.concat([xp.ones((scores.shape[0], 1), device=scores.device), scores], axis=1)
    bounds = []
    likelihood_statistics = []
    for task, likelihood in enumerate(likelihoods):
        labeled = _select_labeled_samples(task, targets, mean, variance)
        bounds.append(float(xp.sum(likelihood.compute_bound(labeled.y, labeled.mean, labeled.variance))))
        likelihood_statistics.append(likelihood.compute_statistics(labeled.y, labeled.mean, labeled.variance))
    return OutcomeStatistics(
        cross_products=to_host(messages.kappa.T @ design),
        gram=compute_weighted_grams(to_float32(design), messages.omega.T),
        bound=np.array(bounds),
        likelihood_statistics=tuple(likelihood_statistics),
    )


def _solve_conjugate_gradient(
    z_to_eta: FloatArray, omega: FloatArray, inverse_diagonal: FloatArray, right_hand_side: FloatArray
) -> FloatArray:
    """Solve (I + Aᵀ Ω A) x = b for every sample at once, with A = `z_to_eta` and a Jacobi preconditioner."""
    xp = get_namespace(right_hand_side)
    residual = right_hand_side
    solution = xp.zeros_like(residual)
    direction = xp.zeros_like(residual)
    previous_squared_norm: FloatArray | float = 1.0
    for _ in range(min(z_to_eta.shape[1], MAX_CONJUGATE_GRADIENT_STEPS)):
        preconditioned = inverse_diagonal * residual
        squared_norm = _dot_rows(residual, preconditioned)
        direction = preconditioned + (squared_norm / (previous_squared_norm + 1e-100))[:, None] * direction
        product = direction + (omega * (direction @ z_to_eta.T)) @ z_to_eta
        step_length = (squared_norm / (_dot_rows(direction, product) + 1e-100))[:, None]
        solution = solution + step_length * direction
        residual = residual - step_length * product
        previous_squared_norm = squared_norm
    return solution

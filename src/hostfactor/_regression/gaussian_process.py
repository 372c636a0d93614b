"""The nonlinear term of the second stage: a Gaussian process with an RBF kernel on a few factor scores."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._model.linear_predictor import KernelTerm, compute_rbf_kernel
from hostfactor._regression.problem import RegressionProblem, TaskFold
from hostfactor._regression.second_stage import AdditiveModel
from hostfactor._regression.solvers import LaplaceFit, compute_derivatives

# The Gaussian process has this many training samples as inducing points, which is ample for a smooth function of at
# most MAX_KERNEL_FACTORS scores.
N_INDUCING_POINTS = 100
MAX_KERNEL_FACTORS = 6
# The grid of the RBF kernel's length scales, in standard deviations of a score, and amplitudes, in log odds.
KERNEL_LENGTH_SCALES = (0.5, 1.0, 2.0)
KERNEL_AMPLITUDES = (1.5, 5.0, 15.0)
# Each step of forward selection tries this many single factors and as many pairs, on at most MAX_SEARCH_SAMPLES.
N_CANDIDATES = 3
MAX_SEARCH_SAMPLES = 2000
# The prior odds of a kernel against none.
KERNEL_PRIOR_ODDS = 0.1
# A kernel is scaled by its posterior probability, and is omitted if that is below this.
MIN_KERNEL_PROBABILITY = 0.25
# The prior standard deviation, around 1, of the linear terms' weight once the kernel explains part of the outcome.
LINEAR_SCALE_SD = 0.5
# The linear terms keep a positive weight, because a panel identifies its genes by their non-zero weights.
MIN_LINEAR_SCALE = 1e-3


def add_kernel_terms(problem: RegressionProblem, model: AdditiveModel, rng: np.random.Generator) -> AdditiveModel:
    """Add a Gaussian process with an RBF kernel on a few scores to each task whose evidence supports one.

    Irrelevant inputs make a kernel insensitive, so the factors are chosen by forward selection.
    """
    intercept = model.linear.intercept.copy()
    linear_scale = np.ones(len(intercept))
    out_of_fold = model.centered_out_of_fold + intercept
    kernels = []
    for fold in problem.make_full_folds():
        task = fold.task
        fit = _fit_gaussian_process(problem, fold, out_of_fold[:, task], rng)
        if fit is not None:
            intercept[task] = fit.intercept_shift + fit.linear_scale * intercept[task]
            linear_scale[task] = fit.linear_scale
            out_of_fold[fold.mask, task] = fit.leave_one_out
            kernels.append(fit.kernel)
    return replace(model.rescale(intercept, linear_scale, out_of_fold), kernels=kernels)


class _KernelConfig(NamedTuple):
    """The inputs and hyperparameters of a kernel."""

    factors: tuple[int, ...]
    length_scale: float  # It is multiplied by the square root of the number of factors.
    amplitude: float


_NO_KERNEL = _KernelConfig(factors=(), length_scale=0.0, amplitude=0.0)


class _GaussianProcessFit(NamedTuple):
    """One task's model η = intercept_shift + linear_scale · (the previous η) + kernel."""

    kernel: KernelTerm
    intercept_shift: float
    linear_scale: float
    leave_one_out: FloatArray  # The η of the task's labeled samples.


def _fit_gaussian_process(
    problem: RegressionProblem, fold: TaskFold, linear_eta: FloatArray, rng: np.random.Generator
) -> _GaussianProcessFit | None:
    """Select and fit a kernel beside the out-of-fold `linear_eta`, or return None if the evidence is against one."""
    shuffled_rows = rng.permutation(np.flatnonzero(fold.mask))
    inducing_points = problem.scores[shuffled_rows[:N_INDUCING_POINTS]]
    search_mask = np.isin(np.arange(problem.n_samples), shuffled_rows[:MAX_SEARCH_SAMPLES])
    search = _GaussianProcess(TaskFold(problem, fold.task, search_mask), problem.scores, inducing_points, linear_eta)
    config, log_odds = search.select_kernel(np.flatnonzero(problem.is_well_determined))
    probability = expit(log_odds)
    if probability < MIN_KERNEL_PROBABILITY or not config.factors:
        return None

    process = _GaussianProcess(fold, problem.scores, inducing_points, linear_eta)
    kernel, whitening = process.build_kernel(config)
    fit = process.fit(config)
    kernel = replace(
        kernel,
        weights=probability * whitening @ fit.weights[1:],
        covariance_root=probability * whitening @ np.linalg.cholesky(fit.covariance[1:, 1:]),
    )
    linear_scale = max(1 + probability * fit.weights[0], MIN_LINEAR_SCALE)
    previous_eta = linear_eta[fold.mask]
    return _GaussianProcessFit(
        kernel=kernel,
        intercept_shift=probability * fit.intercept + (1 - linear_scale) * process.linear_mean,
        linear_scale=linear_scale,
        leave_one_out=previous_eta + probability * (fit.leave_one_out - previous_eta),
    )


class _GaussianProcess:
    """Gaussian process regression on one fold, with inducing points (the Nyström approximation) and a linear mean."""

    def __init__(self, fold: TaskFold, scores: FloatArray, inducing_points: FloatArray, linear_eta: FloatArray) -> None:
        self._fold = fold
        self._scores = scores[fold.mask]
        self._inducing_points = inducing_points
        self._linear_eta = linear_eta[fold.mask]
        self.linear_mean = float(self._linear_eta.mean())
        self._fits: dict[_KernelConfig, LaplaceFit] = {}

    def build_kernel(self, config: _KernelConfig) -> tuple[KernelTerm, FloatArray]:
        """Return a kernel without weights, and a whitening matrix for its basis.

        The basis times that matrix has independent prior weights, and is orthogonal to linear functions of the scores.
        """
        factors = np.array(config.factors, np.intp)
        length_scale = config.length_scale * math.sqrt(len(factors))
        centers = self._inducing_points[:, factors]
        kernel = KernelTerm(
            task=self._fold.task,
            factor_indices=factors,
            centers=centers,
            length_scale=length_scale,
            weights=np.zeros(0),
            covariance_root=np.zeros(0),
            variance_fraction=0.0,
        )
        eigenvalues, eigenvectors = np.linalg.eigh(compute_rbf_kernel(centers, centers, length_scale))
        whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12))
        whitening = whitening[:, eigenvalues > 1e-4 * eigenvalues[-1]]
        linear_basis, radial_basis = np.hsplit(kernel.compute_basis(self._scores), [1 + len(factors)])
        linear_trend = np.linalg.lstsq(linear_basis, radial_basis @ whitening)[0]
        return kernel, np.vstack([-linear_trend, whitening])

    def fit(self, config: _KernelConfig) -> LaplaceFit:
        """Fit the regression, or return its cached fit. The first weight is the change in the linear terms' scale."""
        if config not in self._fits:
            columns = self._linear_eta[:, None] - self.linear_mean
            if config.factors:
                kernel, whitening = self.build_kernel(config)
                columns = np.hstack([columns, kernel.compute_basis(self._scores) @ whitening])
            kernel_sds = np.full(columns.shape[1] - 1, config.amplitude * self._fold.link.eta_scale)
            prior_sds = np.append(LINEAR_SCALE_SD, kernel_sds)
            self._fits[config] = self._fold.fit_laplace(columns, prior_sds, offset=self._linear_eta)
        return self._fits[config]

    def select_kernel(self, candidates: IndexArray) -> tuple[_KernelConfig, float]:
        """Choose among the factors `candidates` by forward selection, and return the kernel and its posterior log odds.

        Factors enter one or two at a time, and stay if the evidence outweighs the number of possible choices.
        """

        def compute_log_posterior(config: _KernelConfig) -> float:
            # Each further factor halves the prior odds, which are divided equally among the subsets of that size.
            size = len(config.factors)
            prior_odds = KERNEL_PRIOR_ODDS / 2**size / math.comb(len(candidates), size) if size else 1
            return self.fit(config).log_evidence + math.log(prior_odds)

        null_log_posterior = compute_log_posterior(_NO_KERNEL)
        best = _NO_KERNEL
        while len(best.factors) < min(MAX_KERNEL_FACTORS, len(candidates)):
            if best.factors:
                hyperparameters = [(best.length_scale, best.amplitude)]
            else:
                hyperparameters = [(KERNEL_LENGTH_SCALES[1], amplitude) for amplitude in KERNEL_AMPLITUDES[:2]]
            proposals = [
                _KernelConfig(factors, length_scale, amplitude)
                for factors in self._propose_factor_sets(candidates, best)
                for length_scale, amplitude in hyperparameters
            ]
            proposal = max(proposals, key=compute_log_posterior)
            proposal = max(_list_kernel_grid(proposal.factors), key=compute_log_posterior)
            if best.factors and compute_log_posterior(proposal) <= compute_log_posterior(best):
                break
            best = proposal
            if compute_log_posterior(best) < null_log_posterior:
                break

        if not best.factors:
            return best, -math.inf
        log_posteriors = [compute_log_posterior(config) for config in _list_kernel_grid(best.factors)]
        log_mean_posterior = float(np.logaddexp.reduce(log_posteriors)) - math.log(len(log_posteriors))
        return best, log_mean_posterior - null_log_posterior

    def _propose_factor_sets(self, candidates: IndexArray, current: _KernelConfig) -> list[tuple[int, ...]]:
        """Return the supersets of the current factors that add the best single factors, and the best pairs."""
        statistics = self._compute_score_tests(candidates, self.fit(current).leave_one_out)
        proposals = []
        for rows, columns in (np.diag_indices(len(candidates)), np.triu_indices(len(candidates), 1)):
            factor_sets = []
            for index in np.argsort(-statistics[rows, columns], kind="stable")[:50]:
                added_factors = candidates[[rows[index], columns[index]]].tolist()
                factors = tuple(sorted({*current.factors, *added_factors}))
                if len(current.factors) < len(factors) <= MAX_KERNEL_FACTORS and factors not in factor_sets:
                    factor_sets.append(factors)
            proposals += factor_sets[:N_CANDIDATES]
        return proposals

    def _compute_score_tests(self, candidates: IndexArray, eta: FloatArray) -> FloatArray:
        """Compute score test statistics of the residuals at `eta` for nonlinear terms in the factors `candidates`.

        An off-diagonal entry tests the product of two scores. A diagonal entry tests one score's square or sine.
        """
        residuals, _ = compute_derivatives(self._fold.link, self._fold.y, eta)
        residuals = residuals - residuals.mean()
        scores = self._scores[:, candidates]
        scores = (scores - scores.mean(axis=0)) / (scores.std(axis=0) + 1e-12)
        bounded = np.tanh(scores)
        weighted = bounded.T * residuals
        statistics = (weighted @ bounded) ** 2 / (weighted**2 @ bounded**2 + 1e-30)
        squares = bounded**2 - np.mean(bounded**2, axis=0)
        sines = np.sin(2.5 * scores)
        univariate = [(residuals @ terms) ** 2 / (residuals**2 @ terms**2 + 1e-30) for terms in (squares, sines)]
        np.fill_diagonal(statistics, np.max(univariate, axis=0))
        return statistics


def _list_kernel_grid(factors: tuple[int, ...]) -> list[_KernelConfig]:
    grid = product(KERNEL_LENGTH_SCALES, KERNEL_AMPLITUDES)
    return [_KernelConfig(factors, length_scale, amplitude) for length_scale, amplitude in grid]

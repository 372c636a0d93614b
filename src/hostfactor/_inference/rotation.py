"""Rotation of the factors within their subspace: orthogonal (varimax) and oblique (maximum a posteriori).

With an unconstrained covariance of the scores, the loadings R W fit the features as well as W does, for every
invertible R. Only the prior of the loadings identifies R. Coordinate updates converge very slowly along these
directions, so R is optimized in a separate step.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import (
    FloatArray,
    get_namespace,
    is_device_array,
    matmul_float32,
    take_along,
    to_device,
    to_host,
    transpose_contiguous,
)
from hostfactor._compilation import compile_kernel
from hostfactor._data.values import select_largest
from hostfactor._inference.empirical_null import PSEUDO_FACTORS

MAX_VARIMAX_ITERATIONS = 30
# Varimax stops once no entry of its rotation changes by this much. A looser tolerance could stop it at a saddle point.
VARIMAX_TOLERANCE = 1e-3
# The features with the highest leverage determine the varimax rotation. This fraction of them is used, but at least
# the given numbers in all and per factor.
INFLUENTIAL_FRACTION = 0.2
MIN_INFLUENTIAL_FEATURES = 1000
MIN_INFLUENTIAL_FEATURES_PER_FACTOR = 10
# The loadings have Huber's density, which is normal within this many standard deviations and exponential beyond. So a
# factor's bulk does not determine the rotation, and only a few percent of the loadings need more than a Gram matrix.
HUBER_THRESHOLD = 2.25
# By default, the correlation matrix of the scores has the LKJ prior det^(LKJ_POWER / 2). Without it, a broad axis in a
# small panel of genes splits into many small factors that all correlate with that axis.
LKJ_POWER = 50
# The number of steps that L-BFGS remembers, and the number of step lengths that its line search tries.
LBFGS_HISTORY_SIZE = 7
MAX_LINE_SEARCH_STEPS = 8
# The optimization stops when this many steps together improve the log density by less than the tolerance per loading.
# A single step may gain little far from the optimum.
N_CONVERGENCE_STEPS = 3
LOSS_TOLERANCE = 1e-4
# The lower bound on the eigenvalues of the approximate Hessian falls geometrically from the first value to the second.
# Far from the optimum, a small bound gives steps that the line search has to halve several times.
INITIAL_CURVATURE = 0.08
MIN_CURVATURE = 0.02
CURVATURE_DECAY = 0.85


class _CurvaturePair(NamedTuple):
    """One entry of the L-BFGS history."""

    step: FloatArray
    gradient_change: FloatArray
    inner_product: float


class RotationProblem(NamedTuple):
    """Everything that the loss of an oblique rotation depends on."""

    loadings: FloatArray  # P x K in float32, on any device. Each feature's row is contiguous.
    moments: FloatArray  # Their K x K second moments.
    score_gram: FloatArray  # The Gram matrix of their scores.
    lkj_power: float

    @classmethod
    def from_loadings(
        cls, loadings: FloatArray, score_gram: FloatArray, lkj_power: float = LKJ_POWER
    ) -> RotationProblem:
        """Prepare K x P `loadings`."""
        return cls(transpose_contiguous(loadings), _compute_second_moments(loadings), score_gram, lkj_power)


def select_influential_features(loadings: FloatArray) -> FloatArray:
    """Return the columns of `loadings` that have the highest leverage. The rows must be nearly orthogonal."""
    xp = get_namespace(loadings)
    n_factors, n_features = loadings.shape
    min_count = max(MIN_INFLUENTIAL_FEATURES, MIN_INFLUENTIAL_FEATURES_PER_FACTOR * n_factors)
    count = max(int(INFLUENTIAL_FRACTION * n_features), min_count)
    if count >= n_features:
        return loadings
    squares = xp.square(loadings)
    leverage = to_host((1 / (xp.sum(squares, axis=1) + 1e-30)) @ squares)
    return take_along(loadings, select_largest(leverage, count), axis=1)


def fit_varimax_rotation(loadings: FloatArray, max_iterations: int = MAX_VARIMAX_ITERATIONS) -> FloatArray:
    """Find the orthogonal matrix R that makes `R @ loadings` sparse by the varimax criterion (Kaiser 1958).

    The float32 `loadings` may be on any device. R is on the host.
    """
    from scipy.linalg import svd  # NumPy's always computes in float64.

    n_factors, n_features = loadings.shape
    rotation = np.eye(n_factors, dtype=np.float32)
    gram = to_host(loadings @ loadings.T)
    for _ in range(max_iterations):
        rotated = matmul_float32(rotation, loadings)
        cubes = rotated * rotated
        cubes *= rotated
        rotated_gram = rotation @ gram
        mean_squares = np.vecdot(rotated_gram, rotation)[:, None] / n_features
        u, _, vt = svd(to_host(cubes @ loadings.T) - mean_squares * rotated_gram, check_finite=False)
        previous_rotation = rotation
        rotation = u @ vt
        # The criterion is nearly flat among noise components, so stopping on it would let rounding decide the result.
        if np.abs(rotation - previous_rotation).max(initial=0) < VARIMAX_TOLERANCE:
            break
    return rotation


def fit_sparse_rotation(
    loadings: FloatArray,
    gram: FloatArray,
    feature_sds: FloatArray,
    max_steps: int,
    varimax_iterations: int = 0,
    lkj_power: float = LKJ_POWER,
) -> FloatArray:
    """Find the oblique rotation R that makes `R @ loadings` sparse.

    The prior's scale varies by feature, as the bulk's does: it grows with the norm of the feature's whitened loadings.

    Parameters
    ----------
    loadings : array of shape (K, P)
        Unshrunk loadings of standardized features.
    gram : array of shape (K, K)
        The Gram matrix of their scores.
    feature_sds : array of shape (P,)
        The standard deviations before standardization.
    max_steps : int
    varimax_iterations : int
        The whitened loadings are first rotated by this many iterations of varimax, which the oblique steps need if
        `loadings` are far from sparse.
    lkj_power : float
        The strength of the prior against correlated scores.
    """
    xp = get_namespace(loadings)
    sds = to_device(feature_sds.astype(np.float32), like=loadings)
    scaled = loadings * xp.sqrt(sds)
    whitened = matmul_float32(_compute_whitening(_compute_second_moments(scaled)), scaled)
    whitened *= whitened
    scaled = loadings * (sds / xp.sqrt(xp.sum(whitened, axis=0) + PSEUDO_FACTORS))
    scaled -= xp.mean(scaled, axis=1, keepdims=True)
    problem = RotationProblem.from_loadings(scaled, gram, lkj_power)
    rotation = _compute_whitening(problem.moments)
    if varimax_iterations:
        influential = select_influential_features(matmul_float32(rotation, scaled))
        rotation = fit_varimax_rotation(influential, varimax_iterations) @ rotation
    return minimize_rotation_loss(problem, rotation, max_steps)


def minimize_rotation_loss(problem: RotationProblem, rotation: FloatArray, max_steps: int) -> FloatArray:
    """Maximize log |det R| plus the mean log prior of R W, starting from `rotation`.

    The method is preconditioned L-BFGS with relative steps R → (I + D) R (Ablin et al. 2018), which
    `scipy.optimize` does not offer.
    """
    history: deque[_CurvaturePair] = deque(maxlen=LBFGS_HISTORY_SIZE)
    current = RotationLoss(problem, rotation)
    recent_losses = deque([np.inf, current.value], maxlen=N_CONVERGENCE_STEPS + 1)
    for step_index in range(max_steps):
        min_curvature = max(INITIAL_CURVATURE * CURVATURE_DECAY**step_index, MIN_CURVATURE)
        step = -_apply_inverse_hessian(current, history, min_curvature)
        for _ in range(MAX_LINE_SEARCH_STEPS):
            candidate = RotationLoss(problem, current.rotation + step @ current.rotation)
            if candidate.value < current.value:
                break
            step /= 2
        else:
            # The line search failed. Retry once with the preconditioned gradient alone.
            if not history:
                break
            history.clear()
            continue

        gradient_change = candidate.gradient - current.gradient
        inner_product = float(np.vdot(step, gradient_change))
        if inner_product > 0:
            history.append(_CurvaturePair(step, gradient_change, inner_product))
        current = candidate
        recent_losses.append(current.value)
        if recent_losses[0] - current.value < LOSS_TOLERANCE * len(rotation):
            break
    return current.rotation


class RotationLoss:
    """The negative log density per feature at one rotation R, with its derivatives in the relative step D."""

    def __init__(self, problem: RotationProblem, rotation: FloatArray) -> None:
        self.rotation = rotation
        n_features = problem.loadings.shape[0]

        # The Jacobian of the rotation, and the LKJ prior of the scores' correlation.
        inverse = np.linalg.inv(rotation)
        power = problem.lkj_power / n_features
        gram = inverse.T @ problem.score_gram @ inverse
        variances = gram.diagonal()
        self.value = (power - 1) * np.linalg.slogdet(rotation)[1] + power * np.log(variances).sum() / 2
        self.gradient = (power - 1) * np.eye(len(gram)) - gram * (power / variances)
        self._hessian = np.outer(power * variances, 1 / variances)

        # The prior of the loadings is a normal density, corrected in its tails.
        moments = rotation @ problem.moments @ rotation.T
        rotated = matmul_float32(problem.loadings, rotation.T)
        sum_tails = _sum_tails if is_device_array(rotated) else _sum_tails_compiled
        excess_squares, excess_products, tail_squares = sum_tails(rotated, HUBER_THRESHOLD)
        self.value += (moments.trace() - excess_squares / n_features) / 2
        self.gradient += moments - excess_products / n_features
        self._hessian += moments.diagonal() - tail_squares / n_features
        self._hessian /= 1 + power

    def precondition(self, gradient: FloatArray, min_curvature: float) -> FloatArray:
        """Multiply `gradient` by the inverse of the block-diagonal approximation of the Hessian."""
        # If the factors' loadings are uncorrelated, D_kl interacts mainly with D_lk, through [[h_kl, 1], [1, h_lk]].
        hessian = self._hessian
        min_eigenvalues = (hessian + hessian.T - np.sqrt((hessian - hessian.T) ** 2 + 4)) / 2
        hessian = hessian + np.maximum(min_curvature - min_eigenvalues, 0)
        step = (gradient * hessian.T - gradient.T) / (hessian * hessian.T - 1)
        np.fill_diagonal(step, gradient.diagonal() / (self._hessian.diagonal() + 1))
        return step


def _compute_second_moments(loadings: FloatArray) -> FloatArray:
    return to_host(loadings @ loadings.T).astype(float) / loadings.shape[1]


def _compute_whitening(gram: FloatArray) -> FloatArray:
    """Compute the R closest to a rescaling for which R `gram` Rᵀ is the identity."""
    scales = np.sqrt(gram.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(scales, scales))
    return (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-6))) @ eigenvectors.T / scales


def _sum_tails(loadings: FloatArray, threshold: float) -> tuple[float, FloatArray, FloatArray]:
    """Sum over the P x K `loadings` y that lie beyond ±`threshold`, by the signed excess e, on any device.

    Returns Σ e², and the K x K sums of e_k y_l and of y_l² over the features in the tails of factor k.
    """
    xp = get_namespace(loadings)
    excess = loadings - xp.minimum(xp.maximum(loadings, -threshold), threshold)
    in_tails = xp.astype(excess != 0, loadings.dtype)
    excess_squares = float(xp.sum(xp.square(excess), dtype=xp.float64))
    return excess_squares, to_host(excess.T @ loadings), to_host(in_tails.T @ xp.square(loadings))


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _sum_tails_compiled(loadings: FloatArray, threshold: float) -> tuple[float, FloatArray, FloatArray]:
    """Run `_sum_tails` on the host, where the loadings within the threshold cost only a comparison."""
    n_factors = loadings.shape[1]
    limit = np.float32(threshold)
    excess_squares = 0.0
    excess_products = np.zeros((n_factors, n_factors), np.float32)
    tail_squares = np.zeros((n_factors, n_factors), np.float32)
    tail_factors = np.empty(n_factors + 1, np.uint32)
    for p in range(len(loadings)):
        # Collect the indices without a branch, which the processor could not predict.
        n_tail_factors = np.uint64(0)
        for k in range(n_factors):
            tail_factors[n_tail_factors] = k
            n_tail_factors += np.uint64(abs(loadings[p, k]) > limit)
        for index in range(n_tail_factors):
            factor = tail_factors[index]
            excess = loadings[p, factor] - np.copysign(limit, loadings[p, factor])
            excess_squares += excess * excess
            for k in range(n_factors):
                loading = loadings[p, k]
                excess_products[factor, k] += excess * loading
                tail_squares[factor, k] += loading * loading
    return excess_squares, excess_products, tail_squares


def _apply_inverse_hessian(loss: RotationLoss, history: deque[_CurvaturePair], min_curvature: float) -> FloatArray:
    """Apply the L-BFGS two-loop recursion to the gradient, with the preconditioner as the initial inverse Hessian."""
    direction = loss.gradient.copy()
    coefficients = []
    for pair in reversed(history):
        coefficient = np.vdot(pair.step, direction) / pair.inner_product
        direction -= coefficient * pair.gradient_change
        coefficients.append(coefficient)
    direction = loss.precondition(direction, min_curvature)
    for pair, coefficient in zip(history, reversed(coefficients), strict=True):
        direction += (coefficient - np.vdot(pair.gradient_change, direction) / pair.inner_product) * pair.step
    return direction

"""Effects of genes on an outcome that do not pass through the factors.

Direct effects are large effects of a few genes, sampled by spike-and-slab regression.

Polygenic effects are small effects of many genes, and are modeled in views of full rank. The factors leave part of the
biology of such data in the residuals, and an outcome that depends on that part is associated with many genes at once.
"""

from typing import NamedTuple

import numba
import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._compilation import compile_kernel, compile_subroutine
from hostfactor._data.operator import DataOperator, iterate_subspace

MAX_DIRECT_GENES = 48
# The prior probability of m direct genes is approximately proportional to MODEL_SIZE_DECAY^m / (m + 1).
MODEL_SIZE_DECAY = 0.8
# Genes are proposed in proportion to 1 / (rank + PROPOSAL_RANK_OFFSET), summed over two screening statistics.
PROPOSAL_RANK_OFFSET = 10
# This fraction of the proposals is uniform over the genes.
UNIFORM_PROPOSAL_FRACTION = 0.15

MAX_POLYGENIC_DIRECTIONS = 32
N_SUBSPACE_ITERATIONS = 3


class PolygenicBasis(NamedTuple):
    """A low-rank basis of the polygenic effects, which are normal coefficients times `directions`."""

    directions: FloatArray  # R x P
    projections: FloatArray  # R x N: the samples' coordinates along the directions
    # The variance that the omitted directions add to a new sample's η, for coefficients of unit variance.
    omitted_variance: float


def fit_polygenic_basis(operator: DataOperator, variances: FloatArray, n_labels: int) -> PolygenicBasis:
    """Find the leading directions of a prior with these `variances`. In `n_labels`, a subject's labels count as one."""
    n_labels = max(n_labels, 1)
    prior_sds = np.sqrt(variances, dtype=np.float32)
    n_directions = min(MAX_POLYGENIC_DIRECTIONS, n_labels, int(np.count_nonzero(prior_sds)))
    directions = prior_sds * _find_leading_axes(operator, prior_sds, n_directions)
    # Labels in excess of the number of directions would also have been informative about the omitted directions.
    omitted_variance = max(float(variances.sum() - np.sum(directions**2)), 0) * len(directions) / n_labels
    return PolygenicBasis(directions, operator.matmat(directions.T).T, omitted_variance)


def _find_leading_axes(operator: DataOperator, column_scales: FloatArray, n_axes: int) -> FloatArray:
    """Find orthonormal rows that span the leading principal axes of X diag(`column_scales`), by subspace iteration."""

    def multiply_by_gram(basis: FloatArray) -> FloatArray:
        sample_basis = np.linalg.qr(operator.matmat(basis * column_scales[:, None]))[0]
        return operator.rmatmat(sample_basis) * column_scales[:, None]

    initial_axes = np.random.default_rng(0).standard_normal((n_axes, len(column_scales)), np.float32)
    return iterate_subspace(multiply_by_gram, initial_axes.T, N_SUBSPACE_ITERATIONS).T


def compute_proposal_probabilities(operator: DataOperator, scores: FloatArray, response: FloatArray) -> FloatArray:
    """Compute the probability of proposing each gene, from its marginal and partial association with `response`.

    The acceptance ratio corrects for these probabilities, so they affect only the mixing rate.
    """
    basis = np.linalg.qr(scores)[0]
    residual_response = response - basis @ (response @ basis)
    marginal_products, partial_products = operator.rmatmat(np.column_stack([response, residual_response])).T
    explained_squares = np.sum(operator.rmatmat(basis).T ** 2, axis=0)
    residual_squares = np.maximum(operator.sum_feature_squares() - explained_squares, 1e-3)
    sort_keys = [-np.abs(marginal_products), -(partial_products**2) / residual_squares]
    ranks = np.argsort(np.argsort(sort_keys, kind="stable"))
    weights = np.sum(1 / (ranks + PROPOSAL_RANK_OFFSET), axis=0)
    return (1 - UNIFORM_PROPOSAL_FRACTION) * weights / weights.sum() + UNIFORM_PROPOSAL_FRACTION / len(weights)


@compile_kernel(nogil=True, error_model="numpy")
def draw_direct_genes(
    values: FloatArray,
    genes: IndexArray,
    log_importance_weights: FloatArray,
    residual: FloatArray,
    effects: FloatArray,
    prior_variances: FloatArray,
    n_active: int,
    rng: np.random.Generator,
) -> IndexArray:
    """Run Metropolis-Hastings moves that add, drop and swap direct genes, and then redraw their effects.

    Parameters
    ----------
    values
        One row per candidate. The first `n_active` candidates are in the model, and the others are proposals.
    genes
        Each candidate's gene.
    log_importance_weights
        The log of each candidate's prior weight divided by its proposal probability.
    residual, effects
        These are overwritten.
    prior_variances
        The variance of each effect's normal prior.

    Returns
    -------
    The indices of the candidates that are in the model afterward.
    """
    active = np.arange(len(genes))
    first_proposal = n_active
    for proposed in range(first_proposal, len(genes)):
        is_already_active = False
        for position in range(n_active):
            is_already_active |= genes[active[position]] == genes[proposed]
        move_selector = rng.random()
        # A move that both adds and drops is a swap.
        is_addition = move_selector < 0.7
        is_removal = move_selector > 0.3
        if is_addition and is_already_active:
            continue
        if (is_removal and not n_active) or (not is_removal and n_active == MAX_DIRECT_GENES):
            continue

        position = int(rng.random() * n_active)
        removed = active[position]
        log_ratio = 0.0
        mean = 0.0
        sd = 0.0
        if is_removal:
            _add_multiple(residual, values[removed], effects[removed])
            log_bayes_factor = _regress_gene(values[removed], residual, 0.0, prior_variances[removed])[0]
            log_ratio -= log_bayes_factor + log_importance_weights[removed]
            if not is_addition:
                log_ratio -= _compute_size_log_odds(n_active - 1)
        if is_addition:
            log_bayes_factor, mean, sd = _regress_gene(values[proposed], residual, 0.0, prior_variances[proposed])
            size_log_odds = 0.0 if is_removal else _compute_size_log_odds(n_active)
            log_ratio += log_bayes_factor + log_importance_weights[proposed] + size_log_odds

        if log_ratio > -rng.standard_exponential():
            if is_removal:
                n_active -= 1
                active[position] = active[n_active]
            if is_addition:
                active[n_active] = proposed
                effects[proposed] = mean + sd * rng.standard_normal()
                n_active += 1
                _add_multiple(residual, values[proposed], -effects[proposed])
        elif is_removal:
            _add_multiple(residual, values[removed], -effects[removed])

    for index in active[:n_active]:
        _, mean, sd = _regress_gene(values[index], residual, effects[index], prior_variances[index])
        change = mean + sd * rng.standard_normal() - effects[index]
        effects[index] += change
        _add_multiple(residual, values[index], -change)
    return active[:n_active]


@compile_subroutine(fastmath=True, error_model="numpy")
def _regress_gene(
    values: FloatArray, residual: FloatArray, current_effect: float, prior_variance: float
) -> tuple[float, float, float]:
    """Return a gene's log Bayes factor, and the posterior mean and standard deviation of its effect.

    `current_effect` has been subtracted from `residual`. It is 0 for a gene that is not in the model.
    """
    square_sum = 0.0
    cross_product = 0.0
    for n in range(len(values)):
        square_sum += values[n] * values[n]
        cross_product += values[n] * residual[n]
    cross_product += current_effect * square_sum
    precision = square_sum + 1 / prior_variance
    log_bayes_factor = (cross_product**2 / precision - np.log(precision * prior_variance)) / 2
    return log_bayes_factor, cross_product / precision, precision**-0.5


@compile_subroutine(fastmath=True)
def _add_multiple(residual: FloatArray, values: FloatArray, multiplier: float) -> None:
    for n in range(len(values)):
        residual[n] += multiplier * values[n]


@numba.njit(inline="always")
def _compute_size_log_odds(n_active: int) -> float:
    """Compute the prior log odds of `n_active` + 1 direct genes against `n_active`."""
    return np.log(MODEL_SIZE_DECAY * (n_active + 1) / (n_active + 2))

"""Parameter-expansion moves that scale, shear and rotate the factors.

A move is S → S A⁻¹ and W → A W, with the tasks' weights as additional columns of W. The likelihood is invariant, so
only the priors enter the acceptance ratio. Alternating draws of the scores and the loadings would mix very slowly in
these directions.
"""

from typing import NamedTuple

import numba
import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._compilation import compile_kernel, compile_subroutine
from hostfactor._inference.gibbs.conditionals import ChainState
from hostfactor._priors.loading_draws import BULK_SD, compute_narrow_odds

# The number of proposals for each factor's scale.
N_SCALE_ROUNDS = 3
# The number of times that each pair of factors is sheared in both directions and rotated.
N_ROTATION_ROUNDS = 3

# The matrix [[a, b], [c, d]], as (a, b, c, d).
Matrix2x2 = tuple[float, float, float, float]


class ScaledPriorTerms(NamedTuple):
    """A prior's zero-mean normal variables that are divided by a factor's multiplier. Each field is per factor."""

    n_variables: FloatArray | int
    square_sum: FloatArray  # in units of their prior standard deviations


def sample_factor_scales(
    state: ChainState,
    prior_terms: ScaledPriorTerms,
    narrow_bulk_variance: FloatArray,
    joint: bool,
    rng: np.random.Generator,
) -> None:
    """Multiply each factor's scores by a number, and divide its coefficients by it, by Metropolis steps."""
    n_samples, n_factors = state.scores.shape
    narrow_variance = narrow_bulk_variance[:, None]
    narrow_odds = compute_narrow_odds(state.bulk, narrow_variance)
    is_wide = rng.random(state.bulk.shape) * (1 + narrow_odds) < 1
    bulk_squares = np.sum(state.bulk / np.where(is_wide, BULK_SD**2, narrow_variance), axis=0)
    weight_squares = np.sum(state.compute_weight_precision(joint) * state.weights**2, axis=0)
    divided_squares = prior_terms.square_sum + bulk_squares + weight_squares
    n_weights = len(state.tasks) if joint else 0
    n_divided = prior_terms.n_variables + np.full(n_factors, len(state.bulk) + n_weights, float)

    quadratic_form = state.score_precision * (state.scores.T @ state.scores)
    steps = 1.5 * rng.standard_normal((N_SCALE_ROUNDS, n_factors)) / np.sqrt(n_samples + n_divided)
    log_uniforms = -rng.standard_exponential(steps.shape)
    multipliers = _draw_multipliers(quadratic_form, divided_squares, n_samples - n_divided, steps, log_uniforms)
    state.rescale_factors(multipliers)


@compile_kernel(nogil=True, error_model="numpy")
def _draw_multipliers(
    quadratic_form: FloatArray,
    divided_squares: FloatArray,
    jacobian_powers: FloatArray,
    steps: FloatArray,
    log_uniforms: FloatArray,
) -> FloatArray:
    """Run Metropolis steps on log c.

    The log density is jacobian_powers · log c − (cᵀ quadratic_form c + divided_squares · c⁻²) / 2.
    """
    n_factors = len(divided_squares)
    multipliers = np.ones(n_factors)
    for round_index in range(len(steps)):
        for k in range(n_factors):
            current = multipliers[k]
            proposal = current * np.exp(steps[round_index, k])
            half_gradient = 0.0
            for other in range(n_factors):
                half_gradient += quadratic_form[k, other] * multipliers[other]
            change = proposal - current
            deviance_change = change * (2 * half_gradient + change * quadratic_form[k, k])
            deviance_change += divided_squares[k] * (1 / proposal**2 - 1 / current**2)
            if jacobian_powers[k] * steps[round_index, k] - deviance_change / 2 > log_uniforms[round_index, k]:
                multipliers[k] = proposal
    return multipliers


def sample_factor_rotations(
    state: ChainState,
    score_precision: FloatArray,
    loading_precision: FloatArray,
    view_widths: IndexArray,
    n_partners: int,
    joint: bool,
    rng: np.random.Generator,
) -> None:
    """Shear and rotate each factor with up to `n_partners` random others.

    The two precisions are those of the priors. The split of the loadings into network and bulk parts is
    integrated out, so the caller must redraw it.
    """
    pairs = _list_ring_pairs(rng.permutation(len(state.loadings)), (n_partners + 1) // 2)
    weights = np.ascontiguousarray(state.weights.T)
    inverse_transform = _transform_pairs(
        state.loadings,
        loading_precision,
        weights,
        np.ascontiguousarray(state.compute_weight_precision(joint).T),
        state.scores.T @ state.scores,
        np.ascontiguousarray(score_precision),
        view_widths @ state.bulk / view_widths.sum(),
        pairs,
        rng,
    )
    state.scores = state.scores @ inverse_transform
    state.weights = weights.T


def _list_ring_pairs(ring: IndexArray, max_distance: int) -> IndexArray:
    """List the pairs of factors that are at most `max_distance` apart in the cyclic order `ring`."""
    positions, offsets = np.indices((len(ring), min(max_distance, len(ring) // 2))).reshape(2, -1)
    return np.column_stack([ring[positions], ring[(positions + offsets + 1) % len(ring)]])


@compile_kernel(nogil=True, error_model="numpy")
def _transform_pairs(
    loadings: FloatArray,
    loading_precision: FloatArray,
    weights: FloatArray,
    weight_precision: FloatArray,
    gram: FloatArray,
    score_precision: FloatArray,
    bulk: FloatArray,
    pairs: IndexArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Transform each pair in turn. Overwrite `loadings`, the K x T `weights` and `gram` (SᵀS), and return A⁻¹."""
    inverse_transform = np.eye(len(gram))
    # In the first two arrays, a row (xx, xy, yy) stores a symmetric 2 x 2 matrix.
    coefficient_forms = np.zeros((2, 3))  # the pair's scatter matrix, weighted by each of its two prior precisions
    score_blocks = np.zeros((2, 3))  # the pair's blocks of `gram` and of `score_precision`
    score_coupling = np.zeros((2, 2))  # the terms of the scores' prior that link the pair to the other factors
    for j, k in pairs:
        coefficient_forms[:] = 0
        _add_weighted_products(coefficient_forms, loadings, loading_precision, j, k)
        _add_weighted_products(coefficient_forms, weights, weight_precision, j, k)
        for index, matrix in enumerate((gram, score_precision)):
            score_blocks[index, 0] = matrix[j, j]
            score_blocks[index, 1] = matrix[j, k]
            score_blocks[index, 2] = matrix[k, k]
        score_coupling[:] = 0
        for other in range(len(gram)):
            if other != j and other != k:
                for row, first in enumerate((j, k)):
                    for column, second in enumerate((j, k)):
                        score_coupling[row, column] += score_precision[first, other] * gram[second, other]

        aspect_ratio = np.sqrt((bulk[j] + 1e-8) / (bulk[k] + 1e-8))
        a, b, c, d = _draw_pair_transform(coefficient_forms, score_blocks, score_coupling, aspect_ratio, rng)
        _apply_transform(loadings[j], loadings[k], a, b, c, d)
        _apply_transform(weights[j], weights[k], a, b, c, d)
        _apply_transform(gram[j], gram[k], d, -c, -b, a)
        _apply_transform(gram[:, j], gram[:, k], d, -c, -b, a)
        _apply_transform(inverse_transform[:, j], inverse_transform[:, k], d, -c, -b, a)
    return inverse_transform


@compile_subroutine(error_model="numpy")
def _draw_pair_transform(
    coefficient_forms: FloatArray,
    score_blocks: FloatArray,
    score_coupling: FloatArray,
    aspect_ratio: float,
    rng: np.random.Generator,
) -> Matrix2x2:
    """Draw a product of shears and rotations for one pair.

    A shear's conditional is normal, so three evaluations of the deviance determine it. A rotation is a Metropolis step,
    and is stretched by `aspect_ratio` so that it preserves the two bulk variances.
    """
    transform = (1.0, 0.0, 0.0, 1.0)
    for _ in range(N_ROTATION_ROUNDS):
        for upper in (1.0, 0.0):
            lower = 1 - upper
            negative_shear = _multiply_matrices((1.0, -upper, -lower, 1.0), transform)
            positive_shear = _multiply_matrices((1.0, upper, lower, 1.0), transform)
            at_zero = _compute_deviance(transform, coefficient_forms, score_blocks, score_coupling)
            at_negative = _compute_deviance(negative_shear, coefficient_forms, score_blocks, score_coupling)
            at_positive = _compute_deviance(positive_shear, coefficient_forms, score_blocks, score_coupling)
            precision = (at_negative + at_positive) / 2 - at_zero
            shear = (at_negative - at_positive) / (4 * precision) + rng.standard_normal() / np.sqrt(precision)
            transform = _multiply_matrices((1.0, shear * upper, shear * lower, 1.0), transform)

        angle = rng.standard_normal() * 0.5 * 0.05 ** rng.random()
        rotation = (np.cos(angle), -aspect_ratio * np.sin(angle), np.sin(angle) / aspect_ratio, np.cos(angle))
        proposal = _multiply_matrices(rotation, transform)
        proposed_deviance = _compute_deviance(proposal, coefficient_forms, score_blocks, score_coupling)
        deviance = _compute_deviance(transform, coefficient_forms, score_blocks, score_coupling)
        if proposed_deviance - deviance < 2 * rng.standard_exponential():
            transform = proposal
    return transform


@numba.njit(inline="always")
def _compute_deviance(
    transform: Matrix2x2, coefficient_forms: FloatArray, score_blocks: FloatArray, score_coupling: FloatArray
) -> float:
    """Compute −2 log prior after the pair's loadings are multiplied by `transform`, whose determinant is 1."""
    a, b, c, d = transform
    gram = score_blocks[0]
    precision = score_blocks[1]
    # The new scores are d s_j − c s_k and a s_k − b s_j.
    first_square = _evaluate_quadratic_form(gram, d, -c)
    second_square = _evaluate_quadratic_form(gram, -b, a)
    product = -gram[0] * d * b + gram[1] * (a * d + b * c) - gram[2] * a * c
    score_deviance = precision[0] * first_square + 2 * precision[1] * product + precision[2] * second_square
    coupling = d * score_coupling[0, 0] - c * score_coupling[0, 1] - b * score_coupling[1, 0] + a * score_coupling[1, 1]
    score_deviance += 2 * coupling
    first_deviance = _evaluate_quadratic_form(coefficient_forms[0], a, b)
    second_deviance = _evaluate_quadratic_form(coefficient_forms[1], c, d)
    return first_deviance + second_deviance + score_deviance


@numba.njit(inline="always")
def _evaluate_quadratic_form(form: FloatArray, x: float, y: float) -> float:
    return form[0] * x * x + 2 * form[1] * x * y + form[2] * y * y


@numba.njit(inline="always")
def _multiply_matrices(left: Matrix2x2, right: Matrix2x2) -> Matrix2x2:
    a, b, c, d = right
    return left[0] * a + left[1] * c, left[0] * b + left[1] * d, left[2] * a + left[3] * c, left[2] * b + left[3] * d


@compile_subroutine(fastmath=True, error_model="numpy")
def _add_weighted_products(forms: FloatArray, values: FloatArray, precision: FloatArray, j: int, k: int) -> None:
    """Add the scatter matrix of rows j and k to `forms`: to forms[0] weighted by precision[j], to forms[1] by [k]."""
    x = values[j]
    y = values[k]
    x_precision = precision[j]
    y_precision = precision[k]
    # The sums have the dtype of `values`, so that the float32 loop vectorizes.
    zero = values.dtype.type(0)
    first_xx = first_xy = first_yy = zero
    second_xx = second_xy = second_yy = zero
    for p in range(len(x)):
        xx = x[p] * x[p]
        xy = x[p] * y[p]
        yy = y[p] * y[p]
        first_xx += x_precision[p] * xx
        first_xy += x_precision[p] * xy
        first_yy += x_precision[p] * yy
        second_xx += y_precision[p] * xx
        second_xy += y_precision[p] * xy
        second_yy += y_precision[p] * yy
    for index, value in enumerate((first_xx, first_xy, first_yy, second_xx, second_xy, second_yy)):
        forms[index // 3, index % 3] += value


@compile_subroutine(fastmath=True, error_model="numpy")
def _apply_transform(first: FloatArray, second: FloatArray, a: float, b: float, c: float, d: float) -> None:
    """Multiply the rows `first` and `second` by [[a, b], [c, d]], in place and in their own dtype."""
    top_left = first.dtype.type(a)
    top_right = first.dtype.type(b)
    bottom_left = first.dtype.type(c)
    bottom_right = first.dtype.type(d)
    for p in range(len(first)):
        x = first[p]
        y = second[p]
        first[p] = top_left * x + top_right * y
        second[p] = bottom_left * x + bottom_right * y

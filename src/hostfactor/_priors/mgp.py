"""The multiplicative gamma process (MGP) on the factor scales: point estimates. See `mgp_draws` for sampling.

The loadings of factor k have the TPBN scale σ_k = |λ_k| √φ_k, with λ_k ~ N(0, 1/τ_k) and τ_k = δ_1 ··· δ_k. The
likelihood depends only on σ_k, so the optimal split into λ_k and φ_k has a closed form. The point estimates are modes
on the log scale, with the factors ranked by decreasing σ.
"""

import math
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._settings import Hyperparameters


class GammaProcessEstimate(NamedTuple):
    """The point estimates of the process's parameters."""

    delta: FloatArray
    rate: float = 1.0  # The w in φ_k ~ Ga(1/2, w).


class ScalePrior(NamedTuple):
    """The log prior density of all scales, and its derivative and negated second derivative in each log σ_k."""

    log_density: float
    gradient: FloatArray
    information: FloatArray


def update_gamma_process(
    process: GammaProcessEstimate, log_scale: FloatArray, hyperparameters: Hyperparameters
) -> tuple[GammaProcessEstimate, ScalePrior]:
    """Take one pass of coordinate ascent on the process given `log_scale`, and evaluate the prior of the scales."""
    n_factors = len(log_scale)
    learns_shrinkage = hyperparameters.shrinkage is None
    order = np.argsort(-log_scale, kind="stable")
    variance = np.exp(2 * log_scale[order])
    prior_shape = get_prior_shapes(n_factors, hyperparameters)
    rate = process.rate

    delta = process.delta[:n_factors]
    lambda_squared = _estimate_lambda_squared(variance, np.cumprod(delta), rate, hyperparameters)
    posterior_shape = prior_shape + (n_factors - np.arange(n_factors)) / 2
    delta = update_deltas(delta, posterior_shape, np.cumprod(delta) * lambda_squared)
    if learns_shrinkage:
        rate = (n_factors + 1) / 2 / (1 + float(np.sum(variance / lambda_squared)))

    tau = np.cumprod(delta)
    lambda_squared = _estimate_lambda_squared(variance, tau, rate, hyperparameters)
    z_squared = tau * lambda_squared
    log_density = np.sum(0.5 * np.log(2 * z_squared / np.pi) - z_squared / 2 + prior_shape * np.log(delta) - delta)
    log_density -= sum(map(math.lgamma, prior_shape))
    if learns_shrinkage:
        unit_rate_gammas = np.append(rate * variance / lambda_squared, rate)
        log_density += np.sum(0.5 * np.log(unit_rate_gammas / np.pi) - unit_rate_gammas)

    z_squared = z_squared[np.argsort(order)]
    information = z_squared if learns_shrinkage else 2 * z_squared
    return GammaProcessEstimate(delta, rate), ScalePrior(log_density, 1 - z_squared, information)


def get_prior_shapes(n_factors: int, hyperparameters: Hyperparameters) -> FloatArray:
    """Return the shape of the gamma prior of each δ."""
    return np.where(np.arange(n_factors) == 0, hyperparameters.mgp_a1, hyperparameters.mgp_a2)


def update_deltas(delta: FloatArray, numerators: FloatArray, z_squared: FloatArray) -> FloatArray:
    """Set each δ_k in turn to its numerator divided by the rate of its full conditional.

    The conditionals' shapes as `numerators` give the modes on the log scale, and unit-rate gamma variates of those
    shapes give draws. `z_squared` is τ_k λ_k² at the current `delta`.
    """
    tail_sums = np.cumsum(z_squared[::-1])[::-1].tolist()
    updated_delta = delta.copy()
    tau_ratio = 1.0  # The change in τ that is due to the δs already updated.
    for index, (previous, numerator) in enumerate(zip(delta.tolist(), numerators.tolist(), strict=True)):
        updated = numerator / (1 + tau_ratio * tail_sums[index] / (2 * previous))
        updated_delta[index] = updated
        tau_ratio *= updated / previous
    return updated_delta


def _estimate_lambda_squared(
    variance: FloatArray, tau: FloatArray, rate: float, hyperparameters: Hyperparameters
) -> FloatArray:
    """Compute the optimal λ_k² given σ_k², which is `variance`."""
    if hyperparameters.shrinkage is None:
        return np.sqrt(2 * rate * variance / tau)
    return variance / hyperparameters.shrinkage

"""Gibbs draws of the multiplicative gamma process (MGP; Bhattacharya and Dunson 2011), at a fixed truncation level.

The factor at position l has the scale λ ~ |N(0, 1 / τ_l)|, with τ_l = δ_1 ··· δ_l and δ_l ~ Ga(m a_l, m). The δs have
means a_l above 1, so the late positions are shrunk to zero, and the factors that hold them are inactive. The
concentration m is 1 in Gan et al.
"""

from dataclasses import dataclass

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._priors.mgp import get_prior_shapes, update_deltas
from hostfactor._priors.variates import draw_acceptance, step_generalized_inverse_gaussian
from hostfactor._settings import Hyperparameters

# τ is capped here, far beyond the point at which a factor is inactive, so that the loadings' variances fit in float32.
MAX_LOG_TAU = 30.0


@dataclass(frozen=True)
class GammaProcessDraw:
    """One draw of the process. Each view orders the factors in its own way."""

    delta: FloatArray  # by position
    order: IndexArray  # the factor at each position

    @property
    def position_precision(self) -> FloatArray:
        """The τ of each position."""
        return np.exp(np.minimum(np.cumsum(np.log(self.delta)), MAX_LOG_TAU))

    @property
    def factor_precision(self) -> FloatArray:
        """The τ of each factor."""
        return self.position_precision[np.argsort(self.order)]


def draw_gamma_process(
    process: GammaProcessDraw,
    squared_scales: FloatArray,
    concentration: float,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> GammaProcessDraw:
    """Update the order of the factors and then the δs, given each factor's λ²."""
    tau = process.position_precision
    order = swap_neighbors(process.order, tau, squared_scales, rng)
    n_factors = len(order)
    shapes = concentration * get_prior_shapes(n_factors, hyperparameters) + (n_factors - np.arange(n_factors)) / 2
    z_squared = tau * squared_scales[order]
    delta = update_deltas(process.delta, rng.gamma(shapes) / concentration, z_squared / concentration)
    return GammaProcessDraw(delta, order)


def swap_neighbors(
    order: IndexArray, tau: FloatArray, squared_scales: FloatArray, rng: np.random.Generator
) -> IndexArray:
    """Propose to exchange the factors in disjoint pairs of adjacent positions, and return the new order."""
    earlier = np.arange(rng.integers(2), len(order) - 1, 2)
    log_ratios = np.diff(tau)[earlier] * np.diff(squared_scales[order])[earlier] / 2
    swapped = earlier[draw_acceptance(log_ratios, rng)]
    new_order = order.copy()
    new_order[swapped] = order[swapped + 1]
    new_order[swapped + 1] = order[swapped]
    return new_order


def draw_shrinkage(shrinkage: FloatArray, scaled_variances: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Update each factor's φ ~ Ga(1/2, w), with w ~ Ga(1/2, 1), given τ σ² for its scale σ ~ |N(0, φ / τ)|."""
    rate = rng.gamma((len(shrinkage) + 1) / 2) / (1 + float(shrinkage.sum()))
    return step_generalized_inverse_gaussian(shrinkage, 0.0, rate, scaled_variances / 2, rng)

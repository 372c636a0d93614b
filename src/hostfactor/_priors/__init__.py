"""Priors on the loadings, and the interface through which variational inference uses one.

Gamma distributions are parameterized by shape and rate throughout this package.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hostfactor._arrays import FloatArray


class CoefficientUpdate(NamedTuple):
    """The sums that one pass of coordinate updates yields, for P regressions on the same K predictors.

    All fields but the first have shape (K,), or (V, K) when they come from `LoadingPrior.update_loadings`.

    Attributes
    ----------
    explained_squares : array of shape (P,)
        The decrease in each regression's expected residual sum of squares, relative to coefficients of 0.
    divergence : array
        The Kullback-Leibler divergence of each predictor's coefficients from their prior.
    log_bayes_factor : array
        The evidence for the predictor's coefficients against their being 0.
    gradient : array
        The derivative of the log Bayes factor with respect to the log of the predictor's prior scale.
    information : array
        Its negated second derivative, or the sum of the coefficients' squared gradients if that is larger.
    n_confident : array
        The number of coefficients that are clearly nonzero.
    """

    explained_squares: FloatArray
    divergence: FloatArray
    log_bayes_factor: FloatArray
    gradient: FloatArray
    information: FloatArray
    n_confident: FloatArray

    def compute_scale_step(self) -> FloatArray:
        """Compute a damped Newton step in the log scales that ignores their hyperprior, clipped to ±1."""
        return np.clip(self.gradient / (self.information + 1), -1, 1)


class LoadingPrior(Protocol):
    """A shrinkage prior on the K x P loadings, with one scale per view and factor. Instances are immutable."""

    def update_loadings(
        self,
        mean: FloatArray,
        variance: FloatArray,
        *,
        cross_products: FloatArray,
        view_grams: FloatArray,
        precision: FloatArray,
        log_scale: FloatArray,
        views: Sequence[slice],
    ) -> CoefficientUpdate:
        """Update the loadings' posterior `mean` and `variance` in place, by one pass of coordinate ascent.

        Parameters
        ----------
        mean, variance : float32 arrays of shape (K, P)
        cross_products : array of shape (K, P)
            SᵀX, for the scores S.
        view_grams : array of shape (V, K, K)
            E[SᵀS] over the samples that have each view.
        precision : array of shape (P,)
            The noise precision of each feature.
        log_scale : array of shape (V, K)
        views : sequence of slices
            The columns of each view.
        """
        ...

    def update_scales(self, log_scale: FloatArray, update: CoefficientUpdate) -> tuple[LoadingPrior, float]:
        """Take a Newton step in `log_scale`, in place, given the result of `update_loadings`.

        Returns the prior with its hyperparameters updated, and the log prior density of the scales before the step.
        """
        ...

"""The atlas prior on the loadings, and their variational posterior given the scores.

A loading is M + B + Δ: an atlas network's mean, a Gaussian bulk, and a sparse deviation with a shrinkage prior. The
bulk has the variance ρ / ψ, for the feature's noise precision ψ and one ratio ρ per view and factor. It lets all genes
differ a little between cohorts, while Δ lets a few join or leave a network. Both scales are learned from the cohort.

The bulk is integrated out exactly, so the update remains well conditioned with more factors than samples.
"""

import numpy as np

from hostfactor._arrays import (
    FloatArray,
    cast_like,
    copy_array,
    get_namespace,
    matmul_float32,
    sum_products,
    sum_weighted_squares,
    to_float32,
    to_host,
)
from hostfactor._priors import LoadingPrior

# The ratio ρ stays above this, so that its inverse is finite. The bulk is then far below any sampling error.
MIN_BULK_RATIO = 1e-8


class AtlasLoadings:
    """The posterior of one view's K x P loadings under the atlas prior.

    Parameters
    ----------
    means : array of shape (K, P)
        The prior means M. A factor that no network guides has a row of zeros.
    deviations : array of shape (K, P)
        The initial Δ.
    bulk_ratio : array of shape (K,)
        The initial ρ. A factor with the ratio 0 stays exactly sparse.
    log_scale : array of shape (K,)
        The initial log scales of Δ.
    cross_products : array of shape (K, P)
        SᵀX, for the scores S.
    gram : array of shape (K, K)
        SᵀS.
    prior : LoadingPrior
        The prior of Δ.

    Attributes
    ----------
    loadings, variance : arrays of shape (K, P)
        The posterior moments of M + B + Δ. All attributes are set by `update_posterior`.
    log_bayes_factor : array of shape (K,)
        The evidence for each factor's loadings against their being 0: the sum of that for M, for B and for Δ.
    """

    loadings: FloatArray
    variance: FloatArray
    log_bayes_factor: FloatArray

    def __init__(
        self,
        means: FloatArray,
        deviations: FloatArray,
        *,
        bulk_ratio: FloatArray,
        log_scale: FloatArray,
        cross_products: FloatArray,
        gram: FloatArray,
        prior: LoadingPrior,
    ) -> None:
        self._means = means
        self._deviations = copy_array(to_float32(deviations))
        self._deviation_variance = get_namespace(deviations).zeros_like(self._deviations)
        self._bulk_ratio = np.maximum(bulk_ratio, MIN_BULK_RATIO)
        self._log_scale = log_scale[None]
        self._gram = gram
        self._prior = prior
        self._residual_products = cross_products - matmul_float32(gram, means)
        self._explained_by_means = sum_products(means, cross_products + self._residual_products, axis=0)

    def update_posterior(self, precision: FloatArray) -> FloatArray:
        """Update Δ by one pass of coordinate ascent, then the bulk, and then both scales by empirical Bayes.

        Returns the decrease in each feature's expected sum of squares, with the bulk integrated out.
        """
        ratio = self._bulk_ratio
        bulk_covariance = np.linalg.inv(self._gram + np.diag(1 / ratio))
        smoother = bulk_covariance @ self._gram
        # Given Δ, the bulk is the ridge regression of X − S (M + Δ) on S. These are Δ's normal equations without it.
        ridge_estimates = matmul_float32(bulk_covariance, self._residual_products)
        marginal_gram = smoother / ratio[:, None]
        update = self._prior.update_loadings(
            self._deviations,
            self._deviation_variance,
            cross_products=ridge_estimates / cast_like(ratio[:, None], like=ridge_estimates),
            view_grams=marginal_gram[None],
            precision=precision,
            log_scale=self._log_scale,
            views=[slice(None)],
        )
        bulk = ridge_estimates - matmul_float32(smoother, self._deviations)
        bulk_squares = sum_weighted_squares(bulk, precision)
        self.loadings = self._means + bulk + self._deviations

        # These are mean-field variances, as the scorer expects: each is conditional on the other factors' loadings.
        variance_ratio = 1 / (self._gram.diagonal() + 1 / ratio)
        self.variance = cast_like(variance_ratio[:, None], like=bulk) / cast_like(precision, like=bulk)
        self.variance += cast_like((variance_ratio / ratio)[:, None] ** 2, like=bulk) * self._deviation_variance

        mean_evidence = to_host(matmul_float32(self._means * bulk, precision)) / ratio
        mean_evidence += marginal_gram.diagonal() * sum_weighted_squares(self._means, precision) / 2
        bulk_evidence = bulk_squares / bulk_covariance.diagonal() + len(precision) * np.log1p(-smoother.diagonal())
        self.log_bayes_factor = mean_evidence + bulk_evidence / 2 + update.log_bayes_factor[0]

        self._log_scale = self._log_scale + update.compute_scale_step()
        # This is MacKay's fixed-point update of a prior variance.
        self._bulk_ratio = np.maximum(bulk_squares / (len(precision) * smoother.diagonal()), MIN_BULK_RATIO)
        explained_by_bulk = sum_products(ridge_estimates, self._residual_products, axis=0)
        return self._explained_by_means + explained_by_bulk + update.explained_squares

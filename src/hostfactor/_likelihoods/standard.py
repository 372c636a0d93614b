"""The Gaussian, logistic, probit and hinge likelihoods, each with a variational bound and a data augmentation."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Self

import numpy as np

from hostfactor._arrays import FloatArray, get_namespace, is_device_array
from hostfactor._likelihoods.base import BinaryLikelihood, GaussianMessage, Likelihood, QuadraticExpansion

# The gamma prior on the Gaussian noise precision. It keeps a joint fit from interpolating the outcome.
PRECISION_PRIOR_SHAPE = 2.0
PRECISION_PRIOR_RATE = 1.0


@dataclass(frozen=True)
class GaussianLikelihood(Likelihood):
    """The likelihood y ~ N(η, 1 / precision) of a standardized continuous target."""

    precision: float = 1.0

    eta_scale = 0.5
    has_noise = True

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        return GaussianMessage(self.precision * y, get_namespace(mean).full_like(mean, self.precision))

    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        shape = PRECISION_PRIOR_SHAPE + len(y) / 2
        rate = PRECISION_PRIOR_RATE + np.sum((y - eta) ** 2) / 2
        precision = rng.gamma(shape) / rate
        return GaussianMessage(precision * y, np.full_like(eta, precision))

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        return (math.log(self.precision / (2 * np.pi)) - self.precision * ((y - mean) ** 2 + variance)) / 2

    def expand_bound(self, y: FloatArray, mean: FloatArray, variance: float) -> QuadraticExpansion:
        """Expand the bound in closed form, which is exact because the bound is quadratic."""
        xp = get_namespace(mean)
        return QuadraticExpansion(
            value=self.compute_bound(y, mean, xp.full_like(mean, variance)),
            gradient=self.precision * (y - mean),
            curvature=xp.full_like(mean, self.precision),
        )

    def compute_statistics(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray, weights: FloatArray | float = 1.0
    ) -> FloatArray:
        """Compute the total weight of the samples and their expected sum of squared errors."""
        xp = get_namespace(mean)
        total_weight = xp.sum(weights * xp.ones_like(y))
        squared_error = xp.sum(weights * ((y - mean) ** 2 + variance))
        return np.array([float(total_weight), float(squared_error)])

    def update_parameters(self, statistics: FloatArray) -> Self:
        total_weight, squared_error = statistics
        shape = PRECISION_PRIOR_SHAPE + total_weight / 2
        rate = PRECISION_PRIOR_RATE + squared_error / 2
        return replace(self, precision=float(shape / rate))


class LogisticLikelihood(BinaryLikelihood):
    """The likelihood P(y = 1) = 1 / (1 + exp(−η)), with Pólya-Gamma augmentation (Polson, Scott and Windle 2013).

    The variational bound is the Jaakkola-Jordan bound, whose parameter ξ is the root mean square of η.
    """

    eta_scale = 1.0
    attenuation_rate = np.pi / 8  # MacKay's (1992) probit approximation.
    needs_polya_gamma = True

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        xp = get_namespace(mean)
        xi = xp.sqrt(mean**2 + variance + 1e-12)
        return GaussianMessage(y - 0.5, xp.tanh(xi / 2) / (2 * xi))

    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        from polyagamma import random_polyagamma  # The gibbs extra installs it.

        # The default method is inaccurate for large |η|, which separable classes produce.
        return GaussianMessage(y - 0.5, random_polyagamma(1, eta, method="alternate", random_state=rng))

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        xp = get_namespace(mean)
        xi = xp.sqrt(mean**2 + variance)
        return (y - 0.5) * mean - xi / 2 - xp.log1p(xp.exp(-xi))

    def expand_bound(self, y: FloatArray, mean: FloatArray, variance: float) -> QuadraticExpansion:
        """Expand the bound in closed form, because a classifier's fit spends much of its time in this method."""
        xp = get_namespace(mean)
        second_moment = mean * mean + (variance + 1e-12)
        xi = xp.sqrt(second_moment)
        kappa = y - 0.5
        half_tanh = xp.tanh(xi / 2) / 2
        omega = half_tanh / xi
        return QuadraticExpansion(
            value=kappa * mean - xi / 2 + xp.log(0.5 + half_tanh),
            gradient=kappa - omega * mean,
            curvature=omega + (1 - variance / second_moment) * (0.25 - half_tanh * half_tanh - omega),
        )


class ProbitLikelihood(BinaryLikelihood):
    """The likelihood P(y = 1) = Φ(η), with truncated normal augmentation (Albert and Chib 1993)."""

    eta_scale = 0.59
    attenuation_rate = 1.0

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        xp = get_namespace(mean)
        sign = 2 * y - 1
        inverse_mills_ratio = xp.exp(-(mean**2 + math.log(2 * np.pi)) / 2 - _compute_normal_log_cdf(sign * mean))
        return GaussianMessage(mean + sign * inverse_mills_ratio, xp.ones_like(mean))

    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        from scipy.special import ndtri_exp

        sign = 2 * y - 1
        # Inverse transform sampling in log space stays accurate in the far tails.
        deviate = ndtri_exp(_compute_normal_log_cdf(sign * eta) - rng.standard_exponential(len(y)))
        return GaussianMessage(eta - sign * deviate, np.ones_like(eta))

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        return _compute_normal_log_cdf((2 * y - 1) * mean) - variance / 2

    def compute_log_odds(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        z = eta * self.compute_attenuation(variance)
        return _compute_normal_log_cdf(z) - _compute_normal_log_cdf(-z)


class HingeLikelihood(BinaryLikelihood):
    """The support vector machine's pseudo-likelihood exp(−2 max(1 − u η, 0)), where u = 2 y − 1.

    It is represented as a location-scale mixture of normals (Polson and Scott 2011).
    """

    eta_scale = 0.5
    needs_calibration = True

    @property
    def link(self) -> BinaryLikelihood:
        """The logistic likelihood. A margin does not define a probability, so Platt scaling is applied to it."""
        return LogisticLikelihood()

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        sign = 2 * y - 1
        omega = 1 / get_namespace(mean).sqrt((1 - sign * mean) ** 2 + variance + 1e-6)
        return GaussianMessage(sign * (1 + omega), omega)

    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        sign = 2 * y - 1
        omega = rng.wald(1 / np.maximum(np.abs(1 - sign * eta), 1e-6), 1)
        return GaussianMessage(sign * (1 + omega), omega)

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        slack = 1 - (2 * y - 1) * mean
        return -slack - get_namespace(mean).sqrt(slack**2 + variance)


def _compute_normal_log_cdf(x: FloatArray) -> FloatArray:
    """Compute log Φ(x) on the device of `x`. SciPy is imported on use, because only the probit link needs it."""
    special = import_module("cupyx.scipy.special" if is_device_array(x) else "scipy.special")
    return special.log_ndtr(x)

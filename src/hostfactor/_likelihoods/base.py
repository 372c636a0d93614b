"""The interface of a likelihood, and a wrapper that adds sample weights."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from hostfactor._arrays import FloatArray, get_namespace

# The prior standard deviation of the intercept and of each covariate's coefficient. The prior is wide but proper, so
# that the estimates are finite in a fold that has only one class.
NUISANCE_PRIOR_SD = 5.0
# The step in η of the forward difference that approximates the curvature.
FINITE_DIFFERENCE_STEP = 1e-3


class GaussianMessage(NamedTuple):
    """The natural parameters, per sample, of a Gaussian factor exp(κ η − ω η² / 2) in the linear predictor η."""

    kappa: FloatArray
    omega: FloatArray


class QuadraticExpansion(NamedTuple):
    """The second-order Taylor expansion in η, per sample, of a lower bound on the log likelihood."""

    value: FloatArray
    gradient: FloatArray
    curvature: FloatArray  # The negated second derivative.


class Likelihood(ABC):
    """The likelihood of one task's targets `y`. In all methods, `mean` and `variance` are the moments of η.

    Samples are processed a chunk at a time. A quantity that depends on all samples, such as a noise precision or a
    baseline hazard, is a parameter of the likelihood: the results of `compute_statistics` are summed over the chunks,
    and `update_parameters` estimates the parameter from the sum. `compute_message`, `compute_bound`, `expand_bound`
    and `compute_statistics` must accept device arrays.

    Attributes
    ----------
    eta_scale : float
        The change in η that corresponds to one unit of log odds, or a comparable change for a continuous target.
    attenuation_rate : float
        The coefficient of the variance in `compute_attenuation`.
    has_noise : bool
        Whether y is η plus additive noise.
    is_diffuse : bool
        Whether the signal for such targets is typically polygenic: many small effects, of which none dominates.
    needs_calibration : bool
        Whether η is on the scale of `link` only after calibration on out-of-fold predictions.
    needs_polya_gamma : bool
        Whether `sample_message` imports the optional package polyagamma.
    """

    eta_scale: float
    attenuation_rate = 0.0
    has_noise = False
    is_diffuse = False
    needs_calibration = False
    needs_polya_gamma = False

    @property
    def link(self) -> Likelihood:
        """The likelihood whose inverse link function converts η to a prediction."""
        return self

    @property
    def surrogate(self) -> Likelihood:
        """The likelihood through which the targets inform the factors in variational sweeps.

        Its message must minorize its bound, so that a coordinate update cannot diverge.
        """
        return self

    @abstractmethod
    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        """Compute the message at which the variational bound is tight."""

    @abstractmethod
    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        """Sample the auxiliary variables and return the conditional message. `y` must contain all samples."""

    @abstractmethod
    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        """Compute a lower bound on each sample's expected log likelihood, which is exact at a variance of 0."""

    def expand_bound(self, y: FloatArray, mean: FloatArray, variance: float) -> QuadraticExpansion:
        """Expand the bound around `mean`, for Newton's method.

        The gradient is κ − ω η, and the curvature is a finite difference of the gradient.
        """
        xp = get_namespace(mean)
        points = xp.stack([mean, mean + FINITE_DIFFERENCE_STEP])
        variances = xp.full_like(points, variance)
        kappa, omega = self.compute_message(y, points, variances)
        gradients = kappa - omega * points
        return QuadraticExpansion(
            value=self.compute_bound(y, mean, variances[0, ...]),
            gradient=gradients[0, ...],
            curvature=(gradients[0, ...] - gradients[1, ...]) / FINITE_DIFFERENCE_STEP,
        )

    def compute_statistics(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray, weights: FloatArray | float = 1.0
    ) -> FloatArray:
        """Compute the additive sufficient statistics of the parameters. Their shape is independent of the samples."""
        return np.zeros(0)

    def update_parameters(self, statistics: FloatArray) -> Self:
        """Return the likelihood whose parameters are estimated from the summed `statistics`."""
        return self

    def compute_attenuation(self, variance: FloatArray | np.floating) -> FloatArray:
        """Compute the factor that multiplies η when the inverse link is averaged over a normal η with `variance`."""
        return 1 / np.sqrt(1 + self.link.attenuation_rate * variance)


class BinaryLikelihood(Likelihood):
    """A likelihood of targets that are 0 or 1."""

    def compute_log_odds(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        """Compute the predictive log odds of y = 1, averaged over a normal η."""
        return eta * self.compute_attenuation(variance)


class WeightedLikelihood(Likelihood):
    """A likelihood with sample weights. Its methods take the samples that `weights` refers to, in that order."""

    def __init__(self, likelihood: Likelihood, weights: FloatArray) -> None:
        self._likelihood = likelihood
        self._weights = weights
        self.eta_scale = likelihood.eta_scale
        self.attenuation_rate = likelihood.attenuation_rate
        self.has_noise = likelihood.has_noise
        self.is_diffuse = likelihood.is_diffuse
        self.needs_calibration = likelihood.needs_calibration

    @property
    def link(self) -> Likelihood:
        return WeightedLikelihood(self._likelihood.link, self._weights)

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        kappa, omega = self._likelihood.compute_message(y, mean, variance)
        return GaussianMessage(self._weights * kappa, self._weights * omega)

    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        raise TypeError("A weighted likelihood has no auxiliary variables to sample.")

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        return self._weights * self._likelihood.compute_bound(y, mean, variance)

    def expand_bound(self, y: FloatArray, mean: FloatArray, variance: float) -> QuadraticExpansion:
        value, gradient, curvature = self._likelihood.expand_bound(y, mean, variance)
        return QuadraticExpansion(self._weights * value, self._weights * gradient, self._weights * curvature)

    def compute_statistics(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray, weights: FloatArray | float = 1.0
    ) -> FloatArray:
        return self._likelihood.compute_statistics(y, mean, variance, weights * self._weights)

    def update_parameters(self, statistics: FloatArray) -> Self:
        return type(self)(self._likelihood.update_parameters(statistics), self._weights)

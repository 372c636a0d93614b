"""The proportional odds and proportional hazards likelihoods, as a marginal baseline with one scale parameter.

The baseline (the cutpoints between ordered classes, or the cumulative hazard) is first estimated from all samples,
without η. The outcome varies less conditionally on η than marginally, so on the scale of η the baseline is wider, by a
factor that grows with the variance that η explains. That scale parameter is nearly independent of the intercept,
whereas a free baseline would be confounded with it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, get_namespace, to_device
from hostfactor._likelihoods.base import GaussianMessage, Likelihood
from hostfactor._likelihoods.standard import GaussianLikelihood, LogisticLikelihood

# The gamma prior on the scale. Its mode is 1, which is the true scale if η explains nothing.
SCALE_PRIOR_SHAPE = 4.0
SCALE_PRIOR_RATE = 3.0
MAX_NEWTON_ITERATIONS = 50

# The survival probability at this cumulative hazard is 6e-6. Beyond it the exponential is continued as a quadratic, so
# that the gradient stays moderate after a step that overshoots.
MAX_CUMULATIVE_HAZARD = 12.0
# A normal mixture that approximates the standard Gumbel distribution, which is that of minus the log of an exponential
# variate. The densities differ by at most 0.0003.
GUMBEL_MIXTURE_WEIGHTS = np.array(
    [0.007779, 0.060435, 0.16982, 0.255991, 0.244156, 0.159893, 0.073968, 0.023317, 0.004324, 0.000316]
)
GUMBEL_MIXTURE_MEANS = np.array([-1.458, -0.9952, -0.4932, 0.0731, 0.7321, 1.5188, 2.4752, 3.6476, 5.0689, 6.5687])
GUMBEL_MIXTURE_VARIANCES = np.array([0.098, 0.1382, 0.198, 0.2903, 0.4369, 0.6768, 1.0856, 1.8229, 3.2909, 6.9884])

_LOGISTIC = LogisticLikelihood()


@dataclass(frozen=True, kw_only=True)
class ScaledBaselineLikelihood(Likelihood):
    """A likelihood whose only parameter is the `scale` of a fixed baseline. Its bound must be concave in `scale`."""

    scale: float = 1.0

    needs_calibration = True

    @abstractmethod
    def compute_scale_derivatives(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the gradient and the negated second derivative in `scale` of each sample's bound."""

    @abstractmethod
    def sample_message_given_scale(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        """Sample the auxiliary variables conditionally on `scale`, and return the message."""

    def compute_statistics(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray, weights: FloatArray | float = 1.0
    ) -> FloatArray:
        """Compute the natural parameters of a quadratic approximation of the bound in `scale`.

        Natural parameters can be averaged over stochastic steps that had different values of `scale`.
        """
        xp = get_namespace(mean)
        gradients, curvatures = self.compute_scale_derivatives(y, mean, variance)
        gradient = float(xp.sum(weights * gradients))
        curvature = float(xp.sum(weights * curvatures))
        return np.array([gradient + curvature * self.scale, curvature])

    def update_parameters(self, statistics: FloatArray) -> Self:
        """Move `scale` to the posterior mode under the quadratic approximation, by a factor of at most 2."""
        linear_term = statistics[0] - SCALE_PRIOR_RATE
        curvature = max(statistics[1], 1e-6)
        mode = (linear_term + np.sqrt(linear_term**2 + 4 * curvature * (SCALE_PRIOR_SHAPE - 1))) / (2 * curvature)
        return replace(self, scale=float(np.clip(mode, self.scale / 2, self.scale * 2)))

    def sample_message(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        return self.sample_scale(y, eta, rng).sample_message_given_scale(y, eta, rng)

    def sample_scale(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> Self:
        """Return a copy with `scale` sampled exactly from its posterior given η, so that a chain need not store it."""
        zero_variance = np.zeros(1)
        at_mode = self
        for _ in range(MAX_NEWTON_ITERATIONS):
            previous_scale = at_mode.scale
            statistics = at_mode.compute_statistics(y, eta, zero_variance)
            at_mode = at_mode.update_parameters(statistics)
            posterior_sd = (statistics[1] + (SCALE_PRIOR_SHAPE - 1) / previous_scale**2) ** -0.5
            if abs(at_mode.scale - previous_scale) < min(posterior_sd, previous_scale / 4):
                break

        def compute_log_posterior(scale: float) -> float:
            log_likelihood = float(replace(self, scale=scale).compute_bound(y, eta, zero_variance).sum())
            log_prior = (SCALE_PRIOR_SHAPE - 1) * np.log(scale) - SCALE_PRIOR_RATE * scale
            return log_likelihood + log_prior

        return replace(self, scale=sample_log_concave(compute_log_posterior, at_mode.scale, posterior_sd, rng))


class _Chord(NamedTuple):
    """A chord of a log density, from its approximate mode to `endpoint`."""

    endpoint: float
    drop: float  # The log density at the mode minus that at the endpoint.
    width: float


def sample_log_concave(
    log_density: Callable[[float], float], mode: float, sd: float, rng: np.random.Generator
) -> float:
    """Sample a positive number from a log-concave density by rejection sampling. `mode` and `sd` may be approximate.

    A concave function lies below the extensions of its chords. Three points around the mode therefore define an
    envelope that is constant between the outer two and has exponential tails beyond them.
    """
    log_peak = log_density(mode)

    def find_chord(direction: int) -> _Chord:
        endpoint = mode * np.exp(direction * sd / mode)
        while (drop := log_peak - log_density(endpoint)) < 0.1:
            endpoint *= (endpoint / mode) ** 0.5
        return _Chord(endpoint, drop, abs(endpoint - mode))

    lower = find_chord(-1)
    upper = find_chord(1)
    # The log envelope is relative to `log_peak`, and the areas are relative to the height of the constant segment.
    plateau = max(lower.drop / lower.width * upper.width, upper.drop / upper.width * lower.width)
    lower_area = np.exp(-lower.drop - plateau) * lower.width / lower.drop
    upper_area = np.exp(-upper.drop - plateau) * upper.width / upper.drop
    cumulative_areas = np.cumsum([lower_area, upper.endpoint - lower.endpoint, upper_area])
    while True:
        segment = np.searchsorted(cumulative_areas, rng.random() * cumulative_areas[-1])
        tail_distance = rng.standard_exponential()
        uniform_proposal = rng.uniform(lower.endpoint, upper.endpoint)
        if segment == 0:
            proposal = lower.endpoint - tail_distance * lower.width / lower.drop
            log_envelope = -lower.drop - tail_distance
        elif segment == 1:
            proposal = uniform_proposal
            log_envelope = plateau
        else:
            proposal = upper.endpoint + tail_distance * upper.width / upper.drop
            log_envelope = -upper.drop - tail_distance
        if proposal > 0 and log_density(proposal) - log_peak - log_envelope > -rng.standard_exponential():
            return float(proposal)


class _ClassBoundary(NamedTuple):
    """The lower or the upper boundary of each sample's class, as a logistic observation."""

    label: FloatArray  # 1 at the lower boundary, and 0 at the upper one.
    cutpoint: FloatArray  # Before scaling.
    mask: FloatArray  # 0 where the class is unbounded on this side, and 1 elsewhere.


@dataclass(frozen=True, kw_only=True)
class ProportionalOddsLikelihood(ScaledBaselineLikelihood):
    """The cumulative logit likelihood P(y ≤ j) = σ(scale × cutpoint_j − η), for class indices j from 0.

    Between cutpoints a and b, the probability σ(b − η) − σ(a − η) equals σ(b − η) σ(η − a) (1 − exp(a − b)). A sample
    is therefore two logistic observations: it is above its lower cutpoint, and not above its upper one.
    """

    cutpoints: tuple[float, ...]  # Before scaling, and centered on 0.

    eta_scale = _LOGISTIC.eta_scale
    attenuation_rate = _LOGISTIC.attenuation_rate
    is_diffuse = True
    needs_polya_gamma = True

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        return self._combine_boundary_messages(
            y, mean, lambda label, offset_mean: _LOGISTIC.compute_message(label, offset_mean, variance)
        )

    def sample_message_given_scale(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        return self._combine_boundary_messages(
            y, eta, lambda label, offset_eta: _LOGISTIC.sample_message(label, offset_eta, rng)
        )

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        xp = get_namespace(y)
        boundary_terms = sum(
            mask * _LOGISTIC.compute_bound(label, mean - self.scale * cutpoint, variance)
            for label, cutpoint, mask in self._get_boundaries(y)
        )
        return xp.log(-xp.expm1(-self.scale * self._get_class_widths(y))) + boundary_terms

    def compute_scale_derivatives(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        xp = get_namespace(y)
        widths = self._get_class_widths(y)
        odds = xp.exp(-self.scale * widths) / -xp.expm1(-self.scale * widths)
        gradient = widths * odds
        curvature = widths**2 * odds * (1 + odds)
        for label, cutpoint, mask in self._get_boundaries(y):
            offset_mean = mean - self.scale * cutpoint
            kappa, omega = _LOGISTIC.compute_message(label, offset_mean, variance)
            gradient -= mask * cutpoint * (kappa - omega * offset_mean)
            curvature += mask * cutpoint**2 * (1 - xp.tanh(offset_mean / 2) ** 2) / 4
        return gradient, curvature

    def _get_boundaries(self, y: FloatArray) -> tuple[_ClassBoundary, _ClassBoundary]:
        xp = get_namespace(y)
        ones = [1.0] * len(self.cutpoints)
        lower = _ClassBoundary(xp.ones_like(y), _take_by_class([0, *self.cutpoints], y), _take_by_class([0, *ones], y))
        upper = _ClassBoundary(xp.zeros_like(y), _take_by_class([*self.cutpoints, 0], y), _take_by_class([*ones, 0], y))
        return lower, upper

    def _get_class_widths(self, y: FloatArray) -> FloatArray:
        """Return the unscaled width of each sample's class. A large number represents the two unbounded classes."""
        return _take_by_class([1e6, *np.diff(self.cutpoints), 1e6], y)

    def _combine_boundary_messages(
        self, y: FloatArray, eta: FloatArray, make_message: Callable[[FloatArray, FloatArray], GaussianMessage]
    ) -> GaussianMessage:
        """Add the logistic messages of the two boundaries. `make_message` takes the labels and η minus the cutpoint."""
        messages = []
        for label, cutpoint, mask in self._get_boundaries(y):
            kappa, omega = make_message(label, eta - self.scale * cutpoint)
            messages.append(GaussianMessage(mask * (kappa + omega * self.scale * cutpoint), mask * omega))
        lower, upper = messages
        return GaussianMessage(lower.kappa + upper.kappa, lower.omega + upper.omega)


def _take_by_class(class_values: list[float], y: FloatArray) -> FloatArray:
    """Index `class_values` by each sample's class, on the device of `y`."""
    xp = get_namespace(y)
    return xp.take(to_device(np.array(class_values, float), like=y), xp.astype(y, xp.int64))


def encode_survival_targets(events: BoolArray, marginal_hazard: FloatArray) -> FloatArray:
    """Encode each sample's event indicator and marginal cumulative hazard u as one target, event − (1 − exp(−u)).

    The target is positive for an event, and higher for an earlier one. For a censored sample it is negative, and lower
    for a longer follow-up. Other code may therefore treat it as a ranking by risk.
    """
    return np.expm1(-marginal_hazard) + events


def decode_survival_targets(y: FloatArray) -> tuple[BoolArray, FloatArray]:
    """Recover the event indicators and the marginal cumulative hazards from encoded targets."""
    xp = get_namespace(y)
    events = y > 0
    return events, -xp.log1p(y - xp.astype(events, y.dtype))


class _HazardTerms(NamedTuple):
    events: FloatArray  # 1 for an event, and 0 for a censored sample.
    log_time: FloatArray  # log(u / c)
    log_hazard: FloatArray  # The log of the expected cumulative hazard.


class _Exponential(NamedTuple):
    value: FloatArray
    first_derivative: FloatArray
    second_derivative: FloatArray


@dataclass(frozen=True, kw_only=True)
class ProportionalHazardsLikelihood(ScaledBaselineLikelihood):
    """The likelihood in which a sample's cumulative hazard is c (u / c)^scale exp(η), for the marginal hazard u.

    It is a Weibull model with u as the time. The targets are those of `encode_survival_targets`.
    """

    center: float  # log c, which is chosen so that `scale` does not change the expected number of events.

    eta_scale = 0.5
    is_diffuse = True

    @property
    def surrogate(self) -> Likelihood:
        """The Gaussian likelihood. No quadratic minorizes −exp(η), so joint updates of the scores could diverge."""
        return GaussianLikelihood()

    def compute_message(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> GaussianMessage:
        terms = self._compute_terms(y, mean, variance)
        hazard = _compute_extended_exp(terms.log_hazard)
        kappa = terms.events - hazard.first_derivative + hazard.second_derivative * mean
        return GaussianMessage(kappa, hazard.second_derivative)

    def compute_bound(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
        events, log_time, log_hazard = self._compute_terms(y, mean, variance)
        log_hazard_rate = mean + math.log(self.scale) + (self.scale - 1) * log_time
        return events * log_hazard_rate - _compute_extended_exp(log_hazard).value

    def compute_scale_derivatives(
        self, y: FloatArray, mean: FloatArray, variance: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        events, log_time, log_hazard = self._compute_terms(y, mean, variance)
        hazard = _compute_extended_exp(log_hazard)
        gradient = events / self.scale + (events - hazard.first_derivative) * log_time
        curvature = events / self.scale**2 + hazard.second_derivative * log_time**2
        return gradient, curvature

    def sample_message_given_scale(self, y: FloatArray, eta: FloatArray, rng: np.random.Generator) -> GaussianMessage:
        """Sample the message by auxiliary mixture sampling.

        The cumulative hazard at the event is exponentially distributed, so its log is linear in η with Gumbel noise.
        The event of a censored sample is imputed, and then each sample's mixture component is sampled.
        """
        events, _, log_hazard = self._compute_terms(y, eta, np.zeros(1))
        imputed_log_hazard = np.logaddexp(log_hazard, -rng.gumbel(size=len(y)))
        noise = -np.where(events, log_hazard, imputed_log_hazard)
        log_normalizers = np.log(GUMBEL_MIXTURE_WEIGHTS / np.sqrt(GUMBEL_MIXTURE_VARIANCES))
        log_weights = log_normalizers - (noise[:, None] - GUMBEL_MIXTURE_MEANS) ** 2 / (2 * GUMBEL_MIXTURE_VARIANCES)
        cumulative_weights = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
        components = np.sum(cumulative_weights < cumulative_weights[:, -1:] * rng.random((len(y), 1)), axis=1)
        variances = GUMBEL_MIXTURE_VARIANCES[components]
        return GaussianMessage((eta + noise - GUMBEL_MIXTURE_MEANS[components]) / variances, 1 / variances)

    def _compute_terms(self, y: FloatArray, mean: FloatArray, variance: FloatArray) -> _HazardTerms:
        xp = get_namespace(y)
        events, marginal_hazard = decode_survival_targets(y)
        log_time = xp.log(marginal_hazard) - self.center
        log_hazard = self.center + self.scale * log_time + mean + variance / 2
        return _HazardTerms(xp.astype(events, y.dtype), log_time, log_hazard)


def _compute_extended_exp(x: FloatArray) -> _Exponential:
    """Compute exp(x), continued by its second-order Taylor polynomial where it exceeds MAX_CUMULATIVE_HAZARD."""
    xp = get_namespace(x)
    excess = xp.maximum(x - math.log(MAX_CUMULATIVE_HAZARD), 0.0)
    clipped_exp = xp.exp(x - excess)
    return _Exponential(
        value=clipped_exp * (1 + excess + excess**2 / 2),
        first_derivative=clipped_exp * (1 + excess),
        second_derivative=clipped_exp,
    )

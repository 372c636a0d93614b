"""Estimation of a cohort's distribution of outcomes without labels, on a platform with unknown gene offsets.

This is quantification under label shift. The posterior is computed on a fixed set of hypotheses, from two likelihoods:

- Level: the genes that respond most to the outcome are higher or lower, relative to the other genes, than in training.
  The platform's offsets are the noise of that contrast, and their size is estimated from the cohort itself.
- Shape: the samples' scores on those genes are a Gaussian mixture with a component per class. This is independent of
  the offsets, but cannot tell a cohort of cases from a cohort of controls. Ordinal classes, measurements and risks form
  a continuum, which would look like a single class, so only nominal classes have this likelihood.

Where neither is informative, the posterior stays wide, and its variance makes the predicted probabilities less extreme.
`python -m benchmarks.cohorts --parts prevalence` measures the result on real cohorts.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.values import select_largest
from hostfactor._outcomes import CategoricalOutcome, OrdinalOutcome, Outcome
from hostfactor._preprocessing.location_scale import VARIANCE_PRIOR_SAMPLES, TargetMoments

# The number of marker genes per task. The contrast of more genes increasingly follows technical differences.
N_MARKER_GENES = 100
# The number of draws from the prior, which resolves a prevalence to about 1%.
N_HYPOTHESES = 256
# The prior probability that a cohort was recruited like the training data, and so has their distribution of outcomes.
TRAINING_MIX_PROBABILITY = 0.1
# Any other cohort has a single class with this probability. Otherwise it has a random subset of the classes, whose
# fractions are Dirichlet with this concentration: studies recruit their groups in comparable numbers, and a prior with
# mass on rare classes would read any few outlying samples as a class.
SINGLE_CLASS_PROBABILITY = 0.3
CLASS_CONCENTRATION = 3
# The prior standard deviation of the mean of a target that is not nominal, in training sds.
MEAN_PRIOR_SD = 0.6
# Populations differ in the markers for other reasons than the outcome and the platform, so the standard error of the
# level is multiplied by this. With it and SHAPE_TEMPERING, the posterior sd matches the error in real cohorts.
LEVEL_ERROR_RATIO = 2
# The distances between the two most distant classes, in within-class sds, over which the shape is marginalized.
CLASS_SEPARATIONS = np.geomspace(1.4, 12, 10)
# Real classes are not Gaussian in any dimension, so the shape's log likelihood per dimension is multiplied by this.
SHAPE_TEMPERING = 0.5


@dataclass(frozen=True, kw_only=True)
class CohortProfile:
    """One view of a cohort, in the P genes that both it and the model have.

    Attributes
    ----------
    values : array of shape (N, P)
        A subsample, centered and standardized per gene, with 0 for a missing value.
    mean, sd : array of shape (P,)
        The moments of the logs in the cohort.
    training_mean, training_sd : array of shape (P,)
        The moments of the logs that training predicts for the cohort's covariates.
    loadings : array of shape (K, P)
        The model's loadings on the standardized genes.
    other_effects : array of shape (U, P)
        The coefficients of the standardized genes on the targets of the other outcomes, whose means are unknown too.
    is_abundance : bool
        Whether the genes' levels can be compared with each other, which those of ranks cannot.
    """

    values: FloatArray
    mean: FloatArray
    sd: FloatArray
    training_mean: FloatArray
    training_sd: FloatArray
    loadings: FloatArray
    other_effects: FloatArray
    is_abundance: bool


class CaseMixPosterior(NamedTuple):
    """The posterior distribution of one outcome's T targets in a cohort."""

    moments: TargetMoments  # The expected mean and within-cohort covariance.
    mean_covariance: FloatArray  # (T, T): the uncertainty of the mean.


def estimate_case_mix(
    outcome: Outcome,
    training: TargetMoments,
    effects: FloatArray,
    profile: CohortProfile,
    class_variances: FloatArray | None,
) -> CaseMixPosterior:
    """Compute the posterior distribution of the targets of `outcome` in the cohort that `profile` describes.

    Parameters
    ----------
    training : TargetMoments
        The moments of the outcome's T targets in training.
    effects : array of shape (T, P)
        The training coefficients of the profile's standardized genes on those targets.
    class_variances : array of shape (C,), or None
        The result of `compute_class_variances` in training. None stands for equal variances.
    """
    marker_weights = compute_marker_weights(effects, profile.training_sd)
    if not isinstance(outcome, CategoricalOutcome):
        distribution = NormalDist(training.mean.item(), MEAN_PRIOR_SD * np.sqrt(training.covariance.item()))
        means = np.append(distribution.quantiles(N_HYPOTHESES + 1), training.mean)[:, None]
        log_posterior = _compute_log_prior(np.full(N_HYPOTHESES, 1 / N_HYPOTHESES))
        log_posterior += _compute_level_log_likelihood(profile, effects, marker_weights, means - training.mean)
        mean, mean_covariance = _compute_weighted_moments(means, _normalize_log_weights(log_posterior))
        return CaseMixPosterior(_complete_moments(outcome, mean, training), mean_covariance)

    class_targets = _encode_classes(outcome)
    # The class without a task, if there is one, has the remainder.
    training_fractions = np.where(class_targets.any(axis=1), class_targets @ training.mean, 1 - training.mean[0])
    fractions, prior = _draw_class_fractions(len(class_targets))
    fractions = np.vstack([fractions, training_fractions])
    means = fractions @ class_targets
    log_posterior = _compute_log_prior(prior)
    log_posterior += _compute_level_log_likelihood(profile, effects, marker_weights, means - training.mean)
    log_posterior += _compute_shape_log_likelihood(
        scores=profile.values @ marker_weights.T,
        centers=class_targets @ effects @ marker_weights.T,
        variances=np.ones(len(class_targets)) if class_variances is None else class_variances,
        fractions=fractions,
    )
    posterior = _normalize_log_weights(log_posterior)
    mean, mean_covariance = _compute_weighted_moments(means, posterior)
    _, total_covariance = _compute_weighted_moments(class_targets, posterior @ fractions)
    return CaseMixPosterior(TargetMoments(mean, total_covariance - mean_covariance), mean_covariance)


def compute_marker_weights(effects: FloatArray, sd: FloatArray) -> FloatArray:
    """Set the T x P `effects` to 0, except for the genes whose effects are largest and most consistent in any row."""
    is_marker = np.zeros(effects.shape[1], bool)
    for strengths in effects**2 * sd:
        is_marker[select_largest(strengths, N_MARKER_GENES)] = True
    return effects * is_marker


def compute_class_variances(outcome: Outcome, targets: FloatArray, marker_scores: FloatArray) -> FloatArray:
    """Compute each class's variance of the N x T `marker_scores` relative to the pooled one, shrunk toward 1.

    Patients usually vary more than controls, and a mixture of equal variances would read that skew as few patients.
    The result is empty unless `outcome` is nominal.
    """
    if not isinstance(outcome, CategoricalOutcome):
        return np.zeros(0)
    class_targets = _encode_classes(outcome)
    squares = np.zeros(len(class_targets))
    dof = np.zeros(len(class_targets))
    for index, class_target in enumerate(class_targets):
        scores = marker_scores[np.all(targets == class_target, axis=1)]
        if len(scores):
            squares[index] = len(scores) * scores.var(axis=0).sum()
            dof[index] = len(scores) - 1
    if not squares.any():
        return np.ones(len(class_targets))
    return (squares * dof.sum() / squares.sum() + VARIANCE_PRIOR_SAMPLES) / (dof + VARIANCE_PRIOR_SAMPLES)


def _encode_classes(outcome: CategoricalOutcome) -> FloatArray:
    """Return the C x T targets of the classes."""
    return np.eye(len(outcome.classes))[:, outcome.task_slice]


def _complete_moments(outcome: Outcome, mean: FloatArray, training: TargetMoments) -> TargetMoments:
    """Give a target with this `mean` its training variance or, for ranks, the same fraction of the largest possible.

    A cohort whose mean is the highest or the lowest grade has no other grade.
    """
    if not isinstance(outcome, OrdinalOutcome):
        return TargetMoments(mean, training.covariance)
    max_rank = len(outcome.classes) - 1
    mean = mean.clip(0, max_rank)
    variance_ratio = mean * (max_rank - mean) / (training.mean * (max_rank - training.mean))
    return TargetMoments(mean, variance_ratio * training.covariance)


def _compute_weighted_moments(points: FloatArray, weights: FloatArray) -> TargetMoments:
    mean = weights @ points
    centered = points - mean
    return TargetMoments(mean, (centered.T * weights) @ centered)


def _compute_log_prior(weights: FloatArray) -> FloatArray:
    """Append the training mix to hypotheses with the prior `weights`, and return the log prior of all."""
    return np.log(np.append((1 - TRAINING_MIX_PROBABILITY) * weights, TRAINING_MIX_PROBABILITY))


def _normalize_log_weights(log_weights: FloatArray) -> FloatArray:
    return np.exp(log_weights - np.logaddexp.reduce(log_weights))


def _draw_class_fractions(n_classes: int) -> tuple[FloatArray, FloatArray]:
    """Return H x C class fractions that represent the prior, and their weights. The first C have a single class."""
    rng = np.random.default_rng(0)
    shape = (N_HYPOTHESES // (2 * n_classes) + 1, n_classes)
    subset_sizes = 2 + np.arange(shape[0]) % (n_classes - 1)
    is_present = rng.permuted(np.arange(n_classes) < subset_sizes[:, None], axis=1)
    draws = rng.gamma(CLASS_CONCENTRATION, size=shape) * is_present
    draws /= draws.sum(axis=1, keepdims=True)
    # The rotations and reflections give each class the same prior.
    draws = np.vstack([np.roll(draws, shift, axis=1) for shift in range(n_classes)])
    draws = np.vstack([draws, draws[:, ::-1]])
    single_weights = np.full(n_classes, SINGLE_CLASS_PROBABILITY / n_classes)
    draw_weights = np.full(len(draws), (1 - SINGLE_CLASS_PROBABILITY) / len(draws))
    return np.vstack([np.eye(n_classes), draws]), np.append(single_weights, draw_weights)


def _compute_level_log_likelihood(
    profile: CohortProfile, effects: FloatArray, marker_weights: FloatArray, mean_changes: FloatArray
) -> FloatArray | float:
    """Compute the likelihood of the markers' mean logs, after regression on the training means of all genes.

    `mean_changes` has, for each of H hypotheses, the difference of the T mean targets from those of training.
    """
    n_tasks, n_genes = effects.shape
    residual_dof = n_genes - 2 - n_tasks - len(profile.other_effects)
    # Genes that were centered within the cohort have lost their level, whatever the distribution of outcomes.
    is_centered = profile.mean.std() < np.median(profile.sd) / 2
    if not profile.is_abundance or is_centered or residual_dof < 1:
        return 0.0

    sd = profile.training_sd
    nuisance = np.vstack([np.ones(n_genes), profile.training_mean, profile.other_effects * sd])
    nuisance_inverse = np.linalg.pinv(nuisance, rcond=1e-6)

    def remove_trend(per_gene: FloatArray) -> FloatArray:
        return per_gene - per_gene @ nuisance_inverse @ nuisance

    offsets = remove_trend(profile.mean / np.median(profile.sd / sd))
    log_effects = remove_trend(effects * sd)
    contrasts = remove_trend(marker_weights * sd)
    estimator = np.linalg.pinv(contrasts @ log_effects.T, rcond=1e-5) @ contrasts
    estimate = estimator @ offsets
    residuals = offsets - estimate @ log_effects

    # A platform shifts whole networks, so the offsets are not independent. The same contrast of each network's
    # strongest genes gives the empirical null.
    noise_variance = residuals @ residuals / residual_dof
    if len(profile.loadings):
        network_weights = np.vstack([compute_marker_weights(loadings[None], sd) for loadings in profile.loadings])
        network_contrasts = remove_trend(network_weights * sd)
        squared_norms = np.maximum(np.sum(network_contrasts**2, axis=1), 1e-30)
        noise_variance = max(noise_variance, np.mean((network_contrasts @ residuals) ** 2 / squared_norms))

    covariance = LEVEL_ERROR_RATIO**2 * noise_variance * estimator @ estimator.T
    errors = estimate - mean_changes @ log_effects @ estimator.T
    squared_distances = np.sum(errors @ np.linalg.pinv(covariance, rcond=1e-8, hermitian=True) * errors, axis=1)
    # The variance is estimated, so the errors have Student's t distribution, whose tails are heavy for a small panel.
    return -(residual_dof + n_tasks) / 2 * np.log1p(squared_distances / residual_dof)


def _compute_shape_log_likelihood(
    *, scores: FloatArray, centers: FloatArray, variances: FloatArray, fractions: FloatArray
) -> FloatArray | float:
    """Compute the likelihood of N x T centered `scores` under Gaussian mixtures that have their mean and covariance.

    Each of the H rows of `fractions` is a mixture of C classes with these `centers` and relative `variances`. Only the
    directions between the centers matter, because a platform changes the distance between the classes.
    """
    n_samples = len(scores)
    score_variances, axes = np.linalg.eigh(scores.T @ scores / n_samples)
    is_varying = score_variances > 1e-8 * score_variances.max()
    n_dimensions = is_varying.sum()
    # A covariance matrix of too few samples leaves no shape after whitening.
    if not 0 < 2 * n_dimensions < n_samples:
        return 0.0
    whitening = axes[:, is_varying] / np.sqrt(score_variances[is_varying])
    centers = centers @ whitening
    centers /= np.linalg.norm(centers[:, None] - centers, axis=2).max()
    log_likelihoods = _compute_mixture_log_likelihoods(scores @ whitening, centers, variances, fractions)
    return np.logaddexp.reduce(SHAPE_TEMPERING / n_dimensions * log_likelihoods, axis=0)


def _compute_mixture_log_likelihoods(
    whitened: FloatArray, centers: FloatArray, variances: FloatArray, fractions: FloatArray
) -> FloatArray:
    """Compute the log likelihood of H mixtures with mean 0 and identity covariance, for each of `CLASS_SEPARATIONS`.

    The C x R `centers`, whose largest distance is 1, are scaled to each separation. The components' mean covariance is
    the identity minus the covariance of the scaled centers, and each has a multiple of it.
    """
    deviations = centers - (fractions @ centers)[:, None]  # (H, C, R)
    between_variances, axes = np.linalg.eigh(deviations.mT * fractions[:, None] @ deviations)
    rotated_points = whitened @ axes  # (H, N, R)
    rotated_centers = deviations @ axes
    mean_variances = (fractions @ variances)[:, None]
    log_weights = np.log(fractions + 1e-300) - centers.shape[1] / 2 * np.log(variances)
    log_likelihoods = []
    for separation in CLASS_SEPARATIONS:
        squared_scales = 1 / (mean_variances / separation**2 + between_variances[:, -1:])
        within_sds = np.sqrt((1 - squared_scales * between_variances) / mean_variances)[:, None]
        points = rotated_points / within_sds
        means = np.sqrt(squared_scales)[:, None] * rotated_centers / within_sds
        squared_distances = np.sum(points**2, axis=2, keepdims=True) - 2 * points @ means.mT
        squared_distances += np.sum(means**2, axis=2)[:, None]
        log_densities = np.logaddexp.reduce(log_weights[:, None] - squared_distances / (2 * variances), axis=2)
        log_likelihoods.append(np.sum(log_densities - np.log(within_sds).sum(axis=2), axis=1))
    return np.array(log_likelihoods)

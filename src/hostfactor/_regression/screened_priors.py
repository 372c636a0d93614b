"""Priors of the features' weights that are set from their associations with the labels.

A few dozen labels cannot identify many features among thousands, because a label carries one bit. The strength of a
feature's association with the response is more informative, so it sets the feature's prior variance. The ensemble fits
one regression per prior, and the Gibbs sampler uses their average.
"""

from collections.abc import Sequence

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._inference import InferenceResult
from hostfactor._regression.feature_prior import FeaturePrior
from hostfactor._regression.fold_ridge import ColumnPrior
from hostfactor._regression.problem import RegressionProblem
from hostfactor._regression.screening import FeatureAssociation, LinearMixedModel, select_top_features

# A feature with less than this fraction of the largest prior variance could hardly change a prediction, so it is
# omitted.
MIN_RELATIVE_VARIANCE = 0.01
# In a marker prior, the variance falls by a factor of e every so many ranks.
MARKER_DECAY_LENGTH = 64


def compute_sparse_priors(feature_prior: FeaturePrior, associations: Sequence[FeatureAssociation]) -> list[ColumnPrior]:
    """Favor the features that are associated with the labels beyond what the factors explain.

    A feature's variance in `feature_prior` is multiplied by the square root of its likelihood ratio in the mixed model.
    That selects one feature if one dominates, and many if none does. Without the square root, the top feature would get
    all of the variance, although its rank is partly chance.
    """
    log_prior = np.log(feature_prior.variance)
    priors = []
    for association in associations:
        log_variances = log_prior + association.log_likelihood_ratios / 2
        features = select_top_features(log_variances)
        variances = np.exp(log_variances[features].astype(float) - log_variances[features[0]])
        variances -= 0.9 * variances[-1]
        is_selected = variances >= MIN_RELATIVE_VARIANCE * variances[0]
        priors.append(ColumnPrior(features[is_selected], variances[is_selected]))
    return priors


def compute_marker_priors(feature_prior: FeaturePrior, associations: Sequence[FeatureAssociation]) -> list[ColumnPrior]:
    """Favor the features with the largest marginal effects, with variances that decay by rank.

    The effects are shrunk toward the atlas, and multiplied by the fourth root of the variance in `feature_prior`. That
    ranks them halfway between a t statistic and a fold change.
    """
    effects = feature_prior.shrink_effects(np.array([association.marginal for association in associations]))
    priors = []
    for statistic in np.abs(effects) * feature_prior.variance**0.25:
        features = select_top_features(statistic)
        priors.append(ColumnPrior(features, np.exp(-np.arange(len(features)) / MARKER_DECAY_LENGTH)))
    return priors


def compute_polygenic_variances(result: InferenceResult) -> FloatArray:
    """Average each task's sparse prior, marker prior and `FeaturePrior`. Each row of the T x P result sums to 1."""
    problem = RegressionProblem.from_inference(result)
    feature_prior = problem.feature_prior
    associations = LinearMixedModel(problem).compute_associations(problem.make_full_folds())
    variances = np.tile(feature_prior.variance, (len(associations), 1))
    for compute_priors in (compute_sparse_priors, compute_marker_priors):
        for task_variances, prior in zip(variances, compute_priors(feature_prior, associations), strict=True):
            task_variances[prior.columns] += prior.relative_variances / prior.relative_variances.sum()
    return variances / variances.sum(axis=1, keepdims=True)

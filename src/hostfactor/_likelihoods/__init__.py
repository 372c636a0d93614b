"""Likelihoods of an outcome given a linear predictor η.

Each likelihood passes its information about a sample to the rest of the model as one Gaussian message in η, either
from a variational bound or from data augmentation.
"""

from hostfactor._likelihoods.base import (
    NUISANCE_PRIOR_SD,
    BinaryLikelihood,
    GaussianMessage,
    Likelihood,
    QuadraticExpansion,
    WeightedLikelihood,
)
from hostfactor._likelihoods.scaled_baseline import (
    ProportionalHazardsLikelihood,
    ProportionalOddsLikelihood,
    ScaledBaselineLikelihood,
)
from hostfactor._likelihoods.standard import GaussianLikelihood, HingeLikelihood, LogisticLikelihood, ProbitLikelihood

__all__ = [
    "BINARY_LIKELIHOODS",
    "NUISANCE_PRIOR_SD",
    "BinaryLikelihood",
    "GaussianLikelihood",
    "GaussianMessage",
    "HingeLikelihood",
    "Likelihood",
    "LogisticLikelihood",
    "ProbitLikelihood",
    "ProportionalHazardsLikelihood",
    "ProportionalOddsLikelihood",
    "QuadraticExpansion",
    "ScaledBaselineLikelihood",
    "WeightedLikelihood",
]

# The keys are the values of the `head` setting.
BINARY_LIKELIHOODS: dict[str, BinaryLikelihood] = {
    "logistic": LogisticLikelihood(),
    "probit": ProbitLikelihood(),
    "svm": HingeLikelihood(),
}

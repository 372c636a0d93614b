"""The scikit-learn estimators, and the function that loads one from a file."""

from pathlib import Path

from hostfactor._model.serialization import load_model
from hostfactor.estimators._base import FactorEstimator, FactorModel
from hostfactor.estimators._supervised import (
    FactorClassifier,
    FactorOrdinal,
    FactorRegressor,
    FactorSurvival,
    make_estimator,
)

__all__ = ["FactorClassifier", "FactorModel", "FactorOrdinal", "FactorRegressor", "FactorSurvival", "load"]


def load(path: Path | str) -> FactorEstimator:
    """Load a saved model as the estimator for its kind of outcome.

    Parameters
    ----------
    path : path-like
        A model file of any released format version, or the results directory that `hostfactor fit` wrote.

    Returns
    -------
    estimator
        A model with outcomes of several kinds is a `FactorModel`, whose `predict_table` predicts all of them.
    """
    return make_estimator(load_model(path))

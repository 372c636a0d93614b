"""Conversion of the arguments that the public functions on a fitted model share."""

import os
from typing import Any

from hostfactor._errors import InputError
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import load_model


def get_fitted_model(model: Any) -> FittedModel:
    """Return the fitted model of an estimator, or load it from a file or a results directory."""
    if isinstance(model, str | os.PathLike):
        return load_model(os.fspath(model))
    fitted_model = getattr(model, "model_", model)
    if not isinstance(fitted_model, FittedModel):
        raise InputError(f"model must be a fitted estimator or a path; got {type(model).__name__}. Call fit first.")
    return fitted_model

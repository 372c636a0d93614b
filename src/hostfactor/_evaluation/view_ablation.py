"""The marginal of a multi-view factor model over some of its views.

Cross-validation evaluates the model without each view in turn. Refitting the factors for each would take a time that
is quadratic in the number of views, so those models share the fold's preprocessing and factors, and only their outcome
models are refitted. Masking the view in the fold's own outcome model would be faster still, but it overstates what a
redundant view adds, because the other views' weights cannot grow to replace it.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hostfactor._arrays import IndexArray
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._preprocessing.view_transform import zip_view_slices
from hostfactor.pipeline import FactorFit


def marginalize_views(factor_fit: FactorFit, view_names: Collection[str], device: str) -> FactorFit:
    """Restrict a variational fit to the views `view_names`, and to the factors that load on them."""
    inference = factor_fit.inference
    view_slices = zip_view_slices(inference.data.preprocessor.view_transforms)
    features = np.concatenate(
        [np.arange(columns.start, columns.stop) for transform, columns in view_slices if transform.name in view_names]
    )
    posterior = inference.posterior.select_features(features)
    posterior = posterior.select_factors(np.flatnonzero(posterior.loadings.any(axis=1)))
    data = _select_views(inference.data, view_names, features)
    operator = posterior.impute_operator(data.build_operator(device, in_memory=True))
    inference = replace(inference, posterior=posterior, data=data, operator=operator)
    if inference.atlas is not None:
        genes = [inference.atlas.genes[feature] for feature in features]
        inference = replace(inference, atlas=inference.atlas.take_genes(features, genes))
    if inference.full_data is not None:
        full_data = _select_views(inference.full_data, view_names, features)
        full_operator = posterior.impute_operator(full_data.build_operator(device))
        inference = replace(inference, full_data=full_data, full_operator=full_operator)
    return replace(factor_fit, dataset=factor_fit.dataset.select_views(view_names), inference=inference)


def _select_views(data: TrainingData, view_names: Collection[str], features: IndexArray) -> TrainingData:
    """Keep the views `view_names`, whose columns are `features`. A sample that has none of them loses its labels."""
    preprocessor = replace(
        data.preprocessor,
        view_transforms=[transform for transform in data.preprocessor.view_transforms if transform.name in view_names],
        covariate_effects=data.preprocessor.covariate_effects[:, features],
    )
    data = replace(data, preprocessor=preprocessor, views=[view for view in data.views if view.name in view_names])
    has_view = data.layout.presence.any(axis=1, keepdims=True)
    return replace(data, targets=np.where(has_view, data.targets, np.nan))

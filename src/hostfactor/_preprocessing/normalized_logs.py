"""The normalized logs of a view's genes, for the analyses that do not use a fitted model's selection of genes."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.view import View
from hostfactor._preprocessing.view_transform import ViewFit, fit_view_transform
from hostfactor._settings import Settings


def fit_normalized_logs(view: View, scale: str = "auto", genes: Collection[str] | None = None) -> ViewFit:
    """Fit the scale and the normalization as a fit does. Select the genes that vary, or only those among `genes`."""
    settings = Settings(scale=scale, max_genes=None, likelihood="gaussian")
    fit = fit_view_transform(replace(view, candidate_genes=None), settings)
    if genes is None:
        return fit
    transform = fit.transform
    is_requested = [transform.genes[index] in genes for index in transform.selected_indices.tolist()]
    return fit._replace(transform=transform.select_features(np.flatnonzero(is_requested)))


def iter_normalized_logs(fit: ViewFit, dtype: type = np.float32) -> Iterator[FloatArray]:
    """Yield the logs of the selected genes, for each batch of the samples that have the view."""
    for batch in fit.view.drop_absent_samples().iter_batches(dtype):
        yield fit.transform.compute_logs(batch)

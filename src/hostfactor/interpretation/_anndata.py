"""Fit or apply a model to an AnnData or a MuData, and store the results where scanpy and muon look for them."""

import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.gene_ids import match_genes
from hostfactor._data.metadata import CLASSES, SCORE_COLUMN_PREFIX, MetadataColumn
from hostfactor._data.name_matching import normalize_name
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor.estimators._base import FactorEstimator, FactorModel
from hostfactor.estimators._supervised import FactorClassifier, FactorRegressor
from hostfactor.interpretation._networks import find_networks

DEFAULT_KEY = "hostfactor"
# The column of `var` in which scanpy marks the genes that its PCA uses by default.
DEFAULT_MASK_COLUMN = "highly_variable"
# The key of `varm` that `muon.pl.mofa_loadings` reads.
MUON_LOADINGS_KEY = "LFs"


def annotate(
    adata: Any,
    model: FactorEstimator | None = None,
    *,
    outcome: str | Sequence[str] = (),
    group: str | None = None,
    covariates: str | Sequence[str] = (),
    layer: str | None = None,
    mask: str | None = DEFAULT_MASK_COLUMN,
    key_added: str | None = None,
    copy: bool = False,
) -> Any:
    """Write a model's results into an AnnData or a MuData, where scanpy and muon look for them.

    The scores go to `obsm["X_hostfactor"]`, the loadings to `varm["hostfactor"]` and the settings to
    `uns["hostfactor"]`. Each score is also a column of `obs`, such as "hostfactor_1", by which scanpy's plots can
    color, and `uns["hostfactor"]["names"]` has its network's name. A model that was already fitted also writes its
    predictions to `obsm["hostfactor_predictions"]`.

    As after muon's `mofa`, a MuData also gets each view's variance explained, in percent, in
    `uns["hostfactor"]["variance"]`, and the loadings in `varm["LFs"]` unless that holds other results.

    Parameters
    ----------
    adata : AnnData or MuData
        The samples, with genes in `var`. Each modality of a MuData is a view.
    model : estimator, optional
        It is fitted to `adata` unless it is already fitted. The default is the estimator that suits `outcome`.
    outcome : str or sequence of str, optional
        The columns of `obs` to predict. For a MuData, a column may also be in the `obs` of its modalities, and
        "rna:label" names that of one modality.
    group : str, optional
        The column of `obs` that identifies each sample's subject.
    covariates : str or sequence of str, optional
        The columns of `obs` to adjust for.
    layer : str, optional
        The layer to use in place of `X`. A view of a MuData that lacks the layer uses its `X`.
    mask : str or None, default='highly_variable'
        The Boolean column of `var` that marks the genes which a fit may model. Library sizes still use all genes. With
        None, or in a view that lacks the column, the fit selects among all genes.
    key_added : str, optional
        The key in `obsm`, `varm` and `uns`, in place of "X_hostfactor" and "hostfactor". The columns of `obs` are
        then "hostfactor_KEY_1" and so on.
    copy : bool, default=False
        Whether to annotate a copy, and leave `adata` unchanged.

    Returns
    -------
    AnnData, MuData or None
        The annotated copy if `copy` is True.
    """
    if adata.isbacked and adata.is_view and not copy:
        raise InputError("A view of a backed AnnData cannot be written to. Pass copy=True, or call to_memory() first.")
    was_fitted = hasattr(model, "model_")
    X = _select_inputs(adata, layer, None if was_fitted else mask)
    y = _select_obs_columns(adata, outcome)
    covariate_table = _select_obs_columns(adata, covariates)

    estimator = _make_default_estimator(y) if model is None else model
    if (y is not None or group) and (was_fitted or isinstance(estimator, FactorModel)):
        raise InputError("An outcome or a group needs a classifier or a regressor that is not fitted yet.")
    if not was_fitted:
        estimator.fit(X, y, _select_obs_columns(adata, group or ()), covariate_table)
    fitted_model = estimator.model_
    predictor_table = _select_obs_columns(adata, [variable.name for variable in fitted_model.predictors])
    prediction = estimator._predict_samples(X, covariate_table, predictor_table)

    annotated = adata
    if copy:
        annotated = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    key = key_added or DEFAULT_KEY
    annotated.obsm[key_added or f"X_{DEFAULT_KEY}"] = prediction.result.scores
    _store_model(annotated, estimator, key)
    _store_score_columns(annotated, fitted_model, prediction.result.scores, key)
    annotated.obsm.pop(f"{key}_predictions", None)
    if was_fitted and fitted_model.outcomes:
        predictions = tables.build_prediction_table(fitted_model, prediction).set_axis(adata.obs_names)
        # HDF5 and Zarr interpret a slash in a column name as a path separator.
        annotated.obsm[f"{key}_predictions"] = predictions.rename(columns=lambda name: name.replace("/", "_"))
    return annotated if copy else None


def _get_modalities(adata: Any) -> Mapping[str, Any]:
    """Return the modalities of a MuData by name, or an AnnData under the empty name."""
    return getattr(adata, "mod", {"": adata})


def _select_inputs(adata: Any, layer: str | None, mask: str | None) -> SimpleNamespace:
    """Return the values of `layer` and the genes that `mask` marks, in the form that the estimators accept as X."""
    modalities = _get_modalities(adata)
    layer_names = [name for modality in modalities.values() for name in modality.layers if name]
    if layer is not None and layer not in layer_names:
        raise InputError(f"There is no layer {layer!r}. The layers are {format_items(layer_names) or 'none'}.")
    inputs = {}
    for name, modality in modalities.items():
        inputs[name] = SimpleNamespace(
            X=modality.layers[layer] if layer is not None and layer in modality.layers else modality.X,
            layers=modality.layers,
            obs_names=modality.obs_names,
            var_names=modality.var_names,
            candidate_genes=_select_masked_genes(adata, name, mask),
        )
    if mask not in (None, DEFAULT_MASK_COLUMN) and all(table.candidate_genes is None for table in inputs.values()):
        raise InputError(f"mask={mask!r} is not a column of var.")
    return SimpleNamespace(mod=inputs, obs_names=adata.obs_names) if hasattr(adata, "mod") else inputs[""]


def _select_masked_genes(adata: Any, modality_name: str, mask: str | None) -> pd.Index | None:
    """Return the genes that the column `mask` marks, in a modality's `var` or else the global one, or None."""
    var = _get_modalities(adata)[modality_name].var
    if mask not in var and mask in adata.var:
        var = adata.var[np.ravel(adata.varm[modality_name])]
    if mask not in var or var[mask].isna().all():
        return None
    if pd.api.types.infer_dtype(var[mask]) != "boolean" or not var[mask].any():
        raise InputError(f"var[{mask!r}] must be Boolean and mark at least one gene. To use all genes, pass mask=None.")
    return var.index[var[mask].to_numpy(bool, na_value=False)]


def _select_obs_columns(adata: Any, names: str | Sequence[str]) -> pd.DataFrame | None:
    names = [names] if isinstance(names, str) else list(names)
    return pd.DataFrame({name: _select_obs_column(adata, name) for name in names}) if names else None


def _select_obs_column(adata: Any, name: str) -> pd.Series:
    """Return a column of `obs`, or else combine that column of the modalities, which must agree on each sample."""
    if name in adata.obs:
        return adata.obs[name]
    modality_columns = {
        f"{modality_name}:{column_name}": column
        for modality_name, modality in getattr(adata, "mod", {}).items()
        for column_name, column in modality.obs.items()
    }
    matches = {key: column for key, column in modality_columns.items() if name in (key, column.name)}
    if not matches:
        available = format_items([*adata.obs, *modality_columns], 20)
        raise InputError(f"obs has no column {name!r}. Its columns are {available}.")
    values = pd.concat(matches.values()).dropna()
    is_conflicting = values.groupby(level=0).nunique() > 1
    if is_conflicting.any():
        raise InputError(
            f"The modalities disagree on {name!r} for sample {format_items(is_conflicting.index[is_conflicting])}. "
            f"Name one of {format_items(matches)}."
        )
    if any(column.dtype == "category" for column in matches.values()):
        values = values.astype("category")
    return values[~values.index.duplicated()].reindex(adata.obs_names)


def _store_model(adata: Any, estimator: FactorEstimator, key: str) -> None:
    """Write the loadings to `varm` and the description of the fit to `uns`."""
    model = estimator.model_
    modalities = _get_modalities(adata)
    loadings = np.vstack([_align_loadings(model, name, modality.var_names) for name, modality in modalities.items()])
    adata.uns[key] = {
        "params": {name: value for name, value in model.fit_record.settings.items() if value is not None},
        "variance_ratio": estimator.explained_variance_ratio_,
        "notices": estimator.notices_,
    }
    if hasattr(adata, "mod"):
        adata.uns[key]["variance"] = dict(zip(model.view_names, 100 * model.view_variance.T, strict=True))
        _store_muon_loadings(adata, loadings, key)
    adata.varm[key] = loadings


def _store_score_columns(adata: Any, model: FittedModel, scores: FloatArray, key: str) -> None:
    """Replace the score columns of `key` in `obs`, and write their networks' names to `uns`."""
    prefix = SCORE_COLUMN_PREFIX if key == DEFAULT_KEY else f"{SCORE_COLUMN_PREFIX}{key.replace('/', '_')}_"
    column_names = [f"{prefix}{factor + 1}" for factor in range(model.n_factors)]
    previous_names = [name for name in adata.obs if re.fullmatch(rf"{re.escape(prefix)}\d+", str(name))]
    columns = pd.DataFrame(scores, adata.obs_names, column_names)
    adata.obs = pd.concat([adata.obs.drop(columns=previous_names), columns], axis=1)
    adata.uns[key]["names"] = dict(zip(column_names, find_networks(model).summary["name"], strict=True))


def _store_muon_loadings(mdata: Any, loadings: FloatArray, key: str) -> None:
    """Write the loadings where muon plots them from, unless that would delete the only copy of other loadings."""
    previous = mdata.varm.get(MUON_LOADINGS_KEY)
    other_arrays = [array for name, array in mdata.varm.items() if name != MUON_LOADINGS_KEY]
    if previous is None or any(np.array_equal(previous, array) for array in other_arrays):
        mdata.varm[MUON_LOADINGS_KEY] = loadings.copy()
    else:
        emit_warning(
            f"varm[{MUON_LOADINGS_KEY!r}] holds the loadings of another model, so muon's loadings plot shows those. "
            f"The new loadings are in varm[{key!r}]."
        )


def _make_default_estimator(y: pd.DataFrame | None) -> FactorEstimator:
    if y is None:
        return FactorModel()
    kinds = {
        CLASSES if column.dtype == "category" else MetadataColumn.from_values(str(name), column.tolist()).kind
        for name, column in y.items()
    }
    if len(kinds) > 1:
        raise InputError(
            f"{format_items(y)} are both classes and continuous targets. Annotate with one kind at a time or, for a "
            "time and its event, pass FactorSurvival() as the model."
        )
    return FactorClassifier() if CLASSES in kinds else FactorRegressor()


def _align_loadings(model: FittedModel, view_name: str, var_names: pd.Index) -> FloatArray:
    """Return the loadings of one view in the order of `var_names`, with 0 for a gene that is not modeled.

    An empty `view_name` stands for the first view.
    """
    normalized_names = [normalize_name(name) for name in model.view_names]
    normalized_name = normalize_name(view_name or model.view_names[0])
    if normalized_name not in normalized_names:
        return np.zeros((len(var_names), model.n_factors))
    view_index = normalized_names.index(normalized_name)
    view = model.views[view_index]
    view_loadings = tables.build_loading_table(model).iloc[model.view_slices[view_index]]
    # The index -1 of an unmatched gene selects the appended row of zeros.
    loadings = np.vstack([view_loadings, np.zeros(model.n_factors)])
    gene_codes, unique_genes = pd.factorize(var_names)
    rows = match_genes(list(unique_genes), [view.genes[index] for index in view.selected_indices])
    return loadings[rows[gene_codes]]

"""The models that a cross-validation compares with the main one, on the same folds.

They are refits with other settings, views or predictors, and penalized regressions as baselines.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hostfactor._data.dataset import Dataset
from hostfactor._data.view import get_presence_matrix
from hostfactor._errors import InputError
from hostfactor._evaluation.baselines import predict_elastic_net, predict_ridge
from hostfactor._evaluation.view_ablation import marginalize_views
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.tables import build_clinical_baseline_table, build_prediction_table
from hostfactor._progress import ProgressCallback
from hostfactor._settings import PANEL_GENE_SETTINGS, PER_VIEW_SETTINGS, Settings, get_view_value, uses_gibbs
from hostfactor.pipeline import FactorFit, fit_factors, fit_outcome_model, open_backend, predict_dataset

# A cross-validation of a panel also evaluates panels of these sizes.
PANEL_SIZES = (10, 20, 30, 50)


class FoldFit(NamedTuple):
    """The main model of a fold, with the factors that comparison models may reuse."""

    factor_fit: FactorFit
    model: FittedModel


@dataclass(frozen=True, kw_only=True)
class FoldData:
    """The training and test samples of one fold, with the arguments of its fit."""

    train: Dataset
    test: Dataset
    settings: Settings
    progress: ProgressCallback

    def fit(self) -> FoldFit:
        with open_backend(self.settings) as client:
            factor_fit = fit_factors(self.train, self.settings, client, self.progress, measure_replicability=False)
            return FoldFit(factor_fit, fit_outcome_model(factor_fit, self.settings, self.progress))

    def fit_predict(self) -> pd.DataFrame:
        return self.predict(self.fit().model)

    def predict(self, model: FittedModel) -> pd.DataFrame:
        return build_prediction_table(model, predict_dataset(model, self.test))

    def select_views(self, names: Collection[str]) -> FoldData:
        """Restrict the fold to the views `names`, and to the training samples that have at least one of them."""
        train = replace(self.train, views=[view for view in self.train.views if view.name in names])
        test = replace(self.test, views=[view for view in self.test.views if view.name in names])
        view_settings: dict[str, Any] = {}
        for setting in PER_VIEW_SETTINGS:
            value = getattr(self.settings, setting)
            view_settings[setting] = {view.name: get_view_value(setting, value, view.name) for view in test.views}
        train_rows = np.flatnonzero(get_presence_matrix(train.views).any(axis=1))
        settings = replace(self.settings, **view_settings)
        return replace(self, train=train.take_rows(train_rows), test=test, settings=settings)


class ComparisonKey(NamedTuple):
    """The location of a comparison model's results in metrics.json."""

    section: str
    name: str | tuple[str, ...]  # In the section "views", the names of the views that the model uses.


# Maps a fold and its main fit to test predictions, or to None if the comparison model cannot be fitted.
ComparisonModel = Callable[[FoldData, FoldFit], pd.DataFrame | None]


def select_comparison_models(
    dataset: Dataset, settings: Settings, *, baselines: bool
) -> dict[ComparisonKey, ComparisonModel]:
    """Select the comparison models that apply to `dataset` and `settings`."""
    if baselines and settings.panel_size is not None:
        raise InputError(
            f"The baselines use all genes, so run them without a panel size; got panel_size={settings.panel_size}."
        )
    models: dict[ComparisonKey, ComparisonModel] = {}
    if settings.panel_size is not None:
        for size in sorted({*PANEL_SIZES, settings.panel_size}):
            models[ComparisonKey("by_panel_size", str(size))] = partial(_predict_with_panel_size, size)
        unconstrained = dict.fromkeys(["panel_size", *PANEL_GENE_SETTINGS])
        models[ComparisonKey("by_panel_size", "all")] = partial(_predict_with_settings, unconstrained)
    if baselines:
        models[ComparisonKey("baselines", "elastic_net")] = partial(_predict_with_baseline, predict_elastic_net)
        models[ComparisonKey("baselines", "ridge")] = partial(_predict_with_baseline, predict_ridge)
        models[ComparisonKey("baselines", "two_step")] = partial(_predict_with_settings, {"joint": False})
    if dataset.predictors:
        models[ComparisonKey("alone", "predictors")] = _predict_without_genes
        models[ComparisonKey("alone", "genes")] = _predict_without_predictors
    if len(dataset.views) > 1:
        for view in dataset.views:
            for key in get_view_ablation_keys(dataset, view.name):
                models[key] = partial(_predict_from_views, key.name)
    return models


def get_view_ablation_keys(dataset: Dataset, view_name: str) -> tuple[ComparisonKey, ComparisonKey]:
    """Return the keys of the model that has only the view `view_name`, and of the model that has all the others."""
    other_names = tuple(view.name for view in dataset.views if view.name != view_name)
    return ComparisonKey("views", (view_name,)), ComparisonKey("views", other_names)


def _predict_with_settings(overrides: dict[str, Any], fold: FoldData, main_fit: FoldFit) -> pd.DataFrame:
    return replace(fold, settings=replace(fold.settings, **overrides)).fit_predict()


def _predict_with_panel_size(size: int, fold: FoldData, main_fit: FoldFit) -> pd.DataFrame | None:
    """Predict with a panel of `size` genes. Return None if that is too small for the genes that it must include."""
    if size == fold.settings.panel_size:
        return fold.predict(main_fit.model)
    try:
        return _predict_with_settings({"panel_size": size}, fold, main_fit)
    except InputError:
        return None


def _predict_without_genes(fold: FoldData, main_fit: FoldFit) -> pd.DataFrame:
    return build_clinical_baseline_table(main_fit.model, fold.test.get_covariate_values())


def _predict_without_predictors(fold: FoldData, main_fit: FoldFit) -> pd.DataFrame:
    train = replace(fold.train, predictors=[])
    test = replace(fold.test, predictors=[])
    return replace(fold, train=train, test=test).fit_predict()


def _predict_from_views(names: Collection[str], fold: FoldData, main_fit: FoldFit) -> pd.DataFrame | None:
    """Refit with only the views `names`. Return None if they have too few training samples."""
    if set(names).isdisjoint(main_fit.model.view_names):
        return None
    # A sampler draws its outcome model with the factors, and a cluster's data are released after the main fit.
    shares_factors = len(names) > 1 and not uses_gibbs(fold.settings) and not fold.settings.scheduler
    try:
        fold = fold.select_views(names)
        if not shares_factors:
            return fold.fit_predict()
        factor_fit = marginalize_views(main_fit.factor_fit, names, fold.settings.device)
        return fold.predict(fit_outcome_model(factor_fit, fold.settings, fold.progress))
    except InputError:
        return None


def _predict_with_baseline(
    predict: Callable[[FittedModel, Dataset, Dataset], pd.DataFrame], fold: FoldData, main_fit: FoldFit
) -> pd.DataFrame:
    return predict(main_fit.model, fold.train, fold.test)

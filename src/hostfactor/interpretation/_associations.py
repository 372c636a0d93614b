"""The public tests of networks, genes and cell scores against outcomes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._associations.analysis import FeatureValues, estimate_associations
from hostfactor._associations.design import StudyDesign, parse_time
from hostfactor._associations.results import Associations
from hostfactor._associations.samples import build_study_design, validate_adjustments
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._model.alignment import iterate_cohorts
from hostfactor._model.fitted_model import FittedModel
from hostfactor._outcomes import find_event_column, parse_survival_target
from hostfactor._preprocessing.preprocessor import SUBSAMPLE_SIZE
from hostfactor._settings import Settings, get_view_settings
from hostfactor.interpretation._arguments import get_fitted_model
from hostfactor.interpretation._cell_types import LEUKOCYTE_TYPES, compute_cell_scores
from hostfactor.pipeline import predict_samples

FEATURE_KINDS = ("networks", "genes", "cell_types")
# The distinct populations that have networks of their own. Without the last four, an effect on their networks would
# look like induction.
COMPOSITION_TYPES = (*LEUKOCYTE_TYPES, "plasma_cell", "eosinophil", "platelet", "red_cell")


def compute_associations(
    model: Any,
    X: Any,
    y: Any = None,
    groups: Any = None,
    covariates: Any = None,
    *,
    predictors: Any = None,
    cohorts: Any = None,
    time: Any = None,
    features: str = "networks",
) -> pd.DataFrame:
    """Test each network, gene or cell type against each outcome, in the training samples or in new ones.

    A feature is regressed on the outcome, the covariates, the predictors and the cohort, with a random intercept per
    subject. A time to an event is instead regressed on the feature, by a Cox model that is stratified by cohort.

    Parameters
    ----------
    model : fitted estimator or path
        An estimator, a saved model or a results directory.
    X : array-like, DataFrame, AnnData or dict of views
        The expression values, as in `fit`.
    y : array-like or DataFrame, optional
        The model's outcomes. For a model without outcomes, it can have any columns.
    groups : array-like, optional
        The subject of each sample. For the training samples, in their order, the default is that of the fit.
    covariates, predictors : DataFrame, optional
        The variables to adjust for. Those of the model are required, and further ones are allowed. A sample that lacks
        one of their values is excluded.
    cohorts : array-like, optional
        The cohort of each sample, with the same default as `groups`.
    time : array-like, optional
        The visit or time of each sample. It adds the tests of each outcome's interaction with time. Without `y`, it is
        tested as the outcome.
    features : {"networks", "genes", "cell_types"}, default="networks"
        What to test. The genes are the modeled ones.

    Returns
    -------
    DataFrame
        A row per contrast and feature, with the `effect`, the limits `lower` and `upper` of its 95% interval, `p`, `q`,
        and its `direction` in words if q ≤ 0.05. For blood, the columns that end in `_cell_adjusted` repeat the test
        with the cell scores as further covariates.

    Examples
    --------
    >>> from hostfactor import FactorClassifier, compute_associations
    >>> from hostfactor.bundled import influenza
    >>> X, metadata = influenza()
    >>> model = FactorClassifier(max_genes=500).fit(X, metadata["label"], groups=metadata["subject"])
    >>> table = compute_associations(model, X, metadata["label"], metadata["subject"], time=metadata["hours"])
    """
    if features not in FEATURE_KINDS:
        raise InputError(f"features must be one of {format_items(FEATURE_KINDS)}; got {features!r}.")
    model = get_fitted_model(model)
    associations, values = analyze_inputs(
        model, X, y, groups, covariates, predictors=predictors, cohorts=cohorts, time=time
    )
    if features == "networks":
        return associations.build_network_table(model.factors.names)
    if features == "genes":
        return associations.build_gene_table(model.modeled_genes)
    if values.cell_scores is None:
        raise InputError("X does not look like blood, so it has no cell scores. Test its networks or genes instead.")
    return associations.build_cell_type_table()


def analyze_inputs(
    model: FittedModel, X: Any, y: Any, groups: Any, covariates: Any, *, predictors: Any, cohorts: Any, time: Any
) -> tuple[Associations, FeatureValues]:
    """Convert the arguments of `compute_associations`, and run all tests."""
    # This module imports scikit-learn, which `hostfactor report` does not need.
    from hostfactor.estimators import _inputs

    if y is None and time is None:
        raise InputError("There is nothing to test against. Pass y, time, or both.")
    variables = _inputs.convert_variables(X, covariates, predictors)
    validate_adjustments(model, variables)
    further_columns = [
        column
        for table, name in ((covariates, "covariate"), (predictors, "predictor"))
        for column in _inputs.convert_training_variables(table, X, name)
        if column.name not in model.metadata_column_names
    ]
    dataset = _inputs.convert_model_dataset(model, X, y, groups, variables, cohorts=cohorts)
    if y is not None and not model.outcomes:
        dataset = replace(dataset, outcomes=parse_outcomes(model, y, X))
    _warn_if_structure_is_omitted(model, dataset)
    associations, values = analyze_dataset(
        model,
        replace(dataset, covariates=dataset.covariates + further_columns),
        score_dataset(model, dataset),
        time=None if time is None else convert_time(time, X),
        check_shift=dataset.cohorts is None,
    )
    if not associations.outcomes:
        raise InputError("y has no labels: every value is blank, NA or NaN.")
    if not any(result.contrasts for result in associations.outcomes):
        raise InputError(
            f"Nothing can be tested against {format_items(result.name for result in associations.outcomes)}: it does "
            "not vary among the samples that have it and all covariates, predictors and the time."
        )
    return associations, values


def score_dataset(model: FittedModel, dataset: Dataset) -> FloatArray:
    """Compute the factor scores of `dataset`, which need not have the clinical predictors."""
    scores = np.empty((dataset.n_samples, model.n_factors))
    for cohort in iterate_cohorts(model, dataset):
        covariates = cohort.dataset.get_covariate_values()
        prediction = predict_samples(
            cohort.model, cohort.dataset.views, covariates, check_shift=dataset.cohorts is None, signature_only=True
        )
        scores[cohort.rows] = prediction.result.scores
    return scores


def convert_time(time: Any, X: Any) -> MetadataColumn:
    """Parse the argument `time`, under its own name if it has one."""
    from hostfactor.estimators._inputs import convert_columns

    name, values = next(iter(convert_columns(time, X, "time").items()))
    return parse_time(name, values)


def parse_outcomes(model: FittedModel, y: Any, X: Any) -> list[MetadataColumn]:
    """Parse `y` as the model's outcomes or, if it has none, by the kind of each column."""
    from hostfactor.estimators import _inputs

    if model.outcomes:
        return _inputs.convert_outcomes(model, y, X)
    columns = _inputs.convert_training_variables(y, X, "y")
    for column in columns:
        if event_column := find_event_column(column, columns):
            survival = parse_survival_target([column.name, event_column.name], column.values, event_column.values)
            return [survival, *(other for other in columns if other not in (column, event_column))]
    return columns


def _warn_if_structure_is_omitted(model: FittedModel, dataset: Dataset) -> None:
    """Warn if the fit had groups or cohorts, and those of these other samples are not given."""
    structure = model.fit_record.sample_structure
    if structure is None or structure.has_samples(dataset.get_sample_ids()):
        return
    for name in ("groups", "cohorts"):
        if getattr(structure, name) is not None and getattr(dataset, name) is None:
            emit_warning(
                f"The fit had {name}, but these samples are tested as if they had none. If they do, pass {name}."
            )


def analyze_dataset(
    model: FittedModel,
    dataset: Dataset,
    scores: FloatArray,
    *,
    time: MetadataColumn | None = None,
    symbols: Mapping[str, str] | None = None,
    check_shift: bool = False,
) -> tuple[Associations, FeatureValues]:
    """Run all tests in `dataset`, and return them with the values that were tested. `symbols` maps the gene ids."""
    design = build_study_design(model, dataset, time)
    values = FeatureValues.from_dataset(model, dataset, scores, check_shift=check_shift)
    cell_scores = _score_cell_types(model, dataset, design, symbols)
    if cell_scores is not None:
        composition = [name for name in COMPOSITION_TYPES if name in cell_scores]
        values = values._replace(cell_scores=cell_scores, composition=composition)
    return estimate_associations(model, dataset.outcomes, design, values), values


def _score_cell_types(
    model: FittedModel, dataset: Dataset, design: StudyDesign, symbols: Mapping[str, str] | None
) -> pd.DataFrame | None:
    """Score each cohort in the first view that is of blood, with NaN where a cohort has none or a sample lacks it."""
    # The scores take several passes over all genes, and no cohort of bulk samples is this large.
    if dataset.n_samples > SUBSAMPLE_SIZE:
        return None
    settings = Settings(scale=model.fit_record.settings["scale"])
    views = [view for view, transform in zip(dataset.views, model.views, strict=True) if transform.is_abundance]
    cohorts = np.zeros(dataset.n_samples) if design.cohorts is None else design.cohorts
    tables = []
    for cohort in np.unique(cohorts):
        rows = np.flatnonzero(cohorts == cohort)
        for view in views:
            scale = str(get_view_settings(settings, view.name).scale)
            scores = compute_cell_scores(view.take_rows(rows), scale, symbols)
            if scores is not None:
                tables.append(scores.set_axis(rows))
                break
    if not tables:
        return None
    scores = pd.concat(tables).reindex(range(dataset.n_samples)).dropna(axis=1, how="all")
    return scores.set_axis(dataset.get_sample_ids())

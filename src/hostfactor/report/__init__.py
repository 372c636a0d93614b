"""HTML reports of a fit and of an external validation, whose charts and tables are also available from Python."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd

from hostfactor._diagnostics import Severity, get_messages
from hostfactor._errors import InputError, emit_warning
from hostfactor._formatting import format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor.interpretation import Networks
from hostfactor.interpretation._associations import analyze_dataset, convert_time
from hostfactor.pipeline import predict_samples
from hostfactor.plotting._arguments import name_model
from hostfactor.report import _association_sections, _method_sections, _network_sections, _prediction_sections, _summary
from hostfactor.report._comparison import comparison_report
from hostfactor.report._data import GeneValues, ReportData, SampleDetails
from hostfactor.report._page import Page, Section
from hostfactor.report._sample_section import build_samples_section
from hostfactor.report._search_index import encode_search_index
from hostfactor.report._signatures import build_signature_section
from hostfactor.report._validation import validation_report

__all__ = ["Report", "comparison_report", "make_report", "validation_report"]

# The sections of a fit's report, from top to bottom. A builder returns None if its section does not apply.
_SECTION_BUILDERS: list[Callable[[ReportData], Section | None]] = [
    _summary.build_summary_section,
    _prediction_sections.build_accuracy_section,
    lambda data: build_signature_section(data.metrics),
    _association_sections.build_associations_section,
    _prediction_sections.build_views_section,
    build_samples_section,
    _prediction_sections.build_predictor_section,
    _network_sections.build_networks_section,
    _network_sections.build_time_course_section,
    _network_sections.build_overview_section,
    _method_sections.build_ibp_section,
    _method_sections.build_convergence_section,
    _method_sections.build_notices_section,
    _method_sections.build_methods_section,
]


class Report(Page):
    """The report of a fit, which `make_report` creates.

    Attributes
    ----------
    title : str
        The title of the page.
    charts : dict
        The charts by title. `figure` renders one.
    tables : dict of DataFrame
        The tables by title.
    """

    def __init__(self, data: ReportData) -> None:
        sections = [build_section(data) for build_section in _SECTION_BUILDERS]
        super().__init__(data.model, data.title, [section for section in sections if section is not None])
        self.data = data

    def _encode_search_index(self) -> str:
        return encode_search_index(self.data)


def make_report(
    model: Any,
    X: Any,
    y: Any = None,
    groups: Any = None,
    covariates: Any = None,
    *,
    predictors: Any = None,
    time: Any = None,
    sheet: Any = None,
    networks: Networks | None = None,
    validation: Any = None,
    title: str = "",
) -> Report:
    """Create the report of a fitted estimator.

    Parameters
    ----------
    model : fitted estimator or path
        An estimator, a saved model or a results directory.
    X : array-like, DataFrame, AnnData or dict of views
        The expression values of the training samples, as in `fit`.
    y : array-like or DataFrame, optional
        Their outcomes. Without them, the report has no tests against the outcomes.
    groups : array-like, optional
        The subject of each sample.
    covariates, predictors : DataFrame, optional
        The values of the model's covariates and clinical predictors.
    time : array-like, optional
        The visit or time of each sample, as in `compute_associations`.
    sheet : DataFrame, optional
        Other sample metadata. A network whose scores one of its columns explains is flagged. It also supplies the
        covariates and predictors that are not passed.
    networks : Networks, optional
        The result of `find_networks`. By default, it is called with the bundled gene sets.
    validation : result of `cross_validate`, optional
        Without it, the report gives no accuracy. Its predictions are joined to `X` by sample id.
    title : str, optional
        The name of the study.

    Returns
    -------
    Report
        The page, whose `save` writes one HTML file.
    """
    # This module imports scikit-learn, which `hostfactor report` does not need.
    from hostfactor.estimators import _inputs

    named = name_model(model, networks)
    model = named.model
    networks = named.networks
    if y is not None and not model.outcomes:
        emit_warning("The model has no outcome, so y is ignored. To test against it, call compute_associations.")
    metadata_columns = {} if sheet is None else _inputs.convert_columns(sheet, X, "sheet")
    variables = {name: metadata_columns[name] for name in model.metadata_column_names if name in metadata_columns}
    variables |= _inputs.convert_variables(X, covariates, predictors)
    model_column_names = {*model.outcome_column_names, *model.metadata_column_names}
    annotations = [] if sheet is None else _inputs.convert_metadata(sheet, X, model_column_names)
    time_column = None if time is None else convert_time(time, X)
    if time_column is not None and time_column.name not in {*model_column_names, *metadata_columns}:
        annotations.append(time_column)
    dataset = replace(_inputs.convert_model_dataset(model, X, y, groups, variables), annotations=annotations)
    held_out = None if validation is None else _join_held_out_predictions(validation, model, dataset.get_sample_ids())

    # Predictions are omitted if they need clinical predictors that are not given, or if the data are shifted.
    lacks_predictors = any(predictor.name not in variables for predictor in model.predictors)
    prediction = predict_samples(model, dataset.views, variables, signature_only=lacks_predictors)
    is_reportable = not lacks_predictors and not prediction.is_shifted

    scores = prediction.result.scores
    associations, values = analyze_dataset(model, dataset, scores, time=time_column, symbols=networks.input_symbols)
    is_adjusted = variables.keys() >= set(model.metadata_column_names)

    diagnostics = model.fit_record.diagnostics
    messages = get_messages(diagnostics, Severity.INFO) + get_messages(diagnostics, Severity.WARNING)
    if validation:
        messages += validation.notices
    data = ReportData(
        model=model,
        networks=networks,
        samples=SampleDetails.from_dataset(dataset, model, prediction if is_reportable else None, title),
        scores=scores,
        fit_messages=list(dict.fromkeys(messages)),
        metrics=validation.metrics if validation else {},
        held_out_predictions=held_out,
        gene_values=GeneValues.from_features(model, dataset, values),
        associations=associations if is_adjusted else None,
    )
    return Report(data)


def _join_held_out_predictions(validation: Any, model: FittedModel, sample_ids: list[str]) -> pd.DataFrame | None:
    """Order the predictions of `validation` like `sample_ids`.

    The result is None if some samples have no prediction, as those with a `sample_weight` of 0.
    """
    # This module imports the fitting code, which `hostfactor report` does not need.
    from hostfactor._evaluation.cross_validation import Validation

    if not isinstance(validation, Validation):
        raise InputError(
            f"validation must be a result of cross_validate; got {type(validation).__name__}. For a result of "
            "validate, call validation_report."
        )
    predictions = validation.predictions.rename(index=str)
    estimate_names = [name for outcome in model.outcomes for name in outcome.estimate_names]
    if not estimate_names or not set(estimate_names) <= set(predictions):
        raise InputError(
            f"validation is of {format_items(validation.metrics)}, but the model predicts "
            f"{format_items(estimate_names) or 'nothing'}. Call cross_validate with the y of the fit."
        )
    validated_ids = predictions.index.tolist()
    if validated_ids == sample_ids:
        return predictions
    if not set(validated_ids).isdisjoint(sample_ids):
        is_complete = predictions.index.is_unique and set(sample_ids) <= set(validated_ids)
        return predictions.loc[sample_ids] if is_complete else None
    # The ids of an array's samples are their row numbers.
    row_numbers = list(map(str, range(len(sample_ids))))
    if len(validated_ids) == len(sample_ids) and row_numbers in (validated_ids, sample_ids):
        return predictions
    raise InputError(
        f"validation has the samples {format_items(validated_ids, 3)}, but X has {format_items(sample_ids, 3)}. Pass "
        "the X that was cross-validated."
    )

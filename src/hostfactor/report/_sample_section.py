"""The report's section on single samples: their labels, predictions, drivers and flags, and a heat map."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._evaluation import get_evaluator
from hostfactor._evaluation.metrics import Bootstrap, select_labeled_samples
from hostfactor._evaluation.survival_metrics import RISK_GROUPS, assign_risk_groups
from hostfactor._model import tables
from hostfactor._model.drivers import format_driver_column_name
from hostfactor._outcomes import ORDERED, SURVIVAL, Outcome
from hostfactor._plotting.chart import Chart
from hostfactor.plotting._heatmap_chart import HeatmapSamples, build_heatmap_chart
from hostfactor.plotting._names import NamedModel
from hostfactor.report._data import ReportData
from hostfactor.report._drivers import DRIVERS_CAPTION, adopt_panel_drivers, describe_drivers
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._page import Section, Table

WRONG_CALLS_FILTER = "Wrong calls"


def build_samples_section(data: ReportData) -> Section:
    """Present each sample's label, prediction and flags, and a heat map of the leading networks' genes."""
    model = data.model
    samples = data.samples
    fitted_predictions = pd.DataFrame(samples.fitted_predictions, index=samples.ids)
    drivers_caption = DRIVERS_CAPTION
    if data.held_out_predictions is None:
        predictions = fitted_predictions
        source = "The model was trained on these samples, so its accuracy on them is optimistic."
    else:
        predictions = data.held_out_predictions.set_axis(samples.ids)
        source = "Each was predicted by a model that was trained without it."
        if model.is_panel:
            predictions = adopt_panel_drivers(model, predictions, fitted_predictions)
            drivers_caption += " Each fold chose its own genes, so those named here are the final panel's."
        elif model.n_factors:
            drivers_caption += " A fold's network is matched to one of this page by its top genes."

    extra_columns: dict[str, object] = {}
    if not model.outcomes:
        for factor in data.leading_factors:
            extra_columns[f"score of network {factor + 1}"] = data.scores[:, factor].round(2)
    if samples.groups is not None:
        extra_columns["subject"] = samples.groups
    flag_masks = {
        f"extreme in network {flag.factor + 1}": np.isin(samples.ids, flag.sample_ids)
        for flag in data.flags
        if flag.sample_ids
    }
    table = build_sample_table(
        data,
        label_columns=data.observed_outcomes,
        predictions=predictions,
        cohorts=samples.cohorts,
        variables={column.name: column.values for column in samples.predictors},
        extra_columns=extra_columns,
        flag_masks=_flag_missing_views(data) | flag_masks,
        caption=f"{source} {drivers_caption}" if model.outcomes else "Scores are in standard deviations.",
    )
    heatmap = _build_heatmap(data)
    return Section("Samples", [table, heatmap] if heatmap else [table], id="samples")


def _flag_missing_views(data: ReportData) -> dict[str, BoolArray]:
    """Flag the samples that lack a whole view, if the gene values of all samples were kept."""
    if len(data.model.views) == 1 or data.gene_values is None or len(data.gene_values.rows) < len(data.samples.ids):
        return {}
    is_missing = np.isnan(data.gene_values.standardized)
    slices = zip(data.model.view_names, data.model.view_slices, strict=True)
    return {
        f"no {name} data": is_missing[:, columns].all(axis=1)
        for name, columns in slices
        if columns.stop > columns.start
    }


def _build_heatmap(data: ReportData) -> Chart | None:
    if data.gene_values is None:
        return None
    rows = data.gene_values.rows
    samples = HeatmapSamples(
        ids=[data.samples.ids[row] for row in rows],
        scores=data.scores[rows],
        standardized=data.gene_values.standardized,
        n_total=len(data.samples.ids),
    )
    outcome_name, groups = next(iter(data.sample_groups.items()))
    return build_heatmap_chart(data, data.leading_factors, samples, outcome_name, groups)


def build_sample_table(
    named: NamedModel,
    *,
    label_columns: Mapping[str, MetadataColumn],
    predictions: pd.DataFrame,
    cohorts: Sequence[str] | None,
    variables: Mapping[str, Sequence[Any]],
    extra_columns: Mapping[str, object],
    flag_masks: Mapping[str, BoolArray],
    caption: str,
) -> Table:
    """Build the table of samples. `predictions` is indexed by sample id, and any of its columns may be absent.

    `variables` has the values of the clinical predictors.
    """
    outcomes = named.model.outcomes
    columns: dict[str, Any] = {"sample": predictions.index.to_numpy()}
    if cohorts is not None:
        columns["cohort"] = cohorts
    linked_columns = ["flags"]
    for outcome in outcomes:
        if outcome.name in label_columns:
            labels = outcome.format_labels(label_columns[outcome.name])
            if outcome.kind in (CLASSES, ORDERED):
                # Classes are text, as in the predicted column and in the filters of the confusion matrix.
                labels = {outcome.name: [None if label is None else str(label) for label in labels[outcome.name]]}
            columns |= {f"true {name}": values for name, values in labels.items()}
        if set(outcome.estimate_names) <= set(predictions):
            columns |= get_presenter(outcome).select_prediction_columns(predictions)
            if outcome.kind == SURVIVAL and outcome.name in label_columns:
                column_name = "risk group" if len(outcomes) == 1 else f"risk group ({outcome.name})"
                columns[column_name] = _list_risk_groups(outcome, label_columns[outcome.name], predictions, cohorts)
        drivers = predictions.get(format_driver_column_name(outcome))
        if drivers is not None:
            column_name = "what drove it" if len(outcomes) == 1 else f"what drove {outcome.name}"
            columns[column_name] = describe_drivers(named, drivers.tolist(), variables)
            linked_columns.append(column_name)
    columns |= extra_columns

    if tables.OUTLIER_COLUMN in predictions:
        flag_masks = {"far from the training data": predictions[tables.OUTLIER_COLUMN].to_numpy(bool), **flag_masks}
    flag_texts = np.full(len(predictions), "", object)
    for description, mask in flag_masks.items():
        flag_texts[mask] += f"; {description}"
    columns["flags"] = [text.removeprefix("; ") for text in flag_texts]

    error_masks = [
        column.observed_mask & (np.array(list(map(str, column.values)), object) != columns[f"called {name}"])
        for name, column in label_columns.items()
        if f"called {name}" in columns
    ]
    row_filters = {WRONG_CALLS_FILTER: np.any(error_masks, axis=0)} if error_masks else {}
    return Table(
        "Samples",
        pd.DataFrame(columns),
        caption,
        id="sample-table",
        linked_columns=linked_columns,
        row_filters=row_filters,
    )


def _list_risk_groups(
    outcome: Outcome, column: MetadataColumn, predictions: pd.DataFrame, cohorts: Sequence[str] | None
) -> np.ndarray:
    """Name each labeled sample's tertile of risk, within the same blocks as in the metrics' Kaplan-Meier curves."""
    bootstrap = Bootstrap(groups=None, seed=0, cohorts=None if cohorts is None else encode_groups(cohorts))
    predictions = predictions if "fold" in predictions else predictions.assign(fold=1)
    samples = select_labeled_samples(get_evaluator(outcome), column, predictions, bootstrap)
    names = np.full(len(predictions), "", object)
    names[column.observed_mask] = np.array(RISK_GROUPS, object)[
        assign_risk_groups(samples.estimates[:, 0], samples.blocks)
    ]
    return names

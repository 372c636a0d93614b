"""Serialization of a report's data as files in a results directory.

The files let `hostfactor report` rebuild a report without the expression data. Their keys are a released format, and
are therefore spelled out here instead of being derived from field names.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._associations.analysis import FeatureValues, estimate_associations
from hostfactor._associations.design import StudyDesign
from hostfactor._associations.results import Associations
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.files import translate_read_errors
from hostfactor._io.results import escape_cell, unescape_cell
from hostfactor._model import tables
from hostfactor._model.drivers import format_driver_column_name
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import load_parts, save_parts
from hostfactor._outcomes import OrdinalOutcome
from hostfactor.interpretation._gene_sets import Annotation
from hostfactor.interpretation._networks import build_networks
from hostfactor.report._data import GeneValues, ReportData, SampleDetails

SAMPLE_DETAILS_FILE = "sample_details.json"
GENE_VALUES_FILE = "gene_values.npz"
ASSOCIATIONS_FILE = "associations.npz"
_FORMAT_NAME = "a result of hostfactor"


def save_sample_details(path: Path, samples: SampleDetails) -> None:
    """Write the details of the training samples as JSON."""
    content = {
        "ids": samples.ids,
        "outcomes": list(map(_encode_column, samples.outcomes)),
        "covariates": list(map(_encode_column, samples.covariates)),
        "predictors": list(map(_encode_column, samples.predictors)),
        "groups": samples.groups,
        "cohorts": samples.cohorts,
        "size": _encode_column(samples.library_size),
        "sheet": list(map(_encode_column, samples.annotations)),
        "study": samples.study_name,
        "fitted": samples.fitted_predictions,
    }
    path.write_text(_dump_json(content), encoding="utf-8")


def save_gene_values(path: Path, gene_values: GeneValues) -> None:
    """Write the gene values as an NPZ archive."""
    with path.open("wb") as stream:
        np.savez(stream, rows=gene_values.rows, standardised=gene_values.standardized)


def save_associations(path: Path, associations: Associations) -> None:
    save_parts(path, associations=associations)


def load_report_data(directory: Path, model: FittedModel, annotation: Annotation) -> ReportData:
    """Load the data of a report from a results directory. Deleted cross-validation files are skipped."""
    samples = _load_sample_details(directory / SAMPLE_DETAILS_FILE, model)
    summary_path = directory / "summary.json"
    with translate_read_errors(summary_path, _FORMAT_NAME):
        summary = _load_json(summary_path)
        fit_messages = summary["notices"]
        versions = summary["versions"]
        is_cross_validated = summary["cross_validated"]
    scores = _load_sample_table(directory / "scores.tsv", samples.ids, model.factors.names)

    metrics = {}
    held_out_predictions = None
    if is_cross_validated and (directory / "predictions.tsv").exists():
        held_out_predictions = _load_predictions(directory / "predictions.tsv", samples.ids, model)
    if is_cross_validated and (directory / "metrics.json").exists():
        metrics = _load_json(directory / "metrics.json")
    gene_values = _load_gene_values(directory / GENE_VALUES_FILE)
    if (directory / ASSOCIATIONS_FILE).exists():
        (associations,) = load_parts(directory / ASSOCIATIONS_FILE, "file of tests", associations=Associations)
    else:
        associations = _estimate_from_saved_values(model, samples, scores.to_numpy(), gene_values)
    return ReportData(
        model=model,
        networks=build_networks(model, annotation),
        samples=samples,
        scores=scores.to_numpy(),
        fit_messages=fit_messages,
        metrics=metrics,
        held_out_predictions=held_out_predictions,
        gene_values=gene_values,
        associations=associations,
        versions=versions,
    )


def _encode_column(column: MetadataColumn) -> dict[str, Any]:
    return {"name": column.name, "values": column.values, "kind": column.kind}


def _dump_json(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"))


def _load_json(path: Path) -> Any:
    with translate_read_errors(path, "JSON"):
        return json.loads(path.read_bytes())


def _load_sample_details(path: Path, model: FittedModel) -> SampleDetails:
    """Load the sample details, with the kinds of columns from the model. Older files lack the optional keys."""
    kinds = {outcome.name: outcome.kind for outcome in model.outcomes}
    kinds |= {encoder.name: CLASSES for encoder in [*model.covariates, *model.predictors] if encoder.levels}
    orders = {outcome.name: outcome.classes for outcome in model.outcomes if isinstance(outcome, OrdinalOutcome)}

    def decode_column(entry: dict[str, Any]) -> MetadataColumn:
        name = entry["name"]
        return MetadataColumn(name, entry["values"], kinds.get(name, CONTINUOUS), expected_levels=orders.get(name, []))

    with translate_read_errors(path, _FORMAT_NAME):
        content = _load_json(path)
        return SampleDetails(
            ids=content["ids"],
            outcomes=list(map(decode_column, content["outcomes"])),
            covariates=list(map(decode_column, content["covariates"])),
            predictors=list(map(decode_column, content.get("predictors", []))),
            annotations=[
                MetadataColumn(entry["name"], entry["values"], entry["kind"]) for entry in content.get("sheet", [])
            ],
            groups=content["groups"],
            cohorts=content.get("cohorts"),
            library_size=decode_column(content["size"]),
            study_name=content.get("study", ""),
            fitted_predictions=content.get("fitted", {}),
        )


def _load_gene_values(path: Path) -> GeneValues | None:
    if not path.exists():
        return None
    with translate_read_errors(path, _FORMAT_NAME), np.load(path, allow_pickle=False) as archive:
        return GeneValues(archive["rows"], archive["standardised"])


def _estimate_from_saved_values(
    model: FittedModel, samples: SampleDetails, scores: FloatArray, gene_values: GeneValues | None
) -> Associations | None:
    """Run the tests for a directory that lacks them, or return None if it also lacks some of their inputs."""
    adjustments = samples.covariates + samples.predictors
    if gene_values is None or model.cohorts or len(adjustments) < len(model.metadata_column_names):
        return None
    groups = None
    if samples.groups is not None:
        codes, _ = pd.factorize(np.array(samples.groups, object))
        groups = np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)
    values = FeatureValues(scores, gene_values.rows, gene_values.standardized * model.gene_sds.astype(np.float32))
    return estimate_associations(model, samples.outcomes, StudyDesign(adjustments=adjustments, groups=groups), values)


def _load_predictions(path: Path, sample_ids: list[str], model: FittedModel) -> pd.DataFrame:
    """Load the estimates, and whichever of the predicted labels, drivers, flags and folds the file has."""
    estimate_names = [name for outcome in model.outcomes for name in outcome.estimate_names]
    text_names = [name for outcome in model.outcomes for name in (outcome.name, format_driver_column_name(outcome))]
    predictions = _load_sample_table(path, sample_ids, estimate_names, [*text_names, tables.OUTLIER_COLUMN, "fold"])
    if "fold" in predictions:
        predictions["fold"] = encode_groups(predictions["fold"])
    if tables.OUTLIER_COLUMN in predictions:
        predictions[tables.OUTLIER_COLUMN] = predictions[tables.OUTLIER_COLUMN] == "True"
    return predictions


def _load_sample_table(
    path: Path, sample_ids: list[str], numeric_names: list[str], optional_text_names: Sequence[str] = ()
) -> pd.DataFrame:
    """Load a result table, and select its rows by sample id, because the user may have sorted it since the fit."""
    with translate_read_errors(path, "a table of results"):
        text_dtypes = dict.fromkeys(["sample", *optional_text_names, *map(escape_cell, optional_text_names)], str)
        table = pd.read_csv(path, sep="\t", dtype=text_dtypes, keep_default_na=False)
        table = table.set_index("sample")

        # A name that a spreadsheet would evaluate as a formula was written with a leading apostrophe.
        missing_names = [
            name
            for names, labels in ((sample_ids, table.index), (numeric_names, table.columns))
            for name in names
            if name not in labels and f"'{name}" not in labels
        ]
        if missing_names:
            raise InputError(
                f"{path} has changed since the fit: it lacks {format_items(missing_names)}. Run the fit again."
            )
        row_labels = [sample_id if sample_id in table.index else f"'{sample_id}" for sample_id in sample_ids]
        table = table.loc[row_labels].set_axis(sample_ids).rename(columns=unescape_cell)

        text_names = [name for name in optional_text_names if name in table and name not in numeric_names]
        text_columns = {name: table[name].map(unescape_cell) for name in text_names}
        return table[numeric_names].astype(float).assign(**text_columns)

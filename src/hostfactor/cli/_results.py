"""The result files of `fit`, `cv`, `report` and `validate`, and the summaries that they print."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.values import get_stored_values
from hostfactor._evaluation import Metrics, verdict
from hostfactor._formatting import format_count
from hostfactor._io.results import stage_output_directory, write_table
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.formulas import MAX_FORMULA_TERMS, add_formula_columns
from hostfactor._model.prediction import Prediction
from hostfactor._model.serialization import MODEL_FILE_NAME, save_model
from hostfactor._outcomes import Outcome
from hostfactor.interpretation import Networks
from hostfactor.interpretation._annotation_file import ANNOTATION_FILE, save_annotation
from hostfactor.interpretation._associations import analyze_dataset
from hostfactor.interpretation._gene_sets import Annotation
from hostfactor.pipeline import predict_dataset
from hostfactor.report import Report, validation_report
from hostfactor.report._association_sections import describe_test_result
from hostfactor.report._data import GeneValues, ReportData, SampleDetails, get_installed_versions
from hostfactor.report._outcomes import get_presenter
from hostfactor.report._serialization import (
    ASSOCIATIONS_FILE,
    GENE_VALUES_FILE,
    SAMPLE_DETAILS_FILE,
    save_associations,
    save_gene_values,
    save_sample_details,
)
from hostfactor.report._signatures import describe_comparisons
from hostfactor.report._summary import (
    describe_feature_count,
    describe_replication,
    describe_role,
    describe_size_and_replicability,
    describe_views,
    format_slope,
)
from hostfactor.report._validation import build_preservation_table, count_cases, describe_cases, describe_preservation

if TYPE_CHECKING:  # `report` must not import numba, which cross-validation does.
    from hostfactor._evaluation.cross_validation import Validation
    from hostfactor._evaluation.external import ExternalValidation

SUMMARY_FILE = "summary.json"
PRESERVATION_FILE = "preservation.tsv"
LIBRARY_SIZE_FILE = "library_size.tsv"
TREE_FILE = "tree.nwk"
CELL_TYPES_FILE = "cell_types.tsv"
REPORT_FILES = (
    "report.html",
    "enrichment.tsv",
    "networks.tsv",
    "networks.gmt",
    "edges.tsv",
    "associations.tsv",
    "gene_associations.tsv",
    "cell_associations.tsv",
    ANNOTATION_FILE,
)
# All files that `fit` may write.
FIT_FILES = (
    MODEL_FILE_NAME,
    "scores.tsv",
    "loadings.tsv",
    SUMMARY_FILE,
    "signature.tsv",
    "panel.tsv",
    *tables.UNCERTAINTY_FILES,
    *tables.IBP_FILES,
    LIBRARY_SIZE_FILE,
    "views.tsv",
    "predictor_weights.tsv",
    TREE_FILE,
    SAMPLE_DETAILS_FILE,
    GENE_VALUES_FILE,
    ASSOCIATIONS_FILE,
    CELL_TYPES_FILE,
    *REPORT_FILES,
)
# The files that `cv` adds.
VALIDATION_FILES = ("predictions.tsv", "metrics.json", "comparisons.tsv")
# The files of `validate` with one cohort.
EXTERNAL_VALIDATION_FILES = (*VALIDATION_FILES, PRESERVATION_FILE, "report.html", MODEL_FILE_NAME)


def write_fit_results(
    directory: Path,
    dataset: Dataset,
    model: FittedModel,
    validation: Validation | None,
    *,
    messages: Sequence[str],
    study_name: str,
    time: MetadataColumn | None = None,
    symbols: Mapping[str, str] | None = None,
) -> None:
    """Write the model, its tables and its association tests, and remove any previous report.

    A previous cross-validation is kept only if it had the same data and settings.
    """
    summary = _build_summary(model, messages)
    previous_summary = _read_previous_summary(directory)
    has_previous_validation = previous_summary.get("cross_validated", False)
    # The fingerprint takes a pass over the data, and serves only to match a cross-validation with a later fit.
    if validation is not None or has_previous_validation:
        summary["fingerprint"] = _compute_fingerprint(dataset, model, symbols)
        has_previous_validation &= previous_summary.get("fingerprint") == summary["fingerprint"]
    # The report reads metrics.json only if this is true, so it never reads an unrelated file of that name.
    summary["cross_validated"] = validation is not None or has_previous_validation

    prediction = predict_dataset(model, dataset)
    associations, values = analyze_dataset(model, dataset, prediction.result.scores, time=time, symbols=symbols)
    gene_values = GeneValues.from_features(model, dataset, values)
    cell_scores = values.cell_scores
    del values  # With 10,000 samples of 5,000 genes, these take 200 MB.
    sample_details = SampleDetails.from_dataset(dataset, model, prediction, study_name)
    kept_files = VALIDATION_FILES if has_previous_validation and validation is None else ()
    with stage_output_directory(directory, keep=kept_files) as staging:
        save_model(model, staging / MODEL_FILE_NAME)
        _write_json(staging / SUMMARY_FILE, summary)
        save_sample_details(staging / SAMPLE_DETAILS_FILE, sample_details)
        save_gene_values(staging / GENE_VALUES_FILE, gene_values)
        save_associations(staging / ASSOCIATIONS_FILE, associations)
        if cell_scores is not None:
            write_table(staging / CELL_TYPES_FILE, cell_scores.rename_axis("sample").reset_index())
        for file_name, table in _build_model_tables(model, prediction).items():
            write_table(staging / file_name, table.reset_index())
        if model.ibp is not None and model.ibp.tree is not None and model.n_factors:
            (staging / TREE_FILE).write_text(model.ibp.tree.to_newick(model.factors.names) + "\n", encoding="utf-8")
        if validation is not None:
            _write_validation_files(staging, validation)


def _write_validation_files(directory: Path, validation: Validation | ExternalValidation) -> None:
    write_table(directory / "predictions.tsv", validation.predictions.reset_index())
    _write_json(directory / "metrics.json", validation.metrics)
    if len(validation.comparisons):
        write_table(directory / "comparisons.tsv", validation.comparisons)


def _build_model_tables(model: FittedModel, prediction: Prediction) -> dict[str, pd.DataFrame]:
    """Return the tables that apply to `model`, by file name. `prediction` is that of the training samples."""
    frames = {
        "scores.tsv": tables.build_score_table(model, prediction),
        "loadings.tsv": tables.add_view_column(tables.build_loading_table(model), model),
    }
    if len(model.views) > 1:
        frames["views.tsv"] = tables.build_view_variance_table(model)
    frames |= tables.build_uncertainty_tables(model, prediction)
    frames |= tables.build_ibp_tables(model)
    if model.outcomes:
        frames["signature.tsv"] = add_formula_columns(tables.build_signature_table(model), model)
        # A formula with too many reference genes to list refers to this file.
        if any(len(view.log_transform.reference_indices) > MAX_FORMULA_TERMS for view in model.views):
            reference_weights = pd.Series(model.reference_weights, name="reference").rename_axis("gene")
            frames[LIBRARY_SIZE_FILE] = tables.add_view_column(reference_weights.to_frame(), model)
    if model.clinical is not None:
        frames["predictor_weights.tsv"] = tables.build_predictor_weight_table(model)
    if model.is_panel:
        frames["panel.tsv"] = add_formula_columns(tables.build_panel_table(model), model)
    return frames


def _build_summary(model: FittedModel, messages: Sequence[str]) -> dict[str, Any]:
    """Return the content of summary.json that describes the model."""
    record = model.fit_record
    factors = model.factors
    factor_columns = {
        "variance_explained": factors.variance_explained,
        "n_genes": factors.support.sum(axis=1),
        "evidence": factors.evidence,
        "replicability": [None if np.isnan(value) else value for value in factors.replicability.tolist()],
        "broad": factors.is_broad,
    }
    views = {
        view.name: {"scale": view.scale, "n_genes": len(view.selected_indices), "n_input_genes": len(view.genes)}
        for view in model.views
    }
    return {
        "n_samples": record.n_samples,
        "n_genes": len(model.modeled_genes),
        "n_input_genes": len(model.genes),
        "n_factors": model.n_factors,
        "scale": model.views[0].scale,
        "views": views,
        "outcomes": {outcome.name: get_presenter(outcome).summary for outcome in model.outcomes},
        "covariates": {covariate.name: covariate.levels or "continuous" for covariate in model.covariates},
        "predictors": {predictor.name: predictor.levels or "continuous" for predictor in model.predictors},
        "cohorts": {cohort.name: cohort.n_samples for cohort in model.cohorts},
        "settings": record.settings,
        "seed": record.settings["random_state"],
        "versions": get_installed_versions(),
        "notices": list(messages),
        "converged": record.converged,
        "objective": record.objective.tolist(),
        "factors": pd.DataFrame(factor_columns, index=factors.names, dtype=object).to_dict("index"),
        "shares": tables.build_variance_fraction_table(model).to_dict("index"),
        "view_shares": tables.build_view_fraction_table(model).to_dict("index"),
    }


def _compute_fingerprint(dataset: Dataset, model: FittedModel, symbols: Mapping[str, str] | None) -> str:
    """Compute a CRC-32 checksum of the data, the gene symbols and the settings of a fit."""
    roles_and_settings = (
        dataset.outcomes,
        dataset.covariates,
        dataset.predictors,
        dataset.groups,
        dataset.cohorts,
        dataset.annotations,
        dataset.groups_are_complete,
        model.fit_record.settings,
        symbols,
    )
    checksum = zlib.crc32(repr(roles_and_settings).encode())
    for view in dataset.views:
        checksum = zlib.crc32(repr((view.get_sample_ids(), view.genes)).encode(), checksum)
        for batch in view.iter_batches():
            checksum = zlib.crc32(get_stored_values(batch).data, checksum)
    return f"{checksum:08x}"


def _read_previous_summary(directory: Path) -> dict[str, Any]:
    try:
        return json.loads((directory / SUMMARY_FILE).read_bytes())
    except FileNotFoundError:
        return {}


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def write_report(directory: Path, data: ReportData, annotation: Annotation) -> None:
    """Write the REPORT_FILES. They are committed separately from the model, so a failure here does not lose the fit."""
    networks = data.networks
    with stage_output_directory(directory, keep=FIT_FILES + VALIDATION_FILES) as staging:
        save_annotation(staging / ANNOTATION_FILE, annotation)
        write_table(staging / "enrichment.tsv", networks.terms)
        write_table(staging / "networks.tsv", data.build_network_table().reset_index())
        for file_name, table in _build_association_tables(data).items():
            write_table(staging / file_name, table)
        networks.write_edges(staging / "edges.tsv")
        networks.write_gmt(staging / "networks.gmt")
        Report(data).save(staging / "report.html")


def _build_association_tables(data: ReportData) -> dict[str, pd.DataFrame]:
    """Return the tables of the tests that were run, by file name."""
    associations = data.associations
    if associations is None or not associations.outcomes:
        return {}
    model = data.model
    frames = {"gene_associations.tsv": associations.build_gene_table(model.modeled_genes, symbol=data.networks.symbols)}
    if model.n_factors:
        names = data.networks.summary["name"].tolist()
        frames["associations.tsv"] = associations.build_network_table(model.factors.names, name=names)
    if associations.cell_types:
        frames["cell_associations.tsv"] = associations.build_cell_type_table()
    return frames


def write_validation_results(directory: Path, validation: ExternalValidation, networks: Networks) -> None:
    """Write the results of `validate`, including the model that was applied to each cohort."""
    with stage_output_directory(directory) as staging:
        _write_validation_files(staging, validation)
        write_table(staging / PRESERVATION_FILE, build_preservation_table(validation, networks).reset_index())
        validation_report(validation, networks).save(staging / "report.html")
        for name, file_name in _make_model_file_names(list(validation.cohort_models)).items():
            save_model(validation.cohort_models[name], staging / file_name)


def _make_model_file_names(cohort_names: Sequence[str]) -> dict[str, str]:
    """Return a safe file name per cohort, unique even on a case-insensitive file system."""
    if len(cohort_names) == 1:
        return {cohort_names[0]: MODEL_FILE_NAME}
    stems = [re.sub(r"[^\w.-]+", "_", name)[:100] for name in cohort_names]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, start=1)]
    return {name: f"model-{stem}.npz" for name, stem in zip(cohort_names, stems, strict=True)}


def print_fit_summary(directory: Path, data: ReportData) -> None:
    """Print the size of the model, its cross-validated accuracy and its main networks."""
    model = data.model
    n_samples = model.fit_record.n_samples
    if model.is_panel:
        print(f"A panel of {model.n_required_genes} genes, from {n_samples:,} samples.")
    else:
        print(f"{model.n_factors} factors in {n_samples:,} samples and {describe_feature_count(model)}.")
        for view_name, description in describe_views(data).items():
            print(f"  {view_name}: {description}")
        if model.n_factors:
            print(describe_replication(data))

    for name, metrics in data.metrics.items():
        _print_cross_validation(data.outcomes[name], metrics)
    if data.largest_factors and not model.outcomes:
        print("The main networks, with the variance they explain:")
        for factor in data.largest_factors:
            print(f"  {model.factors.variance_explained[factor]:4.0%}  {_describe_network(data, factor)}")
    for name in dict.fromkeys([*data.outcomes, *data.associations_by_outcome]):
        if name in data.associations_by_outcome:
            print(describe_test_result(data, data.associations_by_outcome[name]))
        n_associated = len(data.select_associated_factors(name))
        for index, factor in enumerate(data.select_summary_factors(name)):
            if index == n_associated:
                print(f"{'Other networks' if index else 'Networks'} that carry much of the prediction of {name}:")
            print(f"  {_describe_network(data, factor)}")
            print(f"    It {describe_role(data, factor, name)}")
    _print_location(directory)


def _print_cross_validation(outcome: Outcome, metrics: Metrics) -> None:
    """Print one outcome's metrics, its caveats, and the metrics of each subgroup and comparison model."""
    print(f"{outcome.name}, over {metrics['n_folds']} folds: {_format_metrics(outcome, metrics)}")
    for caveat in verdict.format_caveats(outcome, metrics):
        print(f"  {caveat}")
    if not verdict.grade_prediction(outcome, metrics):
        print(f"  So {outcome.name} {verdict.format_claim(outcome, metrics)}.")
    _print_threshold_performance(outcome, metrics)
    for cohort, cohort_metrics in metrics.get("cohorts", {}).items():
        _print_subgroup(f"cohort {cohort}", outcome, cohort_metrics)
    for inputs, ablation_metrics in metrics.get("alone", {}).items():
        print(f"  {inputs} alone: {_format_metrics(outcome, ablation_metrics)}")
    for view, view_metrics in metrics.get("views", {}).items():
        print(f"  view {view}: {verdict.format_view_contribution(outcome, view_metrics)}")
    for baseline, baseline_metrics in metrics.get("baselines", {}).items():
        print(f"  {baseline.replace('_', ' ')}: {_format_metrics(outcome, baseline_metrics)}")
    for line in describe_comparisons(metrics):
        print(f"  {line}")
    for panel_size, panel_metrics in metrics.get("by_panel_size", {}).items():
        print(f"  {panel_size} genes: {_format_metrics(outcome, panel_metrics)}")
    for column_name, metrics_by_level in metrics.get("by", {}).items():
        for level, level_metrics in metrics_by_level.items():
            _print_subgroup(f"{column_name} {level}", outcome, level_metrics)


def print_validation_summary(directory: Path, validation: ExternalValidation) -> None:
    """Print each cohort's alignment, metrics and network preservation."""
    file_names = _make_model_file_names(list(validation.cohort_models))
    case_counts = count_cases(validation)
    for name, model in validation.cohort_models.items():
        if model is not validation.model and model.alignment is not None:
            status = f"aligned, {model.alignment.assumption}"
        else:
            status = "not aligned"
        print(f"{name}: {status}. The model is {file_names[name]}.")
        for outcome, _ in validation.evaluated_outcomes:
            metrics = validation.metrics[outcome.name]["cohorts"].get(name)
            if metrics:
                _print_subgroup(outcome.name, outcome, metrics)
                _print_threshold_performance(outcome, metrics)
                if outcome.name in case_counts:
                    print(f"  {describe_cases(case_counts[outcome.name], name)}")
                for sentence in verdict.format_gain_over_predictors(outcome, metrics):
                    print(f"  {sentence}")
        if model.n_factors:
            print(f"  {describe_preservation(validation.networks.loc[name])}")
    for metrics in validation.metrics.values():
        for line in describe_comparisons(metrics):
            print(line)
    _print_location(directory)


def _print_subgroup(label: str, outcome: Outcome, metrics: Metrics) -> None:
    print(f"  {label}, {format_count(metrics['n_samples'], 'sample')}: {_format_metrics(outcome, metrics)}")


def _print_threshold_performance(outcome: Outcome, metrics: Metrics) -> None:
    description = get_presenter(outcome).describe_threshold_performance(metrics)
    if description:
        print(f"  {description}")


def _print_location(directory: Path) -> None:
    print(f"Results are in {directory}. Open {directory / 'report.html'}")


def _describe_network(data: ReportData, factor: int) -> str:
    """Describe a network in one line: its name, size, replicability and any confounder."""
    row = data.networks.summary.iloc[factor]
    details = describe_size_and_replicability(data, factor)
    suffix = ""
    if isinstance(row["term"], str):
        opposite_term = row["down_term" if row["direction"] == "up" else "up_term"]
        if isinstance(opposite_term, str):
            suffix = f", against {opposite_term}"
    if factor in data.factor_warnings:
        suffix += f"; it may reflect {data.describe_flags(factor)}"
    return f"network {factor + 1}: {row['name']} ({details}){suffix}"


def _format_metrics(outcome: Outcome, metrics: Metrics) -> str:
    """Format each available metric with its confidence interval."""
    parts = []
    for key, label in verdict.get_available_metric_labels(outcome, [metrics]).items():
        lower, upper = metrics[f"{key}_interval"]
        format_value = format_slope if key == "calibration_slope" else "{:.3g}".format
        parts.append(f"{label} {format_value(metrics[key])} ({format_value(lower)} to {format_value(upper)})")
    return ", ".join(parts)

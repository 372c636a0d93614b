"""The commands `fit` and `cv`."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from hostfactor import pipeline
from hostfactor._associations.design import parse_time
from hostfactor._data.dataset import Dataset
from hostfactor._data.gene_ids import load_gene_id_tables
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._diagnostics import Severity, get_messages
from hostfactor._errors import InputError
from hostfactor._evaluation.cross_validation import Validation, cross_validate_dataset
from hostfactor._evaluation.folds import prestart_fold_workers
from hostfactor._io.merging import concatenate_cohorts
from hostfactor._io.metadata import get_source, parse_column
from hostfactor._io.results import lock_output_directory
from hostfactor._io.signatures import read_signatures
from hostfactor._model.fitted_model import FittedModel
from hostfactor._settings import Settings, uses_gibbs
from hostfactor.cli import _results
from hostfactor.cli._console import add_error_context, log_messages, show_progress
from hostfactor.cli._inputs import build_cohort_column, read_cohorts
from hostfactor.cli._labels import relabel_classes
from hostfactor.cli._model_options import ModelOptions
from hostfactor.cli._options import (
    AnnotationOptions,
    CohortOptions,
    ColumnOptions,
    CrossValidationOptions,
    FileOptions,
)
from hostfactor.cli._report import build_report, read_annotation_options
from hostfactor.cli._roles import assign_roles, list_model_columns, list_outcome_columns
from hostfactor.interpretation._gene_sets import Annotation, add_file_symbols

# This subdirectory of the output directory exists until the results are written. Rerunning the command resumes from it.
CHECKPOINT_DIRECTORY = ".hostfactor-checkpoints"


def run_fit(
    expression_paths: Sequence[Path],
    output_directory: Path,
    *,
    file_options: FileOptions,
    column_options: ColumnOptions,
    cohort_options: CohortOptions,
    model_options: ModelOptions,
    annotation_options: AnnotationOptions,
    cv_options: CrossValidationOptions | None = None,
) -> None:
    """Read the data, cross-validate if `cv_options` is given, fit all samples, and write the results."""
    settings = model_options.to_settings()
    if uses_gibbs(settings):
        n_jobs = None if cv_options is None else cv_options.jobs
        settings = replace(settings, checkpoint=output_directory / CHECKPOINT_DIRECTORY, n_jobs=n_jobs)
    file_names: tuple[str, ...] = _results.FIT_FILES
    if cv_options is not None:
        _validate_cv_options(cv_options, column_options)
        prestart_fold_workers(settings, n_jobs=cv_options.jobs, n_folds=cv_options.folds)
        file_names += _results.VALIDATION_FILES

    with lock_output_directory(output_directory, file_names):
        column_names = _list_training_columns(column_options, cohort_options, cv_options)
        cohorts = read_cohorts(
            expression_paths, file_options, column_names, outcome_names=list_outcome_columns(column_options)
        )
        dataset, messages = _build_training_dataset(cohorts, column_options, cohort_options)
        study_name = ", ".join(cohorts)
        del cohorts
        # A table with genes in rows is transposed once here, and not in each of the later passes.
        dataset = dataset.to_contiguous()
        time_name = column_options.time
        time = parse_time(time_name, parse_column(dataset, time_name)) if time_name else None
        view_names = [view.name for view in dataset.views]
        settings = replace(settings, **model_options.parse_per_view_settings(view_names))
        genes = [gene for view in dataset.views for gene in view.genes or []]
        annotation = read_annotation_options(annotation_options, genes)
        annotation = add_file_symbols(annotation, get_source(dataset).gene_annotations)
        settings = replace(settings, gene_symbols=annotation.symbols or None)
        log_messages(messages)

        model, validation = _fit_and_validate(dataset, settings, cv_options, annotation, logged_messages=messages)
        dataset = dataset.select_views(model.view_names)
        messages += get_messages(model.fit_record.diagnostics, Severity.INFO)
        messages += get_messages(model.fit_record.diagnostics, Severity.WARNING)
        if validation is not None:
            messages += validation.notices
        _results.write_fit_results(
            output_directory,
            dataset,
            model,
            validation,
            messages=list(dict.fromkeys(messages)),
            study_name=study_name,
            time=time,
            symbols=annotation.symbols,
        )
        if settings.checkpoint:
            shutil.rmtree(settings.checkpoint, ignore_errors=True)
        build_report(output_directory, model, annotation)


def _validate_cv_options(options: CrossValidationOptions, column_options: ColumnOptions) -> None:
    if not list_outcome_columns(column_options):
        raise InputError("Cross-validation needs an outcome. Name it with --outcome, --survival or --ordinal.")
    if options.leave_out and options.folds is not None:
        raise InputError(
            "--folds and --leave-out are mutually exclusive; "
            f"got --folds {options.folds} and --leave-out {options.leave_out}."
        )


def _list_training_columns(
    column_options: ColumnOptions, cohort_options: CohortOptions, cv_options: CrossValidationOptions | None
) -> list[str]:
    """Return the names of all metadata columns that the options of `fit` or `cv` use."""
    cv_options = cv_options or CrossValidationOptions()
    names = [
        *list_model_columns(column_options),
        *(cv_options.by or []),
        column_options.group,
        column_options.time,
        cohort_options.cohort,
        cv_options.leave_out,
    ]
    return [name for name in names if name]


def _build_training_dataset(
    cohorts: Mapping[str, Dataset], column_options: ColumnOptions, cohort_options: CohortOptions
) -> tuple[Dataset, list[str]]:
    """Concatenate `cohorts` and assign the roles. Return the dataset, and the messages about how it was read."""
    outcome_names = list_outcome_columns(column_options)
    cohorts = relabel_classes(cohorts, cohort_options.label or [], outcome_names, column_options.positive or [])
    for cohort in cohorts.values():
        for name in outcome_names:
            # This raises if the column is missing. After concatenation, those samples would be merely unlabeled.
            parse_column(cohort, name)

    dataset = concatenate_cohorts(cohorts) if len(cohorts) > 1 else next(iter(cohorts.values()))
    cohort_column = None
    if len(cohorts) > 1 or cohort_options.cohort:
        cohort_column = build_cohort_column(cohorts, cohort_options.cohort)
    dataset, diagnostics = assign_roles(dataset, column_options, cohort_column)
    return dataset, get_messages([*get_source(dataset).diagnostics, *diagnostics])


def _fit_and_validate(
    dataset: Dataset,
    settings: Settings,
    options: CrossValidationOptions | None,
    annotation: Annotation,
    *,
    logged_messages: Sequence[str],
) -> tuple[FittedModel, Validation | None]:
    """Fit all samples and, if `options` is given, run the cross-validation folds concurrently."""
    source = get_source(dataset)
    cross_validate = None if options is None else _bind_cv_options(dataset, options)

    @cache  # The cross-validation calls this while its folds run, and a later call returns the same model.
    def fit_all_samples() -> FittedModel:
        model = pipeline.fit_model(dataset, settings, progress)
        _log_new_messages(get_messages(model.fit_record.diagnostics, Severity.INFO), logged_messages)
        log_messages(get_messages(model.fit_record.diagnostics, Severity.WARNING), "Warning")
        # The report needs these cached tables, which can load while the folds are still running.
        load_gene_id_tables()
        _ = annotation.gene_set_table
        return model

    with add_error_context(source.expression_path, source.metadata_path), show_progress() as progress:
        if cross_validate is None:
            return fit_all_samples(), None
        validation = cross_validate(settings, progress=progress, concurrent_task=fit_all_samples)
        model = fit_all_samples()
    _log_new_messages(validation.notices, get_messages(model.fit_record.diagnostics, Severity.INFO))
    return model, validation


def _bind_cv_options(dataset: Dataset, options: CrossValidationOptions) -> Callable[..., Validation]:
    """Parse the columns and signatures that `options` name, and bind them to `cross_validate_dataset`."""
    leave_out = None
    if options.leave_out:
        leave_out = MetadataColumn(options.leave_out, parse_column(dataset, options.leave_out), CLASSES)
    return partial(
        cross_validate_dataset,
        dataset,
        n_folds=options.folds,
        leave_out=leave_out,
        baselines=options.baselines,
        signatures=read_signatures(options.signature),
        by=[MetadataColumn.from_values_lenient(name, parse_column(dataset, name)) for name in options.by or []],
        jobs=options.jobs,
    )


def _log_new_messages(messages: Iterable[str], logged_messages: Sequence[str]) -> None:
    log_messages(message for message in messages if message not in logged_messages)

"""The command `predict`. It imports neither numba nor scikit-learn."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hostfactor import pipeline
from hostfactor._data.dataset import Dataset
from hostfactor._diagnostics import get_messages
from hostfactor._errors import InputError
from hostfactor._formatting import format_count
from hostfactor._io.metadata import get_source, has_column, parse_column
from hostfactor._io.results import check_output_file, stage_output_file, write_table
from hostfactor._model import tables
from hostfactor._model.alignment import align_model, select_training_cohort
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.intervals import impute_view
from hostfactor._model.matching import order_views_like_model
from hostfactor._model.serialization import MODEL_FILE_NAME, load_model, save_model
from hostfactor.cli._console import add_error_context, log_messages
from hostfactor.cli._inputs import read_cohorts
from hostfactor.cli._model_roles import build_target_prior
from hostfactor.cli._options import (
    AlignmentOptions,
    FileOptions,
    OutputOptions,
)

BINARY_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".h5ad", ".rds")


def run_predict(
    model_path: Path,
    expression_paths: Sequence[Path],
    output_path: Path,
    *,
    file_options: FileOptions,
    alignment_options: AlignmentOptions,
    output_options: OutputOptions,
    training_cohort: str | None = None,
) -> None:
    """Apply a saved model to new samples, after aligning it if that is requested, and write the tables."""
    imputation_paths = output_options.parse_imputation_paths()
    _validate_table_names(
        [output_path, output_options.explain, output_options.explain_views, *imputation_paths.values()]
    )
    alignment_options.validate_scale()
    if output_options.save_model and not alignment_options.is_requested:
        raise InputError("--save-model saves an aligned model, so it needs --align, --prevalence or --reference.")
    model = load_model(model_path)
    if training_cohort is not None:
        if alignment_options.is_requested:
            raise InputError("--training-cohort cannot be combined with --align, --prevalence or --reference.")
        model = select_training_cohort(model, training_cohort)
    if (output_options.explain or output_options.explain_views) and not model.outcomes:
        raise InputError(f"{model_path} has no outcome, so there is no prediction to explain.")
    input_paths = [model_path, model_path / MODEL_FILE_NAME, *expression_paths, *file_options.list_paths()]
    _validate_output_paths([output_path, *output_options.list_paths()], input_paths)

    dataset = _read_prediction_dataset(expression_paths, model, file_options, alignment_options)
    variables = {
        name: parse_column(dataset, name)
        for name in model.metadata_column_names
        if file_options.samples or has_column(dataset, name)
    }
    with add_error_context(get_source(dataset).expression_path):
        views = order_views_like_model(model, dataset.views)
        scale = alignment_options.parse_scale(model.view_names)
        if alignment_options.is_requested:
            from hostfactor.cli._symbols import collect_gene_symbols  # It imports the slow interpretation package.

            prior = build_target_prior(dataset, model, alignment_options)
            symbols = collect_gene_symbols(model_path, model, [dataset], file_options)
            model = align_model(model, views, variables, prior, scale=scale, symbols=symbols)
            if model.alignment is not None:
                log_messages(get_messages(model.alignment.diagnostics))
            prediction = pipeline.predict_samples(model, views, variables, check_shift=False)
        else:
            prediction = pipeline.predict_samples(model, views, variables, scale=scale)
        if model.outcomes:
            prediction.raise_if_shifted()
        imputations = {
            path: impute_view(model, views, variables, prediction, view_name)
            for view_name, path in imputation_paths.items()
        }
    log_messages(get_messages(prediction.diagnostics))

    build_table = tables.build_prediction_table if model.outcomes else tables.build_score_table
    frames = {output_path: build_table(model, prediction)}
    if output_options.explain:
        frames[output_options.explain] = tables.build_contribution_table(model, prediction)
    if output_options.explain_views:
        frames[output_options.explain_views] = tables.build_contribution_table(model, prediction, by_view=True)
    frames |= {path: imputation.as_table() for path, imputation in imputations.items()}
    for path, frame in frames.items():
        with stage_output_file(path) as temporary_path:
            write_table(temporary_path, frame.reset_index())
    if output_options.save_model:
        with stage_output_file(output_options.save_model) as temporary_path:
            save_model(model, temporary_path)
    print(f"Scored {format_count(len(prediction.sample_ids), 'sample')} into {output_path}")


def _validate_table_names(paths: Iterable[Path | None]) -> None:
    """Raise an `InputError` if the name of an output table denotes a binary format, which would not open."""
    for path in paths:
        if path is not None and path.suffix.lower() in BINARY_TABLE_SUFFIXES:
            raise InputError(f"{path}: tables are written as text. Use a name that ends in .tsv, .csv or .tsv.gz.")


def _validate_output_paths(output_paths: Sequence[Path], input_paths: Sequence[Path]) -> None:
    """Raise an `InputError` if an output would overwrite an input, another output or an unrelated file."""
    used_paths = {path.resolve() for path in input_paths}
    for path in output_paths:
        if path.resolve() in used_paths:
            raise InputError(f"{path} is already an input or an output of this command. Choose another file.")
        used_paths.add(path.resolve())
        check_output_file(path)


def _read_prediction_dataset(
    expression_paths: Sequence[Path], model: FittedModel, file_options: FileOptions, alignment_options: AlignmentOptions
) -> Dataset:
    """Read the samples to predict, which must form one cohort, and log the reader's diagnostics."""
    cohorts = read_cohorts(
        expression_paths,
        file_options,
        model.metadata_column_names + alignment_options.column_names,
        model,
        outcome_names=[*model.outcome_column_names, *alignment_options.column_names],
        may_align=alignment_options.is_requested,
    )
    datasets = list(cohorts.values())
    if len(datasets) > 1:
        first_path, second_path = (get_source(dataset).expression_path for dataset in datasets[:2])
        raise InputError(f"{first_path} and {second_path} are tables of several samples. Predict each separately.")
    log_messages(get_messages(get_source(datasets[0]).diagnostics))
    return datasets[0]

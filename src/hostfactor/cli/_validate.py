"""The command `validate`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hostfactor._data.dataset import Dataset
from hostfactor._diagnostics import Diagnostic, get_messages, make_info
from hostfactor._errors import InputError
from hostfactor._evaluation.external import check_validation_options, validate_cohorts
from hostfactor._formatting import format_items
from hostfactor._io.metadata import get_source
from hostfactor._io.results import lock_output_directory
from hostfactor._io.signatures import read_signatures
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import load_model
from hostfactor.cli import _results
from hostfactor.cli._console import add_error_context, log_messages
from hostfactor.cli._inputs import read_cohorts, split_cohorts
from hostfactor.cli._labels import relabel_classes
from hostfactor.cli._model_roles import assign_model_roles, build_target_prior, rename_outcome_columns
from hostfactor.cli._options import (
    AlignmentOptions,
    CohortOptions,
    FileOptions,
    ValidationOptions,
)
from hostfactor.cli._symbols import collect_gene_symbols, load_model_annotation
from hostfactor.interpretation._networks import build_networks
from hostfactor.report._serialization import SAMPLE_DETAILS_FILE


def run_validate(
    model_path: Path,
    expression_paths: Sequence[Path],
    output_directory: Path,
    *,
    file_options: FileOptions,
    cohort_options: CohortOptions,
    alignment_options: AlignmentOptions,
    validation_options: ValidationOptions,
) -> None:
    """Evaluate a saved model on each external cohort, and write the results."""
    model = load_model(model_path)
    check_validation_options(model, validation_options.specificity, validation_options.positive)
    alignment_options.validate_scale()
    signatures = read_signatures(validation_options.signature)
    contains_model = output_directory.resolve() in (model_path.resolve(), model_path.resolve().parent)
    if contains_model or (output_directory / _results.SUMMARY_FILE).exists():
        raise InputError(
            f"{output_directory} contains a fit or the model, which these results would replace. Choose another --out."
        )

    with lock_output_directory(output_directory, _results.EXTERNAL_VALIDATION_FILES):
        column_names = _list_validation_columns(model, cohort_options, alignment_options, validation_options)
        source_names = [text.partition("=")[0].strip() for text in validation_options.outcome or []]
        outcome_names = [*model.outcome_column_names, *source_names, *alignment_options.column_names]
        files = read_cohorts(
            expression_paths,
            file_options,
            [*column_names, *source_names],
            model,
            outcome_names=outcome_names,
            may_align=True,
        )
        files = {
            name: rename_outcome_columns(dataset, model.outcomes, validation_options.outcome or [])
            for name, dataset in files.items()
        }
        sources = [get_source(dataset) for dataset in files.values()]
        classes = [label for outcome in model.outcomes for label in getattr(outcome, "classes", [])]
        cohorts = split_cohorts(files, cohort_options.cohort)
        cohorts = relabel_classes(cohorts, cohort_options.label or [], model.outcome_column_names, classes)

        diagnostics = [diagnostic for source in sources for diagnostic in source.diagnostics]
        datasets = {}
        target_priors = {}
        for name, cohort in cohorts.items():
            datasets[name], role_diagnostics = assign_model_roles(cohort, model, name, validation_options.group)
            diagnostics += role_diagnostics
            target_priors[name] = build_target_prior(cohort, model, alignment_options)
        diagnostics += _detect_training_overlap(model_path, cohorts)
        diagnostics = list({diagnostic.message: diagnostic for diagnostic in diagnostics}.values())
        log_messages(get_messages(diagnostics))

        symbols = collect_gene_symbols(model_path, model, files.values(), file_options)
        with add_error_context(sources[0].expression_path if len(sources) == 1 else model_path):
            validation = validate_cohorts(
                model,
                datasets,
                target_priors=target_priors,
                always_align=alignment_options.align,
                scale=alignment_options.parse_scale(model.view_names),
                symbols=symbols,
                specificity=validation_options.specificity,
                positive=validation_options.positive,
                signatures=signatures,
            )
        log_messages(validation.notices)
        validation = replace(validation, diagnostics=[*diagnostics, *validation.diagnostics])
        networks = build_networks(model, load_model_annotation(model_path))
        _results.write_validation_results(output_directory, validation, networks)
    _results.print_validation_summary(output_directory, validation)


def _list_validation_columns(
    model: FittedModel,
    cohort_options: CohortOptions,
    alignment_options: AlignmentOptions,
    validation_options: ValidationOptions,
) -> list[str]:
    """Return the names of all metadata columns that the model or the options of `validate` use."""
    names = [
        *model.outcome_column_names,
        *(validation_options.outcome or []),
        *model.metadata_column_names,
        *alignment_options.column_names,
        validation_options.group,
        cohort_options.cohort,
    ]
    return [name for name in names if name]


def _detect_training_overlap(model_path: Path, cohorts: Mapping[str, Dataset]) -> list[Diagnostic]:
    """Report the sample ids of `cohorts` that the fit in the directory `model_path` was trained on."""
    details_path = model_path / SAMPLE_DETAILS_FILE
    if not details_path.is_file():
        return []
    training_ids = set(json.loads(details_path.read_bytes())["ids"])
    # A fit to several cohorts may store an id as COHORT/ID.
    training_ids |= {sample_id.partition("/")[2] for sample_id in training_ids}
    diagnostics = []
    for name, dataset in cohorts.items():
        shared_ids = [sample_id for sample_id in dataset.get_sample_ids() if sample_id in training_ids]
        if shared_ids:
            message = (
                f"{name}: {len(shared_ids):,} sample ids were also in training ({format_items(shared_ids, 3)}). If "
                "they are the same subjects, this validation is not independent."
            )
            diagnostics.append(make_info("training_sample_overlap", message, cohort=name, count=len(shared_ids)))
    return diagnostics

"""Give the metadata columns of new samples the roles that they have in a saved model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.numbers import parse_number
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.metadata import (
    add_diagnostics,
    get_source,
    has_column,
    parse_column,
    replace_columns,
)
from hostfactor._model.alignment import TargetPrior, get_reference_column_names, parse_reference
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import order_views_like_model
from hostfactor._outcomes import (
    Outcome,
    SurvivalOutcome,
    recode_outcome_column,
)
from hostfactor.cli._console import add_error_context
from hostfactor.cli._filters import Condition
from hostfactor.cli._options import AlignmentOptions
from hostfactor.cli._roles import complete_time_column, find_subject_column


def assign_model_roles(
    dataset: Dataset, model: FittedModel, cohort_name: str, group_name: str | None
) -> tuple[Dataset, list[Diagnostic]]:
    """Assign the columns of a validation cohort the roles that they have in `model`."""
    cells = {name: parse_column(dataset, name) for name in model.outcome_column_names}
    with add_error_context(get_source(dataset).metadata_path):
        outcomes = [outcome.parse_labels(cells) for outcome in model.outcomes]
    diagnostics = [diagnostic for outcome in outcomes for diagnostic in outcome.diagnostics]

    if group_name is None:
        group_name = find_subject_column(dataset, model.outcome_column_names)
    groups = None
    if group_name:
        groups = parse_column(dataset, group_name)
        message = f"{cohort_name}: samples with the same {group_name!r} count as one subject in the intervals."
        diagnostics.append(make_info("validation_groups", message, cohort=cohort_name, column=group_name))

    def parse_variables(names: Sequence[str]) -> list[MetadataColumn]:
        # The model's encoders interpret the values, so they are passed on as text.
        return [
            MetadataColumn(name, parse_column(dataset, name), CLASSES) for name in names if has_column(dataset, name)
        ]

    dataset = replace(
        dataset,
        views=order_views_like_model(model, dataset.views),
        outcomes=outcomes,
        covariates=parse_variables([covariate.name for covariate in model.covariates]),
        predictors=parse_variables([predictor.name for predictor in model.predictors]),
        groups=groups,
    )
    return dataset, diagnostics


def build_target_prior(dataset: Dataset, model: FittedModel, options: AlignmentOptions) -> TargetPrior:
    """Convert --prevalence and --reference to what alignment may assume about the outcomes in `dataset`."""
    prevalence = _parse_prevalence(options.prevalence) if options.prevalence else None
    if options.reference is None:
        return TargetPrior(prevalence)

    name, separator, classes = (part.strip() for part in options.reference.partition("="))
    if separator:
        is_reference = Condition(name, "=", classes).evaluate(dataset, "--reference").tolist()
    else:
        is_reference = [cell is not None for cell in parse_column(dataset, name)]
    outcome_names = get_reference_column_names(model)
    reference_cells = {}
    for outcome_name in outcome_names:
        # One column cannot supply both a time and an event, so for survival it only selects the samples.
        cells = parse_column(dataset, name if len(outcome_names) == 1 else outcome_name)
        pairs = zip(cells, is_reference, strict=True)
        reference_cells[outcome_name] = [cell if is_selected else None for cell, is_selected in pairs]
    return TargetPrior(prevalence, parse_reference(model, reference_cells))


def _parse_prevalence(texts: Sequence[str]) -> float | dict[str, float]:
    """Parse one fraction or percentage, or one CLASS=FRACTION per class."""
    fractions = {}
    for text in texts:
        label, _, number_text = (part.strip() for part in text.rpartition("="))
        number = parse_number(number_text.removesuffix("%").replace(",", "."))
        if number is None or (not label and len(texts) > 1):
            raise InputError(
                f"--prevalence {text!r} must be one fraction, such as 0.3 or 30%, or have the form CLASS=0.3."
            )
        fractions[label] = number / 100 if number_text.endswith("%") else number
    return fractions.get("", fractions)


def rename_outcome_columns(dataset: Dataset, outcomes: Sequence[Outcome], source_names: Sequence[str]) -> Dataset:
    """Copy the columns that --outcome names to the column names of a model's `outcomes`.

    If the outcomes have one column, `source_names` are its aliases, of which a cohort needs one. Otherwise there is one
    source name per column.
    """
    names = [name for outcome in outcomes for name in outcome.column_names]
    dataset = _complete_validation_times(dataset, outcomes, dict(zip(names, source_names, strict=False)))
    if not source_names:
        return _add_missing_outcomes(dataset, outcomes)
    if len(names) == 1:
        available_names = [name for name in [*source_names, *names] if has_column(dataset, name)]
        source_names = available_names[:1] or source_names[:1]
    if len(source_names) != len(names):
        raise InputError(
            f"The model's outcomes have the columns {format_items(names)}. Give one --outcome for each, in order."
        )

    metadata_path = get_source(dataset).metadata_path
    outcome_by_column = {name: outcome for outcome in outcomes for name in outcome.column_names}
    columns = {}
    diagnostics = []
    for name, text in zip(names, source_names, strict=True):
        source_name = text
        event_value = ""
        if not has_column(dataset, text):
            source_name, _, event_value = (part.strip() for part in text.partition("="))
        if source_name != name:
            message = f"{metadata_path}: {source_name!r} stands for {name!r}."
            diagnostics.append(make_info("outcome_column_renamed", message, source=source_name, column=name))
        cells = parse_column(dataset, source_name)
        with add_error_context(metadata_path):
            columns[name], recoding_diagnostics = recode_outcome_column(
                outcome_by_column[name], name, source_name, event_value or None, cells
            )
        diagnostics += recoding_diagnostics
    return add_diagnostics(replace_columns(dataset, columns), diagnostics)


def _complete_validation_times(
    dataset: Dataset, outcomes: Sequence[Outcome], source_by_name: Mapping[str, str]
) -> Dataset:
    """Complete the times of each survival outcome, whose columns `source_by_name` may rename as NAME or NAME=VALUE."""
    for outcome in outcomes:
        if not isinstance(outcome, SurvivalOutcome):
            continue
        time_name, event_text = (source_by_name.get(name, name) for name in outcome.column_names)
        event_name, _, event_value = (part.strip() for part in event_text.partition("="))
        if has_column(dataset, time_name) and has_column(dataset, event_name):
            default_value = outcome.event_value if event_name == outcome.event_name else None
            dataset, diagnostics = complete_time_column(dataset, [time_name, event_name], event_value or default_value)
            dataset = add_diagnostics(dataset, diagnostics)
    return dataset


def _add_missing_outcomes(dataset: Dataset, outcomes: Sequence[Outcome]) -> Dataset:
    """Make a cohort that has only some of `outcomes` unlabeled for the others."""
    missing_outcomes = [
        outcome for outcome in outcomes if not all(has_column(dataset, name) for name in outcome.column_names)
    ]
    if len(missing_outcomes) in (0, len(outcomes)):
        return dataset
    columns = {name: [None] * dataset.n_samples for outcome in missing_outcomes for name in outcome.column_names}
    missing_names = [name for name in columns if not has_column(dataset, name)]
    message = f"{get_source(dataset).metadata_path} has no column {format_items(missing_names)}."
    diagnostic = make_info("outcome_column_missing", message, columns=missing_names)
    return add_diagnostics(replace_columns(dataset, columns), [diagnostic])

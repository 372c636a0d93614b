"""Assign the roles that the options name to the metadata columns of a training dataset."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, CONTINUOUS, SCORE_COLUMN_PREFIX, MetadataColumn
from hostfactor._data.name_matching import normalize_name
from hostfactor._data.numbers import parse_quantity_or_limit
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._evaluation.metrics import validate_outcome_names
from hostfactor._formatting import format_count, format_items
from hostfactor._io.metadata import (
    get_column_names,
    get_source,
    parse_column,
    replace_columns,
)
from hostfactor._outcomes import (
    find_event_column,
    mark_positive_class,
    parse_ordinal_column,
    parse_survival_target,
)
from hostfactor._outcomes.follow_up import complete_survival_times
from hostfactor._preprocessing.related_samples import detect_subject_column
from hostfactor.cli._console import add_error_context
from hostfactor.cli._options import ColumnOptions


def list_outcome_columns(options: ColumnOptions) -> list[str]:
    """Return the names of the columns that --outcome, --survival and --ordinal use."""
    names = list(options.outcome or [])
    for text in options.survival or []:
        survival_names, _ = _parse_survival_option(text)
        names += survival_names
    for text in options.ordinal or []:
        name, _ = _parse_ordinal_option(text)
        names.append(name)
    return names


def list_model_columns(options: ColumnOptions) -> list[str]:
    """Return the names of the columns of all outcomes, covariates and predictors."""
    return [*list_outcome_columns(options), *(options.covariate or []), *(options.predictor or [])]


def assign_roles(
    dataset: Dataset, options: ColumnOptions, cohorts: MetadataColumn | None = None
) -> tuple[Dataset, list[Diagnostic]]:
    """Parse the metadata columns of a training dataset, and assign each its role."""
    _validate_column_names(dataset, options, has_cohorts=cohorts is not None)
    time_diagnostics = []
    for text in options.survival or []:
        dataset, completion_diagnostics = complete_time_column(dataset, *_parse_survival_option(text))
        time_diagnostics += completion_diagnostics
    declared_kinds = dict.fromkeys(options.categorical or [], CLASSES)
    declared_kinds |= dict.fromkeys(options.continuous or [], CONTINUOUS)

    plain_outcomes, diagnostics = _parse_columns(dataset, options.outcome or [], declared_kinds)
    plain_outcomes = _mark_positive_classes(plain_outcomes, options.positive or [])
    structured_outcomes, outcome_diagnostics = _parse_structured_outcomes(dataset, options)
    diagnostics += time_diagnostics + outcome_diagnostics
    covariates, covariate_diagnostics = _parse_columns(dataset, options.covariate or [], declared_kinds)
    diagnostics += covariate_diagnostics
    groups, group_diagnostics = _parse_groups(dataset, options)
    diagnostics += group_diagnostics
    predictors, predictor_diagnostics = _parse_columns(dataset, options.predictor or [], declared_kinds)
    diagnostics += predictor_diagnostics

    assigned_names = list_model_columns(options)
    assigned_names += [name for diagnostic in time_diagnostics for name in diagnostic.values["sources"]]
    if cohorts is not None:
        assigned_names.append(cohorts.name)
    annotations = _parse_annotations(dataset, assigned_names)
    with add_error_context(get_source(dataset).metadata_path):
        for outcome in plain_outcomes:
            if outcome.name not in declared_kinds:
                _validate_uncensored(outcome, [*plain_outcomes, *covariates, *predictors, *annotations])

    dataset = replace(
        dataset,
        outcomes=plain_outcomes + structured_outcomes,
        covariates=covariates,
        predictors=predictors,
        annotations=annotations,
        groups=groups,
        groups_are_complete=options.no_group,
        cohorts=cohorts,
    )
    return dataset, diagnostics


def _validate_column_names(dataset: Dataset, options: ColumnOptions, *, has_cohorts: bool) -> None:
    """Raise an `InputError` if the options give a column conflicting roles or kinds, or a reserved name."""
    names = list_model_columns(options)
    keys = [normalize_name(name) for name in names]
    for name, key in zip(names, keys, strict=True):
        if keys.count(key) > 1:
            raise InputError(f"{name!r} is named more than once among the outcomes, covariates and predictors.")

    categorical = set(options.categorical or [])
    continuous = set(options.continuous or [])
    plain_names = {*(options.outcome or []), *(options.covariate or []), *(options.predictor or [])}
    unused_names = (categorical | continuous) - plain_names
    invalid_names = unused_names or categorical & continuous
    if invalid_names:
        raise InputError(
            f"{format_items(sorted(invalid_names))} must be an outcome, covariate or predictor, and must be named in "
            "only one of --categorical and --continuous."
        )

    with add_error_context(get_source(dataset).metadata_path):
        validate_outcome_names(list_outcome_columns(options), has_cohorts=has_cohorts)


def _parse_columns(
    dataset: Dataset, names: Sequence[str], declared_kinds: Mapping[str, str]
) -> tuple[list[MetadataColumn], list[Diagnostic]]:
    """Parse categorical or continuous columns, and report the inferred kind of each numeric one."""
    columns = []
    diagnostics = []
    for name in names:
        cells = parse_column(dataset, name)
        with add_error_context(get_source(dataset).metadata_path):
            column = MetadataColumn.from_values(name, cells, declared_kinds.get(name))
        columns.append(column)
        diagnostics += column.diagnostics
        is_numeric = all(cell is None or parse_quantity_or_limit(cell) is not None for cell in cells)
        if is_numeric and name not in declared_kinds:
            description = "class codes" if column.levels else "a continuous variable"
            if column.number_format.unit:
                description += f" with the unit {column.number_format.unit!r}"
            option = "--continuous" if column.levels else "--categorical"
            message = f"The numbers in {name!r} are read as {description}. If that is wrong, name it in {option}."
            diagnostics.append(make_info("column_kind_inferred", message, column=name, kind=column.kind))
    return columns, diagnostics


def _parse_structured_outcomes(
    dataset: Dataset, options: ColumnOptions
) -> tuple[list[MetadataColumn], list[Diagnostic]]:
    """Parse the outcomes of --survival and --ordinal."""
    metadata_path = get_source(dataset).metadata_path
    columns: list[MetadataColumn] = []
    diagnostics = []
    for text in options.survival or []:
        names, event_value = _parse_survival_option(text)
        time_cells, event_cells = (parse_column(dataset, name) for name in names)
        with add_error_context(metadata_path):
            survival = parse_survival_target(names, time_cells, event_cells, event_value)
        columns.append(survival)
        diagnostics += survival.diagnostics
    for text in options.ordinal or []:
        name, order = _parse_ordinal_option(text)
        cells = parse_column(dataset, name)
        with add_error_context(metadata_path):
            ordinal = parse_ordinal_column(name, cells, order)
        columns.append(ordinal)
        empty_levels = [level for level in ordinal.expected_levels if level not in ordinal.values]
        if empty_levels:
            message = (
                f"No sample has {format_items(empty_levels)} for {name!r}, so that class will rarely be predicted."
            )
            diagnostics.append(make_info("empty_ordinal_class", message, column=name, levels=empty_levels))
    return columns, diagnostics


def complete_time_column(
    dataset: Dataset, names: Sequence[str], event_value: str | None
) -> tuple[Dataset, list[Diagnostic]]:
    """Fill the missing values of the time column, the first of `names`, from a column such as days_to_follow_up."""
    for name in names:
        parse_column(dataset, name)  # An error in this step names the file already.
    metadata_path = get_source(dataset).metadata_path
    with add_error_context(metadata_path):
        completions = complete_survival_times(
            names, event_value, get_column_names(dataset), partial(parse_column, dataset)
        )
    diagnostics = []
    for completed in completions:
        status = "with an event" if completed.is_event else "without an event"
        message = (
            f"{metadata_path}: for {format_count(completed.sample_count, 'sample')} {status}, {names[0]!r} is taken "
            f"from {format_items(completed.source_names)}."
        )
        diagnostics.append(
            make_info("survival_times_completed", message, column=names[0], sources=completed.source_names)
        )
        dataset = replace_columns(dataset, {names[0]: completed.cells})
    return dataset, diagnostics


def _parse_survival_option(text: str) -> tuple[list[str], str | None]:
    """Parse TIME,EVENT[=VALUE] into the two column names and the value that denotes an event."""
    names_text, _, event_value = text.partition("=")
    names = [name.strip() for name in names_text.split(",")]
    if len(names) != 2 or not all(names) or names[0] == names[1]:
        raise InputError(
            f"--survival {text!r} must name two columns, the time and the event, as in months,status. For a Surv "
            "column of R, they are NAME.time,NAME.status."
        )
    return names, event_value.strip() or None


def _parse_ordinal_option(text: str) -> tuple[str, list[str] | None]:
    """Parse COLUMN[=LOW,...,HIGH] into the column name and the order of the classes."""
    name, _, order_text = (part.strip() for part in text.partition("="))
    if not order_text:
        return name, None
    order = [label.strip() for label in order_text.split(",")]
    if len(order) < 2 or not all(order):
        raise InputError(f"--ordinal {text!r} must list the classes in ascending order, as in grade=low,mid,high.")
    return name, order


def _mark_positive_classes(outcomes: Sequence[MetadataColumn], labels: Sequence[str]) -> list[MetadataColumn]:
    """Make each of `labels` the positive class of every binary outcome that has it."""
    marked: dict[str, MetadataColumn] = {}
    for label in labels:
        matches = []
        for outcome in outcomes:
            candidate = mark_positive_class(outcome, label)
            if candidate is not outcome:
                matches.append(candidate)
        if not matches:
            classes = sorted({level for outcome in outcomes for level in outcome.levels})
            hint = f"The classes are {format_items(classes, 20)}." if classes else "It needs a binary --outcome."
            raise InputError(f"--positive {label!r} is not a class of any outcome. {hint}")
        binary_matches = {outcome.name: outcome for outcome in matches if len(outcome.levels) <= 2}
        if not binary_matches:
            raise InputError(
                f"--positive {label!r} needs a binary outcome. With more classes, each has its own weights and "
                "sensitivity. To compare two classes, add --where COLUMN=ONE,OTHER."
            )
        if duplicates := [name for name in binary_matches if name in marked]:
            raise InputError(f"--positive names a class of {format_items(duplicates)} twice.")
        marked |= binary_matches
    return [marked.get(outcome.name, outcome) for outcome in outcomes]


def _validate_uncensored(outcome: MetadataColumn, columns: Sequence[MetadataColumn]) -> None:
    """Raise an `InputError` if `outcome` appears to be a survival time whose event indicator is among `columns`."""
    event = find_event_column(outcome, columns)
    if event is not None:
        raise InputError(
            f"{outcome.name!r} looks like the time to {event.name!r}, so some of its values are censored, and a "
            f"regression on them would be biased. Use --survival {outcome.name},{event.name} instead. If it is an "
            f"uncensored variable, add --continuous {outcome.name}."
        )


def _parse_annotations(dataset: Dataset, assigned_names: Sequence[str]) -> list[MetadataColumn]:
    """Parse the columns that have no role. The user did not request them, so an invalid one is skipped."""
    assigned_keys = {normalize_name(name) for name in assigned_names}
    columns = []
    for name in get_column_names(dataset):
        if normalize_name(name) not in assigned_keys and not name.startswith(SCORE_COLUMN_PREFIX):
            with suppress(InputError):
                columns.append(MetadataColumn.from_values_lenient(name, parse_column(dataset, name)))
    return columns


def _parse_groups(dataset: Dataset, options: ColumnOptions) -> tuple[list[str | None] | None, list[Diagnostic]]:
    """Return the values of the --group column or, by default, of a column that is named like a subject id."""
    if options.no_group:
        if options.group is not None:
            raise InputError(f"--group and --no-group are mutually exclusive; got --group {options.group}.")
        return None, []
    if options.group is not None:
        return parse_column(dataset, options.group), []
    name = find_subject_column(dataset, list_outcome_columns(options))
    if name is None:
        return None, []
    message = f"Samples with the same {name!r} stay together in validation. --no-group disables this."
    return parse_column(dataset, name), [make_info("subject_column_detected", message, column=name)]


def find_subject_column(dataset: Dataset, outcome_names: Sequence[str]) -> str | None:
    """Return the first column that is named like a subject id and has repeated values.

    Under any other name, the fit detects repeated subjects from the similarity of their expression.
    """
    names = [name for name in get_column_names(dataset) if name not in outcome_names]
    return detect_subject_column(names, lambda name: parse_column(dataset, name))

"""Harmonize the class labels of several cohorts by the --label options."""

from collections.abc import Collection, Mapping, Sequence

from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CONTINUOUS, MetadataColumn, get_class_key
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.metadata import parse_column, replace_columns

# In --label, this value stands for all values that are not listed.
WILDCARD = "*"


def relabel_classes(
    cohorts: Mapping[str, Dataset], texts: Sequence[str], column_names: Sequence[str], classes: Collection[object]
) -> dict[str, Dataset]:
    """Apply the --label options `texts` to the outcome columns that contain a class or value that they name.

    A continuous column, in which such a number may occur by chance, is relabeled only if no other column is. The
    wildcard never matches one of `classes`, or a class that a --label defines.
    """
    if not texts:
        return dict(cohorts)
    if not column_names:
        raise InputError("--label renames the values of an outcome, but there is none. Name it with --outcome.")
    class_by_key = _parse_label_options(texts)
    default_class = class_by_key.pop(WILDCARD, None)
    known_classes = [*classes, *class_by_key.values()]
    if default_class is not None:
        known_classes.append(default_class)
    replacements = {get_class_key(label): str(label) for label in known_classes} | class_by_key

    cells = {
        name: [cell for dataset in cohorts.values() for cell in parse_column(dataset, name) if cell is not None]
        for name in column_names
    }
    levels = {name: set(cells[name]) for name in cells}
    all_levels = sorted({level for column_levels in levels.values() for level in column_levels})
    all_keys = {get_class_key(level) for level in all_levels}
    unknown_keys = [key for key in class_by_key if key not in all_keys]
    if unknown_keys:
        raise InputError(
            f"--label names the value {format_items(unknown_keys)}, which no sample has. The outcomes have the values "
            f"{format_items(all_levels, 20)}."
        )
    matching_names = [
        name
        for name in levels
        if len(column_names) == 1 or any(get_class_key(level) in replacements for level in levels[name])
    ]
    affected_names = [
        name for name in matching_names if MetadataColumn.from_values_lenient(name, cells[name]).kind != CONTINUOUS
    ] or matching_names

    def relabel_cell(cell: str | None) -> str | None:
        if cell is None:
            return None
        return replacements.get(get_class_key(cell)) or default_class or cell

    relabeled = {}
    for cohort_name, dataset in cohorts.items():
        columns = {name: [relabel_cell(cell) for cell in parse_column(dataset, name)] for name in affected_names}
        relabeled[cohort_name] = replace_columns(dataset, columns)
    return relabeled


def _parse_label_options(texts: Sequence[str]) -> dict[str, str]:
    """Parse options of the form CLASS=VALUE,... into a mapping from each value's key to its class."""
    class_by_key: dict[str, str] = {}
    for text in texts:
        label, _, values_text = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in values_text.split(",")]
        if not label or not all(values):
            raise InputError(f"--label {text!r} must have the form CLASS=VALUE,..., as in TB=PTB,active or 'other=*'.")
        for value in values:
            assigned_label = class_by_key.setdefault(get_class_key(value), label)
            if assigned_label != label:
                raise InputError(f"--label puts {value!r} in both {assigned_label!r} and {label!r}.")
    return class_by_key

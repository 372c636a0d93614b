"""The check that each setting that the user has changed can have an effect on the dataset."""

from hostfactor._data.dataset import Dataset
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._outcomes import OUTCOME_TYPES
from hostfactor._settings import PER_VIEW_SETTINGS, Settings, validate_view_names


def validate_settings_apply(dataset: Dataset, settings: Settings) -> None:
    """Raise if a setting differs from its default but can have no effect, which indicates a misunderstanding."""
    view_names = [view.name for view in dataset.views]
    for name in PER_VIEW_SETTINGS:
        validate_view_names(name, getattr(settings, name), view_names)

    outcomes = dataset.outcomes
    if not outcomes:
        _require_defaults(settings, ["joint", "direct_genes", "nonlinear", "panel_size"], "without an outcome")
    if not any(OUTCOME_TYPES[column.kind].uses_head_setting for column in outcomes):
        _require_defaults(settings, ["head"], "without an outcome of classes")
    if not any(column.levels and len(column.levels.union(column.expected_levels)) == 2 for column in outcomes):
        _require_defaults(settings, ["sensitivity", "specificity"], "without an outcome of two classes")
    if settings.inference == "online":
        _require_defaults(settings, ["max_iter", "tol"], "in an online fit, which runs a fixed schedule")
    if (settings.n_factors or 0) > settings.max_factors:
        _require_defaults(settings, ["max_factors"], "below n_factors")


def _require_defaults(settings: Settings, names: list[str], condition: str) -> None:
    changed_names = [name for name in names if getattr(settings, name) != getattr(Settings, name)]
    if changed_names:
        raise InputError(f"{format_items(changed_names)} has no effect {condition}. Leave it out.")

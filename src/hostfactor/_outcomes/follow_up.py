"""Survival times that a clinical table splits over two columns, such as days_to_death and days_to_last_follow_up."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hostfactor._data.name_matching import split_words
from hostfactor._data.numbers import get_unit_key, parse_quantity
from hostfactor._data.sample_cells import copy_locations
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._outcomes.survival_parsing import (
    ADVERSE_WORD_PATTERN,
    classify_event_levels,
    is_time_missing_by_status,
    parse_levels,
)

_FOLLOW_UP_PATTERN = re.compile(r"follow ?up|\blast (fu|contact|seen|visit|(known )?alive)\b|\bcensor")
# A number such as age_at_last_follow_up or year_of_death is not a duration.
_NON_DURATION_PATTERN = re.compile(r"\b(age|date|year of)\b")
# Without a unit, a name is that of a duration only if it has no other words than these and the name of an event.
_DURATION_WORD_PATTERN = re.compile(
    r"time|duration|to|at|of|last|follow|up|followup|fu|contact|seen|known|alive|censor.*"
)
_TIME_UNITS = ("days", "weeks", "months", "years")

type ColumnReader = Callable[[str], Sequence[Any]]


class CompletedTimes(NamedTuple):
    """A time column in which the samples of one status have their times from other columns."""

    cells: list[Any]
    source_names: list[str]
    is_event: bool  # The status of those samples.
    sample_count: int


def complete_survival_times(
    names: Sequence[str], event_value: str | None, column_names: Sequence[str], read_column: ColumnReader
) -> list[CompletedTimes]:
    """Fill in the times that the time column lacks. Each item of the result builds on the previous one.

    If the time column is the last follow-up, the events get their times from a column that only events have. Each
    censored sample without a time gets its longest follow-up.

    Parameters
    ----------
    names : sequence of str
        The time column and the event column.
    event_value : str or None
        The value that marks an event, if the user specified it.
    column_names : sequence of str
        All columns of the sample metadata.
    read_column : callable
        Returns the normalized cells of a column.
    """
    time_name, event_name = names
    times = read_column(time_name)
    levels = parse_levels(read_column(event_name))
    try:
        is_event_by_level = classify_event_levels(event_name, levels, event_value)
    except InputError:  # It is raised again when the labels are parsed.
        return []
    statuses = [None if level is None else is_event_by_level[level] for level in levels]

    completions = []
    for is_event in (True, False):
        if is_event and not _is_follow_up_name(time_name):  # The time of a relapse is not that of a death.
            continue
        is_systematic = is_time_missing_by_status(times, statuses, status=is_event)
        # Times that are present or sporadically missing are replaced only where both names state the unit.
        if not is_systematic and not (_get_time_unit(time_name) and (is_event or None in times)):
            continue
        other_names = [name for name in column_names if name not in names]
        sources = _find_time_sources(other_names, read_column, statuses, is_event=is_event)
        same_unit = {
            name: cells for name, cells in sources.items() if _get_time_unit(name) == _get_time_unit(time_name)
        }
        if sources and not same_unit and is_systematic:
            raise InputError(
                f"{time_name!r} lacks the times that {format_items(sources)} has, and the names do not show the same "
                "unit. Combine them into one column, with the time of the event or else of the last follow-up."
            )
        if completed := _fill_times(times, same_unit, statuses, is_event=is_event):
            completions.append(completed)
            times = completed.cells
    return completions


def _is_follow_up_name(name: str) -> bool:
    return bool(_FOLLOW_UP_PATTERN.search(" ".join(split_words(name))))


def _is_duration_name(name: str) -> bool:
    words = split_words(name)
    if _get_time_unit(name):
        return not _NON_DURATION_PATTERN.search(" ".join(words))
    return all(_DURATION_WORD_PATTERN.fullmatch(word) or ADVERSE_WORD_PATTERN.fullmatch(word) for word in words)


def _get_time_unit(name: str) -> str:
    """Return the unit of time in a column name, or ""."""
    units = (get_unit_key(word) for word in split_words(name) if len(word) > 1)
    return next((unit for unit in units if unit in _TIME_UNITS), "")


def _find_time_sources(
    names: Sequence[str], read_column: ColumnReader, statuses: Sequence[bool | None], *, is_event: bool
) -> dict[str, Sequence[Any]]:
    """Return the numeric columns that have the time of the event if `is_event`, or else that of the last follow-up."""
    sources = {}
    for name in names:
        if is_event:
            has_matching_name = any(map(ADVERSE_WORD_PATTERN.fullmatch, split_words(name)))
        else:
            has_matching_name = _is_follow_up_name(name)
        if not has_matching_name or not _is_duration_name(name):
            continue
        with suppress(InputError):
            cells = read_column(name)
            observed = {cell for cell in cells if cell is not None}
            observed_statuses = {status for status, cell in zip(statuses, cells, strict=True) if cell is not None}
            is_duration = len(observed) > 2 and all(map(parse_quantity, observed))
            if is_duration and is_event in observed_statuses and not (is_event and False in observed_statuses):
                sources[name] = cells
    # Several columns of event times belong to different endpoints.
    return {} if is_event and len(sources) > 1 else sources


def _fill_times(
    times: Sequence[Any], sources: dict[str, Sequence[Any]], statuses: Sequence[bool | None], *, is_event: bool
) -> CompletedTimes | None:
    cells = copy_locations(times, times)
    used_names = []
    for row, status in enumerate(statuses):
        # The last follow-up of a sample with an event may precede the event, so it is replaced.
        if status != is_event or (cells[row] is not None and not is_event):
            continue
        quantities = {name: parse_quantity(source[row]) for name, source in sources.items()}
        durations = {name: quantity.value for name, quantity in quantities.items() if quantity is not None}
        name = max(durations, key=durations.__getitem__, default=None)
        if name is not None and cells[row] != sources[name][row]:
            cells[row] = sources[name][row]
            used_names.append(name)
    return CompletedTimes(cells, list(dict.fromkeys(used_names)), is_event, len(used_names)) if used_names else None

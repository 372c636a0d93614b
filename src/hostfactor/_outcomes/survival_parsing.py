"""Parsing of right-censored survival labels from a time column and an event column of the sample metadata."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.metadata import MAX_CLASS_CODES, MetadataColumn, format_level, get_class_key
from hostfactor._data.name_matching import normalize_labels, split_words
from hostfactor._data.numbers import MISSING_CODES, NumberFormat, parse_bound, parse_number, report_bounds
from hostfactor._data.sample_cells import copy_locations, find_rows, format_sample_cells
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items

SURVIVAL = "survival"
# Survival is reported only at times when at least this fraction of the samples is still at risk.
MIN_AT_RISK_FRACTION = 0.1
# The spacing of the horizons is the smallest round number that divides the follow-up into at most this many intervals.
MAX_HORIZON_INTERVALS = 5.5
# Registries have a few negative follow-up times from errors in their dates. A column with more is not a time.
MAX_NEGATIVE_TIME_FRACTION = 0.25
# Times are not missing by chance if at least this many samples of one status lack them, and most of that status do.
MIN_SYSTEMATICALLY_MISSING = 3

# All patterns apply to lowercase words that are separated by single spaces.
_ADVERSE = r"event|dead|deceased|died|death|relapsed?|recurr(ed|ence)|progress(ed|ion)|metastas[ie]s|failure|failed"
ADVERSE_WORD_PATTERN = re.compile(_ADVERSE)
_EVENT_VALUE = re.compile(rf"true|t|yes|y|dod|({_ADVERSE})( .*)?")
_CENSORED_VALUE = re.compile(
    rf"false|f|no|n|ned|awd|(alive|living|survived|censor(ed)?|remission|lost)( .*)?|(no[nt]? ?)({_ADVERSE}).*|.*free"
)
# GEO's characteristics, such as "relapse: no".
_KEY_AND_ANSWER = re.compile(
    r"(?P<key>.+) ((?P<yes>1|y|yes|t|true|pos|positive|present)|0|n|no|f|false|neg|negative|absent|none|never)"
)
# Text after the name of an event that may negate it or mark it as missing, as in "relapse: NA" and "event: censored".
_NEGATED_EVENT = re.compile(
    rf"({_ADVERSE})( status)? ({_CENSORED_VALUE.pattern}|free .*|\d|n ?a|nan|null|unknown|missing"
    r"|not (observed|detected|reported|available|known)|to follow ?up)"
)
# This applies to the original text, such as "relapse (-)" or "relapse: ?".
_TRAILING_SIGN = re.compile(r"[-−–?:]\W*$")
# A death without disease is an event for some endpoints only.
_DISEASE_FREE_DEATH = re.compile(r"(dead|deceased|died) .*free")
# cBioPortal's values, such as "1:DECEASED".
_CODE_AND_TEXT = re.compile(r"[01] ?: ?(?P<text>\D.*)")
_BOOLEAN_VALUES = ("true", "false", "t", "f", "yes", "no", "y", "n")
# Column names under which a true value means that there was no event. CNSR is the censoring flag of CDISC's ADaM.
_CENSORING_NAME = re.compile(r"cnsr|(?<!not )(?<!non )(?<!un)(?<!non)censored")
_EVENT_FREE_NAME = re.compile(
    rf"alive|\b(living|survived|survivor|surviving|(no[nt]?|without) ?({_ADVERSE}))\b"
    rf"|(({_ADVERSE}|disease) ?)?free\b(?!.*(surv|status|event|ind))"
)
# Column names that are coded both ways in practice. In R's data sets, 1 under "cens" is usually the event.
_AMBIGUOUS_NAME = re.compile(r"cens|\b(remission|ongoing|lost|ltfu)\b|^survival$")
_TIME_WORD = re.compile(r"time|t|aval|days?|months?|years?|weeks?|survival|surv|futime|followup|follow|up|fu|to|last")
_EVENT_WORD = re.compile(rf"{_ADVERSE}|e|status|vital|fustat|censor(ed)?|cens|cnsr|alive|ind|indicator")
# Abbreviations such as OS, PFS, DMFS, DSS and TTP.
_ENDPOINT_WORD = re.compile(r"d?[omdpre]?m?[fs]?[si]|tt[a-z]")


class Polarity(Enum):
    """What a true or positive value means, according to the name of an event column."""

    EVENT = auto()
    CENSORED = auto()
    AMBIGUOUS = auto()


@dataclass(frozen=True)
class SurvivalColumn(MetadataColumn):
    """Survival labels. Each value is a pair of a time and an event indicator of 1 or 0."""

    event_name: str = "event"
    event_value: str | None = None  # The value that marks an event, if the user specified it.
    is_event_by_level: dict[str, bool] = field(default_factory=dict)
    horizons: list[float] = field(default_factory=list)  # The times at which survival probabilities are reported.


def split_time_event(values: Sequence[Any]) -> tuple[FloatArray, BoolArray]:
    """Split the values of a `SurvivalColumn` into times and event indicators. A missing label has the time NaN."""
    pairs = [(np.nan, 0) if value is None else value for value in values]
    times, events = np.array(pairs, float).reshape(-1, 2).T
    return times, events > 0


def parse_survival_target(
    names: Sequence[str],
    time_cells: Sequence[Any],
    event_cells: Sequence[Any],
    event_value: str | None = None,
    *,
    time_format: NumberFormat | None = None,
    known_levels: Mapping[str, bool] | None = None,
) -> SurvivalColumn:
    """Parse a time column and an event column, which have these `names`. A sample that lacks either is unlabeled.

    For new samples, `time_format` and `known_levels` are the decisions of training. The event coding is detected anew
    only if the column has a level that is not among `known_levels`.
    """
    time_name, event_name = names
    time_format = time_format or NumberFormat.detect(time_name, time_cells)
    time_labels = normalize_labels(time_cells)
    times, time_diagnostics = _parse_times(time_name, time_labels, time_format)
    levels = parse_levels(event_cells)
    distinct_levels = sorted({level for level in levels if level is not None})
    if known_levels and known_levels.keys() >= set(distinct_levels):
        is_event = {level: known_levels[level] for level in distinct_levels}
    else:
        is_event = classify_event_levels(event_name, levels, event_value)
    statuses = [None if level is None else is_event[level] for level in levels]
    _validate_time_coverage(names, time_labels, statuses)
    values = [
        _make_label(time, status, label) for time, status, label in zip(times, statuses, time_labels, strict=True)
    ]
    observed_times, events = split_time_event([value for value in values if value is not None])

    event_levels = [level for level in is_event if is_event[level]]
    censored_levels = [level for level in is_event if not is_event[level]]
    n_events = int(events.sum())
    n_censored = len(events) - n_events
    message = (
        f"In {event_name!r}, {format_items(event_levels) or 'no value'} is read as the event ({n_events:,} samples), "
        f"and {format_items(censored_levels) or 'no value'} as censored ({n_censored:,})."
    )
    diagnostics = [make_info("event_coding", message, column=event_name, n_events=n_events, n_censored=n_censored)]
    diagnostics += time_diagnostics
    n_incomplete = sum((label is None) != (level is None) for label, level in zip(time_labels, levels, strict=True))
    if n_incomplete:
        message = (
            f"{format_count(n_incomplete, 'sample', 'has', 'have')} only one of {format_items(names)}, and therefore "
            "no label."
        )
        diagnostics.append(make_info("incomplete_survival_label", message, n_samples=n_incomplete))
    return SurvivalColumn(
        name=time_name,
        values=values,
        kind=SURVIVAL,
        event_name=event_name,
        event_value=event_value,
        is_event_by_level=is_event,
        number_format=time_format,
        horizons=select_horizons(observed_times),
        diagnostics=diagnostics,
    )


def _make_label(time: float | None, is_event: bool | None, time_cell: Any) -> tuple[float, int] | None:
    """Pair a time with its event indicator. A time such as >60 or 60+ is censored at its limit."""
    if time is None or is_event is None:
        return None
    bound = parse_bound(time_cell)
    return time, int(is_event and (bound is None or bound.direction < 0))


def is_time_missing_by_status(time_cells: Sequence[Any], statuses: Sequence[bool | None], *, status: bool) -> bool:
    """Return whether most events, or else most censored samples, lack a time that most other samples have."""
    is_missing = np.array([cell is None for cell in time_cells], bool)
    in_group = is_missing[np.array([value == status for value in statuses], bool)]
    in_complement = is_missing[np.array([value == (not status) for value in statuses], bool)]
    is_group_missing = in_group.sum() >= MIN_SYSTEMATICALLY_MISSING and in_group.mean() > 1 / 2
    return bool(is_group_missing and in_complement.sum() < len(in_complement) / 2)


def _validate_time_coverage(names: Sequence[str], time_cells: Sequence[Any], statuses: Sequence[bool | None]) -> None:
    """Raise if the samples of one status would lose their labels, which would bias every estimate of survival."""
    time_name, event_name = names
    for status, description in ((False, "censored samples"), (True, "samples with an event")):
        if is_time_missing_by_status(time_cells, statuses, status=status):
            raise InputError(
                f"{time_name!r} is missing for most {description} according to {event_name!r}, and survival would be "
                "biased without them. Provide one column with the time of the event or, for a censored sample, the "
                "time of its last follow-up, such as days_to_death filled in from days_to_last_follow_up."
            )


def select_horizons(times: FloatArray) -> list[float]:
    """Select evenly spaced times within the follow-up, at multiples of 1, 2 or 5 times a power of ten."""
    if not np.any(times > 0):
        return []
    max_time = float(np.quantile(times[times > 0], 1 - MIN_AT_RISK_FRACTION))
    power = 10.0 ** math.floor(math.log10(max_time / 5))
    spacings = [multiple * power for multiple in (1, 2, 5, 10)]
    spacing = next(candidate for candidate in spacings if max_time / candidate <= MAX_HORIZON_INTERVALS)
    multiples = [index * spacing for index in range(1, math.ceil(MAX_HORIZON_INTERVALS))]
    return [float(f"{time:.6g}") for time in multiples if time <= max_time]


def parse_levels(cells: Sequence[Any]) -> list[str | None]:
    """Normalize the `cells` of an event column to text, with None for a missing value or a code for one."""
    labels = normalize_labels(cells)
    levels = (
        None if label is None or parse_number(label) in MISSING_CODES else format_level(label) for label in labels
    )
    return copy_locations(labels, levels)


def classify_event_levels(name: str, levels: Sequence[str | None], event_value: str | None = None) -> dict[str, bool]:
    """Return whether each distinct level of the column `name` marks an event, or raise if that is ambiguous."""
    distinct = sorted({level for level in levels if level is not None})
    if event_value is not None:
        event_key = get_class_key(event_value)
        is_event = {level: get_class_key(level) == event_key for level in distinct}
        if not any(is_event.values()):
            raise InputError(f"{name!r} is never {event_value!r}. Its values are {format_items(distinct)}.")
        return is_event

    if len(distinct) > MAX_CLASS_CODES and all(parse_number(level) is not None for level in distinct):
        raise InputError(
            f"{name!r} has {format_items(distinct, 3)}, which look like times. Name the time first, and then the event."
        )
    polarity = detect_polarity(name)
    # Other levels, such as "dead", have the same meaning under any name.
    flags = [level for level in distinct if level.isdigit() or _strip_code(level).casefold() in _BOOLEAN_VALUES]
    is_event_by_level = {level: _classify_level(level) for level in distinct}
    if polarity is Polarity.EVENT:
        if distinct == ["1", "2"]:  # The coding of R's survival package.
            return {"1": False, "2": True}
    elif polarity is Polarity.CENSORED and _has_censoring_flags(name, flags):
        is_event_by_level |= {flag: _classify_level(flag) is False for flag in flags}
    elif flags:
        raise InputError(
            f"In {name!r}, {format_items(flags[-1:])} may mark either an event or its absence. "
            f"{_format_remedy(name, flags[0], flags[-1])}"
        )
    ambiguous = [level for level, is_event in is_event_by_level.items() if is_event is None]
    if ambiguous:
        raise InputError(
            f"{name!r} has {format_items(ambiguous)}, which is neither clearly an event nor censored: "
            f"{format_sample_cells(levels, find_rows(levels, ambiguous))}. "
            f"{_format_remedy(name, distinct[0], distinct[-1])}"
        )
    return {level: bool(is_event) for level, is_event in is_event_by_level.items()}


def detect_polarity(name: str) -> Polarity:
    """Detect from the `name` of an event column what a true value in it means."""
    text = " ".join(split_words(name))
    for pattern in (_CENSORING_NAME, _EVENT_FREE_NAME):
        if pattern.search(text):
            # A name such as "dead_or_alive" or "alive_status" gives only the subject of the column.
            is_mixed = re.search(rf"\b({_ADVERSE}|status)\b", pattern.sub("", text)) and "cnsr" not in text
            is_negated = re.search(r"\bno[nt]? (alive|living|surviv)", text)
            return Polarity.AMBIGUOUS if is_mixed or is_negated else Polarity.CENSORED
    return Polarity.AMBIGUOUS if _AMBIGUOUS_NAME.search(text) else Polarity.EVENT


def _has_censoring_flags(name: str, flags: Sequence[str]) -> bool:
    """Return whether `flags` are boolean or, as CDISC allows, 0 for the event and a positive code per reason."""
    has_reason_codes = "cnsr" in name.casefold() or ("censored" in name.casefold() and "0" in flags)
    return has_reason_codes or all(_classify_level(flag) is not None for flag in flags)


def _format_remedy(name: str, first_level: str, last_level: str) -> str:
    options = [f"--survival TIME,{name}={level}" for level in dict.fromkeys([last_level, first_level])]
    return (
        f"Specify the event's value with --survival TIME,{name}=VALUE, as in {' or '.join(options)}; validate takes "
        f"--outcome TIME --outcome {name}=VALUE. In Python, or if cohorts differ in their coding, use a column named "
        "'event' with 1 for the event and 0 otherwise."
    )


def parse_event_indicators(column: MetadataColumn) -> list[bool | None] | None:
    """Parse `column` as event indicators. Return None unless it has both events and censored samples.

    Under an ambiguous name, 1 is taken for the event, because the result only serves to recognize the column.
    """
    levels = parse_levels(column.values)
    for name in (column.name, "event"):
        with suppress(InputError):
            is_event = classify_event_levels(name, levels)
            if len(set(is_event.values())) == 2:
                return [None if level is None else is_event[level] for level in levels]
    return None


def find_event_column(column: MetadataColumn, others: Sequence[MetadataColumn]) -> MetadataColumn | None:
    """Detect from names and values that `column` is a censored time, and return its event column among `others`."""
    words = split_words(column.name)
    times = [parse_number(value) for value in column.observed_values]
    has_time_name = any(_TIME_WORD.fullmatch(word) or _ENDPOINT_WORD.fullmatch(word) for word in words)
    has_time_values = len(set(times)) > 2 and all(time is not None and time >= 0 for time in times)
    if not (has_time_name and has_time_values):
        return None
    endpoint = {word for word in words if not (_TIME_WORD.fullmatch(word) or ADVERSE_WORD_PATTERN.fullmatch(word))}
    is_standard_endpoint = all(_ENDPOINT_WORD.fullmatch(word) for word in endpoint - {"overall"})
    # A column that names the same endpoint takes precedence over one with a generic name, such as "status".
    generic_match = None
    for other in others:
        if other.name == column.name:
            continue
        other_endpoint = {word for word in split_words(other.name) if not _EVENT_WORD.fullmatch(word)}
        if other_endpoint == endpoint:
            if parse_event_indicators(other):
                return other
        elif generic_match is None and not other_endpoint and is_standard_endpoint and parse_event_indicators(other):
            generic_match = other
    return generic_match


def _parse_times(
    name: str, labels: Sequence[Any], time_format: NumberFormat
) -> tuple[list[float | None], list[Diagnostic]]:
    """Parse the normalized `labels` of a time column. A missing or negative time is None."""
    words = [label for label in set(labels) if isinstance(label, str) and label.isalpha()]
    if len(words) > 1 and all(_classify_level(word) is not None for word in words):
        raise InputError(f"{name!r} has {format_items(sorted(words))}. Name the time first, and then the event.")
    times = time_format.parse(name, labels)
    diagnostics = time_format.report_missing_codes(name, labels) + report_bounds(name, labels)
    negative_rows = np.flatnonzero(times < 0).tolist()
    if len(negative_rows) > max(1, MAX_NEGATIVE_TIME_FRACTION * np.sum(~np.isnan(times))):
        raise InputError(
            f"{name!r} must be a time of 0 or more, but has {format_sample_cells(labels, negative_rows)}. Give the "
            "time from the start of follow-up."
        )
    if negative_rows:
        message = (
            f"A negative time is not a follow-up, so these samples have no label: {name!r} has "
            f"{format_sample_cells(labels, negative_rows)}."
        )
        diagnostics.append(make_warning("negative_survival_time", message, column=name, count=len(negative_rows)))
    return [time if time >= 0 else None for time in times.tolist()], diagnostics


def _strip_code(level: str) -> str:
    """Return the text of a level such as "1:DECEASED", or any other level unchanged."""
    match = _CODE_AND_TEXT.fullmatch(level)
    return match["text"] if match else level


def _classify_level(level: str) -> bool | None:
    """Return True for an event, False for censoring, and None if `level` is ambiguous."""
    if level in ("0", "1") or _CODE_AND_TEXT.fullmatch(level):
        if level[0] == "0":
            return False
        # In a level such as "1:Alive", the text contradicts the code.
        return True if level == "1" or _classify_level(_strip_code(level)) is not False else None
    text = " ".join(split_words(level))
    if answer := _KEY_AND_ANSWER.fullmatch(text):
        return bool(answer["yes"]) if ADVERSE_WORD_PATTERN.fullmatch(answer["key"]) else None
    if _DISEASE_FREE_DEATH.fullmatch(text):
        return None
    if _CENSORED_VALUE.fullmatch(text):
        return False
    if _NEGATED_EVENT.fullmatch(text) or _TRAILING_SIGN.search(level):
        return None
    return True if _EVENT_VALUE.fullmatch(text) else None

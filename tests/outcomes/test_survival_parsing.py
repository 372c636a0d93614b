"""Parsing of time and event columns."""

import numpy as np
import pytest

from hostfactor import InputError
from hostfactor._data.metadata import MetadataColumn
from hostfactor._outcomes import find_event_column, parse_survival_target
from hostfactor._outcomes.follow_up import complete_survival_times
from hostfactor._outcomes.survival_parsing import select_horizons


@pytest.mark.parametrize(
    ("event", "censored"),
    [
        (1, 0),
        (1.0, 0.0),
        ("2", "1"),
        (True, False),
        ("TRUE", "FALSE"),
        ("yes", "No"),
        (" Dead", "ALIVE"),
        ("1:DECEASED", "0:LIVING"),
        ("Recurred/Progressed", "DiseaseFree"),
        ("recurrence", "norecurrence"),
        ("event", "no event"),
        ("Dead with tumor", "Alive with disease"),
        ("Progressed", "progression-free"),
        ("relapse: 1", "relapse: 0"),
        ("relapse: Y", "relapse: N"),
        ("1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
        ("Dead of unknown cause", "Lost to follow-up"),
        ("Recurrence (yes)", "Recurrence (no)"),
        ("metastasis", "metastasis absent"),
    ],
)
def test_common_event_codings_are_parsed(event, censored):
    column = parse_survival_target(("t", "e"), [0, "2.5", 3, None, 5], [event, censored, event, event, "NA"])
    assert column.values == [(0, 1), (2.5, 0), (3, 1), None, None]
    coding, incomplete = column.diagnostics
    event_level = str(event).strip().removesuffix(".0")
    assert f"{event_level!r} is read as the event (2 samples)" in coding.message
    assert incomplete.code == "incomplete_survival_label"
    assert "2 samples have only one of" in incomplete.message


@pytest.mark.parametrize(
    ("event_name", "times", "events", "pattern"),
    [
        ("e", [1, 2, 3], [0, 1, 2], "'2', which is neither clearly"),
        ("e", [1, 2, 3], ["A", "B", "A"], "--survival TIME,e=VALUE"),
        ("censor", [1, 2, 3], [0, 1, 1], "either an event or its absence.*TIME,censor=1 or --survival TIME,censor=0"),
        ("cens", [1, 2, 3], [True, False, True], "either an event or its absence"),
        ("censoring_status", [1, 2, 3], [0, 1, 1], "either an event or its absence"),
        ("uncensored", [1, 2, 3], [0, 1, 1], "either an event or its absence"),
        ("dead_or_alive", [1, 2, 3], [0, 1, 1], "either an event or its absence"),
        ("alive", [1, 2, 3], [1, 2, 2], "either an event or its absence"),
        ("censored", [1, 2, 3], [1, 2, 2], "either an event or its absence"),
        ("e", [1, 2], ["alive: no", "alive: yes"], "neither clearly"),
        ("e", [1, 2], ["Dead, tumor free", "Alive"], "neither clearly"),
        ("e", [1, -2, -3], [0, 1, 1], "0 or more, but has '-2' for the sample at index 1, '-3' for"),
        ("e", ["Dead", "Alive"], [3, 4], "Name the time first"),
    ],
)
def test_ambiguous_or_invalid_columns_raise(event_name, times, events, pattern):
    with pytest.raises(InputError, match=pattern):
        parse_survival_target(("t", event_name), times, events)


@pytest.mark.parametrize(
    "level",
    [
        "1:Alive",
        "relapse: NA",
        "relapse: unknown",
        "relapse: 2",
        "relapse: no relapse",
        "relapse (-)",
        "relapse not observed",
        "event: censored",
        "Event-free at 5 years",
        "failed to follow up",
    ],
)
def test_level_whose_text_negates_the_event_raises(level):
    with pytest.raises(InputError, match="neither clearly"):
        parse_survival_target(("t", "status"), [1, 2], ["relapse", level])


@pytest.mark.parametrize("follow_up", [[5, 6, 7, None, 50, 60, 70, None], [5, 6, 7, 40, 50, 60, 70, 80]])
def test_deaths_get_their_times_and_censored_samples_their_follow_up(follow_up):
    columns = {
        "days_to_last_follow_up": follow_up,
        "vital_status": ["Dead"] * 4 + ["Alive"] * 4,
        "days_to_death": [10, 20, 30, 40, None, None, None, None],
        "days_to_last_known_alive": [None, None, None, None, 50, 60, 70, 80],
    }
    completions = complete_survival_times(list(columns)[:2], None, list(columns), columns.__getitem__)
    assert completions[-1].cells == [10, 20, 30, 40, 50, 60, 70, 80]


@pytest.mark.parametrize("event_name", ["relapse_free_status", "Disease-free survival event", "overall survival", "OS"])
def test_endpoint_name_keeps_one_as_event(event_name):
    assert parse_survival_target(("t", event_name), [1, 2], [0, 1]).values == [(1, 0), (2, 1)]


@pytest.mark.parametrize(
    ("event_name", "event", "censored"),
    [
        ("CNSR", 0, 1),
        ("CNSR", 0, 3),
        ("OS_CNSR", "0", "1"),
        ("censored", 0, 1),
        ("isCensored", False, True),
        ("is_alive", False, True),
        ("alive_28d", "N", "Y"),
        ("alive", "0:No", "1:Yes"),
        ("survived", 0, 1),
        ("RelapseFree", "no", "yes"),
        ("event-free", 0, 1),
        ("no_progression", 0, 1),
        ("alive", "Dead", "Alive"),
        ("censor", "event", "censored"),
    ],
)
def test_name_can_make_one_the_censored_value(event_name, event, censored):
    column = parse_survival_target(("t", event_name), [1, 2, 3], [event, censored, 999])
    assert column.values == [(1, 1), (2, 0), None]


def test_explicit_event_value_overrides_detection():
    assert parse_survival_target(("t", "censored"), [1, 2, 3], [0, 1, 2], "0").values == [(1, 1), (2, 0), (3, 0)]
    assert parse_survival_target(("t", "CNSR"), [1, 2], [0, 1], "1").values == [(1, 0), (2, 1)]
    with pytest.raises(InputError, match="is never 'dead'"):
        parse_survival_target(("t", "e"), [1, 2], [0, 1], "dead")


@pytest.mark.parametrize(
    ("time_name", "other_names", "expected"),
    [
        ("time", ["sex", "event"], "event"),
        ("t.dmfs", ["node", "e.rfs", "e.dmfs"], "e.dmfs"),
        ("OS_MONTHS", ["DFS_STATUS", "OS_STATUS"], "OS_STATUS"),
        ("OS_MONTHS", ["status", "OS_STATUS"], "OS_STATUS"),
        ("OS.time", ["PFI", "OS"], "OS"),
        ("days_to_death", ["vital_status"], "vital_status"),
        ("hours", ["status"], None),
        ("age", ["event"], None),
        ("age_years", ["event"], None),
        ("time", ["treated", "smoking_status"], None),
    ],
)
def test_event_column_of_censored_time_is_detected(time_name, other_names, expected):
    time_column = MetadataColumn.from_values(time_name, [1.5, 2, 7, 9])
    others = [MetadataColumn.from_values(name, [0, 1, 1, 0]) for name in other_names]
    event_column = find_event_column(time_column, others)
    assert (None if event_column is None else event_column.name) == expected


@pytest.mark.parametrize(
    ("max_time", "expected"),
    [
        (0, []),
        (0.7, [0.2, 0.4, 0.6]),
        (5.5, [1, 2, 3, 4, 5]),
        (5.6, [2, 4]),
        (24, [5, 10, 15, 20]),
        (3650, [1000, 2000, 3000]),
    ],
)
def test_horizons_are_round_times_within_follow_up(max_time, expected):
    assert select_horizons(np.full(10, float(max_time))) == expected

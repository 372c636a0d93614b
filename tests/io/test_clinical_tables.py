"""Clinical tables as they are kept: split, negative and capped values, and the samples that messages name."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorRegressor, FactorSurvival
from hostfactor._data.metadata import MetadataColumn
from hostfactor._errors import InputError
from hostfactor._io.reader import read_dataset
from hostfactor._outcomes import parse_survival_target
from hostfactor.cli._filters import Condition
from hostfactor.cli._options import ColumnOptions
from hostfactor.cli._roles import assign_roles
from tests.support.command_line import read_tsv, run_command

SAMPLE_IDS = [f"s{index}" for index in range(8)]
STATUSES = ["Dead"] * 4 + ["Alive"] * 4
DEATH_TIMES = [10, 20, 30, 40, *["'--"] * 4]
FOLLOW_UP_TIMES = [5, *["'--"] * 3, 50, 60, 70, 80]


@pytest.fixture
def read_columns(write_file):
    """Return a function that reads eight samples with the given metadata, which the file lists in reverse."""

    def read_files(**columns):
        metadata = pd.DataFrame({"sample": SAMPLE_IDS, "vital_status": STATUSES, **columns})[::-1]
        expression = write_file(f"gene,{','.join(SAMPLE_IDS)}\nA{',1' * 8}\n")
        return read_dataset(expression, write_file(metadata.to_csv(index=False), "metadata.csv"))

    return read_files


def parse_survival(dataset, time_name):
    dataset, _ = assign_roles(dataset, ColumnOptions(survival=[f"{time_name},vital_status"]))
    return dataset.outcomes[0].values


@pytest.mark.parametrize("time_name", ["days_to_death", "days_to_last_follow_up"])
def test_times_in_two_columns_are_combined(read_columns, time_name):
    ages = [20_000 + index for index in range(8)]
    dataset = read_columns(days_to_death=DEATH_TIMES, days_to_last_follow_up=FOLLOW_UP_TIMES, age_at_last_contact=ages)
    assert parse_survival(dataset, time_name) == [(10 * (index + 1), int(index < 4)) for index in range(8)]


@pytest.mark.parametrize(
    ("other_name", "message"),
    [("follow_up_months", "'follow_up_months' has, and the names do not show the same unit"), ("x", "most censored")],
)
def test_censored_samples_without_times_raise(read_columns, other_name, message):
    with pytest.raises(InputError, match=message):
        parse_survival(read_columns(days_to_death=DEATH_TIMES, **{other_name: FOLLOW_UP_TIMES}), "days_to_death")


@pytest.mark.parametrize(
    ("cell", "cause"), [("1,126.7", "thousands separator"), ("2020-02-10", "A date"), ("lost", "must be a number")]
)
def test_message_names_each_sample_with_its_line_and_the_cause(read_columns, cell, cause):
    with pytest.raises(InputError, match=rf"'{cell}' for sample 's1' \(line 8\), .* 's6' \(line 3\)\..*{cause}"):
        parse_survival(read_columns(days=[1.5, cell, 3, 4, 5, 6, cell, 8]), "days")


def test_python_names_the_samples_and_refuses_deaths_alone():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 5)), SAMPLE_IDS)
    with pytest.raises(InputError, match=r"'low' for sample 's0', .* 's4' and 2 more"):
        FactorRegressor().fit(X, ["low"] * 7 + [1])
    with pytest.raises(InputError, match="missing for most censored samples"):
        FactorSurvival().fit(X, pd.DataFrame({"time": DEATH_TIMES, "event": STATUSES}, SAMPLE_IDS))


@pytest.mark.parametrize(
    ("cell", "expected"), [(">89", 89), (">= 90", 90), ("≥90", 90), ("90+", 90), ("90 or older", 90), ("<0.5", 0.5)]
)
def test_capped_value_is_read_as_its_limit(cell, expected):
    column = MetadataColumn.from_values("age", ["31", "45", "52", "67", cell])
    assert column.values == [31, 45, 52, 67, expected]
    assert [diagnostic.code for diagnostic in column.diagnostics] == ["capped_values"]


@pytest.mark.parametrize("levels", [["0", "1+", "2+", "3+"], ["<40", "40-60", ">60"]])
def test_ranges_and_grades_stay_classes(levels):
    assert MetadataColumn.from_values("x", levels * 2).levels == set(levels)


def test_time_beyond_a_limit_is_censored_and_a_duration_is_in_days():
    assert parse_survival_target(["t", "event"], ["12", ">60", "7+"], [1, 1, 1]).values == [(12, 1), (60, 0), (7, 0)]
    durations = pd.to_timedelta([36, 48], unit="h").tolist()
    assert parse_survival_target(["t", "event"], durations, [1, 0]).values == [(1.5, 1), (2, 0)]


def test_capped_value_satisfies_its_own_inequality(read_columns):
    dataset = read_columns(age=[">89", 89, 70, "", 60, 50, 40, 30])
    assert np.flatnonzero(Condition.from_text("age>89").evaluate(dataset)).tolist() == [0]


@pytest.mark.parametrize("role", ["--covariate", "--predictor"])
def test_level_that_resembles_a_placeholder_is_replayed_for_a_lone_sample(tmp_path, monkeypatch, role):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    sample_ids = pd.Index([f"s{index}" for index in range(24)], name="sample")
    metadata = pd.DataFrame({"stain": ["--", "+"] * 12, "y": np.tile([0, 2], 12) + rng.normal(size=24)}, sample_ids)
    expression = pd.DataFrame(rng.normal(8, 1, (24, 10)), sample_ids, list("ABCDEFGHIJ")).add(metadata["y"], axis=0)
    expression.to_csv("x.csv")
    metadata.to_csv("all.csv")
    expression[:1].to_csv("one.csv")
    run_command(f"fit x.csv --samples all.csv --outcome y {role} stain --out model")
    run_command("predict model x.csv --samples all.csv --out all.tsv")
    assert "stain" not in run_command("predict model one.csv --samples all.csv --out one.tsv").stderr
    assert read_tsv("one.tsv").loc["s0", "y"] == pytest.approx(read_tsv("all.tsv").loc["s0", "y"], rel=1e-4)

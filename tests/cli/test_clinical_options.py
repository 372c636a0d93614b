"""The options for survival and ordinal outcomes, clinical predictors, the positive class, and sample filters."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from hostfactor import load
from hostfactor._simulation import make_ordinal_target, make_survival_target
from tests.support.command_line import read_json, read_text, read_tsv, run_command

INPUTS = "x.tsv --samples clinical.csv"
SURVIVAL = "--survival OS_MONTHS,OS_STATUS"
ORDINAL = "--ordinal grade=low,mid,high"


def write_metadata(metadata, sep=","):
    metadata.rename_axis("sample").to_csv("clinical.csv", sep=sep)


@pytest.fixture(autouse=True)
def metadata(input_files, cohort):
    """Write clinical.csv, and return its content."""
    rng = np.random.default_rng(0)
    survival = make_survival_target(cohort.level.to_numpy() / 2, rng).set_index(cohort.X.index)
    columns = {
        "OS_MONTHS": (12 * survival["time"]).round(),
        "OS_STATUS": np.where(survival["event"], "1:DECEASED", "0:LIVING"),
        "grade": np.array(["low", "Mid", "high"])[make_ordinal_target(cohort.level, rng, (-1.5, 1.5))],
        "status": cohort.y,
        "site": np.array(["North", "South", "West"])[np.arange(120) % 3],
        "age": 20 + np.arange(120) / 2,
    }
    metadata = pd.DataFrame(columns)
    write_metadata(metadata)
    return metadata


def test_survival_and_ordinal_outcomes_share_one_fit():
    result = run_command(f"cv {INPUTS} {SURVIVAL} {ORDINAL} --by site --by age --folds 3 --out out")
    assert result.stderr.count("'1:DECEASED' is read as the event") == 1
    metrics = read_json("out/metrics.json")
    assert min(metrics[name]["c_index"] for name in ("OS_MONTHS", "grade")) > 0.7
    assert [site_metrics["n_samples"] for site_metrics in metrics["grade"]["by"]["site"].values()] == [40, 40, 40]
    assert next(iter(metrics["OS_MONTHS"]["by"]["age"])) == "20 to 34.5"
    assert "hazard_ratio(OS_MONTHS)" in read_tsv("out/networks.tsv")

    page = read_text("out/report.html")
    run_command("report out")
    assert read_text("out/report.html") == page
    run_command("predict out new.csv.gz --out p.tsv")
    assert {"OS_MONTHS:risk", "OS_MONTHS:survival(10)", "grade", "grade:mid"} <= set(read_tsv("p.tsv"))


def test_positive_class_only_negates_the_signature(cohort, classifier):
    run_command(f"fit {INPUTS} --outcome status --positive WELL --out out")
    model = load("out")
    assert set(read_tsv("out/signature.tsv").index) == {"status:well"}
    assert model.signature()["weight"].to_numpy() == pytest.approx(-classifier.signature()["weight"], abs=0.01)
    assert list(model.classes_) == ["sick", "well"]
    assert model.predict_proba(cohort.new_X) == pytest.approx(classifier.predict_proba(cohort.new_X), abs=0.05)
    assert np.corrcoef(model.decision_function(cohort.new_X), classifier.decision_function(cohort.new_X))[0, 1] > 0.99
    assert "favors well" in read_text("out/report.html")


def test_predictors_are_compared_exported_and_required():
    predictors = "--predictor age --predictor grade"
    result = run_command(f"cv {INPUTS} --outcome status {predictors} --nonlinear --folds 3 --out out")
    assert "With the clinical predictors alone the AUC is" in result.stdout
    assert "genes alone: AUC" in result.stdout
    assert list(read_tsv("out/predictor_weights.tsv")["level"].dropna()) == ["Mid", "high", "low"]
    assert "([grade] is 'low')" in read_tsv("out/signature.tsv")["formula"].iloc[0]

    assert "also predicts from 'age', 'grade'" in run_command("predict out x.tsv --out p.tsv", exit_code=2).stderr
    run_command(f"predict out {INPUTS} --out p.tsv --explain terms.tsv")
    log_odds = read_tsv("terms.tsv").drop(columns="task").sum(axis=1).to_numpy()
    assert expit(log_odds) == pytest.approx(read_tsv("p.tsv")["status:sick"], abs=1e-4)


def test_clinical_model_is_validated_on_other_samples(metadata):
    run_command(f"fit {INPUTS} {SURVIVAL} {ORDINAL} --predictor age --where site!=West --out model")
    write_metadata(metadata.assign(OS_STATUS=metadata["OS_STATUS"].map({"1:DECEASED": "Dead", "0:LIVING": "Alive"})))
    result = run_command(f"validate model {INPUTS} --where site=West --out out")
    assert "'Dead' is read as the event" in result.stderr
    assert "With the clinical predictors alone" in read_text("out/report.html")
    for metrics in read_json("out/metrics.json").values():
        assert metrics["n_samples"] == 40
        assert metrics["c_index"] > 0.7
        assert metrics["alone"]["predictors"]["gain_interval"][0] > 0


def test_where_excludes_samples_from_the_fit(metadata):
    result = run_command(f"fit {INPUTS} --where site=north,WEST --where age>=30 --where grade!=high --out out")
    expected_ids = metadata.query("site != 'South' and age >= 30 and grade != 'high'").index
    assert list(read_tsv("out/scores.tsv").index) == list(expected_ids)
    assert read_json("out/summary.json")["n_samples"] == len(expected_ids)
    assert f"Only the {len(expected_ids)} of 120 samples" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--outcome OS_MONTHS --outcome OS_STATUS", "Use --survival OS_MONTHS,OS_STATUS"),
        ("--outcome OS_MONTHS", "add --continuous OS_MONTHS"),
        ("--survival OS_MONTHS", "must name two columns"),
        (f"{SURVIVAL} --covariate os_status", "named more than once"),
        ("--ordinal grade", "--ordinal grade=LOW,MID,HIGH"),
        ("--ordinal grade=low,high", "'Mid', which is not among"),
        ("--outcome status --positive ill", "The classes are 'sick', 'well'"),
        ("--outcome site --positive North", "needs a binary outcome"),
        ("--where site=East", "has no value 'East'"),
        ("--where site>3", "not a number"),
        ("--where age<5", "no sample has 'age<5'"),
        ("--predictor age", "has no outcome to predict"),
        ("--where age", "must be a condition"),
    ],
)
def test_invalid_options_exit_2_with_the_cause(options, message):
    assert message in run_command(f"fit {INPUTS} {options} --out out", exit_code=2).stderr


def test_swapped_survival_columns_are_detected(metadata):
    write_metadata(metadata.assign(dead=[0, 1] * 60))
    result = run_command(f"fit {INPUTS} --survival dead,OS_MONTHS --out out", exit_code=2)
    assert "Name the time first" in result.stderr


def test_thousands_separators_in_days_are_not_read_as_decimal_points(metadata):
    days = [f"{day:,}".replace(",", ".") for day in range(11, 1800, 15)]
    write_metadata(metadata.assign(OS_MONTHS=days), sep=";")
    result = run_command(f"fit {INPUTS} {SURVIVAL} --out out", exit_code=2)
    assert "'1.001' for sample 's66' (line 68)" in result.stderr
    assert "may have a decimal or thousands separator" in result.stderr


@pytest.mark.slow
def test_renamed_event_column_is_parsed_with_its_coding(metadata):
    is_dead = metadata["OS_STATUS"] == "1:DECEASED"
    write_metadata(metadata.assign(alive=1 - is_dead, censor=1 - is_dead, dead=is_dead.astype(int)))
    expected = is_dead[metadata["site"] == "West"].map({True: "event", False: "censored"}).to_dict()
    validate_command = f"validate model {INPUTS} --where site=West --out out --outcome OS_MONTHS --outcome"

    run_command(f"fit {INPUTS} --survival OS_MONTHS,alive=0 --where site!=West --out model")
    for event_column in ("alive", "dead", "dead=1", "OS_STATUS"):
        run_command(f"{validate_command} {event_column}")
        assert read_tsv("out/predictions.tsv")["true(alive)"].to_dict() == expected

    run_command(f"fit {INPUTS} --survival OS_MONTHS,dead --where site!=West --out model")
    assert "--outcome censor=VALUE" in run_command(f"{validate_command} censor", exit_code=2).stderr
    run_command(f"{validate_command} alive")
    assert read_tsv("out/predictions.tsv")["true(dead)"].to_dict() == expected


def test_library_size_is_computed_within_cohorts(metadata, cohort):
    is_west = metadata["site"] == "West"
    counts = (2 ** cohort.X.astype(float)).mul(np.where(is_west, 8, 1), axis=0).round().astype(int)
    counts.T.rename_axis("gene").to_csv("x.tsv", sep="\t")
    run_command(f"fit {INPUTS} --outcome status --cohort site --out model")
    log_totals = np.log2(counts.sum(axis=1))
    expected = log_totals - log_totals.groupby(metadata["site"]).transform("mean")
    library_size = read_json("model/sample_details.json")["size"]
    assert library_size["name"] == "library size"
    assert library_size["values"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_reference_samples_supply_their_times_and_events(metadata, cohort):
    run_command(f"fit {INPUTS} {SURVIVAL} --out model")
    result = run_command(f"predict model {INPUTS} --reference site=North --out p.tsv")
    assert "by 40 of known OS_MONTHS." in result.stderr
    reference = metadata.loc[metadata["site"] == "North", ["OS_MONTHS", "OS_STATUS"]]
    expected = load("model").aligned_to(cohort.X, reference=reference).predict(cohort.X)
    assert read_tsv("p.tsv")["OS_MONTHS:risk"].to_numpy() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("time_multiplier", [1, 30])
def test_cohorts_with_different_time_units_cause_a_warning(metadata, time_multiplier):
    metadata["OS_MONTHS"] *= np.where(metadata["site"] == "West", time_multiplier, 1)
    write_metadata(metadata)
    result = run_command(f"fit {INPUTS} {SURVIVAL} --cohort site --out model")
    assert ("in 'West'. The cohorts share one baseline hazard" in result.stderr) == (time_multiplier > 1)

"""External validation, in Python and on the command line."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score, roc_curve
from typer.testing import CliRunner

from hostfactor import (
    FactorClassifier,
    FactorModel,
    FactorOrdinal,
    FactorRegressor,
    FactorSurvival,
    InputError,
    validate,
)
from hostfactor._evaluation.preservation import compute_coherence
from hostfactor._evaluation.verdict import format_gain_over_predictors, grade_prediction
from hostfactor.cli.app import app
from hostfactor.report import validation_report


def test_metrics_match_scikit_learn(simulator, model):
    X, y = simulator.draw_noisy_cohort(150, 2, platform=2)
    validation = validate(model, X, y, specificity=0.8)
    metrics = validation.metrics["status"]["cohorts"]["new"]
    probabilities = validation.predictions["status:sick"]
    is_sick = y == "sick"
    false_positive_rates, true_positive_rates, _ = roc_curve(is_sick, probabilities, drop_intermediate=False)
    recalibration = LogisticRegression(alpha=0, tol=1e-8).fit(logit(probabilities.to_frame()), is_sick)
    expected_metrics = {
        "auc": roc_auc_score(is_sick, probabilities),
        "brier": brier_score_loss(is_sick, probabilities),
        "accuracy": np.mean(validation.models["new"].predict(X) == y),
        "calibration_slope": recalibration.coef_.item(),
        "sensitivity_at_specificity": true_positive_rates[false_positive_rates <= 0.2 + 1e-9].max(),
    }
    for name, expected in expected_metrics.items():
        lower, upper = metrics[f"{name}_interval"]
        assert metrics[name] == pytest.approx(expected, abs=1e-3)
        assert lower < expected < upper
    assert "sick) that was estimated from the genes" in metrics["alignment"]


def test_sensitivity_refers_to_the_positive_class(simulator, model):
    X, y = simulator.draw_noisy_cohort(150, 2, prevalence=0.3)
    validation = validate(model, X, y, positive="Healthy")
    probabilities = validation.predictions["status:healthy"]
    false_positive_rates, true_positive_rates, _ = roc_curve(y == "healthy", probabilities, drop_intermediate=False)
    expected = true_positive_rates[false_positive_rates <= 0.1].max()
    assert validation.metrics["status"]["sensitivity_at_specificity"] == expected
    with pytest.raises(InputError, match="'ill' is not a class of the model"):
        validate(model, X, y, positive="ill")


@pytest.mark.slow
def test_intervals_cover_the_population_values(simulator, model):
    X, y = simulator.draw_noisy_cohort(4000, 3)
    population_metrics = validate(model, X, y).metrics["status"]
    validation = validate(model, X[:3000], y[:3000], cohorts=np.arange(3000) // 100)
    for name in ("auc", "calibration_slope", "sensitivity_at_specificity"):
        intervals = [metrics[f"{name}_interval"] for metrics in validation.metrics["status"]["cohorts"].values()]
        assert np.mean([lower < population_metrics[name] < upper for lower, upper in intervals]) > 0.85


def test_perfect_result_on_few_samples_has_a_wide_interval(simulator, model):
    X, y = simulator.draw_cohort(12, 2)
    separated_X = X + np.outer(np.where(y == "sick", 1, -1), simulator.loadings[0])
    metrics = validate(model, separated_X, y).metrics["status"]
    assert metrics["sensitivity_at_specificity"] == 1
    assert metrics["sensitivity_at_specificity_interval"] == pytest.approx([6 / (6 + 1.96**2), 1], abs=1e-3)


def test_only_shifted_cohorts_are_aligned_and_without_their_labels(simulator, model):
    X = {}
    y = {}
    X["same"], y["same"] = simulator.draw_cohort(40, 2)
    X["other"], y["other"] = simulator.draw_cohort(40, 3, platform=2)
    validation = validate(model, X, y)
    cohort_metrics = validation.metrics["status"]["cohorts"]
    assert [metrics["alignment"] is None for metrics in cohort_metrics.values()] == [True, False]
    np.testing.assert_array_equal(validation.predictions["status:sick"][:40], model.predict_proba(X["same"])[:, 1])
    relabeled = validate(model, X, {name: np.where(np.arange(40) % 8, "sick", "healthy") for name in X})
    pd.testing.assert_frame_equal(
        relabeled.predictions.drop(columns="true(status)"), validation.predictions.drop(columns="true(status)")
    )


def test_network_that_is_not_preserved_is_reported(simulator, model):
    X, y = simulator.draw_cohort(80, 2, platform=2)
    is_permuted = simulator.loadings[1] != 0
    is_absent = simulator.loadings[2] != 0
    X.loc[:, is_permuted] = np.random.default_rng(0).permuted(X.loc[:, is_permuted].to_numpy(), axis=0)
    verdicts = validate(model, X.loc[:, ~is_absent], y).networks["verdict"].to_numpy()
    matching_factors = np.abs(simulator.loadings @ model.components_.T).argmax(axis=1)
    assert verdicts[matching_factors].tolist() == ["holds", "does not hold", "too few genes", "holds"]


def test_coherence_is_the_mean_correlation():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((6, 30)) + rng.standard_normal(30)
    members = [0, 2, 3, 5]
    signs = np.array([1, -1, 1, 1.0])
    centered = values - values.mean(axis=1, keepdims=True)
    normalized = centered / np.linalg.norm(centered, axis=1, keepdims=True)
    expected = np.corrcoef(values[members] * signs[:, None])[np.triu_indices(4, 1)].mean()
    assert compute_coherence(normalized, np.array([members]), signs).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_cohorts_may_lack_a_class(simulator):
    X, y = simulator.draw_cohort(120, 1)
    model = FactorClassifier().fit(X, y.where((np.arange(120) % 2 == 0) | (y == "sick"), "latent"))
    mixed_X, mixed_y = simulator.draw_cohort(40, 2)
    cases_X, cases_y = simulator.draw_cohort(20, 3, prevalence=1)
    validation = validate(model, {"mixed": mixed_X, "cases": cases_X}, {"mixed": mixed_y, "cases": cases_y})
    mixed_metrics, case_metrics = validation.metrics["status"]["cohorts"].values()
    assert mixed_metrics["accuracy"] == np.mean(model.predict(mixed_X) == mixed_y) < 0.9
    assert "auc" not in case_metrics
    assert case_metrics["accuracy"] > 0.8
    json.dumps(validation.metrics, allow_nan=False)
    assert "latent" in validation_report(validation).html()


@pytest.mark.parametrize("estimator_class", [FactorRegressor, FactorOrdinal, FactorSurvival])
def test_every_outcome_type_is_validated(simulator, estimator_class):
    def draw_cohort(seed, platform):
        rng = np.random.default_rng(seed)
        true_X, _ = simulator.draw_cohort(200, seed)
        scores = (true_X - true_X.mean()) @ simulator.loadings[1] / np.sum(simulator.loadings[1] ** 2)
        survival = pd.DataFrame({"time": rng.exponential(np.exp(-1.5 * scores)), "event": rng.random(200) < 0.8})
        noisy_scores = (scores + rng.logistic(0, 0.4, 200)).to_numpy()
        targets = {
            FactorRegressor: noisy_scores,
            FactorOrdinal: np.digitize(noisy_scores, [-0.5, 0.5]),
            FactorSurvival: survival.set_axis(true_X.index),
        }
        X, _ = simulator.draw_cohort(200, seed, platform=platform)
        return X, targets[estimator_class]

    X, y = draw_cohort(1, platform=0)
    new_X, new_y = draw_cohort(2, platform=3)
    model = estimator_class().fit(X, y)
    validation = validate(model, new_X, new_y)
    (metrics,) = validation.metrics.values()
    (outcome,) = model.model_.outcomes
    assert grade_prediction(outcome, metrics) not in (None, "weakly")
    assert metrics["calibration_slope"] == pytest.approx(1, abs=0.35)
    assert len(validation_report(validation).charts) > 0


def test_invalid_arguments_are_rejected(simulator, model):
    X, y = simulator.draw_cohort(20, 2)
    with pytest.raises(InputError, match="has 'case', but the model's classes are 'healthy', 'sick'"):
        validate(model, X, y.replace("sick", "case"))
    with pytest.raises(InputError, match="no outcome"):
        validate(FactorModel().fit(X), X, y)
    with pytest.raises(InputError, match="fitted hostfactor estimator or a path; got DataFrame"):
        validate(X, X, y)
    with pytest.raises(InputError, match="5 values, for 20 samples"):
        validate(model, X, y.to_numpy()[:5])
    with pytest.raises(InputError, match="same keys"):
        validate(model, {"a": X}, y)
    with pytest.raises(InputError, match="between 0 and 1"):
        validate(model, X, y, specificity=90)


def run_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture(scope="module")
def directory(simulator, tmp_path_factory):
    """Write three cohorts, and a fit of the first.

    They are an array with probe ids, counts with Ensembl ids and other labels, and an array whose name a spreadsheet
    would read as a formula.
    """
    directory = tmp_path_factory.mktemp("cohorts")
    array_X, array_y = simulator.draw_cohort(50, 1, platform=1)
    seq_X, seq_y = simulator.draw_cohort(50, 2, platform=2)
    third_X, third_y = simulator.draw_cohort(50, 3, platform=3)
    probes = [f"{number}_at" for number in range(1000, 1000 + array_X.shape[1])]
    pd.DataFrame({"probe": probes, "symbol": array_X.columns}).to_csv(directory / "probes.tsv", sep="\t", index=False)
    counts = simulator.draw_counts(seq_X).set_axis(simulator.gene_ids["ensembl"].tolist(), axis=1)
    cohorts = {
        "array": (array_X.set_axis(probes, axis=1), array_y),
        "seq": (counts, seq_y.map({"sick": "case", "healthy": "Healthy"})),
        "=third": (third_X, third_y.rename("Status")),
    }
    for name, (X, y) in cohorts.items():
        X.T.rename_axis("gene").to_csv(directory / f"{name}.tsv", sep="\t")
        y.rename_axis("sample").to_csv(directory / f"{name}.csv")
    run_cli("fit", *get_cohort_arguments(directory, "array"), "--outcome", "status", "--out", directory / "fit")
    return directory


def get_cohort_arguments(directory, *names):
    arguments = [directory / f"{name}.tsv" for name in names]
    for name in names:
        arguments += ["--samples", directory / f"{name}.csv"]
    return arguments


def get_input_arguments(directory, *names):
    """Return the arguments for the cohorts' files, and for the table that maps probes to genes."""
    return [*get_cohort_arguments(directory, *names), "--platform", directory / "probes.tsv"]


def test_validate_command_writes_results_and_aligned_models(directory, tmp_path):
    output_directory = tmp_path / "validation"
    inputs = get_input_arguments(directory, "seq", "=third")
    output = run_cli("validate", directory / "fit", *inputs, "--label", "sick=case", "--out", output_directory)
    assert "that was estimated from the genes" in output
    cohort_metrics = json.loads((output_directory / "metrics.json").read_text())["status"]["cohorts"]
    assert list(cohort_metrics) == ["seq", "=third"]
    assert min(metrics["accuracy"] for metrics in cohort_metrics.values()) > 0.85
    predictions = pd.read_csv(output_directory / "predictions.tsv", sep="\t", index_col=0)
    assert set(predictions["cohort"]) == {"seq", "'=third"}
    assert set(pd.read_csv(output_directory / "preservation.tsv", sep="\t")["verdict"]) == {"holds"}
    assert "In seq, status (healthy or sick) is predicted very well" in (output_directory / "report.html").read_text()

    pd.read_csv(directory / "seq.tsv", sep="\t").iloc[:, :2].to_csv(tmp_path / "one.tsv", sep="\t", index=False)
    run_cli("predict", output_directory / "model-seq.npz", tmp_path / "one.tsv", "--out", tmp_path / "one_out.tsv")
    (probability,) = pd.read_csv(tmp_path / "one_out.tsv", sep="\t")["status:sick"]
    assert probability == pytest.approx(predictions["status:sick"].iloc[0], abs=1e-5)


def test_validate_command_protects_the_fit_and_detects_training_samples(directory, tmp_path):
    command = ["validate", directory / "fit"]
    output_directory = tmp_path / "validation"
    third_inputs = get_input_arguments(directory, "=third")
    assert "would replace" in run_cli(*command, *third_inputs, "--out", directory / "fit", exit_code=2)
    output = run_cli(*command, *get_input_arguments(directory, "seq"), "--out", output_directory, exit_code=2)
    assert "--label sick=case" in output
    output = run_cli(*command, *third_inputs, "--label", "sick=cas", "--out", output_directory, exit_code=2)
    assert "the value 'cas', which no sample has" in output
    assert not output_directory.exists()
    output = run_cli(*command, *get_cohort_arguments(directory, "array"), "--out", output_directory)
    assert "50 sample ids were also in training" in output


def test_outcome_may_have_another_column_name(directory, tmp_path):
    metadata = pd.read_csv(directory / "=third.csv").rename(columns={"Status": "diagnosis"})
    metadata.to_csv(tmp_path / "metadata.csv", index=False)
    command = ["validate", directory / "fit", directory / "=third.tsv", "--platform", directory / "probes.tsv"]
    command += ["--samples", tmp_path / "metadata.csv", "--out", tmp_path / "validation"]
    assert "has no column 'status'" in run_cli(*command, exit_code=2)
    assert "status, 50 samples: AUC" in run_cli(*command, "--outcome", "diagnosis")


def test_predict_command_rejects_a_shift_unless_it_aligns(directory, tmp_path):
    run_cli("fit", *get_input_arguments(directory, "array"), "--outcome", "status", "--out", tmp_path / "fit")
    predictions_path = tmp_path / "predictions.tsv"
    arguments = [directory / "=third.tsv", "--out", predictions_path]
    assert "--align" in run_cli("predict", tmp_path / "fit", *arguments, exit_code=2)
    assert not predictions_path.exists()
    y = pd.read_csv(directory / "=third.csv")["Status"]
    for options, expected_text in [
        (["--align", "--save-model", tmp_path / "aligned.npz"], "estimated from the genes"),
        (["--prevalence", "50%"], "given their mix of classes (50% sick)"),
        (["--reference", "status=healthy", "--samples", directory / "=third.csv"], "25 of known status"),
    ]:
        assert expected_text in run_cli("predict", tmp_path / "fit", *arguments, *options)
        assert np.mean(pd.read_csv(predictions_path, sep="\t")["status"] == y) > 0.85
    run_cli("predict", tmp_path / "aligned.npz", *arguments)


@pytest.mark.slow
def test_cv_command_leaves_out_each_file(directory, tmp_path):
    output_directory = tmp_path / "cv"
    options = ["--outcome", "status", "--out", output_directory]
    inputs = get_input_arguments(directory, "array", "seq", "=third")
    output = run_cli("cv", *inputs, *options, "--label", "sick=case", "--panel-size", 10)
    assert "over 3 folds" in output
    assert "cohort seq, 50 samples: AUC" in output
    assert "AUC by cohort: status" in (output_directory / "report.html").read_text()
    panel = pd.read_csv(output_directory / "panel.tsv", sep="\t")
    assert f"score = {panel['intercept'][0]:.6g}" in panel["formula"][0]
    run_cli("report", output_directory)

    incomplete_inputs = [directory / "array.tsv", *get_input_arguments(directory, "seq", "=third")]
    assert "given 2 times for 3" in run_cli("cv", *incomplete_inputs, *options, exit_code=2)


def test_table_of_counts_and_logs_requires_a_cohort_column(simulator, tmp_path):
    array_X, array_y = simulator.draw_cohort(40, 1)
    seq_X, seq_y = simulator.draw_cohort(40, 2, platform=2)
    pd.concat([array_X, simulator.draw_counts(seq_X)]).T.rename_axis("gene").to_csv(tmp_path / "x.tsv", sep="\t")
    metadata = pd.concat([array_y, seq_y]).to_frame().assign(site=["A"] * 40 + ["B"] * 40)
    metadata.rename_axis("sample").to_csv(tmp_path / "metadata.csv")
    inputs = [tmp_path / "x.tsv", "--samples", tmp_path / "metadata.csv"]
    assert "--cohort" in run_cli("cv", *inputs, "--outcome", "status", "--out", tmp_path / "cv", exit_code=2)
    run_cli("cv", *inputs, "--outcome", "status", "--cohort", "site", "--jobs", 1, "--out", tmp_path / "cv")
    assert json.loads((tmp_path / "cv/metrics.json").read_text())["status"]["auc"] > 0.9
    output = run_cli("validate", tmp_path / "cv", *inputs, "--cohort", "site", "--out", tmp_path / "validation")
    assert output.count("used as it is") == 2


def test_no_gain_is_claimed_over_uninformative_predictors(simulator):
    X, y = simulator.draw_cohort(100, 1)
    new_X, new_y = simulator.draw_cohort(60, 2)
    model = FactorClassifier().fit(X, y, predictors={"crp": (y == "sick") + np.random.default_rng(0).normal(size=100)})
    assert "alone" not in validate(model, new_X, new_y, predictors={"crp": [None] * 60}).metrics["status"]

    def format_gain(predictor_auc):
        predictor_metrics = {"auc": predictor_auc, "gain": 0.2, "gain_interval": [0.1, 0.3]}
        return format_gain_over_predictors(model.model_.outcomes[0], {"alone": {"predictors": predictor_metrics}})[0]

    assert "not shown to add" in format_gain(0.3)
    assert "so they add" in format_gain(0.6)


@pytest.mark.parametrize(("positive", "expected_class"), [(None, "sick"), ("healthy", "healthy")])
def test_report_names_the_class_of_the_sensitivity(simulator, model, positive, expected_class):
    X, y = simulator.draw_cohort(40, 2)
    report = validation_report(validate(model, X, y, positive=positive))
    assert f"sensitivity for {expected_class} at 90% specificity" in report.tables["Figures by cohort: status"]


@pytest.fixture(scope="module")
def two_outcome_study(simulator):
    """Return a model of two outcomes that depend on different networks, and a new cohort's X and y."""

    def draw_cohort(n_samples, seed):
        X, status = simulator.draw_cohort(n_samples, seed)
        size = np.where((X - X.mean()) @ simulator.loadings[2] > 0, "big", "small")
        return X, pd.DataFrame({"status": status, "size": size})

    X, y = draw_cohort(120, 1)
    new_X, new_y = draw_cohort(60, 2)
    return FactorClassifier().fit(X, y), new_X, new_y


def test_report_names_the_leading_network_of_each_outcome(two_outcome_study):
    model, X, y = two_outcome_study
    summary = validation_report(validate(model, X, y)).html().partition('id="accuracy"')[0]
    articles = summary.split("<article>")[1:]
    for article, (name, fractions) in zip(articles, model.model_.outcome_variance_fractions.items(), strict=True):
        factor = fractions[:-1].argmax()
        assert name in article
        expected = [(str(factor + 1), f"{fractions[factor]:.0%}")]
        assert re.findall(r"Network (\d+),.*?\((\d+%) of it", article) == expected


def test_error_names_the_outcome_whose_genes_are_absent(simulator, two_outcome_study):
    model, X, y = two_outcome_study
    with pytest.raises(InputError, match="of its signature for 'size'") as error:
        validate(model, X.loc[:, simulator.loadings[2] == 0], y)
    assert "--align" not in str(error.value)

"""The commands fit, cv, predict and demo, their errors, and --help."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

from hostfactor import load
from hostfactor.cli.app import app
from tests.support.command_line import read_json, read_tsv, run_command

INPUTS = "x.tsv --samples metadata.csv --outcome status"


def test_fit_and_predict_agree_with_the_estimator(cohort, classifier):
    result = run_command(f"fit {INPUTS} --out model")
    assert "4 factors in 120 samples" in result.stdout
    assert "log values" in result.stderr
    summary = read_json("model/summary.json")
    assert [summary[key] for key in ("n_samples", "n_genes", "n_factors", "seed")] == [120, 400, 4, 0]
    np.testing.assert_allclose(read_tsv("model/loadings.tsv"), classifier.components_.T, atol=1e-3)
    np.testing.assert_allclose(read_tsv("model/scores.tsv"), classifier.transform(cohort.X), atol=1e-3)

    run_command("predict model new.csv.gz --out p.tsv --explain terms.tsv")
    predictions = read_tsv("p.tsv")
    assert list(predictions.reset_index()) == ["sample", "status", "status:sick", "status:well", "far_from_training"]
    np.testing.assert_allclose(predictions.iloc[:, 1:3], classifier.predict_proba(cohort.new_X[:30]), atol=1e-3)
    # The terms refer to the positive class, "sick", and the decision function to the second class.
    log_odds = -load("model").decision_function(cohort.new_X[:30])
    np.testing.assert_allclose(read_tsv("terms.tsv").drop(columns="task").sum(axis=1), log_odds, atol=1e-3)


def test_predict_writes_scores_if_the_model_has_no_outcome():
    run_command("fit x.tsv --out model")
    run_command("predict model/model.npz x.tsv --out p.tsv")
    pd.testing.assert_frame_equal(read_tsv("p.tsv"), read_tsv("model/scores.tsv"))


def test_categorical_and_continuous_outcomes_share_one_fit():
    result = run_command(f"cv {INPUTS} --outcome level --outcome site --folds 3 --jobs 2 --out out")
    assert "'site' are read as class codes" in result.stderr
    metrics = read_json("out/metrics.json")
    assert metrics["status"]["auc"] > 0.9
    assert metrics["level"]["r2"] > 0.8
    assert set(metrics["site"]["classes"]) == {"1", "2", "3"}
    assert 0 < metrics["status"]["training_residual_norm"]["mean"] < metrics["status"]["test_residual_norm"]["mean"]
    run_command("fit x.tsv --samples metadata.csv --outcome site --continuous site --out out")
    assert read_json("out/summary.json")["outcomes"] == {"site": "continuous"}


def test_subject_column_groups_the_folds_by_default():
    metadata = pd.read_csv("metadata.csv").assign(Patient_ID=np.arange(120) // 4)
    metadata.to_csv("metadata.csv", index=False)
    subjects = metadata.set_index("sample")["Patient_ID"]
    for option, is_grouped in (("", True), ("--no-group", False)):
        run_command(f"cv {INPUTS} --folds 3 --out out {option}")
        folds_per_subject = read_tsv("out/predictions.tsv")["fold"].groupby(subjects).nunique()
        assert (folds_per_subject.max() == 1) == is_grouped


def test_subjects_and_batches_are_detected_under_any_column_name(cohort):
    rng = np.random.default_rng(0)
    subjects = np.arange(120) // 2
    batch = subjects % 2
    X = cohort.X * 0.6 + rng.normal(0, 0.7, (60, 400))[subjects] + np.outer(batch, rng.normal(0, 0.8, 400))
    X.T.rename_axis("gene").to_csv("x.tsv", sep="\t")
    columns = {"status": np.where(batch ^ (subjects % 9 == 0), "sick", "well"), "USUBJID": subjects, "kit": batch}
    pd.DataFrame(columns, X.index).rename_axis("sample").to_csv("metadata.csv")
    result = run_command(f"cv {INPUTS} --folds 3 --out out")
    assert result.stderr.count("Samples with the same 'USUBJID' are alike") == 1
    assert read_tsv("out/predictions.tsv")["fold"].groupby(subjects).nunique().max() == 1
    assert "Within its levels the AUC is" in result.stdout
    assert "So status cannot be told apart from 'kit'." in result.stdout


def test_covariate_defines_the_folds_and_is_inferred_if_missing():
    run_command(f"cv {INPUTS} --covariate site --leave-out site --out out")
    assert read_json("out/metrics.json")["status"]["n_folds"] == 3
    assert "inferred from the genes" in run_command("predict out x.tsv --out p.tsv").stderr
    assert "inferred" not in run_command("predict out x.tsv --samples metadata.csv --out p.tsv").stderr


def test_panel_predicts_from_a_file_of_its_genes(cohort):
    run_command(f"fit {INPUTS} --panel-size 10 --out panel")
    cohort.new_X[read_tsv("panel/panel.tsv").index].to_csv("pcr.csv")
    run_command("predict panel pcr.csv --out p.tsv")
    assert np.mean(read_tsv("p.tsv")["status"] == cohort.new_y) > 0.8


def test_rerun_removes_only_stale_results():
    run_command(f"cv {INPUTS} --folds 3 --out out")
    Path("out/notes.txt").write_text("user file")
    run_command(f"fit {INPUTS} --out out")
    assert Path("out/metrics.json").exists()

    saved_model = Path("out/model.npz").read_bytes()
    run_command(f"fit {INPUTS} --n-factors 500 --out out", exit_code=2)
    assert Path("out/model.npz").read_bytes() == saved_model

    run_command("fit x.tsv --out out")
    assert not {"metrics.json", "predictions.tsv", "signature.tsv"} & {path.name for path in Path("out").iterdir()}
    assert Path("out/notes.txt").read_text() == "user file"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.tsv --out out", "absent.tsv"),
        ("fit x.tsv --samples metadata.csv --outcome stauts --out out", "Did you mean 'status'?"),
        (f"fit {INPUTS} --continuous status --out out", "metadata.csv: 'status' has 'well' for sample 's0'"),
        (f"fit {INPUTS} --covariate status --out out", "named more than once"),
        (f"fit {INPUTS} --head tree --out out", "head must be one of"),
        (f"fit {INPUTS} --hyperparameter alpha=1 --out out", "'tpbn_a'"),
        ("fit x.tsv --two-step --out out", "'joint' has no effect without an outcome"),
        ("fit x.tsv --samples metadata.csv --outcome level --head svm --out out", "'head' has no effect"),
        ("fit x.tsv --inference online --max-iter 9 --out out", "'max_iter' has no effect"),
        ("cv x.tsv --out out", "--outcome"),
        (f"cv {INPUTS} --folds 1 --out out", "Invalid value for '--folds'"),
        ("fit x.tsv --label a=b --out out", "but there is none"),
        ("predict x.tsv x.tsv --out p.xlsx", "tables are written as text"),
        ("predict x.tsv x.tsv --out p.tsv", "not a hostfactor model"),
    ],
)
def test_invalid_input_exits_2_and_writes_nothing(command, message):
    assert message in run_command(command, exit_code=2).stderr
    assert not Path("out").exists()


def test_predict_never_overwrites_its_input():
    run_command(f"fit {INPUTS} --out model")
    assert "already an input" in run_command("predict model x.tsv --out x.tsv", exit_code=2).stderr


def test_predict_overwrites_only_previous_predictions():
    run_command(f"fit {INPUTS} --out model")
    original_metadata = Path("metadata.csv").read_bytes()
    for options in ("--out metadata.csv", "--out p.tsv --explain metadata.csv"):
        assert "not an unmodified prediction file" in run_command(f"predict model x.tsv {options}", exit_code=2).stderr
    assert Path("metadata.csv").read_bytes() == original_metadata
    assert not Path("p.tsv").exists()
    run_command("predict model x.tsv --out p.tsv")
    run_command("predict model new.csv.gz --out p.tsv")
    assert len(read_tsv("p.tsv")) == 30


def test_memory_error_exits_1_with_a_remedy(monkeypatch):
    monkeypatch.setattr("hostfactor.pipeline.fit_model", lambda *_: np.empty(2**60, np.uint8))
    assert "Out of memory (Unable to allocate" in run_command(f"fit {INPUTS} --out out", exit_code=1).stderr


def test_help_and_predict_do_not_import_heavy_modules():
    run_command(f"fit {INPUTS} --out model")
    script = "import sys; from hostfactor.cli.app import app; app(standalone_mode=False); print(*sys.modules)"
    forbidden_modules = {"--help": {"numpy", "pandas"}, "predict model x.tsv --out p.tsv": {"numba", "sklearn"}}
    for command, forbidden in forbidden_modules.items():
        modules = subprocess.check_output([sys.executable, "-c", script, *command.split()], encoding="utf-8").split()
        assert "typer" in modules
        assert not forbidden & set(modules)


@pytest.mark.slow
def test_demo_predicts_influenza():
    run_command("demo --out demo")
    assert read_json("demo/metrics.json")["label"]["auc"] > 0.85
    assert load("demo").n_features_in_ == 4147


@pytest.mark.parametrize("command", ["fit", "cv", "validate", "predict"])
def test_help_lists_every_option_once_and_the_common_ones_first(command):
    help_text = re.sub(r"\x1b\[[\d;]*m", "", run_command(f"{command} --help").stdout)  # CI systems force color.
    # An option starts a panel's row, after the border and the asterisk of a required option.
    listed = re.findall(r"^[│|] (?:\*  |   )?(--[\w-]+)", help_text, re.MULTILINE)
    listed.remove("--help")
    parameters = get_command(app).commands[command].params
    declared = [parameter.opts[0] for parameter in parameters if parameter.param_type_name == "option"]
    assert sorted(listed) == sorted(declared)
    assert listed[:2] == ["--out", "--samples"]
    assert "…" not in help_text  # Rich marks truncated text with an ellipsis.

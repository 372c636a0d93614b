"""The report and the network files that the commands write, and `hostfactor report`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hostfactor._inference import replicability
from hostfactor._model.serialization import load_model
from hostfactor._model.tables import UNCERTAINTY_FILES
from hostfactor.bundled import INFLUENZA_DIRECTORY
from hostfactor.cli._results import REPORT_FILES, VALIDATION_FILES
from hostfactor.interpretation import find_networks
from hostfactor.interpretation._gene_sets import Annotation
from hostfactor.report import Report
from hostfactor.report._serialization import load_report_data

# The output of `hostfactor cv` with model format 2, without its report.html. It must not be regenerated.
FORMAT_2_RESULTS = Path(__file__).parent / "results_format_2"


@pytest.fixture
def results_directory(markup_study, tmp_path):
    return shutil.copytree(markup_study.output_directory, tmp_path / "copy")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_table(path):
    return pd.read_csv(path, sep="\t")


def read_report(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def get_input_arguments(study_directory):
    return [study_directory / "expression.tsv.gz", "--samples", study_directory / "samples.tsv"]


def get_first_printed_network(result, directory):
    """Return the row of networks.tsv for the first network in the terminal summary."""
    number = int(re.search(r"network (\d+):", result.stdout)[1])
    return read_table(directory / "networks.tsv").iloc[number - 1]


def test_report_rebuilds_identical_files_from_the_directory_alone(run_cli, results_directory):
    original_files = read_files(results_directory)
    (results_directory / "report.html").unlink()
    (results_directory / "enrichment.tsv").unlink()
    run_cli("report", results_directory)
    assert read_files(results_directory) == original_files


def test_report_opens_a_directory_with_model_format_2(run_cli, tmp_path):
    directory = shutil.copytree(FORMAT_2_RESULTS, tmp_path / "copy")
    result = run_cli("report", directory)

    for name in ("networks.tsv", "enrichment.tsv", "edges.tsv"):
        # A network's name now states its direction, and its table has further columns.
        expected = read_table(FORMAT_2_RESULTS / name)
        expected = expected.drop(columns="name") if name == "networks.tsv" else expected
        pd.testing.assert_frame_equal(read_table(directory / name)[expected.columns], expected, rtol=1e-5)
    gene_sets, expected_gene_sets = (
        [line.split("\t")[2:] for line in (path / "networks.gmt").read_text().splitlines()]
        for path in (directory, FORMAT_2_RESULTS)
    )
    assert gene_sets == expected_gene_sets
    for name in ("annotation.json", "model.npz", "metrics.json", "sample_details.json"):
        assert (directory / name).read_bytes() == (FORMAT_2_RESULTS / name).read_bytes()
    auc = json.loads((directory / "metrics.json").read_bytes())["status"]["auc"]
    assert f"status, over 2 folds: AUC {auc:.3g}" in result.stdout
    page = read_report(directory)
    assert f"the AUC was {auc:.3f}" in page
    assert "planted pathway" in page
    assert re.search("are higher in (sick|well) than in", page)
    assert "may reflect site" in page
    assert "adjusted for sex" in page


def test_gene_effects_of_a_directory_with_model_format_2_are_on_the_log_scale():
    model = load_model(FORMAT_2_RESULTS)
    data = load_report_data(FORMAT_2_RESULTS, model, Annotation())
    labels, sexes = (pd.factorize(np.array(column.values))[0] for column in data.samples.outcomes + data.adjustments)
    design = np.column_stack([labels, sexes, np.ones(len(labels))])
    expected = np.linalg.lstsq(design, data.gene_values.standardized * model.gene_sds)[0][0]
    # The tests also have a random intercept per subject, so they differ a little from least squares.
    np.testing.assert_allclose(np.abs(data.associations.outcomes[0].genes.effect[0]), np.abs(expected), atol=0.15)


def test_report_matches_samples_by_id_in_a_reordered_table(run_cli, results_directory):
    original_files = read_files(results_directory)
    for name in ("scores.tsv", "predictions.tsv"):
        header, *rows = (results_directory / name).read_text().splitlines(keepends=True)
        (results_directory / name).write_text("".join([header, *rows[::-1]]))
    run_cli("report", results_directory)
    assert (results_directory / "report.html").read_bytes() == original_files["report.html"]

    (results_directory / "scores.tsv").write_bytes(original_files["scores.tsv"].replace(b"s7\t", b"other\t"))
    result = run_cli("report", results_directory, exit_code=2)
    assert "scores.tsv has changed since the fit: it lacks 's7'" in result.stderr


def test_new_gene_sets_replace_the_previous_ones_and_keep_the_fit(run_cli, results_directory, tmp_path):
    original_files = read_files(results_directory)
    edges = read_table(results_directory / "edges.tsv")
    genes = edges.query("source == 'factor_1' and interaction == 'up'")["target"][:20]
    (tmp_path / "new.gmt").write_text("\t".join(["NEW", "my pathway", *genes]))
    run_cli("report", results_directory, "--gene-sets", tmp_path / "new.gmt")
    assert set(read_table(results_directory / "enrichment.tsv")["term"]) == {"NEW"}
    assert "1. my pathway" in read_report(results_directory)
    assert set(find_networks(results_directory).terms["term"]) == {"NEW"}
    for name in ("model.npz", "metrics.json", "scores.tsv"):
        assert (results_directory / name).read_bytes() == original_files[name]


def test_network_files_escape_spreadsheet_formulas(markup_study):
    for name in ("enrichment.tsv", "networks.tsv", "networks.gmt", "edges.tsv"):
        cells = (markup_study.output_directory / name).read_text().replace("\n", "\t").split("\t")
        assert any(cell.startswith(("'=", "'@")) for cell in cells)
        assert not any(cell.startswith(("=", "@")) for cell in cells)


def test_failed_report_keeps_the_new_model_and_no_stale_files(run_cli, markup_study, results_directory, monkeypatch):
    monkeypatch.setattr(Report, "html", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_cli("fit", markup_study.expression_path, "--out", results_directory)
    assert load_model(results_directory).outcomes == []
    assert not read_files(results_directory).keys() & {*REPORT_FILES, *VALIDATION_FILES}
    monkeypatch.undo()
    run_cli("report", results_directory)
    assert "No outcome was given" in read_report(results_directory)


@pytest.mark.parametrize("option", ["--gene-sets", "--gene-table", "--network-rule"])
def test_invalid_annotation_is_rejected_before_the_fit(run_cli, markup_study, tmp_path, option):
    invalid_path = tmp_path / "invalid.txt"
    invalid_path.write_text("id,symbol\nother,A\n")
    result = run_cli("fit", *markup_study.arguments, option, invalid_path, "--out", tmp_path / "out", exit_code=2)
    assert "invalid.txt" in result.stderr
    assert "Fitting" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_report_rejects_a_directory_without_results(run_cli, tmp_path):
    assert "model.npz: cannot read a model" in run_cli("report", tmp_path, exit_code=2).stderr


def test_report_imports_no_fitting_or_rendering_library(results_directory):
    script = "import sys; from hostfactor.cli.app import app; app(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", script, "report", results_directory]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {"jinja2", "vl_convert", "sklearn", "numba", "scipy.stats"} & set(modules) == {"jinja2"}


@pytest.mark.slow
def test_leading_network_of_the_demo_is_a_small_interferon_network(demo_study):
    directory = demo_study.directory
    leading_network = get_first_printed_network(demo_study.result, directory)
    assert "interferon" in leading_network["name"]
    terms = read_table(directory / "enrichment.tsv").set_index("factor").loc[[leading_network["factor"]]]
    assert terms["q"][terms["name"].str.contains("interferon")].min() < 1e-15
    association = read_table(directory / "associations.tsv").set_index("factor").loc[leading_network["factor"]]
    assert association["direction"] == "higher in symptomatic than in asymptomatic"
    # The atlas divides the interferon response among three networks.
    assert 20 < leading_network["n_up"] + leading_network["n_down"] < 200
    assert pd.isna(leading_network["follows"])

    networks = read_table(directory / "networks.tsv")
    sex_networks = networks.dropna(subset="follows").query("follows.str.contains('sex')")
    assert ["RPS4Y1" in genes for genes in sex_networks["top_genes"]] == [True]
    flag_lines = [line for line in demo_study.result.stderr.splitlines() if "may reflect" in line]
    assert max(len(re.findall(r"\d+", line)) for line in flag_lines) <= 8
    assert (directory / "report.html").stat().st_size < 3e6
    expected_columns = ["factor", "direction", "term", "name", "overlap", "p", "q", "genes"]
    assert list(read_table(directory / "enrichment.tsv"))[:8] == expected_columns
    assert json.loads((directory / "summary.json").read_bytes())["n_factors"] == len(networks)


@pytest.mark.slow
def test_active_tuberculosis_is_predicted_by_inflammation(run_cli, shared_data, tmp_path):
    arguments = get_input_arguments(shared_data / "sets" / "tb_rnaseq_4cohorts")
    run_cli("fit", *arguments, "--outcome", "label", "--out", tmp_path)
    top_factors = read_table(tmp_path / "networks.tsv").nlargest(3, "share:label:PTB")["factor"]
    terms = read_table(tmp_path / "enrichment.tsv")
    terms = terms[terms["factor"].isin(top_factors) & (terms["q"] < 0.01)]
    assert terms["name"].str.contains("interferon|inflammat").any()


@pytest.mark.slow
@pytest.mark.parametrize(("options", "max_halves_per_subject"), [([], 1), (["--no-group"], 2)])
def test_split_halves_keep_subjects_together_without_an_outcome(
    run_cli, tmp_path, monkeypatch, options, max_halves_per_subject
):
    sample_ids_by_half = []
    fit_half_loadings = replicability._fit_half_loadings

    def record_half(data, *arguments):
        sample_ids_by_half.append(data.views[0].get_sample_ids(arguments[-1]))
        return fit_half_loadings(data, *arguments)

    monkeypatch.setattr(replicability, "_fit_half_loadings", record_half)
    run_cli("fit", *get_input_arguments(INFLUENZA_DIRECTORY), *options, "--out", tmp_path)
    metadata = pd.read_csv(INFLUENZA_DIRECTORY / "samples.tsv", sep="\t", index_col=0)
    subjects = pd.concat(metadata.loc[sample_ids, "subject"].drop_duplicates() for sample_ids in sample_ids_by_half)
    assert subjects.value_counts().max() == max_halves_per_subject


@pytest.mark.slow
def test_leading_network_of_breast_cancer_is_the_estrogen_response(run_cli, shared_data, tmp_path):
    directory = shared_data / "sets" / "breast_vdx"
    arguments = [*get_input_arguments(directory), "--gene-table", directory / "genes.tsv"]
    result = run_cli("fit", *arguments, "--outcome", "label", "--out", tmp_path)
    leading_network = get_first_printed_network(result, tmp_path)
    assert leading_network["name"].startswith("estrogen response")
    assert "ESR1" in leading_network["top_genes"]


@pytest.mark.slow
def test_gibbs_fit_adds_traces_and_intervals_that_a_later_fit_removes(run_cli, markup_study, results_directory):
    gibbs_options = ["--inference", "gibbs", "--n-burnin", 10, "--n-draws", 20, "--n-chains", 2]
    run_cli("fit", *markup_study.arguments, *gibbs_options, "--out", results_directory)
    assert read_files(results_directory).keys() >= set(UNCERTAINTY_FILES)
    assert "Trace: " in read_report(results_directory)
    run_cli("fit", *markup_study.arguments, "--out", results_directory)
    assert not read_files(results_directory).keys() & set(UNCERTAINTY_FILES)


def test_fit_reports_a_previous_cross_validation_but_not_an_unrelated_file(run_cli, markup_study, results_directory):
    assert "over 2 folds" in run_cli("fit", *markup_study.arguments, "--out", results_directory).stdout
    (results_directory / "metrics.json").write_text('{"unrelated": 1}')
    run_cli("fit", *markup_study.arguments, "--seed", 1, "--out", results_directory)
    assert "Accuracy has not been measured" in read_report(results_directory)

"""Every reported log value and effect, compared with what the raw input values give."""

import base64
import json
import re
import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, load
from hostfactor.interpretation import find_networks
from tests.support.command_line import read_text, read_tsv, run_command

pytestmark = pytest.mark.filterwarnings("ignore:Each sample is read|.*are absent|.*lack the view")

DESIGNS = [
    ("counts",),
    ("counts", "logs", "logs"),
    pytest.param(("logs",), marks=pytest.mark.slow),
    pytest.param(("counts", "counts", "counts"), marks=pytest.mark.slow),
    pytest.param(("logs", "logs", "logs"), marks=pytest.mark.slow),
]


class Study(NamedTuple):
    X: pd.DataFrame  # The raw values.
    logs: pd.DataFrame  # Their log2 values at equal depth.
    y: pd.Series
    cohorts: pd.Series

    def center_logs(self):
        return self.logs - self.logs.groupby(self.cohorts).transform("mean")


def draw_study(simulator, data_formats):
    """Draw a cohort per format. In counts, a few genes take most reads, so that the others are under 3 per million."""
    tables = []
    log_tables = []
    labels = []
    for number, data_format in enumerate(data_formats, 1):
        logs, y = simulator.draw_cohort(60, number, prevalence=0.3 + 0.1 * number, platform=number, offset_sd=0.5)
        logs += 2
        X = logs
        if data_format == "counts":
            logs.iloc[:, -20:] += 16
            X = simulator.draw_counts(logs, seed=number)
            log_counts = np.log2(1 + X)
            depths = (log_counts - log_counts.mean()).iloc[:, 200:].median(axis=1)
            logs = log_counts.sub(depths, axis=0)
        tables.append(X)
        log_tables.append(logs)
        labels.append(y)
    y = pd.concat(labels)
    cohorts = pd.Series(np.repeat([f"c{index}" for index in range(len(tables))], 60), y.index, name="cohort")
    return Study(pd.concat(tables), pd.concat(log_tables), y, cohorts)


def run_fit(study, directory, options=""):
    study.X.T.rename_axis("gene").to_csv(directory / "X.tsv", sep="\t")
    pd.concat([study.y, study.cohorts], axis=1).rename_axis("sample").to_csv(directory / "samples.tsv", sep="\t")
    if study.cohorts.nunique() > 1:
        options += " --cohort cohort"
    run_command(
        f"fit {directory}/X.tsv --samples {directory}/samples.tsv --outcome status --out {directory}/out {options}"
    )
    return directory / "out"


def read_report_gene_means(directory):
    """Read each gene's mean per class from the data that the report embeds."""
    html = read_text(directory / "report.html")
    encoded = re.search(r'id="search-index">(.*?)</script>', html, re.DOTALL)[1]
    genes = json.loads(zlib.decompress(base64.b64decode(encoded), wbits=zlib.MAX_WBITS + 32))
    means = pd.DataFrame({group["name"]: group["statistics"]["mean"] for group in genes["groups"]}, genes["ids"])
    return means / 100, genes


def compute_slope(reported, expected):
    return np.sum(reported * expected) / np.sum(expected**2)


@pytest.fixture(scope="module", params=DESIGNS, ids="+".join)
def study(simulator, request):
    return draw_study(simulator, request.param)


@pytest.fixture(scope="module")
def results(study, tmp_path_factory):
    return run_fit(study, tmp_path_factory.mktemp("fit"))


def test_loadings_are_log2_changes_per_score_sd(study, results):
    loadings = read_tsv(results / "loadings.tsv")
    scores = read_tsv(results / "scores.tsv").loc[study.y.index]
    scores -= scores.groupby(study.cohorts).transform("mean")
    expected = np.linalg.lstsq(scores, study.center_logs()[loadings.index])[0].T
    assert compute_slope(loadings.to_numpy(), expected) == pytest.approx(1, abs=0.1)

    components = pd.DataFrame(load(results / "model.npz").components_.T, study.X.columns, loadings.columns)
    np.testing.assert_allclose(components.loc[loadings.index], loadings, atol=1e-3)
    edges = pd.read_csv(results / "edges.tsv", sep="\t")
    edge_loadings = [loadings.loc[gene, factor] for gene, factor in zip(edges["target"], edges["source"], strict=True)]
    np.testing.assert_allclose(edges["effect"], edge_loadings, atol=2e-3)


def test_signature_applies_to_log2_values(study, results):
    signature = pd.read_csv(results / "signature.tsv", sep="\t", index_col="gene")
    np.testing.assert_allclose(signature["mean"], study.logs.mean()[signature.index], atol=0.1)
    eta = pd.Series(load(results / "model.npz").decision_function(study.X), study.y.index)
    eta -= eta.groupby(study.cohorts).transform("mean")
    weighted_logs = study.center_logs()[signature.index] @ signature["weight"]
    assert compute_slope(weighted_logs, eta) == pytest.approx(1, abs=0.05)


def test_report_shows_log2_values_and_effects(study, results):
    means, genes = read_report_gene_means(results)
    class_means = study.logs.groupby([study.y, study.cohorts]).mean()[means.index]
    fold_changes = (class_means.loc["sick"] - class_means.loc["healthy"]).mean()
    is_strong = fold_changes.abs() > 0.7
    assert compute_slope((means["sick"] - means["healthy"])[is_strong], fold_changes[is_strong]) == pytest.approx(
        1, abs=0.1
    )
    np.testing.assert_allclose(means["healthy"], class_means.loc["healthy"].mean(), atol=0.25)

    memberships = genes["memberships"]
    loadings = read_tsv(results / "loadings.tsv").to_numpy()
    effects = loadings[memberships["genes"], memberships["factors"]]
    assert memberships["directions"] == np.where(effects > 0, "up", "down").tolist()
    np.testing.assert_allclose(find_networks(results).memberships["effect"], effects, atol=0.006)


def test_imputed_values_match_the_hidden_ones(study, results):
    model = load(results / "model.npz")
    hidden_genes = study.X.columns[:10]
    incomplete_X = study.X.astype(float)
    incomplete_X[hidden_genes] = np.nan
    values, lower, upper = (table[hidden_genes] for table in model.impute(incomplete_X))
    if study.cohorts.nunique() == 1:
        # The values are in each sample's own units, which for counts include its depth.
        expected = study.X[hidden_genes]
    else:
        expected = model.impute(study.X).values[hidden_genes]
        centered = expected - expected.groupby(study.cohorts).transform("mean")
        assert compute_slope(centered.to_numpy(), study.center_logs()[hidden_genes].to_numpy()) == pytest.approx(
            1, abs=0.1
        )
        np.testing.assert_allclose(expected.mean(), study.logs[hidden_genes].mean(), atol=0.1)
    assert np.mean((lower <= expected) & (expected <= upper)) == pytest.approx(0.9, abs=0.05)
    assert np.median(values / expected) == pytest.approx(1, abs=0.05)


def evaluate_formula(formula, X):
    namespace = {"log2": np.log2, "X": X.astype(float)}
    source = re.sub(r"\[(.*?)\]", r"X['\1']", formula).replace("^", "**").replace("x(v) =", "x = lambda v:")
    for step in source.split("; "):
        exec(step, namespace)
    return namespace["score"]


def test_panel_formula_reproduces_the_score_from_raw_values(study, tmp_path):
    directory = run_fit(study, tmp_path, "--panel-size 10")
    table = read_tsv(directory / "panel.tsv")
    eta = load(directory / "model.npz").decision_function(study.X)
    for cohort in study.cohorts.unique():
        column = "formula" if study.cohorts.nunique() == 1 else f"formula(status:sick in {cohort})"
        is_in_cohort = study.cohorts == cohort
        scores = evaluate_formula(table[column].iloc[0], study.X[is_in_cohort])
        # Ten genes can make a sample look most like another cohort, on whose scale the model then reads it.
        assert np.mean(np.abs(scores - eta[is_in_cohort]) < 5e-3) > (0.85 if study.cohorts.nunique() > 1 else 0.999)

    weights = table["status:sick"].dropna()
    np.testing.assert_allclose(table["mean"].dropna(), study.logs.mean()[weights.index], atol=0.25)
    centered_eta = eta - pd.Series(eta, study.y.index).groupby(study.cohorts).transform("mean")
    assert compute_slope(study.center_logs()[weights.index] @ weights, centered_eta) == pytest.approx(1, abs=0.15)


def test_pooling_runs_no_detector_on_its_own_values(simulator):
    """Deep counts have logs in the range of Ct values, which a detector would find ambiguous."""
    study = draw_study(simulator, ("logs", "logs"))
    logs = 26 + (study.logs - 10) / 3
    model = FactorClassifier().fit(np.rint(2**logs), study.y, cohorts=study.cohorts)
    np.testing.assert_allclose(model.signature()["mean"], logs.mean(), atol=0.1)


@pytest.mark.slow
def test_tuberculosis_fold_changes_match_the_counts(shared_data, tmp_path):
    source = shared_data / "sets" / "tb_rnaseq_4cohorts"
    run_command(
        f"fit {source}/expression.tsv.gz --samples {source}/samples.tsv --outcome label --label TB=PTB "
        f"--label other=* --cohort cohort --out {tmp_path}"
    )
    counts = read_tsv(source / "expression.tsv.gz")
    metadata = read_tsv(source / "samples.tsv")
    genes = ["BATF2", "GBP5", "FCGR1A", "SERPING1"]
    logs = np.log2(1 + counts.loc[genes] / counts.sum() * counts.sum().median()).T
    class_means = logs.groupby([metadata["label"] == "PTB", metadata["cohort"]]).mean()
    fold_changes = (class_means.loc[True] - class_means.loc[False]).mean()
    means, _ = read_report_gene_means(tmp_path)
    np.testing.assert_allclose((means["TB"] - means["other"])[genes], fold_changes, rtol=0.2)

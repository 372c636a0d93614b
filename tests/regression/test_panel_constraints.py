"""The selection of a panel's genes: the user's constraints, and the preference for genes that other assays measure."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from hostfactor import FactorClassifier, InputError, cross_validate, load
from hostfactor._io.gene_lists import read_gene_list
from hostfactor.cli.app import app

N_GENES = 200
MARKERS = [f"G{index}" for index in range(30)]


def simulate_counts(seed, n_samples=80, marker_levels=7.0):
    """Return counts whose first 30 genes follow the class equally, and the classes."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_samples) % 2
    levels = np.linspace(8, 16, N_GENES)
    levels[:30] = marker_levels
    logs = levels + rng.normal(0, 0.2, (n_samples, N_GENES))
    activity = y + rng.normal(0, 0.3, n_samples)
    logs[:, :30] += activity[:, None] * np.resize([1, -1], 30) + rng.normal(0, 0.4, (n_samples, 30))
    counts = rng.poisson(2**logs * rng.lognormal(0, 0.4, (n_samples, 1)))
    return pd.DataFrame(counts, [f"s{seed}_{row}" for row in range(n_samples)]).add_prefix("G", axis=1), y


def list_panel_genes(model):
    """Return the genes that have a weight, and the reference genes."""
    weights = model.signature()["weight"].droplevel("task")
    return set(weights.index[weights != 0]), set(model.model_.reference_weights)


@pytest.fixture(scope="module")
def study():
    return simulate_counts(0)


def test_included_genes_are_kept_even_beyond_the_feature_selection(study):
    model = FactorClassifier(panel_size=6, max_genes=40, panel_include=["g150", "G3"]).fit(*study)
    signal_genes, reference_genes = list_panel_genes(model)
    assert {"G150", "G3"} < signal_genes
    assert len(signal_genes | reference_genes) == 6


def test_panel_without_signal_follows_the_constraints():
    X = pd.DataFrame(np.random.default_rng(0).normal(8, 1, (40, 12))).add_prefix("G", axis=1)
    with pytest.warns(UserWarning, match="No factor and no direct gene effect"):
        model = FactorClassifier(panel_size=6, panel_exclude=["G0"], panel_include=["G9"]).fit(X, np.arange(40) % 2)
    assert "G9" in model.model_.modeled_genes
    np.testing.assert_allclose(model.predict_proba(X.drop(columns="G0")), 0.5, atol=0.01)


def test_excluded_genes_are_neither_signal_nor_reference(study):
    default_genes = set.union(*list_panel_genes(FactorClassifier(panel_size=6).fit(*study)))
    model = FactorClassifier(panel_size=6, panel_exclude={*default_genes, "XIST"}).fit(*study)
    assert default_genes.isdisjoint(set.union(*list_panel_genes(model)))
    assert "1 gene of panel_exclude could not be found in the data: 'XIST'." in model.notices_
    assert model.score(*simulate_counts(1)) > 0.8


def test_candidates_supply_the_signal_and_the_references(study):
    model = FactorClassifier(panel_size=10, panel_candidates="G0, G1, G2, G170, G180").fit(*study)
    assert list_panel_genes(model)[1] == {"G170", "G180"}
    assert {"G0", "G1", "G2"} <= list_panel_genes(model)[0] <= {"G0", "G1", "G2", "G170", "G180"}


@pytest.mark.parametrize("is_logged", [False, True])
def test_reference_genes_alone_normalize_a_sample(study, is_logged, tmp_path):
    X, y = study
    X = np.log2(X.div(X.sum(axis=1), axis=0) * 1e6) if is_logged else X
    FactorClassifier(panel_size=7, reference_genes=["G100", "G120", "G140"]).fit(X, y).save(tmp_path / "model.npz")
    model = load(tmp_path)
    signal_genes, reference_genes = list_panel_genes(model)
    assert reference_genes == {"G100", "G120", "G140"} == set(model.reference_genes)
    assert len(signal_genes) == 4
    measured = X[sorted(signal_genes | reference_genes)]
    diluted = measured - 1 if is_logged else measured / 2
    np.testing.assert_allclose(model.decision_function(diluted), model.decision_function(X), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"panel_size": None, "panel_include": ["G1"]}, "Only a panel uses 'panel_include'"),
        ({"panel_include": ["XIST"]}, "panel_include names 'XIST', which the data do not have"),
        ({"reference_genes": ["XIST"]}, "reference_genes names 'XIST'"),
        ({"panel_candidates": ["XIST"]}, "panel_candidates names 'XIST'"),
        ({"panel_candidates": []}, "must be a list of genes"),
        ({"panel_include": ["G1"], "panel_exclude": ["g1"]}, "'G1' is in both panel_include and panel_exclude"),
        ({"panel_include": MARKERS[:5]}, "panel_size must be at least 7, for 2 reference genes and 5 other genes"),
        ({"panel_candidates": ["G1"], "panel_exclude": ["G1"]}, "leave no gene"),
    ],
)
def test_impossible_constraints_are_rejected(study, settings, message):
    with pytest.raises(InputError, match=message):
        FactorClassifier(**{"panel_size": 6} | settings).fit(*study)


def test_genes_of_low_counts_are_avoided():
    X, y = simulate_counts(0, marker_levels=np.repeat([2.0, 9.0], 15))
    X.iloc[:, :15] *= 1 + 2 * y[:, None] * np.resize([1, 0], 15)
    X.iloc[:, 30:] *= 20
    signal_genes, _ = list_panel_genes(FactorClassifier(panel_size=7).fit(X, y))
    assert signal_genes <= set(MARKERS[15:])


def test_gene_whose_effect_is_in_one_cohort_is_avoided():
    (first, y), (second, _) = simulate_counts(0), simulate_counts(1)
    first["G50"] *= 1 + 30 * y
    X = pd.concat([first, second])
    model = FactorClassifier(panel_size=5).fit(X, np.tile(y, 2), cohorts=np.repeat(["a", "b"], len(y)))
    assert list_panel_genes(model)[0] <= set(MARKERS)


@pytest.mark.slow
def test_cross_validation_skips_the_sizes_that_cannot_hold_the_included_genes(study):
    estimator = FactorClassifier(panel_size=15, panel_include=MARKERS[:12])
    metrics = cross_validate(estimator, *study, n_folds=2, jobs=1).metrics["y"]
    assert list(metrics["by_panel_size"]) == ["15", "20", "30", "50", "all"]
    assert metrics["by_panel_size"]["15"]["auc"] == metrics["auc"] > 0.9


@pytest.mark.parametrize("text", ["G1\nG2\n", "Gene Symbol\tnote\nG1\tx\n\nG2\ty\n", "G1, G2", '"gene"\n"G1"\n"G2"\n'])
def test_gene_list_files(tmp_path, text):
    (tmp_path / "genes.txt").write_text(text)
    assert read_gene_list(tmp_path / "genes.txt") == ["G1", "G2"]


def test_command_line_takes_genes_and_files(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = study
    X.T.rename_axis("gene").to_csv("counts.csv")
    pd.Series(y, X.index.rename("sample"), name="case").to_csv("samples.csv")
    (tmp_path / "candidates.txt").write_text("\n".join(MARKERS[:3]))
    command = (
        "fit counts.csv --samples samples.csv --outcome case --out out --panel-size 8 --panel-include G20 "
        "--panel-candidates candidates.txt --panel-exclude G0 --reference-genes G100,G120"
    )
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 0, result.output
    assert list_panel_genes(load("out")) == ({"G1", "G2", "G20"}, {"G100", "G120"})


def test_partial_fit_applies_the_constraints(study):
    model = FactorClassifier(panel_size=6, max_genes=40, panel_include=["G150"], reference_genes=["G100", "G120"])
    signal_genes, reference_genes = list_panel_genes(model.partial_fit(*study))
    assert "G150" in signal_genes
    assert reference_genes == {"G100", "G120"}

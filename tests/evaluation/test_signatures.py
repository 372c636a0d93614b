"""Published signatures: their files, their scores, and their comparison with the model."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival, InputError, cross_validate, validate
from hostfactor._data.gene_lookup import find_features
from hostfactor._data.signatures import Signature
from hostfactor._io.signatures import read_signatures
from hostfactor.report import validation_report

GENES = ["GBP5", "DUSP3", "KLF2", "DDX58", *(f"G{index}" for index in range(76))]
SWEENEY = ["GBP5", "DUSP3", "-KLF2"]
SIGNS = {"GBP5": 1.0, "DUSP3": 1.0, "KLF2": -1.0}


def make_cohort(seed, n_samples=60):
    """Return logs, the labels, and the activity of the network that determines the labels and the first 20 genes."""
    rng = np.random.default_rng(seed)
    activity = rng.standard_normal(n_samples)
    loadings = np.zeros(len(GENES))
    loadings[:20] = 0.5 * np.resize([1, 1, -1, -1], 20)
    values = np.linspace(6, 12, len(GENES)) + np.outer(activity, loadings) + rng.normal(0, 0.6, (n_samples, len(GENES)))
    X = pd.DataFrame(values, [f"s{seed}_{index}" for index in range(n_samples)], GENES)
    y = pd.Series(np.where(activity + rng.normal(0, 0.5, n_samples) > 0, "TB", "healthy"), X.index, name="status")
    return X, y, activity


def compute_sweeney(X):
    return (X["GBP5"] + X["DUSP3"]) / 2 - X["KLF2"]


@pytest.fixture(scope="module")
def model():
    X, y, _ = make_cohort(0)
    return FactorClassifier().fit(X, y)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.gmt", "S_UP\tna\tGBP5\tDUSP3\nS_DN\tna\tKLF2\n"),
        ("a.GMT", "S.down\t\tKLF2\t\nS.up\t\tGBP5\tDUSP3\n"),
        ("a.gmt", "S\tSweeney 2016\tGBP5\tDUSP3\t-KLF2\n"),
        ("S.csv", "Gene Symbol;Direction\nGBP5;Up\nDUSP3;up\n\nKLF2;Down\n"),
        ("a.tsv", "signature\tgene\tdirection\tweight\nS\tGBP5\t1\tNA\n\tDUSP3\t1\tNA\n\tKLF2\t-1\tNA\n"),
        ("S.txt", "gene\nGBP5\nDUSP3\n-KLF2\n"),
    ],
)
def test_each_file_layout_gives_the_same_signature(tmp_path, file_name, text):
    (tmp_path / file_name).write_text(text)
    assert read_signatures(tmp_path / file_name) == [Signature(name="S", weights=SIGNS, is_weighted=False)]


@pytest.mark.parametrize(
    "source",
    ["S=GBP5,DUSP3,-KLF2", [" S = +GBP5, DUSP3, − KLF2,"], {"S": SWEENEY}, {"S": "GBP5;DUSP3;-KLF2"}],
)
def test_each_notation_gives_the_same_signature(source):
    assert read_signatures(source) == [Signature(name="S", weights=SIGNS, is_weighted=False)]


@pytest.mark.parametrize(
    "text",
    [
        "gene,coefficient\n(Intercept),3\nGBP5,1.227\nKLF2,-0.5\n",
        "GENE;Weight\nGBP5;1,227\nKLF2;−0,5\n",
        "gene,weight,direction\nGBP5,1.227,risk\nKLF2,0.5,protective\n",
        "gene,weight,direction\nGBP5,1.227,1\nKLF2,-0.5,-1\n",
        '"","beta"\n"GBP5",1.227\n"KLF2",-0.5\n',
    ],
)
def test_tables_of_weights(tmp_path, text):
    (tmp_path / "S.csv").write_text(text, encoding="utf-8")
    weights = {"GBP5": 1.227, "KLF2": -0.5}
    expected = [Signature(name="S", weights=weights, is_weighted=True)]
    assert read_signatures(tmp_path / "S.csv") == expected == read_signatures({"S": pd.Series(weights)})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.gmt", "neither a file nor of the form"),
        ("S=GBP5,-GBP5", "'GBP5' both up and down"),
        (["S=GBP5", "S=KLF2"], "Several signatures are named 'S'"),
        ({"GBP5": 1.0}, "For one weighted signature"),
        ({"S": {"GBP5": np.nan}}, "not a finite number"),
        (pd.DataFrame({"gene": ["GBP5"], "direction": ["sideways"]}), "direction of 'GBP5' is 'sideways'"),
        (pd.DataFrame({"gene": ["GBP5"], "logFC": [1.0]}), "needs a column 'gene', with 'weight' or 'direction'"),
    ],
)
def test_invalid_signatures_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        read_signatures(source)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=12))
def test_unweighted_score_is_mean_of_measured_up_genes_minus_that_of_down_genes(genes):
    is_up, is_measured = np.array(genes).T
    signature = Signature.from_signed_genes("S", [f"{'' if up else '-'}G{index}" for index, up in enumerate(is_up)])
    values = np.arange(len(genes)) ** 2.0
    means = [values[mask].mean() if mask.any() else 0 for mask in (is_up & is_measured, ~is_up & is_measured)]
    assert values @ signature.compute_coefficients(is_measured) == pytest.approx(means[0] - means[1])


def test_genes_are_found_under_other_ids():
    features = ["ENSG00000154451.15", "klf2", "probe1", "probe2", "RIGI"]
    symbols = {"probe1": "DUSP3", "probe2": "DUSP3"}
    matches = find_features(["GBP5", "KLF2", "DUSP3", "DDX58", "XIST"], features, symbols)
    assert list(matches.values()) == [features[:1], ["klf2"], ["probe1", "probe2"], ["RIGI"], []]


def test_validation_compares_on_the_same_samples_in_each_cohort(model):
    X_a, y_a, _ = make_cohort(1)
    X_b, y_b, _ = make_cohort(2)
    signatures = {"Sweeney": SWEENEY, "weighted": {"GBP5": 2, "KLF2": -0.5}, "absent": ["XIST"]}
    X = {"a": X_a, "b": X_b.drop(columns="DUSP3")}
    validation = validate(model, X, {"a": y_a, "b": y_b}, signatures=signatures)
    table = validation.comparisons.set_index(["signature", "cohort"])
    assert table.loc[("Sweeney", "a"), "auc"] == pytest.approx(roc_auc_score(y_a == "TB", compute_sweeney(X_a)))
    assert table.loc[("Sweeney", "b"), "auc"] == pytest.approx(roc_auc_score(y_b == "TB", X_b["GBP5"] - X_b["KLF2"]))
    weighted_auc = roc_auc_score(y_b == "TB", 2 * X_b["GBP5"] - 0.5 * X_b["KLF2"])
    assert table.loc[("weighted", "b"), "auc"] == pytest.approx(weighted_auc)
    assert table.loc["Sweeney", "absent_genes"].to_dict() == {"all": "DUSP3", "a": "", "b": "DUSP3"}
    assert table.loc["absent", "auc"].isna().all()

    metrics = validation.metrics["status"]
    rows = table.loc["Sweeney"]
    assert rows["model_auc"].tolist() == pytest.approx([metrics["auc"], *(metrics["cohorts"][c]["auc"] for c in "ab")])
    assert rows["difference"].to_numpy() == pytest.approx((rows["model_auc"] - rows["auc"]).to_numpy())
    assert np.all((rows["difference_lower"] < rows["difference"]) & (rows["difference"] < rows["difference_upper"]))
    assert "The model against published signatures: status" in validation_report(validation).charts
    json.dumps(validation.metrics, allow_nan=False)


def test_interval_of_the_difference_is_paired(model):
    X, y, _ = make_cohort(1)
    weights = model.signature()["weight"].droplevel("task")
    (row,) = validate(model, X, y, signatures={"copy": weights}).comparisons.itertuples()
    assert row.auc_upper - row.auc_lower > 0.1
    assert [row.difference_lower, row.difference_upper] == pytest.approx([0, 0], abs=0.01)


def test_counts_are_normalized_by_library_size(model):
    X, y, _ = make_cohort(1)
    counts = np.round(2**X * np.where(y == "TB", 2, 16)[:, None])
    auc = validate(model, counts, y, signatures="S=GBP5,DUSP3").comparisons["auc"].item()
    assert auc == pytest.approx(roc_auc_score(y == "TB", X["GBP5"] + X["DUSP3"]), abs=0.04)


def test_high_score_indicates_the_positive_class_unless_the_table_names_another(model):
    X, y, _ = make_cohort(1)
    table = pd.DataFrame({"gene": list(SIGNS), "direction": [-1, -1, 1]})
    unnamed = validate(model, X, y, signatures=table)
    named = validate(model, X, y, signatures=table.assign(high_score_means="Healthy"))
    assert [unnamed.comparisons["class"].item(), named.comparisons["class"].item()] == ["TB", "healthy"]
    assert named.comparisons["auc"].item() == pytest.approx(1 - unnamed.comparisons["auc"].item())
    assert "signature_reversed" in [diagnostic.code for diagnostic in unnamed.diagnostics]
    assert "signature_reversed" not in [diagnostic.code for diagnostic in named.diagnostics]


def test_cross_validation_compares_within_the_folds_of_the_model():
    X, y, _ = make_cohort(0)
    validation = cross_validate(FactorClassifier(), X, y, n_folds=3, jobs=1, signatures={"Sweeney": SWEENEY})
    (row,) = validation.comparisons.itertuples()
    folds = validation.predictions["fold"].to_numpy()
    fold_aucs = [roc_auc_score(y[folds == fold] == "TB", compute_sweeney(X)[folds == fold]) for fold in (1, 2, 3)]
    assert row.auc == pytest.approx(np.mean(fold_aucs), abs=0.002)
    assert row.model_auc == validation.metrics["status"]["auc"]


@pytest.mark.parametrize("estimator_class", [FactorRegressor, FactorSurvival])
def test_continuous_and_survival_outcomes_use_the_concordance(estimator_class):
    X, _, activity = make_cohort(0)
    y = activity if estimator_class is FactorRegressor else {"time": np.exp(-activity), "event": np.ones(len(X), bool)}
    table = validate(estimator_class().fit(X, y), X, y, signatures={"Sweeney": SWEENEY}).comparisons
    scores = compute_sweeney(X).to_numpy()
    expected = np.mean((scores[:, None] > scores)[activity[:, None] > activity])
    assert table["c_index"].item() == pytest.approx(expected)


def test_signatures_without_any_measured_gene_are_rejected_before_the_folds():
    X, y, _ = make_cohort(0)
    with pytest.raises(InputError, match="none of the signatures' genes, 'XIST'"):
        cross_validate(FactorClassifier(), X, y, jobs=1, signatures="S=XIST")

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorModel, InputError, cross_validate, validate
from hostfactor.report import make_report

pytestmark = pytest.mark.filterwarnings("ignore:.*lack the view")


def shift_genes(table):
    """Add an offset to each gene, which is the same for all tables of one width."""
    return table + np.random.default_rng(0).normal(0, 3, table.shape[1])


def get_complete_training_views(omics):
    return {"large": omics.X["large"], "small": omics.complete_views["small"][:150]}


def test_both_views_contribute_to_the_prediction(omics, model):
    assert model.score(omics.new_X, omics.new_y) > 0.85
    assert model.view_shares_.sum(axis=1).item() == pytest.approx(1)
    assert 0.25 < model.view_shares_["small"].item() < 0.6


@pytest.mark.parametrize("view_name", ["large", "small"])
def test_probabilities_from_one_view_are_not_overconfident(omics, model, view_name):
    X = {view_name: omics.new_X[view_name]}
    with pytest.warns(UserWarning, match="300 of 300 samples lack the view"):
        table = model.predict_table(X)
    confidence = model.predict_proba(X).max(axis=1).mean()
    assert not table["far_from_training"].any()
    assert confidence < np.mean(table["status"] == omics.new_y) + 0.04
    assert 0.65 < confidence < model.predict_proba(omics.new_X).max(axis=1).mean() - 0.05


def test_prediction_is_independent_of_the_views_of_other_samples(omics, model):
    X = {"large": omics.new_X["large"][:40], "small": omics.new_X["small"][20:60]}
    predictions = model.predict_table(X)
    for sample_id in predictions.index[[0, 30, 50]]:
        sample_X = {name: table.loc[[sample_id]] for name, table in X.items() if sample_id in table.index}
        pd.testing.assert_frame_equal(model.predict_table(sample_X), predictions.loc[[sample_id]])


def test_contributions_by_view_sum_to_the_linear_predictor(omics, model):
    contributions = model.explain(omics.X, by_view=True)
    np.testing.assert_allclose(contributions.sum(axis=1), model.explain(omics.X).sum(axis=1), atol=1e-6)
    assert (contributions["small"][:50] == 0).all()
    assert contributions["small"][50:].std() > 0.5


@pytest.mark.slow
def test_cross_validation_reports_the_gain_from_each_view(omics):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 30)), omics.y.index)
    X = omics.X | {"noise": noise}
    validation = cross_validate(FactorClassifier(), X, omics.y, n_folds=3, jobs=1)
    view_metrics = validation.metrics["status"]["views"]
    assert [metrics["n_samples"] for metrics in view_metrics.values()] == [150, 100, 150]
    assert min(view_metrics[name]["gain_interval"][0] for name in ("large", "small")) > 0
    assert view_metrics["noise"]["gain_interval"][0] < 0
    assert view_metrics["noise"]["alone"]["auc"] < 0.62
    page = make_report(FactorClassifier().fit(X, omics.y), X, omics.y, validation=validation).html()
    assert "What each view gives" in page
    assert "Variance explained by view" in page


def test_shift_in_the_second_view_is_rejected_and_can_be_aligned(omics, model):
    X = omics.new_X | {"small": shift_genes(omics.new_X["small"])}
    with pytest.raises(InputError, match=r"View 'small'.*shifted"):
        model.predict(X)
    assert model.aligned_to(X).score(X, omics.new_y) > 0.85
    assert validate(model, X, omics.new_y).metrics["status"]["accuracy"] > 0.85


def test_validation_accepts_cohorts_with_different_views(omics, model):
    X = {
        "both": {name: table[:150] for name, table in omics.new_X.items()},
        "one": {"large": shift_genes(omics.new_X["large"][150:])},
    }
    y = {"both": omics.new_y[:150], "one": omics.new_y[150:]}
    metrics = validate(model, X, y).metrics["status"]["cohorts"]
    assert metrics["both"]["auc"] > metrics["one"]["auc"] + 0.05 > 0.8
    assert metrics["one"]["alignment"]
    assert not metrics["both"]["alignment"]


def test_each_view_of_each_training_cohort_is_aligned(omics):
    cohorts = pd.Series(np.repeat(["a", "b", "c"], 100), omics.new_y.index)
    X = {
        name: pd.concat([table[:100], shift_genes(table[100:200]), table[200:]]) for name, table in omics.new_X.items()
    }
    X["small"] = X["small"][:200]
    model = FactorClassifier().fit(X, omics.new_y, cohorts=cohorts)
    assert model.n_factors_ == 8
    test_X = {name: shift_genes(table) for name, table in get_complete_training_views(omics).items()}
    assert model.score(test_X, omics.y) > 0.85


def test_panel_uses_both_informative_views_and_needs_no_other(omics):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 3)), omics.y.index).add_prefix("n")
    model = FactorClassifier(panel_size=14).fit(omics.X | {"noise": noise}, omics.y)
    assert set(model.panel_["view"]) == {"large", "small"}
    assert len(model.panel_) == 14
    panel_X = {
        name: omics.new_X[name][[gene.removeprefix("small:") for gene in genes.index]]
        for name, genes in model.panel_.groupby("view")
    }
    assert model.score(panel_X, omics.new_y) > 0.8


def test_partial_fit_accepts_batches_that_lack_a_view(omics):
    model = FactorClassifier()
    for rows in np.split(np.arange(300), 6):
        view_names = ["large"] if rows[0] in (100, 200) else ["large", "small"]
        model.partial_fit({name: omics.new_X[name].iloc[rows] for name in view_names}, omics.new_y.iloc[rows])
    assert model.score(get_complete_training_views(omics), omics.y) > 0.85


@pytest.mark.filterwarnings("ignore:.*far from the training data")
def test_sample_with_a_level_in_the_training_range_is_not_converted():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 1)) * rng.uniform(0, 1, 60) + rng.normal(size=(240, 60))
    model = FactorModel(scale="log").fit(X[:200])
    # Logs to another base would be scaled like this, but centered values have no level that could confirm it.
    new_X = 2.3 * X[200:]
    prediction = model._predict_samples(new_X[np.abs(new_X.mean(axis=1)) < 1], None)
    assert len(prediction.sample_ids) > 10
    assert "scale_converted" not in {diagnostic.code for diagnostic in prediction.diagnostics}

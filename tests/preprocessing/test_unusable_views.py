"""A view that has no usable feature is left out, and the other views are fitted as they would be alone."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, InputError, cross_validate, load
from hostfactor.report import make_report
from tests.support.command_line import run_command

pytestmark = pytest.mark.filterwarnings("ignore:.*is left out|.*lack the view|.*are far from")


@pytest.fixture(scope="module")
def singletons(cohort):
    """Generate mutation calls, each of which occurs in one sample."""
    return pd.DataFrame(np.eye(120, 40), cohort.X.index).add_prefix("mutation")


@pytest.mark.parametrize(("order", "scale_factor"), [(("rna", "calls"), 0), (("calls", "rna"), 1)])
def test_model_equals_that_of_the_other_view(cohort, classifier, singletons, tmp_path, order, scale_factor):
    tables = {"rna": cohort.X, "calls": scale_factor * singletons}
    views = {name: tables[name] for name in order}
    with pytest.warns(UserWarning, match="View 'calls': No .* The view is left out"):
        FactorClassifier().fit(views, cohort.y).save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    for X in (views, {"rna": cohort.X}, cohort.X):
        np.testing.assert_allclose(model.predict_proba(X), classifier.predict_proba(cohort.X), atol=1e-5)
    with pytest.raises(InputError, match="does not use the view 'calls'"):
        model.predict_proba({"calls": singletons})


def test_fit_stops_if_no_view_is_usable(cohort, singletons):
    with pytest.raises(InputError, match="View 'more': No feature has 3 samples"):
        FactorClassifier().fit({"calls": singletons, "more": singletons}, cohort.y)


@pytest.mark.slow
@pytest.mark.parametrize(("n_carriers", "n_folds_without_view"), [(1, 3), (3, 1)])
def test_samples_that_have_only_that_view_stop_neither_validation_nor_the_report(
    cohort, singletons, n_carriers, n_folds_without_view
):
    calls = singletons.assign(mutation0=1.0 * (np.arange(120) < n_carriers))
    views = {"rna": cohort.X[5:], "calls": calls}
    validation = cross_validate(FactorClassifier(), views, cohort.y, n_folds=3, jobs=1)
    assert validation.metrics[cohort.y.name]["auc"] > 0.85
    (diagnostic,) = (item for item in validation.diagnostics if item.code == "view_unused_in_folds")
    assert diagnostic.values["n_folds"] >= n_folds_without_view
    model = FactorClassifier().fit(views, cohort.y)
    assert np.isfinite(model.predict_proba(views)).all()
    assert ("is left out" in make_report(model, views, cohort.y, validation=validation).html()) == (n_carriers == 1)


@pytest.mark.slow
def test_commands_leave_the_view_out(cohort, singletons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort.X[5:].T.to_csv("rna.csv")
    singletons.T.to_csv("calls.csv")
    cohort.y.rename("status").rename_axis("sample").to_csv("samples.csv")
    views = "rna.csv --view calls=calls.csv"
    result = run_command(f"cv {views} --samples samples.csv --outcome status --folds 3 --jobs 1 --out results")
    assert "The view is left out" in result.stderr
    assert (tmp_path / "results" / "report.html").exists()
    run_command(f"predict results/model.npz {views} --out predictions.tsv")
    assert len(pd.read_csv("predictions.tsv", sep="\t")) == 115

"""Stochastic variational inference on minibatches, and `partial_fit`."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorModel, FactorRegressor, InputError
from hostfactor._simulation import compute_recovery, make_factor_data


@pytest.fixture(scope="module")
def sorted_data():
    """Generate 1,200 samples sorted by class, and 300 new ones. The last factor varies only among the cases."""
    X, scores, loadings = make_factor_data(1500, 400, 4, density=0.15, size=(0.5, 1))
    y = scores[:, 0] + 0.5 * np.random.default_rng(0).normal(size=1500) > 0
    X -= np.outer(scores[:, 3] * ~y, loadings[3])
    order = np.argsort(y[:1200], kind="stable")
    return SimpleNamespace(X=X[order], y=y[order], new_X=X[1200:], new_y=y[1200:], loadings=loadings)


def assert_as_accurate_as_batch_fit(model, data):
    recovery = compute_recovery(data.loadings, model.components_, model.support_)
    assert recovery.n_factors == 4
    assert recovery.correlation > 0.98
    assert recovery.support_f1 > 0.95
    batch_model = FactorClassifier().fit(data.X, data.y)
    online_auc = roc_auc_score(data.new_y, model.decision_function(data.new_X))
    batch_auc = roc_auc_score(data.new_y, batch_model.decision_function(data.new_X))
    assert online_auc > batch_auc - 0.015


@pytest.mark.parametrize(
    "head", ["logistic", pytest.param("probit", marks=pytest.mark.slow), pytest.param("svm", marks=pytest.mark.slow)]
)
def test_online_fit_is_not_biased_by_sorted_samples(sorted_data, head):
    model = FactorClassifier(inference="online", head=head, batch_size=100).fit(sorted_data.X, sorted_data.y)
    assert_as_accurate_as_batch_fit(model, sorted_data)


def test_published_step_schedule_can_be_set(cohort):
    model = FactorRegressor(inference="online", batch_size=36, n_epochs=4, step_delay=1, step_decay=0.5)
    assert model.fit(cohort.X, cohort.level).n_iter_ == 16
    assert model.score(cohort.new_X, cohort.new_level) > 0.85


def test_single_full_minibatch_converges_to_the_batch_fit(cohort):
    online_model = FactorModel(inference="online", batch_size=120, step_decay=1e-6).fit(cohort.X)
    batch_model = FactorModel(tol=1e-8).fit(cohort.X)
    np.testing.assert_allclose(online_model.components_, batch_model.components_, atol=0.01)
    assert online_model.objective_[-1] == pytest.approx(batch_model.objective_[-1], abs=0.1)


def test_minibatch_noise_produces_no_factors():
    noise = np.random.default_rng(0).normal(size=(2000, 300))
    with pytest.warns(UserWarning, match="No factor"):
        FactorModel(inference="online", batch_size=32).fit(noise)


@pytest.mark.filterwarnings("ignore:No factor")
def test_partial_fit_learns_from_batches_sorted_by_class(sorted_data):
    model = FactorClassifier()
    for X, y in zip(np.split(sorted_data.X, 12), np.split(sorted_data.y, 12), strict=True):
        model.partial_fit(X, y, classes=[False, True])
    assert model.model_.fit_record.n_samples == 1200
    assert_as_accurate_as_batch_fit(model, sorted_data)


def test_rejected_batch_leaves_the_state_unchanged(cohort):
    model = FactorClassifier().partial_fit(cohort.X, cohort.y)
    control = FactorClassifier().partial_fit(cohort.X, cohort.y)
    with pytest.raises(InputError, match="Absent: 'G0'"):
        model.partial_fit(cohort.new_X.iloc[:, 1:], cohort.new_y)
    model.partial_fit(cohort.new_X.iloc[:20, ::-1], cohort.new_y[:20])
    control.partial_fit(cohort.new_X[:20], cohort.new_y[:20])
    np.testing.assert_array_equal(model.components_, control.components_)


def test_settings_of_another_inference_method_are_rejected(cohort):
    with pytest.raises(InputError, match="Only online inference uses 'batch_size'"):
        FactorModel(batch_size=10).fit(cohort.X)
    with pytest.raises(InputError, match="no Gibbs"):
        FactorModel(inference="gibbs").partial_fit(cohort.X)


def test_partial_fit_reads_undetermined_cells_as_cts(cohort):
    cts = (20 - cohort.X).astype(object)
    cts.iloc[0, 0] = "Undetermined"
    assert FactorModel().partial_fit(cts).model_.views[0].is_ct


def test_later_batch_with_repeated_genes_must_keep_their_order(cohort):
    X = cohort.X.rename(columns={"G1": "G0"})
    with pytest.raises(InputError, match="repeats the gene 'G0'"):
        FactorModel().partial_fit(X).partial_fit(X.iloc[:, ::-1])

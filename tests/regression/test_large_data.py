"""The outcome model of samples that are not in memory: large datasets, devices and incremental fits."""

import sys
from types import SimpleNamespace
from unittest import mock

import array_api_strict
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.special import log_ndtr
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss, roc_auc_score

from hostfactor import FactorClassifier, FactorRegressor, InputError, _likelihoods
from hostfactor._data import storage
from hostfactor._data.chunks import ChunkedArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_device import DeviceChunk
from hostfactor._data.view import View
from hostfactor._preprocessing import preprocessor
from hostfactor._regression.conjugate_gradient import DerivativeSums
from hostfactor._regression.discarded_samples import convert_summary
from hostfactor._regression.likelihood_summary import LikelihoodSummary, SampleSet
from hostfactor._regression.solvers import compute_derivatives
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data
from tests.support.learning import make_linear_data

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")


@pytest.fixture(autouse=True)
def small_subsample(monkeypatch):
    monkeypatch.setattr(preprocessor, "SUBSAMPLE_SIZE", 300)
    monkeypatch.setattr(preprocessor, "MAX_COMPARED_SAMPLES", 50)


@pytest.fixture(scope="module")
def dense_signal():
    """2,000 samples whose outcome depends on all 150 genes, and the R² of least squares on all of them."""
    data = make_linear_data(2000, 150, 150)
    least_squares = LinearRegression().fit(data.X_train, data.y_train)
    return SimpleNamespace(**data._asdict(), r2=least_squares.score(data.X_test, data.y_test))


@pytest.mark.parametrize("backend", ["memory", "sparse", "disk", "online", "too few factors"])
def test_all_labels_are_used_in_a_few_passes(dense_signal, backend, monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 700)
    X = dense_signal.X_train
    settings = {"online": {"inference": "online"}, "too few factors": {"n_factors": 1}}.get(backend, {})
    with (
        h5py.File(tmp_path / "x.h5", "w") as file,
        mock.patch.object(SampleSet, "summarize", autospec=True, side_effect=SampleSet.summarize) as spy,
    ):
        values = {"sparse": csr_array(X), "disk": file.create_dataset("X", data=X)}.get(backend, X)
        model = FactorRegressor(**settings).fit(values, dense_signal.y_train)
    assert model.score(dense_signal.X_test, dense_signal.y_test) > dense_signal.r2 - 0.004
    assert 1 <= spy.call_count <= 4


@pytest.mark.filterwarnings("ignore:.*is confounded")
def test_weights_missing_labels_and_covariates_apply_outside_the_subsample(dense_signal):
    rng = np.random.default_rng(0)
    age = rng.normal(size=2000)
    is_corrupted = np.arange(2000) % 4 == 0
    y = np.where(is_corrupted, -dense_signal.y_train, dense_signal.y_train) + age
    y[1::10] = np.nan
    weights = np.where(is_corrupted, 1e-3, 1)
    model = FactorRegressor().fit(dense_signal.X_train, y, covariates={"age": age}, sample_weight=weights)
    predictions = model.predict(dense_signal.X_test, covariates={"age": np.zeros(1500)})
    assert np.mean((predictions - dense_signal.y_test) ** 2) < 0.16  # The noise has the variance 0.11.


@pytest.mark.parametrize("direct_genes", [True, False])
def test_rare_class_is_predicted_in_a_large_dataset(direct_genes, monkeypatch):
    monkeypatch.setattr(preprocessor, "SUBSAMPLE_SIZE", 400)
    X, _, loadings = make_factor_data(8000, 150, 3, density=0.2)
    y = np.arange(8000) % 250 == 0
    is_direct = ~loadings.any(axis=0) & (np.arange(150) < 20)
    X += 2.5 * np.outer(y, loadings[0]) + 1.5 * np.outer(y, is_direct)
    model = FactorClassifier(direct_genes=direct_genes).fit(X[:4000], y[:4000])
    probabilities = model.predict_proba(X[4000:])[:, 1]
    assert roc_auc_score(y[4000:], probabilities) > (0.99 if direct_genes else 0.9)
    # The mean is calibrated although the subsample has ten times the prevalence.
    assert 1 / 2 < probabilities.mean() / y.mean() < 2


def to_fake_device(array):
    return array_api_strict.asarray(array, device=array_api_strict.Device("device1"), copy=True)


def test_summary_on_a_device_matches_plain_sums_and_transfers_no_per_sample_array(monkeypatch):
    special = SimpleNamespace(log_ndtr=lambda array: to_fake_device(log_ndtr(from_dlpack(array))))
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", special)
    from_dlpack = np.from_dlpack
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 8), np.float32)
    nuisance = np.column_stack([np.ones(50), rng.normal(size=50)])
    targets_by_likelihood = {
        _likelihoods.GaussianLikelihood(): rng.normal(size=50),
        _likelihoods.LogisticLikelihood(): rng.integers(2, size=50),
        _likelihoods.ProbitLikelihood(): rng.integers(2, size=50),
        _likelihoods.ProportionalOddsLikelihood(cutpoints=(-1, 1)): rng.integers(3, size=50),
        _likelihoods.ProportionalHazardsLikelihood(center=0.1): rng.uniform(-0.9, 0.9, 50),
    }
    likelihoods = list(targets_by_likelihood)
    targets = np.column_stack(list(targets_by_likelihood.values()))
    targets[rng.random(targets.shape) < 0.2] = np.nan
    weights = rng.random(targets.shape)
    anchor = rng.normal(0, 0.3, (5, 10))

    row_slices = [slice(0, 30), slice(30, 50)]
    chunks = [DeviceChunk(to_fake_device(X[rows]), rows) for rows in row_slices]
    operator = DataOperator(ChunkedArray.from_chunks(row_slices, chunks), 8, prototype=to_fake_device(X))
    samples = SampleSet(operator, nuisance, likelihoods, targets=targets, weights=weights)
    with mock.patch.object(np, "from_dlpack", wraps=from_dlpack) as spy:
        summary = samples.summarize(anchor)
    assert {call.args[0].shape for call in spy.call_args_list} == {(5,), (5, 10)}

    design = np.hstack([X, nuisance])
    for row, likelihood in enumerate(likelihoods):
        mask = ~np.isnan(targets[:, row])
        gradient, curvature = compute_derivatives(likelihood, targets[mask, row], design[mask] @ anchor[row])
        np.testing.assert_allclose(summary.gradient[row], weights[mask, row] * gradient @ design[mask], atol=1e-4)
        assert summary.sums.curvature[row] == pytest.approx(weights[mask, row] @ curvature, rel=1e-4)


@given(st.integers(0, 1000))
def test_sum_of_summaries_has_the_sum_of_their_gradients_everywhere(seed):
    rng = np.random.default_rng(seed)
    unit_hessian = rng.normal(size=(4, 4))
    weights = rng.normal(size=(3, 4))
    first, second = (
        LikelihoodSummary(*rng.normal(size=(2, 3, 4)), DerivativeSums(*rng.exponential(size=(4, 3)))) for _ in range(2)
    )

    def compute_gradient(summary):
        return summary.gradient - summary.sums.curvature[:, None] * (weights - summary.anchor) @ unit_hessian

    expected = compute_gradient(first) + compute_gradient(second)
    np.testing.assert_allclose(compute_gradient(first.add(second)), expected, atol=1e-4)


def test_converted_summary_is_that_of_the_converted_samples():
    rng = np.random.default_rng(0)
    X = rng.normal(8, rng.uniform(0.5, 2, 30), (90, 30))
    y = 5 + 3 * X[:, 0] + rng.normal(size=90)
    dataset = Dataset([View(X)], outcomes=[MetadataColumn.from_values("y", y.tolist())])
    source, target = (
        preprocessor.Preprocessor.fit_transform(dataset.take_rows(rows), Settings()).preprocessor
        for rows in (np.sort(np.argsort(y)[:40]), np.arange(90))
    )

    def summarize(fitted_preprocessor, anchor):
        data = fitted_preprocessor.transform(dataset)
        likelihoods = fitted_preprocessor.likelihoods
        ones = np.ones((90, 1))
        return SampleSet(data.build_operator(), ones, likelihoods, targets=data.targets, weights=ones).summarize(anchor)

    converted = convert_summary(summarize(source, rng.normal(0, 0.1, (1, 31))), source, target)
    expected = summarize(target, converted.anchor)
    np.testing.assert_allclose(converted.gradient, expected.gradient, atol=0.01)
    np.testing.assert_allclose(converted.sums, expected.sums, rtol=1e-3)


def test_partial_fit_of_a_regressor_uses_the_discarded_samples(dense_signal):
    model = FactorRegressor()
    for rows in np.split(np.arange(2000), [500, 700, 1400]):
        model.partial_fit(dense_signal.X_train[rows], 10 + 3 * dense_signal.y_train[rows])
    assert model.score(dense_signal.X_test, 10 + 3 * dense_signal.y_test) > dense_signal.r2 - 0.01


def test_partial_fit_learns_a_late_class_and_beats_a_fit_to_the_reservoir(dense_signal):
    y = np.digitize(dense_signal.y_train, [-1, 0])
    y_test = np.digitize(dense_signal.y_test, [-1, 0])
    is_early = (np.arange(2000) < 600) & (y > 0)
    model = FactorClassifier()
    for mask in (is_early, ~is_early):
        model.partial_fit(dense_signal.X_train[mask], y[mask])
    small_model = FactorClassifier().fit(dense_signal.X_train[:300], y[:300])
    losses = [log_loss(y_test, fitted.predict_proba(dense_signal.X_test)) for fitted in (model, small_model)]
    assert losses[0] < 0.9 * losses[1]


def test_partial_fit_leaves_out_a_constant_view_as_fit_does(cohort):
    constant = pd.DataFrame(1.0, cohort.X.index, ["a", "b"])
    genes = cohort.X.copy()
    genes.iloc[::20] = np.nan  # These samples have no usable view.
    model = FactorClassifier()
    for rows in (slice(100), slice(100, None)):
        with pytest.warns(UserWarning, match="The view is left out"):
            model.partial_fit({"genes": genes[rows], "constant": constant[rows]}, cohort.y[rows])
    assert model.model_.view_names == ["genes"]
    assert model.score({"genes": cohort.new_X}, cohort.new_y) > 0.8
    with pytest.raises(InputError, match="No gene varies"):
        FactorClassifier().partial_fit(constant, cohort.y)

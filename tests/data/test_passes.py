"""How much of a large data set a fit reads, and how much it holds in memory."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel
from hostfactor._data import storage
from hostfactor._data.dataset import Dataset
from hostfactor._data.view import View
from hostfactor._model import screening
from hostfactor._preprocessing import preprocessor
from hostfactor._settings import Settings
from hostfactor._simulation import compute_recovery, make_factor_data
from hostfactor.pipeline import predict_samples

N_SAMPLES = 6000
X, SCORES, LOADINGS = make_factor_data(N_SAMPLES, 200, 3, density=0.25)


class RecordedArray:
    """An out-of-core array that records the number of rows in each read."""

    __module__ = "h5py"  # The estimators recognize out-of-core arrays by their package.

    def __init__(self, values):
        self.shape = values.shape
        self.row_counts = []
        self._values = values

    def __getitem__(self, rows):
        chunk = self._values[rows]
        self.row_counts.append(len(chunk))
        return chunk


@pytest.fixture(autouse=True)
def limit_subsamples(small_limits, monkeypatch):
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 1000)
    monkeypatch.setattr(preprocessor, "SUBSAMPLE_SIZE", 1000)


def test_factors_take_two_passes_and_the_predictor_a_few():
    values = RecordedArray(X)
    model = FactorModel().fit(values)
    assert compute_recovery(LOADINGS, model.components_, model.support_).correlation > 0.999
    # One pass is for the preprocessing and one for the last sweep. The subsamples make up the rest.
    assert 2 < sum(values.row_counts) / N_SAMPLES < 3

    values.row_counts.clear()
    FactorClassifier().fit(values, SCORES[:, 0] + SCORES[:, 1] > 0)
    assert sum(values.row_counts) / N_SAMPLES < 8


def test_weak_factors_get_further_sweeps_over_all_samples(monkeypatch):
    values, _, loadings = make_factor_data(12_000, 100, 4, density=0.1, size=(0.3, 0.5))
    model = FactorModel().fit(values)
    monkeypatch.setattr(preprocessor, "SUBSAMPLE_SIZE", len(values))
    expected = FactorModel().fit(values)
    correlations = [compute_recovery(loadings, fit.components_, fit.support_).correlation for fit in (model, expected)]
    assert correlations[0] > correlations[1] - 0.002


def test_logs_that_are_standardized_lazily_give_the_same_fit():
    values = 8 + X[:2000]
    values[:, 5] = 1
    values[1500, 7] = np.nan
    y = SCORES[:2000, 0] > 0
    model = FactorClassifier().fit(values, y)
    expected = FactorClassifier().fit(values.astype(float), y)
    np.testing.assert_allclose(model.components_, expected.components_, atol=1e-3)
    np.testing.assert_allclose(model.predict_proba(values), expected.predict_proba(values), atol=2e-3)


@pytest.mark.filterwarnings("ignore:.*lack the view")
def test_later_views_are_read_in_chunks(counts, monkeypatch):
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 70)
    second = np.where(np.arange(300)[:, None] % 4, counts.X[:, 120:], np.nan)
    expected = FactorModel().fit({"a": counts.X[:, :120], "b": second})
    recorded = RecordedArray(second)
    for container in (recorded, sparse.csr_array(second)):
        model = FactorModel().fit({"a": counts.X[:, :120], "b": container})
        np.testing.assert_allclose(model.components_, expected.components_, atol=1e-3)

    dataset = Dataset(
        [View(counts.X[:, :120], name="a"), View(recorded, name="b", measured_rows=np.arange(300) % 4 > 0)]
    )
    data = preprocessor.Preprocessor.fit_transform(dataset, Settings())
    recorded.row_counts.clear()
    operator = data.build_operator()
    assert not recorded.row_counts
    operator.sum_feature_squares()
    assert len(recorded.row_counts) == 5


@pytest.mark.filterwarnings("ignore:.*(lack the view|converted|training cohort)")
@pytest.mark.parametrize("has_cohorts", [False, True])
def test_prediction_does_not_hold_a_large_later_view(has_cohorts, monkeypatch):
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 200)
    cohorts = np.arange(N_SAMPLES) // 3 % 2
    logs = 8 + X + has_cohorts * cohorts[:, None] * np.random.default_rng(0).normal(0, 2, X.shape[1])
    first = logs[:, :40]
    second = np.where(np.arange(N_SAMPLES)[:, None] % 4, logs[:, 40:], np.nan)
    training_cohorts = cohorts[:400] if has_cohorts else None
    model = FactorModel().fit({"a": first[:400], "b": second[:400]}, cohorts=training_cohorts)
    if not has_cohorts:
        second[1] = np.exp2(second[1])  # This sample is converted in every read.
    expected = model.transform({"a": first, "b": second})

    monkeypatch.setattr(screening, "MAX_STANDARDIZED_BYTES", 0)
    views = {"a": first, "b": RecordedArray(second)}
    tracemalloc.start()
    scores = model.transform(views)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(scores, expected, atol=1e-9)
    assert peak_bytes < second.nbytes


def test_a_large_later_view_is_read_once_if_it_is_not_screened(monkeypatch):
    model = FactorModel().fit({"a": X[:400, :40], "b": X[:400, 40:]}).model_
    monkeypatch.setattr(screening, "MAX_STANDARDIZED_BYTES", 0)
    recorded = RecordedArray(X[:, 40:])
    predict_samples(model, [View(X[:, :40], name="a"), View(recorded, name="b")], check_shift=False)
    assert sum(recorded.row_counts) == N_SAMPLES

"""The GPU backend, on a real GPU if CuPy finds one, and on array-api-strict.

array-api-strict implements only the array API standard, and its arrays on another device cannot mix with NumPy's.
"""

import math
import sys
from functools import partial
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_ndtr

from hostfactor import (
    FactorClassifier,
    FactorModel,
    FactorOrdinal,
    FactorRegressor,
    FactorSurvival,
    InputError,
    cross_validate,
)
from hostfactor._data import operator_device, storage
from hostfactor._data.chunks import ChunkedArray, make_slices
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import View
from hostfactor._inference import initialization
from hostfactor._inference.variational import VariationalFit
from hostfactor._likelihoods import LogisticLikelihood
from hostfactor._preprocessing import preprocessor, quality_control, view_transform
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data, make_factor_data_with_background
from hostfactor.estimators import _views

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

N_SAMPLES = 300
N_FEATURES = 120
X, SCORES, LOADINGS = make_factor_data(N_SAMPLES, N_FEATURES, 3, density=0.25, noise=0.4)
TARGET = SCORES[:, 0] + 0.5 * np.random.default_rng(0).normal(size=N_SAMPLES)
GRADES = np.digitize(TARGET, [-0.5, 0.5])
FAKE_DEVICE = array_api_strict.Device("device1")
TOLERANCE = 2e-3


def to_fake_device(array):
    return array_api_strict.asarray(array, device=FAKE_DEVICE, copy=True)


def apply_on_fake_device(function, array):
    return to_fake_device(function(np.asarray(array.to_device(array_api_strict.Device("CPU_DEVICE")))))


@pytest.fixture(params=["fake", "real"])
def gpu(request, monkeypatch):
    """Provide a GPU whose `memory_bytes` a test can set. Its memory pool holds all of them until it is freed."""
    state = SimpleNamespace(memory_bytes=10**9, free_bytes=0)
    if request.param == "real":
        cupy = pytest.importorskip("cupy")
        if not cupy.is_available():
            pytest.skip("CuPy finds no GPU")
        state.asarray = cupy.asarray
        members = {"empty": cupy.empty, "float32": cupy.float32}
    else:
        state.asarray = to_fake_device
        members = {"empty": partial(array_api_strict.empty, device=FAKE_DEVICE), "float32": array_api_strict.float32}
        special = SimpleNamespace(log_ndtr=partial(apply_on_fake_device, log_ndtr))
        monkeypatch.setitem(sys.modules, "cupyx.scipy.special", special)
        monkeypatch.setattr(_views, "DEVICE_PACKAGES", ("array_api_strict",))

    def free_all_blocks():
        state.free_bytes = state.memory_bytes

    module = SimpleNamespace(
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=free_all_blocks),
        cuda=SimpleNamespace(runtime=SimpleNamespace(memGetInfo=lambda: (state.free_bytes, 10**10))),
        **members,
    )
    monkeypatch.setattr(operator_device, "import_cupy", lambda: module)
    monkeypatch.setattr(operator_device, "DEVICE_BATCH_VALUES", 10_000)
    monkeypatch.setattr(storage, "DEVICE_CHUNK_VALUES", 20_000)
    return state


@pytest.fixture
def transferred_shapes(monkeypatch):
    """Record the shape of each array that is copied from the fake device to the host."""
    shapes = []
    from_dlpack = np.from_dlpack

    def record_transfer(array, **options):
        shapes.append(array.shape)
        return from_dlpack(array, **options)

    monkeypatch.setattr(np, "from_dlpack", record_transfer)
    return shapes


only_on_fake_device = pytest.mark.parametrize("gpu", ["fake"], indirect=True)


def make_device_operator(values):
    row_slices = make_slices(len(values), 10)
    host_chunks = ChunkedArray(row_slices, [values[rows].copy for rows in row_slices])
    prototype = operator_device.create_device_prototype()
    chunks = operator_device.transfer_to_device(host_chunks, values.shape[1], prototype)
    return DataOperator(chunks, values.shape[1], prototype=prototype), chunks


def assert_fit_matches_cpu(estimator, values, y=None):
    """Fit `estimator` on both devices, compare the models, and return the CPU's."""
    cpu_model = estimator.set_params(device="cpu").fit(values, y).model_
    gpu_model = estimator.set_params(device="cuda").fit(values, y).model_
    assert cpu_model.n_factors >= 3
    np.testing.assert_allclose(gpu_model.factors.loadings, cpu_model.factors.loadings, atol=TOLERANCE)
    np.testing.assert_allclose(gpu_model.factors.replicability, cpu_model.factors.replicability, atol=TOLERANCE)
    assert np.mean(gpu_model.factors.support != cpu_model.factors.support) < 0.005
    np.testing.assert_allclose(
        gpu_model.linear_predictor.feature_weights, cpu_model.linear_predictor.feature_weights, atol=TOLERANCE
    )
    return cpu_model


def test_counts_on_the_device_match_the_cpu(counts, gpu):
    counts.assert_matches_dense_fit(gpu.asarray(counts.X))


@pytest.mark.slow
def test_counts_that_are_streamed_to_the_device_match_the_cpu(counts, gpu):
    gpu.memory_bytes = 1000
    counts.assert_matches_dense_fit(counts.X, device="cuda")


@pytest.mark.parametrize(
    ("memory_bytes", "n_chunks", "is_cached"), [(10**8, 1, True), (45 * 10**5, 3, True), (200_000, 30, False)]
)
def test_chunks_are_as_large_as_the_memory_allows(gpu, memory_bytes, n_chunks, is_cached):
    gpu.memory_bytes = memory_bytes
    operator, chunks = make_device_operator(X)
    assert len(chunks.row_slices) == n_chunks
    assert chunks.is_cached == is_cached
    np.testing.assert_array_equal(operator.take_columns(np.arange(N_FEATURES)), X)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        pytest.param(FactorClassifier(head="probit"), TARGET > 0, id="probit"),
        pytest.param(FactorClassifier(head="svm"), TARGET > 0, id="svm", marks=pytest.mark.slow),
        pytest.param(FactorClassifier(inference="online"), GRADES, id="online", marks=pytest.mark.slow),
        pytest.param(FactorOrdinal(), GRADES, id="ordinal", marks=pytest.mark.slow),
        pytest.param(
            FactorRegressor(),
            np.where(np.arange(N_SAMPLES) % 3, TARGET, np.nan),
            id="continuous",
            marks=pytest.mark.slow,
        ),
        pytest.param(FactorSurvival(), np.column_stack([np.exp(TARGET), np.arange(N_SAMPLES) % 4 > 0]), id="survival"),
    ],
)
def test_every_likelihood_matches_the_cpu_when_samples_lack_a_view(gpu, estimator, y):
    views = {"a": X[:, :80], "b": np.where(np.arange(N_SAMPLES)[:, None] % 5, X[:, 80:], np.nan)}
    assert_fit_matches_cpu(estimator, views, y)
    gpu_scores = estimator.transform(views)
    np.testing.assert_allclose(gpu_scores, estimator.set_params(device="cpu").transform(views), atol=1e-6)


def test_subspace_iteration_and_oblique_rotation_match_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(initialization, "MAX_EXACT_SAMPLES", 0)
    values = make_factor_data_with_background(250, 500, 4, density=0.1, noise=0.5, correlation=0.3).X
    assert_fit_matches_cpu(FactorModel(), values)


def test_guided_stage_matches_the_cpu(gpu):
    values = pd.DataFrame(X, columns=[f"gene{index}" for index in range(N_FEATURES)])
    prior_sets = {"first": values.columns[LOADINGS[0] != 0].tolist()}
    assert assert_fit_matches_cpu(FactorModel(prior_sets=prior_sets), values).factors.is_guided.any()


def test_rank_likelihood_matches_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(preprocessor, "SUBSAMPLE_SIZE", N_SAMPLES)
    assert_fit_matches_cpu(FactorModel(likelihood="rank"), np.digitize(X, [-0.5, 0.5]).astype(float))


def test_quality_control_matches_the_cpu(gpu):
    values = X.copy()
    values[:, 3] = np.nan
    values[:, 4] = 1
    values[10, 7] = np.nan
    values[250] = values[10]
    values[251] = values[11]
    values[251, 0] = np.nextafter(values[11, 0], np.float32(np.inf))
    expected = quality_control.compute_qc_statistics(View(values), to_logs=abs)
    statistics = quality_control.compute_qc_statistics(View(gpu.asarray(values)), to_logs=abs)
    assert np.flatnonzero(statistics.original_rows != np.arange(N_SAMPLES)).tolist() == [250]
    assert np.flatnonzero(~statistics.varying_mask).tolist() == [3, 4]
    assert statistics.min_value == expected.min_value
    np.testing.assert_allclose(statistics.log_moments, expected.log_moments, atol=1e-5)


def test_prediction_converts_samples_on_another_scale(gpu):
    model = FactorClassifier().fit(8 + X, TARGET > 0)
    values = np.vstack([8 + X[:20], 2 ** (8 + X[20:40])])
    np.testing.assert_allclose(model.predict_proba(gpu.asarray(values)), model.predict_proba(values), atol=1e-6)


@pytest.mark.slow
def test_cross_validation_matches_the_cpu(gpu):
    expected = cross_validate(FactorClassifier(), X, TARGET > 0, n_folds=2, jobs=1)
    result = cross_validate(FactorClassifier(), gpu.asarray(X), TARGET > 0, n_folds=2)
    pd.testing.assert_frame_equal(result.predictions, expected.predictions, atol=TOLERANCE)


@only_on_fake_device
def test_sweep_transfers_only_vectors_and_factor_matrices(gpu, transferred_shapes):
    targets = (TARGET[:, None] > 0).astype(float)
    fit = VariationalFit(make_device_operator(X)[0], targets, [LogisticLikelihood()], Settings())
    transferred_shapes.clear()
    fit.update(fit.compute_statistics(fit.weighting.operator, targets))
    assert max(map(math.prod, transferred_shapes)) == N_FEATURES
    assert len(transferred_shapes) < 30


@only_on_fake_device
def test_transfers_grow_by_a_few_values_per_sample(gpu, transferred_shapes, monkeypatch):
    """Only bounded subsamples are copied in full, so further samples cost a few numbers each, whatever their width."""
    monkeypatch.setattr(storage, "DEVICE_CHUNK_VALUES", 10**7)
    monkeypatch.setattr(operator_device, "DEVICE_BATCH_VALUES", 10**7)
    monkeypatch.setattr(view_transform, "MAX_SUBSAMPLE_ROWS", 100)
    monkeypatch.setattr(preprocessor, "MAX_COMPARED_SAMPLES", 100)
    values, scores, _ = make_factor_data(4000, 300, 3, density=0.25)
    y = scores[:, 0] > 0
    totals = []
    for n_samples in (2000, 4000):
        transferred_shapes.clear()
        FactorClassifier().fit(gpu.asarray(values[:n_samples]), y[:n_samples])
        totals.append(sum(map(math.prod, transferred_shapes)))
    assert (totals[1] - totals[0]) / 2000 < 30


def test_missing_gpu_or_cupy_raises_input_error(gpu, monkeypatch):
    def raise_no_device():
        raise RuntimeError("cudaErrorNoDevice")

    operator_device.import_cupy().cuda.runtime.memGetInfo = raise_no_device
    with pytest.raises(InputError, match="found no usable GPU"):
        FactorModel(device="cuda").fit(X)
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match=r"needs the package cupy.*\[cuda\]"):
        FactorModel(device="cuda").fit(X)

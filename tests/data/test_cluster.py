"""Fits on a local Dask cluster."""

import os
import pickle
import signal
import warnings

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorSurvival, InputError
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.storage import DiskArray
from hostfactor._data.view import View
from hostfactor._evaluation.cross_validation import cross_validate_dataset
from hostfactor._inference import initialization
from hostfactor._inference.initialization import GRAM_BATCH_FEATURES
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data, make_ordinal_target, make_survival_target
from hostfactor.cli.app import start_local_cluster
from hostfactor.pipeline import fit_model

distributed = pytest.importorskip("distributed")
dask_array = pytest.importorskip("dask.array")


@pytest.fixture(scope="module")
def cluster():
    with start_local_cluster(2, port=0) as cluster:
        yield cluster


def test_local_cluster_listens_on_loopback_only(cluster):
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    hosts = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


@pytest.mark.slow
def test_dask_array_uses_the_open_client(counts, cluster):
    with distributed.Client(cluster):
        counts.assert_matches_dense_fit(dask_array.from_array(counts.X, chunks=(110, 100)))
        with pytest.raises(InputError, match="cannot use a cluster"):
            FactorModel(inference="online").fit(dask_array.from_array(counts.X))


def test_array_in_memory_is_fitted_on_the_scheduler(counts, cluster):
    counts.assert_matches_dense_fit(counts.X, scheduler=cluster.scheduler_address)


def test_several_views_on_the_cluster_match_a_local_fit(counts, cluster):
    views = {"a": counts.X[:, :150], "b": np.where(np.arange(300)[:, None] % 4, counts.X[:, 150:], np.nan)}
    expected = FactorModel().fit(views)
    model = FactorModel(scheduler=cluster.scheduler_address).fit(views)
    np.testing.assert_allclose(model.components_, expected.components_, atol=1e-3)


@pytest.fixture
def empty_cluster():
    with distributed.LocalCluster(
        n_workers=0, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster


@pytest.mark.slow
def test_adaptive_cluster_starts_a_worker_for_the_fit(counts, empty_cluster):
    empty_cluster.adapt(minimum=0, maximum=1, interval="50 ms")
    counts.assert_matches_dense_fit(counts.X, scheduler=empty_cluster.scheduler_address)


def test_cluster_that_starts_no_worker_is_an_error(counts, empty_cluster, monkeypatch):
    monkeypatch.setattr("hostfactor._parallel.cluster.WORKER_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(InputError, match="has no workers"):
        FactorModel(scheduler=empty_cluster.scheduler_address).fit(counts.X)


@pytest.mark.slow
def test_folds_on_the_cluster_match_local_folds(cohort, cluster):
    dataset = Dataset([View(cohort.X.to_numpy())], outcomes=[MetadataColumn("y", list(cohort.y), CLASSES)])
    local_result = cross_validate_dataset(dataset, Settings(), n_folds=2)
    cluster_result = cross_validate_dataset(dataset, Settings(scheduler=cluster.scheduler_address), n_folds=2)
    pd.testing.assert_frame_equal(local_result.predictions, cluster_result.predictions, atol=1e-3)


@pytest.mark.slow
def test_chains_on_the_cluster_match_local_chains(cohort, cluster, monkeypatch):
    # `small_limits` patches only this process. A chain computes its own principal components, whose rounding depends on
    # the batch size, so this process must use the same size as the workers.
    monkeypatch.setattr(initialization, "GRAM_BATCH_FEATURES", GRAM_BATCH_FEATURES)

    def fit_components(scheduler):
        model = FactorClassifier(inference="gibbs", n_burnin=5, n_draws=10, n_chains=2, scheduler=scheduler)
        with pytest.warns():  # Ten draws do not converge.
            return model.fit(cohort.X, cohort.y).components_

    np.testing.assert_array_equal(fit_components(None), fit_components(cluster.scheduler_address))


def test_values_in_memory_bypass_the_scheduler(cluster):
    X = np.random.default_rng(0).normal(size=(140, 30_000))
    dataset = Dataset([View(X)], outcomes=[MetadataColumn("y", list(X[:, 0] > 0), CLASSES)])
    settings = Settings(scheduler=cluster.scheduler_address, max_genes=100)
    scheduler_bytes = []

    def record_scheduler_bytes(stage, completed, total):
        tasks = list(cluster.scheduler.tasks.values())
        scheduler_bytes.append(sum(len(pickle.dumps(task.run_spec)) for task in tasks))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        fit_model(dataset, settings, record_scheduler_bytes)
        cross_validate_dataset(dataset, settings, n_folds=2, progress=record_scheduler_bytes)
    assert 0 < max(scheduler_bytes) < X.nbytes / 100


def test_dask_counts_only_the_raw_and_the_standardized_chunks(cluster):
    X = make_factor_data(300, 400, 3).X.astype(np.float32)
    stored_bytes = []

    def record_stored_bytes(stage, completed, total):
        tasks = list(cluster.scheduler.tasks.values())
        stored_bytes.append(sum(task.nbytes for task in tasks if task.state == "memory"))

    with distributed.Client(cluster) as client:
        values = dask_array.from_array(X, chunks=(100, 400)).persist()
        fit_model(Dataset([View(values, client=client)]), Settings(), record_stored_bytes)
    assert 2 * X.nbytes <= max(stored_bytes) < 2.5 * X.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator_class", "make_target"), [(FactorSurvival, make_survival_target), (FactorOrdinal, make_ordinal_target)]
)
def test_clinical_outcomes_on_disk_and_on_a_cluster_match_memory(estimator_class, make_target, tmp_path, cluster):
    X, scores, _ = make_factor_data(300, 100, 3, density=0.3)
    rng = np.random.default_rng(0)
    predictors = {"age": rng.normal(size=300)}
    sample_weight = rng.uniform(0.5, 2, 300)
    true_eta = scores[:, 0] + 1.5 * np.cos(2 * scores[:, 1]) + predictors["age"]
    y = make_target(true_eta, rng)

    def fit_eta(values):
        model = estimator_class(nonlinear=True).fit(values, y, predictors=predictors, sample_weight=sample_weight)
        return model.explain(X, predictors=predictors).sum(axis=1).to_numpy()

    expected = fit_eta(X)
    assert np.corrcoef(expected, true_eta)[0, 1] > 0.85
    np.save(tmp_path / "x.npy", X)
    np.testing.assert_allclose(fit_eta(np.load(tmp_path / "x.npy", mmap_mode="r")), expected, atol=0.02)
    with distributed.Client(cluster):
        np.testing.assert_allclose(fit_eta(dask_array.from_array(X, chunks=(110, 100))), expected, atol=0.02)


@pytest.mark.parametrize("is_on_disk", [pytest.param(True, marks=pytest.mark.slow), False])
def test_worker_loss_during_a_fit_does_not_change_the_result(counts, cluster, tmp_path, is_on_disk):
    h5py = pytest.importorskip("h5py")
    X = np.nan_to_num(counts.X)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["X"] = X
    view = View(DiskArray(tmp_path / "x.h5", "X", X.shape) if is_on_disk else X)
    dataset = Dataset([view], outcomes=[MetadataColumn("y", counts.y.tolist(), CLASSES)])
    settings = Settings(scheduler=cluster.scheduler_address)
    killed_pids = []

    def kill_worker(stage, completed, total):
        # The first sweeps are local. After the last one, the workers hold the chunks that the predictor reads.
        if stage == "Fitting factors" and completed == len(expected.fit_record.objective):
            killed_pids.append(cluster.workers[0].pid)
            os.kill(killed_pids[0], signal.SIGKILL)

    expected = fit_model(dataset, settings)
    recovered = fit_model(dataset, settings, kill_worker)
    assert killed_pids
    with distributed.Client(cluster) as client:  # Closing a cluster may hang while a worker is restarting.
        client.wait_for_workers(2, timeout=60)
    np.testing.assert_array_equal(recovered.factors.loadings, expected.factors.loadings)
    np.testing.assert_array_equal(recovered.linear_predictor.feature_weights, expected.linear_predictor.feature_weights)

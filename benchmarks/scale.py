"""Large data: a sweep and a classifier against bare matrix products, stochastic inference, disk, sparse input, a
cluster, and mofapy2.

python -m benchmarks.scale sweep | classifier | online | online_small SETS_DIRECTORY | disk | sparse | cluster
python -m benchmarks.scale cluster_fit [SAMPLES] | mofa [SAMPLES]

Times are CPU seconds on one thread, except on the cluster. Each part runs in its own process, so that the peak memory
is that part's.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.mofa import fit_mofa
from benchmarks.timing import measure_cpu_seconds, read_memory_bytes, time_call
from hostfactor import FactorClassifier, FactorModel
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.view import View
from hostfactor._inference.variational import VariationalFit
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._settings import Settings
from hostfactor._simulation import compute_recovery, make_factor_data
from hostfactor.bundled import influenza

BYTES_PER_GB = 1e9
N_INITIAL_SAMPLES = 2000
N_CLUSTER_SWEEPS = 5
N_CLUSTER_FITS = 3
# Runs the command line, and then prints its peak memory and CPU time.
MEASURED_COMMAND_SCRIPT = """
import time
from hostfactor.cli.app import app
app(standalone_mode=False)
print([line for line in open('/proc/self/status') if 'VmHWM' in line], time.process_time(), 's')
"""


def make_sweep_function(view, y, n_factors=50):
    """Return a function that runs one sweep over `view`, with a logistic likelihood for `y`."""
    settings = Settings(n_factors=n_factors)
    dataset = Dataset([view], outcomes=[MetadataColumn("y", y.tolist(), CLASSES)])
    data = Preprocessor.fit_transform(dataset, settings)
    subsample = data.take_rows(np.arange(N_INITIAL_SAMPLES))
    operator = data.build_operator().weight_rows(np.ones(data.n_samples), np.zeros(view.n_genes))
    targets = operator.to_device(data.targets)
    fit = VariationalFit.from_training_data(subsample, subsample.build_operator(in_memory=True), settings)
    return lambda: fit.update(fit.compute_statistics(operator, targets))


def measure_sweep():
    X, scores, loadings = make_factor_data(100_000, 5000, 50)
    sweep_seconds = measure_cpu_seconds(make_sweep_function(View(X), scores[:, 0] > 0), repeats=2)
    product_seconds = measure_cpu_seconds(lambda: (X @ loadings.T).T @ X, repeats=2)
    ratio = sweep_seconds / product_seconds
    print(f"sweep {sweep_seconds:.2f} s, two bare products {product_seconds:.2f} s, ratio {ratio:.2f}")


def measure_classifier():
    X, scores, loadings = make_factor_data(60_000, 3000, 40)
    y = scores[:, 0] + np.random.default_rng(1).standard_normal(len(X)) > 0
    FactorClassifier().fit(X[:700, :300], y[:700])  # This loads the libraries and the kernels.
    product_seconds = measure_cpu_seconds(lambda: (X @ loadings.T).T @ X, repeats=3)
    model, seconds = time_call(FactorClassifier().fit, X, y)
    print(
        f"classifier {seconds:.1f} s, two bare products {product_seconds:.2f} s, ratio {seconds / product_seconds:.1f}"
    )
    print(compute_recovery(loadings, model.components_, model.support_))


def compute_log_likelihood(model, X):
    """Compute the mean log likelihood of the samples under the Gaussian with the fitted loadings and noise."""
    loadings = model.model_.factors.loadings.astype(float)
    precision = model.model_.factors.precision
    transform = model.model_.views[0]
    standardized = transform.transform(X)
    # The Woodbury identity and the matrix determinant lemma reduce both terms to K x K matrices.
    score_precision = np.eye(len(loadings)) + (loadings * precision) @ loadings.T
    projections = standardized @ (loadings * precision).T
    scores = np.linalg.solve(score_precision, projections.T).T
    squared_distances = standardized**2 @ precision - np.sum(projections * scores, axis=1)
    log_determinant = np.linalg.slogdet(score_precision)[1] + np.sum(np.log(2 * np.pi * transform.sd**2 / precision))
    return -(squared_distances.mean() + log_determinant) / 2


def simulate_sparse_factors(n_samples):
    return make_factor_data(n_samples, 5000, 50).X


def simulate_from_demo(n_samples):
    """Simulate from a fit to the bundled influenza study, whose factors overlap as real ones do."""
    expression = influenza()[0]
    factors = FactorModel().fit(expression).model_.factors
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_samples, expression.shape[1]), np.float32)
    X /= np.sqrt(factors.precision)
    X += rng.standard_normal((n_samples, factors.n_factors), np.float32) @ factors.loadings
    return X


def measure_online():
    for name, simulate in (("planted", simulate_sparse_factors), ("like the demo", simulate_from_demo)):
        X, new_X = np.split(simulate(102_000), [100_000])
        for inference in ("vb", "online"):
            model, seconds = time_call(FactorModel(inference=inference).fit, X)
            print(f"{name}, {inference}: {seconds:.1f} s, {model.n_iter_} steps, {model.n_factors_} factors")
            print(f"  held-out log likelihood {compute_log_likelihood(model, new_X):.1f}")


def measure_online_small(sets_directory):
    from benchmarks.accuracy import SEEDS, compute_metrics, load_task, make_splits

    for name in ("flu_gse30550", "tb_gse19491", "tb_gse94438"):
        X, y, groups = load_task(Path(sets_directory), name)
        splits = make_splits(y, groups, SEEDS[0])
        test_rows = np.concatenate([test for _, test in splits])
        folds = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
        for batch_size in (None, 36, 63, 126):
            settings = {"inference": "online", "batch_size": batch_size, "n_epochs": 4} if batch_size else {}
            model = FactorClassifier(**settings)
            probabilities = []
            for train, test in splits:
                model.fit(X[train], y[train], groups[train])
                probabilities.append(model.predict_proba(X[test]))
            auc = compute_metrics(y[test_rows], np.vstack(probabilities), folds)["score"]
            print(f"{name}, minibatch {batch_size}: AUC {auc:.1f}, {model.n_factors_} factors")


def measure_disk(n_samples=200_000, n_genes=5000):
    import anndata
    import h5py

    loadings = make_factor_data(1, n_genes, 20).loadings
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((n_samples, 20), np.float32)
    sample_ids = [f"s{index}" for index in range(n_samples)]
    obs = pd.DataFrame({"y": np.where(scores[:, 0] > 0, "case", "control")}, sample_ids)
    var = pd.DataFrame(index=[f"g{index}" for index in range(n_genes)])
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/x.h5ad"
        anndata.AnnData(obs=obs, var=var).write_h5ad(path)
        with h5py.File(path, "a") as file:
            X = file.create_dataset("X", (n_samples, n_genes), "f4")
            for start in range(0, n_samples, 2000):
                signal = scores[start : start + 2000] @ loadings
                X[start : start + 2000] = signal + rng.standard_normal(signal.shape, np.float32)
        arguments = ["fit", path, "--outcome", "y", "--out", f"{directory}/out"]
        subprocess.run([sys.executable, "-c", MEASURED_COMMAND_SCRIPT, *arguments], check=True)


def simulate_sparse_counts(n_samples, n_genes, nonzeros_per_sample, chunk_rows=250):
    """Generate a CSR matrix of counts with ten factors, without a dense temporary of its size."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    loadings = make_factor_data(1, n_genes, 10, density=0.1).loadings
    stride = n_genes // nonzeros_per_sample
    indices = np.empty((n_samples, nonzeros_per_sample), np.int32)
    counts = np.empty((n_samples, nonzeros_per_sample), np.float32)
    for rows in np.split(np.arange(n_samples), n_samples // chunk_rows):
        genes = stride * np.arange(nonzeros_per_sample) + rng.integers(stride, size=(chunk_rows, nonzeros_per_sample))
        log_values = np.take_along_axis(rng.standard_normal((chunk_rows, 10), np.float32) @ loadings, genes, axis=1)
        indices[rows] = genes
        counts[rows] = np.ceil(3 * np.exp(log_values))
    row_pointers = nonzeros_per_sample * np.arange(n_samples + 1, dtype=np.int32)
    return sparse.csr_array((counts.ravel(), indices.ravel(), row_pointers), (n_samples, n_genes))


def measure_sparse(n_samples=200_000, n_genes=20_000, nonzeros_per_sample=1000):
    # A small fit loads the libraries and the kernels before the baseline is read.
    FactorModel().fit(make_factor_data(40, 60, 2).X)
    baseline_bytes = read_memory_bytes("VmRSS")
    X = simulate_sparse_counts(n_samples, n_genes, nonzeros_per_sample)
    model, seconds = time_call(FactorModel().fit, X)
    data_bytes = X.data.nbytes + X.indices.nbytes
    peak_bytes = read_memory_bytes("VmHWM") - baseline_bytes
    print(
        f"{data_bytes / BYTES_PER_GB:.2f} GB, peak {peak_bytes / data_bytes:.2f} times that; "
        f"{seconds:.0f} s, {model.n_factors_} factors"
    )


def read_loopback_bytes():
    import psutil

    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure_cluster(n_genes=5000, n_chunks=8):
    import dask.array
    from distributed import Client

    from hostfactor.cli.app import start_local_cluster

    for n_workers, chunk_rows in ((1, 10_000), (2, 10_000), (2, 2500)):
        n_samples = n_chunks * chunk_rows
        X = dask.array.random.default_rng(0).standard_normal((n_samples, n_genes), (chunk_rows, -1), dtype=np.float32)
        with start_local_cluster(n_workers, port=0) as cluster, Client(cluster) as client:
            run_sweep = make_sweep_function(View(X.persist(), client=client), np.arange(n_samples) % 2)
            run_sweep()
            initial_bytes = read_loopback_bytes()
            durations = []
            for _ in range(N_CLUSTER_SWEEPS):
                start = time.perf_counter()
                run_sweep()
                durations.append(time.perf_counter() - start)
            bytes_per_sweep = (read_loopback_bytes() - initial_bytes) / N_CLUSTER_SWEEPS
        seconds = np.median(durations)
        print(f"{n_workers} workers, chunks of {chunk_rows}: {seconds:.2f} s, {bytes_per_sweep / 1e6:.1f} MB")


def simulate_chunk(scores, loadings, seed):
    return scores @ loadings + np.random.default_rng(seed).standard_normal((len(scores), loadings.shape[1]), np.float32)


def measure_cluster_fit(n_samples="600000", n_genes=2000, chunk_rows=5000):
    """Time a whole classifier on one and on two single-threaded workers, with the client's share in CPU seconds."""
    import dask
    import dask.array
    from distributed import Client, wait

    from hostfactor.cli.app import start_local_cluster

    rng = np.random.default_rng(1)
    loadings = make_factor_data(1, n_genes, 40).loadings
    scores = rng.standard_normal((int(n_samples), 40), np.float32)
    y = scores[:, 0] + rng.standard_normal(len(scores)) > 0
    chunks = [
        dask.array.from_delayed(
            dask.delayed(simulate_chunk)(chunk_scores, loadings, seed), (len(chunk_scores), n_genes), np.float32
        )
        for seed, chunk_scores in enumerate(np.array_split(scores, len(scores) // chunk_rows), start=2)
    ]
    durations = []
    for n_workers in (1, 2):
        with start_local_cluster(n_workers, port=0) as cluster, Client(cluster):
            X = dask.array.concatenate(chunks).persist()
            wait(X)
            FactorClassifier().fit(X[:12_000, :100], y[:12_000])  # This loads the libraries in every process.
            runs = []
            for _ in range(N_CLUSTER_FITS):
                start = time.perf_counter()
                _, client_seconds = time_call(FactorClassifier().fit, X, y)
                runs.append(time.perf_counter() - start)
                print(f"{n_workers} workers: {runs[-1]:.1f} s; client and scheduler {client_seconds:.1f} CPU s")
            durations.append(min(runs))
    print(f"two workers are {durations[0] / durations[1]:.2f} times as fast as one")


def measure_mofa(n_samples="3000"):
    X, _, loadings = make_factor_data(int(n_samples), 5000, 20)
    model = FactorModel(max_factors=50)
    seconds = measure_cpu_seconds(lambda: model.fit(X), repeats=2)
    mofa_seconds, mofa_loadings, mofa_support = fit_mofa(X, model.n_factors_, drop=None)
    print(f"hostfactor {seconds:.2f} s", compute_recovery(loadings, model.components_, model.support_))
    mofa_recovery = compute_recovery(loadings, mofa_loadings, mofa_support)
    print(f"mofapy2 {mofa_seconds:.0f} s, {mofa_seconds / seconds:.0f} times slower", mofa_recovery)


BENCHMARKS = {
    "sweep": measure_sweep,
    "classifier": measure_classifier,
    "online": measure_online,
    "online_small": measure_online_small,
    "disk": measure_disk,
    "sparse": measure_sparse,
    "cluster": measure_cluster,
    "cluster_fit": measure_cluster_fit,
    "mofa": measure_mofa,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        BENCHMARKS[sys.argv[1]](*sys.argv[2:])

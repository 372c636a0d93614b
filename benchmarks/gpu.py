"""A sweep and a whole classifier on a GPU, in wall time, for data that are already there as a CuPy array.

python -m benchmarks.gpu [SAMPLES] [profile]

A smaller fit first compiles the kernels, and is compared with the same fit on the CPU. With `profile`, the functions
that take the most time are listed too.
"""

import cProfile
import pstats
import sys
import time
import warnings

import cupy
import numpy as np

from benchmarks.scale import make_sweep_function
from hostfactor import FactorClassifier
from hostfactor._data.view import View
from hostfactor._simulation import compute_recovery, make_factor_data

N_GENES = 5000
N_FACTORS = 64
# This exceeds the subsample, so that the comparison runs the code of a large fit.
N_COMPARED_SAMPLES = 20_000
N_PREDICTED_SAMPLES = 100_000
N_PROFILE_LINES = 60
# By stage, the function whose cumulative time is reported.
STAGE_FUNCTIONS = {
    "labels": "_build_dataset",
    "preprocessing": "_preprocess",
    "standardization": "build_operator",
    "start": "from_training_data",
    "sweeps on the subsample": "run_batch",
    "sweeps on all samples": "finish_batch",
    "networks": "summarize_fit",
    "halves": "fit_split_halves",
    "predictor": "fit_predictor",
}


def measure_seconds(function, repeats=1):
    """Return the median wall time of `repeats` calls, each until the GPU is idle."""
    durations = []
    for _ in range(repeats):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        function()
        cupy.cuda.runtime.deviceSynchronize()
        durations.append(time.perf_counter() - start)
    return np.median(durations)


def simulate_on_gpu(n_samples, loadings):
    """Generate X on the GPU, and two classes that follow the first factor on the host."""
    rng = cupy.random.default_rng(0)
    scores = rng.standard_normal((n_samples, N_FACTORS), dtype=cupy.float32)
    X = scores @ cupy.asarray(loadings)
    for chunk in cupy.array_split(X, 100):
        chunk += rng.standard_normal(chunk.shape, dtype=cupy.float32)
    return X, cupy.asnumpy(scores[:, 0] + rng.standard_normal(n_samples) > 0)


def compare_with_cpu(loadings):
    X, y = simulate_on_gpu(N_COMPARED_SAMPLES, loadings)
    host_X = cupy.asnumpy(X)
    gpu_model = FactorClassifier()
    cpu_model = FactorClassifier()
    print(f"first fit on the GPU, with compilation: {measure_seconds(lambda: gpu_model.fit(X, y)):.1f} s")
    print(f"first fit on the CPU, with compilation: {measure_seconds(lambda: cpu_model.fit(host_X, y)):.1f} s")
    print(f"factors: {gpu_model.n_factors_} on the GPU, {cpu_model.n_factors_} on the CPU")
    if gpu_model.n_factors_ == cpu_model.n_factors_:
        print(f"largest difference in a loading: {np.abs(gpu_model.components_ - cpu_model.components_).max():.1e}")
    differences = gpu_model.predict_proba(X[:2000]) - cpu_model.predict_proba(host_X[:2000])
    print(f"largest difference in a probability: {np.abs(differences).max():.1e}")


def measure_classifier(X, y, loadings, *, lists_functions):
    model = FactorClassifier()
    print(f"a classifier: {measure_seconds(lambda: model.fit(X, y)):.1f} s, {model.n_iter_} sweeps")
    print(" ", compute_recovery(loadings, model.components_, model.support_))
    with cProfile.Profile() as profile:
        model.fit(X, y)
    statistics = pstats.Stats(profile)
    functions = statistics.get_stats_profile().func_profiles
    for stage, name in STAGE_FUNCTIONS.items():
        print(f"  {stage}: {functions[name].cumtime if name in functions else np.nan:.2f} s")
    if lists_functions:
        statistics.strip_dirs().sort_stats("cumulative").print_stats(N_PROFILE_LINES)
    new_X = X[:N_PREDICTED_SAMPLES]
    print(f"probabilities of {len(new_X):,} samples: {measure_seconds(lambda: model.predict_proba(new_X)):.1f} s")


def measure_sweep(X, y, loadings, *, lists_functions):
    device_loadings = cupy.asarray(loadings)
    product_seconds = measure_seconds(lambda: (X @ device_loadings.T).T @ X, repeats=9)
    run_sweep = make_sweep_function(View(X), y, N_FACTORS)
    sweep_seconds = measure_seconds(run_sweep, repeats=9)
    print(
        f"a sweep: {1000 * sweep_seconds:.1f} ms; two bare products: {1000 * product_seconds:.1f} ms; "
        f"ratio {sweep_seconds / product_seconds:.2f}"
    )
    if lists_functions:
        with cProfile.Profile() as profile:
            measure_seconds(run_sweep, repeats=10)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(N_PROFILE_LINES // 2)


def main(n_samples="1000000", mode=""):
    loadings = make_factor_data(1, N_GENES, N_FACTORS).loadings
    compare_with_cpu(loadings)
    X, y = simulate_on_gpu(int(n_samples), loadings)
    measure_classifier(X, y, loadings, lists_functions=mode == "profile")
    measure_sweep(X, y, loadings, lists_functions=mode == "profile")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    main(*sys.argv[1:])

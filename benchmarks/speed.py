"""Speed, recovery and memory on synthetic data, compared with mofapy2. All times are CPU seconds on one thread.

python -m benchmarks.speed [recovery] [shuffled] [mofa] [scaling] [growth] [memory]
"""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.mofa import fit_mofa
from benchmarks.timing import get_child_cpu_seconds, measure_cpu_seconds, read_memory_bytes, time_call
from hostfactor import FactorClassifier, FactorModel, cross_validate
from hostfactor._simulation import compute_recovery, make_factor_data, make_weak_factor_classification

MAX_FACTORS = 50
SEEDS = (100, 101, 102)


def measure_command_seconds(*arguments, repeats=3):
    """Return the median CPU seconds of a command, after one run that warms up the caches."""
    times = []
    for _ in range(repeats + 1):
        start = get_child_cpu_seconds()
        subprocess.run(arguments, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        times.append(get_child_cpu_seconds() - start)
    return np.median(times[1:])


def measure_recovery():
    uneven = {"density": np.geomspace(0.01, 0.2, 20), "noise": np.linspace(0.5, 1.5, 5569)}
    designs = {
        "even": partial(make_factor_data, 280, 5569, 20),
        "40 factors": partial(make_factor_data, 491, 4732, 40),
        "uneven": partial(make_factor_data, 280, 5569, 20, **uneven),
    }
    for name, make_data in designs.items():
        for seed in SEEDS:
            X, _, loadings = make_data(seed=seed)
            model = FactorModel(max_factors=MAX_FACTORS).fit(X)
            print(name, compute_recovery(loadings, model.components_, model.support_))

    y = np.arange(280) % 10 < 3
    factor_counts = []
    deviations = []
    for seed in range(100, 120):
        noise = make_factor_data(380, 5569, 1, density=0, seed=seed).X
        model = FactorClassifier().fit(noise[:280], y)
        factor_counts.append(model.n_factors_)
        deviations.append(np.abs(model.predict_proba(noise[280:])[:, 1] - 0.3).max())
    print("pure noise: factors", factor_counts)
    print("  largest deviation from the class frequency", max(deviations))

    for settings in ({}, {"direct_genes": False}, {"joint": False}):
        aucs = []
        for seed in SEEDS:
            X, y = make_weak_factor_classification(1200, 5000, n_weak_genes=60, size=0.3, seed=seed)
            model = FactorClassifier(**settings).fit(X[:200], y[:200])
            aucs.append(roc_auc_score(y[200:], model.decision_function(X[200:])))
        print("weak factor: AUC", settings, np.mean(aucs).round(3))


def measure_shuffled():
    X, scores, _ = make_factor_data(280, 5569, 20, seed=SEEDS[0])
    aucs = []
    for seed in range(10):
        y = np.random.default_rng(seed).permutation(scores[:, 0] > 0)
        aucs.append(cross_validate(FactorClassifier(), X, y).metrics["y"]["auc"])
    print(f"shuffled labels: mean AUC {np.mean(aucs):.3f}, from {min(aucs):.2f} to {max(aucs):.2f}")


def measure_mofa():
    X, scores, loadings = make_factor_data(280, 5569, 20, seed=SEEDS[0])
    mofa_seconds, mofa_loadings, mofa_support = fit_mofa(X, FactorModel().fit(X).n_factors_, drop=None)
    print(f"mofapy2 {mofa_seconds:.1f} s", compute_recovery(loadings, mofa_loadings, mofa_support))
    times = {
        "FactorModel": measure_cpu_seconds(lambda: FactorModel().fit(X)),
        "FactorClassifier": measure_cpu_seconds(lambda: FactorClassifier().fit(X, scores[:, 0] > 0)),
    }
    executable = Path(sys.executable).with_name("hostfactor")
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/x.tsv"
        table = pd.DataFrame(X.T).add_prefix("s").add_prefix("g", axis=0).rename_axis("gene")
        table.to_csv(path, sep="\t", float_format="%.4f")
        times["hostfactor fit"] = measure_command_seconds(executable, "fit", path, "--out", f"{directory}/out")
        times["hostfactor --help"] = measure_command_seconds(executable, "--help")
    for name, seconds in times.items():
        print(f"{name} {seconds:.3f} s, {mofa_seconds / seconds:.1f} times faster")


def measure_scaling():
    for n_samples, n_genes in ((280, 5569), (2800, 5569), (280, 55690)):
        X = make_factor_data(n_samples, n_genes, 20, seed=SEEDS[0]).X
        model = FactorModel(max_factors=MAX_FACTORS, max_genes=None)
        seconds = measure_cpu_seconds(partial(model.fit, X), repeats=3)
        print(X.shape, f"{seconds:.2f} s, {model.n_factors_} factors")


def measure_growth():
    """Time cross-validation as one matrix is divided into more views."""
    X, scores, _ = make_factor_data(600, 4000, 8, seed=SEEDS[0])
    X += 8
    y = scores[:, 0] + np.random.default_rng(0).normal(size=len(X)) > 0
    run = partial(cross_validate, FactorClassifier(), jobs=1)
    run(X[:60], y[:60], n_folds=2)  # This loads the kernels.
    for n_views in (2, 20):
        views = {f"view_{index}": view for index, view in enumerate(np.array_split(X[:200], n_views, axis=1))}
        print(f"{n_views} views: {time_call(partial(run, views, y[:200], n_folds=3))[1]:.1f} s")


def measure_memory():
    """Run `print_peak_memory` in a new process, because a process's peak never decreases."""
    code = "from benchmarks.speed import print_peak_memory; print_peak_memory()"
    subprocess.run([sys.executable, "-c", code], check=True)


def print_peak_memory():
    # A small fit loads the libraries and kernels, which belong to the baseline.
    FactorClassifier().fit(make_factor_data(40, 60, 2).X, np.arange(40) % 2)
    baseline = read_memory_bytes("VmRSS")
    X, scores, _ = make_factor_data(1000, 50_000, 20)
    for max_genes in (6000, None):
        FactorClassifier(max_genes=max_genes).fit(X, scores[:, 0] > 0)
        peak = read_memory_bytes("VmHWM") - baseline
        print(f"max_genes={max_genes}: {peak / X.nbytes:.2f} times the matrix, the matrix included")


PARTS = {
    "recovery": measure_recovery,
    "shuffled": measure_shuffled,
    "mofa": measure_mofa,
    "scaling": measure_scaling,
    "growth": measure_growth,
    "memory": measure_memory,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()

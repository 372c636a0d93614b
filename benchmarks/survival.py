"""Harrell's C and fitting time compared with Cox glmnet, on the same folds and the same preprocessed genes.

python -m benchmarks.survival SETS_DIRECTORY [--sets NAME ...] [--cache DIRECTORY]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.stats import rankdata
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits

from benchmarks.datasets import get_metadata, read_cohort
from benchmarks.glmnet import fit_glmnet
from benchmarks.timing import time_call
from hostfactor import FactorSurvival
from hostfactor._outcomes.survival_statistics import make_harrell_metric

# The time and event columns of each cohort.
SURVIVAL_COLUMNS = {
    "surv_breast_hatzis": ["time", "event"],
    "surv_breast_vijver": ["time", "event"],
    "surv_dlbcl_lenz": ["time", "event"],
    "surv_ovarian_karlan": ["time", "event"],
    "breast_nki": ["t.dmfs", "e.dmfs"],
    "breast_vdx": ["t.dmfs", "e.dmfs"],
}
ALPHAS = ("0", "0.02", "0.5")
PANEL_SIZE = 20
# The design was chosen on the folds of seeds 0, 1, 2, 10 and 11.
SEEDS = (20, 21)


def load_task(sets_directory, name):
    """Load the samples that have both a time and an event status."""
    dataset = read_cohort(sets_directory / name)
    y = get_metadata(dataset)[SURVIVAL_COLUMNS[name]].set_axis(["time", "event"], axis=1).astype(float).dropna()
    return dataset.views[0].values[y.index], y.reset_index(drop=True)


def make_splits(y, seed):
    return list(StratifiedKFold(5, shuffle=True, random_state=seed).split(y, y["event"]))


def compute_c_index(y, risk):
    metric = make_harrell_metric(y["time"].to_numpy(), y["event"].to_numpy() > 0, risk, np.zeros(len(y), int))
    return 100 * metric(np.ones((1, len(y)))).item()


def run_fold(X, y, train, test, run_glmnet):
    train_y = y.iloc[train]
    test_y = y.iloc[test]
    model, seconds = time_call(FactorSurvival().fit, X[train], train_y)
    results = {
        ("seconds", "hostfactor"): seconds,
        ("C", "hostfactor"): compute_c_index(test_y, model.predict(X[test])),
    }

    inner_folds = np.zeros(len(train), int)
    for fold, (_, inner_test) in enumerate(make_splits(train_y, seed=0)):
        inner_folds[inner_test] = fold
    transform = model.model_.views[0]
    train_X = np.nan_to_num(transform.transform(X[train]))
    test_X = np.nan_to_num(transform.transform(X[test]))
    # glmnet rejects a time of 0, and a Cox model depends only on the order of the times.
    ranked_y = np.column_stack([rankdata(train_y["time"]), train_y["event"]])
    for alpha in ALPHAS:
        glmnet_seconds, risks = run_glmnet(train_X, ranked_y, inner_folds, test_X, PANEL_SIZE, (alpha,))
        results["C", f"alpha {alpha}"] = compute_c_index(test_y, risks["tuned"][:, 0])
        results["seconds", f"alpha {alpha}"] = glmnet_seconds["tuned"]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(SURVIVAL_COLUMNS))
    parser.add_argument("--cache", type=Path, help="a directory that caches glmnet's results and times")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    run_glmnet = Memory(arguments.cache, verbose=0).cache(fit_glmnet)
    # Load the kernels before timing.
    FactorSurvival().fit(np.random.default_rng(0).normal(size=(20, 40)), {"time": range(20), "event": [1] * 20})
    rows = {}
    with threadpool_limits(1):
        for name in arguments.sets:
            X, y = load_task(arguments.directory, name)
            splits = [split for seed in SEEDS for split in make_splits(y, seed)]
            rows[name] = (
                pd.DataFrame([run_fold(X, y, train, test, run_glmnet) for train, test in splits]).mean().to_dict()
            )
    table = pd.DataFrame(rows).T
    leads = table["C"].rsub(table["C", "hostfactor"], axis=0).drop(columns="hostfactor")
    table.loc["mean"] = table.mean()
    for metric in ("C", "seconds"):
        print(f"\n{metric}\n{table[metric].round(2).to_string()}")
    print(f"\nLead in C\n{leads.agg(['mean', 'sem']).round(2).to_string()}")


if __name__ == "__main__":
    main()

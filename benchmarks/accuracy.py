"""Accuracy and fitting time compared with R's glmnet, on the same folds and the same preprocessed genes.

python -m benchmarks.accuracy SETS_DIRECTORY [--sets NAME ...] [--variants] [--cache DIRECTORY] [--speed]
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold
from threadpoolctl import threadpool_limits

from benchmarks.datasets import encode_subjects, get_metadata, read_cohort
from benchmarks.glmnet import ALPHAS, fit_glmnet
from benchmarks.timing import time_call
from hostfactor import FactorClassifier, FactorRegressor, InputError
from hostfactor._evaluation.categorical_metrics import compute_macro_auc

FIRST_SETS = [
    *("breast_nki", "breast_vdx", "breast_west", "cns_pomeroy", "covid_gse152641", "covid_gse172114", "flu_gse30550"),
    *("leukemia_golub", "lymphoma_shipp", "prostate_singh", "rsv_gse17156", "sarcoma_nakayama", "tb_gse19439"),
    *("tb_gse19491", "tb_gse37250", "tb_gse94438", "tb_hiv", "tb_rnaseq_4cohorts", "tb_tornheim"),
]
LATER_SETS = [
    *("asthma_pandey", "autism_luo", "breast_gravier", "lung_beer_3y", "ovarian_marchini_relapse", "ovarian_partheen"),
    "p53_subramanian",
]
CLASSIFICATION_SETS = FIRST_SETS + LATER_SETS
REGRESSION_SETS = ["riboflavin", "liver_toxicity"]
# The design was chosen on the folds of seeds 0 and 1.
SEEDS = (10, 11)
PANEL_SIZE = 20
MIN_CLASS_SIZE = 10
VARIANTS = {"panel": {"panel_size": PANEL_SIZE}, "two_step": {"joint": False}}


class Task(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray


def load_task(sets_directory, name):
    """Load a cohort, without the classes that have fewer than MIN_CLASS_SIZE samples."""
    dataset = read_cohort(sets_directory / name)
    X = dataset.views[0].values
    labels = get_metadata(dataset)["label"]
    groups = encode_subjects(dataset)
    if name in REGRESSION_SETS:
        return Task(X, labels.to_numpy(float), groups)
    rows = (labels.map(labels.value_counts()) >= MIN_CLASS_SIZE).to_numpy()
    return Task(np.ascontiguousarray(X[rows]), np.unique(labels[rows], return_inverse=True)[1], groups[rows])


def make_splits(y, groups, seed):
    splitter = GroupKFold if y.dtype.kind == "f" else StratifiedGroupKFold
    return list(splitter(5, shuffle=True, random_state=seed).split(y, y, groups))


def assign_inner_folds(y, groups):
    """Return each sample's fold in glmnet's cross-validation."""
    folds = np.zeros(len(y), int)
    for fold, (_, test) in enumerate(make_splits(y, groups, seed=0)):
        folds[test] = fold
    return folds


def predict_estimates(model, X):
    """Predict values or probabilities. If the data are rejected as shifted, align the model first, as a user would."""
    method = "predict" if isinstance(model, FactorRegressor) else "predict_proba"
    try:
        estimates = getattr(model, method)(X)
    except InputError:
        print(f"{model} rejected {len(X)} samples, and was aligned")
        estimates = getattr(model.aligned_to(X), method)(X)
    return estimates.reshape(len(X), -1)


def run_fold(task, train, test, is_absent, variants, run_glmnet):
    """Return the predictions and the CPU seconds of one fold, both by method."""
    X = task.X[train]
    y = task.y[train]
    new_X = task.X[test]
    groups = task.groups[train]
    fit_groups = groups if len(set(groups)) < len(groups) else None
    estimator_type = FactorRegressor if y.dtype.kind == "f" else FactorClassifier

    model, seconds = time_call(estimator_type().fit, X, y, fit_groups)
    predictions = {
        "hostfactor": predict_estimates(model, new_X),
        "half_absent": predict_estimates(model, np.where(is_absent, np.nan, new_X)),
    }
    if variants and estimator_type is FactorClassifier:
        for name, settings in VARIANTS.items():
            predictions[name] = predict_estimates(FactorClassifier(**settings).fit(X, y, fit_groups), new_X)

    inner_folds = assign_inner_folds(y, groups)
    transform = model.model_.views[0]
    glmnet_seconds, glmnet_predictions = run_glmnet(
        np.nan_to_num(transform.transform(X)), y, inner_folds, np.nan_to_num(transform.transform(new_X)), PANEL_SIZE
    )
    return predictions | glmnet_predictions, {"hostfactor": seconds} | glmnet_seconds


def compute_metrics(y, predictions, folds):
    """Compute R², or the within-fold AUC and the Brier score relative to the class frequencies, in percent."""
    if y.dtype.kind == "f":
        return {"score": 100 * r2_score(y, predictions)}
    indicators = np.eye(y.max() + 1)[y]
    brier = np.sum((predictions - indicators) ** 2) / np.sum((indicators - indicators.mean(axis=0)) ** 2)
    auc = compute_macro_auc(indicators > 0, predictions, folds, np.ones((1, len(y)))).item()
    return {"score": 100 * auc, "brier": 100 * brier}


def run_task(task, variants, run_glmnet):
    """Return the mean of each metric and method over the repeated cross-validations."""
    results = defaultdict(list)
    for repeat, seed in enumerate(SEEDS):
        is_absent = np.random.default_rng(repeat).random(task.X.shape[1]) < 0.5
        splits = make_splits(task.y, task.groups, seed)
        predictions_by_method = defaultdict(list)
        for train, test in splits:
            predictions, seconds = run_fold(task, train, test, is_absent, variants, run_glmnet)
            for method, values in predictions.items():
                predictions_by_method[method].append(values)
            for method, value in seconds.items():
                results["seconds", method].append(value)
        test_rows = np.concatenate([test for _, test in splits])
        folds = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
        for method, parts in predictions_by_method.items():
            for metric, value in compute_metrics(task.y[test_rows], np.vstack(parts), folds).items():
                results[metric, method].append(value)
    return {key: np.mean(values) for key, values in results.items()}


def measure_speed(task):
    """Time a classifier and one cv.glmnet at alpha 1, on all samples. Only the classifier's time has preprocessing."""
    X, y, groups = task
    model, seconds = time_call(FactorClassifier().fit, X, y, groups if len(set(groups)) < len(groups) else None)
    standardized = np.nan_to_num(model.model_.views[0].transform(X))
    inner_folds = assign_inner_folds(y, groups)
    glmnet_seconds, _ = fit_glmnet(standardized, y, inner_folds, standardized[:2], PANEL_SIZE, alphas=("1",))
    return {"hostfactor": seconds, "glmnet": glmnet_seconds["alpha 1"], "ratio": seconds / glmnet_seconds["alpha 1"]}


def print_results(table):
    subsets = {"first sets": FIRST_SETS, "later sets": LATER_SETS, "class sets": CLASSIFICATION_SETS}
    aucs = table.loc[table.index.isin(CLASSIFICATION_SETS), "score"]
    for title, names in subsets.items():
        table.loc[f"mean of the {title}"] = table[table.index.isin(names)].mean()
    for metric in table.columns.unique(0):
        print(f"\n{metric}\n{table[metric].dropna(how='all').round(2).to_string()}")
    for peer in [*(f"alpha {alpha}" for alpha in ALPHAS), "tuned"]:
        lead = aucs["hostfactor"] - aucs[peer]
        print(f"AUC lead over {peer}: {lead.mean():.2f}, standard error {lead.sem():.2f}, median {lead.median():.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=[*CLASSIFICATION_SETS, *REGRESSION_SETS])
    parser.add_argument("--variants", action="store_true", help="also fit a panel and a two-step model")
    parser.add_argument("--cache", type=Path, help="a directory that caches glmnet's results and times")
    parser.add_argument("--speed", action="store_true", help="only time one classifier and one lasso per cohort")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    # Load the kernels before timing.
    FactorClassifier().fit(np.random.default_rng(0).normal(size=(20, 40)), np.arange(20) % 2)
    run_glmnet = Memory(arguments.cache, verbose=0).cache(fit_glmnet)
    with threadpool_limits(1):
        if arguments.speed:
            names = [name for name in arguments.sets if name not in REGRESSION_SETS]
            times = pd.DataFrame({name: measure_speed(load_task(arguments.directory, name)) for name in names}).T
            print(pd.concat([times, times.agg(["median", "mean"])]).round(2).to_string())
            return
        rows = {
            name: run_task(load_task(arguments.directory, name), arguments.variants, run_glmnet)
            for name in arguments.sets
        }
    print_results(pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()

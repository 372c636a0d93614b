"""Clinical predictors, ordered classes, the nonlinear head, and the calibration of survival probabilities.

python -m benchmarks.outcomes SETS_DIRECTORY [--parts NAME ...]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits

from benchmarks import accuracy, survival
from benchmarks.datasets import get_metadata, read_cohort
from hostfactor import FactorClassifier, FactorOrdinal, FactorRegressor, FactorSurvival, cross_validate
from hostfactor._simulation import (
    compute_true_survival,
    make_factor_data,
    make_interaction_classification,
    make_ordinal_target,
    make_survival_target,
)

SEEDS = (10, 11)
BREAST_PREDICTORS = ["grade", "node", "size", "age"]
# The cohort, the estimator, the outcome's columns and the predictors' columns.
PREDICTOR_CASES = [
    ("breast_nki", FactorSurvival, ["t.dmfs", "e.dmfs"], BREAST_PREDICTORS),
    ("breast_vdx", FactorSurvival, ["t.dmfs", "e.dmfs"], ["grade", "size", "age"]),
    ("surv_ovarian_karlan", FactorSurvival, ["time", "event"], ["age", "stage", "grade"]),
    ("surv_dlbcl_lenz", FactorSurvival, ["time", "event"], ["treatment"]),
    ("multi_cll", FactorSurvival, ["time", "event"], ["age", "sex", "pretreated", "label"]),
    ("multi_lusc", FactorSurvival, ["time", "event"], ["sex", "packs"]),
    ("breast_nki", FactorClassifier, ["label"], BREAST_PREDICTORS),
    ("ovarian_marchini_relapse", FactorClassifier, ["label"], ["age", "histology", "grade", "substage"]),
    ("ovarian_partheen", FactorClassifier, ["label"], ["age", "debulking", "substage"]),
    ("tb_gse94438", FactorClassifier, ["label"], ["age", "sex", "region"]),
    ("flu_gse30550", FactorClassifier, ["label"], ["age", "sex"]),
    ("liver_toxicity", FactorRegressor, ["label"], ["Dose.Group", "Time.Group"]),
]
ORDINAL_CASES = [
    ("breast_nki", "grade"),
    ("breast_vdx", "grade"),
    ("surv_ovarian_karlan", "stage"),
    ("ovarian_marchini_relapse", "grade"),
    ("liver_toxicity", "Dose.Group"),
    ("liver_toxicity", "Time.Group"),
]
MIN_ORDINAL_CLASS_SIZE = 5


def load_cohort(sets_directory, name):
    dataset = read_cohort(sets_directory / name)
    return dataset.views[0].values, get_metadata(dataset)


def measure_predictors(sets_directory):
    """Cross-validate the genes, the clinical predictors, and both. The primary metric is in percent."""
    rows = {}
    for name, estimator_type, outcome_columns, predictor_columns in PREDICTOR_CASES:
        X, metadata = load_cohort(sets_directory, name)
        runs = []
        for seed in SEEDS:
            validation = cross_validate(
                estimator_type(random_state=seed),
                X,
                metadata[outcome_columns],
                groups=metadata.get("subject"),
                predictors=metadata[predictor_columns],
                n_folds=5,
                jobs=1,
            )
            (metrics,) = validation.metrics.values()
            key = next(key for key in ("c_index", "auc", "r2") if key in metrics)
            run = {inputs: input_metrics[key] for inputs, input_metrics in metrics["alone"].items()}
            runs.append(run | {"both": metrics[key]})
        rows[name, key] = 100 * pd.DataFrame(runs).mean()
    table = pd.DataFrame(rows).T
    return table.assign(over_better=table["both"] - table[["predictors", "genes"]].max(axis=1))


def compute_log_score(estimator_type, X, y):
    """Compute the mean held-out log probability of the true class."""
    probabilities = []
    for seed in SEEDS:
        for train, test in StratifiedKFold(5, shuffle=True, random_state=seed).split(y, y):
            predicted = estimator_type().fit(X[train], y[train]).predict_proba(X[test])
            probabilities.append(predicted[np.arange(len(test)), y[test]])
    return np.log(np.concatenate(probabilities)).mean()


def measure_ordinal(sets_directory):
    """Compare the log scores of the ordinal and the unordered classifier."""
    cases = {}
    for name, column in ORDINAL_CASES:
        X, metadata = load_cohort(sets_directory, name)
        y = pd.to_numeric(metadata[column])
        is_included = (y.map(y.value_counts()) >= MIN_ORDINAL_CLASS_SIZE).to_numpy()
        cases[f"{name} {column}"] = (X[is_included], np.unique(y[is_included], return_inverse=True)[1])
    X, scores, _ = make_factor_data(150, 1000, 8)
    cases["planted"] = (X, make_ordinal_target(1.5 * scores[:, 0] - scores[:, 1], np.random.default_rng(0)))
    rows = {
        name: {
            "ordered": compute_log_score(FactorOrdinal, X, y),
            "unordered": compute_log_score(FactorClassifier, X, y),
        }
        for name, (X, y) in cases.items()
    }
    return pd.DataFrame(rows).T


def measure_interaction(sets_directory):
    """Measure the AUC on 2,000 new samples, after training on 400."""
    rows = {}
    for seed in range(10, 20):
        X, y = make_interaction_classification(2400, seed)
        rows[seed] = {}
        for name in ("linear", "nonlinear"):
            model = FactorClassifier(nonlinear=name == "nonlinear").fit(X[:400], y[:400])
            rows[seed][name] = 100 * roc_auc_score(y[400:], model.decision_function(X[400:]))
    return pd.DataFrame(rows).T


def compute_score(model, X, y):
    if not isinstance(model, FactorClassifier):
        return 100 * model.score(X, y)
    probabilities = model.predict_proba(X)[:, : y.max() + 1]
    return accuracy.compute_metrics(y, probabilities, np.zeros_like(y))["score"]


def measure_nonlinear(sets_directory):
    """Measure the AUC, R² or C on the first splits of the other benchmarks, and how often a kernel is added."""
    rows = {}
    for name in [*accuracy.CLASSIFICATION_SETS, *accuracy.REGRESSION_SETS, *survival.SURVIVAL_COLUMNS]:
        if name in survival.SURVIVAL_COLUMNS:
            X, follow_up = survival.load_task(sets_directory, name)
            y = follow_up.to_records(index=False)
            groups = np.arange(len(y))
            splits = survival.make_splits(follow_up, survival.SEEDS[0])
            estimator_type = FactorSurvival
        else:
            X, y, groups = accuracy.load_task(sets_directory, name)
            splits = accuracy.make_splits(y, groups, accuracy.SEEDS[0])
            estimator_type = FactorRegressor if name in accuracy.REGRESSION_SETS else FactorClassifier
        folds = []
        for train, test in splits:
            model = estimator_type(nonlinear=True).fit(X[train], y[train], groups[train])
            has_kernel = bool(model.model_.kernels)
            # Without a kernel, the nonlinear fit equals the linear one.
            linear_model = estimator_type().fit(X[train], y[train], groups[train]) if has_kernel else model
            folds.append(
                {
                    "linear": compute_score(linear_model, X[test], y[test]),
                    "nonlinear": compute_score(model, X[test], y[test]),
                    "has a kernel": has_kernel,
                }
            )
        rows[name, estimator_type.__name__] = pd.DataFrame(folds).mean()
    return pd.DataFrame(rows).T


def measure_calibration(sets_directory):
    """Regress the true survival of 2,000 new samples on the predicted, at three times, over five cohorts of 300."""
    times = [0.3, 0.8, 1.5]
    rows = {}
    for risk_sd in (0.5, 1.0, 2.0):
        runs = []
        for seed in range(10, 15):
            X, scores, _ = make_factor_data(2300, 1000, 8, seed=seed)
            risk = risk_sd * (0.8 * scores[:, 0] - 0.6 * scores[:, 1])
            model = FactorSurvival().fit(X[:300], make_survival_target(risk[:300], np.random.default_rng([seed, 1])))
            predicted = model.predict_survival(X[300:], times)
            expected = compute_true_survival(risk[300:], times)
            slopes = [np.polyfit(predicted[:, index], expected[:, index], 1)[0] for index in range(len(times))]
            errors = predicted - expected
            runs.append({"slope": np.mean(slopes), "bias": errors.mean(), "error": np.abs(errors).mean()})
        rows[f"sd of the log hazard {risk_sd}"] = pd.DataFrame(runs).mean()
    return pd.DataFrame(rows).T


PARTS = {
    "predictors": measure_predictors,
    "ordered": measure_ordinal,
    "interaction": measure_interaction,
    "nonlinear": measure_nonlinear,
    "calibration": measure_calibration,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for part in arguments.parts:
            table = PARTS[part](arguments.directory)
            print(f"\n{part}\n{table.round(3).to_string()}\nmean: {table.mean().round(3).to_dict()}", flush=True)


if __name__ == "__main__":
    main()

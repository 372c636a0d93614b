"""Speed, imputation and prediction with several views, compared with mofapy2 and R's glmnet.

python -m benchmarks.views SETS_DIRECTORY [--parts imputation prediction] [--cache DIRECTORY]
Times are CPU seconds. The peers get our log values, standardized in the training samples.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from sklearn.metrics import r2_score, roc_auc_score

from benchmarks.datasets import read_views
from benchmarks.glmnet import ALPHAS, fit_glmnet
from benchmarks.mofa import run_mofa
from benchmarks.timing import time_call
from hostfactor import FactorClassifier, FactorModel, FactorRegressor, FactorSurvival
from hostfactor._data.groups import assign_folds
from hostfactor._data.view import View
from hostfactor._preprocessing.view_transform import fit_view_transform
from hostfactor._settings import Settings
from hostfactor._simulation import make_two_views

COHORTS = ("breast_tcga", "cll", "lusc", "nutrimouse", "pregnancy")
TASKS = [
    ("breast_tcga", "label"),
    ("cll", "label"),
    ("cll", ["time", "event"]),
    ("lusc", ["time", "event"]),
    ("nutrimouse", "label"),
    ("nutrimouse", "genotype"),
    ("pregnancy", "label"),
]
N_FOLDS = 5
N_REPEATS = 2
MAX_MOFA_FACTORS = 15


def standardize_view(table, train_ids):
    """Return log values that are standardized in the samples `train_ids`. Binary calls stay 0 and 1."""
    genes = list(table)
    train_values = table.loc[table.index.intersection(train_ids)].to_numpy(float)
    transform = fit_view_transform(View(train_values, genes), Settings()).transform
    values = transform.clean_view(View(table.to_numpy(float), genes)).load_values(np.float64)
    values = transform.extract_features(values) if transform.rank_transform else transform.transform(values)
    return pd.DataFrame(values, table.index, [transform.genes[index] for index in transform.selected_indices])


def fit_multiview_mofa(views, n_factors):
    """Return mofapy2's seconds, scores and reconstruction of each view.

    All views are Gaussian, because its Bernoulli likelihood imputes calls much less accurately.
    """
    seconds, model = run_mofa(views, n_factors, ["gaussian"] * len(views))
    scores = model.nodes["Z"].getExpectation()
    weights = model.nodes["W"].getExpectation()
    reconstructions = [
        scores @ view_weights.T + np.nanmean(view, axis=0) for view, view_weights in zip(views, weights, strict=True)
    ]
    return seconds, scores, reconstructions


def compute_relative_error(estimate, complete, masked, is_hidden):
    """Compute the squared error on the hidden values, relative to that of the features' means."""
    error = np.nansum((np.array(estimate) - complete.to_numpy())[is_hidden] ** 2)
    return error / np.nansum((complete - masked.mean()).to_numpy()[is_hidden] ** 2)


def check_coverage(imputation, complete, masked):
    """Return whether each hidden value lies within its 90% interval."""
    expected = complete[imputation.values.columns]
    is_hidden = expected.notna() & masked[expected.columns].isna()
    is_covered = (imputation.lower90 <= expected) & (expected <= imputation.upper90)
    return is_covered.to_numpy()[is_hidden.to_numpy()]


def measure_imputation(views, design, run_peer):
    """Hide the last view in a third of the samples (`design` "a view"), or a tenth of all values ("values")."""
    sample_ids = next(iter(views.values())).index
    rng = np.random.default_rng(0)
    complete = {name: standardize_view(table, sample_ids).reindex(sample_ids) for name, table in views.items()}
    hidden = {name: (rng.random(table.shape) < 0.1) & (design == "values") for name, table in complete.items()}
    if design == "a view":
        hidden_rows = rng.permutation(len(sample_ids))[: len(sample_ids) // 3]
        hidden[list(views)[-1]][hidden_rows] = True
    masked = {name: table.mask(hidden[name]) for name, table in complete.items()}

    model = FactorModel().fit(masked)
    seconds = min(time_call(FactorModel().fit, masked)[1] for _ in range(3))
    mofa_seconds, _, reconstructions = run_peer([table.to_numpy() for table in masked.values()], model.n_factors_)
    errors = []
    mofa_errors = []
    coverage = []
    for name, reconstruction in zip(views, reconstructions, strict=True):
        imputation = model.impute(masked, name)
        coverage.append(check_coverage(imputation, complete[name], masked[name]))
        if hidden[name].any():
            estimate = imputation.values.reindex(columns=masked[name].columns).fillna(masked[name].mean())
            errors.append(compute_relative_error(estimate, complete[name], masked[name], hidden[name]))
            mofa_errors.append(compute_relative_error(reconstruction, complete[name], masked[name], hidden[name]))
    return {
        "factors": model.n_factors_,
        "seconds": seconds,
        "times faster": mofa_seconds / seconds,
        "error": np.mean(errors),
        "mofapy2's": np.mean(mofa_errors),
        "covered": np.concatenate(coverage).mean(),
    }


def get_strata(y):
    """Stratify survival by event status, classes by class, and a continuous target not at all."""
    if y.ndim == 2:
        return y[:, 1:]
    return np.zeros((len(y), 0)) if y.dtype.kind == "f" else y[:, None].astype(float)


def predict_with_peers(views, y, groups, train_ids, test_ids):
    """Return predictions by method and alpha. MOFA is also fitted to the test samples' values, as is its practice."""
    n_train = len(train_ids)
    sample_ids = train_ids.append(test_ids)
    matrices = [standardize_view(table, train_ids).reindex(sample_ids).to_numpy() for table in views.values()]
    inner_folds = assign_folds(get_strata(y), groups, 5, np.random.default_rng(0))

    def predict_with_glmnet(values):
        centered = np.nan_to_num(values - np.nanmean(values[:n_train], axis=0))
        return fit_glmnet(centered[:n_train], y, inner_folds, centered[n_train:], 10)[1]

    tested_matrices = [values for values in matrices if not np.isnan(values[n_train:]).all()]
    by_view = [predict_with_glmnet(values) for values in tested_matrices]
    concatenated = predict_with_glmnet(np.hstack(tested_matrices))
    _, mofa_scores, _ = fit_multiview_mofa(matrices, min(MAX_MOFA_FACTORS, n_train // 3))
    on_factors = predict_with_glmnet(mofa_scores)
    predictions = {}
    for alpha in ALPHAS:
        key = f"alpha {alpha}"
        predictions["joined", key] = concatenated[key]
        predictions["on MOFA", key] = on_factors[key]
        predictions["mean of views", key] = np.mean([view_predictions[key] for view_predictions in by_view], axis=0)
    return predictions


def select_samples(views, sample_ids):
    subsets = {name: table.loc[table.index.intersection(sample_ids)] for name, table in views.items()}
    return {name: table for name, table in subsets.items() if len(table)}


def predict_with_hostfactor(views, y, groups, train_ids, test_ids):
    X = select_samples(views, train_ids)
    new_X = select_samples(views, test_ids)
    order = next(iter(new_X.values())).index.get_indexer(test_ids)
    if y.ndim == 2:
        return FactorSurvival().fit(X, pd.DataFrame(y, train_ids, ["time", "event"])).predict(new_X)[order, None]
    groups = None if groups is None else pd.Series(groups, train_ids)
    if y.dtype.kind == "f":
        # `predict` refuses one fold of the pregnancy study as shifted. Like the peers, this scores every fold.
        model = FactorRegressor().fit(X, pd.Series(y, train_ids), groups)
        ((outcome, eta, variance),) = model._predict_outcomes(new_X, None, None, reject_shift=False)
        return outcome.predict(eta, variance)[order, None]
    return FactorClassifier().fit(X, pd.Series(y, train_ids), groups).predict_proba(new_X)[order]


def compute_score(y, predictions):
    """Compute Harrell's C, R² or the macro-averaged AUC, by the type of `y`."""
    if y.ndim == 2:
        is_comparable = (y[:, 0, None] < y[:, 0]) & (y[:, 1:] > 0)
        return np.mean((np.sign(predictions - predictions.T)[is_comparable] + 1) / 2)
    if y.dtype.kind == "f":
        return r2_score(y, predictions[:, 0])
    return np.mean([roc_auc_score(y == label, predictions[:, label]) for label in np.unique(y)])


def make_test_masks(metadata, y, groups):
    """Return the cohort's published split if it has one, and repeated folds otherwise."""
    if "split" in metadata:
        return [metadata["split"].to_numpy() == "test"]
    repeats = [assign_folds(get_strata(y), groups, N_FOLDS, np.random.default_rng(seed)) for seed in range(N_REPEATS)]
    return [folds == fold for folds in repeats for fold in range(N_FOLDS)]


def measure_prediction(directory, outcome, run_peers):
    views, metadata = read_views(directory)
    metadata = metadata.dropna(subset=outcome)
    y = metadata[outcome].to_numpy()
    y = np.unique(y, return_inverse=True)[1] if y.dtype == object else y.astype(float)
    if y.ndim == 2:
        y[:, 0] += 1e-3  # glmnet rejects a time of 0.
    groups = pd.factorize(metadata["subject"])[0] if "subject" in metadata else None
    rows = []
    for is_test in make_test_masks(metadata, y, groups):
        inputs = {
            "views": views,
            "y": y[~is_test],
            "groups": None if groups is None else pd.factorize(groups[~is_test])[0],
            "train_ids": metadata.index[~is_test],
            "test_ids": metadata.index[is_test],
        }
        predictions = run_peers(**inputs) | {("hostfactor", ""): predict_with_hostfactor(**inputs)}
        rows.append({method: compute_score(y[is_test], values) for method, values in predictions.items()})
    return pd.DataFrame(rows).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=["imputation", "prediction"])
    parser.add_argument("--cache", help="a directory that caches the peers' results")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    memory = Memory(arguments.cache, verbose=0)
    if "imputation" in arguments.parts:
        studies = {"planted": make_two_views()[0]}
        studies |= {name: read_views(arguments.directory / f"multi_{name}")[0] for name in COHORTS}
        results = {
            (design, name): measure_imputation(views, design, memory.cache(fit_multiview_mofa))
            for design in ("a view", "values")
            for name, views in studies.items()
        }
        print(pd.DataFrame(results).T.round(3).to_string())
    if "prediction" in arguments.parts:
        results = {}
        for name, outcome in TASKS:
            directory = arguments.directory / f"multi_{name}"
            title = f"{name}: {np.ravel(outcome)[0]}"
            results[title] = measure_prediction(directory, outcome, memory.cache(predict_with_peers))
        table = pd.DataFrame(results)
        print(table.assign(mean=table.mean(axis=1)).sort_index().round(3).to_string())


if __name__ == "__main__":
    main()

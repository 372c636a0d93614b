"""Ablation of the ensemble: the paired change in each metric when one member is removed.

python -m benchmarks.ablation SETS_DIRECTORY [--parts classes continuous survival transfer learning] [--seeds 10 11]

The factors and the members are fitted once per fold. Only the stacking weights are refitted without each member.
"""

import argparse
import copy
import itertools
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks import accuracy, learning, survival, transfer
from benchmarks.cohorts import get_expression
from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._regression import ensemble, fitting
from tests.support.learning import simulate_outcome

BASELINE = "all members"


def spy_on(module, name):
    """Patch a function of `module` to record its calls."""
    return mock.patch.object(module, name, wraps=getattr(module, name))


def select_members(task_input, mask):
    """Restrict one task's stacking input to the members in `mask`."""
    members = task_input.members
    selected = LinearPredictor(members.intercept[mask], members.factor_weights[mask], members.feature_weights[mask])
    return task_input._replace(members=selected, out_of_fold=task_input.out_of_fold[:, mask])


def fit_ablations(model, X, y, **options):
    """Fit `model`, and return its outcome model without each of its members, by the name of the removed member."""
    with (
        spy_on(fitting, "fit_predictor") as predictor_spy,
        spy_on(ensemble, "stack_members") as stacking_spy,
        spy_on(ensemble, "_compute_prior_weights") as prior_spy,
    ):
        model.fit(X, y, **options)
    # The tasks of a multiclass outcome may have different members.
    members_by_stack = [call.args[0] for call in prior_spy.call_args_list]

    results = {}
    for removed in dict.fromkeys(itertools.chain.from_iterable(members_by_stack)):
        predictors = []
        for members, call in zip(members_by_stack, stacking_spy.call_args_list, strict=True):
            problem, inputs, _ = call.args
            mask = np.array([member != removed for member in members])
            prior_weights = ensemble._compute_prior_weights(list(itertools.compress(members, mask)))
            selected_inputs = [select_members(task_input, mask) for task_input in inputs]
            predictors += ensemble.stack_members(problem, selected_inputs, prior_weights)
        with mock.patch.object(fitting, "fit_ensemble", return_value=predictors):
            results[repr(removed)] = fitting.fit_predictor(*predictor_spy.call_args.args)
    return results


def iter_ablated_models(model, results):
    """Yield `model`, and a copy with each of the outcome models in `results`, all with their names."""
    yield BASELINE, model
    for member, result in results.items():
        ablated = copy.copy(model)
        ablated.model_ = replace(model.model_, linear_predictor=result.predictor, outcomes=result.outcomes)
        yield member, ablated


def cross_validate_ablations(directory, name, seed):
    """Yield the metrics of each ablation, in one cross-validation of a classification or regression cohort."""
    X, y, groups = accuracy.load_task(directory, name)
    estimator_type = FactorRegressor if name in accuracy.REGRESSION_SETS else FactorClassifier
    has_groups = len(set(groups)) < len(groups)
    splits = accuracy.make_splits(y, groups, seed)
    predictions = []
    for train, test in splits:
        model = estimator_type()
        results = fit_ablations(model, X[train], y[train], groups=groups[train] if has_groups else None)
        models = iter_ablated_models(model, results)
        predictions.append({member: accuracy.predict_estimates(ablated, X[test]) for member, ablated in models})

    test_rows = np.concatenate([test for _, test in splits])
    folds = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
    for member in dict.fromkeys(itertools.chain.from_iterable(predictions)):
        # A fold that lacks a member is unaffected by its removal.
        estimates = np.vstack([fold.get(member, fold[BASELINE]) for fold in predictions])
        yield {"case": name, "removed": member} | accuracy.compute_metrics(y[test_rows], estimates, folds)


def ablate_classes(arguments):
    for name, seed in itertools.product(accuracy.CLASSIFICATION_SETS, arguments.seeds):
        yield from cross_validate_ablations(arguments.directory, name, seed)


def ablate_continuous(arguments):
    for name, seed in itertools.product(accuracy.REGRESSION_SETS, arguments.seeds):
        yield from cross_validate_ablations(arguments.directory, name, seed)


def ablate_survival(arguments):
    for name in survival.SURVIVAL_COLUMNS:
        X, y = survival.load_task(arguments.directory, name)
        for seed in arguments.seeds:
            for train, test in survival.make_splits(y, seed):
                model = FactorSurvival()
                results = fit_ablations(model, X[train], y.iloc[train])
                for member, ablated in iter_ablated_models(model, results):
                    c_index = survival.compute_c_index(y.iloc[test], ablated.predict(X[test]))
                    yield {"case": name, "removed": member, "score": c_index}


def ablate_transfer(arguments):
    """Test each cohort on a model of each other cohort of its group, with an atlas that has none of them."""
    for group, names in transfer.PAIR_GROUPS.items():
        cohorts = [transfer.load_task(arguments.directory, name) for name in names]
        for train, tests in transfer.iter_splits(cohorts, "one"):
            model = FactorClassifier(atlas=transfer.build_group_atlas(arguments.directory, names))
            X, y, _ = transfer.get_training_arguments(train)
            results = fit_ablations(model, X, y)
            for test in tests:
                test_X = get_expression(test.dataset)
                for member, ablated in iter_ablated_models(model.aligned_to(test_X), results):
                    probability = ablated.predict_proba(test_X)[:, 1]
                    yield {
                        "case": f"{group}, {train[0].name}",
                        "removed": member,
                        "score": 100 * roc_auc_score(test.y, probability),
                        "brier": 100 * np.mean((probability - test.y) ** 2) / np.var(test.y),
                    }


def ablate_learning(arguments):
    cases = itertools.product(arguments.samples, learning.SIGNALS, learning.EXPLAINED_FRACTIONS, (False, True))
    for case, seed in itertools.product(cases, arguments.seeds):
        n_samples, signal, explained_fraction, is_binary = case
        data = simulate_outcome(n_samples, signal, explained_fraction, is_binary, seed)
        model = FactorClassifier() if is_binary else FactorRegressor()
        results = fit_ablations(model, data.X_train, data.y_train)
        metric = f"{'AUC' if is_binary else 'R²'}, {signal}, {n_samples} samples"
        for member, ablated in iter_ablated_models(model, results):
            # The signature gives the predictions without repeating the checks on thousands of test samples.
            predictions = data.X_test @ ablated.signature()["weight"].to_numpy(np.float32)
            if not is_binary:
                predictions += ablated.predict(data.X_test[:1]) - predictions[0]
            score = 100 * learning.compute_score(data.y_test, predictions)
            # Each seed is a case, because the members that are fitted may depend on it.
            yield {"case": f"{case} {seed}", "removed": member, metric: score}


PARTS = {
    "classes": ablate_classes,
    "continuous": ablate_continuous,
    "survival": ablate_survival,
    "transfer": ablate_transfer,
    "learning": ablate_learning,
}


def print_changes(part, rows):
    """Print each metric's mean change over the cases that have the member, with its standard error."""
    means = pd.DataFrame(rows).groupby(["removed", "case"], sort=False).mean()
    baseline = means.loc[BASELINE]
    changes = means.drop(BASELINE).sub(baseline, level="case").groupby("removed", sort=False)
    print(f"\n{part}, with {BASELINE}: {baseline.mean().round(2).to_dict()}")
    print(changes.agg(["mean", "sem"]).stack(level=0).round(2).to_string(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=accuracy.SEEDS)
    parser.add_argument("--samples", type=int, nargs="+", default=[200, 1000], help="the sizes of the simulated data")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        for part in arguments.parts:
            print_changes(part, list(PARTS[part](arguments)))


if __name__ == "__main__":
    main()

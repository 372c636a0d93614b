"""Metrics against scikit-learn, and the properties of their intervals."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from hostfactor._data.groups import assign_folds
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._evaluation.categorical_metrics import compute_auc
from hostfactor._evaluation.metrics import Bootstrap, compute_detailed_metrics, compute_metrics

INDEPENDENT = Bootstrap(groups=None, seed=0)


def make_prediction_table(probability, folds=1):
    """Tabulate the predicted `probability` of the second of the classes "a" and "b"."""
    return pd.DataFrame({"y:a": 1 - probability, "y:b": probability, "fold": folds})


def simulate_calibrated_predictions(seed, n_samples=200):
    """Return labels, and the uniformly distributed probabilities that they were drawn with."""
    rng = np.random.default_rng(seed)
    probability = rng.beta(1, 1, n_samples)
    return np.where(rng.random(n_samples) < probability, "b", "a"), probability


@given(st.integers(0, 1000))
def test_stratified_auc_matches_scikit_learn_with_weights_and_ties(seed):
    rng = np.random.default_rng(seed)
    truth = np.arange(30) % 3 == 0
    score = rng.integers(0, 6, 30) / 5
    weights = rng.uniform(0.1, 2, 30)
    blocks = rng.permutation(np.arange(30) % 4)
    block_aucs = []
    block_weights = []
    for block in range(4):
        rows = blocks == block
        pair_weight = weights[rows & truth].sum() * weights[rows & ~truth].sum()
        if pair_weight > 0:
            block_aucs.append(sklearn_metrics.roc_auc_score(truth[rows], score[rows], sample_weight=weights[rows]))
            block_weights.append(pair_weight / weights[rows].sum())
    expected = np.average(block_aucs, weights=block_weights)
    assert compute_auc(truth, score, blocks, weights[None]) == pytest.approx(expected)


def test_classification_metrics_match_scikit_learn():
    y, probability = simulate_calibrated_predictions(0)
    column = MetadataColumn("y", [None, *y[1:]], CLASSES)
    metrics = compute_detailed_metrics(column, make_prediction_table(probability), INDEPENDENT)
    truth = y[1:] == "b"
    probability = probability[1:]
    assert metrics["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(truth, probability))
    assert metrics["accuracy"] == pytest.approx(sklearn_metrics.accuracy_score(truth, probability > 0.5))
    assert metrics["brier"] == pytest.approx(sklearn_metrics.brier_score_loss(truth, probability))
    details = metrics["classes"]["b"]
    assert details["tpr"] == pytest.approx(sklearn_metrics.recall_score(truth, probability > 0.5))
    assert details["tnr"] == pytest.approx(sklearn_metrics.recall_score(~truth, probability <= 0.5))
    assert np.trapezoid(details["roc"]["tpr"], details["roc"]["fpr"]) == pytest.approx(metrics["auc"], abs=3e-3)
    assert metrics["calibration_error"] < 0.1


def test_regression_metrics_match_scikit_learn():
    y, predicted = np.random.default_rng(0).normal(100, 1, (2, 50))
    predictions = pd.DataFrame({"y": predicted, "fold": 1})
    metrics = compute_metrics(MetadataColumn("y", list(y), CONTINUOUS), predictions, INDEPENDENT)
    assert metrics["r2"] == pytest.approx(sklearn_metrics.r2_score(y, predicted))
    assert metrics["rmse"] == pytest.approx(sklearn_metrics.root_mean_squared_error(y, predicted))


def test_duplicating_each_subject_does_not_narrow_interval():
    y, probability = simulate_calibrated_predictions(0, 50)
    original = compute_metrics(MetadataColumn("y", list(y), CLASSES), make_prediction_table(probability), INDEPENDENT)
    subjects = np.repeat(np.arange(50), 6)
    duplicated = compute_metrics(
        MetadataColumn("y", list(y[subjects]), CLASSES),
        make_prediction_table(probability[subjects]),
        Bootstrap(groups=subjects, seed=0),
    )
    # The true AUC of calibrated, uniformly distributed probabilities is 5/6.
    assert original["auc_interval"][0] < 5 / 6 < original["auc_interval"][1]
    assert duplicated["auc_interval"] == pytest.approx(original["auc_interval"], abs=0.01)


def test_offsets_between_cohorts_do_not_lower_auc():
    y, probability = simulate_calibrated_predictions(0)
    column = MetadataColumn("y", list(y), CLASSES)
    cohorts = np.arange(200) % 3
    shifted_probability = probability ** (8.0 ** (cohorts - 1))
    metrics = compute_detailed_metrics(column, make_prediction_table(shifted_probability, cohorts), INDEPENDENT)
    expected = compute_metrics(column, make_prediction_table(probability, cohorts), INDEPENDENT)
    assert metrics["auc"] == pytest.approx(expected["auc"])
    roc = metrics["classes"]["b"]["roc"]
    assert np.trapezoid(roc["tpr"], roc["fpr"]) == pytest.approx(metrics["auc"], abs=3e-3)


def test_perfect_result_on_few_samples_has_wide_interval():
    predictions = make_prediction_table(np.arange(12) % 2 * 0.8 + 0.1, folds=np.arange(12) // 2)
    metrics = compute_metrics(MetadataColumn("y", list("ab") * 6, CLASSES), predictions, INDEPENDENT)
    for key in ("auc", "accuracy"):
        assert metrics[key] == 1
        assert metrics[f"{key}_interval"][0] < 0.8


@given(st.integers(0, 1000), st.integers(2, 6), st.booleans())
def test_folds_balance_classes_and_keep_groups_together(seed, n_folds, is_grouped):
    rng = np.random.default_rng(seed)
    group_size = 3 if is_grouped else 1
    groups = np.repeat(np.arange(40), group_size)
    y = (rng.random(40) < 0.3)[groups]
    folds = assign_folds(y[:, None].astype(float), groups if is_grouped else None, n_folds, rng)
    assert len(set(zip(groups, folds, strict=True))) == 40
    assert np.ptp(np.bincount(folds[y], minlength=n_folds)) <= group_size

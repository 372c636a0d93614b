"""Cross-validation and its permutation test under the null hypothesis."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostfactor import FactorClassifier, cross_validate
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.view import View
from hostfactor._evaluation.categorical_metrics import compute_auc
from hostfactor._evaluation.folds import split_stratified
from hostfactor._evaluation.metrics import Bootstrap, compute_metrics
from hostfactor._evaluation.validity import (
    compute_out_of_fold_smoother,
    compute_permutation_p_value,
    compute_rank_statistic,
    permute_targets,
)
from hostfactor._preprocessing.similarity import compute_cosine_similarity
from tests.support.null_designs import DESIGNS, evaluate_design

pytestmark = pytest.mark.filterwarnings("ignore:.*(is confounded|No factor)")


@pytest.mark.parametrize(("n_samples", "n_cases"), [(6, 3), (12, 6), (13, 6), (40, 4)])
def test_class_frequency_model_has_auc_of_one_half(n_samples, n_cases):
    y = np.arange(n_samples) < n_cases
    column = MetadataColumn("y", y.tolist(), CLASSES)
    folds, _ = split_stratified(Dataset([View(np.zeros((n_samples, 1)))], outcomes=[column]), None, 10, 0)
    probability = np.array([y[folds != fold].mean() for fold in folds])
    predictions = pd.DataFrame({"y:False": 1 - probability, "y:True": probability, "fold": folds})
    metrics = compute_metrics(column, predictions, Bootstrap(groups=None, seed=0))
    assert metrics["auc"] == 0.5
    assert metrics["auc_interval"][0] < 0.3


def test_twelve_noise_samples_are_not_significant(shared_data):
    directory = shared_data / "cases" / "null-auc"
    expression = pd.read_csv(directory / "noise.tsv", sep="\t", index_col=0)
    metadata = pd.read_csv(directory / "samples.tsv", sep="\t", index_col=0)
    metrics = cross_validate(FactorClassifier(), expression.T, metadata["status"]).metrics["status"]
    assert metrics["auc_interval"][0] < 0.5 < metrics["auc_interval"][1]
    assert metrics["p_value"] > 0.1


@pytest.mark.slow
def test_small_null_studies_are_unbiased_and_covered():
    rng = np.random.default_rng(0)
    sample_sizes = (6, 12, 12, 12, 20)
    with warnings.catch_warnings(action="ignore"):
        runs = pd.DataFrame([evaluate_design(design, size, 0, rng) for design in DESIGNS for size in sample_sizes])
    assert runs["AUC"].mean() == pytest.approx(0.5, abs=0.1)
    assert runs[["too high", "too low"]].to_numpy().sum() <= 2


def test_conclusive_result_skips_permutation_test(cohort):
    assert "p_value" not in cross_validate(FactorClassifier(), cohort.X, cohort.y, n_folds=3).metrics["status"]


@given(st.integers(0, 1000))
def test_out_of_fold_smoother_matches_refitting(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(12, 30))
    y = rng.normal(size=12)
    fold_rows = np.split(rng.permutation(12), [3, 7])
    kernel = compute_cosine_similarity(features) + 1
    predictions = compute_out_of_fold_smoother(features, fold_rows) @ y
    for test_rows in fold_rows:
        train_rows = np.setdiff1d(np.arange(12), test_rows)
        regularized_kernel = kernel[np.ix_(train_rows, train_rows)] + np.eye(len(train_rows))
        expected = kernel[np.ix_(test_rows, train_rows)] @ np.linalg.solve(regularized_kernel, y[train_rows])
        np.testing.assert_allclose(predictions[test_rows], expected, atol=1e-9)


@given(st.integers(0, 1000))
def test_rank_statistic_is_linear_in_auc(seed):
    truth = np.arange(30) % 3 == 0
    score = np.random.default_rng(seed).integers(0, 5, 30) / 4
    folds = np.arange(30) // 12
    fold_rows = [np.flatnonzero(folds == fold) for fold in range(3)]
    total_weight = sum(truth[rows].sum() * np.mean(~truth[rows]) for rows in fold_rows)
    statistic = compute_rank_statistic(truth[:, None, None], score[:, None, None], fold_rows)
    assert statistic / total_weight == pytest.approx(2 * compute_auc(truth, score, folds, np.ones((1, 30))) - 1)


def test_permutations_preserve_group_design():
    rng = np.random.default_rng(0)
    groups = np.tile(np.arange(6), 2)
    between_subjects = permute_targets(groups[:, None] % 2.0, groups, rng)
    within_subjects = permute_targets(np.arange(12.0)[:, None] // 6, groups, rng)
    np.testing.assert_array_equal(between_subjects[:6], between_subjects[6:])
    np.testing.assert_array_equal(within_subjects[:6], 1 - within_subjects[6:])
    assert between_subjects.std(axis=1).min() > 0.4
    assert within_subjects.std(axis=1).min() > 0.4


def test_p_values_are_uniform_under_null_and_small_with_signal():
    rng = np.random.default_rng(0)
    y = np.arange(40.0)[:, None] % 2
    folds = np.arange(40) // 8

    def simulate_p_value(signal):
        features = rng.normal(size=(40, 50)) + signal * (y - 0.5)
        predictions = compute_out_of_fold_smoother(features, np.split(np.arange(40), 5)) @ y
        return compute_permutation_p_value(features, y, predictions, folds, groups=np.arange(40), seed=0)

    null_p_values = [simulate_p_value(0) for _ in range(60)]
    assert np.quantile(null_p_values, [0.2, 0.5, 0.8]) == pytest.approx([0.2, 0.5, 0.8], abs=0.15)
    assert simulate_p_value(0.6) < 0.01

"""The folds, the comparison models and the pooled predictions of a cross-validation."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from hostfactor import FactorClassifier, InputError
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.view import View
from hostfactor._evaluation.cross_validation import cross_validate_dataset
from hostfactor._settings import Settings


def make_dataset(X, y, groups=None):
    return Dataset([View(np.asarray(X))], outcomes=[MetadataColumn.from_values("y", list(y))], groups=groups)


def test_fold_predictions_equal_fit_without_test_samples(cohort):
    dataset = make_dataset(cohort.X, cohort.y)
    predictions = cross_validate_dataset(dataset, Settings(max_genes=200), n_folds=3).predictions
    is_test = (predictions["fold"] == 2).to_numpy()
    model = FactorClassifier(max_genes=200).fit(cohort.X[~is_test], cohort.y[~is_test])
    expected = model.predict_proba(cohort.X[is_test])
    np.testing.assert_allclose(predictions.loc[is_test, ["y:sick", "y:well"]], expected, atol=1e-4)


def test_predictions_are_independent_of_worker_count(cohort):
    dataset = make_dataset(cohort.X, cohort.y)
    serial = cross_validate_dataset(dataset, Settings(), n_folds=4, jobs=1)
    parallel = cross_validate_dataset(dataset, Settings(), n_folds=4, jobs=3)
    pd.testing.assert_frame_equal(serial.predictions, parallel.predictions, check_exact=True)


def test_permuted_labels_are_predicted_at_chance(cohort):
    aucs = []
    for seed in range(4):
        dataset = make_dataset(cohort.X, np.random.default_rng(seed).permutation(cohort.y))
        aucs.append(cross_validate_dataset(dataset, Settings(), n_folds=4).metrics["y"]["auc"])
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("noise_sd", [0, 0.1])
def test_duplicates_and_groups_do_not_leak(cohort, noise_sd):
    """The labels are random per subject, so only a leak of a subject between folds could predict them."""
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(60), 2)
    X = cohort.X.to_numpy()[subjects] + rng.normal(0, noise_sd, (120, 400))
    y = rng.choice(["a", "b"], 60)[subjects]
    dataset = make_dataset(X, y, groups=list(subjects) if noise_sd else None)
    validation = cross_validate_dataset(dataset, Settings(), n_folds=4)
    assert np.all(validation.predictions["fold"].to_numpy().reshape(60, 2).std(axis=1) == 0)
    assert validation.metrics["y"]["auc"] < 0.7


def test_continuous_outcome_in_one_group_is_not_described_as_a_class(cohort):
    y = [*np.linspace(0, 1, 30), *[None] * 90]
    dataset = make_dataset(cohort.X, y, groups=list(np.arange(120) // 30))
    with pytest.raises(InputError, match=r"^The outcome 'y' has only one group.* test set\.$"):
        cross_validate_dataset(dataset, Settings())


def test_small_classes_are_reported(cohort):
    with pytest.raises(InputError, match="'rare' has only one sample"):
        cross_validate_dataset(make_dataset(cohort.X, ["rare", *cohort.y[1:]]), Settings())
    validation = cross_validate_dataset(make_dataset(cohort.X, ["rare", "rare", *cohort.y[2:]]), Settings(), n_folds=3)
    assert validation.diagnostics[0].code == "class_absent_from_folds"
    assert "class 'rare' has fewer samples than there are folds" in validation.notices[0]


def test_leave_one_cohort_out_with_class_in_single_cohort(cohort):
    sites = MetadataColumn("site", [str(row // 40) for row in range(120)], CLASSES)
    dataset = make_dataset(cohort.X, ["rare"] * 5 + list(cohort.y[5:]))
    predictions = cross_validate_dataset(dataset, Settings(), leave_out=sites).predictions
    np.testing.assert_array_equal(predictions["fold"], np.arange(120) // 40 + 1)
    assert not predictions["y:rare"][:40].any()

    dataset = make_dataset(cohort.X, cohort.y, groups=[row % 60 for row in range(120)])
    with pytest.raises(InputError, match="another 'site'"):
        cross_validate_dataset(dataset, Settings(), leave_out=sites)


@pytest.mark.parametrize(("target", "metric", "min_value"), [("y", "auc", 0.9), ("level", "r2", 0.7)])
def test_baselines_run_on_same_folds(cohort, target, metric, min_value):
    dataset = make_dataset(cohort.X, getattr(cohort, target))
    baselines = cross_validate_dataset(dataset, Settings(), n_folds=3, baselines=True).metrics["y"]["baselines"]
    assert set(baselines) == {"elastic_net", "ridge", "two_step"}
    assert min(metrics[metric] for metrics in baselines.values()) > min_value


def test_baselines_leave_no_convergence_warning_filter(cohort):
    dataset = make_dataset(cohort.X.iloc[:30, :40], cohort.level[:30])
    cross_validate_dataset(dataset, Settings(), n_folds=2, baselines=True, jobs=1)
    assert ConvergenceWarning not in [category for _, _, category, _, _ in warnings.filters]


def test_larger_panels_predict_better(cohort):
    dataset = make_dataset(cohort.X, cohort.level)
    metrics = cross_validate_dataset(dataset, Settings(panel_size=3), n_folds=3).metrics["y"]
    r2_by_size = {size: panel_metrics["r2"] for size, panel_metrics in metrics["by_panel_size"].items()}
    assert metrics["r2"] == r2_by_size["3"]
    assert r2_by_size["3"] < r2_by_size["10"] < r2_by_size["50"]


def test_maximum_fold_count_with_genes_constant_in_some_folds(cohort):
    # The samples with extreme levels are separable even in a tiny training set. Nine are well and seven are sick.
    order = np.argsort(cohort.level.to_numpy())
    rows = np.sort(np.concatenate([order[:9], order[-7:]]))
    X = np.hstack([cohort.X.iloc[rows], np.zeros((16, 5)), np.eye(16)[:, :3]])
    validation = cross_validate_dataset(make_dataset(X, cohort.y.iloc[rows]), Settings(), n_folds=16)
    metrics = validation.metrics["y"]
    assert validation.predictions["y:sick"].between(0, 1).all()
    assert metrics["auc"] > 0.9
    # An AUC needs both classes in each fold, so the smaller class limits the number of folds.
    assert metrics["n_folds"] == 7


def test_subjects_with_one_class_each_are_left_out_in_pairs(cohort):
    rows = np.concatenate([np.flatnonzero(cohort.y == label)[:20] for label in ("sick", "well")])
    subjects = np.arange(40) // 5
    dataset = make_dataset(cohort.X.iloc[rows], cohort.y.iloc[rows])
    leave_out = MetadataColumn("subject", subjects.tolist(), CLASSES)
    validation = cross_validate_dataset(dataset, Settings(), leave_out=leave_out)
    assert validation.predictions["fold"].groupby(subjects).nunique().eq(1).all()
    assert validation.metrics["y"]["n_folds"] == 4
    assert validation.metrics["y"]["auc"] > 0.8

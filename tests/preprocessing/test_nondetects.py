"""Non-detects: zeros among intensities or logs, and Ct values at the last cycle."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorModel, load
from hostfactor._data.view import View
from hostfactor._preprocessing.nondetects import DetectionLimits
from hostfactor._preprocessing.view_transform import fit_view_transform
from hostfactor._settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:No factor")

IS_CASE = np.arange(80) % 2 == 1
# By assay: the transform of log2 abundances near 25, the code of a non-detect, and the scale to declare.
ASSAYS = {
    "intensities": (lambda logs: 2**logs, 0, "linear"),
    "integer intensities": (lambda logs: (2**logs).round(), 0, "linear"),
    "log intensities": (lambda logs: logs, 0, "log"),
    "array logs": (lambda logs: logs - 13, 0, "log"),
    "Cts": (lambda logs: 52 - logs, 40, "ct"),
}


def make_marker_data(assay, seed, n_genes=100, n_markers=1, undetected_fraction=1.0, dropout_rate=0.0):
    """Generate noise, in which the first `n_markers` genes are undetected in a fraction of the controls."""
    to_scale, code, _ = ASSAYS[assay]
    rng = np.random.default_rng(seed)
    logs = np.random.default_rng(0).uniform(22, 28, n_genes) + rng.normal(0, 0.6, (80, n_genes))
    is_undetected = rng.random(logs.shape) < dropout_rate
    is_undetected[~IS_CASE, :n_markers] |= rng.random((40, n_markers)) < undetected_fraction
    return pd.DataFrame(to_scale(logs)).mask(is_undetected, code).add_prefix("P")


def compute_auc(model, X):
    return roc_auc_score(IS_CASE, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    ("assay", "is_declared"), [*((assay, False) for assay in ASSAYS), ("intensities", True), ("log intensities", True)]
)
def test_marker_that_is_undetected_in_every_control_is_higher_in_cases(assay, is_declared):
    scale = ASSAYS[assay][2] if is_declared else "auto"
    model = FactorClassifier(scale=scale).fit(make_marker_data(assay, 1), IS_CASE)
    assert compute_auc(model, make_marker_data(assay, 2)) > 0.98
    assert model.signature()["weight"].squeeze().loc[lambda weights: weights.abs().idxmax()] > 0


@pytest.mark.parametrize("assay", ["intensities", pytest.param("Cts", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("design", "min_auc"),
    [
        ({"dropout_rate": 0.2}, 0.85),
        ({"undetected_fraction": 0.7}, 0.78),
        ({"undetected_fraction": 0.7, "dropout_rate": 0.1, "n_markers": 3}, 0.9),
        ({"n_genes": 10, "n_markers": 9}, 0.98),
        ({"n_genes": 7000}, 0.95),
    ],
)
def test_partial_and_extreme_detection_patterns_keep_their_signal(assay, design, min_auc):
    model = FactorClassifier().fit(make_marker_data(assay, 1, **design), IS_CASE)
    assert compute_auc(model, make_marker_data(assay, 2, **design)) > min_auc


@pytest.mark.parametrize("assay", ["integer intensities", "log intensities", "Cts"])
def test_scattered_nondetects_do_no_harm(cohort, assay):
    to_scale, code, _ = ASSAYS[assay]
    rng = np.random.default_rng(0)
    X, new_X = (to_scale(values / 2 + 21) for values in (cohort.X, cohort.new_X))
    model = FactorClassifier().fit(X.mask(rng.random(X.shape) < 0.15, code), cohort.y)
    assert model.n_factors_ == 4
    assert model.score(new_X.mask(rng.random(new_X.shape) < 0.15, code), cohort.new_y) > 0.85


def test_saved_limits_apply_to_each_sample_alone_in_any_gene_order(tmp_path):
    X = make_marker_data("intensities", 1, dropout_rate=0.05)
    new_X = make_marker_data("intensities", 2, dropout_rate=0.05)
    model = FactorClassifier().fit(X, IS_CASE)
    expected = model.predict_proba(new_X)
    model.save(tmp_path / "model.npz")
    loaded_model = load(tmp_path / "model.npz")
    for row in range(2):
        sample = new_X.iloc[[row], ::-1].rename(columns=str.lower)
        np.testing.assert_allclose(loaded_model.predict_proba(sample), expected[[row]], atol=1e-5)
    sparse_model = FactorClassifier().fit(sparse.csr_array(X), IS_CASE)
    np.testing.assert_allclose(sparse_model.predict_proba(sparse.csr_array(new_X)), expected, atol=1e-3)


def test_nondetect_ct_is_low_in_a_gene_that_always_amplified_in_training():
    X = make_marker_data("Cts", 1, n_genes=12, n_markers=0)
    X.loc[~IS_CASE, "P0"] += 4
    model = FactorClassifier(scale="ct").fit(X, IS_CASE)
    assert model.predict_proba(X[1:2].assign(P0=40.0))[0, 1] < 0.1


def test_feature_that_is_never_detected_gets_no_weight():
    model = FactorModel().fit(make_marker_data("intensities", 1, n_markers=20).assign(P99=0.0))
    assert not model.components_[:, -1].any()
    assert any("In 20 genes they are read as half" in message for message in model.notices_)


@pytest.mark.filterwarnings("ignore:.*converted")
@pytest.mark.parametrize("assays", [("intensities", "log intensities"), ("log intensities", "intensities")])
def test_nondetects_stay_low_in_new_data_on_another_scale(assays):
    training_assay, new_assay = assays
    model = FactorClassifier().fit(make_marker_data(training_assay, 1), IS_CASE)
    assert compute_auc(model, make_marker_data(new_assay, 2)) > 0.98


# By assay, the transform of log2 abundances near 8, and the scale to declare.
BLANK_ASSAYS = {
    "logs": (lambda logs: logs, "auto"),
    "centered logs": (lambda logs: logs - 8, "auto"),
    "intensities": (lambda logs: 1e4 * 2**logs, "auto"),
    "counts": (lambda logs: np.round(2 ** (logs - 3)), "counts"),
    "Cts": (lambda logs: 35 - logs, "ct"),
}


def make_blank_marker_data(assay, seed, blank_rate=0.0):
    """Generate noise with scattered blanks, in which the first gene is also blank in every control."""
    rng = np.random.default_rng(seed)
    logs = np.random.default_rng(0).uniform(6, 10, 100) + rng.normal(0, 0.6, (80, 100))
    is_blank = rng.random(logs.shape) < blank_rate
    is_blank[:, 0] = ~IS_CASE
    return pd.DataFrame(BLANK_ASSAYS[assay][0](logs)).mask(is_blank).add_prefix("P")


@pytest.mark.parametrize(("assay", "blank_rate"), [*((assay, 0.0) for assay in BLANK_ASSAYS), ("logs", 0.2)])
def test_marker_that_is_blank_in_every_control_is_higher_in_cases(assay, blank_rate, tmp_path):
    model = FactorClassifier(scale=BLANK_ASSAYS[assay][1]).fit(make_blank_marker_data(assay, 1, blank_rate), IS_CASE)
    assert model.signature()["weight"].nlargest(1).index.get_level_values(-1).tolist() == ["P0"]
    model.save(tmp_path / "model.npz")
    loaded_model = load(tmp_path / "model.npz")
    new_X = make_blank_marker_data(assay, 2, blank_rate)
    assert compute_auc(loaded_model, new_X) > 0.98
    np.testing.assert_allclose(loaded_model.predict_proba(new_X[:1]), model.predict_proba(new_X)[:1], atol=1e-5)


def test_missing_value_code_in_every_control_is_read_like_a_blank():
    X = make_blank_marker_data("logs", 1)
    model = FactorClassifier().fit(X.fillna(-999), IS_CASE)
    assert compute_auc(model, make_blank_marker_data("logs", 2).fillna(-999)) > 0.98


@pytest.mark.parametrize("n_cases", [40, 4])
def test_blanks_that_do_not_follow_the_outcome_stay_missing(n_cases):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((80, 3000)) < 0.05, np.nan, rng.normal(8, 1, (80, 3000)))
    values[:40, :500] = np.nan  # One batch lacks these genes.
    targets = 1.0 * (rng.permutation(80) < n_cases)[:, None]
    assert fit_view_transform(View(values), Settings(), targets=targets).transform.detection_limits is None


def test_sample_that_lacks_the_view_has_no_nondetects():
    view = View(np.array([[np.nan, 5.0], [np.nan, np.nan]]), ["marker", "other"])
    imputed = DetectionLimits([np.nan], {"marker": 2.0}).impute(view, [])
    np.testing.assert_array_equal(imputed.values, [[2, 5], [np.nan, np.nan]])

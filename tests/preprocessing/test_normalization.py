"""Library size normalization, and missing-value codes."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier, FactorModel, InputError, load
from hostfactor._data.view import View
from hostfactor._preprocessing.view_transform import fit_view_transform
from hostfactor._settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:No factor")

RNG = np.random.default_rng(0)
NULL_LOGS = RNG.normal(9, 1.5, 200) + RNG.normal(0, 0.3, (40, 200))
LOG_SIZE_FACTORS = RNG.normal(0, 1, (40, 1))
INTENSITIES = RNG.normal(0, 600, (20, 50)) + 2 ** RNG.normal(9, 2, 50)
GENOME_WIDE_LOGS = RNG.normal(9, 1.5, 2500) + RNG.normal(0, 0.3, (40, 2500))
IS_CASE = np.arange(40) % 2
SCALE_TRANSFORMS = {
    "intensities": lambda logs: 2**logs,
    "small values": lambda logs: 2**logs / 1e5,
    "logs": lambda logs: logs,
    "log10": lambda logs: logs * np.log10(2),
    "log ratios": lambda logs: logs - GENOME_WIDE_LOGS.mean(axis=0),
    "Ct": lambda logs: 38 - logs,
}


@pytest.fixture(scope="module")
def counts(cohort):
    rng = np.random.default_rng(0)
    rates = 2 ** (cohort.X / 2 + 4) * rng.uniform(0.2, 5, (120, 1))
    return pd.DataFrame(rng.poisson(rates)).rename(columns=str)


def get_diagnostic_codes(estimator):
    return {diagnostic.code for diagnostic in estimator.model_.fit_record.diagnostics}


def fit_with_missing_code(X_with_nan, code, scale="auto"):
    """Check that `code` is standardized like NaN, whether or not the training data have it, and return the fit."""
    fits = [
        fit_view_transform(View(X.to_numpy()), Settings(scale=scale)) for X in (X_with_nan, X_with_nan.fillna(code))
    ]
    expected = fits[0].transform.transform(fits[0].view.load_values())
    for fit in fits:
        cleaned_view = fit.transform.clean_view(View(X_with_nan.fillna(code).to_numpy()))
        np.testing.assert_allclose(fit.transform.transform(cleaned_view.load_values()), expected, atol=1e-4)
    return fits[1]


def to_counts_per_million(counts):
    return 1e6 * counts.div(counts.sum(axis=1), axis=0)


@pytest.mark.parametrize("scale", SCALE_TRANSFORMS)
def test_size_factor_is_removed_on_every_scale(scale):
    to_scale = SCALE_TRANSFORMS[scale]
    log_size_factor = np.log2(1.33)
    X = to_scale(GENOME_WIDE_LOGS + log_size_factor * IS_CASE[:, None])
    model = FactorClassifier(scale="ct" if scale == "Ct" else "auto").fit(X, IS_CASE)
    assert model.n_factors_ == 0
    deep_probabilities = model.predict_proba(to_scale(GENOME_WIDE_LOGS + log_size_factor))
    np.testing.assert_allclose(deep_probabilities, model.predict_proba(to_scale(GENOME_WIDE_LOGS)), atol=0.01)


@pytest.mark.filterwarnings("ignore:.*converted")
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_signal_is_found_despite_size_factors_and_a_panel_keeps_reference_genes(container):
    logs = NULL_LOGS + LOG_SIZE_FACTORS + np.outer(IS_CASE, np.arange(200) < 20)
    model = FactorClassifier().fit(container(logs), IS_CASE)
    assert model.n_factors_ == 1
    assert np.flatnonzero(model.support_[0]).tolist() == list(range(20))
    assert "size_factor_removed" in get_diagnostic_codes(model)
    panel = FactorClassifier(panel_size=8).fit(container(logs), IS_CASE)
    assert len(panel.panel_) == 8
    assert panel.score(logs + 2, IS_CASE) == 1


def test_panel_whose_genes_all_rise_by_different_factors_keeps_its_signal():
    X = NULL_LOGS[:, :40] + np.outer(IS_CASE, np.linspace(0.5, 4, 40))
    model = FactorClassifier().fit(X, IS_CASE)
    assert (model.components_[0] > 0).all()
    assert "size_factor_removed" not in get_diagnostic_codes(model)


def make_rising_panel(n_genes, seed, log_effect=1.0):
    """Generate the logs of a panel whose genes are all higher by `log_effect` in cases."""
    rng = np.random.default_rng(seed)
    gene_means = np.random.default_rng(0).normal(9, 1.5, n_genes)
    return gene_means + rng.normal(0, 0.5, (40, n_genes)) + rng.normal(0, 0.2, (40, 1)) + log_effect * IS_CASE[:, None]


@pytest.mark.parametrize(
    ("scale", "n_genes"), [("logs", 10), ("logs", 2000), ("intensities", 40), ("intensities", 300), ("Ct", 40)]
)
def test_panel_whose_genes_all_rise_by_one_factor_keeps_its_signal(scale, n_genes):
    to_scale = SCALE_TRANSFORMS[scale]
    model = FactorClassifier(scale="ct" if scale == "Ct" else "auto")
    model.fit(to_scale(make_rising_panel(n_genes, 1)), IS_CASE)
    assert np.mean(model.components_[0] > 0) > 0.95
    assert roc_auc_score(IS_CASE, model.decision_function(to_scale(make_rising_panel(n_genes, 2)))) > 0.97


@pytest.mark.parametrize("log_effect", [0.4, 1.0])
def test_reference_genes_do_not_cancel_a_rise_of_all_genes(log_effect):
    model = FactorClassifier(panel_size=10).fit(make_rising_panel(100, 1, log_effect), IS_CASE)
    assert roc_auc_score(IS_CASE, model.decision_function(make_rising_panel(100, 2, log_effect))) > 0.75
    assert not len(model.model_.views[0].log_transform.reference_indices)


def test_shared_shift_of_a_panel_is_a_factor_without_an_outcome():
    scores = FactorModel().fit_transform(make_rising_panel(300, 1))
    assert roc_auc_score(IS_CASE, scores[:, 0]) > 0.97


@pytest.mark.parametrize("n_genes", [10, 2000])
def test_count_panel_whose_totals_follow_the_outcome_needs_a_declared_scale(n_genes):
    X, new_X = (np.random.default_rng(0).poisson(2 ** make_rising_panel(n_genes, seed)) for seed in (1, 2))
    with pytest.raises(InputError, match=r"--scale counts, which removes it.*--scale linear, which keeps it"):
        FactorClassifier().fit(X, IS_CASE)
    assert roc_auc_score(IS_CASE, FactorClassifier(scale="linear").fit(X, IS_CASE).decision_function(new_X)) > 0.97
    assert FactorClassifier(scale="counts").fit(X, IS_CASE).scale_ == "counts"


def test_count_panel_in_which_a_minority_of_genes_rises_is_normalized():
    logs = NULL_LOGS[:, :40] + 2 * np.outer(IS_CASE, np.arange(40) < 12)
    model = FactorClassifier().fit(np.random.default_rng(0).poisson(2**logs), IS_CASE)
    assert model.scale_ == "counts"


def test_declared_logs_are_not_normalized():
    assert FactorModel(scale="log").fit(NULL_LOGS + IS_CASE[:, None]).n_factors_ == 1


def test_sequencing_depth_adds_no_factor_and_changes_no_score(counts):
    model = FactorModel().fit(counts)
    assert model.n_factors_ == 4
    assert "raw counts" in model.notices_[0]
    np.testing.assert_allclose(model.transform(counts * 10), model.transform(counts), atol=1e-6)


def test_one_huge_erratic_gene_does_not_determine_the_library_size(counts):
    globin_counts = np.random.default_rng(0).lognormal(14, 1.5, 120).round()
    scores_with_globin = FactorModel().fit_transform(counts.assign(HBB=globin_counts))
    np.testing.assert_allclose(FactorModel().fit_transform(counts), scores_with_globin, atol=0.1)


@pytest.mark.filterwarnings("ignore:.*converted|.*recentered")
def test_new_data_on_another_scale_are_converted(counts, cohort, classifier):
    sample = cohort.new_X[:1]
    np.testing.assert_allclose(classifier.predict_proba(2**sample), classifier.predict_proba(sample), atol=0.01)
    count_model = FactorModel().fit(counts)
    np.testing.assert_allclose(count_model.transform(np.log2(counts + 1)), count_model.transform(counts), atol=0.1)
    cpm = to_counts_per_million(counts)
    cpm_model = FactorModel().fit(cpm)
    np.testing.assert_allclose(cpm_model.transform(counts), cpm_model.transform(cpm), atol=0.3)


def test_counts_per_million_give_the_scores_of_the_counts(counts):
    model = FactorModel().fit(counts)
    np.testing.assert_allclose(model.transform(to_counts_per_million(counts)), model.transform(counts), atol=1e-6)


@pytest.mark.parametrize("constant", [0, 5])
def test_constant_genes_get_no_weight(counts, cohort, constant):
    model = FactorClassifier().fit(counts.assign(constant=constant), cohort.y.to_numpy())
    assert not model.components_[:, -1].any()
    assert any("1 gene gets no weight, being constant" in message for message in model.notices_)
    np.testing.assert_array_equal(
        model.predict_proba(counts.assign(constant=constant)), model.predict_proba(counts.assign(constant=999))
    )


def test_count_of_unassigned_reads_is_not_a_gene(counts):
    model = FactorModel().fit(counts.assign(__no_feature=counts["0"] * 50))
    assert not model.components_[:, -1].any()


def test_low_erratic_counts_do_not_displace_well_measured_genes(counts):
    low_counts = np.random.default_rng(0).negative_binomial(0.2, 0.05, (120, 400))
    model = FactorModel(max_genes=400).fit(np.hstack([counts * 500, low_counts]))
    assert np.mean(model.components_[:, :400].any(axis=0)) > 0.95


@pytest.mark.parametrize(
    ("to_scale", "code", "scale"),
    [
        (lambda X: (1e4 * 2**X).round(), 0, "linear"),
        (lambda X: X + 6, 0, "log"),
        (lambda X: X, 999, "log"),
        (lambda X: X, 99, "log"),
        (lambda X: X - 8, -999, "log"),
        (lambda X: X, -666, "log"),
        (lambda X: 2**X, -9999, "linear"),
    ],
)
def test_missing_value_code_is_equivalent_to_nan(cohort, to_scale, code, scale):
    X = to_scale(cohort.X.iloc[:60, :120] / 2 + 4)
    fit = fit_with_missing_code(X.mask(np.random.default_rng(0).random(X.shape) < 0.1), code)
    assert fit.transform.scale == scale
    assert any(f"'{code}' lie apart" in diagnostic.message for diagnostic in fit.diagnostics)


@pytest.mark.parametrize("code", [0, -999])
def test_saved_model_masks_a_code_that_its_training_data_lack(cohort, tmp_path, code):
    X = cohort.X.iloc[:60, :120] / 2 + 10
    model = FactorModel().fit(X)
    model.save(tmp_path / "model.npz")
    loaded_model = load(tmp_path / "model.npz")
    sample = X[:1].mask(np.random.default_rng(0).random((1, 120)) < 0.1)
    for coded_sample in (sample.fillna(code), sparse.csr_array(sample.fillna(code))):
        np.testing.assert_allclose(loaded_model.transform(coded_sample), model.transform(sample), atol=1e-4)


def test_code_within_the_range_of_the_data_is_a_measurement():
    intensities = INTENSITIES.copy()
    intensities[0, :3] = [0, 999, -666]
    assert not any("missing" in message for message in FactorModel().fit(intensities).notices_)


@pytest.mark.parametrize(("scale", "code"), [("log", 0), ("ct", 999), ("ct", -999)])
def test_scattered_code_among_high_logs_is_equivalent_to_nan(cohort, scale, code):
    X = cohort.X.iloc[:60, :120] / 2 + 20
    fit_with_missing_code(X.mask(np.random.default_rng(0).random(X.shape) < 0.1), code, scale)


def test_scattered_zeros_among_cts_are_missing(cohort):
    X = cohort.X.iloc[:60, :120] / 2 + 20
    X_with_nan = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    zero_fit, nan_fit = (
        fit_view_transform(View(table.to_numpy()), Settings(scale="ct")) for table in (X_with_nan.fillna(0), X_with_nan)
    )
    np.testing.assert_array_equal(zero_fit.view.load_values(), nan_fit.view.load_values())


@pytest.mark.parametrize("scale", ["linear", "counts"])
def test_positive_code_is_a_measurement_on_a_declared_unbounded_scale(cohort, scale):
    X = (2 * cohort.X).round().clip(lower=1)
    X.iloc[0, 0] = 99
    model = FactorModel(scale=scale).fit(X)
    assert not any("missing" in message for message in model.notices_)
    assert 99 not in model.model_.views[0].missing_codes


@pytest.mark.parametrize(
    ("to_scale", "expected_scale"),
    [(lambda X: 1 / (1 + 4 ** (8 - X)), "fractions"), (lambda X: 1.0 * (X > 9), "ranks")],
)
def test_code_among_fractions_or_calls_is_missing(cohort, to_scale, expected_scale):
    X_with_nan = to_scale(cohort.X.iloc[:, :100]).mask(np.random.default_rng(0).random((120, 100)) < 0.05)
    assert fit_with_missing_code(X_with_nan, 99).transform.scale == expected_scale


def test_new_samples_do_not_decide_what_a_code_is(cohort):
    X = 2**cohort.X
    new_X = X[:3].copy()
    new_X.iloc[:, 0] = [999, 999, 99]
    model = FactorModel().fit(X)
    np.testing.assert_allclose(model.transform(new_X[:1]), model.transform(new_X)[:1], atol=1e-5)


def fit_panel_transform(values, scale="auto", **constraints):
    view = View(values, [f"G{index}" for index in range(values.shape[1])], **constraints)
    return fit_view_transform(view, Settings(panel_size=16, scale=scale)).transform


@pytest.mark.parametrize(
    ("scale", "to_scale"),
    [("log", np.asarray), ("ct", lambda logs: 38 - logs), ("linear", np.exp2), ("counts", lambda logs: 100 * 2**logs)],
)
def test_declared_reference_genes_contribute_equally_and_are_not_features(scale, to_scale):
    logs = NULL_LOGS[:, :12]
    transform = fit_panel_transform(to_scale(logs), scale, reference_genes=frozenset(["G2", "G7"]))
    assert transform.selected_indices.tolist() == [0, 1, 3, 4, 5, 6, 8, 9, 10, 11]

    def compute_size_factors(logs):
        return transform.log_transform.compute_size_factors(transform.clean_view(View(to_scale(logs))).values)

    typical_logs = np.tile(logs.mean(axis=0), (3, 1))
    typical_logs[[0, 1, 2], [2, 7, 0]] += 1
    np.testing.assert_allclose(compute_size_factors(typical_logs), [1.5, 1.5, 1], rtol=1e-3)


def test_reference_gene_that_is_absent_or_mostly_undetected_is_named_in_the_error():
    counts = np.round(2**NULL_LOGS)
    counts[10:, 3] = 0
    for gene, message in [("G3", "'G3' is undetected or missing"), ("ACTB", "'ACTB' is not in the data")]:
        with pytest.raises(InputError, match=message):
            fit_panel_transform(counts, reference_genes=frozenset(["G0", gene]))


@pytest.mark.parametrize("values", [NULL_LOGS, np.round(2**NULL_LOGS)])
def test_reference_priorities_change_the_selected_reference_genes(values):
    default_genes = set(fit_panel_transform(values).reference_weights)
    other_genes = set(
        fit_panel_transform(values, reference_priorities=dict.fromkeys(default_genes, 0)).reference_weights
    )
    assert len(other_genes) == 2
    assert other_genes.isdisjoint(default_genes)


def test_panel_of_sparse_logs_equals_that_of_dense_logs(cohort):
    logs = cohort.X.to_numpy(np.float32) + np.linspace(-6, 3, cohort.X.shape[1], dtype=np.float32)
    logs[logs < 2] = 0
    labels = cohort.y.to_numpy()
    dense_panel = FactorClassifier(panel_size=10).fit(logs, labels)
    sparse_panel = FactorClassifier(panel_size=10).fit(sparse.csr_array(logs), labels)
    assert dense_panel.model_.reference_weights
    expected = dense_panel.decision_function(logs)
    np.testing.assert_allclose(sparse_panel.decision_function(sparse.csr_array(logs)), expected, atol=0.01)

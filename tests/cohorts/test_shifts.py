from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hostfactor import FactorClassifier, FactorModel, InputError, validate
from hostfactor._data.view import View
from hostfactor._model.scoring import compute_feature_weights
from hostfactor._model.shift_detection import ShiftDetector
from hostfactor.pipeline import predict_samples

pytestmark = pytest.mark.filterwarnings("ignore:.*converted|.*recentered|.*shifted")
SCALE_CHANGES = {
    "minus a half": lambda X: X - 0.5,
    "plus three": lambda X: X + 3,
    "natural logs": lambda X: X * np.log(2),
    "common logs minus one": lambda X: X * np.log10(2) - 1,
    "linear": lambda X: 2**X,
    "Cts": lambda X: 35 - X,
}


def predict_without_screening(model, X):
    prediction = predict_samples(model.model_, [View(X.to_numpy(), list(X))], check_shift=False)
    return prediction.result.eta[:, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prevalence", [0, 0.5, 1])
def test_data_of_the_training_platform_are_not_converted(simulator, model_or_panel, prevalence):
    X, _ = simulator.draw_cohort(60, 2, prevalence)
    np.testing.assert_array_equal(model_or_panel.decision_function(X), predict_without_screening(model_or_panel, X))
    individual = [model_or_panel.predict_proba(X[row : row + 1])[0] for row in range(20)]
    np.testing.assert_allclose(individual, model_or_panel.predict_proba(X)[:20], atol=1e-12)


@pytest.mark.parametrize("scale_change", SCALE_CHANGES)
def test_change_of_scale_is_corrected_even_in_one_sample(simulator, model_or_panel, scale_change):
    X, _ = simulator.draw_cohort(30, 3)
    expected = model_or_panel.predict_proba(X)
    rescaled = SCALE_CHANGES[scale_change](X)
    np.testing.assert_allclose(model_or_panel.predict_proba(rescaled), expected, atol=0.03)
    individual = [model_or_panel.predict_proba(rescaled[row : row + 1])[0] for row in range(8)]
    np.testing.assert_allclose(individual, expected[:8], atol=0.03)


def test_each_sample_of_a_batch_is_corrected_separately(simulator, model):
    X, _ = simulator.draw_cohort(30, 3)
    with pytest.warns(UserWarning, match="10 of 30 samples are read as logs to another base"):
        log_odds = model.decision_function(pd.concat([X[:10] * np.log(2), X[10:20] + 2, X[20:]]))
    expected = model.decision_function(X)
    np.testing.assert_allclose(log_odds, expected, atol=0.15)
    np.testing.assert_allclose(log_odds[20:], expected[20:], atol=1e-9)


def test_depth_of_linear_values_is_removed(simulator):
    X, y = simulator.draw_cohort(100, 1)
    new_X, _ = simulator.draw_cohort(20, 3)
    model = FactorClassifier().fit(2**X, y)
    assert not len(model.model_.views[0].log_transform.reference_indices)
    np.testing.assert_allclose(model.predict_proba(5 * 2**new_X), model.predict_proba(2**new_X), atol=0.03)


def test_gene_wise_shift_allows_a_ranking_but_no_labels(simulator, model_or_panel):
    model = model_or_panel
    X, y = simulator.draw_cohort(40, 4)
    shifted = X + np.random.default_rng(0).normal(0, 1, X.shape[1])
    for method in (model.predict, model.predict_proba, model.predict_table, partial(model.score, y=y)):
        with pytest.raises(InputError, match=r"shifted from the training data gene by gene.*--align or aligned_to"):
            method(shifted)
    with pytest.warns(UserWarning, match="can be compared with each other"):
        log_odds = model.decision_function(shifted)
    assert np.corrcoef(log_odds, model.decision_function(X))[0, 1] > 0.99


def test_shift_of_only_the_signature_genes_is_rejected(simulator, model):
    X, _ = simulator.draw_cohort(40, 4)
    shift = np.random.default_rng(0).normal(0, 1.5, X.shape[1]) * (simulator.loadings[0] != 0)
    with pytest.raises(InputError, match="shifted"):
        model.predict(X + shift)


def test_negligible_shift_is_accepted(simulator, model):
    X, _ = simulator.draw_cohort(200, 4)
    labels = model.predict(X + np.random.default_rng(0).normal(0, 0.05, X.shape[1]))
    assert np.mean(labels == model.predict(X)) > 0.98


def test_single_sample_of_another_platform_is_rejected(simulator, model):
    X, _ = simulator.draw_cohort(5, 4, platform=1, offset_sd=1.5)
    for row in range(5):
        with pytest.raises(InputError, match="shifted"):
            model.predict(X[row : row + 1])


def test_replicates_of_one_subject_are_not_a_shift(simulator, model):
    rng = np.random.default_rng(0)
    X, _ = simulator.draw_cohort(1, 5)
    subject = X + rng.normal(0, 0.3, X.shape)
    replicates = pd.concat([subject] * 6, ignore_index=True) + rng.normal(0, 0.03, (6, X.shape[1]))
    assert len(set(model.predict(replicates))) == 1


@pytest.mark.filterwarnings("ignore:.*far from the training data")
def test_outliers_that_barely_vary_are_not_taken_for_replicates(simulator, model):
    rng = np.random.default_rng(0)
    X, _ = simulator.draw_cohort(1, 5, platform=1, offset_sd=0.8)
    assert model.predict_table(X)["far_from_training"].all()
    compressed = pd.concat([X] * 20, ignore_index=True) + rng.normal(0, 0.01, (20, X.shape[1]))
    with pytest.raises(InputError, match="shifted"):
        model.predict(compressed)


def test_counts_of_another_platform_keep_their_ranking(simulator, model):
    X, y = simulator.draw_cohort(60, 4, platform=1)
    counts = simulator.draw_counts(X)
    with pytest.raises(InputError, match="look like raw counts, but the model was trained on log values"):
        model.predict(counts)
    assert np.corrcoef(model.decision_function(counts), y == "sick")[0, 1] > 0.75


@pytest.mark.filterwarnings("error")
def test_shallow_counts_are_not_read_as_logs(simulator):
    def draw_shallow_counts(seed):
        X, y = simulator.draw_cohort(200, seed)
        return simulator.draw_counts(X - X.mean() - 1, seed), y

    X, y = draw_shallow_counts(1)
    new_X, _ = draw_shallow_counts(2)
    model = FactorClassifier().fit(X, y)
    np.testing.assert_array_equal(model.decision_function(new_X), predict_without_screening(model, new_X))


def test_sparse_counts_are_screened_like_dense_counts(simulator):
    X, _ = simulator.draw_cohort(80, 1)
    new_X, _ = simulator.draw_cohort(20, 2)
    model = FactorModel().fit(simulator.draw_counts(X - 6).to_numpy())
    counts = simulator.draw_counts(new_X - 6).to_numpy()
    np.testing.assert_allclose(model.transform(sparse.csr_array(counts)), model.transform(counts), atol=1e-6)


@given(seed=st.integers(0, 1000))
def test_residuals_equal_those_of_regressing_each_gene_on_the_others(panel, seed):
    model = panel.model_
    n_genes = len(model.gene_means)
    weights = compute_feature_weights(model.factors, model.linear_predictor)
    direction = model.panel_factors.multiply_by_covariance(weights)
    covariance = model.panel_factors.multiply_by_covariance(np.eye(n_genes))
    precision = np.linalg.inv(covariance + 4 * direction.T @ direction / np.vdot(direction, weights))
    values = np.random.default_rng(seed).standard_normal((3, n_genes))
    residuals = ShiftDetector(model, 0, np.ones(n_genes, bool)).compute_residuals(values)
    np.testing.assert_allclose(residuals, values @ precision / precision.diagonal(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("study", ["multi_cll", "multi_lusc", "surv_dlbcl_lenz"])
def test_panel_converts_no_real_sample_of_its_platform(shared_data, study):
    directory = shared_data / "sets" / study
    X = pd.read_csv(directory / "expression.tsv.gz", sep="\t", index_col=0).T
    y = pd.read_csv(directory / "samples.tsv", sep="\t", index_col=0)["label"].reindex(X.index)
    is_training = np.random.default_rng(0).random(len(X)) < 0.6
    model = FactorClassifier(panel_size=10, max_genes=1500).fit(X[is_training], y[is_training])
    for subset in (X[is_training], X[~is_training]):
        prediction = predict_samples(model.model_, [View(subset.to_numpy(), list(subset))])
        assert not prediction.is_shifted
        np.testing.assert_allclose(prediction.result.eta[:, 0], predict_without_screening(model, subset), atol=1e-4)


@pytest.fixture(scope="module", params=["one cohort", "cohorts", "panel of cohorts", "ranks"])
def count_model(request, simulator):
    """Fit a model to counts whose genes vary so much that logs, read as counts, are within 2 standard deviations."""
    X, y = simulator.draw_cohort(120, 1)
    noisy_X = X + np.random.default_rng(0).normal(0, 1.2, X.shape)
    classifier = FactorClassifier(
        panel_size=10 if request.param.startswith("panel") else None,
        likelihood="rank" if request.param == "ranks" else "auto",
    )
    cohorts = np.repeat(["a", "b", "c"], 40) if request.param.endswith("cohorts") else None
    return classifier.fit(simulator.draw_counts(noisy_X), y, cohorts=cohorts)


@pytest.mark.parametrize("n_samples", [1, 4, 40])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_model_of_counts_rejects_logs_of_another_platform(simulator, count_model, n_samples, is_rounded):
    X, _ = simulator.draw_cohort(n_samples, 2, platform=1, offset_sd=2.5)
    with pytest.raises(InputError, match="shifted"):
        count_model.predict(X.round().clip(lower=2) if is_rounded else X)


@pytest.mark.filterwarnings("ignore:Each sample is read")
def test_logs_of_another_platform_are_rejected_among_many_counts(simulator, count_model):
    counts = simulator.draw_counts(simulator.draw_cohort(60, 3)[0])
    logs, _ = simulator.draw_cohort(3, 2, platform=1, offset_sd=2.5)
    count_model.predict(counts)
    with pytest.raises(InputError, match=r"shifted.*'p2_0'"):
        count_model.predict(pd.concat([counts, logs]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_atypical_low_counts_are_not_read_as_logs(simulator, count_model):
    X, _ = simulator.draw_cohort(40, 3)
    noisy_X = X + np.random.default_rng(1).normal(0, 2.5, X.shape)
    low_counts = simulator.draw_counts(noisy_X - 5)
    X = pd.concat([simulator.draw_counts(simulator.draw_cohort(120, 4)[0]), low_counts[:8]])
    prediction = predict_samples(count_model.model_, [View(X.to_numpy(), list(X))])
    assert not prediction.is_shifted
    assert "scale_converted" not in {diagnostic.code for diagnostic in prediction.diagnostics}


@pytest.mark.parametrize("scale_change", ["plus three", "natural logs"])
def test_values_of_a_declared_scale_are_not_corrected(simulator, model, scale_change):
    X = SCALE_CHANGES[scale_change](simulator.draw_cohort(30, 3)[0])
    prediction = predict_samples(model.model_, [View(X.to_numpy(), list(X))], scale="log")
    assert prediction.is_shifted
    np.testing.assert_array_equal(prediction.result.eta[:, 0], predict_without_screening(model, X))

    declared_model = FactorClassifier(scale="log").fit(*simulator.draw_cohort(120, 1))
    np.testing.assert_array_equal(declared_model.decision_function(X), predict_without_screening(declared_model, X))
    with pytest.raises(InputError, match="shifted"):
        declared_model.predict(X)


@pytest.mark.parametrize("training_scale", ["log", "linear", "ct"])
def test_declared_scale_is_converted_to_that_of_training(simulator, training_scale):
    converters = {"log": lambda X: X, "linear": np.exp2, "ct": lambda X: 40 - X}
    X, y = simulator.draw_cohort(120, 1)
    new_X, _ = simulator.draw_cohort(20, 2)
    model = FactorClassifier(scale=training_scale).fit(converters[training_scale](X), y)
    expected = predict_without_screening(model, converters[training_scale](new_X))
    for scale, convert in converters.items():
        prediction = predict_samples(model.model_, [View(convert(new_X).to_numpy(), list(X))], scale=scale)
        assert not prediction.is_shifted
        np.testing.assert_allclose(prediction.result.eta[:, 0], expected, atol=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_model_of_sequenced_cohorts_rejects_real_arrays_and_validates_them_aligned(shared_data):
    def read_study(name):
        X = pd.read_csv(shared_data / "sets" / name / "expression.tsv.gz", sep="\t", index_col=0).T
        metadata = pd.read_csv(shared_data / "sets" / name / "samples.tsv", sep="\t", index_col=0).reindex(X.index)
        return X, metadata["label"].isin(["PTB", "ATB", "TB", "active"]).astype(int), metadata

    X, y, metadata = read_study("tb_rnaseq_4cohorts")
    model = FactorClassifier().fit(X, y, cohorts=metadata["cohort"])
    for name in ("tb_gse37250", "tb_gse42825"):
        array_X, array_y, _ = read_study(name)
        for subset in (array_X, array_X[:1]):
            with pytest.raises(InputError, match="look like log values, but the model was trained on raw counts"):
                model.predict(subset)
        labels = validate(model, array_X, array_y).predictions["label"].astype(int)
        assert np.mean(labels[array_y == 1] == 1) > 0.7
        assert np.mean(labels[array_y == 0] == 0) > 0.7

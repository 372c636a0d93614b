import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostfactor import FactorClassifier, InputError
from hostfactor._model.linear_predictor import LinearPredictor
from hostfactor._model.posterior import FactorPosterior
from hostfactor._model.scoring import SignatureEvaluator


@given(st.integers(0, 1000))
def test_scores_equal_the_conditional_mean_of_a_gaussian(seed):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(3, 12))
    covariate_effects = rng.normal(size=(1, 12))
    precision = rng.uniform(0.5, 2, 12)
    predictor = LinearPredictor(np.ones(1), rng.normal(size=(1, 3)), rng.normal(size=(1, 12)), is_residual_form=True)
    correlation = np.corrcoef(rng.normal(size=(3, 8)))
    posterior = FactorPosterior(
        loadings=loadings,
        variance=np.zeros_like(loadings),
        support=loadings > 0,
        precision=precision,
        covariate_effects=covariate_effects,
        evidence=np.zeros(3),
        correlation=correlation,
        replicability=np.ones(3),
    )
    values = rng.normal(size=(6, 12))
    values[rng.random(values.shape) < 0.3] = np.nan
    covariates = np.where(np.arange(6) % 2, np.nan, 0.7)[:, None]

    result = SignatureEvaluator(posterior, predictor).evaluate(values, covariates)

    for sample, covariate, scores in zip(values, covariates[:, 0], result.scores, strict=True):
        is_observed = ~np.isnan(sample)
        covariance = loadings.T @ correlation @ loadings + np.diag(1 / precision)
        if np.isnan(covariate):
            covariance += covariate_effects.T @ covariate_effects
        adjusted = sample - np.nan_to_num(covariate) * covariate_effects[0]
        whitened = np.linalg.solve(covariance[np.ix_(is_observed, is_observed)], adjusted[is_observed])
        np.testing.assert_allclose(scores, correlation @ loadings[:, is_observed] @ whitened, atol=1e-9)


def test_residual_form_has_the_same_linear_predictor():
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, 12))
    scores = rng.normal(size=(5, 3))
    values = rng.normal(size=(5, 12))
    predictor = LinearPredictor(np.ones(2), rng.normal(size=(2, 3)), rng.normal(size=(2, 12)), np.zeros((5, 2)))

    converted = predictor.to_residual_form(loadings)

    expected = scores @ predictor.factor_weights.T + values @ predictor.feature_weights.T
    residuals = values - scores @ loadings
    np.testing.assert_allclose(scores @ converted.factor_weights.T + residuals @ converted.feature_weights.T, expected)
    assert converted.out_of_fold is None
    with pytest.raises(ValueError, match="already in residual form"):
        converted.to_residual_form(loadings)


def test_prediction_is_independent_of_the_other_samples(cohort, classifier):
    X = cohort.new_X[:8].mask(np.random.default_rng(0).random((8, 400)) < 0.1)
    individual = np.vstack([classifier.predict_proba(X[row : row + 1]) for row in range(8)])
    np.testing.assert_allclose(individual, classifier.predict_proba(X), atol=1e-12)


def test_genes_are_matched_by_name(cohort, classifier):
    renamed = cohort.new_X.iloc[:, ::-1].rename(columns=lambda gene: f" {gene.lower()}").assign(extra=3.0)
    np.testing.assert_allclose(classifier.predict_proba(renamed), classifier.predict_proba(cohort.new_X), atol=1e-6)


def test_absent_genes_are_integrated_out(cohort, classifier):
    with pytest.warns(UserWarning, match="200 of the model's 400 genes are absent"):
        scores = classifier.transform(cohort.new_X.iloc[:, ::2])
    full_scores = classifier.transform(cohort.new_X)
    # Mean imputation would halve the scores.
    assert np.sum(scores * full_scores) / np.sum(full_scores**2) == pytest.approx(1, abs=0.08)


def test_coverage_depends_on_the_signature_and_not_on_the_gene_count(cohort, classifier):
    is_informative = np.any(cohort.loadings[2:] != 0, axis=0)
    assert is_informative.mean() < 1 / 4
    with pytest.warns(UserWarning, match=r"recover (9\d|100)% of its signature"):
        log_odds = classifier.decision_function(cohort.new_X.loc[:, is_informative])
    assert np.corrcoef(log_odds, classifier.decision_function(cohort.new_X))[0, 1] > 0.95
    message = rf"Only {np.sum(~is_informative)} of the model's 400 genes are present. They recover"
    with pytest.raises(InputError, match=message):
        classifier.predict(cohort.new_X.loc[:, ~is_informative])


def test_duplicate_genes_are_merged_in_any_order(cohort):
    X = pd.concat([cohort.X, cohort.X[["G5"]] + 1, cohort.X[["G6"]].set_axis(["G5"], axis=1)], axis=1)
    model = FactorClassifier().fit(X, cohort.y)
    assert model.components_.shape == (4, 402)
    np.testing.assert_array_equal(model.components_[:, 5], model.components_[:, 401])
    for equivalent_X in (X.iloc[:, ::-1], X.to_numpy()):
        np.testing.assert_allclose(model.predict_proba(equivalent_X), model.predict_proba(X), atol=1e-6)


def test_samples_far_from_the_training_data_are_flagged(cohort, classifier):
    X = cohort.new_X.copy()
    X.iloc[3] += np.random.default_rng(0).normal(0, 6, 400)
    X.iloc[5] = np.nan
    with pytest.warns(UserWarning, match="2 of 300 samples are far.*'s123', 's125'"):
        table = classifier.predict_table(X)
    assert list(table.index[table["far_from_training"]]) == ["s123", "s125"]
    assert table.notna().all(axis=None)


@pytest.mark.parametrize("settings", [{"panel_size": 8}, {"max_genes": 40}])
def test_shares_of_only_the_modeled_features_are_rejected(cohort, settings):
    shares = (2**cohort.X).div((2**cohort.X).sum(axis=1), axis=0)
    model = FactorClassifier(**settings).fit(shares, cohort.y)
    assert model.score(shares, cohort.y) > 0.7
    with pytest.raises(InputError, match=r"shares of a whole.* only \d+ of the 400 features"):
        model.predict(shares[model.model_.modeled_genes])

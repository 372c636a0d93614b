"""Batch and stochastic variational inference on simulated factors."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from hostfactor import FactorClassifier, FactorModel, InputError
from hostfactor._inference.initialization import SampleMatrix, fit_sample_weights
from hostfactor._inference.observations import GaussianObservations
from hostfactor._inference.start import find_initial_factors
from hostfactor._inference.sweep import compute_sufficient_statistics, initialize_state, update_state
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._settings import Settings
from hostfactor._simulation import compute_recovery, make_factor_data
from tests.support.likelihoods import LIKELIHOODS
from tests.support.operators import fit_factor_posterior, make_dense_operator

HETEROGENEOUS_OPTIONS = {"density": np.geomspace(0.02, 0.2, 8), "noise": np.linspace(0.6, 1.4, 1500)}


def standardize_columns(X):
    return ((X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0)).astype(np.float32)


@pytest.mark.parametrize("options", [{}, HETEROGENEOUS_OPTIONS])
@pytest.mark.parametrize("estimator_type", [FactorModel, FactorClassifier])
def test_simulated_factors_are_recovered(options, estimator_type):
    X, scores, loadings = make_factor_data(280, 1500, 8, **options)
    model = estimator_type().fit(X, scores[:, :3].sum(axis=1) > 0)
    recovery = compute_recovery(loadings, model.components_, model.support_)
    assert model.converged_
    assert recovery.n_factors == 8
    assert recovery.correlation > 0.98
    assert recovery.support_f1 > 0.97


def test_published_hyperparameters_can_be_set():
    X, _, loadings = make_factor_data(200, 800, 4, density=0.1)
    model = FactorModel(shrinkage=1e-4, tpbn_a=1.0, mgp_a1=1.1, mgp_a2=2.1, noise_shape=1.1, noise_rate=1e-3).fit(X)
    assert compute_recovery(loadings, model.components_, model.support_).correlation > 0.98
    assert not np.allclose(model.components_[0], FactorModel().fit(X).components_[0], atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("n_genes", [100, 1000])
def test_pure_noise_gives_no_factor_and_the_class_frequencies(seed, n_genes):
    X = np.random.default_rng(seed).normal(size=(150, n_genes))
    y = np.arange(100) % 10 < 3
    with pytest.warns(UserWarning, match="No factor and no direct gene effect"):
        model = FactorClassifier().fit(X[:100], y)
    assert model.n_factors_ == 0
    np.testing.assert_allclose(model.predict_proba(X[100:])[:, 1], 0.3, atol=0.002)


def test_reaching_max_factors_is_reported(cohort):
    with pytest.warns(UserWarning, match="cap of 2 factors was reached"):
        model = FactorClassifier(max_factors=2).fit(cohort.X, cohort.y)
    assert model.n_factors_ == 2


def test_reaching_max_iter_is_reported(cohort):
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 sweeps"):
        model = FactorModel(max_iter=2).fit(cohort.X)
    assert model.n_iter_ == 2


def test_stochastic_inference_reports_convergence(cohort):
    assert FactorModel(inference="online").fit(cohort.X).converged_
    with pytest.warns(UserWarning, match="did not converge in 1 steps. Raise n_epochs"):
        model = FactorModel(inference="online", batch_size=120, n_epochs=1).fit(cohort.X)
    assert not model.converged_


def test_smaller_tolerance_keeps_the_factors(cohort):
    assert FactorModel(tol=1e-8).fit(cohort.X).n_factors_ == 4


def test_fixed_number_of_factors_is_not_pruned(cohort):
    assert FactorClassifier(joint=False, n_factors=9).fit(cohort.X, cohort.y).n_factors_ == 9
    with pytest.raises(InputError, match="120 samples of 400 genes cannot give 120 factors"):
        FactorModel(n_factors=120).fit(cohort.X)


def test_order_and_signs_are_canonical_for_any_seed(cohort):
    model = FactorModel(random_state=1).fit(cohort.X)
    other_seed_model = FactorModel(random_state=2).fit(cohort.X)
    assert np.all(np.diff(model.explained_variance_ratio_) <= 0)
    assert np.all(np.sum((model.components_ / cohort.X.std().to_numpy()) ** 3, axis=1) > 0)
    np.testing.assert_allclose(model.components_, other_seed_model.components_, atol=0.05)


def test_factors_are_recovered_with_missing_values():
    X, _, loadings = make_factor_data(280, 1000, 5)
    X[np.random.default_rng(0).random(X.shape) < 0.2] = np.nan
    model = FactorModel().fit(X)
    assert model.n_factors_ == 5
    assert compute_recovery(loadings, model.components_, model.support_).correlation > 0.97
    # Mean imputation would shrink the loadings by a fifth.
    assert np.linalg.norm(model.components_) / np.linalg.norm(loadings) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("likelihood_name", LIKELIHOODS)
@pytest.mark.parametrize("missing_fraction", [0, 0.005, 0.2])
def test_plain_sweeps_never_lower_the_objective(likelihood_name, missing_fraction):
    rng = np.random.default_rng(0)
    X, scores, _ = make_factor_data(60, 150, 3, density=0.3)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    targets = (scores[:, :1] + rng.normal(size=(60, 1)) > 0).astype(float)
    targets[:10] = np.nan
    operator = make_dense_operator(standardize_columns(X))
    settings = Settings()
    observations = GaussianObservations(settings)
    start = find_initial_factors(
        fit_sample_weights(SampleMatrix.from_operator(operator), 3),
        3,
        targets,
        observations=observations,
        feature_sds=np.ones(150),
        use_all_components=True,
    )
    state = initialize_state(
        start,
        targets,
        [LIKELIHOODS[likelihood_name]],
        prior=TPBNPrior(settings),
        observations=observations,
        hyperparameters=settings,
    )
    objective = []
    for _ in range(25):
        statistics = compute_sufficient_statistics(operator, targets, state)
        objective.append(update_state(state, statistics, settings).objective)
    assert np.diff(objective).min() > -0.02  # The interpolation error of the TPBN table.
    assert objective[-1] > objective[0] + 1


def test_fit_does_not_depend_on_the_chunk_size():
    X, scores, _ = make_factor_data(100, 300, 3, density=0.2)
    X[::7, ::5] = np.nan
    targets = (scores[:, :1] > 0).astype(float)

    def fit_loadings(chunk_rows):
        operator = make_dense_operator(standardize_columns(X), chunk_rows)
        return fit_factor_posterior(operator, targets, [LIKELIHOODS["logistic"]]).loadings

    np.testing.assert_allclose(fit_loadings(100), fit_loadings(17), atol=1e-3)


def test_label_noise_does_not_become_a_factor_with_many_samples():
    X, scores, _ = make_factor_data(5000, 200, 5, density=0.2)
    assert FactorClassifier(direct_genes=False).fit(X, scores[:, 0] > 0).n_factors_ == 5

"""The batched Newton-CG ridge regressions, against direct solvers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostfactor import FactorClassifier, FactorRegressor, FactorSurvival
from hostfactor._likelihoods import NUISANCE_PRIOR_SD
from hostfactor._regression import fitting, fold_ridge, solvers
from hostfactor._regression.fold_ridge import ColumnPrior, FoldRidge, solve_newton_step
from hostfactor._regression.problem import TaskFold
from hostfactor._simulation import make_factor_data, make_survival_target


@settings(deadline=None)
@given(n_rows=st.integers(0, 90), n_columns=st.integers(1, 70), seed=st.integers(0, 1000))
def test_newton_step_is_within_its_tolerance_of_a_direct_solve(n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    design = (rng.normal(size=(n_rows, n_columns)) * 10 ** rng.uniform(-2, 0.7, n_columns)).astype(np.float32)
    is_used = rng.random(n_rows) < 0.8
    curvature = is_used * rng.uniform(0.01, 1, n_rows)
    eta_gradient = is_used * rng.normal(size=n_rows)
    coefficients = rng.normal(size=n_columns)
    step = np.zeros(n_columns)
    eta_step = np.zeros(n_rows)
    decrement = solve_newton_step(design, eta_gradient, curvature, coefficients, step, eta_step)

    hessian = (design.T * curvature) @ design + np.eye(n_columns)
    gradient = eta_gradient @ design - coefficients
    error = step - np.linalg.solve(hessian, gradient)
    assert error @ hessian @ error <= fold_ridge.RESIDUAL_TOLERANCE * max(decrement, solvers.NEWTON_TOLERANCE)
    assert decrement == pytest.approx(gradient @ step, rel=0.01, abs=1e-4)
    np.testing.assert_allclose(eta_step, is_used * (design @ step), atol=1e-3)


def capture_problem(case, monkeypatch):
    """Fit a model to 90 samples, and return its regression problem."""
    problems = []
    fit_ensemble = fitting.fit_ensemble

    def record_problem(problem, rng):
        problems.append(problem)
        return fit_ensemble(problem, rng)

    monkeypatch.setattr(fitting, "fit_ensemble", record_problem)
    rng = np.random.default_rng(0)
    X, scores, _ = make_factor_data(90, 150, 3, density=0.3)
    signal = scores[:, 0] + X[:, 0].astype(float)
    if case == "survival":
        FactorSurvival().fit(X, make_survival_target(signal, rng))
    elif case == "unlabeled":
        FactorRegressor().fit(X, np.where(np.arange(90) % 7 == 0, np.nan, signal))
    elif case == "weighted":
        FactorClassifier().fit(X, signal > 0, sample_weight=rng.uniform(0.2, 3, 90))
    elif case == "covariates":
        FactorClassifier().fit(X, signal > 0, covariates={"age": signal + 3 * rng.normal(size=90)})
    else:
        FactorClassifier(head=case).fit(X, signal > 0)
    return problems[0]


@pytest.mark.filterwarnings("ignore:.*is confounded")
@pytest.mark.parametrize("case", ["logistic", "probit", "svm", "survival", "unlabeled", "weighted", "covariates"])
def test_each_fold_matches_its_own_newton_fit(case, monkeypatch):
    problem = capture_problem(case, monkeypatch)
    monkeypatch.setattr(fold_ridge, "NEWTON_TOLERANCE", 1e-5)
    monkeypatch.setattr(solvers, "NEWTON_TOLERANCE", 1e-5)
    rng = np.random.default_rng(1)
    folds = [TaskFold(problem, 0, mask) for mask in problem.make_training_masks(rng)]
    X = problem.operator.take_columns(np.arange(150))
    priors = [ColumnPrior(rng.permutation(150)[:size], rng.random(size)) for size in (0, 1, 7, 30, 150, 100)]
    intercepts, weights = FoldRidge(folds).fit(X, priors, total_variance=12)

    for index, (fold, prior) in enumerate(zip(folds, priors, strict=True)):
        variances = 12 * prior.relative_variances / prior.relative_variances.sum()
        prior_sds = fold.likelihood.eta_scale * np.sqrt(variances)
        design = np.hstack([fold.nuisance, X[fold.mask][:, prior.columns] * prior_sds])
        offset = fold.null_eta / fold.link_scale
        expected = fold.link_scale * solvers.fit_ridge(fold.likelihood, fold.y, design, offset)
        assert intercepts[index] == pytest.approx(NUISANCE_PRIOR_SD * expected[0], abs=0.005)
        np.testing.assert_allclose(weights[index], expected[fold.nuisance.shape[1] :] * prior_sds, atol=0.002)

"""Survival metrics and estimators, against scikit-survival."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostfactor import FactorSurvival
from hostfactor._associations.cox import fit_cox_effects
from hostfactor._evaluation import get_evaluator
from hostfactor._evaluation.evaluator import HeldOutSamples
from hostfactor._outcomes import fit_outcome, parse_survival_target
from hostfactor._outcomes.survival_statistics import (
    RiskSets,
    fit_kaplan_meier,
    make_concordance_metric,
    make_harrell_metric,
)
from hostfactor._simulation import compute_true_survival, make_survival_target

N_SAMPLES = 200
UNIT_WEIGHTS = np.ones((1, N_SAMPLES))
SINGLE_BLOCK = np.zeros(N_SAMPLES, int)


@pytest.fixture
def sksurv():
    """The package scikit-survival, with the submodules that these tests use."""
    for submodule in ("linear_model", "metrics", "nonparametric", "util"):
        pytest.importorskip(f"sksurv.{submodule}")
    return pytest.importorskip("sksurv")


def simulate_survival(seed, *, has_ties):
    """Return the times, the event indicators and the true log hazard ratios."""
    rng = np.random.default_rng(seed)
    risk = rng.standard_normal(N_SAMPLES)
    target = make_survival_target(risk, rng)
    times = target["time"].to_numpy(copy=True)
    events = target["event"].to_numpy(copy=True)
    if has_ties:
        times = times.round(1)
        risk = risk.round(1)
    return times, events, risk


def make_survival_column(times, events):
    return parse_survival_target(("time", "event"), times.tolist(), events.tolist())


@given(st.integers(0, 1000))
def test_concordance_matches_enumeration_of_pairs(seed):
    rng = np.random.default_rng(seed)
    order, score, blocks = rng.integers(0, [[6], [11], [3]], (3, 40))
    pair_weights = rng.random(40)
    resamples = rng.poisson(1, (2, 40)).astype(float)
    is_comparable = (order[:, None] < order) & (blocks[:, None] == blocks)
    comparable = is_comparable * (pair_weights / np.bincount(blocks)[blocks])[:, None]
    concordant = comparable * (1 + np.sign(score[:, None] - score)) / 2
    expected = [weights @ concordant @ weights / (weights @ comparable @ weights) for weights in resamples]
    assert make_concordance_metric(order, score, pair_weights, blocks)(resamples) == pytest.approx(expected)


def test_harrell_c_with_ties_and_zero_times(sksurv):
    times, events, risk = simulate_survival(0, has_ties=True)
    assert np.any(times == 0)
    expected = sksurv.metrics.concordance_index_censored(events, times, risk)[0]
    assert make_harrell_metric(times, events, risk, SINGLE_BLOCK)(UNIT_WEIGHTS) == pytest.approx(expected)


def make_held_out_samples(column, risk, horizons):
    return HeldOutSamples(
        labels=column.values,
        estimates=np.column_stack([risk, compute_true_survival(risk, horizons)]),
        blocks=np.zeros(len(risk), int),
        groups=np.arange(len(risk)),
    )


@pytest.mark.parametrize("has_ties", [False, True])
def test_uno_c_and_time_dependent_auc_and_brier_score(sksurv, has_ties):
    times, events, risk = simulate_survival(1, has_ties=has_ties)
    column = make_survival_column(times, events)
    outcome = fit_outcome(column)
    horizons = outcome.horizons
    survival = compute_true_survival(risk, horizons)
    samples = make_held_out_samples(column, risk, horizons)
    functions = get_evaluator(outcome).make_metrics(samples)
    over_time = get_evaluator(outcome).compute_details(samples)["over_time"]

    # As the manual says, scikit-survival agrees once each event is moved before the censorings that it is tied with.
    y = sksurv.util.Surv.from_arrays(events, 1 + times - 1e-9 * events)
    horizons = 1 + np.array(horizons)
    expected_uno_c = sksurv.metrics.concordance_index_ipcw(y, y, risk, horizons[-1])[0]
    expected_auc, _ = sksurv.metrics.cumulative_dynamic_auc(y, y, risk, horizons)
    _, expected_brier = sksurv.metrics.brier_score(y, y, survival, horizons)
    assert functions["uno_c"](UNIT_WEIGHTS) == pytest.approx(expected_uno_c)
    assert over_time["auc"] == pytest.approx(expected_auc)
    assert over_time["brier"] == pytest.approx(expected_brier)
    assert functions["brier"](UNIT_WEIGHTS) == pytest.approx(expected_brier.mean())


def test_brier_score_with_tied_times_estimates_that_without_censoring():
    rng = np.random.default_rng(0)
    risk = rng.standard_normal(20_000)
    event_times = np.ceil(rng.exponential(np.exp(-risk)) * 2) / 2
    censoring_times = rng.geometric(0.25, len(risk)) / 2
    column = make_survival_column(np.minimum(event_times, censoring_times), event_times <= censoring_times)
    outcome = fit_outcome(column)
    samples = make_held_out_samples(column, risk, outcome.horizons)
    squared_errors = ((event_times[:, None] > outcome.horizons) - samples.estimates[:, 1:]) ** 2
    brier = get_evaluator(outcome).make_metrics(samples)["brier"](np.ones((1, len(risk))))
    assert brier == pytest.approx(squared_errors.mean(), rel=0.02)


def test_scorers_of_scikit_survival_accept_the_estimator(sksurv):
    times, events, risk = simulate_survival(4, has_ties=False)
    X = 8 + risk[:, None] + np.random.default_rng(0).standard_normal((N_SAMPLES, 40))
    y = sksurv.util.Surv.from_arrays(events, times)
    horizons = np.quantile(times, [0.2, 0.4, 0.6])
    scorer = sksurv.metrics.as_integrated_brier_score_scorer(FactorSurvival(), horizons).fit(X, y)
    survival = scorer.estimator_.predict_survival(X, horizons)
    assert scorer.score(X, y) == pytest.approx(-sksurv.metrics.integrated_brier_score(y, y, survival, horizons))
    assert sksurv.metrics.as_cumulative_dynamic_auc_scorer(FactorSurvival(), horizons).fit(X, y).score(X, y) > 0.7


def fit_cox(times, events, risk):
    """Return the log hazard ratio per unit of `risk`, and its standard error."""
    design = np.zeros((len(times), 0))
    estimates = fit_cox_effects(risk[:, None], times, events, design=design, strata=SINGLE_BLOCK, groups=None)
    return estimates.effect.item() / risk.std(), np.sqrt(estimates.variance.item()) / risk.std()


def test_kaplan_meier_cox_and_breslow_with_ties(sksurv):
    times, events, risk = simulate_survival(2, has_ties=True)
    time_grid, expected_survival = sksurv.nonparametric.kaplan_meier_estimator(events, times)
    assert fit_kaplan_meier(times, events).evaluate(time_grid) == pytest.approx(expected_survival)

    y = sksurv.util.Surv.from_arrays(events, times)
    reference = sksurv.linear_model.CoxPHSurvivalAnalysis().fit(risk[:, None], y)
    risk_sets = RiskSets(times, events)
    slope, standard_error = fit_cox(times, events, risk)
    assert slope == pytest.approx(reference.coef_[0], rel=1e-3)
    log_likelihoods = [risk_sets.compute_log_likelihood((slope + step) * risk) for step in (-0.01, 0, 0.01)]
    information = -np.diff(log_likelihoods, 2).item() / 0.01**2
    assert standard_error == pytest.approx(information**-0.5, rel=1e-3)
    baseline_hazard = risk_sets.estimate_cumulative_hazard(reference.coef_ * risk)
    assert baseline_hazard.evaluate(time_grid) == pytest.approx(reference.cum_baseline_hazard_(time_grid))


def test_calibration_recovers_risk_sets_from_targets():
    times, events, risk = simulate_survival(3, has_ties=True)
    # Three samples are censored before the first event.
    times[:3] = 0
    events[:3] = False
    times[3:] += 0.1
    column = make_survival_column(times, events)
    outcome = fit_outcome(column)
    calibrated = outcome.calibrate(outcome.encode_targets(column), 2 + risk[:, None] / 2, np.ones(N_SAMPLES))
    risk_sets = RiskSets(times, events)
    assert calibrated.scale / 2 == pytest.approx(fit_cox(times, events, risk)[0], rel=0.02)
    expected_hazard = risk_sets.estimate_cumulative_hazard(calibrated.scale * (risk - risk.mean()) / 2)
    assert calibrated.baseline_hazard == pytest.approx(expected_hazard.values)

"""The coverage of the 90% credible intervals: `python -m benchmarks.gibbs_coverage planted|real [DATA_SETS]`."""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm, zscore

from benchmarks.gibbs_real import read_dataset
from hostfactor import FactorClassifier, FactorRegressor
from hostfactor._simulation import make_factor_data
from tests.support.gibbs_recovery import compute_coverage, measure_factor_coverage

N_TRAIN = 280
N_TEST = 500
N_GENES = 1000
N_FACTORS = 8
N_SUBJECTS = 70
N_VISITS = 4
SETTINGS = {"inference": "gibbs", "n_burnin": 150, "n_draws": 400, "n_chains": 1, "scale": "log"}
FACTOR_WEIGHTS = [1.5, -1.0, 0.7]
GENE_EFFECTS = [1.0, -0.8, 0.6]
SUBJECT_SD = 1.0
EXPRESSION_COHORTS = ["asthma_pandey", "breast_gravier", "tb_gse19491", "prostate_singh"]
CONTINUOUS_COHORTS = ["riboflavin", "liver_toxicity"]
# Quadrature nodes for a standard normal variable.
NORMAL_QUANTILES = norm.ppf((np.arange(100) + 0.5) / 100)


def fit_classifier(X, y, seed, groups=None, **options):
    """Fit to the first `len(y)` rows of `X`."""
    return FactorClassifier(random_state=seed, **SETTINGS | options).fit(X[: len(y)], y.astype(int), groups=groups)


def measure_probability_intervals(model, X_test, true_probabilities):
    lower, upper = model.predict_table(X_test)[["lower90(y:1)", "upper90(y:1)"]].to_numpy().T
    return {"coverage": compute_coverage(true_probabilities, lower, upper), "width": np.mean(upper - lower)}


def measure_predictive_intervals(X, y, seed, groups=None, n_train=N_TRAIN):
    model = FactorRegressor(random_state=seed, **SETTINGS).fit(X[:n_train], y[:n_train], groups=groups)
    lower, upper = model.predict_table(X[n_train:])[["lower90(y)", "upper90(y)"]].to_numpy().T
    return {"coverage": compute_coverage(y[n_train:], lower, upper), "width": np.mean(upper - lower)}


def measure_independent_samples(seed):
    """Yield the name and the metrics of each scenario with one sample per subject."""
    truth = make_factor_data(N_TRAIN + N_TEST, N_GENES, N_FACTORS, seed=seed)
    rng = np.random.default_rng([seed, 1])
    factor_eta = truth.scores[:, :3] @ FACTOR_WEIGHTS - 0.3
    gene_eta = factor_eta + truth.X[:, ~truth.loadings.any(axis=0)][:, :3] @ GENE_EFFECTS
    for name, eta, direct_genes in [
        ("probability, direct_genes=False", factor_eta, False),
        ("probability, no gene planted", factor_eta, True),
        ("probability, three genes planted", gene_eta, True),
    ]:
        y = rng.random(N_TRAIN) < expit(eta[:N_TRAIN])
        model = fit_classifier(truth.X, y, seed, direct_genes=direct_genes)
        yield name, measure_probability_intervals(model, truth.X[N_TRAIN:], expit(eta[N_TRAIN:]))
        if not direct_genes:
            for quantity, coverage in measure_factor_coverage(model, truth, N_TRAIN).items():
                yield quantity, {"coverage": coverage}
    yield "measurement, three genes planted", measure_predictive_intervals(truth.X, rng.normal(gene_eta), seed)


def measure_repeated_samples(seed):
    """Yield the scenarios with several samples per training subject.

    Each test sample is from a new subject. Its true probability is marginalized over what its genes do not determine.
    """
    rng = np.random.default_rng([seed, 2])
    n_subjects = N_SUBJECTS + N_TEST
    subjects = np.append(np.repeat(np.arange(N_SUBJECTS), N_VISITS), np.arange(N_SUBJECTS, n_subjects))
    groups = subjects[:N_TRAIN]
    truth = make_factor_data(n_subjects, N_GENES, N_FACTORS, seed=seed)
    # The subject accounts for three quarters of a score's variance, and for a quarter of the noise variance.
    scores = np.sqrt(0.75) * truth.scores[subjects] + 0.5 * rng.standard_normal((len(subjects), N_FACTORS))
    subject_noise = 0.5 * (truth.X - truth.scores @ truth.loadings)[subjects]
    X = rng.normal(scores @ truth.loadings + subject_noise, np.sqrt(0.75))
    eta = scores[:, :3] @ FACTOR_WEIGHTS - 0.3
    test_eta = eta[N_TRAIN:, None]

    subject_eta = eta + rng.normal(0, SUBJECT_SD, n_subjects)[subjects]
    y = rng.random(N_TRAIN) < expit(subject_eta[:N_TRAIN])
    probabilities = expit(test_eta + SUBJECT_SD * NORMAL_QUANTILES).mean(axis=1)
    model = fit_classifier(X, y, seed, groups)
    yield "probability, subjects' effects", measure_probability_intervals(model, X[N_TRAIN:], probabilities)
    yield "measurement, subjects' effects", measure_predictive_intervals(X, rng.normal(subject_eta, 0.5), seed, groups)

    y = (rng.random(n_subjects) < expit(np.sqrt(0.75) * truth.scores[:, :3] @ FACTOR_WEIGHTS - 0.3))[groups]
    residual_sd = np.sqrt(0.75 * 0.25) * np.linalg.norm(FACTOR_WEIGHTS)
    probabilities = expit(0.75 * (test_eta + 0.3) - 0.3 + residual_sd * NORMAL_QUANTILES).mean(axis=1)
    model = fit_classifier(X, y, seed, groups)
    yield "probability, one label per subject", measure_probability_intervals(model, X[N_TRAIN:], probabilities)


def measure_real_expression(seed):
    """Yield outcomes simulated from real expression, and a real continuous one. A third of the samples are held out."""
    rng = np.random.default_rng([seed, 3])
    X = rng.permutation(read_dataset(EXPRESSION_COHORTS[seed % len(EXPRESSION_COHORTS)]).views[0].values)
    X = X[:, np.argsort(-X.std(axis=0))[:2000]]
    shuffled_genes = zscore(X[:, rng.permutation(X.shape[1])])
    n_train = 2 * len(X) // 3
    for name, eta in [
        ("three components", np.linalg.svd(shuffled_genes, full_matrices=False)[0][:, :3] @ FACTOR_WEIGHTS),
        ("three genes", shuffled_genes[:, :3] @ GENE_EFFECTS),
        ("fifty genes", shuffled_genes[:, :50] @ rng.choice([-1, 1], 50)),
    ]:
        probabilities = expit(2 * zscore(eta))
        model = fit_classifier(X, rng.random(n_train) < probabilities[:n_train], seed)
        yield f"probability, {name}", measure_probability_intervals(model, X[n_train:], probabilities[n_train:])

    dataset = read_dataset(CONTINUOUS_COHORTS[seed % len(CONTINUOUS_COHORTS)])
    rows = rng.permutation(dataset.n_samples)
    y = zscore(np.array(dataset.outcomes[0].values, float))
    metrics = measure_predictive_intervals(dataset.views[0].values[rows], y[rows], seed, n_train=2 * len(rows) // 3)
    yield "a real measurement", metrics


def main():
    warnings.simplefilter("ignore")
    tasks = {"planted": [measure_independent_samples, measure_repeated_samples], "real": [measure_real_expression]}
    n_seeds = int(sys.argv[2]) if len(sys.argv) > 2 else 8
    rows = []
    for seed in range(n_seeds):
        for measure_scenarios in tasks[sys.argv[1]]:
            rows += [{"scenario": name} | metrics for name, metrics in measure_scenarios(seed)]
    scenarios = pd.DataFrame(rows).groupby("scenario", sort=False)
    print(scenarios.agg({"coverage": ["mean", "min", "max"], "width": "mean"}).round(3).to_string())


if __name__ == "__main__":
    main()

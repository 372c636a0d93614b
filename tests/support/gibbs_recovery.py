"""Measurements of how well the Gibbs samplers recover simulated factors, shared by tests and benchmarks."""

import time
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import multivariate_normal
from sklearn.decomposition import FactorAnalysis

from hostfactor import FactorModel
from hostfactor._data.dataset import Dataset, join_views
from hostfactor._data.view import View
from hostfactor._settings import Settings
from hostfactor._simulation import (
    TWO_VIEW_PATTERN,
    TWO_VIEW_WIDTHS,
    FactorData,
    compute_recovery,
    make_factor_data,
    make_multiview_data,
)
from hostfactor.pipeline import fit_model, predict_samples

DISTORTIONS = {"skewed": lambda X: np.exp(1.5 * X), "thresholded": lambda X: 1.0 * (X > 1)}


class IBPDesign(NamedTuple):
    """The dimensions of a simulated data set for the IBP prior."""

    n_samples: int
    n_genes: int
    n_factors: int
    density: float
    noise_sd: float
    n_noise_genes: int = 0  # in addition to `n_genes`
    loads_every_gene: bool = False  # whether each of the `n_genes` has at least one loading
    has_tree: bool = False  # whether the scores' correlation follows a balanced tree over eight factors


IBP_DESIGNS = {
    "a": IBPDesign(n_samples=25, n_genes=226, n_factors=7, density=0.15, noise_sd=0.5, loads_every_gene=True),
    "b": IBPDesign(
        n_samples=100, n_genes=50, n_factors=8, density=0.2, noise_sd=0.5, n_noise_genes=50, loads_every_gene=True
    ),
    "c": IBPDesign(n_samples=280, n_genes=5000, n_factors=20, density=0.05, noise_sd=1.0),
    "d": IBPDesign(n_samples=200, n_genes=400, n_factors=8, density=0.1, noise_sd=1.0, has_tree=True),
}
SIBLING_CORRELATION = 0.8
TRUE_CLADES = {frozenset(range(start, start + size)) for size in (2, 4) for start in range(0, 8, size)}


def compute_coverage(truth, lower, upper):
    return float(np.mean((lower <= truth) & (truth <= upper)))


def correlate_rows(first, second):
    """Compute the correlation of each row of `first` with each row of `second`."""
    return np.corrcoef(first, second)[: len(first), len(first) :]


def measure_factor_coverage(model, truth, n_train):
    """Measure the coverage of the non-zero loadings, and of new samples' scores relative to the training mean."""
    correlation = correlate_rows(truth.loadings, model.components_)
    true_factors, fitted_factors = linear_sum_assignment(-np.abs(correlation))
    signs = np.sign(correlation[true_factors, fitted_factors])

    loadings = truth.loadings[true_factors] * signs[:, None]
    lower_loadings, upper_loadings = model.components_interval_[:, fitted_factors][:, loadings != 0]
    scores = (truth.scores[n_train:] - truth.scores[:n_train].mean(axis=0))[:, true_factors] * signs
    score_bounds = model.score_intervals(truth.X[n_train:]).to_numpy()
    lower_scores = score_bounds[:, ::2][:, fitted_factors]
    upper_scores = score_bounds[:, 1::2][:, fitted_factors]
    return {
        "loadings": compute_coverage(loadings[loadings != 0], lower_loadings, upper_loadings),
        "scores": compute_coverage(scores, lower_scores, upper_scores),
        "support F1": compute_recovery(truth.loadings, model.components_, model.support_).support_f1,
    }


def time_gibbs_fit(dataset, **options):
    """Fit by Gibbs sampling on one core, and return the model and the metrics of the run."""
    start_time = time.process_time()
    model = fit_model(dataset, Settings(**{"inference": "gibbs", "n_jobs": 1} | options), measure_replicability=False)
    return model, {
        "seconds": time.process_time() - start_time,
        "draws": model.traces.n_draws,
        "R-hat": model.traces.r_hat[model.traces.must_converge].max(),
    }


def measure_view_recovery(
    seed,
    *,
    n_samples=200,
    widths=TWO_VIEW_WIDTHS,
    densities=(0.05, 0.25),
    absent_view=1,
    pattern=TWO_VIEW_PATTERN,
    **options,
):
    """Fit two views, of which a third of the samples lack one. Scores are evaluated on the other samples."""
    pattern = np.array(pattern, bool)
    X, true_scores, true_loadings = make_multiview_data(n_samples, widths, pattern, densities=densities, seed=seed)
    n_incomplete = n_samples // 3
    view_values = np.hsplit(X, widths[:1])
    view_values[absent_view][:n_incomplete] = np.nan
    views = join_views([View(view_values[0].copy(), name="large"), View(view_values[1].copy(), name="small")])
    model, run_metrics = time_gibbs_fit(Dataset(views), **options)

    scores = predict_samples(model, views, check_shift=False).result.scores
    correlation = np.abs(correlate_rows(true_scores[n_incomplete:].T, scores[n_incomplete:].T))
    true_factors, fitted_factors = linear_sum_assignment(-correlation)
    view_loadings = np.hsplit(model.factors.loadings[fitted_factors], widths[:1])
    fitted_pattern = np.column_stack([loadings.any(axis=1) for loadings in view_loadings])
    return run_metrics | {
        "factors": model.n_factors,
        "with their true views": np.all(fitted_pattern == pattern[true_factors], axis=1).sum(),
        "least correlation": correlation[true_factors, fitted_factors].min(),
        "support F1": compute_recovery(true_loadings, model.factors.loadings, model.factors.support).support_f1,
    }


def measure_rank_recovery(seed, *, n_samples=200, n_genes=500, n_factors=5, distortions=tuple(DISTORTIONS), **options):
    """Compare the Gaussian and the rank likelihood on monotone distortions of normal data."""
    X, _, true_loadings = make_factor_data(n_samples, n_genes, n_factors, density=0.08, size=(0.6, 1.2), seed=seed)
    metrics = {}
    for name in distortions:
        for likelihood in ("gaussian", "rank"):
            dataset = Dataset([View(DISTORTIONS[name](X))])
            model, run_metrics = time_gibbs_fit(dataset, likelihood=likelihood, scale="log", **options)
            loadings = model.views[0].expand_to_input_features(model.factors.loadings)
            support = model.views[0].expand_to_input_features(model.factors.support)
            metrics[f"{name}, {likelihood}: F1"] = compute_recovery(true_loadings, loadings, support).support_f1
        metrics |= {f"{name}, rank: {key}": value for key, value in run_metrics.items()}
    return metrics


def make_ibp_data(design_name, seed, n_test_samples=0):
    """Simulate one of the `IBP_DESIGNS`, with `n_test_samples` additional samples."""
    design = IBP_DESIGNS[design_name]
    rng = np.random.default_rng(seed)
    support = rng.random((design.n_factors, design.n_genes)) < design.density
    if design.loads_every_gene:
        unassigned_genes = np.flatnonzero(~support.any(axis=0))
        support[rng.integers(design.n_factors, size=len(unassigned_genes)), unassigned_genes] = True
    loadings = support * rng.uniform(0.5, 1.5, support.shape) * rng.choice([-1, 1], support.shape)
    loadings = np.pad(loadings, [(0, 0), (0, design.n_noise_genes)])
    scores = rng.standard_normal((design.n_samples + n_test_samples, design.n_factors))
    if design.has_tree:
        # The highest bit in which two indices differ gives the height at which their factors merge.
        correlation_by_xor = np.array([1, 0.7, 0.4, 0.4, 0.1, 0.1, 0.1, 0.1])
        scores = scores @ np.linalg.cholesky(correlation_by_xor[np.arange(8) ^ np.arange(8)[:, None]]).T
    X = scores @ loadings + design.noise_sd * rng.standard_normal((len(scores), loadings.shape[1]))
    return FactorData(X, scores, loadings)


def match_clades(model, true_loadings):
    """Return the model's clades, except the root, as sets of true factors. An unmatched factor becomes −1."""
    fitted_factors, true_factors = linear_sum_assignment(-np.abs(correlate_rows(model.components_, true_loadings)))
    true_index = dict(zip(fitted_factors, true_factors, strict=True))
    clades = model.model_.ibp.tree.list_clades()[:-1]
    return {frozenset(true_index.get(factor, -1) for factor in clade.factors) for clade in clades}


def measure_ibp_recovery(design_name, seed, **settings):
    """Measure the recovery of the factors, the selected genes and, if the design has a tree, its clades."""
    truth = make_ibp_data(design_name, seed)
    has_tree = IBP_DESIGNS[design_name].has_tree
    start_time = time.process_time()
    model = FactorModel(prior="ibp", tree=has_tree, scale="log", n_jobs=1, **settings).fit(truth.X)
    recovery = compute_recovery(truth.loadings, model.components_, model.support_)
    is_noise = ~truth.loadings.any(axis=0)
    metrics = {
        "seconds": time.process_time() - start_time,
        "factors": recovery.n_factors,
        "F1": recovery.support_f1,
        "signal selected": np.mean(model.gene_selection_[~is_noise] > 0.5),
    }
    if is_noise.any():
        metrics["noise rejected"] = np.mean(model.gene_selection_[is_noise] < 0.5)
    if has_tree:
        clades = match_clades(model, truth.loadings)
        metrics["true clades"] = len(clades & TRUE_CLADES)
        metrics["false clades"] = len(clades - TRUE_CLADES)
    metrics["R-hat"] = model.diagnostics_["r_hat"]["log likelihood"]
    return metrics


def make_family_data(seed, n_samples):
    """Simulate three families of three factors, within which the scores correlate by SIBLING_CORRELATION.

    Returns X, the loadings and the correlation matrix of the scores.
    """
    rng = np.random.default_rng(seed)
    is_same_family = np.kron(np.eye(3), np.ones((3, 3))) > 0
    correlation = np.where(np.eye(9), 1, SIBLING_CORRELATION * is_same_family)
    loadings = (rng.random((9, 400)) < 0.1) * rng.uniform(0.5, 1.5, (9, 400)) * rng.choice([-1, 1], (9, 400))
    X = rng.normal(rng.multivariate_normal(np.zeros(9), correlation, n_samples) @ loadings, 0.6)
    return X, loadings, correlation


def measure_family_recovery(seed, **settings):
    """Fit 40 samples of `make_family_data`, and evaluate the model on 500 more."""
    n_train = 40
    X, loadings, correlation = make_family_data(seed, n_train + 500)
    model = FactorModel(**{"prior": "ibp", "scale": "log", "n_jobs": 1} | settings).fit(X[:n_train])

    similarity = correlate_rows(loadings, model.components_)
    true_factors, fitted_factors = linear_sum_assignment(-np.abs(similarity))
    signs = np.sign(similarity[true_factors, fitted_factors])
    estimate = model.factor_correlation_[np.ix_(fitted_factors, fitted_factors)] * np.outer(signs, signs)
    is_sibling = (correlation == SIBLING_CORRELATION)[np.ix_(true_factors, true_factors)]
    noise_variance = model.model_.gene_sds**2 / model.model_.factors.precision
    covariance = model.components_.T @ model.factor_correlation_ @ model.components_ + np.diag(noise_variance)
    distribution = multivariate_normal(X[:n_train].mean(axis=0), covariance)
    return {
        "factors": model.n_factors_,
        "sibling error": np.abs(estimate[is_sibling] - SIBLING_CORRELATION).mean(),
        "held-out log likelihood": distribution.logpdf(X[n_train:]).mean(),
    }


def measure_imputation_errors(seed, **settings):
    """Predict half of the genes of 500 new samples of design "a" from the other half.

    Returns the mean squared errors of the IBP model and of factor analysis with the true number of factors.
    """
    design = IBP_DESIGNS["a"]
    train, test = np.split(make_ibp_data("a", seed, 500).X, [design.n_samples])
    is_hidden = np.arange(train.shape[1]) % 2 == 1

    model = FactorModel(prior="ibp", scale="log", n_jobs=1, **settings).fit(train)
    prediction = train.mean(axis=0) + model.transform(np.where(is_hidden, np.nan, test)) @ model.components_

    baseline = FactorAnalysis(design.n_factors, random_state=0).fit(train)
    covariance = baseline.get_covariance()[~is_hidden]
    coefficients = np.linalg.solve(covariance[:, ~is_hidden], covariance)
    baseline_prediction = baseline.mean_ + (test - baseline.mean_)[:, ~is_hidden] @ coefficients
    return np.mean((prediction - test)[:, is_hidden] ** 2), np.mean((baseline_prediction - test)[:, is_hidden] ** 2)

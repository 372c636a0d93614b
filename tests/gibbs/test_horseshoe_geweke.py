"""The horseshoe sampler preserves the joint distribution, and the test detects a fault in any of its steps."""

import numpy as np
import pytest
from scipy.integrate import trapezoid

from hostfactor._data.operator_chunks import DenseChunk
from hostfactor._inference.gibbs import (
    conditionals,
    gene_effects,
    outcome_sampler,
    parameter_expansion,
    rank_likelihood,
)
from hostfactor._inference.gibbs.conditionals import NoisePosterior
from hostfactor._inference.gibbs.horseshoe_sampler import HorseshoeSampler
from hostfactor._inference.gibbs.outcome_sampler import ObservationUnits, OutcomeSampler
from hostfactor._inference.gibbs.rank_likelihood import RankView
from hostfactor._likelihoods import (
    GaussianLikelihood,
    GaussianMessage,
    HingeLikelihood,
    LogisticLikelihood,
    ProbitLikelihood,
)
from hostfactor._priors import mgp_draws, tpbn_draws
from hostfactor._priors.loading_draws import BULK_SD
from tests.support.geweke import MAX_Z_SCORE, draw_coefficients, get_max_z_score, inject_fault
from tests.support.geweke_horseshoe import CASES
from tests.support.geweke_model import PARTIAL_PRESENCE, POLYGENIC_DIRECTIONS

N_CHAINS = 120
# The quick cases cover each step of these sweeps.
SLOW_CASES = {
    "gaussian, subject effects",
    "no outcome",
    "probit, subject labels",
    "two outcomes, other shapes",
    "absent rank view",
}


def compute_max_drift(name, n_chains=N_CHAINS, stops_early=False):
    case = CASES[name]
    n_steps = 3 if case.step is None else 4
    return get_max_z_score(case.compute_drift(n_chains, n_steps, stops_early))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_CASES else name for name in CASES]
)
def test_joint_distribution_is_preserved(name):
    assert compute_max_drift(name) < MAX_Z_SCORE


def double_message(original, *arguments):
    message = original(*arguments)
    return GaussianMessage(2 * message.kappa, 2 * message.omega)


def increment_noise_shape(original, noise, *rest):
    return original(noise._replace(shape=noise.shape + 1), *rest)


def ignore_scale_prior(original, loadings, bulk, scale, local_precision, bulk_precision, scale_precision, *rest):
    return original(loadings, bulk, scale, local_precision, bulk_precision, np.zeros_like(scale_precision), *rest)


def ignore_process_in_bulk(original, loadings, bulk, scale, local_precision, bulk_precision, *rest):
    return original(loadings, bulk, scale, local_precision, np.zeros_like(bulk_precision), *rest)


def narrow_slab(original, *arguments):
    *leading_arguments, slab_precision, regressions, normals, overrelaxation, rng = arguments
    return original(*leading_arguments, 20 * slab_precision, regressions, normals, overrelaxation, rng)


def omit_sample_count_from_penalty(original, sampler, state):
    return state.score_precision + len(state.scores) * (original(sampler, state) - state.score_precision)


def ignore_concentration(original, process, squared_scales, concentration, *rest):
    return original(process, squared_scales, 1.0, *rest)


def swap_regardless_of_scales(original, order, tau, squared_scales, rng):
    return original(order, tau, np.zeros_like(squared_scales), rng)


def count_tied_variables(original, sampler, state):
    terms = original(sampler, state)
    return terms._replace(n_variables=terms.n_variables + 2)


def split_without_noise(original, network_loadings, loadings, bulk_variance, network_variance, normals):
    return original(network_loadings, loadings, bulk_variance, network_variance, np.zeros_like(normals))


def ignore_loading_prior(original, loadings, loading_precision, *rest):
    return original(loadings, np.zeros_like(loading_precision), *rest)


def bias_jacobian(original, quadratic_form, divided_squares, jacobian_powers, *rest):
    return original(quadratic_form, divided_squares, jacobian_powers + 2, *rest)


def double_scores(original, state, rng):
    state.scores *= 2
    original(state, rng)
    state.scores /= 2


def bias_importance_weights(original, values, genes, log_importance_weights, *rest):
    return original(values, genes, log_importance_weights + 1.5, *rest)


def omit_subject_variance(original, design, subjects, subject_variance, root_omega):
    return original(design, subjects, 0.0, root_omega)


def omit_polygenic_design(original, design, *rest):
    return original(design[: -len(POLYGENIC_DIRECTIONS)], *rest)


def skip_polygenic_rescaling(original, sampler, task, *rest):
    coefficients = task.polygenic_coefficients.copy()
    eta = original(sampler, task, *rest)
    task.polygenic_coefficients = coefficients
    return eta


def accept_too_often(original, log_ratio, rng):
    return log_ratio > -5


def broadcast_without_dividing(original, units, values):
    return units.broadcast_to_samples(values)


def impute_without_noise(original, chunk, scores, loadings, *rest):
    return chunk.fill_missing(scores, loadings)


def count_absent_samples(original, noise, *rest):
    n_absent = np.repeat(np.sum(~PARTIAL_PRESENCE, axis=0), 2)
    return original(noise._replace(shape=noise.shape + n_absent / 2), *rest)


def use_gram_of_all_samples(original, state, data, *rest):
    view_regressions, square_sums = original(state, data, *rest)
    weighted_scores = state.scores * data.root_weights
    gram = (weighted_scores.T @ weighted_scores).astype(np.float32)
    return [regressions._replace(gram=gram) for regressions in view_regressions], square_sums


def treat_absent_views_as_zeros(original, presence):
    return original(np.ones_like(presence))


def widen_narrow_bulk(original, state, data, narrow_bulk_variance, rng):
    return original(state, data, np.full_like(narrow_bulk_variance, BULK_SD**2), rng)


def omit_loadings_from_jacobian(original, *arguments):
    *leading_arguments, _n_factors, loading_squares, rng = arguments
    return original(*leading_arguments, 0, loading_squares, rng)


def skip_loading_scaling(original, *arguments):
    return np.ones_like(original(*arguments))


def ignore_sample_weights(original, latent, multipliers, fitted, offset, order, root_weights, *rest):
    return original(latent, multipliers, fitted, offset, order, np.ones_like(root_weights), *rest)


def use_normal_scores_as_latent(original, rank_view, latent, *rest):
    return original(rank_view, rank_view.initialize_state(), *rest)


def make_fault_case(name, owner, function_name, fault, n_chains=N_CHAINS):
    marks = [pytest.mark.slow] if n_chains > 500 else []
    case_id = f"{name}-{owner.__name__.rpartition('.')[2]}-{fault.__name__}"
    return pytest.param(name, owner, function_name, fault, n_chains, marks=marks, id=case_id)


@pytest.mark.parametrize(
    ("name", "owner", "function_name", "fault", "n_chains"),
    [
        make_fault_case("fixed shrinkage", LogisticLikelihood, "sample_message", double_message),
        make_fault_case("score step", ProbitLikelihood, "sample_message", double_message, 600),
        make_fault_case("score step", GaussianLikelihood, "sample_message", double_message, 600),
        make_fault_case("gene step", NoisePosterior, "draw_precision", increment_noise_shape),
        make_fault_case("gene step", tpbn_draws, "draw_loadings", ignore_scale_prior, 200),
        make_fault_case("gene step", conditionals, "_split_loadings", split_without_noise, 200),
        make_fault_case("gene step", DenseChunk, "sample_missing", impute_without_noise, 200),
        make_fault_case("rotation step", parameter_expansion, "_transform_pairs", ignore_loading_prior),
        make_fault_case("scale step", parameter_expansion, "_draw_multipliers", bias_jacobian),
        make_fault_case("correlation step", conditionals, "draw_score_precision", double_scores),
        make_fault_case("outcome step", gene_effects, "draw_direct_genes", bias_importance_weights),
        make_fault_case("outcome step", outcome_sampler, "MarginalCovariance", omit_subject_variance, 250),
        make_fault_case("polygenic outcome step", outcome_sampler, "MarginalCovariance", omit_polygenic_design),
        make_fault_case(
            "polygenic effect scale step", OutcomeSampler, "rescale_effects", skip_polygenic_rescaling, 1200
        ),
        make_fault_case("effect scale step", outcome_sampler, "draw_acceptance", accept_too_often),
        make_fault_case("score step", ObservationUnits, "divide_among_samples", broadcast_without_dividing, 1000),
        make_fault_case("gene step with views", NoisePosterior, "draw_precision", count_absent_samples),
        make_fault_case("gene step with views", conditionals, "augment_data", use_gram_of_all_samples),
        make_fault_case("score step with views", conditionals, "group_rows_by_pattern", treat_absent_views_as_zeros),
        make_fault_case("gene step with views", conditionals, "augment_data", widen_narrow_bulk),
        make_fault_case("process step", mgp_draws, "swap_neighbors", swap_regardless_of_scales, 600),
        make_fault_case("process step at full rank", mgp_draws, "draw_gamma_process", ignore_concentration, 300),
        make_fault_case("gene step at full rank", tpbn_draws, "draw_loadings", ignore_process_in_bulk, 300),
        make_fault_case("gene step at full rank", tpbn_draws, "draw_loadings", narrow_slab),
        make_fault_case(
            "score step at full rank", HorseshoeSampler, "compute_score_precision", omit_sample_count_from_penalty, 300
        ),
        make_fault_case(
            "scale step at full rank", HorseshoeSampler, "compute_scaled_prior_terms", count_tied_variables, 300
        ),
        make_fault_case("latent step", rank_likelihood, "draw_latent_values", omit_loadings_from_jacobian),
        make_fault_case("latent step", rank_likelihood, "draw_latent_values", skip_loading_scaling),
        make_fault_case("latent step", rank_likelihood, "draw_latent_values", ignore_sample_weights),
        make_fault_case("ranks", RankView, "compute_cross_products", use_normal_scores_as_latent),
    ],
)
def test_injected_fault_is_detected(name, owner, function_name, fault, n_chains, monkeypatch):
    inject_fault(monkeypatch, owner, function_name, fault)
    assert compute_max_drift(name, n_chains, stops_early=True) > MAX_Z_SCORE


def compute_hinge_error():
    """Compare one weight's sampled mean and standard deviation with quadrature, in posterior standard deviations.

    A pseudo-likelihood cannot generate data, so Geweke's test does not apply.
    """
    x = np.array([-1.5, -0.4, 0.3, 0.6, 1.2])
    y = np.array([0.0, 1, 0, 1, 1])
    grid = np.linspace(-8, 8, 4001)
    density = np.exp(-2 * np.maximum(1 - np.outer(grid, (2 * y - 1) * x), 0).sum(axis=1) - grid**2 / 2)
    density /= trapezoid(density, grid)
    mean = trapezoid(grid * density, grid)
    sd = np.sqrt(trapezoid((grid - mean) ** 2 * density, grid))

    rng = np.random.default_rng(0)
    likelihood = HingeLikelihood()
    draws = [np.zeros(1)]
    for _ in range(6000):
        message = likelihood.sample_message(y, x * draws[-1], rng)
        draws.append(draw_coefficients(x[:, None], message, np.ones(1), rng))
    return max(abs(np.mean(draws) - mean), abs(np.std(draws) - sd)) / sd


def test_hinge_likelihood_agrees_with_quadrature_unless_faulty(monkeypatch):
    assert compute_hinge_error() < 0.08
    inject_fault(monkeypatch, HingeLikelihood, "sample_message", double_message)
    assert compute_hinge_error() > 0.08

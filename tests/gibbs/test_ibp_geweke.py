"""The IBP sampler preserves the joint distribution, and the test detects a fault in any of its steps."""

import numpy as np
import pytest

from hostfactor._inference.gibbs import birth_death, ibp_sampler, parameter_expansion
from hostfactor._inference.gibbs.birth_death import FactorJump
from hostfactor._inference.gibbs.score_proposals import ScoreDistribution
from hostfactor._priors import coalescent, ibp
from tests.support.geweke import MAX_Z_SCORE, get_max_z_score, inject_fault, negate_log_ratio
from tests.support.geweke_ibp import CASES
from tests.support.geweke_model import N_GENES

# The quick cases cover each step of these.
SLOW_CASES = {"sticks", "latent step", "rank view", "direct genes, no selection", "outcomes, sampled a"}


def compute_max_drift(name, stops_early=False):
    return get_max_z_score(CASES[name].compute_drift(150, 4, stops_early))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_CASES else name for name in CASES]
)
def test_joint_distribution_is_preserved(name):
    assert compute_max_drift(name) < MAX_Z_SCORE


def favor_membership(original, shape, rng):
    return original(shape, rng) / 3


def favor_births(original, loadings, bulk, members, genes, slab_variance, bulk_inflation, parameters, *rest):
    parameters = parameters._replace(concentration=4 * parameters.concentration)
    return original(loadings, bulk, members, genes, slab_variance, bulk_inflation, parameters, *rest)


def ignore_score_correlation(original, loadings, precision, weights, weight_precision, gram, score_precision, *rest):
    return original(loadings, precision, weights, weight_precision, gram, np.eye(len(gram)), *rest)


def triple_network_count(original, n_networks, *rest):
    return original(3 * n_networks, *rest)


def bias_jacobian(original, quadratic_form, divided_squares, jacobian_powers, *rest):
    return original(quadratic_form, divided_squares, jacobian_powers + 2, *rest)


def double_sample_count(original, leaves, gaps, decay, signs, gram_root, n_samples, *rest):
    return original(leaves, gaps, decay, signs, gram_root, 2 * n_samples, *rest)


def omit_arrangements(original, sampler, state, factor):
    return original(sampler, state, factor) + len(state.view_states) * np.log(len(state.members))


def ignore_tree(original, scores, covariance, factor):
    return original(scores, np.eye(len(covariance)), factor)


def double_result(original, *arguments):
    return 2 * original(*arguments)


def bias_loading_ratio(original, *arguments):
    log_ratio, rate_change = original(*arguments)
    return log_ratio + 2, rate_change


def count_genes_of_all_views(original, a, n_selected, n_genes, *rest):
    return original(a, n_selected, N_GENES, *rest)


def ignore_tempering(original, hyperprior, n_observed):
    return np.zeros_like(n_observed)


@pytest.mark.parametrize(
    ("name", "owner", "function_name", "fault"),
    [
        ("collapsed", ibp, "draw_concentration", triple_network_count),
        ("sticks step", ibp_sampler, "draw_uniform_odds", favor_membership),
        ("collapsed step", ibp_sampler, "draw_uniform_odds", favor_membership),
        ("sticks step", ibp, "draw_loadings", favor_births),
        ("collapsed step", ibp, "draw_loadings", favor_births),
        ("scale step", parameter_expansion, "_draw_multipliers", bias_jacobian),
        ("rotation step", parameter_expansion, "_transform_pairs", ignore_score_correlation),
        ("tree step", coalescent, "_run_metropolis", double_sample_count),
        ("birth step with absent views", ibp_sampler.IBPSampler, "compute_insertion_log_ratio", omit_arrangements),
        ("birth step with a tree", ibp_sampler, "build_normal_predictive", ignore_tree),
        ("birth step with a tree", birth_death, "compute_bulk_log_prior", negate_log_ratio),
        ("birth step with outcomes", FactorJump, "evaluate_weights", negate_log_ratio),
        ("birth step with an absent rank view", ScoreDistribution, "draw_scores", double_result),
        ("birth step with a tree", FactorJump, "evaluate_loadings", bias_loading_ratio),
        ("tempered", ibp.IBPHyperprior, "compute_tempering_exponent", ignore_tempering),
        ("absent views", ibp, "draw_selection_prior", count_genes_of_all_views),
    ],
)
def test_injected_fault_is_detected(name, owner, function_name, fault, monkeypatch):
    inject_fault(monkeypatch, owner, function_name, fault)
    assert compute_max_drift(name, stops_early=True) > MAX_Z_SCORE

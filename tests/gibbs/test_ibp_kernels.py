"""The IBP's kernels, against plain reference implementations."""

import numpy as np
import pytest
from scipy.stats import norm

from hostfactor._priors import ibp, loading_draws

PARAMETERS = ibp.IBPParameters(concentration=1.5, beta=2.0, selection_rate=0.6)


def test_membership_thresholds_are_logistic_variates_minus_log_bayes_factors():
    rng = np.random.default_rng(0)
    error_variance, gene_bulk, uniform_odds = rng.gamma(3, 0.3, (3, 50)).astype(np.float32)
    estimate, thresholds = rng.normal(0, 3, (2, 50)).astype(np.float32)
    row = loading_draws.allocate_workspace(50)._replace(estimate=estimate, error_variance=error_variance)
    ibp._set_thresholds(thresholds, row, 0.2, gene_bulk, 1.5, 10.0, uniform_odds)

    null_log_density = norm.logpdf(estimate, 0, np.sqrt(error_variance + 0.2 * gene_bulk))
    member_log_density = norm.logpdf(estimate, 0, np.sqrt(error_variance + 2.2 * gene_bulk + 1.5))
    np.testing.assert_allclose(thresholds, np.log(uniform_odds) + null_log_density - member_log_density, atol=1e-4)


@pytest.mark.parametrize("n_members", [0, 1, 20])
def test_collapsed_update_matches_the_sequential_conditionals(n_members):
    genes = np.arange(0, 200, 2)
    thresholds = np.random.default_rng(0).logistic(size=200).astype(np.float32)
    birth_log_odds = -2.0
    members = np.isin(np.arange(200), genes[:n_members])
    expected = members.copy()
    for p in genes:
        n_others = np.delete(expected, p).sum()
        log_odds = np.log(n_others / (PARAMETERS.beta + len(genes) - 1 - n_others)) if n_others else birth_log_odds
        expected[p] = log_odds > thresholds[p]

    size = ibp.draw_members_collapsed(members, n_members, genes, thresholds, birth_log_odds, PARAMETERS.beta)
    assert size == expected.sum() > 0
    np.testing.assert_array_equal(members, expected)


def test_gene_selection_matches_the_sequential_conditionals():
    sizes = np.array([3, 5, 0, 1])
    unassigned_genes = np.arange(6, 40)
    uniforms = np.random.default_rng(0).random(34)
    alpha, beta, rho = PARAMETERS
    expected = np.ones(40, bool)
    for p, uniform in zip(unassigned_genes, uniforms, strict=True):
        n_others = np.delete(expected, p).sum()
        no_network_probability = np.exp(-alpha * beta / (beta + n_others)) * np.prod(1 - sizes / (beta + n_others))
        expected[p] = uniform < rho * no_network_probability / (rho * no_network_probability + 1 - rho)

    is_selected = np.ones(40, bool)
    ibp.draw_gene_selection(is_selected, unassigned_genes, sizes, PARAMETERS, uniforms)
    np.testing.assert_array_equal(is_selected, expected)

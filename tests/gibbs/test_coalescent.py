"""The coalescent tree's densities and edits, and the consensus of its draws."""

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from hostfactor._model.fitted_model import FactorTree
from hostfactor._priors.coalescent import MAX_CORRELATION, CoalescentTree, build_consensus_tree, compute_log_densities
from tests.support.geweke_ibp import draw_coalescent


def make_tree(leaves, distances):
    """Make a tree from 1 − the correlation at each gap."""
    return CoalescentTree(np.array(leaves), -np.log((1 - np.array(distances)) / MAX_CORRELATION), 1.0)


def test_log_densities_match_the_dense_formulas():
    rng = np.random.default_rng(0)
    tree, covariance = draw_coalescent(9, 1.3, rng)
    scores = rng.standard_normal((5, 9))
    signs = rng.choice([-1.0, 1.0], 9)
    log_likelihood, log_prior = compute_log_densities(tree.leaves, tree.gaps, tree.decay, signs, scores.T.copy(), 5)

    np.testing.assert_allclose(tree.compute_correlation(), covariance)
    expected = multivariate_normal(cov=covariance).logpdf(scores * signs).sum() + scores.size * np.log(2 * np.pi) / 2
    assert log_likelihood == pytest.approx(expected)
    n_lineages = np.arange(9, 1, -1)
    waiting_times = np.diff(np.sort(tree.gaps), prepend=0)
    assert log_prior == pytest.approx(-waiting_times @ (n_lineages * (n_lineages - 1) / 2))


def test_adding_or_removing_a_leaf_preserves_the_other_correlations():
    rng = np.random.default_rng(0)
    tree, covariance = draw_coalescent(6, 1.0, rng)
    for factor in range(6):
        np.testing.assert_allclose(tree.add_leaf(rng).compute_correlation()[:6, :6], covariance)
        is_kept = np.arange(6) != factor
        np.testing.assert_allclose(tree.remove_leaf(factor).compute_correlation(), covariance[np.ix_(is_kept, is_kept)])


def test_padded_leaves_are_independent_of_all_others():
    tree, covariance = draw_coalescent(4, 1.0, np.random.default_rng(0))
    np.testing.assert_allclose(tree.pad_leaves(6).compute_correlation(), block_diag(covariance, 1, 1), atol=1e-12)


def test_consensus_keeps_only_majority_clades():
    """Factors 0 and 3 form a clade in three of four draws, and factors 1 and 2 in two. Factor 5 is not reported."""
    trees = [
        make_tree([0, 5, 3, 1, 2, 4], [0.1, 0.2, 0.8, 0.7, 0.9]),
        make_tree([3, 0, 4, 2, 1, 5], [0.2, 0.8, 0.9, 0.7, 0.95]),
        make_tree([1, 4, 5, 0, 3, 2], [0.7, 0.3, 0.9, 0.2, 0.8]),
        make_tree([5, 0, 1, 2, 3, 4], [0.4, 0.7, 0.9, 0.7, 0.8]),
    ]
    linkage, support = build_consensus_tree(trees, np.arange(5), np.ones(5, bool))
    assert hierarchy.is_valid_linkage(linkage)
    assert hierarchy.is_monotonic(linkage)
    np.testing.assert_array_equal(support, [0.75, np.nan, np.nan, 1])
    np.testing.assert_allclose(linkage[0], [0, 3, (3 * 0.2 + 0.9) / 4, 2])
    linkage[1:, 2] = 0.875
    newick = FactorTree(linkage, support).to_newick(list("abcde"))
    assert newick == "((a:0.375,d:0.375)0.75:0.5,b:0.875,c:0.875,e:0.875);"


def test_an_unstable_factor_splits_no_clade_and_joins_at_the_root():
    trees = [
        make_tree([0, 3, 1, 2], [0.2, 0.3, 0.9]),
        make_tree([0, 1, 3, 2], [0.3, 0.2, 0.9]),
        make_tree([0, 1, 2, 3], [0.3, 0.9, 0.2]),
    ]
    linkage, support = build_consensus_tree(trees, np.arange(4), np.arange(4) < 3)
    assert linkage[0, :2].tolist() == [0, 1]
    np.testing.assert_array_equal(support, [1, np.nan, 1])

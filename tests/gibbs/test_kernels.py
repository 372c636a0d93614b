"""Each optimized step of the sweep, against a plain reference implementation."""

import itertools

import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats

from hostfactor._inference.gibbs import conditionals, gene_effects, parameter_expansion
from hostfactor._inference.gibbs.chains import compute_convergence_statistics
from hostfactor._inference.gibbs.marginal_covariance import MarginalCovariance
from hostfactor._inference.gibbs.outcome_sampler import ObservationUnits
from hostfactor._priors import loading_draws, tpbn_draws, variates
from hostfactor._settings import Hyperparameters
from tests.support.geweke_horseshoe import CASES, HorseshoeModel
from tests.support.geweke_model import N_GENES, SAMPLE_WEIGHTS
from tests.support.likelihoods import LIKELIHOODS


def test_variates_equal_the_reference_transforms_of_the_same_bits():
    bits = default_rng(0).bit_generator.random_raw(50_000).view(np.int32)
    exponentials = -np.log(((bits & 0x7FFFFFFF) + 0.5) / 2**31)
    np.testing.assert_allclose(variates.draw_gammas(1, (100_000,), default_rng(0)), exponentials, rtol=1e-6, atol=1e-6)

    radius = np.sqrt(2 * exponentials[:50_000])
    angle = bits[50_000:] * np.pi / 2**31
    normals = variates.draw_normals((99_999,), default_rng(0))
    np.testing.assert_allclose(normals, np.append(radius * np.sin(angle), radius * np.cos(angle))[:-1], atol=1e-4)
    assert stats.kstest(normals, "norm").pvalue > 0.01


@pytest.mark.parametrize(("overrelaxation", "is_tied"), [(0.0, False), (0.85, False), (0.85, True)])
def test_loadings_bulks_and_scales_match_the_reference_update(overrelaxation, is_tied):
    """A tied scale σ equals √b here, and has a slab. Its prior is an added precision of √b."""
    slab_precision = 0.01 * is_tied
    added_precision = 500.0 * is_tied
    rng = default_rng(0)
    n_factors = loading_draws.ROWS_PER_BLOCK + 5
    n_genes = 301
    narrow_variance = 0.002
    scores = rng.standard_normal((40, n_factors))
    noise_variance, gene_bulk = rng.gamma(5, 0.2, (2, n_genes))
    scale = np.full(n_factors, 0.1)
    bulk = np.full(n_factors, 0.01)
    local_precision = rng.standard_cauchy((n_factors, n_genes)).astype(np.float32) ** 2 + 1e-3
    loadings = rng.normal(0, np.sqrt(0.01 * (gene_bulk + 1 / local_precision))).astype(np.float32)
    X = rng.normal(scores @ loadings, np.sqrt(noise_variance))
    normals = rng.standard_normal(loadings.shape, np.float32)
    expected_loadings = loadings.astype(float)
    expected_scale = scale.copy()
    expected_bulk = bulk.copy()

    regressions = loading_draws.GeneRegressions(
        cross_products=(scores.T @ X).astype(np.float32),
        gram=(scores.T @ scores).astype(np.float32),
        noise_variance=noise_variance.astype(np.float32),
        gene_bulk=gene_bulk.astype(np.float32),
        narrow_bulk_variance=narrow_variance,
    )
    tpbn_draws.draw_loadings(
        loadings,
        bulk,
        scale,
        local_precision,
        np.full(n_factors, added_precision),
        np.full(n_factors, 2.0),
        float(is_tied),
        slab_precision,
        regressions,
        normals,
        overrelaxation,
        default_rng(1),
    )

    def compute_prior_variance(k, b, sigma):
        return b * gene_bulk + (b if is_tied else sigma**2) / (local_precision[k] + slab_precision)

    def compute_log_density(k, b, sigma, estimate, error):
        """Compute the log density of asinh √(b / mean error) and log σ."""
        log_likelihood = stats.norm.logpdf(estimate, 0, np.sqrt(error + compute_prior_variance(k, b, sigma))).sum()
        components = stats.norm.pdf(np.sqrt(b), 0, [loading_draws.BULK_SD, narrow_variance**0.5])
        probabilities = [loading_draws.WIDE_BULK_PROBABILITY, 1 - loading_draws.WIDE_BULK_PROBABILITY]
        bulk_log_prior = np.log(components @ probabilities) - added_precision * b / 2
        return log_likelihood + np.log(sigma * np.sqrt(error.mean() + b)) - sigma**2 + bulk_log_prior

    reference_rng = default_rng(1)
    for k, square_sum in enumerate(np.sum(scores**2, axis=0)):
        estimate = scores[:, k] @ (X - scores @ expected_loadings) / square_sum + expected_loadings[k]
        error = noise_variance / square_sum
        b = expected_bulk[k]
        sigma = expected_scale[k]
        previous_variance = compute_prior_variance(k, b, sigma)

        information = n_genes ** (1 if reference_rng.random() < 0.75 else 0.5) + added_precision * error.mean()
        step = 1.7 * reference_rng.standard_normal() / np.sqrt(information)
        proposal = error.mean() * np.sinh(np.arcsinh(np.sqrt(b / error.mean())) + step) ** 2
        log_ratio = compute_log_density(k, proposal, sigma, estimate, error)
        log_ratio -= compute_log_density(k, b, sigma, estimate, error)
        if log_ratio > -reference_rng.standard_exponential():
            b = proposal

        if is_tied:
            sigma = np.sqrt(b)
        else:
            step = reference_rng.standard_normal() * (1.5 if reference_rng.random() < 0.75 else 6)
            proposal = sigma * np.exp(step / np.sqrt(4 + np.sum(local_precision[k] < 0.01)))
            log_ratio = compute_log_density(k, b, proposal, estimate, error)
            log_ratio -= compute_log_density(k, b, sigma, estimate, error)
            if log_ratio > -reference_rng.standard_exponential():
                sigma = proposal

        variances = np.array([previous_variance, compute_prior_variance(k, b, sigma)])
        previous_mean, mean = estimate * variances / (variances + error)
        previous_sd, sd = np.sqrt(variances * error / (variances + error))
        previous_z = (expected_loadings[k] - previous_mean) / previous_sd
        expected_loadings[k] = mean + sd * (np.sqrt(1 - overrelaxation**2) * normals[k] - overrelaxation * previous_z)
        expected_bulk[k] = b
        expected_scale[k] = sigma

    assert 0 < np.sum(~np.isclose(scale, 0.1)) < n_factors
    assert 0 < np.sum(bulk != 0.01) < n_factors
    np.testing.assert_allclose([scale, bulk], [expected_scale, expected_bulk], rtol=1e-4)
    np.testing.assert_allclose(loadings, expected_loadings, atol=1e-4)


def test_loading_split_matches_the_normal_conditional():
    bulk_variance, network_variance = default_rng(0).gamma(1, 1, (2, 3, 40)).astype(np.float32)
    loadings, normals, network_loadings = default_rng(1).normal(size=(3, 3, 40)).astype(np.float32)
    square_sums = conditionals._split_loadings(network_loadings, loadings, bulk_variance, network_variance, normals)

    variance = 1 / (1 / bulk_variance.astype(float) + 1 / network_variance.astype(float))
    expected = variance * loadings / bulk_variance + np.sqrt(variance) * normals
    np.testing.assert_allclose(network_loadings, expected, atol=1e-5)
    np.testing.assert_allclose(square_sums, np.sum((loadings - expected) ** 2 / bulk_variance, axis=0), rtol=1e-4)


def test_scale_multipliers_match_reference_metropolis_steps():
    rng = default_rng(0)
    root = rng.standard_normal((4, 6))
    quadratic_form = root @ root.T
    divided_squares = rng.gamma(3, size=4)
    powers = np.array([3.0, -2, 0, 5])
    steps = rng.normal(0, 0.4, (5, 4))
    log_uniforms = -rng.standard_exponential((5, 4))

    def compute_log_density(c):
        return powers @ np.log(c) - (c @ quadratic_form @ c + divided_squares @ c**-2) / 2

    expected = np.ones(4)
    for round_index, k in np.ndindex(steps.shape):
        proposal = expected.copy()
        proposal[k] *= np.exp(steps[round_index, k])
        if compute_log_density(proposal) - compute_log_density(expected) > log_uniforms[round_index, k]:
            expected = proposal
    multipliers = parameter_expansion._draw_multipliers(quadratic_form, divided_squares, powers, steps, log_uniforms)
    np.testing.assert_allclose(multipliers, expected)


def test_pair_transforms_match_reference_moves_on_the_full_prior():
    rng = default_rng(0)
    pairs = np.array([[0, 2], [3, 0], [1, 2]])
    bulk = np.array([1.0, 4, 2, 0.5])
    loadings = rng.normal(size=(4, 30)).astype(np.float32)
    loading_precision = rng.gamma(2, size=(4, 30)).astype(np.float32)
    weights = rng.normal(size=(4, 2))
    weight_precision = rng.gamma(2, size=(4, 2))
    scores = rng.normal(size=(9, 4))
    score_precision = np.linalg.inv(np.cov(rng.normal(size=(4, 12))))
    coefficients = np.hstack([loadings, weights])
    coefficient_precision = np.hstack([loading_precision, weight_precision])

    def apply_step(transform, pair, step):
        full_step = np.eye(4)
        full_step[np.ix_(pair, pair)] = step
        return full_step @ transform

    def compute_deviance(transform):
        new_scores = scores @ np.linalg.inv(transform)
        score_deviance = np.vdot(new_scores @ score_precision, new_scores)
        return np.sum(coefficient_precision * (transform @ coefficients) ** 2) + score_deviance

    expected = np.eye(4)
    reference_rng = default_rng(1)
    for pair in np.repeat(pairs, parameter_expansion.N_ROTATION_ROUNDS, axis=0):
        for direction in (np.eye(2, k=1), np.eye(2, k=-1)):
            deviances = [compute_deviance(apply_step(expected, pair, np.eye(2) + t * direction)) for t in (-1, 0, 1)]
            quadratic, linear, _ = np.polyfit([-1, 0, 1], deviances, 2)
            shear = reference_rng.standard_normal() / np.sqrt(quadratic) - linear / (2 * quadratic)
            expected = apply_step(expected, pair, np.eye(2) + shear * direction)
        angle = reference_rng.standard_normal() * 0.5 * 0.05 ** reference_rng.random()
        aspect_ratio = np.sqrt(bulk[pair[0]] / bulk[pair[1]])
        rotation = [[np.cos(angle), -aspect_ratio * np.sin(angle)], [np.sin(angle) / aspect_ratio, np.cos(angle)]]
        proposal = apply_step(expected, pair, rotation)
        if compute_deviance(proposal) - compute_deviance(expected) < 2 * reference_rng.standard_exponential():
            expected = proposal

    gram = scores.T @ scores
    inverse_transform = parameter_expansion._transform_pairs(
        loadings, loading_precision, weights, weight_precision, gram, score_precision, bulk, pairs, default_rng(1)
    )
    np.testing.assert_allclose(inverse_transform, np.linalg.inv(expected), atol=1e-4)
    np.testing.assert_allclose(np.hstack([loadings, weights]), expected @ coefficients, atol=1e-4)


@pytest.mark.parametrize("subject_variance", [0.0, 2.5])
def test_marginal_covariance_matches_the_dense_matrix(subject_variance):
    rng = default_rng(0)
    subjects = np.array([0, 0, 1, 2, 2, 2, 3, 3])
    design = rng.normal(size=(3, 8))
    vectors = rng.normal(size=(2, 8))
    root_omega = rng.gamma(2, size=8)
    root_omega[2] = 0
    eta_covariance = design.T @ design + subject_variance * (subjects == subjects[:, None])
    dense = np.eye(8) + np.outer(root_omega, root_omega) * eta_covariance

    covariance = MarginalCovariance(design, subjects, subject_variance, root_omega)
    whitened = covariance.whiten(vectors)
    np.testing.assert_allclose(whitened @ whitened.T, vectors @ np.linalg.solve(dense, vectors.T))
    np.testing.assert_allclose(covariance.solve(vectors[0]), np.linalg.solve(dense, vectors[0]))
    assert 2 * covariance.half_log_determinant == pytest.approx(np.linalg.slogdet(dense)[1])


def test_direct_gene_sets_are_visited_with_their_enumerated_probabilities():
    rng = default_rng(0)
    proposal_probabilities = np.array([0.7, 0.2, 0.1])
    values = rng.normal(size=(3, 6))
    y = values[2] + rng.normal(size=6)
    size_prior = np.cumprod([1, *(gene_effects.MODEL_SIZE_DECAY * np.arange(1, 4) / 3)]) / np.arange(1, 5)
    expected = np.zeros(8)
    for mask in itertools.product([False, True], repeat=3):
        genes = np.flatnonzero(mask)
        evidence = stats.multivariate_normal(cov=np.eye(6) + values[genes].T @ values[genes]).pdf(y)
        expected[np.sum(2**genes)] = size_prior[len(genes)] * evidence

    genes = np.zeros(0, np.intp)
    effects = np.zeros(0)
    visit_counts = np.zeros(8)
    for proposed_genes in rng.choice(3, (6000, 10), p=proposal_probabilities):
        n_active = len(genes)
        genes = np.append(genes, proposed_genes)
        effects = np.append(effects, np.zeros(len(proposed_genes)))
        log_weights = -np.log(3 * proposal_probabilities[genes])
        residual = y - effects @ values[genes]
        active = gene_effects.draw_direct_genes(
            values[genes], genes, log_weights, residual, effects, np.ones(len(genes)), n_active, rng
        )
        genes = genes[active]
        effects = effects[active]
        visit_counts[np.sum(2**genes)] += 1
    np.testing.assert_allclose(visit_counts / visit_counts.sum(), expected / expected.sum(), atol=0.03)


def test_labels_belong_to_subjects_only_if_constant_within_every_subject():
    groups = np.array([7, 3, 7, 3, 5])
    values = np.arange(5.0)
    constant = ObservationUnits(np.array([1, 0, 1, np.nan, 0]), groups)
    assert constant.y.tolist() == [0, 0, 1]
    assert constant.average_samples(values).tolist() == [1, 4, 1]
    assert constant.divide_among_samples(np.array([2.0, 4, 6])).tolist() == [3, 2, 3, 0, 4]

    varying = ObservationUnits(np.array([1, 0, 0, np.nan, 0]), groups)
    assert varying.subjects.tolist() == [0, 1, 2, 2]
    assert varying.average_samples(values).tolist() == [1, 4, 0, 2]


def test_local_precisions_match_the_reference_update():
    local_precision, coefficients = default_rng(0).gamma(1, 1, (2, 3, 50)).astype(np.float32)
    scale = np.array([0.1, 1, 3])
    reference_rng = default_rng(1)
    auxiliary = reference_rng.standard_gamma(3.5, coefficients.shape, np.float32) / (1 + local_precision)
    rate = auxiliary + (coefficients / scale[:, None]) ** 2 / 2
    expected = reference_rng.standard_gamma(2.5, coefficients.shape, np.float32) / rate

    hyperparameters = Hyperparameters(tpbn_a=1.5, tpbn_b=2)
    tpbn_draws.draw_local_precisions(local_precision, coefficients, scale, hyperparameters, default_rng(1))
    np.testing.assert_allclose(local_precision, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["no outcome", "absent rank view"])
def test_traced_log_likelihood_is_the_normal_density_of_the_weighted_genes(name):
    model = CASES[name].model
    state = model.draw_prior(default_rng(1))
    data = model.simulate(state, default_rng(0)).data
    factor_covariance = state.loadings.T @ np.linalg.solve(state.score_precision, state.loadings)
    latent_values = data.root_weights * model.collect_latent_values(state)
    values = np.where(model.is_ranked, latent_values, data.operator.take_columns(np.arange(N_GENES)))
    expected = 0
    for weight, row, is_present in zip(SAMPLE_WEIGHTS, values, model.is_present, strict=True):
        covariance = weight * factor_covariance + np.diag(1 / state.precision)
        expected += stats.multivariate_normal(cov=covariance[np.ix_(is_present, is_present)]).logpdf(row[is_present])

    statistics = conditionals.draw_scores(state, state.score_precision, data, [], 0.0, default_rng(0))
    assert statistics.log_likelihood == pytest.approx(expected, rel=1e-4)


def test_labels_do_not_affect_the_scores_unless_the_fit_is_joint():
    model = HorseshoeModel(["gaussian"], joint=False)

    def run_sweeps(label_shift):
        state = model.draw_prior(default_rng(0))
        data = model.simulate(state, default_rng(0)).data
        data.outcome_samplers[0].units.y += label_shift
        for _ in range(3):
            model.sampler.run_sweep(state, data, default_rng(1))
        return state

    original = run_sweeps(0)
    shifted = run_sweeps(50)
    np.testing.assert_array_equal(original.scores, shifted.scores)
    assert not np.allclose(original.tasks[0].intercepts, shifted.tasks[0].intercepts)


@pytest.mark.parametrize("name", ["logistic", "probit"])
def test_sampled_messages_are_accurate_far_in_the_tails(name):
    y = np.zeros(2000)
    eta = np.full(2000, 300.0)
    sampled = LIKELIHOODS[name].sample_message(y, eta, default_rng(0))
    expected = LIKELIHOODS[name].compute_message(y, eta, np.zeros(2000))
    np.testing.assert_allclose(np.mean(sampled, axis=1), np.mean(expected, axis=1), rtol=0.1)


def test_r_hat_detects_disagreement_between_chains_and_within_one():
    traces = default_rng(0).standard_normal((2, 400, 4))
    traces[1, :, 1] += 2
    traces[:, 200:, 2] += 2
    traces[:, :, 3] = 7
    r_hat, ess = compute_convergence_statistics(traces)
    assert r_hat[0] < 1.02
    assert r_hat[1] > 1.3
    assert ess[0] > 600 > ess[1]
    assert np.isnan(r_hat[3])
    assert compute_convergence_statistics(traces[:1]).r_hat[2] > 1.3

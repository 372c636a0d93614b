"""Each compiled kernel against its plain version, which runs on a device that has only the array API standard."""

import array_api_strict
import numpy as np
import pytest

from hostfactor._arrays import to_host
from hostfactor._inference.empirical_null import estimate_bulk_variance
from hostfactor._inference.observations import GaussianObservations
from hostfactor._inference.rotation import (
    RotationLoss,
    RotationProblem,
    fit_sparse_rotation,
    fit_varimax_rotation,
    select_influential_features,
)
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._settings import Settings

N_FACTORS = 6
N_FEATURES = 1300
ONE_VIEW = [slice(0, N_FEATURES)]
TWO_VIEWS = [slice(0, 1000), slice(1000, N_FEATURES)]


def to_fake_device(array):
    return array_api_strict.asarray(array, device=array_api_strict.Device("device1"), copy=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def loadings(rng):
    return (0.1 * rng.standard_t(3, (N_FACTORS, N_FEATURES))).astype(np.float32)


@pytest.mark.parametrize("views", [ONE_VIEW, TWO_VIEWS])
def test_tpbn_update_matches_its_plain_version(rng, loadings, views):
    scores = rng.normal(size=(100, N_FACTORS))
    gram = scores.T @ scores
    cross_products = (gram @ loadings).astype(np.float32)
    arguments = {
        "view_grams": np.array([gram] * len(views)),
        "precision": rng.uniform(0.5, 4, N_FEATURES),
        "log_scale": rng.uniform(-6, -1, (len(views), N_FACTORS)),
        "views": views,
    }
    prior = TPBNPrior(Settings())
    variance = np.zeros_like(loadings)
    device_mean = to_fake_device(loadings)
    device_variance = to_fake_device(variance)
    expected = prior.update_loadings(
        device_mean, device_variance, cross_products=to_fake_device(cross_products), **arguments
    )
    update = prior.update_loadings(loadings, variance, cross_products=cross_products, **arguments)
    np.testing.assert_allclose(loadings, to_host(device_mean), atol=1e-5)
    np.testing.assert_allclose(variance, to_host(device_variance), atol=1e-6)
    for name, values in update._asdict().items():
        np.testing.assert_allclose(values, getattr(expected, name), rtol=1e-3, atol=1e-2, err_msg=name)


def test_rotation_loss_matches_its_plain_version(rng, loadings):
    gram = np.eye(N_FACTORS)
    rotation = 10 * np.eye(N_FACTORS) + rng.normal(size=(N_FACTORS, N_FACTORS))
    loss = RotationLoss(RotationProblem.from_loadings(loadings, gram), rotation)
    expected = RotationLoss(RotationProblem.from_loadings(to_fake_device(loadings), gram), rotation)
    assert loss.value == pytest.approx(expected.value, abs=1e-4)
    np.testing.assert_allclose(loss.gradient, expected.gradient, atol=1e-4)
    np.testing.assert_allclose(loss.precondition(rotation, 0.1), expected.precondition(rotation, 0.1), atol=1e-2)


def test_rotations_run_on_a_device(rng, loadings):
    mixed = np.linalg.qr(rng.normal(size=(N_FACTORS, N_FACTORS)))[0].astype(np.float32) @ loadings
    device_mixed = to_fake_device(mixed)
    np.testing.assert_array_equal(
        to_host(select_influential_features(device_mixed)), select_influential_features(mixed)
    )
    np.testing.assert_allclose(fit_varimax_rotation(device_mixed), fit_varimax_rotation(mixed), atol=1e-3)
    arguments = (np.eye(N_FACTORS), rng.uniform(0.5, 2, N_FEATURES), 4, 5)
    rotation = fit_sparse_rotation(mixed, *arguments)
    np.testing.assert_allclose(fit_sparse_rotation(device_mixed, *arguments), rotation, atol=0.01 * rotation.max())


def test_bulk_variance_matches_its_plain_version(rng, loadings):
    error_variance = rng.uniform(0.002, 0.006, loadings.shape).astype(np.float32)
    error_variance[0] *= 100  # This factor has no bulk.
    sds = rng.uniform(0.5, 2, N_FEATURES)
    expected = estimate_bulk_variance(to_fake_device(loadings), to_fake_device(error_variance), sds)
    np.testing.assert_allclose(estimate_bulk_variance(loadings, error_variance, sds), to_host(expected), rtol=1e-3)


@pytest.mark.parametrize("max_precision", [4, 1e7])
def test_noise_absorption_matches_its_plain_version(rng, loadings, max_precision):
    observations = GaussianObservations(Settings())
    arguments = (rng.uniform(0.5, max_precision, N_FEATURES), np.array([100.0, 60.0]), TWO_VIEWS)
    expected = observations.compute_noise_absorption(to_fake_device(loadings), *arguments)
    np.testing.assert_allclose(observations.compute_noise_absorption(loadings, *arguments), expected, rtol=1e-4)

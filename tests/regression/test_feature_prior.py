"""The prior of the features' weights, from their variances and from an atlas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._inference.variational import fit_variational
from hostfactor._model.atlas import Atlas, NetworkLabel
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._regression.ensemble import fit_ensemble
from hostfactor._regression.feature_prior import MAX_SD_RATIO, RESIDUAL_EFFECT_FRACTION, FeaturePrior
from hostfactor._regression.problem import RegressionProblem
from hostfactor._settings import Settings


def make_atlas(loadings, kinds=None):
    kinds = kinds or ["process"] * len(loadings)
    labels = [NetworkLabel(str(index), kind=kind) for index, kind in enumerate(kinds)]
    return Atlas([str(index) for index in range(loadings.shape[1])], loadings.astype(np.float32), labels)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(n_networks=st.integers(1, 12), n_features=st.integers(1, 30), seed=st.integers(0, 100))
def test_effects_are_shrunk_toward_their_least_squares_fit_by_the_atlas(n_networks, n_features, seed):
    rng = np.random.default_rng(seed)
    atlas = make_atlas(rng.normal(size=(n_networks, n_features)))
    effects = rng.normal(size=(3, n_features))
    prior = FeaturePrior.from_features(rng.uniform(0.1, 9, n_features), [slice(n_features)], atlas)
    fitted = np.linalg.lstsq(atlas.loadings.T, effects.T)[0].T @ atlas.loadings
    expected = fitted + RESIDUAL_EFFECT_FRACTION * (effects - fitted)
    np.testing.assert_allclose(prior.shrink_effects(effects), expected, atol=5e-3)
    assert prior.variance.min() > 0
    assert prior.variance.sum() == pytest.approx(1)


def test_unit_of_one_feature_cannot_exclude_the_others():
    prior = FeaturePrior.from_features(np.array([1e-6, 1, 1, 2, 1e6]), [slice(5)], None)
    np.testing.assert_allclose(prior.variance / prior.variance[1], [MAX_SD_RATIO**-2, 1, 1, 4, MAX_SD_RATIO**2])


def test_atlas_leaves_other_views_and_technical_networks_out():
    loadings = np.array([[1, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0]])
    atlas = make_atlas(loadings, ["process", "technical"])
    prior = FeaturePrior.from_features(np.ones(6), [slice(4), slice(4, 6)], atlas)
    assert prior.variance[0] > prior.variance[2] == prior.variance[3]
    np.testing.assert_allclose(prior.variance[4:], 1 / 6, rtol=1e-6)
    np.testing.assert_allclose(prior.shrink_effects(np.ones(6)), [1, 1, 0.25, 0.25, 1, 1], rtol=1e-6)


def test_large_fold_changes_outweigh_small_ones_of_equal_significance():
    y = np.arange(60) % 2
    X = np.random.default_rng(0).normal(size=(60, 600))
    X[:, :40] += y[:, None]
    X[:, :20] *= 2
    X[:, 20:40] /= 2
    weights = FactorClassifier().fit(8 + X, y).signature()["weight"].to_numpy() * X.std(axis=0)
    assert weights[:20].mean() > 1.5 * weights[20:40].mean() > 0


def test_atlas_finds_a_response_that_is_too_weak_for_a_small_cohort():
    rng = np.random.default_rng(0)
    y = np.arange(1030) % 2
    loadings = np.zeros((4, 2000))
    loadings[:, :200] = np.kron(np.eye(4), np.full(50, 0.3))
    scores = rng.normal(size=(1030, 4))
    scores[:, 0] += 2 * y
    X = 8 + scores @ loadings + rng.normal(size=(1030, 2000))
    X[:, 200:] += rng.normal(size=(1030, 2)) @ rng.normal(scale=0.5, size=(2, 1800))
    outcome = MetadataColumn.from_values("y", y[:30].tolist())
    data = Preprocessor.fit_transform(Dataset([View(X[:30])], outcomes=[outcome]), Settings())
    problem = RegressionProblem.from_inference(fit_variational(data, Settings(), rng))

    def compute_auc(problem):
        (predictor,) = fit_ensemble(problem, np.random.default_rng(0))
        weights = problem.compute_total_weights(predictor)[0] / data.preprocessor.feature_sds
        return roc_auc_score(y[30:], X[30:] @ weights)

    assert compute_auc(replace(problem, atlas=make_atlas(loadings))) > compute_auc(problem) + 0.03

"""The prior of the polygenic effects and their contribution to a fit."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor import FactorClassifier
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import View
from hostfactor._inference import gibbs
from hostfactor._inference.gibbs import gene_effects
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._regression.screened_priors import compute_polygenic_variances
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data, make_factor_data_with_background

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def build_sampler(views, labels):
    settings = Settings(inference="gibbs", scale="log")
    dataset = Dataset(views, outcomes=[MetadataColumn.from_values("y", labels)])
    return gibbs.build_sampler(Preprocessor.fit_transform(dataset, settings), settings, compute_polygenic_variances)


def test_with_few_samples_the_basis_represents_the_full_prior():
    X = make_factor_data(20, 300, 2).X
    variances = np.linspace(0, 1 / 300, 300)
    basis = gene_effects.fit_polygenic_basis(DataOperator.from_dense(X), variances, 20)
    np.testing.assert_allclose(basis.projections.T @ basis.projections, X * variances @ X.T, atol=1e-4)
    assert np.sum(basis.directions**2) + basis.omitted_variance == pytest.approx(0.5, abs=1e-4)


def test_each_class_has_the_largest_prior_variances_in_its_own_markers():
    X = make_factor_data_with_background(90, 600, 3, background_sd=0.4).X
    classes = np.arange(90) % 3
    X[:, :15] += 3 * (classes[:, None] == np.arange(15) // 5)
    result = build_sampler([View(X)], np.array(["a", "b", "c"])[classes].tolist()).variational_result
    variances = compute_polygenic_variances(result)
    np.testing.assert_allclose(variances.sum(axis=1), 1, rtol=1e-5)
    assert (variances > 0).all()
    assert (variances.argmax(axis=1) // 5).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("background_sd", "expected"), [(0.0, False), (0.4, True)])
def test_polygenic_effects_are_modeled_only_at_full_rank(background_sd, expected):
    X = make_factor_data_with_background(120, 400, 3, background_sd=background_sd, size=(0.8, 1.2)).X
    (outcome_sampler,) = build_sampler([View(X)], ["a", "b"] * 60).data.outcome_samplers
    assert (outcome_sampler.polygenic_basis is not None) == expected


def test_a_view_of_finite_rank_gets_no_polygenic_effects():
    bulk = make_factor_data_with_background(120, 400, 3, background_sd=0.4, size=(0.8, 1.2)).X
    sparse = make_factor_data(120, 150, 2, seed=1).X
    setup = build_sampler([View(bulk, name="bulk"), View(sparse, name="sparse")], ["a", "b"] * 60)
    (outcome_sampler,) = setup.data.outcome_samplers
    has_effects = outcome_sampler.polygenic_basis.directions.any(axis=0)
    assert has_effects.tolist() == [True] * 400 + [False] * 150


def test_polygenic_effects_predict_a_class_that_shifts_dozens_of_genes_slightly(monkeypatch):
    X = make_factor_data_with_background(460, 1500, 4, background_sd=0.4).X
    y = np.arange(460) % 2
    X[:, :40] += 0.7 * y[:, None]

    def compute_test_auc():
        model = FactorClassifier(inference="gibbs", n_burnin=50, n_draws=150, n_chains=1, scale="log")
        return roc_auc_score(y[60:], model.fit(X[:60], y[:60]).predict_proba(X[60:])[:, 1])

    def build_inputs_without_basis(*arguments):
        return [inputs._replace(polygenic_basis=None) for inputs in build_gene_inputs(*arguments)]

    polygenic_auc = compute_test_auc()
    build_gene_inputs = gibbs._build_gene_inputs
    monkeypatch.setattr(gibbs, "_build_gene_inputs", build_inputs_without_basis)
    assert polygenic_auc > compute_test_auc() + 0.03

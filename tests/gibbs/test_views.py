"""Both samplers with several views, with samples that lack a view, and with the rank likelihood."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hostfactor._data.dataset import Dataset, join_views
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._inference.gibbs import SAMPLER_TYPES
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data, make_multiview_data
from hostfactor.pipeline import fit_model, predict_samples
from tests.support.gibbs_recovery import measure_rank_recovery, measure_view_recovery

SHORT_RUN = {"n_burnin": 60, "n_draws": 60, "n_chains": 1}
# Whether each factor has loadings in the large view and in the small view.
PATTERN = np.array([[1, 1], [1, 0], [1, 0], [0, 1]], bool)
for_each_prior = pytest.mark.parametrize("prior", ["horseshoe", "ibp"])


def fit_gibbs(dataset, **options):
    settings = Settings(**{"inference": "gibbs", "scale": "log"} | SHORT_RUN | options)
    return fit_model(dataset, settings, measure_replicability=False)


def split_views(X, first_width):
    return join_views([View(X[:, :first_width].copy()), View(X[:, first_width:].copy(), name="small")])


@for_each_prior
@pytest.mark.parametrize("absent_view", [0, 1])
def test_shared_and_private_factors_are_recovered_with_their_views(prior, absent_view):
    metrics = measure_view_recovery(
        0,
        n_samples=150,
        widths=(1500, 50),
        densities=(0.05, 0.4),
        absent_view=absent_view,
        pattern=PATTERN,
        prior=prior,
        # Three genes that correlate by chance can hold a spare column of the horseshoe for most of 60 draws.
        **SHORT_RUN | {"n_draws": 150 if prior == "horseshoe" else 60},
    )
    assert metrics["factors"] == metrics["with their true views"] == 4
    assert metrics["least correlation"] > 0.9
    assert metrics["support F1"] > 0.9


def test_dense_factors_are_assigned_to_views_by_their_bulk():
    """The loadings are normal, and the factors differ in strength, so that no mixture of them looks sparse."""
    rng = np.random.default_rng(0)
    view_sds = np.array([[0.8, 0.6], [0.25, 0], [0, 0.6]])
    X = rng.normal(rng.standard_normal((150, 3)) @ rng.normal(0, np.repeat(view_sds, (600, 50), axis=1)))
    X[:50, 600:] = np.nan
    loadings = fit_gibbs(Dataset(split_views(X, 600))).factors.loadings
    pattern = np.column_stack([view_loadings.any(axis=1) for view_loadings in np.hsplit(loadings, [600])])
    np.testing.assert_array_equal(pattern, view_sds > 0)


def test_an_outcome_of_the_small_view_is_predicted_less_certainly_without_that_view():
    X, scores, _ = make_multiview_data(400, (500, 40), PATTERN, densities=(0.1, 0.4))
    y = 2 * scores[:, 0] + 2 * scores[:, 3] + np.random.default_rng(0).logistic(size=400) > 0
    X[:50, 500:] = np.nan
    X[300:, 500:] = np.nan
    outcome = MetadataColumn.from_values("y", np.where(y[:150], "b", "a").tolist())
    model = fit_gibbs(Dataset(split_views(X[:150], 500), outcomes=[outcome]))
    result = predict_samples(model, split_views(X[150:], 500), check_shift=False).result

    complete_auc = roc_auc_score(y[150:300], result.eta[:150, 0])
    incomplete_auc = roc_auc_score(y[300:], result.eta[150:, 0])
    oracle_auc = roc_auc_score(y[150:300], scores[150:300] @ [1, 0, 0, 1])
    assert complete_auc > oracle_auc - 0.07
    assert complete_auc > incomplete_auc > 0.65
    assert result.variance[150:].min() > result.eta[:150].var() / 10
    assert not result.variance[:150].any()


@for_each_prior
def test_rank_likelihood_recovers_skewed_networks(prior):
    # Networks of a dozen genes often take over 60 sweeps to form, so the burn-in has its default length.
    metrics = measure_rank_recovery(
        0, n_samples=120, n_genes=150, n_factors=3, distortions=["skewed"], prior=prior, n_draws=60, n_chains=1
    )
    assert metrics["skewed, rank: F1"] > max(0.9, metrics["skewed, gaussian: F1"] + 0.1)


def test_rank_likelihood_is_invariant_to_increasing_transforms():
    X = make_factor_data(60, 60, 2, density=0.3).X.astype(float)
    X[::7, ::5] = np.nan
    original = fit_gibbs(Dataset([View(X)]), likelihood="rank")
    transformed = fit_gibbs(Dataset([View(np.exp(X * np.arange(1, 61) / 20))]), likelihood="rank")
    assert original.n_factors == 2
    np.testing.assert_array_equal(original.factors.loadings, transformed.factors.loadings)


def test_the_model_of_a_binary_view_describes_its_normal_scores():
    binary = 1.0 * (make_factor_data(400, 60, 2, density=0.5, size=(0.8, 1.5)).X > 0.5)
    factors = fit_gibbs(Dataset([View(binary)]), likelihood="rank").factors
    covariance = factors.loadings.T @ factors.correlation @ factors.loadings + np.diag(1 / factors.precision)
    assert np.sqrt(np.mean((covariance - np.corrcoef(binary.T)) ** 2)) < 0.05
    assert covariance.diagonal() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_covariate_of_a_rank_view_creates_no_factor():
    rng = np.random.default_rng(0)
    X = make_factor_data(200, 80, 2, density=0.3, size=(0.8, 1.2)).X
    batch = rng.normal(size=200)
    view = View(1.0 * (X + np.outer(batch, rng.normal(0, 1.2, 80)) > 0))
    dataset = Dataset([view], covariates=[MetadataColumn.from_values("batch", batch.tolist())])
    # The burn-in and the chains have their defaults. A single chain keeps a spare factor for a tenth of the seeds.
    model = fit_gibbs(dataset, likelihood="rank", n_burnin=None, n_chains=None)
    scores = predict_samples(model, [view], {"batch": batch.tolist()}, check_shift=False).result.scores
    assert model.n_factors == 2
    assert np.abs(np.corrcoef(batch, scores.T)[0, 1:]).max() < 0.2


@for_each_prior
def test_a_run_with_views_and_ranks_resumes_to_the_same_result(prior, tmp_path, count_sweeps):
    X = make_multiview_data(60, (80, 20), PATTERN[[0, 3]], densities=(0.3, 0.5)).X
    X[:15, 80:] = np.nan
    X[20::9, ::7] = np.nan
    dataset = Dataset(split_views(X, 80))
    options = {"prior": prior, "likelihood": {"small": "rank"}, "n_burnin": 10, "n_draws": 20}
    uninterrupted = fit_gibbs(dataset, **options)

    counter = count_sweeps(SAMPLER_TYPES[prior])
    counter.interrupt_after(20)
    with pytest.raises(KeyboardInterrupt):
        fit_gibbs(dataset, checkpoint=tmp_path, **options)
    assert list(tmp_path.glob("chain-*"))
    counter.reset()
    resumed = fit_gibbs(dataset, checkpoint=tmp_path, **options)
    np.testing.assert_array_equal(resumed.traces.values, uninterrupted.traces.values)

"""The data decide the number of factors: by births and deaths under the IBP, and by the MGP under the horseshoe."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hostfactor import FactorModel
from hostfactor._data.dataset import Dataset
from hostfactor._data.view import View
from hostfactor._inference import gibbs
from hostfactor._inference.gibbs import horseshoe_sampler, initialization
from hostfactor._inference.gibbs.count_warmup import sample_factor_counts
from hostfactor._inference.gibbs.score_proposals import ScoreDistribution
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._regression.screened_priors import compute_polygenic_variances
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data
from tests.support.gibbs_recovery import make_family_data

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SHORT_RUN = {"inference": "gibbs", "scale": "log", "n_burnin": 50, "n_draws": 50, "n_chains": 1}
TWELVE_FACTORS = make_factor_data(100, 300, 12, density=0.1, size=(0.5, 1.2)).X


def get_trace(model, name):
    traces = model.model_.traces
    return traces.values[:, :, traces.names.index(name)]


def build_sampler(X, **options):
    fit_settings = Settings(**SHORT_RUN | options)
    training = Preprocessor.fit_transform(Dataset([View(X)]), fit_settings)
    return gibbs.build_sampler(training, fit_settings, compute_polygenic_variances)


def make_full_rank_data():
    """Simulate dense factors whose strengths decay by a power law, with no gap above the noise."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.8, (200, 800)) / np.arange(1, 201)[:, None] ** 0.7
    return rng.normal(rng.standard_normal((80, 200)) @ loadings, 0.7)


@pytest.mark.parametrize("n_initial_factors", [1, 30])
def test_twelve_planted_factors_are_found_from_any_start(n_initial_factors):
    assert (
        FactorModel(prior="ibp", n_initial_factors=n_initial_factors, **SHORT_RUN).fit(TWELVE_FACTORS).n_factors_ == 12
    )


def test_the_mgp_keeps_twelve_planted_factors_active_in_a_generous_truncation():
    model = FactorModel(**SHORT_RUN).fit(TWELVE_FACTORS)
    assert np.all(get_trace(model, "number of factors") >= 22)
    assert model.n_factors_ == 12
    # In some draws, another column fits three genes that correlate by chance.
    assert 12 <= get_trace(model, "number of active factors").mean() < 13.5


def test_at_full_rank_the_active_factors_depend_on_the_mgp_and_not_on_the_truncation(monkeypatch):
    X = make_full_rank_data()

    def count_factors(margin, **options):
        monkeypatch.setattr(horseshoe_sampler, "MIN_MARGIN_COLUMNS", margin)
        model = FactorModel(**SHORT_RUN | {"n_burnin": 200}, **options).fit(X)
        return get_trace(model, "number of factors").mean(), get_trace(model, "number of active factors").mean()

    truncation, n_active = count_factors(10)
    larger_truncation, n_active_in_larger = count_factors(18)
    assert 5 < n_active < truncation - 4
    assert larger_truncation == truncation + 8
    assert n_active_in_larger == pytest.approx(n_active, abs=2)
    assert count_factors(10, mgp_a2=10.0)[1] < n_active - 3


@pytest.mark.parametrize("n_initial_factors", [1, 8])
def test_sweeps_alone_add_and_remove_factors(n_initial_factors):
    """The factors are dense and there are three. The chain skips the warm-up's restart, so all its moves are exact."""
    sampler, data, _ = build_sampler(make_factor_data(60, 200, 3, density=1.0).X, prior="ibp")
    rng = np.random.default_rng(0)
    base_state, members = initialization.build_base_state(
        sampler, data, rng, rotated_counts=np.array([0]), total_counts=np.array([n_initial_factors])
    )
    state = sampler.redraw_initial_state(sampler.add_prior_variables(base_state, members, rng), data, rng)
    for _ in range(80):
        sampler.run_sweep(state, data, rng)
    assert len(state.loadings) == 3


def test_ever_weaker_factors_stop_at_about_the_same_number_from_any_start():
    X = make_full_rank_data()
    models = [FactorModel(prior="ibp", n_initial_factors=n_initial, **SHORT_RUN).fit(X) for n_initial in (1, 30)]
    counts = [get_trace(model, "number of factors").mean() for model in models]
    assert 5 < min(counts) <= max(counts) < 20
    assert np.ptp(counts) <= 3


@pytest.mark.parametrize("seed", range(6))
def test_sparse_factors_have_finite_rank_although_they_are_strongly_correlated(seed):
    X = make_family_data(seed, 540)[0][:40]
    sampler, _, _ = build_sampler(X.astype(np.float32), prior="ibp", scale="log")
    assert not sampler.is_full_rank.any()


@pytest.mark.slow
def test_copy_numbers_have_ever_weaker_factors_although_they_have_no_bulk(shared_data):
    X = pd.read_csv(shared_data / "sets" / "breast_gravier" / "expression.tsv.gz", sep="\t", index_col=0).T
    sampler, data, _ = build_sampler(X.to_numpy(np.float32), prior="ibp")
    assert not sampler.is_mostly_bulk.any()
    assert sampler.is_full_rank.all()
    assert 20 < sample_factor_counts(sampler, data, np.random.default_rng(0)).sum() < len(X) / 2


@pytest.mark.parametrize("prior", ["horseshoe", "ibp"])
def test_centering_few_samples_of_many_genes_creates_no_weak_factors(prior):
    X = make_factor_data(25, 2000, 3, density=0.1, size=(0.8, 1.5)).X
    model = FactorModel(prior=prior, **SHORT_RUN | {"n_draws": 200}).fit(X)
    assert model.n_factors_ == 3
    trace_name = "number of factors" if prior == "ibp" else "number of active factors"
    assert get_trace(model, trace_name)[:, -100:].mean() < 5


def test_n_factors_fixes_the_number_of_reported_factors():
    model = FactorModel(n_factors=5, **SHORT_RUN).fit(make_factor_data(60, 100, 2, density=0.3).X)
    assert model.n_factors_ == 5
    assert np.all(get_trace(model, "number of factors") == 5)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(n_samples=st.integers(1, 6), n_axes=st.integers(0, 8), degrees_of_freedom=st.floats(2, 200))
def test_score_density_matches_the_dense_multivariate_t(n_samples, n_axes, degrees_of_freedom):
    rng = np.random.default_rng(0)
    mean, scores = rng.standard_normal((2, n_samples))
    sds = rng.lognormal(size=n_samples)
    axes = rng.standard_normal((n_samples, n_axes))
    shape = np.outer(sds, sds) * (np.eye(n_samples) + axes @ axes.T)
    expected = stats.multivariate_t(mean, shape, degrees_of_freedom).logpdf(scores)
    assert ScoreDistribution(mean, sds, axes, degrees_of_freedom).compute_log_density(scores) == pytest.approx(expected)

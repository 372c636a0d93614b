"""The main loop and the pooling of chains, with a stub sampler that permutes and flips its factors in every sweep."""

import os
import subprocess
import sys

import numpy as np
import pytest

from hostfactor._data.operator import DataOperator
from hostfactor._inference.gibbs import chains, conditionals
from hostfactor._inference.gibbs.chains import (
    CheckpointStore,
    SamplingSchedule,
    diagnose_convergence,
    has_converged_to_different_modes,
    run_chains,
)
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState
from hostfactor._inference.gibbs.outcome_sampler import OutcomeSampler
from hostfactor._inference.gibbs.pooling import pool_chains
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data
from tests.support.likelihoods import LIKELIHOODS

N_SAMPLES = 80
N_GENES = 200
N_FACTORS = 5
TRUTH = make_factor_data(N_SAMPLES, N_GENES, 3, density=[0.4, 0.25, 0.12], size=(0.8, 1.2))
WEIGHTS = np.array([0.8, 0, -0.4])
OPERATOR = DataOperator.from_dense(TRUTH.X)
OUTCOME_SAMPLER = OutcomeSampler(
    LIKELIHOODS["gaussian"],
    TRUTH.scores @ WEIGHTS,
    nuisance=np.ones((N_SAMPLES, 1)),
    groups=None,
    gene_inputs=None,
    hyperparameters=Settings(),
)
DATA = ChainData(
    operator=OPERATOR,
    root_weights=np.ones((N_SAMPLES, 1)),
    imputed_operator=OPERATOR,
    center=np.zeros(N_GENES),
    outcome_samplers=[OUTCOME_SAMPLER],
    joint=False,
)

FIT_SCRIPT = """
import hashlib
import numpy as np
from hostfactor import FactorClassifier

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) @ (rng.normal(size=(3, 200)) * (rng.random((3, 200)) < 0.2)) + rng.normal(size=(60, 200))
model = FactorClassifier(inference="gibbs", n_burnin=5, n_draws=10, n_chains=1).fit(X, X[:, 0] > 0)
print(hashlib.sha256(model.components_.tobytes()).hexdigest())
"""


class LabelSwitchingSampler:
    """Permutes the three true factors and two empty ones. With `rotates`, every other chain mixes two true factors."""

    state_type = ChainState

    def __init__(self, rotates=False):
        self.rotates = rotates
        self.n_initialized = 0

    def initialize_state(self, data, rng):
        self.n_initialized += 1
        angle = np.pi / 4 if self.rotates and self.n_initialized % 2 else 0.0
        rotation = np.eye(N_FACTORS, 3)
        rotation[1:3, 1:3] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        loadings = (rotation @ TRUTH.loadings).astype(np.float32)
        task = OUTCOME_SAMPLER.initialize_state(N_FACTORS, rng)
        task.weights = rotation @ WEIGHTS
        task.intercepts = np.zeros(1)
        return ChainState(
            scores=np.zeros((N_SAMPLES, N_FACTORS)),
            score_precision=np.eye(N_FACTORS),
            loadings=loadings,
            network_loadings=loadings,
            bulk=np.zeros((1, N_FACTORS)),
            gene_bulk=np.ones(N_GENES),
            precision=np.ones(N_GENES),
            tasks=[task],
            home_views=np.zeros(N_FACTORS, int),
            latent=[],
        )

    def run_sweep(self, state, data, rng):
        signed_permutation = np.diag(rng.choice([-1, 1], N_FACTORS))[rng.permutation(N_FACTORS)]
        state.loadings = (signed_permutation @ state.loadings).astype(np.float32)
        state.weights = state.weights @ signed_permutation.T
        return conditionals.draw_scores(state, state.score_precision, data, [], 0.0, rng)

    def find_members(self, state):
        return state.loadings != 0

    def detect_bulk(self, state, members):
        return np.zeros((len(members), 2), bool)

    def get_tree(self, state):
        return None


def collect_histories(sampler, n_draws, n_chains=2, n_jobs=1):
    schedule = SamplingSchedule(n_burnin=0, n_draws=n_draws, max_draws=n_draws, n_chains=n_chains, seed=0)
    return [chain.history for chain in run_chains(sampler, DATA, schedule, n_jobs=n_jobs)]


def test_factors_are_matched_and_empty_ones_are_dropped():
    pooled = pool_chains(collect_histories(LabelSwitchingSampler(), 60), 60, DATA, keep_all=False)
    signs = np.sign(np.sum(pooled.factors.loadings * TRUTH.loadings, axis=1))
    np.testing.assert_allclose(pooled.factors.loadings * signs[:, None], TRUTH.loadings, atol=1e-4)
    np.testing.assert_array_equal(pooled.membership, TRUTH.loadings != 0)
    np.testing.assert_allclose(pooled.tasks[0].score_weights * signs, WEIGHTS, atol=0.01)
    assert np.abs(pooled.tasks[0].deviations).max() < 0.01
    assert pooled.chain_agreement == pytest.approx(1, abs=1e-4)


def test_draws_with_different_numbers_of_factors_are_pooled():
    class GrowingSampler(LabelSwitchingSampler):
        """Has only the first true factor in its first 10 sweeps, and then all three and up to two empty ones."""

        def run_sweep(self, state, data, rng):
            state.gene_bulk += 1  # This counts the sweeps.
            n_factors = 1 if state.gene_bulk[0] <= 11 else rng.integers(3, N_FACTORS + 1)
            selected = self.initialize_state(data, rng).take_factors(rng.permutation(n_factors))
            vars(state).update(vars(selected), gene_bulk=state.gene_bulk, score_precision=np.eye(n_factors))
            return conditionals.draw_scores(state, state.score_precision, data, [], 0.0, rng)

    pooled = pool_chains(collect_histories(GrowingSampler(), 40), 40, DATA, keep_all=False)
    presence = np.array([[1], [0.75], [0.75]])
    np.testing.assert_allclose(np.abs(pooled.factors.loadings), presence * np.abs(TRUTH.loadings), atol=1e-4)
    np.testing.assert_allclose(pooled.membership, presence * (TRUTH.loadings != 0))
    np.testing.assert_allclose(pooled.factors.correlation, np.eye(3))


def test_only_factors_that_chains_rotate_differently_have_low_agreement():
    pooled = pool_chains(collect_histories(LabelSwitchingSampler(rotates=True), 20), 20, DATA, keep_all=False)
    assert pooled.chain_agreement[0] > 0.99
    assert pooled.chain_agreement[1:].max() < 0.9
    # Predictions are invariant to rotation, so only the uncertainty of the scores remains.
    assert pooled.tasks[0].eta_variance == pytest.approx(pooled.tasks[0].variance.mean(), abs=1e-6)


@pytest.mark.parametrize("n_draws", [50, 500])
def test_memory_does_not_grow_with_the_number_of_sweeps(n_draws, monkeypatch):
    monkeypatch.setattr(chains, "MAX_KEPT_DRAWS", 50)
    (history,) = collect_histories(LabelSwitchingSampler(), n_draws, n_chains=1)
    assert len(history.predictors.eta) == 50
    assert history.predictors.eta[-1].any()


@pytest.mark.slow
def test_an_error_in_a_chain_propagates_to_the_caller():
    class FailingSampler(LabelSwitchingSampler):
        def run_sweep(self, state, data, rng):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        collect_histories(FailingSampler(), 5, n_chains=3, n_jobs=2)


def test_an_interrupt_stops_and_saves_the_running_chains(tmp_path):
    def interrupt_once_started(stage, n_completed, n_total):
        if len(list(tmp_path.glob("*.started"))) == 2:
            raise KeyboardInterrupt

    class CountingSampler(LabelSwitchingSampler):
        def initialize_state(self, data, rng):
            (tmp_path / f"{rng.integers(10**9)}.started").touch()
            return super().initialize_state(data, rng)

        def run_sweep(self, state, data, rng):
            state.home_views += 1
            return super().run_sweep(state, data, rng)

    checkpoints = CheckpointStore(tmp_path, {}, [])
    schedule = SamplingSchedule(n_burnin=10**6, n_draws=1, max_draws=1, n_chains=3, seed=0)
    with pytest.raises(KeyboardInterrupt):
        run_chains(
            CountingSampler(), DATA, schedule, checkpoints=checkpoints, n_jobs=2, progress=interrupt_once_started
        )
    state, history = checkpoints.load_chain(1, ChainState)
    assert state.home_views[0] == history.n_sweeps < 10**6
    assert checkpoints.load_chain(2, ChainState) is None  # It was still waiting for a worker.


def test_each_convergence_failure_has_its_own_code():
    noise = np.random.default_rng(0).standard_normal((2, 400))
    autocorrelated = np.tile(np.sin(np.linspace(0, 4 * np.pi, 400)), (2, 1))
    shifted = noise + np.array([[0], [2]])
    assert diagnose_convergence({"a": noise}, "Remedy.") is None
    assert diagnose_convergence({"a": noise[:, :4]}, "Remedy.").code == "gibbs_too_few_draws"
    assert diagnose_convergence({"a": autocorrelated}, "Remedy.").code == "gibbs_low_ess"
    warning = diagnose_convergence({"a": noise, "b": shifted}, "Remedy.")
    assert warning.code == "gibbs_high_r_hat"
    assert warning.values["quantity"] == "b"
    assert warning.message.endswith("Remedy.")


def test_chains_are_in_different_modes_only_if_predictions_converged_and_offsets_exceed_the_shared_drift():
    noise = np.random.default_rng(0).standard_normal((2, 400))
    shifted = noise + np.array([[0], [2]])
    drifting = shifted + np.linspace(0, 5, 400)
    assert diagnose_convergence({"log likelihood": shifted}, "Remedy.").code == "gibbs_high_r_hat"
    assert has_converged_to_different_modes({"log likelihood": shifted, "prediction": noise})
    assert not has_converged_to_different_modes({"log likelihood": shifted, "prediction": shifted})
    assert not has_converged_to_different_modes({"log likelihood": noise + np.array([[0], [0.6]]), "prediction": noise})
    assert not has_converged_to_different_modes({"log likelihood": drifting, "prediction": noise})
    # The offset is far larger than one chain's slow change, as on real cohorts.
    slowly_mixing = noise + np.array([[0], [15]]) + np.outer([1, 0], np.linspace(0, 4, 400))
    assert has_converged_to_different_modes({"log likelihood": slowly_mixing, "prediction": noise})
    assert has_converged_to_different_modes({"log likelihood": slowly_mixing})


@pytest.mark.slow
def test_newly_compiled_and_cached_kernels_give_the_same_draws(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled_digest = subprocess.check_output([sys.executable, "-c", FIT_SCRIPT], env=environment)
    cached_digest = subprocess.check_output([sys.executable, "-c", FIT_SCRIPT], env=environment)
    assert compiled_digest == cached_digest
    assert list(tmp_path.rglob("*.nbc"))

"""Parallel Markov chains: their main loop, their checkpoints, and the diagnosis of their convergence."""

import hashlib
import json
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hostfactor import __version__
from hostfactor._arrays import FloatArray
from hostfactor._diagnostics import Diagnostic, make_warning
from hostfactor._errors import InputError
from hostfactor._inference.gibbs.conditionals import ChainData, ChainState
from hostfactor._inference.gibbs.history import (
    FACTOR_COUNT_COLUMN,
    LOG_LIKELIHOOD_COLUMN,
    MAX_KEPT_DRAWS,
    SCALAR_NAMES,
    ChainHistory,
    compute_thinning,
    select_monitored_samples,
)
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._model.serialization import load_parts, save_parts
from hostfactor._parallel import JobContext, JobProgress, run_jobs
from hostfactor._progress import ProgressCallback, ignore_progress

CHECKPOINT_INTERVAL_SECONDS = 5.0

# ArviZ needs four draws in each half of a chain.
MIN_DIAGNOSED_DRAWS = 8
MAX_R_HAT = 1.05
MIN_ESS_PER_CHAIN = 50
# Stationary chains of that many effective draws reach this R-hat only if they sample different modes.
MIN_MULTIMODAL_R_HAT = 1.2
# Convergence is checked for at most this many predictions, evenly spaced.
MAX_CHECKED_PREDICTIONS = 2000
# Traces are kept of this many predictions with the largest R-hat, and of as many with the smallest ESS.
N_TRACED_PREDICTIONS = 2


@dataclass(frozen=True, kw_only=True)
class SamplingSchedule:
    """The number of chains and their lengths, in sweeps."""

    n_burnin: int
    n_draws: int  # the chains pause after this many sweeps beyond the burn-in
    max_draws: int  # the largest `n_draws` to which they may be extended
    n_chains: int
    seed: int

    @property
    def n_sweeps(self) -> int:
        return self.n_burnin + self.n_draws

    @property
    def thinning(self) -> int:
        return compute_thinning(self.max_draws, MAX_KEPT_DRAWS)

    @property
    def n_kept(self) -> int:
        return self.n_draws // self.thinning


class Chain(NamedTuple):
    """All that is needed to continue a chain."""

    state: ChainState
    history: ChainHistory


class CheckpointStore:
    """A directory of unfinished chains, in files named by a digest of all inputs that determine the draws."""

    def __init__(self, directory: Path, settings: dict[str, Any], arrays: list[np.ndarray]) -> None:
        digest = hashlib.sha256(json.dumps([__version__, settings, [array.shape for array in arrays]]).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).ravel().data)
        self._directory = directory
        self._prefix = f"chain-{digest.hexdigest()[:32]}"

    def has_checkpoints(self) -> bool:
        return any(self._directory.glob(f"{self._prefix}-*.npz"))

    def load_chain(self, chain_index: int, state_type: type[ChainState]) -> Chain | None:
        """Load a chain, or return None if its file is absent or corrupt. A restarted chain gives the same draws."""
        path = self._get_path(chain_index)
        try:
            state, history = load_parts(path, "checkpoint", state=state_type, history=ChainHistory)
        except InputError:
            return None
        return Chain(state, history)

    def save_chain(self, chain_index: int, chain: Chain) -> None:
        save_parts(self._get_path(chain_index), state=chain.state, history=chain.history)

    def _get_path(self, chain_index: int) -> Path:
        return self._directory / f"{self._prefix}-{chain_index}.npz"


def run_chains(
    sampler: Sampler,
    data: ChainData,
    schedule: SamplingSchedule,
    *,
    chains: list[Chain] | None = None,
    checkpoints: CheckpointStore | None = None,
    n_jobs: int = 1,
    client: Any = None,
    progress: ProgressCallback = ignore_progress,
) -> list[Chain]:
    """Start new chains, or continue `chains`, each with its own random stream.

    With the `client` of a Dask cluster, each chain runs on one of its workers. Otherwise, on Ctrl-C or if `progress`
    raises, the running chains first finish their sweeps and save their checkpoints.
    """

    def report_progress(job_progress: JobProgress) -> None:
        if client is None:
            progress("Sampling", job_progress.step_count, schedule.n_sweeps * schedule.n_chains)
        else:
            progress("Sampling on the cluster", 0, None)

    jobs = [(index, chains[index] if chains else None) for index in range(schedule.n_chains)]
    return run_jobs(
        partial(_advance_chain, sampler, data, schedule, checkpoints),
        jobs,
        n_workers=n_jobs,
        client=client,
        use_processes=True,
        on_progress=report_progress,
    )


def _advance_chain(
    sampler: Sampler,
    data: ChainData,
    schedule: SamplingSchedule,
    checkpoints: CheckpointStore | None,
    job: tuple[int, Chain | None],
    context: JobContext,
) -> Chain:
    """Run one chain to the end of `schedule`. `job` is its index, and the chain itself if it has been started."""
    chain_index, chain = job
    data = data._replace(operator=data.operator.copy())  # Each chain imputes its own missing values.
    rng = np.random.default_rng(np.random.SeedSequence(schedule.seed, spawn_key=(chain_index,)))
    if chain is None and checkpoints is not None:
        chain = checkpoints.load_chain(chain_index, sampler.state_type)
    if chain is None:
        capacity = schedule.max_draws // schedule.thinning
        chain = Chain(sampler.initialize_state(data, rng), ChainHistory.from_capacity(data, capacity))
    else:
        rng.bit_generator.state = chain.history.rng_state

    state, history = chain
    context.report_steps(min(history.n_sweeps, schedule.n_sweeps))
    last_save_time = time.monotonic()
    is_stopping = history.n_sweeps >= schedule.n_sweeps
    while not is_stopping:
        statistics = sampler.run_sweep(state, data, rng)
        history.n_sweeps += 1
        context.report_steps(history.n_sweeps)
        n_kept, remainder = divmod(history.n_sweeps - schedule.n_burnin, schedule.thinning)
        if n_kept > 0 and remainder == 0:
            history.record_draw(n_kept - 1, sampler, state, statistics, data, rng)
        history.rng_state = dict(rng.bit_generator.state)

        is_stopping = context.is_cancelled or history.n_sweeps == schedule.n_sweeps
        is_save_due = is_stopping or time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS
        if checkpoints is not None and is_save_due:
            checkpoints.save_chain(chain_index, chain)
            last_save_time = time.monotonic()
    return chain


class ConvergenceStatistics(NamedTuple):
    """The rank-normalized split R-hat and the bulk effective sample size (ESS) of each quantity."""

    r_hat: FloatArray
    ess: FloatArray


def compute_convergence_statistics(traces: FloatArray) -> ConvergenceStatistics:
    """Diagnose chains x draws x quantities `traces` with ArviZ. The result is NaN for a constant or too few draws."""
    from arviz_stats.base import array_stats  # slow to import

    n_chains, n_draws, n_quantities = traces.shape
    r_hat = np.full(n_quantities, np.nan)
    ess = np.full(n_quantities, np.nan)
    is_varying = np.ptp(traces, axis=(0, 1)) > 0
    if n_draws >= MIN_DIAGNOSED_DRAWS and is_varying.any():
        traces = traces[:, :, is_varying]
        compared_chains = traces
        if n_chains == 1:  # ArviZ's R-hat needs two chains.
            half_length = n_draws // 2
            compared_chains = np.concatenate([traces[:, :half_length], traces[:, -half_length:]])
        with np.errstate(divide="ignore", invalid="ignore"):  # Each chain may be constant at a different value.
            r_hat[is_varying] = array_stats.rhat(compared_chains, chain_axis=0, draw_axis=1)
            ess[is_varying] = array_stats.ess(traces, chain_axis=0, draw_axis=1)
    return ConvergenceStatistics(r_hat, ess)


def select_convergence_traces(
    histories: list[ChainHistory], n_kept: int, data: ChainData, sample_ids: list[str], task_names: list[str]
) -> dict[str, FloatArray]:
    """Return, by name, the chains x draws traces of the genes' log likelihood and of the least converged predictions.

    Unlike individual factors, these quantities are identified, so they define whether a run has converged. The log
    likelihood is adjusted to the mean number of factors, because even a marginal factor shifts it by several standard
    deviations. The number has a trace of its own.
    """
    scalars = np.stack([history.scalars[:n_kept] for history in histories])
    log_likelihood = scalars[:, :, LOG_LIKELIHOOD_COLUMN]
    count_deviations = scalars[:, :, FACTOR_COUNT_COLUMN] - scalars[:, :, FACTOR_COUNT_COLUMN].mean()
    if count_deviations.any():
        gain_per_factor = np.vdot(count_deviations, log_likelihood) / np.vdot(count_deviations, count_deviations)
        log_likelihood = log_likelihood - gain_per_factor * count_deviations
    traces = {SCALAR_NAMES[LOG_LIKELIHOOD_COLUMN]: log_likelihood}

    rows = select_monitored_samples(data)
    stride = compute_thinning(len(rows) * len(task_names), MAX_CHECKED_PREDICTIONS)
    eta = np.stack([history.predictors.eta[:n_kept, ::stride] for history in histories]).astype(float)
    for task, outcome_sampler in enumerate(data.outcome_samplers):
        variance = np.stack([history.predictors.variance[:n_kept, task, None] for history in histories])
        eta[..., task] *= outcome_sampler.likelihood.compute_attenuation(variance)
    eta = eta.reshape(len(histories), n_kept, -1)

    r_hat, ess = compute_convergence_statistics(eta)
    largest_r_hat = np.argsort(-r_hat, kind="stable")[:N_TRACED_PREDICTIONS]
    smallest_ess = np.argsort(ess, kind="stable")[:N_TRACED_PREDICTIONS]
    for column in np.union1d(largest_r_hat, smallest_ess):
        row_index, task = divmod(int(column), len(task_names))
        traces[f"prediction of {task_names[task]} for {sample_ids[rows[row_index * stride]]}"] = eta[:, :, column]
    return traces


def has_converged_to_different_modes(traces: dict[str, FloatArray]) -> bool:
    """Return whether the predictions in `traces` have converged, while the chains' log likelihoods stay apart.

    In real expression data, each chain keeps its own arrangement of the weakest factors, which changes so slowly that
    more draws do not remove the offsets. A drift that the chains share is instead an unfinished burn-in.
    """
    name = SCALAR_NAMES[LOG_LIKELIHOOD_COLUMN]
    log_likelihood = traces[name]
    (r_hat,), _ = compute_convergence_statistics(log_likelihood[:, :, None])
    offset_variance = log_likelihood.mean(axis=1).var()
    shared_drift_variance = log_likelihood.mean(axis=0).var()
    if not (r_hat >= MIN_MULTIMODAL_R_HAT and offset_variance > shared_drift_variance):
        return False
    predictions = {key: trace for key, trace in traces.items() if key != name}
    return not predictions or diagnose_convergence(predictions, remedy="") is None


def diagnose_convergence(traces: dict[str, FloatArray], remedy: str) -> Diagnostic | None:
    """Return a warning that ends with `remedy` if any of the chains x draws `traces` has not converged."""
    names = list(traces)
    values = np.stack(list(traces.values()), axis=2)
    n_chains = len(values)
    r_hat, ess = compute_convergence_statistics(values)
    if np.isnan(r_hat).all():
        return make_warning("gibbs_too_few_draws", f"There are too few draws to assess convergence. {remedy}")

    index = np.nanargmax(r_hat)
    if r_hat[index] >= MAX_R_HAT:
        compared = "chains" if n_chains > 1 else "two halves of the chain"
        message = (
            f"The {compared} disagree about the {names[index]} (R-hat {r_hat[index]:.2f}; convergence requires less "
            f"than {MAX_R_HAT}), so the intervals may be too narrow. {remedy}"
        )
        return make_warning("gibbs_high_r_hat", message, quantity=names[index], r_hat=r_hat[index])

    index = np.nanargmin(ess)
    if ess[index] <= MIN_ESS_PER_CHAIN * n_chains:
        message = (
            f"The {names[index]} has only {ess[index]:.0f} effective draws (convergence requires more than "
            f"{MIN_ESS_PER_CHAIN * n_chains}), so the intervals are imprecise. {remedy}"
        )
        return make_warning("gibbs_low_ess", message, quantity=names[index], ess=ess[index])
    return None

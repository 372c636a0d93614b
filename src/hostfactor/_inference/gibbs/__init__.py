"""Inference by Gibbs sampling: run several chains until they converge, and pool their draws.

- `samplers` defines the sweep, from the steps in `conditionals`, `parameter_expansion`, `rank_likelihood`,
  `outcome_sampler` and `gene_effects`. `horseshoe_sampler` and `ibp_sampler` add their priors.
- The IBP sampler's number of factors has the prior in `factor_count`, and the moves in `birth_death` and
  `score_proposals`. `count_warmup` runs those moves before the burn-in.
- `initialization` draws each chain's initial state.
- `chains` runs any sampler, `history` records a chain's draws, and `pooling` combines the chains.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import ViewLayout, expand_to_features, sum_by_view
from hostfactor._errors import import_extra
from hostfactor._inference import GibbsResult, InferenceResult
from hostfactor._inference.gibbs.chains import (
    CheckpointStore,
    SamplingSchedule,
    compute_convergence_statistics,
    diagnose_convergence,
    has_converged_to_different_modes,
    run_chains,
    select_convergence_traces,
)
from hostfactor._inference.gibbs.conditionals import ChainData
from hostfactor._inference.gibbs.gene_effects import fit_polygenic_basis
from hostfactor._inference.gibbs.history import (
    LOG_LIKELIHOOD_COLUMN,
    NETWORK_COUNT_COLUMN,
    SCALAR_NAMES,
)
from hostfactor._inference.gibbs.horseshoe_sampler import HorseshoeSampler
from hostfactor._inference.gibbs.ibp_sampler import IBPSampler
from hostfactor._inference.gibbs.outcome_sampler import GeneEffectInputs, ObservationUnits, OutcomeSampler
from hostfactor._inference.gibbs.pooling import PooledPosterior, pool_chains
from hostfactor._inference.gibbs.rank_likelihood import RankView
from hostfactor._inference.gibbs.samplers import Sampler
from hostfactor._inference.gibbs.score_proposals import compute_view_subspaces
from hostfactor._inference.initialization import compute_principal_components, limit_components
from hostfactor._inference.observations import select_observation_model
from hostfactor._inference.variational import OUTLIERS_CODE, VariationalFit, run_batch, summarize_fit
from hostfactor._model.fitted_model import ChainTraces, IBPSummary
from hostfactor._model.posterior import FactorPosterior
from hostfactor._outcomes import fit_outcome
from hostfactor._parallel import prestart_workers
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._progress import ProgressCallback, ignore_progress
from hostfactor._settings import INITIAL_DRAWS, MAX_DRAWS, Settings, resolve_settings, uses_gibbs

SAMPLER_TYPES: dict[str, type[Sampler]] = {"horseshoe": HorseshoeSampler, "ibp": IBPSampler}
# A run that has not converged is extended to this multiple of its number of draws, and is then checked again.
DRAW_GROWTH_FACTOR = 1.35
# Traces are kept of this many factor weights, those of the largest magnitude.
N_TRACED_WEIGHTS = 4
DIFFERENT_MODES_REMARK = (
    "Each chain keeps its own arrangement of the weakest factors, so more draws would not help. Any predictions have "
    "converged."
)
# A view counts as having full rank if this many principal components, or half of all, are significant.
MAX_TESTED_COMPONENTS = 100
# The preliminary fit has to find a sparse rotation if one exists. In a few hundred features, the default LKJ prior
# would mix strongly correlated factors instead, and their members would count as bulk.
PRELIMINARY_LKJ_POWER = 10

# Computes the T x P prior variances of the polygenic effects from the preliminary fit. The outcome model provides it.
type PolygenicPrior = Callable[[InferenceResult], FloatArray]


class SamplerSetup(NamedTuple):
    """A sampler, its inputs, and the preliminary variational fit from which both were derived."""

    sampler: Sampler
    data: ChainData
    variational_result: InferenceResult


def check_dependencies(dataset: Dataset, settings: Settings) -> None:
    """Raise `InputError` if this fit needs Pólya-Gamma variates and the optional package polyagamma is missing."""
    if not uses_gibbs(settings):
        return
    for column in dataset.outcomes:
        if fit_outcome(column, settings.head).likelihood.needs_polya_gamma:
            import_extra("polyagamma", "gibbs", f"Gibbs sampling of the outcome {column.name!r} with a logistic link")


def sample_factors(
    training: TrainingData,
    settings: Settings,
    polygenic_prior: PolygenicPrior,
    progress: ProgressCallback = ignore_progress,
    client: Any = None,
) -> InferenceResult:
    """Sample the posterior of the factors and the outcomes. With a Dask `client`, each chain runs on one worker."""
    resolved_settings = resolve_settings(settings)
    n_jobs = min(settings.n_jobs or cpu_count(), resolved_settings["n_chains"])
    if client is None:
        prestart_workers(n_jobs, [__name__])
    sampler, data, variational_result = build_sampler(training, settings, polygenic_prior, progress)
    checkpoints = None
    if settings.checkpoint is not None:
        directory = Path(settings.checkpoint).absolute()
        checkpoints = CheckpointStore(directory, resolved_settings, _list_input_arrays(training, sampler, data))
        if checkpoints.has_checkpoints():
            progress("Resuming from a checkpoint", 0, None)

    sample_ids = training.views[0].get_sample_ids()
    task_names = training.preprocessor.task_names
    remedy = "Raise n_burnin and n_draws." if settings.n_draws else f"Set n_draws above the limit of {MAX_DRAWS:,}."
    chains = None
    for schedule in _iterate_schedules(resolved_settings):
        chains = run_chains(
            sampler,
            data,
            schedule,
            chains=chains,
            checkpoints=checkpoints,
            n_jobs=n_jobs,
            client=client,
            progress=progress,
        )
        histories = [chain.history for chain in chains]
        convergence_traces = select_convergence_traces(histories, schedule.n_kept, data, sample_ids, task_names)
        warning = diagnose_convergence(convergence_traces, remedy)
        if warning is None:
            break
        if has_converged_to_different_modes(convergence_traces):
            warning = diagnose_convergence(convergence_traces, DIFFERENT_MODES_REMARK)
            break

    progress("Summarizing the draws", 0, None)
    pooled = pool_chains(histories, schedule.n_kept, data, keep_all=settings.n_factors is not None)
    scalars = np.stack([history.scalars[: schedule.n_kept] for history in histories])
    traces = _build_traces(scalars, convergence_traces, pooled, task_names, schedule)
    ibp_summary = None
    if isinstance(sampler, IBPSampler):
        ibp_summary = IBPSummary(
            gene_selection=pooled.gene_selection,
            factor_counts=scalars[:, :, NETWORK_COUNT_COLUMN].astype(np.intp),
            tree=pooled.tree,
            likelihood_power=sampler.hyperpriors[0].likelihood_power,
        )
    gibbs_result = GibbsResult(
        tasks=pooled.tasks,
        membership=pooled.membership,
        score_variance=pooled.score_variance,
        traces=traces,
        ibp=ibp_summary,
    )
    # The chains share the preliminary fit's sample weights. Its other diagnostics, such as its use of the atlas, do
    # not apply to the sampled posterior.
    diagnostics = [diagnostic for diagnostic in variational_result.diagnostics if diagnostic.code == OUTLIERS_CODE]
    if warning is not None:
        diagnostics.append(warning)
    return replace(
        variational_result,
        posterior=pooled.factors,
        objective=scalars[:, :, LOG_LIKELIHOOD_COLUMN].mean(axis=0),
        converged=warning is None,
        reached_max_factors=not settings.n_factors and pooled.factors.n_factors >= settings.max_factors,
        diagnostics=diagnostics,
        gibbs=gibbs_result,
    )


def build_sampler(
    training: TrainingData,
    settings: Settings,
    polygenic_prior: PolygenicPrior,
    progress: ProgressCallback = ignore_progress,
) -> SamplerSetup:
    """Build the sampler and its inputs.

    An unsupervised variational fit provides the sample weights, says which views are mostly bulk or have full rank, and
    guides the proposals. No chain starts from it, and its number of factors is not used.
    """
    preprocessor = training.preprocessor
    operator = training.build_operator(in_memory=True)
    no_targets = training.targets[:, :0]
    observations = select_observation_model(training, settings)
    # In a rank view, the working response is used only for initialization. A sweep reads the latent values.
    working_operator = observations.compute_working_response(training, operator)
    fit = VariationalFit(
        working_operator,
        no_targets,
        [],
        settings,
        observations,
        feature_sds=preprocessor.feature_sds,
        lkj_power=PRELIMINARY_LKJ_POWER,
    )
    sample_weights = fit.weighting.weights
    center = fit.weighting.center
    converged = run_batch(fit, fit.weighting.operator, no_targets, progress)
    result = summarize_fit(
        fit, training, operator, converged=converged, weights=sample_weights, n_samples=training.n_samples
    )

    weighted_operator = working_operator.weight_rows(sample_weights, center)
    layout = weighted_operator.layout
    is_mostly_bulk = _detect_bulk_views(result.posterior, layout)
    sampler = SAMPLER_TYPES[settings.prior](
        settings=settings,
        layout=layout,
        is_mostly_bulk=is_mostly_bulk,
        is_full_rank=is_mostly_bulk | _detect_views_without_noise_level(weighted_operator),
        gene_sds=preprocessor.feature_sds,
    )

    gene_inputs = _build_gene_inputs(result, sampler, polygenic_prior)
    nuisance = np.insert(training.design, 0, 1, axis=1)
    outcome_samplers = [
        OutcomeSampler(
            likelihood,
            targets,
            nuisance=nuisance,
            groups=training.groups,
            gene_inputs=inputs,
            hyperparameters=settings,
        )
        for likelihood, targets, inputs in zip(preprocessor.likelihoods, training.targets.T, gene_inputs, strict=True)
    ]
    rank_levels = training.compute_rank_levels()
    rank_views = [
        RankView(
            view_index,
            layout=layout,
            operator=result.operator,
            rank_levels=rank_levels,
            sample_weights=sample_weights,
            precision=result.posterior.precision,
        )
        for view_index, transform in enumerate(preprocessor.view_transforms)
        if transform.rank_transform is not None
    ]
    data = ChainData(
        operator=weighted_operator,
        root_weights=np.sqrt(sample_weights)[:, None],
        imputed_operator=result.operator,
        center=center,
        outcome_samplers=outcome_samplers,
        joint=settings.joint,
        rank_views=rank_views,
        n_removed=int(np.linalg.matrix_rank(nuisance)),
        subspaces=compute_view_subspaces(weighted_operator, result.posterior.precision, sampler.max_factors),
    )
    return SamplerSetup(sampler, data, result)


def _detect_bulk_views(variational: FactorPosterior, layout: ViewLayout) -> BoolArray:
    """Return whether each view's loadings are mostly bulk, as in real expression data, or mostly members.

    Loadings are compared by variance and not by count, because a large cohort also has dozens of weak cliques whose
    loadings are all members.
    """
    squares = variational.loadings**2
    member_variance = sum_by_view((squares * variational.support).sum(axis=0), layout.view_slices)
    return member_variance < sum_by_view(squares.sum(axis=0), layout.view_slices) / 2


def _detect_views_without_noise_level(operator: DataOperator) -> BoolArray:
    """Return whether all leading principal components of each view are significant, in the samples that have it.

    Copy numbers, for one, are mostly members and still have ever weaker factors.
    """
    flags = []
    for genes, has_view in zip(operator.layout.view_slices, operator.layout.presence.T, strict=True):
        view = DataOperator.from_dense(np.ascontiguousarray(operator.take_columns(genes)[has_view]))
        components = compute_principal_components(view, max(limit_components(view, MAX_TESTED_COMPONENTS), 1))
        flags.append(1 < len(components.variances) == components.n_significant)
    return np.array(flags)


def _build_gene_inputs(
    result: InferenceResult, sampler: Sampler, polygenic_prior: PolygenicPrior
) -> list[GeneEffectInputs | None]:
    """Prepare each task's direct effects and, for the views of full rank, its polygenic effects."""
    training = result.data
    n_tasks = training.targets.shape[1]
    if not (n_tasks and sampler.settings.joint and sampler.settings.direct_genes):
        return [None] * n_tasks
    operator = result.operator
    scores = operator.matmat(result.posterior.compute_score_weights().T)
    if not sampler.is_full_rank.any():
        return [GeneEffectInputs(operator, scores, None)] * n_tasks

    variances = polygenic_prior(result) * expand_to_features(sampler.is_full_rank, sampler.layout.view_slices)
    gene_inputs: list[GeneEffectInputs | None] = []
    for targets, task_variances in zip(training.targets.T, variances, strict=True):
        basis = fit_polygenic_basis(operator, task_variances, ObservationUnits(targets, training.groups).n_subjects)
        gene_inputs.append(GeneEffectInputs(operator, scores, basis))
    return gene_inputs


def _list_input_arrays(training: TrainingData, sampler: Sampler, data: ChainData) -> list[np.ndarray]:
    """List the arrays that, together with the settings, determine the draws."""
    return [
        data.imputed_operator.take_columns(np.arange(data.imputed_operator.n_features)),
        data.operator.n_missing,
        data.root_weights,
        data.operator.layout.presence,
        sampler.view_widths,
        sampler.gene_sds,
        np.array([rank_view.view_index for rank_view in data.rank_views]),
        training.targets,
        training.design,
        np.array(0 if training.groups is None else training.groups),
        *(task.polygenic_basis.directions for task in data.outcome_samplers if task.polygenic_basis is not None),
    ]


def _iterate_schedules(resolved_settings: dict[str, Any]) -> Iterator[SamplingSchedule]:
    """Yield schedules of increasing length, or only one if `n_draws` is set."""
    n_draws = resolved_settings["n_draws"] or INITIAL_DRAWS
    max_draws = resolved_settings["n_draws"] or MAX_DRAWS
    while True:
        yield SamplingSchedule(
            n_burnin=resolved_settings["n_burnin"],
            n_draws=n_draws,
            max_draws=max_draws,
            n_chains=resolved_settings["n_chains"],
            seed=resolved_settings["random_state"],
        )
        if n_draws == max_draws:
            return
        n_draws = min(10 * math.ceil(DRAW_GROWTH_FACTOR * n_draws / 10), max_draws)


def _build_traces(
    scalars: FloatArray,
    convergence_traces: dict[str, FloatArray],
    pooled: PooledPosterior,
    task_names: list[str],
    schedule: SamplingSchedule,
) -> ChainTraces:
    """Collect the traces that a model keeps: the `scalars`, the `convergence_traces`, and the largest weights."""
    traces = {name: scalars[:, :, column] for column, name in enumerate(SCALAR_NAMES)}
    traces |= convergence_traces

    loadings = pooled.factors.loadings
    task_weights = [task.score_weights + loadings @ task.feature_weights for task in pooled.tasks]
    weights = np.reshape(task_weights, (len(task_names), len(loadings)))
    for flat_index in np.argsort(-np.abs(weights), axis=None)[:N_TRACED_WEIGHTS]:
        task, factor = np.unravel_index(flat_index, weights.shape)
        draws = weights[task, factor] + pooled.tasks[task].deviations[:, 1 + factor]
        traces[f"weight of factor_{factor + 1} in {task_names[task]}"] = draws.reshape(schedule.n_chains, -1)

    values = np.stack(list(traces.values()), axis=2)
    r_hat, ess = compute_convergence_statistics(values)
    return ChainTraces(
        values=values,
        names=list(traces),
        must_converge=np.array([name in convergence_traces for name in traces]),
        r_hat=r_hat,
        ess=ess,
        chain_agreement=pooled.chain_agreement,
        n_draws=schedule.n_draws,
    )

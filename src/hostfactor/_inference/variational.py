"""Variational inference of the factors, by batch sweeps or by stochastic variational inference (SVI) on minibatches.

`fit_variational` is the entry point. Both methods feed sufficient statistics to one `VariationalFit`.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray, copy_array, sum_weighted_squares, take_along
from hostfactor._data.operator import DataOperator
from hostfactor._data.view import expand_to_features
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._formatting import format_items
from hostfactor._inference import InferenceResult
from hostfactor._inference.guided import describe_guides, guide_factors
from hostfactor._inference.initialization import (
    SampleMatrix,
    find_dominant_samples,
    fit_sample_weights,
    limit_components,
)
from hostfactor._inference.least_squares import FeatureRegressions
from hostfactor._inference.networks import fit_networks
from hostfactor._inference.observations import GaussianObservations, ObservationModel, select_observation_model
from hostfactor._inference.rotation import LKJ_POWER
from hostfactor._inference.start import find_initial_factors
from hostfactor._inference.stochastic import StepSchedule, StochasticVI, run_stochastic
from hostfactor._inference.sweep import (
    PROGRESS_STAGE,
    SufficientStatistics,
    VariationalState,
    compute_sufficient_statistics,
    hold_rotation,
    initialize_state,
    select_supported_factors,
    update_state,
)
from hostfactor._likelihoods import Likelihood
from hostfactor._model.posterior import FactorPosterior
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._progress import ProgressCallback, ignore_progress
from hostfactor._settings import OutcomeSettings

# A small sparse factor among the spare components takes this many sweeps to show its evidence. If most factors have
# a bulk, the sweeps hold their rotation and cannot separate such a factor, so pruning starts with the second sweep.
N_SWEEPS_BEFORE_PRUNING = 4
# The rotation drifts too little in this many sweeps to need the comparison with the start.
N_UNANCHORED_SWEEPS = 4
# Among factors with a bulk, a few fall below the threshold in every sweep. A fit may stop after a sweep that prunes up
# to this fraction of their number.
MAX_FINAL_PRUNED_FRACTION = 0.1
# Scoring against loadings that are extrapolated along their last step about halves the number of sweeps. It is not
# used while a rotation is held, which it would undo.
MOMENTUM = 0.8
# The sampling error of a loading changes the objective by 1/2, whereas `tol` grows with the samples. So up to this
# many sweeps over a large data set run until the optimization error is a twentieth of the sampling error.
MAX_REFINING_SWEEPS = 4
MAX_GAIN_PER_LOADING = 1 / 40
# Samples with a smaller weight are reported as outliers.
OUTLIER_WEIGHT = 1 / 3
OUTLIERS_CODE = "outlying_samples"


def fit_variational(
    data: TrainingData,
    settings: OutcomeSettings,
    rng: np.random.Generator,
    progress: ProgressCallback = ignore_progress,
) -> InferenceResult:
    """Fit the factors to a subsample that fits in memory, and then finish the fit on all of `data`."""
    rows = data.select_subsample_rows(rng)
    subsample = data if len(rows) == data.n_samples else data.take_rows(rows)
    subsample_operator = subsample.build_operator(settings.device, in_memory=True)
    fit = VariationalFit.from_training_data(subsample, subsample_operator, settings)

    # Beyond the subsample, there are too many samples for one outlier to matter.
    weights = np.ones(data.n_samples)
    weights[rows] = fit.weighting.weights
    # The unweighted mean is 0, so only the down-weighted samples contribute to the weighted mean.
    view_slices, presence = data.layout
    total_weights = expand_to_features(weights @ presence, view_slices)
    center = subsample_operator.rmatmat(weights[rows, None] - 1)[:, 0] / total_weights

    operator = None
    if settings.inference == "online":
        schedule = StepSchedule.from_settings(settings, data.n_samples, subsample.n_samples)
        minibatches = (
            (
                data.take_rows(batch).build_operator(settings.device).weight_rows(weights[batch], center),
                data.targets[batch],
            )
            for batch in schedule.iter_minibatches(rng)
        )
        converged = run_stochastic(StochasticVI(fit, subsample.targets), minibatches, schedule, progress)
    elif subsample is data:
        converged = run_batch(fit, fit.weighting.operator, data.targets, progress)
    else:
        converged = run_batch(fit, fit.weighting.operator, subsample.targets, progress, n_reserved_sweeps=1)
        operator = data.build_operator(settings.device)
        converged &= finish_batch(fit, operator.weight_rows(weights, center), data.targets, progress)
        operator.n_missing = fit.n_missing

    result = summarize_fit(
        fit, subsample, subsample_operator, converged=converged, weights=weights[rows], n_samples=data.n_samples
    )
    if subsample is data:
        return result
    result = replace(result, full_data=data, subsample_rows=rows)
    if not data.preprocessor.outcomes:
        return result
    operator = operator or data.build_operator(settings.device)
    return replace(result, full_operator=result.posterior.impute_operator(operator))


class VariationalFit:
    """A variational fit in progress, which is updated from one set of sufficient statistics after another.

    Parameters
    ----------
    operator : DataOperator
        The samples to initialize from: all of them, or a large enough subsample.
    targets : array of shape (N, T)
    likelihoods : sequence of Likelihood
        One per task. They are ignored unless `settings.joint` is true.
    settings : OutcomeSettings
    observations : ObservationModel, optional
        Gaussian by default. `operator` must hold its working response.
    feature_sds : array of shape (P,), optional
        The standard deviations before standardization, 1 by default.
    lkj_power : float
        The strength of the rotation's prior against correlated scores.

    Attributes
    ----------
    state : VariationalState
    samples : SampleMatrix
        `operator`, with its Gram matrices.
    weighting : RobustSampleWeights
        For the samples of `operator`.
    objective : list of float
        The objective after each update.
    n_missing : array of shape (P,)
        The number of missing values of each feature in the last update.
    """

    def __init__(
        self,
        operator: DataOperator,
        targets: FloatArray,
        likelihoods: Sequence[Likelihood],
        settings: OutcomeSettings,
        observations: ObservationModel | None = None,
        feature_sds: FloatArray | None = None,
        lkj_power: float = LKJ_POWER,
    ) -> None:
        self.settings = settings
        self._lkj_power = lkj_power
        self.has_fixed_rank = settings.n_factors is not None
        self._max_factors = settings.n_factors or settings.max_factors
        if not settings.joint:
            targets = targets[:, :0]
            likelihoods = []

        observations = observations or GaussianObservations(settings)
        self._feature_sds = np.ones(operator.n_features) if feature_sds is None else feature_sds
        n_components = settings.n_factors or limit_components(operator, settings.max_factors)
        self.samples = SampleMatrix.from_operator(operator)
        self.weighting = fit_sample_weights(self.samples, n_components, needs_all_components=self.has_fixed_rank)
        start = find_initial_factors(
            self.weighting,
            n_components,
            targets,
            observations=observations,
            feature_sds=self._feature_sds,
            use_all_components=self.has_fixed_rank,
            lkj_power=lkj_power,
        )
        self.state = initialize_state(
            start,
            targets,
            likelihoods,
            prior=TPBNPrior(settings),
            observations=observations,
            hyperparameters=settings,
        )
        self._started_at_max_factors = start.components.n_significant == self._max_factors
        is_mostly_held = 2 * start.has_bulk.sum() > len(start.has_bulk)
        self._n_sweeps_before_pruning = 1 if is_mostly_held else N_SWEEPS_BEFORE_PRUNING
        self._needs_rotation = not start.has_bulk.any()
        self._anchor = None if self._needs_rotation else start.least_squares.estimates
        self._regressions = start.least_squares.regressions
        self.objective: list[float] = []
        self.n_missing: FloatArray = np.zeros(operator.n_features)
        self._evidence: FloatArray = np.zeros(self.state.n_factors)

    @classmethod
    def from_training_data(
        cls, data: TrainingData, operator: DataOperator, settings: OutcomeSettings
    ) -> VariationalFit:
        """Initialize a fit with the observation model that `data` needs. `operator` is that of `data`, in memory."""
        observations = select_observation_model(data, settings)
        working_response = observations.compute_working_response(data, operator)
        preprocessor = data.preprocessor
        return cls(
            working_response,
            data.targets,
            preprocessor.likelihoods,
            settings,
            observations,
            feature_sds=preprocessor.feature_sds,
        )

    @property
    def reached_max_factors(self) -> bool:
        """Whether `max_factors` may have limited the number of factors."""
        if self.has_fixed_rank:
            return False
        n_factors = self.state.n_factors
        is_near_limit = self._started_at_max_factors and n_factors > 0.8 * self._max_factors
        return n_factors >= self._max_factors or is_near_limit

    @property
    def has_started_pruning(self) -> bool:
        """Whether the last update was late enough to prune the unsupported factors."""
        return len(self.objective) > self._n_sweeps_before_pruning

    def compute_statistics(self, operator: DataOperator, targets: FloatArray) -> SufficientStatistics:
        """Take the local step, a pass over the samples of `operator`."""
        hold_rotation(
            self.state, self._regressions, self._anchor if len(self.objective) >= N_UNANCHORED_SWEEPS else None
        )
        return compute_sufficient_statistics(operator, targets, self.state)

    def update(self, statistics: SufficientStatistics) -> IndexArray:
        """Take the global step and prune some unsupported factors. Returns the indices of the remaining factors."""
        result = update_state(self.state, statistics, self.settings)
        self.objective.append(result.objective)
        self.n_missing = statistics.n_missing
        self._evidence = result.evidence
        self._regressions = result.regressions
        if self.has_fixed_rank or not self.has_started_pruning:
            return np.arange(len(result.evidence))

        factors = select_supported_factors(result, self.state, self._max_factors)
        if len(factors) < len(result.evidence):
            self.state.keep_factors(factors)
            self._evidence = result.evidence[factors]
            self._regressions = result.regressions.select_factors(factors)
            self._anchor = None if self._anchor is None else take_along(self._anchor, factors)
        return factors

    def compute_posterior(self) -> FactorPosterior:
        """Compute the networks from the statistics of the last update."""
        state, regressions = self._copy_best_factors()
        return fit_networks(
            state, regressions, self._feature_sds, needs_rotation=self._needs_rotation, lkj_power=self._lkj_power
        ).to_canonical_form()

    def _copy_best_factors(self) -> tuple[VariationalState, FeatureRegressions]:
        """Copy the state with at most `max_factors` factors. A fit that stopped early may have more, from its seeds."""
        factors = np.sort(np.argsort(-self._evidence)[: self._max_factors])
        state = copy(self.state)
        state.keep_factors(factors)
        return state, self._regressions.select_factors(factors)


def run_batch(
    fit: VariationalFit,
    operator: DataOperator,
    targets: FloatArray,
    progress: ProgressCallback = ignore_progress,
    *,
    n_reserved_sweeps: int = 0,
) -> bool:
    """Sweep until the objective and the number of factors converge, and return whether they did.

    The sweeps stop in any case when only `n_reserved_sweeps` of the `max_iter` remain.
    """
    targets = operator.to_device(targets)
    tolerance = fit.settings.tol * operator.n_samples * operator.n_features
    state = fit.state
    holds_rotation = state.has_bulk.any()
    previous_loadings = None
    improvement = np.inf
    converged = False
    while not converged and len(fit.objective) < fit.settings.max_iter - n_reserved_sweeps:
        n_factors = state.n_factors
        if not holds_rotation:
            current_loadings = copy_array(state.loadings)
            if previous_loadings is not None and improvement > 0:
                # Add MOMENTUM × (current − previous) without allocating another K x P array.
                previous_loadings -= current_loadings
                previous_loadings *= MOMENTUM
                state.loadings -= previous_loadings
            previous_loadings = current_loadings

        factors = fit.update(fit.compute_statistics(operator, targets))
        n_sweeps = len(fit.objective)
        improvement = fit.objective[-1] - fit.objective[-2] if n_sweeps > 1 else np.inf
        n_pruned = n_factors - len(factors)
        if n_pruned and previous_loadings is not None:
            previous_loadings = take_along(previous_loadings, factors)
        n_with_bulk = int(state.has_bulk.sum())
        if fit.has_started_pruning and n_pruned <= MAX_FINAL_PRUNED_FRACTION * n_with_bulk:
            # Holding the rotation can lower the objective, and further sweeps would then gain nothing.
            change = improvement if holds_rotation else abs(improvement)
            # Each factor with a bulk raises the objective in every sweep, by adapting its scores to that bulk, while
            # its network gets no better. So the tolerance applies once per such factor.
            converged = bool(change <= tolerance * max(n_with_bulk, 1))
        progress(PROGRESS_STAGE, n_sweeps, None)
    return converged


def finish_batch(
    fit: VariationalFit, operator: DataOperator, targets: FloatArray, progress: ProgressCallback = ignore_progress
) -> bool:
    """Continue a fit that has converged on a subsample by sweeps over all samples. Returns whether these converged.

    The sweeps converge linearly, at a rate that equals the fraction of missing information (Dempster et al. 1977). So
    one sweep predicts the gain of the next, which saves the pass that would only confirm convergence.
    """
    targets = operator.to_device(targets)
    state = fit.state
    n_subsample_sweeps = len(fit.objective)
    # The objective is a sum over the samples, so the earlier values are extrapolated to keep the trace comparable.
    fit.objective = [value * operator.n_samples / fit.weighting.operator.n_samples for value in fit.objective]
    while len(fit.objective) < fit.settings.max_iter:
        statistics = fit.compute_statistics(operator, targets)
        previous_loadings = copy_array(state.loadings)
        factors = fit.update(statistics)
        progress(PROGRESS_STAGE, len(fit.objective), None)

        step = state.loadings - take_along(previous_loadings, factors)
        gains = operator.n_samples / 2 * sum_weighted_squares(step, state.precision)
        score_variances = statistics.scores.covariance.diagonal() / statistics.scores.gram.diagonal()
        missing_fraction = statistics.n_missing.mean() / operator.n_samples
        rates = np.minimum(score_variances[factors] + missing_fraction, 1)
        n_pruned = len(score_variances) - len(factors)
        tolerance = fit.settings.tol * operator.n_samples * operator.n_features
        if len(fit.objective) - n_subsample_sweeps < MAX_REFINING_SWEEPS:
            tolerance = min(tolerance, MAX_GAIN_PER_LOADING * state.n_factors * operator.n_features)
        if n_pruned <= MAX_FINAL_PRUNED_FRACTION * state.has_bulk.sum() and gains @ rates**2 <= tolerance:
            return True
    return False


def summarize_fit(
    fit: VariationalFit,
    data: TrainingData,
    operator: DataOperator,
    *,
    converged: bool,
    weights: FloatArray,
    n_samples: int,
) -> InferenceResult:
    """Compute the networks, remove those that one sample dominates, and report outliers and non-convergence.

    `data` holds the samples that are in memory, and `operator` and `weights` are theirs. `n_samples` counts all samples
    of the fit.
    """
    guided = guide_factors(
        fit.compute_posterior(),
        data,
        operator,
        weights=weights,
        weighting=fit.weighting,
        observations=fit.state.observations,
        settings=fit.settings,
    )
    posterior = fit.state.observations.adjust_posterior(guided.posterior, operator.layout.view_slices)
    operator = posterior.impute_operator(operator)
    weighted_scores = operator.weight_rows(weights, fit.weighting.center).matmat(posterior.compute_score_weights().T)
    # A known network is real even if only one sample expresses it.
    dominant_samples = np.where(posterior.is_guided, -1, find_dominant_samples(weighted_scores))
    if not fit.has_fixed_rank:
        posterior = posterior.select_factors(np.flatnonzero(dominant_samples < 0))

    diagnostics = describe_guides(posterior, guided.knowledge, fit.settings)
    outliers = np.union1d(np.flatnonzero(weights < OUTLIER_WEIGHT), dominant_samples[dominant_samples >= 0])
    if outliers.size:
        diagnostics.append(_describe_outliers(data, outliers, weights))
    if not converged:
        diagnostics.append(_describe_non_convergence(fit))
    return InferenceResult(
        posterior=posterior,
        data=data,
        operator=operator,
        samples=fit.samples,
        n_samples=n_samples,
        objective=np.array(fit.objective),
        converged=converged,
        reached_max_factors=fit.reached_max_factors,
        diagnostics=diagnostics,
        atlas=guided.atlas,
    )


def _describe_outliers(data: TrainingData, outliers: IndexArray, weights: FloatArray) -> Diagnostic:
    sample_ids = np.array(data.views[0].get_sample_ids(outliers))[np.argsort(weights[outliers], kind="stable")]
    return make_info(
        OUTLIERS_CODE,
        f"{len(outliers):,} of {len(weights):,} samples are outliers, and were prevented from forming networks by "
        f"themselves. Check their quality. From the most extreme: {format_items(sample_ids, 20)}.",
        sample_ids=sample_ids,
        n_samples=len(weights),
    )


def _describe_non_convergence(fit: VariationalFit) -> Diagnostic:
    is_stochastic = fit.settings.inference == "online"
    unit = "steps" if is_stochastic else "sweeps"
    setting = "n_epochs" if is_stochastic else "max_iter"
    return make_warning(
        "not_converged",
        f"The fit did not converge in {len(fit.objective)} {unit}. Raise {setting}.",
        n_iterations=len(fit.objective),
    )

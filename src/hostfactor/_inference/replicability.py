"""Split-half replicability: refit the factors in two halves of the subjects, and match each network in both."""

from functools import partial

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.groups import assign_folds
from hostfactor._inference.initialization import SampleMatrix, fit_sample_weights, limit_components
from hostfactor._inference.networks import approximate_network_loadings
from hostfactor._inference.observations import RankObservations, select_observation_model
from hostfactor._inference.start import N_SPARE_COMPONENTS, IterationLimits, find_initial_factors
from hostfactor._outcomes import compute_strata
from hostfactor._parallel import run_in_threads
from hostfactor._preprocessing.preprocessor import TrainingData
from hostfactor._preprocessing.quality_control import MIN_SAMPLES
from hostfactor._priors.tpbn import TPBNPrior
from hostfactor._settings import Settings

# Unweighted components and a short rotation predict the agreement with new samples as well as a whole fit does.
HALF_LIMITS = IterationLimits(precision_rounds=0, final_varimax_iterations=12, varimax_iterations=8, oblique_steps=6)


def fit_split_halves(data: TrainingData, samples: SampleMatrix, settings: Settings, n_factors: int) -> list[FloatArray]:
    """Fit unsupervised loadings, on the log scale, in each half of the subjects; none if a half would be too small.

    `samples` is the matrix of `data`. A half takes only its rows, and none of the whole fit's weights, subspace or
    rotation, which would inflate the agreement. The split is the same for every `random_state`.
    """
    strata = compute_strata(data.preprocessor.outcomes, data.targets)
    folds = assign_folds(strata, data.groups, 2, np.random.default_rng(0))
    if np.bincount(folds, minlength=2).min() < MIN_SAMPLES:
        return []
    fit_half = partial(_fit_half_loadings, data, samples, settings, n_factors + N_SPARE_COMPONENTS)
    tasks = [partial(fit_half, np.flatnonzero(folds == fold)) for fold in (0, 1)]
    # A new thread would create its own handles of the GPU's libraries.
    return [task() for task in tasks] if samples.operator.is_on_device else list(run_in_threads(tasks))


def compute_replicability(
    loadings: FloatArray, half_loadings: list[FloatArray], is_guided: BoolArray | None = None
) -> FloatArray:
    """Compute each factor's best absolute correlation with a factor of each half, and take their geometric mean.

    The halves are fitted without the atlas and the gene sets, which they would otherwise only repeat. So they may mix
    factors that the prior separates, and a factor that `is_guided` takes its multiple correlation with a half instead.
    The result is NaN if `half_loadings` is empty.
    """
    if not half_loadings:
        return np.full(len(loadings), np.nan)
    normalized = _normalize_rows(loadings)
    first, second = (_match_factors(normalized, _normalize_rows(half), is_guided) for half in half_loadings)
    return np.sqrt(first * second).clip(0, 1)


def _match_factors(normalized: FloatArray, half: FloatArray, is_guided: BoolArray | None) -> FloatArray:
    correlations = normalized @ half.T
    best = np.abs(correlations).max(axis=1, initial=0)
    if is_guided is not None and is_guided.any():
        coefficients = correlations[is_guided] @ np.linalg.pinv(half @ half.T, hermitian=True, rtol=1e-5)
        best[is_guided] = np.sqrt(np.vecdot(coefficients, correlations[is_guided]).clip(0))
    return best


def _fit_half_loadings(
    data: TrainingData, samples: SampleMatrix, settings: Settings, max_factors: int, rows: IndexArray
) -> FloatArray:
    observations = select_observation_model(data, settings)
    if isinstance(observations, RankObservations):
        # The whole fit's working response contains the factors of a model of all samples.
        half_data = data.take_rows(rows)
        response = observations.compute_working_response(
            half_data, half_data.build_operator(settings.device, in_memory=True)
        )
        half = SampleMatrix.from_operator(response)
    else:
        half = samples.take_rows(rows)
    n_components = limit_components(half.operator, max_factors)
    feature_sds = data.preprocessor.feature_sds
    start = find_initial_factors(
        fit_sample_weights(half, n_components),
        n_components,
        np.zeros((len(rows), 0)),
        observations=observations,
        feature_sds=feature_sds,
        may_defer_rotation=False,
        limits=HALF_LIMITS,
    )
    return approximate_network_loadings(start, TPBNPrior(settings)) * feature_sds.astype(np.float32)


def _normalize_rows(loadings: FloatArray) -> FloatArray:
    """Center each row and scale it to unit norm, so that products of rows are correlations."""
    centered = loadings - loadings.mean(axis=1, keepdims=True)
    return centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), np.float32(1e-30))

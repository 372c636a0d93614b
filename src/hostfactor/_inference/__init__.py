"""Inference of the factors by variational Bayes or Gibbs sampling, and the result type that both return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.operator import DataOperator
from hostfactor._diagnostics import Diagnostic
from hostfactor._model.atlas import Atlas
from hostfactor._model.fitted_model import ChainTraces, IBPSummary
from hostfactor._model.posterior import FactorPosterior
from hostfactor._preprocessing.preprocessor import TrainingData

if TYPE_CHECKING:
    # It imports numba, which a prediction does not need.
    from hostfactor._inference.initialization import SampleMatrix


class TaskPosterior(NamedTuple):
    """The sampled posterior of one task's η, whose mean is intercept + score_weights · s + feature_weights · x.

    Attributes
    ----------
    intercept : array of shape (1,)
    score_weights : array of shape (K,)
    feature_weights : array of shape (P,)
    deviations : array of shape (n_draws, 1 + K + G)
        Each draw's deviation from the mean, as coefficients of 1, the scores and the residuals of G features. The
        chains are concatenated.
    features : array of shape (G,)
        The indices of those features.
    variance : array of shape (n_draws,)
        The variance of a sample's true η around each draw's η.
    noise_variance : array of shape (n_draws,)
        The variance of a continuous target around the true η.
    eta_variance : float
        The variance by which the mean η is attenuated: that of a typical sample's η over the draws and its scores.
    """

    intercept: FloatArray
    score_weights: FloatArray
    feature_weights: FloatArray
    deviations: FloatArray
    features: IndexArray
    variance: FloatArray
    noise_variance: FloatArray
    eta_variance: float


class GibbsResult(NamedTuple):
    """The results that only Gibbs sampling yields. The two arrays are as in `PosteriorUncertainty`."""

    tasks: list[TaskPosterior]
    membership: FloatArray
    score_variance: FloatArray
    traces: ChainTraces
    ibp: IBPSummary | None


@dataclass(frozen=True, kw_only=True)
class InferenceResult:
    """The posterior of the factors, with the data that the outcome model is then fitted to.

    Attributes
    ----------
    posterior : FactorPosterior
    data : TrainingData
        The samples that are held in memory: all of them, or a subsample of a large data set.
    operator : DataOperator
        The operator of `data`, with missing values and absent views imputed.
    samples : SampleMatrix
        The matrix that the fit started from, which the half fits take their rows from.
    n_samples : int
        The number of samples that the factors were fitted to.
    objective : array
        The objective after each sweep.
    converged : bool
    reached_max_factors : bool
        Whether `max_factors` may have limited the number of factors.
    diagnostics : list of Diagnostic
    atlas : Atlas, optional
        All networks of the atlas, with a column per modeled feature, if the data support any of them.
    gibbs : GibbsResult, optional
    full_data : TrainingData, optional
        All samples, if `data` is a subsample.
    full_operator : DataOperator, optional
        The operator of `full_data`, imputed like `operator`, if there are outcomes. It shares the sweeps' chunks.
    subsample_rows : array, optional
        The rows of `data` in `full_data`.
    """

    posterior: FactorPosterior
    data: TrainingData
    operator: DataOperator
    samples: SampleMatrix
    n_samples: int
    objective: FloatArray
    converged: bool
    reached_max_factors: bool
    diagnostics: list[Diagnostic]
    atlas: Atlas | None = None
    gibbs: GibbsResult | None = None
    full_data: TrainingData | None = None
    full_operator: DataOperator | None = None
    subsample_rows: IndexArray | None = None

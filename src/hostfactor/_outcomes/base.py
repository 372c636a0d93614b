"""The interface of an outcome type, and its simplest implementation, the continuous outcome."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.metadata import CONTINUOUS, MetadataColumn
from hostfactor._data.numbers import NumberFormat
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._likelihoods import GaussianLikelihood, Likelihood

# The calibration slope has a gamma prior with this shape and a rate of 1, whose mode is 1. The slope is therefore
# positive, and calibration preserves the ranking of the samples.
SLOPE_PRIOR_SHAPE = 2.0
SLOPE_BOUNDS = (1e-3, 30.0)
# A continuous outcome is stratified into this many quantile bins.
N_CONTINUOUS_STRATA = 4


class ScoreScaling(NamedTuple):
    """The affine map from the linear predictor η to the reported score, offset + scale × η."""

    offset: float
    scale: float


@dataclass(frozen=True)
class Outcome(ABC):
    """An outcome, modeled as one or more tasks that each have a linear predictor η.

    In all methods, `eta` and `variance` have a row per sample and a column per task of this outcome. The fields of a
    subclass are saved with a model, by name.

    Attributes
    ----------
    kind : str
        Identifies the type in a `MetadataColumn`, in a saved model, and in the registries of metrics and charts.
    uses_head_setting : bool
        Whether the `head` setting selects the likelihood.
    """

    name: str

    kind: ClassVar[str]
    uses_head_setting: ClassVar[bool] = False

    # Encoding

    @classmethod
    @abstractmethod
    def from_column(cls, column: MetadataColumn, head: str) -> Self:
        """Fit the encoding to the training labels, of which at least one must be observed."""

    @property
    def column_names(self) -> list[str]:
        """The sample metadata columns that contain the labels."""
        return [self.name]

    def parse_labels(self, cells: Mapping[str, Sequence[Any]]) -> MetadataColumn:
        """Parse new samples' labels in the same way as in training. `cells` has an entry for each of `column_names`."""
        return MetadataColumn.from_values(self.name, cells[self.name], self.kind)

    def format_labels(self, column: MetadataColumn) -> dict[str, list[Any]]:
        """Convert parsed labels to table columns, one for each of `column_names`."""
        return {self.name: column.values}

    @property
    def task_names(self) -> list[str]:
        return [self.name]

    @abstractmethod
    def encode_targets(self, column: MetadataColumn) -> FloatArray:
        """Encode the labels with a column per task, and NaN for a missing label."""

    def to_association_column(self, column: MetadataColumn) -> MetadataColumn:
        """Convert the labels to a categorical or continuous column, for measuring associations with them."""
        return column

    def compute_strata(self, targets: FloatArray) -> FloatArray:
        """Compute a row per sample for stratified splitting. Equal rows form a stratum."""
        return targets

    def get_stratification_label(self, value: Any) -> Any:
        """Return the label that both training and test sets need for `value` to be evaluated, or None."""
        return self.name

    # Likelihood

    @property
    @abstractmethod
    def likelihood(self) -> Likelihood:
        """The likelihood of each task."""

    def calibrate(self, targets: FloatArray, eta: FloatArray, weights: FloatArray) -> Self:
        """Return a copy that is calibrated on the labeled samples' out-of-fold `eta`, if the likelihood needs that."""
        return self

    # Prediction

    @property
    def score_scaling(self) -> ScoreScaling:
        return ScoreScaling(0.0, 1.0)

    @property
    def estimate_names(self) -> list[str]:
        return [self.name]

    def predict_estimates(self, eta: FloatArray, variance: FloatArray) -> FloatArray:
        """Predict the numeric outputs, such as class probabilities, with a column for each of `estimate_names`."""
        offset, scale = self.score_scaling
        return offset + scale * eta

    def predict(self, eta: FloatArray, variance: FloatArray) -> np.ndarray:
        """Predict one value or label per sample."""
        return self.predict_estimates(eta, variance)[:, 0]

    def predict_columns(self, eta: FloatArray, variance: FloatArray) -> dict[str, Any]:
        """Predict this outcome's columns of the prediction table."""
        estimates = dict(zip(self.estimate_names, self.predict_estimates(eta, variance).T, strict=True))
        return {self.name: self.predict(eta, variance)} | estimates


@dataclass(frozen=True)
class ContinuousOutcome(Outcome):
    """A real-valued outcome, modeled as one standardized task with a Gaussian likelihood."""

    mean: float
    sd: float
    number_format: NumberFormat = field(default_factory=NumberFormat)

    kind = CONTINUOUS

    @classmethod
    def from_column(cls, column: MetadataColumn, head: str) -> Self:
        values = column.observed_values
        if len(set(values)) == 1:
            raise InputError(
                f"Outcome {column.name!r} has only one value, {format_items(values[:1])}; at least 2 are needed."
            )
        return cls(column.name, float(np.mean(values)), float(np.std(values)), number_format=column.number_format)

    def parse_labels(self, cells: Mapping[str, Sequence[Any]]) -> MetadataColumn:
        return MetadataColumn.from_values(self.name, cells[self.name], CONTINUOUS, self.number_format)

    def encode_targets(self, column: MetadataColumn) -> FloatArray:
        return (np.array(column.values, float)[:, None] - self.mean) / self.sd

    def compute_strata(self, targets: FloatArray) -> FloatArray:
        observed = targets[~np.isnan(targets)]
        if len(np.unique(observed)) <= N_CONTINUOUS_STRATA:
            return targets
        edges = np.quantile(observed, np.arange(1, N_CONTINUOUS_STRATA) / N_CONTINUOUS_STRATA)
        return np.where(np.isnan(targets), np.nan, np.searchsorted(edges, targets))

    @property
    def likelihood(self) -> GaussianLikelihood:
        return GaussianLikelihood()

    @property
    def score_scaling(self) -> ScoreScaling:
        return ScoreScaling(self.mean, self.sd)


def fit_calibration_slope(log_likelihood: Callable[[float], float]) -> float:
    """Find the maximum a posteriori multiplier of η, given the `log_likelihood` of each multiplier."""
    from scipy.optimize import minimize_scalar  # Prediction does not need this slow import.

    def compute_loss(log_slope: float) -> float:
        slope = np.exp(log_slope)
        return slope - (SLOPE_PRIOR_SHAPE - 1) * log_slope - log_likelihood(slope)

    result = minimize_scalar(compute_loss, bounds=np.log(SLOPE_BOUNDS), options={"xatol": 1e-4})
    return float(np.exp(result.x))

"""The design matrix of the covariates, their effects on the genes, and their confounding with the outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import FloatArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import MetadataColumn, format_level
from hostfactor._data.name_matching import format_cell, get_label_key
from hostfactor._data.numbers import NumberFormat
from hostfactor._data.operator import DataOperator
from hostfactor._data.operator_chunks import OperatorChunk
from hostfactor._diagnostics import Diagnostic, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_items

# A covariate is reported as confounded if it significantly explains more than this fraction of a task's variance.
CONFOUNDING_R2 = 0.1
# The lower bound of a gene's residual sd. It keeps the rounding error of a fully explained gene from being amplified.
MIN_RESIDUAL_SD = 0.05


@dataclass(frozen=True)
class CovariateEncoder:
    """Standardizes a continuous covariate as one design column, or one-hot encodes and centers a categorical one."""

    name: str
    levels: list[str]  # Empty for a continuous covariate.
    mean: FloatArray
    sd: FloatArray
    number_format: NumberFormat = field(default_factory=NumberFormat)

    @classmethod
    def fit(cls, column: MetadataColumn) -> CovariateEncoder:
        observed = column.observed_values
        if not observed:
            raise InputError(f"Covariate {column.name!r} has no values.")
        if not column.levels:
            return cls(
                name=column.name,
                levels=[],
                mean=np.array([np.mean(observed)]),
                sd=np.array([np.std(observed) or 1.0]),
                number_format=column.number_format,
            )
        levels, counts = np.unique(observed, return_counts=True)
        if len(levels) > max(2, len(observed) / 2):
            raise InputError(
                f"Covariate {column.name!r} has {len(levels):,} levels among {len(observed):,} samples: "
                f"{format_items(levels)}. Adjusting for it would leave too little variation to fit."
            )
        return cls(
            name=column.name,
            levels=levels.tolist(),
            mean=counts / len(observed),
            sd=np.full(len(levels), 0.5),
            number_format=column.number_format,
        )

    def transform(self, values: Sequence[Any]) -> FloatArray:
        """Encode `values` as design columns, with NaN for a missing value or a level that was not in training."""
        encoded = self._encode_one_hot(values) if self.levels else self.number_format.parse(self.name, values)[:, None]
        return (encoded - self.mean) / self.sd

    def _encode_one_hot(self, values: Sequence[Any]) -> FloatArray:
        codes_by_key = {get_label_key(level): code for code, level in enumerate(self.levels)}
        # Each value is looked up alone. A marker of a missing value is not among the levels.
        codes = [codes_by_key.get(get_label_key(format_level(format_cell(value))), -1) for value in values]
        # The code -1 selects the last row.
        encodings = np.vstack([np.eye(len(codes_by_key)), np.full(len(codes_by_key), np.nan)])
        return encodings[codes]


def build_design_matrix(encoders: list[CovariateEncoder], dataset: Dataset) -> FloatArray:
    """Build the N x C design matrix of the covariates of `dataset`, with missing values imputed by the mean."""
    design_columns: list[FloatArray] = [np.zeros((dataset.n_samples, 0))]
    for encoder, column in zip(encoders, dataset.covariates, strict=True):
        design_columns.append(encoder.transform(column.values))
    return np.nan_to_num(np.hstack(design_columns))


class CovariateRegression(NamedTuple):
    """The least-squares regression of the standardized genes on the covariates."""

    effects: FloatArray  # C x P, in units of `residual_sd`.
    residual_sd: FloatArray
    intercepts: FloatArray  # Nonzero only in a view that some samples lack.


def fit_covariate_effects(operator: DataOperator, design: FloatArray) -> CovariateRegression:
    """Regress each column of `operator` on `design`, over the samples that have its view."""
    cross, squares = operator.sum_chunks(_compute_chunk_statistics, design)
    n_observed = operator.n_observed
    effects = np.zeros(cross.shape)
    intercepts = np.zeros(operator.n_features)
    for columns, present_mask in zip(operator.layout.view_slices, operator.layout.presence.T, strict=True):
        design_mean = design[present_mask].mean(axis=0)
        centered = design[present_mask] - design_mean
        inverse_gram = np.linalg.pinv(centered.T @ centered, rcond=1e-10, hermitian=True)
        effects[:, columns] = inverse_gram @ cross[:, columns] * len(centered) / n_observed[columns]
        intercepts[columns] = -design_mean @ effects[:, columns]
    residual_variance = (squares - np.sum(effects * cross, axis=0)) / n_observed
    residual_sd = np.sqrt(np.maximum(residual_variance, MIN_RESIDUAL_SD**2))
    return CovariateRegression((effects / residual_sd).astype(np.float32), residual_sd, intercepts)


def _compute_chunk_statistics(chunk: OperatorChunk, design: FloatArray) -> tuple[FloatArray, FloatArray]:
    return chunk.rmatmat(design).T, chunk.sum_feature_squares()


def detect_confounding(covariate: MetadataColumn, task_names: list[str], targets: FloatArray) -> list[Diagnostic]:
    """Warn if `covariate` explains more than `CONFOUNDING_R2` of the variance of a column of `targets`."""
    r2_per_task = []
    for target in targets.T:
        labeled_rows = np.flatnonzero(~np.isnan(target))
        explained = covariate.take_rows(labeled_rows).compute_explained_variance(target[labeled_rows, None])
        r2_per_task.append(explained.adjusted_r2.item() if explained.is_significant.item() else 0.0)
    max_r2 = max(r2_per_task, default=0.0)
    if max_r2 <= CONFOUNDING_R2:
        return []
    task_name = task_names[int(np.argmax(r2_per_task))]
    message = (
        f"{covariate.name!r} is confounded with {task_name!r}: it explains {max_r2:.0%} of its variance. The model is "
        "fitted only to the variation that this covariate does not explain."
    )
    return [make_warning("confounded_covariate", message, covariate=covariate.name, task=task_name, r2=max_r2)]

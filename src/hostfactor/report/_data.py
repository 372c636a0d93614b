"""The data from which a fit's report is built, and the ranking of its networks."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self

import numpy as np
import pandas as pd

from hostfactor import __version__
from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._associations.analysis import FeatureValues
from hostfactor._associations.results import Associations, OutcomeAssociations
from hostfactor._associations.samples import select_balanced_rows
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._data.values import DenseOrSparse, compute_row_means, iter_row_batches
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._evaluation import Metrics
from hostfactor._formatting import format_items, join_words
from hostfactor._model import tables
from hostfactor._model.alignment import iterate_cohorts
from hostfactor._model.drivers import build_driver_columns
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.prediction import Prediction
from hostfactor._outcomes import Outcome
from hostfactor.interpretation._flags import (
    FactorFlag,
    flag_background_factors,
    flag_confounded_factors,
    flag_library_size_factors,
    flag_outlier_factors,
)
from hostfactor.plotting._names import N_LEADING_FACTORS, NamedModel
from hostfactor.plotting._score_charts import group_samples

# A network that carries this fraction of a prediction is presented too, whatever its test, kind and replicability.
MIN_PROMINENT_FRACTION = 0.1
# A notice about more networks gives only their number.
MAX_LISTED_NETWORKS = 8
# The number of samples for which gene values are stored.
MAX_GENE_VALUE_SAMPLES = 1000
# Standardized gene values are clipped to this magnitude, so that they are finite in half precision.
MAX_STANDARDIZED_VALUE = 1000

GROUP_COLUMN_NAME = "subject or group"


def get_installed_versions() -> dict[str, str]:
    """Return the versions of hostfactor, Python and the numerical libraries."""
    library_versions = {name: version(name) for name in ("numpy", "numba", "pandas", "scipy")}
    return {"hostfactor": __version__, "python": platform.python_version(), **library_versions}


@dataclass(frozen=True, kw_only=True)
class SampleDetails:
    """What a report needs to know about the training samples, which a fitted model does not store.

    Attributes
    ----------
    ids : list of str
    outcomes, covariates, predictors : list of MetadataColumn
    annotations : list of MetadataColumn
        The remaining columns of the sample metadata, including the cohorts.
    groups, cohorts : list or None
    library_size : MetadataColumn
        The log2 of each sample's total or, if the values are already logarithms, their mean.
    study_name : str
    fitted_predictions : dict
        The columns of the model's in-sample predictions.
    """

    ids: list[str]
    outcomes: list[MetadataColumn]
    covariates: list[MetadataColumn]
    predictors: list[MetadataColumn]
    annotations: list[MetadataColumn]
    groups: list[Any] | None
    cohorts: list[str] | None
    library_size: MetadataColumn
    study_name: str
    fitted_predictions: dict[str, list[Any]]

    @classmethod
    def from_dataset(cls, dataset: Dataset, model: FittedModel, prediction: Prediction | None, study_name: str) -> Self:
        """Collect the details of the samples to which `model` was fitted."""
        fitted_predictions = {}
        if prediction is not None:
            table = tables.build_prediction_table(model, prediction)
            table = table.assign(**build_driver_columns(model, prediction))
            fitted_predictions = {name: column.tolist() for name, column in table.items()}
        annotations = list(dataset.annotations)
        column_names = {column.name for column in dataset.model_columns + annotations}
        if dataset.cohorts is not None and dataset.cohorts.name not in column_names:
            annotations.append(dataset.cohorts)
        return cls(
            ids=dataset.get_sample_ids(),
            outcomes=dataset.outcomes,
            covariates=dataset.covariates,
            predictors=dataset.predictors,
            annotations=annotations,
            groups=dataset.groups,
            cohorts=_list_cohorts(dataset, model),
            library_size=_compute_library_size(dataset, model),
            study_name=study_name,
            fitted_predictions=fitted_predictions,
        )


def _list_cohorts(dataset: Dataset, model: FittedModel) -> list[str] | None:
    """Return each sample's cohort, which for the training samples defaults to that in the fit."""
    if dataset.cohorts is not None:
        return list(map(str, dataset.cohorts.values))
    structure = model.fit_record.sample_structure
    if structure is None or structure.cohorts is None or not structure.has_samples(dataset.get_sample_ids()):
        return None
    names = sorted(cohort.name for cohort in model.cohorts)
    return [names[code] for code in structure.cohorts]


def _compute_library_size(dataset: Dataset, model: FittedModel) -> MetadataColumn:
    """Compute the log2 library size of each sample in the first view, or its mean if the values are logarithms.

    Cohorts have their own scales, so each is computed with its own transform, and centered.
    """
    sizes = np.full(dataset.n_samples, np.nan)
    name = "mean expression"
    for cohort in iterate_cohorts(model, dataset):
        transform = cohort.model.views[0]
        view = transform.clean_view(cohort.dataset.views[0])
        cohort_sizes = np.concatenate(list(view.to_chunks().map(_compute_sample_means)))
        if transform.log_transform.scale != "log":
            name = "library size"
            cohort_sizes = np.log2(np.maximum(cohort_sizes * view.n_genes, 1e-30))
        # The mean of ranks, fractions or compositions does not reflect the amount of input material.
        if transform.is_abundance and not np.isnan(cohort_sizes).all():
            sizes[cohort.rows] = cohort_sizes - (0 if dataset.cohorts is None else np.nanmean(cohort_sizes))
    return MetadataColumn(name, [None if np.isnan(size) else size for size in sizes.tolist()], CONTINUOUS)


def _compute_sample_means(chunk: DenseOrSparse) -> FloatArray:
    return np.concatenate([compute_row_means(batch, default=np.nan) for _, batch in iter_row_batches(chunk)])


@dataclass(frozen=True)
class GeneValues:
    """The expression of the modeled genes in a subsample, for the heat map and the gene search.

    Attributes
    ----------
    rows : array of shape (n_subsample,)
        The indices of the subsample among all samples.
    standardized : float16 array of shape (n_subsample, P)
        NaN where a value is missing.
    """

    rows: IndexArray
    standardized: FloatArray

    @classmethod
    def from_features(cls, model: FittedModel, dataset: Dataset, values: FeatureValues) -> Self:
        """Take a subsample of the gene values that were tested."""
        indices = select_balanced_rows(model, dataset.take_rows(values.gene_rows), MAX_GENE_VALUE_SAMPLES)
        standardized = values.gene_values[indices] / model.gene_sds.astype(np.float32)
        standardized = standardized.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
        return cls(values.gene_rows[indices], standardized.astype(np.float16))


def round_percentages(fractions: Sequence[float]) -> list[int]:
    """Round to whole percentages that keep their sum, by the largest remainder method."""
    percentages = 100 * np.array(fractions, float)
    rounded = np.floor(percentages).astype(int)
    n_raised = round(percentages.sum()) - rounded.sum()
    rounded[np.argsort(rounded - percentages, kind="stable")[:n_raised]] += 1
    return rounded.tolist()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ReportData(NamedModel):
    """The inputs of a fit's report, and the quantities that several sections derive from them.

    Attributes
    ----------
    samples : SampleDetails
    scores : array of shape (N, K)
    fit_messages : list of str
        The messages of the diagnostics from reading, fitting and cross-validation.
    metrics : dict
        The cross-validated metrics by outcome name, or empty without a cross-validation.
    held_out_predictions : DataFrame or None
        The cross-validated predictions, with one row per sample.
    gene_values : GeneValues or None
        None if the results directory lacks them, as those of version 0.1 do.
    associations : Associations or None
        None if the results directory lacks them, or if the values of a covariate or predictor are not available.
    versions : dict
        The versions of the software that fitted the model.
    """

    samples: SampleDetails
    scores: FloatArray
    fit_messages: list[str]
    metrics: dict[str, Metrics]
    held_out_predictions: pd.DataFrame | None
    gene_values: GeneValues | None
    associations: Associations | None
    versions: dict[str, str] = field(default_factory=get_installed_versions)

    @property
    def title(self) -> str:
        subject = join_words(self.outcomes) if self.outcomes else "gene networks"
        return f"{self.samples.study_name}: {subject}" if self.samples.study_name else f"Study of {subject}"

    @cached_property
    def outcomes(self) -> dict[str, Outcome]:
        return {outcome.name: outcome for outcome in self.model.outcomes}

    @cached_property
    def observed_outcomes(self) -> dict[str, MetadataColumn]:
        """The columns of the outcomes that have any label, by name."""
        return {column.name: column for column in self.samples.outcomes if column.observed_mask.any()}

    @cached_property
    def sample_groups(self) -> dict[str, dict[str, IndexArray]]:
        """Per outcome, a few labeled groups of the rows of `gene_values`."""
        assert self.gene_values is not None
        groups = {}
        for name, full_column in self.observed_outcomes.items():
            column = full_column.take_rows(self.gene_values.rows)
            if column.observed_mask.any():
                masks = group_samples(column)
                groups[name] = {label: np.flatnonzero(mask) for label, mask in masks.items()}
        return groups or {"": {"all samples": np.arange(len(self.gene_values.rows))}}

    @cached_property
    def outcome_r2(self) -> dict[str, FloatArray]:
        """Per observed outcome, the adjusted R² of each factor's scores. It describes, and is not a test."""
        r2 = {}
        for name, column in self.observed_outcomes.items():
            association_column = self.outcomes[name].to_association_column(column)
            r2[name] = association_column.compute_explained_variance(self.scores).adjusted_r2
        return r2

    @property
    def adjustments(self) -> list[MetadataColumn]:
        """The covariates and predictors whose values are available."""
        return self.samples.covariates + self.samples.predictors

    @cached_property
    def associations_by_outcome(self) -> dict[str, OutcomeAssociations]:
        return {result.name: result for result in self.associations.outcomes} if self.associations else {}

    def select_associated_factors(self, outcome_name: str) -> list[int]:
        """Select the networks with the best tests against an outcome, among those that pass and are not nuisances.

        Those that replicate are preferred.
        """
        result = self.associations_by_outcome.get(outcome_name)
        if result is None or not result.contrasts:
            return []
        is_eligible = result.networks.is_significant.any(axis=0) & ~self._is_nuisance
        ranking = [factor for factor in result.networks.rank_features().tolist() if is_eligible[factor]]
        return sorted(ranking, key=lambda factor: self.networks.fails_to_replicate[factor])[:N_LEADING_FACTORS]

    def select_summary_factors(self, outcome_name: str) -> list[int]:
        """Select the associated networks, and then the others that carry much of the prediction, nuisances last."""
        fractions = self.prediction_fractions.get(outcome_name, np.zeros(self.model.n_factors + 1))[:-1]
        order = np.lexsort((-fractions, self._is_nuisance))
        prominent = order[fractions[order] >= MIN_PROMINENT_FRACTION].tolist()
        return list(dict.fromkeys(self.select_associated_factors(outcome_name) + prominent))

    @cached_property
    def prediction_percentages(self) -> dict[str, dict[int | str, int]]:
        """Per outcome, the parts of the prediction that the summary lists, rounded so that they sum to 100.

        The keys are the listed factors, "other", "direct", and the names of the additive terms.
        """
        percentages = {}
        for name, fractions in self.prediction_fractions.items():
            factors = self.select_summary_factors(name)
            parts: dict[int | str, float] = {factor: fractions[factor] for factor in factors}
            parts["other"] = float(fractions[:-1].sum() - fractions[factors].sum())
            parts["direct"] = fractions[-1]
            parts.update(self.additive_fractions[name].items())
            percentages[name] = dict(zip(parts, round_percentages(list(parts.values())), strict=True))
        return percentages

    @cached_property
    def leading_factors(self) -> list[int]:
        """The networks in the summary of any outcome or, if there are none, the largest ones."""
        names = dict.fromkeys([*self.outcomes, *self.associations_by_outcome])
        factors = [factor for name in names for factor in self.select_summary_factors(name)]
        return list(dict.fromkeys(factors)) or self.largest_factors

    @cached_property
    def candidate_confounders(self) -> list[MetadataColumn]:
        """The metadata columns other than outcomes, and the groups unless they equal one of those."""
        columns = self.adjustments + self.samples.annotations
        if self.samples.groups is not None:
            groups = MetadataColumn.from_values(GROUP_COLUMN_NAME, self.samples.groups, CLASSES)
            if all(groups.values != column.values for column in columns):
                columns.append(groups)
        return columns

    @cached_property
    def flags(self) -> list[FactorFlag]:
        max_outcome_r2 = np.max([np.zeros(self.model.n_factors), *self.outcome_r2.values()], axis=0)
        # A network that changes over the declared time is what the study looks for.
        time_name = self.associations.time_name if self.associations else None
        confounders = [column for column in self.candidate_confounders if column.name != time_name]
        return [
            *flag_confounded_factors(self.scores, confounders, max_outcome_r2),
            *flag_library_size_factors(self.scores, self.samples.library_size),
            *flag_background_factors(self.model),
            *flag_outlier_factors(self.scores, self.samples.ids),
        ]

    def describe_flags(self, factor: int) -> str:
        """List the causes for which `factor` is flagged, with their evidence."""
        return "; ".join(f"{flag.cause} ({flag.evidence})" for flag in self.flags if flag.factor == factor)

    @cached_property
    def factor_warnings(self) -> dict[int, str]:
        """For each flagged factor, a warning with the causes and the advice of its flags."""
        warnings = {}
        for factor in sorted({flag.factor for flag in self.flags}):
            advice = dict.fromkeys(flag.advice for flag in self.flags if flag.factor == factor)
            warnings[factor] = f"Network {factor + 1} may reflect {self.describe_flags(factor)}. {' '.join(advice)}"
        return warnings

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The diagnostics that arise after the fit: those of the enrichment, and one per cause of flags."""
        numbers_by_cause: dict[tuple[str, str], list[int]] = {}
        for flag in self.flags:
            numbers_by_cause.setdefault((flag.cause, flag.advice), []).append(flag.factor + 1)
        diagnostics = list(self.networks.diagnostics)
        for (cause, advice), numbers in numbers_by_cause.items():
            listing = join_words(map(str, numbers))
            subject = f"Network {listing}" if len(numbers) == 1 else f"Networks {listing}"
            if len(numbers) > MAX_LISTED_NETWORKS:
                subject = f"{len(numbers)} networks, which networks.tsv marks,"
            message = f"{subject} may reflect {cause}. {advice}"
            diagnostics.append(make_info("networks_flagged", message, networks=numbers, cause=cause))
        if self.associations is None and self.observed_outcomes:
            available_names = {column.name for column in self.adjustments}
            absent_names = [name for name in self.model.metadata_column_names if name not in available_names]
            cause = f"the values of {format_items(absent_names)} are" if absent_names else "the expression data are"
            message = (
                f"Networks and genes are not tested against the outcomes, because {cause} not available. Run the fit "
                "again, or pass the data with the covariates and predictors to make_report."
            )
            diagnostics.append(make_info("associations_omitted", message, columns=absent_names))
        return diagnostics

    def build_network_table(self) -> pd.DataFrame:
        """Extend the networks' summary with their flags and their hazard ratios."""
        columns: dict[str, Any] = {"follows": [self.describe_flags(factor) for factor in range(self.model.n_factors)]}
        for name, result in self.associations_by_outcome.items():
            if result.is_survival:
                columns |= {f"{key}({name})": values for key, values in result.compute_hazard_ratios().items()}
        return self.networks.summary.assign(**columns)

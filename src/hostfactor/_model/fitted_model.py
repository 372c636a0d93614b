"""The fitted model, and its summaries of the fit and of the training data.

The field names of these dataclasses are the keys of the model file, so renaming one changes the file format. In
shapes, P counts the modeled genes of all views.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.sample_structure import SampleStructure
from hostfactor._data.view import expand_to_features
from hostfactor._diagnostics import Diagnostic
from hostfactor._model.atlas import NetworkLabel
from hostfactor._model.linear_predictor import (
    NONLINEAR_TERM,
    ClinicalTerms,
    KernelTerm,
    LinearPredictor,
    TaskDraws,
    format_term_name,
)
from hostfactor._model.posterior import FactorPosterior
from hostfactor._outcomes import Outcome, get_task_names, iter_task_slices
from hostfactor._preprocessing.covariates import CovariateEncoder
from hostfactor._preprocessing.location_scale import TargetMoments
from hostfactor._preprocessing.normalization import IDENTITY_LOG_TRANSFORM
from hostfactor._preprocessing.view_transform import (
    ViewTransform,
    compute_relative_sds,
    concatenate_sds,
    zip_view_slices,
)

# Below this correlation between the chains' loadings, some chain lacks the factor or mixes it with others.
MIN_CHAIN_AGREEMENT = 0.8


@dataclass(frozen=True)
class FitRecord:
    """The settings, progress and diagnostics of the fit."""

    n_samples: int
    settings: dict[str, Any]
    objective: FloatArray  # One value per sweep.
    converged: bool
    diagnostics: list[Diagnostic]
    sample_structure: SampleStructure | None = None  # None if the fit had neither groups nor cohorts.


@dataclass(frozen=True)
class ChainTraces:
    """The traces of Q quantities in Gibbs sampling, and their convergence diagnostics.

    Attributes
    ----------
    values : array of shape (n_chains, n_kept_draws, Q)
        The interpretable quantities come first.
    names : list of str
    must_converge : array of shape (Q,)
        Whether convergence is assessed on the quantity. The others depend on how a chain orders its weak factors.
    r_hat : array of shape (Q,)
        NaN for a constant quantity.
    ess : array of shape (Q,)
        The effective sample size.
    chain_agreement : array of shape (K,)
        The lowest correlation of one chain's loadings with those of the other chains, or NaN if it was not measured.
    n_draws : int
        The number of sweeps per chain after the burn-in.
    """

    values: FloatArray
    names: list[str]
    must_converge: BoolArray
    r_hat: FloatArray
    ess: FloatArray
    chain_agreement: FloatArray
    n_draws: int

    @property
    def has_chain_disagreement(self) -> BoolArray:
        """Per factor, whether `chain_agreement` is below `MIN_CHAIN_AGREEMENT`."""
        return self.chain_agreement < MIN_CHAIN_AGREEMENT


@dataclass(frozen=True)
class PosteriorUncertainty:
    """The posterior summaries that credible intervals need in addition to the variance of the loadings."""

    membership: FloatArray  # (K, P): the probability that a gene is in a network.
    score_variance: FloatArray  # (K, 1 + K): times (1, s²), the variance of a complete sample's scores s.
    task_draws: list[TaskDraws]


class Clade(NamedTuple):
    """A subtree of the factor tree."""

    factors: list[int]  # From left to right.
    height: float
    support: float
    children: list[Clade]  # Empty for a leaf; more than two for a polytomy, where the draws agree on no order.


@dataclass(frozen=True)
class FactorTree:
    """The consensus tree over the factors.

    Attributes
    ----------
    linkage : array of shape (K − 1, 4)
        A SciPy linkage matrix. A height is 1 minus the absolute correlation of the scores.
    support : array of shape (K − 1,)
        The fraction of draws that have each row's clade, or NaN for a row that only resolves a polytomy.
    """

    linkage: FloatArray
    support: FloatArray

    def list_clades(self) -> list[Clade]:
        """List the clades of two or more factors, each after its children, so that the root is last."""
        n_factors = len(self.linkage) + 1
        nodes = [Clade(factors=[factor], height=0.0, support=1.0, children=[]) for factor in range(n_factors)]
        for row, support in zip(self.linkage.tolist(), self.support.tolist(), strict=True):
            left_index, right_index, height, _ = row
            factors = []
            children = []
            for node in (nodes[int(left_index)], nodes[int(right_index)]):
                factors += node.factors
                children += node.children if np.isnan(node.support) else [node]
            nodes.append(Clade(factors=factors, height=height, support=support, children=children))
        return [node for node in nodes if node.children and not np.isnan(node.support)]

    def to_newick(self, names: list[str]) -> str:
        """Format the tree as Newick text, in which each clade but the root is labeled with its support."""
        subtrees: dict[tuple[int, ...], str] = {(factor,): name for factor, name in enumerate(names)}
        for clade in self.list_clades():
            branches = []
            for child in clade.children:
                subtree = subtrees.pop(tuple(child.factors))
                branches.append(f"{subtree}:{clade.height - child.height:.6g}")
            label = f"{clade.support:.3g}" if len(clade.factors) < len(names) else ""
            subtrees[tuple(clade.factors)] = f"({','.join(branches)}){label}"
        return "".join(subtrees.values()) + ";"


@dataclass(frozen=True)
class IBPSummary:
    """The posterior summaries that are specific to the Indian buffet process (IBP) prior."""

    gene_selection: FloatArray  # (P,): the probability that a gene is in any network.
    factor_counts: IndexArray  # (n_chains, n_kept_draws): the number of networks.
    tree: FactorTree | None
    likelihood_power: float  # Below 1 if the likelihood of the genes was tempered.


@dataclass(frozen=True)
class TrainingStatistics:
    """The statistics of the training samples that alignment and shift detection compare new samples with.

    Attributes
    ----------
    target_mean : array of shape (T,)
    target_covariance : array of shape (T, T)
    target_effects : array of shape (T, P)
        The coefficients of the regression of the standardized genes on the targets.
    samples_per_subject : float
    level_range : array of shape (2, V)
        Per view, the minimum and maximum of `ViewTransform.compute_sample_levels`. A panel's include the size factor.
    class_variances : list of array, optional
        Per outcome, the result of `compute_class_variances`. None in a model of format version 2.
    """

    target_mean: FloatArray
    target_covariance: FloatArray
    target_effects: FloatArray
    samples_per_subject: float
    level_range: FloatArray
    class_variances: list[FloatArray] | None = None

    @property
    def target_moments(self) -> TargetMoments:
        return TargetMoments(self.target_mean, self.target_covariance)


@dataclass(frozen=True)
class AlignmentRecord:
    """The record of a model's alignment to another platform."""

    n_samples: int
    assumption: str  # A clause that says what was assumed of the cohort's outcomes.
    recovered_fraction: float  # The fraction of the signature's variance that the platform's genes recover.
    added_variance: FloatArray  # (T,): the variance that the alignment adds to η.
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class TrainingCohort:
    """One of several cohorts that a model was trained on."""

    name: str
    n_samples: int
    views: list[ViewTransform]  # These replace the model's views of the same names for samples of this cohort.


@dataclass(frozen=True)
class FittedModel:
    """All that a fit has learned, and all that a model file holds.

    Attributes
    ----------
    views : list of ViewTransform
    factors : FactorPosterior
        A panel has none.
    covariates : list of CovariateEncoder
    outcomes : list of Outcome
    linear_predictor : LinearPredictor
        The signature, in residual form and with its variance fractions.
    fit_record : FitRecord
    traces : ChainTraces, optional
    uncertainty : PosteriorUncertainty, optional
        This and `traces` are None after a variational fit.
    ibp : IBPSummary, optional
    training_statistics : TrainingStatistics, optional
        None in a model of format version 1.
    panel_factors : FactorPosterior, optional
        The factors of the full model that a panel was selected from, restricted to the panel's genes.
    alignment : AlignmentRecord, optional
    cohorts : list of TrainingCohort
        Empty unless the training data had cohorts.
    clinical : ClinicalTerms, optional
    kernels : list of KernelTerm, optional
        None unless `nonlinear` was set. Otherwise one term for each task that depends nonlinearly on the factors.
    view_fractions : array of shape (T, V), optional
        With several views, each view's fraction of the training variance of the signature.
    """

    views: list[ViewTransform]
    factors: FactorPosterior
    covariates: list[CovariateEncoder]
    outcomes: list[Outcome]
    linear_predictor: LinearPredictor
    fit_record: FitRecord
    traces: ChainTraces | None = None
    uncertainty: PosteriorUncertainty | None = None
    ibp: IBPSummary | None = None
    training_statistics: TrainingStatistics | None = None
    panel_factors: FactorPosterior | None = None
    alignment: AlignmentRecord | None = None
    cohorts: list[TrainingCohort] = field(default_factory=list)
    clinical: ClinicalTerms | None = None
    kernels: list[KernelTerm] | None = None
    view_fractions: FloatArray | None = None

    def __repr__(self) -> str:
        return (
            f"FittedModel(n_samples={self.fit_record.n_samples}, n_genes={len(self.modeled_genes)}, "
            f"n_factors={self.n_factors}, outcomes={[outcome.name for outcome in self.outcomes]})"
        )

    @property
    def n_factors(self) -> int:
        return self.factors.n_factors

    @property
    def factor_labels(self) -> list[NetworkLabel | None]:
        """Per factor, the atlas network or gene set that guided it, or None if it is new."""
        return self.factors.get_labels()

    @property
    def atlas_ids(self) -> list[str | None]:
        return [None if label is None else label.atlas_id for label in self.factor_labels]

    @property
    def is_panel(self) -> bool:
        return self.fit_record.settings["panel_size"] is not None

    @property
    def covariance_factors(self) -> FactorPosterior:
        """The factors that model the covariance of the genes, which for a panel are those of the full model."""
        return self.factors if self.panel_factors is None else self.panel_factors

    @property
    def predictors(self) -> list[CovariateEncoder]:
        """The encoders of the clinical predictors."""
        return [] if self.clinical is None else self.clinical.variables

    @property
    def outcome_column_names(self) -> list[str]:
        """The metadata columns that hold the outcomes."""
        return [name for outcome in self.outcomes for name in outcome.column_names]

    @property
    def metadata_column_names(self) -> list[str]:
        """The metadata columns that prediction reads."""
        return [variable.name for variable in self.covariates + self.predictors]

    @property
    def task_names(self) -> list[str]:
        return get_task_names(self.outcomes)

    @property
    def outcome_slices(self) -> list[tuple[Outcome, slice]]:
        """Each outcome, with the slice of its tasks."""
        return list(iter_task_slices(self.outcomes))

    @property
    def variance_fractions(self) -> FloatArray:
        """Per task, the fraction of the variance of η that is due to each network, and last to the direct effects."""
        assert self.linear_predictor.variance_fractions is not None
        return self.linear_predictor.variance_fractions

    @property
    def outcome_variance_fractions(self) -> dict[str, FloatArray]:
        """Per outcome, the mean of `variance_fractions` over its tasks."""
        return {outcome.name: self.variance_fractions[tasks].mean(axis=0) for outcome, tasks in self.outcome_slices}

    @property
    def additive_variance_fractions(self) -> dict[str, FloatArray]:
        """Per additive term, its fraction of each task's variance. With `variance_fractions` they sum to 1."""
        fractions = {}
        if self.clinical is not None:
            for index, variable in enumerate(self.predictors):
                fractions[format_term_name(variable)] = self.clinical.variance_fractions[:, index]
        if self.kernels is not None:
            fractions[NONLINEAR_TERM] = np.zeros(len(self.task_names))
            for kernel in self.kernels:
                fractions[NONLINEAR_TERM][kernel.task] = kernel.variance_fraction
        return fractions

    @property
    def view_names(self) -> list[str]:
        return [view.name for view in self.views]

    @property
    def view_slices(self) -> list[slice]:
        """The modeled genes of each view."""
        return [columns for _, columns in zip_view_slices(self.views)]

    @cached_property
    def view_variance(self) -> FloatArray:
        """The fraction of each view's variance that each factor explains, of shape (K, V)."""
        return np.column_stack([self.factors.select_features(view).variance_explained for view in self.view_slices])

    @property
    def genes(self) -> list[str]:
        """The unique input genes, with their views' prefixes."""
        return [self.get_gene_prefix(view) + gene for view in self.views for gene in view.genes]

    @property
    def unprefixed_genes(self) -> list[str]:
        """The unique input genes, as their files name them."""
        return [gene for view in self.views for gene in view.genes]

    @cached_property
    def modeled_genes(self) -> list[str]:
        """The genes that passed feature selection, with their views' prefixes."""
        genes = []
        for view in self.views:
            prefix = self.get_gene_prefix(view)
            genes += [prefix + view.genes[index] for index in view.selected_indices]
        return genes

    @property
    def gene_views(self) -> np.ndarray:
        """The name of each modeled gene's view."""
        return expand_to_features(np.array(self.view_names, object), self.view_slices)

    @property
    def reference_weights(self) -> dict[str, float]:
        """The weight of each reference gene in the size factor of its view."""
        return {
            self.get_gene_prefix(view) + gene: weight
            for view in self.views
            for gene, weight in view.reference_weights.items()
        }

    @property
    def n_required_genes(self) -> int:
        """The number of genes that prediction reads."""
        return sum(len(view.required_indices) for view in self.views)

    @property
    def gene_means(self) -> FloatArray:
        """The mean of each modeled gene, or NaN for one that the aligned platform does not measure."""
        return np.concatenate([view.mean for view in self.views])

    @property
    def gene_sds(self) -> FloatArray:
        return concatenate_sds(self.views)

    @property
    def relative_sds(self) -> FloatArray:
        return compute_relative_sds(self.views)

    def get_gene_prefix(self, view: ViewTransform) -> str:
        """Return "VIEW:" for every view but the first, because views may share gene names."""
        return "" if view.name == self.views[0].name else f"{view.name}:"

    def get_cohort_transforms(self, view_name: str) -> dict[str, ViewTransform]:
        """Return a view's transform in each training cohort that has one, by the cohort's name."""
        return {cohort.name: view for cohort in self.cohorts for view in cohort.views if view.name == view_name}

    def select_genes(self, mask: BoolArray) -> FittedModel:
        """Restrict a panel to the modeled genes in `mask`."""
        views = []
        for view, columns in zip_view_slices(self.views):
            selected_view = view.select_features(np.flatnonzero(mask[columns]))
            if not len(selected_view.selected_indices):
                # A view without modeled genes needs no reference genes either.
                selected_view = replace(selected_view, log_transform=IDENTITY_LOG_TRANSFORM)
            views.append(selected_view)
        statistics = self.training_statistics
        if statistics is not None:
            statistics = replace(statistics, target_effects=statistics.target_effects[:, mask])
        return replace(
            self,
            views=views,
            factors=self.factors.select_features(mask),
            linear_predictor=self.linear_predictor.select_features(mask),
            training_statistics=statistics,
            panel_factors=None if self.panel_factors is None else self.panel_factors.select_features(mask),
        )

    def replace_views(self, views: list[ViewTransform]) -> FittedModel:
        """Specialize the model to one platform, whose `views` replace those of the same names."""
        views_by_name = {view.name: view for view in views}
        return replace(self, views=[views_by_name.get(view.name, view) for view in self.views], cohorts=[])

    def expand_to_input_genes(self, values: np.ndarray) -> np.ndarray:
        """Expand `values` from a column per modeled gene to one per input gene, with 0 for the unselected genes."""
        blocks = [view.expand_to_input_features(values[:, columns]) for view, columns in zip_view_slices(self.views)]
        return np.hstack(blocks)

"""The preprocessor, which turns a dataset into training data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import encode_groups
from hostfactor._data.operator import DataOperator
from hostfactor._data.values import select_largest
from hostfactor._data.view import View, ViewLayout, get_presence_matrix
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._likelihoods import Likelihood
from hostfactor._outcomes import (
    Outcome,
    compute_strata,
    encode_targets,
    fit_outcome,
    get_likelihoods,
    get_task_names,
)
from hostfactor._preprocessing.cluster_search import ComparedSamples, detect_related_samples, iter_labelings
from hostfactor._preprocessing.cohorts import attach_cohort_fits, check_cohort_outcomes, fit_pooled_view_transform
from hostfactor._preprocessing.covariates import (
    CovariateEncoder,
    build_design_matrix,
    detect_confounding,
    fit_covariate_effects,
)
from hostfactor._preprocessing.quality_control import (
    MIN_GENES_FOR_DETECTION,
    NoUsableFeatureError,
    validate_sample_count,
)
from hostfactor._preprocessing.ranks import RankLevels, compute_dense_ranks
from hostfactor._preprocessing.related_samples import (
    GROUPING_COLUMN_CODE,
    REPLICATES_CODE,
    SEARCH_SKIPPED_CODE,
    SUBTYPES_CODE,
    apply_clusterings,
    detect_subject_ids,
    merge_duplicate_samples,
)
from hostfactor._preprocessing.settings_validation import validate_settings_apply
from hostfactor._preprocessing.standardization import build_standardized_operator, count_features, make_layout
from hostfactor._preprocessing.target_leakage import NOISELESS_MARKER_CODE, TARGET_LEAKAGE_CODE, exclude_outcome_copies
from hostfactor._preprocessing.view_transform import (
    ViewFit,
    ViewTransform,
    compute_relative_sds,
    concatenate_sds,
    fit_view_transform,
    zip_view_slices,
)
from hostfactor._settings import Settings, get_view_settings

# Initialization and gene screening need their samples in memory at once, so they use at most this many.
SUBSAMPLE_SIZE = 10_000
# Pairwise comparison takes time that is quadratic in the number of samples, so its input is limited to this shape.
MAX_COMPARED_SAMPLES = 2000
MAX_COMPARED_FEATURES = 3000
# Counting noise hides any replicates among single cells, so fewer of them are compared.
MAX_COMPARED_CELLS = 1000
UNUSABLE_VIEW_CODE = "view_unusable"
# The diagnostics that report what was done to keep the labels from leaking into a fit or its validation.
LEAKAGE_GUARD_CODES = frozenset(
    [
        TARGET_LEAKAGE_CODE,
        NOISELESS_MARKER_CODE,
        GROUPING_COLUMN_CODE,
        REPLICATES_CODE,
        SUBTYPES_CODE,
        SEARCH_SKIPPED_CODE,
    ]
)


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """Everything that is fitted to a dataset before inference.

    Attributes
    ----------
    view_transforms : list of ViewTransform
    covariate_encoders : list of CovariateEncoder
    covariate_effects : array of shape (C, P)
        The effects of the design columns on the standardized features.
    outcomes : list of Outcome
    diagnostics : list of Diagnostic
    """

    view_transforms: list[ViewTransform]
    covariate_encoders: list[CovariateEncoder]
    covariate_effects: FloatArray
    outcomes: list[Outcome]
    diagnostics: list[Diagnostic]

    @classmethod
    def fit_transform(cls, dataset: Dataset, settings: Settings) -> TrainingData:
        """Fit a preprocessor to `dataset`, and return the training data, which hold it.

        Unlike `transform`, this also pools the cohorts, groups duplicate and related samples, and leaves out a view
        that has no usable feature.
        """
        validate_settings_apply(dataset, settings)
        validate_sample_count(dataset.n_samples)
        warning_diagnostics = check_cohort_outcomes(dataset)
        excluded_features, leakage_diagnostics = _exclude_outcome_copies(dataset)
        outcomes = [fit_outcome(column, settings.head) for column in dataset.outcomes]
        targets = encode_targets(outcomes, dataset.outcomes, dataset.n_samples)
        view_fits, view_diagnostics = _fit_usable_views(dataset, settings, excluded_features, targets)
        warning_diagnostics += view_diagnostics
        views = [fit.view for fit in view_fits]
        transforms = [fit.transform for fit in view_fits]
        _validate_n_factors(dataset.n_samples, transforms, settings)
        original_rows, duplicate_diagnostics = merge_duplicate_samples(
            dataset, {fit.view.name: fit.qc.original_rows for fit in view_fits}
        )

        encoders = [CovariateEncoder.fit(column) for column in dataset.covariates]
        design = build_design_matrix(encoders, dataset)
        transforms, covariate_effects = _regress_out_covariates(views, transforms, design)
        for column in dataset.covariates:
            warning_diagnostics += detect_confounding(column, get_task_names(outcomes), targets)

        preprocessor = cls(
            view_transforms=transforms,
            covariate_encoders=encoders,
            covariate_effects=covariate_effects,
            outcomes=outcomes,
            diagnostics=[],
        )
        data = TrainingData(
            preprocessor=preprocessor,
            views=views,
            targets=targets,
            design=design,
            groups=dataset.get_group_codes(original_rows),
            cohorts=_encode_cohorts(dataset),
            original_rows=original_rows,
            excluded_features=excluded_features,
        )
        groups, grouping_diagnostics = _group_related_samples(dataset, data)

        info_diagnostics = [diagnostic for fit in view_fits for diagnostic in fit.diagnostics]
        info_diagnostics += duplicate_diagnostics + leakage_diagnostics + grouping_diagnostics
        preprocessor = replace(preprocessor, diagnostics=info_diagnostics + warning_diagnostics)
        return replace(data, preprocessor=preprocessor, groups=groups)

    def transform(self, dataset: Dataset) -> TrainingData:
        """Apply the fitted transforms to further training samples, which must have the same genes and columns."""
        views_by_name = {view.name: view for view in dataset.views}
        views = [transform.clean_view(views_by_name[transform.name]) for transform in self.view_transforms]
        return TrainingData(
            preprocessor=self,
            views=views,
            targets=encode_targets(self.outcomes, dataset.outcomes, dataset.n_samples),
            design=build_design_matrix(self.covariate_encoders, dataset),
            groups=dataset.get_group_codes(),
        )

    @property
    def likelihoods(self) -> list[Likelihood]:
        """The likelihood of each task."""
        return get_likelihoods(self.outcomes)

    @property
    def task_names(self) -> list[str]:
        return get_task_names(self.outcomes)

    @property
    def feature_sds(self) -> FloatArray:
        """The relative sds of the features before standardization."""
        return compute_relative_sds(self.view_transforms)

    @property
    def max_compared_samples(self) -> int:
        """The limit of the pairwise comparison, which is lower for single cells: counts that are mostly 0 or 1."""
        first_transform = self.view_transforms[0]
        is_single_cell = first_transform.scale == "counts" and np.median(first_transform.mean) < 1
        return MAX_COMPARED_CELLS if is_single_cell else MAX_COMPARED_SAMPLES

    @property
    def compared_mask(self) -> BoolArray:
        """Whether each feature is among the most variable ones, in which samples are compared."""
        feature_sds = self.feature_sds
        mask = np.zeros(len(feature_sds), bool)
        mask[select_largest(feature_sds, MAX_COMPARED_FEATURES)] = True
        return mask


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The input of inference and regression.

    Attributes
    ----------
    preprocessor : Preprocessor
    views : list of View
        The cleaned views, from which `build_operator` computes the standardized matrix.
    targets : array of shape (N, T)
        NaN where a label is missing.
    design : array of shape (N, C)
        The design matrix of the covariates.
    groups : array of shape (N,), or None
        Codes from 0 of the groups of related samples.
    cohorts : array of shape (N,), or None
        The cohort codes, if there are several cohorts.
    original_rows : array of shape (N,), or None
        For each sample, the first sample that has the same values in some view.
    excluded_features : dict or None
        As in `Dataset`.
    """

    preprocessor: Preprocessor
    views: list[View]
    targets: FloatArray
    design: FloatArray
    groups: IndexArray | None
    cohorts: IndexArray | None = None
    original_rows: IndexArray | None = None
    excluded_features: dict[str, BoolArray] | None = None

    @property
    def n_samples(self) -> int:
        return len(self.targets)

    @property
    def layout(self) -> ViewLayout:
        return make_layout(self.views, self.preprocessor.view_transforms)

    def apply_decisions(self, dataset: Dataset) -> Dataset:
        """Declare the detected scales, groups and outcome copies in `dataset`, so that no fold decides them again."""
        views = dataset.views
        if dataset.cohorts is None:
            scales = {
                transform.name: "ct" if transform.is_ct else transform.scale
                for transform in self.preprocessor.view_transforms
                if transform.is_abundance
            }
            views = [replace(view, scale=scales.get(view.name, view.scale)) for view in views]
        else:
            pooled_views = {view.name: view for view in self.views}
            views = [attach_cohort_fits(view, pooled_views.get(view.name, view)) for view in views]
        groups = None if self.groups is None else self.groups.tolist()
        return replace(
            dataset, views=views, groups=groups, groups_are_complete=True, excluded_features=self.excluded_features
        )

    def drop_unusable(self, dataset: Dataset) -> tuple[TrainingData, Dataset]:
        """Remove the unusable views from `dataset`, and from both the samples that have no other view."""
        dataset = dataset.select_views([view.name for view in self.views])
        rows = np.flatnonzero(self.layout.presence.any(axis=1))
        if len(rows) == self.n_samples:
            return self, dataset
        return self.take_rows(rows), dataset.take_rows(rows)

    def build_operator(self, device: str = "cpu", *, in_memory: bool = False) -> DataOperator:
        """Build the standardized matrix, with the covariate effects removed.

        Each call returns a new operator, since inference imputes missing values in place. With `in_memory`, its chunks
        are cached in this process, whatever their size and source.
        """
        return build_standardized_operator(
            self.views,
            self.preprocessor.view_transforms,
            design=self.design,
            effects=self.preprocessor.covariate_effects,
            device=device,
            in_memory=in_memory,
        )

    def take_rows(self, rows: IndexArray) -> TrainingData:
        return TrainingData(
            preprocessor=self.preprocessor,
            views=[view.take_rows(rows) for view in self.views],
            targets=self.targets[rows],
            design=self.design[rows],
            groups=None if self.groups is None else encode_groups(self.groups[rows]),
            cohorts=None if self.cohorts is None else self.cohorts[rows],
            excluded_features=self.excluded_features,
        )

    def compute_rank_levels(self) -> RankLevels:
        """Rank the samples in each feature of the views that have the rank likelihood."""
        transforms = self.preprocessor.view_transforms
        columns_per_view = [np.zeros(0, np.intp)]
        levels_per_view = [np.zeros((self.n_samples, 0), np.intp)]
        for view, (transform, view_slice) in zip(self.views, zip_view_slices(transforms), strict=True):
            if transform.rank_transform is not None:
                logs = np.vstack([transform.compute_logs(batch) for batch in view.iter_batches(np.float64)])
                columns_per_view.append(np.arange(view_slice.start, view_slice.stop))
                levels_per_view.append(compute_dense_ranks(logs))
        columns = np.concatenate(columns_per_view)
        return RankLevels(
            columns=columns,
            levels=np.hstack(levels_per_view),
            offset=self.design.astype(np.float32) @ self.preprocessor.covariate_effects[:, columns],
            sd=concatenate_sds(transforms)[columns],
        )

    def compute_similarity_features(self) -> tuple[FloatArray, IndexArray]:
        """Compute the matrix in which samples are compared: the most variable features, winsorized and standardized.

        Returns
        -------
        values : array of shape (len(rows), n_features)
        rows : array
            All samples, or a fixed random subset of `Preprocessor.max_compared_samples`.
        """
        rows = np.arange(self.n_samples)
        max_samples = self.preprocessor.max_compared_samples
        if self.n_samples > max_samples:
            rows = np.sort(np.random.default_rng(0).choice(rows, max_samples, replace=False))
        feature_mask = self.preprocessor.compared_mask
        transforms = [
            transform.select_features(np.flatnonzero(feature_mask[view_slice]))
            for transform, view_slice in zip_view_slices(self.preprocessor.view_transforms)
        ]
        operator = build_standardized_operator(
            [view.take_rows(rows) for view in self.views],
            transforms,
            design=self.design[rows],
            effects=self.preprocessor.covariate_effects[:, feature_mask],
            in_memory=True,
        )
        values = operator.take_columns(slice(None)).clip(-3, 3)
        values -= values.mean(axis=0)
        values[~operator.layout.presence.any(axis=1)] = 0
        values /= np.maximum(np.sqrt(np.einsum("np,np->p", values, values) / len(values)), 0.1)
        return values, rows

    def select_subsample_rows(self, rng: np.random.Generator) -> IndexArray:
        """Select at most `SUBSAMPLE_SIZE` rows: half uniformly, and half preferring labeled samples and rare strata."""
        if self.n_samples <= SUBSAMPLE_SIZE:
            return np.arange(self.n_samples)
        half_size = SUBSAMPLE_SIZE // 2
        uniform_rows, candidates = np.split(rng.permutation(self.n_samples), [half_size])
        candidate_targets = self.targets[candidates]
        # The constant column gives `groupby` a key when there are no strata.
        strata = pd.DataFrame(compute_strata(self.preprocessor.outcomes, candidate_targets)).assign(constant=0)
        rank_in_stratum = np.minimum(strata.groupby(list(strata)).cumcount(), SUBSAMPLE_SIZE // 20)
        n_missing_labels = np.isnan(candidate_targets).sum(axis=1)
        preferred_rows = candidates[np.lexsort((rank_in_stratum, n_missing_labels))[:half_size]]
        return np.sort(np.append(uniform_rows, preferred_rows))


def get_unusable_view_names(diagnostics: Sequence[Diagnostic]) -> list[str]:
    """Return the views that a fit with these `diagnostics` has left out."""
    return [diagnostic.values["view"] for diagnostic in diagnostics if diagnostic.code == UNUSABLE_VIEW_CODE]


def _exclude_outcome_copies(dataset: Dataset) -> tuple[dict[str, BoolArray], list[Diagnostic]]:
    """Return the mask of each view's copies of an outcome, which are detected unless `dataset` declares them."""
    if dataset.excluded_features is not None:
        return dataset.excluded_features, []
    if not dataset.outcomes:
        return {}, []
    excluded_features = {}
    diagnostics = []
    for view in dataset.views:
        excluded_features[view.name], view_diagnostics = exclude_outcome_copies(view, dataset.outcomes)
        diagnostics += view_diagnostics
    return excluded_features, diagnostics


def _fit_usable_views(
    dataset: Dataset, settings: Settings, excluded_features: dict[str, BoolArray], targets: FloatArray
) -> tuple[list[ViewFit], list[Diagnostic]]:
    """Fit the views that have a usable feature and report the others, or raise if no view has one."""
    fits = []
    unusable_views: list[View] = []
    diagnostics = []
    for view in dataset.views:
        try:
            fits.append(_fit_view(dataset, view, settings, excluded_features.get(view.name), targets))
        except NoUsableFeatureError as error:
            if len(unusable_views) == len(dataset.views) - 1:
                raise
            unusable_views.append(view)
            diagnostics.append(make_warning(UNUSABLE_VIEW_CODE, f"{error} The view is left out.", view=view.name))
    _validate_views_remain(dataset, [fit.view for fit in fits] + unusable_views)
    return fits, diagnostics


def _fit_view(
    dataset: Dataset, view: View, settings: Settings, excluded_mask: BoolArray | None, targets: FloatArray
) -> ViewFit:
    """Fit the transform of one view. If there are several views, its name prefixes its errors and diagnostics."""
    has_several_views = len(dataset.views) > 1
    prefix = f"View {view.name!r}: " if has_several_views else ""
    view_settings = get_view_settings(settings, view.name)
    try:
        if dataset.cohorts is None:
            fit = fit_view_transform(view, view_settings, excluded_mask=excluded_mask, targets=targets)
        else:
            fit = fit_pooled_view_transform(dataset, view, view_settings, excluded_mask)
    except NoUsableFeatureError as error:
        raise NoUsableFeatureError(f"{prefix}{error}") from error
    except InputError as error:
        raise InputError(f"{prefix}{error}") from error

    diagnostics = []
    n_absent = int(np.sum(~view.present_mask))
    if has_several_views and n_absent:
        message = f"{prefix}{n_absent:,} of {view.n_samples:,} samples lack it."
        diagnostics.append(make_info("view_absent", message, view=view.name, count=n_absent))
    diagnostics += [diagnostic.add_prefix(prefix) for diagnostic in fit.diagnostics]
    return fit._replace(diagnostics=diagnostics)


def _validate_views_remain(dataset: Dataset, views: list[View]) -> None:
    """Raise if pooling has dropped all views of a sample."""
    empty_rows = np.flatnonzero(~get_presence_matrix(views).any(axis=1))
    if empty_rows.size:
        raise InputError(
            f"Sample {format_items(dataset.get_sample_ids(empty_rows))} has only views that too few of its cohort have "
            "to align them. Remove it."
        )


def _validate_n_factors(n_samples: int, transforms: list[ViewTransform], settings: Settings) -> None:
    n_features = count_features(transforms)
    if (settings.n_factors or 0) > min(n_samples - 1, n_features):
        raise InputError(f"{n_samples:,} samples of {n_features:,} genes cannot give {settings.n_factors} factors.")


def _regress_out_covariates(
    views: list[View], transforms: list[ViewTransform], design: FloatArray
) -> tuple[list[ViewTransform], FloatArray]:
    """Fit the C x P covariate effects, and rescale `transforms` so that the residuals are standardized."""
    no_effects = np.zeros((0, count_features(transforms)), np.float32)
    if not design.shape[1]:
        return transforms, no_effects
    operator = build_standardized_operator(views, transforms, design=design[:, :0], effects=no_effects)
    regression = fit_covariate_effects(operator, design)
    rescaled = [
        replace(
            transform,
            mean=transform.mean + transform.sd * regression.intercepts[view_slice],
            sd=transform.sd * regression.residual_sd[view_slice],
        )
        for transform, view_slice in zip_view_slices(transforms)
    ]
    return rescaled, regression.effects


def _encode_cohorts(dataset: Dataset) -> IndexArray | None:
    if dataset.cohorts is None or len(dataset.cohorts.levels) < 2:
        return None
    return encode_groups(np.array(dataset.cohorts.values))


def _group_related_samples(dataset: Dataset, data: TrainingData) -> tuple[IndexArray | None, list[Diagnostic]]:
    """Return the declared groups or else the detected ones. In both cases, exact duplicates share a group."""
    if dataset.groups is not None or dataset.groups_are_complete:
        return data.groups, []
    clusterings = detect_subject_ids(dataset)
    diagnostics = []
    # Without an outcome, groups affect only replicability, and they are searched for only if there are annotations.
    needs_search = not clusterings and bool(dataset.outcomes or dataset.annotations)
    if needs_search and _count_identifying_features(data.preprocessor.view_transforms) >= MIN_GENES_FOR_DETECTION:
        is_complete = data.n_samples <= data.preprocessor.max_compared_samples
        if is_complete or any(iter_labelings(dataset)):
            clusterings = detect_related_samples(dataset, data.preprocessor.outcomes, _select_compared_samples(data))
        if not is_complete and not clusterings:
            message = f"{dataset.n_samples:,} samples are too many to search for replicates. Declare any as groups."
            diagnostics.append(make_info(SEARCH_SKIPPED_CODE, message, n_samples=dataset.n_samples))
    if not clusterings:
        return data.groups, diagnostics
    return apply_clusterings(dataset, clusterings, data.groups)


def _select_compared_samples(data: TrainingData) -> ComparedSamples:
    values, rows = data.compute_similarity_features()
    cohorts = np.zeros(len(rows), np.intp) if data.cohorts is None else data.cohorts[rows]
    return ComparedSamples(
        rows=rows,
        values=values,
        sds=data.preprocessor.feature_sds[data.preprocessor.compared_mask],
        design=np.hstack([cohorts[:, None] == np.unique(cohorts), data.design[rows]]),
    )


def _count_identifying_features(transforms: Sequence[ViewTransform]) -> float:
    """Count the features in which a sample is expected to differ from the mode. Many share a rare mutation pattern."""
    rank_transforms = [transform.rank_transform for transform in transforms if transform.rank_transform is not None]
    return count_features(transforms) - sum(float(ranks.mode_fractions.sum()) for ranks in rank_transforms)

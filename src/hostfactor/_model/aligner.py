"""The location and scale of each gene in a cohort, as functions of the cohort's distribution of outcomes.

The estimator is `estimate_location_scale`, which also pools the cohorts before a fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.values import get_evenly_spaced_indices
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic
from hostfactor._errors import InputError
from hostfactor._model.case_mix import CohortProfile
from hostfactor._model.fitted_model import FittedModel, TrainingStatistics
from hostfactor._model.matching import match_view
from hostfactor._model.platforms import Platform, compute_standardized_moments, fit_platform
from hostfactor._model.prediction import build_covariate_design
from hostfactor._model.scoring import compute_feature_weights
from hostfactor._outcomes import compute_target_covariance
from hostfactor._preprocessing.cohorts import MIN_ALIGNMENT_SAMPLES, is_too_small_to_align
from hostfactor._preprocessing.location_scale import TargetMoments, estimate_location_scale
from hostfactor._preprocessing.view_transform import ViewTransform, zip_view_slices
from hostfactor._settings import get_view_value

# The scale of a gene depends on the target moments, so reference samples determine them by iteration.
N_REFERENCE_ITERATIONS = 10
# The case mix is estimated from the distribution of at most this many samples.
MAX_PROFILE_SAMPLES = 300


class CohortAligner:
    """A cohort's platforms, from which aligned transforms are built for any target moments.

    Attributes
    ----------
    is_present : array of shape (P,)
        Per modeled gene, whether the cohort measures it.
    diagnostics : list of Diagnostic
    """

    def __init__(
        self,
        model: FittedModel,
        views: Sequence[View],
        variables: Mapping[str, Sequence[Any]],
        scale: str | Mapping[str, str],
        symbols: Mapping[str, str],
    ) -> None:
        self.model = model
        self.diagnostics: list[Diagnostic] = []
        self._platforms: dict[str, Platform] = {}
        presence_masks = []
        for transform, view in zip(model.views, views, strict=True):
            # Ordinal values, such as mutation calls and grades, mean the same on every platform.
            if not transform.is_platform_dependent or not view.present_mask.any():
                presence_masks.append(match_view(transform, view).is_present)
                continue
            if is_too_small_to_align(view):
                raise InputError(
                    f"Only {view.present_mask.sum()} samples have the view {view.name!r}, and an alignment needs "
                    f"{MIN_ALIGNMENT_SAMPLES}. Omit that view."
                )
            view_scale = get_view_value("scale", scale, transform.name)
            platform = fit_platform(model, transform, view, view_scale, symbols)
            self._platforms[transform.name] = platform
            self.diagnostics += platform.diagnostics
            presence_masks.append(platform.transform.measured_mask)
        self.is_present = np.concatenate(presence_masks)

        # The mean and variance that the cohort's covariates give its standardized genes.
        n_samples = views[0].n_samples
        design, _ = build_covariate_design(model, variables, n_samples)
        design = np.nan_to_num(design)
        centered = design - design.mean(axis=0)
        self._centered_design = centered
        effects = model.factors.covariate_effects
        self._gene_mean = design.mean(axis=0) @ effects
        self._gene_variance = 1 + np.sum(effects * (centered.T @ centered @ effects), axis=0) / n_samples

    @property
    def is_aligned(self) -> BoolArray:
        """Per modeled gene, whether its view is aligned."""
        return np.isin(self.model.gene_views, list(self._platforms))

    def build_transforms(self, moments: TargetMoments | None) -> list[ViewTransform]:
        """Build the aligned transforms for a cohort with these target `moments`, or with those of training if None."""
        mean = self._gene_mean
        variance = self._gene_variance
        statistics = self.model.training_statistics
        if moments is not None and statistics is not None:
            target_mean, target_variance = moments.predict_feature_moments(
                statistics.target_moments, statistics.target_effects
            )
            mean = mean + target_mean
            variance = variance + target_variance - 1
        transforms = []
        for training_transform, columns in zip_view_slices(self.model.views):
            if training_transform.name not in self._platforms:
                continue
            platform = self._platforms[training_transform.name]
            location, scale = estimate_location_scale(
                mean=platform.transform.mean,
                sd=platform.transform.sd,
                n_samples=int(platform.view.present_mask.sum()),
                reference_sd=training_transform.sd,
                expected_moments=(mean[columns], variance[columns]),
            )
            transforms.append(replace(platform.transform, mean=location, sd=scale))
        return transforms

    def build_model(self, moments: TargetMoments | None) -> FittedModel:
        return self.model.replace_views(self.build_transforms(moments))

    def compute_aligned_weights(self) -> FloatArray:
        """Compute the T x P weights in η of the genes that the alignment moves, with 0 for the others."""
        model = self.model
        return compute_feature_weights(model.factors, model.linear_predictor, self.is_present) * self.is_aligned

    def build_profile(self, effects: FloatArray, other_effects: FloatArray) -> tuple[CohortProfile, IndexArray] | None:
        """Summarize the aligned view that responds most to an outcome with these `effects`, if any view responds.

        The second result has the indices of the profile's genes among the modeled genes.
        """
        model = self.model
        responses = np.sum(effects**2, axis=0) * self.is_present * self.is_aligned
        if not responses.any():
            return None
        training, columns = max(zip_view_slices(model.views), key=lambda pair: responses[pair[1]].max(initial=0))
        platform = self._platforms[training.name]
        is_measured = platform.transform.measured_mask & training.measured_mask
        genes = columns.start + np.flatnonzero(is_measured)
        transform = platform.transform.select_features(np.flatnonzero(is_measured))

        rows = np.flatnonzero(platform.view.present_mask)
        rows = rows[get_evenly_spaced_indices(len(rows), MAX_PROFILE_SAMPLES)]
        values = np.vstack([transform.transform(batch) for batch in platform.view.take_rows(rows).iter_batches()])
        values = values * np.sqrt(self._gene_variance[genes])
        values = np.nan_to_num(values - self._centered_design[rows] @ model.factors.covariate_effects[:, genes])
        training_sd = training.sd[is_measured]
        profile = CohortProfile(
            values=values - values.mean(axis=0),
            mean=transform.mean,
            sd=transform.sd,
            training_mean=training.mean[is_measured] + training_sd * self._gene_mean[genes],
            training_sd=training_sd,
            loadings=model.covariance_factors.loadings[:, genes],
            other_effects=other_effects[:, genes],
            is_abundance=training.is_abundance and transform.is_abundance,
        )
        return profile, genes

    def estimate_target_moments(
        self, statistics: TrainingStatistics, targets: FloatArray, rows: IndexArray
    ) -> TargetMoments:
        """Find the moments under which the reference samples at `rows` get the η that their `targets` had in training.

        `targets` has the tasks of the first outcome.
        """
        model = self.model
        tasks = slice(targets.shape[1])
        weights = self.compute_aligned_weights()[tasks]
        effects = statistics.target_effects[tasks]
        expected_gene_means = (targets.mean(axis=0) - statistics.target_mean[tasks]) @ effects
        # The standardized genes still contain the effects of the covariates, which η does not.
        expected_gene_means += self._gene_mean
        expected_gene_means += self._centered_design[rows].mean(axis=0) @ model.factors.covariate_effects
        targets_per_eta = np.linalg.pinv(effects @ weights.T, rcond=1e-3)
        training_covariance = statistics.target_covariance[tasks, tasks]

        moments = statistics.target_moments
        step_size = 1.0
        previous_step = np.zeros(targets.shape[1])
        for _ in range(N_REFERENCE_ITERATIONS):
            residual = np.nan_to_num(expected_gene_means - self._compute_gene_means(moments, rows))
            step = residual @ weights.T @ targets_per_eta
            # Full steps oscillate if the classes are well separated and the reference class is rare (Kesten's rule).
            if step @ previous_step < 0:
                step_size /= 2
            previous_step = step
            mean = moments.mean[tasks] + step_size * step
            covariance = compute_target_covariance(model.outcomes[0], mean, training_covariance)
            moments = replace_first_outcome(moments, mean, covariance)
        return moments

    def _compute_gene_means(self, moments: TargetMoments, rows: IndexArray) -> FloatArray:
        """Average the aligned, standardized genes of the samples at `rows`. Unaligned views get NaN."""
        means = np.full(len(self.is_present), np.nan)
        for transform, columns in zip_view_slices(self.build_model(moments).views):
            if transform.name in self._platforms:
                view = self._platforms[transform.name].view.take_rows(rows)
                means[columns], _ = compute_standardized_moments(transform, view)
        return means


def replace_first_outcome(moments: TargetMoments, mean: FloatArray, covariance: FloatArray) -> TargetMoments:
    """Return a copy of `moments` with this `mean` and `covariance` for the tasks of the first outcome."""
    tasks = slice(len(mean))
    updated = TargetMoments(moments.mean.copy(), moments.covariance.copy())
    updated.mean[tasks] = mean
    updated.covariance[tasks, tasks] = covariance
    return updated

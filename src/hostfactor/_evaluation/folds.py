"""The folds of a cross-validation: how samples are assigned to them, and how they are run and their results pooled."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from hostfactor._arrays import IndexArray
from hostfactor._data.dataset import Dataset, group_rows_by_cohort
from hostfactor._data.groups import assign_folds, encode_groups
from hostfactor._data.metadata import MetadataColumn
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._evaluation import get_primary_metric
from hostfactor._evaluation.comparison_models import ComparisonKey, ComparisonModel, FoldData
from hostfactor._formatting import format_items
from hostfactor._model.drivers import build_driver_columns
from hostfactor._model.tables import build_prediction_table
from hostfactor._outcomes import compute_strata, encode_targets, fit_outcome
from hostfactor._parallel import JobContext, JobProgress, connect_to_scheduler, prestart_workers, run_jobs
from hostfactor._preprocessing import preprocessor
from hostfactor._preprocessing.cohorts import MIN_ALIGNMENT_SAMPLES, is_too_small_to_align
from hostfactor._preprocessing.quality_control import MIN_SAMPLES
from hostfactor._progress import ProgressCallback
from hostfactor._settings import Settings, uses_gibbs
from hostfactor.pipeline import predict_dataset

DEFAULT_N_FOLDS = 10
# The number of folds is never reduced below this for a small class, as 2 folds would halve a tiny training set.
MIN_REDUCED_FOLDS = 3
# The modules that a fold needs, including those that a fit imports lazily.
WORKER_MODULES = (__name__, "hostfactor._inference.variational", "hostfactor._regression.fitting")


def split_stratified(
    dataset: Dataset, groups: IndexArray | None, n_folds: int, seed: int
) -> tuple[IndexArray, list[Diagnostic]]:
    """Assign stratified group folds. There are fewer than `n_folds` if the groups or the classes are too few."""
    if n_folds < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, not {n_folds}.")
    outcomes = [fit_outcome(column) for column in dataset.outcomes]
    strata = compute_strata(outcomes, encode_targets(outcomes, dataset.outcomes, dataset.n_samples))
    if dataset.cohorts is not None:
        # Samples are compared within a fold and cohort, so each cohort's labels are spread evenly over the folds.
        strata = np.column_stack([encode_groups(np.array(dataset.cohorts.values)), strata])
    units = np.arange(dataset.n_samples) if groups is None else groups
    unit_name = "sample" if groups is None else "group"
    diagnostics = []
    n_units = int(units.max()) + 1
    if n_units < n_folds:
        n_folds = n_units
        message = f"There are only {n_units} {unit_name}s, so there are as many folds."
        diagnostics.append(make_info("folds_limited_by_groups", message, n_folds=n_folds))

    counts_by_outcome = {column.name: _count_units_by_label(column, units) for column in dataset.outcomes}
    for outcome in outcomes:
        counts = counts_by_outcome[outcome.name]
        singletons = [label for label, count in counts.items() if count < 2]
        if singletons:
            remedy = " Merge it with another class, or leave its label blank." if len(counts) > 1 else ""
            prefix = "The outcome" if singletons == [outcome.name] else f"In {outcome.name!r},"
            raise InputError(
                f"{prefix} {format_items(singletons)} has only one {unit_name}, so it cannot be in both the training "
                f"and the test set.{remedy}"
            )
        # A rank-based metric needs the two most frequent labels in each fold.
        max_folds = max(min(sorted(counts.values())[-2:]), MIN_REDUCED_FOLDS)
        if get_primary_metric(outcome).is_rank_based and max_folds < n_folds:
            n_folds = max_folds
            message = f"There are {n_folds} folds, so that each has different values of {outcome.name!r} to compare."
            diagnostics.append(make_info("folds_limited_by_classes", message, outcome=outcome.name, n_folds=n_folds))
    for name, counts in counts_by_outcome.items():
        small_classes = [label for label, count in counts.items() if count < n_folds]
        if small_classes:
            message = (
                f"In {name!r}, class {format_items(small_classes)} has fewer {unit_name}s than there are folds "
                f"({n_folds}), so its AUC is computed from the folds that contain it."
            )
            diagnostics.append(make_info("class_absent_from_folds", message, outcome=name, n_folds=n_folds))
    return assign_folds(strata, groups, n_folds, np.random.default_rng(seed)), diagnostics


def split_leave_one_out(
    dataset: Dataset, groups: IndexArray | None, leave_out: MetadataColumn, seed: int
) -> tuple[IndexArray, list[Diagnostic]]:
    """Assign one fold per value of `leave_out`, or merge values into stratified folds if most have only one label."""
    group_rows_by_cohort(leave_out, dataset.get_sample_ids())  # This raises if a value is missing.
    name = leave_out.name
    values, folds = np.unique(leave_out.values, return_inverse=True)
    if len(values) < 2:
        raise InputError(f"{name!r} has only one value, {format_items(values)}, so none can be left out.")
    if groups is not None:
        _, first_rows = np.unique(groups, return_index=True)
        leaking_rows = np.flatnonzero(folds != folds[first_rows][groups])
        if leaking_rows.size:
            raise InputError(
                f"Sample {format_items(dataset.get_sample_ids(leaking_rows))} is a duplicate of, or shares a group "
                f"with, a sample of another {name!r}. Leaving one out would test on subjects that are in the training "
                "set. If different subjects only have the same id, give --no-group."
            )
    for column in dataset.outcomes:
        is_rank_based = get_primary_metric(fit_outcome(column)).is_rank_based
        if is_rank_based and _compute_comparable_fraction(column, folds) < 1 / 2:
            message = f"Most {name!r} have only one {column.name!r}, so several are left out at a time."
            merged_folds, diagnostics = split_stratified(dataset, folds, len(values), seed)
            return merged_folds, [make_info("leave_out_merged", message, outcome=column.name), *diagnostics]
    diagnostics = []
    for column in dataset.outcomes:
        singletons = [label for label, count in _count_units_by_label(column, folds).items() if count < 2]
        if singletons:
            message = (
                f"In {column.name!r}, {format_items(singletons)} occurs in only one {name!r}, so it is absent from "
                "the training set of that fold."
            )
            diagnostics.append(make_info("class_in_one_fold", message, outcome=column.name))
    return folds, diagnostics


def validate_cohort_sizes(dataset: Dataset, folds: IndexArray) -> None:
    """Raise unless each fold can estimate each cohort's scale, from its training samples or else by alignment."""
    for name, rows in dataset.get_cohort_rows().items():
        min_train_count = len(rows) - np.bincount(folds[rows]).max()
        is_left_out_whole = min_train_count == 0
        is_too_small = len(rows) < MIN_ALIGNMENT_SAMPLES if is_left_out_whole else min_train_count < MIN_SAMPLES
        if is_too_small:
            raise InputError(
                f"Cohort {name!r} has only {len(rows)} samples. It needs {MIN_ALIGNMENT_SAMPLES} to be left out, or "
                f"else {MIN_SAMPLES} in each fold's training set. Exclude it with --where, or give it the name of a "
                "similar cohort."
            )


def _compute_comparable_fraction(column: MetadataColumn, folds: IndexArray) -> float:
    """Compute the fraction of the labeled samples whose fold has more than one distinct label."""
    labels = pd.Series(column.observed_values)
    n_distinct_labels = labels.groupby(folds[column.observed_mask]).transform("nunique")
    return (n_distinct_labels > 1).mean()


def _count_units_by_label(column: MetadataColumn, units: IndexArray) -> dict[Any, int]:
    """Count the distinct `units` in which each stratification label, such as a class, occurs."""
    outcome = fit_outcome(column)
    units_by_label = defaultdict(set)
    for value, unit in zip(column.values, units.tolist(), strict=True):
        label = None if value is None else outcome.get_stratification_label(value)
        if label is not None:
            units_by_label[label].add(unit)
    return {label: len(units_by_label[label]) for label in sorted(units_by_label)}


def prestart_fold_workers(settings: Settings, *, n_jobs: int | None, n_folds: int | None) -> None:
    """Start the local worker processes in the background, so that their imports overlap with the preceding work."""
    if not settings.scheduler:
        n_workers = min(_count_local_workers(settings, n_jobs), n_folds or DEFAULT_N_FOLDS)
        prestart_workers(n_workers, WORKER_MODULES)


def _count_local_workers(settings: Settings, n_jobs: int | None) -> int:
    # Each fit on a GPU assumes that all of its free memory is available.
    return 1 if settings.device == "cuda" else n_jobs or cpu_count()


class FoldResult(NamedTuple):
    """The test predictions of one fold's models, and a summary of its main fit."""

    predictions: pd.DataFrame
    comparison_predictions: dict[ComparisonKey, pd.DataFrame | None]
    fit_statistics: dict[str, float]
    converged: bool
    unused_views: list[str]


@dataclass(frozen=True, kw_only=True)
class FoldRunner:
    """The inputs that all folds share. `folds` has each sample's fold, counted from 0."""

    dataset: Dataset
    folds: IndexArray
    settings: Settings
    comparison_models: dict[ComparisonKey, ComparisonModel]

    def run_all(
        self, n_jobs: int | None, progress: ProgressCallback, concurrent_task: Callable[[], object] | None
    ) -> list[FoldResult]:
        """Run all folds, and `concurrent_task` either at the same time or before them.

        With a scheduler, data that fit in memory are sent to the cluster with one task per fold. Larger data stay
        distributed, and each fold runs locally and makes distributed passes over them.
        """
        fold_ids = np.unique(self.folds).tolist()
        is_in_memory = self.dataset.is_in_memory

        def report_progress(job_progress: JobProgress) -> None:
            progress("Cross-validating", job_progress.finished_count, len(fold_ids))

        if self.settings.scheduler and is_in_memory:
            if concurrent_task is not None:
                concurrent_task()
            worker_runner = replace(self, settings=replace(self.settings, scheduler=None))
            with connect_to_scheduler(self.settings.scheduler) as client:
                return run_jobs(worker_runner.run_fold, fold_ids, client=client, on_progress=report_progress)

        n_workers = 1 if self.dataset.is_on_device else _count_local_workers(self.settings, n_jobs)
        # A large fit or a Gibbs sampler uses all cores, so nothing is gained by running the folds at the same time.
        is_small_fit = is_in_memory and self.dataset.n_samples <= preprocessor.SUBSAMPLE_SIZE
        is_single_threaded = is_small_fit and not uses_gibbs(self.settings)
        if concurrent_task is not None and not (is_single_threaded and n_workers > 1):
            with threadpool_limits(1 if is_single_threaded else None):
                concurrent_task()
            concurrent_task = None
        return run_jobs(
            self.run_fold,
            fold_ids,
            n_workers=n_workers,
            use_processes=is_in_memory,
            on_progress=report_progress,
            concurrent_task=concurrent_task,
        )

    def run_fold(self, fold_id: int, job: JobContext) -> FoldResult:
        """Fit the main model and the comparison models without the fold `fold_id`, and predict its samples."""
        # The fit polls for cancellation whenever it reports progress, because a Gibbs sampler can run for minutes.
        fold = self._split_dataset(fold_id, progress=lambda *_: job.raise_if_cancelled())
        start_time = time.perf_counter()
        # A view has no training samples if, for example, only the held-out cohort has it.
        train_views = fold.train.views
        unused_views = [view.name for view in train_views if is_too_small_to_align(view) or not view.present_mask.any()]
        if 0 < len(unused_views) < len(train_views):
            fold = fold.select_views([view.name for view in train_views if view.name not in unused_views])
        try:
            main_fit = fold.fit()
        except InputError as error:
            raise InputError(f"With fold {fold_id + 1} held out: {error}") from error
        fit_seconds = time.perf_counter() - start_time
        model = main_fit.model
        if len(model.views) < len(fold.train.views):
            unused_views += [view.name for view in fold.train.views if view.name not in model.view_names]
            fold = fold.select_views(model.view_names)

        train_prediction = predict_dataset(model, fold.train)
        test_prediction = predict_dataset(model, fold.test)
        predictions = build_prediction_table(model, test_prediction)
        return FoldResult(
            predictions=predictions.assign(**build_driver_columns(model, test_prediction)),
            comparison_predictions={key: predict(fold, main_fit) for key, predict in self.comparison_models.items()},
            fit_statistics={
                "n_factors": model.n_factors,
                "fit_seconds": fit_seconds,
                "training_residual_norm": float(train_prediction.result.residual_norm.mean()),
                "test_residual_norm": float(test_prediction.result.residual_norm.mean()),
            },
            converged=model.fit_record.converged,
            unused_views=unused_views,
        )

    def _split_dataset(self, fold_id: int, progress: ProgressCallback) -> FoldData:
        is_test = self.folds == fold_id
        groups = self.dataset.groups
        # A relative of a test sample is not trained on. It can be in another fold if the folds are cohorts.
        is_excluded = is_test if groups is None else np.isin(groups, np.array(groups)[is_test])
        return FoldData(
            train=self.dataset.take_rows(np.flatnonzero(~is_excluded)).to_contiguous(),
            test=self.dataset.take_rows(np.flatnonzero(is_test)),
            settings=self.settings,
            progress=progress,
        )


def pool_predictions(tables: Sequence[pd.DataFrame], folds: IndexArray) -> pd.DataFrame:
    """Concatenate the folds' tables in the order of the samples. A class unseen in training gets the probability 0."""
    columns = max((table.columns for table in tables), key=len)
    for table in tables:
        columns = columns.union(table.columns, sort=False)
    pooled = pd.concat([table.reindex(columns=columns, fill_value=0.0) for table in tables])
    rows_in_fold_order = np.argsort(folds, kind="stable")
    return pooled.iloc[np.argsort(rows_in_fold_order)].assign(fold=folds + 1)

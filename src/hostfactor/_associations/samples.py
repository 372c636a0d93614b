"""The samples in which genes are tested, their values, and their subjects and cohorts."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray, to_float32, to_host
from hostfactor._associations.design import StudyDesign
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import encode_groups
from hostfactor._data.metadata import MetadataColumn
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._model.alignment import iterate_cohorts
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.matching import match_view
from hostfactor._model.screening import map_standardized_batches
from hostfactor._outcomes import compute_strata, encode_targets
from hostfactor._preprocessing.related_samples import REPLICATES_CODE


def validate_adjustments(model: FittedModel, given_names: Collection[str]) -> None:
    """Raise an `InputError` unless all covariates and predictors of `model` are among `given_names`."""
    if absent_names := [name for name in model.metadata_column_names if name not in given_names]:
        raise InputError(
            f"The tests are adjusted for the model's covariates and predictors, but {format_items(absent_names)} is "
            "not given. Pass covariates and predictors as in fit."
        )


def build_study_design(model: FittedModel, dataset: Dataset, time: MetadataColumn | None = None) -> StudyDesign:
    """Collect the roles of `dataset`. For the training samples, groups and cohorts default to those of the fit."""
    if time is not None:
        time.validate_length(dataset.n_samples)
    design = StudyDesign(
        adjustments=dataset.covariates + dataset.predictors,
        groups=dataset.get_group_codes(),
        cohorts=None if dataset.cohorts is None else encode_groups(np.array(dataset.cohorts.values, str)),
        time=time,
    )
    training = model.fit_record.sample_structure
    if training is None or not training.has_samples(dataset.get_sample_ids()):
        return design
    if design.groups is None:
        is_inferred = any(diagnostic.code == REPLICATES_CODE for diagnostic in model.fit_record.diagnostics)
        design = replace(design, groups=training.groups, are_groups_inferred=is_inferred)
    return replace(design, cohorts=training.cohorts) if design.cohorts is None else design


def select_balanced_rows(model: FittedModel, dataset: Dataset, max_count: int) -> IndexArray:
    """Select all samples or, if they exceed `max_count`, about equally many from each outcome stratum."""
    if dataset.n_samples <= max_count:
        return np.arange(dataset.n_samples)
    outcomes = model.outcomes[: len(dataset.outcomes)]
    strata = compute_strata(outcomes, encode_targets(outcomes, dataset.outcomes[: len(outcomes)], dataset.n_samples))
    order = np.random.default_rng(0).permutation(dataset.n_samples)
    # The constant column makes one stratum of all samples if there is no outcome.
    strata_table = pd.DataFrame(strata[order]).assign(constant=0)
    rank_in_stratum = strata_table.groupby(list(strata_table.columns)).cumcount().to_numpy()
    return np.sort(order[np.argsort(rank_in_stratum, kind="stable")[:max_count]])


def standardize_rows(
    model: FittedModel, dataset: Dataset, rows: IndexArray, *, check_shift: bool = False
) -> FloatArray:
    """Standardize the modeled genes of the samples `rows`, each cohort with its own transform. NaN is missing.

    Unless `check_shift` is set, the values are known to be on the scale of the training data.
    """
    standardized = np.empty((len(rows), len(model.gene_means)), np.float32)
    for cohort in iterate_cohorts(model, dataset):
        rows_in_cohort = np.flatnonzero(np.isin(cohort.rows, rows))
        if not rows_in_cohort.size:
            continue
        # Without the cohorts of a model that has several, each sample is read as the most similar one.
        scale = "auto" if check_shift or cohort.model.cohorts else None
        output_rows = np.flatnonzero(np.isin(rows, cohort.rows))
        for transform, view, columns in zip(cohort.model.views, cohort.dataset.views, model.view_slices, strict=True):
            matched = match_view(transform, replace(view.take_rows(rows_in_cohort), client=None))
            store_batch = partial(_store_batch, standardized[:, columns])
            map_standardized_batches(cohort.model, matched, scale, store_batch, [output_rows])
    return standardized


def _store_batch(output: FloatArray, values: FloatArray, output_rows: IndexArray) -> tuple[()]:
    """Write a batch into `output`. Returning the batches for concatenation would triple the memory."""
    output[output_rows] = to_host(to_float32(values))
    return ()

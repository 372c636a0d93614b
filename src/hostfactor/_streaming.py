"""Incremental training for `partial_fit`, on batches as they arrive.

A uniform reservoir sample of all batches is kept. Whenever the data have grown by half, or contain a new class, the fit
restarts from that sample, so that the first batches do not determine the genes, the preprocessing or the factors.
Between restarts, each batch is one step of stochastic variational inference.

The outcome model is refitted after every batch, to the reservoir and to a summary of all samples outside it.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset, reorder_views
from hostfactor._data.gene_ids import match_genes
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.name_matching import find_duplicates, normalize_labels
from hostfactor._data.operator import DataOperator
from hostfactor._data.values import stack_rows
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._inference import InferenceResult
from hostfactor._inference.replicability import fit_split_halves
from hostfactor._inference.stochastic import StochasticVI
from hostfactor._inference.variational import VariationalFit, run_batch, summarize_fit
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.prior_knowledge import validate_prior_knowledge
from hostfactor._preprocessing import preprocessor
from hostfactor._preprocessing.preprocessor import Preprocessor, TrainingData
from hostfactor._preprocessing.quality_control import DataSubsample, NoUsableFeatureError, compute_qc_statistics
from hostfactor._preprocessing.ranks import detect_ordinal
from hostfactor._regression.discarded_samples import convert_summary, summarize_discarded
from hostfactor._regression.fitting import RegressionResult, fit_predictor
from hostfactor._regression.likelihood_summary import LikelihoodSummary
from hostfactor._regression.panel_constraints import fit_preprocessor, resolve_panel_constraints
from hostfactor._settings import Settings, uses_gibbs, validate_settings
from hostfactor.pipeline import assemble_model

# The fit restarts when the number of samples reaches this multiple of the number at the last restart.
RESTART_GROWTH_RATIO = 1.5


class StreamingFit:
    """The state of an incremental fit between batches."""

    def __init__(self, settings: Settings) -> None:
        _validate_streaming_settings(settings)
        self._settings = settings
        self._rng = np.random.default_rng(settings.random_state)
        self._n_samples = 0
        self._n_samples_at_restart = 0
        self._labels_at_restart: frozenset[tuple[str, object]] = frozenset()
        # The reservoir holds the samples with the smallest random keys. Each has a key and a robust weight.
        self._reservoir: Dataset | None = None
        self._keys: FloatArray = np.zeros(0)
        self._weights: FloatArray = np.zeros(0)
        # The samples outside the reservoir, and the last predictor since the restart, around which more are expanded.
        self._summary: LikelihoodSummary | None = None
        self._feature_weights: FloatArray | None = None

    def add_batch(self, batch: Dataset) -> FittedModel:
        """Update the fit with `batch`, and return the new model. An invalid batch is not added to the reservoir."""
        combined = _load_dataset(batch) if self._reservoir is None else _concatenate_datasets(self._reservoir, batch)
        _validate_values(combined)
        validate_prior_knowledge(combined.views, self._settings)
        n_samples = self._n_samples + batch.n_samples
        keys = np.append(self._keys, self._rng.random(batch.n_samples))
        rows = np.sort(np.argsort(keys)[: preprocessor.SUBSAMPLE_SIZE])
        reservoir = _copy_rows(combined, rows)

        has_new_labels = not _collect_labels(reservoir) <= self._labels_at_restart
        needs_restart = has_new_labels or n_samples >= RESTART_GROWTH_RATIO * self._n_samples_at_restart
        data = self._fit_preprocessor(reservoir) if needs_restart else self._preprocessor.transform(reservoir)
        is_usable = data.layout.presence.any(axis=1)
        data, dataset = data.drop_unusable(reservoir)
        operator = data.build_operator(in_memory=True)
        weights = np.append(self._weights, np.ones(batch.n_samples))[rows]
        if needs_restart:
            self._restart_fit(data, operator)
            self._n_samples_at_restart = n_samples
            self._labels_at_restart = _collect_labels(reservoir)
            weights[is_usable] = self._svi.fit.weighting.weights
        else:
            self._take_step(combined.take_rows(np.arange(len(self._keys), len(keys))), n_samples)

        self._reservoir = reservoir
        self._keys = keys[rows]
        self._weights = weights
        self._n_samples = n_samples
        result = summarize_fit(
            self._svi.fit, data, operator, converged=self._converged, weights=weights[is_usable], n_samples=n_samples
        )
        discarded_rows = np.setdiff1d(np.arange(len(keys)), rows)
        discarded = combined.take_rows(discarded_rows) if discarded_rows.size else None
        regression = self._fit_predictor(result, dataset, discarded)
        return assemble_model(result, regression, dataset, self._half_loadings, self._settings)

    def _fit_predictor(self, result: InferenceResult, dataset: Dataset, discarded: Dataset | None) -> RegressionResult:
        """Add the `discarded` samples to the summary, and fit the outcome model to it and to the reservoir."""
        fit = partial(
            fit_predictor, result, dataset, self._settings, self._rng, panel_constraints=self._panel_constraints
        )
        if not dataset.outcomes:
            return fit()
        if discarded is not None:
            if self._feature_weights is None:
                self._feature_weights = fit(discarded_samples=self._summary).first_stage_weights
            summary = summarize_discarded(result, self._preprocessor.transform(discarded), self._feature_weights)
            self._summary = summary if self._summary is None else self._summary.add(summary)
        regression = fit(discarded_samples=self._summary)
        self._feature_weights = regression.first_stage_weights
        return regression

    def _fit_preprocessor(self, reservoir: Dataset) -> TrainingData:
        """Fit a new preprocessor to `reservoir`, under the constraints of any panel."""
        self._panel_constraints = resolve_panel_constraints(self._settings, reservoir)
        return fit_preprocessor(replace(reservoir, groups_are_complete=True), self._settings, self._panel_constraints)

    def _restart_fit(self, data: TrainingData, operator: DataOperator) -> None:
        """Fit the factors to `data` from scratch, and adopt its preprocessor."""
        fit = VariationalFit.from_training_data(data, operator, self._settings)
        self._converged = run_batch(fit, fit.weighting.operator, data.targets)
        self._svi = StochasticVI(fit, data.targets)
        self._half_loadings = fit_split_halves(data, fit.samples, self._settings, len(fit.state.loadings))
        if self._summary is not None:
            self._summary = convert_summary(self._summary, self._preprocessor, data.preprocessor)
        self._preprocessor: Preprocessor = data.preprocessor
        self._feature_weights = None

    def _take_step(self, batch: Dataset, n_samples: int) -> None:
        """Take one stochastic step, in which `batch` is weighted by its fraction of the `n_samples` so far."""
        data = self._preprocessor.transform(batch)
        if not data.layout.presence.any():
            return
        data, _ = data.drop_unusable(batch)
        operator = data.build_operator().weight_rows(np.ones(data.n_samples), self._svi.fit.weighting.center)
        self._svi.update(operator, data.targets, data.n_samples / n_samples, n_samples)


def _validate_streaming_settings(settings: Settings) -> None:
    validate_settings(settings)
    if uses_gibbs(settings) or settings.scheduler or settings.device != "cpu":
        raise InputError(
            "partial_fit takes variational steps on the local CPU, and supports no Gibbs sampling, scheduler or GPU; "
            f"got inference={settings.inference!r}, prior={settings.prior!r}, scheduler={settings.scheduler!r}, "
            f"device={settings.device!r}."
        )
    if settings.sensitivity or settings.specificity:
        raise InputError(
            "partial_fit takes no sensitivity or specificity, because choosing a threshold needs further fits; "
            f"got sensitivity={settings.sensitivity}, specificity={settings.specificity}."
        )


def _validate_values(dataset: Dataset) -> None:
    """Run the quality checks that raise an `InputError`, which a stochastic step would otherwise skip.

    A view without a usable feature is no error here, because the fit leaves it out if there is another.
    """
    for view in dataset.views:
        if view.present_mask.any():
            present_view = view.drop_absent_samples()
            is_ordinal = detect_ordinal(DataSubsample.from_view(present_view).values)
            with suppress(NoUsableFeatureError):
                compute_qc_statistics(present_view, is_ordinal=is_ordinal)


def _collect_labels(dataset: Dataset) -> frozenset[tuple[str, object]]:
    """Collect the (column name, level) pairs of the categorical outcomes and covariates."""
    columns = dataset.outcomes + dataset.covariates
    return frozenset((column.name, level) for column in columns for level in column.levels)


def _load_dataset(dataset: Dataset) -> Dataset:
    """Load the views into memory, without their sample ids."""
    views = [
        View(view.load_values(), view.genes, name=view.name, scale=view.scale, measured_rows=view.present_mask)
        for view in dataset.views
    ]
    return replace(dataset, views=views)


def _copy_rows(dataset: Dataset, rows: IndexArray) -> Dataset:
    """Select `rows` of an in-memory dataset. The values are copied, so that the other rows can be freed."""
    views = [replace(view, values=view.values[rows], measured_rows=view.present_mask[rows]) for view in dataset.views]
    return replace(dataset.take_rows(rows), views=views)


def _concatenate_datasets(reservoir: Dataset, batch: Dataset) -> Dataset:
    """Append the samples of `batch` to those of `reservoir`, in memory."""
    if (reservoir.groups is None) != (batch.groups is None):
        raise InputError("Pass groups with every batch or with none.")
    expected_genes = {view.name: (view.genes, view.n_genes) for view in reservoir.views}
    batch_views = reorder_views(expected_genes, batch.views)
    return Dataset(
        [_concatenate_views(view, batch_view) for view, batch_view in zip(reservoir.views, batch_views, strict=True)],
        outcomes=_concatenate_columns(reservoir.outcomes, batch.outcomes),
        covariates=_concatenate_columns(reservoir.covariates, batch.covariates),
        predictors=_concatenate_columns(reservoir.predictors, batch.predictors),
        groups=None if batch.groups is None else (reservoir.groups or []) + batch.groups,
    )


def _concatenate_views(view: View, batch_view: View) -> View:
    """Append the samples of `batch_view` to `view`, with the genes in the order of `view`."""
    batch_values = batch_view.load_values()
    if view.genes is not None and batch_view.genes is not None and list(batch_view.genes) != list(view.genes):
        if duplicates := find_duplicates(list(batch_view.genes)):
            raise InputError(
                f"The batch repeats the gene {format_items(duplicates)}, so it needs the genes of the first batch in "
                "the same order."
            )
        columns = match_genes(view.genes, batch_view.genes)
        if np.any(columns < 0):
            absent_genes = np.array(view.genes)[columns < 0]
            raise InputError(f"Each batch needs the genes of the first batch. Absent: {format_items(absent_genes)}.")
        batch_values = batch_values[:, columns]
    return replace(
        view,
        values=stack_rows([view.values, batch_values]),
        measured_rows=np.append(view.present_mask, batch_view.present_mask),
    )


def _concatenate_columns(columns: list[MetadataColumn], batch_columns: list[MetadataColumn]) -> list[MetadataColumn]:
    expected_types = [(column.name, column.kind) for column in columns]
    batch_types = [(column.name, column.kind) for column in batch_columns]
    if batch_types != expected_types:
        names = format_items(column.name for column in columns)
        raise InputError(f"Each batch needs the columns of the first batch, with the same types: {names}.")
    return [
        replace(column, values=normalize_labels(column.values + batch_column.values))
        for column, batch_column in zip(columns, batch_columns, strict=True)
    ]

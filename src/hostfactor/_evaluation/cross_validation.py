"""Cross-validation of the whole pipeline: each fold fits its own preprocessing, factors and outcome model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, MetadataColumn
from hostfactor._data.signatures import Signature
from hostfactor._diagnostics import Diagnostic, get_messages, make_info
from hostfactor._errors import InputError
from hostfactor._evaluation import Metrics, get_primary_metric
from hostfactor._evaluation.comparison_models import ComparisonKey, get_view_ablation_keys, select_comparison_models
from hostfactor._evaluation.folds import (
    DEFAULT_N_FOLDS,
    FoldResult,
    FoldRunner,
    pool_predictions,
    prestart_fold_workers,
    split_leave_one_out,
    split_stratified,
    validate_cohort_sizes,
)
from hostfactor._evaluation.metrics import (
    Bootstrap,
    compute_detailed_metrics,
    compute_metric_difference,
    compute_metrics,
    compute_subgroup_metrics,
    encode_blocks,
    split_into_subgroups,
    validate_outcome_names,
)
from hostfactor._evaluation.signatures import SignatureScores, build_comparison_table
from hostfactor._evaluation.validity import compute_permutation_p_value, evaluate_confounders
from hostfactor._evaluation.verdict import format_result_repr
from hostfactor._formatting import format_items
from hostfactor._io.signatures import read_signatures
from hostfactor._model.tables import add_true_values
from hostfactor._outcomes import Outcome
from hostfactor._preprocessing.preprocessor import LEAKAGE_GUARD_CODES, MAX_COMPARED_SAMPLES, Preprocessor, TrainingData
from hostfactor._preprocessing.related_samples import raise_if_groups_are_ambiguous
from hostfactor._progress import ProgressCallback, ignore_progress, show_notebook_progress
from hostfactor._regression.panel_constraints import resolve_panel_constraints
from hostfactor._settings import Settings, uses_gibbs
from hostfactor.pipeline import validate_fit


@dataclass(frozen=True)
class Validation:
    """The result of `cross_validate`.

    Attributes
    ----------
    predictions : DataFrame
        Each sample's held-out prediction, fold and true value, as in predictions.tsv.
    metrics : dict
        The metrics of each outcome, as in metrics.json.
    diagnostics : list of Diagnostic
        How the samples were grouped and split, and any problems in the folds.
    """

    predictions: pd.DataFrame
    metrics: dict[str, Metrics]
    diagnostics: list[Diagnostic]

    def __repr__(self) -> str:
        return format_result_repr("Validation", self.metrics, "metrics, predictions, comparisons, notices")

    @property
    def notices(self) -> list[str]:
        """The messages of `diagnostics`."""
        return get_messages(self.diagnostics)

    @property
    def comparisons(self) -> pd.DataFrame:
        """Each published signature beside the model, as in comparisons.tsv."""
        return build_comparison_table(self.metrics)


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any,
    groups: Any = None,
    covariates: Any = None,
    *,
    predictors: Any = None,
    cohorts: Any = None,
    sample_weight: Any = None,
    sheet: Any = None,
    n_folds: int | None = None,
    leave_out: Any = None,
    baselines: bool = False,
    signatures: Any = None,
    by: Any = None,
    jobs: int | None = None,
) -> Validation:
    """Estimate the accuracy of an estimator on held-out samples, as `hostfactor cv` does.

    Parameters
    ----------
    estimator : FactorClassifier, FactorRegressor, FactorOrdinal or FactorSurvival
        Provides the settings. It is not modified.
    X, y, groups, covariates, predictors, cohorts
        As in the estimator's `fit`. The predictors, the genes and each of several views are also evaluated alone. With
        `cohorts`, one cohort is left out at a time, unless `n_folds` or `leave_out` is given.
    sample_weight : one value per sample, optional
        The weights in each fold's fit. The metrics are unweighted, but exclude the samples of weight 0.
    sheet : DataFrame, optional
        Further sample metadata; by default the `obs` of an AnnData. It is searched for repeated subjects, and for
        confounders, such as batches, that the genes may predict instead of the outcome.
    n_folds : int, default 10
        The number of stratified folds, which keep related samples together. It is reduced if a class is too small to
        be in each fold.
    leave_out : one value per sample, optional
        Hold out one value at a time, such as a cohort. It cannot be combined with `n_folds`.
    baselines : bool
        Whether to also run an elastic net, ridge regression and the two-step fit, on the same folds.
    signatures : dict, path or DataFrame, optional
        Published signatures to evaluate on the same samples: by name, a list of genes in which a down gene starts with
        a minus sign, or weights by gene. A path is that of a GMT file or of a table of weights.
    by : one value per sample, or a DataFrame, optional
        Also compute the metrics within each level of these columns.
    jobs : int, optional
        The number of folds that run at once; by default the number of cores. It does not affect the result.

    Returns
    -------
    Validation
        With `predictions`, `metrics`, `comparisons` and `notices`. `make_report` accepts it.
    """
    # These modules import scikit-learn, which the command line does not need.
    from hostfactor.estimators._base import FactorEstimator
    from hostfactor.estimators._inputs import (
        apply_sample_weight,
        convert_columns,
        convert_labels,
        convert_metadata,
        convert_sample_weight,
    )

    if not isinstance(estimator, FactorEstimator) or estimator.outcome_kind is None:
        raise InputError(
            "The first argument of cross_validate must be an estimator with an outcome, such as FactorClassifier(); "
            f"got {type(estimator).__name__}."
        )
    if n_folds is not None and leave_out is not None:
        raise InputError("Give n_folds or leave_out, not both.")
    dataset = estimator._build_dataset(X, y, groups, covariates, predictors, cohorts)
    metadata = getattr(X, "obs", None) if sheet is None else sheet
    if metadata is not None:
        model_column_names = {column.name for column in dataset.model_columns}
        dataset = replace(dataset, annotations=convert_metadata(metadata, X, model_column_names))

    leave_out_column = None
    if leave_out is not None:
        leave_out_column = MetadataColumn.from_values("leave_out", convert_labels(leave_out, X, "leave_out"), CLASSES)
        leave_out_column.validate_length(dataset.n_samples)
    by_values = {} if by is None else convert_columns(by, X, "by")
    by_columns = [MetadataColumn.from_values_lenient(name, values) for name, values in by_values.items()]
    for column in by_columns:
        column.validate_length(dataset.n_samples)

    if sample_weight is not None:
        weights = convert_sample_weight(sample_weight, X, dataset.n_samples)
        dataset = apply_sample_weight(dataset, weights)
        weighted_rows = np.flatnonzero(weights)
        by_columns = [column.take_rows(weighted_rows) for column in by_columns]
        if leave_out_column is not None:
            leave_out_column = leave_out_column.take_rows(weighted_rows)
    with show_notebook_progress() as progress:
        return cross_validate_dataset(
            dataset,
            estimator._build_settings(),
            n_folds=n_folds,
            leave_out=leave_out_column,
            baselines=baselines,
            signatures=read_signatures(signatures),
            by=by_columns,
            jobs=jobs,
            progress=progress,
        )


def cross_validate_dataset(
    dataset: Dataset,
    settings: Settings,
    *,
    n_folds: int | None = None,
    leave_out: MetadataColumn | None = None,
    baselines: bool = False,
    signatures: Sequence[Signature] = (),
    by: Sequence[MetadataColumn] = (),
    jobs: int | None = None,
    progress: ProgressCallback = ignore_progress,
    concurrent_task: Callable[[], object] | None = None,
) -> Validation:
    """Cross-validate a fit with `settings`. The options are those of `cross_validate`.

    `concurrent_task` is other work, such as the fit to all samples. It runs while the folds do, or else before them.
    """
    validate_fit(dataset, settings)
    validate_outcome_names([column.name for column in dataset.outcomes], has_cohorts=dataset.cohorts is not None)
    resolve_panel_constraints(settings, dataset)  # An absent gene raises here, before any fold starts.
    if uses_gibbs(settings):
        settings = replace(settings, n_jobs=1)  # The folds already use all cores.
    comparison_models = select_comparison_models(dataset, settings, baselines=baselines)
    subgroups = {column.name: split_into_subgroups(column) for column in by}
    if dataset.is_in_memory:
        expected_n_folds = n_folds if leave_out is None else len(set(leave_out.values))
        prestart_fold_workers(settings, n_jobs=jobs, n_folds=expected_n_folds)

    dataset = dataset.load_for_fit(settings)
    signature_scores = SignatureScores.from_pooled_dataset(signatures, dataset, settings)
    # The preprocessing of all samples serves only to detect related samples and to run the permutation test.
    data = Preprocessor.fit_transform(dataset, settings)
    raise_if_groups_are_ambiguous(data.preprocessor.diagnostics)
    diagnostics = [diagnostic for diagnostic in data.preprocessor.diagnostics if diagnostic.code in LEAKAGE_GUARD_CODES]
    if leave_out is None and n_folds is None and data.cohorts is not None:
        leave_out = dataset.cohorts
    folds, split_diagnostics = _split_samples(dataset, data, n_folds, leave_out, settings.random_state)
    diagnostics += split_diagnostics
    validate_cohort_sizes(dataset, folds)

    dataset = data.apply_decisions(dataset)
    runner = FoldRunner(dataset=dataset, folds=folds, settings=settings, comparison_models=comparison_models)
    results = runner.run_all(jobs, progress, concurrent_task)

    predictions = pool_predictions([result.predictions for result in results], folds)
    scorer = _PooledScorer(
        dataset=dataset,
        data=data,
        predictions=predictions,
        comparison_predictions=_pool_comparison_predictions(results, folds),
        fit_statistics=_summarize_fit_statistics(results),
        subgroups=subgroups,
        bootstrap=Bootstrap(data.groups, settings.random_state, cohorts=data.cohorts),
    )
    outcomes = data.preprocessor.outcomes
    metrics = {
        column.name: scorer.score_outcome(outcome, column)
        for outcome, column in zip(outcomes, dataset.outcomes, strict=True)
    }
    for outcome, column in zip(outcomes, dataset.outcomes, strict=True):
        metrics[column.name] |= signature_scores.compare_with_model(outcome, column, predictions, scorer.bootstrap)
        if leave_out is not None:
            is_cohort = dataset.cohorts is not None and leave_out.values == dataset.cohorts.values
            metrics[column.name] |= {"left_out": leave_out.name, "folds_are_cohorts": is_cohort}
    diagnostics += signature_scores.diagnose(metrics)
    diagnostics += _diagnose_unevaluated_views(dataset, metrics)
    diagnostics += _diagnose_folds(results)
    if dataset.cohorts is not None:
        predictions = predictions.assign(cohort=dataset.cohorts.values)
    return Validation(add_true_values(predictions, outcomes, dataset.outcomes), metrics, diagnostics)


def _split_samples(
    dataset: Dataset, data: TrainingData, n_folds: int | None, leave_out: MetadataColumn | None, seed: int
) -> tuple[IndexArray, list[Diagnostic]]:
    """Assign each sample to a fold: a level of `leave_out`, or else a stratified one."""
    if leave_out is not None:
        return split_leave_one_out(dataset, dataset.get_group_codes(data.original_rows), leave_out, seed)
    return split_stratified(dataset, data.groups, DEFAULT_N_FOLDS if n_folds is None else n_folds, seed)


def _pool_comparison_predictions(results: list[FoldResult], folds: IndexArray) -> dict[ComparisonKey, pd.DataFrame]:
    """Pool the predictions of each comparison model that could be fitted in every fold."""
    pooled = {}
    for key in results[0].comparison_predictions:
        fold_tables = [result.comparison_predictions[key] for result in results]
        fitted_tables = [table for table in fold_tables if table is not None]
        if len(fitted_tables) == len(results):
            pooled[key] = pool_predictions(fitted_tables, folds)
    return pooled


def _summarize_fit_statistics(results: list[FoldResult]) -> Metrics:
    """Compute the mean and standard deviation over the folds of each fit statistic."""
    statistics = pd.DataFrame([result.fit_statistics for result in results])
    return {name: {"mean": float(statistics[name].mean()), "sd": float(statistics[name].std())} for name in statistics}


@dataclass(frozen=True, kw_only=True)
class _PooledScorer:
    """The pooled results of all folds, from which each outcome's entry in metrics.json is computed."""

    dataset: Dataset
    data: TrainingData
    predictions: pd.DataFrame
    comparison_predictions: dict[ComparisonKey, pd.DataFrame]
    fit_statistics: Metrics
    subgroups: dict[str, dict[str, IndexArray]]  # The rows of each level of each `by` column.
    bootstrap: Bootstrap

    def score_outcome(self, outcome: Outcome, column: MetadataColumn) -> Metrics:
        """Compute all metrics of one outcome."""
        dataset = self.dataset
        metrics = compute_detailed_metrics(column, self.predictions, self.bootstrap) | self.fit_statistics
        if len(dataset.views) > 1:
            metrics["views"] = self._score_views(outcome, column)
        metrics["within"] = self._score_confounders(column)
        if dataset.cohorts is not None:
            metrics["cohorts"] = self._score_subgroups(column, dataset.get_cohort_rows())
        if self.subgroups:
            metrics["by"] = {name: self._score_subgroups(column, rows) for name, rows in self.subgroups.items()}
        primary = get_primary_metric(outcome)
        is_inconclusive = metrics[primary.interval_key][0] < primary.grade_thresholds[-1]
        if is_inconclusive and dataset.n_samples <= MAX_COMPARED_SAMPLES:
            metrics["p_value"] = self._run_permutation_test(outcome, column)
        return metrics | self._score_comparison_models(outcome, column)

    def _score_confounders(self, column: MetadataColumn) -> dict[str, Metrics]:
        """Test every metadata column as a confounder, whatever its role."""
        dataset = self.dataset
        cohorts = [] if dataset.cohorts is None else [dataset.cohorts]
        candidates = dataset.covariates + dataset.annotations + cohorts
        results = evaluate_confounders(column, candidates, self.predictions, self.bootstrap)
        if dataset.predictors:
            # The full model depends on the predictors by construction. The question is whether the genes do.
            gene_predictions = self.comparison_predictions[ComparisonKey("alone", "genes")]
            results |= evaluate_confounders(column, dataset.predictors, gene_predictions, self.bootstrap)
        return results

    def _score_subgroups(self, column: MetadataColumn, subgroups: dict[str, IndexArray]) -> dict[str, Metrics]:
        return compute_subgroup_metrics(column, self.predictions, self.bootstrap, subgroups)

    def _score_views(self, outcome: Outcome, column: MetadataColumn) -> dict[str, Metrics]:
        """Evaluate each view alone and its gain over the other views, on the samples that have the view."""
        results = {}
        for view in self.dataset.views:
            alone_key, without_key = get_view_ablation_keys(self.dataset, view.name)
            if alone_key not in self.comparison_predictions or without_key not in self.comparison_predictions:
                continue
            rows = np.flatnonzero(view.present_mask)
            labels = column.take_rows(rows)
            if labels.levels != column.levels or not labels.observed_mask.any():
                continue
            bootstrap = self.bootstrap.take_rows(rows)
            without_view = self.comparison_predictions[without_key].iloc[rows]
            results[view.name] = {
                "n_samples": int(labels.observed_mask.sum()),
                "alone": compute_metrics(labels, self.comparison_predictions[alone_key].iloc[rows], bootstrap),
                "without": compute_metrics(labels, without_view, bootstrap),
                **compute_metric_difference(outcome, labels, self.predictions.iloc[rows], without_view, bootstrap),
            }
        return results

    def _score_comparison_models(self, outcome: Outcome, column: MetadataColumn) -> dict[str, Metrics]:
        """Evaluate the comparison models other than the view ablations, by section and name."""
        sections: dict[str, dict[Any, Metrics]] = {}
        for (section, name), predictions in self.comparison_predictions.items():
            if section == "views":
                continue
            metrics = compute_metrics(column, predictions, self.bootstrap)
            if section == "alone":
                metrics |= compute_metric_difference(outcome, column, self.predictions, predictions, self.bootstrap)
            sections.setdefault(section, {})[name] = metrics
        return sections

    def _run_permutation_test(self, outcome: Outcome, column: MetadataColumn) -> float:
        is_labeled = column.observed_mask
        features, _ = self.data.compute_similarity_features()
        groups = np.arange(len(is_labeled)) if self.data.groups is None else self.data.groups
        return compute_permutation_p_value(
            features=features[is_labeled],
            targets=outcome.encode_targets(column)[is_labeled],
            predictions=self.predictions[outcome.task_names].to_numpy(float)[is_labeled],
            folds=encode_blocks(self.predictions["fold"].to_numpy(), self.data.cohorts)[is_labeled],
            groups=groups[is_labeled],
            seed=self.bootstrap.seed,
        )


def _diagnose_unevaluated_views(dataset: Dataset, metrics: dict[str, Metrics]) -> list[Diagnostic]:
    """Report, for each outcome, the views whose contribution could not be evaluated."""
    if len(dataset.views) == 1:
        return []
    diagnostics = []
    for outcome_name, outcome_metrics in metrics.items():
        view_names = [view.name for view in dataset.views if view.name not in outcome_metrics["views"]]
        if view_names:
            message = f"Too few samples have, or lack, the view {format_items(view_names)} to evaluate what it adds."
            diagnostics.append(make_info("view_not_evaluated", message, outcome=outcome_name, views=view_names))
    return diagnostics


def _diagnose_folds(results: list[FoldResult]) -> list[Diagnostic]:
    """Report the views that some folds could not use, and the fits that did not converge."""
    n_folds = len(results)
    diagnostics = []
    for view_name, count in Counter(name for result in results for name in result.unused_views).items():
        message = f"In {count} of {n_folds} folds, too few training samples have or vary in the view {view_name!r}."
        diagnostics.append(make_info("view_unused_in_folds", message, view=view_name, n_folds=count))
    n_unconverged = sum(not result.converged for result in results)
    if n_unconverged:
        message = f"The fit did not converge in {n_unconverged} of {n_folds} folds."
        diagnostics.append(make_info("folds_not_converged", message, n_folds=n_unconverged))
    return diagnostics

"""Score published signatures, and compare each with the model's predictions for the same samples.

A signature has no fitted parameter. Its genes are normalized within each cohort without the labels, and all its
metrics are based on ranks, because its score is not calibrated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.dataset import Dataset
from hostfactor._data.gene_lookup import find_features
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.name_matching import get_label_key
from hostfactor._data.signatures import Signature
from hostfactor._data.values import take_columns, to_dense
from hostfactor._data.view import View
from hostfactor._diagnostics import Diagnostic, make_info
from hostfactor._errors import InputError
from hostfactor._evaluation import Metrics, get_evaluator
from hostfactor._evaluation.evaluator import RankingTask
from hostfactor._evaluation.metrics import CHANCE_CONCORDANCE, Bootstrap, compare_with_score, select_labeled_samples
from hostfactor._formatting import format_count, format_items
from hostfactor._outcomes import Outcome
from hostfactor._preprocessing.normalized_logs import fit_normalized_logs, iter_normalized_logs
from hostfactor._settings import Settings, get_view_value

# The key of an outcome's comparisons in its `Metrics`. Its value has one dict for each row of comparisons.tsv.
COMPARISONS_KEY = "signatures"
# The cohort of the rows that cover all samples.
ALL_COHORTS = "all"
# The metrics of a signature, of which each row has one.
METRIC_LABELS = {"auc": "AUC", "c_index": "concordance"}

type ViewScales = str | Mapping[str, str]


class CohortScores(NamedTuple):
    """The scores of the samples `rows` under each signature, with the genes that each signature could not use."""

    rows: IndexArray
    scores: FloatArray  # Signatures x samples, with NaN for a sample that lacks all genes of a signature.
    absent_genes: list[list[str]]


@dataclass(frozen=True)
class SignatureScores:
    """The scores of all `signatures`, by cohort."""

    signatures: Sequence[Signature]
    cohorts: dict[str, CohortScores]

    @classmethod
    def from_pooled_dataset(
        cls, signatures: Sequence[Signature], dataset: Dataset, settings: Settings
    ) -> SignatureScores:
        """Score a dataset that may have a cohort column."""
        scales = {view.name: _get_declared_scale(view, settings) for view in dataset.views}
        cohorts = {}
        for name, rows in (dataset.get_cohort_rows() or {ALL_COHORTS: np.arange(dataset.n_samples)}).items():
            views = [view.take_rows(rows) for view in dataset.views]
            cohorts[name] = _score_cohort(signatures, views, rows, scales, settings.gene_symbols)
        return cls(signatures, cohorts)

    @classmethod
    def from_cohorts(
        cls,
        signatures: Sequence[Signature],
        datasets: Mapping[str, Dataset],
        scales: Mapping[str, ViewScales],
        symbols: Mapping[str, str] | None,
    ) -> SignatureScores:
        """Score one dataset per cohort, with the samples numbered as in their concatenation."""
        cohorts = {}
        first_row = 0
        for name, dataset in datasets.items():
            rows = first_row + np.arange(dataset.n_samples)
            cohorts[name] = _score_cohort(signatures, dataset.views, rows, scales[name], symbols)
            first_row += dataset.n_samples
        return cls(signatures, cohorts)

    def __post_init__(self) -> None:
        if self.signatures and all(np.isnan(cohort.scores).all() for cohort in self.cohorts.values()):
            genes = format_items(gene for signature in self.signatures for gene in signature.weights)
            raise InputError(
                f"The data have none of the signatures' genes, {genes}. If their features are probes, give the genes "
                "with --platform."
            )

    def compare_with_model(
        self, outcome: Outcome, column: MetadataColumn, predictions: pd.DataFrame, bootstrap: Bootstrap
    ) -> Metrics:
        """Compare each signature with `predictions` in all cohorts together and, if there are several, in each."""
        records = []
        for index, signature in enumerate(self.signatures):
            selections = {name: [cohort] for name, cohort in self.cohorts.items()}
            if len(self.cohorts) > 1:
                selections = {_get_overall_name(self.cohorts): list(self.cohorts.values())} | selections
            for name, cohorts in selections.items():
                scores = np.full(len(predictions), np.nan)
                for cohort in cohorts:
                    scores[cohort.rows] = cohort.scores[index]
                # As in the model's own metrics, the folds of one cohort among several are pooled.
                table = predictions if len(cohorts) == len(self.cohorts) else predictions.assign(fold=1)
                absent_genes = dict.fromkeys(gene for cohort in cohorts for gene in cohort.absent_genes[index])
                genes = {
                    "n_genes": len(signature.weights) + len(signature.unscored_genes),
                    "absent_genes": ",".join([*absent_genes, *signature.unscored_genes]),
                }
                for result in _compare_scores(signature, scores, outcome, column, table, bootstrap) or [{}]:
                    records.append({"signature": signature.name, "cohort": name, **result, **genes})
        return {COMPARISONS_KEY: records} if records else {}

    def diagnose(self, metrics: Mapping[str, Metrics]) -> list[Diagnostic]:
        """Report the signatures that lack genes, and those whose score is clearly lower in their class."""
        incomplete_names = []
        reversed_names = []
        for outcome_metrics in metrics.values():
            for record in select_overall_records(outcome_metrics):
                if record["absent_genes"]:
                    incomplete_names.append(record["signature"])
                if len(outcome_metrics.get("classes", [])) <= 2 and is_reversed(record):
                    reversed_names.append(record["signature"])
        diagnostics = []
        if incomplete_names:
            names = list(dict.fromkeys(incomplete_names))
            message = (
                f"{format_count(len(names), 'signature', 'is', 'are')} scored without genes that are absent, constant "
                f"or unsigned: {format_items(names)}. The comparisons list those genes."
            )
            diagnostics.append(make_info("signature_genes_absent", message, signatures=names))
        if reversed_names:
            names = list(dict.fromkeys(reversed_names))
            message = (
                f"The score of {format_items(names)} is clearly worse than chance, so it may be defined for the "
                "opposite outcome. If so, reverse its signs, or name its class in --positive."
            )
            diagnostics.append(make_info("signature_reversed", message, signatures=names))
        return diagnostics


def build_comparison_table(metrics: Mapping[str, Metrics]) -> pd.DataFrame:
    """Tabulate the comparisons of all outcomes, as in comparisons.tsv. The table is empty without signatures."""
    records = [
        {"outcome": name, **record} for name, entry in metrics.items() for record in entry.get(COMPARISONS_KEY, [])
    ]
    table = pd.DataFrame(records)
    leading_columns = ["signature", "cohort", "outcome"]
    trailing_columns = ["n_genes", "absent_genes"]
    other_columns = table.columns.difference(leading_columns + trailing_columns, sort=False)
    return table.reindex(columns=[*leading_columns, *other_columns, *trailing_columns])


def select_overall_records(metrics: Metrics) -> list[Metrics]:
    """Select one outcome's comparisons that cover all samples."""
    records = metrics.get(COMPARISONS_KEY, [])
    return [record for record in records if record["cohort"] == records[0]["cohort"]]


def get_metric_key(record: Metrics) -> str | None:
    """Return the key of the metric in a comparison, or None if the signature could not be evaluated."""
    return next((key for key in METRIC_LABELS if key in record), None)


def is_reversed(record: Metrics) -> bool:
    """Return whether the confidence interval of a signature's metric lies below chance."""
    return record.get(f"{get_metric_key(record)}_upper", 1) < CHANCE_CONCORDANCE


def _get_overall_name(cohorts: Mapping[str, CohortScores]) -> str:
    """Return a name for all cohorts together. A cohort of acute lymphoblastic leukemia may itself be named "all"."""
    return ALL_COHORTS if ALL_COHORTS not in cohorts else " + ".join(cohorts)


def _score_cohort(
    signatures: Sequence[Signature],
    views: Sequence[View],
    rows: IndexArray,
    scales: ViewScales,
    symbols: Mapping[str, str] | None,
) -> CohortScores:
    """Score each signature in the view that has most of its genes."""
    genes = list(dict.fromkeys(gene for signature in signatures for gene in signature.weights))
    logs_by_view = [_load_logs(view, genes, get_view_value("scale", scales, view.name), symbols) for view in views]
    scores = np.empty((len(signatures), len(rows)))
    absent_genes = []
    for index, signature in enumerate(signatures):
        candidates = [logs[list(signature.weights)] for logs in logs_by_view]
        logs = max(candidates, key=lambda candidate: np.count_nonzero(candidate.count()))
        is_measured = logs.notna().any().to_numpy()
        completed_logs = logs.fillna(logs.mean()).fillna(0).to_numpy()
        scores[index] = completed_logs @ signature.compute_coefficients(is_measured)
        scores[index, logs.isna().all(axis=1)] = np.nan
        absent_genes.append(logs.columns[~is_measured].tolist())
    return CohortScores(rows, scores, absent_genes)


def _load_logs(view: View, genes: list[str], scale: str, symbols: Mapping[str, str] | None) -> pd.DataFrame:
    """Compute the normalized logs of `genes`, each as the mean over its features, or NaN if none of them varies."""
    logs = pd.DataFrame(np.nan, range(view.n_samples), genes)
    features_by_gene = find_features(genes, view.genes or [], symbols) if genes else {}
    features = frozenset(feature for names in features_by_gene.values() for feature in names)
    if not features or not view.present_mask.any():
        return logs
    feature_logs = _load_percentiles(view, features) if scale == "ranks" else _load_feature_logs(view, scale, features)
    feature_logs.index = np.flatnonzero(view.present_mask)
    gene_logs = {gene: feature_logs.reindex(columns=names).mean(axis=1) for gene, names in features_by_gene.items()}
    return pd.DataFrame(gene_logs, logs.index)


def _get_declared_scale(view: View, settings: Settings) -> str:
    """Return the scale that `settings` declare. The rank likelihood alone declares that only the order is valid."""
    scale = get_view_value("scale", settings.scale, view.name)
    is_ranked = get_view_value("likelihood", settings.likelihood, view.name) == "rank"
    return "ranks" if is_ranked and scale == "auto" and view.scale != "ct" else scale


def _load_feature_logs(view: View, scale: str, features: frozenset[str]) -> pd.DataFrame:
    fit = fit_normalized_logs(view, scale, features)
    names = [fit.transform.genes[index] for index in fit.transform.selected_indices]
    return pd.DataFrame(np.vstack(list(iter_normalized_logs(fit, np.float64))), columns=names)


def _load_percentiles(view: View, features: frozenset[str]) -> pd.DataFrame:
    """Rank the samples in each of `features` that varies. The ranks replace the logs of values that have no scale."""
    indices = np.flatnonzero(view.get_gene_mask(features))
    batches = [to_dense(take_columns(batch, indices)) for batch in view.drop_absent_samples().iter_batches()]
    values = pd.DataFrame(np.vstack(batches), columns=view.get_gene_names(indices))
    return values.loc[:, values.nunique() > 1].rank(pct=True).T.groupby(level=0).mean().T


def _compare_scores(
    signature: Signature,
    scores: FloatArray,
    outcome: Outcome,
    column: MetadataColumn,
    predictions: pd.DataFrame,
    bootstrap: Bootstrap,
) -> list[Metrics]:
    """Compare `scores` with the model on each applicable task, in the labeled samples whose score is not NaN."""
    rows = np.flatnonzero(column.observed_mask & ~np.isnan(scores))
    if not rows.size:
        return []
    evaluator = get_evaluator(outcome)
    bootstrap = bootstrap.take_rows(rows)
    samples = select_labeled_samples(evaluator, column.take_rows(rows), predictions.iloc[rows], bootstrap)
    results = []
    for task in _select_tasks(evaluator.list_ranking_tasks(samples), signature.high_class):
        comparison = compare_with_score(task, scores[rows], samples, bootstrap)
        if comparison:
            class_entry = {} if task.class_name is None else {"class": task.class_name}
            results.append({**class_entry, "n_samples": len(rows), **comparison})
    return results


def _select_tasks(tasks: list[RankingTask], high_class: str | None) -> list[RankingTask]:
    """Select the task of the class that a high score indicates or, if there is no such class, the default tasks."""
    class_key = None if high_class is None else get_label_key(high_class)
    named_tasks = [task for task in tasks if task.class_name and get_label_key(task.class_name) == class_key]
    return named_tasks or [task for task in tasks if task.is_default]

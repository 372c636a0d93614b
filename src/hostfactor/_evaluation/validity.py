"""Tests of two alternative explanations of a cross-validation result: chance, and confounding.

Permuting the labels against fixed predictions would be anticonservative, because the labels also trained the models.
The permutation test therefore repeats the whole cross-validation for each permutation, on the same folds. Kernel ridge
regression is a surrogate for the model in those repeats: its out-of-fold predictions have a closed form, and under the
null hypothesis the ranks of any linear model's predictions are similarly distributed.

The confounder search looks for a metadata column, such as a batch, that the genes may predict instead of the outcome.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._data.groups import encode_groups, sum_by_group
from hostfactor._data.metadata import CLASSES, MetadataColumn, format_level
from hostfactor._data.name_matching import normalize_name
from hostfactor._evaluation import Metrics, get_evaluator
from hostfactor._evaluation.metrics import Bootstrap, compute_stratified_metric
from hostfactor._outcomes import fit_outcome
from hostfactor._preprocessing.similarity import compute_cosine_similarity, compute_held_out_residuals

N_PERMUTATIONS = 999
PERMUTATION_BATCH_SIZE = 111
# A permuted statistic within this distance of the observed one is a tie, since the permutations use float32.
TIE_TOLERANCE = 1e-4
# The maximum number of quantile bins into which a continuous confounder is divided.
MAX_CONFOUNDER_BINS = 20


def compute_permutation_p_value(
    features: FloatArray, targets: FloatArray, predictions: FloatArray, folds: IndexArray, groups: IndexArray, seed: int
) -> float:
    """Test the association of the out-of-fold `predictions` with the `targets`, both N x T, by permutation."""
    rng = np.random.default_rng(seed)
    n_samples, n_tasks = targets.shape
    fold_rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
    smoother = compute_out_of_fold_smoother(features, fold_rows).astype(np.float32)
    observed_statistic = compute_rank_statistic(targets[:, None], predictions[:, None], fold_rows).item()
    n_extreme = 0
    for _ in range(N_PERMUTATIONS // PERMUTATION_BATCH_SIZE):
        permuted_targets = np.empty((n_samples, PERMUTATION_BATCH_SIZE, n_tasks), np.float32)
        for rows in fold_rows:
            permuted_targets[rows] = permute_targets(targets[rows], encode_groups(groups[rows]), rng)
        null_predictions = np.tensordot(smoother, permuted_targets, 1)
        null_statistics = compute_rank_statistic(permuted_targets, null_predictions, fold_rows)
        n_extreme += int(np.sum(null_statistics >= observed_statistic - TIE_TOLERANCE))
    return (n_extreme + 1) / (N_PERMUTATIONS + 1)


def compute_out_of_fold_smoother(features: FloatArray, fold_rows: list[IndexArray]) -> FloatArray:
    """Compute the N x N matrix that maps targets to the out-of-fold predictions of kernel ridge regression."""
    identity = np.eye(len(features))
    return identity - compute_held_out_residuals(compute_cosine_similarity(features), 1.0, fold_rows, identity)


def permute_targets(targets: FloatArray, groups: IndexArray, rng: np.random.Generator) -> FloatArray:
    """Draw a batch of permutations of one fold's targets, as an array of N x permutations x T.

    The group means are permuted among the groups, and the deviations from a mean within each group.
    """
    group_sizes = np.bincount(groups)
    group_means = sum_by_group(targets, groups) / group_sizes[:, None]
    deviations = targets - group_means[groups]
    group_permutations = rng.random((len(group_sizes), PERMUTATION_BATCH_SIZE)).argsort(axis=0)
    sample_permutations = np.empty((len(groups), PERMUTATION_BATCH_SIZE), np.intp)
    # Sorting by the group code plus a random fraction shuffles only within the groups.
    sort_keys = groups[:, None] + rng.random(sample_permutations.shape)
    sample_permutations[np.argsort(groups)] = sort_keys.argsort(axis=0)
    return group_means[group_permutations[groups]] + deviations[sample_permutations]


def compute_rank_statistic(targets: FloatArray, predictions: FloatArray, fold_rows: list[IndexArray]) -> FloatArray:
    """Compute, per permutation, the within-fold covariance of the targets with the ranks of the predictions.

    Both arrays are N x permutations x T. For class indicators, the statistic is a linear function of the AUC.
    """
    statistics = np.zeros(targets.shape[1])
    for rows in fold_rows:
        # The stable sorts order ties alike, so the difference of the ranks is the same for tied predictions.
        ascending_ranks = predictions[rows].argsort(axis=0, kind="stable").argsort(axis=0)
        descending_ranks = (-predictions[rows]).argsort(axis=0, kind="stable").argsort(axis=0)
        statistics += np.sum(targets[rows] * (ascending_ranks - descending_ranks), axis=(0, 2)) / len(rows)
    return statistics


def evaluate_confounders(
    column: MetadataColumn, candidates: Sequence[MetadataColumn], predictions: pd.DataFrame, bootstrap: Bootstrap
) -> dict[str, Metrics]:
    """Compute the primary metric within the levels of each candidate that is associated with labels and predictions."""
    outcome = fit_outcome(column)
    evaluator = get_evaluator(outcome)
    primary = evaluator.primary_metric
    labeled_rows = np.flatnonzero(column.observed_mask)
    targets = outcome.encode_targets(column)[labeled_rows]
    scores = predictions[outcome.task_names].to_numpy(float)[labeled_rows]
    folds = predictions["fold"].to_numpy()[labeled_rows]
    subjects = np.arange(len(labeled_rows)) if bootstrap.groups is None else bootstrap.groups[labeled_rows]
    model_r2 = _compute_max_squared_correlation(targets, scores)

    results = {}
    for candidate in candidates:
        labeled_candidate = candidate.take_rows(labeled_rows)
        if _is_identifier(labeled_candidate, folds) or _is_outcome_copy(candidate, column):
            continue
        if evaluator.is_label_component(candidate, column):
            continue
        discretized = _discretize_column(candidate)
        encodings = [labeled_candidate, discretized.take_rows(labeled_rows)]
        confounder_r2 = _compute_significant_r2(encodings, targets, subjects)
        if not confounder_r2 or not _compute_significant_r2(encodings, scores, subjects):
            continue
        # A column explains nothing in the samples that lack it, so they form one more stratum.
        confounder_r2 *= labeled_candidate.observed_mask.mean()
        stratified = compute_stratified_metric(column, predictions, bootstrap, _factorize_values(discretized) + 1)
        is_significant = bool(stratified) and stratified[primary.interval_key][0] > primary.chance
        # Few comparable pairs give a wide interval. That alone does not implicate a column that explains much less of
        # the outcome than the model does.
        may_explain_result = bool(not is_significant and confounder_r2 > model_r2 / 2)
        results[candidate.name] = stratified | {"may_explain_it": may_explain_result}
    return results


def _compute_significant_r2(encodings: Sequence[MetadataColumn], values: FloatArray, subjects: IndexArray) -> float:
    """Compute the highest significant adjusted R² of any column of `values` on any of `encodings`, or else 0."""
    # A subject's samples with the same value are one observation. Otherwise a few subjects that share an age and an
    # outcome by chance would be significant.
    observations = pd.DataFrame(values).groupby([subjects, _factorize_values(encodings[0])])
    _, first_rows = np.unique(observations.ngroup(), return_index=True)
    observation_means = observations.mean().to_numpy()
    results = [encoding.take_rows(first_rows).compute_explained_variance(observation_means) for encoding in encodings]
    return max(float(np.max(result.adjusted_r2 * result.is_significant)) for result in results)


def _compute_max_squared_correlation(targets: FloatArray, scores: FloatArray) -> float:
    """Compute the highest squared correlation of a task's targets with its scores."""
    centered_targets = targets - targets.mean(axis=0)
    centered_scores = scores - scores.mean(axis=0)
    cross_products = np.sum(centered_targets * centered_scores, axis=0)
    squared_norms = np.sum(centered_targets**2, axis=0) * np.sum(centered_scores**2, axis=0)
    return float(np.max(cross_products**2 / (squared_norms + 1e-30)))


def _factorize_values(column: MetadataColumn) -> IndexArray:
    """Encode the values as codes in order of appearance, with -1 for a missing value."""
    codes, _ = pd.factorize(np.array(column.values, object))
    return codes


def _discretize_column(column: MetadataColumn) -> MetadataColumn:
    """Divide a continuous column into quantile bins, unless its values recur as batch numbers do."""
    values = column.observed_values
    if column.levels or len(set(values)) <= len(values) / 4:
        return MetadataColumn(column.name, column.values, CLASSES)
    n_bins = int(np.clip(np.sqrt(len(values)) / 2, 2, MAX_CONFOUNDER_BINS))
    edges = np.quantile(values, np.arange(1, n_bins) / n_bins)
    bins = np.searchsorted(edges, np.array(column.values, float))
    return MetadataColumn(column.name, np.where(column.observed_mask, bins, np.array(None)).tolist(), CLASSES)


def _is_identifier(column: MetadataColumn, folds: IndexArray) -> bool:
    """Return whether each value of `column` occurs in only one fold, and the values are text or consecutive numbers.

    Numeric ids are often assigned class by class, so they would otherwise be reported as confounders.
    """
    values = column.observed_values
    n_values = len(set(values))
    if len(set(zip(values, folds[column.observed_mask].tolist(), strict=True))) > n_values:
        return False
    return bool(column.levels) or n_values < 2 or np.median(np.diff(np.unique(values))) == 1


def _is_outcome_copy(candidate: MetadataColumn, column: MetadataColumn) -> bool:
    """Return whether `candidate` maps one-to-one to the outcome, and shares its labels or the words of its name.

    The mapping alone does not distinguish a copy from a design with one batch per class.
    """
    pairs = {pair for pair in zip(candidate.values, column.values, strict=True) if None not in pair}
    if not len(pairs) == len({value for value, _ in pairs}) == len({label for _, label in pairs}):
        return False
    has_same_labels = all(
        normalize_name(format_level(value)) == normalize_name(format_level(label)) for value, label in pairs
    )
    # The values 0 and 1 may also be batch numbers.
    is_numeric_code = all(format_level(value).isdigit() for value, _ in pairs)
    return (has_same_labels and not is_numeric_code) or _split_name(column.name) <= _split_name(candidate.name)


def _split_name(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))

"""Detection of target leakage: a feature that is the outcome itself, such as a class code left in the expression table.

How well a feature predicts is no evidence. The evidence is that it restates the outcome without noise, and its name.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._data.gene_ids import identify_genes
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.name_matching import split_words
from hostfactor._data.name_search import prefilter_names
from hostfactor._data.values import get_evenly_spaced_indices, to_dense
from hostfactor._data.view import View, find_unique_genes
from hostfactor._diagnostics import Diagnostic, make_info, make_warning
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._outcomes import fit_outcome

TARGET_LEAKAGE_CODE = "target_leakage"
NOISELESS_MARKER_CODE = "noiseless_marker"
# Features are screened on about this many samples, and those that pass are tested on all samples.
N_SCREENED_SAMPLES = 60
# A few of those rule out nearly every feature.
N_PRESCREENED_SAMPLES = 8
# A feature that is named like the outcome is a copy if it agrees in this fraction of the samples. Labels get corrected.
MIN_NAMED_AGREEMENT = 0.9
# No assay reproduces this many distinct values of an outcome without an error.
MIN_COPIED_VALUES = 20
# An exact match is no evidence if the expected number of such features in a table without signal is higher.
MAX_CHANCE_MATCHES = 0.001

# Besides the words of the outcome's name, the name of a copy may contain these.
_LABEL_WORDS = frozenset(["y", "label", "labels", "class", "target", "outcome", "group", "status"])
_ENCODING_WORDS = frozenset(["is", "code", "coded", "encoded", "num", "numeric", "int", "binary", "id", "log", "copy"])
_VARIANT_WORDS = frozenset(["mut", "mutated", "mutation", "fusion", "deletion", "amplification", "variant"])


class FeatureRole(Enum):
    """The interpretation of a feature that restates an outcome."""

    OUTCOME = auto()
    MEASUREMENT = auto()
    AMBIGUOUS = auto()


class OutcomeMatch(NamedTuple):
    """A feature that restates a column of an outcome, with the decision and its evidence."""

    feature_index: int
    outcome_name: str
    role: FeatureRole
    n_samples: int  # The samples that have both values.


class _OutcomeVariable(NamedTuple):
    """One column of an outcome. A survival outcome has two: the time and the event."""

    name: str
    values: FloatArray  # Numbers or class codes, with NaN for a missing label.
    is_numeric: bool
    is_continuous: bool  # Whether it has so many distinct numbers that it may be a rounded copy of a feature.


def exclude_outcome_copies(view: View, outcomes: Sequence[MetadataColumn]) -> tuple[BoolArray, list[Diagnostic]]:
    """Return the mask of the unique genes of `view` that are copies of `outcomes`, or raise if one is ambiguous."""
    names_by_decision: dict[tuple[str, FeatureRole], list[str | int]] = {}
    excluded_names = set()
    for match in detect_target_leakage(view, outcomes):
        name = match.feature_index if view.genes is None else str(view.genes[match.feature_index])
        if match.role is FeatureRole.AMBIGUOUS:
            raise InputError(
                f"Column {name!r} is determined by {match.outcome_name!r} without noise in all {match.n_samples:,} "
                "samples, unlike the other features. If it is a copy of the outcome, remove it from the table. If it "
                "is a measurement, such as a mutation, move it to a view of its own (--view, or a dict of tables in "
                "Python), or to the sample metadata as a --predictor (predictors= in Python)."
            )
        names_by_decision.setdefault((match.outcome_name, match.role), []).append(name)
        if match.role is FeatureRole.OUTCOME:
            excluded_names.add(str(name))

    diagnostics = []
    for (outcome_name, role), names in names_by_decision.items():
        if role is FeatureRole.OUTCOME:
            message = f"Column {format_items(names)} only restates {outcome_name!r}, so it is not used as a gene."
            diagnostics.append(make_info(TARGET_LEAKAGE_CODE, message, columns=names, outcome=outcome_name))
        else:
            message = (
                f"Column {format_items(names)} matches {outcome_name!r} in every sample, and is used as a measurement. "
                "If the labels were defined by it, the accuracy is circular: remove it from the table."
            )
            diagnostics.append(make_warning(NOISELESS_MARKER_CODE, message, columns=names, outcome=outcome_name))
    unique_view = view if view.genes is None else replace(view, genes=find_unique_genes(tuple(view.genes)))
    return unique_view.get_gene_mask(frozenset(excluded_names)), diagnostics


def detect_target_leakage(view: View, outcomes: Sequence[MetadataColumn]) -> list[OutcomeMatch]:
    """Find the features of `view` that restate any of `outcomes`, and decide what each one is."""
    return [match for variable in _iter_variables(outcomes) for match in _match_variable(view, variable)]


def _iter_variables(outcomes: Sequence[MetadataColumn]) -> Iterator[_OutcomeVariable]:
    for column in outcomes:
        for name, labels in fit_outcome(column).format_labels(column).items():
            is_numeric = not column.levels and all(isinstance(label, int | float | None) for label in labels)
            if is_numeric:
                values = np.array(labels, float)
            else:
                codes, _ = pd.factorize(pd.Series(labels, dtype=object))
                values = np.where(codes < 0, np.nan, codes)
            is_continuous = is_numeric and len(np.unique(values[~np.isnan(values)])) >= MIN_COPIED_VALUES
            yield _OutcomeVariable(name, values, is_numeric, is_continuous)


def _match_variable(view: View, variable: _OutcomeVariable) -> Iterator[OutcomeMatch]:
    labeled_rows = np.flatnonzero(view.present_mask & ~np.isnan(variable.values))
    if len(np.unique(variable.values[labeled_rows])) < 2:
        return
    screened_rows = labeled_rows[_select_screened_samples(variable.values[labeled_rows])]
    screened_values = to_dense(view.take_rows(screened_rows).load_values())
    screened_targets = variable.values[screened_rows]
    first_rows = np.argsort(screened_targets)[get_evenly_spaced_indices(len(screened_rows), N_PRESCREENED_SAMPLES)]
    indices = np.flatnonzero(_is_function_of(screened_values[first_rows], screened_targets[first_rows], variable))
    screened_indices = indices[_is_exact_match(screened_values[:, indices], screened_targets, variable)]
    named_indices = _find_features_named_like(variable.name, view.genes or [])
    indices = np.union1d(screened_indices, named_indices).astype(np.intp)
    if not indices.size:
        return

    values = np.vstack([to_dense(batch[:, indices]) for batch in view.take_rows(labeled_rows).iter_batches()])
    is_exact = _is_exact_match(values, variable.values[labeled_rows], variable)
    distinct_counts = np.sum(np.diff(np.sort(screened_values, axis=0), axis=0) > 0, axis=0) + 1
    n_varying = np.sum(distinct_counts > 1)
    for index, feature, is_exact_match in zip(indices.tolist(), values.T, is_exact, strict=True):
        observed_mask = ~np.isnan(feature)
        feature = feature[observed_mask]
        targets = variable.values[labeled_rows][observed_mask]
        if index in named_indices and (is_exact_match or _agrees_mostly(feature, targets, variable.is_numeric)):
            yield OutcomeMatch(index, variable.name, FeatureRole.OUTCOME, len(feature))
            continue
        _, value_counts = np.unique(feature, return_counts=True)
        # These features are at least as discrete as this one, so they could have matched in the same way.
        n_similar = max(int(np.sum((distinct_counts > 1) & (distinct_counts <= len(value_counts)))), 1)
        if not is_exact_match or n_similar * _compute_match_probability(value_counts, targets) > MAX_CHANCE_MATCHES:
            continue
        if min(len(value_counts), len(np.unique(targets))) >= MIN_COPIED_VALUES:
            role = FeatureRole.OUTCOME
        elif 2 * n_similar >= n_varying or (view.genes is not None and _is_marker_name(str(view.genes[index]))):
            role = FeatureRole.MEASUREMENT
        else:
            role = FeatureRole.AMBIGUOUS
        yield OutcomeMatch(index, variable.name, role, len(feature))


def _select_screened_samples(targets: FloatArray) -> IndexArray:
    """Select sorted indices that are evenly spaced in the order of `targets`, and that include rare classes."""
    order = np.argsort(targets, kind="stable")
    _, level_starts = np.unique(targets[order], return_index=True)
    sample_positions = np.linspace(0, len(order) - 1, N_SCREENED_SAMPLES).astype(int)
    level_positions = level_starts[:: 1 + len(level_starts) // N_SCREENED_SAMPLES]
    return np.unique(order[np.append(sample_positions, level_positions)])


def _is_exact_match(values: FloatArray, targets: FloatArray, variable: _OutcomeVariable) -> BoolArray:
    """Test whether each column of `values` varies, and only with the `targets` of `variable`."""
    return _is_function_of(values, targets, variable) & (np.fmax.reduce(values) > np.fmin.reduce(values))


def _is_function_of(values: FloatArray, targets: FloatArray, variable: _OutcomeVariable) -> BoolArray:
    """Test whether each column of `values` is constant within each class, and monotonic in a numeric variable.

    It may vary within a tie of a continuous variable. Missing values are ignored.
    """
    order = np.argsort(targets, kind="stable")
    _, level_starts = np.unique(targets[order], return_index=True)
    levels = np.split(values[order], level_starts[1:])
    minima = np.array([np.fmin.reduce(level) for level in levels])
    maxima = np.array([np.fmax.reduce(level) for level in levels])
    is_function = variable.is_continuous | ~np.any(maxima > minima, axis=0)
    if variable.is_numeric:
        has_decrease = np.any(minima[1:] < np.fmax.accumulate(maxima)[:-1], axis=0)
        has_increase = np.any(maxima[1:] > np.fmin.accumulate(minima)[:-1], axis=0)
        is_function &= ~(has_decrease & has_increase)
    return is_function


def _agrees_mostly(feature: FloatArray, targets: FloatArray, is_numeric: bool) -> bool:
    """Return whether most samples have their numeric target, or else the most frequent value of their class."""
    if len(np.unique(feature)) < 2:
        return False
    if is_numeric:
        return bool(np.mean(np.isclose(feature, targets)) >= MIN_NAMED_AGREEMENT)
    modes = pd.Series(feature).groupby(targets).transform(lambda values: values.mode().iloc[0])
    return modes.nunique() > 1 and np.mean(feature == modes) >= MIN_NAMED_AGREEMENT


def _compute_match_probability(value_counts: IndexArray, targets: FloatArray) -> float:
    """Approximate the probability that a random permutation of a feature with `value_counts` matches `targets`."""
    log_probability = sum(math.lgamma(count + 1) for count in value_counts.tolist()) - math.lgamma(len(targets) + 1)
    return len(np.unique(targets)) * math.exp(log_probability)


def _find_features_named_like(outcome_name: str, feature_names: Sequence[str]) -> list[int]:
    """Find the names that consist of the outcome's name or a word such as "label", and words such as "code"."""
    outcome_words = set(split_words(outcome_name))
    allowed_words = outcome_words | _LABEL_WORDS | _ENCODING_WORDS
    first_words = tuple(allowed_words)
    indices = []
    for index in prefilter_names(feature_names, allowed_words):
        name = feature_names[index]
        if name[:1].isalnum() and not name.casefold().startswith(first_words):
            continue
        words = set(split_words(name))
        if words <= allowed_words and (words >= outcome_words or words & _LABEL_WORDS):
            indices.append(index)
    return indices


def _is_marker_name(name: str) -> bool:
    """Return whether `name` contains a gene id or denotes a genetic variant, as "BCR-ABL1" and "fusion_3" do."""
    return bool(_VARIANT_WORDS.intersection(split_words(name)) or identify_genes([name, *re.findall(r"[^\W_]+", name)]))

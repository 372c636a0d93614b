"""The tests of networks, genes and cell scores against each outcome, with false discovery rates.

A joint fit has seen the labels. It can form a network from genes that follow them by chance, and the scores of that
network then follow them too, even if they are computed from expression alone. A gene's values have not seen the labels,
so the tests of all genes are valid. A network's q-value is therefore never smaller than the best q-value among its own
genes that move with it. However the networks were formed, one can then pass by chance only if a gene does.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._associations.design import OutcomeTest, StudyDesign
from hostfactor._associations.linear import Estimates, moderate_variances
from hostfactor._associations.multiple_testing import compute_q_values
from hostfactor._associations.results import Associations, ContrastTests, OutcomeAssociations
from hostfactor._associations.samples import build_study_design, select_balanced_rows, standardize_rows
from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CONTINUOUS, MetadataColumn
from hostfactor._errors import InputError
from hostfactor._model.fitted_model import FittedModel
from hostfactor._outcomes import Outcome, fit_outcome
from hostfactor._preprocessing.preprocessor import SUBSAMPLE_SIZE

CONFIDENCE_LEVEL = 0.95
# A gene bounds the q-value of a network if it is a member, or if its loading is at least this fraction of the largest.
MIN_RELATIVE_LOADING = 0.5


class FeatureValues(NamedTuple):
    """The values that are tested.

    Attributes
    ----------
    scores : array of shape (N, K)
    gene_rows : array of shape (n_subsample,)
        The samples in which the genes are tested.
    gene_values : array of shape (n_subsample, P)
        The standardized values times the genes' standard deviations, so that an effect is a log fold change.
    cell_scores : DataFrame, optional
        A row per sample, and a column per cell type.
    composition : sequence of str
        The columns of `cell_scores` that the second test of networks and genes is adjusted for.
    """

    scores: FloatArray
    gene_rows: IndexArray
    gene_values: FloatArray
    cell_scores: pd.DataFrame | None = None
    composition: Sequence[str] = ()

    @classmethod
    def from_dataset(
        cls, model: FittedModel, dataset: Dataset, scores: FloatArray, *, check_shift: bool = False
    ) -> FeatureValues:
        """Load the genes of as many samples as a fit holds in memory."""
        rows = select_balanced_rows(model, dataset, SUBSAMPLE_SIZE)
        gene_values = standardize_rows(model, dataset, rows, check_shift=check_shift)
        gene_values *= model.gene_sds.astype(np.float32)
        return cls(scores, rows, gene_values)


def estimate_associations(
    model: FittedModel, outcome_columns: Sequence[MetadataColumn], design: StudyDesign, values: FeatureValues
) -> Associations:
    """Test the networks, the modeled genes and the cell scores against each outcome or, without any, the time."""
    cell_scores = pd.DataFrame(index=range(len(values.scores))) if values.cell_scores is None else values.cell_scores
    composition_columns = [
        MetadataColumn(name, [None if np.isnan(value) else value for value in cell_scores[name].tolist()], CONTINUOUS)
        for name in values.composition
    ]
    adjusted_design = replace(design, adjustments=[*design.adjustments, *composition_columns])
    tester = _FeatureTester(model, values)
    known_outcomes = {outcome.name: outcome for outcome in model.outcomes if outcome_columns}
    results = []
    for column in outcome_columns or ([] if design.time is None else [design.time]):
        if not column.observed_mask.any():
            continue
        outcome = known_outcomes.get(column.name) or fit_outcome(column)
        test = OutcomeTest(outcome, column, design)
        networks, genes = tester.test_features(outcome, column, design, test)
        result = OutcomeAssociations(
            name=outcome.name,
            contrasts=[contrast.name for contrast in test.contrasts],
            comparisons=[contrast.comparison for contrast in test.contrasts],
            is_survival=test.is_survival,
            n_samples=len(test.rows),
            n_subjects=len(np.unique(test.rows if test.design.groups is None else test.design.groups)),
            n_cohorts=1 if design.cohorts is None else len(np.unique(design.cohorts[test.rows])),
            are_subjects_inferred=design.are_groups_inferred,
            adjustments=list(dict.fromkeys(adjustment.name for adjustment in test.design.columns)),
            networks=networks,
            genes=genes,
            cell_types=_compute_tests(test.estimate_contrasts(cell_scores.to_numpy(float))),
        )
        if composition_columns:
            networks, genes = tester.test_features(outcome, column, adjusted_design, test)
            result = replace(result, adjusted_networks=networks, adjusted_genes=genes)
        results.append(result)
    return Associations(results, list(cell_scores.columns), None if design.time is None else design.time.name)


class _FeatureTester:
    """Tests the networks and the genes of one model."""

    def __init__(self, model: FittedModel, values: FeatureValues) -> None:
        self._model = model
        self._scores = values.scores
        self._gene_rows = values.gene_rows
        self._gene_values = values.gene_values

    def test_features(
        self, outcome: Outcome, column: MetadataColumn, design: StudyDesign, main_test: OutcomeTest
    ) -> tuple[ContrastTests, ContrastTests]:
        """Test the contrasts of `main_test` under `design`, and return the results for the networks and the genes."""
        model = self._model
        rows = self._gene_rows
        gene_test = OutcomeTest(outcome, column.take_rows(rows), design.take_rows(rows))
        estimates_by_view = []
        for columns in model.view_slices:
            estimates = gene_test.estimate_contrasts(self._gene_values[:, columns], main_test.contrasts)
            estimates_by_view.append(estimates if gene_test.is_survival else moderate_variances(estimates))
        # The genes of a panel were selected by the labels, so all the candidates count as tests.
        selection_factor = len(model.genes) / len(model.modeled_genes) if model.is_panel else 1
        genes = _compute_tests(Estimates._make(map(np.hstack, zip(*estimates_by_view, strict=True))), selection_factor)

        network_test = OutcomeTest(outcome, column, design)
        networks = _compute_tests(network_test.estimate_contrasts(self._scores, main_test.contrasts))
        return networks._replace(q=np.maximum(networks.q, self._find_best_gene_q(networks, genes))), genes

    def _find_best_gene_q(self, networks: ContrastTests, genes: ContrastTests) -> FloatArray:
        """Find the smallest q-value among each network's genes whose effects have the sign that it implies."""
        factors = self._model.factors
        best_q = np.ones_like(networks.q)
        for factor, loadings in enumerate(factors.loadings):
            is_strong = np.abs(loadings) >= MIN_RELATIVE_LOADING * np.abs(loadings).max()
            members = np.flatnonzero(factors.support[factor] | is_strong)
            agrees = genes.effect[:, members] * loadings[members] * networks.effect[:, [factor]] > 0
            best_q[:, factor] = genes.q[:, members].min(axis=1, where=agrees, initial=1)
        return best_q


def _compute_tests(estimates: Estimates, selection_factor: float = 1) -> ContrastTests:
    """Compute t intervals, two-sided p-values, and Benjamini-Hochberg q-values over all contrasts and features."""
    standard_errors = np.sqrt(estimates.variance)
    distinct_dof, dof_indices = np.unique(estimates.dof, return_inverse=True)
    margins = stdtrit(distinct_dof, (1 + CONFIDENCE_LEVEL) / 2)[dof_indices] * standard_errors
    p_values = 2 * stdtr(estimates.dof, -np.abs(estimates.effect) / standard_errors)
    q_values = p_values.copy()
    is_tested = ~np.isnan(p_values)
    q_values[is_tested] = compute_q_values(p_values[is_tested], selection_factor * is_tested.sum())
    effect = estimates.effect
    return ContrastTests(effect=effect, lower=effect - margins, upper=effect + margins, p=p_values, q=q_values)


def estimate_hazard_ratios(model: FittedModel, dataset: Dataset, scores: FloatArray) -> pd.DataFrame:
    """Tabulate each network's hazard ratio for the first outcome of `dataset`, which may hold new samples."""
    values = FeatureValues.from_dataset(model, dataset, scores, check_shift=True)
    results = estimate_associations(model, dataset.outcomes[:1], build_study_design(model, dataset), values).outcomes
    if not results:
        raise InputError("y has no sample with both a time and an event status.")
    return pd.DataFrame(results[0].compute_hazard_ratios(), pd.Index(model.factors.names, name="factor"))

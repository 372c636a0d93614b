"""The results of the association tests, and their tables. A results directory stores these types by field name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray
from hostfactor._associations.multiple_testing import MAX_Q_VALUE

# The suffix of the columns that are adjusted for cell composition.
CELL_ADJUSTED_SUFFIX = "_cell_adjusted"


class ContrastTests(NamedTuple):
    """The tests of T contrasts in F features. Each field is T x F, and NaN where a contrast is not estimable."""

    effect: FloatArray
    lower: FloatArray  # The limits of the 95% confidence interval.
    upper: FloatArray
    p: FloatArray
    q: FloatArray

    @property
    def is_significant(self) -> BoolArray:
        return self.q <= MAX_Q_VALUE

    def find_best_contrasts(self) -> IndexArray:
        """Return each feature's contrast with the smallest q-value, and among those the smallest p-value."""
        return np.lexsort((self.p, self.q), axis=0)[0]

    def rank_features(self) -> IndexArray:
        """Order the features by the q-value and then the p-value of their best contrast."""
        index = (self.find_best_contrasts(), np.arange(self.q.shape[1]))
        return np.lexsort((self.p[index], self.q[index]))


@dataclass(frozen=True, kw_only=True)
class OutcomeAssociations:
    """The tests against one outcome.

    Attributes
    ----------
    name : str
    contrasts : list of str
    comparisons : list of str
        For each contrast, the words that complete "higher" or "lower", such as "in sick than in well".
    is_survival : bool
        Whether the effects are log hazard ratios.
    n_samples, n_subjects, n_cohorts : int
        Of the samples that have the outcome and all adjustments.
    are_subjects_inferred : bool
        As `StudyDesign.are_groups_inferred`.
    adjustments : list of str
        The names of the covariates, the predictors and the time.
    networks, genes, cell_types : ContrastTests
    adjusted_networks, adjusted_genes : ContrastTests or None
        The tests that are also adjusted for cell composition, if there are cell scores.
    """

    name: str
    contrasts: list[str]
    comparisons: list[str]
    is_survival: bool
    n_samples: int
    n_subjects: int
    n_cohorts: int
    are_subjects_inferred: bool
    adjustments: list[str]
    networks: ContrastTests
    genes: ContrastTests
    cell_types: ContrastTests
    adjusted_networks: ContrastTests | None = None
    adjusted_genes: ContrastTests | None = None

    def describe_direction(self, contrast: int, effect: float) -> str:
        """Put the sign of an effect into words, as in "higher in sick than in well"."""
        return f"{'higher' if effect > 0 else 'lower'} {self.comparisons[contrast]}"

    def compute_hazard_ratios(self) -> dict[str, FloatArray]:
        """Convert the networks' log hazard ratios to the columns of `FactorSurvival.hazard_ratios`."""
        effect, lower, upper, p_values, q_values = (values[0] for values in self.networks)
        ratios = {"hazard_ratio": np.exp(effect), "lower95": np.exp(lower), "upper95": np.exp(upper)}
        return ratios | {"p": p_values, "q": q_values}

    def build_table(self, features: pd.DataFrame, tests: ContrastTests, adjusted: ContrastTests | None) -> pd.DataFrame:
        """Build a table with a row per contrast and feature. `features` has the columns that identify a feature."""
        contrasts, rows = np.indices(tests.effect.shape).reshape(2, -1)
        directions = [self.describe_direction(index, sign) for index in range(len(self.contrasts)) for sign in (-1, 1)]
        direction_column = np.array(directions, object)[2 * contrasts + (tests.effect > 0).ravel()]
        columns = {"outcome": self.name, "contrast": np.array(self.contrasts, object)[contrasts]}
        columns |= {name: values.ravel() for name, values in tests._asdict().items()}
        if adjusted is not None:
            columns |= {name + CELL_ADJUSTED_SUFFIX: values.ravel() for name, values in adjusted._asdict().items()}
        columns["direction"] = np.where(tests.is_significant.ravel(), direction_column, "")
        return features.iloc[rows].reset_index(drop=True).assign(**columns)


@dataclass(frozen=True)
class Associations:
    """The tests against each outcome, and the names of the scored cell types and of the time column."""

    outcomes: list[OutcomeAssociations]
    cell_types: list[str]
    time_name: str | None

    def build_network_table(self, factor_names: Sequence[str], **columns: Sequence[str]) -> pd.DataFrame:
        """Build the table of associations.tsv. `columns` have a further description of each factor."""
        features = pd.DataFrame({"factor": factor_names, **columns})
        tables = [entry.build_table(features, entry.networks, entry.adjusted_networks) for entry in self.outcomes]
        return pd.concat(tables, ignore_index=True)

    def build_gene_table(self, genes: Sequence[str], **columns: Sequence[str]) -> pd.DataFrame:
        """Build the table of gene_associations.tsv. `columns` have a further description of each gene."""
        features = pd.DataFrame({"gene": genes, **columns})
        tables = [entry.build_table(features, entry.genes, entry.adjusted_genes) for entry in self.outcomes]
        return pd.concat(tables, ignore_index=True)

    def build_cell_type_table(self) -> pd.DataFrame:
        """Build the table of cell_associations.tsv."""
        features = pd.DataFrame({"cell_type": self.cell_types})
        tables = [entry.build_table(features, entry.cell_types, None) for entry in self.outcomes]
        return pd.concat(tables, ignore_index=True)

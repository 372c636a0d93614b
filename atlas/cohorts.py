"""The cohorts of the atlas, each reduced to its leading principal components.

cohorts.tsv lists the blood cohorts. `series` selects rows by the metadata column `cohort`, where a directory holds
several. Cohorts with the same `people` share people, or may. A cohort without a `platform` is never learned from: it is
too small, has preselected genes, repeats another, or is reserved for the demo and the benchmarks.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._data.gene_ids import load_gene_id_tables, map_to_human_symbols, merge_duplicate_genes
from hostfactor._data.view import View
from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._io.metadata import parse_column
from hostfactor._io.reader import read_dataset
from hostfactor._preprocessing.normalized_logs import fit_normalized_logs, iter_normalized_logs
from hostfactor.interpretation._expression import standardize_logs

COHORT_TABLE_PATH = Path(__file__).parent / "cohorts.tsv"
# More components per cohort add time, and no accuracy in held-out cohorts.
MAX_COMPONENTS = 80
# Only this many of a cohort's most abundant genes are taken to be expressed.
N_EXPRESSED_GENES = 12_000


@dataclass(frozen=True, kw_only=True)
class CohortSummary:
    """The second moments of a cohort: `components.T @ components` approximates its standardized genes' covariance."""

    name: str
    platform: str
    n_samples: int
    components: pd.DataFrame  # One row per principal component, in descending order of variance.
    mean: pd.Series  # Per gene, of the log2 values.
    sd: pd.Series

    @property
    def expressed_genes(self) -> pd.Index:
        return self.mean.nlargest(N_EXPRESSED_GENES).index


def select_cohorts(excluded: Collection[str] = ()) -> pd.DataFrame:
    """Select the rows of cohorts.tsv to learn from, without the `excluded` cohorts and all that share their people."""
    table = pd.read_csv(COHORT_TABLE_PATH, sep="\t", na_values="-", dtype=str)
    table.index = pd.Index(table["series"].fillna(table["directory"]))
    known_names = {*table.index, *table["directory"]}
    if unknown_names := sorted(set(excluded) - known_names):
        raise InputError(
            f"Cannot exclude {format_items(unknown_names)}. The cohorts are listed in {COHORT_TABLE_PATH}."
        )
    is_excluded = table.index.isin(excluded) | table["directory"].isin(excluded)
    shares_people = table["people"].isin(table["people"][is_excluded].dropna())
    return table[table["platform"].notna() & ~is_excluded & ~shares_people]


def read_summary(directory: Path, series: str | None, platform: str) -> CohortSummary:
    """Read a cohort as the command line does, and summarize it."""
    dataset = read_dataset(directory / "expression.tsv.gz", directory / "samples.tsv")
    view = dataset.views[0]
    if series is not None:
        view = view.take_rows(np.flatnonzero(np.array(parse_column(dataset, "cohort")) == series))
    return summarize_cohort(compute_symbol_logs(view), series or directory.name, platform)


def compute_symbol_logs(view: View) -> pd.DataFrame:
    """Compute the normalized logs of the genes that vary, with one column per human symbol."""
    fit = fit_normalized_logs(view)
    logs = np.vstack(list(iter_normalized_logs(fit)))
    symbols = map_to_human_symbols(fit.transform.genes)
    merged = merge_duplicate_genes(logs, [symbols[index] for index in fit.transform.selected_indices], add=False)
    return pd.DataFrame(merged.values, index=view.get_sample_ids(), columns=merged.genes)


def summarize_cohort(logs: pd.DataFrame, name: str, platform: str) -> CohortSummary:
    """Summarize the columns of `logs` that are current human symbols."""
    symbols = set(load_gene_id_tables().human_symbol_by_symbol.values())
    logs = logs.loc[:, [gene in symbols for gene in logs.columns]]
    standardized = standardize_logs(logs.to_numpy(np.float32))
    components = _compute_principal_components(standardized - standardized.mean(axis=0))
    return CohortSummary(
        name=name,
        platform=platform,
        n_samples=len(logs),
        components=pd.DataFrame(components, columns=logs.columns),
        mean=logs.mean(),
        sd=logs.std(),
    )


def _compute_principal_components(centered: FloatArray) -> FloatArray:
    _, eigenvectors = np.linalg.eigh((centered @ centered.T).astype(float))
    leading = eigenvectors[:, ::-1][:, : min(MAX_COMPONENTS, len(centered) - 1)]
    return (leading.T / np.sqrt(len(centered))).astype(np.float32) @ centered

"""The permanent ids, names and kinds of the networks, which labels.tsv carries from one build to the next.

The names and kinds are model-labelled. To add a network, append a row with a new id and the markers that the build
prints. An id is never changed or reused. A network with a `parent` is stored as a contrast within its parent's genes.
One of the kind "rejected" is left out, because it failed `python -m benchmarks.blood_atlas --parts replication`.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._model.atlas import NetworkLabel

LABEL_TABLE_PATH = Path(__file__).parent / "labels.tsv"
REJECTED_KIND = "rejected"
# A network takes a label if this fraction of the label's markers are among that many of its leading genes.
MIN_MARKER_OVERLAP = 0.4
N_LEADING_GENES = 100
# A provisional id lists this many top genes, so that it does not denote another network in another build.
N_PROVISIONAL_ID_GENES = 3


def read_label_table() -> pd.DataFrame:
    table = pd.read_csv(LABEL_TABLE_PATH, sep="\t", index_col="id", na_values="-", dtype=str)
    return table.assign(markers=table["markers"].str.split(","))


def match_labels(marker_scores: FloatArray, genes: pd.Index, table: pd.DataFrame) -> list[NetworkLabel]:
    """Assign each row of `table` to at most one network. The other networks get a provisional id, and no name."""
    ranks = pd.DataFrame(np.argsort(np.argsort(-marker_scores, axis=1), axis=1), columns=genes)
    marker_ranks = [ranks.reindex(columns=markers, fill_value=len(genes)) for markers in table["markers"]]
    overlap = np.array([(rank < N_LEADING_GENES).mean(axis=1) for rank in marker_ranks])
    # Related networks share leading genes, so the assignment depends on the ranks and not only on the overlap.
    affinity = np.array([np.exp(-rank / N_LEADING_GENES).mean(axis=1) for rank in marker_ranks])
    is_eligible = overlap >= MIN_MARKER_OVERLAP
    top_genes = np.argsort(-marker_scores, axis=1)[:, :N_PROVISIONAL_ID_GENES]
    labels = [NetworkLabel("_".join(["unlabeled", *genes[indices]])) for indices in top_genes]
    for row, network in zip(*linear_sum_assignment(affinity**2 * is_eligible, maximize=True), strict=True):
        if is_eligible[row, network]:
            labels[network] = NetworkLabel(table.index[row], table["name"].iloc[row], table["kind"].iloc[row])
    return labels


def find_parents(labels: list[NetworkLabel], table: pd.DataFrame) -> IndexArray:
    """Return the index among `labels` of each network's parent, or -1."""
    ids = pd.Index([label.id for label in labels])
    return ids.get_indexer(table["parent"].reindex(ids).fillna(""))

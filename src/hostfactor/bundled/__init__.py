"""The data that are distributed with hostfactor. The file NOTICE gives their sources and terms."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["influenza"]

BLOOD_ATLAS_PATH = Path(__file__).parent / "blood_atlas.npz"
GENE_SETS_DIRECTORY = Path(__file__).parent / "gene_sets"
GENE_IDS_DIRECTORY = Path(__file__).parent / "gene_ids"
INFLUENZA_DIRECTORY = Path(__file__).parent / "flu_gse30550"
VEGA_SCRIPT_PATH = Path(__file__).parent / "vega" / "vega.min.js"


def influenza() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load the influenza challenge study GSE30550, which the demo uses.

    Returns
    -------
    expression : DataFrame of shape (n_samples, n_genes)
        Log expression values.
    metadata : DataFrame
        One row per sample, with columns that include `label` and `subject`.
    """
    import pandas as pd

    expression = pd.read_csv(INFLUENZA_DIRECTORY / "expression.tsv.gz", sep="\t", index_col=0)
    metadata = pd.read_csv(INFLUENZA_DIRECTORY / "samples.tsv", sep="\t", index_col=0)
    return expression.T, metadata

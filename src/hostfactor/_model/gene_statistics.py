"""How each gene of an atlas behaves across the cohorts and platforms that the atlas was learned from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from hostfactor._arrays import BoolArray, FloatArray, IndexArray

# The tissue is judged only from at least this many lineage markers, and as many other genes.
MIN_COMPARED_GENES = 20
# In blood, the genes' means have a rank correlation of 0.5 or more with the atlas's levels. Ratios have none.
MIN_LEVEL_CORRELATION = 0.4
# The lineage markers are at most 0.1 below their usual quantile in 40 blood cohorts, and 0.17 or more in tumors.
MAX_MARKER_DEFICIT = 0.14


@dataclass(frozen=True, kw_only=True)
class GeneStatistics:
    """The statistics of G genes. Every array has shape (G,).

    Attributes
    ----------
    level : array
        The typical quantile of the gene's expression among the atlas's genes, or NaN for an unknown gene.
    sd : array
        The typical standard deviation of its log2 values within a cohort, or NaN.
    coverage : array
        The fraction of the cohorts that measure it.
    reliability : array
        Its integrative correlation (Parmigiani et al. 2004): the cosine between its co-expression profile in one
        cohort and in all others, averaged over the cohorts, with 0 for a cohort that does not measure it.
    is_lineage_marker : boolean array
        Whether it marks one of the tissue's cell types.
    """

    level: FloatArray
    sd: FloatArray
    coverage: FloatArray
    reliability: FloatArray
    is_lineage_marker: BoolArray

    def take_genes(self, indices: IndexArray) -> Self:
        """Select the genes at `indices`, where -1 stands for an unknown gene."""
        is_known = indices >= 0
        return type(self)(
            level=np.where(is_known, self.level[indices], np.nan),
            sd=np.where(is_known, self.sd[indices], np.nan),
            coverage=np.where(is_known, self.coverage[indices], 0),
            reliability=np.where(is_known, self.reliability[indices], 0),
            is_lineage_marker=is_known & self.is_lineage_marker[indices],
        )

    def is_same_tissue(self, mean_logs: FloatArray) -> bool:
        """Return whether the genes' `mean_logs` in a cohort show the atlas's tissue. Centered values show none.

        Housekeeping genes make the levels of all tissues correlate, so the lineage markers must be as abundant too.
        """
        is_compared = ~np.isnan(self.level + mean_logs)
        is_marker = self.is_lineage_marker[is_compared]
        if min(is_marker.sum(), (~is_marker).sum()) < MIN_COMPARED_GENES:
            return False
        quantiles = pd.DataFrame({"cohort": mean_logs[is_compared], "atlas": self.level[is_compared]}).rank(pct=True)
        deficit = (quantiles["atlas"] - quantiles["cohort"])[is_marker].mean()
        return bool(
            quantiles["cohort"].corr(quantiles["atlas"]) >= MIN_LEVEL_CORRELATION and deficit <= MAX_MARKER_DEFICIT
        )

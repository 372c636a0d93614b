"""The IBP sampler's prior on the number of factors.

Each factor has a home view, and multiplies the prior by that view's odds. If all views have finite rank, the odds only
keep the inactive factors few, and the prior on the loadings decides how many are active.

Real expression data have full rank: ever weaker factors fit the residual correlation of thousands of genes, and each
gains a log likelihood in proportion to the size of the data. In such data, the log odds therefore fall in the same
proportion. This is a complexity prior (Castillo and van der Vaart 2012). It depends on no factor's scale or
correlation, so it cannot distort the factors that pay it.
"""

import math

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._data.view import ViewLayout, get_view_widths

# The odds of one more factor, over all views and before its cost.
FACTOR_ODDS = 0.5
# At finite rank, a factor costs this much log probability times √(P / N). Standardization makes the genes' variances
# more alike than the model expects, and a factor too weak to be detected gains up to about that by fitting the misfit.
SPARSE_COST_SCALE = 0.5
# At full rank, a factor costs this much log probability per gene of its view, or per sample if those are more. It is
# the gain from a component whose eigenvalue is twice the noise's. The estimate of a weaker component of a wide matrix
# adds more error than it removes (Gavish and Donoho 2014).
COST_PER_DIMENSION = (1 - math.log(2)) / 2


def compute_factor_log_odds(layout: ViewLayout, is_full_rank: BoolArray) -> FloatArray:
    """Compute the prior log odds of one more factor whose home is each view.

    Beside a full-rank view, all factors have its kind of cost. An inactive factor would otherwise drift into that view.
    """
    widths = get_view_widths(layout.view_slices)
    n_samples = layout.presence.sum(axis=0)
    if is_full_rank.any():
        costs = COST_PER_DIMENSION * np.maximum(widths, n_samples)
    else:
        costs = SPARSE_COST_SCALE * np.sqrt(widths / n_samples)
    return np.log(FACTOR_ODDS / len(widths)) - costs

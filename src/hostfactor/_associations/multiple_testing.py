"""The false discovery rate, which the tests of associations and of enrichment share."""

import numpy as np

from hostfactor._arrays import FloatArray

# The false discovery rate up to which an association or an enriched term is reported.
MAX_Q_VALUE = 0.05


def compute_q_values(p_values: FloatArray, n_tests: float | None = None) -> FloatArray:
    """Adjust a vector of p-values by the Benjamini-Hochberg procedure.

    `p_values` may be only the smallest of `n_tests`. A q-value is then exact if it is below all omitted p-values, and
    otherwise an upper bound.

    `scipy.stats.false_discovery_control` gives the same values, but importing it adds half a second to each command.
    """
    order = np.argsort(p_values)
    ratios = p_values[order] * (n_tests or len(order)) / np.arange(1, len(order) + 1)
    q_values = np.empty(len(order))
    q_values[order] = np.minimum.accumulate(ratios[::-1])[::-1]
    return np.minimum(q_values, 1)

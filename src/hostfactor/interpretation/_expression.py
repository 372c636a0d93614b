"""The atlas's scale, on which a cohort's normalized logs are standardized within the cohort."""

import numpy as np

from hostfactor._arrays import FloatArray

# This fraction of the median standard deviation is added to each gene's, so that a silent gene's noise stays small.
SD_FLOOR = 0.25
# Standardized values are clipped here, so that one sample cannot dominate.
MAX_STANDARDIZED_VALUE = 4.0


def standardize_logs(logs: FloatArray, mean: FloatArray | None = None, sd: FloatArray | None = None) -> FloatArray:
    """Standardize with a floor on the scale, by default by the moments of `logs`. A missing value becomes 0."""
    mean = np.nanmean(logs, axis=0) if mean is None else mean
    sd = np.nanstd(logs, axis=0) if sd is None else sd
    standardized = (logs - mean.astype(logs.dtype)) / (sd + SD_FLOOR * np.median(sd)).astype(logs.dtype)
    return np.nan_to_num(standardized).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)

"""The statistics of raw values on a GPU, for which the host has NumPy routines that the array API standard lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, get_namespace, to_device, to_float32, to_host

# asinh(HASH_INPUT_SCALE × x) is proportional to log |x| for any measurement x, and lies within ±110. Its multiples of
# 1 / HASH_RESOLUTION therefore distinguish all float32 values, and fit in 64-bit integers.
HASH_INPUT_SCALE = 1e30
HASH_RESOLUTION = 2.0**40
# A missing value is hashed as this number, which is beyond that range.
MISSING_HASH_VALUE = 200.0


def apply_on_host(function: Callable[[Any], Any], values: Any) -> Any:
    """Apply a `function` of NumPy arrays, and return its result on the device of `values`."""
    return to_device(function(to_host(values)), like=values)


def mask_values(values: Any, codes: Sequence[float]) -> Any:
    """Replace `codes` by NaN. `values` is returned without a copy if it has none of them."""
    xp = get_namespace(values)
    max_magnitude = float(xp.max(xp.abs(values)))
    for code in codes:
        if not abs(code) > max_magnitude:  # The maximum is NaN if a value is.
            values = xp.where(values == code, np.nan, values)
    return values


def compute_column_extrema(values: Any) -> tuple[FloatArray, FloatArray]:
    """Compute the minimum and maximum of the observed values in each column, or NaN for a column that has none."""
    xp = get_namespace(values)
    missing_mask = xp.isnan(values)
    minima = to_host(xp.min(xp.where(missing_mask, np.inf, values), axis=0))
    maxima = to_host(xp.max(xp.where(missing_mask, -np.inf, values), axis=0))
    is_empty = minima > maxima
    return np.where(is_empty, np.nan, minima), np.where(is_empty, np.nan, maxima)


def find_empty_rows(values: Any) -> BoolArray:
    """Find the rows whose values are all zero or missing."""
    xp = get_namespace(values)
    return ~to_host(xp.any(xp.abs(values) > 0, axis=1))


def compute_row_checksums(values: Any) -> np.ndarray:
    """Hash each row to 64 bits, by a random linear function modulo 2⁶⁴, which no order of summation changes."""
    xp = get_namespace(values)
    magnitudes = xp.asinh(HASH_INPUT_SCALE * xp.astype(to_float32(values), xp.float64))
    magnitudes = xp.where(xp.isfinite(magnitudes), magnitudes, MISSING_HASH_VALUE)
    words = xp.astype(HASH_RESOLUTION * magnitudes, xp.int64)
    odd_multipliers = np.random.default_rng(0).integers(2**63, size=values.shape[1]) | 1
    words *= to_device(odd_multipliers, like=values)
    return to_host(xp.sum(words, axis=1)).view(np.uint64)


def compute_power_sums(values: Any) -> FloatArray:
    """Compute the count, sum and sum of squares of the observed values in each column, as a 3 x P float64 array."""
    xp = get_namespace(values)
    observed_mask = ~xp.isnan(values)
    filled = xp.astype(xp.where(observed_mask, values, 0.0), xp.float64)
    ones = xp.ones(values.shape[0], dtype=xp.float64, device=values.device)
    return np.array(
        [to_host(ones @ power) for power in (xp.astype(observed_mask, xp.float64), filled, filled * filled)]
    )

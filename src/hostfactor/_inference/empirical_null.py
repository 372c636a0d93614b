"""Tests of network membership against an empirical null distribution of the loadings.

In real data no loading is zero: most features follow each factor weakly. These weak loadings are the factor's bulk.
Each loading is tested against the sum of its sampling error and the bulk, whose variance is estimated per factor.
Where there is no bulk, the null distribution is that of the sampling error alone.
"""

import math

import numpy as np

from hostfactor._arrays import BoolArray, FloatArray, get_namespace, is_device_array, to_device, to_host
from hostfactor._compilation import compile_kernel

FALSE_DISCOVERY_RATE = 0.01
# Loadings with a smaller |t| have a p-value above the false discovery rate, and need not be tested.
MIN_TESTED_T = 2.5
# The bulk has Student's t distribution, because its variance is known only roughly for any one feature.
BULK_DEGREES_OF_FREEDOM = 15
# Its variance is fitted to the loadings within this many standard deviations.
TRIM_SDS = 3.0
# The variance of a standard normal distribution that is truncated there.
TRIMMED_VARIANCE = 1 - TRIM_SDS * math.sqrt(2 / math.pi) * math.exp(-(TRIM_SDS**2) / 2) / math.erf(
    TRIM_SDS / math.sqrt(2)
)
MAX_SCORING_ITERATIONS = 30
# Fisher scoring stops when a step changes the scale by less than this fraction.
SCALE_TOLERANCE = 0.01
# A feature's typical squared loading is estimated as if this many more factors had shown an average one.
PSEUDO_FACTORS = 10
# The bulk's variance falls with this power of a feature's standard deviation on the log scale.
BULK_SD_POWER = 1.5


def estimate_bulk_variance(
    estimates: FloatArray, error_variance: FloatArray, feature_sds: FloatArray, *, includes_leakage: bool = False
) -> FloatArray:
    """Estimate the K x P variances of the bulk from unshrunk loadings of standardized features.

    A feature that follows the other factors strongly has a wider bulk. One with a large standard deviation on the log
    scale (`feature_sds`) has a narrower one, as regulated genes tend to.

    An error in the rotation leaks a member's large loading into the other factors. If `includes_leakage`, such loadings
    widen the feature's bulk in full, which can only make a test more conservative.
    """
    xp = get_namespace(estimates)
    sds = feature_sds.astype(np.float32)
    sd_multipliers = to_device((np.median(sds) / sds) ** BULK_SD_POWER, like=estimates)

    def sum_other_factors(squares: FloatArray) -> FloatArray:
        sums = PSEUDO_FACTORS + xp.sum(squares, axis=0) - squares
        sums *= sd_multipliers
        return sums

    squares = xp.square(estimates)
    relative_squares = squares * to_device(sds, like=estimates)
    relative_squares /= xp.mean(relative_squares, axis=1, keepdims=True) + 1e-30
    # Fitted to the members' full loadings, the scales would be too small for all other features.
    multipliers = sum_other_factors(xp.minimum(relative_squares, TRIM_SDS**2))
    fit_scales = _fit_bulk_scales if is_device_array(estimates) else _fit_bulk_scales_compiled
    scales = fit_scales(squares, error_variance, multipliers)
    if includes_leakage:
        multipliers = sum_other_factors(relative_squares)
    multipliers *= scales[:, None]
    return multipliers


def _fit_bulk_scales(squares: FloatArray, error_variance: FloatArray, multipliers: FloatArray) -> FloatArray:
    """Fit the variance error + b × multiplier to each factor's trimmed loadings, by Fisher scoring from b = 0."""
    xp = get_namespace(squares)
    scales = xp.zeros_like(squares[:, 0])
    is_running = scales == 0
    for _ in range(MAX_SCORING_ITERATIONS):
        precision = 1 / (error_variance + scales[:, None] * multipliers)
        z_squared = squares * precision
        weights = xp.where(z_squared < TRIM_SDS**2, multipliers * precision, 0.0)
        steps = xp.sum(weights * (z_squared / TRIMMED_VARIANCE - 1), axis=1) / (xp.sum(weights**2, axis=1) + 1e-30)
        previous_scales = scales
        scales = xp.where(is_running, xp.maximum(scales + steps, 0.0), scales)
        is_running &= xp.abs(scales - previous_scales) > SCALE_TOLERANCE * previous_scales
        if not xp.any(is_running):
            break
    return scales


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _fit_bulk_scales_compiled(squares: FloatArray, error_variance: FloatArray, multipliers: FloatArray) -> FloatArray:
    """Run `_fit_bulk_scales` on the host, one factor at a time."""
    f32 = np.float32
    scales = np.zeros(len(squares), f32)
    for k in range(len(squares)):
        for _ in range(MAX_SCORING_ITERATIONS):
            scale = scales[k]
            gradient = f32(0)
            information = f32(1e-30)
            for p in range(squares.shape[1]):
                precision = f32(1) / (error_variance[k, p] + scale * multipliers[k, p])
                z_squared = squares[k, p] * precision
                weight = multipliers[k, p] * precision * f32(z_squared < f32(TRIM_SDS**2))
                gradient += weight * (z_squared * f32(1 / TRIMMED_VARIANCE) - f32(1))
                information += weight * weight
            scales[k] = max(scale + gradient / information, 0)
            if abs(scales[k] - scale) <= SCALE_TOLERANCE * scale:
                break
    return scales


def select_significant_loadings(
    estimates: FloatArray, error_variance: FloatArray, bulk_variance: FloatArray
) -> BoolArray:
    """Apply two-sided tests with the Benjamini-Hochberg procedure, and return the mask of the discoveries.

    The false discovery rate is controlled over all factors together, so that a small network does not lose power.
    """
    from scipy.special import erfc

    t_squared = estimates**2 / (error_variance + bulk_variance)
    is_tested = t_squared > MIN_TESTED_T**2
    is_significant = np.zeros(estimates.shape, bool)
    # Only the few tested loadings are copied from a device.
    tested_t_squared = to_host(t_squared[is_tested])
    if not tested_t_squared.size:
        return is_significant
    # The sampling error is normal, and so lightens the tails.
    tested_bulk_variance = to_host(bulk_variance[is_tested]).astype(float)
    error_ratio = to_host(error_variance[is_tested]) / np.maximum(tested_bulk_variance, 1e-30)
    degrees_of_freedom = BULK_DEGREES_OF_FREEDOM * (1 + error_ratio)
    # Wallace's approximation converts a t statistic to a normal deviate.
    z = np.sqrt((degrees_of_freedom - 0.5) * np.log1p(tested_t_squared / degrees_of_freedom))
    p_values = erfc(z / math.sqrt(2))
    # The untested loadings have the largest p-values, so they affect only the number of tests. Importing `scipy.stats`
    # for this step would add half a second to the start of every worker process.
    sorted_p_values = np.sort(p_values)
    critical_values = FALSE_DISCOVERY_RATE * np.arange(1, p_values.size + 1) / is_significant.size
    is_significant[to_host(is_tested)] = p_values <= sorted_p_values[sorted_p_values <= critical_values].max(initial=-1)
    return is_significant

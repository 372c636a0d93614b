"""Random variates for the Gibbs samplers.

A sweep needs three variates per loading. These functions therefore transform the generator's raw bits in float32 loops
that the compiler can vectorize, where the generator's own methods draw one value at a time.
"""

import math

import numba
import numpy as np

from hostfactor._arrays import BoolArray, FloatArray
from hostfactor._compilation import compile_kernel

# Constants in the kernels are cast, because a Python float would promote their loops to float64.
f32 = np.float32


def draw_normals(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Draw standard normal variates in float32, by the Box-Muller transform."""
    values = _transform_to_normals(_draw_bits(shape, rng))
    return values[: math.prod(shape)].reshape(shape)


def draw_gammas(alpha: float, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Draw Gamma(`alpha`, 1) variates in float32. The fast path is for `alpha` = 1, which the horseshoe uses."""
    if alpha != 1:
        return rng.standard_gamma(alpha, shape, np.float32)
    values = _transform_to_exponentials(_draw_bits(shape, rng))
    return values[: math.prod(shape)].reshape(shape)


def draw_uniform_odds(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Draw U / (1 − U) in float32, for uniform U. Its logarithm has the standard logistic distribution."""
    values = _transform_to_odds(_draw_bits(shape, rng))
    return values[: math.prod(shape)].reshape(shape)


def draw_acceptance(log_ratio: FloatArray | float, rng: np.random.Generator) -> BoolArray:
    """Draw a Metropolis-Hastings decision for each log acceptance ratio."""
    return log_ratio > -rng.standard_exponential(np.shape(log_ratio))


def step_generalized_inverse_gaussian(
    x: FloatArray, power: float, rate: FloatArray | float, inverse_rate: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Take a Metropolis step on log x, for densities ∝ x^(power − 1) exp(−rate x − inverse_rate / x)."""
    information_at_mode = np.sqrt(power**2 + 4 * rate * inverse_rate)
    step = rng.standard_normal(len(x)) * 2.4 / np.sqrt(information_at_mode + 0.3)
    proposal = x * np.exp(step)
    log_ratio = power * step - rate * (proposal - x) - inverse_rate * (1 / proposal - 1 / x)
    return np.where(draw_acceptance(log_ratio, rng), proposal, x)


@numba.njit(inline="always")
def compute_log32(x: np.float32) -> np.float32:
    """Compute a float32 logarithm in a form that vectorizes.

    With x = m 2^e and m near 1, log m is a short series in t = (m − 1) / (m + 1).
    """
    bit_pattern = f32(x).view(np.int32)
    exponent = np.int32(np.int32(bit_pattern - 0x3F3504F3) >> 23)  # the constant is the bit pattern of √½
    mantissa = np.int32(bit_pattern - (exponent << 23)).view(np.float32)
    t = (mantissa - f32(1)) / (mantissa + f32(1))
    series = f32(2) + t * t * (f32(2 / 3) + t * t * (f32(2 / 5) + t * t * f32(2 / 7)))
    return f32(exponent) * f32(np.log(2)) + t * series


def _draw_bits(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw one random int32 per element of `shape`, rounded up to an even count."""
    return rng.bit_generator.random_raw((math.prod(shape) + 1) // 2).view(np.int32)


@numba.njit(inline="always")
def _transform_to_exponential(bits: np.int32) -> np.float32:
    uniform = (f32(np.int32(bits & 0x7FFFFFFF)) + f32(0.5)) * f32(2.0**-31)
    return max(-compute_log32(uniform), f32(2.0**-26))


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _transform_to_exponentials(bits: np.ndarray) -> FloatArray:
    values = np.empty(len(bits), f32)
    for index in range(len(bits)):
        values[index] = _transform_to_exponential(bits[index])
    return values


@compile_kernel(nogil=True, error_model="numpy")
def _transform_to_odds(bits: np.ndarray) -> FloatArray:
    values = np.empty(len(bits), f32)
    for index in range(len(bits)):
        magnitude = np.int32(bits[index] & 0x7FFFFFFF)
        complement = np.int32(~bits[index] & 0x7FFFFFFF)
        values[index] = (f32(magnitude) + f32(0.5)) / (f32(complement) + f32(0.5))
    return values


@compile_kernel(fastmath=True, nogil=True, error_model="numpy")
def _transform_to_normals(bits: np.ndarray) -> FloatArray:
    """Apply the Box-Muller transform. The first half of `bits` gives the radii, and the second half the angles."""
    n_pairs = len(bits) // 2
    values = np.empty(len(bits), f32)
    angle_bits = bits[n_pairs:]
    cosine_values = values[n_pairs:]
    for index in range(n_pairs):
        # A quarter of the angle is small enough for a Taylor series. The double-angle formulas are then applied twice.
        x = f32(angle_bits[index]) * f32(np.pi / 4 * 2.0**-31)
        quarter_sin = x * (f32(1) - x * x * (f32(1 / 6) - x * x * (f32(1 / 120) - x * x * f32(1 / 5040))))
        quarter_cos = np.sqrt(f32(1) - quarter_sin * quarter_sin)
        half_sin = f32(2) * quarter_sin * quarter_cos
        half_cos = quarter_cos * quarter_cos - quarter_sin * quarter_sin
        radius = np.sqrt(f32(2) * _transform_to_exponential(bits[index]))
        values[index] = radius * f32(2) * half_sin * half_cos
        cosine_values[index] = radius * (half_cos * half_cos - half_sin * half_sin)
    return values

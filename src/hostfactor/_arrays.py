"""Array type aliases, and transfers between the host and a device.

Shapes in docstrings use N for samples, P for features, K for factors, T for tasks, V for views and C for covariate
columns. Code that may receive device arrays uses only the array API standard, through `get_namespace`. By
convention, matrices with a side of length N or P are on the device, and vectors and K x K matrices on the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]


def is_device_array(array: Any) -> bool:
    """Return whether `array` belongs to an array library other than NumPy."""
    return not isinstance(array, np.ndarray) and hasattr(array, "__dlpack__")


def get_namespace(array: Any) -> Any:
    """Return the array API namespace of `array`."""
    if not is_device_array(array):
        return np
    from array_api_compat import array_namespace  # The cuda extras install it.

    return array_namespace(array)


def to_host(array: Any) -> Any:
    """Copy a device array to NumPy. Any other value is returned unchanged."""
    if not is_device_array(array):
        return array
    # CuPy's own method takes arrays of any shape and strides.
    return array.get() if hasattr(array, "get") else np.from_dlpack(array, device="cpu", copy=True)


def to_device(array: Any, *, like: Any) -> Any:
    """Move `array` to the namespace and device of `like`."""
    if is_device_array(like):
        return get_namespace(like).asarray(array, device=like.device)
    return to_host(array)


def to_float32(array: Any) -> Any:
    """Cast `array` to float32 on its device, without a copy if it has that type."""
    xp = get_namespace(array)
    return xp.astype(array, xp.float32, copy=False)


def copy_array(array: Any) -> Any:
    """Copy `array` on its device. A copy on the host is C-ordered, as the compiled kernels need."""
    return get_namespace(array).asarray(array, copy=True) if is_device_array(array) else array.copy()


def matmul_float32(left: Any, right: Any) -> Any:
    """Compute `left @ right` in float32, on the device if either operand is there."""
    like = left if is_device_array(left) else right
    return to_device(to_float32(left), like=like) @ to_device(to_float32(right), like=like)


def cast_like(values: FloatArray | BoolArray, *, like: Any) -> Any:
    """Convert the host array `values` to the device and the dtype of `like`."""
    return get_namespace(like).astype(to_device(values, like=like), like.dtype, copy=False)


def take_along(array: Any, selection: IndexArray | BoolArray, axis: int = 0) -> Any:
    """Copy the entries along `axis` that the host indices or mask `selection` name, on the device of `array`."""
    indices = np.flatnonzero(selection) if selection.dtype == bool else selection
    return get_namespace(array).take(array, to_device(indices, like=array), axis=axis)


def sum_products(first: Any, second: Any, *, axis: int) -> FloatArray:
    """Sum the elementwise product of two matrices along `axis`, and return the sums on the host."""
    if is_device_array(first):
        # On CuPy, `vecdot` is a batch of matrix products, which is much slower.
        return to_host(get_namespace(first).sum(first * second, axis=axis))
    return np.einsum("ij,ij->j" if axis == 0 else "ij,ij->i", first, second)


def sum_weighted_squares(matrix: Any, weights: FloatArray) -> FloatArray:
    """Compute Σ_j weight_j × matrix_ij² for each row i in float32, and return the sums on the host."""
    if is_device_array(matrix):
        return to_host(matmul_float32(matrix * matrix, weights))
    return np.einsum("ij,ij,j->i", matrix, matrix, to_float32(weights))


def concatenate_arrays(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Concatenate `arrays` on their device. A single array is returned without a copy."""
    return arrays[0] if len(arrays) == 1 else get_namespace(arrays[0]).concat(arrays, axis=axis)


def transpose_contiguous(matrix: Any) -> Any:
    """Return the transpose of `matrix` with contiguous rows. The array API achieves that only by flattening."""
    xp = get_namespace(matrix)
    return xp.reshape(xp.reshape(matrix.T, (-1,)), matrix.shape[::-1])


def compute_weighted_grams(design: FloatArray, weights: FloatArray) -> FloatArray:
    """Compute the Gram matrix Dᵀ diag(w) D of `design` for each row w of `weights`, in float64 on the host."""
    xp = get_namespace(design)
    n_columns = design.shape[1]
    columns = transpose_contiguous(design)
    sqrt_weights = xp.sqrt(xp.astype(weights, design.dtype))
    grams = np.empty((weights.shape[0], n_columns, n_columns))
    for index in range(len(grams)):
        # A matrix times its own transpose takes half the operations of a general product.
        scaled = columns * sqrt_weights[index, :]
        grams[index] = to_host(scaled @ scaled.T)
    return grams

"""Just-in-time compilation of numerical kernels with numba."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable


def compile_kernel[Kernel: Callable[..., Any]](**options: Any) -> Callable[[Kernel], Kernel]:
    """Return a decorator that applies `numba.njit` with `options`, and caches the machine code on disk if it can."""
    # Without inlining, a first run and a cached run link different copies of a callee. These round differently, so
    # the same seed would give different draws.
    options = {"forceinline": True} | options

    def decorate(function: Kernel) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:
            # Neither the package directory nor the home directory is writable, as in many containers.
            return numba.njit(**options)(function)

    return decorate


def compile_subroutine[Kernel: Callable[..., Any]](**options: Any) -> Callable[[Kernel], Kernel]:
    """Return a decorator for a function that only kernels call. From Python, it runs uncompiled.

    Such a function needs no wrapper to convert Python arguments, which can take longer to compile than its body.
    """
    return register_jitable(forceinline=True, **options)

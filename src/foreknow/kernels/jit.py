"""Just-in-time compilation of loops over NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable[..., object]) -> Any:
    """Compile `function` on its first call, and cache the machine code on disk.

    The kernel is serial and releases the GIL, so it is safe under forks and threads. The cache is invalidated only by
    a change to the file that defines `function`: after editing a function that it inlines from another file, delete
    the `*.nbi` and `*.nbc` files.
    """
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(function, nogil=True, error_model="numpy")


inline = numba.njit(forceinline=True, error_model="numpy")
"""The decorator for a helper that is inlined into the kernels that call it."""

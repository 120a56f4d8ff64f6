"""The building blocks of chain plans, for sequences whose factors each read a short window of positions."""

import numpy as np

from foreknow.kernels.plans import Chain, Trellis

__all__ = ["MAX_WINDOWS", "Chain", "Trellis", "enumerate_windows"]

MAX_WINDOWS = 250_000


def enumerate_windows(symbol_count: int, order: int) -> np.ndarray:
    """Return every window `(windows, order + 1)` in which padding, the value `symbol_count`, is only at the ends.

    Example:
        >>> enumerate_windows(1, 1).tolist()
        [[0, 0], [0, 1], [1, 0], [1, 1]]
    """
    windows = np.indices((symbol_count + 1,) * (order + 1)).reshape(order + 1, -1).T
    is_symbol = windows < symbol_count
    run_counts = is_symbol[:, 0] + (is_symbol[:, 1:] & ~is_symbol[:, :-1]).sum(1)
    return windows[run_counts <= 1]

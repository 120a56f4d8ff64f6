"""Limits on the process-wide thread pools of OpenMP and BLAS."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits

_LOCK = threading.Lock()
_BLAS_LIMIT = ExitStack()
_reference_count = 0
"""The number of open contexts that hold `_BLAS_LIMIT`."""


@cache
def register_fork_handler() -> None:
    """Limit torch to one thread in forked children. A fork does not copy OpenMP threads, so they would deadlock."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@contextmanager
def use_single_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread until the last concurrent context exits.

    The limit is reference counted. If overlapping contexts each restored the previous value, it could stay in effect.
    """
    global _reference_count
    with _LOCK:
        if not _reference_count:
            _BLAS_LIMIT.enter_context(threadpool_limits(1, "blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _LOCK:
            _reference_count -= 1
            if not _reference_count:
                _BLAS_LIMIT.close()

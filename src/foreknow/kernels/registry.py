"""Selection of a back end by plan type, device type and semiring."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from foreknow.kernels.backend import Backend, Semiring
from foreknow.kernels.numba.backends import NumbaChainBackend, NumbaCircuitBackend, NumbaCountedChainBackend
from foreknow.kernels.plans import Chain, Circuit, CountedChain, Plan
from foreknow.kernels.torch.backend import TorchBackend

FALLBACK_BACKEND: Backend[Plan] = TorchBackend()
"""Runs every plan in every semiring on every device, with derivatives of any order. It is also the test oracle."""

_BACKENDS: dict[tuple[type, str], Backend[Any]] = {}
_USE_FALLBACK = ContextVar("use_fallback", default=False)


def register_backend[P](plan_type: type[P], device_type: str, backend: Backend[P]) -> None:
    """Run plans of exactly `plan_type` with `backend` when their inputs are on `device_type`, such as "cuda".

    It replaces any earlier registration for the same pair.
    """
    _BACKENDS[plan_type, device_type] = backend


def list_backends() -> dict[tuple[type, str], Backend[Any]]:
    """Return the registered back ends by plan type and device type."""
    return dict(_BACKENDS)


def get_backend(plan_type: type, device_type: str, semiring: Semiring) -> Backend[Plan]:
    """Return the registered back end if there is one and it supports `semiring`, else the fallback."""
    backend = _BACKENDS.get((plan_type, device_type))
    if backend is None or semiring not in backend.semirings:
        return FALLBACK_BACKEND
    return backend


def is_fallback_forced() -> bool:
    """Return whether the caller is inside `use_torch_backend`."""
    return _USE_FALLBACK.get()


@contextmanager
def use_torch_backend() -> Iterator[None]:
    """Make the queries that are created inside the context use the fallback back end on every device."""
    token = _USE_FALLBACK.set(True)
    try:
        yield
    finally:
        _USE_FALLBACK.reset(token)


register_backend(Chain, "cpu", NumbaChainBackend())
register_backend(CountedChain, "cpu", NumbaCountedChainBackend())
register_backend(Circuit, "cpu", NumbaCircuitBackend())

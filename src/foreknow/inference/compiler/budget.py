"""A deterministic limit on work. It counts steps instead of seconds, so a result is the same on every machine."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


class BudgetExhaustedError(Exception):
    """A `StepBudget` fell below zero."""


class StepBudget:
    """A number of remaining steps. One step is about a microsecond, and at most a few hundred bytes."""

    def __init__(self, steps: float) -> None:
        self.remaining_steps = steps

    def subtract(self, steps: float) -> None:
        self.remaining_steps -= steps
        if self.remaining_steps < 0:
            raise BudgetExhaustedError


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Suspend the cycle collector, which would repeatedly scan the millions of live tuples of a budgeted search."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

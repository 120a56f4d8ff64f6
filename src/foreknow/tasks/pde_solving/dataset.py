"""The input of `solve`: a problem and its measurements."""

import time
from dataclasses import dataclass

import numpy as np

from foreknow.data.sources import Data, Knowledge
from foreknow.errors import DataError, format_option
from foreknow.physics.language.problem import Problem, read_problem
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.pinn.measurements import Measurements, read_points


@dataclass(frozen=True)
class PdeDataset:
    """A validated problem, and the measurements if it has any."""

    problem: Problem
    measurements: Measurements | None
    start_time: float
    """The value of `time.monotonic` before reading, since reading counts towards the time limit."""


def read_pde_dataset(equations: Knowledge, data: Data) -> PdeDataset:
    """Parse the problem `equations`, and match the columns of `data`, which may be None, to its fields."""
    start_time = time.monotonic()
    if equations is None:
        raise DataError(f"The task 'solve' needs a problem. Give it as {format_option('equations')}.")
    source = ProblemSource.from_input(equations)
    table = None if data is None else read_points(data, source.axes, source.identifiers)
    problem = read_problem(source, list(table.cells) if table else ())
    with np.errstate(all="ignore"):
        return PdeDataset(problem, Measurements(problem, table) if table else None, start_time)

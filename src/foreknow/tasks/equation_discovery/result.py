"""The result of `discover`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import sympy as sp

from foreknow.data.sources import PathLike
from foreknow.errors import DataError
from foreknow.physics.discovery.library import format_expression
from foreknow.physics.discovery.regression import EquationFit
from foreknow.physics.discovery.stochastic import Increments
from foreknow.tasks.equation_discovery.plots import plot_increments, plot_simulation
from foreknow.tasks.equation_discovery.simulation import ValidationSimulation

if TYPE_CHECKING:
    from foreknow.physics.dynamics.sde import SDE
    from foreknow.serialization.state import Report

_MIN_REPORTED_INCLUSION = 0.02
_MAX_PERIODIC_ERROR = 0.05


class TermEstimate(TypedDict):
    """One term of an equation."""

    term: str
    coefficient: float
    interval: list[float] | None
    """The 95% interval of the coefficient, or None if the term is known or was not selected."""
    inclusion: float
    """The probability that the term belongs in the equation."""


def describe_terms(fit: EquationFit, known_terms: Sequence[tuple[float, sp.Expr]]) -> list[TermEstimate]:
    """Return the known terms, the selected ones, and then those that were nearly selected."""
    estimates = [
        TermEstimate(term=format_expression(term), coefficient=value, interval=None, inclusion=1.0)
        for value, term in known_terms
    ]
    for term, value, half_width in zip(fit.terms, fit.coefficients.tolist(), fit.half_widths.tolist()):
        interval = [value - half_width, value + half_width]
        text = format_expression(term)
        estimates.append(TermEstimate(term=text, coefficient=value, interval=interval, inclusion=fit.inclusion[term]))
    return estimates + [
        TermEstimate(term=format_expression(term), coefficient=0.0, interval=None, inclusion=probability)
        for term, probability in fit.inclusion.items()
        if term not in fit.terms and probability >= _MIN_REPORTED_INCLUSION
    ]


@dataclass
class Discovery:
    """The equations that `discover` found.

    Attributes:
        names: The name in the data of each symbol.
        equations: The right side for each left side, such as "u_t". It is empty if no equation was found.
        terms: For each left side, every `term` with its `coefficient`, 95% `interval` and `inclusion` probability.
        unexplained: For each left side, the fraction of its variance beyond noise that the terms do not explain.
        noise: The estimated standard deviation of each field's measurement noise.
        candidates: The number of candidate terms.
        notes: Remarks on the data and on fields without an equation.
    """

    names: dict[str, str]
    equations: dict[str, str] = field(default_factory=dict)
    terms: dict[str, list[TermEstimate]] = field(default_factory=dict)
    unexplained: dict[str, float] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    candidates: int = 0
    notes: list[str] = field(default_factory=list)
    candidate_simulations: list[ValidationSimulation] = field(default_factory=list, repr=False)
    """For deterministic equations: one simulation that may have periodic boundaries, and one that may not."""
    increments: Increments | None = field(default=None, repr=False)
    """For stochastic equations: the steps that they were fitted to."""

    @cached_property
    def simulation(self) -> ValidationSimulation | None:
        """The better of `candidate_simulations`. A field that vanishes at both edges only appears to be periodic."""
        if not self.candidate_simulations:
            return None
        periodic, bounded = self.candidate_simulations
        if not any(axis.is_periodic for axis in periodic.space_axes):
            return periodic
        periodic_error = np.inf if periodic.error is None else periodic.error
        if periodic_error > _MAX_PERIODIC_ERROR and bounded.error is not None and bounded.error < periodic_error:
            return bounded
        return periodic

    @property
    def lines(self) -> list[str]:
        """The equations in the form that a problem's `equations` takes."""
        return [f"{left_side} = {right_side}" for left_side, right_side in self.equations.items()]

    @property
    def can_plot(self) -> bool:
        """Whether there are equations for `plot` to draw."""
        return bool(self.candidate_simulations or self.increments)

    def __str__(self) -> str:
        return "\n".join(self.lines) or "Found no equation that explains the data."

    def as_dict(self) -> "Report":
        """Return the result as JSON values, with the relative error of the simulation as "held_out_error"."""
        return {
            "equations": self.equations,
            "names": self.names,
            "terms": self.terms,
            "unexplained": self.unexplained,
            "noise": self.noise,
            "candidates": self.candidates,
            "notes": self.notes,
            "held_out_error": self.simulation.error if self.simulation else None,
        }

    def sde(self) -> "SDE":
        """Return the equations as a torch module that can be simulated."""
        from foreknow.physics.dynamics.sde import SDE

        return SDE(self.lines)

    def plot(self, path: PathLike) -> None:
        """Plot the simulation against held-out data, or an SDE's drift and diffusion against the increments."""
        if self.increments:
            plot_increments(self.sde(), self.increments, str(self), path)
        elif self.simulation:
            plot_simulation(self.simulation, str(self), path)
        else:
            raise DataError("There is no equation to plot.")

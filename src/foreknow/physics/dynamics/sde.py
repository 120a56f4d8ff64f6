"""A stochastic differential equation as a module, for simulation, for fitting, and as a prior for a neural SDE."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from foreknow.data.sources import Knowledge
from foreknow.errors import DataError
from foreknow.io.extras import import_extra
from foreknow.physics.dynamics.evolution import build_first_order_system
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.language.symbols import EquationError
from foreknow.physics.residual import BoundedConstants

_MIN_STEP_COUNT = 1000


class SDE(nn.Module):
    """The Itô equation dx = f(t, x) dt + g(t, x) dW, with diagonal noise. torchsde accepts the module directly.

    Args:
        equations: A path, TOML text, a dict with the same keys, one equation, or a list of equations. In each equation,
            `noise` is an independent white noise.
        constants: Additional entries for the problem's `[constants]`. Unknown constants become parameters.

    Attributes:
        state: The names of the state variables, in the order of the last dimension of a state.

    Example:
        >>> import torch
        >>> from foreknow.physics import SDE
        >>> process = SDE("x_t = -k*x + 0.5*noise", {"k": 2})
        >>> process.f(0.0, torch.ones(1)).item(), process.g(0.0, torch.ones(1)).item()
        (-2.0, 0.5)
    """

    noise_type = "diagonal"
    sde_type = "ito"

    def __init__(self, equations: Knowledge, constants: dict[str, Any] | None = None) -> None:
        super().__init__()
        source = ProblemSource.from_input(equations)
        entries = source.entries | {"constants": source.entries["constants"] | (constants or {})}
        problem = read_problem(ProblemSource(source.name, source.text, entries), is_dynamic=True)
        if problem.scope.space or problem.coefficients:
            raise EquationError(f"{source.name}: an SDE has no axis but time, and no unknown fields.")
        evolution = build_first_order_system(problem)
        unknowns = problem.unknowns
        self.state = [slot.name for slot in evolution.state_variables]
        self.time = problem.scope.time or "t"
        self.drift = ExpressionProgram.from_expressions(evolution.rates)
        self.diffusion = ExpressionProgram.from_expressions(evolution.diffusions)
        initial_values = {
            name: unknown.guess or min(max(1.0, unknown.min), unknown.max) or -1.0 for name, unknown in unknowns.items()
        }
        self.unknowns = BoundedConstants(initial_values, [unknown[1:3] for unknown in unknowns.values()])

    @property
    def constants(self) -> dict[str, float]:
        """The current value of each unknown constant."""
        return {name: value.item() for name, value in self.unknowns().items()}

    def _evaluate(self, program: ExpressionProgram, t: Tensor | float, x: Tensor) -> Tensor:
        if x.shape[-1] != len(self.state):
            raise DataError(f"A state is (..., {len(self.state)}) for {', '.join(self.state)}, not {tuple(x.shape)}.")
        values = {self.time: t} | dict(zip(self.state, x.unbind(-1))) | self.unknowns()
        return torch.stack([value + torch.zeros_like(x[..., 0]) for value in program(values, tensors=True)], -1)

    def f(self, t: Tensor | float, x: Tensor) -> Tensor:
        """Return the drift `(..., state)` at time `t` and states `x` of shape `(..., state)`."""
        return self._evaluate(self.drift, t, x)

    def g(self, t: Tensor | float, x: Tensor) -> Tensor:
        """Return the diffusion coefficients `(..., state)` at time `t` and states `x` of shape `(..., state)`."""
        return self._evaluate(self.diffusion, t, x)

    def simulate(self, start: Tensor | float, times: Any, paths: int = 1, step: float | None = None) -> Tensor:
        """Sample paths with the Euler-Maruyama method, using torch's random seed. This requires the `sde` extra.

        Args:
            start: The initial state, of shape `(state,)` or `(paths, state)`.
            times: The increasing output times, of shape `(times,)`.
            paths: The number of paths, if `start` is a single state.
            step: The integration step. The default is the smaller of the shortest interval and 1/1000 of the duration.

        Returns:
            Paths of shape `(paths, times, state)`, in float64.
        """
        torchsde = import_extra("torchsde", "sde", "Simulating an SDE")
        times = torch.as_tensor(times, dtype=torch.float64)
        start = torch.as_tensor(start, dtype=torch.float64).reshape(-1, len(self.state))
        start = start.expand(max(paths, len(start)), -1)
        step = step or min(float(times.diff().min()), float(times[-1] - times[0]) / _MIN_STEP_COUNT)
        shape = {"size": start.shape, "dtype": start.dtype, "device": start.device}
        brownian = torchsde.BrownianInterval(
            times[0], times[-1], dt=step, entropy=int(torch.randint(2**31, ())), **shape
        )
        return torchsde.sdeint(self, start, times, brownian, "euler", step).transpose(0, 1)

    def log_prob(self, paths: Tensor, times: Tensor) -> Tensor:
        """Return the log density of each path given its first state, in the Euler-Maruyama approximation.

        Args:
            paths: States of shape `(..., times, state)`.
            times: Times of shape `(times,)` or `(..., times)`.

        Returns:
            Log densities of shape `(...)`. State variables without noise do not contribute.
        """
        dt = times.diff()[..., None]
        before = paths[..., :-1, :]
        variance = self.g(times[..., :-1], before).square() * dt
        squares = (paths.diff(dim=-2) - self.f(times[..., :-1], before) * dt).square()
        safe_variance = torch.where(variance > 0, variance, 1)
        return (
            -torch.where(variance > 0, squares / safe_variance + (2 * math.pi * safe_variance).log(), 0).sum((-2, -1))
            / 2
        )

    def penalty(self, logits: Tensor, *, inputs: Tensor, t: Tensor | float = 0.0) -> Tensor:
        """Return ½|(logits − f)/g|², the rate of the Kullback-Leibler divergence of a neural drift from this SDE.

        Args:
            logits: The network's drift, of shape `(..., state)`.
            inputs: The states at which the network was evaluated, of shape `(..., state)`.
            t: The time.

        Returns:
            The penalties, of shape `(...)`.
        """
        diffusion = self.g(t, inputs)
        return ((logits - self.f(t, inputs)) / torch.where(diffusion == 0, 1, diffusion)).square().sum(-1) / 2

"""Conservation laws as wrappers. Calling a wrapper enforces the law exactly, and `penalty` is its soft form."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.errors import DataError, warn
from foreknow.physics.language.parser import EquationText
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.language.scope import EquationScope
from foreknow.physics.language.symbols import Jet
from foreknow.physics.residual import compute_gradient

_MAX_NEWTON_STEPS = 50


class Conserved(nn.Module):
    """Project the output `y` of a state-to-state module onto the manifold Q(y) = Q(x).

    Args:
        module: A function from states `(..., n)` to states `(..., n)`.
        quantities: The conserved quantities Q: a function from states to `(..., k)` or `(...)`, or expressions in the
            names of `state`.
        state: The names of the `n` state variables, if `quantities` are expressions.
        values: Fixed values of Q, for a module whose input is not a state.

    Example:
        >>> import torch
        >>> from foreknow.physics import Conserved
        >>> step = Conserved(lambda x: 2 * x, "p^2 + q^2", state=["p", "q"])
        >>> torch.allclose(step(torch.tensor([3.0, 4.0])), torch.tensor([3.0, 4.0]))
        True
    """

    def __init__(
        self,
        module: Callable[..., Tensor],
        quantities: Callable[[Tensor], Tensor] | str | Sequence[str],
        state: Sequence[str] = (),
        values: Sequence[float] | float | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.state = list(state)
        self.values = values
        if callable(quantities):
            self.law: Callable[[Tensor], Tensor] | ExpressionProgram = quantities
        else:
            scope = EquationScope([], symbols={name: Jet(name) for name in state})
            texts = [quantities] if isinstance(quantities, str) else quantities
            self.law = ExpressionProgram.from_expressions(
                scope.read_expression(EquationText(text, "The quantity")) for text in texts
            )

    def quantities(self, states: Tensor) -> Tensor:
        """Return Q, of shape `(..., k)`, for `states` of shape `(..., n)`."""
        if not isinstance(self.law, ExpressionProgram):
            return self.law(states).reshape(*states.shape[:-1], -1)
        if states.shape[-1] != len(self.state):
            raise DataError(f"A state is (..., {len(self.state)}) for {self.state}, not {tuple(states.shape)}.")
        return torch.stack(self.law(dict(zip(self.state, states.unbind(-1))), tensors=True), -1)

    def _get_target(self, x: Tensor) -> Tensor:
        return self.quantities(x) if self.values is None else x.new_tensor(self.values)

    def project(self, y: Tensor, target: Tensor) -> Tensor:
        """Project states onto Q(y) = `target` with differentiable Newton steps. Warn if they do not converge.

        Args:
            y: States of shape `(..., n)`.
            target: Values of Q, broadcastable to `(..., k)`.

        Returns:
            The projected states, of shape `(..., n)`.
        """
        requires_grad = torch.is_grad_enabled() and (y.requires_grad or target.requires_grad)
        epsilon = torch.finfo(y.dtype).eps
        for _ in range(_MAX_NEWTON_STEPS):
            with torch.inference_mode(False), torch.enable_grad():
                point = y if requires_grad and y.requires_grad else y.clone().requires_grad_()
                values = self.quantities(point)
                jacobian = torch.stack([compute_gradient(component, point) for component in values.unbind(-1)], -2)
            norms = jacobian.norm(dim=-1).clamp_min(torch.finfo(y.dtype).tiny ** 0.25)
            distances = (values - target) / norms
            normals = jacobian / norms[..., None]
            is_converged = distances.abs() <= 8 * epsilon * (y.norm(dim=-1, keepdim=True) + target.abs() / norms)
            gram = normals @ normals.mT + 10 * epsilon * torch.eye(values.shape[-1], dtype=y.dtype, device=y.device)
            y = y - (normals.mT @ torch.linalg.solve(gram, distances[..., None]))[..., 0]
            if is_converged.all():
                break
        else:
            warn("Some states were too far from the conserved values to be projected onto them.")
        return y if requires_grad else y.detach()

    def forward(self, x: Tensor, *extra_inputs: Tensor) -> Tensor:
        """Return the projection of `module(x, *extra_inputs)`, of shape `(..., n)`."""
        return self.project(self.module(x, *extra_inputs), self._get_target(x))

    def penalty(self, x: Tensor, *extra_inputs: Tensor) -> Tensor:
        """Return |Q(module(x)) − Q(x)|², of shape `(...)`, without projecting."""
        return (self.quantities(self.module(x, *extra_inputs)) - self._get_target(x)).square().sum(-1)


class ConservedSum(nn.Module):
    """Correct the output of a grid-to-grid module so that it preserves Σ `weights` · u^`power`.

    Args:
        module: A function whose output has the shape of its input.
        dims: The dimensions to sum over.
        weights: Quadrature weights, broadcastable to the input.
        power: 1 preserves the sum by a shift, and 2 preserves the sum of squares by a scale factor.

    Example:
        >>> import torch
        >>> from foreknow.physics import ConservedSum
        >>> ConservedSum(torch.zeros_like)(torch.tensor([1.0, 3.0])).tolist()
        [2.0, 2.0]
    """

    weights: Tensor

    def __init__(
        self,
        module: Callable[..., Tensor],
        dims: int | tuple[int, ...] = -1,
        weights: Tensor | float = 1.0,
        power: int = 1,
    ) -> None:
        super().__init__()
        if power not in (1, 2):
            raise DataError(f"power must be 1 or 2, got {power!r}. For other quantities, use Conserved.")
        self.module = module
        self.dims = dims
        self.power = power
        self.register_buffer("weights", torch.as_tensor(weights))

    def _compute_sum(self, field: Tensor) -> Tensor:
        return (self.weights * field**self.power).sum(self.dims, keepdim=True)

    def forward(self, x: Tensor, *extra_inputs: Tensor) -> Tensor:
        """Return the corrected `module(x, *extra_inputs)`, with the shape of `x`."""
        y = self.module(x, *extra_inputs)
        if self.power == 2:
            return y * (self._compute_sum(x) / self._compute_sum(y).clamp_min(torch.finfo(y.dtype).tiny)).sqrt()
        return y + (self._compute_sum(x) - self._compute_sum(y)) / self._compute_sum(torch.ones_like(y))

    def penalty(self, x: Tensor, *extra_inputs: Tensor) -> Tensor:
        """Return the squared change of the sum without the correction, with the shape of `x` minus `dims`."""
        return (self._compute_sum(self.module(x, *extra_inputs)) - self._compute_sum(x)).square().squeeze(self.dims)


class ConservedIntegral(nn.Module):
    """Shift the output of a coordinate network so that each field's integral over a box is `value`.

    Args:
        module: A function from points `(..., axes)` to fields `(..., fields)`.
        box: The bounds of each axis of integration, by input column index. The law holds for every value of the other
            columns, such as time.
        value: The integral of all fields, or of each field.
        nodes: The number of Gauss-Legendre nodes along each axis. The law holds to the accuracy of that rule.

    Example:
        >>> import torch
        >>> from foreknow.physics import ConservedIntegral
        >>> density = ConservedIntegral(lambda x: x, {0: (0.0, 2.0)}, value=4.0)
        >>> round(density(torch.tensor([[0.5]])).item(), 4)
        1.5
    """

    def __init__(
        self,
        module: Callable[[Tensor], Tensor],
        box: Mapping[int, tuple[float, float]],
        value: Sequence[float] | float,
        nodes: int = 32,
    ) -> None:
        super().__init__()
        self.module = module
        self.columns = list(box)
        self.value = value
        roots, weights = np.polynomial.legendre.leggauss(nodes)
        coordinates = [low + (high - low) * (roots + 1) / 2 for low, high in box.values()]
        self.nodes = np.stack(np.meshgrid(*coordinates), -1).reshape(-1, len(box))
        self.weights = np.prod(np.meshgrid(*([weights * (b - a) / 2 for a, b in box.values()])), axis=0).ravel()

    def _compute_excess(self, x: Tensor) -> Tensor:
        points = x[..., None, :].repeat_interleave(len(self.nodes), -2)
        points[..., self.columns] = x.new_tensor(self.nodes)
        return x.new_tensor(self.weights) @ self.module(points) - x.new_tensor(self.value)

    def forward(self, x: Tensor) -> Tensor:
        """Return the shifted fields `(..., fields)` at the points `x` of shape `(..., axes)`."""
        return self.module(x) - self._compute_excess(x) / float(self.weights.sum())

    def penalty(self, x: Tensor) -> Tensor:
        """Return the squared error of the integrals without the shift, of shape `(...)`."""
        return self._compute_excess(x).square().sum(-1)


class DivergenceFree(nn.Module):
    """The vector field v_i = Σ_j ∂A_ij/∂x_j of an antisymmetric potential A, for which div v = 0.

    Args:
        module: A function of points `(..., axes)` whose first d(d − 1)/2 outputs are the upper triangle of A. For d =
            2, that is a stream function.
        space: The input column indices of the d spatial coordinates. The default is all columns.

    Example:
        >>> import torch
        >>> from foreknow.physics import DivergenceFree
        >>> flow = DivergenceFree(lambda x: x[..., :1] * x[..., 1:])
        >>> flow(torch.tensor([[1.0, 2.0]])).tolist()
        [[1.0, -2.0]]
    """

    def __init__(self, module: Callable[[Tensor], Tensor], space: Sequence[int] | None = None) -> None:
        super().__init__()
        self.module = module
        self.space = space

    def _compute_jacobian(self, x: Tensor, count: Callable[[int], int]) -> Tensor:
        """Return the Jacobian `(..., count(d), d)` of the module's first outputs with respect to the coordinates."""
        space = list(self.space or range(x.shape[-1]))
        requires_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            x = x if x.requires_grad and requires_grad else x.detach().clone().requires_grad_()
            outputs = self.module(x)
            required_count = count(len(space))
            if len(space) < 2 or outputs.shape[-1] < required_count:
                raise DataError(
                    f"DivergenceFree needs at least 2 coordinates and {required_count} module outputs, "
                    f"got {len(space)} and {outputs.shape[-1]}."
                )
            jacobian = torch.stack(
                [compute_gradient(component, x)[..., space] for component in outputs.unbind(-1)[:required_count]], -2
            )
        return jacobian if requires_grad else jacobian.detach()

    def forward(self, x: Tensor) -> Tensor:
        """Return the vector field `(..., d)` at the points `x` of shape `(..., axes)`."""
        jacobian = self._compute_jacobian(x, lambda d: d * (d - 1) // 2)
        components = list(torch.zeros_like(jacobian[..., 0, :]).unbind(-1))
        for index, (i, j) in enumerate(combinations(range(len(components)), 2)):
            components[i] = components[i] + jacobian[..., index, j]
            components[j] = components[j] - jacobian[..., index, i]
        return torch.stack(components, -1)

    def penalty(self, x: Tensor) -> Tensor:
        """Return the squared divergence `(...)` of the module's first d outputs, taken as the vector field."""
        return self._compute_jacobian(x, lambda d: d).diagonal(dim1=-2, dim2=-1).sum(-1).square()

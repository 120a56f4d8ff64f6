"""Differential equations as a penalty on any network, for use in a custom training loop."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.sources import Knowledge
from foreknow.errors import DataError
from foreknow.physics.geometry.domain import Site
from foreknow.physics.language.conditions import Statement, check_condition_conflicts
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.language.symbols import Jet, collect_jets
from foreknow.physics.scales import estimate_scales

_POINTS_PER_CONDITION_POINT = 8


def compute_gradient(values: Tensor, inputs: Tensor) -> Tensor:
    """Return the differentiable gradient of each row of `values` with respect to the same row of `inputs`."""
    if not values.requires_grad:
        return torch.zeros_like(inputs)
    return torch.autograd.grad(values.sum(), inputs, create_graph=True, materialize_grads=True)[0]


class BoundedConstants(nn.Module):
    """Unknown constants as bounded parameters, each stored as a multiple of its initial value."""

    def __init__(self, initial_values: dict[str, float], bounds: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.units = initial_values
        self.bounds = bounds
        self.shares = nn.Parameter(torch.ones(len(initial_values)))

    def forward(self) -> dict[str, Tensor]:
        values = [factor * unit for factor, unit in zip(self.shares, self.units.values())]
        # The clamp is straight-through, so that a constant at its bound still receives a gradient.
        clamped = (value + (value.clamp(*bounds) - value).detach() for value, bounds in zip(values, self.bounds))
        return dict(zip(self.units, clamped))


class Residual(nn.Module):
    """The residuals of differential equations, for a network from points `(..., axes)` to fields `(..., fields)`.

    The network must process each point independently. Unknown constants are parameters of this module, and unknown
    coefficient fields are additional network outputs, after the fields.

    Args:
        problem: A path, TOML text, a dict with the same keys, one equation, or a list of equations.
        axes: The names of the input columns, if the problem has no `[domain]`.
        constants: Additional entries for the problem's `[constants]`.
        confidence: The weight λ of the penalty. `"?"` learns one for each equation, as the precision of a normally
            distributed residual.

    Attributes:
        axes: The names of the input columns, in order.
        fields: The names of the output columns, in order.

    Raises:
        EquationError: The problem is invalid.

    Example:
        >>> import torch
        >>> from foreknow.physics import Residual
        >>> decay = Residual("u_t = -u", axes=["t"])
        >>> t = torch.zeros(1, 1, requires_grad=True)
        >>> decay(torch.exp(2 * t), t).tolist()
        [[3.0]]
    """

    def __init__(
        self,
        problem: Knowledge,
        axes: Sequence[str] = (),
        constants: dict[str, Any] | None = None,
        confidence: float | str = 1.0,
    ) -> None:
        super().__init__()
        source = ProblemSource.from_input(problem)
        self.has_domain = bool(source.axes)
        overrides = {"domain": source.entries["domain"] or dict.fromkeys(axes, (-1, 1))}
        overrides["constants"] = source.entries["constants"] | (constants or {})
        self.problem = parsed = read_problem(ProblemSource(source.name, source.text, source.entries | overrides))
        check_condition_conflicts(parsed)
        self.axes = list(parsed.domain.bounds)
        self.fields = [*parsed.fields, *parsed.coefficients]
        scales = estimate_scales(parsed, parsed.domain, {})
        starts = {name: scales.offset[name] for name in parsed.constants}
        self.unknowns = BoundedConstants(starts, [parsed.unknowns[name][1:3] for name in starts])
        self.confidence = 1.0 if confidence == "?" else float(confidence)
        self.log_precision = nn.Parameter(torch.zeros(len(parsed.equations))) if confidence == "?" else None
        self.conditions = list(parsed.conditions)
        for axis in parsed.domain.periodic:
            low, high = (((axis, end),) for end in parsed.domain.bounds[axis])
            for jet in (Jet(f, [axis] * k) for f in parsed.fields for k in range(max(parsed.get_order(f, axis), 1))):
                self.conditions.append(Statement(jet - jet.to_site(high), parsed.equations[0].text, low))
        groups = [parsed.equations, *([condition] for condition in self.conditions)]
        self._groups = [
            (ExpressionProgram.from_expressions(s.expression for s in g), collect_jets(*(s.expression for s in g)))
            for g in groups
        ]
        self._sizes = [
            [scales.estimate_variation(condition.expression, condition.site) for condition in group] for group in groups
        ]

    @property
    def constants(self) -> dict[str, float]:
        """The current value of each unknown constant."""
        return {name: value.item() for name, value in self.unknowns().items()}

    def _build_jet_reader(self, outputs: Tensor, inputs: Tensor) -> Callable[[Jet], Tensor]:
        outputs = outputs.unsqueeze(-1) if outputs.shape == inputs.shape[:-1] else outputs
        if inputs.shape[-1] != len(self.axes) or outputs.shape != (*inputs.shape[:-1], len(self.fields)):
            raise DataError(
                f"The inputs should be (..., {len(self.axes)}) for {', '.join(self.axes)} and the outputs (..., "
                f"{len(self.fields)}) for {', '.join(self.fields)}, not {tuple(inputs.shape)} and "
                f"{tuple(outputs.shape)}."
            )
        if not (inputs.requires_grad and outputs.requires_grad):
            raise DataError("Call inputs.requires_grad_() before the network, and do not use torch.no_grad().")

        @cache
        def get_gradient(field: str, along: tuple[str, ...]) -> Tensor:
            return compute_gradient(get_derivative(field, along), inputs)

        def get_derivative(field: str, along: tuple[str, ...]) -> Tensor:
            if not along:
                return outputs[..., self.fields.index(field)]
            return get_gradient(field, along[:-1])[..., self.axes.index(along[-1])]

        return lambda jet: get_derivative(jet.field, jet.along)

    def _evaluate(self, group: int, jet_values: dict[str, Tensor], inputs: Tensor) -> Tensor:
        values = dict(zip(self.axes, inputs.unbind(-1))) | self.unknowns() | jet_values
        return torch.stack(self._groups[group][0](values, tensors=True), -1)

    def forward(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """Return each equation's left side minus its right side.

        Args:
            outputs: The network's outputs, of shape `(..., fields)`.
            inputs: The points that produced `outputs`, of shape `(..., axes)`. They must require gradients.

        Returns:
            The residuals, of shape `(..., equations)`.
        """
        read_jet = self._build_jet_reader(outputs, inputs)
        return self._evaluate(0, {jet.name: read_jet(jet) for jet in self._groups[0][1]}, inputs)

    def _compute_penalty(self, residuals: Tensor) -> Tensor:
        if self.log_precision is None:
            return self.confidence * residuals.square().sum(-1)
        return (self.log_precision.exp() * residuals.square() - self.log_precision).sum(-1) / 2

    def penalty(self, logits: Tensor, *, inputs: Tensor) -> Tensor:
        """Return λ times the sum of squared residuals at each point.

        Args:
            logits: The network's outputs, of shape `(..., fields)`. The name matches `Constraint.penalty`.
            inputs: The points that produced `logits`, of shape `(..., axes)`. They must require gradients.

        Returns:
            The penalties, of shape `(...)`. With `confidence="?"`, they are negative log-likelihoods up to a constant.
        """
        return self._compute_penalty(self(logits, inputs))

    def sample(self, count: int, site: Site = ()) -> Tensor:
        """Draw collocation points from the problem's domain.

        Args:
            count: The number of points.
            site: `(axis, value)` pairs that fix coordinates.

        Returns:
            Points of shape `(count, axes)` that require gradients, with this module's dtype and device.
        """
        if not self.has_domain:
            raise DataError("To draw points, the problem needs a [domain].")
        points = self.problem.domain.sample(count, np.random.default_rng(int(torch.randint(2**31, ()))), site)
        return torch.from_numpy(np.column_stack(list(points.values()))).to(self.unknowns.shares).requires_grad_()

    def loss(self, model: Callable[[Tensor], Tensor], count: int = 1024) -> Tensor:
        """Return the mean penalty of the equations plus that of each condition, at newly drawn points.

        Each residual is divided by its characteristic magnitude, so the loss does not depend on physical units.

        Args:
            model: A function from points `(count, axes)` to fields `(count, fields)`.
            count: The number of interior points. Each condition uses an eighth as many.

        Returns:
            A scalar.
        """
        weights = (
            next(model.parameters(), self.unknowns.shares) if isinstance(model, nn.Module) else self.unknowns.shares
        )
        terms = []
        for group, site in enumerate([(), *(condition.site for condition in self.conditions)]):
            inputs = self.sample(max(count // _POINTS_PER_CONDITION_POINT, 1) if site else count, site).to(weights)
            readers = {}
            for jet_site in {jet.site for jet in self._groups[group][1]}:
                shifted_inputs = inputs.detach().clone()
                for axis, value in jet_site:
                    shifted_inputs[:, self.axes.index(axis)] = value
                readers[jet_site] = self._build_jet_reader(model(shifted_inputs.requires_grad_()), shifted_inputs)
            jet_values = {jet.name: readers[jet.site](jet) for jet in self._groups[group][1]}
            scaled = self._evaluate(group, jet_values, inputs) / inputs.new_tensor(self._sizes[group])
            terms.append((scaled.square() if site else self._compute_penalty(scaled)).mean())
        return torch.stack(terms).sum()

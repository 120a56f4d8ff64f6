"""The trained networks of one subdomain, evaluated with torch so that autograd can differentiate them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from foreknow.physics.geometry.domain import Domain
from foreknow.physics.language.program import ExpressionProgram
from foreknow.physics.pinn.ansatz import get_output_name
from foreknow.physics.pinn.fit import SubdomainFit
from foreknow.physics.pinn.network import TaylorNetwork


@dataclass
class Subdomain:
    """A time window or the whole domain, with its networks and the program that turns their outputs into fields."""

    domain: Domain
    networks: Sequence[TaylorNetwork]
    program: ExpressionProgram
    symbol_values: dict[str, float]
    """The scales, offsets and inferred constants that `program` reads."""

    @classmethod
    def from_fit(cls, fit: SubdomainFit) -> Self:
        """Extract what evaluation needs from a fit, apart from its parameter vector."""
        values = fit.context.symbol_values | fit.context.get_constants(fit.vector)
        symbol_values = {name: float(value) for name, value in values.items()}
        return cls(fit.domain, fit.compiled.networks, fit.compiled.field_program, symbol_values)

    def __call__(self, vector: Tensor, points: dict[str, Tensor]) -> Tensor:
        """Return the fields `(points, fields)` for the parameters `vector` and each axis's coordinates `(points,)`."""
        values: dict[str, float | Tensor] = {**self.symbol_values, **points}
        for network in self.networks:
            features = []
            for axis in network.axes:
                normalized = self.domain.normalize(axis, points[axis])
                if axis in network.periodic:
                    features += [torch.cos(torch.pi * normalized), torch.sin(torch.pi * normalized)]
                else:
                    features.append(normalized)
            hidden = torch.stack(features, -1)
            for index, layer in enumerate(network.get_layers(vector)):
                hidden = (hidden.tanh() if index else hidden) @ layer[:-1] + layer[-1]
            values |= {get_output_name(name): hidden[..., index] for index, name in enumerate(network.outputs)}
        return torch.stack(self.program(values, tensors=True), -1)

"""Symmetries as wrappers. Calling a wrapper enforces the symmetry exactly, and `penalty` is its soft form.

The output of an invariant module does not change when its input is transformed. That of an equivariant module is
transformed correspondingly.
"""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from foreknow.errors import DataError

MAX_GROUP_ORDER = 2000
_MAX_AVERAGED_POINTS = 4
_MATRIX_TOLERANCE = 1e-4
_MIN_RELATIVE_LENGTH = 0.0123
"""An irregular value, so that structured inputs do not lie exactly on the threshold."""
Module = Callable[[Tensor], Tensor]


def _sum_squares(difference: Tensor, batch_axes: int) -> Tensor:
    return difference.square().reshape(*difference.shape[:batch_axes], -1).sum(-1)


def _generate_group(generators: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    group = [(np.eye(len(generators[0][0])), np.eye(len(generators[0][1])))]
    for a, b in group:
        for input_generator, output_generator in generators:
            distances = abs(np.array([known for known, _ in group]) - input_generator @ a).max((1, 2))
            if distances.min() > _MATRIX_TOLERANCE:
                group.append((input_generator @ a, output_generator @ b))
            elif abs(group[distances.argmin()][1] - output_generator @ b).max() > _MATRIX_TOLERANCE:
                raise DataError("The matrices for the outputs do not multiply as those for the inputs do.")
        if len(group) > MAX_GROUP_ORDER or not 0.5 < abs(np.linalg.det(a)) < 2:
            raise DataError(f"These matrices make no finite group of at most {MAX_GROUP_ORDER:,} elements.")
    return group


class Symmetric(nn.Module):
    """Average ρ(g)⁻¹ module(g x) over a finite matrix group.

    Args:
        module: A function of vectors `(batch, ..., n)`.
        inputs: The `(n, n)` generators of the group, which act on the last dimension.
        outputs: The representation ρ of each generator on the output: a matrix or a scalar. The default gives an
            invariant result.

    Raises:
        DataError: The group has more than 2,000 elements, or `outputs` is not a representation of it.

    Example:
        >>> import torch
        >>> from foreknow.physics import Symmetric
        >>> odd = Symmetric(lambda x: x + x**2, inputs=[[[-1]]], outputs=[-1])
        >>> odd(torch.tensor([[3.0]])).tolist()
        [[3.0]]
    """

    def __init__(self, module: Module, inputs: Sequence[ArrayLike], outputs: Sequence[ArrayLike] | None = None) -> None:
        super().__init__()
        generator_lists = inputs, outputs if outputs is not None and len(outputs) else [1] * len(inputs)
        representations = [
            [np.atleast_2d(np.asarray(matrix, dtype=float)) for matrix in generators] for generators in generator_lists
        ]
        if len(representations[0]) != len(representations[1]) or any(
            {m.shape for m in s} != {(len(s[0]),) * 2} for s in representations if s
        ):
            raise DataError("Give square matrices of one size for the inputs, and as many for the outputs.")
        self.module = module
        group = _generate_group(list(zip(*representations)))
        self.input_matrices = np.array([a for a, _ in group])
        self.inverse_output_matrices = np.linalg.inv([b for _, b in group])

    def _compute_orbit_outputs(self, x: Tensor) -> Tensor:
        transformed = torch.einsum("gij,...j->g...i", x.new_tensor(self.input_matrices), x)
        y = (
            self.module(transformed.flatten(0, 1)).unflatten(0, transformed.shape[:2])
            if x.ndim > 1
            else self.module(transformed)
        )
        inverses = y.new_tensor(self.inverse_output_matrices)
        if inverses.shape[-1] == 1:
            return y * inverses.reshape(-1, *[1] * (y.ndim - 1))
        return torch.einsum("gij,g...j->g...i", inverses, y)

    def forward(self, x: Tensor) -> Tensor:
        """Return the group average, with the shape of `module(x)`."""
        return self._compute_orbit_outputs(x).mean(0)

    def penalty(self, x: Tensor) -> Tensor:
        """Return the variance of the outputs over the group, of shape `(batch,)`."""
        images = self._compute_orbit_outputs(x)
        return _sum_squares(images - images.mean(0), 1 + (x.ndim > 1)).mean(0)


class _PointCloudSymmetry(nn.Module):
    """A symmetry of point clouds `(batch, points, coordinates)`."""

    def __init__(self, module: Module, equivariant: bool = False) -> None:
        super().__init__()
        self.module = module
        self.equivariant = equivariant

    def _sample_transformation(self, x: Tensor) -> Module:
        raise NotImplementedError

    def penalty(self, x: Tensor) -> Tensor:
        """Return the unwrapped module's squared symmetry error `(batch,)` under one random transformation of `x`."""
        transform = self._sample_transformation(x)
        y = self.module(x)
        return _sum_squares(self.module(transform(x)) - (transform(y) if self.equivariant else y), 1)


class PermutationSymmetric(_PointCloudSymmetry):
    """Make a module symmetric under permutations of the points.

    Up to 4 points are averaged over all permutations, which is smooth. More points are sorted, which costs one call of
    the module but can be discontinuous.

    Args:
        module: A function of point clouds `(batch, points, coordinates)`.
        equivariant: Whether the output is `(batch, points, ...)` and is permuted with the input.

    Example:
        >>> import torch
        >>> from foreknow.physics import PermutationSymmetric
        >>> PermutationSymmetric(lambda x: x[:, 0])(torch.tensor([[[1.0], [3.0]]])).tolist()
        [[2.0]]
    """

    def _sample_transformation(self, x: Tensor) -> Module:
        order = torch.randperm(x.shape[1], device=x.device)
        return lambda values: values[:, order]

    def forward(self, x: Tensor) -> Tensor:
        if (count := x.shape[1]) <= _MAX_AVERAGED_POINTS:
            orders = torch.tensor(list(permutations(range(count))), device=x.device)
            images = [self.module(x[:, order]) for order in orders]
            return torch.stack([y[:, o.argsort()] if self.equivariant else y for y, o in zip(images, orders)]).mean(0)
        rows = torch.arange(len(x), device=x.device)[:, None]
        order = torch.arange(count, device=x.device).expand(len(x), -1)
        for key in reversed(x.reshape(len(x), count, -1).unbind(-1)):
            order = order[rows, key[rows, order].argsort(stable=True)]
        y = self.module(ranked := x[rows, order])
        if not self.equivariant:
            return y
        # Equal points must have equal outputs, so each run of them is averaged.
        starts_run = (ranked[:, 1:] != ranked[:, :-1]).reshape(len(x), count - 1, -1).any(-1)
        runs = nn.functional.pad(starts_run.cumsum(1), (1, 0))
        index = runs.reshape(*runs.shape, *[1] * (y.ndim - 2)).expand_as(y)
        means = torch.zeros_like(y).scatter_reduce(1, index, y, "mean", include_self=False)
        return means[rows, runs][rows, order.argsort()]


class TranslationSymmetric(_PointCloudSymmetry):
    """Make a module symmetric under translations, by subtracting the centroid from its input.

    Args:
        module: A function of point clouds `(batch, points, coordinates)`.
        equivariant: Whether the output is positions, `(batch, [points,] coordinates)`, to which the centroid is added.

    Example:
        >>> import torch
        >>> from foreknow.physics import TranslationSymmetric
        >>> TranslationSymmetric(lambda x: x[:, 0])(torch.tensor([[[1.0], [3.0]]])).tolist()
        [[-1.0]]
    """

    def _sample_transformation(self, x: Tensor) -> Module:
        shift = torch.randn_like(x[:, :1]) * x.detach().std()
        return lambda values: values + (shift if values.ndim == x.ndim else shift[:, 0])

    def forward(self, x: Tensor) -> Tensor:
        centroid = x.mean(1, keepdim=True)
        y = self.module(x - centroid)
        return y + (centroid if y.ndim == x.ndim else centroid[:, 0]) if self.equivariant else y


class RotationSymmetric(_PointCloudSymmetry):
    """Make a module symmetric under rotations about the origin, by expressing its input in a canonical frame.

    The frame is built from the first clearly independent points, so the output can be discontinuous where that choice
    changes.

    Args:
        module: A function of point clouds `(batch, points, coordinates)` or of vectors `(batch, coordinates)`.
        equivariant: Whether the output is vectors `(batch, ..., coordinates)` that rotate with the input.
        reflections: Whether the symmetry includes reflections.

    Example:
        >>> import torch
        >>> from foreknow.physics import RotationSymmetric
        >>> RotationSymmetric(lambda x: x[:, :1])(torch.tensor([[0.0, 2.0]])).tolist()
        [[2.0]]
    """

    def __init__(self, module: Module, equivariant: bool = False, reflections: bool = False) -> None:
        super().__init__(module, equivariant)
        self.reflections = reflections

    def _sample_transformation(self, x: Tensor) -> Module:
        rotation, triangle = torch.linalg.qr(torch.randn(x.shape[-1], x.shape[-1], dtype=x.dtype, device=x.device))
        rotation = rotation * triangle.diagonal().sign()
        rotation[0] *= 1 if self.reflections else torch.linalg.det(rotation).sign()
        return lambda values: values @ rotation

    def _compute_frame(self, x: Tensor) -> Tensor:
        """Return orthonormal rows `(batch, coordinates, coordinates)`. A direction that the points do not determine is
        zero.
        """
        residuals = x.reshape(len(x), -1, x.shape[-1])
        size = x.shape[-1]
        rows = []
        min_length = residuals.detach().norm(dim=-1).amax(-1) * torch.finfo(x.dtype).eps ** 0.5
        for _ in range(size - (not self.reflections)):
            lengths = residuals.detach().norm(dim=-1)
            first = (lengths >= _MIN_RELATIVE_LENGTH * lengths.amax(-1, keepdim=True)).int().argmax(-1)
            chosen = residuals[torch.arange(len(x)), first]
            rows.append(nn.functional.normalize(chosen, dim=-1, eps=1e-30) * (lengths.amax(-1) > min_length)[:, None])
            residuals = residuals - (residuals @ rows[-1][..., None]) * rows[-1][:, None]
        if not self.reflections:
            minors = [torch.stack([*rows, unit.expand(len(x), -1)], 1) for unit in torch.eye(size).to(x)]
            rows.append(torch.linalg.det(torch.stack(minors, 1)) if size > 3 else _complete_basis(rows))
        return torch.stack(rows, 1)

    def forward(self, x: Tensor) -> Tensor:
        frame = self._compute_frame(x)
        y = self.module(torch.einsum("b...j,bij->b...i", x, frame))
        return torch.einsum("b...i,bij->b...j", y, frame) if self.equivariant else y


def _complete_basis(rows: list[Tensor]) -> Tensor:
    return torch.linalg.cross(*rows) if len(rows) == 2 else torch.stack([-rows[0][:, 1], rows[0][:, 0]], -1)

"""A tanh network that carries derivatives forward as Taylor coefficients, and gives each point's gradient.

With h = tanh(z) and s = 1 − h² as series, h' = s·z' gives h order by order, and ∂h_α/∂z_β is just s_(α−β). So any
mixed derivative costs one pass, and the Jacobian one more. Arrays are `(channels, points, units)`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations, pairwise, product
from typing import Any

import numpy as np

from foreknow.kernels.jit import compile_kernel
from foreknow.physics.geometry.domain import Domain, Points, count_points

_BLOCK_SIZE = 256


class TaylorBasis:
    """The requested derivatives and all lower ones, each of which is one channel of Taylor coefficients."""

    def __init__(self, derivatives: Iterable[tuple[str, ...]]) -> None:
        closure = {
            part for along in derivatives for size in range(len(along) + 1) for part in combinations(along, size)
        }
        self.channels = sorted(closure, key=lambda along: (len(along), along))
        self.factorials = [math.prod(math.factorial(c.count(axis)) for axis in set(c)) for c in self.channels]
        splits = [
            (
                self.channels.index(combined),
                a,
                b,
                first.count(combined[0]) / combined.count(combined[0]) if combined else 0.0,
            )
            for (a, first), (b, second) in product(enumerate(self.channels), repeat=2)
            if (combined := tuple(sorted(first + second))) in closure
        ]
        table = np.array(sorted(splits))
        self.splits = table[:, :3].astype(np.int64)
        self.coefficients = table[:, 3].copy()
        self.starts = np.searchsorted(self.splits[:, 0], np.arange(len(closure) + 1))


get_taylor_basis = cache(TaylorBasis)


@compile_kernel
def _activate(
    z: np.ndarray, h: np.ndarray, s: np.ndarray, splits: np.ndarray, coefficients: np.ndarray, starts: np.ndarray
) -> None:
    for low in range(0, z.shape[1], _BLOCK_SIZE):
        high = min(low + _BLOCK_SIZE, z.shape[1])
        for channel in range(z.shape[0]):
            value = h[channel, low:high]
            tanh_derivative = s[channel, low:high]
            if channel > 0:
                value[:] = 0.0
                for index in range(starts[channel], starts[channel + 1]):
                    if coefficients[index] > 0:
                        a = z[splits[index, 1], low:high]
                        b = s[splits[index, 2], low:high]
                        coefficient = coefficients[index]
                        for i in range(len(value)):
                            value[i] += coefficient * a[i] * b[i]
            tanh_derivative[:] = 1.0 * (channel == 0)
            for index in range(starts[channel], starts[channel + 1]):
                a = h[splits[index, 1], low:high]
                b = h[splits[index, 2], low:high]
                for i in range(len(tanh_derivative)):
                    tanh_derivative[i] -= a[i] * b[i]


@compile_kernel
def _backpropagate_activation(outer: np.ndarray, s: np.ndarray, inner: np.ndarray, splits: np.ndarray) -> None:
    for low in range(0, s.shape[1], _BLOCK_SIZE):
        high = min(low + _BLOCK_SIZE, s.shape[1])
        for index in range(len(splits)):
            a = outer[splits[index, 0], low:high]
            b = s[splits[index, 2], low:high]
            out = inner[splits[index, 1], low:high]
            for i in range(len(out)):
                out[i] += a[i] * b[i]


def _flatten(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def _multiply_layer(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (array.reshape(-1, len(matrix)) @ matrix).reshape(*array.shape[:2], -1)


Tape = list[tuple[np.ndarray, np.ndarray | None]]
"""Each layer's input, and the derivative of the tanh that produced it."""


@dataclass(frozen=True)
class TaylorNetwork:
    """The architecture of a network whose weights are the slice `start:stop` of a parameter vector."""

    axes: tuple[str, ...]
    periodic: tuple[str, ...]
    """The axes that are encoded as a cosine and a sine."""
    hidden: tuple[int, ...]
    outputs: tuple[str, ...]
    start: int = 0

    @cached_property
    def input_axes(self) -> list[str]:
        """The axis of each input feature."""
        return [axis for axis in self.axes for _ in range(1 + (axis in self.periodic))]

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return list(pairwise((len(self.input_axes), *self.hidden, len(self.outputs))))

    @cached_property
    def stop(self) -> int:
        return self.start + sum((rows + 1) * columns for rows, columns in self.shapes)

    def get_layers(self, vector: Any) -> list[Any]:
        """Views `(..., inputs + 1, outputs)` of the last axis; the last row is the bias."""
        views = []
        offset = self.start
        for rows, columns in self.shapes:
            views.append(
                vector[..., offset : (offset := offset + (rows + 1) * columns)].reshape(*vector.shape[:-1], -1, columns)
            )
        return views

    def initialize(self, vector: np.ndarray, frequency_scale: dict[str, float], rng: np.random.Generator) -> None:
        """Write initial weights: first-layer transitions that cover the domain with slopes of `frequency_scale`, and a
        small output layer.
        """
        first, *hidden_layers, last = self.get_layers(vector)
        first[:-1] = rng.normal(size=first[:-1].shape) * np.array(
            [[frequency_scale.get(axis, 1.0)] for axis in self.input_axes]
        )
        first[:-1] /= math.sqrt(len(self.axes))
        width = first.shape[1]
        centers = np.array([rng.permutation(np.linspace(-1, 1, width)) for _ in self.input_axes])
        first[-1] = -(first[:-1] * centers).sum(0)
        for layer in hidden_layers:
            layer[:] = rng.normal(size=layer.shape) / math.sqrt(len(layer))
        last[:] = 0.01 * rng.normal(size=last.shape)

    def compute_features(self, domain: Domain, points: Points, channels: Sequence[tuple[str, ...]]) -> np.ndarray:
        """Return the Taylor coefficients of the inputs, of shape `(channels, points, inputs)`."""
        out = np.zeros((len(channels), count_points(points), len(self.input_axes)))
        for axis in self.axes:
            index = self.input_axes.index(axis)
            unit = domain.normalize(axis, points[axis])
            rate = 2 / domain.get_length(axis)
            for channel, along in enumerate(channels):
                if (order := len(along)) != along.count(axis):
                    continue
                if axis in self.periodic:
                    angle = np.pi * (unit + order / 2)
                    size = (np.pi * rate) ** order / math.factorial(order)
                    out[channel, :, index] = size * np.cos(angle)
                    out[channel, :, index + 1] = size * np.sin(angle)
                elif order < 2:
                    out[channel, :, index] = rate if order else unit
        return out

    def forward(self, vector: np.ndarray, features: np.ndarray, basis: TaylorBasis) -> tuple[np.ndarray, Tape]:
        """Return the Taylor coefficients of the outputs, `(channels, points, outputs)`, and the tape for `backward`."""
        tape: Tape = [(features, None)]
        for layer in self.get_layers(vector):
            z = _multiply_layer(tape[-1][0], layer[:-1])
            z[0] += layer[-1]
            if len(tape) <= len(self.hidden):
                h = np.empty_like(z)
                s = np.empty_like(z)
                np.tanh(z[0], out=h[0])
                _activate(_flatten(z), _flatten(h), _flatten(s), basis.splits, basis.coefficients, basis.starts)
                tape.append((h, s))
        return z, tape

    def backward(
        self, vector: np.ndarray, tape: Tape, basis: TaylorBasis, cotangent: np.ndarray, out: np.ndarray
    ) -> None:
        """Write the gradient of Σ cotangent · output to `out`: per point if it is 2-D, and otherwise summed."""
        for layer, target, (h, s) in reversed(list(zip(self.get_layers(vector), self.get_layers(out), tape))):
            if out.ndim == 1:
                target[:-1] = h.reshape(-1, h.shape[2]).T @ cotangent.reshape(-1, cotangent.shape[2])
                target[-1] = cotangent[0].sum(0)
            else:
                if len(h) == 1:
                    np.multiply(h[0][:, :, None], cotangent[0][:, None], out=target[:, :-1])
                else:
                    np.matmul(h.transpose(1, 2, 0), cotangent.transpose(1, 0, 2), out=target[:, :-1])
                target[:, -1] = cotangent[0]
            if s is not None:
                outer = _multiply_layer(cotangent, layer[:-1].T)
                cotangent = np.zeros_like(s)
                _backpropagate_activation(_flatten(outer), _flatten(s), _flatten(cotangent), basis.splits)

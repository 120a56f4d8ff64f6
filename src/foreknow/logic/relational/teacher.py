"""The posterior over worlds: a network's distribution, reweighted by relational knowledge."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from foreknow.constraints.prior import Prior
from foreknow.data.outputs import IGNORE_INDEX, Classes, Labels
from foreknow.errors import ContradictionError, DataError, format_suggestion
from foreknow.inference.posterior import Approximate, FactorGraphPosterior, GraphCompiler
from foreknow.io.atoms import format_atom

type PredicateTensors = Tensor | Mapping[str, Tensor] | None
"""A tensor for each predicate or attribute, by name. If there is only one, the tensor alone."""


class Axes(NamedTuple):
    """The mapping from the atoms of one predicate or attribute to the slots of a factor graph."""

    slots: np.ndarray
    entities: Sequence[Sequence[str]]
    """The names along each axis of `slots`."""
    values: Sequence[str] | None
    """None for true or false, which takes one logit and no axis."""
    result: int | None = None
    """The position of the value among the arguments of an atom's name; last by default."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape if self.values is None else (*self.slots.shape, len(self.values))

    def format_names(self, predicate: str) -> Iterator[str]:
        """Yield the name of the atom at each entry of a tensor of shape `shape`, in row-major order."""
        index = len(self.entities) if self.result is None else self.result
        for names in product(*self.entities, *([] if self.values is None else [self.values])):
            yield format_atom(
                predicate, names if self.values is None else (*names[:index], names[-1], *names[index:-1])
            )

    def get_value_indices(self, first_value: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return a mask of the slots that are variables, and the indices of their values in the graph."""
        starts = first_value[self.slots[self.slots >= 0]]
        size = 2 if self.values is None else len(self.values)
        return torch.from_numpy(np.asarray(self.slots >= 0)), torch.from_numpy(starts[:, None] + np.arange(size))


def validate_tensors(
    axes: Mapping[str, Axes], inputs: PredicateTensors, argument_name: str, values: bool = True
) -> dict[str, Tensor]:
    """Return `inputs` as a dict of CPU tensors with checked shapes. `values` says if they have an axis of values."""
    if inputs is not None and not isinstance(inputs, Mapping):
        if len(axes) != 1:
            raise DataError(f"{argument_name} must be a dict with keys among {list(axes)}.")
        inputs = dict.fromkeys(axes, inputs)
    tensors = {name: torch.as_tensor(tensor).cpu() for name, tensor in (inputs or {}).items()}
    for name, tensor in tensors.items():
        if name not in axes:
            raise DataError(f"{argument_name} holds {name!r}, which is not queried.{format_suggestion(name, axes)}")
        if tensor.shape != (shape := axes[name].shape if values else axes[name].slots.shape):
            raise DataError(f"{argument_name}[{name!r}] must have shape {shape}, not {tuple(tensor.shape)}.")
    return tensors


def compute_log_probabilities(axes: Axes, logits: Tensor) -> Tensor:
    logits = logits.double()
    return logsigmoid(torch.stack([-logits, logits], -1)) if axes.values is None else logits.log_softmax(-1)


def to_atom_probabilities(axes: Mapping[str, Axes], tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the entries of `tensors` by the names of their atoms."""
    return {
        atom: probability
        for name, predicate_axes in axes.items()
        for atom, probability in zip(predicate_axes.format_names(name), tensors[name].flatten().tolist())
    }


class _WorldPrior(Prior):
    """A world is one example, so the terms of its atoms are summed."""

    def __init__(self, axes: Mapping[str, Axes], logits: dict[str, Tensor]) -> None:
        if not logits:
            raise DataError("A loss needs a network's logits. Pass logits= when making the teacher.")
        self.axes = axes
        self.logits = logits

    def _sum_over_atoms(
        self, method: Callable[[Prior, Tensor], tuple[Tensor, Tensor]], targets: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        parts = []
        for name in (name for name in targets if name in self.logits):
            values = self.axes[name].values
            prior = Prior(Labels([name]) if values is None else Classes(values), self.logits[name][None])
            parts.append([part.sum() for part in method(prior, targets[name][None])])
        return torch.stack([part[0] for part in parts]).sum(), torch.stack([part[1] for part in parts]).sum()

    def log_prob(self, y: PredicateTensors) -> tuple[Tensor, Tensor]:
        return self._sum_over_atoms(Prior.log_prob, validate_tensors(self.axes, y, "y", values=False))

    def compute_expected_log_prob(self, marginals: PredicateTensors) -> tuple[Tensor, Tensor]:
        return self._sum_over_atoms(
            Prior.compute_expected_log_prob, validate_tensors(self.axes, marginals, "marginals")
        )


class WorldTeacher:
    """The posterior over worlds.

    Results are dicts with a tensor for each predicate, which has one axis for each argument. Atoms that the facts
    state keep their values.

    Attributes:
        approximate: Whether the results are approximate.
    """

    def __init__(
        self,
        engine: GraphCompiler,
        axes: Mapping[str, Axes],
        weights: Tensor,
        fields: Tensor,
        logits: dict[str, Tensor],
        approximate: Approximate,
    ) -> None:
        self.axes = axes
        self._engine = engine
        self._inputs = (weights, fields)
        self._logits = logits
        self._posterior = FactorGraphPosterior(engine, weights, fields, approximate)
        self.approximate = bool(self._posterior.method)
        self._dtype = (
            torch.float32 if any(tensor.dtype != torch.float64 for tensor in logits.values()) else torch.float64
        )

    @property
    def converged(self) -> bool:
        """Always true for exact results."""
        return self._posterior.converged

    @property
    def prior(self) -> Prior:
        return _WorldPrior(self.axes, self._logits)

    @cached_property
    def _log_partition(self) -> Tensor:
        if (total := self._posterior.log_partition) == -math.inf:
            raise ContradictionError("The facts are impossible under these rules and logits.")
        return total

    @property
    def log_partition(self) -> Tensor:
        """The log normalizer, a scalar that is differentiable with respect to the logits and the weights."""
        return self._log_partition.to(self._dtype)

    @cached_property
    def marginals(self) -> dict[str, Tensor]:
        """The probability of each atom."""
        if not self.approximate:
            _ = self._log_partition
        flat = self._posterior.marginals
        result = {}
        for name, axes in self.axes.items():
            unknown, value_indices = axes.get_value_indices(self._engine.graph.first_value)
            known = one_hot(torch.from_numpy(np.asarray(~axes.slots.clip(max=-1))), value_indices.shape[1]).double()
            probabilities = known.masked_scatter(unknown[..., None], flat[value_indices]).to(self._dtype)
            result[name] = probabilities[..., 1] if axes.values is None else probabilities
        return result

    def probabilities(self) -> dict[str, float]:
        """Return the marginals by the names of the atoms, such as "Smokes(Anna)"."""
        return to_atom_probabilities(self.axes, self.marginals)

    def _decode_world(self, state: np.ndarray) -> dict[str, Tensor]:
        state = np.append(state, 0)
        world = {
            name: np.where(axes.slots < 0, ~axes.slots, state[axes.slots.clip(min=-1)])
            for name, axes in self.axes.items()
        }
        return {
            name: torch.from_numpy(np.asarray(value if self.axes[name].values else value == 1))
            for name, value in world.items()
        }

    @cached_property
    def mode(self) -> dict[str, Tensor]:
        """The most probable world, as booleans or as the numbers of values. It satisfies every hard rule."""
        return self._decode_world(self._posterior.decode_state(sample=False))

    def true_atoms(self) -> list[str]:
        """Return the names of the atoms that are true in the mode."""
        flags = {
            name: one_hot(value, self.axes[name].shape[-1]) if self.axes[name].values else value
            for name, value in self.mode.items()
        }
        return [name for name, holds in to_atom_probabilities(self.axes, flags).items() if holds]

    def sample(self, sample_shape: Sequence[int] | int = ()) -> dict[str, Tensor]:
        """Return worlds drawn from the posterior. Each tensor has the shape `(*sample_shape, *arguments)`."""
        leading_shape = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        worlds = [
            self._decode_world(self._posterior.decode_state(sample=True)) for _ in range(math.prod(leading_shape))
        ]
        return {
            name: torch.stack([world[name] for world in worlds]).view((*leading_shape, *axes.slots.shape))
            for name, axes in self.axes.items()
        }

    def log_prob(self, y: PredicateTensors) -> Tensor:
        """log q(y), which is −inf where y violates a hard rule or a fact. Entries of −100 are summed over."""
        weights, fields = self._inputs
        excluded_mask = torch.zeros(len(fields), dtype=torch.bool)
        for name, target in validate_tensors(self.axes, y, "y", values=False).items():
            unknown, value_indices = self.axes[name].get_value_indices(self._engine.graph.first_value)
            target = target.long()
            values = torch.arange(value_indices.shape[1])
            if not (((target >= 0) & (target < len(values))) | (target == IGNORE_INDEX)).all():
                raise DataError(f"y[{name!r}] must hold 0 to {len(values) - 1}, or {IGNORE_INDEX} if unknown.")
            if (~unknown & (target != IGNORE_INDEX) & (target != ~torch.as_tensor(self.axes[name].slots))).any():
                return torch.tensor(-math.inf, dtype=self._dtype)
            excluded_mask[value_indices] = (target[unknown, None] != values) & (target[unknown, None] != IGNORE_INDEX)
        clamped = FactorGraphPosterior(
            self._engine, weights, fields.masked_fill(excluded_mask, -math.inf), self._posterior.method
        )
        return (clamped.log_partition - self._log_partition).to(self._dtype)

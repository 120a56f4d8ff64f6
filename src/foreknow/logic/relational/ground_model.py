"""A Markov logic network that is ground on one set of facts."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from foreknow.errors import IntractableError
from foreknow.inference.posterior import Approximate, GraphCompiler
from foreknow.logic.relational.evidence import RelationalEvidence
from foreknow.logic.relational.grounding import MAX_INSTANCES, FormulaGrounder
from foreknow.logic.relational.teacher import (
    Axes,
    PredicateTensors,
    WorldTeacher,
    compute_log_probabilities,
    validate_tensors,
)
from foreknow.logic.relational.theory import Theory


class WeightedTheory(Protocol):
    theory: Theory

    @property
    def weights(self) -> Tensor: ...

    def compute_costs(self, weights: Tensor) -> Tensor: ...


class Grounding:
    """Rules that are ground on a set of facts. It is compiled once, and can be called on any number of logits.

    Attributes:
        entities: For each type, its entities in the order of the axes of logits and marginals.
        closed: The predicates whose unlisted atoms are false.
    """

    def __init__(
        self, model: WeightedTheory, evidence: RelationalEvidence, query: Sequence[str], closed: Collection[str]
    ) -> None:
        self.model = model
        self.closed = sorted(closed)
        self.entities = evidence.entities
        theory = model.theory
        self.axes = {}
        for name in query:
            if (count := math.prod(evidence.get_shape(theory.predicates[name]))) > MAX_INSTANCES:
                raise IntractableError(f"{name!r} has {count:,} atoms, and the limit is {MAX_INSTANCES:,}. Use types.")
        self.grounder = FormulaGrounder(theory, evidence, closed)
        for name in query:
            predicate = theory.predicates[name]
            shape = evidence.get_shape(predicate)
            slots = self.grounder.get_slots(
                name, np.indices(shape).reshape(len(shape), math.prod(shape)).T.astype(np.int64)
            )
            values = None if predicate.result is None else evidence.entities[predicate.types[predicate.result]]
            names = [evidence.entities[type_name] for type_name in predicate.inputs]
            self.axes[name] = Axes(slots.reshape(shape), names, values, predicate.result)
        self.engine = GraphCompiler(
            self.grounder.graph, lambda rule: theory.describe(rule) if rule >= 0 else "a false fact"
        )

    @property
    def instances(self) -> int:
        """The number of ground formulas."""
        return self.grounder.instances

    def compute_fields(self, logits: Mapping[str, Tensor]) -> Tensor:
        """Return the log prior of each value of each variable. An atom without a logit has a uniform prior."""
        graph = self.engine.graph
        log_probs = np.zeros(len(graph.sizes))
        for name, (_, variables) in self.grounder.atoms.items():
            log_probs[variables] = -math.log(
                self.grounder.evidence.count_values(self.model.theory.predicates[name]) or 1
            )
        log_priors = torch.from_numpy(np.repeat(log_probs, graph.sizes))
        for name, predicate_logits in logits.items():
            unknown, value_indices = self.axes[name].get_value_indices(graph.first_value)
            log_priors = log_priors.index_put(
                (value_indices,), compute_log_probabilities(self.axes[name], predicate_logits)[unknown]
            )
        return log_priors

    def __call__(
        self, logits: PredicateTensors = None, approximate: Approximate = None, weights: Tensor | None = None
    ) -> WorldTeacher:
        """Return the teacher, as `MarkovLogic.forward` does. `weights`, `(rules,)`, replace the model's."""
        tensors = validate_tensors(self.axes, logits, "logits")
        log_weights = self.model.compute_costs(self.model.weights if weights is None else weights)
        return WorldTeacher(self.engine, self.axes, log_weights, self.compute_fields(tensors), tensors, approximate)

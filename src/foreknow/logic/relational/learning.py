"""The likelihood and the pseudo-likelihood of a training world under the weights of first-order rules."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from foreknow.data.outputs import IGNORE_INDEX
from foreknow.errors import ContradictionError, DataError
from foreknow.inference.approximate import gibbs
from foreknow.inference.approximate.belief_propagation import LOG_ZERO
from foreknow.inference.approximate.estimation import ApproximatePosterior
from foreknow.logic.relational.evidence import UNKNOWN, RelationalEvidence
from foreknow.logic.relational.ground_model import Grounding
from foreknow.logic.relational.teacher import PredicateTensors, validate_tensors
from foreknow.numerics.segments import segment_logsumexp

METHODS = ("exact", "propagation", "pseudo")
_VIOLATION_MESSAGE = "A training world violates a hard rule. Correct its facts, or give the rule a weight."


class TrainingWorld:
    """One training world: a grounding that hides the query predicates, and their true values."""

    def __init__(
        self, grounding: Grounding, evidence: RelationalEvidence, logits: PredicateTensors, method: str
    ) -> None:
        if method not in METHODS:
            raise DataError(f"`method` must be one of {', '.join(METHODS)}, got {method!r}.")
        self.grounding = grounding
        self.method = method
        self.targets = {}
        self.logits = {
            name: predicate_logits.detach().double()
            for name, predicate_logits in validate_tensors(grounding.axes, logits, "logits").items()
        }
        for name, axes in grounding.axes.items():
            rows, values = evidence.known[name]
            target = np.full(axes.slots.size, 0 if axes.values is None else IGNORE_INDEX)
            indices = np.ravel_multi_index(tuple(rows.T), axes.slots.shape) if rows.size else np.zeros(len(rows), int)
            target[indices] = np.where(values == UNKNOWN, IGNORE_INDEX, values)
            self.targets[name] = torch.from_numpy(target.reshape(axes.slots.shape))
        self.log_likelihood = self._build_pseudo_likelihood() if method == "pseudo" else self._compute_log_likelihood

    def _compute_log_likelihood(self, weights: Tensor) -> Tensor:
        value = self.grounding(self.logits, self.method != "exact" and self.method, weights).log_prob(self.targets)
        if value == -math.inf:
            raise ContradictionError(_VIOLATION_MESSAGE)
        return value

    def _build_pseudo_likelihood(self) -> Callable[[Tensor], Tensor]:
        """Σ log q(an atom's value | all the others), which is a logistic regression on counts of false instances."""
        graph = self.grounding.engine.graph
        estimate = ApproximatePosterior(
            graph, np.zeros(len(graph.constant)), self.grounding.compute_fields(self.logits).numpy()
        )
        state = np.full(len(graph.sizes), IGNORE_INDEX)
        free = estimate.cells.definition < 0
        for name, axes in self.grounding.axes.items():
            state[axes.slots] = self.targets[name].numpy()
        if (state[free] == IGNORE_INDEX).any():
            raise DataError("The pseudo-likelihood needs every atom's value. Close the other predicates with closed=.")
        if not gibbs.is_feasible_state(estimate.cells, estimate.potentials, state):
            raise ContradictionError(_VIOLATION_MESSAGE)
        alternatives = gibbs.build_alternative_cells(estimate.cells, estimate.moves, estimate.potentials, state)
        counts = (alternatives @ estimate.weight_counts).tocoo()
        base = alternatives @ estimate.potentials
        offsets = torch.from_numpy(np.where(base < LOG_ZERO / 2, -np.inf, base))
        rows, columns, multiplicities = (torch.from_numpy(part) for part in (counts.row, counts.col - 1, counts.data))
        variable = torch.from_numpy(np.repeat(np.arange(len(state)), graph.sizes))
        observed_indices = (graph.first_value[:-1] + state)[free]

        def compute_pseudo_likelihood(weights: Tensor) -> Tensor:
            scores = offsets.index_add(0, rows, self.grounding.model.compute_costs(weights)[columns] * multiplicities)
            return (
                scores[observed_indices].sum()
                - segment_logsumexp(scores[:, None], variable, len(state))[np.flatnonzero(free)].sum()
            )

        return compute_pseudo_likelihood

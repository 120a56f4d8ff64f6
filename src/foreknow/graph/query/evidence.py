"""Candidate answers, and the attribution of each to the facts and passages that support it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from foreknow.graph.ragged import compute_offsets, expand_groups

type EvidenceFilter = Callable[[np.ndarray], np.ndarray]
"""Maps evidence item indices (see `KnowledgeBase`) to a mask of those that a search may use."""

NO_ITEM = -1
MIN_EVIDENCE_FRACTION = 0.03
_EDGES_PER_ITEM = 3
"""How many edges of each hop are examined for each requested item, since several edges may share one."""
_FRACTION_DIGITS = 6
_EPSILON = 1e-30


class HopTrace(NamedTuple):
    """The edges from the states of the previous hop into those of this hop. A state is an entity in one search."""

    sources: np.ndarray
    """`(edges,)`, states of the previous hop."""
    targets: np.ndarray
    """`(edges,)`, states of this hop."""
    masses: np.ndarray
    """`(edges,)`, the probability mass that flows along each edge."""
    items: np.ndarray
    """`(edges,)`, each edge's evidence item, or `NO_ITEM` for mass that stays at its entity."""
    entities: np.ndarray
    """`(states,)`."""
    candidates: np.ndarray
    """`(states,)`, each state's index in `CandidateScores`, or -1."""
    contributions: np.ndarray
    """`(states,)`, the mass that each state adds to its candidate."""


class EvidenceStep(NamedTuple):
    """One evidence item that leads from the entity `source` to the entity `target`. The first `hop` is 1."""

    item: int
    hop: int
    source: int
    target: int
    fraction: float
    """The fraction of the candidate's mass that passed through the item."""


@dataclass
class CandidateScores:
    """The candidate answers to a batch of questions, sorted by question and entity. The arrays are `(candidates,)`."""

    questions: np.ndarray
    entities: np.ndarray
    logits: Tensor
    build_trace: Callable[[], tuple[np.ndarray, list[HopTrace]]]
    """Returns the entities of the initial states, and the hops."""
    truncated_questions: np.ndarray
    """The indices of the questions for which an edge budget left out relevant edges."""
    penalty: Tensor | float = 0.0
    """A training loss in addition to that of the logits."""


class EvidenceTracer:
    """Propagates a candidate's mass backwards, dividing it among incoming edges in proportion to their masses."""

    def __init__(self, scores: CandidateScores) -> None:
        seed_entities, self.hops = scores.build_trace()
        self.source_entities = [seed_entities, *(hop.entities for hop in self.hops)]
        self.edge_orders = [np.lexsort((-hop.masses, hop.targets)) for hop in self.hops]
        self.offsets = [compute_offsets(hop.targets, len(hop.entities)) for hop in self.hops]
        self.inflows = [np.bincount(hop.targets, hop.masses, len(hop.entities)) + _EPSILON for hop in self.hops]

    def trace_candidate(
        self, candidate: int, max_items: int, min_fraction: float = MIN_EVIDENCE_FRACTION
    ) -> list[EvidenceStep]:
        """Return the steps of the strongest path, and others with at least `min_fraction`, by decreasing fraction."""
        final_states = [np.flatnonzero(hop.candidates == candidate) for hop in self.hops]
        contributions = [hop.contributions[states] for hop, states in zip(self.hops, final_states)]
        total = sum(values.sum() for values in contributions) + _EPSILON
        states = np.empty(0, np.int64)
        fractions: np.ndarray = np.empty(0)
        steps: dict[tuple[int, int], EvidenceStep] = {}
        path_state = -1
        path_contribution = 0.0
        path_items: set[int] = set()
        for index, hop in reversed(list(enumerate(self.hops))):
            if contributions[index].max(initial=0) > path_contribution:
                path_state = final_states[index][contributions[index].argmax()]
                path_contribution = contributions[index].max()
                path_items = set()
            states, inverse = np.unique(np.concatenate([states, final_states[index]]), return_inverse=True)
            fractions = np.bincount(inverse, np.concatenate([fractions, contributions[index] / total]))
            segment_ids, positions = expand_groups(self.offsets[index], states)
            edges = self.edge_orders[index][positions]
            fractions = fractions[segment_ids] * hop.masses[edges] / self.inflows[index][states[segment_ids]]
            path_positions = np.flatnonzero(hop.targets[edges] == path_state)[:1]
            top_positions = np.argsort(-fractions, kind="stable")[: _EDGES_PER_ITEM * max_items]
            for position in dict.fromkeys([*path_positions, *top_positions]):
                self._accumulate_step(steps, index, edges[position], float(fractions[position]))
            for edge in edges[path_positions]:
                path_state = hop.sources[edge]
                path_items.add(int(hop.items[edge]))
            states = hop.sources[edges]
        ranked = sorted(steps.values(), key=lambda step: (step.item not in path_items, -step.fraction))
        selected = [step for step in ranked[:max_items] if step.item in path_items or step.fraction >= min_fraction]
        return sorted(selected, key=lambda step: (-round(step.fraction, _FRACTION_DIGITS), step.hop))

    def _accumulate_step(
        self, steps: dict[tuple[int, int], EvidenceStep], hop_index: int, edge: int, fraction: float
    ) -> None:
        hop = self.hops[hop_index]
        if (item := int(hop.items[edge])) == NO_ITEM:
            return
        source = int(self.source_entities[hop_index][hop.sources[edge]])
        target = int(hop.entities[hop.targets[edge]])
        step = steps.get((item, hop_index), EvidenceStep(item, hop_index + 1, source, target, 0.0))
        steps[item, hop_index] = step._replace(fraction=min(1.0, step.fraction + fraction))

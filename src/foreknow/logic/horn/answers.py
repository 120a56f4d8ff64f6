"""Inference on a ground program under sets of evidence: exact, or by rejection sampling."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreknow.errors import ContradictionError, IntractableError
from foreknow.inference.approximate.gibbs import MAX_STANDARD_ERROR
from foreknow.inference.query import Query
from foreknow.logic.horn.circuits import CompiledProgram, find_strata
from foreknow.logic.horn.grounding import HornGrounder
from foreknow.logic.horn.questions import Observation
from foreknow.logic.horn.terms import Atom
from foreknow.numerics.joins import concatenate_ranges

_MAX_BATCH_CELLS = 50_000_000
_MIN_BATCH_SIZE = 100
_MAX_BATCH_SIZE = 50_000
_MAX_SAMPLING_STEPS = 1e9
_STEPS_PER_EVIDENCE_SET = 10
_TARGET_SAMPLE_COUNT = 1 / MAX_STANDARD_ERROR**2
_MAX_BERNOULLI_VARIANCE = 0.25


class GroundQuery(NamedTuple):
    grounder: HornGrounder
    log_probabilities: Tensor
    """`(sets, values)` or `(1, values)`: the log probability of each value of each choice."""
    first_value: np.ndarray
    """The index of each choice's first value."""
    queried: dict[str, Atom]
    evidence_sets: list[list[Observation]]
    is_batched: bool


class _Conditioned(NamedTuple):
    """A circuit with the evidence applied. `query` is None if the circuit has no variables."""

    compiled: CompiledProgram
    query: Query | None
    log_evidence: Tensor


def _apply_evidence(
    compiled: CompiledProgram,
    evidence_sets: Sequence[Sequence[Observation]],
    log_probabilities: Tensor,
    first_value: np.ndarray,
) -> _Conditioned:
    offsets = compiled.first_value.tolist()
    row_count = max(len(evidence_sets), len(log_probabilities))
    masks = np.zeros((len(evidence_sets), offsets[-1]))
    constant = np.zeros(len(evidence_sets))
    for row, evidence in enumerate(evidence_sets):
        for atom, _, truth, _ in evidence:
            if isinstance(literal := compiled.literals[atom], bool):
                constant[row] += 0 if literal == truth else -math.inf
                continue
            variable, literal_value, sign = literal
            for value in range(compiled.sizes[variable]):
                if (value == literal_value) != (sign == truth):
                    masks[row, offsets[variable] + value] = -math.inf
    if not compiled.circuit:
        return _Conditioned(compiled, None, torch.from_numpy(constant).expand(row_count))
    choices = np.array(list(compiled.choice_variables), dtype=np.int64)
    variables = np.array(list(compiled.choice_variables.values()), dtype=np.int64)
    sizes = np.diff(compiled.first_value)[variables]
    leaf_indices = torch.from_numpy(concatenate_ranges(compiled.first_value[variables], sizes))
    leaf_scores = log_probabilities[:, concatenate_ranges(first_value[choices], sizes)].expand(row_count, -1)
    scores = torch.from_numpy(masks).expand(row_count, -1).index_add(1, leaf_indices, leaf_scores)
    query = Query(compiled.circuit, torch.zeros_like(scores), scores)
    return _Conditioned(
        compiled, query, query.log_partition() + torch.from_numpy(constant) + np.log(compiled.sizes).sum()
    )


class HornPosterior:
    """The exact posterior of a Horn program.

    Results are dicts by the names of the queried atoms. Their values are `(evidence sets,)` for a list of evidence sets
    or batched logits, and scalars otherwise.
    """

    approximate = False
    converged = True

    def __init__(self, question: GroundQuery, compile_query: Callable[[GroundQuery], list[CompiledProgram]]) -> None:
        self._question = question
        self._compile_query = compile_query

    def _restore_shape(self, values: Tensor) -> Tensor:
        return values if self._question.is_batched else values[0]

    @cached_property
    def _circuits(self) -> list[_Conditioned]:
        _, log_probabilities, first_value, _, evidence_sets, _ = self._question
        circuits = [
            _apply_evidence(compiled, evidence_sets, log_probabilities, first_value)
            for compiled in self._compile_query(self._question)
        ]
        if (is_impossible := circuits[0].log_evidence == -math.inf).any():
            row = int(is_impossible.int().argmax())
            evidence = evidence_sets[row % len(evidence_sets)]
            prefixes = [evidence[: index + 1] for index in range(len(evidence))]
            row_log_probabilities = log_probabilities[row % len(log_probabilities), None]
            by_prefix = _apply_evidence(circuits[0].compiled, prefixes, row_log_probabilities, first_value)
            index = int((by_prefix.log_evidence == -math.inf).int().argmax())
            _, name, truth, source_location = evidence[index]
            raise ContradictionError(
                f"{source_location}: the evidence that {name} is {str(truth).lower()} is impossible"
                f"{', given the evidence before it' if index else ''}."
            )
        return circuits

    def _gather_atoms(self, tables: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """Return each queried atom's probability, from `(sets, values)` probabilities for each circuit."""
        probabilities = {}
        for (compiled, _, log_evidence), table in zip(self._circuits, tables):
            for atom, literal in compiled.literals.items():
                if isinstance(literal, bool) or table is None:
                    probabilities[atom] = torch.full_like(log_evidence, bool(literal))
                else:
                    variable, value, sign = literal
                    probability = table[:, compiled.first_value[variable] + value].clamp(0, 1)
                    probabilities[atom] = probability if sign else 1 - probability
        return {name: self._restore_shape(probabilities[atom]) for name, atom in self._question.queried.items()}

    @property
    def log_partition(self) -> Tensor:
        """log P(evidence)."""
        return self._restore_shape(self._circuits[0].log_evidence)

    @cached_property
    def marginals(self) -> dict[str, Tensor]:
        """The differentiable probability of each queried atom, given the evidence."""
        return self._gather_atoms([query.compute_marginals() if query else None for _, query, _ in self._circuits])

    def probabilities(self) -> dict[str, float | list[float]]:
        """Return the marginals as Python numbers."""
        return {name: value.tolist() for name, value in self.marginals.items()}

    def _decode_world(self, sample: bool) -> dict[str, Tensor]:
        if self.approximate or len(self._circuits) > 1:
            raise IntractableError("A mode or a sample needs exact inference on all queried atoms at once.")
        query = self._circuits[0].query
        indicators = self._gather_atoms([query.decode_assignment(sample)[1] if query else None])
        return {name: indicator > 0.5 for name, indicator in indicators.items()}

    @cached_property
    def mode(self) -> dict[str, Tensor]:
        """The truth values under the most probable outcome of the choices that they and the evidence depend on."""
        return self._decode_world(sample=False)

    def true_atoms(self) -> list[str]:
        """Return the names of the queried atoms that are true in the mode, under every set of evidence."""
        return [name for name, truth in self.mode.items() if truth.all()]

    def sample(self) -> dict[str, Tensor]:
        """Return the truth values under one outcome drawn from the posterior."""
        return self._decode_world(sample=True)


class SampledHornPosterior(HornPosterior):
    """Rejection sampling: draws worlds from the program, and accepts those that agree with the evidence."""

    approximate = True

    def __init__(self, question: GroundQuery) -> None:
        super().__init__(question, lambda _: [])
        grounder, log_probabilities, _, queried, evidence_sets, _ = question
        observed = [observation.atom for evidence in evidence_sets for observation in evidence]
        self._strata = find_strata(grounder, [*queried.values(), *observed])
        row_count = max(len(evidence_sets), len(log_probabilities))
        program_size = 1 + sum(1 + len(grounder.derivations.get(atom, ())) for atoms in self._strata for atom in atoms)
        batch_size = min(max(_MAX_BATCH_CELLS // program_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        steps_per_sample = program_size * len(log_probabilities) + _STEPS_PER_EVIDENCE_SET * row_count
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        true_counts = np.zeros((row_count, len(queried)))
        accepted_counts = np.zeros(row_count)
        sample_count = 0
        while accepted_counts.min() < _TARGET_SAMPLE_COUNT and sample_count * steps_per_sample < _MAX_SAMPLING_STEPS:
            for row in range(row_count):
                if row < len(log_probabilities):
                    worlds = self._sample_worlds(log_probabilities[row].detach().exp().numpy(), batch_size, rng)
                is_accepted = np.ones(batch_size, dtype=bool)
                for atom, _, truth, _ in evidence_sets[row % len(evidence_sets)]:
                    is_accepted &= worlds[atom] == truth
                true_counts[row] += [(worlds[atom] & is_accepted).sum() for atom in queried.values()]
                accepted_counts[row] += is_accepted.sum()
            sample_count += batch_size
        if not accepted_counts.all():
            raise IntractableError(
                f"None of {sample_count:,} sampled worlds agrees with the evidence. It is too rare, or impossible."
            )
        self.converged = bool(accepted_counts.min() >= _TARGET_SAMPLE_COUNT * _MAX_BERNOULLI_VARIANCE)
        self._acceptance_rates = torch.from_numpy(accepted_counts / sample_count)
        frequencies = torch.from_numpy(true_counts / accepted_counts[:, None])
        self.marginals = {name: self._restore_shape(frequencies[:, index]) for index, name in enumerate(queried)}

    @property
    def log_partition(self) -> Tensor:
        return self._restore_shape(self._acceptance_rates.log())

    def _sample_worlds(
        self, probabilities: np.ndarray, batch_size: int, rng: np.random.Generator
    ) -> dict[Atom, np.ndarray]:
        """Return each atom's truth in `batch_size` worlds, by iterating each stratum to its least fixed point."""
        derivations = self._question.grounder.derivations
        first_value = self._question.first_value
        worlds: dict[Atom, np.ndarray] = {}
        selected_heads: dict[int, np.ndarray] = {}
        for stratum in self._strata:
            worlds |= {atom: np.zeros(batch_size, dtype=bool) for atom in stratum}
            true_count = 0
            while True:
                for atom in stratum:
                    for positive, negative, choice, _ in derivations.get(atom, ()):
                        conditions = [*(worlds[cause] for cause in positive), *(~worlds[cause] for cause in negative)]
                        if choice:
                            index, head_index = choice
                            if index not in selected_heads:
                                bounds = probabilities[first_value[index] : first_value[index + 1] - 1].cumsum()
                                selected_heads[index] = bounds.searchsorted(rng.random(batch_size), "right").astype(
                                    np.int16
                                )
                            conditions.append(selected_heads[index] == head_index)
                        worlds[atom] |= np.all(conditions, 0)
                previous_count = true_count
                if (
                    len(stratum) == 1
                    or (true_count := sum(int(worlds[atom].sum()) for atom in stratum)) == previous_count
                ):
                    break
        return worlds

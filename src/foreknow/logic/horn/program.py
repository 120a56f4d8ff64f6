"""Probabilistic Horn clauses (Poole 1993; De Raedt et al. 2007) as an `nn.Module`."""

import os
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from foreknow.data.sources import Data
from foreknow.errors import DataError, IntractableError, format_option, format_truncated
from foreknow.inference.posterior import Approximate, resolve_approximation
from foreknow.logic.horn.answers import GroundQuery, HornPosterior, SampledHornPosterior
from foreknow.logic.horn.circuits import CompiledProgram, compile_program
from foreknow.logic.horn.probabilities import ChoiceProbabilities, LearnedProbability
from foreknow.logic.horn.questions import QueryReader
from foreknow.logic.horn.terms import Atom
from foreknow.logic.rules.syntax import RuleSource
from foreknow.logic.weight_learning import maximize_objective

type ProgramText = str | os.PathLike[str] | RuleSource
_CIRCUIT_CACHE_SIZE = 256
_MAX_LISTED_ATOMS = 5


class HornProgram(nn.Module):
    """Probabilistic Horn clauses, with the semantics of ProbLog.

    Each ground instance of a probabilistic clause fires independently, and an atom that cannot be derived is false.
    The `t(_)` probabilities are the module's parameters.

    Args:
        texts: Programs in ProbLog's notation, or the `Path`s of files of them.
        facts: Atoms as `MarkovLogic` takes them. Those of a predicate that a rule or a probability defines are
            evidence, and the others are deterministic facts.

    Example:
        >>> import foreknow as fk
        >>> program = fk.HornProgram("0.2::rain. 0.5::sprinkler. wet :- rain. wet :- sprinkler.")
        >>> round(program("rain", evidence={"wet": True}).probabilities()["rain"], 3)
        0.333
    """

    def __init__(self, *texts: ProgramText, facts: Data = None) -> None:
        super().__init__()
        self._reader = QueryReader([RuleSource.from_text(text, "program") for text in texts], facts)
        self._grounder = self._reader.grounder
        self._circuits: dict[frozenset[Atom], CompiledProgram | None] = {}
        self._choice_probabilities = ChoiceProbabilities(self._grounder.clauses)
        self.raw_probabilities = nn.Parameter(self._choice_probabilities.initial_parameters)

    @property
    def probabilities(self) -> list[LearnedProbability]:
        """The line, the head and the current value of each `t(_)`."""
        return list(self._choice_probabilities.describe_learned(self.raw_probabilities.detach()))

    @property
    def has_queries(self) -> bool:
        """Whether the program contains a `query` statement."""
        return bool(self._reader.program.queries)

    def check_probabilities_stated(self) -> None:
        """Raise a `RuleError` at the first `t(_)`, which has no value until it is learned."""
        for clause in self._choice_probabilities.learned_clauses.values():
            for term, is_learned, location in clause.annotations:
                if is_learned and isinstance(term, int):
                    raise clause.source.build_error(
                        location, f"this probability is to be learned. Give {format_option('train')}, or a number."
                    )

    def _compute_log_probabilities(self, parameters: Tensor, logits: Mapping[str, Tensor]) -> Tensor:
        """Return the log probabilities `(examples, values)` of the choices that have been grounded so far."""
        choice_indices = {pattern: self._reader.find_choices(pattern) for pattern in logits}
        self._choice_probabilities.add_choices(self._grounder.choices)
        log_probabilities = self._choice_probabilities.compute_log_probabilities(parameters)
        for pattern, values in logits.items():
            log_probabilities = self._choice_probabilities.apply_logits(
                log_probabilities, choice_indices[pattern], torch.as_tensor(values), f"logits[{pattern!r}]"
            )
        return log_probabilities

    def _compile_atoms(self, roots: list[Atom]) -> CompiledProgram | None:
        """Return the cached circuit for `roots`, or None if it exceeds the compilation budget."""
        if (key := frozenset(roots)) not in self._circuits:
            circuit = compile_program(self._grounder, roots)
            if len(self._circuits) >= _CIRCUIT_CACHE_SIZE:
                del self._circuits[next(iter(self._circuits))]
            self._circuits[key] = circuit
        return self._circuits[key]

    def _compile_query(self, question: GroundQuery) -> list[CompiledProgram]:
        """Return one circuit for all the queried atoms or, if that exceeds the budget, one for each."""
        observed = {
            observation.name: observation.atom for evidence in question.evidence_sets for observation in evidence
        }
        if circuit := self._compile_atoms([*question.queried.values(), *observed.values()]):
            return [circuit]
        circuits = []
        for queried in [{name: atom} for name, atom in question.queried.items()] or [{}]:
            if not (circuit := self._compile_atoms([*queried.values(), *observed.values()])):
                names = format_truncated([*queried, *observed], _MAX_LISTED_ATOMS)
                raise IntractableError(
                    f"Exact inference exceeded the compilation budget for {names}. "
                    f"Set {format_option('approximate', 'sampling')} (rejection sampling)."
                )
            circuits.append(circuit)
        return circuits

    def forward(
        self,
        query: str | Sequence[str] | None = None,
        evidence: Data = None,
        logits: Mapping[str, Tensor] | None = None,
        approximate: Approximate = None,
    ) -> HornPosterior:
        """Return the posterior. Grounding and compilation are cached for each set of queried and observed atoms.

        Args:
            query: Atoms, which may hold variables, or names of predicates. By default, the program's own queries.
            evidence: A dict from atoms to truth values, a list of atoms or a file; or a list of such dicts or lists.
            logits: In place of probabilities: one for a fact, such as "rain", or one for each head of a disjunction,
                such as "digit(a, _)". They may have a first axis of examples.
            approximate: "sampling" or True uses rejection sampling.
        """
        if resolve_approximation(approximate) == "propagation":
            raise DataError(f"{format_option('approximate')} must be 'sampling' for Horn clauses, got 'propagation'.")
        queried = self._reader.read_queries([query] if isinstance(query, str) else query)
        is_batch = (
            isinstance(evidence, list | tuple)
            and bool(evidence)
            and all(isinstance(item, Mapping | list) for item in evidence)
        )
        evidence_sets = [
            self._reader.read_evidence(item, f"evidence set {number}" if is_batch else "evidence")
            for number, item in enumerate(evidence if is_batch else [evidence], 1)
        ]
        log_probabilities = self._compute_log_probabilities(self.raw_probabilities, logits or {})
        example_count = len(log_probabilities)
        if is_batch and example_count not in (1, len(evidence_sets)):
            raise DataError(
                f"There are {len(evidence_sets)} sets of evidence, but logits for {example_count} examples."
            )
        first_value = self._choice_probabilities.first_value
        is_batched = is_batch or example_count > 1
        question = GroundQuery(self._grounder, log_probabilities, first_value, queried, evidence_sets, is_batched)
        return SampledHornPosterior(question) if approximate else HornPosterior(question, self._compile_query)

    def fit(self, examples: Sequence[Data]) -> "HornProgram":
        """Set the `t(_)` probabilities to maximize the likelihood of `examples`, sets of possibly partial evidence."""
        if not self._choice_probabilities.learned_clauses:
            raise DataError("No clause has a probability to learn. Write t(_) or t(0.5) in place of one.")
        if isinstance(examples, str | Mapping) or not examples:
            raise DataError("`examples` must be a nonempty list of sets of evidence, even if there is only one.")
        evidence_sets = [
            self._reader.read_evidence(example, f"evidence set {number}") for number, example in enumerate(examples, 1)
        ]

        def compute_log_likelihood(parameters: Tensor) -> Tensor:
            log_probabilities = self._compute_log_probabilities(parameters, {})
            first_value = self._choice_probabilities.first_value
            question = GroundQuery(self._grounder, log_probabilities, first_value, {}, evidence_sets, True)
            # The zero term keeps a gradient when the evidence depends on no parameter.
            return HornPosterior(question, self._compile_query).log_partition.sum() + 0 * parameters.sum()

        self.raw_probabilities.data.copy_(
            maximize_objective(compute_log_likelihood, self.raw_probabilities.cpu().double())
        )
        return self

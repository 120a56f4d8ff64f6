"""Convert the part of a ground program that some atoms depend on to formulas for the circuit compiler."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from foreknow.errors import RuleError
from foreknow.inference.compiler.formulas import All, Formula, Iff, TableFormula, build_disjunction
from foreknow.inference.compiler.planner import CompilationBudgetError, compile_circuit
from foreknow.kernels.plans import Circuit
from foreknow.logic.horn.grounding import HornGrounder
from foreknow.logic.horn.terms import Atom, format_term

Literal = tuple[int, int, bool]
"""A variable, one of its values, and whether it takes that value or any other."""
Proof = frozenset[Literal]
"""A conjunction."""
_MAX_CYCLE_STEPS = 1_000_000
_STEPS_PER_FILL_IN = 50
_COMPARISONS_PER_STEP = 10
_MAX_ENUMERATED_OUTPUTS = 2
_MAX_ENUMERATED_STRATUM_SIZE = 12
_MAX_INLINED_STRATUM_SIZE = 10


class _Rule(NamedTuple):
    head: Atom
    condition: Proof
    """The literals of the body that are defined outside the head's stratum."""
    causes: list[Atom]
    """The atoms of the body that are in the head's stratum."""


def _get_causes(grounder: HornGrounder, atom: Atom) -> list[Atom]:
    return [
        cause for positive, negative, _, _ in grounder.derivations.get(atom, ()) for cause in (*positive, *negative)
    ]


def find_strata(grounder: HornGrounder, roots: Iterable[Atom]) -> list[list[Atom]]:
    """Return the strongly connected components of the atoms that `roots` depend on, in topological order."""
    atoms = list(dict.fromkeys(roots))
    indices = {atom: index for index, atom in enumerate(atoms)}
    edges = []
    for index, atom in enumerate(atoms):
        for cause in _get_causes(grounder, atom):
            if indices.setdefault(cause, len(atoms)) == len(atoms):
                atoms.append(cause)
            edges.append((index, indices[cause]))
    endpoints = np.array(edges, dtype=np.int64).reshape(-1, 2).T
    graph = sparse.csr_array((np.ones(len(edges)), tuple(endpoints)), shape=(len(atoms), len(atoms)))
    component_count, components = connected_components(graph, connection="strong")
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(component_count), ()))
    for effect_component, cause_component in components[endpoints.T].tolist():
        if cause_component != effect_component:
            sorter.add(effect_component, cause_component)
    strata: dict[int, list[Atom]] = {component: [] for component in sorter.static_order()}
    for atom, component in zip(atoms, components):
        strata[component].append(atom)
        for derivation in grounder.derivations.get(atom, ()):
            if any(components[indices[cause]] == component for cause in derivation.negative):
                name = format_term((atom[0].partition("\n")[0], atom[1]))
                raise RuleError(
                    f"{grounder.clauses[derivation.clause_index]}\nHere {name} depends on its own negation."
                )
    return list(strata.values())


class CompiledProgram:
    """A circuit whose categorical variables are choices, and atoms that are functions of them.

    A cycle is broken by enumerating proofs, which suits a few atoms of a dense graph, or by elimination, which suits
    many atoms or a graph of low treewidth. `use_fallback` selects the second-best method for each cycle.
    """

    def __init__(self, grounder: HornGrounder, roots: Sequence[Atom], use_fallback: bool = False) -> None:
        self._grounder = grounder
        self._remaining_steps = _MAX_CYCLE_STEPS
        self.formulas: list[Formula] = []
        self.sizes: list[int] = []
        self.choice_variables: dict[int, int] = {}
        self.literals: dict[Atom, Literal | bool] = {}
        strata = find_strata(grounder, roots)
        if use_fallback and all(len(stratum) == 1 for stratum in strata):
            raise CompilationBudgetError(())
        referenced = set(roots)
        for stratum in strata:
            referenced |= {cause for atom in stratum for cause in _get_causes(grounder, atom)} - set(stratum)
        for stratum in strata:
            rules = self._build_rules(stratum)
            outputs = [atom for atom in stratum if atom in referenced]
            is_small = len(outputs) <= _MAX_ENUMERATED_OUTPUTS and len(stratum) <= _MAX_ENUMERATED_STRATUM_SIZE
            if len(stratum) == 1:
                self.literals[stratum[0]] = self._define_disjunction([rule.condition for rule in rules])
            elif any(len(rule.causes) > 1 for rule in rules) or (is_small and not use_fallback):
                self._enumerate_proofs(stratum, rules, outputs)
            else:
                self._eliminate_atoms(
                    stratum, rules, outputs, (len(stratum) <= _MAX_INLINED_STRATUM_SIZE) != use_fallback
                )
        self.literals = {atom: self.literals[atom] for atom in roots}
        self.first_value = np.cumsum([0, *self.sizes])
        self.circuit: Circuit | None = None
        """Set by `compile_program`, unless the program has no variables."""

    def _add_variable(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _build_table(self, literal: Literal) -> TableFormula:
        variable, literal_value, sign = literal
        return TableFormula(
            (variable,), tuple(int((value == literal_value) == sign) for value in range(self.sizes[variable]))
        )

    def _define_disjunction(self, proofs: list[Proof]) -> Literal | bool:
        """Return a literal or a constant that is equivalent to the disjunction of `proofs`."""
        if not proofs or not all(proofs):
            return bool(proofs)
        if len(proofs) == len(proofs[0]) == 1:
            return min(proofs[0])
        literal = (self._add_variable(2), 1, True)
        conjunctions = (All(tuple(map(self._build_table, sorted(proof)))) for proof in proofs)
        self.formulas.append(Iff((self._build_table(literal), build_disjunction(*conjunctions))))
        return literal

    def _build_rules(self, stratum: list[Atom]) -> list[_Rule]:
        members = set(stratum)
        rules = []
        for atom in stratum:
            for positive, negative, choice, _ in self._grounder.derivations.get(atom, ()):
                external = [
                    (self.literals[cause], cause not in negative)
                    for cause in (*positive, *negative)
                    if cause not in members
                ]
                if (
                    atom in positive
                    or set(positive) & set(negative)
                    or any(literal is (not sign) for literal, sign in external)
                ):
                    continue
                condition = [
                    (*literal[:2], literal[2] == sign) for literal, sign in external if not isinstance(literal, bool)
                ]
                if choice:
                    choice_index, head_index = choice
                    if choice_index not in self.choice_variables:
                        value_count = len(self._grounder.choices[choice_index].probabilities)
                        self.choice_variables[choice_index] = self._add_variable(value_count)
                    condition.append((self.choice_variables[choice_index], head_index, True))
                causes = [cause for cause in dict.fromkeys(positive) if cause in members]
                rules.append(_Rule(atom, frozenset(condition), causes))
        return rules

    def _subtract_steps(self, step_count: int) -> None:
        self._remaining_steps -= step_count
        if self._remaining_steps < 0:
            raise CompilationBudgetError(())

    def _eliminate_atoms(self, stratum: list[Atom], rules: list[_Rule], outputs: list[Atom], inline: bool) -> None:
        """Define `outputs` by Gaussian elimination, for rules with at most one cause. Self-loops are dropped.

        With `inline`, a conjunction gets no auxiliary variable, which is beneficial only in a small stratum.
        """
        equations: dict[Atom, dict[Atom | None, list[Proof]]] = {atom: defaultdict(list) for atom in stratum}
        effects: dict[Atom | None, dict[Atom, None]] = defaultdict(dict)
        for atom, condition, causes in rules:
            equations[atom][cause := causes[0] if causes else None].append(condition)
            effects[cause][atom] = None

        def merge_proofs(proofs: list[Proof]) -> Proof:
            if inline and len(proofs) == 1:
                return proofs[0]
            return frozenset(() if isinstance(literal := self._define_disjunction(proofs), bool) else [literal])

        solved = []
        output_set = set(outputs)
        while equations:
            self._subtract_steps(len(equations) // _COMPARISONS_PER_STEP)
            pivot = min(equations, key=lambda atom: (atom in output_set, len(equations[atom]) * len(effects[atom])))
            dependents = [dependent for dependent in effects[pivot] if dependent in equations]
            conditions = {cause: merge_proofs(proofs) for cause, proofs in equations.pop(pivot).items()}
            self._subtract_steps(_STEPS_PER_FILL_IN * len(dependents) * len(conditions))
            for dependent in dependents:
                coefficient = merge_proofs(equations[dependent].pop(pivot))
                for cause in (cause for cause in conditions if cause != dependent):
                    equations[dependent][cause].append(coefficient | conditions[cause])
                    effects[cause][dependent] = None
            for cause in conditions:
                effects[cause].pop(pivot)
            if pivot in output_set:
                solved.append((pivot, conditions))
        for atom, conditions in reversed(solved):
            terms = [(condition, self.literals[cause] if cause else True) for cause, condition in conditions.items()]
            self.literals[atom] = self._define_disjunction(
                [
                    condition if literal is True else condition | {literal}
                    for condition, literal in terms
                    if literal is not False
                ]
            )

    def _enumerate_proofs(self, stratum: list[Atom], rules: list[_Rule], outputs: list[Atom]) -> None:
        """Define `outputs` by their minimal proofs from literals outside `stratum`, found by semi-naive iteration."""
        proofs: dict[Atom, list[Proof]] = {atom: [] for atom in stratum}
        for atom, condition, _ in (rule for rule in rules if not rule.causes):
            proofs[atom].append(condition)
        new_proofs = dict(proofs)
        while new_proofs:
            next_proofs: dict[Atom, list[Proof]] = {}
            for atom, condition, causes in rules:
                for new_cause in (cause for cause in causes if cause in new_proofs):
                    options = [(new_proofs if cause == new_cause else proofs)[cause] for cause in causes]
                    self._subtract_steps(prod(map(len, options)) * (1 + len(proofs[atom]) // _COMPARISONS_PER_STEP))
                    for proof in [condition.union(*subproofs) for subproofs in product(*options)]:
                        if not any(map(proof.issuperset, proofs[atom])):
                            proofs[atom] = [*(other for other in proofs[atom] if not proof < other), proof]
                            next_proofs.setdefault(atom, []).append(proof)
            new_proofs = next_proofs
        self.literals |= {atom: self._define_disjunction(proofs[atom]) for atom in outputs}


def compile_program(grounder: HornGrounder, roots: Sequence[Atom]) -> CompiledProgram | None:
    """Compile the part of a ground program that `roots` depend on, or return None if it exceeds the budget."""
    failed_encoding = None
    for use_fallback in (False, True):
        with suppress(CompilationBudgetError):
            program = CompiledProgram(grounder, roots, use_fallback)
            encoding = (program.sizes, program.formulas)
            if encoding == failed_encoding:  # On a dense graph, both methods can give the same formulas.
                return None
            failed_encoding = encoding
            if program.sizes:
                program.circuit = compile_circuit(0, program.sizes, [], program.formulas, fail_fast=True)
            return program
    return None

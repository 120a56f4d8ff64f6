"""Ground first-order rules and facts into a factor graph.

Only instances that can be violated are built: the closed atoms that a violation requires are joined first.
"""

import math
from collections.abc import Collection, Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from foreknow.errors import ContradictionError, IntractableError
from foreknow.inference.factor_graph import FORBIDDEN, FactorGraph, ViolatedFactorError
from foreknow.io.atoms import format_atom
from foreknow.logic.relational.evidence import UNKNOWN, RelationalEvidence
from foreknow.logic.relational.theory import Formula, Theory, find_free_variables
from foreknow.logic.rules.syntax import Node
from foreknow.logic.rules.truth import evaluate_truth
from foreknow.numerics.joins import Bindings, find_distinct_rows, lookup_rows

MAX_INSTANCES = 10_000_000
MAX_CELLS = 100_000_000
_MAX_OPEN_CELLS = 256
_MAX_OPERANDS = 16
_MAX_TABLE_CELLS = 2**_MAX_OPERANDS
_MAX_ALTERNATIVES = 16
_ABSENT = -2


class TruthTable(NamedTuple):
    """A formula's truth for many rows: a table, and each row's slots for its axes."""

    slots: np.ndarray
    table: np.ndarray

    @property
    def open_cells(self) -> int:
        return math.prod(size for size, column in zip(self.table.shape, self.slots.T) if (column >= 0).any())


class FormulaGrounder:
    """Weight n + 1 of the graph is the cost of a violated instance of formula n."""

    def __init__(self, theory: Theory, evidence: RelationalEvidence, closed: Collection[str]) -> None:
        self.theory = theory
        self.evidence = evidence
        self.closed = closed
        self.graph = FactorGraph(len(theory.formulas))
        self.instances = 0
        self.atoms = {name: (known.rows[:0], known.values[:0]) for name, known in evidence.known.items()}
        """For each predicate, the inputs at which it is unknown and that something reads, and their variables."""
        self._numbers = {
            type_name: {name: index for index, name in enumerate(names)}
            for type_name, names in evidence.entities.items()
        }
        self._rule = 0
        self._cells = 0
        for number, formula in enumerate(theory.formulas):
            self._add_formula(number, formula)
        for name, (rows, values) in evidence.denied.items():
            for value in np.unique(values):
                table = np.where(np.arange(evidence.count_values(theory.predicates[name])) == value, FORBIDDEN, 0)
                self.graph.add(self.get_slots(name, rows[values == value])[:, None], table, -1)

    def _check_instance_count(self, count: float) -> None:
        if self.instances + count > MAX_INSTANCES:
            before = f" after {self.instances:,} for the rules above it" if self.instances else ""
            raise IntractableError(
                f"{self.theory.describe(self._rule)}\nThis rule needs {count:,.0f} instances{before}, and the limit is "
                f"{MAX_INSTANCES:,} in all. Tie its variables with a predicate that the facts list, or use types."
            )

    def _add_formula(self, number: int, formula: Formula) -> None:
        self._rule = formula.rule
        types = find_free_variables(formula.body)
        previous_factor_count = len(self.graph.factors)
        rows = self._enumerate_instances(Bindings(), formula.body, False, types)
        self.instances += len(rows.rows)
        slots, table = self._build_table(formula.body, rows)
        cost = FORBIDDEN if self.theory.rules[formula.rule].is_hard else number + 1
        try:
            self.graph.add(slots, np.where(table, 0, cost), formula.rule)
        except ViolatedFactorError as error:
            values = dict(zip(rows.names, rows.rows[error.row]))
            where = ", ".join(f"{name} = {self.evidence.entities[types[name]][values[name]]}" for name in types)
            at_binding = f" at {where}" if where else ""
            raise ContradictionError(
                f"The facts break a hard rule{at_binding}:\n  {self.theory.describe(formula.rule)}"
            ) from None
        self._cells += sum(
            len(factors.scopes) * factors.table.size for factors in self.graph.factors[previous_factor_count:]
        )
        if self._cells > MAX_CELLS:
            raise IntractableError(
                f"{self.theory.describe(formula.rule)}\nThis rule's {len(rows.rows):,} instances bring the tables to "
                f"{self._cells:,} cells, and the limit is {MAX_CELLS:,}."
            )

    def _find_required_atoms(self, node: Node, target_truth: bool) -> list[list[Node]]:
        """Return sets of closed atoms, one of which holds wherever `node` has the value `target_truth`."""
        if node.op == "not":
            return self._find_required_atoms(node.args[0], not target_truth)
        if node.op in ("and", "or", "implies"):
            parts = [
                self._find_required_atoms(argument, target_truth != (node.op == "implies" and index == 0))
                for index, argument in enumerate(node.args)
            ]
            if (node.op == "and") != target_truth:
                options = list(chain(*parts))
                return options if all(options) and len(options) <= _MAX_ALTERNATIVES else [[]]
            if math.prod(map(len, parts)) > _MAX_ALTERNATIVES:
                parts = [part for part in parts if len(part) == 1]
            return [list(chain(*choice)) for choice in product(*parts)]
        return [[node]] if target_truth and node.op == "atom" and node.value in self.closed else [[]]

    def _build_pattern(self, terms: Sequence[Node]) -> list[str | int]:
        return [t.name if t.variable else self._numbers[t.type][t.name] for t in (node.value for node in terms)]

    def _enumerate_instances(self, start: Bindings, node: Node, target_truth: bool, types: dict[str, str]) -> Bindings:
        """Extend `start` to the variables of `types`, covering all bindings where `node` is `target_truth`."""
        sizes = {name: len(self._numbers[type_name]) for name, type_name in types.items()}
        names = (*start.names, *types)
        parts = []
        for atoms in self._find_required_atoms(node, target_truth):
            known = [self.evidence.known[atom.value] for atom in atoms]
            tables = [(self._build_pattern(atom.args), rows[values != 0]) for atom, (rows, values) in zip(atoms, known)]
            parts.append(
                start.join_all(tables, self._check_instance_count)
                .extend_to_domains(sizes, self._check_instance_count)
                .fill(names)
            )
            self._check_instance_count(sum(map(len, parts)))
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Bindings(names, rows if len(parts) == 1 else rows[find_distinct_rows(rows)[0]])

    def get_slots(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the slot of predicate `name` at each row of inputs. An unknown atom gets a variable on first use."""
        predicate = self.theory.predicates[name]
        values = lookup_rows(rows, *self.evidence.known[name], _ABSENT)
        if name in self.closed:
            values[values == _ABSENT] = 0
        slots = ~values
        unknown = np.flatnonzero(values <= UNKNOWN)
        if len(unknown) and not self.evidence.count_values(predicate):
            raise ContradictionError(f"{format_atom(name, predicate.types)} needs a value, but the facts name none.")
        slots[unknown] = lookup_rows(rows[unknown], *self.atoms[name], -1)
        new = unknown[slots[unknown] < 0]
        first, inverse = find_distinct_rows(rows[new])
        added = self.graph.add_variables(len(first), self.evidence.count_values(predicate))
        self.atoms[name] = (np.concatenate([self.atoms[name][0], rows[new[first]]]), np.r_[self.atoms[name][1], added])
        slots[new] = added[inverse]
        return slots

    def _define_boolean(self, operand: TruthTable) -> TruthTable:
        return TruthTable(self.graph.define(*operand, 2, self._rule)[:, None], np.arange(2))

    def _get_operand_slots(self, node: Node, rows: Bindings) -> np.ndarray:
        if node.op == "term":
            return ~rows.fill(self._build_pattern([node]))[:, 0]
        return self.get_slots(node.value, rows.fill(self._build_pattern(node.args)))

    def _combine_tables(self, node: Node, operands: list[TruthTable]) -> TruthTable:
        """Return one table for a connective. If it would be large, each operand first gets an auxiliary variable."""
        cells = [operand.open_cells for operand in operands]
        if (
            math.prod(cells) > max(_MAX_OPEN_CELLS, *cells)
            or math.prod(operand.table.size for operand in operands) > _MAX_TABLE_CELLS
        ):
            operands = [self._define_boolean(operand) for operand in operands]
        if len(operands) > _MAX_OPERANDS:
            raise IntractableError(
                f"{self.theory.describe(self._rule)}\nA count takes at most {_MAX_OPERANDS} formulas."
            )
        grids = np.ix_(*(operand.table.ravel() for operand in operands))
        table = evaluate_truth(
            node._replace(args=tuple(Node("feature", value=grid) for grid in grids)), lambda leaf: leaf.value
        )
        shape = [size for operand in operands for size in operand.table.shape]
        return TruthTable(
            np.concatenate([operand.slots for operand in operands], axis=1),
            table.astype(int).reshape(shape),
        )

    def _build_table(self, node: Node, rows: Bindings) -> TruthTable:
        if node.op == "atom":
            return TruthTable(self._get_operand_slots(node, rows)[:, None], np.arange(2))
        if node.op == "equal":
            slots = np.stack([self._get_operand_slots(operand, rows) for operand in node.args], axis=1)
            if (slots < 0).all():
                return TruthTable(~(slots[:, :1] == slots[:, 1:]).astype(np.int64), np.arange(2))
            return TruthTable(
                slots, np.eye(self.evidence.count_values(self.theory.predicates[node.args[0].value]), dtype=int)
            )
        if node.op == "exists":
            return self._ground_existential(node, rows)
        operands = [self._build_table(arg, rows) for arg in node.args]
        while node.op in ("and", "or") and len(operands) > 2:
            operands[:2] = [self._combine_tables(node, operands[:2])]
        return self._combine_tables(node, operands)

    def _ground_existential(self, node: Node, rows: Bindings) -> TruthTable:
        """Build a tree of binary disjunctions for each distinct binding of the free variables."""
        outer = rows.fill(free := tuple(find_free_variables(node)))
        first, inverse = find_distinct_rows(outer)
        types = {name: type_name for name, type_name in find_free_variables(node.args[0]).items() if name in node.value}
        inner = self._enumerate_instances(
            Bindings(("", *free), np.c_[np.arange(len(first)), outer[first]]), node.args[0], True, types
        )
        self.instances += len(inner.rows)
        order = np.argsort(inner.rows[:, 0], kind="stable")
        segment_ids = inner.rows[order, 0]
        slots = self._define_boolean(self._build_table(node.args[0], inner)).slots[order, 0]
        while (segment_ids[1:] == segment_ids[:-1]).any():
            even = (np.arange(len(segment_ids)) - np.searchsorted(segment_ids, segment_ids)) % 2 == 0
            paired = np.flatnonzero(~even) - 1
            slots[paired] = self.graph.define(
                np.c_[slots[paired], slots[paired + 1]], np.array([[0, 1], [1, 1]]), 2, self._rule
            )
            segment_ids = segment_ids[even]
            slots = slots[even]
        result = np.full(len(first), ~0)
        result[segment_ids] = slots
        return TruthTable(result[inverse, None], np.arange(2))

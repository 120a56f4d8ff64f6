"""Conjunctive normal form, and Alchemy's division of a formula's weight among its clauses."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, product

from foreknow.logic.relational.theory import find_free_variables
from foreknow.logic.rules.syntax import Node

MAX_CLAUSES = 1000
CompletionClause = dict[tuple[Hashable, bool], Node]
"""Literals, keyed by the structure of their atom and by their sign."""


class ConversionError(Exception):
    """A formula has no usable clause form. The message gives the cause."""


def negate(node: Node) -> Node:
    return Node("not", (node,), None, node.position, node.depth + 1)


def _get_structure(node: Node) -> Hashable:
    return node.op, node.value, tuple(map(_get_structure, node.args))


def _is_tautology(clause: CompletionClause) -> bool:
    return any((atom, not sign) in clause for atom, sign in clause)


def _check_clause_count(clause_count: int) -> None:
    if clause_count > MAX_CLAUSES:
        raise ConversionError(f"this formula converts to over {MAX_CLAUSES:,} clauses. Split it.")


def _substitute(node: Node, constants: Mapping[str, str]) -> Node:
    if node.op == "term" and node.value.variable and node.value.name in constants:
        return node._replace(value=node.value._replace(name=constants[node.value.name], variable=False))
    return node._replace(args=tuple(_substitute(arg, constants) for arg in node.args))


class _Converter:
    """Converts by distribution, without auxiliary variables.

    Without `domains`, the result has no duplicate clause or tautology and an existential is one literal. With
    `domains`, the constants of each enumerated type, the result has the same clauses as Alchemy's `toCNF`.
    """

    def __init__(self, domains: Mapping[str, Sequence[str]] | None = None) -> None:
        self._domains = domains
        self._cache: dict[tuple[int, bool], tuple[Node, list[CompletionClause]]] = {}
        """Each entry holds its node, so that the node's `id` is not reused."""

    def convert(self, node: Node, sign: bool) -> list[CompletionClause]:
        if (id(node), sign) not in self._cache:
            self._cache[id(node), sign] = (node, self._expand(node, sign))
        return self._cache[id(node), sign][1]

    def _conjoin(self, operands: list[list[CompletionClause]]) -> list[CompletionClause]:
        clauses = list(chain(*operands))
        if self._domains is None:
            return list({frozenset(clause): clause for clause in clauses if not _is_tautology(clause)}.values())
        _check_clause_count(len(clauses))
        return clauses

    def _disjoin(self, operands: list[list[CompletionClause]]) -> list[CompletionClause]:
        _check_clause_count(math.prod(map(len, operands)))
        return self._conjoin([[dict(chain(*map(dict.items, choice))) for choice in product(*operands)]])

    def _expand(self, node: Node, sign: bool) -> list[CompletionClause]:
        if node.op == "not":
            return self.convert(node.args[0], not sign)
        if node.op == "iff":
            left, right = node.args
            if not sign and self._domains is not None:
                cases = [[self.convert(left, truth), self.convert(right, not truth)] for truth in (False, True)]
                return self._disjoin(list(map(self._conjoin, cases)))
            cases = [[self.convert(left, truth), self.convert(right, truth != sign)] for truth in (False, True)]
            return self._conjoin(list(map(self._disjoin, cases)))
        if node.op in ("and", "or", "implies"):
            signs = [sign != (node.op == "implies" and index == 0) for index in range(len(node.args))]
            operands = list(map(self.convert, node.args, signs))
            return self._conjoin(operands) if (node.op == "and") == sign else self._disjoin(operands)
        if node.op == "exists" and not sign:
            return self.convert(node.args[0], False)
        if node.op == "exists" and self._domains is not None:
            return self._expand_existential(node, self._domains)
        return [{(_get_structure(node), sign): node if sign else negate(node)}]

    def _expand_existential(self, node: Node, domains: Mapping[str, Sequence[str]]) -> list[CompletionClause]:
        """Alchemy distributes the disjunction over all constants. Over one clause, that yields one clause."""
        body = node.args[0]
        types = {name: type_name for name, type_name in find_free_variables(body).items() if name in node.value}
        constants = [list(dict.fromkeys(domains.get(type_name, ()))) for type_name in types.values()]
        clauses = self.convert(body, True)
        if (instance_count := math.prod(map(len, constants))) != 1 and len(clauses) == 1:
            quantified = node._replace(args=(Node("or", tuple(clauses[0].values())),))
            return [{(_get_structure(quantified), True): quantified}]
        if not instance_count:
            raise ConversionError(
                "Alchemy divides the weight of an EXIST over a conjunction among a number of clauses that depends on "
                "the constants. List the constants of its type, as in person = {Ann, Bob}, or write the formula in a "
                ".rules file, where a weight is not divided."
            )
        _check_clause_count(instance_count)
        instances = [_substitute(body, dict(zip(types, choice))) for choice in product(*constants)]
        return self._disjoin([self.convert(instance, True) for instance in instances])


def convert_to_clauses(formula: Node) -> list[Node]:
    """Return the conjunctive normal form of `formula`, in which an existential counts as a literal."""
    return [Node("or", tuple(clause.values())) for clause in _Converter().convert(formula, True)]


def divide_weight(formula: Node, domains: Mapping[str, Sequence[str]]) -> list[tuple[Node, float]]:
    """Return the features that Alchemy makes of a soft `formula`, each with its fraction of the weight.

    Each clause gets an equal fraction, including duplicates and tautologies, but all unit clauses together form one
    conjunction and count once (`zzcreateClauses` in Alchemy's `folhelper.h`).
    """
    unit_literals: CompletionClause = {}
    features: dict[frozenset[Hashable], Node] = {}
    multiplicities = Counter[frozenset[Hashable]]()
    feature_count = 0
    for clause in _Converter(domains).convert(formula, True):
        if len(clause) == 1 and next(iter(clause.values())).op != "exists":
            unit_literals |= clause
            continue
        feature_count += 1
        if not _is_tautology(clause):
            features.setdefault(frozenset(clause), Node("or", tuple(clause.values())))
            multiplicities[frozenset(clause)] += 1
    weighted = [(feature, multiplicities[key]) for key, feature in features.items()]
    if unit_literals:
        feature_count += 1
        weighted.append((Node("and" if len(unit_literals) > 1 else "or", tuple(unit_literals.values())), 1))
    return [(feature, multiplicity / feature_count) for feature, multiplicity in weighted]

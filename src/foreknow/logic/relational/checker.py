"""Type-check syntax trees into a theory, in which every predicate has an arity and every variable a type."""

from collections.abc import Iterable, Iterator, Mapping

from foreknow.errors import RuleError, format_count, format_suggestion
from foreknow.logic.relational import alchemy
from foreknow.logic.relational.normal_form import ConversionError, convert_to_clauses, divide_weight
from foreknow.logic.relational.theory import Formula, Predicate, TaskVocabulary, Theory, TypedTerm, find_free_variables
from foreknow.logic.rules.parser import parse_rules
from foreknow.logic.rules.syntax import CONNECTIVES, Node, Rule, RuleSource


class _TypeChecker:
    """Type inference: an undeclared argument gets a type variable, whose name contains a space, to be unified."""

    def __init__(self, source: RuleSource, is_alchemy: bool, vocabulary: TaskVocabulary | None) -> None:
        self.source = source
        self.alchemy = is_alchemy
        self.rule = Rule("", 1, Node(""))
        self.vocabulary = vocabulary
        self.predicates = {predicate.name: predicate for predicate in vocabulary.predicates} if vocabulary else {}
        self.listed = dict(vocabulary.entities) if vocabulary else {}
        self.merged: dict[str, str] = {}

    def build_error(self, node: Node, message: str) -> RuleError:
        return self.source.build_error(
            (self.rule.line + max(node.position[0], 1) - 1, max(node.position[1], 1)), message
        )

    def resolve_type(self, type_name: str) -> str:
        while type_name in self.merged:
            type_name = self.merged[type_name]
        return type_name

    def unify(self, node: Node, first: str, second: str) -> None:
        first, second = sorted(
            map(self.resolve_type, (first, second)), key=lambda type_name: (" " in type_name, type_name.startswith(" "))
        )
        if first != second and " " not in second:
            subject = repr(node.value) if node.op == "name" else "this"
            raise self.build_error(node, f"{subject} would be of two types, {first} and {second}.")
        if first != second:
            self.merged[second] = first

    def add_declaration(self, rule: Rule) -> bool:
        """Record `rule` and return True if it declares a type or a predicate."""
        node = rule.body
        if node.op == "domain":
            self.listed.setdefault(node.value[0], []).extend(node.value[1])
            return True
        call, result = (node.args[0], node.args[1:]) if node.op in ("compare", "member") else (node, ())
        is_unweighted = rule.confidence is None if self.alchemy else rule.is_hard and not rule.indices
        if not is_unweighted or call.op not in ("call", "closed") or call.args[0].value in self.predicates:
            return False
        name = call.args[0].value
        type_nodes = [arg.args[0] if arg.op == "unique" else arg for arg in call.args[1:]]
        unique = [index for index, arg in enumerate(call.args[1:]) if arg.op == "unique"]
        unique = unique or [len(type_nodes)] * len(result)
        type_nodes += [Node("name", (), name)] if node.op == "member" else result
        if any(
            type_node.op != "name" or not (self.alchemy or type_node.value == name or type_node.value[0].islower())
            for type_node in type_nodes
        ):
            return False
        if len(unique) > 1:
            raise self.build_error(node, "only one argument may have a '!'.")
        if node.op == "member":
            self.listed[name] = [str(item.value) for item in result[0].args]
        types = tuple(type_node.value for type_node in type_nodes)
        self.predicates[name] = Predicate(name, types, next(iter(unique), None), call.op == "closed", True)
        return True

    def check_term(self, node: Node, type_name: str, bound: Mapping[str, str]) -> Node:
        if node.op not in ("name", "string", "number"):
            raise self.build_error(node, "a variable or an entity's name is needed here.")
        name = node.value
        if node.op != "name" or (name not in bound and name[0].isupper()):
            return Node("term", (), TypedTerm(name, False, type_name), node.position)
        if name not in bound and not self.alchemy:
            raise self.build_error(
                node, f"{name!r} is not bound. Add it to 'forall', or put an entity's name in quotes."
            )
        variable_type = bound.get(name, f" {self.rule.line} {name}")
        self.unify(node, variable_type, type_name)
        return Node(
            "term",
            (),
            TypedTerm(name if name not in bound else variable_type.split()[-1], True, variable_type),
            node.position,
        )

    def check_call(self, node: Node, bound: Mapping[str, str], as_value: bool) -> tuple[Node, str]:
        """Return an atom and an empty string or, if `as_value`, a function value and its type."""
        node = self.vocabulary.expand(node, as_value) if self.vocabulary else node
        name, arguments = (node.args[0].value, node.args[1:]) if node.op == "call" else (node.value, ())
        count = len(arguments) + as_value
        if name not in self.predicates:
            if self.vocabulary:
                raise self.build_error(
                    node, f"the facts have no relation {name!r}.{format_suggestion(name, self.predicates)}"
                )
            if self.alchemy and any(known.declared for known in self.predicates.values()):
                raise self.build_error(node, f"{name!r} is not declared.{format_suggestion(name, self.predicates)}")
            types = tuple(f"{name} {index + 1}" for index in range(count))
            self.predicates[name] = Predicate(name, types, len(arguments) if as_value else None)
        predicate = self.predicates[name]
        if as_value and predicate.result is None:
            raise self.build_error(node, f"{name!r} is true or false, so it cannot be compared.")
        if count != len(predicate.types):
            expected = format_count(len(predicate.types) - as_value, "argument")
            raise self.build_error(node, f"{name!r} takes {expected}, not {len(arguments)}.")
        terms = [
            self.check_term(*pair, bound) for pair in zip(arguments, predicate.inputs if as_value else predicate.types)
        ]
        if predicate.result is None:
            return Node("atom", tuple(terms), name, node.position), ""
        result = () if as_value else (terms.pop(predicate.result),)
        value = Node("value", tuple(terms), name, node.position)
        return value if as_value else Node("equal", (value, *result)), predicate.types[predicate.result]

    def check_equality(self, operands: Iterable[Node], bound: Mapping[str, str]) -> Node:
        operands = sorted(operands, key=lambda operand_node: operand_node.op != "call")
        type_name = f" {self.rule.line} {operands[0].position}"
        checked = []
        for operand_node in operands:
            operand, result = (
                self.check_call(operand_node, bound, True)
                if operand_node.op == "call"
                else (self.check_term(operand_node, type_name, bound), type_name)
            )
            self.unify(operand_node, type_name, result)
            checked.append(operand)
        return Node("equal", tuple(checked))

    def check_formula(self, node: Node, bound: Mapping[str, str]) -> Node:
        op = node.op
        args = node.args
        if op in CONNECTIVES:
            return node._replace(args=tuple(self.check_formula(arg, bound) for arg in args))
        if op == "exists":
            names = {name: f"{name}'{node.position[0]}:{node.position[1]}" for name in node.value}
            inner = {**bound, **{name: f" {self.rule.line} {scoped_name}" for name, scoped_name in names.items()}}
            return node._replace(args=(self.check_formula(args[0], inner),), value=tuple(names.values()))
        if op == "call" or (op == "name" and node.value not in bound):
            return self.check_call(node, bound, False)[0]
        if op == "compare" and node.value in ("=", "!="):
            equality = self.check_equality(args, bound)
        elif op in ("member", "non_member") and args[1].op == "set":
            equality = Node("or", tuple(self.check_equality((args[0], item), bound) for item in args[1].args))
        else:
            raise self.build_error(
                node, "a rule over relations holds predicates, connectives, counts, '=', '!=' and 'in'."
            )
        return Node("not", (equality,)) if op == "non_member" or node.value == "!=" else equality

    def assign_types(self, node: Node) -> Node:
        if node.op != "term":
            return node._replace(args=tuple(map(self.assign_types, node.args)))
        term = node.value._replace(type=self.resolve_type(node.value.type))
        if term.type.startswith(" "):
            raise self.build_error(node, f"{term.name.split(chr(39))[0]!r} stands in no predicate, so it has no type.")
        if not term.variable and term.name not in (known := self.listed.get(term.type, [term.name])):
            raise self.build_error(
                node, f"no {term.type} is called {term.name!r}.{format_suggestion(term.name, known)}"
            )
        return node._replace(value=term)

    def build_formulas(self, rules: list[Rule]) -> Iterator[Formula]:
        bodies = []
        for self.rule in rules:
            bodies.append(
                self.check_formula(self.rule.body, {name: f" {self.rule.line} {name}" for name in self.rule.indices})
            )
        for number, (self.rule, body) in enumerate(zip(rules, bodies)):
            body = self.assign_types(body)
            if unused := [name for name in self.rule.indices if name not in find_free_variables(body)]:
                raise self.build_error(
                    self.rule.body, f"the variable {unused[0]!r} is never used. Take it out of 'forall'."
                )
            yield from (Formula(number, feature, fraction) for feature, fraction in self._split_formula(body))

    def _split_formula(self, body: Node) -> list[tuple[Node, float]]:
        """Return the formulas to ground for the current rule, each with its fraction of the rule's weight."""
        if not self.alchemy:
            return [(body, 1.0)]
        try:
            if self.rule.is_hard:
                return [(clause, 1.0) for clause in convert_to_clauses(body)]
            return divide_weight(body, self.listed)
        except ConversionError as error:
            raise self.build_error(body, str(error)) from None


def read_theory(source: RuleSource, is_alchemy: bool, vocabulary: TaskVocabulary | None = None) -> Theory:
    checker = _TypeChecker(source, is_alchemy, vocabulary)
    rules = []
    for checker.rule in (alchemy.parse if is_alchemy else parse_rules)(source):
        if vocabulary or not checker.add_declaration(checker.rule):
            rules.append(checker.rule)
    formulas = list(checker.build_formulas(rules))
    predicates = {
        name: predicate._replace(types=tuple(map(checker.resolve_type, predicate.types)))
        for name, predicate in checker.predicates.items()
    }
    return Theory(source, is_alchemy, rules, formulas, predicates, checker.listed)

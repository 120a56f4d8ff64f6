"""Resolve the names in the terms of a rule, and check their types. A term has a value that is not a truth value."""

import math
from collections.abc import Collection

import regex

from foreknow.data.cells import to_number
from foreknow.data.outputs import Labels, Output, Tags
from foreknow.errors import RuleError, format_suggestion
from foreknow.logic.rules.names import SymbolTable
from foreknow.logic.rules.syntax import ARITHMETIC, Node, Reference, Rule, RuleSource

RELATIONAL_RULE_MESSAGE = (
    "this rule is about relations, so it is for 'infer', 'nodes' or 'link', or for fk.MarkovLogic."
)
_MAX_OFFSET_DIGITS = 6


def get_entity_type(tag: str) -> str:
    """Return `tag` without its prefix B- or I-."""
    return tag[2:] if tag[:2] in ("B-", "I-") else tag


_TEXT_FUNCTIONS = {"lower": str.lower, "type": get_entity_type}


class TermChecker:
    """Checks the terms of one rule, and holds the names that the rule binds."""

    def __init__(self, source: RuleSource, names: SymbolTable, rule: Rule) -> None:
        self.source = source
        self.names = names
        self.rule = rule
        self.bindings: dict[str, Node] = {}
        """The term for each name that `like` or `forall s in` has bound so far."""

    def build_error(self, node: Node, message: str) -> RuleError:
        return self.source.build_error(self.rule.locate_node(node), message)

    def get_output(self, term: Node) -> Output | None:
        return self.names.outputs[term.value.key] if term.op in ("output", "belief") else None

    def get_domain(self, term: Node) -> tuple[str, ...] | None:
        """Return every value that a checked term can take, or None if that is unknown."""
        if term.op in _TEXT_FUNCTIONS and (values := self.get_domain(term.args[0])):
            return tuple(dict.fromkeys(map(term.value, values)))
        output = self.get_output(term)
        if isinstance(output, Labels):
            return "0", "1"
        return output.names if output else None

    def is_number(self, term: Node) -> bool:
        """Return whether a checked term is numeric. An output is numeric if its classes are distinct numbers."""
        if values := self.get_domain(term):
            numbers = {to_number(value) for value in values if value[-1:].isdigit()} - {None}
            return len(numbers) == len(values)
        return term.op in ("number", "index", *ARITHMETIC)

    def can_be_number(self, term: Node) -> bool:
        """Return whether a checked term is numeric or is an input, whose cells are checked in each call."""
        return self.is_number(term) or term.op in ("input", "part")

    def require_number(self, term: Node) -> Node:
        if not self.can_be_number(term):
            cause = "its classes are not all numbers" if self.get_domain(term) else "this is text"
            raise self.build_error(term, f"a number is needed here, but {cause}.")
        return term

    def require_text(self, term: Node) -> Node:
        if term.op in ("index", *ARITHMETIC):
            raise self.build_error(term, "text is needed here, but this is a number.")
        return term

    def require_in_domain(self, literal: Node, domain: Collection[str]) -> None:
        if literal.value not in domain:
            suggestion = format_suggestion(literal.value, domain)
            raise self.build_error(literal, f"{literal.value!r} is not one of its values.{suggestion}")

    def check_literal(self, node: Node, other_operand: Node) -> None:
        """Raise if `node` is a text literal that `other_operand` can never equal."""
        domain = self.get_domain(other_operand)
        is_text = node.op == "string" or (node.op == "number" and not self.is_number(other_operand))
        if domain and is_text:
            self.require_in_domain(node, domain)

    def compile_pattern(self, node: Node, pattern: str) -> regex.Pattern[str]:
        try:
            return regex.compile(pattern)
        except (regex.error, RecursionError) as error:
            raise self.build_error(node, f"this is not a regular expression: {error}.") from None

    def check_term(self, node: Node) -> Node:
        """Return the checked form of a parsed term."""
        if node.op == "number" and not math.isfinite(float(node.value)):
            raise self.build_error(node, "this number is too large.")
        if node.op in ("number", "string"):
            return node
        if node.op in ARITHMETIC:
            return node._replace(args=tuple(self.require_number(self.check_term(arg)) for arg in node.args))
        if node.op == "name":
            if node.value in self.rule.indices:
                return node._replace(op="index")
            if node.value in self.bindings:
                return self.bindings[node.value]
            return self._resolve_reference(node)
        if node.op == "index":
            sequence, position = node.args
            return self._resolve_reference(sequence, *self._check_position(position))
        if node.op == "call":
            return self._check_call(node)
        raise self.build_error(node, "a value is needed here, but this is true or false.")

    def _check_call(self, node: Node) -> Node:
        """Check `lower(x)`, `type(x)`, or a belief such as `label(x)`: the network's prediction on the text x."""
        if len(node.args) > 2:
            raise self.build_error(node, RELATIONAL_RULE_MESSAGE)
        function, parsed_argument = node.args
        name = function.value
        argument = self.require_text(self.check_term(parsed_argument))
        if name in self.names.references:
            reads_tokens = any(leaf.op == "input" and leaf.value.variable is not None for leaf in argument.walk())
            if argument.op not in ("part", "input") or reads_tokens:
                message = "a belief is about an input column, or a part that 'like' has named."
                raise self.build_error(parsed_argument, message)
            return Node("belief", (argument,), self._resolve_reference(function).value, node.position)
        if name.lower() not in _TEXT_FUNCTIONS:
            candidates = [*_TEXT_FUNCTIONS, "missing", *self.names.references]
            raise self.build_error(node, f"unknown function {name!r}.{format_suggestion(name, candidates)}")
        return Node(name.lower(), (argument,), _TEXT_FUNCTIONS[name.lower()], node.position)

    def _check_position(self, node: Node) -> tuple[str, int]:
        """Return the variable, or "" if there is none, and the offset of an expression in square brackets."""
        variable = ""
        offset = 0
        for summand in node.args if node.op == "add" else (node,):
            is_negative = summand.op == "negative"
            magnitude = summand.args[0] if is_negative else summand
            if summand.op == "name" and not variable:
                variable = summand.value
                if variable not in self.rule.indices:
                    message = f"{variable!r} is not bound. Begin the rule with 'forall {variable}:'."
                    raise self.build_error(summand, message)
            elif magnitude.op == "number" and magnitude.value.isdigit() and len(magnitude.value) <= _MAX_OFFSET_DIGITS:
                offset += -int(magnitude.value) if is_negative else int(magnitude.value)
            else:
                raise self.build_error(summand, "a position is an integer, or a variable plus or minus an integer.")
        return variable, offset

    def _resolve_reference(self, node: Node, variable: str | None = None, offset: int = 0) -> Node:
        name = node.value
        if (reference := self.names.references.get(name)) is None:
            if not self.names.is_input(name):
                raise self.build_error(node, self.names.format_unknown_name(name))
            return Node("input", (), Reference(name, None, variable, offset), node.position)
        is_sequence = isinstance(self.names.outputs[reference.key], Tags)
        if is_sequence and variable is None:
            raise self.build_error(node, f"{name!r} needs a position, as in {name}[i].")
        if not is_sequence and variable is not None:
            raise self.build_error(node, f"{name!r} has no positions.")
        return Node("output", (), reference._replace(variable=variable, offset=offset), node.position)

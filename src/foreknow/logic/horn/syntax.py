"""Parse ProbLog's notation into syntax trees, and convert those to terms."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import lark
from lark import Token

from foreknow.logic.horn.arithmetic import evaluate, format_number
from foreknow.logic.horn.terms import EMPTY_LIST, MAX_TERM_DEPTH, NEGATION, NUMBER, Term, build_list
from foreknow.logic.parse_errors import END_OF_INPUT, parse_text
from foreknow.logic.rules.parser import SyntaxTreeBuilder
from foreknow.logic.rules.syntax import Node, RuleSource

_HINTS = {
    "!": "The cut is not supported, and 'not' is \\+.",
    r"\*?-+>": "If-then-else and grammar rules are not supported. Write one clause for each case.",
    r"[\^*/]": "Next to another operator, ^ needs parentheses. Or write **.",
    "~": "Continuous distributions are not supported.",
    r"\?": "Decisions are not supported. A query is written query(rain).",
    ":": "Module qualifiers are not supported.",
    r"\w": "Does the clause before it lack its full stop?",
    END_OF_INPUT: "A clause ends in a full stop.",
}
_PREFIX_DIRECTIVE = re.compile(r"^:- *(dynamic|discontiguous|table|initialization|multifile) +\w", re.MULTILINE)
_FUNCTORS = {"and": ",", "or": ";", "not": NEGATION, "annotated": "::"}


def quote_if_ambiguous(symbol: str) -> str:
    """Return the constant for a symbol. See `Term`."""
    return f"'{symbol}'" if NUMBER.fullmatch(symbol) or symbol.startswith('"') else symbol


def _build_leaf(op: str, value: str, token: Token) -> Node:
    return Node(op, (), value, (token.line or 1, token.column or 1))


class _HornTreeBuilder(SyntaxTreeBuilder):
    def program(self, clauses: list[object]) -> list[object]:
        return clauses

    clause = program

    def directive(self, parts: list[Node]) -> list[Node | None]:
        return [None, parts[0]]

    def goals(self, parts: list[Node]) -> Sequence[Node]:
        return parts[0].args if parts[0].op == "and" else parts

    def number(self, tokens: list[Token]) -> Node:
        # A literal is not rounded, so that a probability such as 1e-20 keeps its value.
        return _build_leaf("constant", str(evaluate(str(tokens[0]))), tokens[0])

    def string(self, tokens: list[Token]) -> Node:
        return _build_leaf("constant", str(tokens[0]), tokens[0])

    def symbol(self, tokens: list[Token]) -> Node:
        text = re.sub(r"[\\'](')", r"\1", tokens[0][1:-1]) if tokens[0].type == "QUOTED" else str(tokens[0])
        return _build_leaf("constant", quote_if_ambiguous(text), tokens[0])

    def variable(self, tokens: list[Token]) -> Node:
        """Each `_` is a distinct variable."""
        node = _build_leaf("variable", str(tokens[0]), tokens[0])
        return node._replace(value=f"_ {node.position}") if node.value == "_" else node

    def empty_list(self, tokens: list[Token]) -> Node:
        return _build_leaf("constant", EMPTY_LIST, tokens[0])

    def list_term(self, parts: list[Any]) -> Node:
        """The last argument is the tail."""
        empty = self.empty_list(parts)
        return self.__default__("list", [*parts[1:-1], parts[-1] or empty], None)._replace(position=empty.position)

    def call(self, parts: list[Node]) -> Node:
        return self.__default__("call", parts[1:], None)._replace(value=parts[0].value, position=parts[0].position)

    def operator(self, parts: list[Any]) -> Node:
        return self.__default__("call", parts[::2], None)._replace(value=str(parts[1]))

    def negative(self, parts: list[Any]) -> Node:
        if parts[1].op == "constant" and NUMBER.fullmatch(parts[1].value):
            return _build_leaf("constant", format_number(-evaluate(parts[1].value)), parts[0])
        return self.call([_build_leaf("constant", "-", parts[0]), parts[1]])


@cache
def _get_parser() -> lark.Lark:
    return lark.Lark.open(
        "horn.lark", rel_to=__file__, start=["program", "goals"], parser="lalr", transformer=_HornTreeBuilder()
    )


def parse_program(source: RuleSource) -> list[tuple[Node | None, Node | None]]:
    """Return `(head, body)` for each clause. A fact has no body, and a directive has no head."""
    source.check_length()
    if match := _PREFIX_DIRECTIVE.search(source.text):
        location = (source.text.count("\n", 0, match.start()) + 1, 1)
        raise source.build_error(location, f"the directive {match[1]} is not supported. Delete it.")
    return parse_text(_get_parser(), source, source.text, "program", _HINTS)


def parse_goals(source: RuleSource) -> list[Node]:
    """Parse a comma-separated sequence of terms."""
    source.check_length()
    return parse_text(_get_parser(), source, source.text, "goals", _HINTS)


def convert_to_term(node: Node, variables: dict[str, int], source: RuleSource, depth: int = 0) -> Term:
    """Convert `node`, numbering new variables from `len(variables)` and recording them in `variables`."""
    if node.op == "constant":
        return node.value
    if node.op == "variable":
        return variables.setdefault(node.value, len(variables))
    depth += 1 if node.op == "call" else len(node.args)
    if depth > MAX_TERM_DEPTH:
        raise source.build_error(
            node.position, f"a list or a nested term is limited to {MAX_TERM_DEPTH} items or levels."
        )
    arguments = [convert_to_term(argument, variables, source, depth) for argument in node.args]
    if node.op == "list":
        return build_list(arguments[:-1], arguments[-1])
    functor = node.value if node.op == "call" else _FUNCTORS[node.op]
    while node.op != "call" and len(arguments) > 2:
        arguments[-2:] = [(functor, tuple(arguments[-2:]))]
    return functor, tuple(arguments)

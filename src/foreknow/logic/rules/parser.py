"""Parse rule text into syntax trees, and load the word lists that it names."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import lark
from lark import Token

from foreknow.data.sources import Knowledge, PathLike
from foreknow.errors import DataError, RuleError
from foreknow.io.parse_errors import ParseFailure, run_parser
from foreknow.io.text import read_lines, read_text
from foreknow.logic.rules import dimacs
from foreknow.logic.rules.syntax import HARD, Node, Rule, RuleSource

MAX_DEPTH = 100
_RULE_TEXT = re.compile(r"\n|->|=|<|>|: |\bof\s*(spans)?\(|^not | (or|and) |^$")
"""Distinguishes the text of rules from a path."""
_UNTIL_COMMENT = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`|“[^”]*”|[^#])*""")
_RELATION_ALIASES = {"==": "=", "≠": "!=", "≤": "<=", "≥": ">="}
_WORD_LIST_NODES = (("file", "file"), ("listed", "phrases"))
"""The operator and value of each node whose first argument is the path of a word list."""
_HINTS = {
    r"&+|∧": "Write 'and'.",
    r"\|+|∨": "Write 'or'.",
    r"[!~¬]": "Write 'not'.",
    r"-\s+>|-+>|>|implies\b|then\b": "Write '->' for 'implies'.",
    r"[\"'“`]": "Close the quotes on the same line.",
    r"/": "Put a name with such characters in back quotes, and multiply instead of dividing.",
    r":": "A confidence is a number of at least 0, as in '2.5:', or '?:' to learn it.",
}
_TERMINAL_DESCRIPTIONS = {
    "_IMPLIES": "'->', 'and', 'or' or another operator",
    "NAME": "a name",
    "RPAR": "')'",
    "RSQB": "']'",
    "LPAR": "'('",
    "COLON": "':'",
    "_OF": "'of'",
    "_IN": "'in'",
    "NUMBER": "a number",
    "STRING": "text in quotes",
}
"""In order of priority: a message describes the first one that is valid."""


class TooDeepError(Exception):
    """A syntax tree exceeds `MAX_DEPTH`."""


def _get_position(token: Token) -> tuple[int, int]:
    return token.line or 1, token.column or 1


def _build_node(op: str, args: Sequence[Node], value: object = None, first_token: Token | None = None) -> Node:
    """Return an inner node at the position of `first_token`, or by default of its first argument."""
    depth = 1 + max(arg.depth for arg in args)
    if depth > MAX_DEPTH:
        raise TooDeepError
    position = args[0].position if first_token is None else _get_position(first_token)
    return Node(op, tuple(args), value, position, depth)


class SyntaxTreeBuilder(lark.Transformer[Token, Any]):
    """Builds a `Node` for each production. Lark calls the method with the production's name in grammar.lark."""

    def __default__(self, production: str, children: list[Any], meta: object) -> Any:
        if production.startswith("_"):
            return lark.Tree(production, children)
        if production in ("rule", "confidence", "quantifier"):
            return children
        return _build_node(str(production), children)

    def name(self, tokens: list[Token]) -> Node:
        return Node("name", (), ".".join(token.strip("`") for token in tokens), _get_position(tokens[0]))

    def number(self, tokens: list[Token]) -> Node:
        return Node("number", (), str(tokens[0]), _get_position(tokens[0]))

    def string(self, tokens: list[Token]) -> Node:
        (token,) = tokens
        quote = token[0]
        return Node("string", (), token[1:-1].replace("\\" + quote, quote), _get_position(token))

    def compare(self, children: list[Any]) -> Node:
        left, relation, right = children
        return _build_node("compare", (left, right), _RELATION_ALIASES.get(relation, str(relation)))

    def file(self, children: list[Any]) -> Node:
        function, path = children
        return Node("file", (path,), str(function), _get_position(function))

    def listed(self, children: list[Any]) -> Node:
        function, *arguments = children
        return _build_node("listed", arguments, function.lower(), function)

    def exists(self, children: list[Any]) -> Node:
        *variables, body = children
        return _build_node("exists", (body,), tuple(map(str, variables)), variables[0])

    def count(self, children: list[Any]) -> Node:
        keyword, bound, *operands = children
        min_count = 0 if keyword.lower().endswith("most") else float(bound)
        max_count = math.inf if keyword.lower().endswith("least") else float(bound)
        return _build_node("count", operands, (min_count, max_count), keyword)


@cache
def _get_parser() -> lark.Lark:
    return lark.Lark.open("grammar.lark", rel_to=__file__, start="rule", parser="lalr", transformer=SyntaxTreeBuilder())


def _split_statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield each rule's first line number and its text. A line with more than the minimum indent continues a rule."""
    lines = text.split("\n")
    indents = {
        index: len(line) - len(line.lstrip()) for index, line in enumerate(lines) if line.strip()[:1] not in ("", "#")
    }
    min_indent = min(indents.values(), default=0)
    first_index = min(indents, default=0)
    starts = [index for index, indent in indents.items() if indent == min_indent or index == first_index]
    for start, stop in zip(starts, [*starts[1:], len(lines)]):
        yield start + 1, "\n".join(lines[start:stop]).rstrip()


def _describe_failure(text: str, failure: ParseFailure) -> str:
    terminals = failure.expected_terminals
    expected = next((words for name, words in _TERMINAL_DESCRIPTIONS.items() if name in terminals), "")
    if failure.is_truncated:
        brackets = (_TERMINAL_DESCRIPTIONS[name] for name in ("RPAR", "RSQB") if name in terminals)
        return f"the rule ends too early. Add {next(brackets, expected)}."
    hint = failure.find_hint(_HINTS) or f"Expected {expected}."
    is_first_on_line = not text[: failure.offset].rpartition("\n")[2].strip()
    if failure.line > 1 and is_first_on_line:
        hint += " An indented line continues the rule above it."
    elif re.match(r"\w", failure.unparsed) and "_IMPLIES" in terminals:
        hint += " A name with spaces or punctuation goes in back quotes."
    return f"unexpected {failure.format_token()}. {hint}"


def _join_lines(text: str) -> str:
    """Return a statement on one line, without its comments."""
    lines = (_UNTIL_COMMENT.findall(line)[0] if "#" in line else line for line in text.split("\n"))
    return " ".join(filter(None, map(str.strip, lines)))


def _parse_confidence(tokens: list[Token] | None) -> float | None:
    if tokens is None:
        return HARD
    return None if tokens[0] == "?" else float(tokens[0])


def _parse_rule(source: RuleSource, line: int, text: str) -> Rule:
    def build_error(failure: ParseFailure) -> RuleError:
        return source.build_error((line + failure.line - 1, failure.column), _describe_failure(text, failure))

    try:
        confidence_tokens, quantifier, body = run_parser(_get_parser(), text, build_error)
    except TooDeepError:
        raise source.build_error((line, 1), f"the rule nests more than {MAX_DEPTH} deep. Split it.") from None
    confidence = _parse_confidence(confidence_tokens)
    *variable_tokens, domain = quantifier or [None]
    variables = tuple(map(str, variable_tokens))
    if isinstance(domain, Node):
        return Rule(_join_lines(text), line, Node("over", (body, domain), variables, domain.position), confidence)
    if domain is not None and domain.lower() != "document":
        message = "'forall' ranges over positions. Write 'forall i:' or 'forall i, j in document:'."
        raise source.build_error((line + domain.line - 1, domain.column), message)
    return Rule(_join_lines(text), line, body, confidence, variables, in_document=domain is not None)


def parse_rules(source: RuleSource) -> Iterator[Rule]:
    """Yield the rules of `source`, whose names are not yet resolved."""
    source.check_length()
    for line, text in _split_statements(source.text):
        yield _parse_rule(source, line, text)


def load_word_lists(source: RuleSource, directory: PathLike) -> RuleSource:
    """Return `source` with every word list that it names, whose paths are relative to `directory`."""
    if dimacs.is_dimacs(source.text) or not re.search(r"(file|phrases)\s*\(", source.text, re.IGNORECASE):
        return source
    lists = dict(source.lists)
    for rule in parse_rules(source):
        for node in rule.body.walk():
            if (node.op, str(node.value).lower()) in _WORD_LIST_NODES and (name := node.args[0].value) not in lists:
                try:
                    lists[name] = tuple(filter(None, map(str.strip, read_lines(Path(directory) / name))))
                except DataError as error:
                    raise source.build_error(rule.locate_node(node), str(error)) from None
    return replace(source, lists=lists)


def read_source(path: PathLike) -> RuleSource:
    """Read a rules file and the word lists beside it."""
    return load_word_lists(RuleSource(read_text(path), str(path)), Path(path).parent)


def to_rule_source(rules: Knowledge) -> RuleSource:
    """Return the source for the `rules` argument of a task, where a `str` may be either text or a path."""
    if rules is None or isinstance(rules, RuleSource):
        return rules or RuleSource("")
    if isinstance(rules, str) and _RULE_TEXT.search(rules) and not os.path.isfile(rules):
        return load_word_lists(RuleSource.from_text(rules), ".")
    return read_source(rules)

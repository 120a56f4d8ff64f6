"""Parse equation text into a syntax tree, and raise errors that point to a column of the text."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NoReturn

import lark

from foreknow.io.parse_errors import ParseFailure, run_parser
from foreknow.physics.language.symbols import EquationError

MAX_LENGTH = 5000
MAX_DEPTH = 30
_EXCERPT_RADIUS = 60
_MAX_EXCERPT_LENGTH = 200


@cache
def _build_parser() -> lark.Lark:
    return lark.Lark.open_from_package(__package__, "grammar.lark", parser="lalr", propagate_positions=True)


@dataclass(frozen=True)
class EquationText:
    """One string of a problem and its source location."""

    text: str
    location: str = "The equation"
    indent: int = 0
    """The number of characters that precede the string on its line."""

    def fail(self, message: str, position: int | None = None) -> NoReturn:
        """Raise an `EquationError` with the source location, and a caret under `position` if it is given."""
        if position is None:
            raise EquationError(f"{self.location}: {message}\n  {self.text[:_MAX_EXCERPT_LENGTH]}")
        start = max(position - _EXCERPT_RADIUS, 0)
        excerpt = f"  {self.text[start : position + _EXCERPT_RADIUS]}\n  {' ' * (position - start)}^"
        raise EquationError(f"{self.location}, column {self.indent + position + 1}: {message}\n{excerpt}")

    def __str__(self) -> str:
        return f"{self.text!r} ({self.location})"

    def _raise_syntax_error(self, failure: ParseFailure) -> NoReturn:
        position = len(self.text) if failure.is_truncated else failure.offset
        self.fail(_describe_syntax_error(self.text, position), position)

    def parse(self) -> lark.Tree:
        """Return the syntax tree, after checking `MAX_LENGTH` and `MAX_DEPTH`."""
        if len(self.text) > MAX_LENGTH:
            self.fail(f"an expression may hold {MAX_LENGTH:,} characters at most. Name its parts in [constants].")
        tree: lark.Tree = run_parser(_build_parser(), self.text, self._raise_syntax_error)
        level = [tree]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in node.children if isinstance(child, lark.Tree)]
        if level:
            self.fail(f"an expression may be nested {MAX_DEPTH} deep at most.")
        return tree


def _describe_syntax_error(text: str, position: int) -> str:
    before = text[:position].rstrip()
    character = text[position : position + 1]
    depth = list(accumulate((c == "(") - (c == ")") for c in text[: position + 1])) or [0]
    if depth[-1] < 0:
        return "this ')' closes nothing. Remove it, or add a '(' before it."
    if depth[-1] > 0 and character in ("", "=") and re.search(r"[\w)']$", before):
        return "a '(' is not closed. Add a ')'."
    if not character:
        return "the text ends too soon. Add a number or a name."
    if character == "=":
        return "an equation has one '=', with an expression on each side. Remove this one, or complete the left side."
    if re.match(r"[^\W_]|\(", character) and re.search(r"[\w)']$", before):
        return "an operator is missing. Write a product with '*', as in 2*u."
    if character in "+-*/^),":
        return f"a number or a name should stand before this {character!r}. Add one, or remove the sign."
    return f"{character!r} has no meaning in an equation. Use names, numbers, + - * / ^ and round brackets."

"""Alchemy's `.mln`, with Tuffy's `*` for a closed predicate -> the same syntax trees as foreknow's own rules."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import lark

from foreknow.io.atoms import strip_comments
from foreknow.logic.parse_errors import END_OF_INPUT, parse_text
from foreknow.logic.relational.normal_form import negate
from foreknow.logic.rules.parser import SyntaxTreeBuilder
from foreknow.logic.rules.syntax import HARD, Node, Rule, RuleSource

_MAX_RANGE_LENGTH = 1_000_000
_MAX_RANGE_DIGITS = 9
_HINTS = {
    r"\+": "A weight for each constant is not supported: write one formula for each.",
    "#": "#include is not supported, and comments start with //.",
    r"\[": "Indivisible formulas in square brackets are not supported. In a .rules file, a weight is not divided.",
    r"\(": "Functions are not supported.",
    "[<>]": "The only supported comparisons are = and !=.",
    END_OF_INPUT: "The formula is incomplete.",
}
_CONTINUED_LINE = re.compile(r"(=>|\^|[\s)]v|[,{])\s*$")


class _AlchemyTreeBuilder(SyntaxTreeBuilder):
    def formula(self, parts: list[object]) -> list[object]:
        return parts

    def weight(self, parts: list[lark.Token | None]) -> float:
        return float("".join(filter(None, parts)))

    def item(self, parts: list[lark.Token]) -> str:
        return parts[0].strip('"')

    def domain(self, parts: list[Any]) -> list[Node | None]:
        return [None, Node("domain", (), (str(parts[0]), list(filter(None, parts[1:]))), (1, parts[0].column)), None]

    def forall(self, parts: list[Any]) -> Node:
        return negate(self.exists([*parts[:-1], negate(parts[-1])]))


@cache
def _get_parser() -> lark.Lark:
    return lark.Lark.open("alchemy.lark", rel_to=__file__, parser="lalr", transformer=_AlchemyTreeBuilder())


def _expand_range(items: list[str]) -> list[str]:
    """Expand `{1, ..., 10}` to its integers. Any other list, or a range that is too long, is returned unchanged."""
    is_range = len(items) == 3 and items[1] == "..."
    if is_range and all(bound.isdecimal() and len(bound) <= _MAX_RANGE_DIGITS for bound in items[::2]):
        numbers = range(int(items[0]), int(items[2]) + 1)
        return list(map(str, numbers)) if len(numbers) <= _MAX_RANGE_LENGTH else items
    return items


def _split_statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each statement, which may break after a connective or in a list."""
    statements: list[tuple[int, list[str]]] = []
    is_continued = False
    for line_number, line in enumerate(text.split("\n"), 1):
        if statements and (is_continued or line.lstrip().startswith((",", "}"))):
            statements[-1][1].append(line)
        else:
            statements.append((line_number, [line]))
        is_continued = bool(_CONTINUED_LINE.search(line))
    return ((line_number, "\n".join(lines)) for line_number, lines in statements if any(map(str.strip, lines)))


def parse(source: RuleSource) -> Iterator[Rule]:
    """Yield each formula or declaration. A formula with no weight and no full stop has its weight learned."""
    for line_number, text in _split_statements(strip_comments(source.text)):
        weight, body, is_hard = parse_text(_get_parser(), source, text, "start", _HINTS, line_number)
        if weight is not None and (is_hard or not math.isfinite(weight)):
            raise source.build_error(
                (line_number, 1), "a formula has a finite weight, or a full stop that makes it hard."
            )
        if body.op == "domain":
            body = body._replace(value=(body.value[0], _expand_range(body.value[1])))
            if "..." in body.value[1]:
                message = f"a range is {{1, ..., 10}}, with at most {_MAX_RANGE_LENGTH:,} integers."
                raise source.build_error((line_number, 1), message)
        yield Rule(" ".join(text.split()), line_number, body, HARD if is_hard else weight)

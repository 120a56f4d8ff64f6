"""Parse a DIMACS CNF file into hard rules, one for each clause."""

import re
from collections.abc import Iterator, Sequence

from foreknow.logic.rules.syntax import Node, Rule, RuleSource

MAX_VARIABLES = 1_000_000
"""The limit that applies while the labels are unknown."""
_HEADER = re.compile(r"^[ \t]*p\s+cnf\s+(\d+)\s+(\d+)", re.MULTILINE | re.IGNORECASE)
_NAME_COMMENT = re.compile(r"^[ \t]*c[ \t]+(\d+)[ \t]+(.+?)[ \t]*$", re.MULTILINE | re.IGNORECASE)
_LITERAL = re.compile(r"-?\d{1,9}")
_END_MARKER = "\n%"
"""SATLIB files end their clauses with this line."""


def is_dimacs(text: str) -> bool:
    return _HEADER.search(text) is not None


def get_variable_names(source: RuleSource, labels: Sequence[str] = ()) -> list[str]:
    """Return the label of each variable n: from a comment `c n name`, else the label named n, else the nth label."""
    header = _HEADER.search(source.text)
    assert header is not None
    variable_count = int(header[1])
    if variable_count > (len(labels) or MAX_VARIABLES):
        header_line = source.text.count("\n", 0, header.start()) + 1
        limit = f"only {len(labels):,} labels" if labels else f"the limit is {MAX_VARIABLES:,}"
        raise source.build_error((header_line, 1), f"there are {variable_count:,} variables, but {limit}.")
    numbers = [str(index + 1) for index in range(variable_count)]
    comment_names = dict(_NAME_COMMENT.findall(source.text))
    if comment_names.keys() >= set(numbers):
        return [comment_names[number] for number in numbers]
    return numbers if not labels or set(labels) >= set(numbers) else list(labels[:variable_count])


def _build_clause(literals: Sequence[Node], line: int) -> Rule:
    texts = (literal.value if literal.op == "name" else f"not {literal.args[0].value}" for literal in literals)
    return Rule(" or ".join(texts), line, Node("or", tuple(literals)))


def parse_clauses(source: RuleSource, labels: Sequence[str]) -> Iterator[Rule]:
    """Yield a rule for each clause. A clause ends with 0, and may span several lines."""
    if not labels:
        raise source.build_error((1, 1), "DIMACS variables are true or false, so the output must be Labels.")
    names = get_variable_names(source, labels)
    clause_count = expected_count = 0
    clause_line = header_line = 1
    literals: list[Node] = []
    # The extra "0" ends a last clause that has no terminator.
    lines = [*source.text.partition(_END_MARKER)[0].split("\n"), "0"]
    for line, text in enumerate(lines, 1):
        if header := _HEADER.match(text):
            expected_count = int(header[2])
            header_line = line
        if header or text.strip()[:1] in ("", "c", "C"):
            continue
        for token in re.finditer(r"\S+", text):
            column = token.start() + 1
            if not _LITERAL.fullmatch(token[0]) or abs(int(token[0])) > len(names):
                raise source.build_error((line, column), f"expected a variable from 1 to {len(names)}, or 0.")
            if number := int(token[0]):
                if not literals:
                    clause_line = line
                variable = Node("name", (), names[abs(number) - 1], (line - clause_line + 1, column))
                literals.append(variable if number > 0 else Node("not", (variable,)))
            elif literals:
                yield _build_clause(literals, clause_line)
                literals = []
                clause_count += 1
    if clause_count != expected_count:
        message = f"the header declares {expected_count} clauses, but there are {clause_count}."
        raise source.build_error((header_line, 1), message)

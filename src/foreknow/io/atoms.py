"""Facts of any arity: Alchemy's `.db`, with one ground atom on each line, or Python lists."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from foreknow.data.cells import to_text
from foreknow.data.sources import Data
from foreknow.errors import DataError
from foreknow.io.examples import is_path
from foreknow.io.text import read_text

_NAME = r"""\s*(?:"[^"]*"|'[^']*'|“[^”]*”|[^\s,()"'“][^,()]*?)\s*"""
_ATOM = re.compile(rf"\s*(!|\?|\\\+|not\s)?\s*([^\W\d][\w-]*)\s*(?:\(((?>{_NAME},)*+{_NAME})\))?\s*\.?\s*(?:[#%].*)?")
_ARGUMENT = re.compile(rf"({_NAME})(?:,|$)")
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_MAX_ATOM_LENGTH = 10_000


class Fact(NamedTuple):
    """A ground atom with its truth value."""

    predicate: str
    arguments: tuple[str, ...]
    truth: bool | None
    """None for an atom that is marked as unknown with `?`."""
    source_location: str


def quote_name(name: str) -> str:
    """Put an argument in double quotes if it contains a comma or a parenthesis."""
    return f'"{name}"' if re.search(r"[,()]", name) else name


def format_atom(predicate: str, arguments: Iterable[str]) -> str:
    """Format an atom as results name it and as `parse_atom` reads it."""
    names = ",".join(map(quote_name, arguments))
    return f"{predicate}({names})" if names else predicate


def strip_comments(text: str) -> str:
    """Replace `//` and `/* */` comments with spaces, which preserves line and column numbers."""
    return _COMMENT.sub(lambda match: match[0] if match[0][0] == '"' else re.sub(r"[^\n]", " ", match[0]), text)


def _strip_quotes(name: str) -> str:
    name = name.strip()
    return name[1:-1] if name[0] in "\"'“" else name


def parse_atom(text: str, source_location: str) -> Fact:
    """Parse one ground atom.

    Example:
        >>> parse_atom("!Friends(Anna, Bob)", "line 1")[:3]
        ('Friends', ('Anna', 'Bob'), False)
    """
    if len(text) > _MAX_ATOM_LENGTH or not (match := _ATOM.fullmatch(text)):
        raise DataError(
            f"{source_location}: expected one fact, such as Friends(Anna, Bob) or !Smokes(Bob), not {text[:60]!r}."
        )
    sign, predicate, argument_text = match.groups()
    arguments = tuple(map(_strip_quotes, _ARGUMENT.findall(argument_text))) if argument_text else ()
    return Fact(predicate, arguments, None if sign == "?" else not sign, source_location)


def _parse_lines(text: str, name: str) -> Iterator[Fact]:
    lines = enumerate(map(str.strip, strip_comments(text).split("\n")), 1)
    return (parse_atom(line, f"{name}, line {number}") for number, line in lines if line[:1] not in "#%")


def read_atoms(facts: Data) -> list[Fact]:
    """Read a file, a list of atoms as text or as `(predicate, *arguments)`, or a dict from predicates to rows."""
    if is_path(facts):
        return list(_parse_lines(read_text(facts), str(facts)))
    if isinstance(facts, Mapping):
        facts = [
            (name, *(row if isinstance(row, Iterable) and not isinstance(row, str) else [row]))
            for name, rows in facts.items()
            for row in rows
        ]
    parsed_facts = []
    for number, fact in enumerate(() if facts is None else facts, 1):
        if isinstance(fact, str):
            fact = parse_atom(fact, f"fact {number}")
        elif not isinstance(fact, tuple | list) or not fact:
            raise DataError(f"fact {number}: expected text or (predicate, *arguments), not {fact!r:.40}.")
        elif not isinstance(fact, Fact):
            fact = Fact(str(fact[0]), tuple(map(to_text, fact[1:])), True, f"fact {number}")
        parsed_facts.append(fact)
    return parsed_facts

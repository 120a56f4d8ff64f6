"""Grammars in NLTK's notation."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foreknow.errors import RuleError, format_suggestion
from foreknow.logic.rules.syntax import RuleSource

_TOKEN = re.compile(
    r"""(?P<arrow>->|→)|(?P<bar>\|)|(?P<terminal>'[^']*'|"[^"]*")|(?P<probability>\[[^\]]*\])|(?P<comment>#.*)"""
    r"""|(?P<continuation>\\\s*$)|(?P<nonterminal>(?:(?!->|\\\s*$)[^\s'"|\[\]#])+)|(?P<invalid>\S)"""
)
_PROBABILITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_SUM_TOLERANCE = 0.01 + 1e-9
"""NLTK's `PCFG.EPSILON`, plus a margin for rounding."""
Location = tuple[int, int]


class Terminal(str):
    """A terminal, which never equals the nonterminal of the same spelling."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Terminal) and str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Production(NamedTuple):
    left: str
    right: tuple[str, ...]


class _Token(NamedTuple):
    kind: str
    text: str
    location: Location


class _Alternative(NamedTuple):
    production: Production
    probability: float | None
    locations: list[Location]
    """The location of each symbol of the right-hand side."""


def _split_statements(text: str) -> Iterator[list[_Token]]:
    """Yield the tokens of each logical line. A trailing backslash joins a line to the next."""
    statement: list[_Token] = []
    for line_number, line in enumerate([*text.split("\n"), ""], 1):
        tokens = [
            _Token(str(match.lastgroup), match[0], (line_number, match.start() + 1)) for match in _TOKEN.finditer(line)
        ]
        statement += [token for token in tokens if token.kind not in ("comment", "continuation")]
        if statement and not (tokens and tokens[-1].kind == "continuation"):
            yield statement
            statement = []


def _parse_rule(source: RuleSource, tokens: list[_Token], left: str | None) -> Iterator[_Alternative]:
    """Yield the alternatives of one statement. One that starts with `|` continues the previous rule, for `left`."""
    end_location = (tokens[-1].location[0], tokens[-1].location[1] + len(tokens[-1].text))
    if [token.kind for token in tokens[:2]] == ["nonterminal", "arrow"]:
        left = tokens[0].text
        tokens = tokens[2:]
    elif left is not None and tokens[0].kind == "bar":
        tokens = tokens[1:]
    else:
        message = "a rule is a nonterminal, '->' and its alternatives, as in S -> NP VP [1.0]."
        raise source.build_error((tokens[0].location[0], 1), message)
    symbols: list[_Token] = []
    probability = None
    for token in [*tokens, _Token("bar", "|", end_location)]:
        if token.kind == "bar":
            if not symbols:
                message = "an alternative is empty, which is not supported. Write the rules that use this nonterminal"
                raise source.build_error(token.location, f"{message} with and without it.")
            right = tuple(
                Terminal(symbol.text[1:-1]) if symbol.kind == "terminal" else symbol.text for symbol in symbols
            )
            yield _Alternative(Production(left, right), probability, [symbol.location for symbol in symbols])
            symbols = []
            probability = None
        elif token.kind == "probability" and _PROBABILITY.fullmatch(token.text[1:-1]):
            probability = float(token.text[1:-1])
        elif token.kind in ("terminal", "nonterminal"):
            symbols.append(token)
        else:
            message = f"unexpected {token.text[:20]!r}. A word is in quotes, and a probability like [0.5]."
            raise source.build_error(token.location, message)


def read_grammar(source: RuleSource) -> tuple[str, dict[Production, float], bool]:
    """Return `(start_symbol, weights, is_probabilistic)`. In a grammar without probabilities, each weight is 1."""
    source.check_length()
    alternatives: list[_Alternative] = []
    start_token = None
    for tokens in _split_statements(source.text):
        if "".join(token.text for token in tokens[:-1]) == "%start":
            start_token = tokens[-1]
        else:
            alternatives += _parse_rule(source, tokens, alternatives[-1].production.left if alternatives else None)
    if not alternatives:
        raise RuleError(f"{source.name} holds no rule, such as S -> NP VP [1.0].")
    is_probabilistic = any(alternative.probability is not None for alternative in alternatives)
    weights: dict[Production, float] = defaultdict(float)
    by_left: dict[str, list[_Alternative]] = defaultdict(list)
    references = [(start_token.text, start_token.location)] if start_token else []
    for alternative in alternatives:
        production, probability, locations = alternative
        if is_probabilistic and probability is None:
            raise source.build_error(locations[0], "this alternative has no probability, though others have.")
        weights[production] = 1.0 if probability is None else weights[production] + probability
        by_left[production.left].append(alternative)
        references += [pair for pair in zip(production.right, locations) if not isinstance(pair[0], Terminal)]
    for name, location in references:
        if name not in by_left:
            raise source.build_error(
                location, f"no rule expands {name}. A word goes in quotes.{format_suggestion(name, by_left, 0.5)}"
            )
    for left, expansions in by_left.items():
        total = math.fsum(alternative.probability or 0 for alternative in expansions)
        if is_probabilistic and not abs(total - 1) <= _SUM_TOLERANCE:
            line_number = expansions[0].locations[0][0]
            raise source.build_error((line_number, 1), f"the probabilities of {left} sum to {total:g}, not to 1.")
    return start_token.text if start_token else alternatives[0].production.left, dict(weights), is_probabilistic


def _format_symbol(symbol: str) -> str:
    """Format `symbol` in NLTK's notation, escaping the characters that it forbids by their hexadecimal code."""
    if isinstance(symbol, Terminal):
        return f"'{symbol}'" if "'" not in symbol else '"{}"'.format(symbol.replace('"', "_22_"))
    return re.sub(r"^[^\w/]|[^\w/^<>-]|-(?=>)", lambda match: f"_{ord(match[0]):x}_", symbol)


def write_grammar(start: str, rules: Sequence[Production], probabilities: Sequence[str]) -> str:
    ordered = sorted(zip(rules, probabilities), key=lambda pair: (pair[0].left != start, pair[0].left))
    return "\n".join(
        f"{_format_symbol(left)} -> {' '.join(map(_format_symbol, right))} {p}".rstrip() for (left, right), p in ordered
    )

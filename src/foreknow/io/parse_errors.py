"""Run a Lark parser, and describe its syntax errors in one form for every language."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import lark

END_OF_INPUT = r"\Z"
"""The key in `hints` for input that ends in the middle of a statement."""
_END_TERMINAL = "$END"
_MAX_QUOTED_CHARACTERS = 20


class ParseFailure:
    """The location of a syntax error, whether Lark's lexer or its parser detected it.

    Attributes:
        is_truncated: Whether the text ended before the grammar allowed it to.
        offset: The index in the text of the unexpected character, or of the end of the last token if `is_truncated`.
        line: The line of `offset`, counted from 1.
        column: The column of `offset`, counted from 1.
        unparsed: The text from `offset` on. It is empty if `is_truncated`.
    """

    def __init__(self, text: str, error: lark.UnexpectedInput) -> None:
        self._error = error
        if isinstance(error, lark.UnexpectedToken) and error.token.type == _END_TERMINAL:
            self.is_truncated = True
            self.offset = error.token.end_pos or 0
        else:
            self.is_truncated = False
            self.offset = error.pos_in_stream or 0
        self.line = 1 + text.count("\n", 0, self.offset)
        self.column = self.offset - text.rfind("\n", 0, self.offset)
        self.unparsed = "" if self.is_truncated else text[self.offset :]

    @property
    def expected_terminals(self) -> set[str]:
        """The names of the grammar's terminals that are valid at `offset`."""
        if isinstance(self._error, lark.UnexpectedToken):
            return set(self._error.accepts or ())
        if isinstance(self._error, lark.UnexpectedCharacters):
            return set(self._error.allowed or ())
        return set()

    def format_token(self) -> str:
        """Return the unexpected word in quotes, or "end of input"."""
        if not self.unparsed:
            return "end of input"
        words = self.unparsed.split(maxsplit=1) or [self.unparsed]
        return repr(words[0][:_MAX_QUOTED_CHARACTERS])

    def find_hint(self, hints: Mapping[str, str]) -> str:
        """Return the sentence of the first regular expression in `hints` that matches `unparsed`, or ""."""
        return next((sentence for pattern, sentence in hints.items() if re.match(pattern, self.unparsed)), "")


def run_parser(
    parser: lark.Lark, text: str, build_error: Callable[[ParseFailure], Exception], start: str | None = None
) -> Any:
    """Return the parse of `text` from the symbol `start`, or raise what `build_error` returns for a syntax error."""
    try:
        return parser.parse(text, start=start)
    except lark.UnexpectedInput as error:
        failure = ParseFailure(text, error)
    raise build_error(failure)

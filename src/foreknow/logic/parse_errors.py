"""Report the syntax errors of the Prolog and Alchemy parsers with a location in a `RuleSource`."""

from collections.abc import Mapping
from typing import Any

import lark

from foreknow.errors import RuleError
from foreknow.io.parse_errors import END_OF_INPUT, ParseFailure, run_parser
from foreknow.logic.rules.parser import MAX_DEPTH, TooDeepError
from foreknow.logic.rules.syntax import RuleSource

__all__ = ["END_OF_INPUT", "parse_text"]


def parse_text(
    parser: lark.Lark, source: RuleSource, text: str, start: str, hints: Mapping[str, str], first_line: int = 1
) -> Any:
    """Return the transformed parse of `text`, which begins at line `first_line` of `source`.

    `hints` maps regular expressions to sentences. A syntax error is raised as a `RuleError` that ends with the sentence
    of the first expression that matches the unparsed input.
    """

    def build_error(failure: ParseFailure) -> RuleError:
        message = f"unexpected {failure.format_token()}. {failure.find_hint(hints)}".rstrip()
        return source.build_error((first_line + failure.line - 1, failure.column), message)

    try:
        return run_parser(parser, text, build_error, start)
    except TooDeepError:
        message = f"an expression nests more than {MAX_DEPTH} deep. Split it."
        raise source.build_error((first_line, 1), message) from None

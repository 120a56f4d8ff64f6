"""Writes results to standard output and diagnostics to standard error, with control characters escaped."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _write_line(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def print_stdout(text: str = "") -> None:
    _write_line(text, sys.stdout)


def print_stderr(text: str) -> None:
    _write_line(text, sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value))


class StderrHandler(logging.Handler):
    """Prints each log message to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


@contextmanager
def suppress_stage_logs() -> Iterator[None]:
    """Hide the message for each training stage, which a comparison would repeat for every run."""
    training_log = logging.getLogger("foreknow.training")
    training_log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        training_log.setLevel(logging.NOTSET)

"""The exceptions and warnings that foreknow raises, and helpers that format their messages."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar


class ForeknowError(Exception):
    """The base of every error that the caller can fix, such as invalid data, rules or options."""


class DataError(ForeknowError, ValueError):
    """A file, a row, a tensor or an option is invalid."""


class RowError(DataError):
    """One row cannot be read, but the following rows may be valid."""


class RuleError(ForeknowError, ValueError):
    """A rule cannot be read, or names something that does not exist."""


class ContradictionError(ForeknowError):
    """No output satisfies the hard rules."""


class IntractableError(ForeknowError):
    """Exact inference on the rules would exceed its budget."""


class ModelError(ForeknowError):
    """A model directory or an encoder cannot be read or written."""


class ForeknowWarning(UserWarning):
    """A problem with the data or the knowledge that does not prevent a correct result."""


def warn(message: str) -> None:
    warnings.warn(message, ForeknowWarning, stacklevel=3)


def format_suggestion(name: str, candidates: Iterable[str], min_similarity: float = 0.0) -> str:
    """Return " Did you mean ...?" with the nearest candidate, or "" if none reaches `min_similarity` (0 to 1)."""
    from rapidfuzz import distance, process

    scorer = distance.DamerauLevenshtein.normalized_similarity
    nearest = process.extractOne(
        name, list(candidates), scorer=scorer, processor=str.casefold, score_cutoff=min_similarity
    )
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated(items: Sequence[object], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` items, and count the others."""
    remainder = f"{separator}and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return separator.join(map(str, items[:max_items])) + remainder


_IRREGULAR_FLAGS = {"classes": "--class", "fields": "--field", "terms": "--term"}
_IS_COMMAND_LINE = ContextVar("is_command_line", default=False)


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Make `format_option` name command-line flags instead of Python keywords."""
    token = _IS_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _IS_COMMAND_LINE.reset(token)


def format_flag(keyword: str) -> str:
    """Return the command-line flag of a Python keyword."""
    return _IRREGULAR_FLAGS.get(keyword, "--" + keyword.replace("_", "-"))


def format_option(keyword: str, value: str | float | bool | None = None) -> str:
    """Name an option as the caller would write it: `date_order="dmy"` in Python, `--date-order dmy` in a command."""
    if _IS_COMMAND_LINE.get():
        return format_flag(keyword) if value is None or value is True else f"{format_flag(keyword)} {value}"
    if value is None:
        return f"`{keyword}`"
    return f'{keyword}="{value}"' if isinstance(value, str) else f"{keyword}={value}"

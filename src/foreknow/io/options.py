"""Options that resolve what a file leaves ambiguous. Readers take them from the current context."""

import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import wraps
from typing import Any, Literal, cast

from foreknow.data.options import Options, define_option
from foreknow.errors import DataError


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """How to read input files. A field that is None is inferred from each file."""

    encoding: str | None = define_option(None, "The encoding of files that are not UTF-8, such as cp1250.")
    sheet: str | None = define_option(None, "The worksheet to read from a workbook.")
    decimal: Literal[".", ","] | None = define_option(None, "The decimal separator of numbers such as 52.000.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = define_option(None, "The order of dates such as 01/02/2024.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except (LookupError, TypeError, ValueError):
                raise DataError(
                    f"encoding must name a text codec, such as utf-8, cp1252 or shift_jis, got {self.encoding!r}."
                ) from None


OPTION_NAMES = tuple(field.name for field in fields(ReadOptions))
_CURRENT_OPTIONS = ContextVar("read_options", default=ReadOptions())  # noqa: B039 (the default is immutable)


def get_read_options() -> ReadOptions:
    """Return the options of the innermost `use_read_options` block."""
    return _CURRENT_OPTIONS.get()


@contextmanager
def _activate_options(options: ReadOptions) -> Iterator[ReadOptions]:
    token = _CURRENT_OPTIONS.set(options)
    try:
        yield options
    finally:
        _CURRENT_OPTIONS.reset(token)


@contextmanager
def use_read_options(
    *, encoding: str | None = None, sheet: str | None = None, decimal: str | None = None, date_order: str | None = None
) -> Iterator[ReadOptions]:
    """Apply `ReadOptions` to each file opened in the block. An argument of None keeps the enclosing block's value."""
    provided = {"encoding": encoding, "sheet": sheet, "decimal": decimal, "date_order": date_order}
    overrides: dict[str, Any] = {name: value for name, value in provided.items() if value is not None}
    with _activate_options(replace(get_read_options(), **overrides)) as options:
        yield options


def _iterate_with_options[Item](iterator: Iterator[Item], options: ReadOptions) -> Iterator[Item]:
    """Activate `options` while `iterator` advances, and never while its consumer runs."""
    while True:
        token = _CURRENT_OPTIONS.set(options)
        try:
            item = next(iterator)
        except StopIteration:
            return
        finally:
            _CURRENT_OPTIONS.reset(token)
        yield item


def accept_read_options[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Add the fields of `ReadOptions` to `function` as keyword arguments.

    If `function` returns an iterator, the iterator keeps the options of the call that created it.
    """

    @wraps(function)
    def call_with_options(*args: Any, **kwargs: Any) -> Result:
        with use_read_options(**{name: kwargs.pop(name, None) for name in OPTION_NAMES}) as options:
            result = function(*args, **kwargs)
        return cast(Result, _iterate_with_options(result, options)) if isinstance(result, Iterator) else result

    signature = inspect.signature(function)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=str | None)
        for name in OPTION_NAMES
    ]
    parameters = sorted([*signature.parameters.values(), *keywords], key=lambda parameter: parameter.kind)
    call_with_options.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call_with_options

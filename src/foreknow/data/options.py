"""Options declared as the fields of a frozen dataclass.

One declaration gives an option's validation, its command-line flag, its help text and its row in the manual. This
module imports no heavy library, so `--help` stays fast.
"""

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, cast, get_args, get_origin, get_type_hints

from foreknow.errors import DataError, format_flag, format_option, format_suggestion

type Names = str | Sequence[str]
"""One name or several. After validation the value is always a tuple."""

_MIN_SUGGESTION_SIMILARITY = 0.4
_TYPE_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a finite number", str: "a string"}


@dataclass(frozen=True, kw_only=True)
class Option:
    """The declaration of one option. `define_option` documents the fields."""

    help: str
    metavar: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    is_repeatable: bool = False
    is_path: bool = False
    has_flag: bool = True


def define_option[Value](
    default: Value,
    help: str,
    *,
    metavar: str | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    is_repeatable: bool = False,
    is_path: bool = False,
    has_flag: bool = True,
) -> Value:
    """Declare a field of an `Options` dataclass.

    A value is checked against the field's annotation if that is `bool`, `int`, `float`, `str`, a `Literal` or `Names`,
    alone or with None. A field with any other annotation holds input data or an object, which its reader checks.

    Args:
        default: The value if the caller gives none.
        help: One or two sentences for `--help` and the manual. If `default` is None, they say what happens instead.
        metavar: The placeholder for the value in `--help`, such as "FILE".
        minimum: The inclusive lower bound of a number.
        maximum: The inclusive upper bound of a number.
        above: The exclusive lower bound of a number.
        below: The exclusive upper bound of a number.
        is_repeatable: Whether the flag may be repeated to give a list. It is implied for `Names`.
        is_path: Whether the command line passes a `Path`, for options that take a string as literal content.
        has_flag: False for an option that only Python can give, such as a function.
    """
    option = Option(
        help=help,
        metavar=metavar,
        minimum=minimum,
        maximum=maximum,
        above=above,
        below=below,
        is_repeatable=is_repeatable,
        is_path=is_path,
        has_flag=has_flag,
    )
    return field(default=default, metadata={"option": option})


@dataclass(frozen=True)
class OptionField:
    """An option together with what its dataclass field declares."""

    name: str
    default: object
    value_type: object
    """`bool`, `int`, `float`, `str`, `Names`, or `object` for a value that is not checked."""
    choices: tuple[str, ...]
    option: Option

    @property
    def flag(self) -> str:
        return format_flag(self.name)

    def normalize_value(self, value: object) -> object:
        """Return `value` as the declared type, or raise `DataError`."""
        if self.value_type is object or (value is None and self.default is None):
            return value
        if self.value_type is Names:
            return self._normalize_names(value)
        if self.value_type is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        if self.choices and value not in self.choices:
            suggestion = format_suggestion(str(value), self.choices)
            raise self._build_error(f"one of {', '.join(self.choices)}", value, suggestion)
        value_type = cast(type, self.value_type)
        if not _has_type(value, value_type):
            raise self._build_error(_TYPE_DESCRIPTIONS[value_type], value)
        if value_type in (int, float):
            self._check_bounds(cast(float, value))
        return value_type(value)

    def _normalize_names(self, value: object) -> tuple[str, ...]:
        if isinstance(value, str | None):
            return () if value is None else (value,)
        names = tuple(value) if isinstance(value, Iterable) else None
        if names is None or not all(isinstance(name, str | Real) for name in names):
            raise self._build_error("a string or a list of strings", value)
        return tuple(map(str, names))

    def _check_bounds(self, value: float) -> None:
        bounds = (
            ("at least", self.option.minimum, operator.ge),
            ("above", self.option.above, operator.gt),
            ("at most", self.option.maximum, operator.le),
            ("below", self.option.below, operator.lt),
        )
        if not all(bound is None or holds(value, bound) for _, bound, holds in bounds):
            requirement = " and ".join(f"{phrase} {bound:,}" for phrase, bound, _ in bounds if bound is not None)
            raise self._build_error(requirement, value)

    def _build_error(self, requirement: str, value: object, hint: str = "") -> DataError:
        return DataError(f"{format_option(self.name)} must be {requirement}, got {value!r:.60}.{hint}")


def _has_type(value: object, value_type: type) -> bool:
    if value_type is int:
        return isinstance(value, Integral) and not isinstance(value, bool)
    if value_type is float:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return isinstance(value, value_type)


def get_option_fields(options_class: "type[Options]") -> dict[str, OptionField]:
    """Return the options of a dataclass by name, in the order of their declaration."""
    return _inspect_fields(cast(type, options_class))


@cache
def _inspect_fields(options_class: type) -> dict[str, OptionField]:
    annotations = get_type_hints(options_class)
    option_fields = {}
    for declared in fields(options_class):
        annotation = annotations[declared.name]
        members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        value_type, *other_types = (member for member in members if member is not NoneType)
        choices = get_args(value_type) if get_origin(value_type) is Literal else ()
        if choices:
            value_type = str
        elif other_types or value_type not in (*_TYPE_DESCRIPTIONS, Names):
            value_type = object
        option = declared.metadata["option"]
        option_fields[declared.name] = OptionField(declared.name, declared.default, value_type, choices, option)
    return option_fields


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of dataclasses whose fields are declared with `define_option`. Construction validates every field."""

    def __post_init__(self) -> None:
        for name, option_field in get_option_fields(type(self)).items():
            object.__setattr__(self, name, option_field.normalize_value(getattr(self, name)))

    @classmethod
    def from_options(cls, options: Mapping[str, Any], owner: str, other_names: Iterable[str] = ()) -> Self:
        """Build an instance from a caller's keywords. A value of None selects the default.

        Args:
            options: The keywords and their values.
            owner: What takes these options, for messages, such as "the task 'tag'".
            other_names: Further keywords that the caller accepts, which may be suggested for a misspelled one.
        """
        names = get_option_fields(cls)
        for name in options:
            if name not in names:
                suggestion = format_suggestion(name, [*names, *other_names], _MIN_SUGGESTION_SIMILARITY)
                raise DataError(f"Unknown option {name!r} for {owner}.{suggestion}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def get_checked_values(self) -> dict[str, object]:
        """Return the options that are scalars or names, leaving out input data and objects."""
        option_fields = get_option_fields(type(self)).values()
        return {entry.name: getattr(self, entry.name) for entry in option_fields if entry.value_type is not object}

"""Numbers and amounts as people write them. The format of a column is inferred from all of its cells, and no others."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from numbers import Number
from typing import Any, NamedTuple

from foreknow.data.cells import MISSING_VALUE_SPELLINGS, NumericText, is_number, to_number, to_text
from foreknow.errors import format_option

MAX_NUMBER_LENGTH = 64
_SPACING = " \u00a0\u202f\u2009'’"
"""Thousands separators that are never decimal separators."""
_AMOUNT = re.compile(
    rf"(?P<prefix>[^\d,]*?)(?P<digits>[.,]?\d(?:[\d.,{_SPACING}]*\d)?)(?P<exponent>[eE][-+]?\d+)?(?P<suffix>\D*)"
)
_DIGITS = {
    # Groups of three digits, or the Indian grouping 12,34,567.
    decimal: re.compile(
        rf"(?:[1-9]\d{{0,2}}([{group}{_SPACING}])\d{{3}}(?:\1\d{{3}})*|{extra}\d*)(?:[{decimal}]\d+)?", re.ASCII
    )
    for decimal, group, extra in ((".", ",", r"[1-9]\d?(?:,\d\d)+,\d{3}|"), (",", ".", ""))
}
_TO_PLAIN = {
    ".": str.maketrans("−", "-", "," + _SPACING),
    ",": str.maketrans("−,", "-.", "." + _SPACING),
}
_SIGNS = {"": 1, "+": 1, "-": -1, "−": -1, "–": -1, "()": -1}
_EXPONENTS = {"%": -2, "‰": -3}
_BLANK_SPELLINGS = (
    MISSING_VALUE_SPELLINGS
    | {convert_case(blank) for blank in MISSING_VALUE_SPELLINGS for convert_case in (str.upper, str.title)}
    | {"NaN"}
)
_LEADING_ZERO = re.compile(rb"0(?<![\d.,]0)")
_TO_SHAPE = bytes.maketrans(b"\x010123456789", b"01111111111")
_NUMBER_SHAPE = re.compile(r"\D{0,8}+\d[\d\W]*+(?:[eE][-+]?\d++)?\D{0,8}+$")
"""Matches every amount, and rejects most text faster than `_parse_readings`."""


@cache
def _get_currency_names() -> frozenset[str]:
    """Return the ISO 4217 codes, and the symbols that CLDR gives to the currencies of European locales."""
    from babel import Locale
    from babel.numbers import get_currency_symbol, get_territory_currencies, list_currencies

    locales = map(Locale.parse, ("cs_CZ", "da_DK", "hu_HU", "pl_PL", "sv_SE"))
    symbols = {
        get_currency_symbol(currency, locale)
        for locale in locales
        for currency in get_territory_currencies(str(locale.territory))
    }
    return frozenset(list_currencies() | symbols)


def _is_currency(unit: str) -> bool:
    """Return whether `unit` is a currency sign with an optional country prefix (`US$`), a code or a local symbol."""
    if len(unit) <= 3 and unicodedata.category(unit[-1]) == "Sc":
        return len(unit) == 1 or unit[:-1].isupper()
    return 2 <= len(unit) <= 3 and unit.rstrip(".").isalpha() and unit in _get_currency_names()


@lru_cache(1024)
def _parse_affixes(prefix: str, suffix: str) -> tuple[int, int] | None:
    """Return the sign and the power of ten that surround the digits, or None if this text is not part of an amount."""
    affixes = "".join((prefix + suffix).split())
    unit = affixes.strip("+-−–()")
    sign = _SIGNS.get(affixes.replace(unit, ""))
    if sign is None or ")" in prefix or "(" in suffix or "+" in suffix:
        return None
    if unit and unit not in _EXPONENTS and not _is_currency(unit):
        return None
    return sign, _EXPONENTS.get(unit, 0)


class _Readings(NamedTuple):
    """The value of a cell under each decimal separator. None means that the cell is invalid under that separator."""

    point: float | None
    comma: float | None
    is_unaffixed: bool
    """Whether the cell has no affix other than a leading sign."""


def _parse_readings(text: str) -> _Readings | None:
    if len(text := text.strip()) > MAX_NUMBER_LENGTH:
        return None
    match = _AMOUNT.fullmatch(unicodedata.normalize("NFKC", text) if not text.isascii() else text)
    if match is None or (affixes := _parse_affixes(match["prefix"], match["suffix"])) is None:
        return None
    if match["prefix"][-2:-1].isalpha() and match["prefix"][-1] == "-" and match["digits"].isdigit():
        return None  # An identifier, such as USD-12. Swiss amounts, such as CHF-12.50, have decimals.
    sign, scale = affixes
    exponent = scale + int((match["exponent"] or "e0")[1:])
    point, comma = (
        sign * float(f"{match['digits'].translate(_TO_PLAIN[decimal])}e{exponent}")
        if pattern.fullmatch(match["digits"])
        else None
        for decimal, pattern in _DIGITS.items()
    )
    if point is None and comma is None:
        return None
    is_unaffixed = match["prefix"] in ("", "+", "-", "−") and not match["suffix"] and not re.search("[，．]", text)
    return _Readings(point, comma, is_unaffixed)


def is_amount(cell: object) -> bool:
    """Return whether `cell` is a number or an amount under either decimal separator."""
    return _parse_readings(to_text(cell)) is not None


class _Evidence(NamedTuple):
    required_separator: str
    """The only decimal separator under which the cell is valid, if there is only one."""
    ambiguous_separator: str
    """The separator in the cell that could be a decimal or a thousands separator, if there is one."""
    is_plain: bool
    is_unaffixed: bool


@lru_cache(4096)
def _classify_shape(shape: str) -> _Evidence | None:
    if (readings := _parse_readings(shape)) is None:
        return None
    if readings.point is None:
        return _Evidence(",", "", False, readings.is_unaffixed)
    is_plain = readings.point == to_number(shape)
    if readings.comma is None:
        return _Evidence(".", "", is_plain, readings.is_unaffixed)
    ambiguous_separator = "" if readings.point == readings.comma else "," if "," in shape else "."
    return _Evidence("", ambiguous_separator, is_plain, readings.is_unaffixed)


@dataclass(frozen=True)
class NumberFormat:
    """How the numbers of one column are written."""

    decimal: str | None = "."
    """The decimal separator, or None if the column's cells do not determine it."""
    is_plain: bool = False
    """Whether `to_number` already gives the value of every cell."""
    is_unaffixed: bool = False
    """Whether every filled cell is digits and separators, so that rewriting it as `1234.5` loses nothing."""

    def convert_cells(self, cells: Sequence[str], describe_cell: Callable[[int], str]) -> Sequence[str]:
        """Return `cells` in a form whose value `to_number` gives. `describe_cell` names the cell at an index."""
        if self.is_plain or not cells:
            return cells
        if self.is_unaffixed and self.decimal:
            return "\0".join(cells).translate(_TO_PLAIN[self.decimal]).split("\0")
        converted = list(cells)
        for index, cell in enumerate(cells):
            if (readings := _parse_readings(cell)) is None:
                continue
            if (value := self._select_value(readings)) is not None:
                converted[index] = NumericText.from_value(cell, value)
            elif self.decimal is None:
                converted[index] = NumericText.from_error(
                    cell,
                    f"{describe_cell(index)} could have a decimal {'comma' if ',' in cell else 'point'} or grouped "
                    "thousands, and the rest of the column does not determine which. Set the decimal separator with "
                    f"{format_option('decimal', '.')} or {format_option('decimal', ',')}",
                )
        return converted

    def convert_typed_cells(self, cells: Sequence[Any], describe_cell: Callable[[int], str]) -> Sequence[Any]:
        """Apply `convert_cells` to the plain strings in `cells`."""
        texts = self.convert_cells([cell if type(cell) is str else "" for cell in cells], describe_cell)
        return [text if type(cell) is str else cell for cell, text in zip(cells, texts)]

    def _select_value(self, readings: _Readings) -> float | None:
        if self.decimal is None:
            return readings.point if readings.comma in (None, readings.point) else None
        return readings.point if self.decimal == "." else readings.comma


class NumberScanner:
    """Accumulates the evidence that a column's cells give about its `NumberFormat`, in constant memory."""

    def __init__(self) -> None:
        self.number_count = 0
        self.text_count = 0
        self._required_separators: set[str] = set()
        self._ambiguous_separators: set[str] = set()
        self._is_plain = True
        self._is_unaffixed = True

    def add_cells(self, cells: Sequence[str]) -> None:
        if cells and not _NUMBER_SHAPE.match(cells[0]):  # Probably a column of text, whose shapes would all differ.
            joined = "".join(cells)
            may_have_digits = not joined.isascii() or any(map(joined.__contains__, "0123456789"))
            candidates = list(filter(_NUMBER_SHAPE.match, cells)) if may_have_digits else []
            text_count = len(cells) - len(candidates) - sum(map(_BLANK_SPELLINGS.__contains__, cells))
            self.text_count += text_count
            self._is_unaffixed &= not text_count
            cells = candidates
        if not cells:
            return
        text = "\0".join(cells).encode(errors="replace")
        # Integers are no evidence of a format, and plain fractions add none once a decimal point is established.
        symbols = text.translate(None, b"0123456789")
        if not symbols.translate(None, b"\0.-" if "." in self._required_separators else b"\0") and b".." not in symbols:
            self.number_count += len(cells) - cells.count("")
            return
        # Cells that differ only in their digits give the same evidence, so each such shape is parsed once.
        shapes = _LEADING_ZERO.sub(b"\x01", text).translate(_TO_SHAPE).decode()
        for shape, count in Counter(shapes.split("\0")).items():
            if not _NUMBER_SHAPE.match(shape) or (evidence := _classify_shape(shape)) is None:
                is_text = shape not in _BLANK_SPELLINGS
                self.text_count += count * is_text
                self._is_unaffixed &= not is_text
                continue
            self.number_count += count
            self._is_unaffixed &= evidence.is_unaffixed
            self._is_plain &= evidence.is_plain
            self._required_separators.update(evidence.required_separator)
            self._ambiguous_separators.update(evidence.ambiguous_separator)

    def add_typed_cells(self, cells: Sequence[object]) -> None:
        """Add cells of any type. Only plain strings are evidence of a format."""
        type_counts = Counter(map(type, cells))
        if type_counts.pop(str, 0):
            self.add_cells([cell for cell in cells if type(cell) is str])
        self.number_count += sum(count for kind, count in type_counts.items() if issubclass(kind, Number | str))

    def infer_format(self, decimal: str | None = None, conventional: str = "") -> NumberFormat | None:
        """Return the format of the cells added so far, or None if they are mostly text.

        Args:
            decimal: The separator to use if the cells do not determine one.
            conventional: The separators that have their English meaning by the convention of the file's format:
                "." if `1.025` is a fraction, and "," if `1,025` is an integer.
        """
        if not self.number_count or self.text_count > self.number_count:
            return None
        is_consistent = len(self._required_separators) < 2
        if len(self._required_separators) == 1:
            (decimal,) = self._required_separators
        elif decimal is None and is_consistent and self._ambiguous_separators <= set(conventional):
            decimal = "."
        return NumberFormat(decimal, self._is_plain and decimal == ".", self._is_unaffixed and is_consistent)


def infer_number_format(cells: Iterable[object]) -> NumberFormat | None:
    """Return the format of a column of numbers or amounts, or None if it is mostly text or entirely blank."""
    scanner = NumberScanner()
    scanner.add_typed_cells(
        [cell if isinstance(cell, str) or is_number(to_text(cell)) else to_text(cell) for cell in cells]
    )
    return scanner.infer_format(conventional=".,")


def parse_number(cell: object, number_format: NumberFormat) -> float | None:
    """Return the value of `cell`: NaN if it is missing, and None if it is not a number in `number_format`.

    Raises:
        DataError: If the value depends on a decimal separator that the column does not determine.
    """
    if type(cell) is not str:
        return to_number(to_text(cell))
    text = cell.strip()
    return to_number(NumberFormat(number_format.decimal).convert_cells([text], lambda _: repr(text))[0])

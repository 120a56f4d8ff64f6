"""The number format of a column follows from all of its cells, and from no other column."""

import math
import random
from decimal import Decimal

import pytest
from babel.numbers import format_currency, format_decimal, format_percent

from foreknow.data.cells import escape_spreadsheet_formula, to_number
from foreknow.errors import DataError
from foreknow.io.columns import read_table
from foreknow.io.examples import read_examples
from foreknow.io.numbers import infer_number_format, parse_number
from foreknow.io.options import use_read_options

LOCALE_CURRENCIES = {"en_US": "USD", "de_DE": "EUR", "fr_FR": "EUR", "de_CH": "CHF", "en_IN": "INR", "pt_BR": "BRL"}
LOCALE_CURRENCIES |= {"pl_PL": "PLN", "sv_SE": "SEK", "nl_NL": "EUR"}


def write_column(tmp_path, cells, separator=";", other="1,2"):
    path = tmp_path / "table.csv"
    path.write_text(f"x{separator}y\n" + "".join(f'"{cell}"{separator}"{other}"\n' for cell in cells), "utf-8")
    return path


@pytest.mark.parametrize("locale", LOCALE_CURRENCIES)
def test_numbers_that_babel_formats_are_read_back(tmp_path, locale):
    rng = random.Random(0)
    values = [Decimal(rng.randint(-(10 ** rng.randint(1, 10)), 10 ** rng.randint(1, 10))) / 100 for _ in range(40)]
    for format_value in (
        lambda value: format_decimal(value, locale=locale),
        lambda value: format_currency(value, LOCALE_CURRENCIES[locale], locale=locale),
        lambda value: format_currency(value, LOCALE_CURRENCIES[locale], locale=locale, format_type="accounting"),
        lambda value: format_percent(value, locale=locale, group_separator=False),
    ):
        table = read_table(write_column(tmp_path, map(format_value, values)))
        assert table.parse_numbers("x").tolist() == list(map(float, values))


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1.025", "1.125", "250"], ",", [1.025, 1.125, 250]),
        (["1,025", "250"], ",", [1025, 250]),
        (["1.025", "250"], "\t", [1.025, 250]),
        (["52.000", "0.125"], ";", [52, 0.125]),
        (["52.000", "1.000.000"], ";", [52000, 1e6]),
        (["52.000"] * 5000 + ["1,5"], ";", [52000] * 5000 + [1.5]),
        (["1.025"] * 5000 + ["2.000,5"], ",", [1025] * 5000 + [2000.5]),
        (["7"] * 5000 + ["1,234.5"], ",", [7] * 5000 + [1234.5]),
        (["$1,250.00", "(30)", "12%", "USD 5"], ",", [1250, -30, 0.12, 5]),
        (["1.250,00 €", "1.250 €", "n/a"], ";", [1250, 1250, math.nan]),
    ],
)
def test_a_column_determines_its_format(tmp_path, cells, separator, expected):
    values = read_table(write_column(tmp_path, cells, separator)).parse_numbers("x")
    assert values.tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "separator", "grouped_decimal"),
    [
        (["7", "52.000"], ";", ","),
        (["7", "52,000"], ";", "."),
        (["7", "52,000"], "\t", "."),
        (["7", "$52.000"], ";", ","),
    ],
)
def test_an_ambiguous_number_is_an_error_only_if_it_is_used(tmp_path, cells, separator, grouped_decimal):
    path = write_column(tmp_path, cells, separator)
    assert [escape_spreadsheet_formula(example.values["x"]) for example in read_examples(path, ())] == cells
    table = read_table(path)
    assert table.is_numeric("x")
    assert table.parse_numbers("y").tolist() == [1.2, 1.2]
    with pytest.raises(DataError, match=r"line 3: '.?52.000' in 'x' could have a decimal .* decimal="):
        table.parse_numbers("x")
    with use_read_options(decimal=grouped_decimal):
        assert read_table(path).parse_numbers("x").tolist() == [7, 52000]


def test_a_column_that_mixes_separators_is_an_error(tmp_path):
    with pytest.raises(DataError, match="line 3: '2,5'"):
        read_table(write_column(tmp_path, ["1.5", "2,5"])).parse_numbers("x")


def test_labels_and_amounts_keep_their_text(tmp_path):
    labels = ["1,5", "01", "1.000", "NA"]
    assert [example.values["x"] for example in read_examples(write_column(tmp_path, labels), (), ["x"])] == labels
    (example,) = read_examples(write_column(tmp_path, ["1.250,00 €"]), ())
    assert example.values["x"] == "1.250,00 €"
    assert to_number(example.values["x"].strip()) == 1250


@pytest.mark.parametrize("text", ["1.2.3", "10.0.0.1", "2024-01-31", "12:30", "A12", "USD-12", "12 kg", "1,2,3"])
def test_identifiers_are_not_numbers(text):
    assert infer_number_format([text]) is None


def test_a_column_in_memory_has_a_format():
    cells = ["1.250,50", "2.000", 1.025, ""]
    number_format = infer_number_format(cells)
    values = [parse_number(cell, number_format) for cell in cells]
    assert values == pytest.approx([1250.5, 2000, 1.025, math.nan], nan_ok=True)

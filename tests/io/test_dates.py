"""Date formats are inferred per column, and agree with the standard library."""

import datetime
import random

import numpy as np
import pandas as pd
import pytest

from foreknow.errors import DataError
from foreknow.io.dates import AmbiguousDateError, infer_date_format, parse_date, parse_dates
from foreknow.io.options import use_read_options

MOMENTS = [datetime.datetime(2023, 12, 9, 22, 5, 7) + datetime.timedelta(days=3 * i, hours=5 * i) for i in range(30)]


def parse_column(cells):
    return parse_dates(cells, infer_date_format(cells, "when", required=True)).tolist()


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%d", "%Y%m%d", "%Y%m%d%H%M", "%Y%m%dT%H%M%S", "%Y/%m/%d %I:%M %p", "%Y.%m.%d", "%Y年%m月%d日"),
        *("%d/%m/%Y", "%m/%d/%y %I:%M:%S%p", "%d.%m.%Y %H:%M:%S,5", "%d. %m. %Y", "%d-%b-%y", "%A, %B %d, %Y"),
        *("%a, %d %b %Y %H:%M:%S", "%b %Y", "%m/%Y", "%Y-%m"),
    ],
)
def test_formats_agree_with_strptime(pattern):
    texts = [moment.strftime(pattern) for moment in MOMENTS]
    expected = [datetime.datetime.strptime(text, pattern).replace(tzinfo=datetime.UTC).timestamp() for text in texts]
    assert parse_column(texts) == [seconds + 0.5 * pattern.endswith(",5") for seconds in expected]
    assert parse_date(texts[3], infer_date_format(texts, "when")) == parse_column(texts)[3]


def test_typed_cells_and_missing_values():
    expected = [moment.replace(tzinfo=datetime.UTC).timestamp() for moment in MOMENTS]
    for cells in (MOMENTS, pd.Series(MOMENTS), np.array(MOMENTS, dtype="datetime64[ns]")):
        assert parse_column(cells) == expected
    assert np.isnan(parse_column([MOMENTS[0], None, pd.NaT, "n/a", np.nan])[1:]).all()
    assert parse_column([20231231, 20240101.0]) == parse_column([datetime.date(2023, 12, 31), "2024-01-01"])
    assert parse_date(MOMENTS[0], infer_date_format(["31/12/2023"], "when")) == expected[0]


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-31T01:30:00+01:00", "2024-03-31T03:30:00+02:00"],
        ["27.10.2024 02:30 CEST", "27.10.2024 02:30 CET"],
        ["Nov 3, 2024 1:30 AM -0400", "Nov 3, 2024 1:30 AM EST"],
        ["11:30 AM", "12:30 pm"],
        ["23:30:00", "24:30:00"],
    ],
)
def test_one_hour_elapses(cells):
    assert np.diff(parse_column(cells)) == [3600]


@pytest.mark.parametrize("cells", [["2023"], ["2023.01"], ["1.2023"], ["now"], ["May"], ["12345678"], [""], ["1-2"]])
def test_other_columns_have_no_format(cells):
    assert infer_date_format(cells, "when") is None


def test_errors_name_the_cell():
    with pytest.raises(AmbiguousDateError, match="row 1: '01/02/2024' in 'when' .* `date_order` to dmy or mdy"):
        infer_date_format(["01/01/2024", "01/02/2024"], "when", "row {}".format)
    with pytest.raises(AmbiguousDateError, match="dmy or ymd"):
        infer_date_format(["24-01-15", "24-01-16"], "when")
    with pytest.raises(DataError, match="row 2: '02/14/2024'"):
        infer_date_format(["13/02/2024", "", "02/14/2024"], "when", "row {}".format, required=True)


def test_corrupted_cells_parse_or_are_nan():
    generator = random.Random(0)
    texts = []
    for _ in range(500):
        characters = list(generator.choice(["2024-03-31T01:30:00+01:00", "31/12/2023 1:30 PM", "99:59:59.5"]))
        characters[generator.randrange(len(characters))] = generator.choice(["", "9" * 12, *"09:-+ TZ/.\0é"])
        texts.append("".join(characters))
    for date_format in ("ISO8601", "%d %m %Y", "time"):
        seconds = parse_dates(texts, date_format)
        assert np.isfinite(seconds).any() and np.isnan(seconds).any() and not np.isinf(seconds).any()


@pytest.mark.parametrize(("order", "expected"), [("dmy", "2003-02-01"), ("mdy", "2003-01-02"), ("ymd", "2001-02-03")])
def test_date_order_resolves_ambiguity(order, expected):
    with use_read_options(date_order=order):
        assert parse_column(["01/02/03"]) == parse_column([expected])

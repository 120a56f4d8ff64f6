"""Headers, rows that are not data, workbooks, records and encodings."""

import datetime
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from foreknow.data.cells import to_number, to_text
from foreknow.errors import DataError, ForeknowWarning
from foreknow.io.columns import read_chunks, read_table
from foreknow.io.delimited import read_rows
from foreknow.io.examples import read_examples
from foreknow.io.options import accept_read_options, get_read_options, use_read_options
from foreknow.io.text import read_text


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write_file(content, name="table.csv", encoding="utf-8"):
    with open(name, "w", encoding=encoding) as file:
        file.write(content)
    return name


def write_workbook(sheets, merged=(), name="book.xlsx"):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell_range in merged:
            sheet.merge_cells(cell_range)
    workbook.save(name)
    return name


def read_cells(data, expected=("text", "label")):
    """Return the header and the rows."""
    examples = read_examples(data, expected, ["text", "label"])
    return [examples.columns, *([to_text(cell) for cell in example.values.values()] for example in examples)]


@pytest.mark.parametrize(
    "title",
    ["Reviews\n", "Reviews,\n,\n", "Reviews, as of May\n\n", "Reviews, as of May\n", "Reviews\nExported, May\n\n"],
)
def test_titles_are_skipped(title):
    assert read_cells(write_file(f"{title}text,label\ngood,a\nbad,b\n")) == [
        ["text", "label"],
        ["good", "a"],
        ["bad", "b"],
    ]


def test_padded_metadata_is_skipped_without_expected_names():
    path = write_file("Exported:,2024-01-31,,\n,,Survey,\nname,2022,2023,2024\nann,1,2,3\nbob,4,5,6\n")
    assert read_cells(path, ())[:2] == [["name", "2022", "2023", "2024"], ["ann", "1", "2", "3"]]


@pytest.mark.parametrize("index", range(4))
def test_a_data_row_with_a_column_name_is_not_the_header(index):
    rows = [["good", "a"], ["bad", "b"], ["fine", "a"]]
    rows.insert(index, ["text", "b"])
    rows.insert(0, ["review", "verdict"])
    assert read_cells(write_file("".join(",".join(row) + "\n" for row in rows))) == rows


def test_a_header_may_leave_columns_unnamed():
    assert read_cells(write_file("a,b,\n1,2,x\n3,4,y\n"), ()) == [["a", "b"], ["1", "2"], ["3", "4"]]
    assert read_cells(write_file(",a\n0,x\n1,y\n"), ()) == [["a"], ["x"], ["y"]]


def test_decimal_commas_do_not_make_the_comma_the_separator():
    assert read_cells(write_file("a;b\n1,5;2,5\n3,5;4,5\n"), ()) == [["a", "b"], ["1.5", "2.5"], ["3.5", "4.5"]]
    assert read_cells(write_file("a\n1,5\n3,5\n"), ()) == [["a"], ["1.5"], ["3.5"]]


def test_a_quoted_line_break_far_into_a_tsv_stays_in_its_cell():
    path = write_file("label\ttext\n" + "a\tplain\n" * 1500 + 'b\t"two\nlines"\nc\t"open\nd\tlast\n', "t.tsv")
    assert read_cells(path)[-3:] == [["b", "two\nlines"], ["c", '"open'], ["d", "last"]]


BODY = "ann,10,1.5,a\nbob,20,2.5,b\ncy,35,3,a\n"


@pytest.mark.parametrize(
    "body",
    [
        ",kg,m,\n" + BODY,
        "[-],[kg],[m],[-]\n" + BODY,
        BODY + "Total,65,7,\n",
        BODY + ",,,\nGrand total:,65,,\n",
        BODY + "Yhteensä,65,7,\n",
        BODY + ",65,7,\n",
        BODY + "Total,65,7,\nAverage,21.7,2.3,\n",
        BODY.replace("cy", "Subtotal,30,4,\ncy") + "Total,65,7,\n",
        BODY.replace("cy", "name,weight,height,label\ncy"),
        ",,,\n" + BODY + ",,,\n,,,\n",
    ],
)
def test_units_totals_and_blank_rows_are_not_examples(body):
    header = "name,weight,height,label\n"
    assert read_cells(write_file(header + body)) == read_cells(write_file(header + BODY, "clean.csv"))


def test_units_and_a_total_are_skipped_in_a_long_table():
    path = write_file("t,x\ns,m\n" + "".join(f"{index},2\n" for index in range(1000)) + "Total,2000\n")
    assert read_table(path).parse_numbers("t").tolist() == list(range(1000))


def test_a_total_in_a_numeric_column_is_skipped():
    assert read_table(write_file("t,x\ns,m\n1,5\n2,6\nTotal,11\n")).parse_numbers("x").tolist() == [5, 6]


@pytest.mark.parametrize("row", ["Total,90,2,energy", "dee,65,7,b", "dee,36,7,", "total refund please,5,1,"])
def test_data_that_resembles_a_total_is_preserved(row):
    assert read_cells(write_file(f"name,weight,height,label\n{BODY}{row}\n"))[-1] == row.split(",")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,weight,height,label\nperson,kg,m,class\n" + BODY, "line 2: .* units"),
        ("name,weight\nann,10\nbob,20\nTotal,99\n", "line 4: .* not the sums"),
    ],
)
def test_an_ambiguous_summary_row_is_an_error(content, message):
    with pytest.raises(DataError, match=message):
        read_cells(write_file(content))


def test_typed_cells_are_not_parsed_again():
    day = datetime.datetime(2024, 2, 1, 8, 30)
    rows = [["weight", "shelves", "day"], [1.025, "1,2", day], ["2.000,5", 3, day], [250, 4, day]]
    with use_read_options(decimal=","):
        table = read_table(write_workbook({"Stock": rows}))
        assert read_table(write_file('{"x": 1.025}\n{"x": "2,5"}\n', "t.jsonl")).parse_numbers("x").tolist() == [
            1.025,
            2.5,
        ]
        frame = pd.DataFrame({"x": [1.025, "2,5"]})
        assert read_table(frame).parse_numbers("x").tolist() == [1.025, 2.5]
        assert [to_number(to_text(example.values["x"])) for example in read_examples(frame, ())] == [1.025, 2.5]
    assert table.parse_numbers("weight").tolist() == [1.025, 2000.5, 250]
    assert table.cells["day"][0] == day


def test_sheets_with_the_same_header_are_one_table():
    path = write_workbook(
        {"May": [["text", "label"], ["x", "a"]], "Empty": [], "June": [["June"], ["Label", "Text"], ["b", "y"]]}
    )
    assert read_cells(path) == [["text", "label"], ["x", "a"], ["y", "b"]]
    assert [cells for _, cells in read_rows(path, 2)] == read_cells(path)
    assert list(read_examples(path, ()))[-1].source_location == "book.xlsx, line 3 of sheet 'June'"


def test_sheets_with_different_headers_need_the_sheet_option():
    path = write_workbook({"Notes": [["note", "by"], ["hi", "ann"]], "Data": [["text", "label"], ["x", "a"]]})
    with pytest.raises(DataError, match="different headers.*`sheet`.*'Notes', 'Data'"):
        read_cells(path)
    with use_read_options(sheet="data"):
        assert read_cells(path) == [["text", "label"], ["x", "a"]]
    with use_read_options(sheet="Dta"):
        with pytest.raises(DataError, match="Did you mean 'Data'"):
            read_cells(path)
        with pytest.warns(ForeknowWarning, match="its only sheet"):
            assert read_cells(write_workbook({"Only": [["text"], ["x"]]})) == [["text"], ["x"]]


def test_merged_cells_give_their_value_to_each_row():
    rows = [["Tickets"], ["label", "Size", None, "text"], [None, "w", "h"], ["a", 1, 2, "x"], [None, 3, None, "y"]]
    path = write_workbook({"S": [*rows, [None, 5, 6, "z"]]}, ["A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A5", "B5:C5"])
    assert read_cells(path) == [
        ["label", "w", "h", "text"],
        ["a", "1", "2", "x"],
        ["a", "3", "3", "y"],
        ["", "5", "6", "z"],
    ]


def test_merged_cells_of_an_opendocument_sheet():
    def create_cell(text, attributes=""):
        return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'

    rows = [
        create_cell("label") + create_cell("text"),
        create_cell("a", 'table:number-rows-spanned="2"') + create_cell("x"),
        "<table:covered-table-cell/>" + create_cell("y"),
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile("book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="S">'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert read_cells("book.ods") == [["label", "text"], ["a", "x"], ["a", "y"]]


def test_a_json_key_that_first_appears_late_is_a_column():
    records = [{"text": "a"}] * 1500 + [{"text": "b", "Label": "late"}]
    rows = read_cells(write_file("\n".join(map(json.dumps, records)), "t.jsonl"))
    assert [rows[0], rows[1], rows[-1]] == [["text", "label"], ["a", ""], ["b", "late"]]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Paczka nie dotarła i proszę o zwrot pieniędzy"),
        ("cp1250", "Děkuji za zboží které přišlo včas"),
        ("mac_roman", "La crème brûlée était très bonne"),
        ("cp1251", "Посылка не пришла"),
        ("shift_jis", "荷物が届きません"),
        ("gbk", "包裹还没有到"),
        ("euc_kr", "택배가 안 왔어요"),
        ("cp1252", "It’s 25 °C and costs €12"),
        ("cp1252", "José Müller"),
        ("utf-16-le", "Łódź"),
        ("utf-8", "Zoë\0"),
    ],
)
def test_encodings_are_detected(encoding, text):
    path = write_file(f"text,label\n{text},billing\nthe parcel is late,shipping\n", encoding=encoding)
    assert read_cells(path)[1] == [text, "billing"]


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "да"), ("shift_jis", "東京"), ("cp1250", "Łódź")])
def test_an_uncertain_encoding_needs_the_encoding_option(encoding, text):
    path = write_file(f"text,label\n{text},billing\nthe parcel is late,shipping\n", encoding=encoding)
    with pytest.raises(DataError, match="`encoding`"):
        read_cells(path)
    with use_read_options(encoding=encoding):
        assert read_cells(path)[1][0] == text
        assert read_text(write_file(text, "utf8.rules")) == text


def test_a_stream_keeps_the_options_that_it_was_opened_with():
    @accept_read_options
    def stream_numbers(path):
        for example in read_examples(path, ()):
            yield to_number(example.values["x"])

    path = write_file("x;y\n52.000;a\n1.500;b\n")
    grouped = stream_numbers(path, decimal=",")
    fractional = stream_numbers(path, decimal=".")
    assert next(grouped) == 52000
    assert get_read_options().decimal is None
    assert list(fractional) == [52, 1.5]
    assert list(grouped) == [1500]
    with use_read_options(decimal=","):
        examples = read_examples(path, ())
    assert next(iter(examples)).values["x"] == "52000"


@pytest.mark.parametrize("options", [{"decimal": ";"}, {"encoding": "rot13"}, {"date_order": "ydm"}, {"sheet": 0}])
def test_invalid_options_are_refused(options):
    with pytest.raises(DataError, match=next(iter(options))), use_read_options(**options):
        pass


@pytest.mark.parametrize(
    ("header", "expected_columns", "time_column"),
    [
        ("time,T", ["t"], "time"),
        ("T (K),Time (s)", ["t", "T"], "Time (s)"),
        ("T,t", ["t"], "t"),
        ("T,x", ["t", "T"], None),
        ("elapsed,T", ["t"], None),
        ("T,x", ["t"], "t"),
        ("X,T", ["t", "x"], "t"),
    ],
)
def test_temperature_is_not_taken_for_time(header, expected_columns, time_column):
    path = write_file(f"{header}\n0,80\n1,77\n")
    for table in (read_table(path, expected_columns), next(read_chunks(path, expected_columns, "t"))):
        column = table.resolve_time_column("t")
        assert (column if column in table.cells else None) == time_column

"""A table as people save it gives the clean table's rows, or a message that names the cause."""

import gzip

import pandas as pd
import pytest

from foreknow.data.cells import to_number
from foreknow.errors import DataError
from foreknow.io.examples import read_examples

CLEAN = 'text,price,label\n"Café, très bon",1234.5,NA\nplain,0.25,01\n"say ""hi""",,1.0\n'
ROWS = [
    {"text": "Café, très bon", "price": "1234.5", "label": "NA"},
    {"text": "plain", "price": "0.25", "label": "01"},
    {"text": 'say "hi"', "price": "", "label": "1.0"},
]
SEMICOLONS = 'text;price;label\nCafé, très bon;1.234,5;NA\nplain;0,25;01\n"say ""hi""";;1.0\n'
VARIANTS = {
    "clean.csv": CLEAN.encode(),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "unicode.csv": CLEAN.encode("utf-16"),
    "packed.CSV.gz": gzip.compress(CLEAN.encode()),
    "header.csv": CLEAN.replace("text,price,label", " Text , PRICE,Label").encode(),
    "title.csv": f"Prices, as of May\n,,\nExported by hand,,\n\n{CLEAN}\n,,\n".encode(),
    "thousands.csv": CLEAN.replace("1234.5", '"1,234.5"').encode(),
    "trailing.csv": CLEAN.replace("\n", ",\n").encode(),
    "german.csv": f"sep=;\n{SEMICOLONS}".encode("cp1252"),
    "raw.tsv": 'text\tprice\tlabel\nCafé, très bon\t1234.5\tNA\nplain\t0.25\t01\nsay "hi"\t\t1.0\n'.encode(),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [example.values for example in read_examples(tmp_path / name, ["text", "price", "label"], ["text", "label"])]


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_rows(tmp_path, name):
    assert read(tmp_path, name, VARIANTS[name]) == ROWS


def test_one_column_of_sentences_keeps_its_commas_and_quotes(tmp_path):
    content = 'text\nslow, dull, long\n"quoted, ""twice""\nover"\n"Go" he said; no\n'
    assert [row["text"] for row in read(tmp_path, "one.csv", content)] == [
        "slow, dull, long",
        'quoted, "twice"\nover',
        '"Go" he said; no',
    ]


def test_a_lone_quotation_mark_in_a_tsv_swallows_nothing(tmp_path):
    assert [row["text"] for row in read(tmp_path, "q.tsv", 'text\tlabel\n"open\ta\nclose"\tb\n')] == ['"open', 'close"']


def test_an_encoding_is_told_from_the_whole_of_a_large_file(tmp_path):
    rows = read(
        tmp_path, "late.csv", ("text,label\n" + f"{'plain words ' * 50},a\n" * 9000 + "café,b\n").encode("cp1252")
    )
    assert rows[-1]["text"] == "café"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\na,b\nc,d,e\nf,g\n", "line 3: this row has 3 cells"),
        ("t.csv", 'text,label\n"a\nb",c\nd\n', "line 4: this row has 1 cell"),
        ("t.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: a quoted cell is not closed"),
        ("t.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("t.csv", "1,2\n3,4\n", "header row is missing"),
        ("t.csv", "\n\n", "is empty"),
        ("t.csv.gz", "not gzip", "Cannot read"),
        ("t.jsonl", '{"text": "a"}\n\n{"text": }\n', "line 3: this is not valid JSON"),
        ("t.jsonl", "[" * 100_000, "line 1: this is not valid JSON"),
        ("t.jsonl", "3\n", "line 1: expected an object"),
        ("t.arff", "@attribute a numeric\n@data\n1\n1,2\n", "line 4: 2 values for 1"),
    ],
)
def test_faults_name_their_line(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)


def test_json_lines_frames_and_lists_agree(tmp_path):
    rows = [{"text": "a", "label": "1.0"}, {"text": "b", "label": None}]
    assert read(tmp_path, "t.jsonl", '{"Text": "a", "label": 1.0}\n{"text": "b"}\n') == rows
    assert read(tmp_path, "t.json", '[{"text": "a", "label": "1.0"},\n {"text": "b"}]') == rows
    assert [example.values for example in read_examples(pd.DataFrame(rows[:1]), ())] == rows[:1]


def test_arff(tmp_path):
    head = "% note\n@RELATION r\n@attribute 'my price' NUMERIC\n@attribute kind {a,'b c'}\n"
    head += "@attribute class hierarchical x,x/y,z\n@DATA\n"
    rows = read(tmp_path, "t.arff", head + "1.5, 'b c', x/y@z\n?,a,?\n{0 2, 2 z}\n")
    assert [list(row.values()) for row in rows] == [
        ["1.5", "b c", ["x", "x/y", "z"]],
        [None, "a", None],
        ["2", "a", ["z"]],
    ]
    assert read_examples(tmp_path / "t.arff", ()).declared_values["label"] == ["x", "x/y", "z"]


def test_rare_signs_in_utf8_are_not_taken_for_another_encoding(tmp_path):
    assert read(tmp_path, "t.csv", "price,label\n−729.5,a\n−3.25,b\n")[0]["price"] == "−729.5"


@pytest.mark.parametrize("text", ["-7.5", "(7.5)", "7.5-", "−7.5", "－７．５", "-$7.50", "-7.5 €"])
def test_numbers_as_people_write_them(text):
    assert to_number(text) == -7.5

import gzip
import sqlite3

import pandas as pd
import pytest

from foreknow import ForeknowError
from foreknow.io.facts import read_facts
from foreknow.io.questions import read_questions

FACTS = [
    ("Up", "director", "Pete Docter"),
    ("Up", "year", "2009"),
    ("Amélie", "director", "Jeunet, J.-P."),
    ("Amélie", "year", "2001"),
]


def write_file(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "top", "separator"),
    [
        ("kb.txt", "", "|"),
        ("kb.tsv", "", "\t"),
        ("kb.csv", "Subject;Relation;Object\n", ";"),
        ("kb.csv", "My films\n\nhead,relation,tail\n", ","),
    ],
)
def test_triples(tmp_path, name, top, separator):
    rows = [[f'"{cell}"' if separator in cell else cell for cell in fact] for fact in [*FACTS, FACTS[0]]]
    text = top + "\n\n".join(map(separator.join, rows))
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    assert list(read_facts(write_file(tmp_path / name, text))) == list(read_facts(tmp_path / f"{name}.gz")) == FACTS


def test_wide_tables(tmp_path):
    table = pd.DataFrame({"Title": ["Up", "Amélie"], "director": [FACTS[0][2], FACTS[2][2]], "year": [2009, 2001]})
    table.to_csv(tmp_path / "films.csv", index=False)
    table.to_parquet(tmp_path / "films.parquet")
    for source in (table, tmp_path / "films.csv", tmp_path / "films.parquet"):
        assert list(read_facts(source, "title")) == FACTS
        with pytest.raises(ForeknowError, match="`key`"):
            read_facts(source)


def test_sqlite_follows_foreign_keys(tmp_path):
    database = sqlite3.connect(tmp_path / "films.db")
    database.executescript("""
        CREATE TABLE person (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE film (id INTEGER PRIMARY KEY, title TEXT, director_id REFERENCES person, year INTEGER);
        CREATE TABLE stars (film REFERENCES film(id), person REFERENCES person(id));
        INSERT INTO person VALUES (1, 'Pete Docter'), (2, 'Jeunet, J.-P.');
        INSERT INTO film VALUES (1, 'Up', 1, 2009), (2, 'Amélie', 2, 2001), (3, 'Blank', NULL, NULL);
        INSERT INTO stars VALUES (1, 2);
    """)
    database.close()
    assert list(read_facts(tmp_path / "films.db")) == [*FACTS, ("Up", "stars", "Jeunet, J.-P.")]


def test_rdf_labels_become_names(tmp_path):
    text = """@prefix x: <http://example.org/> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
        x:Q1 x:director x:Q2 ; x:year 2009 ; rdfs:label "Oben"@de, "Up"@en . x:Q2 rdfs:label "Pete Docter" ."""
    facts = list(read_facts(write_file(tmp_path / "kb.ttl", text)))
    assert facts[:2] == FACTS[:2] and ("Up", "alias", "Oben") in facts
    with pytest.raises(ForeknowError, match="bad.ttl, line 3"):
        read_facts(write_file(tmp_path / "bad.ttl", text + "\nx:a x:b ."))


@pytest.mark.parametrize(
    ("row", "message"), [("Up|year", "2 cells"), ("Up||2009", "relation is blank"), ("a|b|c|d", "4 cells")]
)
def test_a_malformed_fact_gives_file_and_line(tmp_path, row, message):
    with pytest.raises(ForeknowError, match=f"kb.txt, line 5: .*{message}"):
        read_facts(write_file(tmp_path / "kb.txt", "\n".join([*map("|".join, FACTS), row])))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.txt", "who made Up, the film\tA|B\nwhen\t2009"),
        ("q.csv", 'Question,Answer\n"who made Up, the film",A | B\nwhen,2009'),
        (
            "q.jsonl",
            '{"question": "who made Up, the film", "answers": ["A", "B"]}\n{"question": "when", "answers": 2009}',
        ),
    ],
)
def test_questions(tmp_path, name, text):
    rows = [list(example.values.values()) for example in read_questions(write_file(tmp_path / name, text))]
    assert rows == [["who made Up, the film", ["A", "B"]], ["when", ["2009"]]]

"""Facts from SQLite and RDF."""

import random
import sqlite3
from contextlib import closing

import pyoxigraph
import pytest

from foreknow.errors import DataError
from foreknow.io.facts import read_facts

ROOMS = """
    CREATE TABLE room (floor INT, wing INT, name TEXT, PRIMARY KEY (wing, floor));
    INSERT INTO room VALUES (1, 2, 'Atrium'), (2, 1, 'Loft'), (2, 2, 'Studio');
"""
PREFIX = "@prefix : <http://example.org/> .\n"


@pytest.fixture
def read_schema(tmp_path):
    def read(script, key=()):
        with closing(sqlite3.connect(tmp_path / "facts.db")) as database:
            database.executescript(script)
        return list(read_facts(tmp_path / "facts.db", key))

    return read


@pytest.mark.parametrize("reference", ["(f, w) REFERENCES room (FLOOR, wing)", "(w, f) REFERENCES room"])
def test_composite_foreign_key(read_schema, reference):
    facts = read_schema(f"""{ROOMS}
        CREATE TABLE talk (title TEXT, f INT, w INT, FOREIGN KEY {reference});
        INSERT INTO talk VALUES ('Keynote', 1, 2), ('Unplaced', 2, NULL);
    """)
    assert [fact for fact in facts if fact[0] in ("Keynote", "Unplaced")] == [("Keynote", "room", "Atrium")]
    assert ("Atrium", "wing", "2") in facts


def test_junction_table_with_a_composite_key(read_schema):
    facts = read_schema(f"""{ROOMS}
        CREATE TABLE person (id BLOB PRIMARY KEY, name TEXT) WITHOUT ROWID;
        CREATE TABLE uses (person REFERENCES person, w, f, FOREIGN KEY (w, f) REFERENCES room);
        INSERT INTO person VALUES (x'01', 'Ann'), (x'02', 'Bob');
        INSERT INTO uses VALUES (x'01', 1, 2);
    """)
    assert [fact for fact in facts if fact[1] == "uses"] == [("Ann", "uses", "Loft")]


def test_references_match_as_sqlite_matches_them(read_schema):
    """With `foreign_keys` on, SQLite accepts the rows only because they match under collation and affinity."""
    facts = read_schema("""
        PRAGMA foreign_keys = ON;
        CREATE TABLE country (code TEXT COLLATE NOCASE PRIMARY KEY, name TEXT);
        CREATE TABLE team (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE player (name TEXT, country REFERENCES country, team TEXT REFERENCES team);
        INSERT INTO country VALUES ('NO', 'Norway');
        INSERT INTO team VALUES (7, 'Otters');
        INSERT INTO player VALUES ('Ann', 'no', '007');
    """)
    assert facts[1:] == [("Ann", "country", "Norway"), ("Ann", "team", "Otters")]


def test_no_column_or_row_is_lost(read_schema):
    facts = read_schema("""
        CREATE TABLE person (id INT, name TEXT, age INT, months INT AS (age * 12));
        CREATE TABLE club (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE member (person REFERENCES person (id), club REFERENCES club, year,
            PRIMARY KEY (person, club, year));
        INSERT INTO person VALUES (1, 'Ann', 2), (2, 'Ann', 3);
        INSERT INTO member VALUES (2, 9, 2020);
    """)
    assert ("Ann (person 2)", "months", "36") in facts
    assert [fact[1:] for fact in facts if fact[0] == "member 2 9 2020"] == [
        ("person", "Ann (person 2)"),
        ("club", "club 9"),
        ("year", "2020"),
    ]


def test_table_of_triples(read_schema):
    script = "CREATE TABLE e (id INTEGER PRIMARY KEY, source, target, type); INSERT INTO e VALUES (1, 'a', 'b', 'r');"
    assert read_schema(script) == [("a", "r", "b")]
    with pytest.raises(DataError, match="`key` 'Nope'"):
        read_schema("", "Nope")
    with pytest.raises(DataError, match="table 'e', row 2: 'target' is blank"):
        read_schema("INSERT INTO e VALUES (2, 'a', NULL, 'r');")


def write_turtle(path, text):
    path.write_text(PREFIX + text, encoding="utf-8")
    return path


def test_blank_nodes_keep_their_names_across_reads_and_edits(tmp_path):
    lines = [':ann :address [ :city "Oslo" ; :geo [ :lat 59 ] ] .', ':bob :address [ :city "Oslo" ] .']
    facts = read_facts(write_turtle(tmp_path / "a.ttl", "\n".join(lines)))
    assert list(facts) == list(read_facts(tmp_path / "a.ttl"))
    edited = read_facts(write_turtle(tmp_path / "b.ttl", "\n".join([":cy :likes [] .", *reversed(lines)])))
    assert edited.remove_facts(facts)[1] == [] and len(edited.remove_facts(facts)[0]) == 1


def test_files_share_neither_blank_labels_nor_local_names(tmp_path):
    first = write_turtle(tmp_path / "a.ttl", ':ann :pet _:b0 . _:b0 :kind "cat" . :paris :in "France" .')
    second = write_turtle(tmp_path / "b.ttl", ':bob :pet _:b0 . _:b0 :kind "dog" . <http://us.org/paris> :in "Texas" .')
    facts = read_facts([first, second])
    for relation in ("kind", "in"):
        assert len({subject for subject, name, _ in facts if name == relation}) == 2


def canonicalize_graph(triples):
    def create_term(name):
        return pyoxigraph.BlankNode(name[2:]) if name.startswith("_:") else pyoxigraph.NamedNode(f"urn:{name}")

    dataset = pyoxigraph.Dataset(pyoxigraph.Quad(*map(create_term, triple)) for triple in triples)
    dataset.canonicalize(pyoxigraph.CanonicalizationAlgorithm.RDFC_1_0)
    return set(dataset)


def test_naming_blank_nodes_gives_an_isomorphic_graph(tmp_path):
    rng = random.Random(0)
    nodes = ["x", *(f"_:n{index}" for index in range(5))]
    for _ in range(30):
        triples = [(rng.choice(nodes), rng.choice("pq"), rng.choice(nodes)) for _ in range(6)]
        text = "".join(" ".join(name if "_" in name else f":{name}" for name in triple) + " .\n" for triple in triples)
        facts = read_facts(write_turtle(tmp_path / "a.ttl", text))
        assert canonicalize_graph(facts[index] for index in range(len(facts))) == canonicalize_graph(triples)


def test_triple_term_is_refused(tmp_path):
    with pytest.raises(DataError, match="triple terms"):
        read_facts(write_turtle(tmp_path / "a.ttl", ":a :b :c {| :since 2020 |} ."))

"""Tables of facts and edge lists, as other tools export them."""

import random
import re

import pandas as pd
import pytest

from foreknow.data.facts import Facts
from foreknow.errors import DataError
from foreknow.io.facts import read_facts
from foreknow.io.graphs import read_edges, read_graph, read_queries
from foreknow.io.options import use_read_options

FACTS = [("ann", "WORKS_AT", "acme"), ("bob", "WORKS_AT", "acme"), ("ann", "KNOWS", "bob")]
EDGES = [("a", "linked", "b"), ("b", "linked", "c")]


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="facts.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def format_rows(header, pattern, facts=FACTS):
    return "\n".join([header, *(pattern.format(s=s, r=r, o=o) for s, r, o in facts)]).strip()


@pytest.mark.parametrize("read", [read_facts, read_graph])
@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        (":START_ID,:END_ID,:TYPE", "{s},{o},{r}"),
        (":START_ID(Person),role,since:int,:END_ID(Thing),:TYPE", "{s},x,1,{o},{r}"),
        ("who:END_ID;:TYPE;:START_ID", "{o};{r};{s}"),
        ("_start,_end,_type", "{s},{o},{r}"),
        ("a.name,type(r),b.name", "{s},{r},{o}"),
        ("p.name,c.name,TYPE(rel),rel.since", '"""{s}""","""{o}""","""{r}""",1999'),
        ("endNode(r).name,type(r),startNode(r).name", "{o},{r},{s}"),
        ("source,target,type", "{s},{o},{r}"),
        ("Source,Target,Type,Id,Label,Weight", "{s},{o},Directed,7,{r},1.0"),
        (",source,target,weight,kind", "0,{s},{o},2,{r}"),
        ("from,to,how", "{s},{o},{r}"),
        ("start_node,end_node,Relationship Type", "{s},{o},{r}"),
        ("head_id,head_name,relation,tail_id,tail_name", "1,{s},{r},2,{o}"),
        ("source,subject,predicate,object", "wiki,{s},{r},{o}"),
        ("?s\t?p\t?o", "{s}\t{r}\t{o}"),
        ("person,relation,company", "{s},{r},{o}"),
        ("Staff list,,\nExported,today,\nsubject,object,relation", "{s},{o},{r}"),
        ("", "{s},{r},{o}"),
    ],
)
def test_header_gives_column_roles(write_file, read, header, pattern):
    assert list(read(write_file(format_rows(header, pattern)))) == FACTS


def test_records_use_the_same_headers():
    frame = pd.DataFrame([(s, o, r) for s, r, o in FACTS], columns=["source", "target", "type"])
    assert list(read_facts(frame)) == list(read_graph(frame.to_dict("records"))) == FACTS


@pytest.mark.parametrize("relation", ["relationship", "property", "attribute", "relation", "type", "source"])
@pytest.mark.parametrize("index", range(4))
def test_role_name_in_a_fact_loses_no_row(write_file, relation, index):
    facts = [*FACTS[:index], ("ann", relation, "bob"), *FACTS[index:]]
    assert list(read_facts(write_file(format_rows("", "{s},{r},{o}", facts)))) == facts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_rows("Subjekt,Prädikat,Objekt", "{s},{r},{o}"), "line 1: .*header or a fact"),
        (format_rows("cy,relationship,di", "{s},{r},{o}"), "line 1: .*header or a fact"),
        (format_rows("citing,cited", "{s},{o}"), "line 1: .*header or a fact"),
        (format_rows("", "{s},{o},{r}"), "column 2 may hold objects"),
        (format_rows("source,target,color,note", "{s},{o},red,{r}"), "'color', 'note' may hold the relation"),
        (format_rows("a.name,a.age,type(r),b.name", "{s},3,{r},{o}"), "head them subject, relation, object"),
        (format_rows("cy,KNOWS,ann\nsubject,relation,object", "{s},{r},{o}"), "line 2: .*follows data rows"),
        ("source,target,weight\na,b,1\nb,c,heavy", "line 3: the weight 'heavy'"),
        ("a b {}\nb c {'weight': }", "line 2: expected two nodes"),
    ],
)
def test_ambiguous_table_is_refused(write_file, text, message):
    with pytest.raises(DataError, match=message):
        read_graph(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "a b {}\nb c {}",
        "a b {'weight': np.float64(0.5), 'x': 'y, z'}\nb c {'weight': 2}\nc a {'weight': 0}",
        "a b 1\nb c 2",
        "u,v,w\na,b,0.5\nb,c,1",
        "source,target,date\na,b,2020-01-01\nb,c,2021-01-01",
        "Source;Target;Type;Weight\na;b;Directed;1\nb;c;Directed;3",
        "n.name,m.name\na,b\nb,c",
        ":START_ID,:END_ID,role\na,b,boss\nb,c,clerk",
        "# Directed graph\n# FromNodeId\tToNodeId\na\tb\nb\tc",
    ],
)
def test_edge_list(write_file, text):
    assert list(read_graph(write_file(text, "edges.txt"))) == EDGES


def test_nodes_named_like_columns_are_preserved(write_file):
    assert len(read_graph(write_file("start,end\nstart,loop\nloop,end\nfrom,to"))) == 4


def test_undirected_gephi_edge_holds_both_ways(write_file):
    path = write_file("Source,Target,Type\na,b,Undirected\nb,c,Directed")
    assert set(read_graph(path)) == {*EDGES, ("b", "linked", "a")}


def test_neo4j_id_spaces_and_node_files(write_file):
    nodes = write_file("id:ID(Person),name,born:int,tags:string[],x:IGNORE,:LABEL\n1,Ann,1970,a;b,z,Actor", "nodes.csv")
    edges = write_file(":START_ID(Person),:END_ID(Movie),:TYPE\n1,1,ACTED_IN")
    expected = [("name", "Ann"), ("born", "1970"), ("tags", "a"), ("tags", "b"), ("label", "Actor")]
    assert list(read_facts([nodes, edges])) == [("Person 1", *fact) for fact in [*expected, ("ACTED_IN", "Movie 1")]]


def test_composed_and_decomposed_accents_are_one_entity():
    facts = read_facts([("Zo\u00eb", "likes", "tea"), ("Zoe\u0308", "likes", "tea"), ("Zoe\u0308", "knows", "ann")])
    assert list(facts) == [("Zo\u00eb", "likes", "tea"), ("Zo\u00eb", "knows", "ann")]


def test_every_sheet_of_a_workbook_is_read(tmp_path):
    def write_workbook(*sheets):
        with pd.ExcelWriter(tmp_path / "facts.xlsx") as writer:
            for index, rows in enumerate(sheets):
                pd.DataFrame(rows).to_excel(writer, sheet_name=f"part{index}", header=False, index=False)
        return tmp_path / "facts.xlsx"

    header = ("subject", "relation", "object")
    assert list(read_facts(write_workbook([header, FACTS[0]], [header, *FACTS[1:]]))) == FACTS
    path = write_workbook([header, FACTS[0]], [("source", "target", "type"), ("bob", "acme", "WORKS_AT")])
    with pytest.raises(DataError, match="`sheet`"):
        read_facts(path)
    with use_read_options(sheet="part1"):
        assert list(read_facts(path)) == [FACTS[1]]


def test_name_that_starts_like_a_comment_is_preserved(write_file):
    facts = [*FACTS, ("# 1 Fan", "KNOWS", "ann"), ("% Club", "KNOWS", "ann")]
    assert list(read_graph(write_file(format_rows("", "{s},{r},{o}", facts)))) == facts


def test_synonyms_are_facts_in_a_graph_and_aliases_for_questions():
    rows = [("hot", "synonym", "warm"), ("hot", "antonym", "cold"), ("hot", "aka", "heated"), ("icy", "aka", "cold")]
    assert len(read_edges(rows)) == 4
    graph = read_graph(rows)
    assert list(graph) == [rows[0], rows[1], rows[3], ("hot", "alias", "heated")] and len(graph) == 3
    assert len(read_facts(rows)) == 1 and read_facts(rows).entities == ["hot", "cold", "icy"]


def test_every_key_must_name_a_column(write_file):
    triples = write_file(format_rows("subject,relation,object", "{s},{r},{o}"))
    wide = write_file("Name,city,team,age\nann,Oslo,red,3", "staff.csv")
    assert len(read_facts([triples, wide], "name")) == 6
    for data, keys in [(triples, "Nope"), (FACTS, "Nope"), ([triples, wide], ["name", "Nope"])]:
        with pytest.raises(DataError, match="`key` 'Nope' is not a column"):
            read_facts(data, keys)


def test_merging_files_does_linear_work(write_file, monkeypatch):
    paths = [write_file(f"e{index},r,e{index + 1}", f"{index}.csv") for index in range(60)]
    row_counts = []
    initialize = Facts.__init__
    monkeypatch.setattr(Facts, "__init__", lambda *args: row_counts.append(len(args[3])) or initialize(*args))
    assert len(read_facts(paths)) == len(read_graph(paths)) == 60
    assert sum(row_counts) <= 2 * 3 * 60


def test_merge_equals_reading_the_concatenation():
    rng = random.Random(0)
    for _ in range(50):
        parts = [
            [(rng.choice("abcde"), rng.choice(["r", "R", "s", "alias"]), rng.choice("abcdef")) for _ in range(4)]
            for _ in range(3)
        ]
        assert list(Facts.merge(list(map(Facts.from_rows, parts)))) == list(
            Facts.from_rows(row for part in parts for row in part)
        )


def test_no_headerless_row_is_lost(write_file):
    """Names are drawn from the header vocabulary; a table is read whole or refused."""
    rng = random.Random(0)
    nodes = ["ann", "bob", "cy", "value", "text", "name"]
    read_count = 0
    for _ in range(200):
        facts = [
            (rng.choice(nodes[:3]), rng.choice(["property", "type", "likes"]), rng.choice(nodes)) for _ in range(9)
        ]
        try:
            assert list(read_facts(write_file(format_rows("", "{s},{r},{o}", facts)))) == list(dict.fromkeys(facts))
            read_count += 1
        except DataError as error:
            assert re.search("header|`key`", str(error))
    assert read_count > 180


@pytest.mark.parametrize("text", ["s,r,?", "source,target,type\ns,?,r", ":START_ID,:END_ID,:TYPE\ns,,r"])
def test_query_header(write_file, text):
    assert [query for query, _ in read_queries(write_file(text))] == [("s", "r", "")]

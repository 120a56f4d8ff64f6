"""Seeded mutations of valid files. A reader gives a result or an error of foreknow's own, and never crashes."""

import json
import random
import re
from contextlib import suppress

import pytest
import torch
from exports import FORMATS

import foreknow as fk
from foreknow.io.documents import read_documents
from foreknow.io.examples import read_examples
from foreknow.io.facts import read_facts
from foreknow.io.graphs import read_graph, read_queries
from foreknow.io.questions import read_questions
from foreknow.io.taxonomy import read_taxonomy
from foreknow.physics.language.conditions import check_condition_conflicts
from foreknow.physics.language.problem import read_problem
from foreknow.physics.language.source import ProblemSource
from foreknow.physics.pinn.validation import check_well_posed
from foreknow.physics.scales import estimate_scales
from foreknow.tasks.forecasting.model import build_state_space_model
from foreknow.tasks.tagging.dataset import read_tagged_examples

ROW = ("Zoë in Rome", [(0, 3, "PER"), (7, 11, "LOC")])
PIECES = [
    *'",;|\t\n\r []{}():`#\\\0-.',
    "",
    "\ufeff",
    "é",
    "9" * 30,
    "null",
    "-1",
    "1e999",
    "[]",
    "{}",
    "true",
    '""',
    "²",
]
RULES = """at most 1 of spans("A")
2: forall s in pattern("a+", ignore_case): s is not "A" or n > 1
forall s in spans("A"): lower(s) in ("a", "b")
?: forall i: word[i] matches "^a" and n + 1 < 3 -> type(tag[i-1]) != "A\""""

HORN = """0.6::edge(a, b). t(0.5)::edge(b, 'c d'). 0.3::coin(1); 0.7::coin(2).  % a comment
path(X, Y) :- edge(X, Y); edge(X, Z), path(Z, Y).
P::big(N) :- coin(M), between(1, M, N), P is N / 4, \\+ (edge(a, _), N >= 2), N \\= -3.
evidence(edge(a, b), true). query(path(a, X)). query(big(2))."""
ALCHEMY = """person = {Ann, Bob} // a comment
age = {1, ..., 3}
*Friends(person, person)
Smokes(person)
Age(person, age!)
1.5 Friends(x, y) ^ x != y => (Smokes(x) <=> Smokes(y))
-0.5 EXIST y Friends(x, y) v !Age(x, 2)
Age(Ann, 1) => Smokes("Bob")."""
FIRST_ORDER = """friends(person, person)
topic(person) in ("a", "b")
1.5: forall x, y: friends(x, y) and smokes(x) -> topic(x) = topic(y)
2: forall x: smokes(x) <-> exists y: friends(y, x) and topic(y) in ("a")
at most 1 of (smokes(Ann), smokes("Bob"))"""
GRAMMAR = """% start S
S -> NP 'ran' [0.6] | S "and" S [0.3] | NP [0.1]  # a comment
NP -> 'she' [0.5]
  | 'the' 'dog' [0.4] | S [1e-1]"""
SCHEMA = """mark.pupil -> pupil or none  # a comment
pupil.skill: low, high
mark.grade <- pupil.skill
pupil.prize <- max(mark.grade), count(mark[pupil].grade = 1)"""
TABLES = {
    "pupil": [{"id": 0, "skill": "low", "prize": 0}, {"id": 1, "skill": "", "prize": 1}],
    "mark": [{"pupil": 0, "grade": 1}, {"pupil": 1, "grade": 2}, {"pupil": 1, "grade": ""}],
}
EQUATIONS = """equations = ["u_t + (k*u)_x = nu*diff(u, x, 2) - f"]
conditions = ["u(t=0) = max(x, 0.5)^2 * (x < 1)", "u(x=-1) = 0.25", "u_n(x=1) = -u(x=1)"]
conserved = ["integral(u)"]
[domain]
t = [0, "2*pi"]
x = [-1, 1]
[constants]
f = "exp(-x) / 2"
nu = {guess = 0.1, min = 0}
k = "?"
[sensors]
top = "u(x=0.5)\""""
DISC = """equations = ["laplace(u) = c*sqrt(2)"]
conditions = ["u(boundary) = 0", "periodic(z)"]
fields = ["u"]
[domain]
z = [0, 1]
disc = {axes = ["x", "y"], centre = [0, 0], radius = 1}
[constants]
c = {of = ["x"], max = 3}"""
_TOKEN = re.compile(r"\w+|\s+|[^\w\s]")


def check_problem_file(path):
    problem = read_problem(path, ["top"])
    check_condition_conflicts(problem)
    check_well_posed(problem, True)
    return estimate_scales(problem, problem.domain, {}, {})


def list_tagged_examples(path):
    return list(read_tagged_examples(path))


def explain_rules(path):
    rules = fk.Rules(path, fk.Tags(["O", "B-A", "I-A"]), ["word", "n"])
    return rules(torch.randn(3, 3), inputs={"word": ["a", "b", "aa"], "n": 1}).explain()


READERS = {
    "amounts.csv": (
        "Sales\nitem;price;share\n;[€];[%]\na;1.250,00 €;12%\n;;\nb;(30);0,5%\nTotal;1.220;\n",
        lambda path: list(read_examples(path, ())),
    ),
    "quoted.tsv": ('a\tb\n"x\ny"\t1\n"z\t2,5\nw\t3\n', lambda path: list(read_examples(path, ()))),
    "t.csv": ('Title\n\ntext;n;label\n"a; b";1,5;x\nc;2;y|z\n', lambda path: list(read_examples(path, ["label"]))),
    "t.jsonl": ('{"text": "a", "n": 1.5}\n{"text": "b", "label": ["x"]}\n', lambda path: list(read_examples(path, []))),
    "t.arff": (
        "@relation r\n@attribute a numeric\n@attribute c {x,y}\n@data\n1,x\n{0 2, 1 y}\n",
        lambda path: list(read_examples(path, [])),
    ),
    "t.conll": ("-DOCSTART- O\n\nAnn B-PER\nran O\n\nRome B-LOC\n", list_tagged_examples),
    "facts.csv": ('subject,relation,object\na,b,"c, d"\ne,alias,f\n', read_facts),
    "facts.txt": ("a|b|c\nd|b|e\n", read_facts),
    "questions.tsv": ("who [a]\tb|c\nwhat\td\n", lambda path: list(read_questions(path))),
    "documents.tsv": ("A\tone two three four five\nB\tsix seven eight nine\n", read_documents),
    "parents.csv": ("label,parent,description\na,,x\nb,a,y\nc,a,\n", read_taxonomy),
    "levels.csv": ("Level 1,Level 2\na,b\n,c\nd,\n", read_taxonomy),
    "edges.txt": ("source target weight\na b 1.5\nb c 0\nc a 2\n", read_graph),
    "queries.csv": ("subject,relation,object\na,r,?\n,r,b\n", lambda path: list(read_queries(path))),
    "atoms.db": (
        'f(a, "b, c") // one\n!s(a)\n?s("b, c")\n',
        lambda path: fk.infer("1: forall x, y: f(x, y) -> s(x)", path, "s"),
    ),
    "my.rules": (RULES, explain_rules),
    "my.pl": (HORN, lambda path: fk.infer(path, mode=True)),
    "my.mln": (ALCHEMY, lambda path: fk.infer(path, ["Friends(Ann, Bob)"], "Smokes", mode=True)),
    "first.rules": (FIRST_ORDER, lambda path: fk.infer(path, ["friends(Ann, Bob)"], "smokes", mode=True)),
    "my.pcfg": (GRAMMAR, lambda path: fk.infer(path, query="she ran and the dog")),
    "trees.txt": ("(S (NP she) (VP ran))\n( (S (NP it) ran))", lambda path: str(fk.Grammar.from_trees(path, 1))),
    "my.prm": (SCHEMA, lambda path: fk.RelationalModel(path).fit(TABLES, rounds=0)(TABLES).probabilities()),
    "solve.toml": (EQUATIONS, check_problem_file),
    "disc.toml": (DISC, check_problem_file),
    "forecast.toml": (EQUATIONS, lambda path: build_state_space_model(ProblemSource.from_input(path), ["u(x=0)"], 8)),
} | {
    name: (json.dumps([make(*ROW)] if name.endswith("json") else make(*ROW)), list_tagged_examples)
    for name, make in FORMATS.items()
}


def mutate_text(text, rng):
    """Mutate characters, which exercises the parser, or one whole token, which more often reaches later stages."""
    if rng.random() < 0.5:
        tokens = _TOKEN.findall(text)
        index = rng.randrange(len(tokens))
        similar_tokens = [token for token in tokens if token[0].isalnum() == tokens[index][0].isalnum()]
        tokens[index] = rng.choice(
            similar_tokens if rng.random() < 0.7 else ["", "0", "1e999", "9" * 30, "nan", "inf", "_"]
        )
        return "".join(tokens)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        stop = start + rng.choice([0, 0, 1, 1, 2, 8])
        text = text[:start] + rng.choice([*PIECES, text[rng.randrange(len(text) + 1) :][:9]]) + text[stop:]
    return text


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
@pytest.mark.parametrize("name", READERS)
def test_no_mutation_crashes_a_reader(name, tmp_path, trial_count=150):
    text, read = READERS[name]
    path = tmp_path / name
    rng = random.Random(0)
    path.write_text(text, encoding="utf-8")
    assert read(path)
    for _ in range(trial_count):
        path.write_bytes(mutate_text(text, rng).encode())
        with suppress(fk.ForeknowError):
            read(path)

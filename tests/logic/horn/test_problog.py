"""Expected values are those of ProbLog 2.3, which is also run on generated programs if it is installed."""

import random

import pytest

import foreknow as fk

LISTS = ":- use_module(library(lists)).\n"
RIGHT_RECURSION = "path(X,Y) :- edge(X,Y). path(X,Y) :- edge(X,Z), path(Z,Y)."
LEFT_RECURSION = "path(X,Y) :- edge(X,Y). path(X,Y) :- path(X,Z), edge(Z,Y)."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"0.4::p(1). q(1). q(2). a :- \+ p(X), q(X). b :- q(X), \+ p(X). query(a). query(b).", {"a": 0.6, "b": 1}),
        (r"0.4::p(1). q(2). a(X) :- \+ p(X), q(X). b :- a(X). c :- a(2). query(b). query(c).", {"b": 0.6, "c": 1}),
        (r"q(2). a :- X \= 1, q(X). b :- X \== 2, q(X). query(a). query(b).", {"a": 0, "b": 1}),
        ("0.2::p(3). 0.5::p(3.0). 0.5::p('3'). 0.5::p(3). query(p(3)).", {"p(3)": 0.6}),
        ('0.2::p(oslo). 0.5::p("oslo"). query(p(_)).', {'p("oslo")': 0.5, "p(oslo)": 0.2}),
        ("a :- 2 is 4/2. b :- 2 =:= 4/2. query(a). query(b).", {"a": 0, "b": 1}),
        ("p(X) :- X is -9 // 2; X is 6/2; X is 0.1+0.2. query(p(_)).", {"p(-5)": 1, "p(3.0)": 1, "p(0.3)": 1}),
        ("p(X) :- X is 10**17 + max(1, -2) * abs(-1). query(p(_)).", {"p(100000000000000001)": 1}),
        ("0.5::heads(Coin). both :- heads(a), heads(b). query(both).", {"both": 0.25}),
        ("n(0). 0.5::n(s(X)) :- n(X). query(n(s(s(0)))).", {"n(s(s(0)))": 0.25}),
        ("0.3::p(1). q(1). q(2). query(p(X)) :- q(X). query(\\+ p(1)).", {"p(1)": 0.3, "p(2)": 0, "\\+p(1)": 0.7}),
        (
            "0.3::p(1). 0.5::p(2). q(1). evidence(p(X)) :- q(X). evidence(p(2), none). query(p(_)).",
            {"p(1)": 1, "p(2)": 0.5},
        ),
        ("p(a). p(b). q(X, Y) :- p(X), p(Y), X @< Y. query(q(_, _)).", {"q(a,b)": 1}),
        ("length(road, 5). p(N) :- length(road, N). query(p(_)).", {"p(5)": 1}),
        (
            LISTS + "query(append(X, [b], [a, b])). query(nth1(2, [a, b], _)).",
            {"append([a],[b],[a, b])": 1, "nth1(2,[a, b],b)": 1},
        ),
        (
            LISTS
            + r"""0.6::e(1,2). 0.5::e(2,1). 0.5::e(2,3). route(X, X, _, [X]).
            route(X, Y, Seen, [X|Tail]) :- e(X, Z), \+ member(Z, Seen), route(Z, Y, [Z|Seen], Tail).
            query(route(1, 3, [1], _)).""",
            {"route(1,3,[1],[1, 2, 3])": 0.3},
        ),
    ],
)
def test_semantics_match_problog(text, expected):
    assert fk.HornProgram(text)().probabilities() == pytest.approx(expected, abs=1e-9)


def generate_program(rng):
    constants = ["1", "2", "1.0", "a"][: rng.randint(2, 4)]
    arities = {"b": 1, "e": 2}
    clauses = ["0.2::b(1); 0.5::b(2)."]

    def generate_atom(name, terms):
        return f"{name}({','.join(rng.choices(terms, k=arities[name]))})"

    clauses += [f"{rng.choice(['', '0.3::'])}{generate_atom(name, constants)}." for name in "bbeee"]
    for name in "pqr":
        lower_names = list(arities)
        arities[name] = rng.randint(1, 2)
        for callees in (lower_names, list(arities)):
            goals = [generate_atom(rng.choice(callees), ["X", "Y", "1"]) for _ in range(rng.randint(1, 2))]
            bound = [term for term in "XY" if term in "".join(goals)] + ["1"]
            goals += [f"\\+ {generate_atom(rng.choice(lower_names), bound)}"] * rng.randint(0, 1)
            goals += [f"{rng.choice(bound)} \\= {rng.choice(constants)}"] * rng.randint(0, 1)
            clauses.append(f"{rng.choice(['', '0.6::'])}{generate_atom(name, bound)} :- {', '.join(goals)}.")
    return "\n".join([*clauses, "evidence(b(2)).", f"query(r({','.join('_' * arities['r'])}))."])


def test_generated_programs_match_problog():
    problog = pytest.importorskip("problog")
    for seed in range(15):
        text = generate_program(random.Random(seed))
        expected = problog.get_evaluatable().create_from(problog.program.PrologString(text)).evaluate()
        actual = fk.HornProgram(text)().probabilities()
        assert {name: value for name, value in actual.items() if value > 1e-12} == pytest.approx(
            {str(atom): value for atom, value in expected.items() if value > 1e-12}
        ), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t(_)::wet.\nquery(wet).", "line 1, column 1: this probability is to be learned. Give `train`"),
        ("a.\n:- table(a).", r"line 2, column 4: the directive table\(a\) is not supported"),
        ("a.\n:- dynamic b/1.", "line 2.*directive"),
        ("a :- use(b).\n:- use_module(library(cut)).", r"directive use_module\(library\(cut\)\) is not supported"),
        ("p(1). a(L) :- findall(X, p(X), L).", "findall/3 is not supported"),
        ("a :- member(1, [1]).", r"add :- use_module\(library\(lists\)\)"),
        ("a. b :- a, !.", "The cut is not supported"),
        ("a. b :- (a -> true; fail).", "If-then-else"),
        ("0.5::a. 0.5::\\+a :- true.", "a negated head is not supported"),
        ("a(X) :- X is 2 * 3 ^ 2.", "needs parentheses"),
        ("a(X) :- X is 9 ** 9 ** 9. query(a(_)).", "too large"),
        ("a(X) :- X is 1 / 0. query(a(_)).", "column 9: 1/0 is undefined"),
        ("n(0). n(s(X)) :- n(X). query(n(_)).", "limit of 200 levels"),
        ("a :- X = f(X), b(X). b(_). query(a).", "limit of 200 levels"),
    ],
)
def test_unsupported_programs_are_refused(text, message, tmp_path):
    (path := tmp_path / "program.pl").write_text(text)
    with pytest.raises(fk.ForeknowError, match=message):
        fk.infer(path)


@pytest.mark.parametrize("recursion", [RIGHT_RECURSION, LEFT_RECURSION])
def test_chain_is_grounded_in_linear_steps(recursion, monkeypatch):
    monkeypatch.setattr("foreknow.logic.horn.grounding.MAX_STEPS", 0)
    text = "".join(f"0.999::edge({node},{node + 1}).\n" for node in range(2000)) + recursion
    assert fk.HornProgram(text)("path(0, 2000)").marginals["path(0,2000)"].item() == pytest.approx(0.999**2000)


def test_program_is_usable_after_exceeding_the_grounding_limit(monkeypatch):
    monkeypatch.setattr("foreknow.logic.horn.grounding.MAX_STEPS", 1000)
    program = fk.HornProgram("0.5::start. 0.3::rain.\nn(0) :- start.\nn(Y) :- n(X), Y is X + 1.")
    for _ in range(2):
        with pytest.raises(fk.ForeknowError, match="(?s)line 3.*limit of 1,800 steps"):
            program("n")
    assert program("rain, start").probabilities() == pytest.approx({"rain": 0.3, "start": 0.5})


def test_external_facts_and_evidence_match_strings_and_terms():
    program = fk.HornProgram(
        '0.5::open(door(1)). 0.4::home("Ann Lee"). a :- open(_), home(X), knows(X).', facts=[("knows", "Ann Lee")]
    )
    assert program("a", {"open(door(1))": True}).marginals["a"].item() == pytest.approx(0.4)
    assert program("a", ["home(Ann Lee)"]).marginals["a"].item() == pytest.approx(0.5)

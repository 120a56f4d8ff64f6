import itertools
import math
import random
from pathlib import Path

import pytest
import torch

import foreknow as fk
from foreknow.inference.compiler.planner import CompilationBudgetError

ALARM = """
0.1::burglary. 0.2::quake.  % Causes.
0.9::alarm :- burglary.
0.3::alarm :- quake, \\+ burglary.
0.8::calls(X) :- alarm, person(X).
person(john). person(mary).
"""
PATHS = ["path(X,Y) :- edge(X,Z), path(Z,Y).", "path(X,Y) :- path(X,Z), path(Z,Y)."]


@pytest.mark.parametrize("recursion", PATHS)
@pytest.mark.parametrize("seed", range(3))
def test_cycles_agree_with_enumeration(recursion, seed):
    rng = random.Random(seed)
    edges = {pair: rng.random() for pair in [("a", "b"), *rng.sample(list(itertools.product("abcd", repeat=2)), 8)]}
    text = "".join(f"{p}::edge({x},{y}).\n" for (x, y), p in edges.items()) + f"path(X,Y) :- edge(X,Y).\n{recursion}"
    weights = dict.fromkeys(itertools.product("abcd", repeat=2), 0.0)
    total = 0.0
    for is_present in itertools.product([False, True], repeat=len(edges)):
        paths = set(itertools.compress(edges, is_present))
        for z, x, y in itertools.product("abcd", repeat=3):
            paths |= {(x, y)} if {(x, z), (z, y)} <= paths else set()
        probability = math.prod(p if on else 1 - p for p, on in zip(edges.values(), is_present)) * (("a", "b") in paths)
        total = total + probability
        weights = {pair: weight + probability * (pair in paths) for pair, weight in weights.items()}
    program = fk.HornProgram(text)
    expected = {f"path({x},{y})": w / total for (x, y), w in weights.items()}
    q = program(list(expected), ["path(a, b)"])
    approximation = program(list(expected), ["path(a, b)"], approximate=True)
    assert q.probabilities() == pytest.approx(expected, abs=1e-9) and q.log_partition.exp() == pytest.approx(total)
    assert program("path(c, a)", ["path(a, b)"]).marginals["path(c,a)"] == pytest.approx(expected["path(c,a)"])
    assert (
        approximation.probabilities() == pytest.approx(expected, abs=0.02)
        and approximation.approximate
        and approximation.converged
    )


@pytest.mark.parametrize(
    "text",
    [
        ALARM + "evidence(calls(john), true). query(burglary). query(calls(_)).",
        """0.3::stress(X) :- person(X). 0.2::influences(X,Y) :- person(X), person(Y).
        smokes(X) :- stress(X). smokes(X) :- friend(X,Y), influences(Y,X), smokes(Y).
        0.4::asthma(X) :- smokes(X). person(X) :- between(1, 4, X).
        friend(1,2). friend(2,1). friend(2,4). friend(3,2). friend(4,2). friend(1,3).
        evidence(smokes(2)). evidence(influences(4,2), false). query(smokes(_)). query(asthma(_)).""",
        """1/3::die(D,1); 1/3::die(D,2); 0.2::die(D,3) :- dice(D). dice(a). dice(b).
        sum(S) :- die(a,X), die(b,Y), S is X + Y. odd :- sum(S), S mod 2 =:= 1. lost :- \\+ sum(_).
        0.5::win :- good. good :- odd ; die(a,X), X > 2. twin :- die(D,X), die(E,X), D \\= E, not(odd).
        evidence(\\+ die(b,1)). query(sum(_)). query(win). query(lost). query(twin).""",
        "w(a, 0.25). w(b, 0.5). P::on(X) :- w(X,P). 0.5::any :- on(X). 0.5::any. 0.5::any. query(any).",
    ],
)
def test_problog_agrees(text):
    problog = pytest.importorskip("problog")
    expected = problog.get_evaluatable().create_from(problog.program.PrologString(text)).evaluate()
    assert fk.HornProgram(text)().probabilities() == pytest.approx({str(k): p for k, p in expected.items()}, abs=1e-9)


def test_a_negation_reads_what_builtins_bind():
    program = fk.HornProgram(
        """0.5::big(2). top(N) :- between(1, 3, N), \\+ (big(M), M > N). none(N) :- between(inf, 1, N).
        out(N) :- big(M), N is M + 1, \\+ (big(L), between(L, 5, N))."""
    )
    assert program("top, none, out").probabilities() == {"top(1)": 0.5, "top(2)": 1, "top(3)": 1, "out(3)": 0}


def test_a_table_of_facts_is_no_program(tmp_path):
    (tmp_path / "uses.csv").write_text("subject,relation,object\nmain,uses,std::vector\n")
    (tmp_path / "seen.db").write_text("slow(main)")
    text = "t(_)::slow(X) :- uses(X, _)."
    facts = tmp_path / "uses.csv"
    assert fk.infer(text, facts, "slow", train=str(tmp_path / "seen.db"))["marginals"]["slow(main)"] > 0.99


def test_sets_of_evidence_and_the_mode():
    program = fk.HornProgram(ALARM)
    sets = [{"calls(john)": True}, {"calls(mary)": False, "quake": True}, {}]
    marginals = program("burglary", sets).marginals["burglary"]
    assert marginals.tolist() == pytest.approx(
        [program("burglary", evidence).marginals["burglary"].item() for evidence in sets]
    )
    assert marginals[0] == pytest.approx(0.09 / (0.09 + 0.9 * 0.2 * 0.3))
    assert program("burglary, quake", sets[0]).true_atoms() == ["burglary"]


def test_logits_replace_probabilities():
    digits = "; ".join(f"0.25::digit(I,{n})" for n in range(3))
    program = fk.HornProgram(
        f"{digits} :- image(I). image(a). image(b). 0.5::ok.\nsum(S) :- ok, digit(a,X), digit(b,Y), S is X+Y."
    )

    def compute_outputs(a, b, ok):
        logits = {"digit(a, _)": a, "digit(b, _)": b, "ok": ok}
        return program("sum(2)", logits=logits).marginals["sum(2)"], program([], ["sum(2)"], logits).log_partition

    a, b, ok = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (2, 3), ()]]
    expected = (a.softmax(1) * b.softmax(1).flip(1)).sum(1) * ok.sigmoid()
    torch.testing.assert_close(compute_outputs(*inputs), (expected, expected.log()))
    assert torch.autograd.gradcheck(compute_outputs, inputs, fast_mode=True)


def test_probabilities_are_learned():
    program = fk.HornProgram("t(_)::a. t(0.5)::b :- a. t(_)::x; t(_)::y; 0.5::z.")
    sets = [{"a": True, "b": True, "x": True}] * 3 + [{"a": True, "b": False, "y": True}] + [{"a": False}] * 4
    assert [entry["probability"] for entry in program.fit(sets).probabilities] == pytest.approx(
        [0.5, 0.75, 0.375, 0.125], abs=1e-4
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p(a).\nq(X) :- p(X, X).", "line 2, column 9: 'p' takes 1 argument, not 2"),
        ("p(a).\n0.5::q(X, Y) :- p(X). query(q(_, _)).", "line 2, column 6: Y is not bound"),
        ("p(X) :- X is X + 1. query(p(_)).", "line 1, column 9: a variable is not bound"),
        ("rain.\nq :- rian.", "line 2, column 6: no clause defines 'rian'. Did you mean 'rain'"),
        ("0.7::a; 0.6::b.", "line 1, column 1: these probabilities sum to 1.3"),
        ("a.\n1.5::b.", "line 2, column 1: a probability lies between"),
        ("0.5::a.\nb :- a.\nevidence(a).\nevidence(b, false).", "line 4: the evidence that b is false is impossible"),
        ("0.5::c.\na :- c, \\+ b.\nb :- \\+ a.\nquery(a).", "(?s)line 2.*its own negation"),
        ("a :- b\nb.", "line 2, column 1: unexpected 'b.'"),
    ],
)
def test_errors_name_the_source_location(text, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.HornProgram(text)().probabilities()


def test_infer_command(run):
    Path("alarm.pl").write_text(ALARM.replace("person(john). person(mary).", ""))
    Path("facts.db").write_text("person(john)\nperson(mary)\ncalls(john)\n")
    result = run("infer alarm.pl --facts facts.db --query burglary --query calls --json")[0]
    assert result["marginals"] == pytest.approx({"burglary": 0.625, "calls(john)": 1, "calls(mary)": 0.8})
    assert result["evidence_probability"] == pytest.approx(0.144 * 0.8)


def test_identical_formulas_are_not_compiled_again_after_exceeding_the_budget(monkeypatch):
    formula_lists = []

    def exceed_budget(boolean_count, class_sizes, hidden_sizes, formulas, fail_fast):
        formula_lists.append(tuple(formulas))
        raise CompilationBudgetError(())

    monkeypatch.setattr("foreknow.logic.horn.circuits.compile_circuit", exceed_budget)
    edges = "".join(f"0.5::edge({source},{target}). " for source, target in itertools.permutations("abcd", 2))
    with pytest.raises(fk.ForeknowError, match=r'budget for path\(.,.\)\. Set approximate="sampling"'):
        fk.HornProgram(f"{edges}path(X,Y) :- edge(X,Y). {PATHS[0]}")("path").probabilities()
    assert len(formula_lists) == len(set(formula_lists)) > 1

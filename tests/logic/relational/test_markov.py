import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import foreknow as fk

PEOPLE = "ABC"
TYPES = "p(person)\nq(person)\nf(person, person)\n"
SMOKERS = "1.5: forall x, y: friends(x, y) and smokes(x) -> smokes(y)\n0.7: forall x: not smokes(x)"


def generate_formula(rng, depth, bound="xy"):
    """Return a random formula, and a function that evaluates it on a world and variable bindings."""
    if not depth:
        name, terms = rng.choice([("p", 1), ("q", 1), ("f", 2), ("=", 2)])
        terms = rng.choices(bound, k=terms)
        if name == "=":
            return " = ".join(terms), lambda world, b: b[terms[0]] == b[terms[1]]
        return f"{name}({', '.join(terms)})", lambda world, b: (name, *map(b.get, terms)) in world
    kind = rng.choice(["and", "or", "->", "<->", "not", "count", "exists"])
    (a, first), (b, second) = (
        generate_formula(rng, rng.randrange(depth), bound + "z" * (kind == "exists")) for _ in "ab"
    )
    return {
        "and": (f"({a} and {b})", lambda *s: first(*s) and second(*s)),
        "or": (f"({a} or {b})", lambda *s: first(*s) or second(*s)),
        "->": (f"({a} -> {b})", lambda *s: not first(*s) or second(*s)),
        "<->": (f"({a} <-> {b})", lambda *s: first(*s) == second(*s)),
        "not": (f"(not {a})", lambda *s: not first(*s)),
        "count": (f"exactly 1 of ({a}, {b})", lambda *s: first(*s) != second(*s)),
        "exists": (
            f"(exists z: q(z) and {a})",
            lambda world, s: any(("q", z) in world and first(world, s | {"z": z}) for z in PEOPLE),
        ),
    }[kind]


@pytest.mark.parametrize("seed", range(25))
def test_random_rules_agree_with_enumeration(seed):
    rng = random.Random(seed)
    rules = []
    lines = []
    for weight in (rng.uniform(0, 2), rng.uniform(0, 2), math.inf if seed % 2 else 1):
        text, is_satisfied = generate_formula(rng, 3)
        lines.append(f"{'' if weight == math.inf else f'{weight}: '}forall x, y: f(x, y) and p(x) -> {text}")
        rules.append((weight, is_satisfied))
    known = {("f", x, y) for x in PEOPLE for y in PEOPLE if rng.random() < 0.5} | {("f", "A", "B"), ("q", "A")}
    logits = {name: torch.randn(3, dtype=torch.float64, requires_grad=True) for name in "pq"}
    atoms = [(n, x) for n in "pq" for x in PEOPLE]
    worlds = torch.tensor(list(itertools.product([0.0, 1], repeat=6)))
    worlds = worlds[worlds[:, 3] == 1].double()
    costs = []
    for row in worlds.tolist():
        world = known | {atom for atom, value in zip(atoms, row) if value}
        pairs = [{"x": x, "y": y} for x in PEOPLE for y in PEOPLE if ("f", x, y) in world and ("p", x) in world]
        costs.append(sum(weight for weight, is_satisfied in rules for pair in pairs if not is_satisfied(world, pair)))
    flat = torch.cat(list(logits.values()))
    free = [0, 1, 2, 4, 5]
    log_weights = torch.nn.functional.logsigmoid(flat * (2 * worlds - 1))[:, free].sum(1) - torch.tensor(
        costs, dtype=torch.float64
    )
    grounding = fk.MarkovLogic(TYPES + "\n".join(lines)).ground(sorted(known), "p, q", entities={"person": PEOPLE})
    q = grounding(logits)
    expected = log_weights.softmax(0) @ worlds
    torch.testing.assert_close(torch.cat(list(q.marginals.values())), expected, atol=1e-9, rtol=0)
    torch.testing.assert_close(q.log_partition, log_weights.logsumexp(0))
    torch.testing.assert_close(
        *(
            torch.autograd.grad(v, list(logits.values()), retain_graph=True)
            for v in (q.log_partition, log_weights.logsumexp(0))
        )
    )
    assert torch.cat(list(q.mode.values())).tolist() == worlds[log_weights.argmax()].tolist()
    torch.testing.assert_close(q.log_prob(q.mode), log_weights.log_softmax(0).max())
    approximation = grounding(logits, "sampling")
    assert approximation.approximate and approximation.converged and q.log_prob(approximation.mode) > -math.inf
    torch.testing.assert_close(torch.cat(list(approximation.marginals.values())), expected, atol=0.02, rtol=0)


def test_alchemy_splits_a_weight_over_clauses(tmp_path):
    (tmp_path / "a.mln").write_text("// Two clauses.\nS(p)\nC(p)\nT(p)\n3 S(x) => C(x) ^ T(x)\n-1 T(x)\n")
    (tmp_path / "a.db").write_text("S(Ann)\n!S(Bob)\n")
    marginals = fk.infer(tmp_path / "a.mln", tmp_path / "a.db", "C,T")["marginals"]
    odds = {"C(Ann)": 1.5, "C(Bob)": 0, "T(Ann)": 0.5, "T(Bob)": -1}
    assert marginals == pytest.approx({name: 1 / (1 + math.exp(-x)) for name, x in odds.items()})


def test_alchemys_unique_argument():
    q = fk.MarkovLogic("colour = {Red, Blue, Green}\nHas(thing, colour!)\nSeen(thing)\n1 Has(x, Red)\n")(
        ["Seen(A)"], "Has"
    )
    assert q.probabilities()["Has(A,Red)"] == pytest.approx(math.e / (math.e + 2))


def build_grid_facts(side_length):
    cells = list(itertools.product(range(side_length), repeat=2))
    return [("friends", f"{a}", f"{b}") for a in cells for b in cells if math.dist(a, b) == 1]


@pytest.mark.parametrize("method", ["sampling", "propagation"])
def test_loops_are_approximated_closely(method):
    grounding = fk.MarkovLogic(SMOKERS.replace("1.5", "0.6")).ground(build_grid_facts(4), "smokes")
    logits = torch.randn(16) + 0.7
    q = grounding(logits, method)
    assert q.converged and q.approximate and not grounding(logits).approximate
    torch.testing.assert_close(q.marginals, grounding(logits).marginals, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "rule", ["3: {} -> smokes(x) -> smokes(y)", "{} -> (smokes(x) <-> smokes(y))", "2: {} -> hue(x) = hue(y)"]
)
def test_sampling_mixes_between_distant_modes(rule):
    model = fk.MarkovLogic('hue(cell) in ("r", "g", "b")\nsmokes(cell)\n' + rule.format("forall x, y: friends(x, y)"))
    grounding = model.ground(build_grid_facts(3), "smokes, hue")
    logits = {"smokes": torch.randn(9) / 2, "hue": torch.randn(9, 3) / 2}
    q = grounding(logits, "sampling")
    assert q.converged
    torch.testing.assert_close(q.marginals, grounding(logits).marginals, atol=0.02, rtol=0)


def test_intractable_rules_require_an_approximation(monkeypatch):
    monkeypatch.setattr("foreknow.inference.compiler.planner.MAX_STEPS", 1000)
    monkeypatch.setattr("foreknow.inference.compiler.planner._TRIAL_STEPS", (1000,))
    rules = fk.MarkovLogic('colour(cell) in ("r", "g", "b")\nforall x, y: friends(x, y) -> colour(x) != colour(y)')
    with pytest.raises(fk.ForeknowError, match="(?s)line 2.*approximate=.sampling."):
        rules(build_grid_facts(9), "colour").marginals  # noqa: B018
    grounding = rules.ground(build_grid_facts(9), "colour")
    mode = dict(zip(grounding.entities["cell"], grounding(approximate="propagation").mode["colour"].tolist()))
    assert all(mode[a] != mode[b] for _, a, b in build_grid_facts(9))
    with pytest.raises(fk.ForeknowError, match="No world"):
        rules([("friends", a, b) for a, b in itertools.combinations("abcd", 2)], "colour", approximate=True).mode  # noqa: B018


def test_dense_soft_rules_are_refused_before_compilation(monkeypatch):
    monkeypatch.delattr("foreknow.inference.posterior.compile_circuit")
    rules = fk.MarkovLogic("0.5: forall x: p(x)\n1: forall x, y, z: f(x, y) and f(y, z) -> f(x, z)")
    with pytest.raises(fk.ForeknowError, match=r"rules:\n  rules, line 2.*\n.*approximate=.sampling."):
        rules([("f", index, index + 1) for index in range(29)], "f")


@pytest.mark.parametrize("method", ["exact", "propagation", "pseudo"])
def test_weights_are_learned(method):
    facts = [f"S(P{n})" for n in range(100)] + [f"C(P{n})" for n in range(80)]
    model = fk.MarkovLogic("?: forall x: S(x) -> C(x)").fit([facts], "C", method=method, deviation=100)
    assert model.weights.item() == pytest.approx(math.log(4), abs=1e-3)


def test_losses_match_those_of_the_equivalent_propositional_rules():
    logits = torch.randn(2, requires_grad=True)
    q = fk.MarkovLogic("1: forall x, y: f(x, y) and p(x) -> p(y)")(["f(A, B)"], "p", logits)
    expected = fk.Rules("1: a -> b", fk.Labels(["a", "b"]))(logits)
    torch.testing.assert_close(q.marginals["p"], expected.marginals)
    actual_sum, _ = q.prior.compute_expected_log_prob(q.marginals)
    expected_sum, _ = expected.prior.compute_expected_log_prob(expected.marginals)
    torch.testing.assert_close(actual_sum, expected_sum.sum())
    assert fk.teacher_loss(q, {"p": torch.tensor([1, 1])}).isfinite()


def test_grounding_is_linear_in_the_facts():
    chain = [("friends", n, n + 1) for n in range(20_000)]
    assert fk.MarkovLogic(SMOKERS).ground(chain, "smokes").instances == 20_000 + 20_001
    with pytest.raises(fk.ForeknowError, match="(?s)line 3: 1: forall x, y.*400,040,001 instances"):
        fk.MarkovLogic(f"{SMOKERS}\n1: forall x, y: smokes(x) -> smokes(y)").ground(chain, "smokes")


@pytest.mark.parametrize(
    ("rules", "facts", "message"),
    [
        ("1: forall x: p(x) -> p(x, x)", [], "line 4, column 22: 'p' takes 1 argument, not 2"),
        ("1: forall x: p(x) -> q(y)", [], "line 4, column 24: 'y' is not bound"),
        ("big(city)\n1: forall x: p(x) -> big(x)", [], "line 5, column 26: 'x' would be of two types"),
        ("", ["p(A)", "f(A)"], "fact 2: 'f' takes 2 arguments, not 1"),
        ("big(city)", ["p(A)", "big(A)"], "fact 2: 'A' stands where a city belongs"),
        ("", ["p(A)", "!p(A)"], "fact 2: p.A. contradicts fact 1"),
        ("forall x: p(x) -> q(x)", ["p(A)", "!q(A)"], "(?s)break a hard rule at x = A.*line 4"),
    ],
)
def test_errors_name_the_source_location(rules, facts, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.MarkovLogic(TYPES + rules)(facts, "q").marginals  # noqa: B018


def test_infer_command(run):
    Path("my.rules").write_text(SMOKERS)
    Path("facts.db").write_text("Friends(A, B)\nSmokes(A).\n")
    Path("facts.csv").write_text("A,friends,B\n")
    result = run("infer my.rules --facts facts.db --query smokes --mode --json")[0]
    assert result["marginals"] == pytest.approx({"smokes(A)": 1, "smokes(B)": 1 / (1 + np.exp(-0.8))})
    assert result["mode"] == ["smokes(A)", "smokes(B)"] and not result["approximate"]
    assert list(
        run("infer my.rules --facts facts.csv --query smokes(B) --approximate sampling --json")[0]["marginals"]
    ) == ["smokes(B)"]
    assert "0.689974" in run("infer my.rules --facts facts.db --query smokes")
    assert "Did you mean 'smokes'" in run("infer my.rules --facts facts.db --query smoke", code=2)


def test_tuffys_samples(data):
    directory = data / "mln" / "tuffy" / "smoke"
    marginals = fk.infer(directory / "prog.mln", directory / "evidence.db", str(directory / "query.db"))["marginals"]
    assert len(marginals) == 6 and marginals["Cancer(Anna)"] == pytest.approx(1 / (1 + math.exp(-0.5)))

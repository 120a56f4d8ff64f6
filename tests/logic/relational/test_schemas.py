import itertools
import math
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from graph_samples import build_community_graph
from samples import write_csv

import foreknow as fk

SCHOOL = """
mark.pupil -> pupil
pupil.skill: low, high
mark.grade: 1, 2, 4 <- pupil.skill
pupil.prize: no, yes <- {}
"""
TABLES = {
    "pupil": [
        {"id": "a", "skill": "", "prize": "yes"},
        {"id": "b", "skill": "high", "prize": "?"},
        {"id": "c", "skill": "low", "prize": ""},
    ],
    "mark": [
        {"id": n, "pupil": p, "grade": g}
        for n, (p, g) in enumerate([("a", ""), ("a", 2), ("a", ""), ("a", ""), ("b", ""), ("b", 4)])
    ],
}
GRADES = [1, 2, 4]
AGGREGATES = {
    "mode(mark.grade)": lambda grades: GRADES.index(max(GRADES, key=grades.count)) if grades else 3,
    "min(mark.grade)": lambda grades: GRADES.index(min(grades)) if grades else 3,
    "max(mark.grade)": lambda grades: GRADES.index(max(grades)) if grades else 3,
    "mean(mark.grade)": lambda grades: (
        min(range(3), key=lambda index: abs(GRADES[index] - sum(grades) / len(grades))) if grades else 3
    ),
    "count(mark.grade = 2)": lambda grades: min(grades.count(2), 3),
}


def build_school_model(parent="max(mark.grade)"):
    model = fk.RelationalModel(SCHOOL.format(parent))
    shapes = {"pupil.skill": (2,), "mark.grade": (2, 3), "pupil.prize": (4, 2)}
    model.tables = {name: torch.randn(shape, dtype=torch.float64).softmax(-1) for name, shape in shapes.items()}
    return model


@pytest.mark.parametrize("parent", AGGREGATES)
def test_enumeration_agrees(parent):
    model = build_school_model(parent)
    sums = Counter()
    skills, grades, prizes = (table.tolist() for table in model.tables.values())
    for skill, prize, *free in itertools.product(range(2), range(2), *[range(3)] * 4):
        grades_by_pupil = [free[0], 1, *free[1:3]], [free[3], 2]
        a, b = (AGGREGATES[parent]([GRADES[g] for g in marks]) for marks in grades_by_pupil)
        p = skills[skill] * skills[1] * skills[0] * prizes[a][1] * prizes[b][prize]
        p *= math.prod(grades[s][g] for s, marks in zip((skill, 1), grades_by_pupil) for g in marks)
        sums.update(
            {
                "": p,
                "pupil.skill(a,high)": p * skill,
                "pupil.prize(b,yes)": p * prize,
                "mark.grade(2,4)": p * (free[1] == 2),
            }
        )
    q = model(TABLES)
    total = sums.pop("")
    expected = {name: p / total for name, p in sums.items()} | {"pupil.prize(c,yes)": prizes[AGGREGATES[parent]([])][1]}
    assert q.log_partition.item() == pytest.approx(math.log(total), abs=1e-9)
    for posterior, tolerance in ((q, 1e-9), (model(TABLES, approximate="sampling"), 0.02)):
        assert {name: posterior.probabilities()[name] for name in expected} == pytest.approx(expected, abs=tolerance)


def test_logits_replace_a_table():
    model = build_school_model()
    logits = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    same = model(TABLES, {"pupil.skill": model.tables["pupil.skill"].log().expand(3, 2)})
    torch.testing.assert_close(
        (same.marginals, same.log_partition), (model(TABLES).marginals, model(TABLES).log_partition)
    )
    assert torch.autograd.gradcheck(lambda values: model(TABLES, {"pupil.skill": values}).log_partition, logits)


def test_fitting_counts_and_fills_in_blanks():
    rng = random.Random(0)
    skills = [rng.random() < 0.3 for _ in range(200)]
    marks = [
        {"pupil": n, "grade": 4 if skill == (rng.random() < 0.9) else 1}
        for n, skill in enumerate(skills)
        for _ in range(3)
    ]
    pupils = [{"id": n, "skill": "high" if skill else "low", "prize": "no"} for n, skill in enumerate(skills)]
    complete_tables = build_school_model().fit({"pupil": pupils, "mark": marks}, smoothing=0).tables
    assert complete_tables["pupil.skill"][1] == pytest.approx(sum(skills) / 200)
    hidden = {"pupil": [*pupils[:15], *(row | {"skill": ""} for row in pupils[15:])], "mark": marks}
    torch.testing.assert_close(
        build_school_model().fit(hidden).tables["mark.grade"], complete_tables["mark.grade"], atol=0.04, rtol=0
    )


def test_errors_name_the_source_location():
    model = build_school_model()
    with pytest.raises(
        fk.ForeknowError, match="mark, row 1: mark.pupil is 'aa', which is no key of pupil. Did you mean 'a'"
    ):
        model(TABLES | {"mark": [{"pupil": "aa", "grade": 1}]})
    model.tables["mark.grade"][1, 0] += 0.1
    with pytest.raises(fk.ForeknowError, match=r"tables\['mark.grade'\]\[1\].*sum to 1"):
        model(TABLES)
    for parent, message in {
        "mark.grade": "line 5, column 25: this reaches many rows",
        "max(marks.grade)": "Did you mean 'mark'",
        "max(mark.pupil.prize)": "pupil, row 1: pupil.prize depends on itself",
    }.items():
        with pytest.raises(fk.ForeknowError, match=message):
            fk.RelationalModel(SCHOOL.format(parent)).fit(TABLES)


FRIENDS = "tie.a -> person\ntie.b -> person\nperson.label <- {}"


def test_gibbs_finds_the_joint_that_consistent_conditionals_share():
    """On a ring each neighbor has frequency 1/2, so these are the conditionals of an Ising model."""
    ring = [(n, (n + step) % 5) for n in range(5) for step in (1, -1)]
    logits = torch.randn(5, 2)
    tables = {
        "person": [{"id": n, "label": "" if n else "y"} for n in range(5)],
        "tie": [{"a": a, "b": b} for a, b in ring],
    }
    network = fk.DependencyNetwork(FRIENDS.format("tie[a].b.label") + "\nperson.label: n, y")
    network.weights["person.label"] = torch.tensor([[0.0, 0], [2, 0], [0, 2]]).double()
    ys = torch.tensor([(1, *labels) for labels in itertools.product(range(2), repeat=4)])
    expected = (logits[range(5), ys].sum(1) + (ys == ys.roll(1, 1)).sum(1)).softmax(0) @ ys.float()
    q = network(tables, logits)
    assert q.converged and q.approximate
    torch.testing.assert_close(q.marginals["person.label"][:, 1].float(), expected, atol=0.02, rtol=0)
    assert torch.autograd.gradcheck(
        lambda values: network.log_pseudo_likelihood(tables, values), logits.double().requires_grad_()
    )


@pytest.mark.parametrize("parent", ["tie[a].b.label", "mode(tie[a].b.label)"])
def test_a_dependency_network_from_files(run, parent):
    edges, rows = build_community_graph(60)
    write_csv(
        "person.csv", [{"id": row["node"], "label": row["label"] * (index < 40)} for index, row in enumerate(rows)]
    )
    write_csv("tie.csv", [dict(zip("ab", edge[::step])) for edge in edges for step in (1, -1)])
    Path("friends.rdn").write_text(FRIENDS.format(parent))
    marginals = run("infer friends.rdn --facts person.csv --facts tie.csv --query person.label --json")[0]["marginals"]
    assert sum(marginals[f"person.label({row['node']},{row['label']})"] for row in rows[40:]) > 0.8 * 20

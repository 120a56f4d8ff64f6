import random
import re

import pytest
import torch

import foreknow as fk
from foreknow.errors import ContradictionError, IntractableError


def build_labels(count):
    return fk.Labels(f"x{n}" for n in range(count))


def draw_clauses(variables, count, width, seed):
    rng = random.Random(seed)
    return [
        " or ".join(f"{rng.choice(['', 'not '])}x{n}" for n in rng.sample(range(variables), width))
        for _ in range(count)
    ]


def get_cited_lines(error):
    return [int(line) for line in re.findall(r"\n  line (\d+):", str(error.value))]


@pytest.mark.parametrize("seed", range(5))
def test_the_named_rules_are_a_minimal_contradiction(seed):
    rules = draw_clauses(6, 40, 2, seed)
    with pytest.raises(ContradictionError) as error:
        fk.Rules("\n".join(rules), build_labels(6))
    core = [rules[line - 1] for line in get_cited_lines(error)]

    def is_satisfiable(subset):
        worlds = ({f"{'' if world >> n & 1 else 'not '}x{n}" for n in range(6)} for world in range(64))
        return any(all(world & set(rule.split(" or ")) for rule in subset) for world in worlds)

    assert not is_satisfiable(core)
    assert all(is_satisfiable(core[:index] + core[index + 1 :]) for index in range(len(core)))


def test_conflict_in_a_large_hierarchy():
    text = "\n".join(f"x{n} -> x{(n - 1) // 4}" for n in range(1, 2000)) + "\nx21\nnot x0\n3: not x1"
    with pytest.raises(ContradictionError) as error:
        fk.Rules(text, build_labels(2000))
    assert get_cited_lines(error) == [1, 5, 21, 2000, 2001]


def test_contradictory_tag_rules():
    text = 'forall i: tag[i] = "A" -> tag[i+1] = "B"\nforall i: tag[i] != "C"\n1: tag[0] = "C"\nforall i: tag[i] != "B"'
    with pytest.raises(ContradictionError) as error:
        fk.Rules(text, fk.Tags(["A", "B", "C"]))
    assert get_cited_lines(error) == [1, 2, 4]


@pytest.mark.parametrize("query", ["log_partition", "marginals", "mode"])
def test_example_with_unsatisfiable_inputs_is_cited(query):
    rules = fk.Rules("age < 18 -> x0\nx1 -> x2\nx0 -> x1\nage > 15 -> not x1", build_labels(3))
    with pytest.raises(ContradictionError, match="^example 2:") as error:
        getattr(rules(torch.zeros(3, 3), inputs={"age": [3, 30, 16]}), query)
    assert get_cited_lines(error) == [1, 3, 4]


def test_intractable_rules_are_rejected_and_cited():
    text = "\n".join(["x200 -> x201", *draw_clauses(150, 400, 3, 0)])
    with pytest.raises(IntractableError, match="400 connected rules exceed the compilation budget") as error:
        fk.Rules(text, build_labels(202))
    assert "x200" not in str(error.value) and get_cited_lines(error)[0] == 2


def test_rules_that_need_a_long_sequence_are_neither_contradictory_nor_impossible():
    steps = [f'forall i: tag[i] = "T{index}" -> tag[i-1] = "T{index - 1}"' for index in range(1, 16)]
    assert fk.check("\n".join([*steps, 'tag[-1] = "T15"']))["never_hold"] == []
    assert fk.check('forall i: tag[i] = "X" -> tag[i-15] = "O"')["never_hold"] == []

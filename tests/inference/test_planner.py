"""Circuits for problems too large to enumerate: their model counts against closed forms, and their sizes."""

import math
import random

import numpy as np
import pytest
import torch

import foreknow as fk


def compile_shuffled(lines, count, seed=0):
    """The labels are declared in a shuffled order, so the planner must find a good one."""
    names = [f"x{n}" for n in range(count)]
    random.Random(seed).shuffle(names)
    random.Random(seed).shuffle(lines)
    return fk.Rules("\n".join(lines), fk.Labels(names))


def compute_log_model_count(rules, device="cpu"):
    count = len(rules.outputs)
    return rules(torch.zeros(count, dtype=torch.float64, device=device)).log_partition.item() + count * math.log(2)


def count_links(rules):
    return len(rules._program.blocks[0].circuit.links)


def format_labels(numbers):
    return f"({', '.join(f'x{n}' for n in numbers)})"


def test_a_large_hierarchy_is_linear_and_has_the_expected_model_count(device):
    rng = random.Random(0)
    size = 3000
    parents = [rng.randrange(n) for n in range(1, size)]
    subtree_model_counts = [1] * size
    for child in reversed(range(1, size)):
        subtree_model_counts[parents[child - 1]] *= 1 + subtree_model_counts[child]
    rules = compile_shuffled([f"x{n} -> x{parent}" for n, parent in enumerate(parents, 1)], size)
    assert compute_log_model_count(rules, device) == pytest.approx(math.log(1 + subtree_model_counts[0]), rel=1e-11)
    assert count_links(rules) < 8 * size


def test_a_path_longer_than_the_recursion_limit():
    rules = compile_shuffled(
        [*(f"x{n} -> x{n - 1}" for n in range(1, 1500)), " or ".join(f"x{n}" for n in range(1500))], 1500
    )
    assert compute_log_model_count(rules) == pytest.approx(math.log(1500))


@pytest.mark.parametrize(
    ("bound", "counts"),
    [("exactly 1", [1]), ("at most 7", range(8)), ("at least 295", range(295, 301)), ("at least 2", range(2, 301))],
)
def test_counts_have_a_closed_form(bound, counts, device):
    rules = compile_shuffled([f"{bound} of {format_labels(range(300))}"], 300)
    assert compute_log_model_count(rules, device) == pytest.approx(math.log(sum(math.comb(300, k) for k in counts)))
    assert "1 closed form" in repr(rules) and "circuit" not in repr(rules)


def test_permutations():
    lines = [
        f"exactly 1 of {format_labels(line)}" for n in range(7) for line in (range(7 * n, 7 * n + 7), range(n, 49, 7))
    ]
    assert compute_log_model_count(compile_shuffled(lines, 49)) == pytest.approx(math.log(math.factorial(7)))


def test_independent_components_use_separate_methods():
    outputs = {"l": fk.Labels(["a", "b", "c", "d", "e"]), "tag": fk.Tags(["O", "X"])}
    rules = fk.Rules("l.a -> l.b\nexactly 1 of (l.c, l.d)\nforall i: tag[i] != tag[i+1]", outputs)
    assert repr(rules) == "Rules(3 rules; parts: 1 circuit, 2 closed form, 1 chain)"


def test_sums_of_two_digit_numbers_are_a_convolution():
    rules = fk.Rules("10 * (a + c) + b + d = total", {key: fk.Classes(range(10)) for key in "abcd"})
    logits = {key: torch.randn(10, dtype=torch.float64) for key in "abcd"}
    first, second = (
        torch.outer(logits[tens].softmax(0), logits[units].softmax(0)).flatten() for tens, units in ("ab", "cd")
    )
    q = rules(
        {key: digit_logits.expand(199, 10) for key, digit_logits in logits.items()}, inputs={"total": torch.arange(199)}
    )
    np.testing.assert_allclose(q.log_partition.exp(), np.convolve(first, second), rtol=1e-10)

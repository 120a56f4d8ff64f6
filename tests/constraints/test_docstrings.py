"""The examples in the docstrings of the public constraints and losses run and print the documented output."""

import doctest

import pytest

import foreknow as fk

PUBLIC_NAMES = ["Constraint", "Teacher", "Function", "Learned", "teacher_loss", "imitation_loss", "distillation_loss"]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_the_docstring_example_prints_its_output(name):
    example = doctest.DocTestParser().get_doctest(getattr(fk, name).__doc__, {}, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted > 0
    assert results.failed == 0

import doctest
import inspect
import math

import pytest
from pydantic import TypeAdapter

import foreknow as fk
from foreknow.data.options import get_option_fields
from foreknow.inference import chain, query
from foreknow.numerics import joins
from foreknow.tasks.relational_inference.config import InferenceConfig
from foreknow.tasks.relational_inference.results import InferenceResult

RULES = "1: forall x: rich(x) and tall(x) -> happy(x)"
BASE_KEYS = {"marginals", "approximate", "converged"}


def test_the_signature_has_the_options_and_defaults_of_the_config():
    _, *parameters = inspect.signature(inspect.unwrap(fk.infer)).parameters.values()
    expected = {name: field.default for name, field in get_option_fields(InferenceConfig).items()}
    assert {parameter.name: parameter.default for parameter in parameters} == expected


@pytest.mark.parametrize(
    ("knowledge", "options", "extra_keys"),
    [
        (RULES, {"facts": ["rich(A)"], "query": "happy", "mode": True}, {"closed", "mode"}),
        (
            "?: forall x: p(x) -> q(x)",
            {"facts": ["p(A)"], "query": "q", "train": [["p(A)", "q(A)"]]},
            {"closed", "weights"},
        ),
        ("t(_)::rain.", {"query": "rain", "train": [["rain"], ["!rain"]]}, {"evidence_probability", "learned"}),
        ("S -> 'a' [1.0]", {"query": "a"}, {"parses"}),
        ("day.wet <- rain", {"facts": {"day": [{"rain": "no", "wet": "no"}, {"rain": "no", "wet": "?"}]}}, set()),
    ],
)
def test_results_match_their_declared_type(knowledge, options, extra_keys):
    result = fk.infer(knowledge, **options)
    assert set(result) == BASE_KEYS | extra_keys
    assert TypeAdapter(InferenceResult).validate_python(result, strict=True) == result


@pytest.mark.parametrize("names", ["rich, tall", ["rich", "tall"]])
def test_open_takes_a_list_or_a_comma_separated_string(names):
    result = fk.infer(RULES, ["rich(A)", "tall(B)"], "happy", open=names)
    assert result["closed"] == []
    assert result["marginals"]["happy(A)"] == pytest.approx(2 / (3 + math.exp(-1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "happy", "seed": "3"}, "`seed` must be an integer, got '3'"),
        ({"query": "happy", "mode": "no"}, "`mode` must be True or False, got 'no'"),
        ({"query": "happy", "approximate": "gibbs"}, "`approximate` must be 'sampling' or 'propagation', got 'gibbs'"),
        ({"query": "happy(A, B)"}, "`query`: 'happy' takes 1 arguments, not 2"),
        ({}, "Name a predicate with `query`: rich, tall, happy"),
    ],
)
def test_errors_name_the_keyword(options, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.infer(RULES, ["rich(A)", "tall(A)"], **options)


@pytest.mark.parametrize(
    "name", ["infer", "MarkovLogic", "HornProgram", "Grammar", "RelationalModel", "DependencyNetwork"]
)
def test_public_docstring_examples(name):
    example = doctest.DocTestParser().get_doctest(getattr(fk, name).__doc__, {}, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("module", [chain, query, joins])
def test_internal_docstring_examples(module):
    results = doctest.testmod(module, verbose=False)
    assert results.attempted and not results.failed

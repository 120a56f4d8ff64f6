"""The contract of every registered back end: it agrees with the torch fallback."""

import numpy as np
import pytest
import torch

from foreknow.inference.chain import enumerate_windows
from foreknow.inference.compiler.formulas import Sum, TableFormula
from foreknow.inference.compiler.planner import compile_circuit
from foreknow.inference.query import Query
from foreknow.kernels.backend import Semiring
from foreknow.kernels.plans import Chain, Circuit, CountedChain, Trellis
from foreknow.kernels.registry import FALLBACK_BACKEND, list_backends, use_torch_backend

EXAMPLE_COUNT = 19
"""One full SIMD vector of examples and a partial one."""
POSITION_COUNT = 6
SYMBOL_COUNT = 3
INFEASIBLE_EXAMPLE = 2
PADDING_EDGE = -1


def build_chain():
    windows = enumerate_windows(SYMBOL_COUNT, 1)
    trellis, _ = Trellis.from_windows(windows[(windows != [0, 2]).any(1)], SYMBOL_COUNT)
    lengths = np.random.default_rng(0).integers(1, POSITION_COUNT + 1, EXAMPLE_COUNT)
    unary_shape = (EXAMPLE_COUNT, POSITION_COUNT, SYMBOL_COUNT)
    return Chain(trellis, lengths), [unary_shape, unary_shape, (1, 1, len(trellis.source))]


def build_counted_chain():
    """Symbol 1 may occur at most twice."""
    chain, shapes = build_chain()
    next_counts = np.where(chain.trellis.symbol[:, None] == 1, [1, 2, -1], [0, 1, 2])
    return CountedChain(chain.trellis, chain.lengths, next_counts), [*shapes, (EXAMPLE_COUNT, 3)]


def build_circuit():
    """Three Booleans, a categorical variable of size 3, and a hidden variable of size 2."""
    at_most_two = Sum(tuple(TableFormula((variable,), (0, 1)) for variable in range(3)), 0, 2)
    formulas = [at_most_two, TableFormula((0, 3), (1, 1, 0, 0, 1, 1)), TableFormula((1, 4), (1, 0, 0, 1))]
    return compile_circuit(3, [3], [2], formulas), [(EXAMPLE_COUNT, 6), (EXAMPLE_COUNT, 5)]


PLAN_BUILDERS = {Chain: build_chain, CountedChain: build_counted_chain, Circuit: build_circuit}
REGISTRATIONS = list(list_backends())


@pytest.fixture(params=REGISTRATIONS, ids=lambda key: f"{key[0].__name__}-{key[1]}")
def case(request):
    """A registered back end, a plan, and inputs in which one example is infeasible and one underflows float64."""
    plan_type, device_type = request.param
    if device_type != "cpu" and not getattr(torch, device_type).is_available():
        pytest.skip(f"no {device_type} device")
    plan, shapes = PLAN_BUILDERS[plan_type]()
    inputs = [torch.randn(shape, dtype=torch.float64, device=device_type) for shape in shapes]
    inputs[0][0] *= 1000
    inputs[1][INFEASIBLE_EXAMPLE] = -torch.inf
    if isinstance(plan, Chain):
        inputs[2][..., PADDING_EDGE] = 0
    return list_backends()[request.param], plan, [tensor.requires_grad_() for tensor in inputs]


@pytest.mark.parametrize("semiring", [Semiring.LOG, Semiring.MARGINAL])
def test_values_equal_those_of_the_fallback(case, semiring):
    backend, plan, inputs = case
    if semiring not in backend.semirings:
        pytest.skip("the semiring is not supported")
    expected = FALLBACK_BACKEND.run_query(plan, semiring, inputs).value
    torch.testing.assert_close(backend.run_query(plan, semiring, inputs).value, expected)
    assert (expected[INFEASIBLE_EXAMPLE] == (-torch.inf if semiring is Semiring.LOG else 0)).all()


def test_log_partition_can_be_rounded_to_float32(case):
    backend, plan, inputs = case
    if Semiring.LOG not in backend.semirings:
        pytest.skip("the semiring is not supported")
    expected = FALLBACK_BACKEND.run_query(plan, Semiring.LOG, inputs, use_float32=True).value
    assert expected.dtype == torch.float32
    torch.testing.assert_close(backend.run_query(plan, Semiring.LOG, inputs, use_float32=True).value, expected)


def test_modes_equal_those_of_the_fallback(case):
    backend, plan, inputs = case
    if Semiring.MAX not in backend.semirings:
        pytest.skip("the semiring is not supported")
    actual = backend.run_query(plan, Semiring.MAX, inputs)
    expected = FALLBACK_BACKEND.run_query(plan, Semiring.MAX, inputs)
    is_feasible = [example != INFEASIBLE_EXAMPLE for example in range(EXAMPLE_COUNT)]
    assert actual.is_feasible.tolist() == expected.is_feasible.tolist() == is_feasible
    torch.testing.assert_close(actual.value[is_feasible], expected.value[is_feasible])


@pytest.mark.parametrize("method", [Query.log_partition, Query.compute_marginals])
def test_gradients_equal_those_of_the_fallback(case, method):
    _, plan, inputs = case
    value = method(Query(plan, *inputs))
    with use_torch_backend():
        expected_value = method(Query(plan, *inputs))
    output_gradient = torch.randn_like(value)
    expected = torch.autograd.grad(expected_value, inputs, output_gradient)
    actual = torch.autograd.grad(value, inputs, output_gradient)
    if isinstance(plan, Chain):
        actual[2][..., PADDING_EDGE] = expected[2][..., PADDING_EDGE]
    torch.testing.assert_close(actual, expected)


def test_second_derivatives_are_correct_if_one_input_depends_on_another():
    plan, shapes = build_circuit()
    logits = torch.randn(shapes[0], dtype=torch.float64, requires_grad=True)

    def compute_derivatives():
        total = Query(plan, logits, logits[:, :5].sin()).log_partition().sum()
        (gradient,) = torch.autograd.grad(total, logits, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), logits)[0]

    with use_torch_backend():
        expected = compute_derivatives()
    torch.testing.assert_close(compute_derivatives(), expected)

"""A new back end needs only a registration."""

import math

import pytest
import torch

import foreknow as fk
from foreknow.kernels import registry
from foreknow.kernels.backend import KernelResult, Semiring
from foreknow.kernels.plans import Chain, Circuit


class RecursiveBackend:
    """Evaluates a circuit over Booleans by recursion in NumPy. It supports one semiring and has no gradients."""

    semirings = frozenset({Semiring.LOG})

    def __init__(self):
        self.call_count = 0

    def run_query(self, plan, semiring, inputs, use_float32=False):
        self.call_count += 1
        probabilities = inputs[0].detach().double().sigmoid().numpy().T
        leaves = [leaf for probability in probabilities for leaf in (1 - probability, probability)]

        def evaluate_node(node):
            if node < len(leaves):
                return leaves[node]
            products = range(*plan.first_product[node - len(leaves) :][:2])
            factors = (plan.links[plan.first_link[product] : plan.first_link[product + 1]] for product in products)
            return sum(math.prod(map(evaluate_node, children)) for children in factors)

        root = len(leaves) + len(plan.first_product) - 2
        log_partition = torch.from_numpy(evaluate_node(root)).log()
        return KernelResult(log_partition.float() if use_float32 else log_partition)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(registry, "_BACKENDS", registry.list_backends())
    backend = RecursiveBackend()
    registry.register_backend(Circuit, "cpu", backend)
    return backend


@pytest.fixture
def rules():
    return fk.Rules("dog -> animal", fk.Labels(["dog", "animal"]))


def test_rules_use_a_registered_backend_and_get_gradients_from_the_fallback(backend, rules):
    logits = torch.zeros(1, 2, requires_grad=True)
    log_partition = rules(logits).log_partition
    assert backend.call_count == 1
    assert log_partition.item() == pytest.approx(math.log(3 / 4))
    log_partition.sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([1 / 3 - 1 / 2, 2 / 3 - 1 / 2])


def test_an_unsupported_semiring_goes_to_the_fallback(backend, rules):
    assert registry.get_backend(Circuit, "cpu", Semiring.MAX) is registry.FALLBACK_BACKEND
    assert rules(torch.tensor([2.0, -1.0])).mode.tolist() == [1, 1]


def test_other_devices_and_plan_types_do_not_use_the_registration(backend):
    assert registry.get_backend(Circuit, "cpu", Semiring.LOG) is backend
    assert registry.get_backend(Circuit, "meta", Semiring.LOG) is registry.FALLBACK_BACKEND
    assert registry.get_backend(Chain, "cpu", Semiring.LOG) is not backend


def test_use_torch_backend_overrides_a_registration(backend, rules):
    with registry.use_torch_backend():
        assert rules(torch.zeros(2)).log_partition.item() == pytest.approx(math.log(3 / 4))
    assert backend.call_count == 0

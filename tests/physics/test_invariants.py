import pytest
import torch
from torch import nn

from foreknow import ForeknowError, physics

CONSERVED_QUANTITIES = ["(p^2 + q^2)/2 - 1/sqrt(x^2 + y^2)", "x*q - y*p"]


def build_network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs)).double()


def sample_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def build_point_set_network(count, size, equivariant):
    inner = build_network(count * size, count * size if equivariant else 2)
    return lambda x: inner(x.flatten(1)).reshape(x.shape if equivariant else (len(x), 2))


def test_projection_holds_the_quantities_and_has_true_gradients():
    inner = build_network(4, 4)
    x = torch.tensor([[1.0, 0, 0, 0.8]]).double() + 0.05 * sample_normal(3, 4)
    model = physics.Conserved(lambda states: states + 0.05 * inner(states), CONSERVED_QUANTITIES, "xypq")
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model.quantities(model(x)), model.quantities(x), rtol=0, atol=1e-13)
    assert model.penalty(x).min() > 1e-7
    assert torch.autograd.gradcheck(model, x.requires_grad_())


@pytest.mark.parametrize("power", [1, 2])
def test_a_sum_over_a_grid_is_conserved(power):
    weights = torch.rand(6).double()
    x = sample_normal(5, 6)
    model = physics.ConservedSum(build_network(6, 6), weights=weights, power=power)
    torch.testing.assert_close(model(x) ** power @ weights, x**power @ weights)
    assert model.penalty(x).shape == (5,)
    assert model.penalty(x).min() > 0


def test_an_integral_is_conserved_at_every_time():
    model = physics.ConservedIntegral(build_network(2, 1), {1: (0, 2)}, 3.0)
    x = torch.linspace(0, 2, 2001).double()
    for t in (0.0, 0.7):
        points = torch.stack([torch.full_like(x, t), x], -1)
        assert torch.trapezoid(model(points)[:, 0], x).item() == pytest.approx(3, abs=1e-6)
    assert model.penalty(points[:2]).min() > 1


@pytest.mark.parametrize("size", [2, 3])
def test_divergence_vanishes(size):
    model = physics.DivergenceFree(build_network(size, size))
    x = sample_normal(4, size)
    with torch.no_grad():
        partial_derivatives = [
            (model(x + step) - model(x - step))[:, axis] / 2e-5 for axis, step in enumerate(1e-5 * torch.eye(size))
        ]
    assert sum(partial_derivatives).abs().max() < 1e-8 < partial_derivatives[0].abs().min()
    assert physics.DivergenceFree(lambda x: 2 * x).penalty(x).tolist() == [4 * size**2] * 4


def test_a_finite_group_is_closed_from_its_generators():
    rotation = torch.tensor([[0.0, -1], [1, 0]]).double()
    reflection = torch.tensor([[1.0, 0], [0, -1]]).double()
    x = sample_normal(5, 2)
    invariant = physics.Symmetric(build_network(2, 3), [rotation, reflection])
    equivariant = physics.Symmetric(build_network(2, 2), [rotation, reflection], [rotation, reflection])
    assert len(invariant.input_matrices) == 8
    torch.testing.assert_close(invariant(x @ (rotation @ reflection).T), invariant(x))
    torch.testing.assert_close(equivariant(x @ rotation.T), equivariant(x) @ rotation.T)
    assert (
        physics.Symmetric(equivariant, [rotation], [rotation]).penalty(x).max() < 1e-20 < equivariant.penalty(x).min()
    )
    with pytest.raises(ForeknowError, match="no finite group"):
        physics.Symmetric(invariant, [2 * rotation])


@pytest.mark.parametrize("equivariant", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (3, 2), (7, 3), (5, 4)])
@pytest.mark.parametrize("kind", ["PermutationSymmetric", "TranslationSymmetric", "RotationSymmetric"])
def test_point_set_symmetries(kind, shape, equivariant):
    model = getattr(physics, kind)(build_point_set_network(*shape, equivariant), equivariant)
    x = sample_normal(6, *shape)
    x[0, -1] = x[0, 0]
    rotation = torch.linalg.matrix_exp((skew := sample_normal(shape[1], shape[1])) - skew.T)
    transform = {"P": lambda v: v.roll(1, 1), "T": lambda v: v + skew[0], "R": lambda v: v @ rotation}[kind[0]]
    torch.testing.assert_close(model(transform(x)), transform(model(x)) if equivariant else model(x))
    assert type(model)(model, equivariant).penalty(x).max() < 1e-20
    assert shape[0] == 1 or max(model.penalty(x).max() for _ in range(5)) > 1e-4


def test_generators_may_be_one_array():
    reflections = torch.tensor([[[-1.0, 0], [0, 1]], [[1, 0], [0, -1]]])
    x = torch.randn(5, 2)
    wrapped = physics.Symmetric(torch.nn.Linear(2, 2), reflections, reflections)
    torch.testing.assert_close(wrapped(x @ reflections[0]), wrapped(x) @ reflections[0])

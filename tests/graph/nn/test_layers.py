"""Graph layers against dense matrices. The graphs have repeated edges, self-loops and isolated nodes."""

import pytest
import torch

import foreknow as fk
from foreknow.graph.propagation import Edges

NODES = 9


def sample_graph(edges, device):
    return torch.randint(NODES - 2, (2, edges), device=device), torch.randint(3, (edges,), device=device)


def to_dense(edge_index):
    matrix = torch.zeros(NODES, NODES, dtype=torch.float64, device=edge_index.device)
    return matrix.index_put_((edge_index[1], edge_index[0]), matrix.new_ones(()), accumulate=True)


def assert_outputs_and_gradients_close(layer, x, actual, expected):
    leaves = [x, *layer.parameters()]
    probe = torch.randn_like(expected)
    torch.testing.assert_close(*((out, torch.autograd.grad(out, leaves, probe)) for out in (actual, expected)))


@pytest.mark.parametrize("edges", [0, 40])
@pytest.mark.parametrize("outputs", [2, 6])
def test_gcn(edges, outputs, device):
    layer, (edge_index, _) = fk.GCN(4, outputs).double().to(device), sample_graph(edges, device)
    x = torch.randn(NODES, 4, dtype=torch.float64, device=device, requires_grad=True)
    adjacency = to_dense(edge_index).fill_diagonal_(1)
    scale = adjacency.sum(1).rsqrt()
    assert_outputs_and_gradients_close(
        layer, x, layer(x, edge_index), scale[:, None] * adjacency * scale @ x @ layer.weight + layer.bias
    )


@pytest.mark.parametrize("edges", [0, 60])
@pytest.mark.parametrize("bases", [None, 2])
def test_rgcn(edges, bases, device):
    layer, (edge_index, edge_type) = fk.RGCN(4, 3, 4, bases).double().to(device), sample_graph(edges, device)
    x = torch.randn(NODES, 4, dtype=torch.float64, device=device, requires_grad=True)
    expected = x @ layer.root + layer.bias
    for relation in range(4):
        adjacency = to_dense(edge_index[:, edge_type == relation])
        weight = (
            sum(coefficient * basis for coefficient, basis in zip(layer.mixture[relation], layer.weight))
            if bases
            else layer.weight[relation]
        )
        expected = expected + adjacency / adjacency.sum(1, keepdim=True).clamp_min(1) @ x @ weight
    assert_outputs_and_gradients_close(layer, x, layer(x, edge_index, edge_type), expected)


def test_the_sum_has_gradients_for_states_and_weights(device):
    edges = Edges(*sample_graph(20, device)[0], NODES, NODES - 1)
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ((NODES, 2), (20,))
    ]
    assert torch.autograd.gradcheck(edges.sum_messages, inputs) and torch.autograd.gradgradcheck(
        edges.sum_messages, inputs
    )


def test_the_cache_detects_a_mutated_graph_and_survives_inference_mode():
    layer, x, (edge_index, _) = fk.GCN(4, 2), torch.randn(NODES, 4), sample_graph(20, "cpu")
    with torch.inference_mode():
        before = layer(x, edge_index)
    layer(x, edge_index).sum().backward()
    edge_index.numpy()[1] = NODES - 1
    new_layer = fk.GCN(4, 2)
    new_layer.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x, edge_index), new_layer(x, edge_index)) and not torch.allclose(
        new_layer(x, edge_index), before
    )


def test_under_autocast():
    x, (edge_index, edge_type) = torch.randn(NODES, 4, requires_grad=True), sample_graph(30, "cpu")
    first = fk.GCN(4, 3)
    second = fk.RGCN(3, 2, 3)
    with torch.autocast("cpu"):
        actual = second(first(x, edge_index), edge_index, edge_type)
    actual.sum().backward()
    torch.testing.assert_close(actual.float(), second(first(x, edge_index), edge_index, edge_type), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("width", "edge_index", "edge_type", "message"),
    [
        (3, [[0], [1]], [0], r"x must have shape \(nodes, 4\)"),
        (4, [[0, 1]], [0], r"shape \(2, edges\)"),
        (4, [[0], [9]], [0], "edge_index holds 9, but there are 9 nodes"),
        (4, [[0], [1]], [-1], "edge_type holds -1"),
        (4, [[0], [1]], [0, 1], r"edge_type must have shape \(1,\)"),
        (4, [[0.0], [1]], [0], "must hold integers"),
    ],
)
def test_invalid_arguments_are_refused(width, edge_index, edge_type, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.RGCN(4, 2, 2)(torch.zeros(NODES, width), torch.tensor(edge_index), torch.tensor(edge_type))

"""Graph convolutions on PyG's `edge_index` and `edge_type`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foreknow.errors import DataError
from foreknow.graph.propagation import Edges


def _check_range(name: str, values: Tensor, count: int, noun: str) -> None:
    if values.is_floating_point() or values.dtype == torch.bool:
        raise DataError(f"{name} must hold integers, not {values.dtype}.")
    if len(invalid := values[(values < 0) | (values >= count)]):
        raise DataError(f"{name} holds {invalid[0].item()}, but there are {count} {noun}, numbered from 0.")


class _GraphConvolution[Plan](nn.Module, ABC):
    """Caches the sorted edges of a graph, its `Plan`, until it is called with a different graph."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self._cache: tuple[tuple[int, torch.dtype], list[Tensor], Plan] | None = None

    @abstractmethod
    def _build_plan(self, x: Tensor, edge_index: Tensor, *edge_attributes: Tensor) -> Plan: ...

    def _get_plan(self, x: Tensor, *graph: Tensor) -> Plan:
        if x.ndim != 2 or x.shape[1] != self.inputs:
            raise DataError(f"x must have shape (nodes, {self.inputs}), not {tuple(x.shape)}.")
        cache = self._cache
        if not (
            cache
            and cache[0] == (len(x), x.dtype)
            and all(a.device == b.device and a.equal(b) for a, b in zip(cache[1], graph))
        ):
            if graph[0].ndim != 2 or len(graph[0]) != 2:
                raise DataError(f"edge_index must have shape (2, edges), not {tuple(graph[0].shape)}.")
            _check_range("edge_index", graph[0], len(x), "nodes")
            with torch.inference_mode(False):
                copies = [tensor.clone() for tensor in graph]
                cache = self._cache = ((len(x), x.dtype), copies, self._build_plan(x, copies[0].long(), *copies[1:]))
        return cache[2]

    def _add_bias(self, states: Tensor) -> Tensor:
        return states if self.bias is None else states.add_(self.bias)


def _create_glorot_parameter(*shape: int) -> nn.Parameter:
    bound = (6 / sum(shape[-2:])) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def _to_float(counts: Tensor, x: Tensor) -> Tensor:
    return counts.to(torch.promote_types(x.dtype, torch.float32))


class _BlockMatmul(torch.autograd.Function):
    """Multiplies each block of rows by its matrix, in place, since concatenation would double the time."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
        ctx.sizes = sizes
        result = rows.new_empty(len(rows), matrices.shape[2])
        ctx.save_for_backward(rows, matrices)
        for block, matrix, output in zip(rows.split(sizes), matrices, result.split(sizes)):
            torch.mm(block, matrix, out=output)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        rows, matrices = ctx.saved_tensors
        matrix_gradients = torch.stack(
            [block.T @ part for block, part in zip(rows.split(ctx.sizes), gradient.split(ctx.sizes))]
        )
        return (
            _BlockMatmul.apply(gradient, matrices.mT, ctx.sizes) if ctx.needs_input_grad[0] else None,
            matrix_gradients,
            None,
        )


class GCN(_GraphConvolution[Edges]):
    """D^-½ (A + I) D^-½ X W + b (Kipf and Welling 2017), as PyG's `GCNConv` computes it.

    Args:
        inputs: The width of the input states.
        outputs: The width of the output states.
        bias: Whether to add b.

    Example:
        >>> import torch, foreknow as fk
        >>> fk.GCN(8, 16)(torch.randn(4, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([4, 16])
    """

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.weight = _create_glorot_parameter(inputs, outputs)

    def _build_plan(self, x: Tensor, edge_index: Tensor, *edge_attributes: Tensor) -> Edges:
        node_count = len(x)
        loops = torch.arange(node_count, device=edge_index.device).expand(2, -1)
        sources, targets = torch.cat([edge_index[:, edge_index[0] != edge_index[1]], loops], dim=1)
        degrees = _to_float(targets.bincount(minlength=node_count), x)
        return Edges(sources, targets, node_count, node_count, (degrees[sources] * degrees[targets]).rsqrt())

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """`x` is `(nodes, inputs)`; `edge_index` is `(2, edges)`, sources first. Returns `(nodes, outputs)`."""
        edges = self._get_plan(x, edge_index)
        return self._add_bias(
            edges.sum_messages(x) @ self.weight if self.inputs <= self.outputs else edges.sum_messages(x @ self.weight)
        )


class RGCN(_GraphConvolution[tuple[Edges, Edges, list[int]]]):
    """x_v W_root + Σ_r mean_{u →r v} x_u W_r + b (Schlichtkrull et al. 2018), as PyG's `RGCNConv` computes it.

    W_r is applied at the relation's sources or at its targets, whichever are fewer, so the cost is proportional to the
    number of (node, relation) pairs that occur.

    Args:
        inputs: The width of the input states.
        outputs: The width of the output states.
        relations: The number of edge types.
        bases: If given, each W_r is a linear combination of this many shared matrices.
        bias: Whether to add b.

    Example:
        >>> import torch, foreknow as fk
        >>> layer = fk.RGCN(8, 3, relations=2)
        >>> layer(torch.randn(4, 8), torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])).shape
        torch.Size([4, 3])
    """

    def __init__(self, inputs: int, outputs: int, relations: int, bases: int | None = None, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.relations = relations
        self.weight = _create_glorot_parameter(bases or relations, inputs, outputs)
        self.root = _create_glorot_parameter(inputs, outputs)
        self.mixture = _create_glorot_parameter(relations, bases) if bases else None

    def _build_plan(self, x: Tensor, edge_index: Tensor, *edge_attributes: Tensor) -> tuple[Edges, Edges, list[int]]:
        (edge_type,) = edge_attributes
        node_count = max(len(x), 1)
        if edge_type.shape != edge_index.shape[1:]:
            raise DataError(f"edge_type must have shape ({edge_index.shape[1]},), not {tuple(edge_type.shape)}.")
        _check_range("edge_type", edge_type, self.relations, "relations")
        sources, targets = edge_index
        edge_types = edge_type.long()
        senders = (edge_types * node_count + sources).unique()
        receivers, inverse, degrees = (edge_types * node_count + targets).unique(
            return_inverse=True, return_counts=True
        )
        counts = [(keys // node_count).bincount(minlength=self.relations) for keys in (senders, receivers)]
        is_applied_at_sources = counts[0] < counts[1]
        mean_weights = _to_float(degrees, x).reciprocal()[inverse]
        pairs, pair_of_edge = (
            edge_types * node_count + torch.where(is_applied_at_sources[edge_types], sources, targets)
        ).unique(return_inverse=True)
        pair_indices = torch.arange(len(pairs), device=x.device)
        pair_nodes = pairs % node_count

        def build_stage(
            at_sources: bool, ends: tuple[Tensor, Tensor], copy_ends: tuple[Tensor, Tensor], *sizes: int
        ) -> Edges:
            """Aggregate for the relations with this `at_sources`, and copy between pair and node for the others."""
            edges = is_applied_at_sources[edge_types] == at_sources
            others = is_applied_at_sources[pairs // node_count] != at_sources
            starts, stops = (torch.cat([end[edges], copy_end[others]]) for end, copy_end in zip(ends, copy_ends))
            return Edges(starts, stops, sizes[0], sizes[1], pad(mean_weights[edges], (0, int(others.sum())), value=1.0))

        into_pairs = build_stage(False, (sources, pair_of_edge), (pair_nodes, pair_indices), len(x), len(pairs))
        into_nodes = build_stage(True, (pair_of_edge, targets), (pair_indices, pair_nodes), len(pairs), len(x))
        return into_pairs, into_nodes, torch.minimum(*counts).tolist()

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        """As `GCN`, with each edge's relation in `edge_type`, `(edges,)`."""
        into_pairs, into_nodes, sizes = self._get_plan(x, edge_index, edge_type)
        weight = self.weight if self.mixture is None else torch.tensordot(self.mixture, self.weight, 1)
        messages = _BlockMatmul.apply(into_pairs.sum_messages(x), weight.to(x.dtype), sizes)
        return self._add_bias(torch.addmm(into_nodes.sum_messages(messages), x, self.root))

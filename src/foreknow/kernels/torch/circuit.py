"""Circuit evaluation in torch, with one batched operation for all nodes of the same depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from foreknow.kernels.plans import Circuit
from foreknow.numerics.segments import Reduce, segment_logsumexp


@dataclass(frozen=True)
class _CircuitLayer:
    """The nodes of one depth. A layer sends later ones only the rows they read, so cost is linear in the links."""

    product_of_link: Tensor
    node_of_product: Tensor
    node_count: int
    outgoing_nodes: Tensor
    """The node of each link that leaves this layer, grouped by the layer that reads it."""
    reader_depths: list[int]
    outgoing_counts: list[int]


_LAYER_CACHE: WeakKeyDictionary[Circuit, dict[torch.device, list[_CircuitLayer]]] = WeakKeyDictionary()


def _build_layers(plan: Circuit, device: torch.device) -> list[_CircuitLayer]:
    leaf_count = 2 * plan.boolean_count + plan.value_count
    inner_count = len(plan.first_product) - 1
    links = plan.links
    node_of_product = leaf_count + np.repeat(np.arange(inner_count), np.diff(plan.first_product))
    product_of_link = np.repeat(np.arange(len(plan.first_link) - 1), np.diff(plan.first_link))
    depth = np.zeros(leaf_count + inner_count, dtype=np.int64)
    link_offsets = plan.first_link[plan.first_product]
    for node in range(inner_count):
        depth[leaf_count + node] = 1 + depth[links[link_offsets[node] : link_offsets[node + 1]]].max(initial=0)
    layer_count = int(depth[-1]) + 1

    def group_by_depth(depths: np.ndarray, sort_keys: np.ndarray) -> list[np.ndarray]:
        return np.split(np.lexsort((sort_keys, depths)), np.cumsum(np.bincount(depths, minlength=layer_count))[:-1])

    def to_tensor(array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=device)

    source_depth = depth[links]
    reader_depth = depth[node_of_product[product_of_link]]
    layers = []
    for nodes, products, incoming_links, outgoing_links in zip(
        group_by_depth(depth, depth),
        group_by_depth(depth[node_of_product], node_of_product),
        group_by_depth(reader_depth, source_depth),
        group_by_depth(source_depth, reader_depth),
    ):
        reader_depths, outgoing_counts = np.unique(reader_depth[outgoing_links], return_counts=True)
        layers.append(
            _CircuitLayer(
                product_of_link=to_tensor(np.searchsorted(products, product_of_link[incoming_links])),
                node_of_product=to_tensor(np.searchsorted(nodes, node_of_product[products])),
                node_count=len(nodes),
                outgoing_nodes=to_tensor(np.searchsorted(nodes, links[outgoing_links])),
                reader_depths=reader_depths.tolist(),
                outgoing_counts=outgoing_counts.tolist(),
            )
        )
    return layers


def _get_layers(plan: Circuit, device: torch.device) -> list[_CircuitLayer]:
    layers_by_device = _LAYER_CACHE.setdefault(plan, {})
    if device not in layers_by_device:
        with torch.inference_mode(False):  # Autograd cannot use tensors that were created in inference mode.
            layers_by_device[device] = _build_layers(plan, device)
    return layers_by_device[device]


def _compute_leaves(plan: Circuit, probe: Tensor, logits: Tensor, scores: Tensor) -> Tensor:
    """Return the log values of the leaves. All tensors have the examples on their last axis."""
    split = plan.boolean_count
    boolean_leaves = torch.stack([logsigmoid(-logits[:split]), logsigmoid(logits[:split]) + probe[:split]], dim=1)
    class_sizes = np.diff(plan.class_offsets)
    variables = torch.as_tensor(np.repeat(np.arange(len(class_sizes)), class_sizes), device=logits.device)
    class_logits = logits[split:]
    log_probs = class_logits - segment_logsumexp(class_logits, variables, len(class_sizes))[variables] + probe[split:]
    value_leaves = pad(log_probs, (0, 0, 0, plan.value_count - len(log_probs)))
    return torch.cat([boolean_leaves.flatten(0, 1), value_leaves + scores if len(scores) else value_leaves])


def evaluate_circuit(plan: Circuit, reduce: Reduce, probe: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Return the log value of the root, `(examples,)`. `probe` is added to the log probabilities."""
    logits, scores = inputs
    layers = _get_layers(plan, logits.device)
    values = _compute_leaves(plan, probe.T, logits.T, scores.T)
    incoming: list[list[Tensor]] = [[values[:0]] for _ in layers]
    for depth, layer in enumerate(layers):
        if depth:
            products = values.new_zeros(len(layer.node_of_product), values.shape[1])
            values = products.index_add(0, layer.product_of_link, torch.cat(incoming[depth]))
            incoming[depth].clear()
            if len(values) > layer.node_count:
                values = reduce(values, layer.node_of_product, layer.node_count)
        outgoing = values.index_select(0, layer.outgoing_nodes).split(layer.outgoing_counts)
        for reader_depth, rows in zip(layer.reader_depths, outgoing):
            incoming[reader_depth].append(rows)
    return values[0]

"""Forward and backward time of graph layers of width 64, compared with PyG. Outputs and gradients must match."""

import torch
from common import get_dataset_directory, measure_median_times, print_table_row
from torch_geometric import EdgeIndex
from torch_geometric.nn import GCNConv, RGCNConv

import foreknow as fk
from foreknow.io.text import read_lines

WIDTH = 64


def load_graph(path, separator):
    """Return `(random features, edge_index, edge_type)`. Each fact also has a reverse edge with an inverse relation."""
    node_ids = {}
    relation_ids = {}
    triples = (line.rstrip("\n").split(separator) for line in read_lines(path))
    head, relation, tail = torch.tensor(
        [
            (
                node_ids.setdefault(head_name, len(node_ids)),
                relation_ids.setdefault(relation_name, len(relation_ids)),
                node_ids.setdefault(tail_name, len(node_ids)),
            )
            for head_name, relation_name, tail_name in triples
        ]
    ).T
    edge_index = torch.stack([torch.cat([head, tail]), torch.cat([tail, head])])
    return (
        torch.randn(len(node_ids), WIDTH, requires_grad=True),
        edge_index,
        torch.cat([relation, relation + len(relation_ids)]),
    )


def compare_layers(name, x, foreknow_arguments, peer_arguments, round_count):
    """Time foreknow's layer and each peer. Each is given as a tuple of the layer and its graph arguments."""
    output_gradient = torch.randn_like(x)

    def build_step(layer, *graph):
        def run():
            output = layer(x, *graph)
            return output, torch.autograd.grad(output, [x, *layer.parameters()], output_gradient)[0]

        return run

    steps = {
        variant: build_step(*arguments)
        for variant, arguments in {"foreknow": foreknow_arguments, **peer_arguments}.items()
    }
    for run in steps.values():
        torch.testing.assert_close(run(), steps["foreknow"](), atol=1e-3, rtol=1e-3)
    times = measure_median_times(steps, round_count=round_count, warmup_count=0)
    foreknow_time = times.pop("foreknow")
    fastest_peer = min(times, key=times.get)
    print_table_row(
        name,
        1e3 * foreknow_time,
        f"{1e3 * times[fastest_peer]:.0f} ({fastest_peer})",
        f"{times[fastest_peer] / foreknow_time:.1f}x",
    )


def benchmark_gcn(name, x, edge_index):
    layer = fk.GCN(WIDTH, WIDTH)
    peer_arguments = {}
    edge_index = edge_index[:, edge_index[0] != edge_index[1]].unique(dim=1).contiguous()
    adjacency = torch.sparse_coo_tensor(edge_index.flip(0), torch.ones(edge_index.shape[1])).to_sparse_csr()
    sorted_edge_index = EdgeIndex(edge_index, sparse_size=(len(x), len(x))).sort_by("col")[0]
    for variant, graph in {"edge_index": edge_index, "EdgeIndex": sorted_edge_index, "CSR": adjacency}.items():
        peer = GCNConv(WIDTH, WIDTH, cached=True)
        peer.lin.weight.data = layer.weight.data.T.clone()
        peer_arguments[f"cached, {variant}"] = (peer, graph)
    compare_layers(name, x, (layer, edge_index), peer_arguments, 5)


def benchmark_rgcn(name, x, edge_index, edge_type):
    relation_count = int(edge_type.max()) + 1
    layer = fk.RGCN(WIDTH, WIDTH, relation_count)
    peer = RGCNConv(WIDTH, WIDTH, relation_count, is_sorted=True)
    peer.load_state_dict(layer.state_dict())
    edge_type, order = edge_type.sort()
    graph = (edge_index[:, order], edge_type)
    compare_layers(f"{name}, {relation_count} relations", x, (layer, *graph), {"RGCNConv": (peer, *graph)}, 3)


if __name__ == "__main__":
    torch.manual_seed(0)
    print_table_row("Layer", "foreknow, ms", "PyG's fastest, ms", "Ratio")
    for name, graph in {
        "MetaQA": load_graph(get_dataset_directory("metaqa") / "kb.txt.gz", "|"),
        "FB15k-237": load_graph(get_dataset_directory("fb15k-237") / "train.txt.gz", "\t"),
    }.items():
        benchmark_gcn(f"GCN, {name}", *graph[:2])
        benchmark_rgcn(f"R-GCN, {name}", *graph)

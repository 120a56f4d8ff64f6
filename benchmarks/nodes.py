"""Node classification with default options, its speed compared with PyG, and relational models on Cora.

Usage: nodes.py [accuracy | speed | relational]... Times are CPU seconds on one thread.
"""

import sys

import numpy as np
import torch
from common import (
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    load_or_compute,
    measure_cpu_time,
    print_table_row,
)
from node_sets import load_aifb, load_cora
from torch.nn.functional import cross_entropy, dropout

import foreknow as fk
from foreknow.graph.ranking import add_inverse_triples
from foreknow.tasks.node_classification.config import NodeClassificationConfig
from foreknow.tasks.node_classification.dataset import read_node_dataset
from foreknow.tasks.node_classification.training import DEFAULT_LEARNING_RATE, fit_node_model
from foreknow.training.context import start_training

SAME_LABEL_RULE = "?: forall x, y: linked(x, y) -> label(x) = label(y)"
LINK_SCHEMA = "link.a -> paper\nlink.b -> paper\n"
DROPOUT = 0.8


def benchmark_accuracy():
    for name, (options, test) in {"Cora": load_cora(), "AIFB": load_aifb()}.items():
        print_table_row(
            name,
            format_confidence_interval(
                [fk.train("nodes", seed=seed, **options).evaluate(test)["accuracy"] for seed in range(10)]
            ),
        )


def train_with_foreknow(dataset, config):
    with start_training(config.device, config.seed) as context:
        fit_node_model(dataset, config, context)


def train_with_pyg(dataset, step_count):
    """Train with foreknow's layers, widths and dropout, on sparse features. AIFB is reduced to its two-hop subgraph."""
    from torch_geometric.nn import FastRGCNConv, GCNConv
    from torch_geometric.utils import k_hop_subgraph

    sources, edge_types, targets = torch.from_numpy(
        add_inverse_triples(dataset.facts.triples, len(dataset.facts.relations))
    ).T
    edges = torch.stack([sources, targets])
    nodes, y = map(torch.from_numpy, dataset.labels)
    if len(dataset.nodes_with_features):
        bags = dataset.features.sparse.tocoo()
        edges = edges.unique(dim=1)
        layers = torch.nn.ModuleList([GCNConv(bags.shape[1], 64, cached=True), GCNConv(64, 7, cached=True)])
        feature_indices = torch.from_numpy(np.stack(bags.coords)).long()
        values = torch.from_numpy(bags.data)
        adjacency = torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (bags.shape[0],) * 2).to_sparse_csr()

        def compute_logits():
            x = torch.sparse_coo_tensor(
                feature_indices, dropout(values, DROPOUT), bags.shape, is_coalesced=True
            ).to_sparse_csr()
            return layers[1](dropout(layers[0](x, adjacency).relu(), DROPOUT), adjacency)

    else:
        subgraph_nodes, edges, nodes, edge_mask = k_hop_subgraph(nodes, 2, edges, relabel_nodes=True)
        relation_count = 2 * len(dataset.facts.relations)
        edge_types = edge_types[edge_mask]
        layers = torch.nn.ModuleList(
            [FastRGCNConv(len(subgraph_nodes), 16, relation_count), FastRGCNConv(16, 4, relation_count)]
        )

        def compute_logits():
            return layers[1](dropout(layers[0](None, edges, edge_types).relu(), DROPOUT), edges, edge_types)

    optimizer = torch.optim.Adam(layers.parameters(), DEFAULT_LEARNING_RATE, weight_decay=5e-4, fused=True)
    for _ in range(step_count):
        cross_entropy(compute_logits()[nodes], y).backward()
        optimizer.step()
        optimizer.zero_grad()


def benchmark_speed():
    print_table_row("Graph", "foreknow, s", "PyG, s", "Ratio")
    for name, options, step_count in (("Cora", load_cora()[0] | {"dev": None}, 200), ("AIFB", load_aifb()[0], 100)):
        data = options.pop("data")
        config = NodeClassificationConfig(epochs=step_count, **options)
        dataset = read_node_dataset(data, config)
        # Warm up both libraries before timing.
        train_with_foreknow(dataset, config)
        train_with_pyg(dataset, 2)
        foreknow_seconds = measure_cpu_time(lambda: train_with_foreknow(dataset, config))[1]
        peer_seconds = measure_cpu_time(lambda: train_with_pyg(dataset, step_count))[1]
        print_table_row(name, foreknow_seconds, peer_seconds, f"{peer_seconds / foreknow_seconds:.1f}x")


def evaluate_relational_models(seed):
    """Return the accuracy of each model on the logits of an MLP. Like the rule, the models are fitted on dev labels."""
    options, test = load_cora()
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    baseline_model = fk.train("nodes", seed=seed, method="mlp", **options)
    scores = {"features alone": baseline_model.evaluate(test)["accuracy"]}
    for name, rounds in {"the rule": 0, "the rule, and a round of teaching": 1}.items():
        model_with_rule = fk.train("nodes", seed=seed, method="mlp", rules=SAME_LABEL_RULE, rounds=rounds, **options)
        scores[name] = model_with_rule.evaluate(test)["accuracy"]
    node_names = baseline_model.facts.entities
    logits = {"paper.topic": baseline_model.compute_logits()}
    pairs = baseline_model.facts.triples[:, ::2]

    def build_tables(rows, links):
        labels_by_node = {example["node"]: example["label"] for example in rows}
        return {"paper": [{"id": name, "topic": labels_by_node.get(name, "")} for name in node_names], "link": links}

    def compute_accuracy(q):
        class_indices = q.marginals["paper.topic"].argmax(1).tolist()
        predictions = [
            baseline_model.schema.names[class_indices[baseline_model.entity_index.find_index(example["node"])]]
            for example in test
        ]
        return float(np.mean([prediction == example["label"] for prediction, example in zip(predictions, test)]))

    links = [{"a": node_names[a], "b": node_names[b], "exists": 1} for a, b in pairs]
    network = fk.DependencyNetwork(f"{LINK_SCHEMA}paper.topic <- link[a].b.topic")
    network.fit(build_tables(options["data"] + options["dev"], links), logits)
    scores["dependency network"] = compute_accuracy(network(build_tables(options["data"], links), logits))
    # Getoor et al. 2001: whether a link exists depends on both topics. Random pairs are the negative examples.
    links = [link for link in links if link["a"] < link["b"]]
    negative_links = [{"a": a, "b": b, "exists": 0} for a, b in rng.choice(node_names, (len(links), 2))]
    model = fk.RelationalModel(f"{LINK_SCHEMA}link.exists <- a.topic, b.topic")
    model.fit(build_tables(options["data"] + options["dev"], links + negative_links), logits, rounds=0)
    scores["relational model"] = compute_accuracy(model(build_tables(options["data"], links), logits, "propagation"))
    return scores


def benchmark_relational_models():
    runs = [
        load_or_compute(f"cora-relational-{seed}", lambda seed=seed: evaluate_relational_models(seed))
        for seed in range(5)
    ]
    for name in (name for name in runs[0] if name != "seconds"):
        print_table_row(
            name,
            format_confidence_interval(get_column(runs, name)),
            format_confidence_interval(compute_paired_differences(runs, name, runs, "features alone")),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    studies = {"accuracy": benchmark_accuracy, "speed": benchmark_speed, "relational": benchmark_relational_models}
    for name in sys.argv[1:] or studies:
        studies[name]()

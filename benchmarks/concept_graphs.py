"""The effect of a label graph on coco5k with a frozen DINOv2 backbone: mean average precision and step time.

Usage: concept_graphs.py [dev | test]. `dev` evaluates on 1,000 held-out training images.
No model was pretrained on COCO.
"""

import csv
import sys
import time

import numpy as np
import torch
from common import (
    RESULTS_DIRECTORY,
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    get_dataset_directory,
    load_or_compute,
    print_table_row,
)

import foreknow as fk
from foreknow.data.facts import Facts
from foreknow.nn.concepts import ConceptGraphHead

DEV_IMAGE_COUNT = 1000
# Thresholds on P(target | source) for the edges "often with" and "mostly with".
MIN_COOCCURRENCE = 0.1
STRONG_COOCCURRENCE = 0.4
COPY_COUNT = 100
LINK_COUNT = 20
BATCH_SIZE = 32


def load_images():
    """Extract the images to results/. Return `(train_rows, test_rows, class_names)`."""
    directory = get_dataset_directory("coco5k")
    paths = []
    (RESULTS_DIRECTORY / "coco5k").mkdir(parents=True, exist_ok=True)
    for shard in map(dict, map(np.load, sorted(directory.glob("images_*.npz")))):
        for image_id, start, stop in zip(shard["image_id"], shard["offsets"], shard["offsets"][1:]):
            paths.append(RESULTS_DIRECTORY / "coco5k" / f"{image_id}.webp")
            if not paths[-1].exists():
                paths[-1].write_bytes(shard["webp"][start:stop].tobytes())
    labels = dict(np.load(directory / "labels.npz"))
    rows = np.array(
        [
            {"image": str(path), "labels": labels["class_names"][indicators > 0].tolist()}
            for path, indicators in zip(paths, labels["labels"])
        ]
    )
    return rows[~labels["is_test"]], rows[labels["is_test"]], labels["class_names"].tolist()


def build_graphs(class_names):
    """Return the triples of each graph variant. "shuffled" is the union of both graphs with the classes permuted."""
    directory = get_dataset_directory("coco5k")
    nodes, edges = (
        list(csv.DictReader((directory / f"wordnet_{table_name}.csv").read_text().splitlines()))
        for table_name in ("nodes", "edges")
    )
    concepts = [*class_names, *(f"{node['name']} ({node['wn31_offset']})" for node in nodes[len(class_names) :])]
    wordnet = [(concepts[int(edge["source"])], edge["relation"], concepts[int(edge["target"])]) for edge in edges]
    cooccurrence_counts = np.load(directory / "class_graphs.npz")["cooccurrence"]
    conditional_probabilities = cooccurrence_counts / np.diag(cooccurrence_counts)[:, None] - np.eye(len(class_names))
    cooccurrence = [
        (
            class_names[source],
            "mostly with" if conditional_probabilities[source, target] >= STRONG_COOCCURRENCE else "often with",
            class_names[target],
        )
        for source, target in zip(*(conditional_probabilities >= MIN_COOCCURRENCE).nonzero())
    ]
    permutation = dict(zip(class_names, np.random.default_rng(0).permutation(class_names).tolist()))
    shuffled = [
        (permutation.get(source, source), relation, permutation.get(target, target))
        for source, relation, target in wordnet + cooccurrence
    ]
    return {
        "no graph": None,
        "WordNet": wordnet,
        "co-occurrence": cooccurrence,
        "both": wordnet + cooccurrence,
        "shuffled": shuffled,
    }


def benchmark_accuracy(split="test", labelled_fractions=(0.1, 1.0), seed_count=5):
    train, test, class_names = load_images()
    if split == "dev":
        test, train = np.split(np.random.default_rng(0).permutation(train), [DEV_IMAGE_COUNT])
    print_table_row("Labelled images", "Graph", "mAP", "Gain")
    for fraction in labelled_fractions:

        def train_and_evaluate(facts, seed):
            examples = np.random.default_rng(seed).permutation(train)[: round(fraction * len(train))].tolist()
            return fk.train("classify", examples, facts=facts, classes=class_names, seed=seed).evaluate(test.tolist())

        results = {}
        for name, facts in build_graphs(class_names).items():
            results[name] = [
                load_or_compute(
                    f"coco-{split}-{fraction}-{name}-{seed}", lambda seed=seed: train_and_evaluate(facts, seed)
                )
                for seed in range(seed_count)
            ]
            print_table_row(
                round(fraction * len(train)),
                name,
                format_confidence_interval(get_column(results[name], "map")),
                format_confidence_interval(compute_paired_differences(results[name], "map", results["no graph"])),
            )


def benchmark_step_time():
    """Time a step on the graph, and on `COPY_COUNT` copies with `LINK_COUNT` random edges between consecutive ones."""
    class_names = np.load(get_dataset_directory("coco5k") / "labels.npz")["class_names"].tolist()
    rng = np.random.default_rng(0)
    small_graph = Facts.from_rows(build_graphs(class_names)["both"])
    large_triples = [
        (f"{source}{'+' * copy_index}", relation, f"{target}{'+' * copy_index}")
        for copy_index in range(COPY_COUNT)
        for source, relation, target in small_graph
    ]
    large_triples += [
        (f"{source}{'+' * copy_index}", "is_a", f"{target}+{'+' * copy_index}")
        for copy_index in range(COPY_COUNT - 1)
        for source, target in rng.choice(small_graph.entities, (LINK_COUNT, 2))
    ]
    detections = torch.rand(BATCH_SIZE, len(class_names)) ** 30
    labels = rng.random((BATCH_SIZE, len(class_names))) < 0.04
    for facts in (small_graph, Facts.from_rows(large_triples)):
        torch.manual_seed(0)
        network = ConceptGraphHead(facts, class_names)
        times = []
        optimizer = torch.optim.AdamW(network.parameters(), 0, fused=True)
        for _ in range(40):
            start = time.process_time()
            logits, search = network(detections, [{}] * BATCH_SIZE)
            (logits.sum() + fk.GSNN.importance_loss(search, network.importance_targets, labels)).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.process_time() - start)
        print_table_row(
            f"{len(facts.entities):,} nodes",
            f"{len(search.nodes) / BATCH_SIZE:.0f} active",
            f"{1e3 * np.median(times):.1f} ms per step",
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    benchmark_step_time()
    benchmark_accuracy(*sys.argv[1:])

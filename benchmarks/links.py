"""Link prediction with default options, compared with PyKEEN. Times are CPU seconds on one thread.

Usage: links.py [evaluation | accuracy | race]...
`evaluation` reports the peak memory of the process, so it must run first.
"""

import resource
import sys
import warnings

import pykeen_peer
import torch
from common import format_confidence_interval, get_column, load_or_compute, measure_cpu_time, print_table_row

import foreknow as fk

PEER_SCHEDULES = {"umls": (40, 4), "kinship": (30, 3), "codex-s": (20, 4)}
"""The `(epochs, evaluation_interval)` of PyKEEN for each data set."""
PEER_SETTINGS = [(0.1, 0.02), (0.5, 0.02), (0.1, 0.006)]
"""The `(learning_rate, penalty)` candidates. The one with the highest dev MRR is reported."""
WIDTH = 512
PEER_BATCH_SIZE = 256


def train_and_evaluate(name, **options):
    train, dev, test = pykeen_peer.read_splits(name)
    model, seconds = measure_cpu_time(lambda: fk.train("link", train, **options))
    return {"cpu": seconds, "dev": model.evaluate(dev, known=test)["mrr"], **model.evaluate(test, known=dev)}


def benchmark_accuracy():
    print_table_row("Graph", "MRR", "Hits@1", "Hits@10", "Training, s")
    for name, seed_count in {"umls": 5, "kinship": 5, "codex-s": 5, "wn18rr": 3}.items():
        runs = [
            load_or_compute(f"link-{name}-{seed}", lambda seed=seed: train_and_evaluate(name, seed=seed))
            for seed in range(seed_count)
        ]
        print_table_row(
            name,
            *(format_confidence_interval(get_column(runs, key)) for key in ("mrr", "hits_at_1", "hits_at_10")),
            min(get_column(runs, "cpu")),
        )


def benchmark_training_time():
    """Compare PyKEEN's time to its best dev MRR with the shortest foreknow run that reaches that MRR."""
    print_table_row("Graph", "PyKEEN: dev, test, s", "foreknow: dev, test, s", "Ratio")
    train_and_evaluate("umls", epochs=1)
    for name, schedule in PEER_SCHEDULES.items():
        curves = [
            load_or_compute(
                f"pykeen-{name}-{learning_rate}-{penalty}",
                lambda: {
                    "points": pykeen_peer.measure_learning_curve(
                        name, WIDTH, penalty, learning_rate, PEER_BATCH_SIZE, *schedule
                    )
                },
            )
            for learning_rate, penalty in PEER_SETTINGS
        ]
        peer_seconds, peer_dev_mrr, peer_test_mrr = max(
            (point for curve in curves for point in curve["points"]), key=lambda point: point[1]
        )
        for epochs in (3, 4, 6, 8, 11, 15, 20, 30):
            if (result := train_and_evaluate(name, epochs=epochs))["dev"] >= peer_dev_mrr:
                break
        print_table_row(
            name,
            f"{peer_dev_mrr:.3f}, {peer_test_mrr:.3f}, {peer_seconds:.1f}",
            f"{result['dev']:.3f}, {result['mrr']:.3f}, {result['cpu']:.2f}",
            f"{peer_seconds / result['cpu']:.0f}x",
        )


def benchmark_evaluation_time(stride=20):
    """Compare at equal width. PyKEEN ranks 1 / `stride` of the test facts, and its time after setup is extrapolated."""
    train, dev, test = pykeen_peer.read_splits("fb15k-237")
    model = fk.train("link", train, epochs=0.1)
    foreknow_seconds = measure_cpu_time(lambda: model.evaluate(test, known=dev))[1]
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    factories = pykeen_peer.build_triples_factories("fb15k-237")
    network = pykeen_peer.build_model(factories[0], WIDTH)
    facts = factories[2].mapped_triples

    def compute_peer_mrr(triples, batch_size):
        return pykeen_peer.compute_mrr(network, factories[2].clone_and_exchange_triples(triples), factories, batch_size)

    def measure_peer_seconds(triples, batch_size):
        return measure_cpu_time(lambda: compute_peer_mrr(triples, batch_size))[1]

    setup_seconds = measure_peer_seconds(facts[:1], 1)
    subset_seconds = min(measure_peer_seconds(facts[::stride], batch_size) for batch_size in (128, 1024))
    peer_seconds = setup_seconds + stride * (subset_seconds - setup_seconds)
    print_table_row(
        "Evaluating FB15k-237",
        f"{foreknow_seconds:.1f} s, {peak_gigabytes:.2f} GB",
        f"PyKEEN {peer_seconds:.0f} s",
        f"{peer_seconds / foreknow_seconds:.0f}x",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    studies = {"evaluation": benchmark_evaluation_time, "accuracy": benchmark_accuracy, "race": benchmark_training_time}
    for name in sys.argv[1:] or studies:
        studies[name]()

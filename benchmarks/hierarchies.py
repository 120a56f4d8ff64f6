"""Hierarchical multi-label classification: the same network with and without the rules 'child -> parent'."""

import argparse

from common import (
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    get_dataset_directory,
    load_or_compute,
    print_table_row,
)

import foreknow as fk
from foreknow.io.arff import read_arff

DATASETS = {
    "cellcycle": ("cellcycle_FUN.train", "cellcycle_FUN.valid", "cellcycle_FUN.test"),
    "eisen": ("eisen_FUN.train", "eisen_FUN.valid", "eisen_FUN.test"),
    "enron": ("Enron_corr_trainvalid", None, "Enron_corr_test"),
}


def get_split_paths(name):
    """Return the paths of the train, dev and test files, with None for a split that the data set lacks."""
    return [file_stem and get_dataset_directory("hmc") / f"{file_stem}.arff.gz" for file_stem in DATASETS[name]]


def build_hierarchy_rules(path):
    labels = read_arff(path, ()).declared_values["label"]
    return "\n".join(f"`{label}` -> `{label.rpartition('/')[0]}`" for label in labels if "/" in label)


def train_and_evaluate(name, split, seed, method):
    train, dev, test = get_split_paths(name)
    rules = build_hierarchy_rules(train)
    model = fk.train(
        "classify", train, dev=dev, seed=seed, **({} if method == "none" else {"rules": rules, "method": method})
    )
    result = model.evaluate(dev if split == "dev" else test, rules=rules)
    return result["without_rules"] if method == "none" else result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=list(DATASETS))
    parser.add_argument("--methods", nargs="+", default=["through"])
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print_table_row(
        "Set", "Method", "Exact match", "Gain", "AU(PRC)", "Gain", "Predictions that violate a rule, all seeds"
    )
    for name in args.sets:
        results = {
            method: [
                load_or_compute(
                    f"{name}-{args.split}-{method}-{seed}", lambda: train_and_evaluate(name, args.split, seed, method)
                )
                for seed in range(args.seeds)
            ]
            for method in ["none", *args.methods]
        }
        for method, runs in results.items():
            cells = [
                format_confidence_interval(values)
                for metric in ("exact_match", "auprc")
                for values in (get_column(runs, metric), compute_paired_differences(runs, metric, results["none"]))
            ]
            print_table_row(name, method, *cells, sum(get_column(runs, "broken")))

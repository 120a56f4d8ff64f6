"""Loaders for Cora and AIFB. Each returns the keyword arguments of `fk.train("nodes", ...)` and the test data."""

from common import get_dataset_directory

from foreknow.io.graphs import read_graph


def load_cora():
    directory = get_dataset_directory("cora")
    labels = dict(line.split() for line in (directory / "label.txt").read_text().splitlines())
    train, dev, test = (
        [{"node": node, "label": labels[node]} for node in (directory / f"{split}.txt").read_text().split()]
        for split in ("train", "dev", "test")
    )
    return {
        "data": train,
        "facts": read_graph(directory / "net.txt"),
        "features": directory / "feature.txt.gz",
        "dev": dev,
    }, test


def load_aifb():
    directory = get_dataset_directory("aifb")
    return {
        "data": directory / "trainingSet.tsv",
        "facts": read_graph(directory / "aifb_stripped.nt.gz"),
    }, directory / "testSet.tsv"

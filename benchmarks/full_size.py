"""One training run on all labels with a general-purpose encoder, decoded with and without rules.

All options have their default values, except that SST-2 trains for one epoch.
"""

import argparse
import logging

from common import EXAMPLES_DIRECTORY, RESULTS_DIRECTORY, get_dataset_directory, load_or_compute

import foreknow as fk
from foreknow.io.text import read_lines


def read_sst2(split):
    lines = read_lines(get_dataset_directory("sst2") / f"stsa.binary.{split}{'.gz' * (split == 'train')}")
    return [{"label": line[0], "text": line[2:].strip()} for line in lines]


def run_sst2(encoder):
    model = fk.train(
        "classify",
        read_sst2("train"),
        dev=read_sst2("dev"),
        rules=EXAMPLES_DIRECTORY / "but.rules",
        encoder=encoder,
        epochs=1,
        out=RESULTS_DIRECTORY / "sst2-model",
    )
    test = read_sst2("test")
    return {
        "all": model.evaluate(test),
        "but": model.evaluate([example for example in test if " but " in example["text"]]),
    }


def run_conll2003(encoder):
    directory = get_dataset_directory("conll2003")
    model = fk.train(
        "tag",
        directory / "eng.train.gz",
        rules=EXAMPLES_DIRECTORY / "entities.rules",
        encoder=encoder,
        out=RESULTS_DIRECTORY / "conll2003-model",
    )
    return score_rule_subsets(model, directory / "eng.testb.gz")


def score_rule_subsets(model, test):
    """Return the test score of `model` when it decodes with each subset of its rules."""
    chunks = list(model.iterate_logits(model.read_examples(test, is_labelled=True)))
    rules = model.rules.rules
    subsets = {
        "alone": [],
        "transitions": [rule for rule in rules if rule.is_hard],
        "learned rules": [rule for rule in rules if not rule.in_document],
        "all rules": rules,
    }
    return {
        name: model.score_chunks(chunks, model.rules.select_rules(subset)).compute_score()
        for name, subset in subsets.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["sst2", "conll2003"])
    parser.add_argument("--encoder", default="FacebookAI/roberta-base")
    args = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("foreknow").setLevel(logging.INFO)
    run_study = {"sst2": run_sst2, "conll2003": run_conll2003}[args.set]
    print(load_or_compute(f"{args.set}-full", lambda: run_study(args.encoder)))

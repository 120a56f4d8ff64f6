"""200 labelled sentences with rules and unlabelled text, compared with 800 labelled sentences.

The validation examples for early stopping and confidences are part of the 200. Each seed samples its own sentences.
"""

import argparse
from pathlib import Path

import numpy as np
from common import (
    EXAMPLES_DIRECTORY,
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    get_dataset_directory,
    load_or_compute,
    print_table_row,
)

import foreknow as fk
from foreknow.io.conll import read_conll
from foreknow.logic.rules.parser import to_rule_source

DATASETS = {
    "conll2003": ("eng.train.gz", "eng.testa.gz", "eng.testb.gz", EXAMPLES_DIRECTORY / "entities.rules"),
    "wnut17": (
        "wnut17train.conll.gz",
        "emerging.dev.conll",
        "emerging.test.annotated",
        Path(__file__).parent / "posts.rules",
    ),
}
CASED_ENCODER = "distilbert/distilbert-base-cased"
UNINFORMATIVE_RULES = r"""
?: forall i: word[i] matches "^\p{Lu}" -> tag[i] = "O"
?: forall i: word[i] matches "^\p{Ll}+$" -> tag[i] != "O"
?: forall i: word[i] matches "^.{5}$" -> tag[i] matches "^B-"
?: forall i: word[i+2] matches "e$" -> tag[i] != "O"
?: forall i: tag[i] != "O" -> tag[i+1] != "O"
"""


def train_and_evaluate(name, split, seed, size, rules=None, unlabelled=False, **options):
    """Train on `size` sentences. Return the F1 with all rules, with only the tag transitions, and with no rules."""
    train, dev, test, _ = DATASETS[name]
    sentences = [example.values for example in read_conll(get_dataset_directory(name) / train)]
    labelled_indices = set(np.random.default_rng(seed).permutation(len(sentences))[:size].tolist())
    unlabelled_sentences = [
        {"tokens": sentence["tokens"], "document": sentence["document"]}
        for index, sentence in enumerate(sentences)
        if index not in labelled_indices
    ]
    labelled = [sentences[index] for index in sorted(labelled_indices)]
    model = fk.train(
        "tag", labelled, rules=rules, unlabelled=unlabelled_sentences if unlabelled else None, seed=seed, **options
    )
    chunks = list(
        model.iterate_logits(
            model.read_examples(get_dataset_directory(name) / (dev if split == "dev" else test), is_labelled=True)
        )
    )
    subsets = {
        "rules": model.rules.rules,
        "transitions": [rule for rule in model.rules.rules if not rule.line],
        "bare": [],
    }
    result = {
        key: model.score_chunks(chunks, model.rules.select_rules(subset)).compute_score()
        for key, subset in subsets.items()
    }
    return result | {"verdicts": get_column(model.report.get("confidences", []), "verdict")}


def build_variants(name):
    """Return the keyword arguments of `train_and_evaluate` for each variant."""
    source = to_rule_source(DATASETS[name][3])
    noisy_source = type(source)(source.text + UNINFORMATIVE_RULES, source.name, source.lists)
    return {
        "800": {"size": 800, "method": "decode"},
        "200-rules": {"size": 200, "rules": source},
        "200-both": {"size": 200, "rules": source, "unlabelled": True},
        "200-useless": {"size": 200, "rules": noisy_source},
        "200-cased": {"size": 200, "rules": source, "encoder": CASED_ENCODER},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=DATASETS)
    parser.add_argument("--arms", nargs="+", default=["800", "200-rules", "200-both", "200-useless", "200-cased"])
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    results = {
        variant: [
            load_or_compute(
                f"{args.set}-{args.split}-{variant}-{seed}",
                lambda: train_and_evaluate(args.set, args.split, seed, **build_variants(args.set)[variant]),
            )
            for seed in range(args.seeds)
        ]
        for variant in args.arms
    }
    print_table_row("Variant", "Network alone", "With transitions", "With all its rules", "Gain of the soft rules")
    for variant, variant_results in results.items():
        scores = (
            format_confidence_interval(get_column(variant_results, key)) for key in ("bare", "transitions", "rules")
        )
        print_table_row(
            variant,
            *scores,
            format_confidence_interval(
                compute_paired_differences(variant_results, "rules", variant_results, "transitions")
            ),
        )
    for name, baseline_name, key in [
        ("200-both", "200-rules", "rules"),
        ("200-both", "800", "bare"),
        ("200-both", "800", "transitions"),
        ("200-useless", "200-rules", "rules"),
    ]:
        if name in results and baseline_name in results:
            print_table_row(
                f"{name} minus {baseline_name} ({key})",
                format_confidence_interval(
                    compute_paired_differences(results[name], "rules", results[baseline_name], key)
                ),
            )
    if "200-useless" in results:
        print(
            "Verdicts on the five uninformative rules:",
            *(result["verdicts"][-5:] for result in results["200-useless"]),
            sep="\n",
        )


if __name__ == "__main__":
    main()

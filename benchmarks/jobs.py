"""Single-thread CPU time of two full-size applications: extraction from long documents, and a large taxonomy.

Usage: jobs.py [counts | phrases | descriptions | routing]...
"""

import csv
import random
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import question_sets
import torch
from common import format_confidence_interval, get_dataset_directory, print_table_row

import foreknow as fk
from foreknow.graph.knowledge_base import format_relation_name
from foreknow.graph.query.questions import find_bracketed_names
from foreknow.io.conll import read_conll
from foreknow.logic.rules.syntax import RuleSource

FIELD_COUNT = 8
PHRASE_COUNT = 100_000


def measure_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def benchmark_span_counts():
    """Time inference under a span-count rule for each of `FIELD_COUNT` fields."""
    tags = ["O", *(f"{prefix}-F{index}" for index in range(FIELD_COUNT) for prefix in "BI")]
    scheme = [
        f'forall i: tag[i] = "I-F{index}" -> tag[i-1] in ("B-F{index}", "I-F{index}")' for index in range(FIELD_COUNT)
    ]
    limits = [f'{("at most", "exactly")[index % 2]} 1 of spans("F{index}")' for index in range(FIELD_COUNT)]
    rules = fk.Rules("\n".join(scheme + limits), fk.Tags(tags))
    # Compile the kernels before timing.
    rules(torch.randn(20, len(tags))).marginals.sum()
    rules(torch.randn(20, len(tags))).mode.sum()
    for length in (5_000, 50_000):
        logits = 3 * torch.randn(length, len(tags))
        times = measure_seconds(lambda: rules(logits).mode), measure_seconds(lambda: rules(logits).marginals)
        print_table_row(f"Eight counts on {length:,} tokens: mode, marginals", *times)


def benchmark_phrase_list():
    """Time a rule on a phrase list of CoNLL's organization names, padded with random word sequences."""
    rng = random.Random(0)
    train = list(read_conll(next(get_dataset_directory("conll2003").glob("*train*"))))
    words = [word for example in train for word in example.values["tokens"]]
    names = {
        word
        for example in train
        for word, tag in zip(example.values["tokens"], example.values["tags"])
        if tag.endswith("ORG")
    }
    phrases = [*names, *(" ".join(rng.choices(words, k=rng.randint(2, 5))) for _ in range(PHRASE_COUNT - len(names)))]
    baseline_model = fk.train("tag", train[:200], epochs=0.2)
    texts = [example.values["tokens"] for example in train[-3000:]]
    model_with_rules = baseline_model.with_rules(
        RuleSource('2: forall s in phrases("list", ignore_case): s is "ORG"', lists={"list": phrases})
    )
    baseline_model.predict(texts[:50])
    indexing_seconds = measure_seconds(lambda: model_with_rules.predict(texts[:1]))
    baseline_seconds, seconds_with_rules = (
        min(measure_seconds(lambda: model.predict(texts)) for _ in range(2))
        for model in (baseline_model, model_with_rules)
    )
    print_table_row(
        "100,000 phrases: seconds to index; to predict without, and with",
        indexing_seconds,
        baseline_seconds,
        seconds_with_rules,
    )


def benchmark_label_descriptions():
    """Classify the relation that a MetaQA question asks for. A third of the relations have no training example."""
    facts = question_sets.load_film_facts()
    relations_by_pair = defaultdict(set)
    for subject, relation, target in facts:
        relations_by_pair[frozenset((subject, target))].add(format_relation_name(relation))

    def iterate_examples(split):
        for values, _ in question_sets.load_metaqa(1, split):
            (topic,) = find_bracketed_names(values["question"]) or [""]
            if len(relations := relations_by_pair[frozenset((topic, values["answers"][0]))]) == 1:
                yield {"text": values["question"].replace(f"[{topic}]", "it"), "label": next(iter(relations))}

    train = list(iterate_examples("dev"))
    test = list(iterate_examples("test"))[::10]
    scores = defaultdict(list)
    label_names = sorted({example["label"] for example in train})
    for seed in range(5):
        rng = random.Random(seed)
        unseen_labels = rng.sample(label_names, len(label_names) // 3)
        rows = rng.sample([example for example in train if example["label"] not in unseen_labels], 40)
        for variant, options in {
            "classes": {"classes": label_names},
            "labels": {"labels": [{"label": name} for name in label_names]},
        }.items():
            results = fk.train("classify", rows, seed=seed, **options).predict(test)
            for is_unseen in (False, True):
                is_correct = [
                    result["prediction"] == example["label"]
                    for result, example in zip(results, test)
                    if (example["label"] in unseen_labels) == is_unseen
                ]
                scores[variant, "no example" if is_unseen else "some examples"].append(
                    sum(is_correct) / len(is_correct)
                )
    for key, values in scores.items():
        print_table_row(*key, format_confidence_interval(values))


def benchmark_routing():
    """Time the command line on 500 labelled and 50,000 unlabelled rows of three sentences, with 300 random labels."""
    rng = random.Random(0)
    sentences = [
        " ".join(example.values["tokens"])
        for example in read_conll(next(get_dataset_directory("conll2003").glob("*train*")))
    ]
    labels = [(f"area {index // 20}", f"topic {index}", rng.choice(sentences)) for index in range(300)]
    tables = {
        "taxonomy.csv": [("Level 1", "Level 2", "Description"), *labels],
        "train.csv": [
            ("text", "label"),
            *((" ".join(rng.sample(sentences, 3)), rng.choice(labels)[1]) for _ in range(500)),
        ],
        "inbox.csv": [("text",), *((" ".join(rng.sample(sentences, 3)),) for _ in range(50_000))],
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, rows in tables.items():
            with Path(directory, name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
        command = "train classify train.csv --labels taxonomy.csv --unlabelled inbox.csv --out model"
        subprocess.run([sys.executable, "-m", "foreknow", *command.split()], cwd=directory, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print_table_row("Routing: seconds to train, peak GB", usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    studies = {
        "counts": benchmark_span_counts,
        "phrases": benchmark_phrase_list,
        "descriptions": benchmark_label_descriptions,
        "routing": benchmark_routing,
    }
    for name in sys.argv[1:] or studies:
        studies[name]()

"""The Hugging Face Trainer and scikit-learn integrations on public data, compared with the same code without rules."""

import argparse
import gzip
import tempfile
from collections import defaultdict
from functools import cache, partial

import numpy as np
import transformers
from common import (
    EXAMPLES_DIRECTORY,
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    get_dataset_directory,
    load_or_compute,
    measure_cpu_time,
    print_table_row,
)

from foreknow.data import schemes
from foreknow.io.conll import read_conll
from foreknow.logic.rules.parser import to_rule_source

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TAGS = ["O", *(f"{prefix}-{entity_type}" for entity_type in ("PER", "ORG", "LOC", "MISC") for prefix in "BI")]
TRAIN_SENTENCE_COUNT = 300
DEV_SENTENCE_COUNT = 100
SST2_SAMPLE_SIZE = 6000


@cache
def load_conll_sentences(name):
    rows = (example.values for example in read_conll(get_dataset_directory("conll2003") / name))
    return [{"tokens": values["tokens"], "ner_tags": schemes.convert_tags(values["tags"], "BIO")} for values in rows]


def compute_span_f1(rows, predicted_tags):
    true_spans, predicted_spans = (
        {
            (index, span)
            for index, tags in enumerate(tag_sequences)
            for span in schemes.extract_spans([tag or "O" for tag in tags])
        }
        for tag_sequences in (get_column(rows, "ner_tags"), predicted_tags)
    )
    return 2 * len(true_spans & predicted_spans) / (len(true_spans) + len(predicted_spans))


def evaluate_huggingface(method, seed):
    """Return the test F1 on CoNLL with and without rules. The confidences are fitted on the dev sentences."""
    from foreknow.integrations.huggingface import RulesTrainer

    source = to_rule_source(EXAMPLES_DIRECTORY / "entities.rules")
    rows = load_conll_sentences("eng.train.gz")
    rules = type(source)(f"{source.text}\n{(EXAMPLES_DIRECTORY / 'transitions.rules').read_text()}", lists=source.lists)
    sampled_rows = [
        rows[index]
        for index in np.random.default_rng(seed).permutation(len(rows))[: TRAIN_SENTENCE_COUNT + DEV_SENTENCE_COUNT]
    ]
    transformers.set_seed(seed)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        ENCODER, id2label=dict(enumerate(TAGS)), attn_implementation="eager", attention_probs_dropout_prob=0
    )
    model.get_input_embeddings().requires_grad_(False)
    settings = {"learning_rate": 3e-4, "num_train_epochs": 5, "bf16": True, "seed": seed}
    runtime_settings = {"save_strategy": "no", "disable_tqdm": True, "per_device_eval_batch_size": 64, "use_cpu": True}
    with tempfile.TemporaryDirectory() as directory:
        trainer_options = {
            "args": transformers.TrainingArguments(directory, **settings, **runtime_settings),
            "processing_class": transformers.AutoTokenizer.from_pretrained(ENCODER),
        }
        trainer = RulesTrainer(
            model,
            train_dataset=sampled_rows[DEV_SENTENCE_COUNT:],
            eval_dataset=sampled_rows[:DEV_SENTENCE_COUNT],
            rules=rules,
            method=method,
            **trainer_options,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = measure_cpu_time(trainer.train)[1]
        test = sorted(load_conll_sentences("eng.testb.gz"), key=lambda sentence: len(sentence["tokens"]))
        f1_with_rules = compute_span_f1(test, trainer.decode(test))
        unconstrained_trainer = RulesTrainer(model, rules="", **trainer_options)
        return {
            "rules": f1_with_rules,
            "alone": compute_span_f1(test, unconstrained_trainer.decode(test)),
            "cpu": seconds,
        }


def load_sst2(name):
    lines = (gzip.open if name.endswith("gz") else open)(
        get_dataset_directory("sst2") / f"stsa.binary.{name}", "rt", encoding="utf-8"
    )
    with lines:
        labels, texts = zip(*(line.strip().split(" ", 1) for line in lines))
    return list(texts), np.array(labels, dtype=int)


def evaluate_scikit_learn(seed):
    """Return the test accuracy on SST-2 with and without the rule on "but", whose confidence is learned."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    from foreknow.integrations.sklearn import RulesClassifier

    texts, labels = load_sst2("train.gz")
    test = load_sst2("test")
    sample_indices = np.random.default_rng(seed).permutation(len(texts))[:SST2_SAMPLE_SIZE]
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression(alpha=0.2))
    model = RulesClassifier(pipeline, '?: text like "{a} but {b}" -> label = label(b)')
    model.fit([texts[index] for index in sample_indices], labels[sample_indices])
    return {"rules": model.score(*test), "alone": model.estimator_.score(*test)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seed_count = parser.parse_args().seeds
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    variants = {
        f"Trainer, {method}": partial(evaluate_huggingface, method) for method in ("decode", "distil", "through")
    }
    results_by_variant = defaultdict(list)
    for seed in range(seed_count):
        for name, run in (variants | {"scikit-learn": evaluate_scikit_learn}).items():
            results_by_variant[name].append(load_or_compute(f"tools/{name.split()[-1]}-{seed}", partial(run, seed)))
    print_table_row("", "baseline", "with rules", "gain", "its network alone", "gain")
    for name, results in results_by_variant.items():
        baseline_results = results_by_variant["Trainer, decode"] if name.startswith("Trainer") else results
        score_groups = [
            (get_column(results, key), compute_paired_differences(results, key, baseline_results, "alone"))
            for key in ("rules", "alone")
        ]
        print_table_row(
            name,
            format_confidence_interval(get_column(baseline_results, "alone")),
            *(format_confidence_interval(values) for group in score_groups for values in group),
        )


if __name__ == "__main__":
    main()

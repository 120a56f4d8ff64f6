"""Question answering with default options: test accuracy, calibration and faithfulness of the evidence.

Usage: questions.py [all | text | unmarked | graftnet | fusion]...
"""

import resource
import sys
import time
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import question_sets
import torch
from common import (
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    load_or_compute,
    measure_cpu_time,
    print_table_row,
)

from foreknow.nn.encoder import DEFAULT_ENCODER, TextEncoder
from foreknow.tasks.question_answering import training
from foreknow.tasks.question_answering.config import QuestionAnsweringConfig
from foreknow.tasks.question_answering.dataset import QuestionDataset
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder
from foreknow.tasks.question_answering.ranking import IDENTITY_CALIBRATION, rank_candidates
from foreknow.training.context import start_training

SEEDS = range(5)
HOPS = (1, 2, 3)
TEST_SAMPLE_SIZE = 2000
CALIBRATION_BIN_COUNT = 10
REMOVED_ITEM_COUNT = 5


@cache
def load_encoder():
    return FrozenEncoder(TextEncoder(DEFAULT_ENCODER), torch.device("cpu"))


def build_training_data(examples, facts, texts=(), **options):
    """Return `(dataset, config)`."""
    return QuestionDataset.from_sources(examples, facts, list(texts)), QuestionAnsweringConfig(**options)


def train_model(training_data, **options):
    """Return the model and its cost: CPU seconds as `training`, and the peak memory in GB as `peak`."""
    start = time.process_time()
    dataset, config = training_data
    config = replace(config, **options)
    with start_training("cpu", config.seed, report_diagnostics=False) as context:
        model = training.train_model(dataset, load_encoder(), config, context)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return model, {"training": time.process_time() - start, "peak": peak}


def train_and_evaluate(training_data, test, **options):
    model, cost = train_model(training_data, **options)
    return model.evaluate(test) | cost


def measure_ask_latency(model, hops):
    """Return the median and 95th percentile of the time of `model.ask`, in ms, with an empty question cache."""
    times = []
    for example in question_sets.load_metaqa(hops, "test")[::70]:
        model.encoder.prediction_cache.clear()
        times.append(
            measure_cpu_time(lambda: model.ask(example.values["question"].replace("[", "").replace("]", "")))[1]
        )
    return (1e3 * np.percentile(times, [50, 95])).tolist()


def format_scores(*results):
    return [f"{100 * result['hits_at_1']:.1f} ({100 * result['f1']:.1f})" for result in results]


def benchmark_all_facts():
    facts = question_sets.load_film_facts()
    results = [
        load_or_compute(
            f"metaqa-all-{hops}",
            lambda: train_and_evaluate(
                build_training_data(question_sets.load_metaqa(hops, "dev"), facts),
                question_sets.load_metaqa(hops, "test"),
            ),
        )
        for hops in HOPS
    ]
    print_table_row("All facts", *format_scores(*results))
    print_table_row("Seconds to train", *(round(result["training"]) for result in results))
    result = load_or_compute(
        "metaqa-none", lambda: train_and_evaluate(build_training_data([], facts), question_sets.load_metaqa(1, "test"))
    )
    print_table_row("No questions", *format_scores(result))


def compute_calibration_error(model, test):
    """Return the expected calibration error of the returned answers, with equal weight for each question."""
    records = [
        (answer["probability"], answer["answer"] in example.values["answers"], 1 / len(result["answers"]))
        for example, result in zip(test, model.stream(test))
        for answer in result["answers"]
    ]
    probabilities, is_correct, weights = np.array(records).T
    bin_indices = (probabilities * CALIBRATION_BIN_COUNT).astype(int)
    return np.abs(np.bincount(bin_indices, weights * (probabilities - is_correct))).sum() / weights.sum()


def measure_faithfulness(model, test, question_count=200):
    """Return three mean probabilities of the top answer.

    They are computed with all evidence, without the answer's top `REMOVED_ITEM_COUNT` evidence items, and without
    the same number of other items that the reasoner visited.
    """
    rng = np.random.default_rng(0)
    rows = []
    for index in rng.permutation(len(test)):
        question = model.linker.link_question(test[index].values["question"])
        if not question.topics or not (
            ranking := rank_candidates(model.reasoners, [question], model.calibration_weights)
        ).get_answer_range(0):
            continue
        top_items = list(dict.fromkeys(step.item for step in ranking.trace_evidence(0, 20, 0.0)))[:REMOVED_ITEM_COUNT]
        other_items = np.setdiff1d(
            np.concatenate([hop.items for hop in ranking.reasoner_scores[0].build_trace()[1]]), [*top_items, -1]
        )
        rows.append([ranking.probabilities[0]])
        for removed_items in (top_items, rng.permutation(other_items)[:REMOVED_ITEM_COUNT]):
            ablated_ranking = rank_candidates(
                model.reasoners, [question], model.calibration_weights, lambda items: ~np.isin(items, removed_items)
            )
            rows[-1].append(ablated_ranking.probabilities[ablated_ranking.entities == ranking.entities[0]].sum())
        if len(rows) == question_count:
            break
    return np.mean(rows, 0).tolist()


def evaluate_late_fusion(training_data, test, **options):
    """Evaluate late fusion, and separately its two networks, which use only facts and only text."""
    model, _ = train_model(training_data, fusion="late", **options)
    single_source_models = (
        replace(model, reasoners=[reasoner], calibration_weights=IDENTITY_CALIBRATION) for reasoner in model.reasoners
    )
    return {
        name: variant.evaluate(test) for name, variant in zip(("late", "facts", "text"), (model, *single_source_models))
    }


def sample_questions(test):
    return [test[index] for index in np.random.default_rng(0).permutation(len(test))[:TEST_SAMPLE_SIZE]]


@cache
def load_half_facts_with_text(hops):
    return build_training_data(
        question_sets.load_metaqa(hops, "dev"), question_sets.load_film_facts(50), question_sets.load_articles()
    )


def benchmark_with_text():
    def run(hops):
        model, cost = train_model(load_half_facts_with_text(hops))
        test = question_sets.load_metaqa(hops, "test")
        checks = {
            "calibration": compute_calibration_error(model, sample_questions(test)),
            "faithful": measure_faithfulness(model, test),
        }
        return model.evaluate(test) | cost | checks | {"ms": measure_ask_latency(model, hops)}

    for hops in HOPS:
        print_table_row(hops, load_or_compute(f"metaqa-text-{hops}", lambda: run(hops)))


def benchmark_fusion():
    """Compare early fusion, late fusion and each single source. Every network trains for one epoch."""

    def evaluate_variants(hops, seed):
        test = sample_questions(question_sets.load_metaqa(hops, "test"))
        options = {"seed": seed, "epochs": 1}
        return evaluate_late_fusion(load_half_facts_with_text(hops), test, **options) | {
            "early": train_and_evaluate(load_half_facts_with_text(hops), test, **options)
        }

    runs = [
        {hops: load_or_compute(f"metaqa-fusion-{hops}-{seed}", lambda: evaluate_variants(hops, seed)) for hops in HOPS}
        for seed in SEEDS
    ]
    for name in ("early", "late", "facts", "text"):
        variant_results = [[run[hops][name] for run in runs] for hops in HOPS]
        early_results = [[run[hops]["early"] for run in runs] for hops in HOPS]
        print_table_row(
            name, *(format_confidence_interval(get_column(results, "hits_at_1")) for results in variant_results)
        )
        if name != "early":
            differences = [
                compute_paired_differences(early, "hits_at_1", variant)
                for early, variant in zip(early_results, variant_results)
            ]
            print_table_row(f"early minus {name}", *map(format_confidence_interval, differences))


def benchmark_graftnet():
    train = question_sets.load_metaqa(1, "dev")
    test = sample_questions(question_sets.load_metaqa(1, "test"))
    options = {"method": "graftnet", "epochs": 1, "passages": 8}
    for percentage in (10, 30, 50, 100):
        get_training_data = cache(
            lambda: build_training_data(
                train, question_sets.load_film_facts(percentage), question_sets.load_articles(), **options
            )
        )

        late = load_or_compute(f"graftnet-late-{percentage}", lambda: evaluate_late_fusion(get_training_data(), test))
        early = load_or_compute(f"graftnet-early-{percentage}", lambda: train_and_evaluate(get_training_data(), test))
        print_table_row(f"{percentage}%", *format_scores(late["facts"], late["text"], late["late"], early))


def benchmark_unmarked_questions():
    facts = question_sets.load_film_facts()
    train, test = question_sets.load_wikimovies()
    result = load_or_compute("wikimovies", lambda: train_and_evaluate(build_training_data(train, facts), test))
    print_table_row("WikiMovies", *format_scores(result))
    for hops in (2, 3):
        path_facts, path_train, path_test = question_sets.load_pathquestion(hops)
        result = load_or_compute(
            f"pathquestion-{hops}", lambda: train_and_evaluate(build_training_data(path_train, path_facts), path_test)
        )
        print_table_row(f"PathQuestion, {hops} hops", *format_scores(result))

    def evaluate_conjunctions(example_count):
        """Train with `example_count` conjunctive questions. Only these have a year as topic; MetaQA's do not."""
        conjunctions = question_sets.generate_conjunctive_questions(facts, example_count, 0)
        model, _ = train_model(build_training_data(question_sets.load_metaqa(1, "dev") + conjunctions, facts))
        return {
            name: model.evaluate(question_sets.generate_conjunctive_questions(facts, 1000, 1, name == "years"))
            for name in ("people", "years")
        }

    for example_count in (0, 300):
        result = load_or_compute(f"joined-{example_count}", lambda: evaluate_conjunctions(example_count))
        print_table_row(f"Two conditions, {example_count} examples", *format_scores(result["people"], result["years"]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    studies = {
        "all": benchmark_all_facts,
        "text": benchmark_with_text,
        "unmarked": benchmark_unmarked_questions,
        "graftnet": benchmark_graftnet,
        "fusion": benchmark_fusion,
    }
    for name in sys.argv[1:] or studies:
        studies[name]()

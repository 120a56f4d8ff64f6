"""Single-thread CPU time of question answering: retrieval, training, `ask`, and scaling with the number of facts."""

import resource
import warnings

import numpy as np
import question_sets
import scipy.sparse
import torch
from common import measure_cpu_time, measure_median_times, print_table_row
from questions import build_training_data, load_encoder, measure_ask_latency, train_model

from foreknow.data.documents import Document
from foreknow.data.facts import Facts
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.questions import EntityLinker
from foreknow.graph.retrieval.pagerank import compute_pagerank
from foreknow.tasks.question_answering import training
from foreknow.tasks.question_answering.linked_examples import link_examples

CONTINUE_PROBABILITY = 0.2
MAX_ITERATIONS = 30
TARGET_RECALL = 0.97
PASSAGE_COUNT = 50
PASSAGE_WORD_COUNT = 40
BATCH_SIZE = 16


def benchmark_retrieval(facts, top_k):
    """Compare personalized PageRank with SciPy power iteration, at the fewest iterations that reach `TARGET_RECALL`."""
    graph = KnowledgeBase.from_sources(facts, []).adjacency
    degrees = np.diff(graph.offsets)
    transition_matrix = scipy.sparse.csr_array(
        (np.repeat(CONTINUE_PROBABILITY / degrees, degrees), graph.targets, graph.offsets)
    ).T.tocsr()
    seeds = np.random.default_rng(0).integers(len(degrees), size=50)

    def run_power_iteration(seed, iteration_count):
        scores = np.zeros(len(degrees))
        for _ in range(iteration_count + 1):
            scores = transition_matrix @ scores if scores[seed] else scores
            scores[seed] += 1 - CONTINUE_PROBABILITY
        return np.argpartition(-scores, top_k)[:top_k], scores

    def run_push_pagerank(seed):
        return compute_pagerank(graph.offsets, graph.targets, np.array([seed]), top_k)[0]

    exact_scores = [run_power_iteration(seed, MAX_ITERATIONS)[1] for seed in seeds]
    top_k_masks = [(scores > 0) & (scores >= np.sort(scores)[-top_k] * (1 - 1e-9)) for scores in exact_scores]

    def compute_recall(retrieve):
        return np.mean([mask[retrieve(seed)].sum() / min(top_k, mask.sum()) for seed, mask in zip(seeds, top_k_masks)])

    iteration_count = next(
        iteration_count
        for iteration_count in range(1, MAX_ITERATIONS)
        if compute_recall(lambda seed: run_power_iteration(seed, iteration_count)[0]) >= TARGET_RECALL
    )
    times = measure_median_times(
        {
            "foreknow": lambda: list(map(run_push_pagerank, seeds)),
            "SciPy": lambda: [run_power_iteration(seed, iteration_count) for seed in seeds],
        }
    )
    print_table_row(
        f"PageRank, top {top_k}, ms",
        *(1e3 * seconds / len(seeds) for seconds in times.values()),
        f"{times['SciPy'] / times['foreknow']:.1f}x",
    )
    print_table_row("Its recall, and SciPy's steps", compute_recall(run_push_pagerank), iteration_count)


def benchmark_graftnet(facts, question_count=256):
    """Measure the training throughput of GRAFT-Net with width 80 and 3 layers, excluding retrieval."""
    passages = [
        Document(*passage[:2], " ".join(passage.text.split()[:PASSAGE_WORD_COUNT]))
        for passage in question_sets.load_articles()
        if len(passage.text.split()) >= PASSAGE_WORD_COUNT
    ]
    dataset, config = build_training_data(
        question_sets.load_metaqa(1, "dev")[::30],
        facts,
        passages,
        method="graftnet",
        passages=PASSAGE_COUNT,
        batch_size=BATCH_SIZE,
    )
    reasoner = training.build_reasoner(dataset, load_encoder(), dataset.sources, config)
    linked_examples = link_examples(
        dataset.examples, EntityLinker(dataset.knowledge_base.names, (), ()), dataset.knowledge_base
    )
    reasoner.start_training(
        dataset.knowledge_base, [example.question for example in linked_examples if example.is_usable], {}
    )
    examples_with_all_passages = [
        example
        for example in linked_examples
        if example.is_usable and len(reasoner.retrieval_cache[id(example.question)].passages) == PASSAGE_COUNT
    ]
    optimizer = torch.optim.AdamW(reasoner.get_parameter_groups(1e-3), fused=True)

    def train_epoch():
        for start in range(0, question_count, BATCH_SIZE):
            training.compute_answer_loss(
                reasoner, (examples_with_all_passages * question_count)[start : start + BATCH_SIZE], None
            ).backward()
            optimizer.step()
            optimizer.zero_grad()

    train_epoch()
    print_table_row("GRAFT-Net with text, questions per second", question_count / measure_cpu_time(train_epoch)[1])


def benchmark_graph_size(facts):
    """Time indexing and `ask` on 1 and 10 renamed copies of `facts`, then through an entity of degree 1,000,000."""
    model, _ = train_model(build_training_data(question_sets.load_metaqa(3, "dev"), facts), epochs=1)
    for copy_count in (1, 10):
        suffixes = ["", *(f" q{index}" for index in range(1, copy_count))]
        triples = [(head + suffix, relation, tail + suffix) for suffix in suffixes for head, relation, tail in facts]
        knowledge_base, seconds = measure_cpu_time(lambda: KnowledgeBase.from_sources(Facts.from_rows(triples), []))
        print_table_row(
            f"{len(triples):,} facts: seconds to index; ms to ask",
            seconds,
            *measure_ask_latency(model.set_knowledge_base(knowledge_base), 3),
        )
    hub_facts = [("Titanic", "starred_actors", f"extra {index}") for index in range(1_000_000)]
    model.set_knowledge_base(KnowledgeBase.from_sources(Facts.from_rows([*facts, *hub_facts]), []))
    result, seconds = measure_cpu_time(lambda: model.ask("who directed the films that share actors with Titanic"))
    print_table_row(
        "Through the hub: seconds, incomplete, peak GB",
        seconds,
        result.get("incomplete", False),
        resource.getrusage(0).ru_maxrss / 1e6,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    films = question_sets.load_film_facts()
    for top_k in (50, 100, 500):
        benchmark_retrieval(films, top_k)
    benchmark_graftnet(films)
    benchmark_graph_size(films)

"""Horn clauses compared with ProbLog, grammars with NLTK, a relational model with pgmpy, and a million clauses.

Usage: relations_speed.py [million | horn | grammar | relational]...
Times are CPU seconds on one thread. Each comparison also reports the largest difference between the results.
"""

import math
import random
import resource
import sys
import time

import numpy as np
import torch
from common import get_dataset_directory, measure_cpu_time, print_table_row

import foreknow as fk
from foreknow.logic.grammar.notation import Terminal
from foreknow.logic.grammar.trees import read_trees

SMOKERS_PROGRAM = """
0.3::stress(X) :- person(X).
0.2::influences(X,Y) :- friend(X,Y).
smokes(X) :- stress(X).
smokes(X) :- friend(Y,X), influences(Y,X), smokes(Y).
0.4::asthma(X) :- smokes(X).
"""


def build_smokers_program(person_count, friendship_count):
    """Return the program for a symmetric friendship graph: a ring with random chords."""
    rng = random.Random(0)
    pairs = {(person, (person + 1) % person_count) for person in range(person_count)}
    while len(pairs) < friendship_count:
        pair = tuple(rng.sample(range(person_count), 2))
        pairs |= {pair} if pair[::-1] not in pairs else set()
    facts = [f"person({person})." for person in range(person_count)] + [
        f"friend({a},{b}). friend({b},{a})." for a, b in sorted(pairs)
    ]
    return SMOKERS_PROGRAM + "\n".join(facts)


def benchmark_horn_clauses(person_count=6, friendship_count=8, evidence_set_count=1000):
    """Compare with ProbLog's fastest back end here, an SDD that is compiled once for all evidence sets."""
    from problog import get_evaluatable
    from problog.logic import Term
    from problog.program import PrologString

    text = build_smokers_program(person_count, friendship_count)
    rng = random.Random(0)
    evidence_sets = [
        {f"asthma({person})": rng.random() < 0.3 for person in range(person_count)} for _ in range(evidence_set_count)
    ]

    def run_foreknow():
        return fk.HornProgram(text)("smokes", evidence_sets).probabilities()

    def run_problog():
        evidence_declarations = " ".join(f"evidence({atom}, none)." for atom in evidence_sets[0])
        circuit = get_evaluatable("sdd").create_from(PrologString(f"{text}\n{evidence_declarations} query(smokes(_))."))
        terms = {atom: Term.from_string(atom) for atom in evidence_sets[0]}
        results = [
            circuit.evaluate(evidence={terms[atom]: truth for atom, truth in evidence.items()})
            for evidence in evidence_sets
        ]
        return {str(atom): [result[atom] for result in results] for atom in results[0]}

    fk.HornProgram(build_smokers_program(3, 3))("smokes", evidence_sets[:0]).probabilities()
    actual, foreknow_seconds = measure_cpu_time(run_foreknow)
    expected, peer_seconds = measure_cpu_time(run_problog)
    error = max(np.abs(np.subtract(actual[atom], expected[atom])).max() for atom in expected)
    print_table_row(
        f"{evidence_set_count:,} evidence sets, {person_count} smokers in a cyclic graph",
        foreknow_seconds,
        f"{peer_seconds:.3g} (ProbLog, SDD)",
        f"{peer_seconds / foreknow_seconds:.0f}x",
        f"{error:.0e}",
    )


def benchmark_grammar(sentence_count=10):
    import nltk

    directory = get_dataset_directory("gum_trees")
    grammar = fk.Grammar.from_trees(directory / "train")
    rules = [
        nltk.ProbabilisticProduction(
            nltk.Nonterminal(left),
            [str(symbol) if isinstance(symbol, Terminal) else nltk.Nonterminal(symbol) for symbol in right],
            prob=probability,
        )
        for (left, right), probability in zip(grammar.rules, grammar.log_weights.exp().tolist())
    ]
    peer_parser = nltk.ViterbiParser(nltk.PCFG(nltk.Nonterminal(grammar.start), rules), max_time=None)
    trees = [
        tree for file in sorted((directory / "train").iterdir()) for tree in read_trees(file.read_text(), file.name)
    ]
    sentences = random.Random(0).sample(
        [tree.leaves() for tree in trees if 8 <= len(tree.leaves()) <= 15], sentence_count
    )
    grammar.parse(sentences[0])
    actual, foreknow_seconds = measure_cpu_time(lambda: [grammar.parse(sentence)[1] for sentence in sentences])
    expected, peer_seconds = measure_cpu_time(
        lambda: [math.log(next(peer_parser.parse(sentence)).prob()) for sentence in sentences]
    )
    error = np.abs(np.subtract(actual, expected)).max()
    print_table_row(
        f"Best parses of {sentence_count} sentences of 8 to 15 tokens, {len(rules):,} rules",
        foreknow_seconds,
        f"{peer_seconds:.3g} (NLTK)",
        f"{peer_seconds / foreknow_seconds:.0f}x",
        f"{error:.0e}",
    )


def benchmark_relational_model(pupil_count=6, course_count=3):
    """Compare with pgmpy on the manually unrolled network, in which each aggregate is a separate node."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    model = fk.RelationalModel(
        "mark.pupil -> pupil\nmark.course -> course\npupil.skill: 0, 1\ncourse.level: 0, 1\n"
        "mark.grade: 0, 1, 2 <- pupil.skill, course.level\npupil.prize: 0, 1 <- max(mark.grade)"
    )
    shapes = {"pupil.skill": (2,), "course.level": (2,), "mark.grade": (2, 2, 3), "pupil.prize": (4, 2)}
    model.tables = {name: torch.randn(shape).double().softmax(-1) for name, shape in shapes.items()}
    rng = random.Random(0)
    tables = {
        "pupil": [{"id": pupil, "prize": rng.choice([0, 1, ""])} for pupil in range(pupil_count)],
        "course": [{"id": course} for course in range(course_count)],
        "mark": [
            {"id": f"{pupil}-{course}", "pupil": pupil, "course": course, "grade": rng.choice([0, 1, 2, "", ""])}
            for pupil in range(pupil_count)
            for course in range(course_count)
        ],
    }
    network = DiscreteBayesianNetwork()
    max_grade_table = torch.eye(4)[np.indices([3] * course_count).max(0)]

    def add_node(node, table, *parents):
        network.add_node(node)
        network.add_edges_from((parent, node) for parent in parents)
        size = table.shape[-1]
        network.add_cpds(TabularCPD(node, size, table.reshape(-1, size).T.numpy(), list(parents), table.shape[:-1]))

    for course in range(course_count):
        add_node(f"course.level({course}", model.tables["course.level"])
    for pupil in range(pupil_count):
        add_node(f"pupil.skill({pupil}", model.tables["pupil.skill"])
        for course in range(course_count):
            add_node(
                f"mark.grade({pupil}-{course}",
                model.tables["mark.grade"],
                f"pupil.skill({pupil}",
                f"course.level({course}",
            )
        add_node(f"max({pupil}", max_grade_table, *(f"mark.grade({pupil}-{course}" for course in range(course_count)))
        add_node(f"pupil.prize({pupil}", model.tables["pupil.prize"], f"max({pupil}")
    evidence = {
        f"{table}.{column}({record['id']}": record[column]
        for table, column in (("pupil", "prize"), ("mark", "grade"))
        for record in tables[table]
        if record[column] != ""
    }
    query_nodes = [node for node in network if node not in evidence and "." in node]
    engine = VariableElimination(network)
    model(tables).probabilities()
    actual, foreknow_seconds = measure_cpu_time(lambda: model(tables).probabilities())
    expected, peer_seconds = measure_cpu_time(
        lambda: {node: engine.query([node], evidence, show_progress=False).values for node in query_nodes}
    )
    error = max(
        abs(actual[f"{node},{value})"] - probability)
        for node in query_nodes
        for value, probability in enumerate(expected[node])
    )
    print_table_row(
        f"{len(query_nodes)} marginals of a relational model",
        foreknow_seconds,
        f"{peer_seconds:.3g} (pgmpy)",
        f"{peer_seconds / foreknow_seconds:.0f}x",
        f"{error:.0e}",
    )


def benchmark_large_markov_network(person_count=100_000):
    """Time inference on a million ground clauses. The memory is the process's peak, so this must run first."""
    rng = np.random.default_rng(0)
    facts = [("friends", a, b) for a, b in rng.integers(person_count, size=(9 * person_count, 2)).tolist()]
    facts += [f"{'!' * (person % 3 > 0)}smokes({person})" for person in range(0, person_count, 10)]
    rules = fk.MarkovLogic(
        "0.4: forall x, y: friends(x, y) and smokes(x) -> smokes(y)\n1.5: forall x: smokes(x) -> cancer(x)\n"
        "0.5: forall x: not cancer(x)"
    )
    for method in ("propagation", "sampling"):
        rules(facts[:100], "smokes, cancer", approximate=method).probabilities()
        start = time.process_time()
        grounding = rules.ground(facts, "smokes, cancer")
        q = grounding(approximate=method)
        q.probabilities()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print_table_row(
            f"{grounding.instances:,} ground clauses, by {method}",
            time.process_time() - start,
            f"{peak:.2f} GB",
            f"converged: {q.converged}",
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_table_row("Job", "foreknow, s", "Peer, s", "Ratio", "Largest difference")
    studies = {
        "million": benchmark_large_markov_network,
        "horn": benchmark_horn_clauses,
        "grammar": benchmark_grammar,
        "relational": benchmark_relational_model,
    }
    for name in sys.argv[1:] or studies:
        studies[name]()

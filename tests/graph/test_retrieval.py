import numpy as np
import pytest
import torch

from foreknow.data.documents import Document
from foreknow.data.facts import Facts
from foreknow.graph.corpus import END, ENTITY, START
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.nn.recurrent import BiLSTM, PaddingPlan
from foreknow.graph.query.questions import EntityLinker
from foreknow.graph.query.walk import COMBINATION_EXPONENT, EdgeBudget, GraphWalk, HopInstruction
from foreknow.graph.retrieval.pagerank import compute_pagerank

FACTS = Facts.from_rows(
    [
        ("Amélie", "director", "Jean-Pierre Jeunet"),
        ("Rocky II", "director", "Sylvester Stallone"),
        ("Up", "writer", "Robert Harvey"),
        ("New York, New York", "set in", "New York"),
        ("Sylvester Stallone", "alias", "Sly"),
    ]
)


def build_random_knowledge_base(seed, entities=12, facts=30):
    rows = np.random.default_rng(seed).integers([entities, 2, entities], size=(facts, 3))
    return KnowledgeBase.from_sources(Facts.from_rows((f"e{s}", f"r{r}", f"e{o}") for s, r, o in rows), [])


@pytest.mark.parametrize(
    ("text", "expected", "unknown"),
    [
        ("who directed amelie?", ["Amélie"], []),
        ("What did JEAN PIERRE JEUNET make", ["Jean-Pierre Jeunet"], []),
        ("what did Sylvestr Stalone make", ["Sylvester Stallone"], []),
        ("what did Sly make", ["Sylvester Stallone"], []),
        ("Where is New York, New York set", ["New York, New York"], []),
        ("who wrote Up", ["Up"], []),
        ("who came up with it", [], []),
        ("who directed [Rocky III]", [], ["Rocky III"]),
        ("what did Rupert Harvey write", [], ["Rupert Harvey"]),
    ],
)
def test_linking(text, expected, unknown):
    knowledge_base = KnowledgeBase.from_sources(FACTS, [])
    question = EntityLinker(knowledge_base.names, {"make", "came", "write"}, ()).link_question(text)
    assert ([knowledge_base.entities[e] for e in question.seed_entities], question.unknown_names) == (expected, unknown)


def test_passages_link_known_names_and_bring_new_ones():
    passage = Document("a", "Rocky II", "In 1979 😀 sylvester stallone met Carl Weathers.")
    knowledge_base = KnowledgeBase.from_sources(FACTS, [passage, Document("b", "", "Nothing but weather.")])
    mentions = [
        (knowledge_base.entities[row[ENTITY]], passage.text[row[START] : row[END]])
        for row in knowledge_base.corpus.links
    ]
    assert mentions == [
        ("Rocky II", ""),
        ("1979", "1979"),
        ("Sylvester Stallone", "sylvester stallone"),
        ("Carl Weathers",) * 2,
    ]
    assert knowledge_base.corpus.search_passages("how is the weather", [], 5).tolist() == [1]


@pytest.mark.parametrize("seed", range(3))
def test_pagerank_solves_its_linear_system(seed):
    graph = build_random_knowledge_base(seed).adjacency
    degrees = np.diff(graph.offsets)
    transitions = np.zeros((len(degrees),) * 2)
    np.add.at(
        transitions, (graph.targets, np.repeat(np.arange(len(degrees)), degrees)), np.repeat(1 / degrees, degrees)
    )
    exact = np.linalg.solve(np.eye(len(degrees)) - 0.2 * transitions, 0.4 * (np.arange(len(degrees)) < 2))
    entities, scores = compute_pagerank(graph.offsets, graph.targets, np.array([0, 1]), 5, relative_tolerance=1e-8)
    assert scores == pytest.approx(np.sort(exact)[::-1][:5], abs=1e-8)
    assert scores == pytest.approx(exact[entities], abs=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_a_walk_equals_its_formula_over_all_the_facts(seed):
    knowledge_base = build_random_knowledge_base(seed)
    weights = torch.rand(2, 1, 4, dtype=torch.float64, requires_grad=True)

    def run_walk(weights):
        walk = GraphWalk(
            knowledge_base, np.array([0]), np.array([0]), weights.new_ones(1), EdgeBudget(1000, 1000, 0, 0), None
        )
        for hop_weights in weights:
            walk.take_hop(HopInstruction(hop_weights, None, weights.new_full((1,), 0.3), np.ones(1)))
        return weights.new_zeros(len(knowledge_base.entities)).index_put((torch.as_tensor(walk.entities),), walk.masses)

    mass = np.eye(len(knowledge_base.entities))[0]
    for (hop_weights,) in weights.detach().numpy():
        missed = np.ones_like(mass)
        for subject, relation, target in knowledge_base.facts.triples:
            for start, end, edge_type in ((subject, target, 2 * relation), (target, subject, 2 * relation + 1)):
                missed[end] *= (
                    1 - (mass[start] * hop_weights[edge_type] * (0.3 if end == 0 else 1)) ** COMBINATION_EXPONENT
                )
        mass = (1 - missed) ** (1 / COMBINATION_EXPONENT)
    assert run_walk(weights).tolist() == pytest.approx(mass, abs=1e-5)
    assert torch.autograd.gradcheck(run_walk, weights)


def test_ragged_lstm_equals_one_sequence_at_a_time():
    lengths = np.random.default_rng(0).integers(1, 30, 150)
    lstm = BiLSTM(4, 6)
    tokens = torch.randn(lengths.sum(), 4, requires_grad=True)
    forwards, backwards = lstm.directions
    expected = [
        torch.cat([forwards(part)[0], backwards(part.flip(0))[0].flip(0)], 1) for part in tokens.split(lengths.tolist())
    ]
    results = lstm(tokens, PaddingPlan(lengths, tokens.device)), torch.cat(expected)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), tokens) for result in results))

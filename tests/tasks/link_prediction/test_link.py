import csv
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_samples import build_family_facts, split_rows
from paths import STORED_DIRECTORY

import foreknow as fk
from foreknow.data.facts import Facts
from foreknow.graph.nn.embeddings import Embeddings
from foreknow.graph.ranking import AnswerIndex, compute_filtered_ranks
from foreknow.io.graphs import read_graph, read_queries
from foreknow.logic.relational.completion import Completion
from foreknow.logic.rules.syntax import RuleSource

TRAIN, TEST = split_rows(build_family_facts(), 40)
RULES = """
forall x, y: spouse(x, y) -> spouse(y, x)
forall x, y: parent(x, y) -> not parent(y, x)
?: forall x, y, z: parent(x, y) and parent(y, z) -> grandparent(x, z)
?: forall x, y: spouse(x, y) -> sibling(x, y)
"""


@pytest.fixture(scope="module")
def model():
    return fk.train("link", TRAIN, width=64, epochs=60)


def test_ties_rank_in_the_middle_and_known_answers_are_filtered():
    scores = torch.tensor([[1.0, 1, 1, 1, 1], [5, 4, 3, 3, 0]])
    ranks = compute_filtered_ranks(scores, (np.array([0, 1]), np.array([2, 3])), (np.array([1]), np.array([0])))
    assert ranks.tolist() == [3, 2.5]


@pytest.mark.parametrize("negative_sample_count", [1000, 29])
def test_the_loss_is_cross_entropy_and_cubed_moduli(negative_sample_count, monkeypatch):
    """When the draw holds every entity, the sampled loss is the full one."""
    monkeypatch.setattr(torch, "randint", lambda total, *_, **__: torch.arange(total))
    network = Embeddings(30, 3, 8)
    rng = np.random.default_rng(0)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    answers = AnswerIndex(np.r_[rng.integers([30, 3, 30], size=(60, 3)), [[4, 1, 4]]], 30, 3)
    queries, rows, tails = map(
        torch.from_numpy, (answers.list_queries(), *answers.find_answers(answers.list_queries()))
    )
    actual = network.compute_tail_loss(queries, rows, tails, 0.1, negative_sample_count)
    entities, relations = (torch.view_as_complex(p.view(-1, 4, 2)) for p in (network.entities, network.relations))
    heads, query_relations = queries[rows].T
    scores = ((entities[heads] * relations[query_relations]) @ entities.conj().T).real + torch.eye(30)[
        heads
    ] * network.loops[query_relations, None]
    norm = sum((part.abs() ** 3).sum() for part in (entities[heads], relations[query_relations], entities[tails]))
    expected = torch.nn.functional.cross_entropy(scores, tails, reduction="sum") + 0.1 * norm
    torch.testing.assert_close(network(heads, query_relations), scores)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(value, list(network.parameters())) for value in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_it_finds_missing_facts(model):
    assert model.evaluate(TEST)["mrr"] > 0.6
    subject, relation, target = next(fact for fact in TEST if fact[1] == "spouse" and fact[::-1] in TRAIN)
    forward, backward, stated = model.predict(
        [(subject, relation, "?"), ("?", relation, target), (subject, relation, target)]
    )
    assert (forward["prediction"][0], backward["prediction"][0], stated["rank"]) == (target, subject, 1)
    assert all(fact[2] not in row["prediction"] for fact, row in zip(TRAIN, model.predict(TRAIN)))
    assert model.entity_vectors.shape == (len(model.entities), 64)


def test_unknown_names_and_leaks_are_reported(model):
    with pytest.raises(fk.ForeknowError, match="'anm3'. Did you mean 'ann3'"):
        model.predict([("anm3", "sibling", "?")])
    with pytest.warns(fk.ForeknowWarning, match="'sibbling'. Did you mean 'sibling'"):
        assert model.predict([("ANN3", "sibling"), ("ann3", "sibbling")])[1]["prediction"] == []
    with pytest.warns(fk.ForeknowWarning, match="rank at chance"):
        result = model.evaluate([*TEST, *TRAIN[:3], ("stranger", "spouse", "ann3")])
    assert (result["leaked"], result["unknown"]) == (3, 1)


def test_training_facts_do_not_raise_the_score(model):
    assert model.evaluate([*TEST, *TRAIN[:50]]) == model.evaluate(TEST) | {"leaked": 50}
    with pytest.warns(fk.ForeknowWarning, match="training scores"):
        assert model.evaluate(TRAIN[:5])["examples"] == 5


def test_compare_does_not_train_on_test_facts():
    options = {"test": TEST, "seeds": 2, "width": 8, "epochs": 1}
    assert fk.compare("link", [*TRAIN, *TEST], facts=TEST, **options).gain.mean == 0


def test_alias_rows_are_facts_and_still_resolve_names():
    facts = [("big", "synonym", "large"), ("big", "antonym", "small"), ("big", "aka", "huge"), ("tiny", "aka", "wee")]
    model = fk.train("link", facts, width=4, epochs=1)
    assert list(model.facts) == facts
    by_alias, by_name, inverse = model.predict([("huge", "antonym"), ("big", "antonym"), ("?", "aka", "huge")])
    assert by_alias["prediction"] == by_name["prediction"] and "big" not in inverse["prediction"]


def test_votes_agree_with_counting_instances():
    rng = random.Random(0)
    names = "abcd"
    facts = Facts.from_rows([*((x, r, y) for r in "pq" for x in names for y in names if rng.random() < 0.3)])
    clauses = {
        "forall x, y, z: p(x, y) and q(y, z) -> p(x, z)": lambda w, x, y, z: (
            not (w(x, "p", y) and w(y, "q", z)) or w(x, "p", z)
        ),
        "forall x, y: p(x, y) -> not p(y, x)": lambda w, x, y: not (w(x, "p", y) and w(y, "p", x)),
        "forall x, y, z: q(x, y) and q(x, z) -> y = z": lambda w, x, y, z: (
            not (w(x, "q", y) and w(x, "q", z)) or y == z
        ),
        'forall x: not q(x, "a")': lambda w, x: not w(x, "q", "a"),
    }
    completion = Completion(RuleSource("\n".join(f"1: {text}" for text in clauses)), facts)
    known = set(facts)
    queries = np.array(list(itertools.product(range(4), range(4))))
    votes = completion.count_votes(queries)
    actual = np.zeros((4, 16, 4), dtype=int)
    np.add.at(actual, votes[:3], votes.signs)
    for (rule, holds), (row, (head, relation)), tail in itertools.product(
        enumerate(clauses.values()), enumerate(queries), range(4)
    ):
        new = (facts.entities[head], facts.relations[relation % 2], facts.entities[tail])[:: 1 if relation < 2 else -1]
        if new not in known:
            changes = [
                holds(lambda *f, new=new: f in known | {new}, *values) - holds(lambda *f: f in known, *values)
                for values in itertools.product(names, repeat=holds.__code__.co_argcount - 1)
            ]
            assert actual[rule, row, tail] == (changes.count(1) if rule == 0 else sum(changes))


def test_rules_are_learned_stored_and_enforced(tmp_path):
    model = fk.train("link", TRAIN, rules=RULES, out=tmp_path / "model", holdout=0.2, width=16, epochs=4)
    true_rule, false_rule = (entry["confidence"] for entry in model.report["confidences"])
    assert true_rule > 1 and false_rule == 0
    assert [entry["verdict"] for entry in model.report["confidences"]] == ["supported", "no evidence"]
    loaded = fk.load(tmp_path / "model")
    result = loaded.evaluate(TEST)
    assert result == model.evaluate(TEST) and result["mrr"] > result["without_rules"]["mrr"]
    subject, _, target = next(fact for fact in TEST if fact[1] == "spouse" and fact[::-1] in TRAIN)
    row = loaded.predict([(subject, "spouse")], explain=True)[0]
    assert (row["prediction"][0], row["probability"], row["explanation"][0]["rules"][0]["line"]) == (target, 1, 2)
    parent, _, child = next(fact for fact in TRAIN if fact[1] == "parent")
    assert not {parent, child} & set(loaded.predict([(child, "parent")], top=1000)[0]["prediction"])
    with pytest.raises(fk.ForeknowError, match="line 1, column 17.*Did you mean 'spouse'"):
        loaded.with_rules("1: forall x, y: spose(x, y) -> spouse(y, x)")


class DistMult(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, heads, relations, tails):
        return self.scale * (heads * relations) @ tails.T


def test_a_custom_scorer_survives_saving_twice(tmp_path):
    model = fk.train("link", TRAIN, scorer=DistMult(), out=tmp_path / "model", width=32, epochs=80)
    with pytest.raises(fk.ForeknowError, match="with_scorer"):
        fk.load(tmp_path / "model").evaluate(TEST)
    fk.load(tmp_path / "model").save(tmp_path / "copy")
    result = fk.load(tmp_path / "copy").with_scorer(DistMult()).evaluate(TEST)
    assert result == model.evaluate(TEST) and result["mrr"] > 0.2


@pytest.mark.parametrize(
    "text", ["a,b\nb,c\n", "target;;source\nb;;a\nc;;b", "# note\na b\nb c\n", "a\tb\t0.5\nb\tc\t1\nc\ta\t0"]
)
def test_lists_of_edges(text, tmp_path):
    (tmp_path / "edges.txt").write_text(text)
    assert list(read_graph(tmp_path / "edges.txt")) == [("a", "linked", "b"), ("b", "linked", "c")]


@pytest.mark.parametrize("text", ["a,r,?\n", "a r ?", "Relation;Subject\nr;a", "head,relation,tail\na,r,", "a\tr"])
def test_notations_of_a_query(text, tmp_path):
    (tmp_path / "queries.csv").write_text(text)
    assert [query for query, _ in read_queries(tmp_path / "queries.csv")] == [("a", "r", "")]


def test_compare_tells_rules_from_further_facts():
    data = [fact for fact in build_family_facts() if fact[1] != "parent"]
    further_facts = [fact for fact in build_family_facts() if fact[1] == "parent"]
    rule = "forall x, y, z: parent(x, y) and parent(y, z) -> grandparent(x, z)"
    result = fk.compare("link", data, facts=further_facts, rules=rule, seeds=2, width=8, epochs=2)
    assert set(result.parts) == {"rules", "further facts"}
    assert result.verdict == "helps" and all(part.mean > 0.2 for part in result.parts.values())


def test_commands(run):
    irregular = [*TRAIN, *TRAIN[:5], ("=ann1", "sibling", "=ann1")]
    for name, facts in {"facts.csv": irregular, "test.csv": TEST}.items():
        Path(name).write_text("\n".join(map(",".join, facts)))
    Path("my.rules").write_text(RULES.replace("?:", "3:").rsplit("\n", 2)[0])
    run("train link facts.csv --rules my.rules --width 16 --epochs 20 --out model")
    assert len(run("predict model test.csv --json")) == len(TEST)
    assert "spouse(x, y) -> spouse(y, x)" in run("predict model test.csv --explain")
    expected = fk.load("model").predict(TEST, top=2)
    lines = run("predict model test.csv --top 2").splitlines()
    assert lines[0] == f"{'|'.join(expected[0]['prediction'])}\t{expected[0]['probability']:.3f}"
    assert "network alone" in run("evaluate model test.csv")
    run("export model vectors.csv")
    assert "\n'=ann1," in Path("vectors.csv").read_text()
    run("export model vectors.npz")
    assert np.load("vectors.npz")["entity_vectors"].shape == (len(fk.load("model").entities), 16)
    for options in ("--rules my.rules --epochs 3", "--epochs 40"):
        assert (
            run(f"compare link facts.csv --test test.csv --seeds 2 --width 32 --json {options}")[0]["gain"]["mean"]
            > 0.05
        )


def test_no_name_is_exported_as_a_formula_and_top_is_checked(tmp_path):
    names = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1+1"]
    model = fk.train("link", [(name, "is", "odd") for name in names], width=2, epochs=1)
    model.export(tmp_path / "vectors.csv")
    first_cells = [row[0] for row in csv.reader((tmp_path / "vectors.csv").read_text().splitlines())]
    assert set(first_cells) == {"entity", "odd", *(f"'{name}" for name in names)}
    with pytest.raises(fk.ForeknowError, match="`top` must be at least 1, got -1"):
        model.predict([("odd", "is", "?")], top=-1)


def test_the_format_1_model_predicts_as_before_and_after_saving(tmp_path):
    case = json.loads((STORED_DIRECTORY / "format-1-link.json").read_text())
    migrated = fk.load(STORED_DIRECTORY / "format-1-link")
    migrated.save(tmp_path / "model")
    for model in (migrated, fk.load(tmp_path / "model")):
        for actual, expected in zip(model.predict(case["examples"]), case["results"], strict=True):
            assert actual == {key: pytest.approx(value, abs=1e-4) for key, value in expected.items()}


@pytest.mark.parametrize(("name", "min_mrr"), [("umls", 0.95), ("kinship", 0.86)])
def test_on_public_graphs(data, name, min_mrr):
    model = fk.train("link", data / name / "train.txt.gz", dev=data / name / "valid.txt")
    assert model.evaluate(data / name / "test.txt")["mrr"] > min_mrr

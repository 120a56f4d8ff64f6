import json
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_samples import build_community_graph
from paths import STORED_DIRECTORY
from samples import drop_columns, write_csv

import foreknow as fk
from foreknow.graph.neighbours import NeighbourIndex

EDGES, ROWS = build_community_graph()
TRAIN = ROWS[:45]
TEST = ROWS[45:]
FEATURES = drop_columns(ROWS, "label")
LABELS = [{"node": row["node"], "label": row["label"]} for row in ROWS]
SAME_LABEL_RULE = "forall x, y: linked(x, y) -> label(x) = label(y)"


def test_the_network_equals_a_gcn_on_the_entire_graph():
    model = fk.train("nodes", TRAIN, facts=EDGES, features=FEATURES, epochs=5)
    edges = torch.from_numpy(model.facts.triples[:, ::2]).T
    edges = torch.cat([edges, edges.flip(0)], 1)
    hidden_layer = fk.GCN(2, 64)
    hidden_layer.weight = model.network.input_weights
    hidden_layer.bias = model.network.bias
    output_layer = fk.GCN(64, 3)
    output_layer.weight.data = model.network.output_layer.weight.T
    output_layer.bias = model.network.output_layer.bias
    expected = output_layer(hidden_layer(torch.from_numpy(model.features.dense), edges).relu(), edges)
    nodes = np.array([7, 3, 7])
    torch.testing.assert_close(model.compute_logits(nodes), expected[nodes])


def test_sampling_takes_each_edge_equally_often():
    graph = NeighbourIndex(np.c_[np.arange(7), np.arange(7) % 2, np.zeros(7, dtype=int)], 8)
    rng = np.random.default_rng(0)
    rows, edges = graph.find_incoming_edges(np.array([7, *[0] * 3000]), 3, rng)
    assert 0 not in rows and (np.diff(edges.reshape(-1, 3)) > 0).all()
    assert np.bincount(edges) / 3000 == pytest.approx(3 / 7, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"method": "rgcn"}, {"neighbours": 3}, {"method": "rgcn", "batch_size": 16}])
def test_without_features(options):
    assert fk.train("nodes", LABELS[:45], facts=EDGES, epochs=30, **options).evaluate(LABELS[45:])["accuracy"] > 0.75


def test_relations_matter_to_an_rgcn():
    facts = [(f"n{n}", "likes" if n % 2 else "hates", "cheese") for n in range(60)]
    rows = [{"node": f"n{n}", "label": "fan" if n % 2 else "foe"} for n in range(60)]
    assert fk.train("nodes", rows[:20], facts=facts, epochs=30).evaluate(rows[20:])["accuracy"] == 1


def test_text_features_multiple_labels_and_new_nodes(tmp_path):
    rows = [row | {"text": f"A {row['label']} thing", "label": f"{row['label']}|thing"} for row in LABELS]
    model = fk.train(
        "nodes", rows[:45], facts=EDGES, features=drop_columns(rows, "label"), out=tmp_path / "model", epochs=60
    )
    assert model.evaluate(rows[45:])["f1"] > 0.9
    with pytest.warns(fk.ForeknowWarning, match="no edges"):
        assert fk.load(tmp_path / "model").predict([{"node": "new", "text": "blue"}])[0]["prediction"] == [
            "blue",
            "thing",
        ]


def test_a_rule_improves_a_network_that_ignores_the_graph(tmp_path):
    options = {"facts": EDGES, "features": FEATURES, "method": "mlp", "epochs": 30, "rounds": 0}
    rules = f"?: {SAME_LABEL_RULE}\n?: forall x, y: linked(x, y) and red(x) -> blue(y)"
    model = fk.train("nodes", TRAIN[:30], dev=TRAIN[30:], rules=rules, out=tmp_path / "model", **options)
    result = fk.load(tmp_path / "model").evaluate(TEST)
    assert result == model.evaluate(TEST) and result["accuracy"] > result["without_rules"]["accuracy"] + 0.3
    assert model.teacher.confidences[0] >= 1 > model.teacher.confidences[1]
    rows = model.predict(TEST, explain=True)
    assert rows[0]["approximate"] and any(e.get("rules") for row in rows for e in row["explanation"])


def test_hard_rules_hold():
    ring = [(f"n{n}", f"n{(n + 1) % 31}") for n in range(31)]
    rule = "forall x, y: linked(x, y) -> label(x) != label(y)"
    for approximate in ("never", "propagation"):
        model = fk.train("nodes", LABELS[:3], facts=ring, rules=rule, approximate=approximate, epochs=5, rounds=0)
        labels = [row["prediction"] for row in model.predict([name for name, _ in ring])]
        assert labels[:3] == ["red", "green", "blue"] and all(a != b for a, b in zip(labels, labels[1:] + labels[:1]))


def test_unknown_nodes_leaks_and_conflicting_labels_are_reported():
    with pytest.warns(fk.ForeknowWarning, match="'m149'. Did you mean 'n149'"):
        model = fk.train(
            "nodes", [*LABELS[:45], {"node": "m149", "label": "red"}], facts=[*EDGES, *EDGES, ("n1", "n1")], epochs=1
        )
    with pytest.raises(fk.ForeknowError, match="'nn77'. Did you mean 'n77'"):
        model.predict(["nn77"])
    assert model.evaluate(LABELS[40:]) == model.evaluate(LABELS[45:]) | {"leaked": 5}
    with pytest.warns(fk.ForeknowWarning, match="'colour' states 45"):
        fk.train("nodes", LABELS[:45], facts=[(row["node"], "colour", row["label"]) for row in LABELS], epochs=1)
    with pytest.raises(fk.ForeknowError, match="row 46: 'n0' has another label at row 1"):
        fk.train("nodes", [*LABELS[:45], {"node": "n0", "label": "blue"}], facts=EDGES)


def test_first_row_is_data_if_its_node_has_no_edges(tmp_path):
    (tmp_path / "labels.csv").write_text("loner,red\nn0,red\nn1,green\n")
    with pytest.warns(fk.ForeknowWarning, match="no edges"):
        model = fk.train("nodes", tmp_path / "labels.csv", facts=EDGES, epochs=1)
    assert len(model.labels.nodes) == 3
    (tmp_path / "new.txt").write_text("stranger\nn0\n")
    with pytest.raises(fk.ForeknowError, match="line 1: 'stranger' may be a header"):
        model.predict(tmp_path / "new.txt")


def test_no_feature_is_ignored():
    rows = [row | {"age": index, "size": index % 7} for index, row in enumerate(LABELS[:45])]
    model = fk.train("nodes", rows, facts=EDGES, epochs=1)
    with pytest.raises(fk.ForeknowError, match="lacks size"):
        model.predict([{"node": "n1", "age": 3}])
    with pytest.raises(fk.ForeknowError, match="row 2: 'age' is '99', but '1'"):
        model.predict([rows[1], rows[1] | {"age": 99}])
    with pytest.raises(fk.ForeknowError, match="'age' is '99', but '1'"):
        fk.train("nodes", rows, facts=EDGES, features=[{"node": "n1", "age": 99}])


def test_keep_copies_the_cells_of_each_row(tmp_path):
    model = fk.train("nodes", LABELS[:45], facts=EDGES, epochs=1)
    (tmp_path / "new.csv").write_text("ID,Ticket\nn50,007\nn50,008\n")
    results = model.predict(tmp_path / "new.csv", keep=["Ticket", "ID"])
    assert [result["kept"] for result in results] == [{"Ticket": "007", "ID": "n50"}, {"Ticket": "008", "ID": "n50"}]
    with pytest.raises(fk.ForeknowError, match="lacks the column 'Tickte'.*Did you mean 'Ticket'"):
        model.predict(tmp_path / "new.csv", keep="Tickte")


def test_compare_holds_out_a_quarter_of_the_labels():
    result = fk.compare("nodes", LABELS, facts=EDGES, epochs=20, seeds=2)
    assert result.examples == 38 and result.verdict == "helps"
    assert max(result.without) < 0.5 and min(result.with_knowledge) > 0.8


def test_commands(run):
    Path("edges.txt").write_text("\n".join(map(" ".join, EDGES)))
    Path("test.tsv").write_text("\n".join("\t".join(row.values()) for row in LABELS[45:]))
    Path("new.txt").write_text("n100\nn101\n")
    Path("my.rules").write_text(f"1: {SAME_LABEL_RULE}")
    write_csv("labels.csv", [*TRAIN, *({**row, "label": ""} for row in TEST)])
    run("train nodes labels.csv --facts edges.txt --epochs 20 --out model")
    assert [row["node"] for row in run("predict model new.txt --json")] == ["n100", "n101"]
    assert "-linked->" in run("predict model test.tsv --explain --rules my.rules")
    assert run("evaluate model test.tsv --json")[0]["examples"] == len(TEST)
    line = "compare nodes labels.csv --facts edges.txt --test test.tsv --rules my.rules --epochs 10 --seeds 2 --json"
    result = run(line)[0]
    assert result["gain"]["mean"] > 0.3 and set(result["parts"]) == {"rules", "network's use of the graph"}
    assert "--facts" in run("train nodes labels.csv --out other", code=2)


def test_the_format_1_model_predicts_as_before_and_after_saving(tmp_path):
    case = json.loads((STORED_DIRECTORY / "format-1-nodes.json").read_text())
    migrated = fk.load(STORED_DIRECTORY / "format-1-nodes")
    migrated.save(tmp_path / "model")
    for model in (migrated, fk.load(tmp_path / "model")):
        for actual, expected in zip(model.predict(case["examples"]), case["results"], strict=True):
            assert actual == {key: pytest.approx(value, abs=1e-4) for key, value in expected.items()}


def test_on_aifb(data):
    model = fk.train("nodes", data / "aifb" / "trainingSet.tsv", facts=data / "aifb" / "aifb_stripped.nt.gz")
    assert model.evaluate(data / "aifb" / "testSet.tsv")["accuracy"] > 0.88

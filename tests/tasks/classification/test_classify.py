"""Training a classifier with rules, unlabelled examples and learned confidences."""

import math
import tracemalloc

import pandas as pd
import pytest
import torch
from samples import ANIMAL_RULES, drop_columns, generate_animals, generate_loans, generate_reviews, write_csv

import foreknow as fk

MINORS_RULE = 'age < 18 -> label != "approved"'


@pytest.fixture(scope="module")
def animal_model():
    return fk.train("classify", generate_animals(80), rules=ANIMAL_RULES)


def test_multilabel_predictions_satisfy_hard_rules(animal_model):
    result = animal_model.evaluate(generate_animals(300, seed=1))
    assert result["accuracy"] > 0.7 and result["broken"] == 0 < result["without_rules"]["broken"]
    for row in animal_model.predict(pd.DataFrame(drop_columns(generate_animals(100, seed=2, noise=3), "label"))):
        assert set(row["prediction"]) in ({"dog", "animal"}, {"cat", "animal"}, {"car"})
        assert 1 / 3 <= row["probability"] <= min(row["probabilities"]) + 1e-5


def test_rules_can_be_replaced_except_required_ones(animal_model):
    rows = generate_animals(50, seed=3)
    assert not any("cat" in row["prediction"] for row in animal_model.predict(rows, rules=f"not cat\n{ANIMAL_RULES}"))
    for weaker in ("not cat", "\n".join(f"0.1: {rule}" for rule in ANIMAL_RULES.splitlines())):
        with pytest.raises(fk.ForeknowError, match="trained through these rules"):
            animal_model.predict(rows, rules=weaker)
    with pytest.raises(fk.ForeknowError, match="Only training can learn"):
        animal_model.predict(rows, rules=f"{ANIMAL_RULES}?: not cat")


@pytest.mark.parametrize("method", ["distil", "penalty", "decode"])
def test_other_methods_train_a_network_that_is_accurate_without_rules(method):
    model = fk.train("classify", generate_animals(80, noise=0.3), rules=ANIMAL_RULES, method=method, epochs=20)
    assert model.evaluate(generate_animals(200, seed=1, noise=0.3), rules="")["accuracy"] > 0.9


def test_rows_that_violate_a_hard_rule_are_reported_and_tolerated():
    rows = [*generate_loans(150), {"age": 15, "income": 2, "city": "Rome", "label": "approved"}]
    with pytest.warns(fk.ForeknowWarning, match=r"(?s)break hard rules.*1 row: row 151"):
        model = fk.train("classify", rows, rules=MINORS_RULE)
    (result,) = model.predict([{"age": 17, "income": 3, "city": "Paris"}], explain=True)
    assert result["prediction"] == "refused" and result["explanation"][0]["rules"] == [{"line": 1, "text": MINORS_RULE}]
    assert model.evaluate(generate_loans(200, seed=1))["accuracy"] > 0.9


def test_confidences_are_learned_reported_and_saved(tmp_path):
    rules = f'?: {MINORS_RULE}\n?: income > 1 -> label = "refused"\n?: city = "Oslo" -> label = "approved"'
    rules += '\n?: age > 99 -> label = "refused"'
    with pytest.warns(fk.ForeknowWarning, match="never apply.*\n.*age > 99"):
        model = fk.train("classify", generate_loans(200), rules=rules, out=tmp_path / "model")
    report = model.report["confidences"]
    assert [entry["verdict"] for entry in report[:2]] == ["supported", "contradicted"]
    assert report[0]["confidence"] > 1 and report[1]["confidence"] == report[3]["confidence"] == 0
    loaded = fk.load(tmp_path / "model")
    assert loaded.rules.confidences == pytest.approx(model.rules.confidences) and loaded.report == model.report


def test_confidences_are_learned_from_too_few_labels_to_hold_any_out():
    rows = [{"age": age, "label": "refused" if age < 18 else "approved"} for age in range(8, 28)]
    rules = f'?: {MINORS_RULE}\n?: age > 20 -> label = "refused"'
    model = fk.train("classify", rows, rules=rules, epochs=1)
    assert [entry["verdict"] for entry in model.report["confidences"]] == ["supported", "contradicted"]
    assert model.rules.confidences == pytest.approx([entry["confidence"] for entry in model.report["confidences"]])
    assert 1 < model.rules.confidences[0] <= 3.001 and "held_out" not in model.report
    with pytest.warns(fk.ForeknowWarning, match="With holdout=0 .* rules are off"):
        assert fk.train("classify", rows, rules=rules, epochs=1, holdout=0).rules.confidences == [0, 0]


def test_a_rule_that_only_raises_the_odds_is_reported_as_mostly_broken():
    rows = [{"flag": index % 4 == 0, "label": "rare" if index % 12 == 0 else "usual"} for index in range(600)]
    (entry,) = fk.train("classify", rows, rules='?: flag -> label = "rare"', epochs=0.01).report["confidences"]
    assert (entry["verdict"], entry["holds"], entry["applies"]) == ("mostly broken", 50, 150)


def test_training_on_rules_without_labels():
    rules = '3: x0 > 0.8 -> label = "dog"\n3: x1 > 0.8 -> label = "cat"\n3: x2 > 0.8 -> label = "car"'
    model = fk.train(
        "classify",
        unlabelled=drop_columns(generate_animals(300, noise=0.25), "label"),
        rules=rules,
        classes=["dog", "cat", "car"],
    )
    rows = [row | {"label": row["label"].split("|")[0]} for row in generate_animals(200, seed=1, noise=0.25)]
    assert model.evaluate(rows)["without_rules"]["accuracy"] > 0.9


def test_rules_fill_in_a_label_column_that_is_blank():
    rows = [
        drop_columns([row], "label")[0] | {name: int(name in row["label"]) for name in ("dog", "cat", "car")}
        for row in generate_animals(100, noise=0.2)
    ]
    model = fk.train(
        "classify", [row | {"animal": None} for row in rows], label=["dog", "cat", "car", "animal"], rules=ANIMAL_RULES
    )
    assert all(("animal" in row["prediction"]) != ("car" in row["prediction"]) for row in model.predict(rows))
    assert model.evaluate([row | {"animal": 1 - row["car"]} for row in rows])["accuracy"] > 0.95


@pytest.mark.parametrize("knowledge", ["rule", "function"])
def test_self_training_distils_knowledge_into_the_network(knowledge):
    """No labelled row is a minor, so only the unlabelled ones can show the network what the knowledge says."""

    def compute_score(y, inputs):
        return torch.where((torch.tensor(inputs["age"]) < 18) & (y == 0), -20.0, 0.0)

    options = {"rules": f"20: {MINORS_RULE}"} if knowledge == "rule" else {"function": compute_score}
    adults = [row for row in generate_loans(120) if row["age"] >= 18]
    minors = [row for row in generate_loans(600, seed=1) if row["age"] < 18]
    model = fk.train("classify", adults, unlabelled=drop_columns(generate_loans(1000, seed=2), "label"), **options)
    baseline_accuracy = fk.train("classify", adults).evaluate(minors)["accuracy"]
    assert model.evaluate(minors, rules="")["accuracy"] > baseline_accuracy + 0.25


def test_memory_does_not_grow_with_the_unlabelled_file(tmp_path, monkeypatch):
    for module in ("procedure", "task"):
        monkeypatch.setattr(f"foreknow.tasks.supervised.{module}.UNLABELLED_SAMPLE_SIZE", 100)
    peaks = []
    for count in (3000, 3000, 30_000):
        path = write_csv(tmp_path / "more.csv", drop_columns(generate_animals(count), "label"))
        tracemalloc.start()
        fk.train("classify", generate_animals(20), rules=ANIMAL_RULES, unlabelled=path, rounds=1, epochs=1, holdout=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 3_000_000


def test_text_with_the_but_rule(encoder):
    rules = '6: text like "{a} but {b}" -> label = label(b)'
    with pytest.warns(fk.ForeknowWarning, match="never apply"):
        model = fk.train("classify", generate_reviews(60), rules=rules, encoder=encoder, epochs=12)
    assert model.evaluate(generate_reviews(40, seed=1))["accuracy"] == 1
    texts = ["good great fine but the film is bad", "bad dull poor but the film is good", ""]
    assert [row["prediction"] for row in model.predict(texts)][:2] == ["neg", "pos"]
    assert all(math.isfinite(row["probability"]) for row in model.predict(texts))


def test_spellings_of_one_label_are_merged_and_codes_are_not():
    labels = ["Spam", "spam", "spam", "spam.", "NA", "01", "1", "1.0", "a", "A"]
    with pytest.warns(fk.ForeknowWarning, match="'Spam' as 'spam'"):
        model = fk.train("classify", [{"x": index, "label": label} for index, label in enumerate(labels)], epochs=1)
    assert model.schema.names == ["01", "1", "1.0", "A", "NA", "a", "spam"]


def test_training_is_deterministic_and_preserves_the_global_random_state():
    state = torch.get_rng_state()
    first, repeated, other = (
        fk.train("classify", generate_animals(30), seed=seed, epochs=2).predict(generate_animals(5))
        for seed in (1, 1, 2)
    )
    assert first == repeated != other and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": drop_columns(generate_loans(9), "label")}, "lacks the column 'label'"),
        ({"data": generate_loans(9), "rules": "agee < 3 -> label = 'refused'"}, "Did you mean 'age'"),
        (
            {"data": generate_loans(9), "unlabelled": drop_columns(generate_loans(9), "income")},
            "lacks the column 'income', which the network reads",
        ),
        (
            {"data": [*generate_loans(40), generate_loans(1)[0] | {"age": "ten"}]},
            "row 41: 'age' is a column of numbers, but holds 'ten'",
        ),
        (
            {"data": generate_loans(9), "rules": "age > 0 -> label = 'refused'\nlabel = 'approved'"},
            "row 1: no output satisfies",
        ),
        ({"data": generate_loans(1)}, "fewer than two different labels"),
        ({"data": []}, "has no examples"),
        ({"data": generate_loans(9), "is_a": "kind"}, "`is_a` describes a graph. Give the graph with `facts`"),
        ({"data": generate_loans(9), "key": "id"}, "`key` describes a graph"),
        ({"data": generate_loans(9), "labels": [{"label": "a"}], "classes": "b"}, "cannot be combined with `classes`"),
        (
            {"data": generate_loans(9), "function": max, "method": "decode"},
            "`method` must be distil or penalty, got 'decode'",
        ),
        ({"unlabelled": generate_loans(9)}, "names of the labels with `classes`"),
        ({"data": generate_loans(9), "epoch": 3}, "Did you mean 'epochs'"),
        ({"data": generate_loans(9), "method": "distill"}, "Did you mean 'distil'"),
        ({"data": generate_animals(9), "rules": "p cnf 4 1\n1 2 0"}, "which variable is which label"),
        ({"data": generate_reviews(9), "encoder": "/no/such/directory"}, "Cannot load the encoder"),
    ],
)
def test_invalid_input_is_refused(arguments, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.train("classify", **arguments)

"""Taxonomies, the roles of columns, and the options of `predict`."""

import itertools
import math
from pathlib import Path

import openpyxl
import pytest
from samples import generate_animals, generate_loans, generate_reviews, write_csv

import foreknow as fk
from foreknow.io.examples import read_examples
from foreknow.io.facts import read_facts
from foreknow.io.questions import read_questions
from foreknow.io.taxonomy import read_taxonomy

PARENTS = {"animal": "", "dog": "animal", "cat": "animal", "01": "", "car": "01"}
TAXONOMY = [{"label": label, "parent": parent} for label, parent in PARENTS.items()]


def generate_single_label_animals(count):
    return [row | {"label": row["label"].split("|")[0]} for row in generate_animals(count)]


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "Label,Parent\nanimal,\ndog,Animal\ncat,animal\n01,\ncar,01",
        "name;parent\ndog;animal\ncat;animal\ncar;01",
        "id,name,parent_id\n1,animal,\n2,dog,1\n3,cat,1\n4,01,\n5,car,4",
        "Our labels\n\nLevel 1,Level 2,Owner\nanimal,dog,x\n,cat,y\n01,car,z",
        "Area\tTopic\nanimal\t\n\tdog\nanimal\tcat\n01\tcar",
    ],
)
def test_taxonomy_layouts_give_the_same_parents(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    assert read_taxonomy(tmp_path / "labels.csv").parents == PARENTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,parent\na,b\nb,c\nc,b", "line 4: the parents form a cycle: 'b' -> 'c' -> 'b'"),
        ("label,parent\na,\nb,a\nB,a", "line 4: 'B' is listed already, at .*line 3"),
        ("top,leaf\nA,Other\nB,Other", "line 3: 'Other' stands under 'A' already.*'Other \\(B\\)'"),
        ("label,parent\nBilling,\nb,Biling", "line 3: the parent 'Biling' is not a label. Did you mean 'Billing'"),
        ("lable,parent\na,\nb,a", "lacks the column 'label'.*Did you mean 'lable'"),
        ("label,parnet\na,\nb,a", "'parnet'. Did you mean 'parent'"),
    ],
)
def test_invalid_taxonomies_are_refused(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(fk.ForeknowError, match=f"labels.csv.*{message}"):
        read_taxonomy(tmp_path / "labels.csv")


def test_a_label_outside_the_taxonomy_is_refused():
    with pytest.raises(fk.ForeknowError, match="row 3: 'dgo' is not in .* Did you mean 'dog'"):
        fk.train(
            "classify",
            [*generate_single_label_animals(2), generate_single_label_animals(1)[0] | {"label": "dgo"}],
            labels=TAXONOMY,
        )


def test_min_probability_falls_back_to_an_ancestor(tmp_path):
    fk.train(
        "classify",
        generate_single_label_animals(200),
        labels=TAXONOMY,
        rules='x2 < -3 -> label under "animal"',
        epochs=10,
        out=tmp_path / "m",
    )
    rows = [{"x0": 3, "x1": -1, "x2": -1}, {"x0": 1, "x1": 1, "x2": -4}, {"x0": 0.4, "x1": 0.4, "x2": 0.4}]
    results = fk.load(tmp_path / "m").predict(rows, min_probability=0.97, top=3)
    assert [result["prediction"] for result in results] == ["dog", "animal", None]
    assert results[1]["probability"] == pytest.approx(1) and results[1]["top"][2] == {"label": "car", "probability": 0}


def test_labels_imply_their_ancestors():
    rows = [{"labels": row.pop("label")} | row for row in generate_single_label_animals(100)]
    model = fk.train("classify", rows, labels=TAXONOMY, rules='x2 > 9 -> not label under "animal"', epochs=5)
    (result,) = model.predict([{"x0": 4, "x1": 0, "x2": 0}])
    assert set(result["prediction"]) == {"dog", "animal"}
    assert model.evaluate(rows)["broken"] == 0 and len(model.rules.rules) == 4


def test_a_label_with_no_example_starts_from_its_description(encoder, tmp_path):
    taxonomy = [{"label": "pos"}, {"label": "neg"}, {"label": "a", "description": "ann left for new york"}]
    rows = [{"subject": "the film", "body": row["text"], "label": row["label"]} for row in generate_reviews(20)]
    fk.train("classify", rows, labels=taxonomy, text=["subject", "body"], encoder=encoder, epochs=1, out=tmp_path / "m")
    model = fk.load(tmp_path / "m")
    for row in ({"subject": "ann left", "body": "for new york"}, "ann left for new york"):
        assert model.predict([row])[0]["prediction"] == "a"


def test_several_outputs_agree_with_softmaxes_under_the_same_rules(tmp_path):
    rows = [row | {"stars": str(1 + (row["income"] > 0) + (row["income"] > 1))} for row in generate_loans(150)]
    rules = 'age < 18 -> label != "approved"\n2: label = "refused" -> stars + 1 <= 2\n1: stars > income'
    model = fk.train("classify", rows, label=["label", "stars"], rules=rules, epochs=15, out=tmp_path / "m")
    assert model.evaluate(rows)["accuracy of stars"] > 0.8
    for row, result in zip(rows[:12], fk.load(tmp_path / "m").predict(rows[:12])):
        (logits,) = model.compute_logits(list(model.read_examples([row])))
        label_log_probs = dict(zip(["approved", "refused"], logits[:2].log_softmax(0).tolist()))
        star_log_probs = dict(zip((1, 2, 3), logits[2:].log_softmax(0).tolist()))
        scores = {}
        for label, stars in itertools.product(label_log_probs, star_log_probs):
            if row["age"] >= 18 or label != "approved":
                penalty = (2 if label == "refused" and stars > 1 else 0) + (1 if stars <= row["income"] else 0)
                scores[label, stars] = math.exp(label_log_probs[label] + star_log_probs[stars] - penalty)
        label, stars = max(scores, key=scores.get)
        assert result["prediction"] == {"label": label, "stars": str(stars)}
        assert result["probability"] == pytest.approx(scores[label, stars] / sum(scores.values()), abs=1e-4)
    (result,) = model.predict([rows[0] | {"age": 12}], top=2, min_probability=0.9999)
    assert result["prediction"] == {"label": "refused", "stars": None}
    assert result["top"]["label"] == [{"label": "refused", "probability": 1}, {"label": "approved", "probability": 0}]
    assert result["top"]["stars"][0]["probability"] == result["probabilities"]["stars"]
    with pytest.raises(fk.ForeknowError, match="'aproved' is not one of its values. Did you mean 'approved'"):
        model.with_rules('label = "aproved"')


def test_columns_that_the_network_does_not_read():
    options = {"rules": 'age < 18 -> label != "approved"', "epochs": 1}
    model = fk.train("classify", generate_loans(40), ignore="city", rules_only="age", **options)
    assert model.network.columns == ["income"]
    assert model.predict([{"age": 12, "income": 3}])[0]["prediction"] == "refused"
    with pytest.raises(fk.ForeknowError, match="lacks the column 'cty'.*Did you mean 'city'"):
        fk.train("classify", generate_loans(40), ignore="cty", **options)


@pytest.mark.parametrize("name", ["new.csv", "new.jsonl"])
def test_keep_going_reports_invalid_rows(tmp_path, name):
    model = fk.train("classify", generate_single_label_animals(30), rules="x0 < 50", epochs=1)
    path = tmp_path / name
    row_template = "{},1,0,0" if name == "new.csv" else '{{"ref": "{}", "x0": 1, "x1": 0, "x2": 0}}'
    lines = [
        row_template.format("007"),
        "{,",
        row_template.format("b").replace("1,", '"oops",', 1),
        row_template.format("c").replace("1,", "99,", 1),
        row_template.format("NA"),
        "{,",
    ]
    header = ["ref,x0,x1,x2"] if name == "new.csv" else []
    path.write_text("\n".join(header + lines))
    with pytest.warns(fk.ForeknowWarning, match="4 rows could not be handled"):
        results = model.predict(path, keep="ref", keep_going=True)
    assert [result["kept"]["ref"] for result in results] == ["007", None, "b", "c", "NA", None]
    first_line_number = 1 + len(header)
    assert [
        f"line {first_line_number + index}:" in result.get("error", "") for index, result in enumerate(results)
    ] == [0, 1, 1, 1, 0, 1]
    with pytest.raises(fk.ForeknowError, match=f"line {first_line_number + 1}"):
        model.predict(path)


def test_excel_reads_as_csv_does(tmp_path):
    rows = [
        ["text", "amount", "label"],
        ['Say "hi", then\nleave; go|on', 1.5, "NA"],
        ["é", 1200, "01"],
        ["x", None, "1.0"],
    ]
    excel_examples = read_examples(
        write_workbook(tmp_path / "t.xlsx", [[], ["A title"], [], *rows]), ["label"], ["label"]
    )
    csv_examples = read_examples(
        write_csv(tmp_path / "t.csv", [dict(zip(rows[0], row)) for row in rows[1:]]), ["label"], ["label"]
    )
    assert [example.values for example in excel_examples] == [example.values for example in csv_examples]
    assert [example.source_location[-1] for example in excel_examples] == ["5", "6", "7"]
    facts = [("Up, again", "year", "2009"), ("Up, again", "by", "A|B")]
    assert list(read_facts(write_workbook(tmp_path / "f.xlsx", facts))) == facts
    questions = read_questions(write_workbook(tmp_path / "q.xlsx", [("who, then?", "A|B"), ("when", 2009)]))
    assert [example.values["answers"] for example in questions] == [["A", "B"], ["2009"]]
    Path(tmp_path / "bad.xlsx").write_text("no")
    with pytest.raises(fk.ForeknowError, match="as a spreadsheet"):
        read_examples(tmp_path / "bad.xlsx", ())

"""The plain output of predictions."""

import pytest

from foreknow.tasks.registry import get_task

RULE = {"line": 2, "text": "dog -> animal"}
TOP = [{"label": "a", "probability": 0.75}, {"label": "b", "probability": 0.25}]


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        ({"prediction": "a", "probability": 0.75, "top": TOP, "kept": {"id": 7}}, "7\ta\t0.750\ta 0.750\tb 0.250"),
        ({"prediction": ["dog", "animal"], "probability": 1}, "dog|animal\t1.000"),
        ({"prediction": None, "probability": 0.5}, "\t0.500"),
        ({"prediction": {"x": "a", "y": None}, "probability": 0.5, "top": {"x": TOP[:1]}}, "x=a\ty=\t0.500\ta 0.750"),
        ({"prediction": None, "error": "row 2:\n  invalid"}, "\tError: row 2: invalid"),
    ],
)
def test_class_prediction_rows(prediction, expected):
    assert get_task("classify").format_prediction(prediction) == expected


def test_class_explanation_lists_graph_evidence_before_rule_changes():
    explanation = [
        {"name": "animal", "position": None, "before": False, "after": True, "rules": [RULE]},
        {"name": "dog", "concepts": [{"name": "pug", "detection": 0.9}], "edges": [["pug", "is a", "dog"]]},
    ]
    text = get_task("classify").format_prediction({"prediction": ["dog"], "explanation": explanation})
    assert text.splitlines() == [
        "dog",
        "  dog: detected pug 0.90",
        "    pug -is a-> dog",
        "  animal: False -> True",
        "    line 2: dog -> animal",
    ]


def test_tag_explanation_summarizes_scheme_repairs():
    explanation = [
        {"name": "tag", "position": 0, "before": "I-PER", "after": "B-PER", "rules": [{"line": 0, "text": ""}]},
        {"name": "tag", "position": 2, "before": "O", "after": "B-LOC", "rules": [RULE]},
    ]
    prediction = {"prediction": ["B-PER", "O", "B-LOC"], "tokens": ["Bob", "in", "Rome"], "explanation": explanation}
    assert get_task("tag").format_prediction(prediction).splitlines() == [
        "Bob/B-PER in Rome/B-LOC",
        "  The tag scheme made I- into B- at 'Bob'.",
        "  'Rome' at 2: O -> B-LOC",
        "    line 2: dog -> animal",
    ]
    assert get_task("tag").format_prediction({"prediction": None, "error": "invalid"}) == "\tError: invalid"

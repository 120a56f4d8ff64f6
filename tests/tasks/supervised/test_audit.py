"""`check` from Python."""

import pytest
from samples import generate_loans, generate_sentences

import foreknow as fk


def test_counts_match_a_direct_count():
    rows = generate_loans(80)
    applicable = [(number, row) for number, row in enumerate(rows, 1) if row["income"] > 0]
    violations = [f"row {number}" for number, row in applicable if row["label"] != "approved"]
    audit = fk.check('1: income > 0 -> label = "approved"', rows)
    (entry,) = audit["rules"]
    assert audit["examples"] == 80 and violations
    assert (entry["applies"], entry["rows"]) == (len(applicable), len(violations))
    assert entry["holds"] == len(applicable) - len(violations) and entry["broken_at"] == violations[:5]


def test_the_task_is_inferred_from_the_rules():
    rows = generate_sentences(20)
    audit = fk.check('forall i: word[i] = "Rome" -> tag[i] = "B-LOC"', rows)
    (entry,) = (entry for entry in audit["rules"] if entry["line"])
    assert entry["applies"] == entry["holds"] == sum("Rome" in row["tokens"] for row in rows) > 0


def test_a_taxonomy_gives_the_classes_without_data():
    taxonomy = [{"label": "animal"}, {"label": "dog", "parent": "animal"}, {"label": "car"}]
    audit = fk.check('not label under "animal"', labels=taxonomy)
    assert audit["examples"] is None and audit["never_hold"] == ['label = "animal"', 'label = "dog"']


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "link"}, "`task` must be classify or tag, got 'link'"),
        ({"epochs": 3}, "Unknown option 'epochs' for check"),
        ({"lable": "y"}, "Did you mean 'label'"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(fk.ForeknowError, match=message):
        fk.check("a -> b", **options)

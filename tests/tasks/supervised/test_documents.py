"""Examples are grouped by document only where rules tie them, or to keep a split free of leaks."""

import pytest
from samples import generate_loans

import foreknow as fk
from foreknow.data.examples import Example
from foreknow.tasks.registry import get_config_class, get_task
from foreknow.tasks.supervised import documents

MINORS_RULE = 'age < 18 -> label = "refused"'
DOCUMENT_RULE = "1: forall i, j in document: word[i] = word[j] -> tag[i] = tag[j]"


@pytest.fixture
def small_document_limit(monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_EXAMPLES", 50)


def build_experiment(rows):
    return get_task("classify").build_experiment(rows, None, get_config_class("classify")(rules=MINORS_RULE))


@pytest.mark.usefixtures("small_document_limit")
def test_a_document_is_limited_only_if_rules_tie_its_examples():
    examples = [Example({"document": "a"}, "row 1")] * 51 + [Example({}, "")] * 2
    tags = fk.Tags(["O", "X"])
    tying_rules = fk.Rules(DOCUMENT_RULE, tags)
    assert list(map(len, documents.iterate_tied_groups(tying_rules, examples[1:]))) == [50, 1, 1]
    assert list(map(len, documents.iterate_tied_groups(fk.Rules('tag[0] = "O"', tags), examples))) == [1] * 53
    with pytest.raises(fk.ForeknowError, match="row 1: the document 'a' has more than 50 examples"):
        list(documents.iterate_tied_groups(tying_rules, examples))


@pytest.mark.usefixtures("small_document_limit")
def test_self_training_samples_rows_of_a_long_document(monkeypatch, caplog):
    monkeypatch.setattr("foreknow.tasks.supervised.procedure.UNLABELLED_SAMPLE_SIZE", 40)
    rows = [row | {"document": "ledger"} for row in generate_loans(200)]
    with caplog.at_level("INFO", "foreknow.training"):
        fk.train("classify", rows[:20], unlabelled=rows, rules=MINORS_RULE, epochs=1, rounds=1)
    (message,) = (message for message in caplog.messages if message.startswith("Round 1"))
    assert message.endswith("on 60 examples.")


@pytest.mark.usefixtures("small_document_limit")
def test_a_comparison_splits_one_long_document_by_row():
    experiment = build_experiment([row | {"document": "ledger"} for row in generate_loans(200)])
    assert len(experiment.test_examples) == 50 and experiment.group_starts is None


def test_a_comparison_holds_out_entire_documents_if_there_are_enough():
    experiment = build_experiment(
        [row | {"document": f"d{index // 3}"} for index, row in enumerate(generate_loans(360))]
    )
    row_indices = [int(example.source_location.removeprefix("row ")) - 1 for example in experiment.test_examples]
    assert len(row_indices) == 90 and len({index // 3 for index in row_indices}) == 30
    assert experiment.group_starts.tolist() == list(range(0, 90, 3))

"""Short training runs on public data. Predictions are verified independently of foreknow's own metrics."""

import itertools

import pytest
import torch
from paths import EXAMPLES_DIRECTORY

import foreknow as fk
from foreknow.io.arff import read_arff
from foreknow.io.conll import read_conll
from foreknow.io.questions import read_questions


def test_road_requirements_hold_on_random_logits(data, device):
    text = (data / "road_r" / "requirements_dimacs.txt").read_text()
    clauses = [[int(word) for word in line.split()[:-1]] for line in text.splitlines()[1:] if line.strip()]
    rules = fk.Rules(text, fk.Labels(f"label{index}" for index in range(41)))
    logit_scales = torch.logspace(-1, 4, 2000, device=device)[:, None]
    q = rules(torch.randn(2000, 41, device=device) * logit_scales)
    for y in (q.mode, q.sample()):
        for clause in clauses:
            assert torch.stack([y[:, abs(literal) - 1] == (literal > 0) for literal in clause]).any(0).all()
    assert len(clauses) == 243 and q.log_partition.isfinite().all()


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("eisen_FUN.train", "eisen_FUN.valid"),
        ("Enron_corr_trainvalid",) * 2,
    ],
)
def test_predictions_satisfy_the_label_hierarchy(data, train, test):
    train, test = (data / "hmc" / f"{name}.arff.gz" for name in (train, test))
    parents = {
        label: label.rpartition("/")[0] for label in read_arff(train, ()).declared_values["label"] if "/" in label
    }
    model = fk.train(
        "classify", train, rules="\n".join(f"`{child}` -> `{parent}`" for child, parent in parents.items()), epochs=4
    )
    predictions = [row["prediction"] for row in model.predict(test)]
    assert all(parents.get(label, label) in labels for labels in predictions for label in labels)
    assert any(label in parents for labels in predictions for label in labels)


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
@pytest.mark.parametrize(
    ("train", "dev", "rules", "scheme"),
    [
        ("conll2003/eng.train.gz", "conll2003/eng.testa.gz", EXAMPLES_DIRECTORY / "entities.rules", "IOB1"),
        ("wnut17/wnut17train.conll.gz", "wnut17/emerging.dev.conll", None, "BIO"),
    ],
)
def test_predicted_tags_satisfy_the_tagging_scheme(data, encoder, train, dev, rules, scheme):
    model = fk.train(
        "tag",
        [example.values for example in itertools.islice(read_conll(data / train), 300)],
        rules=rules,
        encoder=encoder,
        epochs=1,
    )
    model.network.head.bias.data[2::2] += 5  # Makes the unconstrained network violate the rules often.
    assert model.schema.scheme == scheme
    continuation_prefix = "B-" if scheme == "IOB1" else "I-"
    dev_rows = [example.values for example in itertools.islice(read_conll(data / dev), 500)]
    for row in model.predict(dev_rows):
        tags = row["prediction"]
        assert len(tags) == len(row["tokens"])
        assert all(
            previous_tag[2:] == tag[2:]
            for previous_tag, tag in itertools.pairwise(["O", *tags])
            if tag.startswith(continuation_prefix)
        )
    result = model.evaluate(dev_rows)
    assert result["broken"] == 0 < result["without_rules"]["broken"]


def test_check_finds_no_hard_rule_violation_in_conll(data):
    result = fk.check(EXAMPLES_DIRECTORY / "entities.rules", data / "conll2003" / "eng.testa.gz")
    assert result["examples"] == 3250
    assert all(entry["holds"] == entry["applies"] > 0 for entry in result["rules"] if entry["hard"])


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
def test_two_hop_questions_about_films(data):
    train, test = (list(read_questions(data / "metaqa" / "2hop" / f"qa_{split}.txt.gz")) for split in ("dev", "test"))
    model = fk.train("answer", train[::6], facts=data / "metaqa" / "kb.txt.gz")
    unmarked_questions = [example.values["question"].replace("[", "").replace("]", "") for example in test[::50]]
    is_correct = [
        set(result["prediction"]) == set(example.values["answers"])
        for result, example in zip(model.predict(unmarked_questions), test[::50])
    ]
    assert sum(is_correct) > 0.9 * len(is_correct)


def test_an_answer_that_requires_document_evidence(data):
    """This downloads the pretrained encoder, so it requests `data` to run only when downloads are expected."""
    directory = EXAMPLES_DIRECTORY / "voices"
    model = fk.train(
        "answer", directory / "questions.tsv", facts=directory / "facts.csv", documents=directory / "documents"
    )
    (answer,) = model.ask("Who first voiced Meg in Family Guy?")["answers"]
    assert answer["answer"] == "Lacey Chabert" and answer["evidence"][0]["document"] == "Meg_Griffin.txt"
    assert set(model.ask("who voiced meg")["prediction"]) == {"Lacey Chabert", "Mila Kunis"}


def test_ticket_routing_predicts_unseen_labels_and_falls_back_to_the_parent(data):
    tickets = EXAMPLES_DIRECTORY / "tickets"
    options = {"text": ["subject", "body"], "epochs": 20}
    inbox = tickets / "inbox.csv"
    model = fk.train("classify", tickets / "tickets.csv", labels=tickets / "taxonomy.csv", unlabelled=inbox, **options)
    assert [row["prediction"] for row in model.predict(inbox)[:2]] == ["Invoice copy", "Change of address"]
    assert model.predict(inbox, min_probability=0.9)[3]["prediction"] == "Billing"

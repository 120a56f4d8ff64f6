"""Training a tagger, and tokenizing its input."""

import numpy as np
import pytest
import torch
from samples import generate_sentences, write_conll

import foreknow as fk
from foreknow.data import schemes
from foreknow.nn.encoder import TextEncoder
from foreknow.nn.tokenization import compute_windows
from foreknow.tasks.supervised.words import split_words
from foreknow.tasks.tagging.lists import find_list_positions


@pytest.fixture(scope="module")
def tagger(encoder):
    rows = [row | {"tags": schemes.convert_tags(row["tags"], "BIOES")} for row in generate_sentences(60)]
    return fk.train("tag", rows, encoder=encoder, epochs=25)


def test_predictions_are_written_in_the_training_scheme(tagger):
    (result,) = tagger.predict(["Ann Lee left for Rome."])
    assert result["tokens"] == ["Ann", "Lee", "left", "for", "Rome", "."]
    assert result["prediction"] == ["B-PER", "E-PER", "O", "O", "S-LOC", "O"]
    assert tagger.evaluate(generate_sentences(30, seed=1))["f1"] == 1


def test_text_beyond_the_window_loses_no_token(tagger):
    rows = generate_sentences(150, seed=2)
    tokens, tags = ([item for row in rows for item in row[key]] for key in ("tokens", "tags"))
    long, empty, unusual = tagger.predict([tokens, [], ["\u200b", "[SEP]", "", "😀", "x" * 500]])
    assert np.mean(np.array(schemes.convert_tags(long["prediction"], "BIO")) == tags) > 0.95
    assert empty["prediction"] == [] and len(unusual["prediction"]) == 5


def test_windows_cover_each_subword_token_once():
    for length in range(60):
        ranges = compute_windows(length, 12)
        assert [index for _, first, stop in ranges for index in range(first, stop)] == list(range(length))
        assert all(start <= first and stop <= start + 12 for start, first, stop in ranges)


def test_batching_does_not_change_the_encoders_states(encoder):
    module = TextEncoder(encoder).eval()
    rng = np.random.default_rng(0)
    sequences = [rng.integers(5, 40, size) for size in [3, 40, 1, 12, *[2] * 80]]
    torch.testing.assert_close(module(sequences), torch.cat([module([sequence]) for sequence in sequences]))
    expected = module.model(torch.tensor([[2, *sequences[0], 3]]))[0][0, 1:-1]
    torch.testing.assert_close(module(sequences[:1]), expected)


def test_plain_sentences_and_conll_are_distinguished(tagger, tmp_path):
    (tmp_path / "new.txt").write_text("Bob met Tom\n\nOslo\n")
    assert [row["tokens"] for row in tagger.predict(tmp_path / "new.txt")] == [["Bob", "met", "Tom"], ["Oslo"]]
    rows = generate_sentences(3)
    for name in ("tagged.txt", "tagged.tsv", "eng.testb"):
        assert [row["tokens"] for row in tagger.predict(write_conll(tmp_path / name, rows))] == [
            row["tokens"] for row in rows
        ]


def test_an_invalid_inside_tag_is_reported_with_its_line(encoder, tmp_path):
    path = write_conll(
        tmp_path / "train.txt", [{"tokens": ["in", "Rome"], "tags": ["O", "I-LOC"]}, *generate_sentences(10)]
    )
    with pytest.warns(fk.ForeknowWarning, match=r"(?s)tag scheme: .*train.txt, line 1"):
        fk.train("tag", path, encoder=encoder, epochs=1)


def test_learned_and_document_rules_with_partial_tags_and_self_training(encoder):
    rules = """
    ?: forall i: word[i] matches "^[a-z.]" -> tag[i] = "O"
    1: forall i, j in document: word[i] = word[j] -> tag[i] = tag[j]
    """
    rows = [
        row | {"tags": ["?", *row["tags"][1:]]} if index % 2 else row
        for index, row in enumerate(generate_sentences(40))
    ]
    unlabelled = [
        {"tokens": row["tokens"], "document": index // 5} for index, row in enumerate(generate_sentences(100, seed=1))
    ]
    model = fk.train("tag", rows, rules=rules, unlabelled=unlabelled, encoder=encoder, epochs=20, rounds=1)
    assert model.report["confidences"][0]["verdict"] == "supported"
    assert model.evaluate(generate_sentences(30, seed=2))["f1"] > 0.9
    assert model.predict(unlabelled[:5], explain=True)[0]["approximate"]


def test_training_on_rules_without_labels(encoder, tmp_path):
    (tmp_path / "raw.txt").write_text("\n".join(" ".join(row["tokens"]) for row in generate_sentences(60)))
    rules = """
    forall i: word[i] matches "^[A-Z]" <-> tag[i] != "O"
    forall i: word[i-1] matches "^[A-Z]" -> not tag[i] matches "^B-"
    forall i: word[i-1] in ("in", "for") -> tag[i] = "B-LOC"
    forall i: i = 0 or word[i-1] = "met" -> tag[i] = "B-PER"
    """
    model = fk.train("tag", unlabelled=tmp_path / "raw.txt", rules=rules, classes=["B-PER", "B-LOC"], encoder=encoder)
    assert model.evaluate(generate_sentences(20, seed=1))["f1"] == 1


def test_tokens_and_tags_must_match():
    with pytest.raises(fk.ForeknowError, match="row 1: there are 2 tokens, but 1 tag"):
        fk.train("tag", [{"tokens": ["a", "b"], "tags": ["O"]}])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            'Dr. Lee (of the U.S.) said: "it\'s 3.5%, e-mail @bob..."',
            'Dr. Lee ( of the U.S. ) said : " it \'s 3.5% , e-mail @bob ... "',
        ),
        ("Corp. won 2-1 , said (him) .", "Corp. won 2-1 , said (him) ."),
    ],
)
def test_split_words(text, words):
    assert split_words(text) == words.split()


def test_list_items_share_positions():
    lines = ["1. Juventus , Italy 3", "2. Real Madrid , Spain 2", "3. Ajax , Holland 1", "Later news", "- Ann", "- Bob"]
    positions = find_list_positions([line.split() for line in lines], 0)
    assert (
        positions[0][1]
        == positions[1][1]
        == positions[2][1]
        != positions[0][3]
        == positions[1][4]
        == positions[2][3]
        != ""
    )
    assert sum(bool(position) for row in positions for position in row) == 6

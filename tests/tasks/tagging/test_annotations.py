"""Tagging from the exports of annotation tools, and predicted character spans."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from exports import FORMATS, write_export
from samples import generate_sentences

import foreknow as fk
from foreknow.data import schemes
from foreknow.tasks.tagging.dataset import read_tagged_examples
from foreknow.tasks.tagging.schema import TagSchema

ROWS = [
    ("👩‍🎨 Zoë paid $12.50, in Café Noir.", [(4, 7, "PER"), (14, 19, "Sum due"), (24, 33, "LOC")]),
    ("Nothing.", []),
]
TAG_NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def read_tokens_and_tags(data):
    return [(example.values["tokens"], example.values["tags"]) for example in read_tagged_examples(data)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_export_gives_the_same_input(tmp_path, name):
    (tokens, tags), untagged = read_tokens_and_tags(write_export(tmp_path / name, ROWS))
    assert tokens == ["👩‍🎨", "Zoë", "paid", "$", "12.50", ",", "in", "Café", "Noir", "."]
    assert schemes.extract_spans(tags) == [(1, 2, "PER"), (4, 5, "Sum due"), (7, 9, "LOC")]
    assert untagged == (["Nothing", "."], ["O", "O"])


def test_wnut_is_the_same_in_every_format(data, tmp_path):
    sentences_by_text = {" ".join(row[0]): row for row in read_tokens_and_tags(next((data / "wnut17").glob("*dev*")))}
    expected = list(sentences_by_text.values())  # Prodigy merges the rows of one text.
    rows = []
    for tokens, tags in expected:
        spans = [
            (len(" ".join([*tokens[:start], ""])), len(" ".join(tokens[:stop])), label)
            for start, stop, label in schemes.extract_spans(tags)
        ]
        rows.append((" ".join(tokens), spans))
    for name in FORMATS:
        assert read_tokens_and_tags(write_export(tmp_path / name, rows)) == expected


def test_utf16_offsets_are_detected_from_the_span_text():
    value = {"start": 3, "end": 6, "text": "Zoë", "labels": ["PER"]}
    assert read_tokens_and_tags([{"text": "😀 Zoë", "label": [value]}]) == [(["😀", "Zoë"], ["O", "B-PER"])]


def test_spans_that_bio_tags_cannot_represent_are_reported():
    rows = [
        {"text": "New York Times", "spans": [[0, 8, "LOC"], [0, 14, "ORG"]]},
        {"text": "Parisians", "spans": [[0, 5, "LOC"]]},
        {"text": "In Jordan", "spans": [[3, 9, "LOC"], [3, 9, "PER"]]},
        {"text": "a b c d", "spans": [[0, 3, "X"], [2, 5, "Y"]]},
    ]
    with pytest.warns(fk.ForeknowWarning) as warnings:
        assert [tags for _, tags in read_tokens_and_tags(rows)] == [
            ["B-ORG", "I-ORG", "I-ORG"],
            ["B-LOC", "O"],
            ["O", "?"],
            ["?", "?", "?", "O"],
        ]
    nested, subword, conflicting = (str(warning.message) for warning in warnings)
    assert "row 1: 'New York' (LOC" in nested and "row 2: 'Paris' (LOC, 0 to 5)" in subword
    assert "row 3" in conflicting and "row 4" in conflicting


def test_annotations_do_not_change_the_tokens_of_a_prediction():
    schema = TagSchema(names=TAG_NAMES, label_columns=[], input_names=[], scheme="BIO", use_fine_tokens=True)
    (example,) = schema.read_examples([{"text": "Parisians", "spans": [[0, 5, "LOC"]]}], is_labelled=False)
    assert example.values["tokens"] == ["Parisians"]


def test_an_offset_past_the_text_is_refused(tmp_path):
    with pytest.raises(
        fk.ForeknowError, match="doccano.jsonl, line 2: .* 99, past the text. The last valid offset is 3"
    ):
        read_tokens_and_tags(write_export(tmp_path / "doccano.jsonl", [ROWS[0], ("Bob", [(0, 99, "PER")])]))


def test_numbered_tags_get_their_names(tmp_path, encoder):
    rows = generate_sentences(8)
    numbered = [{"tokens": row["tokens"], "ner_tags": list(map(TAG_NAMES.index, row["tags"]))} for row in rows]
    with pytest.raises(fk.ForeknowError, match="numbers for tags, and no names"):
        fk.train("tag", numbered, encoder=encoder)
    model = fk.train("tag", numbered, classes=TAG_NAMES, encoder=encoder, epochs=1)
    assert model.evaluate(numbered) == model.evaluate(rows)
    info = {"features": {"ner_tags": {"feature": {"names": TAG_NAMES, "_type": "ClassLabel"}, "_type": "Sequence"}}}
    table = pa.Table.from_pylist(numbered).replace_schema_metadata({"huggingface": json.dumps({"info": info})})
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet")
    assert read_tokens_and_tags(tmp_path / "train.parquet") == read_tokens_and_tags(rows)
    pd.DataFrame(numbered).to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    assert read_tokens_and_tags(tmp_path / "train.jsonl") == read_tokens_and_tags(rows)


def test_predicted_spans_point_into_the_raw_text(encoder, tmp_path):
    rules = 'forall s in pattern("Zoë|Café\\s+Noir"): s is "LOC"\nat most 2 of spans("PER", "LOC", "Sum due")'
    with pytest.warns(fk.ForeknowWarning, match="break hard rules"):
        fk.train(
            "tag",
            write_export(tmp_path / "doccano.jsonl", ROWS),
            rules=rules,
            encoder=encoder,
            epochs=1,
            out=tmp_path / "m",
        )
    text = "  😀😀(Zoë)\n\tsaw Café  Noir!"
    spans = fk.load(tmp_path / "m").predict([text])[0]["spans"]
    assert [(text[span["start"] : span["end"]], span["text"]) for span in spans] == [("Zoë",) * 2, ("Café  Noir",) * 2]
    assert [span["probability"] for span in spans] == [1, 1]


def test_a_count_is_over_all_the_sentences_of_a_document(encoder):
    rows = [row | {"document": index // 4} for index, row in enumerate(generate_sentences(8))]
    model = fk.train("tag", generate_sentences(8), encoder=encoder, epochs=1)
    results = model.predict(rows, explain=True, rules='exactly 1 of spans("PER")')
    assert [result["tokens"] for result in results] == [row["tokens"] for row in rows]
    assert [sum(result["prediction"].count("B-PER") for result in results[start : start + 4]) for start in (0, 4)] == [
        1,
        1,
    ]
    assert all(
        0 <= change["position"] < len(result["tokens"]) for result in results for change in result["explanation"]
    )


def test_a_span_has_the_probability_of_all_its_tags(encoder):
    model = fk.train("tag", generate_sentences(8), encoder=encoder, epochs=1)
    rules = 'forall s in pattern("^.+$"): s is "PER" or s is "LOC"'
    (result,) = model.predict(["Ann Lee met Tom"], rules=rules)
    assert result["spans"][0]["probability"] == pytest.approx(result["probability"], abs=1e-5)
    (result,) = model.predict(["Ann Lee met Tom"], rules='forall i: tag[i] != "O"\n1: at most 1 of spans("PER", "LOC")')
    assert all(result["probability"] - 1e-5 <= span["probability"] <= 1 for span in result["spans"])
    (result,) = model.predict(["Ann Lee met Tom"], rules='exactly 1 of spans("PER")\nat most 0 of spans("LOC")')
    assert result["spans"][0]["probability"] == pytest.approx(result["probability"], abs=1e-5)


def test_classify_reads_exports(encoder):
    decisions = [("late", "SHIPPING", "accept"), ("declined", "OTHER", "reject"), ("twice", "BILLING", "accept")]
    rows = [dict(zip(("text", "label", "answer"), decision)) for decision in decisions]
    model = fk.train("classify", rows, encoder=encoder, epochs=1)
    assert model.schema.names == ["BILLING", "SHIPPING"]
    choices = [{"text": "late", "label": "SHIPPING", "id": 1, "annotation_id": number} for number in (1, 2)]
    assert model.evaluate(choices)["examples"] == 1

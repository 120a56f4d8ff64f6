"""Annotation exports and token files, in the layouts that their tools write."""

import json
import random
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from foreknow.data import schemes
from foreknow.errors import DataError, ForeknowWarning
from foreknow.io.class_exports import read_class_labels
from foreknow.io.examples import read_examples
from foreknow.io.list_cells import split_token_cell
from foreknow.tasks.tagging.dataset import read_tagged_examples

TEXT = "Mia joined Norda in Lund"
CONLLU = """# newdoc id = a
# text = Vamos al mar
# a free comment
1\tVamos\tir\tVERB\tv\t_\t0\troot\t_\t_
2-3\tal\t_\t_\t_\t_\t_\t_\t_\t_
2\ta\ta\tADP\ts\t_\t4\tcase\t_\t_
3\tel\tel\tDET\td\t_\t4\tdet\t_\t_
3.1\tgran\t_\tADJ\t_\t_\t_\t_\t4:amod\t_
4\tMar Rojo\tmar\tPROPN\tn\t_\t1\tobl\t_\tNER=B-LOC|SpaceAfter=No

1\t#\t#\tSYM\tf\t_\t0\troot\t_\t_
"""
NUMBERED = "#\tsource\t[2020]\n1\tIn\tO\tO\tann\n2\tLund\tB-LOC\tO\tann\n\n1\t1\tO\tO\t-\n"
BRAT = (
    "T1\tPER 0 3\tMia\nR1\tAt Arg1:T1 Arg2:T2\nT2\tLOC 8 11;{} {}\tNew York\n#1\tAnnotatorNotes T1\tsure\nA1\tNeg T1\n"
)


def write_records(path, records):
    if path.suffix == ".csv":
        encoded = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in records]
        pd.DataFrame(encoded, dtype=object).to_csv(path, index=False)
    else:
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


def read_tags(data, label_columns=(), columns=()):
    return [
        (row.values["tokens"], row.values["tags"]) for row in read_tagged_examples(data, columns, label_columns, True)
    ]


def read_spans(data, label_columns=(), columns=()):
    return [
        {" ".join(tokens[start:stop]): kind for start, stop, kind in schemes.extract_spans(tags)} if tags else None
        for tokens, tags in read_tags(data, label_columns, columns)
    ]


def read_labels(data, label_columns=()):
    examples = read_class_labels(read_examples(data, [], ["label"]), label_columns, ())
    return [row.values[next(iter(label_columns), "label")] for row in examples]


def make_region(word, label):
    return {"start": TEXT.index(word), "end": TEXT.index(word) + len(word), "text": word, "labels": [label]}


def make_annotation(annotation_id, controls, **options):
    results = [{"from_name": name, "value": value} for name, value in controls.items()]
    return {"id": annotation_id, "result": [*results, {"type": "relation", "from_id": "a", "to_id": "b"}], **options}


def make_decision(answer, word, label, view="ner"):
    span = {"start": TEXT.index(word), "end": TEXT.index(word) + len(word), "label": label}
    return {"text": TEXT, "spans": [span], "answer": answer, "_view_id": view}


@pytest.mark.parametrize("name", ["export.json", "export.csv"])
def test_label_studio_rows_of_one_task_become_its_newest_annotation(tmp_path, name):
    records = [
        {"id": 1, "text": TEXT, "ner": [make_region("Mia", "PER")], "annotation_id": 9},
        {"id": 2, "text": "Nothing", "annotation_id": 4},
        {"id": 1, "text": TEXT, "ner": [make_region("Lund", "LOC")], "annotation_id": 10},
        {"id": 3, "text": "Not annotated", "annotation_id": None},
    ]
    with pytest.warns(ForeknowWarning, match="1 task disagree"):
        assert read_spans(write_records(tmp_path / name, records)) == [{}, {"Lund": "LOC"}, None]


@pytest.mark.parametrize("name", ["export.json", "export.csv"])
def test_label_studio_controls_are_combined_and_metadata_is_not_the_text(tmp_path, name):
    record = {"id": 1, "source": "a field that is much longer than the text", "body": TEXT, "annotation_id": 1}
    record |= {"tags": [make_region("Mia", "PER")], "source_locations": [make_region("Lund", "LOC")], "tone": "neutral"}
    path = write_records(tmp_path / name, [record | {"created_at": "2026-01-02T03:04:05.000000Z"}])
    assert read_spans(path) == [{"Mia": "PER", "Lund": "LOC"}]
    assert read_spans(path, ["source_locations"]) == [{"Lund": "LOC"}]


def test_label_studio_prefers_ground_truth_and_skips_cancelled_annotations():
    person = {"ner": make_region("Mia", "PER"), "tone": {"choices": ["calm"]}}
    city = {"ner": make_region("Lund", "LOC"), "tone": {"choices": ["calm", "brief"]}}
    histories = [
        [make_annotation(1, person, ground_truth=True), make_annotation(2, city)],
        [make_annotation(3, city), make_annotation(4, person, was_cancelled=True)],
        [make_annotation(5, person, was_cancelled=True)],
    ]
    tasks = [{"data": {"text": TEXT}, "annotations": history, "predictions": []} for history in histories]
    assert read_spans(tasks) == [{"Mia": "PER"}, {"Lund": "LOC"}, None]
    assert read_labels(tasks) == read_labels(tasks, ["tone"]) == ["calm", ["calm", "brief"], None]
    assert read_class_labels(read_examples(tasks, []), (), ()).columns == ["id", "text", "label"]


def test_an_ambiguous_text_field_needs_the_text_option():
    records = [{"title": "Lund news", "body": "Lund grows", "label": [[0, 4, "LOC"]]}]
    with pytest.raises(DataError, match="`text`"):
        read_tags(records)
    assert read_tags(records, columns=["body"]) == [(["Lund", "grows"], ["B-LOC", "O"])]


def test_spans_that_first_appear_late_in_the_file_are_read():
    records = [{"text": "none", "ner": None}] * 1200 + [{"text": TEXT, "ner": [make_region("Mia", "PER")]}]
    assert read_spans(records)[-2:] == [None, {"Mia": "PER"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "😀😀😀😀😀 Lund sees rain", "label": [[11, 15, "LOC"]]}, "Lund"),
        ({"text": "😀 in Lund", "entities": [{"start_offset": 6, "end_offset": 10, "label": "LOC"}]}, "Lund"),
        ({"text": "😀 Lund sees rain", "label": [[2, 6, "LOC"]]}, "Lund"),
        ({"text": "😀😀😀😀😀 rain near Lund", "spans": [{"start": 16, "end": 20, "label": "LOC"}]}, "Lund"),
    ],
)
def test_the_unit_of_offsets_is_detected(record, expected):
    assert read_spans([record]) == [{expected: "LOC"}]


def test_binary_prodigy_decisions_are_merged_and_leave_other_tokens_unknown():
    decisions = [
        make_decision("accept", "Mia", "PER"),
        {"text": "Other", "spans": [], "answer": "ignore"},
        make_decision("reject", "Norda", "LOC"),
        make_decision("accept", "Lund", "LOC"),
    ]
    assert [tags for _, tags in read_tags(decisions)] == [[], ["B-PER", "?", "?", "?", "B-LOC"]]


def test_manual_prodigy_annotations_are_complete_unless_rejected():
    manual = make_decision("accept", "Mia", "PER", "ner_manual")
    assert read_tags([manual])[0][1] == ["B-PER", "O", "O", "O", "O"]
    assert read_spans([manual | {"answer": "reject"}]) == [None]
    spans = [manual["spans"][0] | {"answer": "accept"}, {"start": 11, "end": 16, "label": "PER", "answer": "reject"}]
    assert read_spans([{"text": TEXT, "spans": spans, "answer": "accept"}]) == [{"Mia": "PER"}]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [("a", "X", "accept"), ("b", "X", "reject"), ("c", "Y", "accept"), ("d", "Y", "ignore")],
            ["X", None, "Y", None],
        ),
        ([("a", "X", "accept"), ("a", "Y", "accept"), ("b", "X", "reject"), ("b", "Y", "accept")], [["X", "Y"], ["Y"]]),
        ([("a", "X", "accept"), ("b", "X", "reject")], ["X", "not X"]),
        ([("a", ["X", "Y"], "accept"), ("b", [], "accept"), ("c", ["X"], "reject")], [["X", "Y"], [], None]),
        ([("a", ["X"], "accept"), ("b", ["Y"], "accept")], ["X", "Y"]),
    ],
)
def test_prodigy_classes(rows, expected):
    records = [
        {"text": text, "accept" if isinstance(label, list) else "label": label, "answer": answer}
        for text, label, answer in rows
    ]
    assert read_labels(records) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([{"choices": ["A", "B"]}, "B"], [["A", "B"], "B"]),
        ([[{"taxonomy": [["A", "A1"], ["B"]]}], "B"], [["A1", "B"], "B"]),
        (["A#B", "B"], [["A", "B"], "B"]),
        (["A#B", "A#C"], [["A", "B"], ["A", "C"]]),
        (["C##Go", "C#", "#1"], [["C#", "Go"], "C#", "#1"]),
        (["room#1", "room#2"], ["room#1", "room#2"]),
        (["['A', 'B']", "['A' 'C']", "[draft]"], [["A", "B"], ["A", "C"], "[draft]"]),
    ],
)
def test_label_cells_in_csv(tmp_path, cells, expected):
    records = [{"id": index, "text": "some text", "label": cell} for index, cell in enumerate(cells)]
    assert read_labels(write_records(tmp_path / "export.csv", records)) == expected


def test_spans_are_not_class_labels():
    with pytest.raises(DataError, match="row 1: .* task 'tag'"):
        read_labels([{"text": TEXT, "label": [[0, 3, "PER"]]}])


def test_minus_one_is_unlabeled_only_in_a_hugging_face_class_column(tmp_path):
    path = write_records(tmp_path / "test.jsonl", [{"text": "a", "label": -1}, {"text": "b", "label": 1}])
    assert list(map(str, read_labels(path))) == ["-1", "1"]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"features": {"label": {"names": ["neg", "pos"]}}}))
    assert read_labels(path)[0] is None


@pytest.mark.parametrize("name", ["es.conllu", "es.conll", "es.txt"])
def test_conllu_gives_syntactic_words(tmp_path, name):
    (path := tmp_path / name).write_text(CONLLU)
    expected = [(["Vamos", "a", "el", "Mar Rojo"], ["VERB", "ADP", "DET", "PROPN"]), (["#"], ["SYM"])]
    assert read_tags(path) == expected
    assert [row.values["tokens"] for row in read_tagged_examples(path, (), (), False)] == [
        tokens for tokens, _ in expected
    ]
    assert read_tags(path, ["xpos"])[0][1] == ["v", "s", "d", "n"]
    assert read_tags(path, ["NER"])[0][1] == ["O", "O", "O", "B-LOC"]
    with pytest.raises(DataError, match="no field or attribute 'absent'"):
        read_tags(path, ["absent"])


@pytest.mark.parametrize("name", ["de.iob2", "de.tsv", "de.conllu"])
def test_numbered_tokens(tmp_path, name):
    (path := tmp_path / name).write_text(NUMBERED)
    assert read_tags(path) == [(["In", "Lund"], ["O", "B-LOC"]), (["1"], ["O"])]
    assert read_tags(path, ["field4"])[0][1] == ["O", "O"]


def test_numbered_tokens_without_bio_tags_need_the_label_option(tmp_path):
    (path := tmp_path / "a.conll").write_text("1 Mia NOUN subj\n2 ran VERB root\n")
    with pytest.raises(DataError, match="`label`: field3, field4"):
        read_tags(path)
    assert read_tags(path, ["field3"]) == [(["Mia", "ran"], ["NOUN", "VERB"])]


@pytest.mark.parametrize("convert", [list, np.array, json.dumps, lambda items: list(np.array(items))])
def test_lists_that_pandas_wrote_as_text(tmp_path, convert):
    tokens = ["it's", '"', "a, b", "\\", "]", "é", "..."] * 9
    tags = ["B-X", "I-X", "O", "O", "O", "O", "O"] * 9
    pd.DataFrame({"tokens": [convert(tokens)], "tags": [convert(tags)]}).to_csv(tmp_path / "a.csv")
    assert read_tags(tmp_path / "a.csv") == [(tokens, tags)]
    assert split_token_cell(str(convert([0, 12, -100])), "") == ["0", "12", "-100"]


def test_damaged_lists_are_refused():
    with pytest.raises(DataError, match="abbreviated"):
        split_token_cell(str(np.array(["O"] * 2000)), "row 1")
    with pytest.raises(DataError, match="not a valid list"):
        read_tags([{"tokens": "[Mia, ran]", "tags": "[B-PER, O]"}])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_brat(tmp_path, newline):
    (tmp_path / "a.txt").write_bytes(f"Mia saw New{newline}York".encode())
    (tmp_path / "a.ann").write_text(BRAT.format(11 + len(newline), 15 + len(newline)))
    expected = [{"Mia": "PER", "New York": "LOC"}]
    assert read_spans(tmp_path / "a.ann") == read_spans(tmp_path / "a.txt") == expected
    (tmp_path / "b.ann").write_text("T1\tLOC 0 5;16 23\tNorth America\n")
    with pytest.raises(DataError, match="b.txt does not exist"):
        read_spans(tmp_path)
    (tmp_path / "b.txt").write_text("North and South America")
    assert read_spans(tmp_path)[:1] == expected
    assert read_tags(tmp_path)[1][1] == ["?", "O", "O", "?"]
    (tmp_path / "b.txt").write_text("An edited text that moved the spans")
    with pytest.raises(DataError, match="b.ann, line 1: the span 'North America' is not at"):
        read_spans(tmp_path)


@pytest.mark.filterwarnings("ignore::foreknow.ForeknowWarning")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conllu", CONLLU),
        ("a.iob2", NUMBERED),
        ("a.ann", BRAT.format(12, 16)),
        ("a.csv", "tokens,tags,label\n\"['a' 'b\\n']\",\"['O', 'B-X']\",A#B\n"),
        ("a.jsonl", json.dumps(make_decision("accept", "Mia", "PER") | {"accept": ["A"]})),
        (
            "a.json",
            json.dumps([{"data": {"t": "a"}, "annotations": [make_annotation(1, {"c": {"choices": ["A"]}})]}]),
        ),
    ],
    ids=lambda value: value[:8],
)
def test_mutated_files_raise_only_data_errors(tmp_path, name, content):
    rng = random.Random(0)
    (tmp_path / "a.txt").write_text("Mia saw New\nYork")
    for _ in range(100):
        start = rng.randrange(len(content))
        insertion = rng.choice(["", "\t", "\n", "1", "-", "[", "]", "'", "#", " ", "[]", "null"])
        (tmp_path / name).write_text(content[:start] + insertion + content[start + rng.choice([0, 1, 3, 8]) :])
        with suppress(DataError):
            read_tags(tmp_path / name)
        if name.endswith(("csv", "json", "jsonl")):
            with suppress(DataError):
                list(read_class_labels(read_examples(tmp_path / name, []), (), ()))

import random

import pytest

from foreknow.data import schemes
from foreknow.errors import DataError
from foreknow.io.conll import read_conll

TAGGED = {
    "BIO": "B-X I-X B-X O B-Y B-X O",
    "IOB1": "I-X I-X B-X O I-Y I-X O",
    "BIOES": "B-X E-X S-X O S-Y S-X O",
    "BILOU": "B-X L-X U-X O U-Y U-X O",
}


@pytest.mark.parametrize("scheme", TAGGED)
def test_schemes_are_recognised_and_converted(scheme):
    tags = TAGGED[scheme].split()
    assert schemes.detect_scheme([tags]) == schemes.detect_scheme([TAGGED[scheme].lower().split()]) == scheme
    assert schemes.to_bio(tags, scheme) == TAGGED["BIO"].split()
    assert schemes.convert_tags(TAGGED["BIO"].split(), scheme) == tags


def test_conversion_keeps_every_span():
    rng = random.Random(0)
    for _ in range(300):
        tags = schemes.convert_tags(rng.choices(["O", "B-X", "I-X", "B-Y", "I-Y"], k=8), "BIO")
        assert all(schemes.to_bio(schemes.convert_tags(tags, scheme), scheme) == tags for scheme in TAGGED)


def test_parts_of_speech_are_plain():
    assert schemes.detect_scheme([["DET", "NOUN", "-LRB-"]]) == "plain"


def test_documents_comments_and_spacing(tmp_path):
    path = tmp_path / "a.conll"
    path.write_text(
        "-DOCSTART- -X- O\n\n# id = 1\nAnn  NNP B-PER \n# SYM O\n \t\n\nNew York\tNNP\tB-LOC\n-DOCSTART- -X- O\nend . O"
    )
    first, second, third = read_conll(path)
    assert (first.values["tokens"], first.values["field2"], first.source_location) == (
        ["Ann", "#"],
        ["NNP", "SYM"],
        f"{path}, line 4",
    )
    assert second.values["tokens"] == ["New York"]
    assert first.values["document"] == second.values["document"] != third.values["document"]


def test_a_line_without_its_tag(tmp_path):
    (tmp_path / "a.conll").write_text("a O\nb O\nc\n")
    with pytest.raises(DataError, match="line 3: 1 field"):
        list(read_conll(tmp_path / "a.conll"))

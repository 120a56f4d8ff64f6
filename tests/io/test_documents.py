"""The text and the passages of documents."""

import random

import docx
import pypdf
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from matplotlib.figure import Figure
from PIL import Image

from foreknow.data.documents import PASSAGE_CHARACTERS, PASSAGE_WORDS, Document
from foreknow.errors import DataError
from foreknow.io.documents import read_documents
from foreknow.io.questions import read_questions


def read_passages(path, text=None):
    if text is not None:
        path.write_text(text, encoding="utf-8")
    return [passage[1:] for document in read_documents(path) for passage in document.split_passages()]


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("## Eva Berg\nShe studies A* and 2 * 3.", ["Eva Berg: She studies A* and 2 * 3."]),
        ("Eva Berg\n---\n### Work\nAcme.\n\nZeta.", ["Eva Berg: Work: Acme.", "Eva Berg: Work: Zeta."]),
        ("## Eva\n## Ole ##\nHere.", ["Eva", "Ole: Here."]),
        ("```sh\n# list *.py\nls **\n```", ["# list *.py ls **"]),
        (
            r"`a*b*c`, snake_case_name, \*x\*, _it_ &amp; [this][r]" + "\n\n[r]: /u",
            ["a*b*c, snake_case_name, *x*, it & this"],
        ),
        ("Staff:\n\n- Eva\n- Ole\n\n3. Kai\n\nDone.", ["Staff: - Eva - Ole", "3. Kai", "Done."]),
        ("| Name | City |\n|---|---|\n| Eva | Oslo |", ["Name; City", "Name: Eva; City: Oslo"]),
        ("---\n\nFirst.\n\n---\nSecond.", ["First.", "Second."]),
        (">" * 40 + " Deep.", ["Deep."]),
    ],
)
def test_markdown_text_is_preserved(tmp_path, markdown, expected):
    assert read_passages(tmp_path / "notes.md", markdown) == [("notes", text) for text in expected]


def test_markdown_titles(tmp_path):
    assert read_passages(tmp_path / "a.md", "# C#\nA language.\n# F#") == [("C#", "A language."), ("F#", "F#")]
    assert read_passages(tmp_path / "a.md", "---\ntitle: 'Eva'\n---\nHello.")[-1] == ("Eva", "Hello.")


def test_html(tmp_path):
    html = "<title>Staff</title><style>p {}</style><h2>Eva</h2>"
    html += "<p>In <b>Os</b>lo<br>now &amp; then<script>x()</script><p>Bye"
    assert read_passages(tmp_path / "a.html", html) == [("Staff", "Eva: In Oslo now & then"), ("Staff", "Eva: Bye")]


@pytest.mark.parametrize("name", ["a.md", "a.html"])
def test_random_markup_loses_no_word(tmp_path, name):
    rng = random.Random(0)
    tags = ["p", "ul", "ol", "li", "table", "tr", "td", "th", "h1", "h3", "div", "b"]
    markup = ["\n", "\n\n", "\n## ", "\n# ", "\n- ", "*", "`", *(f"<{end}{tag}>" for tag in tags for end in ("", "/"))]
    for _ in range(100):
        words = [f"word{index}x" for index in range(12)]
        text = "".join(f"{''.join(rng.choices(markup, k=2))} {word} ".replace("```", "") for word in words)
        output = str(read_passages(tmp_path / name, text))
        assert all(word in output for word in words), text


def test_word_headings_tracked_changes_and_nested_tables(tmp_path):
    document = docx.Document()
    document.sections[0].footer.paragraphs[0].text = "Acme Ltd"
    document.add_heading("Eva Berg", 2)
    paragraph = document.add_paragraph("Lives in ")._p
    paragraph.append(parse_xml(f"<w:del {nsdecls('w')}><w:r><w:delText>Rome</w:delText></w:r></w:del>"))
    paragraph.append(parse_xml(f"<w:ins {nsdecls('w')}><w:r><w:t>Oslo</w:t></w:r></w:ins>"))
    table = document.add_table(1, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Team"
    table.cell(0, 2).add_table(1, 1).cell(0, 0).text = "Otters"
    document.save(tmp_path / "a.docx")
    expected = ["Acme Ltd", "Eva Berg: Lives in Oslo", "Eva Berg: Team; Otters"]
    assert read_passages(tmp_path / "a.docx") == [("a", text) for text in expected]


def test_scanned_pdf_page_is_refused(tmp_path):
    figure = Figure()
    figure.text(0.1, 0.5, "Printed")
    figure.savefig(tmp_path / "text.pdf")
    Image.new("L", (8, 8)).save(tmp_path / "scan.pdf")
    writer = pypdf.PdfWriter(tmp_path / "text.pdf")
    writer.append(tmp_path / "scan.pdf")
    writer.write(tmp_path / "both.pdf")
    assert read_passages(tmp_path / "text.pdf") == [("text", "Printed")]
    with pytest.raises(DataError, match="only images on page 2"):
        read_documents(tmp_path / "both.pdf")


def test_directory_skips_media_and_refuses_unreadable_documents(tmp_path):
    (tmp_path / "Family_Guy.txt").write_text("One.\n\nTwo.")
    (tmp_path / "loop").symlink_to(tmp_path)
    for name in ("photo.jpg", "~$open.docx", "empty.md"):
        (tmp_path / name).touch()
    assert read_passages(tmp_path) == [("Family Guy", "One."), ("Family Guy", "Two.")]
    for name in ("broken.pdf", "old.doc"):
        (tmp_path / name).write_bytes(b"\xff\xd8")
    with pytest.raises(DataError, match=r"Cannot read 2 files(?s:.*)broken.pdf(?s:.*)old.doc"):
        read_documents(tmp_path)


@pytest.mark.parametrize("text", ["word " * 1000, "An end. Two more words. " * 300, "東京にある。" * 2000, "x" * 5000])
def test_passages_are_bounded_and_complete(text):
    passages = [passage.text for passage in Document("a", "", text).split_passages()]
    assert "".join(passages).replace(" ", "") == text.replace(" ", "")
    assert all(0 < len(text) <= PASSAGE_CHARACTERS and len(text.split()) <= PASSAGE_WORDS for text in passages)


def test_column_name_below_the_first_row_is_data(tmp_path):
    rows = [("Mind", "It thinks about many things."), ("Body", "It walks to many places.")]
    assert read_passages(tmp_path / "a.tsv", "\n".join(map("\t".join, rows))) == rows
    (tmp_path / "q.tsv").write_text("what do you send to a database\tquery\nwhat ends in a mark\tquestion")
    assert [row.values["answers"] for row in read_questions(tmp_path / "q.tsv")] == [["query"], ["question"]]


def test_every_text_column_is_read(tmp_path):
    texts = ["One more sentence. " * 4 + "End.", "Another long sentence. " * 9 + "End."]
    assert read_passages(tmp_path / "a.tsv", "\t".join(["Eva", "/eva", *texts])) == [("Eva", text) for text in texts]
    (document,) = read_documents([{"title": "Eva", "description": "Short.", "body": "Long."}])
    assert document.text == "Short.\n\nLong."


def test_questions_are_not_judged_by_their_first_lines(tmp_path):
    (tmp_path / "q.txt").write_text("who is it\n" * 30 + "who else\tEva\n")
    assert list(read_questions(tmp_path / "q.txt"))[-1].values == {"question": "who else", "answers": ["Eva"]}
    (tmp_path / "q.csv").write_text("Frage,Antwort\nwer ist es,Eva\n")
    with pytest.raises(DataError, match="may be a header"):
        read_questions(tmp_path / "q.csv")

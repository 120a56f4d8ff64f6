"""The text of Word and PDF files, in the form of `Document.text`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from xml.etree.ElementTree import Element

from foreknow.errors import DataError, format_truncated
from foreknow.io.extras import import_extra
from foreknow.io.markup import format_block

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_CHARACTERS = {f"{_W}{tag}": " " for tag in ("tab", "ptab", "br", "cr", "p")} | {f"{_W}noBreakHyphen": "-"}
_TEXT_TAGS = (f"{_W}t", "{http://schemas.openxmlformats.org/officeDocument/2006/math}t")
_DUPLICATE_TAGS = (f"{_W}moveFrom", f"{_W}del", "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback")
"""Deleted or moved text under tracked changes, and the second copy of a text box."""
_SIDE_PART_TYPE = re.compile(r"\.(header|footer|footnotes|endnotes)\+xml$")
_HEADING_LEVELS = {"Title": 1} | {f"Heading {level}": level for level in range(1, 10)}


def _extract_runs(element: Element) -> str:
    """Unlike python-docx's `text`, this includes tracked insertions, content controls and text boxes."""
    if element.tag in _TEXT_TAGS:
        return element.text or ""
    if element.tag in _DUPLICATE_TAGS:
        return ""
    separator = _CHARACTERS.get(element.tag, "")
    return separator + "".join(map(_extract_runs, element)) + separator


def _extract_blocks(element: Element, heading_levels: Mapping[str | None, int]) -> Iterator[str]:
    if element.tag == f"{_W}p":
        style = element.find(f"{_W}pPr/{_W}pStyle")
        level = 0 if style is None else heading_levels.get(style.get(f"{_W}val"), 0)
        yield format_block(_extract_runs(element), level)
    elif element.tag == f"{_W}tr":
        yield format_block("; ".join(filter(None, (_extract_runs(cell).strip() for cell in element))))
    elif element.tag not in _DUPLICATE_TAGS:
        for child in element:
            yield from _extract_blocks(child, heading_levels)


def _extract_word_text(docx: ModuleType, path: Path) -> str:
    document = docx.Document(str(path))
    levels = {style.style_id: _HEADING_LEVELS.get(style.name, 0) for style in document.styles}
    side_parts = (part for part in document.part.package.iter_parts() if _SIDE_PART_TYPE.search(part.content_type))
    roots = [*(docx.oxml.parse_xml(part.blob) for part in side_parts), document.element]
    return "\n\n".join(block for root in roots for block in _extract_blocks(root, levels) if block)


def _extract_pdf_text(pypdf: ModuleType, path: Path) -> str:
    pages = pypdf.PdfReader(path).pages
    texts = [page.extract_text() for page in pages]
    if scans := [number for number, text in enumerate(texts, 1) if not text.strip() and len(pages[number - 1].images)]:
        raise DataError(
            f"{path} has only images on page {format_truncated(scans)}. Run OCR on a scan, or remove such pages."
        )
    if not any(map(str.strip, texts)):
        raise DataError(f"{path} holds no text; a scan needs OCR first.")
    return "\n\n".join(format_block(paragraph) for text in texts for paragraph in re.split(r"\n\s*\n", text))


def extract_office_text(path: Path) -> str:
    is_pdf = path.suffix.lower() == ".pdf"
    library = import_extra("pypdf" if is_pdf else "docx", "formats", f"Reading {path}")
    try:
        return (_extract_pdf_text if is_pdf else _extract_word_text)(library, path)
    except DataError:
        raise
    except Exception as error:  # Both libraries let their parsers' own errors through.
        raise DataError(f"{path} is damaged or locked ({type(error).__name__}: {error}).") from None

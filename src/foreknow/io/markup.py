"""The text of HTML and Markdown, in the form of `Document.text`."""

import re
from html.parser import HTMLParser

from markdown_it import MarkdownIt

_HEADINGS = {"title": 1} | {f"h{level}": level for level in range(1, 7)}
_HIDDEN = {"script", "style", "template", "svg"}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "details", "div", "dl", "dt", "figcaption"),
    *("figure", "footer", "form", "header", "hr", "main", "nav", "p", "pre", "section", "summary", "table"),
}
_SEPARATORS = {"br": " ", "dd": " ", "option": " ", "button": " ", "label": " "}
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n([\w-]+:.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_FRONT_MATTER_TITLE = re.compile(r"^title:[ \t]*[\"']?(.*?)[\"']?$", re.MULTILINE)
_MAX_NESTING = 200
"""markdown-it drops blocks that are nested deeper; its CommonMark preset stops at ten levels of lists."""


def format_block(text: str, heading_level: int = 0) -> str:
    """Return `text` as one line. A paragraph is indented, so that a leading `#` does not make it a heading."""
    words = text.split()
    return f"{'#' * min(heading_level, 6)} {' '.join(words)}" if words else ""


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[str] = []
        self._parts: list[str] = []
        self._heading_level = 0
        self._hidden_depth = 0
        self._list_counters: list[int | None] = []
        self._column_names: list[str] = []
        self._cells: list[tuple[str, list[str]]] = []
        """The tag and the text of each cell of the current table row."""

    def _append_text(self, text: str) -> None:
        (self._cells[-1][1] if self._cells else self._parts).append(text)

    def close_block(self) -> None:
        if block := format_block("".join(self._parts), self._heading_level):
            self.blocks.append(block)
        self._parts = []

    def close_row(self) -> None:
        """A row of `th` cells names the columns, and each later cell is written as "column: value"."""
        texts = ["".join(parts).strip() for _, parts in self._cells]
        if len(texts) > 1 and all(tag == "th" for tag, _ in self._cells):
            self._column_names = texts
        elif len(texts) == len(self._column_names):
            texts = [f"{name}: {text}" if name and text else text for name, text in zip(self._column_names, texts)]
        self._cells = []
        self.close_block()
        self._parts.append("; ".join(filter(None, texts)))
        self.close_block()

    def _handle_boundary(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self.close_row()
        if tag == "table":
            self._column_names = []
        elif tag in _BLOCKS or tag in _HEADINGS:
            if self._cells or (self._list_counters and tag not in _HEADINGS) or (self._heading_level and tag == "div"):
                self._append_text(" ")
            else:
                self.close_block()
                self._heading_level = 0
        self._append_text(_SEPARATORS.get(tag, ""))

    def _start_list(self, first_number: int | None) -> None:
        """A list continues the paragraph that introduces it with a colon."""
        if not self._list_counters and not self._cells:
            self.close_block()
            if self.blocks and self.blocks[-1].startswith(" ") and self.blocks[-1].endswith(":"):
                self._parts.append(self.blocks.pop())
        self._list_counters.append(first_number)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._hidden_depth += tag in _HIDDEN
        if self._hidden_depth:
            return
        self._handle_boundary(tag)
        attributes = {name: value or "" for name, value in attrs}
        if tag in _HEADINGS and not self._cells:
            self._heading_level = _HEADINGS[tag]
        elif tag in ("td", "th"):
            self._cells.append((tag, []))
        elif tag in ("ul", "ol"):
            start = attributes.get("start", "")
            self._start_list(None if tag == "ul" else int(start) if re.fullmatch(r"[0-9]{1,9}", start) else 1)
        elif tag == "li" and self._list_counters and (number := self._list_counters[-1]) is not None:
            self._append_text(f" {number}. ")
            self._list_counters[-1] = number + 1
        elif tag == "li":
            self._append_text(" - ")
        elif tag == "img" and attributes.get("alt"):
            self._append_text(f" {attributes['alt']} ")

    def handle_endtag(self, tag: str) -> None:
        if self._hidden_depth:
            self._hidden_depth -= tag in _HIDDEN
        elif tag in ("ul", "ol") and self._list_counters:
            self._list_counters.pop()
            self._handle_boundary("p")
        else:
            self._handle_boundary(tag)

    def handle_data(self, data: str) -> None:
        if not self._hidden_depth:
            self._append_text(data)


def extract_html_text(html: str) -> str:
    extractor = _TextExtractor()
    extractor.feed(html)
    extractor.close()
    extractor.close_row()
    return "\n\n".join(extractor.blocks)


def extract_markdown_text(markdown: str) -> str:
    """Parse CommonMark with tables. YAML front matter is a paragraph, and its `title` is the first heading."""
    blocks = []
    if front_matter := _FRONT_MATTER.match(markdown):
        blocks += [format_block(title, 1) for title in _FRONT_MATTER_TITLE.findall(front_matter[1])[:1]]
        blocks.append(format_block("; ".join(front_matter[1].splitlines())))
        markdown = markdown[front_matter.end() :]
    parser = MarkdownIt("commonmark", {"maxNesting": _MAX_NESTING}).enable("table")
    return "\n\n".join([*blocks, extract_html_text(parser.render(markdown))])

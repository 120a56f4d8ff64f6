"""Extracts the examples from Markdown pages."""

import re


def find_code_blocks(text):
    """Return `(language, code)` for each fenced block of `text`."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def read_python_blocks(path):
    """Return the code of each Python block of the page at `path`."""
    return [code for language, code in find_code_blocks(path.read_text(encoding="utf-8")) if language == "python"]

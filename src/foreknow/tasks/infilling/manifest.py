"""The stored form of an `infill` model. The T5 model and its tokenizer are in the subdirectory "generator"."""

from typing import TypedDict


class InfillingManifest(TypedDict):
    text_column: str | None
    max_fill_tokens: int
    context_tokens: int

"""The options of `infill`."""

from dataclasses import dataclass
from typing import ClassVar

from foreknow.data.options import Names, define_option
from foreknow.errors import DataError, format_option
from foreknow.tasks.config import GeneratorConfig


@dataclass(frozen=True, kw_only=True)
class InfillingConfig(GeneratorConfig):
    """Fill the blanks of sentence templates."""

    task_name: ClassVar[str] = "infill"
    data_help: ClassVar[str] = "Sentences: a text file with one on each line, or a table."
    prediction_options: ClassVar[tuple[str, ...]] = ("seed",)

    encoder: str = define_option("google-t5/t5-small", "A T5 model's Hugging Face name or directory.")
    text: Names = define_option((), "The column of sentences.", metavar="COLUMN")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.text) > 1:
            raise DataError(f"{format_option('text')} must name one column, got {len(self.text)}.")

    @property
    def text_column(self) -> str | None:
        return self.text[0] if self.text else None

"""The inputs and outputs of a classifier of text, images or table rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from foreknow.data.cells import to_text
from foreknow.data.examples import Example, Examples
from foreknow.data.sources import Data
from foreknow.errors import format_truncated
from foreknow.io.examples import is_path, read_examples
from foreknow.io.images import is_image_source, resolve_image_paths
from foreknow.logic.rules.syntax import RuleSource
from foreknow.nn.image import DETECTIONS_COLUMN
from foreknow.tasks.classification.reading import is_text_file, read_class_examples
from foreknow.tasks.supervised.class_schema import ROW_ID_COLUMN_PATTERN, ClassSchema
from foreknow.tasks.supervised.schema import ExampleSchema
from foreknow.tasks.supervised.words import split_words

_MAX_FORMATTED_CELLS = 12


@dataclass(kw_only=True)
class ClassificationSchema(ClassSchema, ExampleSchema):
    """Classes or labels, and the role of each input column.

    Attributes:
        text_columns: The columns for the text encoder.
        image_column: The column of images, if there is no text column.
        rule_only_columns: The columns that the network must not read.
        rule_columns: The columns that the training rules mention.
    """

    text_columns: list[str] = field(default_factory=list)
    image_column: str | None = None
    rule_only_columns: list[str] = field(default_factory=list)
    rule_columns: list[str] = field(default_factory=list)

    @property
    def table_columns(self) -> list[str]:
        """The columns that the network reads as a table, besides any text or image."""
        excluded = {*self.rule_only_columns, *self.text_columns}
        if self.image_column:
            excluded |= {self.image_column, DETECTIONS_COLUMN}
        return [name for name in self.input_names if name not in excluded and not ROW_ID_COLUMN_PATTERN.fullmatch(name)]

    def _open_data(self, data: Data, is_labelled: bool) -> Examples:
        return read_class_examples(data, [*self.input_names, *self.label_columns], self.label_columns, is_labelled)

    def _read_images(self, data: Data, image_column: str, is_labelled: bool) -> Examples:
        """Open images. The columns of a directory or of a list of paths get the names of the training data."""
        if isinstance(data, list | tuple):
            data = [str(row) if is_path(row) else row for row in data]
        examples = self._open_data(data, is_labelled)
        if is_path(data) and examples.columns == ["text"]:
            lines = resolve_image_paths(examples, "text", data)
            examples = replace(lines, rows=lambda: (line for line in lines if "." in line.values["text"]))
        elif image_column in examples.columns and "text" in examples.columns:
            examples = resolve_image_paths(examples, image_column, data)
        if not is_image_source(data) and examples.columns != ["text"]:
            return examples
        columns = [image_column, self.label_columns[0]][: len(examples.columns)]

        def rename_cells(example: Example) -> Example:
            return Example(dict(zip(columns, example.values.values())), example.source_location)

        return Examples(examples.name, columns, lambda: map(rename_cells, examples))

    def _move_to_text_column(self, examples: Examples) -> Examples:
        """Put bare texts in the model's first text column, and leave its other text columns blank."""
        blank_cells = dict.fromkeys(self.text_columns, "")

        def move_text(example: Example) -> Example:
            return Example(blank_cells | {self.text_columns[0]: example.values["text"]}, example.source_location)

        return Examples(examples.name, list(blank_cells), lambda: map(move_text, examples))

    def read_examples(self, data: Data, is_labelled: bool) -> Examples:
        if self.image_column:
            examples = self._read_images(data, self.image_column, is_labelled)
        elif is_text_file(data) and not self.text_columns:
            return read_examples(data, [*self.input_names, *self.label_columns], self.label_columns)
        else:
            examples = self._open_data(data, is_labelled)
            if examples.columns == ["text"] and self.text_columns not in ([], ["text"]):
                examples = self._move_to_text_column(examples)
        if is_labelled:
            examples.require_columns(self.label_columns, "scoring")
        return examples

    def extend_rule_source(self, source: RuleSource) -> RuleSource:
        return replace(source, scheme="", parents=self.parents)

    def derive_input(self, name: str, examples: Sequence[Example]) -> list[object] | None:
        if name != "word" or not self.text_columns or (examples and "word" in examples[0].values):
            return None
        return [split_words(self.format_example(example)) for example in examples]

    def format_example(self, example: Example) -> str:
        if self.text_columns:
            return "\n".join(to_text(example.values.get(name)) for name in self.text_columns)
        if self.image_column:
            return to_text(example.values.get(self.image_column))
        cells = [f"{name} = {to_text(example.values.get(name))}" for name in self.input_names]
        return format_truncated(cells, _MAX_FORMATTED_CELLS)

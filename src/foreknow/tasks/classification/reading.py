"""Opens a classifier's examples: tables, annotation exports, lines of text, and images."""

from collections.abc import Collection

from foreknow.data.examples import Examples
from foreknow.data.sources import Data
from foreknow.io.class_exports import read_class_labels
from foreknow.io.examples import is_path, read_examples, read_sentences
from foreknow.io.images import find_image_column, is_image_source, read_images, resolve_image_paths
from foreknow.io.text import get_suffix
from foreknow.nn.image import DETECTIONS_COLUMN

DEFAULT_LABEL_COLUMNS = ("label", "labels")


def is_text_file(data: Data) -> bool:
    return is_path(data) and get_suffix(data) == ".txt"


def read_class_examples(
    data: Data, input_names: Collection[str], label_columns: Collection[str], is_labelled: bool
) -> Examples:
    """Open `data`, with the paths in a column of images resolved.

    Args:
        data: A path, a DataFrame or a list.
        input_names: The columns that rules or options name.
        label_columns: The columns of labels, if they have none of the default names.
        is_labelled: Whether the data is expected to have labels. If not, a `.txt` file has one text on each line.
    """
    if is_image_source(data):
        return read_images(data)
    if is_text_file(data) and not is_labelled:
        return read_sentences(data)
    key_columns = [*label_columns, *DEFAULT_LABEL_COLUMNS, "text"]
    examples = read_examples(data, [*input_names, *key_columns, DETECTIONS_COLUMN], key_columns)
    examples = read_class_labels(examples, label_columns, input_names)
    image_column = None if "text" in examples.columns else find_image_column(examples, data)
    return resolve_image_paths(examples, image_column, data) if image_column else examples

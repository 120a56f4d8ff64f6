"""The options of `repose`."""

from dataclasses import dataclass
from typing import ClassVar

from foreknow.data.options import define_option
from foreknow.tasks.config import GeneratorConfig

MIN_IMAGE_SIZE = 16
MAX_IMAGE_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class PoseTransferConfig(GeneratorConfig):
    """Generate an image of a figure in a new pose."""

    task_name: ClassVar[str] = "repose"
    data_help: ClassVar[str] = "A table with the columns image, keypoints and target."
    prediction_options: ClassVar[tuple[str, ...]] = ("out",)

    size: int | None = define_option(
        None,
        "The longer side of the images in pixels; by default up to 96.",
        minimum=MIN_IMAGE_SIZE,
        maximum=MAX_IMAGE_SIZE,
    )

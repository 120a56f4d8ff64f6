"""The options that `classify` and `tag` share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from foreknow.data.options import Names, define_option
from foreknow.data.sources import Data, Knowledge
from foreknow.errors import DataError, format_option
from foreknow.tasks.config import MinibatchConfig


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(MinibatchConfig):
    """The options of tasks whose knowledge is rules on each example's outputs."""

    prediction_options: ClassVar[tuple[str, ...]] = ("explain", "keep", "top", "min_probability", "keep_going")

    holdout: float = define_option(0.2, "The fraction of DATA to validate on if there is no dev.", minimum=0, below=1)
    rules: Knowledge = define_option(None, "Rules, or clauses in DIMACS.", metavar="FILE", is_path=True)
    unlabelled: Data = define_option(None, "Examples for the network and the rules to label.", metavar="FILE")
    rounds: int = define_option(3, "Rounds of self-training on the unlabelled examples.", minimum=1)
    encoder: str | None = define_option(
        None, "A Hugging Face name or directory; by default MiniLM-L6 for text and DINOv2 for images."
    )
    method: Literal["through", "distil", "penalty", "decode"] | None = define_option(
        None, "How rules enter the loss; by default through. distil trains a network that is accurate without them."
    )
    text: Names = define_option((), "A column of text.", metavar="COLUMN")
    label: Names = define_option((), "The column of labels; several columns are several outputs.", metavar="COLUMN")
    classes: Names = define_option((), "A label or tag that the data may lack.")
    ignore: Names = define_option((), "A column that neither the network nor the rules read.", metavar="COLUMN")
    rules_only: Names = define_option((), "A column that only the rules read.", metavar="COLUMN")
    function: Callable[..., Any] | None = define_option(
        None, "A score of outputs to distil into the network. It is not saved.", has_flag=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function and self.method in ("through", "decode"):
            raise DataError(
                f"A function is not saved with the model, so {format_option('method')} must be distil or penalty, "
                f"got {self.method!r}."
            )

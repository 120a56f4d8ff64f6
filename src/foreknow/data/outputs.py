"""The kinds of output variable that a network predicts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from foreknow.errors import DataError, format_truncated

if TYPE_CHECKING:
    from torch import Tensor

IGNORE_INDEX = -100
"""The target value of a masked token or of an unobserved label."""


@dataclass(frozen=True, init=False)
class Output:
    """The base class of output variables, whose `names` label the last dimension of the logits.

    Attributes:
        default_key: The name by which rules refer to this output if it is not in a dict.
        axes: The names of the logits' dimensions after the batch dimensions.
    """

    names: tuple[str, ...]
    default_key: ClassVar[str]
    axes: ClassVar[tuple[str, ...]]

    def __init__(self, names: Iterable[object]) -> None:
        if isinstance(names, str):
            raise DataError(f"{type(self).__name__} takes a list of names, not the string {names!r}.")
        object.__setattr__(self, "names", tuple(map(str, names)))
        if not self.names:
            raise DataError(f"{type(self).__name__} needs at least one name.")
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise DataError(f"{type(self).__name__} has repeated names: {format_truncated(repeated)}.")

    def __len__(self) -> int:
        return len(self.names)

    def decode_logits(self, logits: "Tensor") -> "Tensor":
        """Return the most probable value of each variable, without any constraint."""
        return logits.argmax(-1)


class Labels(Output):
    """Independent binary labels. Logits are `(..., labels)`, with a sigmoid each. Rules refer to a label by its name.

    Args:
        names: The distinct name of each label.

    Example:
        >>> import torch, foreknow as fk
        >>> fk.Labels(["dog", "animal"]).decode_logits(torch.tensor([-1.0, 2.0]))
        tensor([False,  True])
    """

    default_key = ""
    axes = ("labels",)

    def decode_logits(self, logits: "Tensor") -> "Tensor":
        return logits > 0


class Classes(Output):
    """One of several classes. Logits are `(..., classes)`, under a softmax. Rules refer to the class as `label`.

    Args:
        names: The distinct name of each class.

    Example:
        >>> import torch, foreknow as fk
        >>> fk.Classes(["negative", "positive"]).decode_logits(torch.tensor([-1.0, 2.0]))
        tensor(1)
    """

    default_key = "label"
    axes = ("classes",)


class Tags(Output):
    """A tag for each token. Logits are `(..., tokens, tags)`, with a softmax per token. Rules refer to `tag[i]`.

    Args:
        names: The distinct name of each tag.

    Example:
        >>> import torch, foreknow as fk
        >>> fk.Tags(["O", "B-PER"]).decode_logits(torch.tensor([[0.0, 1.0], [2.0, 0.0]]))
        tensor([1, 0])
    """

    default_key = "tag"
    axes = ("tokens", "tags")


Outputs = Output | Mapping[str, Output]


def get_outputs_by_name(outputs: Outputs) -> dict[str, Output]:
    """Return the outputs by the names that rules use for them."""
    if isinstance(outputs, Output):
        return {outputs.default_key: outputs}
    if isinstance(outputs, Mapping) and outputs and all(isinstance(item, Output) for item in outputs.values()):
        return dict(outputs)
    raise DataError(f"Outputs are Labels(names), Classes(names), Tags(names) or a dict of them: {outputs!r}.")

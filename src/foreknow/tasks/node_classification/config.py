"""The options of `nodes`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from foreknow.data.options import Names, define_option
from foreknow.data.sources import Data, Knowledge
from foreknow.tasks.config import GraphConfig


@dataclass(frozen=True, kw_only=True)
class NodeClassificationConfig(GraphConfig):
    """Classify the nodes of a graph."""

    task_name: ClassVar[str] = "nodes"
    data_help: ClassVar[str] = "A table of nodes and their labels."
    prediction_options: ClassVar[tuple[str, ...]] = ("explain", "keep")

    holdout: float = define_option(0.2, "The fraction of DATA to validate on if there is no dev.", minimum=0, below=1)
    rules: Knowledge = define_option(None, "First-order rules.", metavar="FILE", is_path=True)
    features: Data = define_option(None, "A table that describes the nodes.", metavar="FILE")
    unlabelled: Data = define_option(None, "A further table of node features.", metavar="FILE")
    label: Names = define_option((), "The column of labels.", metavar="COLUMN")
    classes: Names = define_option((), "A label that the data may lack.")
    method: Literal["gcn", "rgcn", "mlp"] | None = define_option(
        None, "The network; by default gcn for one relation and rgcn for several. mlp ignores the graph."
    )
    width: int | None = define_option(
        None, "The hidden size; by default 64, or 16 for rgcn without features.", minimum=1
    )
    penalty: float | None = define_option(
        None, "The weight of the L2 norm; by default 0.07 divided by the number of labels.", above=0
    )
    neighbours: int | None = define_option(
        None, "Neighbours to sample for each node in training; by default all, or 10 in a large graph.", minimum=1
    )
    approximate: Literal["propagation", "sampling", "never"] = define_option(
        "propagation", "The inference method for the rules; never is exact."
    )
    rounds: int = define_option(1, "Rounds of distilling the rules into the network.", minimum=0)

"""The interface that path following and GRAFT-Net share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor, nn

from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.query.evidence import CandidateScores, EvidenceFilter
from foreknow.graph.query.questions import LinkedQuestion
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder
from foreknow.tasks.question_answering.manifest import GraftNetReasonerManifest, PathReasonerManifest

type KnowledgeSource = Literal["facts", "documents"]
type FeatureCache = dict[str, Tensor]
"""Encoder outputs that all training runs with one knowledge base and encoder share."""

_REFERENCE_FAN_IN = 64


def find_table_rows(table_names: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return the index of each of `names` in `table_names`, or `len(table_names)` if it is absent."""
    rows = {name: row for row, name in enumerate(table_names)}
    return np.array([rows.get(name, len(rows)) for name in names], np.int64)


class Reasoner(nn.Module, ABC):
    """A network that scores candidate answers, together with its indices into one knowledge base.

    Args:
        encoder: Provides the features of texts.
        sources: The parts of the knowledge base that the network may use.
        relations: The names of the relations that it has parameters for.
        hop_count: The length of the longest path.
    """

    default_learning_rate: ClassVar[float]

    def __init__(
        self, encoder: FrozenEncoder, sources: Sequence[KnowledgeSource], relations: Sequence[str], hop_count: int
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.sources = list(sources)
        self.relations = list(relations)
        self.hop_count = hop_count

    @abstractmethod
    def score_candidates(
        self, questions: Sequence[LinkedQuestion], evidence_filter: EvidenceFilter | None = None
    ) -> CandidateScores:
        """Score the entities that each question reaches. Every question must have a topic."""

    @abstractmethod
    def start_training(
        self, knowledge_base: KnowledgeBase, questions: Sequence[LinkedQuestion], cache: FeatureCache
    ) -> None:
        """Bind `knowledge_base`, and precompute the features of the training `questions`."""

    @abstractmethod
    def finish_training(self) -> None:
        """Release what only training needs."""

    @abstractmethod
    def to_manifest(self) -> PathReasonerManifest | GraftNetReasonerManifest:
        """Return the constructor's arguments, except the encoder."""

    def start_step(self, progress: float, rng: np.random.Generator) -> Tensor | float:
        """Prepare the step at `progress`, the completed fraction of training, and return any auxiliary loss."""
        return 0.0

    def bind_knowledge_base(self, knowledge_base: KnowledgeBase) -> None:
        """Answer from `knowledge_base` from now on. Attributes are only reassigned, so copies are unaffected."""
        rows = find_table_rows(self.relations, knowledge_base.facts.relations)
        self.knowledge_base = knowledge_base
        self.edge_type_rows = (2 * rows[:, None] + np.arange(2)).ravel()

    def to_tensors(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def restore_tensors(self, knowledge_base: KnowledgeBase, tensors: dict[str, Tensor]) -> None:
        """Load the result of `to_tensors`, and bind the knowledge base that was bound then."""
        self.load_state_dict(tensors)
        self.bind_knowledge_base(knowledge_base)

    def get_parameter_groups(self, learning_rate: float) -> list[dict[str, object]]:
        """Return optimizer groups whose rates fall with a matrix's fan-in, since Adam moves every weight equally."""
        fan_ins = {
            parameter: parameter.shape[1]
            for module in self.modules()
            if isinstance(module, nn.Linear | nn.LSTM)
            for parameter in module.parameters()
            if parameter.ndim == 2
        }
        parameters_by_fan_in = defaultdict(list)
        for parameter in self.parameters():
            parameters_by_fan_in[max(fan_ins.get(parameter, 0), _REFERENCE_FAN_IN)].append(parameter)
        return [
            {"params": parameters_by_fan_in[fan_in], "lr": learning_rate * _REFERENCE_FAN_IN / fan_in}
            for fan_in in sorted(parameters_by_fan_in)
        ]

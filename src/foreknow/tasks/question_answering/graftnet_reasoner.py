"""The method "graftnet": retrieve a subgraph for each question, and run GRAFT-Net on it."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from foreknow.errors import DataError, format_option
from foreknow.graph.corpus import END, SENTENCE, START, TITLE_SENTENCE, Corpus
from foreknow.graph.knowledge_base import KnowledgeBase
from foreknow.graph.nn.graftnet import GraftNet
from foreknow.graph.query.evidence import CandidateScores, EvidenceFilter
from foreknow.graph.query.questions import LinkedQuestion
from foreknow.graph.retrieval.subgraphs import RetrievalResult, TokenizedPassage, collate_subgraphs, retrieve_subgraph
from foreknow.runtime.devices import use_mixed_precision
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder, find_token_spans, mask_topic
from foreknow.tasks.question_answering.manifest import GraftNetReasonerManifest
from foreknow.tasks.question_answering.reasoner import FeatureCache, KnowledgeSource, Reasoner, find_table_rows

_CACHE_SIZE = 100_000
_EMBEDDING_STANDARD_DEVIATION = 0.2


def _tokenize_passage(encoder: FrozenEncoder, corpus: Corpus, index: int) -> TokenizedPassage:
    passage = corpus.passages[index]
    links = corpus.links[corpus.passage_offsets[index] : corpus.passage_offsets[index + 1]]
    prefix = f"{passage.title}: "
    (token_ids,), (offsets,) = encoder.text_encoder.tokenize_with_offsets([prefix + passage.text])
    is_title = links[:, [SENTENCE]] == TITLE_SENTENCE
    character_spans = np.where(is_title, [0, len(passage.title)], links[:, [START, END]] + len(prefix))
    return TokenizedPassage(token_ids, find_token_spans(offsets, *character_spans.T))


class GraftNetReasoner(Reasoner):
    """Scores answers with a `GraftNet`, which uses only the token embeddings of the encoder.

    Args:
        entities: The names of the entities that have an embedding.
        max_retrieved_entities: The number of entities to retrieve for each question.
        max_retrieved_passages: The number of passages to retrieve for each question.
    """

    default_learning_rate = 4e-3

    def __init__(
        self,
        encoder: FrozenEncoder,
        sources: Sequence[KnowledgeSource],
        relations: Sequence[str],
        hop_count: int,
        entities: Sequence[str],
        max_retrieved_entities: int,
        max_retrieved_passages: int,
    ) -> None:
        super().__init__(encoder, sources, relations, hop_count)
        self.entities = list(entities)
        self.max_retrieved_entities = max_retrieved_entities
        self.max_retrieved_passages = max_retrieved_passages
        self.network = GraftNet(encoder.width, len(entities), len(relations), hop_count)
        self.retrieval_cache: dict[int, RetrievalResult] = {}
        """During training, the result for each training question by its `id`."""

    def to_manifest(self) -> GraftNetReasonerManifest:
        return {
            "method": "graftnet",
            "sources": self.sources,
            "relations": self.relations,
            "hop_count": self.hop_count,
            "entities": self.entities,
            "max_retrieved_entities": self.max_retrieved_entities,
            "max_retrieved_passages": self.max_retrieved_passages,
        }

    @torch.no_grad()
    def initialize_embeddings(self, names: Sequence[str], vectors: Tensor) -> None:
        """Initialize the embeddings of `names` with the leading principal components of `vectors`."""
        table = self.network.entity_embeddings.weight
        rows = find_table_rows(self.entities, names)
        shared = np.flatnonzero(rows < len(self.entities)).tolist()
        if not shared:
            raise DataError(f"The model in {format_option('embeddings')} has none of the entities of this knowledge.")
        centered = (vectors[shared] - vectors[shared].mean(0)).to(table)
        components = centered @ torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -table.shape[1] :]
        scaled = _EMBEDDING_STANDARD_DEVIATION * components / (components.std() + 1e-9)
        table[rows[shared].tolist(), : scaled.shape[1]] = scaled

    def bind_knowledge_base(self, knowledge_base: KnowledgeBase) -> None:
        super().bind_knowledge_base(knowledge_base)
        self.entity_rows = find_table_rows(self.entities, knowledge_base.entities)
        self._tokenize_passage = lru_cache(_CACHE_SIZE)(partial(_tokenize_passage, self.encoder, knowledge_base.corpus))

    def _retrieve_subgraph(self, question: LinkedQuestion) -> RetrievalResult:
        question = question.select_definite_topics()
        (token_ids,) = self.encoder.text_encoder.tokenize_to_lists([mask_topic(question, question.topics[0]).text])
        max_entities = self.max_retrieved_entities if "facts" in self.sources else 0
        max_passages = self.max_retrieved_passages if "documents" in self.sources else 0
        return retrieve_subgraph(self.knowledge_base, question, token_ids, max_entities, max_passages)

    def start_training(
        self, knowledge_base: KnowledgeBase, questions: Sequence[LinkedQuestion], cache: FeatureCache
    ) -> None:
        self.bind_knowledge_base(knowledge_base)
        distinct_questions = {id(question): question for question in questions[:_CACHE_SIZE]}
        self.retrieval_cache = {key: self._retrieve_subgraph(question) for key, question in distinct_questions.items()}

    def finish_training(self) -> None:
        self.retrieval_cache = {}

    def score_candidates(
        self, questions: Sequence[LinkedQuestion], evidence_filter: EvidenceFilter | None = None
    ) -> CandidateScores:
        def filter_items(items: np.ndarray) -> np.ndarray:
            is_allowed = (items >= len(self.knowledge_base.facts)) | ("facts" in self.sources)
            return is_allowed & evidence_filter(items) if evidence_filter else is_allowed

        results = [
            self.retrieval_cache.get(id(question)) or self._retrieve_subgraph(question) for question in questions
        ]
        graphs = collate_subgraphs(self.knowledge_base, results, self._tokenize_passage, filter_items)
        token_embeddings = self.encoder.text_encoder.model.get_input_embeddings().weight
        use_precision = partial(use_mixed_precision, token_embeddings.device, self.training)
        return self.network(graphs, token_embeddings, self.entity_rows, self.edge_type_rows, use_precision)

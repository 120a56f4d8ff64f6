"""The default method, "follow": path following over facts, and over passages that are encoded only once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from foreknow.graph.corpus import END, FLAGS, START, Corpus
from foreknow.graph.knowledge_base import KnowledgeBase, format_relation_name
from foreknow.graph.names import split_words
from foreknow.graph.nn.path_reasoning import MENTION_FEATURE_WIDTH, PathReasoningNetwork
from foreknow.graph.query.distant_supervision import DistantSupervisionSampler
from foreknow.graph.query.evidence import CandidateScores, EvidenceFilter
from foreknow.graph.query.paths import PathPlan, follow_paths
from foreknow.graph.query.questions import EntityLinker, LinkedQuestion, Topic
from foreknow.graph.query.walk import EXHAUSTIVE_BUDGET, PREDICTION_BUDGET, TRAINING_BUDGET, EdgeBudget
from foreknow.graph.tensors import select_rows
from foreknow.runtime.devices import use_mixed_precision
from foreknow.tasks.question_answering.frozen_encoder import FrozenEncoder, mask_topic
from foreknow.tasks.question_answering.manifest import PathReasonerManifest
from foreknow.tasks.question_answering.reasoner import FeatureCache, KnowledgeSource, Reasoner

_MAX_GATE_QUESTION_COUNT = 500
_GATE_BATCH_SIZE = 12
_MAX_PRECOMPUTED_TOPIC_COUNT = 50_000
_INITIAL_EXPLORATION_RATE = 0.5
_EXPLORATION_FRACTION = 0.7
"""The fraction of training after which the exploration rate is 0."""
_DISTANT_SUPERVISION_BATCH_SIZE = 64
_DISTANT_SUPERVISION_WEIGHT = 0.3
_ROW_COUNT_MULTIPLE = 512
_PROJECTION_BATCH_SIZE = 10_000


class _GateExample(NamedTuple):
    question: LinkedQuestion
    topic: Topic
    is_condition: bool


def _iterate_passage_keys(corpus: Corpus) -> Iterator[tuple[str, bytes]]:
    """Yield, for each passage, everything that the features of its mentions depend on."""
    for passage, (start, stop) in zip(corpus.passages, pairwise(corpus.passage_offsets)):
        yield passage.text, corpus.links[start:stop, [START, END, FLAGS]].tobytes()


def _sample_negative_topics(
    question: LinkedQuestion, linker: EntityLinker, rng: np.random.Generator
) -> Iterator[_GateExample]:
    """Yield spans that a marked question does not mark: its other names, a word inside a topic, and a word outside."""
    marked_spans = {(topic.start, topic.end) for topic in question.topics}
    unmarked = linker.link_unmarked_question(question.text)
    for topic in unmarked.topics:
        if (topic.start, topic.end) not in marked_spans:
            yield _GateExample(unmarked, topic, False)
    words = [word for word in split_words(question.text) if (word.start, word.end) not in marked_spans]
    inside_words = [word for word in words if any(start <= word.start < end for start, end in marked_spans)]
    outside_words = [word for word in words if word not in inside_words]
    for candidates in filter(None, (inside_words, outside_words)):
        word = candidates[rng.integers(len(candidates))]
        yield _GateExample(unmarked, Topic(word.start, word.end, [], is_exact=False), False)


def _build_gate_examples(questions: Sequence[LinkedQuestion], linker: EntityLinker) -> list[_GateExample]:
    """Use the brackets of marked questions as labels, so that the network can choose the topics of unmarked ones."""
    rng = np.random.default_rng(0)
    marked_questions = [question for question in questions if question.is_marked]
    examples: list[_GateExample] = []
    for index in rng.permutation(len(marked_questions))[:_MAX_GATE_QUESTION_COUNT]:
        question = marked_questions[index]
        examples += [_GateExample(question, topic, True) for topic in question.topics]
        negatives = list(_sample_negative_topics(question, linker, rng))
        if not question.is_unanswerable:
            examples += negatives
    return examples


class PathReasoner(Reasoner):
    """Scores answers with a `PathReasoningNetwork`.

    Attributes:
        mention_features: During training, the encoder's features of every link in the corpus.
        mention_vectors: After training, their projections `(links, MENTION_FEATURE_WIDTH)`, which are stored.
    """

    default_learning_rate = 5e-3

    def __init__(
        self, encoder: FrozenEncoder, sources: Sequence[KnowledgeSource], relations: Sequence[str], hop_count: int
    ) -> None:
        super().__init__(encoder, sources, relations, hop_count)
        self.network = PathReasoningNetwork(encoder.width, len(relations), hop_count)
        self.mention_features: Tensor | None = None
        self.mention_vectors = torch.zeros(0, MENTION_FEATURE_WIDTH)
        self._gate_examples: list[_GateExample] = []
        self._sampler: DistantSupervisionSampler | None = None

    def to_manifest(self) -> PathReasonerManifest:
        return {"method": "follow", "sources": self.sources, "relations": self.relations, "hop_count": self.hop_count}

    def to_tensors(self) -> dict[str, Tensor]:
        return super().to_tensors() | {"mention_vectors": self.mention_vectors}

    def restore_tensors(self, knowledge_base: KnowledgeBase, tensors: dict[str, Tensor]) -> None:
        self.mention_vectors = tensors["mention_vectors"].to(self.encoder.device)
        self.load_state_dict({name: tensor for name, tensor in tensors.items() if name != "mention_vectors"})
        self._bind_relations(knowledge_base)

    @torch.no_grad()
    def bind_knowledge_base(self, knowledge_base: KnowledgeBase) -> None:
        """Only passages that are new, or whose mentions have changed, are encoded."""
        if "documents" in self.sources:
            self.mention_vectors = self._update_mention_vectors(knowledge_base.corpus)
        self._bind_relations(knowledge_base)

    def _bind_relations(self, knowledge_base: KnowledgeBase) -> None:
        super().bind_knowledge_base(knowledge_base)
        self.relation_names = self.encoder.encode_texts(list(map(format_relation_name, knowledge_base.facts.relations)))

    def _update_mention_vectors(self, corpus: Corpus) -> Tensor:
        old_corpus = self.knowledge_base.corpus
        old_starts = dict(zip(_iterate_passage_keys(old_corpus), old_corpus.passage_offsets))
        vectors = self.mention_vectors.new_zeros(len(corpus.links), MENTION_FEATURE_WIDTH)
        new_passages = []
        for index, key in enumerate(_iterate_passage_keys(corpus)):
            if key in old_starts:
                start, stop = corpus.passage_offsets[index : index + 2]
                vectors[start:stop] = self.mention_vectors[old_starts[key] : old_starts[key] + stop - start]
            else:
                new_passages.append(index)
        for links, features in self.encoder.encode_mentions(corpus, np.array(new_passages, np.int64)):
            vectors[links] = self._project_features(features.bfloat16())
        return vectors

    def _project_features(self, features: Tensor) -> Tensor:
        with use_mixed_precision(features.device, True):
            is_autocast = torch.is_autocast_enabled(features.device.type)
            return self.network.mention_projection(features if is_autocast else features.float()).float()

    def _encode_corpus(self, corpus: Corpus) -> Tensor:
        shape = (len(corpus.links), 2 * self.encoder.width)
        features = torch.empty(shape, dtype=torch.bfloat16, device=self.encoder.device)
        for links, batch_features in self.encoder.encode_mentions(corpus, np.arange(len(corpus.passages))):
            features[links] = batch_features.bfloat16()
        return features

    def start_training(
        self, knowledge_base: KnowledgeBase, questions: Sequence[LinkedQuestion], cache: FeatureCache
    ) -> None:
        self._bind_relations(knowledge_base)
        if "documents" in self.sources:
            if "mentions" not in cache:
                cache["mentions"] = self._encode_corpus(knowledge_base.corpus)
            self.mention_features = cache["mentions"]
            if "facts" in self.sources and len(self.mention_features):
                self._sampler = DistantSupervisionSampler(knowledge_base)
        linker = EntityLinker(knowledge_base.names, self.encoder.dictionary, ())
        self._gate_examples = _build_gate_examples(questions, linker)
        topics = [(question, topic) for question in questions for topic in question.topics]
        topics += [(example.question, example.topic) for example in self._gate_examples]
        masked = [mask_topic(question, topic) for question, topic in topics[:_MAX_PRECOMPUTED_TOPIC_COUNT]]
        self.encoder.encode_questions(masked, low_precision=True)

    @torch.no_grad()
    def finish_training(self) -> None:
        if self.mention_features is not None:
            batches = self.mention_features.split(_PROJECTION_BATCH_SIZE)
            self.mention_vectors = torch.cat([self._project_features(batch) for batch in batches])
        self.mention_features = None
        self._gate_examples = []
        self._sampler = None
        self.network.exploration_rate = 0.0

    def start_step(self, progress: float, rng: np.random.Generator) -> Tensor | float:
        """Anneal the exploration rate, and return the losses of the gates and of distant supervision."""
        self.network.exploration_rate = _INITIAL_EXPLORATION_RATE * max(0, 1 - progress / _EXPLORATION_FRACTION) ** 2
        loss: Tensor | float = self._compute_gate_loss(rng) if self._gate_examples else 0.0
        if self._sampler:
            batch = self._sampler.sample_batch(_DISTANT_SUPERVISION_BATCH_SIZE, rng)
            links = np.concatenate([batch.entry_links, batch.exit_links])
            vectors = self.network.add_flag_embeddings(self.knowledge_base, links, self._project_links(links))
            passage_loss = self.network.compute_distant_supervision_loss(batch, self.edge_type_rows, vectors)
            loss = loss + _DISTANT_SUPERVISION_WEIGHT * passage_loss
        return loss

    def _compute_gate_loss(self, rng: np.random.Generator) -> Tensor:
        indices = rng.integers(len(self._gate_examples), size=_GATE_BATCH_SIZE)
        examples = [self._gate_examples[index] for index in indices]
        topics = [(example.question, example.topic) for example in examples]
        logits = self.network.compute_gate_logits(self._predict_plan(topics), topics)
        targets = logits.new_tensor([example.is_condition for example in examples])
        return binary_cross_entropy_with_logits(logits, targets)

    def _predict_plan(self, topics: Sequence[tuple[LinkedQuestion, Topic]]) -> PathPlan:
        masked = [mask_topic(question, topic) for question, topic in topics]
        states = self.encoder.encode_questions(masked, low_precision=self.training)
        graph = self.knowledge_base.adjacency
        names = self.relation_names
        compatibility = names.new_tensor(graph.compute_type_compatibility([topic.entities for _, topic in topics]))
        is_generated = torch.tensor([[question.is_generated] for question, _ in topics], device=names.device)
        return self.network(states, names, self.edge_type_rows, compatibility, is_generated)

    def _project_links(self, links: np.ndarray) -> Tensor:
        if self.mention_features is None:
            return select_rows(self.mention_vectors, links)
        # A CPU compiles a bfloat16 matrix product for each shape, so padding keeps the number of shapes small.
        padded_links = np.pad(links, (0, -len(links) % _ROW_COUNT_MULTIPLE))
        return self._project_features(select_rows(self.mention_features, padded_links))[: len(links)]

    def _embed_mentions(self, links: np.ndarray) -> Tensor:
        return self.network.embed_mentions(self.knowledge_base, self.edge_type_rows, links, self._project_links(links))

    def _choose_budget(self, questions: Sequence[LinkedQuestion]) -> EdgeBudget:
        if self.training:
            return TRAINING_BUDGET
        return EXHAUSTIVE_BUDGET if any(question.use_exhaustive_search for question in questions) else PREDICTION_BUDGET

    def score_candidates(
        self, questions: Sequence[LinkedQuestion], evidence_filter: EvidenceFilter | None = None
    ) -> CandidateScores:
        topics = [(question, topic) for question in questions for topic in question.topics]
        plan = self._predict_plan(topics)
        uses_passages = "documents" in self.sources and len(self.knowledge_base.corpus.links) > 0
        scores = follow_paths(
            self.knowledge_base,
            questions,
            plan if "facts" in self.sources else plan.exclude_facts(),
            self.network.compute_gates(plan, topics),
            self._choose_budget(questions),
            self._embed_mentions if uses_passages else None,
            evidence_filter,
            self.network.exploration_rate,
        )
        unanswerable = [walker for walker, (question, _) in enumerate(topics) if question.is_unanswerable]
        scores.penalty = -plan.no_relation_log_probs[unanswerable].sum()
        return scores

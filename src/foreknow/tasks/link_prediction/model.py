"""A trained `link` model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from foreknow.data.facts import Facts
from foreknow.data.sources import Data, Knowledge, PathLike
from foreknow.errors import ModelError, format_count, warn
from foreknow.evaluation.metrics import Metrics
from foreknow.graph.nn.embeddings import ComplEx, Embeddings
from foreknow.io.graphs import read_edges
from foreknow.logic.relational.completion import Completion
from foreknow.logic.relational.confidences import transfer_confidences
from foreknow.logic.rules.parser import to_rule_source
from foreknow.logic.rules.syntax import Rule
from foreknow.report.vectors import write_vectors
from foreknow.serialization.directory import wrap_errors
from foreknow.serialization.facts import store_facts
from foreknow.serialization.state import ModelState, Report
from foreknow.tasks.base import Model
from foreknow.tasks.config import EvaluationConfig, PredictionConfig
from foreknow.tasks.link_prediction.config import LinkPredictionConfig
from foreknow.tasks.link_prediction.dataset import IndexedGraph, has_known_names
from foreknow.tasks.link_prediction.manifest import SCORER_PREFIX, LinkPredictionManifest
from foreknow.tasks.link_prediction.prediction import LinkPrediction, LinkPredictor
from foreknow.tasks.link_prediction.ranker import LinkRanker, compute_rank_metrics

DEFAULT_ANSWER_COUNT = 10


class ScorerPlaceholder(nn.Module):
    """Holds the weights of a custom scorer after loading, since a model directory contains no code."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, *_: Tensor) -> Tensor:
        raise ModelError("This model was trained with a custom scorer. Pass an instance of it to model.with_scorer().")


@dataclass(repr=False, eq=False)
class LinkPredictionModel(Model[LinkPrediction]):
    """Embeddings of a graph, with its facts and rules.

    `predict` takes queries `(subject, relation, "?")` or `("?", relation, object)`, and returns the `top` answers that
    are not yet facts. `evaluate` ranks the subject and the object of each fact, after filtering out the other true
    answers: those of training, `dev`, the data and `known`. It counts training facts under "leaked", and scores them
    only if the data has no other fact.

    Example:
        >>> import foreknow as fk
        >>> facts = [("ann", "spouse", "bob"), ("cy", "spouse", "di"), ("di", "spouse", "cy")]
        >>> rules = "forall x, y: spouse(x, y) -> spouse(y, x)"
        >>> model = fk.train("link", facts, rules=rules, width=4, epochs=1)
        >>> model.predict([("bob", "spouse", "?")], top=1)[0]["prediction"]
        ['ann']
    """

    config_class = LinkPredictionConfig

    graph: IndexedGraph
    embeddings: Embeddings
    validation_triples: np.ndarray
    """True facts that were not trained on, `(facts, 3)`."""
    completion: Completion | None
    confidences: list[float]
    report: Report = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Model link: {len(self.entities):,} entities, {format_count(len(self.facts), 'fact')}>"

    @property
    def facts(self) -> Facts:
        return self.graph.facts

    @property
    def entities(self) -> list[str]:
        """The name of each row of `entity_vectors`."""
        return self.facts.entities

    @property
    def entity_vectors(self) -> Tensor:
        """The embeddings, `(entities, width)`. With ComplEx, real and imaginary parts alternate."""
        return self.embeddings.entities.detach()

    @property
    def rules(self) -> list[Rule]:
        return self.completion.rules if self.completion else []

    @property
    def ranker(self) -> LinkRanker:
        device = self.entity_vectors.device

        def score_tails(heads: Tensor, relations: Tensor) -> Tensor:
            return self.embeddings(heads.to(device), relations.to(device))

        return LinkRanker(score_tails, len(self.entities), len(self.facts.relations), self.completion, self.confidences)

    def generate_predictions(self, data: Data, config: PredictionConfig) -> Iterator[LinkPrediction]:
        known_answers = self.graph.build_answer_index(self.validation_triples)
        answer_count = config.top or DEFAULT_ANSWER_COUNT
        predictor = LinkPredictor(self.graph, self.ranker, known_answers, answer_count, config.explain)
        return predictor.generate_predictions(data)

    def compute_metrics(self, data: Data, config: EvaluationConfig) -> Metrics:
        triples, is_leaked = self.graph.read_scored_triples(data)
        true_triples = [self.validation_triples, triples]
        if config.known is not None:
            true_triples.append(self.graph.index_facts(read_edges(config.known)))
        known_answers = self.graph.build_answer_index(*true_triples)
        counts = {"unknown": int((~has_known_names(triples)).sum()), "leaked": int(is_leaked.sum())}
        if is_leaked.all():
            warn(f"All {len(triples):,} facts leak: they were trained on, so these are training scores.")
        else:
            triples = triples[~is_leaked]
        ranks = self.ranker.compute_ranks(triples, known_answers)
        metrics: Metrics = {**compute_rank_metrics(ranks), **counts, "examples": len(triples)}
        if self.completion:
            network_ranks = replace(self.ranker, completion=None).compute_ranks(triples, known_answers)
            metrics["without_rules"] = compute_rank_metrics(network_ranks) | counts
        return metrics

    def with_rules(self, rules: Knowledge) -> Self:
        completion = Completion(to_rule_source(rules), self.facts)
        confidences = transfer_confidences(completion.rules, self.rules, self.confidences)
        return replace(self, completion=completion if completion.rules else None, confidences=confidences)

    def _get_scorer_weights(self) -> dict[str, Tensor]:
        scorer = self.embeddings.scorer
        return scorer.weights if isinstance(scorer, ScorerPlaceholder) else scorer.state_dict()

    def with_scorer(self, scorer: nn.Module) -> Self:
        """Attach a custom scorer to a loaded model.

        Args:
            scorer: A new instance of the module that the model was trained with. It receives the saved weights.

        Returns:
            This model.
        """
        with wrap_errors("give this scorer the saved weights"):
            scorer.load_state_dict(self._get_scorer_weights())
        self.embeddings.scorer = scorer.to(self.entity_vectors.device).eval()
        return self

    def export(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the embeddings to a file.

        Args:
            path: An `.npz` file for entities and relations, or a `.csv` or `.tsv` file with a row for each entity.
            overwrite: Whether to replace a file at `path` that is not an earlier export.
        """
        relation_vectors = self.embeddings.relations.numpy(force=True)
        write_vectors(path, self.facts, self.entity_vectors.cpu().numpy(), relation_vectors, overwrite)

    def to_state(self) -> ModelState[LinkPredictionManifest]:
        manifest: LinkPredictionManifest = {
            "has_custom_scorer": not isinstance(self.embeddings.scorer, ComplEx),
            "rules": self.completion.theory.source.to_manifest() if self.completion else None,
            "confidences": self.confidences,
        }
        state = ModelState(manifest=manifest, report=self.report)
        state.tensors["embeddings"] = {
            "entities": self.embeddings.entities,
            "relations": self.embeddings.relations,
            "self_loop_biases": self.embeddings.loops,
            # Cloned because safetensors refuses tied weights.
            **{SCORER_PREFIX + name: weight.clone() for name, weight in self._get_scorer_weights().items()},
        }
        state.tensors["validation"] = {"triples": torch.from_numpy(self.validation_triples)}
        store_facts(state, self.facts)
        return state

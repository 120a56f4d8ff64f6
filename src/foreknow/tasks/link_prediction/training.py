"""Trains the embeddings, and learns the confidences of `?:` rules."""

import copy
import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreknow.errors import DataError, format_option
from foreknow.evaluation.splits import split_indices
from foreknow.graph.nn.embeddings import ComplEx, Embeddings
from foreknow.graph.ranking import AnswerIndex
from foreknow.logic.relational.completion import Completion
from foreknow.logic.relational.confidences import get_stated_confidences, report_learned_confidences
from foreknow.runtime.devices import use_mixed_precision
from foreknow.runtime.distributed import get_process_group
from foreknow.tasks.link_prediction.config import LinkPredictionConfig
from foreknow.tasks.link_prediction.dataset import IndexedGraph, LinkPredictionDataset
from foreknow.tasks.link_prediction.model import LinkPredictionModel
from foreknow.tasks.link_prediction.ranker import compute_rank_metrics
from foreknow.training.batches import iterate_shuffled_batches
from foreknow.training.checkpoint import Checkpoints
from foreknow.training.context import TrainingContext
from foreknow.training.trainer import Trainer

_DEFAULT_WIDTH = 512
_LARGE_GRAPH_WIDTH = 128
_LARGE_GRAPH_ENTITY_COUNT = 200_000
_MAX_FULL_SOFTMAX_ENTITIES = 4096
_NEGATIVE_SAMPLE_COUNT = 2048
_MIN_RELATION_SAMPLE_COUNT = 256
_DEFAULT_EPOCHS = 20
_MIN_STEP_COUNT = 200
_MAX_HOLDOUT_COUNT = 1000
_MAX_VALIDATION_COUNT = 2000
_FINAL_STAGE, _VALIDATION_STAGE = range(2)
logger = logging.getLogger("foreknow.training")


class _EmbeddingHyperparameters(NamedTuple):
    batch_size: int
    steps_per_epoch: int
    step_count: int
    learning_rate: float
    penalty: float
    relation_loss_weight: float
    negative_sample_count: int


def _choose_hyperparameters(
    config: LinkPredictionConfig, network: Embeddings, fact_count: int, query_count: int
) -> _EmbeddingHyperparameters:
    """Fill in the options that `config` leaves open, from the size and the density of the graph."""
    entity_count = len(network.entities)
    max_batch_size = np.clip(entity_count // 10, 4096, 16384)
    batch_size = config.batch_size or int(np.clip(query_count // 16, 512, max_batch_size))
    steps_per_epoch = math.ceil(query_count / batch_size)
    epochs = config.epochs or max(_DEFAULT_EPOCHS, _MIN_STEP_COUNT / steps_per_epoch)
    # An embedding that is updated only a few times in an epoch needs a large learning rate.
    is_sparse = fact_count < 5 * entity_count
    learning_rate = 0.1 if is_sparse else float(np.clip(0.22 / steps_per_epoch**0.5, 0.03, 0.1))
    # If many pairs of entities are related, the type of a pair's relation is more informative than its existence.
    is_dense = fact_count > entity_count**2 / 20
    is_full_softmax = entity_count <= _MAX_FULL_SOFTMAX_ENTITIES
    return _EmbeddingHyperparameters(
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        step_count=math.ceil(epochs * steps_per_epoch),
        learning_rate=config.learning_rate or (learning_rate if config.scorer is None else learning_rate / 5),
        penalty=config.penalty or float(np.clip(0.15 * entity_count / fact_count, 0.01, 0.1)),
        relation_loss_weight=0.5 if is_dense and isinstance(network.scorer, ComplEx) else 0.0,
        negative_sample_count=_MAX_FULL_SOFTMAX_ENTITIES if is_full_softmax else _NEGATIVE_SAMPLE_COUNT,
    )


def _train_embeddings(
    model: LinkPredictionModel, config: LinkPredictionConfig, seed: int, checkpoints: Checkpoints, stage: int
) -> None:
    """Train on the model's facts and on those that its hard rules entail."""
    network = model.embeddings
    device = model.entity_vectors.device
    process_group = get_process_group()
    triples = model.facts.triples
    if model.completion:
        triples = np.concatenate([triples, model.completion.entailed])
    answers = AnswerIndex(triples, len(model.entities), len(model.facts.relations))
    all_queries = answers.list_queries()
    chosen = _choose_hyperparameters(config, network, len(triples), len(all_queries))

    def load_batch(indices: np.ndarray) -> list[Tensor]:
        """Return the queries, and the query row and the tail of each of their answers."""
        queries = all_queries[indices]
        return [torch.from_numpy(array).to(device) for array in (queries, *answers.find_answers(queries))]

    def estimate_relation_loss(queries: Tensor, rows: Tensor, tails: Tensor) -> Tensor:
        """Return this rank's term of an estimate from a sample of the facts of the entire batch."""
        sample = torch.randperm(len(rows), device=device)[: max(len(queries) // 2, _MIN_RELATION_SAMPLE_COUNT)]
        shard_indices, weight = process_group.get_shard(len(sample))
        shard = sample[shard_indices]
        heads, relations = queries[rows[shard]].T
        return network.compute_relation_loss(heads, relations, tails[shard]) * (weight * len(rows) / len(sample))

    def compute_loss(batch: np.ndarray, step: int) -> Tensor:
        shard_indices, weight = process_group.get_shard(len(batch))
        queries, rows, tails = load_batch(batch[shard_indices])
        with use_mixed_precision(device, config.scorer is None):
            loss = weight * network.compute_tail_loss(
                queries, rows, tails, chosen.penalty, chosen.negative_sample_count
            )
            if chosen.relation_loss_weight:
                if len(shard_indices) != len(batch):
                    queries, rows, tails = load_batch(batch)
                loss = loss + chosen.relation_loss_weight * estimate_relation_loss(queries, rows, tails)
        return loss * (chosen.steps_per_epoch / len(answers))

    trainer = Trainer(network.train(), seed, checkpoints)
    trainer.stage = stage
    batches = iterate_shuffled_batches([0] * len(all_queries), chosen.batch_size, np.random.default_rng(seed))
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [{"params": parameters, "lr": chosen.learning_rate, "weight_decay": 0}]
    trainer.fit("Training", groups, batches, compute_loss, chosen.step_count, loss_shards_batch=True)
    network.eval()
    logger.info("Training: %d steps on %d facts.", chosen.step_count, len(triples))


def _build_model(
    dataset: LinkPredictionDataset, config: LinkPredictionConfig, context: TrainingContext
) -> LinkPredictionModel:
    facts = dataset.graph.facts
    width = config.width or (_LARGE_GRAPH_WIDTH if len(facts.entities) > _LARGE_GRAPH_ENTITY_COUNT else _DEFAULT_WIDTH)
    context.reset_random_state()
    embeddings = Embeddings(len(facts.entities), len(facts.relations), width, copy.deepcopy(config.scorer))
    completion = Completion(dataset.rule_source, facts) if dataset.rule_source.text.strip() else None
    rules = completion.rules if completion else []
    return LinkPredictionModel(
        graph=dataset.graph,
        embeddings=embeddings.to(context.device),
        validation_triples=dataset.validation_triples,
        completion=completion if rules else None,
        confidences=get_stated_confidences(rules),
    )


def _split_validation(
    dataset: LinkPredictionDataset, holdout: float, rng: np.random.Generator
) -> LinkPredictionDataset:
    facts = dataset.graph.facts
    training, validation = split_indices(len(facts), holdout, rng, max_count=_MAX_HOLDOUT_COUNT)
    if not len(validation):
        raise DataError(
            f"No facts are held out to learn the '?:' rules on. Give {format_option('dev')}, or replace each '?' "
            "with a number."
        )
    graph = IndexedGraph(replace(facts, triples=facts.triples[training]))
    return LinkPredictionDataset(graph, dataset.rule_source, facts.triples[validation])


def fit_link_model(
    dataset: LinkPredictionDataset, config: LinkPredictionConfig, context: TrainingContext
) -> LinkPredictionModel:
    """Train on all facts. Without `dev`, `?:` rules are learned with a second model that is trained on fewer."""
    facts = dataset.graph.facts
    checkpoints = context.open_checkpoints(
        [
            facts.triples.tobytes(),
            facts.entities,
            dataset.validation_triples.tobytes(),
            dataset.rule_source,
            config.scorer,
        ]
    )
    rng = np.random.default_rng(context.seed)
    model = validation_model = _build_model(dataset, config, context)
    has_learned_rules = any(rule.confidence is None for rule in model.rules)
    if has_learned_rules and not len(dataset.validation_triples):
        validation_model = _build_model(_split_validation(dataset, config.holdout, rng), config, context)
        _train_embeddings(validation_model, config, context.seed, checkpoints, _VALIDATION_STAGE)
    _train_embeddings(model, config, context.seed, checkpoints, _FINAL_STAGE)

    triples = rng.permutation(validation_model.validation_triples)[:_MAX_VALIDATION_COUNT]
    if len(triples):
        known_answers = validation_model.graph.build_answer_index(validation_model.validation_triples)
        if has_learned_rules:
            confidences = validation_model.ranker.fit_confidences(triples, known_answers)
            model.confidences = validation_model.confidences = confidences
            model.report["confidences"] = report_learned_confidences(model.rules, confidences)
        mrr = compute_rank_metrics(validation_model.ranker.compute_ranks(triples, known_answers))["mrr"]
        model.report["held_out"] = {"examples": len(triples), "mrr": mrr}
        logger.info("mrr on %d held-out facts: %.3f.", len(triples), mrr)
    return model

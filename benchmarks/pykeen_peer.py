"""PyKEEN's ComplEx, trained as in Lacroix et al. 2018: 1-vs-all loss, inverse relations, N3 penalty and Adagrad."""

import gzip
import logging
import time

import numpy as np
import torch
from common import get_dataset_directory


def read_splits(name):
    """Return the train, validation and test triples of the data set `name`."""
    directory = get_dataset_directory(name)
    files = (next(directory.glob(f"{split}.txt*")) for split in ("train", "valid", "test"))
    return [[line.split() for line in (gzip.open if path.suffix == ".gz" else open)(path, "rt")] for path in files]


def build_triples_factories(name):
    from pykeen.triples import TriplesFactory

    logging.getLogger("pykeen").setLevel(logging.ERROR)
    train, *evaluation_splits = map(np.array, read_splits(name))
    train = TriplesFactory.from_labeled_triples(train, create_inverse_triples=True)
    ids = {"entity_to_id": train.entity_to_id, "relation_to_id": train.relation_to_id}
    return train, *(TriplesFactory.from_labeled_triples(split, **ids) for split in evaluation_splits)


def build_model(train, width, penalty=0.0):
    from pykeen.models import ComplEx

    return ComplEx(
        triples_factory=train,
        embedding_dim=width // 2,
        loss="crossentropy",
        entity_initializer=lambda table: torch.nn.init.normal_(table, std=1e-3),
        relation_initializer=lambda table: torch.nn.init.normal_(table, std=1e-3),
        regularizer="powersum",
        regularizer_kwargs={"p": 3, "weight": penalty},
        random_seed=0,
    )


def compute_mrr(model, evaluation_split, all_splits, batch_size=256):
    """Return the mean reciprocal rank on `evaluation_split`, filtered by the triples of `all_splits`."""
    from pykeen.evaluation import RankBasedEvaluator

    known_triples = [split.mapped_triples for split in all_splits]
    evaluator = RankBasedEvaluator(metrics=["mrr"], add_defaults=False)
    options = {"additional_filter_triples": known_triples, "batch_size": batch_size, "use_tqdm": False}
    return evaluator.evaluate(model, evaluation_split.mapped_triples, **options).get_metric("both.realistic.mrr")


def measure_learning_curve(name, width, penalty, learning_rate, batch_size, epochs, evaluation_interval):
    """Return `(training CPU seconds, dev MRR, test MRR)` after every `evaluation_interval` epochs."""
    from pykeen.training import LCWATrainingLoop

    factories = build_triples_factories(name)
    model = build_model(factories[0], width, penalty)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=learning_rate)
    loop = LCWATrainingLoop(
        model=model, triples_factory=factories[0], optimizer=optimizer, automatic_memory_optimization=False
    )
    points = []
    seconds = 0.0
    for completed_epochs in range(0, epochs, evaluation_interval):
        start = time.process_time()
        options = {
            "batch_size": batch_size,
            "continue_training": completed_epochs > 0,
            "use_tqdm": False,
            "pin_memory": False,
        }
        loop.train(factories[0], num_epochs=completed_epochs + evaluation_interval, **options)
        seconds += time.process_time() - start
        points.append(
            (seconds, compute_mrr(model, factories[1], factories), compute_mrr(model, factories[2], factories))
        )
    return points

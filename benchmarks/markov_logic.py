"""Markov logic on UW-CSE and Kinship: the rules alone, a network alone, and both, with loopy belief propagation.

Usage: markov_logic.py [SEED_COUNT]

The network is an MLP. Its features count each entity's occurrences at each argument position of each predicate, and the
paths of one and two facts between a pair. UW-CSE is cross-validated by area. Kinship trains on its small world and is
evaluated on its large world. In the combined variant, the rule weights are fitted on the network's held-out logits.
"""

import itertools
import sys
import warnings
from collections import defaultdict

import numpy as np
import torch
from common import format_confidence_interval, get_column, get_dataset_directory, load_or_compute, print_table_row
from sklearn.metrics import average_precision_score
from sklearn.neural_network import MLPClassifier

import foreknow as fk
from foreknow.io.atoms import read_atoms

MAX_NEGATIVE_RATIO = 10
"""False atoms are subsampled to about this many per true atom."""
_RULES_ONLY_CACHE = {}
"""The probabilities from the rules alone for each UW-CSE area. They do not depend on the seed."""


class World:
    """The facts, rules and labelled `query` atoms in `directory`, with features for each person or pair of persons."""

    def __init__(self, directory, query):
        self.facts = read_atoms(directory / "facts")
        self.query = query
        self.query_facts = [fact for fact in read_atoms(directory / "queries") if fact.predicate == query]
        self.text = f"{(directory / 'predicates').read_text()}\n{(directory / 'rules').read_text()}"
        predicates = fk.MarkovLogic(self.text).theory.predicates
        mentions = [
            (name, fact, index)
            for fact in self.facts + self.query_facts
            for index, name in enumerate(fact.arguments)
            if predicates[fact.predicate].types[index] == "person"
        ]
        self.person_indices = {name: index for index, name in enumerate(dict.fromkeys(name for name, _, _ in mentions))}
        self.query_indices = tuple(
            np.array([[self.person_indices[name] for name in fact.arguments] for fact in self.query_facts]).T
        )
        self.truth = np.array([fact.truth for fact in self.query_facts])
        roles = [
            (name, index)
            for name, predicate in predicates.items()
            for index, argument_type in enumerate(predicate.types)
            if argument_type == "person"
        ]
        role_counts = np.zeros((len(self.person_indices), len(roles)))
        mentions_by_neighbour = defaultdict(set)
        for name, fact, index in (mention for mention in mentions if mention[1].predicate != query):
            role_counts[self.person_indices[name], role := roles.index((fact.predicate, index))] += 1
            for neighbour in fact.arguments[:index] + fact.arguments[index + 1 :]:
                mentions_by_neighbour[neighbour].add((self.person_indices[name], role))
        self.features = np.log1p(role_counts)
        if len(self.query_indices) == 2:
            path_counts = np.zeros((len(self.person_indices), len(self.person_indices), len(roles), 2))
            for neighbours in mentions_by_neighbour.values():
                for (source, source_role), (target, target_role) in itertools.product(neighbours, repeat=2):
                    path_counts[source, target, source_role, int(source_role == target_role)] += 1
            endpoint_features = np.broadcast_arrays(self.features[:, None], self.features[None])
            self.features = np.concatenate(
                [
                    *endpoint_features,
                    np.log1p(path_counts).reshape(*path_counts.shape[:2], -1),
                    np.eye(len(path_counts))[..., None],
                ],
                2,
            )

    def predict_logits(self, worlds, seed):
        """Train an MLP on `worlds`. Return its logits for this world, corrected for the subsampling of false atoms."""
        inputs, truth = (
            np.concatenate(parts)
            for parts in zip(*((world.features[world.query_indices], world.truth) for world in worlds))
        )
        sampling_rates = np.where(truth, 1, min(1, MAX_NEGATIVE_RATIO * truth.mean()))
        sample_mask = np.random.default_rng(seed).random(len(truth)) < sampling_rates
        network = MLPClassifier((32,), alpha=1.0, solver="lbfgs", max_iter=60, random_state=seed).fit(
            inputs[sample_mask], truth[sample_mask]
        )
        probabilities = network.predict_proba(self.features.reshape(-1, inputs.shape[1]))[:, 1]
        probabilities = probabilities.reshape(self.features.shape[:-1])
        return torch.from_numpy(probabilities).logit(1e-6) + np.log(sampling_rates.min())


def fit_and_infer(text, train_worlds, test_world, logits, closed=()):
    """Fit the rule weights, and return the probabilities of the query atoms of `test_world`.

    `logits` is None, or has one entry for each of `train_worlds` followed by one for `test_world`.
    """
    rules = fk.MarkovLogic(text)
    worlds = [world.facts + [fact for fact in world.query_facts if fact.truth] for world in train_worlds]
    people = [{"person": world.person_indices} for world in train_worlds]
    rules.fit(worlds, test_world.query, logits and logits[:-1], "pseudo", 1.0, closed, people)
    q = rules(
        test_world.facts,
        test_world.query,
        logits and logits[-1],
        "propagation",
        closed=closed,
        entities={"person": test_world.person_indices},
    )
    return q.marginals[test_world.query].detach().numpy()[test_world.query_indices]


def evaluate_uw_cse(seed):
    """Return average precisions. All predicates except the query are closed-world. A unit clause sets its base rate."""
    areas = {
        directory.name: World(directory, "advisedBy")
        for directory in sorted((get_dataset_directory("mln") / "expressgnn" / "uw_cse").iterdir())
    }
    scores = {}
    for name, test_world in areas.items():
        train_worlds = [world for world in areas.values() if world is not test_world]
        lines = [line for line in test_world.text.split("\n") if "advisedBy" in line or not line.startswith("1.0")]
        text = "\n".join([*lines, "0 advisedBy(a, b)"])
        closed = [predicate for predicate in fk.MarkovLogic(text).theory.predicates if predicate != "advisedBy"]
        logits = [
            *(
                world.predict_logits([other_world for other_world in train_worlds if other_world is not world], seed)
                for world in train_worlds
            ),
            test_world.predict_logits(train_worlds, seed),
        ]
        if name not in _RULES_ONLY_CACHE:
            _RULES_ONLY_CACHE[name] = fit_and_infer(text, train_worlds, test_world, None, closed)
        probabilities_by_variant = {
            "rules": _RULES_ONLY_CACHE[name],
            "network": logits[-1].numpy()[test_world.query_indices],
            "both": fit_and_infer(text, train_worlds, test_world, logits, closed),
        }
        scores |= {
            f"{name} {variant}": average_precision_score(test_world.truth, probabilities)
            for variant, probabilities in probabilities_by_variant.items()
        }
    return scores | {
        f"mean {variant}": np.mean([scores[f"{name} {variant}"] for name in areas])
        for variant in probabilities_by_variant
    }


def evaluate_kinship(seed):
    """Return accuracies, with the rule weights unchanged. Relations are closed-world, and `female` is unobserved."""
    train_world, test_world = (
        World(get_dataset_directory("mln") / "expressgnn" / "kinship" / name, "male") for name in ("S1", "S5")
    )
    logits = test_world.predict_logits([train_world], seed)
    grounding = fk.MarkovLogic(test_world.text).ground(
        test_world.facts, "male", closed="child", entities={"person": test_world.person_indices}
    )
    probabilities_by_variant = {
        variant: grounding(variant_logits, "propagation").marginals["male"]
        for variant, variant_logits in (("rules", None), ("both", logits))
    }
    probabilities_by_variant["network"] = logits.sigmoid()
    return {
        f"Kinship {variant}": float(
            ((probabilities[test_world.query_indices] > 0.5).numpy() == test_world.truth).mean()
        )
        for variant, probabilities in probabilities_by_variant.items()
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print_table_row("World", "Rules alone", "Network alone", "Both")
    seed_count = int(sys.argv[1]) if sys.argv[1:] else 5
    for study, evaluate in {"kinship": evaluate_kinship, "university": evaluate_uw_cse}.items():
        runs = [load_or_compute(f"mln-{study}-{seed}", lambda seed=seed: evaluate(seed)) for seed in range(seed_count)]
        for name in dict.fromkeys(key.split()[0] for key in runs[0] if key != "seconds"):
            print_table_row(
                name,
                *(
                    format_confidence_interval(get_column(runs, f"{name} {variant}"))
                    for variant in ("rules", "network", "both")
                ),
            )

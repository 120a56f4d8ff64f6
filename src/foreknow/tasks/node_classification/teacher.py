"""The teacher that first-order rules about node labels make of a network's logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreknow.data.cells import to_number
from foreknow.data.facts import Facts
from foreknow.data.outputs import IGNORE_INDEX
from foreknow.inference.approximate.estimation import use_fixed_seed
from foreknow.logic.relational.checker import read_theory
from foreknow.logic.relational.confidences import get_stated_confidences
from foreknow.logic.relational.evidence import KnownAtoms, RelationalEvidence
from foreknow.logic.relational.markov import Grounding, MarkovLogic
from foreknow.logic.relational.theory import Predicate, TaskVocabulary
from foreknow.logic.rules.syntax import Node, Rule, RuleSource
from foreknow.tasks.node_classification.dataset import NodeLabels
from foreknow.tasks.node_classification.manifest import NodeTeacherManifest
from foreknow.tasks.supervised.class_schema import ClassSchema

_LABEL = "label"
"""The name of the query predicate, and of the type of its second argument."""
_CONFIDENCE_GRID = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_MAX_CALIBRATION_PASSES = 2


class NodeBeliefs(NamedTuple):
    marginals: Tensor
    """The probability of each label, `(nodes, labels)`."""
    mode: Tensor
    """The predicted class `(nodes,)`, or flags `(nodes, labels)`."""
    has_converged: bool = True

    @classmethod
    def from_logits(cls, schema: ClassSchema, logits: Tensor) -> "NodeBeliefs":
        marginals = logits.sigmoid() if schema.is_multilabel else logits.softmax(1)
        return cls(marginals, schema.outputs.decode_logits(logits))

    def select_nodes(self, nodes: np.ndarray) -> "NodeBeliefs":
        return NodeBeliefs(self.marginals[nodes], self.mode[nodes], self.has_converged)


def _build_vocabulary(schema: ClassSchema, facts: Facts) -> TaskVocabulary:
    """`label(x)` is a node's class, also under its column's name, and `dog(x)` is short for `label(x, "dog")`."""
    column = schema.label_columns[0]
    class_shorthands = {name: name for name in schema.names}
    if positive_class := next((name for name in schema.names if to_number(name) == 1), None):
        class_shorthands |= {_LABEL: positive_class, column: positive_class}

    def expand_call(call: Node, as_value: bool) -> Node:
        if call.op != "call":
            return call
        name, *arguments = call.args
        if len(arguments) == 1 and not as_value and name.value in class_shorthands:
            class_name = Node("string", (), class_shorthands[name.value], name.position)
            return call._replace(args=(name._replace(value=_LABEL), *arguments, class_name))
        is_label_column = name.value == column and (as_value or column not in facts.relations)
        return call._replace(args=(name._replace(value=_LABEL), *arguments)) if is_label_column else call

    relations = [Predicate(name, ("node", "node")) for name in facts.relations]
    label = Predicate(_LABEL, ("node", _LABEL), None if schema.is_multilabel else 1)
    return TaskVocabulary([*relations, label], {"node": facts.entities, _LABEL: schema.names}, expand_call)


@dataclass
class NodeTeacher:
    logic: MarkovLogic
    confidences: list[float]
    approximation: str | None
    """"propagation", "sampling", or None for exact inference."""

    @classmethod
    def from_source(
        cls, source: RuleSource, schema: ClassSchema, facts: Facts, approximation: str | None
    ) -> "NodeTeacher | None":
        """Return None if `source` has no rule."""
        theory = read_theory(source, False, _build_vocabulary(schema, facts))
        return cls(MarkovLogic(theory), get_stated_confidences(theory.rules), approximation) if theory.rules else None

    @classmethod
    def from_manifest(cls, manifest: NodeTeacherManifest, schema: ClassSchema, facts: Facts) -> "NodeTeacher":
        theory = read_theory(RuleSource.from_manifest(manifest["rules"]), False, _build_vocabulary(schema, facts))
        return cls(MarkovLogic(theory), manifest["confidences"], manifest["approximation"])

    def to_manifest(self) -> NodeTeacherManifest:
        return {
            "rules": self.logic.theory.source.to_manifest(),
            "confidences": self.confidences,
            "approximation": self.approximation,
        }

    @property
    def rules(self) -> list[Rule]:
        return self.logic.theory.rules

    def ground_rules(self, facts: Facts, labels: NodeLabels) -> Grounding:
        """Ground under the closed-world assumption for `facts`, with `labels` as evidence."""
        known_atoms = {}
        for index, name in enumerate(facts.relations):
            pairs = facts.triples[facts.triples[:, 1] == index][:, ::2]
            known_atoms[name] = KnownAtoms(pairs, np.ones(len(pairs), dtype=np.int64))
        is_known = labels.targets != IGNORE_INDEX
        cells = np.argwhere(is_known)
        label_arguments = np.c_[labels.nodes[cells[:, 0]], cells[:, 1:]]
        known_atoms[_LABEL] = KnownAtoms(label_arguments, labels.targets[is_known].astype(np.int64))
        evidence = RelationalEvidence(
            {"node": facts.entities, _LABEL: self.logic.theory.listed[_LABEL]}, known_atoms, {}
        )
        return Grounding(self.logic, evidence, [_LABEL], set(facts.relations) - {_LABEL})

    @torch.no_grad()
    @use_fixed_seed()
    def compute_beliefs(self, grounding: Grounding, logits: Tensor) -> NodeBeliefs:
        """The mode maximizes each marginal or, with hard rules, the joint probability, so that those rules hold."""
        posterior = grounding(logits, self.approximation, torch.tensor(self.confidences, dtype=torch.float64))
        marginals = posterior.marginals[_LABEL]
        if any(rule.is_hard for rule in self.rules):
            mode = posterior.mode[_LABEL]
        else:
            mode = marginals > 0.5 if grounding.axes[_LABEL].values is None else marginals.argmax(1)
        return NodeBeliefs(marginals, mode, posterior.converged)

    def calibrate_confidences(self, grounding: Grounding, logits: Tensor, nodes: np.ndarray, targets: Tensor) -> None:
        """Raise each `?:` rule's confidence along a grid while the squared error on the held-out `nodes` falls.

        The likelihood would be a poor objective, because belief propagation is overconfident on loopy graphs.
        """
        learned_indices = [index for index, rule in enumerate(self.rules) if rule.confidence is None]
        for index in learned_indices * min(len(learned_indices), _MAX_CALIBRATION_PASSES):
            errors = {}
            for confidence in _CONFIDENCE_GRID:
                self.confidences[index] = confidence
                marginals = self.compute_beliefs(grounding, logits).marginals[nodes]
                errors[confidence] = (marginals - targets).square().nansum().item()
                if errors[confidence] > min(errors.values()):
                    break
            self.confidences[index] = min(errors, key=errors.__getitem__)

    def find_affected_nodes(self, grounding: Grounding) -> list[tuple[Rule, np.ndarray]]:
        """Return each active rule with a mask `(nodes,)` of the nodes whose label is in one of its ground instances."""
        slots = grounding.axes[_LABEL].slots
        graph = grounding.engine.graph
        # The extra column, at index -1, is for observed labels, which have no variable.
        is_in_scope = np.zeros((len(self.rules), len(graph.sizes) + 1), dtype=bool)
        for factors in graph.factors:
            if factors.origin >= 0:
                is_in_scope[factors.origin, factors.scopes] = True
        variables = slots.reshape(len(slots), -1).clip(-1)
        return [
            (rule, scope[variables].any(1))
            for rule, scope, confidence in zip(self.rules, is_in_scope, self.confidences)
            if rule.is_hard or confidence
        ]
